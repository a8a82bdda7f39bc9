"""Faults that people have reported in public, reduced, each beside its fixed twin."""

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.compare import compare
from support.snippets import snippet
from support.twins import SIGNAL, twins, verdict, wait

WGMMA = """cvt.u64.u32 %d0, %r60; shr.u64 %d0, %d0, 4; or.b64 %d0, %d0, 0x1000080000; wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r4, %r5, %r6, %r7}, %d0, %d0, 0, 1, 1, 0, 0;"""
WGMMA_WAIT = "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"


def test_an_mma_given_one_register_twice():
    """NVIDIA/cutlass pull 2740."""
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(32, 8)).astype(np.float16), rng.normal(size=(32, 4)).astype(np.float16)
    launches = twins(
        """mad.wide.u32 %d0, %t, 16, %a0; ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%d0];
        mad.wide.u32 %d1, %t, 8, %a1; ld.global.v2.b32 {%r4, %r5}, [%d1]; mov.b32 %r6, 0;
        mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%r8, %r9, %r10, %r11}, {%r0, «%r1¦%r2», %r2, %r3},
            {%r4, %r5}, {%r6, %r6, %r6, %r6};
        mad.wide.u32 %d2, %t, 8, %a2; st.global.v2.b32 [%d2], {%r8, %r9}; st.global.v2.b32 [%d2+256], {%r10, %r11};""",
        *(a, b, np.zeros((16, 8), np.float32)),
    )
    fixed, faulty = (lw.check(launch) for launch in launches)
    assert fixed.clean and faulty.clean and not fixed.notes
    assert "operand A has %r2 twice, and %r1 is never read" in faulty.notes[0].message
    for launch in launches:
        lw.simulate(launch)
    assert "64 of 128 differ, within [8:16, 0:8]" in compare(launches[1].buffers, launches[0].buffers).details()


def test_a_swizzle_applied_to_the_offset_instead_of_the_address():
    """tile-ai/tilelang issue 2379."""
    tile = np.arange(8 * 32, dtype=np.uint32).reshape(8, 32)
    fixed, faulty = twins(
        f"""add.u32 %r0, %r60, «1024¦128»; @%p9 mbarrier.init.shared.b64 [m], 1; bar.sync 0;
        @%p9 mbarrier.arrive.expect_tx.shared.b64 _, [m], 1024;
        @%p9 cp.async.bulk.tensor.2d.shared::cluster.global.{SIGNAL} [%r0], [%a0, {{0, 0}}], [m]; {wait("m", 0)}
        shr.u32 %r1, %t, 5; shl.b32 %r1, %r1, 4; shl.b32 %r2, %t, 2; xor.b32 %r2, %r2, %r1; add.u32 %r2, %r2, %r0;
        ld.shared.u32 %r3, [%r2]; st.global.u32 [%w1], %r3;""",
        *(lw.TensorMap(tile, (8, 32), 128), np.zeros_like(tile)),
        block=256,
    )
    assert not lw.check(fixed).notes
    assert "128 bytes past a multiple of 1024" in lw.check(faulty).notes[0].message
    for launch in (fixed, faulty):
        lw.simulate(launch)
    assert np.array_equal(fixed.buffers["arg1"], tile)
    assert (faulty.buffers["arg1"] != tile).all()


def test_a_buffer_released_while_wgmma_still_reads_it():
    """NVIDIA/Fuser issue 3561."""
    load = f"""mbarrier.arrive.expect_tx.shared.b64 _, [m], 2048;
    cp.async.bulk.shared::cluster.global.{SIGNAL} [s], [%a0], 2048, [m];"""
    finding = verdict(
        f"""@%p9 mbarrier.init.shared.b64 [m], 1; @%p9 mbarrier.init.shared.b64 [m+8], 128; bar.sync 0;
        setp.lt.u32 %p0, %t, 128; @%p0 bra CONSUME; setp.ne.u32 %p0, %t, 128; @%p0 ret;
        {load} {wait("m+8", 0)} {load} {wait("m", 1)} ret;
        CONSUME: {wait("m", 0)} {WGMMA} «{WGMMA_WAIT}» mbarrier.arrive.shared.b64 _, [m+8]; «¦{WGMMA_WAIT}»""",
        block=160,
    )
    assert finding.kind == "async-hazard"
    assert "does not wait for the wgmma read" in finding.message


def test_no_proxy_fence_before_wgmma():
    """tile-ai/tilelang issue 2634."""
    fill = "mad.lo.u32 %r0, %t, 16, %r60; st.shared.v4.b32 [%r0], {0, 0, 0, 0};"
    finding = verdict(f"{fill} «fence.proxy.async.shared::cta;» bar.sync 0; {WGMMA} {WGMMA_WAIT}", block=128)
    assert "put fence.proxy.async after the write, before the barrier" in finding.message


def test_no_wgmma_fence():
    fill = "mad.lo.u32 %r0, %t, 16, %r60; st.shared.v4.b32 [%r0], {0, 0, 0, 0}; fence.proxy.async; bar.sync 0;"
    body = WGMMA.replace("wgmma.fence.sync.aligned;", "«wgmma.fence.sync.aligned;»")
    assert "put wgmma.fence before" in verdict(f"{fill} {body} {WGMMA_WAIT}", block=128).message


@pytest.mark.parametrize(("expected", "delivered"), [(1024, 2048), (2048, 1024)])
def test_an_mbarrier_hangs_on_a_wrong_byte_count(expected, delivered):
    """mirage-project/mirage pull 705."""
    rounds = (
        f"""@%p9 mbarrier.arrive.expect_tx.shared.b64 _, [m], «{delivered}¦{expected}»;
        @%p9 cp.async.bulk.shared::cluster.global.{SIGNAL} [s], [%a0], {delivered}, [m];
        {wait("m", parity)} bar.sync 0;"""
        for parity in (0, 1)
    )
    finding = verdict("@%p9 mbarrier.init.shared.b64 [m], 1; bar.sync 0;" + "".join(rounds))
    assert finding.kind == "deadlock"
    assert (
        f"lane 0 waits on the mbarrier at m+0, in phase 0: 1 of 1 arrivals, {expected} bytes expected and {delivered}"
        in finding.message
    )


def test_block_reduce_scratch_used_twice():
    """NVIDIA/cudf issue 13485."""
    reduce = """redux.sync.add.u32 %r0, %r0, -1; @%p0 st.shared.u32 [%r1], %r0; bar.sync 0;
    ld.shared.v2.u32 {%r2, %r3}, [s]; add.u32 %r0, %r2, %r3;"""
    start = "mov.u32 %r0, %laneid; setp.eq.u32 %p0, %r0, 0; shr.u32 %r1, %t, 5; mad.lo.u32 %r1, %r1, 4, %r60;"
    finding = verdict(f"{start} {reduce} «bar.sync 0;» {reduce} st.global.u32 [%w1], %r0;", block=64)
    assert "the read and the write" in finding.message
    assert {place.thread.warp for place in finding.places} == {0, 1}


def test_a_barrier_that_only_some_warps_reach():
    """ggml-org/llama.cpp pull 13469."""
    finding = verdict("setp.lt.u32 %p0, %t, 32;\n«¦@%p0» bar.sync 0;\nbar.sync 0;", block=64)
    assert finding.kind == "divergence"
    assert finding.places[1].ptx_line == finding.places[0].ptx_line + 1


def test_a_bf16_product_of_ones_is_sixteen():
    """triton-lang/triton issue 11584."""
    ones = np.ones((16, 16), ml_dtypes.bfloat16)
    assert (lw.mma(ones, ones, np.zeros((16, 16), np.float32), arch="sm_90") == 16).all()


@pytest.mark.parametrize(("name", "dtype"), [("e5m2", ml_dtypes.float8_e5m2), ("e4m3", ml_dtypes.float8_e4m3fn)])
def test_every_f16_rounds_to_the_nearest_fp8(name, dtype):
    """triton-lang/triton issue 8322."""
    halves, out = np.arange(1 << 16, dtype=np.uint16).view(np.float16), np.zeros(1 << 16, dtype)
    body = f"ld.global.b32 %r0, [%w0]; cvt.rn.satfinite.{name}x2.f16x2 %h0, %r0; mad.wide.u32 %d0, %g, 2, %a1;"
    lw.simulate(snippet(body + "st.global.b16 [%d0], %h0;", halves, out, grid=32, block=1024))
    numbers, largest = ~np.isnan(halves), float(ml_dtypes.finfo(dtype).max)
    lw.assert_same_bits(out[numbers], halves[numbers].astype(np.float64).clip(-largest, largest).astype(dtype))
    assert (out[~numbers].view(np.uint8) == 0x7F).all()


def test_tf32_drops_the_low_bits_of_a_float():
    """triton-lang/triton issue 5895."""
    identity, zero = np.eye(16, dtype=np.float32), np.zeros((16, 16), np.float32)
    assert np.array_equal(lw.mma(identity * np.float32(1 + 2**-12), identity, zero, arch="sm_90"), identity)
    assert lw.mma(identity * np.float32(1 + 2**-10), identity, zero, arch="sm_90")[0, 0] == 1 + 2**-10
