"""Dense and sparse mma, and raw ldmatrix and stmatrix, from the thread level."""

import numpy as np
import pytest

import lanewise as lw
from support.kernels import ARCHITECTURES, run


def normal(shape, dtype, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("dtype", [lw.f16, lw.bf16])
@pytest.mark.parametrize("k", [16, 8])
def test_mma_on_scattered_registers_loaded_by_the_formulas_of_the_isa(k, dtype, given):
    @lw.kernel
    def dense(a: dtype[16, k], b: dtype[k, 8], c: lw.f32[16, 8], d: lw.f32[16, 8]):
        g, q = lw.lane_id() // 4, lw.lane_id() % 4
        pool, right = lw.registers(16, dtype), lw.registers(k // 4, dtype)
        left = [pool[start : start + 2] for start in (12, 2, 8, 0)][: k // 4]
        before, after = lw.registers(4, lw.f32), lw.registers(4, lw.f32)
        for i in range(k // 2):
            left[i // 2][i % 2] = a[g + 8 * (i // 2 % 2), 2 * q + i % 2 + 8 * (i // 4)]
        for i in range(k // 4):
            right[i] = b[2 * q + i % 2 + 8 * (i // 2), g]
        places = [(g + 8 * (i // 2), 2 * q + i % 2) for i in range(4)]
        for i, place in enumerate(places):
            before[i], after[i] = c[place], d[place]
        lw.mma_sync(after, left, right, before if given else None)
        for i, place in enumerate(places):
            d[place] = after[i]

    a, b, c = normal((16, k), dtype), normal((k, 8), dtype, 1), normal((16, 8), np.float32, 2)
    for arch, start in zip(ARCHITECTURES, (0, 7), strict=True):  # what d held must not matter
        d = np.full((16, 8), start, np.float32)
        launch = run(dense, 1, a, b, c, d, arch=arch, clean=True, twin=False)
        assert f"mma.sync.aligned.m16n8k{k}.row.col" in launch.kernel.ptx
        np.testing.assert_allclose(d, a.astype(np.float32) @ b.astype(np.float32) + c * given, 1e-2, 1e-2)
        lw.assert_same_bits(d, lw.mma(a, b, c if given else np.zeros_like(c), arch=arch))


@lw.kernel(threads="threads")
def product(k: lw.const, dtype: lw.const = lw.f16, lanes: lw.const = 32, threads: lw.const = 32):
    a, b, d = lw.fragment("a", (16, k), dtype), lw.fragment("b", (k, 8), dtype), lw.fragment("c", (16, 8), lw.f32)
    if lw.lane_id() < lanes:
        lw.mma_sync(d, a, b)


def test_mma_needs_its_architecture_and_all_its_lanes():
    assert "m16n8k8" in product.compile("sm_75", k=8).ptx
    assert ".target sm_100" in product.compile("sm_100a", k=16).ptx
    with pytest.raises(lw.LanewiseError, match="requires sm_80"):
        product.compile("sm_75", k=8, dtype=lw.bf16)
    with pytest.raises(lw.LanewiseError, match=r"lane 16\) never gets here"):
        product.compile(k=16, lanes=16)
    with pytest.raises(lw.LanewiseError, match="whole warps"):
        product.compile(k=16, threads=48)


def test_a_fragment_in_the_wrong_layout_is_refused_with_a_lane_that_shows_it():
    @lw.kernel
    def wrong():
        a = lw.registers((16, 16), lw.f16, "(2,8,2,4,2):(2,1L,4,8L,1)")
        lw.mma_sync(lw.registers(4, lw.f32), a, lw.registers(4, lw.f16))

    with pytest.raises(ValueError, match=r"wants element \[0, 2\] in lane 1, slot 0, .* puts it in lane 8"):
        wrong.compile()


@lw.kernel
def sparse(
    a: lw.f16[16, 16],
    words: lw.u16[16, 2],
    b: lw.f16[32, 8],
    d: lw.f16[16, 8],
    selector: lw.const,
    ordered: lw.const = False,
):
    lane = lw.lane_id()
    g, q = lane // 4, lane % 4
    left, right, total = lw.fragment("a", (16, 16), lw.f16), lw.registers(8, lw.f16), lw.fragment("c", (16, 8), lw.f16)
    lw.copy(left, a)
    for i in range(8):
        right[i] = b[8 * (i // 2) + 2 * q + i % 2, g]
    metadata = lw.u32(words[g, lane % 2]) | lw.u32(words[g + 8, lane % 2]) << 16
    total.fill(0)
    lw.barrier()
    # The lanes that the selector does not read get other positions, so that reading them would show.
    lw.mma_sparse(total, left, right, total, metadata if q // 2 == selector else 0x44444444, selector, ordered)
    lw.copy(d, total)


def test_the_sparse_example_is_exact_where_rounding_each_addition_would_not_be():
    (i, j), (k, n) = np.indices((16, 16)), np.indices((32, 8))
    a, b, d = (i + j + 1).astype(np.float16), (n - k).astype(np.float16), np.ones((16, 8), np.float16)
    run(sparse, 1, a, np.full((16, 2), 0x8888, np.uint16), b, d, 0, arch="sm_80", clean=True)
    i, n = np.indices((16, 8))
    assert (d == -2720 - 240 * i + 136 * n + 16 * i * n).all()
    assert ((a[:, :, None] * b[::2]).cumsum(axis=1, dtype=np.float16)[:, -1] != d).sum() == 8


@pytest.mark.parametrize(("selector", "ordered"), [(0, False), (1, False), (1, True)])
def test_random_metadata_picks_the_columns_that_it_names(selector, ordered):
    generator = np.random.default_rng(selector)
    keep = generator.permuted(np.tile([1, 1, 0, 0], (16, 8, 1)), axis=2).reshape(16, 32)
    dense, b = (normal((16, 32), np.float16) * keep).astype(np.float16), normal((32, 8), np.float16, 1)
    values, words = lw.sparse_compress(dense)
    d = np.zeros((16, 8), np.float16)
    launch = run(sparse, 1, values, words, b, d, selector, ordered, clean=True)
    assert ("ordered_metadata" in launch.kernel.ptx) == ordered
    np.testing.assert_allclose(d, dense.astype(np.float64) @ b, rtol=2**-11, atol=1e-5)
    lanes = np.array([lane for lane in range(32) if lane % 4 // 2 == selector])
    expected = words[lanes // 4, lanes % 2] + (words[lanes // 4 + 8, lanes % 2].astype(np.uint32) << 16)
    assert (lw.sparse_metadata(words, lw.f16, selector, ordered)[lanes] == expected).all()


@pytest.mark.parametrize(("dtype", "k", "total"), [(lw.i8, 64, lw.i32), (lw.i8, 32, lw.i32), (lw.bf16, 16, lw.f32)])
def test_the_metadata_of_the_lanes_follows_the_type_of_a(dtype, k, total):
    @lw.kernel
    def narrow(a: dtype[16, k // 2], metadata: lw.u32[32], b: dtype[k, 8], d: total[16, 8]):
        left, right, out = (
            lw.fragment("a", a.shape, dtype),
            lw.fragment("b", b.shape, dtype),
            lw.fragment("c", d.shape, total),
        )
        lw.copy(left, a)
        lw.copy(right, b)
        lw.mma_sparse(out, left, right, None, metadata[lw.lane_id()])
        lw.copy(d, out)

    generator = np.random.default_rng(0)
    keep = generator.permuted(np.tile([1, 1, 0, 0], (16, k // 4, 1)), axis=2).reshape(16, k)
    dense, b, d = (
        generator.integers(-99, 99, (16, k)) * keep,
        generator.integers(-99, 99, (k, 8)),
        np.zeros((16, 8), total),
    )
    values, words = lw.sparse_compress(dense.astype(dtype))
    run(narrow, 1, values, lw.sparse_metadata(words, dtype), b.astype(dtype), d)
    assert (d == dense @ b).all()


def test_bad_selectors_nibbles_and_matrices_are_refused():
    def words(nibble):
        return np.full((16, 2), 0x8880 + nibble, np.uint16)

    with pytest.raises(ValueError, match="selector"):
        sparse.compile(selector=2)
    with pytest.raises(lw.LanewiseError, match="requires sm_80"):
        sparse.compile("sm_75", selector=0)
    for ordered, allowed in ((False, set(range(16)) - {0, 5, 10, 15}), (True, {4, 8, 9, 12, 13, 14})):
        for nibble in range(16):
            if nibble in allowed:
                assert lw.sparse_metadata(words(nibble), lw.f16, ordered=ordered)[0] & 15 == nibble
            else:
                with pytest.raises(ValueError, match=f"is {nibble};"):
                    lw.sparse_metadata(words(nibble), lw.f16, ordered=ordered)
    with pytest.raises(ValueError, match="row 0 has more than two non-zeros in columns 0 to 3"):
        lw.sparse_compress(np.ones((16, 32), np.float16))
    a, b, d = (np.ones(shape, np.float16) for shape in ((16, 16), (32, 8), (16, 8)))
    assert lw.check(sparse.launch(1, a, words(5), b, d, 0)).findings[0].kind == "invalid-operand"


@pytest.mark.parametrize("trans", [False, True])
def test_raw_ldmatrix_and_stmatrix_take_each_lanes_row(trans):
    @lw.kernel
    def raw(x: lw.u16[32, 8], held: lw.u16[32, 8], back: lw.u16[32, 8]):
        lane, rows, fragment = lw.lane_id(), lw.shared((2, 32, 8), lw.u16), lw.registers(8, lw.u16)
        lw.copy(rows[0], x)
        lw.barrier()
        lw.ldmatrix(fragment, rows[0, lane], trans)
        lw.copy(held[lane], fragment)
        lw.stmatrix(rows[1, lane], fragment)
        lw.barrier()
        lw.copy(back, rows[1])

    x = np.arange(256, dtype=np.uint16).reshape(32, 8)
    held, back = np.zeros_like(x), np.zeros_like(x)
    run(raw, 1, x, held, back, clean=True)
    matrices = x.reshape(4, 8, 8).swapaxes(1, 2) if trans else x.reshape(4, 8, 8)
    assert (held == matrices.reshape(4, 32, 2).swapaxes(0, 1).reshape(32, 8)).all()
    assert (back == matrices.reshape(32, 8)).all()
