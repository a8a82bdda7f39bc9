"""Layouts as printed by Triton 3.6, CUTLASS's CuTe, CuTe DSL 4.9 and TVM 0.27, with the values that those give."""

import random

import numpy as np
import pytest

import lanewise as lw
from lanewise.specs.layouts.linear import Xor, independent
from support.printed_layouts import ATOM, DSL_TILED_COPY, DSL_TILED_MMA, TILED_COPY, TTGIR, VOLTA_MMA, tiled_mma

A = "(2,8,2,4,2):(2,4L,4,1L,1)"
HOPPER = "Swizzle<3,3,3> o (8,64):(64,1)"


def same(first, second, shape=None):
    return np.array_equal(lw.Layout.parse(first, shape).table(), lw.Layout.parse(second, shape).table())


@pytest.mark.parametrize(
    "text",
    [
        "tensor<16x16xf16, #ttg.dot_op<{opIdx = 0, parent = #ttg.nvidia_mma<{versionMajor = 2, versionMinor = 0, "
        "warpsPerCTA = [1, 1], instrShape = [16, 8]}>, kWidth = 2}>>",
        "#linear = #ttg.linear<{register = [[0, 1], [8, 0], [0, 8]], lane = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], "
        "warp = [], block = []}>",
        "LayoutA_TV: ((_4,_8),(_2,_2,_2)):((_32,_1),(_16,_8,_128))",
        "TV Layout A: ((4,8),(2,2,2)):((32,1),(16,8,128))",
        "((16, 16), ((4,8),(2,2,2)):((32,1),(16,8,128)))",
        f"A of {ATOM}",
        "T.TileLayout(T.S[(2, 8, 2, 4, 2):(2, 4 @ Axis.laneid, 4, 1 @ Axis.laneid, 1)])",
        "S[(2, 8, 2, 4, 2) : (2, 4@laneid, 4, 1@laneid, 1)]",
    ],
)
def test_each_compilers_operand_a_is_the_hardwares(text):
    assert same(text, A, (16, 16))


@pytest.mark.parametrize(
    "text",
    [
        "!ttg.memdesc<8x64xf16, #ttg.swizzled_shared<{vec = 8, perPhase = 1, maxPhase = 8, order = [1, 0]}>, #smem>",
        "#shared = #ttg.nvmma_shared<{swizzlingByteWidth = 128, transposed = false, elementBitWidth = 16}>",
        "#triton_gpu.shared<{vec = 8, perPhase = 1, maxPhase = 8, order = [1, 0], hasLeadingOffset = false}>",
        "Sw<3,4,3> o smem_ptr[16b](unset) o (_8,_64):(_64,_1)",
        "Sw<3,4,3>_smem_ptr[16b](0x400) o (_8,_64):(_64,_1)",
        "smem_ptr[16b](0x400) o Sw<3,3,3> o _0 o (_8,_64):(_64,_1)",
        "tensor<ptr<f16, smem, align<1024>, S<3,4,3>> o (8,64):(64,1)>",
        "T.ComposeLayout(3, 3, 3, T.TileLayout(T.S[(8, 64):(64, 1)]))",
        "T.ComposeLayout(T.SwizzleLayout(3, 3, 3, swizzle_inner=True), T.TileLayout(T.S[8, 64]))",
        "tma(f16, box=(8,64), swizzle=128)",
    ],
)
def test_each_compilers_128_byte_swizzle_is_the_hardwares(text):
    assert same(text, HOPPER, (8, 64))


def test_text_without_a_label_or_a_pointer_keeps_its_meaning():
    assert lw.Layout.parse("S<3,4,3> o 0 o (8,64):(64,1)").swizzle == lw.Swizzle(3, 4, 3)
    assert lw.Layout.parse("((4,8),(2,2,2)):((32,1),(16,8,128))", (16, 16)).axes == ("m",)


def test_a_swizzle_of_addresses_starts_where_its_pointer_does():
    assert lw.Layout.parse("Sw<3,4,3>_smem_ptr[16b](0x480) o (_8,_64):(_64,_1)")(0)["m"] == 64 ^ 8
    assert lw.Layout.parse("Sw<3,4,3> o smem_ptr[1b](unset) o (_8,_1024):(_1024,_1)").swizzle == lw.Swizzle(3, 7, 3)


# Each with what get_layoutA_TV and its kin print for it. That for C runs off the tile in the threads along K, which
# partition_C gives the same elements; their stride is 0 here.
@pytest.mark.parametrize(
    ("text", "shape", "expected"),
    [
        (f"A of {DSL_TILED_MMA}", (32, 16), "((4,8,2,2),((2,2,2),(1,1))):((64,1,16,0),((32,8,256),(0,0)))"),
        (f"B of {DSL_TILED_MMA}", (32, 16), "((4,8,2,2),((2,2),(2,1))):((64,1,0,16),((32,256),(8,0)))"),
        (f"C of {DSL_TILED_MMA}", (32, 32), "((4,8,2,2),((2,2),(1,2))):((64,1,16,512),((32,8),(0,256)))"),
        (
            f"A of {tiled_mma()}",
            (64, 64),
            "(((4,8),2,2,2),((2,2,2),(2,2))):(((128,1),0,16,1024),((64,8,512),(32,2048)))",
        ),
        (f"B of {tiled_mma()}", (32, 64), "(((4,8),2,2,2),((2,2),(2,2))):(((64,1),16,0,512),((32,256),(8,1024)))"),
        (f"C of {tiled_mma()}", (64, 32), "(((4,8),2,2,2),((2,2),(2,2))):(((128,1),1024,16,0),((64,8),(32,512)))"),
        (f"A of {VOLTA_MMA}", (16, 4), "((4,2,2,2),(4,(1,1))):((16,0,8,4),(1,(0,0)))"),
        (f"C of {VOLTA_MMA}", (16, 16), "(((2,2),2,2,2),((2,2,2),(1,1))):(((1,32),128,8,4),((16,2,64),(0,0)))"),
        (TILED_COPY, (16, 64), "((8,16),8):((128,1),16)"),
        (DSL_TILED_COPY, (32, 16), "((4,8,2,2),((2,2,2),(1,1))):((64,1,16,0),((32,8,256),(0,0)))"),
    ],
    ids=range(10),
)
def test_a_tiled_mma_or_copy_holds_what_cute_says(text, shape, expected):
    cute = lw.Layout.parse(expected)
    ours = lw.Layout.parse(text).table()
    column_major = cute.holders()[1].reshape(ours.shape)
    assert np.array_equal(ours, np.ravel_multi_index(np.unravel_index(column_major, shape, order="F"), shape))


def test_a_tiled_copy_repeats_over_a_larger_shape_with_the_rows_first():
    table = lw.Layout.parse(TILED_COPY, (32, 128)).table()
    assert table[9, ::8].tolist() == [128 + 8, 17 * 128 + 8, 128 + 72, 17 * 128 + 72]


def test_a_thread_value_layout_need_not_be_of_powers_of_two():
    layout = lw.Layout.parse("LayoutC_TV: ((4,8,4),(2,2,3)):((128,1,16),(64,8,512))", (64, 24))
    assert layout.holder(25 * 24 + 19) == (32 + 4 + 1, 2 * 4 + 2 + 1)


def test_tvms_replicas_offsets_axes_and_swizzles():
    text = "T.TileLayout(T.S[(2, 8, 2, 4, 2):(2, 4 @ Axis.laneid, 4, 1 @ Axis.laneid, 1)] + T.R[2:1 @ Axis.warpid] + (3 + 1 @ Axis.warpid))"  # noqa: E501
    assert lw.Layout.parse(text)(37) == {"warpid": 1, "laneid": 10, "m": 4}
    assert lw.Layout.parse("T.TileLayout(T.S[128:1 @ Axis.tx] + T.R[(2, 2):(1 @ Axis.wgid, 4)])").holder(5, 3) == (
        133,
        4,
    )
    assert str(lw.Layout.parse("T.TileLayout(T.S[(8, 64):(n, 1)] + n * 16)")) == "(8,64):(n,1) + (n * 16)"
    outer = lw.Layout.parse("T.ComposeLayout(3, 2, 3, T.TileLayout(T.S[512:1]), swizzle_inner=False)")
    assert outer(np.arange(0, 80, 8))["m"].tolist() == [0, 72, 144, 216, 32, 104, 176, 248, 64, 8]
    bare = lw.Layout.parse("T.ComposeLayout(3, 3, 3, T.TileLayout(T.S[512:1]))", (32, 64))
    assert bare(np.array([64, 576, 1100]))["m"].tolist() == [72, 584, 1092]


def test_ttgirs_aliases_stages_and_padding():
    assert lw.Layout.parse(f"{TTGIR}\ntensor<64xf32, #ttg.slice<{{dim = 1, parent = #mma}}>>").copies == 8
    staged = lw.Layout.parse(f"{TTGIR}\n!ttg.memdesc<3x8x64xf16, #shared, #smem, mutable>")
    assert staged == lw.Layout.parse("Swizzle<3,3,3> o (1536):(1)")
    assert same(f"{TTGIR}\n!ttg.memdesc<8x64xf16, #shared, #smem, mutable, 3x8x64>", HOPPER)
    padded = lw.Layout.parse("#ttg.padded_shared<[2:+1, 4:+2] {order = [0], shape = [8]}>")
    assert padded.holders()[1].ravel().tolist() == [0, 1, 3, 4, 8, 9, 11, 12]
    permuted = lw.Layout.parse("#ttg.padded_shared<[2:+2] {offset = [[2], [1]], block = []}>")
    assert permuted.table().tolist() == [[0, 2, -1, -1, 1, 3]]


def test_an_xor_composes_inverts_and_transposes():
    rng = random.Random(0)
    for _ in range(30):
        images = tuple(rng.randrange(64) for _ in range(6))
        if len(independent(images)) < 6:
            with pytest.raises(lw.LanewiseError, match="no inverse"):
                Xor(images).inverse()
            continue
        assert Xor(images).inverse().after(Xor(images)).images == (1, 2, 4, 8, 16, 32)
        layout = lw.Layout.linear(64, [("m", 1 << bit, image) for bit, image in enumerate(images)])
        assert (layout.table()[0] == Xor(images)(np.arange(64))).all() and lw.Layout.parse(str(layout)) == layout
        flipped = lw.Layout.parse(f"transpose of {layout}", (16, 4))
        assert (flipped.holders()[1].reshape(16, 4) == layout.holders()[1].reshape(4, 16).T).all()


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (f"{TTGIR}\n#mma", "needs a shape"),
        ("tensor<16x8xf32, #mma>", "#mma is not defined"),
        ("#a = #ttg.slice<{dim = 0, parent = #a}> tensor<8xf32, #a>", "nest"),
        (f"{TTGIR}\ntensor<24x8xf32, #mma>", "powers of two"),
        (f"{TTGIR}\n!ttg.memdesc<8x32xf16, #shared, #smem, mutable, 8x64>", "does not say where"),
        ("tensor<64x64xf32, #ttg.amd_mfma<{version = 3}>>", "amd_mfma is not read"),
        (f"{TTGIR.replace('instrShape', 'turned = true, instrShape')}\ntensor<16x8xf32, #mma>", "no field turned"),
        (f"{TTGIR.replace('instrShape', 'CGALayout = [[1, 0]], instrShape')}\ntensor<16x8xf32, #mma>", "cluster"),
        ("#ttg.shared_linear<{offset = [[1], [1], [4]]}, alignment = 16>", "not each of 8"),
        (ATOM, "`A of`"),
        ("LayoutA_TV: ((4,8),(2,2,2)):((32,1),(16,8,128))", "M × K"),
        ("Tiler_MN: (4,4) TV: (4,4):(1,5)", "outside a tile"),
        ("Tiler_MN: (2,2) TV: (3,2):(1,1)", "no layout describes it"),
        ("Sw<3,4,3> o smem_ptr[16b](unset) o Sw<1,1,1> o 8:1", "two swizzles"),
        ("T.TileLayout(T.S[128:1 @ Axis.TLane])", "TLane is not read"),
        ("tma(f16, box=(8,128), swizzle=128)", "no wider than its swizzle"),
        ("(4):(1) o Xor<1,1>", "no inverse"),
        ("(4):(k) o Xor<1,3>", "no unknowns"),
    ],
    ids=lambda value: value[-24:],
)
def test_what_cannot_be_read_is_refused_by_name(text, says):
    with pytest.raises(lw.LanewiseError, match=says):
        lw.Layout.parse(text)
