"""Data that changes hands across proxies, CTAs and warps: the fault is found, and the fix names its cause."""

import pytest

import lanewise as lw
from support.twins import SIGNAL, only_finding, twins, used, verdict, wait

BAR, SYNC = "bar.sync 0;", "barrier.cluster.arrive; barrier.cluster.wait;"
PAIR, TWO_WARPS = {"grid": 2, "cluster": 2}, {"block": 64}
WRITE, READ = "st.shared.u32 [%r61], %t;", f"ld.shared.u32 %r0, [%r61+-128]; {used('%r0')}"
SEND = "cp.async.bulk.global.shared::cta.bulk_group [%a1], [s], 128; cp.async.bulk.commit_group;"
COPY_OUT = f"{BAR} @!%p9 ret; {SEND} cp.async.bulk.wait_group 0;"
COPY_IN = f"""{BAR} @%p9 mbarrier.arrive.expect_tx.shared.b64 _, [m], 128;
@%p9 cp.async.bulk.shared::cluster.global.{SIGNAL} [s], [%a0], 128, [m]; {wait("m", 0)}"""
ARRIVE, SECOND_WARP = "mbarrier.arrive.shared.b64 _, [m];", "setp.ge.u32 %p0, %t, 32; @%p0 bra B;"
SECOND_CTA = "mov.u32 %r5, %ctaid.x; setp.eq.u32 %p0, %r5, 1; @%p0 bra B;"
TO_PEER = "mapa.shared::cluster.u32 %r7, m, 1; mbarrier.arrive{}.shared::cluster.b64 _, [%r7];"
CELL = "mad.wide.u32 %d1, %t, 4, %a0;"


def init(count, then=BAR):
    return f"@%p9 mbarrier.init.shared.b64 [m], {count}; {then}"


def across_ctas(first, second):
    return f"{CELL} {init(32, SYNC)} {SECOND_CTA} {first} bra E; B: {wait('m', 0)} {second} E: {SYNC}"


STORE, LOAD = "st.global.u32 [%d1], 5;", f"ld.global.u32 %r0, [%d1]; {used('%r0')}"
CASES = {
    **{
        f"{write.split()[0]} before a bulk copy": (
            f"{WRITE} fence.proxy.async; {write} [%r61], 1; «fence.proxy.async;» {COPY_OUT}",
            {},
            "move or repeat the fence.proxy.async",
        )
        for write in ("atom.shared.exch.b32 %r0,", "red.shared.add.u32", "st.volatile.shared.u32")
    },
    "a proxy fence for global memory alone": (
        f"{WRITE} fence.proxy.async.«shared::cta¦global»; {COPY_OUT}",
        {},
        "covers only global memory",
    ),
    "a proxy fence for shared memory alone": (
        f"{init(1)} st.global.u32 [%w0], 1; fence.proxy.async.«global¦shared::cta»; {COPY_IN}",
        {},
        "covers only shared memory",
    ),
    "a proxy fence ahead of a global store": (
        f"{init(1)} fence.proxy.async; st.global.u32 [%w0], 1; «fence.proxy.async;» {COPY_IN}",
        {},
        "move or repeat",
    ),
    "a narrow arrival in another CTA": (
        across_ctas(STORE + TO_PEER.format(".release.«cluster¦cta»"), LOAD),
        PAIR,
        "widen the scope of the arrival",
    ),
    "a narrow arrival after an atomic, with no fence": (
        across_ctas("red.global.add.u32 [%d1], 1; «fence.acq_rel.cluster;»" + TO_PEER.format(""), LOAD),
        PAIR,
        "widen the scope of the arrival",
    ),
    "a sum of a shuffled load": (
        f"""and.b32 %r1, %t, 31; setp.eq.u32 %p0, %r1, 0; setp.eq.u32 %p1, %r1, 31; mov.u32 %r0, 0;
        @%p0 ld.global.u32 %r0, [%a1«+4»]; shfl.sync.idx.b32 %r2, %r0, 0, 31, -1; {BAR}
        add.u32 %r3, %r2, 32; @%p1 st.global.u32 [%a1], %r3;""",
        TWO_WARPS,
        "use an atomic",
    ),
    "a sum of a load that went through shared memory": (
        f"""@%p9 ld.global.u32 %r0, [%a1«+4»]; @%p9 st.shared.u32 [s], %r0; {BAR}
        ld.shared.u32 %r1, [s]; add.u32 %r2, %r1, 1; st.global.u32 [%a1], %r2;""",
        TWO_WARPS,
        "use an atomic",
    ),
    "a relaxed arrival at the cluster's barrier": (
        f"""{WRITE} fence.acq_rel.«cluster¦cta»; barrier.cluster.arrive.relaxed; barrier.cluster.wait;
        mapa.shared::cluster.u32 %r6, %r61, 0; ld.shared::cluster.u32 %r0, [%r6]; {used("%r0")} {SYNC}""",
        PAIR,
        "drop .relaxed, or widen the fence",
    ),
    "a relaxed wait": (
        f"""{init(32)} {SECOND_WARP} {WRITE} {ARRIVE} ret;
        B: mbarrier.try_wait.parity.relaxed.cta.shared.b64 %p1, [m], 0; @!%p1 bra B; «fence.acq_rel.cta;» {READ}""",
        TWO_WARPS,
        "acquires nothing: drop .relaxed",
    ),
    "an arrival ahead of the write": (
        f"{SECOND_WARP} «¦bar.arrive 1, 64;» {WRITE} «bar.arrive 1, 64;» ret; B: bar.sync 1, 64; {READ}",
        TWO_WARPS,
        "move it after the write",
    ),
    "one lane's arrival for its warp": (
        f"{init(1)} {SECOND_WARP} {WRITE} «bar.warp.sync -1;» @%p9 {ARRIVE} ret; B: {wait('m', 0)} {READ}",
        TWO_WARPS,
        "covers only the lane that executes it",
    ),
    "a wait by another lane than the one that copies": (
        f"""{WRITE} fence.proxy.async; {BAR} @!%p9 bra W; {SEND}
        W: setp.eq.u32 %p0, %t, «0¦1»; @%p0 cp.async.bulk.wait_group.read 0;""",
        {},
        "let the lane that issued this one execute it",
    ),
    "a wait_all that comes late": (
        f"""cp.async.ca.shared.global [%r61], [%w0], 4; cp.async.commit_group; «cp.async.wait_all;» {WRITE}
        cp.async.wait_all;""",
        {},
        "the cp.async.wait_all at",
    ),
}
FLAG = f"@!%p9 ret; {SECOND_CTA}"
LATER_CASES = {
    "bytes expected after the arrival": (
        f"""{init(1)} «¦@%p9 {ARRIVE}» @%p9 mbarrier.expect_tx.shared.b64 [m], 128;
        @%p9 cp.async.bulk.shared::cluster.global.{SIGNAL} [s], [%a0], 128, [m]; «@%p9 {ARRIVE}» {wait("m", 0)}""",
        {},
        "put the expect_tx before the arrival",
    ),
    "a wait that is tried once": (
        f"""{init(32)} {SECOND_WARP} {wait("m", 1)} bar.sync 1, 64; {WRITE} {ARRIVE} ret;
        B: mbarrier.try_wait.parity.shared.b64 %p1, [m], 0; bar.arrive 1, 64; @%p1 bra R;
        «{wait("m", 0)}¦st.global.u32 [%w1], 1;» R: {READ}""",
        TWO_WARPS,
        "until it succeeds",
    ),
    "a flag that is still set from the last round": (
        f"""{FLAG} st.release.gpu.global.u32 [%a1], 1;
        st.global.u32 [%a0], 7; st.release.gpu.global.u32 [%a1], 2; ret;
        B: ld.acquire.gpu.global.u32 %r1, [%a1]; setp.lt.u32 %p1, %r1, «2¦1»; @%p1 bra B;
        ld.global.u32 %r2, [%a0]; {used("%r2")}""",
        {"grid": 2},
        "gets ahead of this write's signal",
    ),
    "a fence on only one path from a flag": (
        f"""{FLAG} st.global.u32 [%a0], 7; membar.gl; st.volatile.global.u32 [%a1], 1; ret;
        B: ld.volatile.global.u32 %r1, [%a1]; setp.eq.u32 %p1, %r1, 0; @%p1 bra B;
        setp.eq.u32 %p1, %r1, «1¦2»; @%p1 membar.gl; ld.global.u32 %r2, [%a0]; {used("%r2")}""",
        {"grid": 2},
        "acquires nothing",
    ),
}


@pytest.mark.parametrize("name", CASES | LATER_CASES)
def test_the_fix_names_the_cause(name):
    text, options, words = (CASES | LATER_CASES)[name]
    finding = (only_finding if name in CASES else verdict)(text, **options)
    assert words in finding.message.partition("fix: ")[2], finding.message


def test_a_narrow_arrival_still_frees_a_buffer_that_was_read():
    assert only_finding(across_ctas(f"«{LOAD}» {TO_PEER.format('')} «¦{LOAD}»", STORE), **PAIR).kind == "race"


def test_phases_with_no_wait_are_a_note_until_another_thread_uses_the_mbarrier():
    alone, shared = twins(f"{init(1)} @%p9 {ARRIVE} @%p9 {ARRIVE} {BAR} «@!%p9 ret;» {wait('m', 1)}")
    report = lw.check(alone, schedules=0)
    assert report.clean and [note.kind for note in report.notes] == ["undefined"]
    assert "either of two phases" in lw.check(shared, schedules=0).findings[0].message
