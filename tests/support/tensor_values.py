"""Operand bits that tell tensor-core designs apart."""

import numpy as np

from lanewise.specs.types import TYPES, unsigned

KINDS = ("normal", "wide", "tiny", "huge", "special", "zeros", "bits", "near")


def element_bits(rng, name, kind, shape, accumulator=False):
    """Raw elements of the type `name`, of one kind."""
    element = TYPES[name]
    raw = unsigned(element.bits)
    noise = rng.integers(0, 1 << element.bits, shape, dtype=raw)
    if kind == "bits":
        return noise
    if element.kind != "float":
        if not accumulator:
            return noise | raw.type((1 << element.bits) // 2 - 1) if kind == "huge" else noise
        # Sums cross the ends of the s32 range, and come back.
        reach = 1 << 3 + 2 * KINDS.index(kind)
        return (2**31 + rng.integers(-reach, reach, shape)).astype(raw)

    fraction = element.bits - 1 - element.exponent_bits
    top, bias = (1 << element.exponent_bits) - 1, element.bias
    # Where products of two operands reach the ends of the accumulator's range.
    small, large = (0, top - 1) if accumulator else (max(bias // 2 - 6, 0) * (bias > 15), bias + bias // 2)
    low, high = {
        "wide": (bias - 14, bias + 6),
        "tiny": (small - 3, small + 4),
        "huge": (large - 3, large),
        "near": (bias, bias),
    }.get(kind, (bias - 3, bias + 1))
    exponent = np.clip(rng.integers(low, high + 1, shape), 0, top - 1).astype(raw)
    sign, ones = 1 << element.bits - 1, (1 << fraction) - 1
    bits = noise & raw.type(sign | ones) | exponent << raw.type(fraction)
    if kind == "near":
        bits |= raw.type(ones - (ones >> 4))
        bits &= raw.type(sign - 1)
    if kind == "zeros":
        bits = np.where(rng.random(shape) < 0.85, noise & raw.type(sign), bits)
    if kind == "special":
        infinity = raw.type(top << fraction)
        edges = [noise | infinity, noise & raw.type(sign) | infinity, infinity | raw.type(1), raw.type(sign - 1)]
        edges += [noise & raw.type(sign), noise & raw.type(sign | ones)]
        for edge in edges:
            bits = np.where(rng.random(shape) < (0.08 if accumulator else 0.012), edge, bits)
    return bits


def words(rng, name, count, accumulator=False):
    """`count` registers' worth of packed elements for each kind: an array of shape (kinds, count)."""
    width = TYPES[name].bits
    name = name if width >= 8 else "u8"
    word = unsigned(max(width, 32))
    size = count * word.itemsize // TYPES[name].size
    return np.stack([element_bits(rng, name, kind, size, accumulator).view(word) for kind in KINDS])


def metadata(rng, name, count, ordered):
    """`count` random valid metadata registers for each kind."""
    valid = [4, 14] if name == "tf32" else [4, 8, 9, 12, 13, 14] + [1, 2, 3, 6, 7, 11] * (not ordered)
    nibbles = rng.choice(valid, (len(KINDS), count, 8)).astype(np.uint32)
    return (nibbles << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32)
