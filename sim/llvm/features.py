"""What the CPU that code is written for can do. Asking loads LLVM."""

from __future__ import annotations


def _has(*features: str) -> bool:
    from .machine_code import cpu

    return {f"+{feature}" for feature in features} <= set(cpu()[2].split(","))


def converts_halves() -> bool:
    """Between f16 and f32. Elsewhere LLVM would call a library that the process may lack."""
    from .machine_code import cpu

    return cpu()[0].startswith(("aarch64", "arm64")) or _has("f16c", "avx")


def permutes_words() -> bool:
    """Whether it picks 16 words out of 32 in one instruction."""
    return _has("avx512f")
