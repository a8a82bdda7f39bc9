"""Operand values that find faults: edges crossed with each other, random bits, and operands that nearly cancel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy import ndarray as Array
from numpy.random import Generator

from lanewise.sim.numerics.conversions import from_f32
from lanewise.sim.numerics.formats import decode, encode, patterns
from lanewise.sim.numerics.integers import packed, raw
from lanewise.specs.types import ElementType

# Powers of two at which some integer or floating-point format ends.
_LIMITS = (-149, -133, -126, -24, -16, -14, -9, -6, 0, 7, 8, 9, 11, 15, 16, 23, 24, 31, 32, 52, 63, 64, 127, 128)


def from_numbers(x: Array, type: ElementType) -> Array:
    """The bits of the nearest values of a floating-point type."""
    with np.errstate(all="ignore"):
        return raw(x if type.bits == 64 else encode(x, type))


def _is_small(type: ElementType) -> bool:
    """fp4, fp6 and the scales, all of whose values are edges."""
    return type.kind == "float" and type.element.dtype is None


@cache
def edges(type: ElementType) -> Array:
    """The bits of the values at which behaviour changes."""
    if type.kind == "pred":
        return np.array([0, 1], np.uint8)
    if type.count > 1:
        single = edges(type.element)
        return packed(np.stack([single, np.roll(single, 7)], axis=-1))
    if _is_small(type):
        return np.arange(1 << type.bits, dtype=np.uint8)
    top = 1 << type.bits - 1
    if type.kind != "float":
        small = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 33, 63, 64, 127, 128, 255, 256, 257]
        large = [top - 1, top, top + 1, top >> 1, 0x7FFF, 0x8000, 0xFFFF, 0x7FFFFF, 0x800000, 2**31, 2**32 - 1, 2**32]
        return np.unique(np.array([x % (2 * top) for x in (*small, *large, -1, -2, -128, -129)], type.raw))
    bits = patterns(type)
    quiet = bits.infinity | bits.least_normal >> 1
    signed = [0, 1, bits.least_normal, bits.one, bits.largest, bits.infinity, bits.nan & ~8]
    signed += from_numbers(np.array([0.5, 1.5, 2.0]), type).tolist()
    positive = [bits.least_normal - 1, bits.least_normal + 1, bits.one - 1, bits.one + 1]
    positive += [quiet, bits.infinity | 1, bits.nan, *from_numbers(np.array([2.5, 3.0]), type).tolist()]
    return np.unique(np.array([*signed, *(x | top for x in signed), *positive], type.raw))


def random_bits(rng: Generator, dtype: np.dtype, shape: int | tuple[int, ...]) -> Array:
    return rng.integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def _with_runs(rng: Generator, bits: Array, longest: int) -> Array:
    """Ends each value in a run of zeros or ones, give or take 1: ties and near ties at every precision."""
    run = (bits.dtype.type(1) << rng.integers(0, longest + 1, bits.shape).astype(bits.dtype)) - 1
    return (bits & ~run) + rng.integers(-1, 2, bits.shape).astype(bits.dtype)


def _mix(rng: Generator, *choices: Array) -> Array:
    return np.choose(rng.integers(0, len(choices), choices[0].shape), choices)


def random_values(rng: Generator, type: ElementType, count: int) -> Array:
    if type.kind == "pred" or _is_small(type):
        return rng.choice(edges(type), count)
    if type.count > 1:
        return packed(random_values(rng, type.element, 2 * count).reshape(count, 2))
    anything = random_bits(rng, type.raw, count)
    if type.kind != "float":
        short = _with_runs(rng, anything >> rng.integers(0, type.bits, count).astype(type.raw), type.bits // 2)
        return _mix(rng, anything, anything, short, ~short, rng.integers(0, 70, count).astype(type.raw))
    limits = [e for e in _LIMITS if -type.bias - type.fraction_bits <= e <= type.bias + 1]
    exponents = rng.choice([*limits, -type.bias, -type.bias // 2, type.bias // 2], count) + rng.integers(-2, 1, count)
    near_limit = from_numbers(np.ldexp(rng.uniform(1, 2, count) * rng.choice([-1, 1], count), exponents), type)
    ordinary = from_numbers(rng.standard_normal(count) * 4, type)
    return _mix(rng, anything, ordinary, *(_with_runs(rng, x, type.fraction_bits) for x in (near_limit, ordinary)))


def _related(rng: Generator, type: ElementType, earlier: Sequence[Array]) -> Array:
    """A last operand with which the earlier ones nearly cancel, or give nearly the least normal number."""
    element = type.element
    with np.errstate(all="ignore"):
        x = np.prod([decode(a.view(element.raw), element) for a in earlier], axis=0)
        least = 2.0 ** (1 - element.bias)
        bits = from_numbers(_mix(rng, -x, x, least / x, x / least) if len(earlier) == 1 else -x, element)
    return (bits + rng.integers(-1, 2, bits.shape).astype(bits.dtype)).view(type.raw)


def operand_values(rng: Generator, types: Sequence[ElementType], lanes: int) -> list[Array]:
    """For each operand, its bits in every lane. The edges come first, in as many combinations as fill half."""
    if len(types) == 1 and types[0].kind != "pred" and 2 ** types[0].bits <= lanes:
        return [np.arange(lanes).astype(types[0].raw)]
    columns = [random_values(rng, type, lanes) for type in types]
    floats = [i for i, type in enumerate(types) if type.kind == "float" and type is types[0]]
    if len(floats) > 1:
        tail = slice(lanes - lanes // 6, None)
        columns[floats[-1]][tail] = _related(rng, types[0], [columns[i][tail] for i in floats[:-1]])
    crossed = [i for i, type in enumerate(types) if type.kind != "pred"]
    sizes = [len(edges(types[i])) for i in crossed]
    if crossed:
        chosen = rng.choice(math.prod(sizes), min(math.prod(sizes), lanes // 2), replace=False)
        for i, places in zip(crossed, np.unravel_index(np.sort(chosen), sizes), strict=True):
            columns[i][: len(chosen)] = edges(types[i])[places]
    return columns


def matrix_values(rng: Generator, type: ElementType, groups: int, words: int, is_accumulator: bool = False) -> Array:
    """(groups, words) registers full of matrix elements. Group g has values of kind g % 8 in every operand, since
    a single NaN or huge term would hide the rounding of all the others."""
    word = np.dtype(np.uint64 if type.bits == 64 else np.uint32)
    if _is_small(type):  # in a byte, whose other bits are zeros
        return random_bits(rng, word, (groups, words)) & (0x3C3C3C3C if type.bits == 4 else 0x3F3F3F3F)
    if type.kind != "float":
        bits = random_bits(rng, word, (groups, words))
        if is_accumulator:  # near the ends of the range, for .satfinite
            bits[1::2] = (bits[1::2] >> 16) + (2**31 - 2**15)
        return bits
    shape = (groups, words * word.itemsize // type.size)
    power = 2 if is_accumulator else 1  # an accumulator is of the size of a product
    reach = min(type.bias // 2, 30)
    spread = np.array([0, 0, 3, reach, 2, 2, 1, 1])[np.arange(groups) % 8, None]
    low, high = (-type.bias - 3, type.bias) if is_accumulator else (-type.bias // 2 - 4, type.bias // 2)
    centre = np.array([0, 0, 0, 0, low, high, 0, 0])[np.arange(groups) % 8, None]
    # In float32 where that will do, since the suite spends much of its time here.
    real = np.float64 if type.bits == 64 else np.float32
    exponents = (centre - power * spread).astype(np.int32) + (
        rng.random(shape, np.float32) * np.float32(2 * power * spread + 1)
    ).astype(np.int32)
    with np.errstate(all="ignore"):
        x = np.ldexp(rng.standard_normal(shape, real), exponents)
        x[1::8] = np.abs(x[1::8])
        x[6::8] *= rng.random(x[6::8].shape) < 0.3
        bits = raw(x) if type.bits >= 32 else from_f32(x, type)  # a tf32 keeps the low bits that must be ignored
    special = bits[7::8]
    is_edge = rng.random(special.shape) < 0.03
    special[is_edge] = rng.choice(edges(type), np.count_nonzero(is_edge))
    return bits.view(word)


def scale_values(rng: Generator, type: ElementType, groups: int, words: int) -> Array:
    """(groups, words) registers full of block scales, of sizes that suit the kinds of `matrix_values`."""
    kind, shape = np.arange(groups)[:, None] % 8, (groups, 4 * words)
    nan = (1 << type.exponent_bits + type.fraction_bits) - 1
    centre = (type.bias + np.array([0, 0, 0, 0, -type.bias // 2 - 4, type.bias // 2 - 4, 0, 0])) << type.fraction_bits
    spread = np.array([1, 1, 4, 20, 3, 3, 1, 1]) << type.fraction_bits
    codes = (centre[kind] + rng.integers(-spread[kind], spread[kind] + 1, shape)).clip(0, nan - 1)
    is_edge = (kind == 7) & (rng.random(shape) < 0.03)
    return np.where(is_edge, rng.choice([0, 1, nan - 1, nan], shape), codes).astype(np.uint8).view(np.uint32)
