"""Proofs of kernels that use tensor memory."""

import numpy as np
import pytest

import lanewise as lw
from support.snippets import line_of, snippet
from support.tcgen05 import ARCH, allocate, descriptor, free, product, registers, shape
from support.twins import SHARED, twins, wait

# Thread t puts row t of A, and one of B, in shared memory, and A in tensor memory too.
GEMM = f""".shared .align 128 .b8 sb[256]; mul.wide.u32 %d9, %t, 32; add.u64 %d2, %a0, %d9; add.u64 %d3, %a1, %d9;
and.b32 %r20, %t, 7; shr.u32 %r21, %t, 3; mad.lo.u32 %r21, %r21, 16, %r20; mad.lo.u32 %r21, %r21, 16, %r60;
ld.global.v4.u32 {registers(4)}, [%d2]; ld.global.v4.u32 {registers(4, 4)}, [%d2+16];
st.shared.v4.u32 [%r21], {registers(4)}; st.shared.v4.u32 [%r21+128], {registers(4, 4)};
{descriptor("%d0", 0, 128, 256)} mov.u32 %r60, sb; {descriptor("%d1", 0, 128, 256)}
mad.lo.u32 %r21, %t, 16, %r60; setp.lt.u32 %p1, %t, 8; setp.eq.u32 %p2, 0, 1;
@%p1 ld.global.v4.u32 {registers(4, 8)}, [%d3]; @%p1 st.shared.v4.u32 [%r21], {registers(4, 8)};
@%p1 ld.global.v4.u32 {registers(4, 8)}, [%d3+16]; @%p1 st.shared.v4.u32 [%r21+128], {registers(4, 8)};
{allocate()} tcgen05.st.sync.aligned.32x32b.x8.b32 [%r51+8], {registers(8)}; tcgen05.wait::st.sync.aligned; bar.sync 0;
@%p9 tcgen05.mma.cta_group::1.kind::f16 [%r50], %d0, %d1, {shape(128, 8)}, %p2;
@%p9 tcgen05.mma.cta_group::1.kind::f16 [%r50], [%r50+8], %d1, {shape(128, 8)}, «%p9¦%p2»;
@%p9 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [m]; {wait("m", 0)}
tcgen05.ld.sync.aligned.32x32b.x8.b32 {registers(8)}, [%r51]; add.u64 %d2, %a2, %d9;
st.global.v4.u32 [%d2], {registers(4)}; st.global.v4.u32 [%d2+16], {registers(4, 4)}; {free()}"""


def gemms(text=GEMM):
    buffers = {"a": np.zeros((128, 16), np.float16), "b": np.zeros((8, 16), np.float16), "c": np.zeros((128, 8), "f4")}
    return twins(text, *buffers.values(), buffers=buffers, **ARCH)


def test_a_product_is_proved_and_a_dropped_accumulator_refuted():
    fixed, faulty = (lw.prove_result(launch, "c = 2 * (a @ b.T)", arch="sm_100") for launch in gemms())
    assert (fixed.verdict, faulty.verdict) == ("proved", "refuted"), f"{fixed}\n{faulty}"


def test_a_product_with_no_rule_is_unknown_by_line():
    launch, _ = gemms(GEMM.replace("«%p9¦%p2»", "%p9, 1"))
    proof = lw.prove_result(launch, "c = 1.5 * (a @ b.T)", arch="sm_100")
    assert proof.verdict == "unknown" and f"line {line_of(launch, '%p9, 1')}" in str(proof)


def test_a_pair_is_followed():
    zeros = np.zeros((128, 16), np.float16)
    launch, _ = product("f16", zeros, zeros[:16], np.zeros((128, 16), np.uint32), (0, 0, 1), ctas=2)
    with lw.debug(launch, "sm_100", cta=1) as debugger:
        debugger.run_to(opcode="tcgen05.ld")
        assert debugger.origins.tensor_memory()[127, [7, 8]].tolist() == ["computed", "arg1[1, 127, 8]"]


@pytest.mark.parametrize("launch", [gemms()[0], snippet(SHARED + allocate() + free(), **ARCH)])
def test_a_proof_of_addresses_is_unknown_by_line(launch):
    proof = lw.prove_launch(launch, arch="sm_100")
    assert proof.verdict == "unknown" and "tcgen05" in str(proof) and "tensor memory" in str(proof)
