"""Architectures and their gates."""

from __future__ import annotations

import re
from dataclasses import dataclass

from .data import read_table
from .errors import UnsupportedError

WARP_SIZE = 32
MAX_CTA_THREADS = 1024


@dataclass(frozen=True)
class Architecture:
    name: str
    card: str
    shared_bytes: int
    simulated: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def number(self) -> int:
        return target_number(self.name)

    def has(self, target: str) -> bool:
        """Whether this card has what `target` introduced. A target such as sm_90a names one architecture only."""
        number = target_number(target)
        return self.number == number if target.endswith("a") else self.number >= number

    def require(self, target: str, feature: str) -> None:
        if not self.has(target):
            raise UnsupportedError(f"{feature} requires {target}, and the architecture is {self}")


def target_number(target: str) -> int:
    """90 for "sm_90" or "sm_90a"."""
    match = re.fullmatch(r"sm_([0-9]{2,3})[af]?", target) if isinstance(target, str) else None
    if not match:
        raise UnsupportedError(f"{target!r} is not an architecture; write it like 'sm_90'")
    return int(match[1])


ARCHITECTURES = {name: Architecture(name, **row) for name, row in read_table("architectures").items()}


def architecture(name: str | Architecture) -> Architecture:
    if isinstance(name, Architecture):
        return name
    found = ARCHITECTURES.get(f"sm_{target_number(name)}")
    if found is None:
        raise UnsupportedError(f"{name} is not modelled; the architectures are {', '.join(ARCHITECTURES)}")
    return found
