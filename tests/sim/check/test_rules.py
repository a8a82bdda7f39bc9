"""Each rule of the checker, as a faulty kernel beside its fixed twin."""

import json

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import lanewise as lw
from lanewise.sim import plan
from lanewise.sim.check import traffic
from lanewise.sim.check.races import clocks
from support.snippets import snippet
from support.twins import SHARED, SIGNAL, used, verdict, wait

SPIN = "L: {load}.u32 %r0, [%a1+4092]; setp.eq.u32 %p1, %r0, 0; @%p1 bra L;"
MESSAGE = """setp.ne.u32 %p0, %s0, 2; @%p0 bra READ;
st.global.u32 [%w1], %g; bar.sync 0; @!%p9 ret; {send} ret;
READ: @!%p9 bra GO; {receive}
GO: bar.sync 0; mad.wide.u32 %d0, %t, 4, %a1; ld.global.u32 %r1, [%d0+512]; st.global.u32 [%w1], %r1;"""
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
BULK_WAIT = "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
PEER = "mov.u32 %r1, %cluster_ctarank; xor.b32 %r1, %r1, 1; mapa.shared::cluster.u32 %r2, %r61, %r1;"


def message(send, receive):
    return MESSAGE.format(send=send, receive=receive)


CASES = {
    **{
        f"one past an array, through {step.partition('.')[0]}": (
            f"mov.u32 %r0, near; {step}; mad.lo.u32 %r2, %t, 4, %r1; st.shared.u32 [%r2+«0¦4»], %t;"
            "st.shared.u32 [far+64], 0;",
            {"module": ".shared .align 4 .b8 near[128], far[128];"},
            "out-of-bounds: near+128",
        )
        for step in ("shfl.sync.idx.b32 %r1, %r0, 0, 31, -1", "min.u32 %r1, %r0, 0x7fffffff")
    },
    "a flag without a release": (
        message("st.«release¦relaxed».gpu.global.u32 [%a1+4092], 1;", SPIN.format(load="ld.acquire.gpu.global")),
        {"grid": 3, "block": 64},
        "race: by different CTAs",
    ),
    "a flag without an acquire": (
        message("red.release.gpu.global.add.u32 [%a1+4092], 1;", SPIN.format(load="ld.«acquire¦relaxed».gpu.global")),
        {"grid": 3, "block": 64},
        "race: by different CTAs",
    ),
    "a volatile flag without the writer's fence": (
        message(
            "«membar.gl;» st.volatile.global.u32 [%a1+4092], 1;", SPIN.format(load="ld.volatile.global") + "membar.gl;"
        ),
        {"grid": 3, "block": 64},
        "race: by different CTAs",
    ),
    "a fence of too narrow a scope": (
        message(
            "fence.sc.«gpu¦cta»; st.relaxed.gpu.global.u32 [%a1+4092], 1;", SPIN.format(load="ld.acquire.gpu.global")
        ),
        {"grid": 3, "block": 64},
        "race: by different CTAs",
    ),
    "the last CTA sums without a fence": (
        """st.global.u32 [%w1], %g; «membar.gl;» atom.global.add.u32 %r0, [%a1+4092], 1;
        setp.ne.u32 %p0, %r0, 7; @%p0 ret;
        ld.volatile.global.u32 %r1, [%a1+8]; st.global.u32 [%a1+4000], %r1;""",
        {"grid": 8, "block": 1},
        "race: by different CTAs",
    ),
    "a counter reset by a CTA that is not the last": (
        "atom.global.add.u32 %r0, [%a1], 1; setp.eq.u32 %p0, %r0, «7¦0»; @%p0 st.global.u32 [%a1], 0;",
        {"grid": 8, "block": 1},
        "race: the atomic and the write",
    ),
    "a signal for threads that did not fence": (
        message("st.volatile.global.u32 [%a1+4092], 1;", SPIN.format(load="ld.acquire.gpu.global")).replace(
            "%g; bar.sync", "%g; «membar.gl;» bar.sync"
        ),
        {"grid": 3, "block": 64},
        "race: releases nothing",
    ),
    "a volatile read of a counter that is still rising": (
        """st.shared.u32 [s], 0; bar.sync 0; red.shared.add.u32 [s], 1; «bar.sync 0;»
        ld.volatile.shared.u32 %r0, [s]; st.global.u32 [%w1], %r0;""",
        {"block": 64},
        "race: the atomic and the read",
    ),
    "a lock that is left without a release": (
        """L: atom.acquire.gpu.global.cas.b32 %r0, [%a1], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra L;
        ld.global.u32 %r1, [%a1+4]; add.u32 %r1, %r1, 1; st.global.u32 [%a1+4], %r1;
        atom.«release¦relaxed».gpu.global.exch.b32 %r2, [%a1], 0;""",
        {"grid": 3, "block": 5},
        "race: arg1+4",
    ),
    "atomics of CTA scope from two CTAs": (
        "red.«gpu¦cta».global.add.u32 [%a1], 1;",
        {"grid": 2},
        "race: widen the scope",
    ),
    "a counter that is cleared too late": (
        "@%p9 st.shared.u32 [s], 0; «bar.sync 0;» red.shared.add.u32 [s], 1;",
        {"block": 64},
        "race: the write and the atomic",
    ),
    "a plain read beside atomics": (
        """ld.global.u32 %r0, [%a1]; add.u32 %r1, %r0, 1;
        atom.global.«cas.b32 %r2, [%a1], %r0,¦exch.b32 %r2, [%a1],» %r1;""",
        {"block": 64},
        "race: the read and the atomic",
    ),
    "stores of different values": ("st.global.u32 [%a1], «7¦%t»;", {"grid": 70, "block": 64}, "race: two writes"),
    "neighbouring bytes": (
        """mad.wide.u32 %d0, %t, 1, %a1; st.global.u32 [%a1+1024], 1; st.global.u8 [%d0], %t;
        «bar.warp.sync -1;» ld.global.u32 %r0, [%a1];"""
        + used("%r0"),
        {},
        "race: by different lanes",
    ),
    "an update in place that reads a neighbour's CTA": (
        "ld.global.u32 %r0, [%w0«¦+128»]; add.u32 %r0, %r0, 1; st.global.u32 [%w0], %r0;",
        {"grid": 4},
        "race: by different CTAs",
    ),
    "a named barrier that leaves a warp out": (
        """st.shared.u32 [%r61], %t; shr.u32 %r0, %t, 6; bar.sync %r0, 64;
        xor.b32 %r1, %r61, «128¦256»; ld.shared.u32 %r2, [%r1];"""
        + used("%r2"),
        {"block": 128},
        "race: by different warps",
    ),
    "a warp barrier that leaves lanes out": (
        """st.shared.u32 [%r61], %t; setp.lt.u32 %p0, %t, 16; selp.b32 %r0, 0xffff, 0xffff0000, %p0; bar.warp.sync %r0;
        xor.b32 %r1, %r61, «32¦64»; ld.shared.u32 %r2, [%r1];"""
        + used("%r2"),
        {},
        "race: by different lanes",
    ),
    "a producer that writes after it arrives": (
        f"""setp.lt.u32 %p0, %t, 32; @%p0 bra P; bar.sync 1, 64; ld.shared.u32 %r0, [%r61+-128]; {used("%r0")} ret;
        P: «st.shared.u32 [%r61], 1;» bar.arrive 1, 64; «¦st.shared.u32 [%r61], 1;»""",
        {"block": 64},
        "race: by different warps",
    ),
    "a peer's shared memory read too early": (
        f"""st.shared.u32 [%r61], %g; «{CLUSTER_SYNC}¦bar.sync 0;» {PEER} ld.shared::cluster.u32 %r3, [%r2];
        {used("%r3")} {CLUSTER_SYNC}""",
        {"grid": 4, "cluster": 2},
        "race: cluster barrier between",
    ),
    "a peer that may have exited": (
        f"st.shared.u32 [%r61], %g; {CLUSTER_SYNC} {PEER} ld.shared::cluster.u32 %r3, [%r2]; «{CLUSTER_SYNC}»",
        {"grid": 2, "cluster": 2},
        "race: may exit before",
    ),
    "an mbarrier used before its initialisation is seen": (
        f"@%p9 mbarrier.init.shared.b64 [m], 64; «bar.sync 0;» mbarrier.arrive.shared.b64 _, [m]; {wait('m', 0)}",
        {"block": 64},
        "race: before it is initialised",
    ),
    "a wait that leaves the wrong group pending": (
        """cp.async.ca.shared.global [%r61], [%w0], 4; cp.async.commit_group;
        cp.async.ca.shared.global [%r61+512], [%w0], 4; cp.async.commit_group;
        cp.async.wait_group 1; ld.shared.u32 %r0, [%r61«¦+512»];"""
        + used("%r0"),
        {},
        "async-hazard: cp.async.wait_group",
    ),
    "a copy tracked by an mbarrier that nobody waits on": (
        f"""@%p9 mbarrier.init.shared.b64 [m], 64; bar.sync 0; cp.async.ca.shared.global [%r61], [%w0], 4;
        cp.async.mbarrier.arrive.noinc.shared.b64 [m]; «{wait("m", 0)}¦bar.sync 0;» ld.shared.u32 %r0, [s];"""
        + used("%r0"),
        {"block": 64},
        "async-hazard: cp.async write",
    ),
    "a bulk load read on the wrong parity": (
        f"""@%p9 mbarrier.init.shared.b64 [m], 1; bar.sync 0; @%p9 mbarrier.arrive.expect_tx.shared.b64 _, [m], 128;
        @%p9 cp.async.bulk.shared::cluster.global.{SIGNAL} [s], [%a0], 128, [m]; «{wait("m", 0)}¦bar.sync 0;»
        ld.shared.u32 %r0, [%r61]; {used("%r0")}""",
        {},
        "async-hazard: the phase of the copy's mbarrier",
    ),
    "a bulk store's source overwritten": (
        """st.shared.u32 [%r61], %t; fence.proxy.async; bar.sync 0;
        @%p9 cp.async.bulk.global.shared::cta.bulk_group [%a1], [s], 128; cp.async.bulk.commit_group;
        «cp.async.bulk.wait_group.read 0;» bar.sync 0; st.shared.u32 [%r61], 0;""",
        {},
        "async-hazard: wait_group.read",
    ),
    "a bulk store without a proxy fence": (
        f"""st.shared.u32 [%r61], %t; bar.sync 0; «@%p9 fence.proxy.async.shared::cta;»
        @%p9 cp.async.bulk.global.shared::cta.bulk_group [%a1], [s], 128; {BULK_WAIT}""",
        {},
        "async-hazard: fence.proxy.async",
    ),
    "an exit before a bulk store has read its source": (
        f"""st.shared.u32 [%r61], %t; fence.proxy.async; bar.sync 0;
        @%p9 cp.async.bulk.global.shared::cta.bulk_group [%a1], [s], 128; «{BULK_WAIT}»""",
        {},
        "async-hazard: may exit while",
    ),
    "an mbarrier invalidated under a waiter": (
        f"""@%p9 mbarrier.init.shared.b64 [m], 64; bar.sync 0; mbarrier.arrive.shared.b64 _, [m]; {wait("m", 0)}
        «bar.sync 0;» @%p9 mbarrier.inval.shared.b64 [m];""",
        {"block": 64},
        "race: may still wait on it",
    ),
    "one element past a shared variable, into the next": (
        "add.u32 %r0, %r61, «3968¦3972»; st.shared.u32 [%r0], 1; st.shared.u64 [m], 0;",
        {},
        "out-of-bounds: s+4096, outside the 4096 bytes of s",
    ),
    "a register that one path never writes": (
        "«mov.u32 %r0, 0;» @%p9 mov.u32 %r0, 5; st.global.u32 [%w1], %r0;",
        {},
        "uninitialized: the register %r0",
    ),
    "undefined local memory as an index": (
        """.local .u32 own; «st.local.u32 [own], 3;» ld.local.u32 %r0, [own]; and.b32 %r0, %r0, 31;
        mad.wide.u32 %d0, %r0, 4, %a0; ld.global.u32 %r1, [%d0]; st.global.u32 [%w1], %r1;""",
        {},
        "uninitialized: an address depends on own+0",
    ),
    "undefined shared memory as a condition": (
        """«st.shared.u32 [%r61], 1;» ld.shared.u32 %r0, [%r61]; setp.eq.u32 %p0, %r0, 0; @%p0 ret;
        st.global.u32 [%w1], 1;""",
        {},
        "uninitialized: a branch depends on s+0",
    ),
    "an undefined half that is not masked away": (
        """st.shared.u16 [%r61], 9; ld.shared.u32 %r0, [%r61]; and.b32 %r0, %r0, «0xffff¦0x1ffff»;
        st.global.u32 [%w1], %r0;""",
        {},
        "uninitialized: an output depends",
    ),
    "an undefined value copied through shared memory and out in bulk": (
        f"""«st.shared.u32 [%r61+512], 1;» ld.shared.u32 %r0, [%r61+512]; st.shared.u32 [%r61], %r0; fence.proxy.async;
        bar.sync 0; @%p9 cp.async.bulk.global.shared::cta.bulk_group [%a1], [s], 128; {BULK_WAIT}""",
        {},
        "uninitialized: s+512",
    ),
    "a lane outside its own mask": ("vote.sync.any.pred %p0, %p9, «-1¦0xfffffffe»;", {}, "divergence: own member mask"),
    "a warp that skips the barrier and goes on": (
        """setp.ge.u32 %p0, %t, 32; @%p0 bra SKIP; bar.sync 0;
        «st.global.u32 [%w1], 1;» SKIP: «¦st.global.u32 [%w1], 1;»""",
        {"block": 64},
        "divergence: skip a barrier",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_found_and_its_twin_is_clean(name):
    text, options, expected = CASES[name]
    kind, _, words = expected.partition(": ")
    finding = verdict(text, **options)
    assert (finding.kind, words in finding.message) == (kind, True), finding.message


def test_order_between_ctas_holds_across_batches_and_collections(monkeypatch):
    monkeypatch.setattr(plan, "BATCH_THREADS", 64)
    monkeypatch.setattr(clocks.Clocks, "is_cluttered", True)
    text, options, _ = CASES["a flag without a release"]
    assert verdict(text, **options).kind == "race"


@pytest.mark.parametrize(
    ("view", "words"), [(np.s_[:, :4], "between the elements"), (np.s_[:4], "outside the 128 bytes")]
)
def test_a_view_has_bounds_of_its_own(view, words):
    whole = np.zeros((8, 8), np.uint32)
    offset = 16 if words.startswith("between") else 128
    assert words in verdict(f"ld.global.u32 %r0, [%a0+«12¦{offset}»];", whole[view], whole).message


def test_a_check_that_does_not_finish_is_not_clean():
    endless = snippet("mov.u64 %d0, 1; L: add.u64 %d0, %d0, 2; setp.ne.u64 %p0, %d0, 0; @%p0 bra L;")
    for report in (
        lw.check(endless, max_instructions=100),
        lw.check(snippet("", grid=2), ctas=[0]),
        lw.check(snippet("trap;")),
    ):
        assert not report.findings and not report.complete and not report
        assert json.loads(report.to_json())["complete"] is False


@pytest.mark.parametrize(
    ("access", "stride", "degree"), [("u32", 4, 1), ("u32", 128, 32), ("u64", 8, 1), ("u64", 16, 2)]
)
def test_bank_conflicts_are_counted_by_phase(access, stride, degree):
    report = lw.check(snippet(SHARED + f"mad.lo.u32 %r0, %t, {stride}, %r60; st.shared.{access} [%r0], 1;", grid=3))
    assert [(row.requests, row.conflict_degree) for row in report.traffic] == [(3, degree)]
    assert [note.kind for note in report.notes] == ["bank-conflict"] * (degree > 1)
    assert report.clean


def test_a_strided_load_gets_a_note_on_its_sectors():
    report = lw.check(snippet("mad.wide.u32 %d0, %t, 64, %a0; ld.global.u32 %r0, [%d0];", np.zeros(512, np.uint32)))
    assert report.traffic[0].sectors == 32
    assert "touches 32 sectors, where 4 would" in report.notes[0].message


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.lists(st.integers(-1, 300), min_size=32, max_size=32))
def test_sectors_are_counted_once_each(offsets):
    expected = len({(offset + 4) // 32 for offset in offsets if offset >= 0})
    assert traffic.count_sectors(np.array([offsets]), 4, 1)[1] == expected


ACTIONS = st.tuples(
    st.sampled_from(["ld", "st", "bar", "warp"]), st.sampled_from([0, 1, 32, 33]), st.sampled_from([4, 8])
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(ACTIONS, min_size=2, max_size=7))
def test_races_are_those_of_a_search_through_every_pair(actions):
    """Thread t touches the 8 bytes of slot t ^ flip, whole or in part, and every store has a value of its own."""
    body, accesses, barriers, warp_barriers = "", [], 0, 0
    for i, (action, flip, size) in enumerate(actions):
        body += f"xor.b32 %r0, %t, {flip}; mad.lo.u32 %r0, %r0, 8, %r60; mad.wide.u32 %d0, %t, 16, {i + 1};"
        body += {"ld": f"ld.shared.b{8 * size} %d1, [%r0];", "st": f"st.shared.b{8 * size} [%r0], %d0;"}.get(action, "")
        body += "cvt.u32.u64 %r1, %d1; st.global.u32 [%w0], %r1;" * (action == "ld")
        body += {"bar": "bar.sync 0;", "warp": "bar.warp.sync -1;"}.get(action, "")
        barriers, warp_barriers = barriers + (action == "bar"), warp_barriers + (action == "warp")
        accesses += [(action, flip, barriers, warp_barriers)] * (action in ("ld", "st"))
    racy = any(
        "st" in (a[0], b[0]) and a[1] != b[1] and a[2] == b[2] and (a[1] ^ b[1] >= 32 or a[3] == b[3])
        for a in accesses
        for b in accesses
    )
    report = lw.check(snippet(SHARED + body, np.zeros(64, np.uint32), block=64), schedules=0)
    assert any(finding.kind == "race" for finding in report.findings) == racy
