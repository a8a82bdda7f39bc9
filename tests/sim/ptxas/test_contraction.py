import re

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.numerics import approx, floats
from lanewise.sim.ptxas.contraction import contract
from lanewise.specs.architectures import architecture

KERNEL = """.version 8.0
.target sm_90
.address_size 64
.entry k(.param .u64 data, .param .f32 scale) {{
    .reg .pred p;
    .reg .b32 a, b, c, d, m, n, o, r, s, u, t;
    .reg .b64 at, pair;
    ld.param.u64 at, [data];
    ld.param.f32 u, [scale];
    mov.u32 t, %tid.x;
    setp.lt.u32 p, t, 100;
    mad.wide.u32 at, t, 16, at;
    ld.global.v4.b32 {{a, b, c, d}}, [at];
    mov.b32 s, 0;
    {}
    st.global.v2.b32 [at], {{r, s}};
}}"""
STORE = "@p st.global.b32 [at+8], d"


def kernel(body):
    """Arithmetic in `body` is written without its type."""
    typed = re.sub(
        r"\b((?:mul|add|sub|neg|abs|mov|max|div|rcp|ex2)(?:\.(?:rn|ftz|sat|full|approx))*) ", r"\1.f32 ", body
    )
    return lw.load_ptx(KERNEL.format(typed + ";"))


def run(body, fmad=True):
    """The inputs a, b, c and d, and the result r."""
    data = np.random.default_rng(0).normal(size=(256, 4)).astype(np.float32)
    inputs = data.T.copy()
    lw.simulate(lw.Launch(kernel(body), 1, 256, [data, 0.3], fmad=fmad))
    return *inputs, data[:, 0]


# Each expectation is what ptxas 13.0 did: the product's register, then the sum's.
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("mul m, a, b; add r, m, c", "m>r"),
        ("mul m, a, b; sub r, c, m", "m>r"),
        ("mul.rn m, a, b; add r, m, c", ""),
        ("mul m, a, b; add.rn r, m, c", ""),
        ("mul.ftz m, a, b; add r, m, c", ""),
        ("mul.ftz m, a, b; add.ftz r, m, c", "m>r"),
        ("mul.sat m, a, b; add r, m, c", ""),
        ("mul m, a, b; add.sat r, m, c", "m>r"),
        ("mul m, a, b; neg n, m; mov o, n; add r, o, c", "m>r"),
        ("mul m, a, b; abs n, m; add r, n, c", ""),
        ("mul m, a, b; mul n, m, 0fBF800000; add r, n, c", "m>r"),
        ("mul m, a, b; mov.b64 pair, {d, m}; mov.b64 {s, n}, pair; add r, n, c", "m>r"),
        ("mul m, a, b; add r, m, c; add s, m, d", "m>r m>s"),
        ("mul m, a, b; add r, m, c; max s, m, d", ""),
        ("mul m, a, b; add r, m, c; max o, m, d", "m>r"),
        ("mul m, a, b; add r, m, m", ""),
        ("mul m, a, b; mul n, c, d; add r, n, m", "n>r"),
        ("mul m, a, b; mul n, c, d; add s, m, d; add r, m, n", "n>r"),
        ("mul m, a, b; mul n, c, d; add r, m, n; sub s, n, m", "m>r m>s"),
        ("mul m, a, b; mov r, d; @p add r, m, c", "m>r"),
        ("mov m, d; @p mul m, a, b; add r, m, c", ""),
        ("mul m, a, b; bar.sync 0; add r, m, c", "m>r"),
        ("mul m, a, b; bra next; next: add r, m, c", "m>r"),
        (f"mul m, a, b; {STORE}; add r, m, c", ""),
        (f"mul m, a, b; setp.eq.u32 p, 1, 1; {STORE}; add r, m, c", "m>r"),
        (f"mul m, a, 0f40400000; {STORE}; add r, m, c", "m>r"),
        (f"mul m, a, u; {STORE}; add r, m, c", "m>r"),
        ("mul m, a, b; div.rn s, c, d; add r, m, c", ""),
        ("mul m, a, b; again: add c, m, c; sub.s32 t, t, 1; setp.gt.s32 p, t, 0; @p bra again; mov r, c", ""),
        ("mul m, 0f40400001, 0f40500003; add r, m, c", ""),
        ("div.full m, a, b; add r, m, c", "m>r"),
        ("rcp.approx m, a; add r, m, c", "m>r"),
        ("rcp.approx.ftz m, a; add.ftz r, m, c", ""),
    ],
)
def test_pairs_are_those_that_ptxas_fuses(body, expected):
    _, pairs = contract(kernel(body).function, architecture("sm_90"))
    assert " ".join(f"{mul.operands[0].name}>{add.operands[0].name}" for mul, add in pairs) == expected


def test_fused_difference_rounds_once_and_only_with_fmad():
    body = "mul m, a, b; sub r, c, m"
    a, b, c, _, fused = run(body)
    np.testing.assert_array_equal(fused, floats.fma(-a, b, c))
    np.testing.assert_array_equal(run(body, fmad=False)[-1], c - a * b)
    assert (fused != c - a * b).any()


def test_factor_that_is_overwritten_keeps_its_value():
    a, b, c, _, r = run("mul a, a, b; mov b, d; neg n, a; sub r, n, c")
    np.testing.assert_array_equal(r, floats.fma(-a, b, -c))


def test_last_multiplication_of_a_division_is_fused():
    a, b, c, _, r = run("div.full m, a, b; add r, m, c")
    np.testing.assert_array_equal(r, floats.fma(a, approx.rcp(b, True), c))


def test_fused_instruction_keeps_its_line():
    function, [(_, addition)] = contract(kernel("mul m, a, b;\nadd r, m, c").function, architecture("sm_90"))
    assert [s.line for s in function.body if s.opcode == "fma"] == [addition.line]


def test_division_by_a_constant_uses_the_rounded_reciprocal_even_without_fmad():
    divisors = np.arange(3, 100, dtype=np.float32)
    divisor = divisors[approx.rcp(divisors, True) != 1 / divisors][0]
    a, *_, r = run(f"mov.u32 n, {int(divisor)}; cvt.rn.f32.u32 m, n; div.full r, a, m", fmad=False)
    np.testing.assert_array_equal(r, a * (1 / divisor))


def test_divisor_that_may_change_is_no_constant():
    a, b, *_, r = run("mov m, 7.0; @p mov m, b; div.full r, a, m", fmad=False)
    np.testing.assert_array_equal(r, approx.divide(a, np.where(np.arange(256) < 100, b, np.float32(7)), False, True))


def test_reciprocal_of_a_reciprocal_is_the_number():
    a, *_, r = run("rcp.approx.ftz a, a; rcp.approx.ftz r, a", fmad=False)
    np.testing.assert_array_equal(r, a)


@pytest.mark.parametrize(
    ("body", "spelling"),
    [
        ("mul m, a, b; add r, {m, a}, c", "add.f32"),
        ("mul m, a, b; sub r, m, at", "sub.f32"),
        ("div.full at, a, 3.0", "div.full"),
    ],
)
def test_malformed_instruction_is_refused_as_it_was_written(body, spelling):
    with pytest.raises(lw.LanewiseError, match=spelling):
        run(body)


@pytest.mark.parametrize(("making", "is_folded"), [("add.rn.f32", True), ("add.rz.f32", False), ("add.sat.f32", False)])
def test_only_what_ptxas_evaluates_is_a_constant(making, is_folded):
    *_, r = run(f"{making} m, 0.5, 0.5; cos.approx.f32 r, m", fmad=False)
    assert (r[0] != approx.cos(np.ones(1, np.float32), False)[0]) == is_folded
