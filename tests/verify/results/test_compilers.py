"""Kernels compiled here, by NVRTC and Triton, with the idioms that those compilers use."""

import numpy as np
import pytest

import lanewise as lw

SOURCE = r"""
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <mma.h>
using namespace nvcuda::wmma;
struct Larger { __device__ float operator()(float a, float b) const { return b > a ? b : a; } };

extern "C" __global__ void scan(const int* x, int* out) {
    using Scan = cub::BlockScan<int, 128>;
    __shared__ Scan::TempStorage room;
    Scan(room).ExclusiveSum(x[threadIdx.x], out[threadIdx.x]);
}
extern "C" __global__ void softmax(const float* x, float* out) {
    using Reduce = cub::BlockReduce<float, 128>;
    __shared__ Reduce::TempStorage room;
    __shared__ float peak, total;
    float own = threadIdx.x < 100 ? x[threadIdx.x] : __int_as_float(0xff800000);
    float found = Reduce(room).Reduce(own, Larger());
    if (threadIdx.x == 0) peak = found;
    __syncthreads();
    own = expf(own - peak), found = Reduce(room).Sum(own);
    if (threadIdx.x == 0) total = found;
    __syncthreads();
    if (threadIdx.x < 100) out[threadIdx.x] = own / total;
}
extern "C" __global__ void tf32(const float* x, float* out) {
    if (threadIdx.x >= 32) return;
    fragment<matrix_a, 16, 16, 8, precision::tf32, row_major> a;
    fragment<matrix_b, 16, 16, 8, precision::tf32, col_major> b;
    fragment<accumulator, 16, 16, 8, float> c;
    fill_fragment(c, 0.f), load_matrix_sync(a, x, 8), load_matrix_sync(b, x + 128, 8);
    for (auto& v : a.x) v = __float_to_tf32(v);
    for (auto& v : b.x) if (isfinite(v)) v = __uint_as_float(__float_as_uint(v) + 0x1000);
    mma_sync(c, a, b, c), store_matrix_sync(out, c, 16, mem_col_major);
}
template <class Element, int K> __device__ void narrow(const char* x, int* out) {
    if (threadIdx.x >= 32) return;
    fragment<matrix_a, 8, 8, K, Element, row_major> a;
    fragment<matrix_b, 8, 8, K, Element, col_major> b;
    fragment<accumulator, 8, 8, K, int> c;
    fill_fragment(c, 0), load_matrix_sync(a, x, K), load_matrix_sync(b, x + 128, K);
    if constexpr (K == 32) mma_sync(c, a, b, c); else bmma_sync(c, a, b, c);
    store_matrix_sync(out, c, 8, mem_row_major);
}
extern "C" __global__ void nibbles(const char* x, int* out) { narrow<experimental::precision::s4, 32>(x, out); }
extern "C" __global__ void bits(const char* x, int* out) { narrow<experimental::precision::b1, 128>(x, out); }
"""
NIBBLES = "v = (np.stack([x & 15, x >> 4], -1).reshape(2, 8, 32) ^ 8) - 8; out = v[0] @ v[1].T"


@pytest.fixture(scope="module")
def module():
    pytest.importorskip("cuda.bindings.nvrtc")
    return lw.compile_cuda(SOURCE, "scan").ptx


@pytest.mark.parametrize(
    ("name", "x", "out", "claim"),
    [
        ("scan", (128, "i4"), (128, "i4"), "out = x.cumsum() - x"),
        ("softmax", (100, "f4"), (100, "f4"), "out = np.exp(x) / np.exp(x).sum()"),
        ("tf32", ((2, 16, 8), "f4"), ((16, 16), "f4"), "out = x[1] @ x[0].T"),
        ("nibbles", ((2, 8, 16), "u1"), ((8, 8), "i4"), NIBBLES),
        (
            "bits",
            ((2, 8, 16), "u1"),
            ((8, 8), "i4"),
            "v = np.unpackbits(x, axis=2); out = (v[0][:, None] ^ v[1]).sum(2)",
        ),
    ],
)
def test_cuda(module, name, x, out, claim):
    buffers = {"x": np.zeros(*x), "out": np.zeros(*out)}
    launch = lw.Launch(lw.load_ptx(module, name), 1, 128, buffers.values(), fmad=True, buffers=buffers)
    assert (proof := lw.prove_result(launch, claim)), proof
    assert ("expf" in str(proof)) == (name == "softmax")
    assert lw.prove_result(launch, f"{claim}; out = out[::-1]").verdict == "refuted"


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_tritons_split_k_on_weights_of_eight_bits_with_a_fused_division(arch):
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
    globals()["tl"] = tl  # where Triton looks for it

    @triton.jit
    def product(a, w, scale, c):
        i, k = tl.arange(0, 64), 32 * tl.program_id(0) + tl.arange(0, 32)
        total = tl.dot(tl.load(a + 64 * i[:, None] + k), tl.load(w + 64 * k[:, None] + i).to(tl.float16))
        tl.atomic_add(c + 64 * i[:, None] + i, total / tl.load(scale + i) + 1)

    a, w, c = (np.zeros((64, 64), dtype) for dtype in (np.float16, np.int8, np.float32))
    launch = lw.triton_launch(product, 2, a, w, np.ones(64, np.float32), c, arch=arch)
    assert (proof := lw.prove_result(launch, "c += a @ w / scale + 2", arch=arch)), proof
    assert lw.prove_result(launch, "c = a @ w / scale + 2", arch=arch).counterexample["foreign"] == ("c[0, 0]",)


@pytest.mark.parametrize(("arch", "used"), [("sm_100", "redux.sync.max.f32"), ("sm_120", ".f32x2")])
def test_tritons_softmax_of_a_product_on_blackwell(arch, used):
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
    globals()["tl"] = tl

    @triton.jit
    def softmax(a, b, out):
        i = tl.arange(0, 16)
        at = 16 * i[:, None] + i
        scores = tl.reshape(tl.dot(tl.load(a + at), tl.load(b + at)) * 0.25 + 1, 256)
        e = tl.exp2(scores - tl.max(scores, 0))
        tl.store(out + tl.arange(0, 256), (e / tl.sum(e, 0) * 2 + 1).to(tl.float16))

    a, b, out = (np.zeros((16, 16), np.float16) for _ in range(3))
    launch = lw.triton_launch(softmax, 1, a, b, out, arch=arch, num_warps=1)
    claim = "e = np.exp2(a @ b * 0.25 + 1); out = e / e.sum() * 2 + 1"
    assert used in launch.kernel.ptx and (proof := lw.prove_result(launch, claim, arch=arch)), proof
    assert lw.prove_result(launch, claim.replace("@ b", "@ b.T"), arch=arch).verdict == "refuted"
