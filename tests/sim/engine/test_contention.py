"""Contended loops: their work grows with the threads, and setting the losers aside changes no outcome."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.engine import contention
from lanewise.sim.engine.group import Group
from lanewise.sim.engine.observer import Observer
from lanewise.sim.plan import Plan
from support.snippets import snippet

# Word 0 is the lock or the turn, and word 1 counts the winners, who list themselves from word 4.
LOCK = "LOCK: atom.acquire.gpu.global.cas.b32 %r0, [%a0], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra LOCK;"
UNLOCK = "st.release.gpu.global.u32 [%a0], 0;"
SIGN = """ld.global.u32 %r1, [%a0+4]; mad.wide.u32 %d0, %r1, 4, %a0; st.global.u32 [%d0+16], %s0;
add.u32 %r1, %r1, 1; st.global.u32 [%a0+4], %r1;"""
FIRST = "setp.ne.u32 %p9, %t, 0; @%p9 ret;"
CAS_LOOP = """ld.volatile.global.u32 %r0, [%a0+4]; AGAIN: mov.u32 %r1, %r0; add.u32 %r2, %r1, 1;
atom.global.cas.b32 %r0, [%a0+4], %r1, %r2; setp.ne.u32 %p0, %r0, %r1; @%p0 bra AGAIN;
mad.wide.u32 %d0, %r1, 4, %a0; st.global.u32 [%d0+16], %s0;"""
GRID_BARRIER = """red.release.gpu.global.add.u32 [%a0+8], 1; mov.u32 %r6, %nctaid.x;
ALL: ld.acquire.gpu.global.u32 %r7, [%a0+8]; setp.lt.u32 %p1, %r7, %r6; @%p1 bra ALL;"""


def by_first_thread(before, inside, barrier="bar.sync 0;"):
    skip = "setp.ne.u32 %p9, %t, 0; @%p9 bra"
    return f"{skip} MEET; {before} MEET: {barrier} {skip} END; {inside} END: {barrier}"


def in_turn(turn):
    wait = f"{turn} WAIT: ld.acquire.gpu.global.u32 %r0, [%a0]; setp.ne.u32 %p0, %r0, %r5; @%p0 bra WAIT;"
    return by_first_thread(wait, f"{SIGN} st.release.gpu.global.u32 [%a0], %r1;")


RISING = {
    "compare and swap": FIRST + CAS_LOOP,
    "section after the loop": FIRST + LOCK + SIGN + UNLOCK,
    "section in the loop": f"""{FIRST} TRY: atom.acquire.gpu.global.cas.b32 %r0, [%a0], 0, 1; setp.ne.u32 %p0, %r0, 0;
        @%p0 bra LOST; {SIGN} {UNLOCK} LOST: @%p0 bra TRY;""",
    "others at a barrier": by_first_thread(LOCK, SIGN + UNLOCK),
    "barriers in the loop": f""".shared .u32 s; setp.eq.u32 %p1, %t, 0; TRY: bar.sync 0;
        @%p1 atom.acquire.gpu.global.cas.b32 %r0, [%a0], 0, 1; @%p1 st.shared.u32 [s], %r0; bar.sync 0;
        ld.shared.u32 %r0, [s]; setp.ne.u32 %p0, %r0, 0; @%p0 bra TRY; {FIRST} {SIGN} {UNLOCK}""",
    "a chain": in_turn("mov.u32 %r5, %s0;"),
    "a barrier across the grid follows": FIRST + LOCK + SIGN + UNLOCK + GRID_BARRIER,
}
FALLING = in_turn("mov.u32 %r5, %nctaid.x; sub.u32 %r5, %r5, %s0; sub.u32 %r5, %r5, 1;")


class Polls(Observer):
    """The CTAs that take part in each poll."""

    def __init__(self):
        self.ctas = []

    def before(self, lanes):
        if lanes.step.polls:
            self.ctas.append(lanes.batch.numbers.ravel()[lanes.ctas[lanes.active.any((1, 2))]].tolist())

    @property
    def total(self):
        return sum(map(len, self.ctas))


def launch_of(body, ctas, block=128, **options):
    return snippet(body, np.zeros(4 + 4 * ctas, np.uint32), grid=ctas, block=block, **options)


def run(body, ctas, batch_bytes=1 << 24, **options):
    """The CTAs in the order that they won, and the polls."""
    launch, polls = launch_of(body, ctas, **options), Polls()
    plan = Plan.of(launch, "sm_90", max_instructions=200_000, batch_bytes=batch_bytes)
    machine = plan.machine(polls)
    plan.run(machine)
    machine.grid.commit()
    (out,) = launch.args
    return out[4 : 4 + out[1]].tolist(), polls


@pytest.mark.parametrize("shape", [*RISING, "falling"])
def test_polls_grow_in_proportion_to_the_winners_who_keep_their_order(shape):
    body = RISING.get(shape, FALLING)
    (_, few), (order, many) = run(body, 150), run(body, 600)
    assert order == sorted(range(600), reverse=shape == "falling")
    assert many.total < 6 * few.total  # it would be 16 times if every loser came round after every win


def test_every_lane_of_a_cta_wins_in_order():
    out = np.zeros(4 + 3072, np.uint32)
    lw.simulate(snippet(CAS_LOOP.replace("%s0", "%g"), out, grid=24, block=128))
    assert out[4:].tolist() == list(range(3072))


def test_turns_in_no_order_are_all_taken():
    order, _ = run(in_turn("mul.lo.u32 %r5, %s0, 77; and.b32 %r5, %r5, 255;"), 256)
    assert [cta * 77 % 256 for cta in order] == list(range(256))


def test_contenders_may_lie_in_several_batches():
    assert run(FALLING, 200, batch_bytes=1 << 18)[0] == list(range(200))[::-1]


def test_a_cluster_is_set_aside_whole():
    barrier = "barrier.cluster.arrive; barrier.cluster.wait;"
    order, polls = run(by_first_thread(LOCK, SIGN + UNLOCK + "SKIP:", "") + barrier, 200, cluster=2)
    assert order == list(range(200))
    assert max(map(len, polls.ctas[-150:])) < 70


@pytest.mark.parametrize(
    "wait",
    [
        "ld.volatile.global.u32 %r3, [%a0+4];",
        "ld.global.u32 %r3, [%a0+4];",  # no poll, so the loop is not watched
        "IN: atom.global.exch.b32 %r2, [%a0+12], 0; setp.ne.u32 %p2, %r2, 0; @%p2 bra IN; ld.global.u32 %r3, [%a0+4];",
    ],
)
def test_winners_may_count_while_they_wait_for_those_set_aside(wait):
    body = f"""{FIRST} {LOCK} {SIGN} {UNLOCK} mov.u32 %r4, 0;
    COUNT: add.u32 %r4, %r4, 1; st.global.u32 [%a0+8], %r4; {wait} setp.lt.u32 %p1, %r3, 100; @%p1 bra COUNT;"""
    assert sorted(run(body, 100)[0]) == list(range(100))


def test_a_loop_that_no_poll_guards_does_not_starve_those_set_aside(monkeypatch):
    # The first CTAs go in turn. Then the last must go, which only a write from the endless loop lets it do.
    body = f"""{FIRST} setp.eq.u32 %p2, %s0, 199; selp.u32 %r5, 41, %s0, %p2;
    setp.gt.and.u32 %p3, %s0, 40, !%p2; selp.u32 %r5, 42, %r5, %p3;
    WAIT: ld.acquire.gpu.global.u32 %r0, [%a0]; setp.lt.u32 %p0, %r0, %r5; @%p0 bra WAIT;
    red.global.add.u32 [%a0], 1; setp.ne.u32 %p1, %s0, 40; @%p1 ret; mov.u32 %r4, 0;
    COUNT: add.u32 %r4, %r4, 1; ld.global.u32 %r3, [%a0]; setp.lt.u32 %p1, %r3, 200; @%p1 bra COUNT;
    st.global.u32 [%a0+4], 1; st.global.u32 [%a0+16], %r4;"""
    (laps,), _ = run(body, 200)
    assert 100 < laps < 10_000
    monkeypatch.setenv("LANEWISE_NATIVE", "always")
    lw.simulate(launch := launch_of(body, 200))
    assert launch.args[0][4] == laps


def counting(step, end):
    """Each CTA goes round alone until `%r1` passes `end`."""
    loop = f"L: atom.global.add.u32 %r0, [%a0+8], 1; add.u32 %r2, %r2, %r0; add.u32 %r1, %r1, 1; {step}"
    return f"{FIRST} {end} mov.u32 %r1, 0; {loop} setp.le.u32 %p0, %r1, %r5; @%p0 bra L; st.global.u32 [%a0+12], %r2;"


def test_a_loop_that_does_not_branch_on_its_atomic_stays_in_lockstep():
    _, polls = run(counting("", "mov.u32 %r5, %s0;"), 300)
    assert len(polls.ctas) == 300


def test_lanes_that_only_seem_to_contend_soon_run_together_again():
    body = counting("setp.eq.u32 %p1, %r0, -1; @%p1 ret;", "setp.lt.u32 %p1, %s0, 30; selp.u32 %r5, %s0, 999, %p1;")
    _, polls = run(body, 300)
    assert min(map(len, polls.ctas[:100])) < 70
    assert len(polls.ctas) < 2200  # in lockstep throughout, 1,000


@pytest.mark.parametrize("shape", ["section after the loop", "others at a barrier", "barriers in the loop"])
def test_a_lock_that_is_never_released_gets_the_same_report(shape, monkeypatch):
    body = RISING[shape].replace(UNLOCK, f"setp.ne.u32 %p5, %s0, 90; @%p5 {UNLOCK}")

    def report():
        with pytest.raises(lw.LanewiseError, match=r"(?s)deadlock.*\(91, 0, 0\)") as error:
            lw.simulate(launch_of(body, 300))
        return str(error.value)

    found = report()
    monkeypatch.setattr(contention, "LAP_COST", 1 << 30)
    assert found == report()


@pytest.mark.parametrize("shape", RISING)
def test_the_schedule_does_not_depend_on_the_rectangles_of_groups(shape, monkeypatch):
    usual = run(RISING[shape], 100)[1].ctas
    monkeypatch.setattr(Group, "shrink", Group.tighten)
    assert run(RISING[shape], 100)[1].ctas == usual
    monkeypatch.setattr(Group, "shrink", lambda group: None)
    monkeypatch.setattr(Group, "tighten", lambda group: None)
    assert run(RISING[shape], 100)[1].ctas == usual


@pytest.mark.parametrize("shape", RISING)
def test_compiled_code_keeps_the_order(shape, monkeypatch):
    monkeypatch.setenv("LANEWISE_NATIVE", "always")
    lw.simulate(launch := launch_of(RISING[shape], 100))
    assert launch.args[0][4:104].tolist() == list(range(100))


def test_the_checker_follows_a_lock_through_those_set_aside():
    assert not lw.check(launch_of(RISING["others at a barrier"], 100), schedules=0).findings
    late = "setp.lt.u32 %p5, %s0, 80; @%p5 fence.acq_rel.gpu; st.relaxed.gpu.global.u32 [%a0], 0;"
    report = lw.check(launch_of(by_first_thread(LOCK, SIGN + late), 100), schedules=0)
    assert "race" in report.findings[0].kind
