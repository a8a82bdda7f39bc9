"""Barriers, mbarriers, clusters, tensor maps and the register pool: each rule as a faulty kernel beside its twin."""

import numpy as np
import pytest

import lanewise as lw
from support.twins import SIGNAL, only_finding, twins, used, wait

SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
# %r6 and %r7 are the peer's s and m, and %d6 and %d7 the same as generic addresses.
PEER = """mov.u32 %r5, %cluster_ctarank; xor.b32 %r5, %r5, 1; mapa.shared::cluster.u32 %r6, s, %r5;
mapa.shared::cluster.u32 %r7, m, %r5; cvta.shared.u64 %d4, s; cvta.shared.u64 %d5, m;
mapa.u64 %d6, %d4, %r5; mapa.u64 %d7, %d5, %r5;"""
PAIR, LOW = {"grid": 2, "cluster": 2}, "setp.lt.u32 %p0, %t, 32;"
ARRIVE = "mbarrier.arrive.shared.b64 _, [m];"


def init(*counts, then="bar.sync 0;"):
    return "".join(f"@%p9 mbarrier.init.shared.b64 [m+{8 * i}], {n};" for i, n in enumerate(counts)) + then


def expect(size):
    return f"@%p9 mbarrier.arrive.expect_tx.shared.b64 _, [m], {size};"


def load(to="s", signal="m"):
    return f"@%p9 cp.async.bulk.shared::cluster.global.{SIGNAL} [{to}], [%a0], 128, [{signal}];"


IN_CLUSTER = PEER + init(1, then="fence.mbarrier_init.release.cluster;" + SYNC)
CASES = {
    "a barrier for too few threads": ("bar.sync 1, «128¦64»;", {"block": 128}, "race: any may be let go"),
    "two teams on one barrier": (
        "shr.u32 %r0, %t, «6¦8»; bar.sync %r0, 64; bar.sync %r0, 64;",
        {"block": 128},
        "race: a barrier of its own",
    ),
    "a barrier for more threads than there are": ("bar.sync 1, «64¦96»;", {"block": 64}, "invalid-operand: has 64"),
    "two counts for one round": (
        f"{LOW} selp.u32 %r0, «96¦64», 96, %p0; barrier.sync 1, %r0;",
        {"block": 96},
        "invalid-operand: counts of 64 and 96",
    ),
    "a producer that arrives again without a reply": (
        f"""{LOW} @%p0 bra P; bar.sync 1, 64; «bar.arrive 2, 64;» bar.sync 1, 64; ret;
        P: bar.arrive 1, 64; «bar.sync 2, 64;» bar.arrive 1, 64;""",
        {"block": 64},
        "race: barrier 1",
    ),
    "a reduction that meets a plain barrier": (
        f"{LOW} @%p0 barrier.red.popc.u32 %r0, 1, %p0; @!%p0 «barrier.red.popc.u32 %r0, 1, %p0¦barrier.sync 1»;",
        {"block": 64},
        "divergence: mixes .red",
    ),
    "two arrivals at the cluster's barrier": (
        f"barrier.cluster.arrive; «barrier.cluster.wait;» {SYNC}",
        PAIR,
        "divergence: again without a wait",
    ),
    "a warp that arrives there in two parts": (
        "@%p9 barrier.cluster.arrive«¦.aligned»; @!%p9 barrier.cluster.arrive; barrier.cluster.wait;",
        PAIR,
        "divergence: by different instructions",
    ),
    "an mbarrier for too few threads": (
        init("«128¦96»") + ARRIVE + wait("m", 0),
        {"block": 128},
        "race: this arrival in either of two phases",
    ),
    "the bytes of one copy of two": (
        init(1) + expect("«256¦128»") + load() + load("s+128") + wait("m", 0),
        {},
        "async-hazard: these bytes in either of two phases",
    ),
    "a phase that a waiter can miss": (
        f"""{init(1, "«33¦1»")} {LOW} @!%p0 bra P; @%p9 {ARRIVE} {wait("m", 0)}
        «mbarrier.arrive.shared.b64 _, [m+8];» ret;
        P: setp.ne.u32 %p1, %t, 32; @%p1 ret; {wait("m", 0)} mbarrier.arrive.shared.b64 _, [m+8]; {wait("m+8", 0)}
        {ARRIVE}""",
        {"block": 64},
        "race: before a waiter has seen the last",
    ),
    "a wait that can pass two phases early": (
        f"""{init(1)} {LOW} @!%p0 bra C; «¦bar.arrive 1, 64;» @%p9 {ARRIVE} {wait("m", 0)} bar.warp.sync -1;
        «bar.arrive 1, 64;» @%p9 {ARRIVE} ret; C: bar.sync 1, 64; {wait("m", 1)}""",
        {"block": 64},
        "race: an older phase of the same parity",
    ),
    "a try_wait whose result is ignored": (
        f"""{init(1)} {expect(128)} {load()} «{wait("m", 0)}¦mbarrier.try_wait.parity.shared.b64 %p1, [m], 0;
        @%p1 bra ON; nanosleep.u32 100; ON:» ld.shared.u32 %r0, [%r61]; {used("%r0")}""",
        {},
        "async-hazard: until it succeeds",
    ),
    "an exit under a copy": (f"{init(1)} {expect(128)} {load()} «{wait('m', 0)}»", {}, "async-hazard: may exit while"),
    "an mbarrier invalidated under a copy": (
        f"{init(1)} {expect(128)} {load()} «{wait('m', 0)}» bar.sync 0; @%p9 mbarrier.inval.shared.b64 [m];",
        {},
        "async-hazard: has yet to signal it",
    ),
    "a sender that exits under its copy": (
        f"""st.shared.u32 [%r61+128], 1; fence.proxy.async; {IN_CLUSTER} {expect(128)}
        @%p9 cp.async.bulk.shared::cluster.shared::cta.{SIGNAL} [%r6], [s+128], 128, [%r7]; {wait("m", 0)} «{SYNC}»""",
        PAIR,
        "async-hazard: a CTA that only sends",
    ),
    "noComplete that completes": (
        init("«2¦1»") + "@%p9 mbarrier.arrive.noComplete.shared.b64 %d0, [m], 1;",
        {},
        "invalid-operand: .noComplete",
    ),
    "a peer that may not have started": (
        f"{PEER} «barrier.cluster.arrive.relaxed; barrier.cluster.wait;» @%p9 st.shared::cluster.u32 [%r6], 1; {SYNC}",
        PAIR,
        "race: may not have started",
    ),
    "an arrival at a peer that may have exited": (
        f"{IN_CLUSTER} @%p9 mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%r7]; «{wait('m', 0)}»",
        PAIR,
        "race: may exit before",
    ),
    "a peer's address as the CTA's own": (
        f"{PEER} {SYNC} @%p9 st.shared::«cluster¦cta».u32 [%r6], 1; {SYNC}",
        PAIR,
        "invalid-operand: used as .shared::cta",
    ),
    **{
        f"{name} in a peer's memory": (
            f"st.shared.u32 [%r61], 0; {IN_CLUSTER} {text} {SYNC}",
            PAIR,
            "invalid-operand: only in the CTA's own",
        )
        for name, text in {
            "mbarrier.init": "@%p9 mbarrier.init.b64 [«%d5¦%d7»+8], 1;",
            "a wait": "mbarrier.test_wait.parity.b64 %p1, [«%d5¦%d7»], 1;",
            "an arrival with a state": "@%p9 mbarrier.arrive.b64 «_¦%d0», [%d7];",
            "ldmatrix": "ldmatrix.sync.aligned.m8n8.x1.b16 {%r0}, [«%d4¦%d6»];",
        }.items()
    },
    **{
        f"{name} whose mbarrier is in another CTA": (
            f"{IN_CLUSTER} {expect(size)} mov.u32 %r8, m; {text} {wait('m', 0)} {SYNC}",
            PAIR,
            "invalid-operand: in different CTAs",
        )
        for name, size, text in [
            ("a bulk copy", 128, load("%r6", "«%r7¦%r8»")),
            ("st.async", 4, f"@%p9 st.async.shared::cluster.{SIGNAL}.b32 [%r6], %t, [«%r7¦%r8»];"),
        ]
    },
    "st.async outside a cluster": (
        f"""{init(1)} mov.u32 %r8, m; «@%p9 {ARRIVE}¦{expect(4)}
        @%p9 st.async.shared::cluster.{SIGNAL}.b32 [%r60], %t, [%r8];» {wait("m", 0)}""",
        {},
        "invalid-operand: needs a cluster",
    ),
    "a vector atomic in shared memory": (
        "cvta.shared.u64 %d0, s; red.add.v2.f32 [«%a1¦%d0»], {%r60, %r60};",
        {},
        "invalid-operand: a vector atomic",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_one_finding_and_its_twin_is_clean(name):
    text, options, expected = CASES[name]
    kind, _, words = expected.partition(": ")
    finding = only_finding(text, **options)
    assert (finding.kind, words in finding.message) == (kind, True), finding.message


def map_copied_to(space, place):
    return "".join(f"ld.u64 %d1, [%a0+{k}]; st.{space}.u64 [{place}+{k}], %d1;" for k in range(0, 128, 8))


RELEASE, ACQUIRE = (
    "fence.proxy.tensormap::generic.release.gpu;",
    "fence.proxy.tensormap::generic.acquire.gpu [%a1], 128;",
)
TMA = init(1) + expect(128) + f"cp.async.bulk.tensor.1d.shared::cluster.global.{SIGNAL} [s], [%d0, {{0}}], [m];"
IN_GLOBAL, WAIT = map_copied_to("global", "%a1") + "mov.u64 %d0, %a1;", wait("m", 0)
MAPS = {
    "in shared memory": (
        f"{map_copied_to('shared', 's+512')} «mov.u64 %d0, %a0¦cvta.shared.u64 %d0, s+512»; {TMA} {WAIT}",
        "cannot be in shared memory",
    ),
    "not released": (f"{IN_GLOBAL} «{RELEASE}» {ACQUIRE} {TMA} {WAIT}", "release after the write"),
    "not acquired": (f"{IN_GLOBAL} {RELEASE} «{ACQUIRE}» {TMA} {WAIT}", "acquire between the write and the copy"),
    "acquired too soon": (f"{ACQUIRE} {IN_GLOBAL} {RELEASE} «{ACQUIRE}» {TMA} {WAIT}", "acquire between"),
    "changed in flight": (
        f"{IN_GLOBAL} {RELEASE} {ACQUIRE} {TMA} «{WAIT}» st.global.u64 [%a1], 0; {WAIT}",
        "does not wait for the read of a tensor map",
    ),
    "changed with no wait for the copy to have read it": (
        f"""{IN_GLOBAL} {RELEASE} {ACQUIRE} {TMA} «cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;»
        st.global.u64 [%a1+120], 0; {WAIT}""",
        "does not wait for the read of a tensor map",
    ),
}


@pytest.mark.parametrize("name", MAPS)
def test_a_tensor_map(name):
    text, words = MAPS[name]
    tensor = lw.TensorMap(np.ones(32, np.int32), (32,))
    assert words in only_finding(text, tensor, np.zeros(32, np.uint32), block=1).message


def with_bounds(launch, directives):
    return launch.altered(kernel=lw.load_ptx(launch.kernel.ptx.replace(")\n{", f") {directives}\n{{", 1)))


@pytest.mark.parametrize(
    ("first", "give", "take", "kind"),
    [("128", "40", "«232¦240»", "deadlock"), ("«128¦96»", "40", "176", "divergence"), ("128", "«40¦200»", "208", None)],
)
def test_setmaxnreg_keeps_to_the_pool_and_to_warpgroups(first, give, take, kind):
    text = f"""setp.lt.u32 %p0, %t, {first}; @%p0 setmaxnreg.dec.sync.aligned.u32 {give};
    @!%p0 setmaxnreg.inc.sync.aligned.u32 {take};"""
    fixed, faulty = (with_bounds(twin, ".maxntid 384 .minnctapersm 1") for twin in twins(text, block=384))
    assert lw.check(fixed).clean
    assert [finding.kind for finding in lw.check(faulty).findings] == [kind or "invalid-operand"]


def test_the_warps_of_a_warpgroup_may_have_their_own_setmaxnreg():
    text = """setp.lt.u32 %p0, %t, 32; @%p0 setmaxnreg.dec.sync.aligned.u32 40; @%p0 setmaxnreg.inc.sync.aligned.u32 40;
    @!%p0 setmaxnreg.dec.sync.aligned.u32 «40¦32»;"""
    fixed, faulty = (with_bounds(twin, ".maxntid 128 .minnctapersm 1") for twin in twins(text, block=128))
    assert lw.check(fixed).clean
    assert [finding.kind for finding in lw.check(faulty).findings] == ["divergence"]


NOTES = {
    "an mbarrier's bytes reused": (
        f"{init(1)} «@%p9 mbarrier.inval.shared.b64 [m];» @%p9 st.shared.u32 [m+4], 0;",
        "undefined",
    ),
    "an mbarrier made twice": (f"{init(1)} «@%p9 mbarrier.inval.shared.b64 [m];» {init(1)}", "undefined"),
    "the pending count of any arrival": (
        init(64) + "mbarrier.arrive«.noComplete».shared.b64 %d0, [m], 1; mbarrier.pending_count.b64 %r0, %d0;",
        "undefined",
    ),
    "a copy over what was just read": (
        f"""{init(1)} {expect(128)} {load()} {WAIT} ld.shared.u32 %r0, [%r61]; {used("%r0")} «fence.proxy.async;»
        bar.sync 0; {expect(128)} {load()} {wait("m", 1)}""",
        "proxy-fence",
    ),
    "a load before the wait for the launch ahead": (
        "«@%p9 griddepcontrol.wait; bar.sync 0;» ld.global.u32 %r0, [%w0]; griddepcontrol.wait;",
        "dependent-launch",
    ),
    "a load that may move above that wait": (
        "griddepcontrol.wait; ld.global«¦.nc».u32 %r0, [%w0];",
        "dependent-launch",
    ),
    "a vote among the lanes that happen to be there": (
        """setp.lt.u32 %p0, %t, 9; vote.sync.ballot.b32 %r0, %p0, -1; @!%p0 ret;
        «¦activemask.b32 %r0;» vote.sync.ballot.b32 %r1, %p9, %r0;""",
        "activemask",
    ),
    "stray rows in ldmatrix's unused lanes": (
        """setp.lt.u32 %p0, %t, 8; mad.lo.u32 %r0, %t, 16, %r60; selp.b32 %r0, %r0, «%r60¦0x70000», %p0;
        ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%r0];""",
        "portability",
    ),
    "float32 bits that tf32 drops": (
        """mov.b32 %r0, 0x3f800«000¦800»; mov.b32 %r1, 0;
        mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%r2,%r3,%r4,%r5}, {%r0,%r0}, {%r0}, {%r1,%r1,%r1,%r1};""",
        "tf32",
    ),
    "setmaxnreg with no bounds": ("«¦setmaxnreg.dec.sync.aligned.u32 40;»", "ignored"),
}


@pytest.mark.parametrize("name", NOTES)
def test_only_the_doubtful_twin_gets_a_note(name):
    text, kind = NOTES[name]
    reports = [lw.check(twin, schedules=0) for twin in twins(text, block=64 if "launch" in name else 32)]
    assert all(report.clean for report in reports), str(reports[1])
    assert [[note.kind for note in report.notes] for report in reports] == [[], [kind]]
