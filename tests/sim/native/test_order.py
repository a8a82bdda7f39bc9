"""Compiled code gives what the numpy engine gives, even where that depends on the order of every access."""

import os

import numpy as np
import pytest

from lanewise.sim.native import region
from support.racy_programs import racy_launch
from support.snippets import snippet
from support.tiers import assert_same, outcome

EXAMPLES = int(os.environ.get("LANEWISE_EXAMPLES", 40))
LOOP = "mov.u32 %r0, 0; L: {} add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, {}; @%p0 bra L;"
SUM = "ld.global.u32 %r1, [%a0]; mad.lo.u32 %r2, %r2, 3, %r1; add.u32 %r1, %r2, %g; st.global.u32 [%a0], %r1;"


def words(count):
    return np.zeros(count, np.uint32)


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_random_programs_full_of_races(seed):
    launch, limit = racy_launch(seed)
    assert_same(launch, max_instructions=limit)


def test_a_wrong_order_would_show(monkeypatch):
    launch = snippet(LOOP.format(SUM, 5) + "st.global.u32 [%w1], %r2;", words(1), words(128), grid=2, block=64)
    assert_same(launch, left_to_numpy=0)
    monkeypatch.setattr(region, "levels_of", lambda blocks: [0] * len(blocks))
    other = snippet(LOOP.format(SUM, 5) + "st.global.u32 [%w1], %r2; ", words(1), words(128), grid=2, block=64)
    assert outcome(other, "always")[1] != outcome(launch, "off")[1]


def test_a_warp_passes_data_through_memory_with_no_barrier():
    step = "ld.volatile.shared.u32 %r4, [%r3+{}]; add.u32 %r2, %r2, %r4; st.volatile.shared.u32 [%r3], %r2;"
    body = f"""mov.u32 %r3, sums; mad.lo.u32 %r3, %t, 4, %r3; mov.u32 %r2, %g; st.volatile.shared.u32 [%r3], %r2;
    {"".join(step.format(4 * distance) for distance in (16, 8, 4, 2, 1))} st.global.u32 [%w0], %r2;"""
    launch = snippet(body, words(64), grid=2, module=".shared .b32 sums[48];")
    sums = np.frombuffer(outcome(launch, "always")[1]["arg0"], np.uint32)
    assert sums[::32].tolist() == [sum(range(32)), sum(range(32, 64))]
    assert_same(launch, left_to_numpy=0)


def test_float_atomics_add_in_the_same_order():
    body = LOOP.format("ld.global.f32 %r1, [%w1]; red.global.add.f32 [%a0], %r1;", 9)
    values = np.random.default_rng(0).standard_normal(300, np.float32)
    assert_same(snippet(body, np.zeros(1, np.float32), values, grid=3, block=100), left_to_numpy=0)


def test_barriers_are_passed_in_compiled_code():
    turn = """st.shared.u32 [%r3], %r2; bar.sync 0; xor.b32 %r4, %r3, 132; ld.shared.u32 %r4, [%r4];
    mad.lo.u32 %r2, %r4, 5, %g; bar.sync 0;"""
    body = f"mov.u32 %r3, s; mad.lo.u32 %r3, %t, 4, %r3; {LOOP.format(turn, 20)} st.global.u32 [%w0], %r2;"
    assert_same(snippet(body, words(192), grid=3, block=64, module=".shared .align 256 .b32 s[64];"), left_to_numpy=0)


def test_lanes_join_one_that_was_handed_back_inside_a_call():
    """The function reads another CTA's shared memory, which compiled code leaves to numpy."""
    function = """.shared .b32 s[1]; .func (.reg .b32 %d) peek(.reg .b32 %at) {
    .reg .pred %p; mov.b32 %d, 7; setp.eq.u32 %p, %at, 0; @%p ld.shared::cluster.u32 %d, [s]; ret; }"""
    body = "call (%r1), peek, (%g); atom.global.add.u32 %r2, [%a0], 1; st.global.u32 [%w1], %r2;"
    assert_same(snippet(body, words(1), words(64), grid=2, module=function, cluster=2))


def test_a_loop_that_waits_with_plain_loads_gives_way():
    body = """setp.lt.u32 %p0, %t, 32; @!%p0 bra SET;
    W: ld.global.u32 %r1, [%a0]; setp.eq.u32 %p1, %r1, 0; @%p1 bra W; st.global.u32 [%w1], %r1;
    SET: st.global.u32 [%a0], 5;"""
    for limit in (1000, 10**15):
        assert assert_same(snippet(body, words(1), words(64), block=64), max_instructions=limit) == ""


def test_a_loop_whose_state_only_comes_back_every_other_lap_is_not_blocked():
    body = """setp.lt.u32 %p0, %t, 32; @!%p0 bra SET;
    W: xor.b32 %r2, %r2, 4; mad.wide.u32 %d0, %r2, 1, %a0; ld.global.u32 %r1, [%d0]; setp.eq.u32 %p1, %r1, 0;
    @%p1 bra W; SET: st.global.u32 [%a0], 5;"""
    assert "still running" in assert_same(snippet(body, words(2), block=64), max_instructions=20_000)


@pytest.mark.parametrize("workers", [1, 2])
def test_workers_see_what_compiled_code_read_and_wrote(workers, monkeypatch):
    """Each CTA reads what the one before it wrote, in a batch of its own."""
    monkeypatch.setattr("lanewise.sim.plan.BATCH_THREADS", 32)
    monkeypatch.setattr("lanewise.sim.simulate._finishes_soon", lambda *arguments: False)
    body = "ld.global.u32 %r1, [%w0]; mad.lo.u32 %r1, %r1, 3, %g; st.global.u32 [%w0+128], %r1;"
    assert_same(snippet(body, words(32 * 9), grid=8), workers=workers)
