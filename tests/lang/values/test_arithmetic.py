"""Operators, conversions and functions of scalars, against numpy."""

import itertools
import operator
import random
import re

import numpy as np
import pytest

import lanewise as lw
from support.kernels import run

INTEGERS = [lw.i8, lw.u8, lw.i16, lw.u16, lw.i32, lw.u32, lw.i64, lw.u64]
INDEX_OPERATORS = ["add", "add", "sub", "mul", "and_", "or_", "xor", "xor", "floordiv", "mod", "lshift", "rshift", "lt"]
FLOATS = [lw.f16, lw.bf16, lw.f32, lw.f64]


def apply(functions, arrays, result, arch="sm_90"):
    """result[n, lane] = functions[n](the lane's element of each array)"""
    first, second = (next(t for t in (*INTEGERS, *FLOATS, lw.e4m3, lw.e5m2) if t.dtype == a.dtype) for a in arrays)

    @lw.kernel(threads=len(arrays[0]))
    def each(a: first[:], b: second[:], out: result[len(functions), len(arrays[0])]):
        x, y = a[lw.thread_id()], b[lw.thread_id()]
        for row, function in enumerate(functions):
            out[row, lw.thread_id()] = result(function(x, y))

    out = np.zeros((len(functions), len(arrays[0])), result)
    launch = run(each, 1, *arrays, out, arch=arch)
    assert not re.search(r"\b(add|sub|mul)\.b?f\d\d", launch.kernel.ptx), "ptxas could fuse what names no rounding"
    return out


def integers(dtype, seed):
    low, high = dtype.limits
    generator = np.random.default_rng(seed)
    edges = np.array([low + 1, high, 1, 2, 3, 7, max(low, -1) or 5, max(low, -7) or 9], dtype)
    return generator.permutation(np.concatenate([edges, generator.integers(low + 1, high, 24, dtype) | 1]))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators_wrap_and_divide_as_numpy_does(dtype):
    names = ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lt", "ge", "eq", "ne"]
    functions = [getattr(operator, name) for name in names] + [
        lambda x, y: x // 8 + x % 8 - x // 7 * (y % 7),
        lambda x, y: (x << (y & 7)) ^ (x >> (y & 7)) ^ (x >> 3) ^ (y << 5),
        lambda x, y: ~x - abs(y) + (-x) ** 3,
    ]
    x, y = integers(dtype, 0), integers(dtype, 1)
    expected = [function(x, y) for function in functions] + [np.minimum(x, y), np.maximum(x, y)]
    assert apply([*functions, lambda x, y: min(x, y), lambda x, y: max(x, y)], (x, y), dtype).tolist() == [
        row.astype(dtype).tolist() for row in expected
    ]


def random_index_expression(generator, depth):
    """As a function of (lane, small, any), and of the type's constructor."""
    if not depth:
        choice = generator.randrange(3)
        return lambda *leaves: leaves[choice]
    left, right = (random_index_expression(generator, generator.randrange(depth)) for _ in range(2))
    name = generator.choice(INDEX_OPERATORS)
    function = getattr(operator, name)
    if name == "lt":
        return lambda *leaves: (left(*leaves) < right(*leaves)).astype(leaves[0].dtype) + left(*leaves)
    if name in ("floordiv", "mod", "lshift", "rshift") or generator.random() < 0.6:
        numbers = [1, 2, 3, 4, 5, 7, 8, 12, 16, 24, 31] + [32, 56, 64, 255, 1024, 1 << 30] * ("shift" not in name)
        number = generator.choice(numbers)
        return lambda *leaves: function(left(*leaves), number)
    return lambda *leaves: function(left(*leaves), right(*leaves))


def check_index_expressions(dtype, seed, count):
    generator = random.Random(seed)
    expressions = [random_index_expression(generator, 9) for _ in range(count)]
    x, y = integers(dtype, seed), integers(dtype, seed + 1)
    functions = [lambda x, y, f=f: f(dtype(lw.lane_id()), x & 63, y) for f in expressions]
    expected = [f(np.arange(32).astype(dtype), x & 63, y).tolist() for f in expressions]
    assert apply(functions, (x, y), dtype).tolist() == expected


@pytest.mark.parametrize("dtype", [lw.i32, lw.u32, lw.i64])
def test_simplifying_index_arithmetic_never_changes_a_value(dtype):
    check_index_expressions(dtype, 0, 60)


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operators_round_once(dtype):
    x, y = (100 * np.random.default_rng(0).standard_normal((2, 64))).astype(dtype)
    functions = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "lt", "ne", "floordiv", "mod")]
    functions += [lambda x, y: -x * y + abs(x), lambda x, y: x * 0.5 + 3]
    expected = [function(x, y) for function in functions]
    expected[6] = np.floor(x.astype(np.float64) / y.astype(np.float64))
    expected[-1] = x * dtype.dtype.type(0.5) + dtype.dtype.type(3)
    lw.assert_same_bits(apply(functions, (x, y), dtype), np.array([row.astype(dtype) for row in expected]))


def test_fma_rounds_once_and_a_product_plus_a_sum_twice():
    x = np.full(32, 1 + 2**-12, np.float32)
    fused, apart = apply([lambda x, y: lw.fma(x, y, -1), lambda x, y: x * y - 1], (x, x), lw.f32)[:, 0]
    assert (fused, apart) == (2**-11 + 2**-24, 2**-11)


@pytest.mark.parametrize("source", [lw.i8, lw.u16, lw.i32, lw.u64, *FLOATS])
def test_every_conversion_gives_numpys_value(source):
    x = np.abs(40 * np.random.default_rng(0).standard_normal(32)).astype(source)
    x = integers(source, 0) if source.is_integer else x
    targets = [*INTEGERS, lw.bool_, lw.f32, lw.f64] + [lw.f16, lw.bf16] * (source.is_float or source.bits == 8)
    out = apply([lambda x, y, t=t: x.astype(t) for t in targets], (x, x), lw.f64)
    assert out.tolist() == [x.astype(target).astype(np.float64).tolist() for target in targets]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_narrowing_rounds_once_to_nearest_even(arch):
    x = np.resize([1 + 2**-8 + 2**-40, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-11 + 2**-40], 32)
    whole = np.full(32, 2**30 + 2**22 + 1, np.int32)
    functions = [lambda x, y: x.astype(lw.bf16), lambda x, y: x.astype(lw.tf32), lambda x, y: y.astype(lw.bf16)]
    bf16, tf32, from_integer = apply(functions, (x, whole), lw.f64, arch)
    assert bf16[:3].tolist() == [1 + 2**-7, 1, 1 + 2**-6]
    assert tf32[3:6].tolist() == [1, 1 + 2**-9, 1 + 2**-10]
    assert from_integer[0] == 2**30 + 2**23


@pytest.mark.parametrize("dtype", [lw.e4m3, lw.e5m2])
def test_fp8_rounds_to_nearest_and_saturates(dtype):
    x = (30 * np.random.default_rng(0).standard_normal(32)).astype(np.float32)
    small = x.astype(dtype)
    x[0] = 1e9
    there, back = apply([lambda x, y: x.astype(dtype), lambda x, y: y], (x, small), lw.f32)
    assert there[1:].tolist() == back[1:].tolist() == small[1:].astype(np.float32).tolist()
    assert there[0] == {lw.e4m3: 448, lw.e5m2: 57344}[dtype]


FUNCTIONS = ["exp", "exp2", "log", "log2", "sqrt", "tanh", "sin", "cos", "floor", "ceil", "isnan"]


@pytest.mark.parametrize(("dtype", "error"), [(lw.f16, 1e-3), (lw.f32, 3e-6), (lw.f64, 1e-14)])
def test_elementary_functions_are_accurate_and_keep_special_values(dtype, error):
    specials = [0, -0.0, 1, -1, 2, -3, np.inf, -np.inf, np.nan, 0.5, 1e-3]
    pairs = np.array(list(itertools.product(specials, repeat=2))).T
    x, y = np.hstack([pairs, np.random.default_rng(0).standard_normal((2, 135)) * [[6], [1]]]).astype(dtype)
    functions = [lambda x, y, name=name: getattr(lw, name)(x) for name in FUNCTIONS]
    out = apply([*functions, lambda x, y: lw.rsqrt(x), lambda x, y: x**y], (x, y), dtype)
    x, y = x.astype(np.float64), y.astype(np.float64)
    with np.errstate(all="ignore"):
        expected = np.array([*(getattr(np, name)(x) for name in FUNCTIONS), 1 / np.sqrt(x), x**y]).astype(dtype)
    for name, row, wanted in zip([*FUNCTIONS, "rsqrt", "pow"], out, expected, strict=True):
        floor = error / 10 if "log" in name or dtype is lw.f16 else 0
        np.testing.assert_allclose(row, wanted, rtol=error, atol=floor, err_msg=name)
