"""Buffers, ids, scopes, shuffles, atomics, asynchronous copies and reductions."""

import math

import numpy as np
import pytest

import lanewise as lw
from support.kernels import run


def test_ids_follow_the_linear_thread_number_in_a_three_dimensional_cta():
    @lw.kernel(threads=(8, 4, 8))
    def ids(out: lw.i32[2, 3, 256, 8]):
        mine = out[lw.cta_id(0), lw.cta_id(1), lw.thread_id()]
        values = lw.lane_id(), lw.warp_id(), lw.warp_in_warpgroup(), lw.warpgroup_id()
        for place, value in enumerate([*values, *map(lw.thread_id, range(3)), lw.cta_count(1) + lw.thread_count()]):
            mine[place] = value

    out, t = np.zeros((2, 3, 256, 8), np.int32), np.arange(256)
    run(ids, (2, 3), out, clean=True)
    assert (out == np.stack([t % 32, t // 32, t // 32 % 4, t // 128, t % 8, t // 8 % 4, t // 32, 0 * t + 259], 1)).all()


def test_barriers_of_each_scope_order_shared_memory_under_branches_on_ids():
    @lw.kernel(threads=256)
    def rotate(out: lw.i32[256], scope: lw.const, size: lw.const):
        t, slots = lw.thread_id(), lw.shared(256, lw.i32)
        if 256 - size <= t < 256:
            slots[t] = t
            lw.barrier(scope)
            out[t] = slots[t // size * size + (t + 17) % size]

    for scope, size in (("warp", 32), ("warpgroup", 128), ("cta", 256)):
        out = np.zeros(256, np.int32)
        run(rotate, 1, out, scope, size, clean=True)
        assert out.tolist() == [0] * (256 - size) + np.roll(np.arange(256 - size, 256), -17).tolist()


def test_slices_transposes_and_reinterpretation_name_the_elements_that_numpy_does():
    @lw.kernel
    def views(x: lw.u16[4, 8, 16], out: lw.u32[5, 32], row: lw.i32):
        lane = lw.lane_id()
        out[0, lane] = x[row, 2:6, ::2].T[lane % 8, lane // 8]
        out[1, lane] = x.permute(2, 0, 1)[-1, ...][lane // 8][lane % 8]
        out[2, lane] = x[1].reinterpret(lw.u32).view(64)[lane]
        out[3, lane] = x[3, 4:].view((8, 8), "(8,8):(1,8)")[lane // 8, lane % 8]
        halves = lw.registers(4, lw.u16)
        for i in range(4):
            halves[i] = x[0, i, lane % 16]
        out[4, lane] = halves[2:].reinterpret(lw.u32)[0] + halves.reinterpret(lw.u8)[1]

    x, out = np.random.default_rng(0).integers(0, 1 << 15, (4, 8, 16), np.uint16), np.zeros((5, 32), np.uint32)
    run(views, 1, x, out, 2, clean=True)
    packed = np.tile(x[0, 2] + (x[0, 3].astype(np.uint32) << 16) + (x[0, 0] >> 8), 2)
    parts = x[2, 2:6, ::2], x[..., -1], x[1].view(np.uint32)[:4], x[3, 4:].reshape(8, 8).T[:4], packed
    assert out.tolist() == [part.ravel().tolist() for part in parts]


def test_a_view_of_registers_says_which_element_each_slot_holds():
    @lw.kernel
    def label(out: lw.f32[16, 8]):
        tile = lw.registers(4, lw.f32).view((16, 8), "(2,8,4,2):(2,4L,1L,1)")
        for slot in range(4):
            row, column = tile.coordinates(slot)
            tile.local[slot] = 8 * row + column
        tile[8:].fill(-1)
        lw.copy(out, tile)

    out = np.zeros((16, 8), np.float32)
    run(label, 1, out, clean=True)
    assert out.ravel().tolist() == list(range(64)) + [-1] * 64


def test_an_assumption_about_a_run_time_pitch_lets_a_copy_use_vectors():
    @lw.kernel(threads=64)
    def window(x: lw.f16["m", "n"], out: lw.f16[16, 32], m: lw.i32, n: lw.i32, promise: lw.const):  # noqa: F821
        lw.copy(out, x.view((m, lw.assume(n, promise)))[2:18, 8:40])

    x = np.random.default_rng(0).standard_normal((20, 48)).astype(np.float16)
    for promise in (1, 8):
        out = np.zeros((16, 32), np.float16)
        assert ("ld.global.v4" in run(window, 1, x, out, 20, 48, promise, clean=True).kernel.ptx) == (promise == 8)
        assert (out == x[2:18, 8:40]).all()


def test_swapped_buffers_are_carried_round_a_run_time_loop():
    @lw.kernel
    def smooth(x: lw.i32[32], rounds: lw.i32):
        old, new, lane = lw.shared(32, lw.i32), lw.shared(32, lw.i32), lw.lane_id()
        old[lane] = x[lane]
        for _ in range(rounds):
            lw.barrier()
            new[lane] = old[lane] + old[(lane + 1) % 32]
            old, new = new, old
        x[lane] = old[lane]

    x = np.arange(32, dtype=np.int32)
    expected = x + 3 * np.roll(x, -1) + 3 * np.roll(x, -2) + np.roll(x, -3)
    run(smooth, 1, x, 3, clean=True)
    assert (x == expected).all()


def test_more_than_48_kib_of_shared_memory_is_asked_for_at_launch():
    @lw.kernel
    def big(out: lw.f32[32]):
        first, second = lw.shared(10000, lw.f32), lw.shared(10000, lw.f32)
        first[9999 - lw.lane_id()], second[lw.lane_id()] = 1, 2
        out[lw.lane_id()] = first[9999 - lw.lane_id()] + second[lw.lane_id()]

    out = np.zeros(32, np.float32)
    assert run(big, 1, out, clean=True).shared_bytes >= 80000
    assert (out == 3).all()


@pytest.mark.parametrize("dtype", [lw.i8, lw.f16, lw.f32, lw.f64])
def test_shuffles_and_ballots(dtype):
    @lw.kernel
    def moves(x: dtype[32], out: dtype[4, 32], votes: lw.u32[1]):
        lane = lw.lane_id()
        value = x[lane]
        out[0, lane], out[1, lane] = lw.shuffle(value, 3, width=8), lw.shuffle_xor(value, 5)
        out[2, lane], out[3, lane] = lw.shuffle_up(value, 2), lw.shuffle_down(value, 3, width=16)
        votes[0] = lw.ballot(value > 0)

    x, lane = (30 * np.random.default_rng(0).standard_normal(32)).astype(dtype), np.arange(32)
    out, votes = np.zeros((4, 32), dtype), np.zeros(1, np.uint32)
    run(moves, 1, x, out, votes, clean=True)
    sources = [
        lane // 8 * 8 + 3,
        lane ^ 5,
        np.where(lane < 2, lane, lane - 2),
        np.where(lane % 16 < 13, lane + 3, lane),
    ]
    lw.assert_same_bits(out, x[np.array(sources)])
    assert votes[0] == sum(1 << int(n) for n in lane[x > 0])


def test_atomics_on_global_and_shared_memory():
    @lw.kernel(threads=64)
    def tally(x: lw.i32[128], whole: lw.i32[7], real: lw.f32[3]):
        count, value = lw.shared(1, lw.i32), x[lw.cta_id() * 64 + lw.thread_id()]
        count[0] = 0
        lw.barrier()
        lw.atomic("add", count, 0, value)
        lw.barrier()
        if lw.thread_id() == 0:
            lw.atomic("add", whole, 0, count[0])
        for place, op in enumerate(("min", "max", "or", "xor"), 1):
            lw.atomic(op, whole, place, value)
        if lw.atomic("cas", whole, 5, 7, expected=0) == 0:
            lw.atomic("exchange", whole, 6, 9)
        for place, op in enumerate(("add", "min", "max")):
            lw.atomic(op, real, place, value * 0.5)

    x = np.random.default_rng(0).integers(-999, 999, 128, np.int32)
    whole, real = np.zeros(7, np.int32), np.zeros(3, np.float32)
    run(tally, 2, x, whole, real, clean=True)
    assert whole.tolist() == [x.sum(), x.min(), x.max(), np.bitwise_or.reduce(x), np.bitwise_xor.reduce(x), 7, 9]
    assert (2 * real).tolist() == whole[:3].tolist()


@lw.kernel
def fetch(x: lw.f32[128], out: lw.f32[128], n: lw.i32, wait: lw.const = True):
    staged, start = lw.shared(128, lw.f32), 4 * lw.lane_id()
    lw.cp_async(staged[start : start + 4], x[start : start + 4], count=max(min(n - start, 4), 0))
    lw.cp_async_commit()
    if wait:
        lw.cp_async_wait()
    lw.copy(out[start : start + 4], staged[start : start + 4], scope="thread")


def test_cp_async_fills_the_tail_with_zeros_and_has_to_be_waited_for():
    x, out = np.arange(1, 129, dtype=np.float32), np.ones(128, np.float32)
    run(fetch, 1, x, out, 70, clean=True)
    assert out.tolist() == list(range(1, 71)) + [0] * 58
    finding = lw.check(fetch.launch(1, x, out, 70, wait=False)).findings[0]
    assert finding.kind == "async-hazard" and "lw.copy(out[start" in finding.message


@lw.kernel(threads="threads")
def reduce(x: lw.f32[:], out: lw.f32[:], op: lw.const, threads: lw.const):
    scratch = lw.shared(threads // 32, lw.f32)
    out[lw.thread_id()] = lw.cta_reduce(x[lw.thread_id()], op, threads // 32, scratch)


def reduced(values, op="sum"):
    out = np.ones(len(values), np.float32)
    launch = run(reduce, 1, np.array(values, np.float32), out, op, len(values), clean=True)
    assert len(set(out.view(np.uint32))) == 1 and f"cta_reduce_{op}_{len(values) // 32}" in launch.kernel.ptx
    return out[0]


@pytest.mark.parametrize(("warps", "total"), [(1, 528), (2, 2080), (4, 8256), (8, 32896), (16, 131328)])
def test_every_thread_gets_the_sum(warps, total):
    assert reduced(range(1, 32 * warps + 1)) == total


def test_every_thread_gets_the_maximum_and_the_minimum():
    assert (reduced(range(1, 129), "max"), reduced(range(1, 129), "min")) == (128, 1)
    assert reduced(range(-128, 0), "max") == -1


def test_the_sum_is_taken_in_butterfly_order():
    assert reduced([2**24, 1, *[0] * 15, 1, *[0] * 14]) == 16777218


@pytest.mark.parametrize(("warps", "sign"), [(1, 1), (16, 1), (32, -1)])
def test_negative_zeros_sum_to_positive_zero_unless_no_lane_is_padding(warps, sign):
    assert math.copysign(1, reduced([-0.0] * 32 * warps)) == sign


def test_scratch_can_be_used_again_at_once_where_a_reduction_without_its_last_barrier_races():
    def by_hand(value, scratch):
        scratch[lw.warp_id()] = lw.shuffle(value, 0)
        lw.barrier()
        return scratch[0] + scratch[1]

    @lw.kernel(threads=64)
    def twice(out: lw.i32[64], total: lw.const):
        scratch = lw.shared(2, lw.i32)
        out[lw.thread_id()] = total(total(lw.thread_id(), scratch) + lw.warp_id(), scratch)

    out = np.zeros(64, np.int32)
    run(twice, 1, out, lambda value, scratch: lw.cta_sum(value, 2, scratch), clean=True)
    assert (out == 64 * 2016 + 32).all()
    assert lw.check(twice.launch(1, out, by_hand)).findings[0].kind == "race"


@pytest.mark.parametrize(
    ("op", "warps", "length", "message"),
    [
        ("mean", 4, 4, "not 'mean'"),
        ("sum", 3, 4, "power of two"),
        ("sum", 64, 64, "power of two"),
        ("sum", 2, 4, "the CTA has 128 threads"),
        ("sum", 4, 2, "scratch is too short"),
    ],
)
def test_a_bad_reduction_is_refused(op, warps, length, message):
    @lw.kernel(threads=128)
    def bad():
        lw.cta_reduce(1.0, op, warps, lw.shared(length, lw.f32))

    with pytest.raises(ValueError, match=message):
        bad.compile()


def test_a_64_bit_index_that_does_not_fit_traps():
    @lw.kernel(threads=1)
    def mark(out: lw.i32[2], i: lw.i64):
        out[i] = 7

    out = np.zeros(2, np.int32)
    with pytest.raises(lw.LanewiseError, match=r"out\[i\] = 7.*index_beyond_32_bits"):
        lw.simulate(mark.launch(1, out, 2**32))
    lw.simulate(mark.launch(1, out, 1))
    assert out.tolist() == [0, 7]
