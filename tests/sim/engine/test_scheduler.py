"""Divergence, barriers, waiting and deadlock."""

import numpy as np
import pytest

import lanewise as lw
from support.snippets import line_of, snippet, words

STORE = "st.global.u32 [%w0], %r0;"
FULL = 0xFFFFFFFF


def collatz(n):
    steps = 0
    while n != 1:
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return steps


def test_lanes_leave_a_loop_one_by_one_and_reconverge():
    out = words(
        """add.u32 %r1, %g, 1; mov.u32 %r0, 0;
        LOOP: setp.eq.u32 %p0, %r1, 1; @%p0 bra DONE;
        add.u32 %r0, %r0, 1; and.b32 %r2, %r1, 1; setp.eq.u32 %p1, %r2, 0; @%p1 bra EVEN;
        mad.lo.u32 %r1, %r1, 3, 1; bra LOOP;
        DONE: activemask.b32 %r3; popc.b32 %r3, %r3; mad.lo.u32 %r0, %r3, 1000, %r0; st.global.u32 [%w0], %r0; ret;
        EVEN: shr.u32 %r1, %r1, 1; bra LOOP;""",
        grid=9,
        block=96,
    )
    assert out.tolist() == [32000 + collatz(n + 1) for n in range(9 * 96)]


def test_a_loop_with_two_entries_runs():
    out = words(
        f"""and.b32 %r1, %t, 1; setp.eq.u32 %p0, %r1, 0; mov.u32 %r0, 0; @%p0 bra B;
        A: add.u32 %r0, %r0, 1;
        B: add.u32 %r0, %r0, 10; setp.lt.u32 %p1, %r0, 30; @%p1 bra A; {STORE}"""
    )
    assert out.tolist() == [32, 33] * 16


def test_a_partial_warp_has_only_its_own_lanes():
    out = words(f"vote.sync.ballot.b32 %r0, 1, -1; bar.sync 0; {STORE}", grid=2, block=40)
    assert out.tolist() == ([FULL] * 32 + [0xFF] * 8) * 2


def test_ids_run_x_fastest_in_three_dimensions():
    body = "mov.u32 %r0, 0; mov.u32 %r1, 0;"
    for name in ("ctaid.z", "ctaid.y", "ctaid.x", "tid.z", "tid.y", "tid.x"):
        body += (
            f"mov.u32 %r2, %{name}; mov.u32 %r3, %n{name}; mad.lo.u32 %r1, %r1, %r3, %r2; mad.lo.u32 %r0, %r0, 10, %r2;"
        )
    body += "mov.u32 %r2, %laneid; mad.wide.u32 %d0, %r1, 8, %a0; st.global.v2.u32 [%d0], {%r0, %r2};"
    out = np.zeros((2, 3, 2, 3, 4, 5, 2), np.uint32)
    lw.simulate(snippet(body, out, grid=(2, 3, 2), block=(5, 4, 3)))
    assert np.array_equal(out[..., 0], np.tensordot(10 ** np.arange(5, -1, -1), np.indices(out.shape[:-1]), 1))
    assert np.array_equal(out[1, 2, 1, ..., 1].ravel(), np.arange(60) % 32)


def test_a_barrier_does_not_wait_for_threads_that_exit_later():
    out = words(
        f""".shared .u32 s; setp.lt.u32 %p0, %t, 40; @!%p0 bra LEAVE;
        bar.sync 0; ld.shared.u32 %r0, [s]; {STORE} ret;
        LEAVE: st.shared.u32 [s], 7; ret;""",
        block=96,
    )
    assert out.tolist() == [7] * 40 + [0] * 56


def test_a_lane_that_spins_lets_its_warp_mates_run():
    out = words(
        f""".shared .u32 turn; st.shared.u32 [turn], 63; bar.sync 0;
        SPIN: ld.volatile.shared.u32 %r1, [turn]; setp.ne.u32 %p0, %r1, %t; @%p0 bra SPIN;
        sub.u32 %r0, %r1, 1; st.volatile.shared.u32 [turn], %r0; {STORE}""",
        block=64,
    )
    assert out.tolist() == [FULL, *range(63)]


def test_a_lock_serves_every_thread():
    out = words(
        """LOCK: atom.acquire.gpu.global.cas.b32 %r0, [%a0], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra LOCK;
        ld.global.u32 %r1, [%a0+4]; add.u32 %r1, %r1, 1; st.global.u32 [%a0+4], %r1;
        st.release.gpu.global.u32 [%a0], 0;""",
        grid=3,
        block=40,
    )
    assert out[:2].tolist() == [0, 120]


@pytest.mark.parametrize("counter", ["", "add.u32 %r5, %r5, 1;"])
def test_a_cta_can_wait_for_one_in_a_later_batch(counter):
    out = words(
        f"""setp.ne.u32 %p0, %t, 0; @%p0 ret; mov.u32 %r5, 0; setp.eq.u32 %p1, %s0, 139;
        @%p1 st.volatile.global.u32 [%a0], 9;
        setp.ne.u32 %p1, %s0, 0; @%p1 ret;
        SPIN: {counter} ld.volatile.global.u32 %r1, [%a0]; setp.eq.u32 %p2, %r1, 0; @%p2 bra SPIN;
        st.global.v2.u32 [%a0+8], {{%r1, %r5}};""",
        4,
        grid=140,
        block=1024,
    )
    assert out[2] == 9


def test_warps_at_different_barriers_are_a_deadlock_that_names_both():
    out = np.zeros(64, np.uint32)
    launch = snippet(
        "st.global.u32 [%w0], 1; setp.lt.u32 %p0, %t, 32;\n@%p0 bar.sync 1;\n@!%p0 bar.sync 2;", out, block=64
    )
    with pytest.raises(lw.LanewiseError, match="deadlock") as error:
        lw.simulate(launch)
    for number, warp in ((1, 0), (2, 1)):
        assert f"warp {warp}, lane 0 waits at barrier {number}, where 32 of 64 threads" in str(error.value)
        assert f"PTX line {line_of(launch, f'bar.sync {number}')}" in str(error.value)
    assert not out.any()


@pytest.mark.parametrize(
    "loop",
    [
        "SPIN: bra SPIN;",
        "SPIN: ld.volatile.global.u32 %r0, [%a0]; setp.eq.u32 %p0, %r0, 0; @%p0 bra SPIN;",
        """mov.u32 %r1, 0; SPIN: ld.volatile.global.u32 %r0, [%a0]; setp.ne.u32 %p0, %r0, 0; @%p0 ret;
        add.u32 %r1, %r1, 1; setp.lt.u32 %p1, %r1, 16; @%p1 bra ON; mov.u32 %r2, %clock; nanosleep.u32 %r2;
        ON: bra SPIN;""",
        "SPIN: atom.global.exch.b32 %r0, [%a0], 1; bra SPIN;",
        """SPIN: setp.eq.u32 %p1, %t, 0; mov.u32 %r0, 0; @!%p1 bra SKIP; ld.volatile.global.u32 %r0, [%a0];
        SKIP: setp.eq.u32 %p0, %r0, 0; bar.red.and.pred %p0, 0, %p0; @%p0 bra SPIN;""",
    ],
)
def test_a_loop_that_nothing_can_end_is_a_deadlock(loop):
    with pytest.raises(lw.LanewiseError, match=r"(?s)deadlock.*nothing will change"):
        words(loop, block=64)


def test_an_inner_loop_that_repeats_itself_is_not_a_deadlock():
    out = words(
        f"""mov.u32 %r0, 0; OUTER: mov.u32 %r1, 0; INNER: add.u32 %r1, %r1, 1; setp.lt.u32 %p0, %r1, 2; @%p0 bra INNER;
        add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 9; @%p0 bra OUTER; {STORE}"""
    )
    assert set(out) == {9}


def test_a_wait_that_gives_up_is_not_a_deadlock():
    out = words(
        f"""mov.u32 %r0, 0; SPIN: ld.volatile.global.u32 %r1, [%a0]; setp.ne.u32 %p0, %r1, 0; @%p0 ret;
        add.u32 %r0, %r0, 1; setp.lt.u32 %p1, %r0, 300; @%p1 bra SPIN; {STORE}"""
    )
    assert set(out) == {300}


def test_waiting_for_the_clock_ends():
    body = """mov.u64 %d0, %clock64; W: mov.u64 %d1, %clock64; sub.u64 %d1, %d1, %d0;
    setp.lt.u64 %p0, %d1, 50000; @%p0 bra W;"""
    assert lw.simulate(snippet(body)).inferred == ("%clock64",)


def test_an_endless_count_stops_at_the_limit():
    launch = snippet("mov.u64 %d0, 1; L: add.u64 %d0, %d0, 2; setp.ne.u64 %p0, %d0, 0; @%p0 bra L;")
    with pytest.raises(lw.LanewiseError, match="still running after 1,000 instructions"):
        lw.simulate(launch, max_instructions=1000)


def test_a_shuffle_waits_for_a_lane_that_never_comes():
    with pytest.raises(lw.LanewiseError, match="lane 0 waits for lane 16 of its warp"):
        words("setp.lt.u32 %p0, %t, 16; @%p0 shfl.sync.idx.b32 %r0, %t, 0, 31, -1; bar.sync 0;")


def test_half_a_warp_syncs_while_the_other_half_waits_for_more():
    out = words(
        f"""setp.lt.u32 %p0, %t, 16; selp.b32 %r1, 0xffff, 0xffff0000, %p0; setp.eq.u32 %p1, %t, 31; @%p1 bra LATE;
        BACK: redux.sync.add.u32 %r0, %t, %r1; {STORE} ret;
        LATE: redux.sync.add.u32 %r0, 1000, %r1; {STORE}"""
    )
    assert out.tolist() == [120] * 16 + [1345] * 16


def test_endless_recursion_is_refused():
    with pytest.raises(lw.LanewiseError, match="nested more than 1024 deep"):
        words("call f;", module=".func f() { call f; ret; }")


GRID_BARRIER = """setp.ne.u32 %p0, %t, 0; @%p0 bra PAST; mov.u32 %r1, %nctaid.x;
red.release.gpu.global.add.u32 [%a0], 1;
SPIN: ld.acquire.gpu.global.u32 %r0, [%a0]; setp.lt.u32 %p0, %r0, %r1; @%p0 bra SPIN; PAST: bar.sync 0;"""


@pytest.mark.parametrize(
    ("arch", "block", "shared", "most"),
    [("sm_90", 32, 200_000, 132), ("sm_90", 32, 0, 4224), ("sm_90", 1024, 0, 264), ("sm_80", 1024, 0, 216)],
)
def test_a_barrier_across_the_grid_ends_only_if_every_cta_is_resident(arch, block, shared, most):
    def launch(grid):
        return snippet(GRID_BARRIER, np.zeros(1, np.uint32), grid=grid, block=block, shared_bytes=shared)

    lw.simulate(launch(most), arch)
    with pytest.raises(lw.LanewiseError, match=f"(?s)deadlock.*holds at most {most:,} at once"):
        lw.simulate(launch(most + 1), arch)


def test_a_cta_that_exits_makes_room_for_one_more():
    def launch(grid):
        body = "setp.eq.u32 %p1, %s0, 0; setp.eq.and.u32 %p2, %t, 0, %p1; @%p2 red.global.add.u32 [%a0], 1; @%p1 ret;"
        return snippet(body + GRID_BARRIER, np.zeros(1, np.uint32), grid=grid, shared_bytes=200_000)

    lw.simulate(launch(133))
    with pytest.raises(lw.LanewiseError, match="deadlock"):
        lw.simulate(launch(134))


def test_a_count_from_a_barrier_is_not_changed_by_the_next():
    """Thread t comes to the first barrier t + 1 times, and meets the others at either."""
    out = words(
        """setp.eq.u32 %p2, 0, 0; L: add.u32 %r0, %r0, 1; sub.u32 %r1, 3, %r0; setp.le.u32 %p0, %r1, %t;
        @%p0 barrier.red.popc.u32 %r2, 0, %p2; setp.lt.u32 %p1, %r0, 3; @%p1 bra L;
        barrier.red.popc.u32 %r3, 0, %p2; mad.lo.u32 %r2, %r2, 10, %r3; st.global.u32 [%w0], %r2;""",
        block=3,
    )
    assert out.tolist() == [33, 32, 21]
