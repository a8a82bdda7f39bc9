"""mma and matmul of tiles, in every type."""

import itertools

import numpy as np
import pytest

import lanewise as lw
import lanewise.tile as lt
from support.kernels import ARCHITECTURES, run

FP8 = [lw.e4m3, lw.e5m2]
TOLERANCE = {lw.f16: 1e-3, lw.bf16: 1e-2, lw.f32: 1e-5, lw.f64: 1e-6, lw.tf32: 1e-3, lw.e4m3: 1e-2, lw.e5m2: 1e-1}


def whole(array, shape):
    return lt.load(array, (0,) * len(shape), shape)


@lt.kernel
def mma(x, y, acc, shapes: lt.const, convert: lt.const = None):
    left, right, total = whole(x, shapes[0]), whole(y, shapes[1]), whole(acc, shapes[2])
    if convert:
        left, right = left.astype(convert), right.astype(convert)
    lt.store(acc, (0,) * acc.ndim, lt.mma(left, right, total))


@lt.kernel
def matmul(x, y, out, shapes: lt.const):
    lt.store(out, (0,) * out.ndim, whole(x, shapes[0]) @ whole(y, shapes[1]))


def data(shape, dtype, seed, low=0):
    generator = np.random.default_rng(seed)
    return (generator.standard_normal(shape) if dtype.is_float else generator.integers(low, 32, shape)).astype(dtype)


def exact(x, y):
    return x.astype(np.float64) @ y.astype(np.float64)


def fma_chain(x, y, acc):
    """A product of two f32 is exact in f64; rounding the sum twice differs from once in about one case of 2**29."""
    for k in range(x.shape[-1]):
        acc = (x[..., k, None].astype(np.float64) * y[..., k, None, :] + acc).astype(np.float32)
    return acc


def to_tf32(x):
    fraction, exponent = np.frexp(x.astype(np.float64))
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11).astype(np.float32)


def assert_close(actual, x, y, start, dtype, accumulator):
    """An f16 accumulator rounds after each instruction, by up to half a unit of the largest partial sum."""
    expected, tolerance = exact(x, y) + start, TOLERANCE.get(dtype, 0)
    rounding = 2**-10 * (exact(abs(x), abs(y)) + start) if accumulator is lw.f16 else 0
    assert (abs(actual.astype(np.float64) - expected) <= tolerance * (1 + abs(expected)) + rounding).all()


MMA_CASES = [
    *(
        ((2, 8, 16), t, t, acc)
        for t, acc in [(lw.bf16, lw.f32), (lw.f16, lw.f16), (lw.f16, lw.f32), (lw.f32,) * 2, (lw.f64,) * 2]
    ),
    *(((16, 16, 16), t, t, acc) for t in FP8 for acc in (lw.f16, lw.f32)),
    ((8, 2, 4), lw.tf32, lw.tf32, lw.f32),
    *(((2, 2, 1), x, y, lw.i32) for x, y in [(lw.i8, lw.i8), (lw.u8, lw.u8), (lw.i8, lw.u8)]),
    *(((32, 32, 64), t, t, acc) for t, acc in [(lw.i8, lw.i32), (lw.tf32, lw.f32), (lw.f64, lw.f64), (lw.f32, lw.f32)]),
]


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(("mnk", "left", "right", "accumulator"), MMA_CASES, ids=str)
def test_mma_gives_the_bits_of_the_tensor_cores(mnk, left, right, accumulator, arch):
    m, n, k = mnk
    x, y = data((m, k), left, 0, low=-32 * left.is_signed), data((k, n), right, 1, low=-32 * right.is_signed)
    y = y.T.copy().T if left in FP8 else y
    acc = np.ones((m, n), accumulator)
    arguments = x, y, acc, (x.shape, y.shape, acc.shape), lw.tf32 if left is lw.tf32 else None
    if left in FP8 and arch == "sm_80":
        with pytest.raises(lt.TileUnsupportedFeatureError, match="is not supported on sm_80"):
            mma.launch(1, *arguments, arch=arch)
        return
    launch = run(mma, 1, *arguments, arch=arch, clean=True, twin=False)
    assert ("mma.sync" in launch.kernel.ptx) == (left is not lw.f32)
    x, y = (to_tf32(x), to_tf32(y)) if left is lw.tf32 else (x, y)
    ones = np.ones_like(acc)
    lw.assert_same_bits(acc, fma_chain(x, y, ones) if left is lw.f32 else lw.mma(x, y, ones, arch=arch))
    assert_close(acc, x, y, 1, left, accumulator)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("dtype", [lw.f32, lw.f16])
def test_mma_broadcasts_over_the_batch(dtype, arch):
    x, y, acc = data((4, 16), dtype, 0), data((2, 16, 8), dtype, 1), np.ones((2, 4, 8), np.float32)
    run(mma, 1, x, y, acc, (x.shape, y.shape, acc.shape), arch=arch, clean=True, twin=False)
    assert_close(acc, x, y, 1, lw.f32, lw.f32)


@pytest.mark.parametrize(
    ("left", "right"), list(itertools.product([lw.bf16, lw.f16, lw.f32, lw.f64], repeat=2)), ids=str
)
def test_matmul_promotes_its_operands(left, right):
    x, y = data((2, 16), left, 0), data((16, 8), right, 1)
    dtype = max(left, right, key=lambda t: t.bits)
    for arch in ARCHITECTURES:
        out = np.zeros((2, 8), dtype)
        if {left, right} == {lw.f16, lw.bf16}:
            with pytest.raises(lt.TileTypeError, match=f"Implicit promotion of {left} and {right} is not supported"):
                matmul.launch(1, x, y, out, (x.shape, y.shape), arch=arch)
            continue
        run(matmul, 1, x, y, out, (x.shape, y.shape), arch=arch, twin=False)
        operands = x.astype(dtype), y.astype(dtype), np.zeros((2, 8), lw.f32 if dtype is lw.bf16 else dtype)
        lw.assert_same_bits(
            out, (fma_chain(*operands) if dtype is lw.f32 else lw.mma(*operands, arch=arch)).astype(dtype)
        )
        assert_close(out, x, y, 0, dtype, dtype)


@pytest.mark.parametrize("dtype", FP8)
def test_matmul_of_fp8_rounds_to_f16_once(dtype):
    x, y, out = data((64, 16), dtype, 0), data((64, 16), dtype, 1).T, np.zeros((64, 64), dtype)
    run(matmul, 1, x, y, out, (x.shape, y.shape))
    lw.assert_same_bits(out, lw.mma(x, y, np.zeros((64, 64), lw.f32), arch="sm_90").astype(lw.f16).astype(dtype))
    expected = exact(x, y).astype(np.float16).astype(dtype).astype(np.float64)
    np.testing.assert_allclose(out.astype(np.float64), expected, TOLERANCE[dtype], TOLERANCE[dtype])


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(("dtype", "low"), [(lw.u8, 0), (lw.i8, 0), (lw.i8, -128)])
def test_matmul_of_bytes_wraps(dtype, low, arch):
    x, y, out = data((16, 16), dtype, 0, low), data((16, 16), dtype, 1, low), np.zeros((16, 16), dtype)
    run(matmul, 1, x, y, out, (x.shape, y.shape), arch=arch, twin=False)
    assert (out == x @ y).all()


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("ranks", [(1, 1), (1, 2), (1, 3), (2, 2), (2, 3), (2, 1), (3, 3)], ids=str)
def test_matmul_takes_vectors_and_batches(ranks, arch):
    x, y = data((2, 4, 16)[-ranks[0] :], lw.f32, 0), data([(16,), (16, 8), (2, 16, 8)][ranks[1] - 1], lw.f32, 1)
    out = np.zeros((x @ y).shape or 1, np.float32)
    run(matmul, 1, x, y, out, (x.shape, y.shape), arch=arch, twin=False)
    assert_close(out, x, y, 0, lw.f32, lw.f32)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(
    ("kernel", "dtypes", "message"),
    [
        (mma, (lw.f16, lw.bf16, lw.f32), "x and y must have the same dtype"),
        (mma, (lw.i16, lw.i16, lw.f32), "Unsupported input dtype"),
        (mma, (lw.bf16, lw.bf16, lw.f16), "Unsupported acc dtype"),
        (matmul, (lw.f16, lw.bf16, lw.f32), "Implicit promotion of float16 and bfloat16 is not supported"),
        (matmul, (lw.e4m3, lw.f16, lw.f16), "Implicit promotion of float8_e4m3fn and float16 is not supported"),
        (matmul, (lw.u8, lw.i8, lw.i32), "Implicit promotion of uint8 and int8 is not supported"),
        (matmul, (lw.i32,) * 3, "Unsupported input dtype"),
        (matmul, (lw.i16,) * 3, "Unsupported input dtype"),
    ],
)
def test_products_of_the_wrong_types_are_refused(kernel, dtypes, message, arch):
    with pytest.raises(lt.TileTypeError, match=f"(?s){message}.*lt.store"):
        kernel.build(*(np.zeros((2, 2), dtype) for dtype in dtypes), [(2, 2)] * 3, arch=arch)


@pytest.mark.parametrize(
    ("kernel", "shapes"),
    [(matmul, [(2, 4), (8, 2), (2, 2)]), (matmul, [(2, 2, 4), (4, 4, 2), (4, 2, 2)]), (mma, [(2, 4), (4, 2), (1, 2)])],
)
def test_products_of_the_wrong_shapes_are_refused(kernel, shapes):
    with pytest.raises(lt.TileTypeError, match="Incompatible shapes"):
        kernel.build(*(np.zeros(shape, np.float32) for shape in shapes), shapes)


def blocked(a, b, c, first, T: lt.const):
    acc = lt.zeros((T, T))
    for k in range(first, lt.num_tiles(a, 1, (T, T))):
        if k == 5:
            break
        acc = lt.mma(lt.load(a, (lt.bid(0), k), (T, T), 0), lt.load(b, (k, lt.bid(1)), (T, T), 0), acc)
    lt.store(c, (lt.bid(0), lt.bid(1)), acc)


@pytest.mark.parametrize(
    ("k", "pitch", "transposed", "warps", "stages"),
    [(8, 8, False, 4, 3), (101, 104, False, 1, 2), (70, 70, True, 8, 4), (67, 67, False, 2, 3), (230, 232, True, 4, 1)],
)
def test_a_loop_of_products_is_right_for_any_edge_alignment_and_depth_of_pipeline(k, pitch, transposed, warps, stages):
    a, b = data((40, pitch), lw.f16, 0)[:, :k], data((24, pitch), lw.f16, 1)[:, :k].T
    b, c, first = b if transposed else b.copy(), np.zeros((40, 24), np.float32), int(k > 100)
    run(lt.kernel(blocked, warps=warps, stages=stages), (2, 1), a, b, c, first, 32, clean=True)
    lw.assert_same_bits(c, lw.mma(a[:, 32 * first : 160], b[32 * first : 160], np.zeros_like(c), arch="sm_90"))


def test_a_persistent_kernel_restarts_its_pipeline_for_each_tile():
    @lt.kernel
    def persistent(a, b, c):
        for t in range(lt.bid(0), 4, lt.num_blocks(0)):
            acc = lt.zeros((32, 32))
            for k in range(lt.num_tiles(a, 1, (32, 16))):
                acc = lt.mma(lt.load(a, (t // 2, k), (32, 16)), lt.load(b, (k, t % 2), (16, 32)), acc)
            lt.store(c, (t // 2, t % 2), acc.astype(lw.f16))

    a, b, c = data((64, 48), lw.f16, 0), data((48, 64), lw.f16, 1), np.zeros((64, 64), np.float16)
    run(persistent, 3, a, b, c, clean=True, twin=False)
    lw.assert_same_bits(c, lw.mma(a, b, np.zeros((64, 64), np.float32), arch="sm_90").astype(np.float16))


def test_a_loop_that_stores_what_it_loads_next_is_not_prefetched():
    @lt.kernel
    def powers(chain, factor):
        for k in range(chain.shape[0] // 16 - 1):
            lt.store(chain, (k + 1, 0), lt.load(chain, (k, 0), (16, 16)) @ whole(factor, (16, 16)))

    chain, factor = data((64, 16), lw.f16, 0), data((16, 16), lw.f16, 1)
    expected = chain[:16].copy()
    run(powers, 1, chain, factor, clean=True)
    for _ in range(3):
        expected = lw.mma(expected, factor, np.zeros_like(factor), arch="sm_90")
    lw.assert_same_bits(chain[48:], expected)


def test_a_load_stays_behind_the_atomic_that_waits_for_its_data():
    @lt.kernel
    def relay(source, passed, flags, factor, out, n):
        zero = lt.zeros((1,), lw.i32)
        if lt.bid(0) == 1:
            for i in range(n):
                while lt.atomic("add", flags, (zero + n + i,), zero) == 0:
                    pass
                lt.store(passed, (i, 0), lt.load(source, (i, 0), (64, 16)))
                lt.atomic("exchange", flags, (zero + i,), zero + 1)
        else:
            acc, y = lt.zeros((64, 16)), whole(factor, (16, 16))
            for i in range(n):
                lt.atomic("exchange", flags, (zero + n + i,), zero + 1)
                while lt.atomic("add", flags, (zero + i,), zero) == 0:
                    pass
                acc = lt.mma(lt.load(passed, (i, 0), (64, 16)), y, acc)
            lt.store(out, (0, 0), acc)

    source, factor, out = data((192, 16), lw.f16, 0), data((16, 16), lw.f16, 1), np.zeros((64, 16), np.float32)
    launch = run(relay, 2, source, np.zeros_like(source), np.zeros(6, np.int32), factor, out, 3)
    lw.assert_same_bits(out, lw.mma(np.hstack(np.split(source, 3)), np.vstack([factor] * 3), 0 * out, arch="sm_90"))
    launch.buffers["flags"][:] = 0
    assert lw.check(launch, schedules=0).clean


def test_explain_gives_each_tiles_layout_and_each_copys_instructions():
    a = np.zeros((64, 64), np.float16)
    program = lt.kernel(blocked).build(a, a, np.zeros((64, 64), np.float32), 0, 32)
    for part in (
        "acc = lt.mma(",
        "acc: float32[32, 32] in (",
        "2 iterations ahead: 1 × cp.async",
        "proved, 2 × ldmatrix",
    ):
        assert part in program.explain()
    assert all(attempt.proof and attempt.conflicts() for _, attempt in program.copies)
