"""IEEE arithmetic against exact fractions, and the compiled loops against their numpy twins."""

import math
from fractions import Fraction

import numpy as np
import pytest

from lanewise.backend.conform.values import operand_values
from lanewise.sim.numerics import conversions, doubles, floats
from lanewise.sim.numerics.elementwise import run, select
from lanewise.sim.numerics.formats import BF16, F16, F32, F64, canonical, decode, encode
from lanewise.sim.numerics.integers import raw
from lanewise.specs.types import TYPES

ROUNDINGS = ["rn", "rz", "rm", "rp"]
MANY = 1 << 15


@pytest.fixture(autouse=True)
def no_warnings():
    with np.errstate(all="ignore"):
        yield


def operands(type, count, lanes):
    return [bits.view(type.carrier) for bits in operand_values(np.random.default_rng(count), [type] * count, lanes)]


def rounded(exact, type, rounding):
    """The textbook rule, on a fraction that is not zero."""
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, 1 - type.bias) - type.fraction_bits)
    value = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[rounding](exact / step) * step
    largest = (2 - Fraction(2) ** -type.fraction_bits) * 2**type.bias
    size = abs(value)
    if size > largest:
        size = math.inf if rounding in ("rn", "rp" if exact > 0 else "rm") else largest
    return float(size) if exact > 0 else -float(size)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(
    ("name", "count", "rule", "types"),
    [
        ("add", 2, lambda a, b: a + b, (F16, BF16, F32, F64)),
        ("mul", 2, lambda a, b: a * b, (F16, BF16, F32, F64)),
        ("fma", 3, lambda a, b, c: a * b + c, (F16, BF16, F32, F64)),
        ("div", 2, lambda a, b: b and a / b, (F32, F64)),
    ],
)
def test_a_result_is_the_exact_one_rounded_once(name, count, rule, types, rounding):
    for type in types:
        given = operands(type, count, 400)
        results = decode(getattr(floats, name)(*given, type, rounding), type)
        checked = 0
        for result, *values in zip(results.tolist(), *(decode(a, type).tolist() for a in given), strict=True):
            if all(map(math.isfinite, values)) and (exact := rule(*map(Fraction, values))):
                assert result.hex() == rounded(exact, type, rounding).hex(), (type, values)
                checked += 1
        assert checked > 100


@pytest.mark.parametrize("type", [F32, F64])
def test_directed_roots_bracket_the_true_root(type):
    (a,) = operands(type, 1, 500)
    a = a[(a > 0) & np.isfinite(a)]
    for x, low, high in zip(a, floats.sqrt(a, type, "rm"), floats.sqrt(a, type, "rp"), strict=True):
        square = Fraction(float(x))
        assert Fraction(float(low)) ** 2 <= square <= Fraction(float(high)) ** 2
        assert high == (low if Fraction(float(low)) ** 2 == square else np.nextafter(low, x.dtype.type(np.inf)))


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("source", ["s32", "u64", "s64"])
def test_integers_convert_with_one_rounding(source, rounding):
    (a,) = operands(TYPES[source], 1, 200)
    for type in (F16, BF16, F32, F64):
        expected = [x and rounded(Fraction(x), type, rounding) for x in a.tolist()]
        assert decode(conversions.from_integer(a, type, rounding), type).tolist() == expected


@pytest.mark.parametrize("ftz", [False, True])
@pytest.mark.parametrize(("type", "rounding"), [(F16, "rn"), (BF16, "rn"), *((F32, mode) for mode in ROUNDINGS)])
def test_compiled_arithmetic_equals_the_reference(type, rounding, ftz):
    one, zero = (encode(np.array([x]), type) for x in (1.0, 0.0 if rounding == "rm" else -0.0))
    a, b, c = operands(type, 3, MANY)
    x, y = operands(type, 2, MANY)
    for result, terms in [
        (floats.fma(a, b, c, type, rounding, ftz), (a, b, c)),
        (floats.add(x, y, type, rounding, ftz), (x, one, y)),
        (floats.sub(x, y, type, rounding, ftz), (y, encode(np.array([-1.0]), type), x)),
        (floats.mul(x, y, type, rounding, ftz), (x, y, zero)),
    ]:
        assert np.array_equal(raw(result), raw(floats.fma_reference(*terms, type, rounding, ftz)))


def test_flushing_decides_before_a_result_is_rounded_up_to_normal():
    a, b = np.full(MANY, 2.0**-126, np.float32), np.float32([1 - 2.0**-24])
    assert (floats.mul(a, b) == a).all()
    assert not floats.mul(a, b, ftz=True).any()


def test_the_compiled_f64_fma_equals_the_exact_one():
    given = operands(F64, 3, 3000)
    expected = np.array([doubles.exact_fma(*values) for values in zip(*(a.tolist() for a in given), strict=True)])
    assert np.array_equal(raw(canonical(run("fma_f64", np.float64, *given), F64)), raw(canonical(expected, F64)))


@pytest.mark.parametrize("type", [F16, BF16, F32])
def test_compiled_extremes_equal_the_reference(type):
    a, b = operands(type, 2, MANY)
    assert np.array_equal(raw(floats.maximum(a, b, type)), raw(floats.extreme_reference(a, b, type, greater=True)))
    assert np.array_equal(raw(floats.minimum(a, b, type)), raw(floats.extreme_reference(a, b, type, greater=False)))


@pytest.mark.parametrize("name", ["f16", "bf16", "e4m3", "e5m2"])
def test_quick_narrowing_equals_the_reference(name):
    (a,) = operands(F32, 1, 4 * MANY)
    assert np.array_equal(conversions.from_f32(a, TYPES[name]), encode(decode(a, F32), TYPES[name]))


def test_every_half_widens_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16)
    assert np.array_equal(raw(conversions.to_f32(halves, F16)), raw(encode(decode(halves, F16), F32)))


@pytest.mark.parametrize("dtype", [np.uint16, np.float32, np.int64])
def test_selection_equals_numpys(dtype):
    rng = np.random.default_rng(0)
    condition, a, b = rng.random((40, 1, 32)) < 0.5, np.full((1, 1, 1), 7, dtype), rng.integers(99, size=(40, 4, 32))
    assert np.array_equal(select(condition, a, b.astype(dtype)), np.where(condition, a, b))


@pytest.mark.parametrize("name", ["f32", "f16x2", "f64"])
def test_operands_broadcast_and_uniform_axes_stay_uniform(name):
    type = TYPES[name]
    a, b, c = operands(type, 3, 2048)
    a, b, c = a.reshape(64, 1, 32), b[-32:].reshape(1, 1, 32), c[-1:].reshape(1, 1, 1)
    result = floats.fma(a, b, c, type)
    assert result.shape == (64, 1, 32)
    assert np.array_equal(raw(result), raw(floats.fma(*(x.copy() for x in np.broadcast_arrays(a, b, c)), type)))
