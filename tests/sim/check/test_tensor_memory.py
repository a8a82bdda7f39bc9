"""The faults of tensor memory, each with its fixed twin."""

import numpy as np
import pytest

import lanewise as lw
from support.tcgen05 import ARCH, allocate, descriptor, free, product, shape
from support.twins import SIGNAL, twins, wait

ONES = "mov.u32 %r1, 0x3C003C00;" + "".join(f"st.shared.u32 [%r61+{512 * i}], %r1;" for i in range(8))
START = f"{ONES}{descriptor('%d0', 0, 128, 256)} setp.eq.u32 %p1, 0, 1; setp.eq.u32 %p2, 0, 0;{allocate()}"
COMMIT = "@%p9 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [m];\n"
WAIT, SYNC = wait("m", 0) + "\n", "bar.sync 0;\n"
STORED, LOADED = "tcgen05.wait::st.sync.aligned;\n", "tcgen05.wait::ld.sync.aligned;\n"
USE = "st.global.u32 [%w1], %r2;\n"


def mma(keep="%p1", a="%d0", guard="%p9", collector=None):
    use = f".collector::a::{collector}" if collector else ""
    return f"@{guard} tcgen05.mma.cta_group::1.kind::f16{use} [%r50], {a}, %d0, {shape(128, 8)}, {keep};\n"


def load(at="%r51"):
    return f"tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r2}}, [{at}];\n"


def store(at="%r51"):
    return f"tcgen05.st.sync.aligned.32x32b.x8.b32 [{at}], {{{', '.join(['%r1'] * 8)}}};\n"


READ, DONE = load() + USE, COMMIT + WAIT
HAZARD = "async-hazard"
CASES = {
    "read before the commit arrives": (
        f"{mma()}{COMMIT}«{WAIT}»{READ}{WAIT}{free()}",
        HAZARD, "tcgen05.ld reads tensor memory at lane 0, column 0 while the tcgen05.mma", "first wait for the phase",
    ),
    "read before a look at the mbarrier is heeded": (
        f"{mma()}{COMMIT}{SYNC}mbarrier.test_wait.parity.shared.b64 %p3, [m], 0; st.global.u32 [%w1], %t;"
        f"«¦{READ}»@%p3 bra READY;{WAIT} READY: {READ}{free()}",
        HAZARD, "while the tcgen05.mma before it",
    ),
    "no lane is elected": (
        f"{mma()}{DONE}{SYNC}{mma('%p2', guard='«%p9¦%p8»')}{COMMIT}{wait('m', 1)}{free()}",
        HAZARD, "warp 0, lane 1", "let one thread issue both",
    ),
    "A lies in D": (
        f"{store()}{store('%r51+8')}{STORED}{SYNC}{mma(a='[%r50+«8¦0»]')}{DONE}{free()}",
        HAZARD, "overwrites its own operand",
    ),
    "the address goes to global memory": (
        f"{free()} cvta.shared.u64 %d1, base; @%p8 tcgen05.alloc.cta_group::1.sync.aligned.b32 [«%d1¦%a1»], 32;"
        f"{SYNC}ld.u32 %r50, [«%d1¦%a1»];{free()}",
        "invalid-operand", "works only in shared memory, and this is global",
    ),
    "a reserved bit": (
        f"{mma().replace(str(shape(128, 8)), f'«{shape(128, 8)}¦{shape(128, 8, flags=64)}»')}{DONE}{free()}",
        "invalid-operand", "sets bit 6, which .kind::f16 reserves",
    ),
    "commit before the mma": (
        f"«{mma()}{COMMIT}¦{COMMIT}{mma()}»{WAIT}{READ}{free()}",
        HAZARD, "while the tcgen05.mma before it", "follow it with tcgen05.commit",
    ),
    "commit by another thread": (
        f"setp.eq.u32 %p3, %t, «0¦1»;{mma(guard='%p3')}{DONE}{READ}{free()}",
        HAZARD, "while the tcgen05.mma before it", "let the thread that issued",
    ),
    "shared operand overwritten": (
        f"{mma()}{COMMIT}«{WAIT}»st.shared.u32 [%r61], 0;{WAIT}{READ}{free()}",
        HAZARD, "does not wait for the tcgen05 read", "first wait for the phase",
    ),
    "operand in tensor memory overwritten": (
        f"{store('%r51+8')}{STORED}{SYNC}{mma(a='[%r50+8]')}{COMMIT}«{WAIT}»{store('%r51+8')}{STORED}{WAIT}{free()}",
        HAZARD, "tcgen05.st overwrites tensor memory at lane 0, column 8", "first wait for the phase",
    ),
    "no proxy fence": (
        f"st.shared.u32 [%r61], 0; «fence.proxy.async;»{SYNC}{mma()}{DONE}{READ}{free()}",
        HAZARD, "is in the async proxy", "fence.proxy.async",
    ),
    "store not waited for": (
        f"{store()}«{STORED}»{SYNC}{mma('%p2')}{DONE}{STORED}{READ}{free()}",
        HAZARD, "while the tcgen05.st before it", "put tcgen05.wait::st after",
    ),
    "no barrier after the store": (
        f"{store()}{STORED}«{SYNC}»{mma('%p2')}{DONE}{READ}{free()}",
        HAZARD, "while the tcgen05.st before it", "after the tcgen05.wait::st of the other warp",
    ),
    "load not waited for": (
        f"{store()}{STORED}{load()}«{LOADED}»{SYNC}{mma()}{DONE}{USE}{free()}",
        HAZARD, "tcgen05.mma overwrites", "put tcgen05.wait::ld after",
    ),
    "only another load's result is used": (
        f"{store()}{STORED}{load()}{load('%r51+1').replace('%r2', '%r3')}{USE}«{LOADED}»{SYNC}{mma()}{DONE}{free()}",
        HAZARD, "tcgen05.mma overwrites tensor memory at lane 0, column 1", "put tcgen05.wait::ld after",
    ),
    "freed while in use": (
        f"{mma()}{DONE}{READ}{free(barrier='«bar.sync 0;»')}",
        HAZARD, "tcgen05.dealloc frees tensor memory at lane 32", "of the other warp",
    ),
    "unallocated": (
        f"{store('%r51+«24¦25»')}{STORED}{free()}",
        "out-of-bounds", "column 32 of tensor memory, which is not allocated", "has columns 0 to 31",
    ),
    "used after it is freed": (
        f"«{store()}{STORED}{free()}¦{free()}{SYNC}{store()}»",
        "out-of-bounds", "which is not allocated", "has no columns",
    ),
    "unwritten": (
        f"{store()}{STORED}{load('%r51+«7¦8»')}{USE}{free()}",
        "uninitialized", "tensor memory at lane 0, column 8, which nothing has written", "write it first",
    ),
    "accumulator not cleared": (
        f"{mma('«%p1¦%p2»')}{DONE}{READ}{free()}",
        "uninitialized", "which nothing has written", "false enable-input-d",
    ),
    "collector discarded": (
        f"{mma(collector='fill')}{mma(collector='«use¦discard»')}{mma(collector='lastuse')}{DONE}{free()}",
        "invalid-operand", "uses the collector, which no earlier mma has left filled",
    ),
    "collector filled with another A": (
        f"{mma(collector='fill')}{DONE}{SYNC}st.shared.u32 [%r61], «%r1¦0»; fence.proxy.async;{SYNC}"
        f"{mma(collector='use')}{COMMIT}{wait('m', 1)}{free()}",
        "invalid-operand", "A has changed since",
    ),
    "never freed": (f"«{free()}»", "invalid-operand", "32 columns of tensor memory that it has never freed", "dealloc"),
    "freed in part": (free("«32¦64»"), "invalid-operand", "frees 64 columns", "the allocation there has 32"),
    "outside the warp's quarter": (
        f"{store('«%r51¦%r50»')}{STORED}{free()}",
        "out-of-bounds", "uses lanes 0 to 31 of tensor memory", "warp 1 may use only its quarter, 32 to 63",
    ),
    "allocated without the permit": (
        f"{free()}«¦@%p8 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;»"
        f"@%p8 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [base], 32;{free()}",
        "invalid-operand", "allocates tensor memory after", "relinquish_alloc_permit",
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_fault_is_found_and_its_twin_is_clean(name):
    text, kind, *phrases = CASES[name]
    fixed, faulty = twins(START + text, **ARCH)
    report = lw.check(fixed, "sm_100", schedules=1)
    assert report.clean, str(report)
    report = lw.check(faulty, "sm_100", schedules=0)
    assert report.findings and report.findings[0].kind == kind, str(report)
    assert all(phrase in report.findings[0].message for phrase in phrases), str(report)


@pytest.mark.parametrize("d", [0, 1])
def test_a_run_says_that_it_cleared_the_rest_of_an_f16_d(d):
    text = mma().replace(str(shape(128, 8)), str(shape(128, 8, d=d)))
    run = lw.simulate(twins(f"{START}{text}{DONE}{free()}", **ARCH)[0], "sm_100")
    assert ("f16 D" in str(run)) == (d == 0)


def test_a_seeded_schedule_shows_the_early_read():
    _, faulty = twins(START + CASES["read before the commit arrives"][0], **ARCH)
    (finding,) = lw.check(faulty, "sm_100").findings
    assert finding.schedule is not None


def test_a_late_commit_may_find_its_mbarrier_invalidated():
    second = "@%p9 mbarrier.init.shared.b64 [m+8], 1;", COMMIT.replace("[m]", "[m+8]")
    text = f"{second[0]}{mma()}{COMMIT}{second[1]}@%p9 mbarrier.inval.shared.b64 [m+8];{WAIT}{READ}{free()}"
    assert (report := lw.check(twins(START + text, **ARCH)[0], "sm_100", schedules=4)), str(report)


def test_a_pair_must_meet_before_its_mma():
    zeros = np.zeros((256, 16), np.uint16)
    launch, _ = product("f16", zeros, zeros[:16], zeros, (0, 0, 1), ctas=2)
    assert (report := lw.check(launch, "sm_100", schedules=1)), str(report)
    meeting = "tcgen05.wait::st.sync.aligned; barrier.cluster.arrive; barrier.cluster.wait;"
    launch.kernel = lw.load_ptx(launch.kernel.ptx.replace(meeting, "tcgen05.wait::st.sync.aligned; bar.sync 0;"))
    findings = lw.check(launch, "sm_100", schedules=0).findings
    assert any("while the tcgen05.st before it" in f.message and "CTA (1, 0, 0)" in f.message for f in findings)


@pytest.mark.parametrize(
    "text",
    [
        f"«¦and.b32 %r51, %r51, 0xFFFF0000;»{store()}{STORED}{free()}",
        "@%p8 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [s], 32; bar.sync 0; ld.shared.u32 %r52, [s];"
        f"«sub.u32 %r53, %r52, %r50¦mov.u32 %r53, 32»; add.u32 %r53, %r53, %r51;{store('%r53')}{STORED}{free()}"
        "@%p8 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r52, 32;",
    ],
    ids=["from column 0", "one allocation after the other"],
)
def test_columns_may_be_anywhere_unless_a_cta_has_its_sm_to_itself(text):
    fixed, faulty = twins(START + text, **ARCH)
    assert (report := lw.check(fixed, "sm_100")), str(report)
    (finding,) = lw.check(faulty, "sm_100").findings
    assert finding.kind == "out-of-bounds" and "another CTA on its SM" in finding.message
    with pytest.raises(lw.LanewiseError, match="which is not allocated"):
        lw.simulate(faulty, "sm_100", schedule=finding.schedule)
    faulty.shared_bytes = 200 << 10
    assert lw.check(faulty, "sm_100")


def test_an_output_may_hold_the_address_of_an_allocation():
    report = lw.check(twins(f"{START}st.global.u32 [%w1], %r50;{free()}", **ARCH)[0], "sm_100")
    assert report.clean and report.varies == 2


def test_a_kernel_keeps_to_one_cta_group():
    callee = ".func last() { tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned; ret; }"
    fixed, faulty = twins(f"{START}{free()}«¦@%p1 call last;»", module=callee, **ARCH)
    assert lw.check(fixed, "sm_100", schedules=0)
    (finding,) = lw.check(faulty, "sm_100", schedules=0).findings
    assert "ptxas refuses .cta_group::2 in a kernel that has .cta_group::1" in finding.message


def test_a_new_allocation_may_be_elsewhere():
    again = "@%p8 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [base], 32; bar.sync 0;"
    fixed, faulty = twins(f"{START}{free()}{again}«ld.shared.u32 %r50, [base];»{free()}", **ARCH)
    assert lw.check(fixed, "sm_100")
    assert "no allocation starts there" in lw.check(faulty, "sm_100").findings[0].message


def test_a_relaxed_flag_orders_tensor_memory():
    text = f"""@%p9 st.shared.u32 [m+8], 0;{SYNC} @!%p8 bra OTHERS;
{store()}{STORED} bar.warp.sync -1; @%p9 st.relaxed.cta.shared.u32 [m+8], 1;
OTHERS: setp.eq.u32 %p3, %t, 32; @!%p3 bra REST;
«POLL: ld.relaxed.cta.shared.u32 %r3, [m+8]; setp.eq.u32 %p4, %r3, 0; @%p4 bra POLL;»
{mma(guard="%p3")}{COMMIT.replace("%p9", "%p3")} REST: {WAIT}{free()}"""
    fixed, faulty = twins(START + text, **ARCH)
    assert (report := lw.check(fixed, "sm_100", schedules=1)), str(report)
    assert lw.check(faulty, "sm_100", schedules=0).findings[0].kind == HAZARD


MEET, PAIR = "barrier.cluster.arrive; barrier.cluster.wait;\n", "cta_group::2"
PAIR_CASES = {
    "one gives up the permit": (
        f"{allocate(32, PAIR, MEET)}«¦@%p1» tcgen05.relinquish_alloc_permit.{PAIR}.sync.aligned;{free(32, PAIR, MEET)}",
        "waits for a warp of the other CTA of its pair",
    ),
    "other counts": (
        f"selp.u32 %r2, 32, «32¦64», %p1;{allocate('%r2', PAIR, MEET)}{free('%r2', PAIR, MEET)}",
        "has the operands (64), and the other CTA of its pair has (32)",
    ),
    "the other has exited": (
        f"{allocate(32, PAIR, MEET)}{free(32, PAIR, MEET)}«¦@!%p1 ret;»"
        f"{COMMIT.replace('cta_group::1', PAIR)}{WAIT}«{MEET}»",
        "needs the other CTA of its pair, which has exited",
    ),
}


@pytest.mark.parametrize("name", PAIR_CASES)
def test_a_fault_of_a_pair_is_found_and_its_twin_is_clean(name):
    text, phrase = PAIR_CASES[name]
    fixed, faulty = twins(f"mov.u32 %r1, 1; setp.eq.u32 %p1, %s0, 0;{MEET}{text}", grid=2, cluster=2, **ARCH)
    assert (report := lw.check(fixed, "sm_100", schedules=2)), str(report)
    assert phrase in lw.check(faulty, "sm_100", schedules=0).findings[0].message


def test_a_pair_that_frees_without_meeting_gets_a_note():
    text = f"mov.u32 %r1, 1;{MEET}{allocate(32, PAIR, MEET)}{store()}{STORED}{free(32, PAIR, f'«{MEET}¦{SYNC}»')}"
    met, unmet = (lw.check(launch, "sm_100", schedules=0) for launch in twins(text, grid=2, cluster=2, **ARCH))
    assert met.clean and unmet.clean
    assert not met.notes and "put a cluster barrier first" in unmet.notes[0].message


def test_a_failed_cancellation_is_the_last_and_names_no_cta():
    def ask(parity):
        request = f"clusterlaunchcontrol.try_cancel.async.shared::cta.{SIGNAL}.b128 [s], [m];"
        return f"mbarrier.arrive.expect_tx.shared.b64 _, [m], 16;{request}{wait('m', parity)}"

    text = f"""mbarrier.init.shared.b64 [m], 1;{ask(0)} ld.shared.b128 %q0, [s];
clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p0, %q0; «@!%p0 ret;»
clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r1, %q0;{ask(1)}"""
    fixed, faulty = (lw.check(launch, "sm_100", schedules=0) for launch in twins(text, target="sm_100a", block=1))
    assert fixed.clean and [note.kind for note in fixed.notes] == ["uncancelled"]
    assert "after it has seen a request fail" in faulty.findings[0].message
    assert "undefined" in [note.kind for note in faulty.notes]
