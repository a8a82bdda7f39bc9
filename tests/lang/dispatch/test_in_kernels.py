"""Dispatch as a kernel's author meets it."""

import numpy as np
import pytest

import lanewise as lw
from support.kernels import run

H = "(8,4,4,2):(4L,2,1L,1)"
A = "(2,8,2,4,2):(2,4L,4,1L,1)"
G = "(2,8,2,4,2):(4,4L,2,1L,1)"  # A with its two off-diagonal blocks swapped


@lw.kernel(threads=32)
def product(a: lw.f16[16, 16], b: lw.f16[16, 8], c: lw.f32[16, 8], LAYOUT: lw.const):
    a_tile, b_tile = lw.shared((16, 16), lw.f16), lw.shared((16, 8), lw.f16)
    lw.copy(a_tile, a)
    lw.copy(b_tile, b)
    lw.barrier()
    slots = lw.registers(8, lw.f16)
    right, total = lw.fragment("b", (16, 8), lw.f16), lw.fragment("c", (16, 8), lw.f32)
    total.fill(0)
    lw.copy(slots.view((16, 16), LAYOUT), a_tile, variant="warp_ldmatrix")
    lw.copy(right, b_tile, trans=True)
    lw.mma_sync(total, slots.view((16, 16), A), right, total)
    lw.copy(c, total)


def test_the_order_of_the_matrices_follows_the_layout_into_mma():
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((16, 16), (16, 8)))
    swapped = a.reshape(2, 8, 2, 8).transpose(2, 1, 0, 3).reshape(16, 16)
    for layout, left in ((A, a), (G, swapped)):
        c = np.zeros((16, 8), np.float32)
        run(product, 1, a, b, c, LAYOUT=layout)
        lw.assert_same_bits(c, lw.mma(left, b, np.zeros_like(c), arch="sm_90"))


def test_a_warpgroup_stores_words_that_are_viewed_as_bf16():
    layout = lw.Layout.parse("(4,2,4,4,8):(1L,1,1W,2,4L)")

    @lw.kernel(threads=128)
    def store(words: lw.u32[128, 4], out: lw.bf16[8, 128]):
        held, tile = lw.registers(4, lw.u32), lw.shared((8, 128), lw.bf16)
        for i in lw.unroll(range(4)):
            held[i] = words[lw.thread_id(), i]
        lw.copy(tile, held.reinterpret(lw.bf16).view((8, 128), layout))
        lw.barrier()
        lw.copy(out, tile)

    halves, out = np.arange(1024, dtype=np.uint16).reshape(128, 8), np.zeros((8, 128), lw.bf16.dtype)
    launch = run(store, 1, halves.view(np.uint32), out)
    assert "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16" in launch.kernel.ptx
    assert (out.view(np.uint16).ravel()[layout.table()] == halves).all()


def test_a_branch_on_the_lane_is_named_with_the_users_line():
    @lw.kernel(threads=32)
    def half():
        tile, held = lw.shared((8, 32), lw.bf16), lw.registers(8, lw.bf16).view((8, 32), H)
        if lw.lane_id() < 16:
            lw.copy(tile, held)

    with pytest.raises(lw.LanewiseError, match=r"(?s)warp_stmatrix.*narrow laneid.*lw\.copy\(tile, held\)"):
        half.compile()


def test_a_half_filled_register_is_no_uninitialised_read():
    @lw.kernel(threads=32)
    def odd(x: lw.f16[32, 3], out: lw.f16[32, 3]):
        held = lw.registers(3, lw.f16).view((32, 3), "(32,3):(1L,1)")
        lw.copy(held, x)
        lw.copy(out, held)

    x, out = np.arange(96, dtype=np.float16).reshape(32, 3), np.zeros((32, 3), np.float16)
    run(odd, 1, x, out, clean=True)
    assert (out == x).all()


@lw.kernel(threads=64)
def within(i: lw.i32, views: lw.const):
    tiles, swizzled = lw.shared((2, 32, 32), lw.f32), lw.shared((64, 32), lw.f32, swizzle=128)
    lw.copy(*views(tiles, swizzled, i & 1, i & 24))


@pytest.mark.parametrize(
    "views",
    [
        lambda tiles, swizzled, stage, row: (tiles[stage], tiles[stage].T),
        lambda tiles, swizzled, stage, row: (swizzled[row : row + 16], swizzled[row + 8 : row + 24]),
        lambda tiles, swizzled, stage, row: (swizzled[row : row + 32], swizzled[:32]),
        lambda tiles, swizzled, stage, row: (tiles[stage].view((16, 64))[:, :32], tiles[stage, 8:24]),
        lambda tiles, swizzled, stage, row: (tiles[0, :16].view(512), tiles[0, 8:24].view(512)),
    ],
)
def test_a_copy_between_views_that_always_overlap_is_refused(views):
    with pytest.raises(lw.LanewiseError, match="the two regions overlap"):
        within.compile(views=views)


@pytest.mark.parametrize(
    "views",
    [
        lambda tiles, swizzled, stage, row: (tiles[stage], tiles[1 - stage].T),
        lambda tiles, swizzled, stage, row: (swizzled[row : row + 16], swizzled[row + 16 : row + 32]),
        lambda tiles, swizzled, stage, row: (tiles[stage, 0::2], tiles[stage, 1::2]),
        lambda tiles, swizzled, stage, row: (tiles[stage].view((16, 64))[:, :32], tiles[stage, 1::2]),
    ],
)
def test_a_copy_between_views_that_can_be_apart_compiles(views):
    assert "st.shared" in within.compile(views=views).ptx
