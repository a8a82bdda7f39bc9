"""Faults that the default schedule hides from the checker, and the seeds that findings give."""

import json

import numpy as np
import pytest

import lanewise as lw
from support.snippets import line_of
from support.twins import SIGNAL, twins, wait

INIT = "@%p9 mbarrier.init.shared.b64 [m], {count}; bar.sync 0;"
OTHERS = "xor.b32 %r2, %t, {}; mad.lo.u32 %r2, %r2, 4, %r60; ld.shared.u32 %r0, [%r2]; st.global.u32 [%w1], %r0;"
TICKET = "@%p9 atom.acq_rel.gpu.global.add.u32 %r1, [%a1+4092], 1;"
LATE_COPY = f"""{INIT.format(count=1)} @%p9 mbarrier.arrive.expect_tx.shared.b64 _, [m], 128;
@%p9 cp.async.bulk.shared::cluster.global.{SIGNAL} [s], [%a0], 128, [m]; bar.sync 0;
mbarrier.test_wait.parity.shared.b64 %p0, [m], 0; {wait("m", 0)}
ld.shared.u32 %r0, [%r61]; «¦selp.b32 %r0, %r0, 0, %p0;»
st.global.u32 [%w1], %r0;"""
CASES = {
    "a named barrier that counts too few": (
        f"st.shared.u32 [%r61], %g; bar.sync 1, «128¦64»; {OTHERS.format(32)}",
        {"block": 128},
        "race",
    ),
    "the last CTA by its index, and not by its ticket": (
        f"""@!%p9 ret; mad.wide.u32 %d0, %s0, 4, %a1; st.global.u32 [%d0], 5; {TICKET} st.global.u32 [%w0], %r1;
        setp.ne.u32 %p0, «%r1¦%s0», 3; @%p0 ret; ld.global.u32 %r0, [%a1]; st.global.u32 [%a1+64], %r0;""",
        {"grid": 4},
        "race",
    ),
    "a wait for one value of a counter that moves on": (
        """@!%p9 ret; red.relaxed.gpu.global.add.u32 [%a1], 1;
        L: ld.relaxed.gpu.global.u32 %r0, [%a1]; setp.«lt¦ne».u32 %p0, %r0, 2; @%p0 bra L;
        red.relaxed.gpu.global.add.u32 [%a1], 1;""",
        {"grid": 2},
        "deadlock",
    ),
    "a trap for a ticket that is not the CTA's index": (
        f"@!%p9 ret; {TICKET} setp.«gt¦ne».u32 %p0, %r1, «3¦%s0»; @%p0 trap;",
        {"grid": 4},
        "race",
    ),
    "lane 0 taken to get the first ticket": (
        """atom.relaxed.gpu.global.add.u32 %r1, [%a1+4092], 1; «¦@%p9 mov.u32 %r1, 0;»
        mad.wide.u32 %d0, %r1, 4, %a1; st.global.u32 [%d0], %t;""",
        {},
        "race",
    ),
    "a result that rests on a copy's being quick": (LATE_COPY, {}, "async-hazard"),
    "the same beside an atomic": (f"{TICKET} @%p9 st.global.u32 [%a1+2048], %r1; {LATE_COPY}", {}, "async-hazard"),
}


def ending(launch, seed):
    launch = launch.copy()
    try:
        lw.simulate(launch, schedule=seed)
    except lw.LanewiseError:
        return None
    return b"".join(array.tobytes() for array in launch.buffers.values())


@pytest.mark.parametrize("name", CASES)
def test_another_schedule_finds_it_and_the_seed_shows_it(name):
    text, options, kind = CASES[name]
    fixed, faulty = twins(text, **options)
    report = lw.check(fixed)
    assert report.clean and report.schedules[:3] == [1, 2, 3]
    assert "schedules checked: the default, and 1, 2, 3" in str(report)
    finding = lw.check(faulty).findings[0]
    assert finding.kind == kind and f"with schedule={finding.schedule} the launch" in str(finding)
    assert ending(faulty, finding.schedule) != ending(faulty, None)


def test_a_late_copy_is_named_with_the_store_that_it_spoils():
    _, faulty = twins(LATE_COPY)
    places = lw.check(faulty).findings[0].places
    assert [place.ptx_line for place in places] == [line_of(faulty, "cp.async.bulk"), line_of(faulty, "st.global")]


def test_a_race_of_the_default_schedule_gets_a_seed_only_if_one_shows_it():
    for offset, shows in ((32, True), (0, False)):
        text = f"st.shared.u32 [%r61], %g; st.shared.u32 [s+1024], %t; {OTHERS.format(offset)}"
        launch, _ = twins(text, block=64)
        report = lw.check(launch)
        seed = json.loads(report.to_json())["findings"][0]["schedule"]
        assert report.schedules == [] and (seed is not None) == shows
        assert (ending(launch, seed) != ending(launch, None)) == shows


def test_whole_barriers_and_blind_atomics_need_no_other_schedule_unless_asked():
    launch, _ = twins(
        f"st.shared.u32 [%r61], %g; bar.sync 0; {OTHERS.format(32)} red.global.add.f32 [%a0], %r0;", block=64
    )
    assert lw.check(launch).schedules == []
    report = lw.check(launch, schedules=5)
    assert report.clean and report.schedules == [1, 2, 3, 4, 5]


def test_a_loop_that_only_some_schedule_keeps_going_is_not_clean():
    text = f"""@!%p9 ret; {TICKET} sub.u32 %r1, %r1, %s0; cvt.s64.s32 %d0, %r1;
    L: add.u64 %d0, %d0, %d0; setp.ne.u64 %p0, %d0, 0; @%p0 or.b64 %d0, %d0, 1; @%p0 add.u32 %r1, %r1, 1;
    @%p0 st.global.u32 [%w0], %r1; @%p0 bra L;"""
    report = lw.check(twins(text, grid=2)[0], max_instructions=500)
    assert not report.findings and "under schedule 1, the kernel is still running" in report.unchecked[0]


def test_bits_that_rest_on_the_order_of_atomics_are_clean_and_the_report_says_that_they_vary():
    report = lw.check(twins(f"@!%p9 ret; {TICKET} st.global.u32 [%w0], %r1;", grid=2)[0])
    assert report.clean and report.varies == 1 and "schedule 1 gives other bits" in str(report)
    assert lw.check(twins(f"@!%p9 ret; {TICKET} @%p9 red.global.max.u32 [%a0], %r1;", grid=2)[0]).varies is None


def test_a_large_grid_of_strangers_is_sampled_and_the_report_says_so():
    arrays = np.zeros(1, np.uint32), np.zeros(1, np.uint32)
    report = lw.check(twins("bar.sync 1, 64;", *arrays, grid=300, block=64)[0], schedules=1)
    assert report.clean and report.sampled == 128 and "on 128 of the CTAs" in str(report)
