"""Kernels that look right in one run, on one input. None may be proved, and each has a twin that is."""

import numpy as np
import pytest

import lanewise as lw
from support.results import assert_shown, named
from support.snippets import line_of

COPY = "ld.global.b32 %r1, [%w0];\n{}\nst.global.b32 [%w1], %r1;"
PAIR = "ld.global.b32 %r1, [%w0]; ld.global.b32 %r2, [%w2];\n{}\nst.global.b32 [%w1], %r1;"
ONE, TWO, MINUS_INFINITY = "0f3F800000", "0f40000000", "0fFF800000"


def over(middle, dtype=np.float32, template=COPY, count=32, **options):
    """x into %r1 (and y into %r2), and %r1 out. The inputs are all zero, on which most of these kernels are right."""
    buffers = {name: np.zeros(count, dtype) for name in ("x", "out", "y")}
    return named(template.format(middle), **buffers, **options)


def assert_unknown_at(launch, claim, text, why, **options):
    proof = lw.prove_result(launch, claim, **options)
    assert proof.verdict == "unknown", proof
    assert f"PTX line {line_of(launch, text)}:" in proof.detail and why in proof.detail, proof


@pytest.mark.parametrize(
    ("middle", "why"),
    [
        ("and.b32 %r1, %r1, 0xFFFFFF00;", "cuts up the bits"),
        ("or.b32 %r1, %r1, 1;", "works on their bits"),
        ("add.s32 %r1, %r1, 1;", "works on their bits"),
        ("shr.u32 %r1, %r1, 1; shl.b32 %r1, %r1, 1;", "works on their bits"),
        ("copysign.f32 %r1, %r1, %r1;", "no rule"),
        ("slct.f32.f32 %r1, %r1, %r1, %r1;", "data decides"),
        ("setp.gt.f32 %p0, %r1, 0f7E000000; @%p0 mov.b32 %r1, 0;", "data decides"),
        ("setp.le.f32 %p0, %r1, 0f7E000000; @%p0 bra OVER; mov.b32 %r1, 0; OVER:", "data decides"),
        (
            "setp.gt.f32 %p0, %r1, 0f7E000000; @%p0 bra OVER; add.f32 %r1, %r1, 0f00000000; OVER:",
            "data decides",
        ),
        ("setp.eq.f32 %p0, %r1, 0f42280000; @%p0 exit;", "a branch depends on the inputs"),
        ("setp.eq.f32 %p0, %r1, 0f42280000; @%p0 trap;", "a guard depends on the inputs"),
        ("setp.eq.f32 %p0, %r1, 0f42280000; SPIN: @%p0 bra SPIN;", "a branch depends on the inputs"),
        ("setp.eq.f32 %p0, %r1, 0f42280000; @%p0 st.global.b32 [%w0], 0;", "a guard depends on the inputs"),
        ("setp.eq.f32 %p0, %r1, 0f42280000; selp.b64 %w1, %w0, %w1, %p0; st.global.b32 [%w1], %r1;", "an address"),
        (f"setp.eq.f32 %p0, %r1, 0f42280000; selp.f32 %r1, {MINUS_INFINITY}, %r1, %p0;", "an infinity"),
        ("mov.u32 %r2, %clock; setp.eq.u32 %p0, %r2, 99999; selp.b32 %r1, 0, %r1, %p0;", "from run to run"),
        ("activemask.b32 %r2; setp.ne.u32 %p0, %r2, -1; selp.b32 %r1, 0, %r1, %p0;", "order in which threads run"),
        ("add.f32 %r2, %r1, 0f42280000; mul.f32 %r1, %r1, %r2; div.rn.f32 %r1, %r1, %r2;", "may be 0"),
        ("sqrt.rn.f32 %r2, %r1; mul.f32 %r2, %r2, 0f00000000; add.f32 %r1, %r1, %r2;", "may be negative"),
        ("lg2.approx.f32 %r2, %r1; setp.nan.f32 %p0, %r2, %r2; selp.b32 %r1, 0, %r1, %p0;", "may not be positive"),
        (f"sqrt.rn.f32 %r2, %r1; add.f32 %r2, %r2, {MINUS_INFINITY}; max.f32 %r1, %r1, %r2;", "may be negative"),
    ],
)
def test_what_is_not_followed_is_unknown_with_its_line(middle, why):
    launch = over(middle)
    proof = lw.prove_result(launch, "out = x")
    assert proof.verdict == "unknown" and why in proof.detail, proof
    assert f"PTX line {line_of(launch, middle)}:" in proof.detail or "an address" in why, proof


@pytest.mark.parametrize(
    "middle",
    [
        "add.f32 %r1, %r1, 0f4B400000; sub.f32 %r1, %r1, 0f4B400000;",
        "cvt.rni.f32.f32 %r1, %r1;",
        "mul.f32 %r2, %r1, %r1; div.rn.f32 %r1, %r2, %r1;",
        "rcp.rn.f32 %r2, %r1; fma.rn.f32 %r1, %r2, 0f00000000, %r1;",
        "cvt.rzi.s32.f32 %r1, %r1; cvt.rn.f32.s32 %r1, %r1;",
        "cvt.sat.f32.f32 %r1, %r1;",
        "add.sat.f32 %r1, %r1, 0f00000000;",
        "and.b32 %r1, %r1, 0x7FFFFFFF;",
        "cvt.rn.relu.f16.f32 %h0, %r1; cvt.f32.f16 %r1, %h0;",
        "cvt.rn.satfinite.f16.f32 %h0, %r1; cvt.f32.f16 %r1, %h0;",
        "cvt.rn.satfinite.e4m3x2.f32 %h0, %r1, %r1; cvt.rn.f16x2.e4m3x2 %r1, %h0; cvt.f32.f16 %r1, %r1;",
        "cvt.rn.f16.f32 %h0, %r1; cvt.f32.bf16 %r1, %h0;",
        "max.f32 %r1, %r1, 0fC4000000;",
        "min.f32 %r1, %r1, 0fFF7FFFFF;",
        "min.f32 %r1, %r1, 0f49742400;",
        f"setp.eq.f32 %p0, %r1, 0f42F60000; selp.f32 %r1, {ONE}, %r1, %p0;",
        f"setp.eq.f32 %p0, %r1, 0f00000000; selp.f32 %r1, {ONE}, %r1, %p0;",
        f"mul.f32 %r2, %r1, {MINUS_INFINITY}; ex2.approx.f32 %r2, %r2; max.f32 %r1, %r1, %r2;",
        "mul.f32 %r1, %r1, 0f5E000000;",  # 2^61, which is 1 modulo a well-known prime
    ],
)
def test_what_changes_some_value_is_refuted_in_the_simulator(middle):
    proof = lw.prove_result(over(middle), "out = x")
    assert proof.verdict != "proved"
    if "ex2" not in middle:
        assert_shown(proof, "out = x")


@pytest.mark.parametrize(
    ("middle", "claim"),
    [
        ("xor.b32 %r1, %r1, 0x80000000;", "out = -x"),
        ("and.b32 %r1, %r1, 0x7FFFFFFF;", "out = abs(x)"),
        ("or.b32 %r1, %r1, 0x80000000;", "out = -abs(x)"),
        ("cvt.sat.f32.f32 %r1, %r1;", "out = np.clip(x, 0, 1)"),
        ("cvt.sat.f32.f32 %r1, %r1;", "out = np.maximum(0, np.minimum(x, 1))"),
        (f"min.f32 %r1, %r1, {TWO}; max.f32 %r1, %r1, 0fBF800000;", "out = np.clip(x, -1, 2)"),
        (f"min.f32 %r1, %r1, {ONE}; max.f32 %r1, %r1, {TWO};", "out = 2"),
        ("setp.lt.f32 %p0, %r1, %r2; selp.f32 %r1, %r2, %r1, %p0;", "out = np.maximum(y, x)"),
        ("setp.ge.f32 %p0, %r1, %r2; selp.b32 %r1, %r2, %r1, %p0;", "out = np.minimum(x, y)"),
        (f"setp.gt.f32 %p0, %r1, {ONE}; selp.f32 %r1, %r1, %r2, !%p0;", "out = np.where(x <= 1, x, y)"),
        ("max.f32 %r1, %r1, 0fFF7FFFFF;", "out = x"),
        ("setp.lt.f32 %p0, %r1, 0f7F7FFFFF; selp.f32 %r1, %r1, 0f7F7FFFFF, %p0;", "out = x"),
        (f"add.f32 %r2, %r2, {MINUS_INFINITY}; ex2.approx.f32 %r2, %r2; add.f32 %r1, %r1, %r2;", "out = x"),
        (f"add.f32 %r1, %r1, {MINUS_INFINITY};", "out = -np.inf"),
        ("div.full.f32 %r1, %r1, 0f40400000;", "out = x / 3"),
        (f"mov.f32 %r2, 0f40400000; div.rn.f32 %r2, {ONE}, %r2; mul.f32 %r1, %r1, %r2;", "out = x / 3"),
        (f"mov.f32 %r2, 0f40400000; div.rn.f32 %r2, {ONE}, %r2; mul.f32 %r1, %r1, %r2;", "out = x * np.float32(1 / 3)"),
        (f"fma.rn.f32 %r2, %r2, %r2, {ONE}; mul.f32 %r1, %r1, %r2; div.rn.f32 %r1, %r1, %r2;", "out = x"),
        ("neg.f32 %r2, %r2; div.rn.f32 %r1, %r1, %r2;", "out = -(x / y)"),
        ("setp.gt.f32 %p0, %r2, %r1; @%p0 bra OVER; add.f32 %r2, %r2, %r2; OVER:", "out = x"),
        ("prmt.b32 %r1, %r1, 0, 0x0123; prmt.b32 %r1, 0, %r1, 0x4567;", "out = x"),
        (f"ex2.approx.f32 %r1, %r1; add.f32 %r2, %r1, {ONE}; div.rn.f32 %r1, %r1, %r2;", "out = 1 / (1 + 2**-x)"),
    ],
)
def test_the_twins_are_proved(middle, claim):
    assert (proof := lw.prove_result(over(middle, template=PAIR), claim)), proof


@pytest.mark.parametrize(("divisor", "claimed"), [("%r2", "y"), ("0f40400000", 3), ("%r3", 96)])
def test_a_division_that_ptxas_fuses_is_still_a_division(divisor, claimed):
    launch = over(
        "mov.u32 %r3, %ntid.x; mul.lo.u32 %r3, %r3, 3; cvt.rn.f32.u32 %r3, %r3;\n"
        f"div.full.f32 %r4, %r1, {divisor}; add.f32 %r1, %r4, %r1;",
        template=PAIR,
    )
    launch.fmad = True
    assert lw.simulate(launch.copy()).fused
    assert (proof := lw.prove_result(launch, f"out = x + x / {claimed}")), proof


@pytest.mark.parametrize(("operand", "claimed"), [("%r2", "y"), ("0f42F60000", 123)])
def test_a_comparison_that_is_wrong_only_at_a_tie_is_refuted(operand, claimed):
    launch = over(f"setp.ge.f32 %p0, %r1, {operand}; selp.f32 %r1, {ONE}, {TWO}, %p0;", template=PAIR)
    assert lw.prove_result(launch, f"out = np.where(x >= {claimed}, 1, 2)")
    assert_shown(lw.prove_result(launch, claim := f"out = np.where(x > {claimed}, 1, 2)"), claim)


def test_infinities_of_opposite_signs_and_zero_are_told_apart():
    launch = over(f"add.f32 %r1, %r1, {MINUS_INFINITY};")
    assert [lw.prove_result(launch, f"out = {value}").verdict for value in ("np.inf", "0")] == ["refuted"] * 2


def test_a_division_is_assumed_to_be_defined_only_if_the_claim_has_it_and_the_proof_says_so():
    launch = over("div.rn.f32 %r1, %r1, %r2;", template=PAIR)
    assert "no divisor in the claim is 0" in str(lw.prove_result(launch, "out = x / y"))
    assert "divisor" not in str(lw.prove_result(over(f"div.rn.f32 %r1, %r1, {TWO};"), "out = x / 2"))
    same = over("mul.f32 %r1, %r1, %r2;\ndiv.rn.f32 %r1, %r1, %r2;", template=PAIR)
    assert_unknown_at(same, "out = x * (x / x)", "div.rn", "may be 0")
    for pair in ((same, over("")), (over(""), same)):
        assert "may be 0" in lw.prove_equivalent(*pair).detail
    assert "always 0" in lw.prove_result(over("sub.f32 %r2, %r1, %r1; rcp.rn.f32 %r1, %r2;"), "out = x").detail


ZERO = "0f00000000"
QUOTIENT = f"div.rn.f32 %r3, %r1, %r2; setp.neu.f32 %p0, %r2, {ZERO};"
ROOT = f"sqrt.rn.f32 %r3, %r1; setp.gt.f32 %p0, %r1, {ZERO};"
SELECTED = f"selp.f32 %r1, %r3, {ZERO}, %p0;"
MULTIPLIED = f"selp.f32 %r4, {ONE}, {ZERO}, %p0; mul.f32 %r1, %r3, %r4;"


@pytest.mark.parametrize(
    ("start", "claim"), [(QUOTIENT, "out = np.where(y != 0, x / y, 0)"), (ROOT, "out = np.where(x > 0, np.sqrt(x), 0)")]
)
def test_a_nan_that_the_claim_discards_cannot_be_multiplied_away(start, claim):
    right, wrong = (over(start + end, template=PAIR) for end in (SELECTED, MULTIPLIED))
    assert (proof := lw.prove_result(right, claim)) and "where it selects them" in str(proof)
    assert lw.prove_equivalent(right, right)
    assert_shown(proof := lw.prove_result(wrong, claim), claim)
    assert np.isnan(proof.counterexample["got"]) and f"PTX line {line_of(wrong, start)}:" in proof.detail
    assert [lw.prove_equivalent(*pair).verdict for pair in ((right, wrong), (wrong, right))] == ["refuted"] * 2
    assert not lw.prove_result(over(f"{start} {SELECTED} fma.rn.f32 %r1, %r3, {ZERO}, %r1;", template=PAIR), claim)


def test_a_division_is_guarded_only_by_the_selections_that_the_claim_has():
    claim = "out = np.where(x > 0, np.where(y != 0, x / y, 0), 0)"
    start = f"{QUOTIENT} setp.gt.f32 %p1, %r1, {ZERO};"
    outer = f"selp.f32 %r1, %r1, {ZERO}, %p1;"
    assert lw.prove_result(over(f"{start} {SELECTED} {outer}", template=PAIR), claim)
    assert not lw.prove_result(over(f"{start} {MULTIPLIED} {outer}", template=PAIR), claim)
    assert not lw.prove_result(over(""), "m = y > 0; out = np.where(m, x / m, 0)")


def test_a_division_that_the_claim_does_not_use_grants_nothing():
    launch = over("div.rn.f32 %r1, %r1, %r2; mul.f32 %r1, %r1, %r2;", template=PAIR)
    for claim in ("t = 1 / y; out = x", "t = 0 * (1 / y); out = x", "out = np.stack([x, x / y])[0]"):
        assert_shown(lw.prove_result(launch, claim), claim)
    assert lw.prove_result(over(""), "t = 0 * (1 / y); out = x")


def test_the_sign_of_a_zero_is_not_known():
    middle = f"mul.f32 %r1, %r1, {ZERO}; rcp.rn.f32 %r1, %r1; ex2.approx.f32 %r1, %r1; min.f32 %r1, %r1, {ONE};"
    assert_shown(lw.prove_result(over(middle), "out = 1"), "out = 1")


def test_a_constant_must_be_the_kernels_own():
    launch = over("mul.f32 %r1, %r1, 0f3DCCCCCD;")
    assert lw.prove_result(launch, "out = x * np.float32(0.1)")
    proof = lw.prove_result(launch, "out = x * 0.1")
    assert proof.verdict == "unknown" and "weight 0.10000000149, not 0.1;" in proof.detail


@pytest.mark.parametrize(
    ("middle", "claim", "verdict"),
    [
        ("add.s32 %r1, %r1, %r2;", "out = x + y", "proved"),
        ("shl.b32 %r1, %r1, 3; not.b32 %r2, %r2; sub.s32 %r1, %r1, %r2;", "out = 8 * x - ~y", "proved"),
        ("shr.s32 %r1, %r1, 4; and.b32 %r1, %r1, 255;", "out = x >> 4 & 255", "proved"),
        ("shl.b32 %r1, %r1, 24; shr.s32 %r1, %r1, 28;", "out = (x >> 4 & 15 ^ 8) - 8", "proved"),
        ("max.s32 %r1, %r1, %r2;", "out = np.maximum(x, y)", "proved"),
        ("max.u32 %r1, %r1, %r2;", "out = np.maximum(x, y)", "refuted"),
        ("add.s32 %r1, %r1, %r2; max.s32 %r1, %r1, 0;", "out = np.maximum(x + y, 0)", "refuted"),
        ("add.s32 %r1, %r1, %r1; shr.s32 %r1, %r1, 1;", "out = x", "refuted"),
        ("cvt.s16.s32 %h0, %r1; cvt.s32.s16 %r1, %h0;", "out = x", "refuted"),
        ("cvt.sat.s16.s32 %h0, %r1; cvt.s32.s16 %r1, %h0;", "out = x", "refuted"),
        ("add.sat.s32 %r1, %r1, %r2; sub.s32 %r1, %r1, %r2;", "out = x", "refuted"),
        ("mul.lo.s32 %r2, %r1, 4; setp.eq.b32 %p0, %r2, 0; selp.b32 %r1, 1, 0, %p0;", "out = 4 * x == 0", "refuted"),
        ("", "out = x.astype(np.int16)", "refuted"),
        ("cvt.s16.s32 %h0, %r1; cvt.s32.s16 %r1, %h0;", "out = x.astype(np.int16)", "proved"),
        ("add.s32 %r1, %r1, %r2;", "out = (x + y).astype(np.int32)", "proved"),
        ("add.s32 %r1, %r1, %r2; max.s32 %r1, %r1, 0;", "out = np.maximum((x + y).astype(np.int32), 0)", "proved"),
        ("mul.hi.s32 %r1, %r1, 0;", "out = 0", "unknown"),
    ],
)
def test_integers_that_may_wrap_are_never_taken_for_ones_that_do_not(middle, claim, verdict):
    proof = lw.prove_result(over(middle, np.int32, PAIR), claim)
    assert proof.verdict == verdict, proof
    assert verdict != "unknown" or "PTX line" in proof.detail


def test_an_integer_result_that_may_not_fit_says_so():
    assert "fits int32" in str(lw.prove_result(over("add.s32 %r1, %r1, %r2;", np.int32, PAIR), "out = x + y"))
    assert "fits" not in str(lw.prove_result(over("", np.int32), "out = x"))


def test_a_boolean_buffer_is_claimed_to_hold_a_truth():
    body = "ld.global.u8 %r1, [%a0]; mul.lo.u32 %r1, %r1, {}; st.global.u8 [%a1], %r1;"
    kept, lost = (named(body.format(k), block=1, x=np.zeros(1, bool), out=np.zeros(1, bool)) for k in (1, 256))
    assert lw.prove_result(kept, "out = x * 1") and not lw.prove_result(lost, "out = x * 256")


def test_an_output_that_is_never_written_is_refuted_although_it_holds_the_right_numbers():
    launch = over("setp.eq.u32 %p0, %t, 17; @%p0 exit;")
    proof = lw.prove_result(launch, "out = x")
    assert_shown(proof, "out = x")
    assert proof.detail.startswith("out[17] is left as it was") and "1 of the 32 elements differs" in proof.detail
    assert not lw.prove_result(over("exit;"), "out = 0")


def test_a_buffer_that_the_claim_leaves_out_is_named_if_it_is_written_and_can_be_claimed_unchanged():
    launch = over("st.global.b32 [%w0], 0;")
    proof = lw.prove_result(launch, "out = x")
    assert proof and proof.notes == ("the kernel also writes x, of which this says nothing",)
    assert lw.prove_result(launch, "out = x; x = x").counterexample["buffer"] == "x"
    assert not lw.prove_result(over("st.global.b32 [%w0], %r1;"), "out = x").notes


def test_buffers_that_share_memory_share_their_unknowns():
    memory = np.zeros(64, np.float32)
    body = "ld.global.b32 %r1, [%w0]; bar.sync 0; st.global.b32 [%w1], %r1; bar.sync 0;"
    body += " ld.global.b32 %r1, [%w0]; st.global.b32 [%w2], %r1;"
    apart = named(body, x=memory[:32], t=memory[32:], out=np.zeros(32, np.float32))
    overlapping = named(body, x=memory[:32], t=memory[16:48], out=np.zeros(32, np.float32))
    assert lw.prove_result(apart, "out = x")
    assert lw.prove_result(overlapping, "out = x").counterexample["foreign"] == ("x[0]",)
    assert lw.prove_result(overlapping, "out = np.concatenate([x[:16], x[:16]]); assert x[20] is not t[4]")
    with pytest.raises(lw.LanewiseError, match="share memory in one launch"):
        lw.prove_equivalent(apart, overlapping)
    as_integers = named(COPY.format(""), x=memory[:32], out=memory[32:], bits=memory.view(np.int32)[:32])
    assert lw.prove_result(as_integers, "out = x") and not lw.prove_result(as_integers, "out = bits")


def test_elements_are_named_through_any_strides():
    x = np.zeros((8, 4), np.float32)
    launch = named(COPY.format(""), x=x.T, out=np.zeros((8, 4), np.float32))
    assert lw.prove_result(launch, "out = x.T")
    facts = lw.prove_result(launch, "out = x.reshape(8, 4)").counterexample
    assert (facts["index"], facts["foreign"], facts["missing"]) == ((0, 1), ("x[1, 0]",), ("x[0, 1]",))


SHARED = ".shared .align 8 .b32 cell[64];"


@pytest.mark.parametrize(
    "store",
    [
        "st.shared.b32 [cell], %r1;",
        "setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p1, %t, 32; @%p1 st.shared.b32 [cell], %r1;"
        " @%p0 st.shared.b32 [cell], %r1;",
    ],
)
def test_stores_that_are_equal_only_on_these_inputs_are_a_race(store):
    middle = f"{store} bar.sync 0; ld.shared.b32 %r1, [cell];"
    launch = over(middle, count=64, block=64, module=SHARED)
    assert lw.check(launch)
    assert not any(lw.prove_result(launch, f"out = x[{i}]") for i in (0, 31, 32, 63))
    assert lw.prove_result(over("ld.global.b32 %r1, [%a0];" + middle, count=64, block=64, module=SHARED), "out = x[0]")


def test_a_proof_needs_a_clean_check():
    middle = "mov.u32 %r2, cell; mad.lo.u32 %r3, %t, 4, %r2; st.shared.b32 [%r3], %r1; {} ld.shared.b32 %r1, [cell];"
    proof = lw.prove_result(over(middle.format(""), count=64, block=64, module=SHARED), "out = x[0]")
    assert proof.verdict == "unknown" and "needs a clean check" in proof.detail and "race" in proof.detail
    for words in (middle, middle.replace(".shared", ".volatile.shared")):
        assert lw.prove_result(over(words.format("bar.sync 0;"), count=64, block=64, module=SHARED), "out = x[0]")


def test_what_nothing_wrote_is_not_zero():
    launch = over("ld.shared.b32 %r2, [cell]; and.b32 %r2, %r2, 0; add.f32 %r1, %r1, %r2;", module=SHARED)
    assert lw.prove_result(launch, "out = x")
    launch = over("ld.shared.b32 %r2, [cell]; setp.eq.u32 %p0, %r2, 42; selp.b32 %r1, 0, %r1, %p0;", module=SHARED)
    assert "nothing has written it" in lw.prove_result(launch, "out = x").detail


@pytest.mark.parametrize(
    ("body", "claim", "holds"),
    [
        ("red.global.add.f32 [%a1], %r1;", "out[0] += x.sum()", True),
        ("red.global.add.f32 [%a1], %r1;", "out[0] = x.sum()", False),
        ("setp.ne.u32 %p0, %g, 70; @%p0 red.global.add.f32 [%a1], %r1;", "out[0] += x.sum()", False),
        ("red.global.add.v2.f32 [%a1], {%r1, %r1};", "out[:2] += x.sum()", True),
        ("atom.global.add.f32 %r1, [%a1], %r1; st.global.b32 [%w2], %r1;", "y = out[0] + np.cumsum(x) - x", False),
        ("atom.global.exch.b32 %r1, [%a1], %r1;", "out[0] = x[-1]", False),
        ("st.relaxed.gpu.global.b32 [%w1], %r1; red.global.add.f32 [%a1], %r1;", "out = x; out[0] += x.sum()", False),
        (
            "atom.global.add.u32 %r2, [ticket], 1; mad.wide.u32 %d0, %r2, 4, %a1; st.global.b32 [%d0], %r1;",
            "out = x",
            False,
        ),
    ],
)
def test_atomics_are_followed_only_where_their_order_cannot_matter(body, claim, holds):
    launch = over(
        body, template="ld.global.b32 %r1, [%w0];\n{}", count=128, grid=2, block=64, module=".global .u32 ticket;"
    )
    assert bool(proof := lw.prove_result(launch, claim)) == holds, proof


def test_two_kinds_of_atomic_on_one_place_do_not_commute():
    body = "red.global.max.s32 [%a1], %r1; red.global.add.s32 [%a1+{}], 1;"
    apart, together = (over(body.format(n), np.int32, "ld.global.b32 %r1, [%w0];\n{}", 64, block=64) for n in (4, 0))
    assert lw.prove_result(apart, "out[0] = np.maximum(out[0], x.max()); out[1] += 64")
    assert_unknown_at(together, "out[0] = np.maximum(out[0], x.max()) + 64", "red.global.add", "order in which")


def test_a_wait_may_take_any_time_but_decide_nothing():
    start = "setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [cell], 32; bar.sync 0;"
    start += " mbarrier.arrive.shared.b64 _, [cell];"
    test = "mbarrier.try_wait.parity.shared.b64 %p0, [cell], 0;"
    waits = f"{start} {test} selp.u32 %r2, 1, 0, %p0; setp.ne.u32 %p1, %r2, 0; @%p1 bra DONE;"
    waits += f" AGAIN: {test} @!%p0 bra AGAIN; DONE:"
    assert lw.prove_result(over(waits, module=SHARED), "out = x")
    for use in ("selp.b32 %r1, %r1, 0, %p0;", "@%p0 bra DONE; mov.b32 %r1, 0; DONE:", "@!%p0 exit;"):
        assert (
            "how long an mbarrier took"
            in lw.prove_result(over(f"{start} {test} {use}", module=SHARED), "out = x").detail
        )
    skipped = f"{start} setp.gt.f32 %p1, %r1, {ONE}; @%p1 bra DONE; AGAIN: {test} @!%p0 bra AGAIN; DONE:"
    assert "a branch depends on the inputs" in lw.prove_result(over(skipped, module=SHARED), "out = x").detail


def test_a_maximum_is_of_a_set():
    rounds = "".join(f"shfl.sync.bfly.b32 %r2, %r1, {step}, 31, -1; max.f32 %r1, %r1, %r2;" for step in (1, 2, 4, 8))
    assert lw.prove_result(over(rounds), "out = np.repeat(x.reshape(2, 16)[:, ::-1].max(1), 16)")
    for claim in ("out = x.max()", "out = np.repeat(x.reshape(2, 16)[:, 1:].max(1), 16)"):
        assert_shown(lw.prove_result(over(rounds), claim), claim)
    mixed = "shfl.sync.bfly.b32 %r3, %r1, 1, 31, -1; shfl.sync.bfly.b32 %r4, %r2, 1, 31, -1;"
    mixed += " max.f32 %r1, %r1, %r2; max.f32 %r3, %r3, %r4; add.f32 %r1, %r1, %r3;"
    assert not lw.prove_result(
        over(mixed, template=PAIR), "out = np.repeat(x.reshape(-1, 2).max(1) + y.reshape(-1, 2).max(1), 2)"
    )


@pytest.mark.parametrize(
    ("start", "step", "claim"),
    [
        ("0fFF800000", "max", "out = x[:, :-1].max(1)"),
        ("0f7F800000", "min", "out = x[:, :-1].min(1)"),
        ("0f00000000", "max", "out = x.max(1)"),
    ],
)
def test_a_fault_in_a_long_maximum_is_shown_although_random_inputs_miss_it(start, step, claim):
    body = f"mov.f32 %r1, {start};" + "".join(
        f"ld.global.f32 %r2, [%a0+{4 * i}]; {step}.f32 %r1, %r1, %r2;" for i in range(200)
    )
    launch = named(body + "st.global.f32 [%a1], %r1;", x=np.zeros((1, 200), np.float32), out=np.zeros(1, np.float32))
    assert_shown(lw.prove_result(launch, claim), claim)


def test_a_softmax_whose_lanes_subtract_different_maxima_is_refuted():
    def softmax(steps):
        body = "mov.b32 %r3, %r1;" + "".join(
            f"shfl.sync.bfly.b32 %r2, %r3, {step}, 31, -1; max.f32 %r3, %r3, %r2;" for step in steps
        )
        body += "sub.f32 %r1, %r1, %r3; ex2.approx.f32 %r1, %r1; mov.b32 %r3, %r1;"
        body += "".join(f"shfl.sync.bfly.b32 %r2, %r3, {1 << i}, 31, -1; add.f32 %r3, %r3, %r2;" for i in range(5))
        return over(body + "div.rn.f32 %r1, %r1, %r3;")

    claim = "out = 2**x / (2**x).sum()"
    assert lw.prove_result(softmax((1, 2, 4, 8, 16)), claim)
    assert_shown(proof := lw.prove_result(softmax((1, 2, 4, 8)), claim), claim)
    assert "does not cancel" in proof.detail


def test_an_index_buffer_is_unknown_until_it_is_fixed():
    body = (
        "ld.global.u32 %r2, [%w2]; mad.wide.u32 %d0, %r2, 4, %a0;\nld.global.b32 %r1, [%d0];\nst.global.b32 [%w1], %r1;"
    )
    launch = named(body, x=np.zeros(32, np.float32), out=np.zeros(32, np.float32), i=np.arange(32, dtype=np.int32))
    assert_unknown_at(launch, "out = x", "[%d0]", "an address depends on the inputs")
    assert lw.prove_result(launch, "out = x").detail.endswith("\nto take i as it is, name it in `fixed`")
    launch.buffers["i"][:] = np.arange(32) * 5 % 32
    assert (proof := lw.prove_result(launch, "out = x[i]", fixed="i")) and "this i" in str(proof)
    assert lw.prove_result(launch, "out = x", fixed=["i"]).verdict == "refuted"


def test_data_passes_through_calls_local_memory_and_shuffles_that_meet():
    twice = ".func (.reg .f32 %y) twice(.reg .f32 %x) { .local .b32 keep[64]; st.local.f32 [keep+128], %x;"
    twice += " ld.local.f32 %y, [keep+128]; add.f32 %y, %y, %x; ret; }"
    assert lw.prove_result(
        over(
            ".local .b32 own; st.local.b32 [own], %r1; call (%r1), twice, (%r1); ld.local.b32 %r2, [own];"
            " add.f32 %r1, %r1, %r2;",
            module=twice,
        ),
        "out = 3 * x",
    )
    apart = "setp.lt.u32 %p0, %t, 16; @%p0 bra LOW; shfl.sync.bfly.b32 %r1, %r2, 16, 31, -1; bra DONE;"
    apart += " LOW: shfl.sync.bfly.b32 %r1, %r1, 16, 31, -1; DONE:"
    assert lw.prove_result(over(apart, template=PAIR), "out = np.concatenate([y[16:], x[:16]])")
    assert lw.prove_result(over("redux.sync.min.s32 %r1, %r1, -1;", np.int32), "out = x.min()")
    assert lw.prove_result(over("redux.sync.add.s32 %r1, %r1, -1;", np.int32), "out = x.sum()")


@pytest.mark.parametrize("space", ["const", "global"])
def test_a_variable_that_is_a_buffer_is_an_input(space):
    middle = f"ld.{space}.f32 %r2, [taps+4]; mul.f32 %r1, %r1, %r2;"
    plain = over(middle, module=f".{space} .u32 first; .{space} .f32 taps[2] = {{1.0, 2.0}};")
    assert "start from their initialisers" in str(proof := lw.prove_result(plain, "out = 2 * x")) and proof
    launch = lw.Launch(plain.kernel, 1, 32, plain.args, buffers=plain.buffers, variables={"taps": np.float32([1, 2])})
    assert lw.prove_result(launch, "out = taps[1] * x")
    assert_shown(lw.prove_result(launch, "out = 2 * x"), "out = 2 * x")


def test_an_atomic_that_ptxas_gets_wrong_is_not_followed():
    body = "mov.u32 %r2, cell; mapa.shared::cluster.u32 %r2, %r2, 0; st.shared.b32 [cell], 0;"
    meet = "barrier.cluster.arrive; barrier.cluster.wait;"
    body += f"{meet}\nred.shared::cluster.add.noftz.f16x2 [%r2], %r1;\n{meet} ld.shared.b32 %r1, [cell];"
    launch = over(body, np.float16, count=128, grid=2, cluster=2, module=SHARED)
    proof = lw.prove_result(launch, "out[:64] = np.tile(x.reshape(-1, 2).sum(0), 32); out[64:] = 0")
    assert not proof and "as one integer" in proof.detail


def test_the_launch_is_left_alone():
    launch = over("st.global.b32 [%w0], 7;")
    launch.buffers["x"][:] = 1
    assert lw.prove_result(launch, "out = 2 * x").verdict == "refuted"
    assert (launch.buffers["x"] == 1).all() and not launch.buffers["out"].any()
