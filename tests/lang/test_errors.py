"""A mistake in a kernel or a launch shows the user's line and says what to do."""

import math

import numpy as np
import pytest

import lanewise as lw

MISTAKES = []


def mistake(message, line):
    return lambda function: MISTAKES.append(pytest.param(function, message, line, id=function.__name__))


@mistake(r"cannot store float32 .*astype", "tile[0, 0] = x[0]")
def narrowing_store(x, tile):
    tile[0, 0] = x[0]


@mistake("Implicit promotion of int32 and uint32", "x[0] = lw.lane_id() + lw.u32(lw.lane_id())")
def signed_with_unsigned(x, tile):
    x[0] = lw.lane_id() + lw.u32(lw.lane_id())


@mistake("registers have no addresses", "lw.registers(32, lw.f32)[lw.lane_id()] = 0")
def run_time_register_index(x, tile):
    lw.registers(32, lw.f32)[lw.lane_id()] = 0


@mistake("y is not assigned on every path", "x[0] = y")
def assigned_on_one_path(x, tile):
    if x[0] > 0:
        y = 1.0
    x[0] = y


@mistake("y is float16 on one run-time path and float32 on another", "x[0] = y")
def two_types(x, tile):
    y = x[0]
    if y > 0:
        y = tile[0, 0]
    x[0] = y


@mistake("a list changes its size", "for i in range(lw.lane_id()):")
def growing_list(x, tile):
    values = []
    for i in range(lw.lane_id()):
        values.append(x[i])


@mistake("compile-time value.*lw.sqrt", "x[0] = math.sqrt(x[1])")
def host_maths(x, tile):
    x[0] = math.sqrt(x[1])


@mistake(r"every thread of the cta.*thread 32 \(warp 1, lane 0\)", "lw.barrier()")
def barrier_in_one_warp(x, tile):
    if lw.warp_id() == 0:
        lw.barrier()


@mistake(
    "differs between the threads of one warp", 'lw.copy(lw.fragment("b", (8, 8), lw.f16), tile[row : row + 8, :8])'
)
def copy_from_a_place_that_varies(x, tile):
    row = lw.i32(x[lw.lane_id()])
    lw.copy(lw.fragment("b", (8, 8), lw.f16), tile[row : row + 8, :8])


@mistake("index 20 is out of range", "tile[12:20]")
def slice_past_the_end(x, tile):
    tile[12:20]


@mistake("needs 8 slots.*too few: 4", 'lw.registers(4, lw.f16).view((8, 32), "(8,4,4,2):(4L,2,1L,1)")')
def too_few_registers(x, tile):
    lw.registers(4, lw.f16).view((8, 32), "(8,4,4,2):(4L,2,1L,1)")


@mistake(r"spread over threads.*\.local", 'lw.fragment("c", (16, 8), lw.f32)[0, 0] = 1')
def element_of_a_fragment(x, tile):
    lw.fragment("c", (16, 8), lw.f32)[0, 0] = 1


@mistake("use lw.mma_sync", "lw.mma(tile, tile, tile)")
def host_mma(x, tile):
    lw.mma(tile, tile, tile)


@mistake("ZeroDivisionError", "x[1 // 0] = 0")
def plain_python_error(x, tile):
    x[1 // 0] = 0


def endless(value):
    return endless(value + 1)


@mistake("recursion has to end at compile time", "return endless(value + 1)")
def recursion(x, tile):
    endless(x[0])


@pytest.mark.parametrize(("helper", "message", "line"), MISTAKES)
def test_a_mistake_is_shown_on_its_line(helper, message, line):
    @lw.kernel(threads=64)
    def caller(x: lw.f32[:]):
        tile = lw.shared((16, 16), lw.f16)
        helper(x, tile)

    with pytest.raises(lw.LanewiseError, match=message) as caught:
        caller.compile()
    _, at, called = str(caught.value).splitlines()[:3]
    assert at.startswith("  at test_errors.py:") and at.endswith(line)
    assert called.startswith("  called from test_errors.py:")


@lw.kernel
def scale(x: lw.f32["n", 4], y: lw.f32["n"], by: lw.f16, count: lw.u8 = 1):  # noqa: F821
    y[lw.lane_id()] = x[lw.lane_id(), 0] * by * count


X, Y = np.ones((32, 4), np.float32), np.ones(32, np.float32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X.astype(np.float64), Y, 1), "x is declared float32, and the array is float64"),
        ((X, Y[:8], 1), r"y is declared with shape \(n=32\)"),
        ((X[:, :2].copy(), Y, 1), r"shape \(n=32, 4\), and the array has \(32, 2\)"),
        ((X, X[:, 0], 1), "contiguous"),
        ((X, [1.0], 1), "numpy array"),
        ((X, Y, "1"), "by is float16"),
        ((X, Y, 1, 256), "256 does not fit"),
        ((X, Y, 1, 0.5), "count is uint8"),
        ((X, Y), "missing a required argument: 'by'"),
    ],
)
def test_arguments_are_held_to_their_annotations(arguments, message):
    with pytest.raises(lw.LanewiseError, match=message):
        scale.launch(1, *arguments)


def test_scalars_arrive_in_their_declared_types_and_buffers_keep_their_names():
    launch = scale.launch(1, X, Y.copy(), 0.1, count=3)
    lw.simulate(launch)
    assert (launch.buffers["y"] == np.float32(np.float16(0.1)) * 3).all()


def test_a_fault_at_run_time_points_at_the_python_line():
    finding = lw.check(scale.launch(1, X[:8].copy(), Y[:8].copy(), 1)).findings[0]
    assert finding.kind == "out-of-bounds" and "y[lw.lane_id()] = x[lw.lane_id(), 0]" in finding.message


def test_misusing_a_kernel_says_how_to_use_it():
    with pytest.raises(TypeError, match=r"scale\.launch\(grid"):
        scale(X, Y, 1)
    with pytest.raises(TypeError, match="n has no value"):
        scale.compile()
    with pytest.raises(TypeError, match="annotate x"):
        lw.kernel(lambda x: None)
    with pytest.raises(ValueError, match="only inside a kernel"):
        lw.lane_id()


def test_the_hosts_mma_in_a_kernel_is_refused_with_the_name_of_the_right_one():
    @lw.kernel
    def product(x: lw.f16[16, 16]):
        lw.mma(x, x, x)

    with pytest.raises(TypeError, match=r"on the host; in a kernel, use lw\.mma_sync"):
        product.compile()
