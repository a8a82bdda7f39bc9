"""Other compilers' layouts in proofs of equality and of copies, and in pictures."""

import numpy as np
import pytest

import lanewise as lw
from support.printed_layouts import ATOM, DSL_TILED_COPY, TILED_COPY, TTGIR, tiled_mma

A, CUTE_A = "(2,8,2,4,2):(2,4L,4,1L,1)", "((4,8),(2,2,2)):((32,1),(16,8,128))"
TILED_MMA = tiled_mma("(_32,_2,_2,_1):(_1,_64,_32,_0)", "(_,_,_)")
SHARED = f"{TTGIR}\n!ttg.memdesc<64x64xf16, #shared, #smem, mutable>"
NVMMA = "#ttg.nvmma_shared<{swizzlingByteWidth = 128, transposed = false, elementBitWidth = 16}>"
MIXED = (
    "#ttg.shared_linear<{offset = [[0, 1], [0, 2], [0, 4], [0, 8], [1, 8], [3, 0], [4, 8], [8, 0]]}, alignment = 16>"
)


def operand(index, shape):
    return f"{TTGIR}\ntensor<{shape}xf16, #ttg.dot_op<{{opIdx = {index}, parent = #mma, kWidth = 2}}>>"


def test_tritons_and_cutes_tiles_are_proved_equal_or_told_apart():
    assert lw.prove_layout(f"{TTGIR}\n#mma", equals=f"C of {TILED_MMA}")
    assert lw.prove_layout(operand(1, "16x16"), equals=f"transpose of B of {TILED_MMA}")
    # Triton's further registers go along the row first, and CuTe's down the column.
    proof = lw.prove_layout(f"{TTGIR}\n#mma", equals=f"C of {TILED_MMA}", shape=(64, 32))
    assert proof.counterexample == {"element": (0, 16)} and "T0" in str(lw.show(proof))


@pytest.mark.parametrize(
    ("first", "second", "shape", "says"),
    [
        (CUTE_A, A, (16, 16), "first is read as a thread-value layout"),
        (
            "tma(f16, box=(8,64), swizzle=128)",
            "S<3,4,3> o 0 o (8,64):(64,1)",
            None,
            "S<3,4,3> o smem_ptr[16b] o (8,64)",
        ),
        (operand(1, "16x16"), f"B of {TILED_MMA}", None, "read transposed"),
    ],
    ids=["values", "bytes", "transposed"],
)
def test_a_refutation_says_when_the_text_may_have_been_meant_otherwise(first, second, shape, says):
    proof = lw.prove_layout(first, equals=second, shape=shape)
    assert proof.verdict == "refuted" and says in proof.notes[0]


def test_a_swizzle_that_may_be_in_bytes_is_read_in_elements_with_a_note():
    assert "read in elements" in str(lw.prove_copy(A, "S<3,4,3> o 0 o (16,16):(64,1)"))


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda: lw.prove_layout(operand(1, "16x8"), equals=f"B of {ATOM}"), "transpose of"),
        (lambda: lw.prove_layout("(2,4,2,8):(2,1L,1,4L)", equals=f"B of {ATOM}", shape=(16, 8)), "does not divide"),
        (lambda: lw.prove_copy(f"B of {ATOM}", "(16,8):(8,1)"), "transpose of"),
        (lambda: lw.prove_layout(f"TV: {CUTE_A}", equals=A), "needs its tile's shape"),
        (lambda: lw.prove_copy(CUTE_A, "(16,16):(16,1)"), "`TV:`"),
        (lambda: lw.prove_copy(operand(0, "64x64"), SHARED, "f32"), "elements of 16 bits"),
        (lambda: lw.prove_layout("(_8,_4):(_4,_1)", equals="(_4,_8):(_8,_1)"), "8 × 4 tile"),
        (lambda: lw.prove_layout("tma(f32, box=(8,8))", equals="tma(f16, box=(8,8))"), "32 bits in memory"),
        (lambda: lw.prove_layout(f"{TTGIR}\ntensor<32x16xf32, #mma> -> tensor<32x16xf32, #blocked>"), "one type"),
        (lambda: lw.prove_layout(f"{TTGIR}\n%1 = arith.addf %0, %0 : tensor<32x16xf32, #mma>"), "one type"),
        (lambda: lw.prove_layout(f"!ttg.memdesc<64x64xf32, {NVMMA}, #smem>"), "encoding is for 16"),
        (lambda: lw.prove_layout("tma(f16, box=(512,64), swizzle=128)"), "at most 256"),
    ],
)
def test_tiles_that_do_not_match_are_never_compared_by_index(call, says):
    with pytest.raises(lw.LanewiseError, match=says):
        call()


def test_cutes_layouts_of_different_ranks_are_compared_with_a_note():
    assert "row-major" in lw.prove_layout("(_8,_4):(_4,_1)", equals="_32:_1").notes[0]
    assert not lw.prove_layout("((_8,_4)):((_4,_1))", equals="_32:_1")
    assert lw.prove_layout("((_8,_4)):((_1,_8))", equals="_32:_1").notes == ()


def test_a_thread_value_layout_that_misses_elements_is_refuted():
    proof = lw.prove_layout("LayoutB_TV: ((4,8),8):((32,1),8)", shape=(8, 32))
    assert proof.verdict == "refuted" and "element (0, 20), nor 95 more" in proof.detail


@pytest.mark.parametrize(
    ("destination", "source", "uses"),
    [
        (operand(0, "64x64"), SHARED, "cta_ldmatrix: 8 × ldmatrix.sync.aligned.m8n8.x4.shared"),
        (operand(1, "64x64"), SHARED, "x4.trans"),
        ("tma(f16, box=(16,64), swizzle=128)", TILED_COPY, "st.shared.v4.b32"),
        (DSL_TILED_COPY, "Sw<1,4,3> o smem_ptr[16b](unset) o (_32,_16):(_16,_1)", "ldmatrix"),
        (f"TV: {CUTE_A}", "T.ComposeLayout(3, 1, 3, T.TileLayout(T.S[(16, 16):(16, 1)]))", "ldmatrix"),
        (A, lw.TensorMap(np.zeros((16, 16), np.float16), (16, 16), 32), "ldmatrix"),
        (A, MIXED, "ldmatrix"),
        (
            "!ttg.memdesc<32x16xf32, #ttg.padded_shared<[16:+8] {order = [1, 0], shape = [32, 16]}>, #smem>",
            f"{TTGIR} #mma",
            "v2.b32",
        ),
    ],
    ids=range(8),
)
def test_copies_between_them_are_proved_free_of_conflicts(destination, source, uses):
    proof = lw.prove_copy(destination, source, banks=source is not MIXED)
    assert proof and uses in str(proof), proof
    assert str(lw.show(proof))


def test_a_copy_through_an_xor_is_refuted_where_the_rows_ignore_it():
    assert lw.Layout.parse(MIXED).xor
    assert lw.prove_copy(A, MIXED, rows="lane % 16 * 16 + lane // 16 * 8").verdict == "refuted"
    assert lw.prove_layout(MIXED, equals=str(lw.Layout.parse(MIXED)), one_to_one=True, covers=256)
    assert lw.prove_layout(MIXED, equals="(16,16):(16,1)").counterexample == {"element": (1, 0)}
    assert not lw.prove_layout("(2):(1) + R(2):(0) o Xor<1,1>")


@pytest.mark.parametrize(
    "text", [operand(0, "16x16"), f"C of {ATOM}", TILED_COPY, MIXED, "T.TileLayout(T.S[8, 4])"], ids=range(5)
)
def test_each_is_drawn_in_its_own_shape(text):
    assert "elements" in str(lw.show(text)) and str(lw.Layout.parse(text)) in str(lw.show(text))


def test_banks_are_drawn_for_the_texts_own_elements():
    assert "no conflicts" in str(lw.show("tma(f32, box=(8,32), swizzle=128)", banks=True))
    assert "8-way" in str(lw.show(lw.TensorMap(np.zeros((8, 32), np.float32), (8, 32)), banks=True))
