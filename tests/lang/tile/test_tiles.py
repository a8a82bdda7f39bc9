"""Loads, stores and the operations on tiles, against numpy."""

import math

import numpy as np
import pytest

import lanewise as lw
import lanewise.tile as lt
from support.kernels import run
from support.tile_expressions import check_random_expression


def numbers(shape, dtype=np.float32, seed=0):
    return (20 * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_expression_equals_numpy(seed):
    check_random_expression(seed)


@pytest.mark.parametrize("padding", [0, -0.0, math.nan, math.inf, -math.inf])
def test_a_load_pads_and_a_store_drops_what_is_outside(padding):
    @lt.kernel
    def widen(x, wide, back):
        index = lt.bid(0), lt.bid(1)
        tile = lt.load(x, index, (4, 8), padding)
        lt.store(wide, index, tile)
        lt.store(back, index, tile)

    x, wide, frame = numbers((6, 11), np.float16), np.ones((8, 16), np.float32), np.ones((8, 16), np.float16)
    run(widen, (2, 2), x, wide, frame[:6, :11], clean=True)
    expected = np.pad(x, ((0, 2), (0, 5)), constant_values=padding)
    np.testing.assert_array_equal(wide, expected)
    assert (np.signbit(wide) == np.signbit(expected)).all()
    assert (frame == np.pad(x, ((0, 2), (0, 5)), constant_values=1)).all()


def test_order_permutes_axes_and_branches_on_rank_and_constants_cost_nothing():
    @lt.kernel
    def turn(x, out, factor, twice: lt.const):
        if x.ndim == 3:
            tile = lt.load(x, (lt.bid(0), 0, 0), (4, 2, 8), order=(2, 0, 1))
            lt.store(out, (lt.bid(0), 0, 0), tile * factor if twice else tile)
        else:
            lt.store(out, (0, 0), lt.load(x, (0, 0), (64, 32)), order="F")

    x, out = numbers((2, 16, 8))[:, ::-2], np.zeros((8, 2, 8), np.float32)
    assert "bra" not in run(turn, 2, x, out, 2, True, clean=True).kernel.ptx
    assert (out == 2 * x.transpose(2, 0, 1)).all()
    x, out = numbers((64, 32)), np.zeros((32, 64), np.float32)
    run(turn, 1, x, out, 2, True, clean=True)
    assert (out == x.T).all()


def test_a_tile_wholly_outside_its_array_is_reported():
    @lt.kernel
    def beyond(x):
        lt.store(x, lt.bid(0), lt.ones(8))

    x = np.zeros(12, np.float32)
    with pytest.raises(lw.LanewiseError, match=r"lt\.store\(x, lt.bid.*tile_wholly_outside_x"):
        lw.simulate(beyond.launch(3, x))
    assert not x.any()


def test_loops_and_branches_carry_tiles_and_rank_0_tiles_steer_them():
    @lt.kernel
    def halve(x, counts):
        tile, count, total = lt.load(x, lt.bid(0), 64), lt.load(counts, lt.bid(0), ()), 0.0
        while lt.max(abs(tile)) > 1:
            tile = tile * 0.5
            if count % 2 == 0:
                tile = tile * 0.5
            count += lt.num_blocks(0)
        for i in range(count):
            total += lt.full((), i, lw.f32)
        lt.store(x, lt.bid(0), tile + total)
        lt.store(counts, lt.bid(0), count)

    x, counts = numbers(128), np.array([1, 2], np.int32)
    expected, steps = x.reshape(2, 64).copy(), [1, 2]
    for block in range(2):
        while abs(expected[block]).max() > 1:
            expected[block] *= 0.5 if steps[block] % 2 else 0.25
            steps[block] += 2
        expected[block] += sum(range(steps[block]))
    run(halve, 2, x, counts, clean=True)
    assert counts.tolist() == steps and (x == expected.ravel()).all()


def test_a_tile_sees_memory_as_it_was_when_it_was_loaded():
    @lt.kernel
    def shuffle(x, alias, out):
        old = lt.load(x, (0, 0), (16, 16))
        lt.store(x, (0, 0), old.T + 1)
        lt.store(out, (0, 0), lt.load(alias, (0, 0), (16, 16)) * 2 + old)

    x, out = numbers((16, 16)), np.zeros((16, 16), np.float32)
    expected = (x + 1) * 2 + x
    run(shuffle, 1, x, x.T, out, clean=True)
    assert (out == expected).all()


def test_extract_takes_a_run_time_index():
    @lt.kernel
    def parts(x, out):
        tile = lt.load(x, (0, 0), (16, 32))
        lt.store(out, (0, lt.bid(0)), lt.extract(tile, (lt.bid(0), 1), (4, 16)) + lt.extract(tile, (3, 5), ()))

    x, out = numbers((16, 32)), np.zeros((4, 64), np.float32)
    run(parts, 4, x, out, clean=True)
    assert (out == np.hstack(np.split(x[:, 16:], 4)) + x[3, 5]).all()


def test_gather_and_scatter_skip_masked_and_out_of_range_indices():
    @lt.kernel
    def move(x, rows, got, put):
        row, column = lt.load(rows, 0, 8)[:, None], lt.arange(4)
        tile = lt.gather(x, (row, column), mask=column != 1, padding=-5)
        lt.store(got, (0, 0), tile + lt.gather(x, (row, 99)))
        lt.scatter(put, (row, column - 1), tile, mask=row != 4)

    x, rows = numbers((6, 3)), np.array([5, -1, 0, 6, 2, 1 << 40, 4, 1])
    got, put = np.zeros((8, 4), np.float32), np.zeros((6, 3), np.float32)
    run(move, 1, x, rows, got, put, clean=True)
    wanted, placed = np.full((8, 4), -5, np.float32), np.zeros_like(put)
    for place, row in enumerate(rows):
        if 0 <= row < 6:
            wanted[place, [0, 2]] = x[row, [0, 2]]
            placed[row] = wanted[place, 1:] * (row != 4)
    assert (got == wanted).all() and (put == placed).all()


def test_atomics_happen_once_for_each_element_and_return_what_was_there():
    @lt.kernel
    def tally(values, counts, cells, before):
        lt.atomic("add", counts, lt.load(values, lt.bid(0), 16), 1)
        mine = lt.bid(0) * 8 + lt.arange(8)
        lt.store(before, lt.bid(0), lt.cumsum(lt.atomic("cas", cells, mine, -1, expected=lt.full(8, 3))))

    values, counts = np.random.default_rng(0).integers(-1, 6, 32, np.int32), np.zeros(5, np.int32)
    cells, before = np.arange(16, dtype=np.int32) % 5, np.zeros(16, np.int32)
    old = cells.copy()
    run(tally, 2, values, counts, cells, before, clean=True)
    assert counts.tolist() == [(values == n).sum() for n in range(5)]
    assert (cells == np.where(old == 3, -1, old)).all() and (before == old.reshape(2, 8).cumsum(1).ravel()).all()


def test_elementwise_functions_apply_to_every_element():
    names = ["exp", "exp2", "log", "log2", "sqrt", "tanh", "sin", "cos", "floor", "ceil", "abs", "isnan"]

    @lt.kernel
    def each(x, out):
        tile = lt.load(x, (0, 0), (1, 64))
        results = [getattr(lt, name)(tile) for name in names] + [lt.rsqrt(tile), lt.pow(tile, 1.7), 2**tile]
        for row, result in enumerate(results):
            lt.store(out, (row, 0), result)

    x, out = abs(numbers((1, 64))) / 8, np.zeros((15, 64), np.float32)
    run(each, 1, x, out)
    expected = [*(getattr(np, name)(x) for name in names), x**-0.5, x**1.7, 2**x]
    np.testing.assert_allclose(out, np.vstack(expected), rtol=2e-6, atol=3e-7)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_astype_breaks_ties_to_even_in_tf32_too(arch):
    @lt.kernel
    def narrow(x):
        lt.store(x, 0, lt.load(x, 0, 4).astype(lw.tf32).astype(lw.f32))

    x = np.array([1 + 2**-11, 1 + 3 * 2**-11, -1 - 2**-11 - 2**-23, math.nan], np.float32)
    run(narrow, 1, x, arch=arch, twin=False)
    np.testing.assert_array_equal(x, [1, 1 + 2**-9, -1 - 2**-10, math.nan])


def test_a_float_argument_keeps_its_bits_beside_float64_arrays():
    @lt.kernel
    def shift(x, by):
        lt.store(x, 0, lt.load(x, 0, 2) + by)

    x = np.zeros(2)
    lw.simulate(shift.launch(1, x, 0.1))
    assert (x == 0.1).all()


def result_type(left, right):
    found = []

    @lt.kernel
    def add():
        found.append((lt.ones(2, left) + (right if isinstance(right, int | float) else lt.ones(2, right))).dtype)

    add.build()
    return found[0]


def test_promotion_goes_by_class_and_then_by_width():
    pairs = [(lw.bool_, lw.i8), (lw.i8, lw.i32), (lw.i64, lw.f16), (lw.u8, lw.u16), (lw.bf16, lw.f32), (lw.f32, lw.f64)]
    assert all(result_type(low, high) is result_type(high, low) is high for low, high in pairs)
    literals = [
        (lw.i8, 1, lw.i8),
        (lw.f16, 1.5, lw.f16),
        (lw.f16, 1, lw.f16),
        (lw.u8, 1.5, lw.f32),
        (lw.bool_, 1, lw.i32),
    ]
    assert all(result_type(dtype, literal) is result for dtype, literal, result in literals)
    for left, right in [(lw.i32, lw.u8), (lw.f16, lw.bf16), (lw.tf32, lw.f32), (lw.e5m2, lw.i8)]:
        with pytest.raises(lt.TileTypeError, match=f"Implicit promotion of {left} and {right}"):
            result_type(left, right)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: lt.zeros((4, 3)), "not a power of two"),
        (lambda x: lt.zeros(x.shape), "compile-time integers"),
        (lambda x: lt.zeros((4096, 4096)), "use a smaller tile"),
        (lambda x: lt.store(x, (0, 0), lt.zeros(4, lw.f16)), "does not have the rank"),
        (lambda x: lt.store(x, (0, 0), lt.zeros((4, 4))), "cannot store float32"),
        (lambda x: lt.load(x, 0, (4, 4)), "needs 2 indices"),
        (lambda x: lt.zeros(4) + lt.zeros(8), "Incompatible shapes"),
        (lambda x: 1 if lt.zeros(4) > 0 else 2, "reduce it, or use where"),
        (lambda x: lt.sum(lt.zeros(4), 1), "axis 1"),
        (lambda x: lt.zeros(4).max(), r"lt.max\(tile\)"),
        (lambda x: lt.zeros(4).to(lw.f16), "astype"),
        (lambda x: lt.arange(0, 256), "starts at 0"),
        (lambda x: np.exp(lt.zeros(4)), "numpy works on compile-time values only"),
        (lambda x: x[0, 0], "with load or gather"),
        (lambda x: lt.cat([lt.zeros(4)] * 3), "not a power of two"),
        (lambda x: lt.zeros(4, lw.u8) + 300, "300 does not fit in uint8"),
    ],
)
def test_a_mistake_with_tiles_is_a_tile_type_error_on_its_line(body, message):
    @lt.kernel
    def wrong(x):
        body(x)

    with pytest.raises(lt.TileTypeError, match=f"(?s){message}.*at test_tiles.py:.*lambda x"):
        wrong.build(np.zeros((4, 4), np.float16))


@pytest.mark.parametrize("index", [2**32, -(2**32), np.uint64(2**63)])
def test_a_64_bit_index_of_a_tile_is_not_cut(index):
    @lt.kernel
    def mark(out, i):
        lt.store(out, i, lt.ones(4))

    out = np.zeros(8, np.float32)
    with pytest.raises(lw.LanewiseError, match="tile_wholly_outside_out"):
        lw.simulate(mark.launch(1, out, index))
    lw.simulate(mark.launch(1, out, np.int64(1)))
    assert out.tolist() == [0] * 4 + [1] * 4
