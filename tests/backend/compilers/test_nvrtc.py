import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.errors import MissingToolError
from lanewise.ptx.ir import Instruction

SUM = """#include <cstdint>
#include <cub/block/block_reduce.cuh>
template <typename T, int N> __global__ void total(const T* x, T* out) {
    __shared__ typename cub::BlockReduce<T, N>::TempStorage storage;
    T sum = cub::BlockReduce<T, N>(storage).Sum(x[threadIdx.x]);
    if (threadIdx.x == 0) *out = sum;
}
"""

HALVES = """#include <cuda_fp16.h>
#include <mma.h>
#include <math.h>
#include <stdio.h>
#include "factor.cuh"
__global__ void scale(__half* x, __half bias) { x[threadIdx.x] = __hfma(x[threadIdx.x], FACTOR, bias); }
"""


@pytest.fixture(autouse=True, scope="module")
def needs_nvrtc():
    try:
        lw.compile_cuda("__global__ void k() {}")
    except MissingToolError as error:
        pytest.skip(str(error))


def test_a_template_with_cub_runs_and_its_places_are_the_users():
    kernel = lw.compile_cuda(SUM, "total<int32_t, 64>", "sm_80")
    x, out = np.arange(64, dtype=np.int32), np.zeros(1, np.int32)
    lw.simulate(lw.Launch(kernel, 1, 64, [x, out]))
    assert out[0] == x.sum()
    barrier = next(s for s in kernel.function.body if isinstance(s, Instruction) and s.opcode == "bar")
    assert kernel.describe(barrier).startswith("kernel.cu:5 `T sum = cub::")


def test_a_file_finds_its_neighbours_and_the_toolkits_headers(tmp_path):
    (tmp_path / "factor.cuh").write_text("#define FACTOR __float2half(TWO)\n")
    (tmp_path / "scale.cu").write_bytes(b"\xef\xbb\xbf" + HALVES.replace("\n", "\r\n").encode())
    kernel = lw.compile_cuda(tmp_path / "scale.cu", options=["-DTWO=2.0f"])
    x = np.arange(32, dtype=np.float16)
    lw.simulate(lw.Launch(kernel, 1, 32, [x, np.float16(0.5)]))
    lw.assert_same_bits(x, np.arange(32, dtype=np.float16) * 2 + 0.5)


def test_errors_name_the_line_or_the_entry():
    with pytest.raises(lw.LanewiseError, match=r'kernel\.cu\(2\).*"y" is undefined'):
        lw.compile_cuda("__global__ void k(int* x) {\n*x = y; }")
    with pytest.raises(lw.LanewiseError, match="no one kernel named 'other'"):
        lw.compile_cuda("__global__ void k() {}", "other")
