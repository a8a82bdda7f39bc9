"""What a check holds follows the accesses made, and nothing of it outlives the check."""

import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import lanewise as lw
from lanewise.sim.check import bounds
from lanewise.sim.check.races import clocks, history, pools
from lanewise.sim.check.races.release_acquire import ReleaseAcquire
from support.snippets import snippet

LAST_CTA = """st.global.u32 [%w0+4], 1; membar.gl; atom.global.add.u32 %r0, [%a0], 1; setp.ne.u32 %p0, %r0, {last};
@%p0 ret; {fence} ld.global.u32 %r1, [%a0+{offset}]; st.global.u32 [%a0], %r1;"""


def test_the_history_holds_only_the_pages_that_are_touched(monkeypatch):
    monkeypatch.setattr(history, "MAX_BYTES", 1 << 20)
    body = "mad.wide.u32 %d0, %t, 1000003, %a0; st.global.u8 [%d0], %t; st.global.u8 [%d0+{}], 0;"
    big = np.zeros(1 << 25, np.uint8)
    assert lw.check(snippet(body.format(1), big)).clean
    assert lw.check(snippet(body.format(1000003), big), schedules=0).findings[0].kind == "race"


@pytest.mark.parametrize("offset", [4, 8000])
def test_order_among_many_ctas_takes_room_for_each_and_not_for_each_pair(monkeypatch, offset):
    monkeypatch.setattr(pools, "MAX_BYTES", 8 << 20)  # a column for each CTA would take twice this for one clock each
    for fence in ("membar.gl;", ""):
        launch = snippet(
            LAST_CTA.format(last=2047, fence=fence, offset=offset), np.zeros(2049, "u4"), grid=2048, block=1
        )
        report = lw.check(launch, schedules=0)
        assert report.complete and bool(report.findings) == (not fence)


def test_a_check_leaves_nothing_for_the_collector():
    launch = snippet("st.global.u32 [%w0], 1; bar.sync 0;", np.zeros(1 << 22, np.uint32))
    lw.check(launch)
    gc.disable()
    tracemalloc.start()
    try:
        lw.check(launch)
        assert tracemalloc.get_traced_memory()[0] < 1 << 20
    finally:
        tracemalloc.stop()
        gc.enable()


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=20))
def test_each_lane_of_an_atomic_learns_from_all_before_it_at_its_place(places):
    pool, location = clocks.Clocks(32, 0, [clocks.Agent.THREAD], 0), np.array(places)
    given = pool.add(np.eye(32, dtype=np.int32)[: location.size])
    learnt = ReleaseAcquire(pool)._from_earlier_lanes(location, given)
    assert (pool.rows[learnt, : location.size] == np.tril(location[:, None] == location, -1)).all()


@pytest.mark.parametrize("view", [np.s_[::2, 1:5], np.s_[::-1, ::3], np.s_[1:, 2], np.s_[:, None, 4::-2]])
def test_the_gaps_of_a_view_are_found_by_division(view):
    whole = np.zeros((6, 8), np.uint16)
    whole[view] = 0xFFFF
    used = np.flatnonzero(whole.view(np.uint8))
    extent = bounds.Extent("x", used[0], used[-1] + 1, bounds._axes(whole[view].T))
    assert np.array_equal(np.flatnonzero(extent.holds(np.arange(whole.nbytes), 1)), used)
