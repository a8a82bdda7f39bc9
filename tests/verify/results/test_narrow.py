"""Proofs about fp4, fp6 and block scales in registers, and about the moves and reductions of sm_100 and sm_120."""

import re

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from support.results import assert_shown, named
from support.snippets import line_of, snippet
from support.tcgen05 import descriptor, in_rows, registers, run_on
from support.twins import SHARED, SIGNAL, wait

FP4 = "fp4 = lambda x: np.stack([x & 15, x >> 4], -1).reshape(len(x), -1).view('float4_e2m1fn').astype(float)\n"
FP6 = """bits = lambda x: np.unpackbits(x, axis=1, bitorder="little").reshape(len(x), -1, 6)
six = lambda x: (bits(x) * 2 ** np.arange(6)).sum(-1).astype(np.uint8)
"""


def proofs(text, claim, arch="sm_120", **buffers):
    """The fixed twin is proved. Gives the faulty one and what is said of it."""
    fixed, faulty = (
        named(SHARED + re.sub("«(.*?)¦(.*?)»", rf"\{side}", text), arch=arch, **buffers) for side in (1, 2)
    )
    assert (proof := lw.prove_result(fixed, claim, arch=arch)), proof.detail
    return faulty, lw.prove_result(faulty, claim, arch=arch)


def refuted(text, claim, arch="sm_120", **buffers):
    faulty, proof = proofs(text, claim, arch, **buffers)
    assert_shown(proof, claim, arch)
    return faulty, proof


def zeros(*shape, dtype="u1"):
    return np.zeros(shape, dtype)


def product(loads, spelling, scales=""):
    """One warp's, of A in %r4 to %r7 and B in %r8 and %r9. %r20 is a lane's row, and %r21 its place in its quad."""
    return f"""shr.u32 %r20, %t, 2; and.b32 %r21, %t, 3; {loads} mov.f32 %r12, 0.0;
mma.sync.aligned.{spelling} {registers(4)}, {registers(4, 4)}, {registers(2, 8)}, {{%r12, %r12, %r12, %r12}}{scales};
mad.wide.u32 %d0, %t, 8, %a2; st.global.v2.b32 [%d0], {registers(2)}; st.global.v2.b32 [%d0+256], {registers(2, 2)};"""


# Rows of 32 bytes, and a word of scales for each row.
LOADS = """mad.lo.u32 %r22, %r20, 8, %r21; mad.wide.u32 %d0, %r22, 4, %a0; mad.wide.u32 %d1, %r22, 4, %a1;
ld.global.b32 %r4, [%d0]; ld.global.b32 %r5, [%d0+256]; ld.global.b32 %r6, [%d0+16]; ld.global.b32 %r7, [%d0+272];
ld.global.b32 %r8, [%d1]; ld.global.b32 %r9, [%d1+16];"""
SCALES = """and.b32 %r22, %t, 1; mad.lo.u32 %r22, %r22, 8, %r20; mad.wide.u32 %d0, %r22, 4, %a3;
ld.global.b32 %r10, [%d0]; mad.wide.u32 %d0, %r20, 4, %a4; ld.global.b32 %r11, [%d0];"""
MXF4 = "m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0"
MXF4_CLAIM = f"""{FP4}scale = lambda s: s[:, 2:].view("float8_e8m0fnu").astype(float).repeat(32, 1)
c = (fp4(a) * scale(sa)) @ (fp4(b) * scale(sb)).T"""


def scaled_buffers(a="u1", b="u1"):
    return {
        "a": zeros(16, 32, dtype=a),
        "b": zeros(8, 32, dtype=b),
        "c": zeros(16, 8, dtype="f4"),
        "sa": zeros(16, 4),
        "sb": zeros(8, 4),
    }


def test_the_wrong_byte_of_a_scale_is_refuted():
    text = product(LOADS + SCALES, MXF4, ", %r10, {2, 0}, %r11, {«2¦0», 3}")
    faulty, proof = refuted(text, MXF4_CLAIM, **scaled_buffers())
    assert "%r11 has ue8m0(sb[0, 0]) where ue8m0(sb[0, 2]) should be" in proof.detail
    assert f"line {line_of(faulty, MXF4)}" in proof.detail


def test_the_wrong_nibble_is_refuted():
    swap = "shl.b32 %r13, %r9, 4; shr.u32 %r14, %r9, 4; lop3.b32 %r9, %r13, %r14, 0xF0F0F0F0, 0xE4;"
    text = product(f"{LOADS}{SCALES} {swap} «{swap}¦»", MXF4, ", %r10, {2, 0}, %r11, {2, 0}")
    _, proof = refuted(text, MXF4_CLAIM, **scaled_buffers())
    assert "has e2m1(b[0, 16] >> 4) where e2m1(b[0, 16] & 15) should be" in proof.detail


def test_scales_of_fp8_are_proved_and_a_selector_that_is_data_is_not():
    spelling = "m16n8k32.row.col.kind::mxf8f6f4.block_scale.f32.e4m3.e5m2.f32.ue8m0"
    loads = f"{LOADS}{SCALES} ld.global.u8 %h1, [%a3]; and.b16 %h0, %h1, «0¦1»;"
    claim = "c = (a * 2.0 ** (sa[:, :1] - 127.0)) @ (b * 2.0 ** (sb[:, 3:] - 127.0)).T"
    buffers = scaled_buffers(ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
    faulty, proof = proofs(product(loads, spelling, ", %r10, {%h0, 0}, %r11, {3, 1}"), claim, **buffers)
    assert not proof and "`select_a` depends on the inputs" in proof.detail
    assert f"line {line_of(faulty, spelling)}" in proof.detail


def test_a_scale_that_arithmetic_may_make_a_nan_is_not_followed():
    loads = f"{LOADS}{SCALES} or.b32 %r10, %r10, «0¦0x800000»;"
    claim = MXF4_CLAIM.replace("scale(sa)", "scale(sa)[:, 32:].repeat(2, 1) * (np.arange(64) >= 32)")
    text = product(f"{loads} mov.b32 %r4, 0; mov.b32 %r5, 0;", MXF4, ", %r10, {2, 0}, %r11, {2, 0}")
    faulty, proof = proofs(text, claim, **scaled_buffers())
    assert not proof and "may stand for a NaN" in proof.detail
    assert f"line {line_of(faulty, MXF4)}" in proof.detail


def test_fp4_that_a_conversion_gives_is_multiplied():
    loads = f""".reg .b8 t; {LOADS}{SCALES} ld.global.v2.b32 {{%r13, %r14}}, [%a5];
cvt.rn.satfinite.e2m1x2.f32 t, «%r14, %r13¦%r13, %r14»; mov.b32 %r8, {{t, t, t, t}}; mov.b32 %r9, %r8;"""
    claim = MXF4_CLAIM.replace("fp4(b)", "np.tile(x.clip(-6, 6), 32)")
    refuted(product(loads, MXF4, ", %r10, {2, 0}, %r11, {2, 0}"), claim, **scaled_buffers(), x=zeros(2, dtype="f4"))


def unpacking(shift):
    """A is fp6 and B is fp4, in rows of two chunks that ldmatrix unpacks."""
    return f"""mad.wide.u32 %d0, %t, 12, %a0; mad.lo.u32 %r22, %t, 16, %r60; and.b32 %r23, %t, 15;
{"".join(f"ld.global.b32 %r0, [%d0+{i}]; st.shared.b32 [%r22+{i}], %r0;" for i in (0, 4, 8))}
mad.wide.u32 %d0, %r23, 8, %a1; ld.global.b64 %d1, [%d0]; st.shared.b64 [%r22+512], %d1; bar.sync 0;
shr.u32 %r24, %t, 4; mad.lo.u32 %r24, %r23, 2, %r24; mad.lo.u32 %r24, %r24, 16, %r60;
ldmatrix.sync.aligned.m8n16.x4.shared.b8x16.b6x16_p32 {registers(4, 4)}, [%r24];
and.b32 %r25, %t, 7; shr.u32 %r24, %r23, 3; mad.lo.u32 %r24, %r25, 2, %r24; mad.lo.u32 %r24, %r24, 16, %r60;
ldmatrix.sync.aligned.m8n16.x2.shared.b8x16.b4x16_p64 {registers(2, 8)}, [%r24+512];
shl.b32 %r8, %r8, 2; shl.b32 %r9, %r9, {shift};"""


UNPACKED = {"a": zeros(16, 24), "b": zeros(8, 16), "c": zeros(16, 8, dtype="f4")}
UNPACKED_CLAIM = f"{FP4}{FP6}c = six(a).view('float6_e3m2fn').astype(float) @ fp4(b).T"


def test_fp6_and_fp4_are_followed_through_ldmatrix():
    refuted(product(unpacking(2), "m16n8k32.row.col.kind::f8f6f4.f32.«e3m2¦e2m3».e2m1.f32"), UNPACKED_CLAIM, **UNPACKED)


def test_fp4_outside_the_middle_of_its_byte_is_not_followed():
    text = product(unpacking("«2¦0»"), "m16n8k32.row.col.kind::f8f6f4.f32.e3m2.e2m1.f32")
    faulty, proof = proofs(text, UNPACKED_CLAIM, **UNPACKED)
    assert not proof and "the bits that pad its e2m1 may not be zeros" in proof.detail
    assert f"line {line_of(faulty, 'kind::')}" in proof.detail


def test_a_copy_to_tensor_memory_unpacks_six_bits():
    text = descriptor("%d0", 0, 128, 256) + "tcgen05.cp.cta_group::1.128x256b.b8x16.b6x16_p32 [%r50], %d0;"
    raw, after = run_on(text, in_rows(zeros(128, 32))[None], zeros(1, 128, 32, dtype="u4"))
    buffers = dict(zip(("x", "cells", "out"), (*list(raw.buffers.values())[:2], after.view("u1")), strict=True))
    launch = lw.Launch(raw.kernel, 1, 128, buffers.values(), buffers=buffers)
    claim = f"{FP6}rows = x.reshape(16, 2, 8, 16).swapaxes(1, 2)[..., :12].reshape(128, 24)\n"
    claim += "out = np.pad(six(rows), [(0, 0), (0, 96)])"
    assert (proof := lw.prove_result(launch, claim, fixed="cells", arch="sm_100")), proof


@pytest.mark.parametrize(("name", "most"), [("e2m1", 6), ("e2m3", 7.5), ("e3m2", 28)])
def test_a_conversion_to_a_narrow_float_is_a_clamp(name, most):
    held = "t" if name == "e2m1" else "%h0"
    text = f""".reg .b8 t; mad.wide.u32 %d0, %t, 8, %a0; ld.global.v2.b32 {registers(2)}, [%d0];
cvt.rn.satfinite.{name}x2.f32 {held}, «%r1, %r0¦%r0, %r1»; cvt.rn.f16x2.{name}x2 %r2, {held};
st.global.b32 [%w1], %r2;"""
    refuted(text, f"out = x.clip(-{most}, {most})", x=zeros(64, dtype="f4"), out=zeros(64, dtype="f2"))


@pytest.mark.parametrize(
    ("types", "claim", "dtype"),
    [
        ("f16x2.«e4m3x2¦e5m2x2»", "out = x.view('float8_e4m3fn')", "f2"),
        ("bf16x2.ue8m0x2", "out = x.view('float8_e8m0fnu')", ml_dtypes.bfloat16),
    ],
)
def test_a_conversion_decodes_the_bytes_of_an_input(types, claim, dtype):
    swap = "«¦shl.b16 %h1, %h0, 8; shr.u16 %h0, %h0, 8; or.b16 %h0, %h0, %h1;»" * ("«" not in types)
    text = f"mad.wide.u32 %d0, %t, 2, %a0; ld.global.b16 %h0, [%d0]; {swap} cvt.rn.{types} %r0, %h0;"
    refuted(text + "st.global.b32 [%w1], %r0;", claim, x=zeros(64), out=zeros(64, dtype=dtype))


def test_fp4_is_decoded_from_a_signed_word():
    text = """.reg .b8 t<4>; ld.global.b32 %r0, [%w0]; mov.b32 {t0, t1, t2, t3}, %r0;
cvt.rn.f16x2.e2m1x2 %r0, «t3¦t2»; st.global.b32 [%w1], %r0;"""
    claim = "out = np.stack([x >> 24 & 15, x >> 28 & 15], -1).astype(np.uint8).view('float4_e2m1fn')"
    _, proof = refuted(text, claim, x=zeros(32, dtype="i4"), out=zeros(32, 2, dtype="f2"))
    assert proof.counterexample["foreign"] == ("e2m1(x[0] >> 16 & 15)",)


def test_a_conversion_to_a_scale_is_unknown_by_line():
    text = "ld.global.b32 %r0, [%w0]; cvt.rz.ue8m0x2.f32 %h0, %r0, %r0;\ncvt.rn.bf16x2.ue8m0x2 %r0, %h0;"
    out = zeros(32, 2, dtype=ml_dtypes.bfloat16)
    launch = named(text + "st.global.b32 [%w1], %r0;", arch="sm_120", x=zeros(32, dtype="f4"), out=out)
    proof = lw.prove_equivalent(launch, launch, arch="sm_120")
    assert proof.verdict == "unknown" and f"line {line_of(launch, 'cvt.rz')}" in proof.detail


@pytest.mark.parametrize(
    ("claim", "words"),
    [
        ("out = x.view('float4_e2m1fn')", "from 0 to 15, and these may not be; take `& 15`"),
        ("out = x.view(np.float16)", "can only view integers, and as float4_e2m1fn"),
        ("out = out.view('float8_e5m2')", "can only view integers"),
        ("s = s * 2", "'s', which has the type float8_e8m0fnu"),
        ("s[0] = 1", "'s', which has the type float8_e8m0fnu"),
    ],
)
def test_a_claim_that_misuses_codes_is_an_error(claim, words):
    launch = named("", x=zeros(4), s=zeros(4, dtype=ml_dtypes.float8_e8m0fnu), out=zeros(4, dtype="f4"))
    with pytest.raises(lw.LanewiseError, match=words):
        lw.prove_result(launch, claim)


@pytest.mark.parametrize(
    ("lines", "claim"),
    [
        ("redux.sync.«max¦min».f32 %r0, %r0, -1;", "out = x.max()"),
        ("redux.sync.min«.abs¦».NaN.f32 %r0, %r0, %r9;", "out = abs(x).reshape(2, 16).min(1).repeat(16)"),
        ("max«.abs¦».f32 %r0, %r0, %r1, 0.5;", "out = np.maximum(abs(x), np.maximum(0.5, abs(x[0])))"),
        (
            """mov.b64 %d0, {%r0, %r1}; mov.b64 %d1, {%r1, %r1}; mul.f32x2 %d2, %d0, %d0; sub.f32x2 %d2, %d1, %d2;
            mov.b64 «{%r0, %r1}¦{%r1, %r0}», %d2;""",
            "out = x[0] - x * x",
        ),
        ("cvt.rn.f16.f32 %h0, %r0; «sub¦add».f32.f16 %r0, %h0, %r1;", "out = x - x[0]"),
    ],
)
def test_the_arithmetic_of_sm_100(lines, claim):
    text = f"""ld.global.b32 %r0, [%w0]; ld.global.b32 %r1, [%a0];
setp.lt.u32 %p0, %t, 16; selp.b32 %r9, 0xffff, 0xffff0000, %p0; {lines} st.global.b32 [%w1], %r0;"""
    refuted(text, claim, "sm_100", x=zeros(32, dtype="f4"), out=zeros(32, dtype="f4"))


def test_a_packed_sum_that_rounds_to_a_whole_number_is_not_followed():
    text = """mad.wide.u32 %d0, %t, 8, %a0; ld.global.b64 %d1, [%d0]; mov.b64 %d2, 0x4B4000004B400000;
add.f32x2 %d1, %d1, %d2; sub.f32x2 %d1, %d1, %d2; st.global.b64 [%d0], %d1;"""
    proof = lw.prove_result(named(text, arch="sm_100", x=zeros(64, dtype="f4")), "x = x", arch="sm_100")
    assert not proof and "rounds the sum to a whole number" in proof.detail


def test_matrices_of_bytes_are_moved():
    text = f"""mad.wide.u32 %d0, %t, 16, %a0; ld.global.v4.b32 {registers(4)}, [%d0]; mad.lo.u32 %r9, %t, 16, %r60;
st.shared.v4.b32 [%r9], {registers(4)}; bar.sync 0;
ldmatrix.sync.aligned.m16n16.x2.trans.shared.b8 {registers(4)}, [%r9];
stmatrix.sync.aligned.m16n8.x4.trans.shared.b8 [%r9+512], {{«%r0, %r1¦%r1, %r0», %r2, %r3}}; bar.sync 0;
ld.shared.v4.b32 {registers(4)}, [%r9+512]; mad.wide.u32 %d0, %t, 16, %a1; st.global.v4.b32 [%d0], {registers(4)};"""
    # The rows of x are by matrix, quad and two bits of a byte's place; its columns by register and row.
    claim = "out = x.reshape(2, 4, 2, 2, 2, 8).transpose(0, 4, 1, 3, 2, 5).reshape(32, 16)"
    refuted(text, claim, x=zeros(32, 16), out=zeros(32, 16))


def test_gather4_and_scatter4_move_rows():
    text = f"""{SHARED} ld.global.v4.b32 {registers(4)}, [%a2]; @%p9 mbarrier.init.shared.b64 [m], 1; bar.sync 0;
@!%p9 bra END; mbarrier.arrive.expect_tx.shared.b64 _, [m], 128;
cp.async.bulk.tensor.2d.shared::cta.global.tile::gather4.{SIGNAL} [s], [%a0, {{0, %r0, %r1, %r2, %r3}}], [m];
{wait("m", 0)}
cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group [%a1, {{0, 3, 1, 0, 2}}], [s];
cp.async.bulk.commit_group; cp.async.bulk.wait_group 0; END:"""
    buffers = {"x": zeros(16, 8, dtype="f4"), "out": zeros(4, 8, dtype="f4"), "rows": np.int32([9, 2, 15, 2])}
    maps = (lw.TensorMap(buffers[name], (1, 8)) for name in ("x", "out"))
    launch = snippet(text, *maps, buffers["rows"], buffers=buffers, target="sm_100a")
    said = [
        lw.prove_result(launch, f"out[{order}] = x[rows]", fixed="rows", arch="sm_100").verdict
        for order in ([3, 1, 0, 2], [3, 0, 1, 2])
    ]
    assert said == ["proved", "refuted"]
    assert "name it in `fixed`" in lw.prove_result(launch, "out[[3, 1, 0, 2]] = x[[9, 2, 15, 2]]", arch="sm_100").detail
