"""What is traced on `Value`s and compiled equals what numpy computes, for one lane and for a warp."""

import ctypes
from functools import partial
from unittest import mock

import numpy as np
import pytest

from lanewise.backend.conform.values import operand_values
from lanewise.sim.llvm import features
from lanewise.sim.llvm.code import Code, Unit
from lanewise.sim.llvm.machine_code import MachineCode
from lanewise.sim.llvm.outline import outlined, rarely
from lanewise.sim.llvm.tables import look_up
from lanewise.sim.llvm.values import Untranslatable, Value
from lanewise.sim.numerics import approx, approx_traced, conversions
from lanewise.sim.numerics.formats import F16
from lanewise.sim.numerics.integers import elements, packed
from lanewise.specs.types import TYPES

LANES = 4096


def compiled(function, width, like, arrays):
    """`function` gives a list of results, as `like` is."""
    results = [np.zeros(len(arrays[0]), array.dtype) for array in like]

    def body(code, *starts):
        with code.counting(0, len(arrays[0]), width) as i:
            given = [code.load(at + i * a.itemsize, a.dtype, width) for at, a in zip(starts, arrays, strict=False)]
            for at, value, result in zip(starts[len(arrays) :], function(*given), results, strict=True):
                assert value.dtype == result.dtype
                code.store(at + i * value.itemsize, value.spread(width))
        code.end()

    addresses = [array.ctypes.data for array in (*arrays, *results)]
    machine_code = MachineCode(Unit("loop", len(addresses), body))
    ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(addresses))(machine_code.address)(*addresses)
    return results


def assert_as_numpy(function, *types, reference=None, lanes=LANES, any_nan=True):
    bits = operand_values(np.random.default_rng(0), [TYPES[name] for name in types], lanes)
    arrays = [array.view(TYPES[name].carrier) for array, name in zip(bits, types, strict=True)]
    with np.errstate(all="ignore"):
        expected = (reference or function)(*arrays)
    for width in (1, 32):
        for number, pair in enumerate(zip(compiled(function, width, expected, arrays), expected, strict=True)):
            pair = [np.where(np.isnan(x), np.nan, x) if any_nan and x.dtype.kind == "f" else x for x in pair]
            assert np.array_equal(*(x.view(f"u{x.itemsize}") for x in pair)), f"result {number} at width {width}"


@pytest.mark.parametrize("type", ["u8", "s16", "u32", "s32", "u64", "s64"])
def test_integer_operations_are_defined_for_all_operands(type):
    def operations(a, b):
        x, y = (v.view(f"u{v.itemsize}") for v in (a, b))
        arithmetic = [a + b, a - b, a * b, -a, abs(a), x // y, x // 7, np.minimum(a, b), a.clip(3, 99)]
        logic = [a << b, a >> b, ~a ^ b & a, np.bitwise_count(a), a < b, a >= 5, np.isin(a, [1, 32])]
        return [*arithmetic, *logic, *(a.astype(dtype) for dtype in ("i1", "u4", "i8", "f8", bool))]

    assert_as_numpy(operations, type, type)


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_float_operations(type):
    def operations(a, b):
        arithmetic = [a + b, a - b, a * b, a / b, np.sqrt(a), -a, abs(a), np.copysign(a, b), np.nan_to_num(a)]
        whole = [np.rint(a), np.trunc(a), np.floor(a), np.ceil(a), a.astype("f4"), a.astype("f8")]
        tests = [a < b, a != b, np.isnan(a), np.isinf(a), np.isfinite(a), np.signbit(a)]
        sizes = [np.maximum(abs(a), abs(b)), np.minimum(a, 2), np.fmin(abs(a), 256), np.clip(a, -3, 7)]
        return [*arithmetic, *whole, *tests, *sizes, np.select([a < b, a > 1], [b, 2], a)]

    assert_as_numpy(operations, type, type)


def test_exponents_are_taken_and_given_exactly():
    assert_as_numpy(lambda a, n: [*np.frexp(a), np.ldexp(a, n), np.ldexp(a, (n & 4095) - 2048)], "f64", "s32")


def test_packed_elements_lie_along_a_last_axis():
    def operations(a, b):
        x, y = elements(a, np.uint8), elements(b, np.uint8)
        return [packed(x + y), (x < y)[..., 3], packed(x[..., 2:]), packed(elements(a, np.int16) >> 3)]

    assert_as_numpy(operations, "u32", "u32")


@pytest.fixture(params=[True, False], ids=["this CPU", "a plain CPU"])
def either_cpu(request):
    with mock.patch.object(features, "_has", features._has if request.param else lambda *_: False):
        yield


def test_tables_are_never_read_outside(either_cpu):
    rng = np.random.default_rng(0)
    shapes = [(4, "u4"), (51, "i8"), (128, "i2"), (1000, "u2"), (300, "f8")]
    tables = [rng.integers(-(2**62), 2**62, size).astype(dtype) for size, dtype in shapes]
    assert_as_numpy(
        lambda a: [look_up(table, index) for table in tables for index in (a, a & 511)],
        "s32",
        reference=lambda a: [t.take(i.view("u4"), mode="clip") for t in tables for i in (a, a & 511)],
    )


def test_halves_convert_on_any_cpu(either_cpu):
    assert_as_numpy(lambda a: [conversions.to_f32(a, F16)], "f16", lanes=1 << 16, any_nan=False)
    assert_as_numpy(lambda a: [conversions.from_f32(a, F16)], "f32", lanes=1 << 16)


@pytest.mark.parametrize("ftz", [False, True])
def test_the_traced_twins_equal_the_approximate_rules(either_cpu, ftz):
    def results(module, a, b):
        return [module.ex2(a, ftz), module.rcp(a, ftz), *(module.divide(a, b, ftz, full) for full in (False, True))]

    twins, rules = partial(results, approx_traced), partial(results, approx)
    assert_as_numpy(twins, "f32", "f32", reference=rules, lanes=1 << 17, any_nan=False)


def shifted(a, count):
    return a >> count


def evened(a):
    return np.where(a == 255, 0, a)


def test_rules_out_of_line_give_what_they_give_in_line():
    def operations(a, b):
        with_statics = [outlined(shifted, a, 1), outlined(shifted, a, 2), outlined(shifted, b, 1)]
        return [*with_statics, outlined(shifted, a, b), rarely(a, a == 255, evened, a)]

    assert_as_numpy(operations, "u32", "u32")


def test_a_result_is_shared_only_where_every_path_has_computed_it():
    code = Code(Unit("empty", 0, Code.end))
    a = Value(code, "%a", np.uint32)
    before = outlined(shifted, a, 1).name
    with code.when(a == 0):
        inside = outlined(shifted, a, 2).name
    assert outlined(shifted, a, 1).name == before
    assert outlined(shifted, a, 2).name != inside
    code.label("reached_from_elsewhere")
    assert outlined(shifted, a, 1).name != before


@pytest.mark.parametrize("use", [np.sin, np.sort, np.asarray, bool, lambda a: a[0], lambda a: a.shape, np.frexp])
def test_what_has_no_translation_says_so(use):
    with pytest.raises(Untranslatable):
        use(Value(Code(Unit("empty", 0, Code.end)), "%a", np.float32, 32))
