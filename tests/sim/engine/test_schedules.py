"""Seeded schedules: a faulty kernel that the default one forgives goes wrong, and its fixed twin does not."""

import numpy as np
import pytest

import lanewise as lw
from support.paths import RECORDINGS
from support.snippets import snippet
from support.twins import SIGNAL, twins, wait

SEEDS = range(1, 9)
OUTPUT = "ld.shared.u32 %r0, [%r61]; st.global.u32 [%w1], %r0;"
INIT = "@%p9 mbarrier.init.shared.b64 [m], {count}; bar.sync 0;"
PEER = "mov.u32 %r1, %cluster_ctarank; xor.b32 %r1, %r1, 1; mapa.shared::cluster.u32 %r2, %r61, %r1;"
CLUSTER_SYNC = "barrier.cluster.arrive; barrier.cluster.wait;"
BULK_STORE = """st.shared.u32 [%r61], %t; fence.proxy.async; bar.sync 0;
@%p9 cp.async.bulk.global.shared::cta.bulk_group [%a1], [s], 128; cp.async.bulk.commit_group;"""
# Every row of A and B is the same 16 bytes of ones, so each product adds 16.
ONES = """st.shared.u32 [%r61], 0x3c003c00; fence.proxy.async; bar.sync 0;
shr.u32 %r1, %r60, 4; cvt.u64.u32 %d0, %r1; wgmma.fence.sync.aligned;"""
WAIT = "wgmma.wait_group.sync.aligned"


def product(first, keep):
    registers = ", ".join(f"%r{first + i}" for i in range(4))
    shape = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16"
    return f"{shape} {{{registers}}}, %d0, %d0, {keep}, 1, 1, 0, 0; wgmma.commit_group.sync.aligned;"


CASES = {
    "warps with no barrier": (
        f"st.shared.u32 [%r61], %g; «bar.sync 0;» xor.b32 %r61, %r61, 128; {OUTPUT}",
        {"block": 64},
    ),
    "lanes with no barrier": (f"st.shared.u32 [%r61], %g; «bar.warp.sync -1;» xor.b32 %r61, %r61, 4; {OUTPUT}", {}),
    "a tile's barrier for more than the tile": (
        """and.b32 %r1, %t, «16¦24»; shl.b32 %r1, «0xffff¦0xff», %r1; st.shared.u32 [%r61], %g; bar.warp.sync %r1;
        xor.b32 %r61, %r61, 32;"""
        + OUTPUT,
        {},
    ),
    "CTAs that read one another's results": (
        """add.u32 %r0, %g, 99; st.global.u32 [%w0], %r0; «mov.u64 %d0, %w0;¦xor.b64 %d0, %w0, 128;»
        ld.global.u32 %r0, [%d0]; st.global.u32 [%w1], %r0;""",
        {"grid": 2},
    ),
    "a cp.async in the group that is left pending": (
        f"""cp.async.ca.shared.global [%r61+512], [%w0], 4; cp.async.commit_group;
        cp.async.ca.shared.global [%r61], [%w0], 4; cp.async.commit_group; cp.async.wait_group «0¦1»; {OUTPUT}""",
        {},
    ),
    "a cp.async that is not committed": (
        f"cp.async.ca.shared.global [%r61], [%w0], 4; «cp.async.commit_group;» cp.async.wait_group 0; {OUTPUT}",
        {},
    ),
    "a cp.async that another thread waits for": (
        f"""cp.async.ca.shared.global [%r61], [%w0], 4; «cp.async.wait_all;¦@%p9 cp.async.wait_all;» bar.sync 0;
        {OUTPUT}""",
        {},
    ),
    **{
        f"an arrival before its cp.async{noinc}": (
            f"""{INIT.format(count=32)} «¦cp.async.mbarrier.arrive{noinc}.shared.b64 [m];»
            cp.async.ca.shared.global [%r61], [%w0], 4; «cp.async.mbarrier.arrive{noinc}.shared.b64 [m];»
            {"mbarrier.arrive.shared.b64 _, [m];" * (not noinc)} {wait("m", 0)} {OUTPUT}""",
            {},
        )
        for noinc in ("", ".noinc")
    },
    "a bulk copy that is tested once": (
        f"""{INIT.format(count=1)} @%p9 mbarrier.arrive.expect_tx.shared.b64 _, [m], 128;
        @%p9 cp.async.bulk.shared::cluster.global.{SIGNAL} [s], [%a0], 128, [m];
        «{wait("m", 0)}¦mbarrier.try_wait.parity.shared.b64 %p0, [m], 0;» {OUTPUT}""",
        {},
    ),
    "a bulk store whose source is reused": (
        f"""{BULK_STORE} «cp.async.bulk.wait_group.read 0;» bar.sync 0; st.shared.u32 [%r61], 0;
        cp.async.bulk.wait_group 0;""",
        {},
    ),
    "a bulk store of which only the reads are waited for": (
        f"""{BULK_STORE} cp.async.bulk.wait_group«¦.read» 0; bar.sync 0; ld.global.u32 %r0, [%w1];
        st.global.u32 [%w0], %r0;""",
        {},
    ),
    "an exit under a bulk store": (f"{BULK_STORE} «cp.async.bulk.wait_group.read 0;»", {}),
    "an accumulator of the group that is left pending": (
        f"{ONES} {product(10, 0)} {product(20, 0)} {WAIT} 1; st.global.u32 [%w1], «%r10¦%r20»; {WAIT} 0;",
        {"block": 128},
    ),
    "an accumulator that is moved in flight": (
        f"""{ONES} {product(10, 0)} mov.b32 %r20, %r10; mov.b32 %r21, %r11; mov.b32 %r22, %r12; mov.b32 %r23, %r13;
        {product(20, 1)} mov.b32 %r30, %r20; {WAIT} «0¦1»; st.global.u32 [%w1], %r30;""",
        {"block": 128},
    ),
    "a wgmma's operand that is overwritten": (
        f"""{ONES} {product(10, 0)} «{WAIT} 0;» bar.sync 0; st.shared.u32 [%r61], 0; {WAIT} 0;
        st.global.u32 [%w1], %r10;""",
        {"block": 128},
    ),
    "a peer that has not started": (
        f"«{CLUSTER_SYNC}» {PEER} st.shared::cluster.u32 [%r2], %g; {CLUSTER_SYNC} {OUTPUT}",
        {"grid": 2, "cluster": 2},
    ),
    "a peer that has exited": (
        f"""st.shared.u32 [%r61], %g; {CLUSTER_SYNC} {PEER} ld.shared::cluster.u32 %r0, [%r2];
        st.global.u32 [%w1], %r0; «{CLUSTER_SYNC}»""",
        {"grid": 2, "cluster": 2},
    ),
}


def bits(launch, seed=None, **options):
    launch = launch.copy()
    lw.simulate(launch, schedule=seed, **options)
    return b"".join(array.tobytes() for array in launch.buffers.values())


@pytest.mark.parametrize("name", CASES)
def test_some_seed_shows_the_fault_and_none_changes_the_fixed_twin(name):
    text, options = CASES[name]
    fixed, faulty = twins(text, **options)
    assert {bits(fixed, seed) for seed in SEEDS} == {bits(fixed)}
    usual = bits(faulty)
    assert any(bits(faulty, seed) != usual for seed in range(1, 21))


def test_a_seed_gives_one_result_and_a_negative_one_makes_nothing_late():
    _, racy = twins(CASES["warps with no barrier"][0], grid=3, block=256)
    assert [bits(racy, seed) for seed in SEEDS] == [bits(racy, seed, workers=1) for seed in SEEDS]
    assert len({bits(racy, seed) for seed in SEEDS}) > 4
    fixed, unwaited = twins(CASES["a cp.async that is not committed"][0])
    assert bits(unwaited, -5) == bits(fixed) != bits(unwaited, 5)


@pytest.mark.parametrize(
    "body",
    [
        f"{product(10, 0)} mov.b32 {{%h0, %h1}}, %r10; {WAIT} 0; mov.b32 %r10, {{%h0, %h1}};",
        f"{product(10, 0)} {product(20, 0)} mov.u32 %r2, 0; L: {product(20, 1)} add.u32 %r2, %r2, 1;"
        f"setp.lt.u32 %p0, %r2, 300; @%p0 bra L; {WAIT} 0;",
        f"{product(10, 0)} setp.lt.u32 %p0, %t, 64; @%p0 bra A; mov.b32 %r11, %r10; bra B;"
        f"A: mov.b32 %r11, %r12; B: {WAIT} 0; mov.b32 %r10, %r11;",
    ],
    ids=["taken apart", "behind many others", "on two paths"],
)
def test_an_accumulator_survives_its_flight(body):
    for seed in (1, 3):
        launch, _ = twins(f"{ONES} {body} st.global.u32 [%w1], %r10;", block=128)
        lw.simulate(launch, schedule=seed)
        assert set(launch.args[1][:128].view(np.float32)) == {16}


def test_one_thread_may_release_a_buffer_for_its_warpgroup():
    text = f"{ONES} {product(10, 0)} {WAIT} 0; @%p9 st.shared.u32 [s], 0; st.global.u32 [%w1], %r10;"
    launch, _ = twins(text, block=128)
    assert {bits(launch, seed) for seed in (1, 2, -2, 3)} == {bits(launch)}


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
def test_a_warp_whose_loop_changes_nothing_still_comes_to_the_barrier(seed):
    body = """setp.lt.u32 %p1, %t, 32; mov.u32 %r0, 0; @%p1 bra COUNT;
    IDLE: barrier.red.or.pred %p0, 0, 0; @%p0 bra IDLE; ret;
    COUNT: add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 9; barrier.red.or.pred %p0, 0, %p0; @%p0 bra COUNT;
    st.global.u32 [%w0], %r0;"""
    out = np.zeros(32, np.uint32)
    lw.simulate(snippet(body, out, block=64), schedule=seed)
    assert set(out) == {9}


def test_warps_that_spin_do_not_look_again_after_every_store():
    delay = "ld.shared.u32 %r3, [s+512];" * 60
    text = f"""{INIT.format(count=1)} setp.lt.u32 %p0, %t, 96; @%p0 bra WAIT; setp.ne.u32 %p0, %t, 96; @%p0 ret;
    mov.u32 %r0, 0; L: add.u32 %r0, %r0, 1; st.global.u32 [%a1], %r0; setp.lt.u32 %p0, %r0, 300; @%p0 bra L;
    mbarrier.arrive.shared.b64 _, [m]; ret;
    WAIT: {delay} mbarrier.try_wait.parity.shared.b64 %p0, [m], 0; @!%p0 bra WAIT;"""
    launch, _ = twins(text, block=128)
    lw.simulate(launch, schedule=2, max_instructions=2000)
    assert launch.args[1][0] == 300


@pytest.mark.parametrize("seed", [1, 4])
def test_ctas_may_wait_for_earlier_ones_in_a_grid_that_is_not_all_resident(seed):
    body = """setp.ne.u32 %p0, %t, 0; @%p0 ret; mad.wide.u32 %d0, %s0, 4, %a0;
    L: ld.acquire.gpu.global.u32 %r0, [%d0]; setp.eq.u32 %p0, %r0, 0; @%p0 bra L;
    add.u32 %r0, %r0, 1; st.release.gpu.global.u32 [%d0+4], %r0;"""
    out = np.eye(1, 141, dtype=np.uint32)[0]
    lw.simulate(snippet(body, out, grid=140, shared_bytes=200_000), schedule=seed)
    assert out.tolist() == list(range(1, 142))


@pytest.mark.parametrize("path", sorted((RECORDINGS / "twins" / "fixed").glob("*.zip")), ids=lambda path: path.stem)
def test_a_correct_kernel_keeps_the_cards_bits(path):
    recording = lw.Launch.load(path)
    for seed in (1, 4, 6):
        launch = recording.copy()
        lw.simulate(launch, schedule=seed)
        lw.assert_same_bits(launch.buffers, recording.recorded)


@pytest.mark.parametrize("seed", ["7", 1.5, True])
def test_a_seed_is_an_integer(seed):
    with pytest.raises(lw.LanewiseError, match="schedule is an integer"):
        lw.simulate(snippet(""), schedule=seed)
