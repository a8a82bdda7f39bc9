"""Proofs of kernels that use tensor memory."""

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from support.results import assert_shown, modelled
from support.snippets import line_of
from support.tcgen05 import ARCH, allocate, descriptor, free, places, product, registers, shape
from support.twins import twins, wait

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


def gemms(text=GEMM, fill=0):
    buffers = {"a": np.zeros((128, 16), np.float16), "b": np.zeros((8, 16), np.float16), "c": np.zeros((128, 8), "f4")}
    buffers["a"][:] = buffers["b"][:] = fill
    return twins(text, *buffers.values(), buffers=buffers, **ARCH)


def test_a_product_is_proved_and_a_dropped_accumulator_refuted():
    fixed, faulty = (lw.prove_result(launch, "c = 2 * (a @ b.T)", arch="sm_100") for launch in gemms())
    assert (fixed.verdict, faulty.verdict) == ("proved", "refuted"), f"{fixed}\n{faulty}"


@pytest.mark.parametrize(
    ("operands", "claim"),
    [
        ("%p9, «1¦2»", "c = 1.5 * (a @ b.T)"),
        ("{«5¦6», 0, 0, 2}, %p9", "c = 2 * (a @ b.T); c[[0, 2, 97]] /= 2"),
        ("{0, 1, 0, 0}, «%p9¦%p2», 2", "c = 1.25 * (a @ b.T); c[32] = a[32] @ b.T"),
    ],
)
def test_the_accumulator_may_be_halved_or_kept_in_some_lanes(operands, claim):
    launches = gemms(GEMM.replace("«%p9¦%p2»", operands))
    assert [lw.prove_result(launch, claim, arch="sm_100").verdict for launch in launches] == ["proved", "refuted"]


def test_a_wrong_operand_is_named_with_its_line():
    launch, _ = gemms(GEMM.replace(f"[%r51+8], {registers(8)}", "[%r51+8], {%r0, %r0, %r2, %r3, %r4, %r5, %r6, %r7}"))
    proof = lw.prove_result(launch, "c = 2 * (a @ b.T)", arch="sm_100")
    assert "operand A has a[0, 0] where a[0, 2] should be" in proof.detail
    assert f"line {line_of(launch, '[%r50], [%r50+8]')}" in proof.detail


def test_of_two_factors_the_one_is_blamed_that_no_right_element_has():
    swap = "setp.eq.u32 %p3, %t, 99; @%p3 prmt.b32 %r0, %r0, 0, 0x1032; st.shared.v4.u32 [%r21], {%r0,"
    launch, _ = gemms(GEMM.replace("st.shared.v4.u32 [%r21], {%r0,", swap))
    assert "operand A has a[99, " in lw.prove_result(launch, "c = 2 * (a @ b.T)", arch="sm_100").detail


def test_a_result_must_not_depend_on_where_the_columns_are():
    text = GEMM.replace("«%p9¦%p2»", "%p3").replace(
        "bar.sync 0;\n@%p9", "bar.sync 0; setp.«ge¦eq».u32 %p3, %r50, 0;\n@%p9"
    )
    fixed, faulty = (lw.prove_result(launch, "c = 2 * (a @ b.T)", arch="sm_100") for launch in gemms(text, 1))
    assert fixed and "tcgen05.alloc" in str(fixed.assumptions)
    assert faulty.verdict == "unknown" and "which columns" in faulty.detail


def test_a_collector_must_be_used_with_what_filled_it_whatever_the_inputs():
    """On this launch's zeros, the simulator cannot tell that A has changed."""
    fill = f"kind::f16.collector::a::fill [%r50], [%r50+8], %d1, {shape(128, 8)}, %p2;"
    fill += f"""@%p9 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [m]; {wait("m", 0)}
tcgen05.st.sync.aligned.32x32b.x1.b32 [%r51+8], {{«%r0¦%r1»}}; tcgen05.wait::st.sync.aligned; bar.sync 0;"""
    text = GEMM.replace(wait("m", 0), wait("m", 1)).replace("«%p9¦%p2»", "%p2")
    text = text.replace("f16 [%r50], [%r50+8]", "f16.collector::a::lastuse [%r50], [%r50+8]")
    fixed, faulty = gemms(text.replace(f"kind::f16 [%r50], %d0, %d1, {shape(128, 8)}, %p2;", fill))
    assert (proof := lw.prove_result(fixed, "c = a @ b.T", arch="sm_100")), proof
    proof = lw.prove_result(faulty, "x = a.copy(); x[:, :2] = a[:, 2:4]; c = x @ b.T", arch="sm_100")
    assert proof.verdict == "unknown" and "filled the collector" in proof.detail, proof


@pytest.mark.parametrize(
    ("kind", "codes", "ctas", "m", "a_in_cells", "flags", "operands"),
    [
        ("f8f6f4", (3, 5, 1), 1, 64, False, 1 << 13, "%p1"),
        ("f8f6f4", (5, 4, 1), 2, 128, False, 0, "{9, 0, 0, 1, 0, 4, 0, 0}, %p2"),
        ("mxf8f6f4.block_scale", (0, 5, 0), 2, 128, True, 1 << 23 | 2 << 29, "%p1"),
        ("mxf4.block_scale", (1, 1, 2), 2, 256, False, 1 << 23, "%p1"),
        ("mxf4nvf4.block_scale.scale_vec::4X", (1, 1, 0), 1, 128, True, 0, "%p1"),
    ],
)
def test_narrow_and_scaled_products_have_the_simulators_value(kind, codes, ctas, m, a_in_cells, flags, operands):
    random, n = np.random.default_rng(1), 16
    a, b = (random.integers(0, 256, (rows, 32), np.uint8) for rows in (m, n))
    a = a & 0x8C | 0x30 if kind.startswith("mxf8") else a  # e4m3 near 1, so that sums are exact
    scales = [random.choice([48, 56, 60] if "4X" in kind else [126, 127, 128], (r, 4)).astype("u1") for r in (m, n)]
    c = random.integers(-9, 10, (m, n)).astype("f4").view("u4")
    raw, _ = product(kind, a, b, c, codes, ctas, a_in_cells, scales * ("mx" in kind), flags, operands)
    shared, cells, after = raw.buffers.values()
    buffers = {"shared": shared, "cells": cells if "mx" in kind else cells.view("f4"), "after": after.view("f4")}
    launch = lw.Launch(raw.kernel, ctas, 128, buffers.values(), buffers=buffers, cluster=raw.cluster)
    got, model, _ = (x[places(m, n, ctas)] for x in modelled(launch, ["after"], arch="sm_100")["after"])
    np.testing.assert_array_equal(model, got)
    assert len(np.unique(got)) > n


def scaled_gemms(kind, codes, flags, scales="u1", row="%r22"):
    """As GEMM, on bytes. Each quarter gets the scales of all the rows."""
    loads = "".join(f"ld.global.u32 %r{12 + i}, [%d4+{128 * i}];" for i in range(4))
    text = GEMM[: GEMM.index("@%p9 tcgen05.mma")] + f"""and.b32 %r22, %t, 31; xor.b32 %r23, %r22, 1;
mad.wide.u32 %d4, {row}, 4, %a3; {loads} mad.wide.u32 %d4, %r22, 4, %a4; ld.global.u32 %r16, [%d4];
tcgen05.st.sync.aligned.32x32b.x4.b32 [%r51+16], {registers(4, 12)};
tcgen05.st.sync.aligned.32x32b.x1.b32 [%r51+20], {{%r16}}; tcgen05.wait::st.sync.aligned; bar.sync 0;
@%p9 tcgen05.mma.cta_group::1.kind::{kind} [%r50], %d0, %d1, {shape(128, 8, *codes, 0)} | {flags},
    [%r50+16], [%r50+20], %p2;
"""  # fmt: skip
    buffers = {"a": np.zeros((128, 32), "u1"), "b": np.zeros((8, 32), "u1"), "c": np.zeros((128, 8), "f4")}
    buffers |= {"sa": np.zeros((128, 4), scales), "sb": np.zeros((32, 4), scales)}
    return twins(
        text + GEMM[GEMM.index("@%p9 tcgen05.commit") :], *buffers.values(), buffers=buffers, version="8.8", **ARCH
    )


def test_a_scaled_product_is_proved_and_the_wrong_byte_of_its_scales_refuted():
    fixed, faulty = scaled_gemms("mxf8f6f4.block_scale", (0, 1), f"«{1 << 23}¦{1 << 23 | 1 << 29}»")
    claim = """x, y = a.view("float8_e4m3fn").astype(float), b.view("float8_e5m2").astype(float)
c = (x * sa[:, :1].view("float8_e8m0fnu")) @ (y * 2.0 ** (sb[:8, :1] - 127.0)).T"""
    assert (proof := lw.prove_result(fixed, claim, arch="sm_100")), proof
    assert "are codes of finite numbers" in str(proof)
    assert_shown(proof := lw.prove_result(faulty, claim, arch="sm_100"), claim, "sm_100")
    assert "a scale of A has ue8m0(sa[0, 1]) where ue8m0(sa[0, 0]) should be" in proof.detail
    assert f"line {line_of(faulty, 'block_scale')}" in proof.detail and "every other scale 2^0" in proof.detail


@pytest.mark.parametrize(
    ("kind", "flags", "dtype", "scale"),
    [
        ("mxf4.block_scale", 1 << 23, "float8_e8m0fnu", "s[:, :2].repeat(32, 1)"),
        ("mxf4nvf4.block_scale.scale_vec::4X", 0, "float8_e4m3fn", "abs(s).repeat(16, 1)"),
    ],
)
def test_packed_fp4_is_proved_and_another_rows_scales_refuted(kind, flags, dtype, scale):
    launches = scaled_gemms(kind, (1, 1), flags, getattr(ml_dtypes, dtype), "«%r22¦%r23»")
    claim = f"""def full(x, s):
    return np.stack([x & 15, x >> 4], -1).reshape(len(x), -1).view("float4_e2m1fn") * {scale}
c = full(a, sa) @ full(b, sb[:8]).T"""
    fixed, faulty = (lw.prove_result(launch, claim, arch="sm_100") for launch in launches)
    assert fixed and faulty.verdict == "refuted" and "sa[1, 0]) where" in faulty.detail, f"{fixed}\n{faulty}"


def test_a_pair_is_followed():
    zeros = np.zeros((128, 16), np.float16)
    launch, _ = product("f16", zeros, zeros[:16], np.zeros((128, 16), np.uint32), (0, 0, 1), ctas=2)
    with lw.debug(launch, "sm_100", cta=1) as debugger:
        debugger.run_to(opcode="tcgen05.ld")
        assert debugger.origins.tensor_memory()[127, [7, 8]].tolist() == ["computed", "arg1[1, 127, 8]"]
