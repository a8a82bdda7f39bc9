"""Tensor-core operands as matrices, and the explanation of a sum."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn, int4

import lanewise as lw
from lanewise.specs.types import TYPES
from support.snippets import snippet
from support.tensor_launches import on_registers, wgmma
from support.tensor_values import KINDS, element_bits


def mma(tail, *types, selector=None):
    sparse = ".sp" * (selector is not None)
    return on_registers(f"mma{sparse}.sync.aligned.{tail}", *types, selector=selector)


FORMS = [
    lambda: mma("m16n8k16.row.col.f32.bf16.bf16.f32", "bf16", "bf16", "f32", "f32"),
    lambda: mma("m16n8k8.row.col.f16.f16.f16.f16", *["f16"] * 4),
    lambda: mma("m16n8k32.row.col.f32.e4m3.e5m2.f32", "e4m3", "e5m2", "f32", "f32"),
    lambda: mma("m16n8k64.row.col.f32.e4m3.e4m3.f32", "e4m3", "e4m3", "f32", "f32", selector=0),
    lambda: mma("m16n8k16.row.col.f32.tf32.tf32.f32", "tf32", "tf32", "f32", "f32", selector=1),
    lambda: mma("m16n8k64.row.col.satfinite.s32.s4.u4.s32", "s4", "u4", "s32", "s32"),
    lambda: mma("m8n8k128.row.col.s32.b1.b1.s32.xor.popc", "b1", "b1", "s32", "s32"),
    lambda: mma("m8n8k4.row.col.rm.f64.f64.f64.f64", *["f64"] * 4),
    lambda: on_registers("wmma.mma.sync.aligned.row.col.m32n8k16.f16.f32", "f16", "f16", "f32", "f16"),
    lambda: on_registers("wmma.mma.sync.aligned.row.col.m16n16k16.f32.f16", "f16", "f16", "f16", "f32"),
    lambda: wgmma(24, "f16", "f16", "f32", trans=(1, 1), odd=True, scales=(-1, 1)),
    lambda: wgmma(16, "e5m2", "e4m3", "f16", selector=0, registers=True, keep=0),
    lambda: wgmma(8, "b1", "b1", "s32", extra=".and.popc"),
]


def stopped(launch, cta=0, warp=0):
    debugger = lw.debug(launch, cta=cta, warp=warp)
    text = launch.kernel.ptx
    debugger.run_to(opcode="wgmma.mma_async" if "wgmma" in text else "wmma.mma" if "wmma" in text else "mma")
    return debugger


def check_steps(explanation):
    """The text's claims about each step hold, in exact arithmetic."""
    assert explanation.steps[-1].result == explanation.result or np.isnan(explanation.result)
    for step in explanation.steps:
        if step.unit is None or not np.isfinite([step.result, *(term.value for term in step.terms)]).all():
            continue
        unit = Fraction(2) ** step.unit
        for term in step.terms:
            assert term.k is None or term.value == term.a * term.b
            assert term.kept == int(Fraction(term.value) / unit) * unit
        assert step.result == pytest.approx(step.total, rel=2**-10, abs=2**-25)
    assert str(explanation).count("step ") == len(explanation.steps)


@pytest.mark.parametrize("form", FORMS)
def test_the_explained_sum_is_what_the_instruction_then_writes(form):
    launch, rng = form().launch(), np.random.default_rng(1)
    for cta in (0, KINDS.index("special")):
        with stopped(launch, cta) as debugger:
            d = debugger.matrix("d")
            assert type(d) is np.ndarray and d.shape == debugger.matrix("c").shape
            assert (len(debugger.matrix("a")), debugger.matrix("b").shape[1]) == d.shape
            for row, column in rng.integers(0, d.shape, (4, 2)):
                explanation = debugger.explain(row, column)
                assert explanation.result.tobytes() == d[row, column].tobytes()
                check_steps(explanation)
            debugger.resume()
            written = np.split(debugger.buffers["p_d"], len(KINDS))[cta].view(f"u{d.itemsize}")
            assert sorted(written.flat) == sorted(d.view(written.dtype).flat)


def test_fragments_are_put_together_as_the_kernel_was_given_them():
    @lw.kernel(threads=32)
    def product(a: lw.f16[16, 16], b: lw.f16[16, 8], c: lw.f32[16, 8]):
        x, y = lw.fragment("a", (16, 16), lw.f16), lw.fragment("b", (16, 8), lw.f16)
        z = lw.fragment("c", (16, 8), lw.f32)
        for part, array in ((x, a), (y, b), (z, c)):
            lw.copy(part, array)
        lw.mma_sync(z, x, y, z)
        lw.copy(c, z)

    rng = np.random.default_rng(2)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((16, 16), (16, 8)))
    c = rng.standard_normal((16, 8)).astype(np.float32)
    debugger = stopped(product.launch(1, a, b, c))
    for operand, array in zip("abcd", (a, b, c, lw.mma(a, b, c, "sm_90")), strict=True):
        lw.assert_same_bits(debugger.matrix(operand), array)
    assert debugger.explain(3, 5).elsewhere["sm_80", "mma"] == lw.mma(a, b, c, "sm_80")[3, 5]
    for wrong in (lambda: debugger.matrix("e"), lambda: debugger.matrix("metadata"), lambda: debugger.explain(16, 0)):
        with pytest.raises(lw.LanewiseError):
            wrong()
    debugger.step()
    with pytest.raises(lw.LanewiseError, match="matrices are operands of mma"):
        debugger.matrix("a")


@pytest.mark.parametrize("options", [{}, {"trans": (1, 1), "odd": True}, {"registers": True}, {"selector": 1}])
def test_wgmma_operands_multiply_to_its_result(options):
    debugger = stopped(wgmma(16, "f16", "f16", "f32", **options).launch(), warp=2)
    a, b, c, d = map(debugger.matrix, "abcd")
    assert (a.shape, b.shape) == ((64, len(b)), (32 if "selector" in options else 16, 16))
    if "selector" not in options:
        lw.assert_same_bits(lw.mma(a, b, c, "sm_90", "wgmma"), d)
        return
    stored, nibbles = debugger.matrix("stored"), debugger.matrix("metadata")
    chunks = a.reshape(64, -1, 4)
    kept = np.take_along_axis(chunks, np.stack([nibbles & 3, nibbles >> 2], -1), 2)
    assert kept.reshape(64, -1).tolist() == stored.tolist() and np.count_nonzero(a) == np.count_nonzero(stored)
    np.testing.assert_allclose(a.astype(float) @ b.astype(float) + c, d, atol=1e-4)


def test_elements_that_were_never_written_are_masked():
    body = """mov.b32 %r0, 0x3c003c00; mov.b32 %r2, %r0; mov.b32 %r3, 0; mov.b32 %r4, 0;
    mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r5, %r6}, {%r0, %r1}, {%r2}, {%r3, %r4};"""
    debugger = stopped(snippet(body))
    assert debugger.matrix("a").tolist() == [[1] * 8] * 8 + [[None] * 8] * 8
    assert debugger.matrix("d").tolist() == [[8] * 8] * 8 + [[None] * 8] * 8
    assert "some of A here was never written" in str(debugger.explain(8, 0))
    assert "never written" not in str(debugger.explain(7, 0))


def test_wgmma_rows_of_a_warp_that_is_elsewhere_are_masked():
    body = """setp.lt.u32 %p0, %t, 32; st.shared.u32 [tile], 0x40003c00; @%p0 bar.sync 1, 128;
    mov.u64 %d0, tile; shr.u64 %d0, %d0, 4; mov.b32 %r0, 0x3c003c00;
    wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%r1, %r2}, {%r0, %r0, %r0, %r0}, %d0, 0, 1, 1, 0;
    @!%p0 bar.arrive 1, 128;"""
    debugger = stopped(snippet(body, block=128, module=".shared .align 128 .b8 tile[128];"), warp=1)
    assert debugger.matrix("a").tolist() == [[None] * 16] * 16 + [[1] * 16] * 48
    assert debugger.matrix("b")[:4, :2].tolist() == [[1, None], [2, None], [None, None], [None, None]]
    with pytest.raises(lw.LanewiseError, match="row 3 belongs to warp 0"):
        debugger.explain(3, 0)


CASES = [
    ("sm_70", "mma", "f16", "f32"),
    ("sm_80", "mma", "f16", "f16"),
    ("sm_80", "mma", "tf32", "f32"),
    ("sm_89", "mma", "e5m2", "f32"),
    ("sm_90", "mma", "bf16", "f32"),
    ("sm_90", "mma", "e4m3", "f16"),
    ("sm_90", "wgmma", "e4m3", "f32"),
    ("sm_90", "mma", "f64", "f64"),
    ("sm_90", "wgmma", "s8", "s32"),
]


@pytest.mark.parametrize(("arch", "instruction", "operand", "accumulator"), CASES)
def test_an_explanation_ends_in_the_bits_of_lw_mma_on_every_architecture(arch, instruction, operand, accumulator):
    rng = np.random.default_rng(3)
    for kind, k in itertools.product(KINDS, (1, 37)):
        a, b = (element_bits(rng, operand, kind, shape).view(TYPES[operand].dtype) for shape in ((2, 3, k), (k, 4)))
        c = element_bits(rng, accumulator, kind, (3, 4), True).view(TYPES[accumulator].dtype)
        index = tuple(rng.integers(0, (2, 3, 4)))
        explanation = lw.explain_mma(a, b, c, index, arch, instruction)
        check_steps(explanation)
        ks = [term.k for step in explanation.steps for term in step.terms if term.k is not None]
        assert sorted(ks) == list(range(k))
        for where, value in {(arch, instruction): explanation.result, **explanation.elsewhere}.items():
            assert value.tobytes() == lw.mma(a, b, c, *where)[index].tobytes()


def test_the_text_shows_the_bit_that_was_cut_and_the_card_that_keeps_it():
    a, b = np.float16([[1, 2**-12]]), np.float16([[1], [2**-13]])
    explanation = lw.explain_mma(a, b, np.float32(-1), (0, 0), "sm_80")
    assert [term.cut for term in explanation.steps[0].terms] == [0, 0, 2**-25]
    text = str(explanation)
    assert f"+00.{'0' * 24}|1  " in text and "cut to multiples of 2^-24" in text
    assert "sm_90 mma, sm_90 wgmma, sm_100 mma, sm_120 mma: 2.9802322387695312e-08 (0x33000000)" in text


def test_it_says_when_tf32_dropped_a_bit():
    eye, zero = np.eye(16, dtype=np.float32), np.float32(0)
    explanation = lw.explain_mma(eye * (1 + 2**-12), eye, zero, (3, 3), "sm_90")
    assert explanation.result == 1 and explanation.exact == 1 + Fraction(1, 2**12)
    assert explanation.notes == ("tf32 dropped the low 13 bits of a at k = 3: 1.000244140625 counts as 1.0",)
    assert not lw.explain_mma(eye * (1 + 2**-10), eye, zero, (3, 3), "sm_90").notes


def test_narrow_integers_keep_their_sign():
    a = np.array([[-8, 7]], int4)
    assert [term.value for term in lw.explain_mma(a, a.T, np.int32(1), (0, 0)).steps[0].terms] == [1, 64, 49]


@pytest.mark.parametrize(
    ("dtype", "index", "message"),
    [(np.float16, (2, 0), "no element"), (np.float16, 0, "2 integers"), (float8_e4m3fn, (0, 0), "requires sm_89")],
)
def test_bad_input_is_refused(dtype, index, message):
    with pytest.raises(lw.LanewiseError, match=message):
        lw.explain_mma(np.ones((2, 2), dtype), np.ones((2, 2), dtype), np.float32(0), index)
