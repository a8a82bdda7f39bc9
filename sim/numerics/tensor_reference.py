"""The tensor cores' floating-point arithmetic in plain numpy: the statement that the compiled code is held to.

Values are float64, which holds every product and every aligned sum exactly.
"""

from __future__ import annotations

import numpy as np

from ...specs.arithmetic import Arithmetic
from ...specs.types import ElementType
from .formats import decode


def values(bits: np.ndarray, element: ElementType) -> np.ndarray:
    """What raw elements stand for. tf32 ignores its low bits."""
    if element.name == "tf32":
        bits = bits & np.uint32(0xFFFFE000)
    return decode(bits, element)


def _exponent(x: np.ndarray, least: int) -> np.ndarray:
    return np.maximum(np.frexp(x)[1] - 1, least)


def _round(x: np.ndarray, rule: Arithmetic) -> np.ndarray:
    """To f16, nearest even; to f32, toward zero. Both overflow to infinity, and a zero is +0."""
    if rule.accumulator.name == "f32":
        unit = _exponent(x, 1 - rule.accumulator.bias) - rule.result_bits
        x = np.ldexp(np.trunc(np.ldexp(x, -unit)), unit)
    return x.astype(rule.accumulator.dtype).astype(np.float64) + 0.0


def step(a: np.ndarray, b: np.ndarray, c: np.ndarray, rule: Arithmetic) -> np.ndarray:
    """c + the sum of a × b along the last axis, fused."""
    products = a * b
    # Products are not normalised, and zeros have no say.
    exponents = _exponent(a, rule.min_exponent(rule.a)) + _exponent(b, rule.min_exponent(rule.b))
    largest = np.where(products != 0, exponents, rule.floor).max(-1, initial=rule.floor)
    largest = np.where(c != 0, np.maximum(largest, _exponent(c, 1 - rule.accumulator.bias)), largest)
    unit = largest - rule.fraction_bits
    # Infinities and NaNs pass through this sum as they do through the hardware's.
    total = np.trunc(np.ldexp(products, -unit[..., None])).sum(-1) + np.trunc(np.ldexp(c, -unit))
    return _round(np.ldexp(total, unit), rule)


def expansion_halves(k: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of an expanded fp8 instruction's products go to its first step, and which to its second."""
    positions = np.arange(k)
    return positions[positions % 4 < 2], positions[positions % 4 >= 2]


def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray, rule: Arithmetic) -> np.ndarray:
    """The bits of c + the sum of a × b along the last axis, as a chain of instructions gives them."""
    with np.errstate(all="ignore"):
        x, y, total = values(a, rule.a), values(b, rule.b), values(c, rule.accumulator)
        span = rule.expanded_k or rule.length
        for start in range(0, x.shape[-1], span):
            left, right = x[..., start : start + span], y[..., start : start + span]
            if rule.expanded_k:
                part = np.zeros(())
                for half in expansion_halves(left.shape[-1]):
                    part = step(left[..., half], right[..., half], part, rule)
                total = (total + part).astype(rule.accumulator.dtype).astype(np.float64)
            else:
                total = step(left, right, total, rule)
        raw = rule.accumulator.raw
        return np.where(
            np.isnan(total), raw.type(np.iinfo(raw).max >> 1), total.astype(rule.accumulator.dtype).view(raw)
        )
