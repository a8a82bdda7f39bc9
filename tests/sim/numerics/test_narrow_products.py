"""Blackwell's products of fp8, fp6 and fp4: the compiled step against its reference, and both against known results."""

import ml_dtypes
import numpy as np
import pytest

from lanewise.sim.numerics.formats import decode
from lanewise.sim.numerics.tensor.narrow import narrow_product
from lanewise.sim.numerics.tensor.reference import dot, scaled_dot
from lanewise.specs.architectures import architecture
from lanewise.specs.arithmetic import narrow_arithmetic
from lanewise.specs.types import TYPES

DTYPES = {"e2m1": "float4_e2m1fn", "e2m3": "float6_e2m3fn", "e3m2": "float6_e3m2fn", "ue8m0": "float8_e8m0fnu"}


def rule_of(a, b, c="f32", scale=None, packed=False):
    return narrow_arithmetic(architecture("sm_120"), TYPES[a], TYPES[b], TYPES[c], TYPES.get(scale), packed)


def operands(rng, rule, k):
    a, b = (rng.integers(0, 256, shape, np.uint8) for shape in ((4, 9, k), (4, k, 7)))
    a[1:] &= 0xBF  # so that few are NaN
    b[1:] &= 0xBF
    a[2] *= rng.random(a[2].shape) < 0.1
    c = rng.standard_normal((4, 9, 7)) * 2.0 ** rng.integers(-20, 12, (4, 9, 7)) * (rng.random((4, 9, 7)) < 0.7)
    c[3] *= 2.0**-130
    return a, b, c.astype(rule.accumulator.dtype).view(rule.accumulator.raw)


@pytest.mark.parametrize(("name", "dtype"), [*DTYPES.items(), ("ue4m3", "float8_e4m3fn")])
def test_every_code_has_the_value_that_ml_dtypes_gives_it(name, dtype):
    codes = np.arange(128 if name == "ue4m3" else 1 << TYPES[name].bits, dtype=np.uint8)
    np.testing.assert_array_equal(decode(codes, TYPES[name]), codes.view(getattr(ml_dtypes, dtype)).astype(float))


@pytest.mark.parametrize("types", ["e4m3 e5m2 f32", "e2m1 e3m2 f32", "e2m3 e4m3 f16", "e5m2 e2m1 f16"])
def test_a_plain_product_equals_the_reference(types):
    rule = rule_of(*types.split())
    a, b, c = operands(np.random.default_rng(0), rule, 70)
    expected = dot(a[:, :, None], b.swapaxes(1, 2)[:, None], c, rule)
    np.testing.assert_array_equal(narrow_product(a, b, c, rule), expected)


@pytest.mark.parametrize(
    ("a", "scale", "blocks"), [("e4m3", "ue8m0", 1), ("e3m2", "ue8m0", 1), ("e2m1", "ue8m0", 2), ("e2m1", "ue4m3", 4)]
)
def test_a_scaled_product_equals_the_reference(a, scale, blocks):
    rng, rule = np.random.default_rng(1), rule_of(a, "e2m1", "f32", scale, packed=blocks > 1)
    a, b, c = operands(rng, rule, rule.length)
    u, v = (rng.integers(120, 134, shape, np.uint8) for shape in ((4, 9, blocks), (4, blocks, 7)))
    u[0], u[3] = rng.integers(0, 256, u[0].shape), rng.integers(0, 8, u[0].shape)
    expected = scaled_dot(a[:, :, None], b.swapaxes(1, 2)[:, None], c, u[:, :, None], v.swapaxes(1, 2)[:, None], rule)
    np.testing.assert_array_equal(narrow_product(a, b, c, rule, u, v), expected)


@pytest.mark.parametrize(("packed", "expected"), [(False, 0), (True, 2**-30)])
def test_packed_fp4_keeps_ten_more_bits_of_c_beside_products_that_cancel(packed, expected):
    rule = rule_of("e2m1", "e2m1", "f32", "ue8m0", packed)
    a, b = np.zeros((2, 1, 1, rule.length), np.uint8)
    a[..., :2], b[..., :2] = (2, 2), (2, 10)  # 1 × 1 and 1 × -1
    one, c = np.full((1, 1, 1), 127, np.uint8), np.float32([[[2**-30]]]).view(np.uint32)
    assert narrow_product(a, b.swapaxes(1, 2), c, rule, one, one).view(np.float32) == expected
