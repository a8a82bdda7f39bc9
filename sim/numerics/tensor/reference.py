"""The tensor cores' floating-point arithmetic in plain numpy: the statement that the compiled code is held to.

Values are float64, which holds every product and every aligned sum exactly.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lanewise.sim.numerics.formats import decode
from lanewise.specs.arithmetic import Arithmetic
from lanewise.specs.types import ElementType


def values(bits: np.ndarray, element: ElementType) -> np.ndarray:
    """What raw elements stand for. tf32 ignores its low bits."""
    if element.name == "tf32":
        bits = bits & np.uint32(0xFFFFE000)
    return decode(bits, element)


def _exponent(x: np.ndarray, least: int) -> np.ndarray:
    return np.maximum(np.frexp(x)[1] - 1, least)


def _cut(x: np.ndarray, unit: np.ndarray) -> np.ndarray:
    """Toward zero, to a multiple of 2^unit."""
    return np.ldexp(np.trunc(np.ldexp(x, -unit)), unit)


def _round(x: np.ndarray, rule: Arithmetic) -> np.ndarray:
    """To f16, nearest even; to f32, toward zero. Both overflow to infinity, and a zero is +0."""
    if rule.accumulator.name == "f32":
        x = _cut(x, _exponent(x, 1 - rule.accumulator.bias) - rule.result_bits)
    return x.astype(rule.accumulator.dtype).astype(np.float64) + 0.0


def aligned(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, rule: Arithmetic, *scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The exponent that a step aligns its terms to, and what it then keeps of each term and of c.

    A term is a product, or the sum of a group of them. `scales` are A's and B's, with one for each product.
    """
    products = a * b
    # Products are not normalised, and zeros have no say. In a group only the scales have one.
    exponents = (_exponent(a, rule.min_exponent(rule.a)) + _exponent(b, rule.min_exponent(rule.b))) * (rule.group == 1)
    for scale in scales:
        assert rule.scale is not None
        products, exponents = products * scale, exponents + _exponent(scale, least_exponent(rule.scale))
    largest = np.where(products != 0, exponents, rule.floor).max(-1, initial=rule.floor)
    largest = np.where(c != 0, np.maximum(largest, _exponent(c, 1 - rule.accumulator.bias)), largest)
    terms = products.reshape(*products.shape[:-1], -1, rule.group).sum(-1) if rule.group > 1 else products
    unit = largest - rule.fraction_bits
    return largest, _cut(terms, unit[..., None]), _cut(c, unit)


def step(a: np.ndarray, b: np.ndarray, c: np.ndarray, rule: Arithmetic, *scales: np.ndarray) -> np.ndarray:
    """c + the sum of a × b along the last axis, fused."""
    _, terms, c = aligned(a, b, c, rule, *scales)
    # Infinities and NaNs pass through this sum as they do through the hardware's.
    return _round(terms.sum(-1) + c, rule)


def expansion_halves(k: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of an expanded fp8 instruction's products go to its first step, and which to its second."""
    positions = np.arange(k)
    return positions[positions % 4 < 2], positions[positions % 4 >= 2]


class Link(NamedTuple):
    """A fused step that adds the products at `positions` to `start`. With None, an ordinary add of the link before."""

    positions: np.ndarray | None
    start: np.ndarray
    result: np.ndarray


def chain(a: np.ndarray, b: np.ndarray, total: np.ndarray, rule: Arithmetic) -> Iterator[Link]:
    """Each rounding on the way to total + the sum of a × b along the last axis."""
    span = rule.expanded_k or rule.length
    for first in range(0, a.shape[-1], span):
        run = np.arange(first, min(first + span, a.shape[-1]))
        if rule.expanded_k:
            part = np.zeros(())
            for half in expansion_halves(len(run)):
                link = Link(run[half], part, step(a[..., run[half]], b[..., run[half]], part, rule))
                part = link.result
                yield link
            link = Link(None, total, (total + part).astype(rule.accumulator.dtype).astype(np.float64))
        else:
            link = Link(run, total, step(a[..., run], b[..., run], total, rule))
        total = link.result
        yield link


def dot(a: np.ndarray, b: np.ndarray, c: np.ndarray, rule: Arithmetic) -> np.ndarray:
    """The bits of c + the sum of a × b along the last axis, as a chain of instructions gives them."""
    with np.errstate(all="ignore"):
        x, y, total = values(a, rule.a), values(b, rule.b), values(c, rule.accumulator)
        for link in chain(x, y, total, rule):
            total = link.result
        return result_bits(total, rule)


def result_bits(total: np.ndarray, rule: Arithmetic) -> np.ndarray:
    raw = rule.accumulator.raw
    return np.where(np.isnan(total), raw.type(np.iinfo(raw).max >> 1), total.astype(rule.accumulator.dtype).view(raw))


def scaled_dot(
    a: np.ndarray, b: np.ndarray, c: np.ndarray, scale_a: np.ndarray, scale_b: np.ndarray, rule: Arithmetic
) -> np.ndarray:
    """`dot` for one block-scaled instruction. The scales' last axis counts the blocks."""
    assert rule.scale is not None
    with np.errstate(all="ignore"):
        x, y, z = values(a, rule.a), values(b, rule.b), values(c, rule.accumulator)
        u, v = (values(s, rule.scale).repeat(a.shape[-1] // s.shape[-1], -1) for s in (scale_a, scale_b))
        return result_bits(step(x, y, z, rule, u, v), rule)


def least_exponent(element: ElementType) -> int:
    """ue8m0 has no subnormal numbers."""
    return bool(element.fraction_bits) - element.bias
