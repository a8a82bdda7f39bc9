"""A 2:4 sparse product: compress a on the host, then one mma.sp of m16n8k32 in float16."""

import numpy as np

import lanewise as lw


@lw.kernel(threads=32)
def sparse_mma(a: lw.f16[16, 16], metadata: lw.u32[32], b: lw.f16[8, 32], c: lw.f16[16, 8]):
    staged = lw.shared((8, 32), lw.f16, swizzle=64)
    lw.copy(staged, b)
    lw.barrier()
    left, total = lw.fragment("a", (16, 16), lw.f16), lw.fragment("c", (16, 8), lw.f16)
    right = lw.fragment("b", (32, 8), lw.f16)
    lw.copy(left, a)
    lw.copy(right, staged.T)
    lw.mma_sparse(total, left, right, None, metadata[lw.lane_id()], selector=0)
    lw.copy(c, total)


def main(arch="sm_90"):
    i, j = np.indices((16, 16))
    dense = np.zeros((16, 32), np.float16)
    dense[:, ::2] = i + j + 1
    values, metadata = lw.sparse_compress(dense)
    n, k = np.indices((8, 32))
    b, c = (n - k).astype(np.float16), np.zeros((16, 8), np.float16)
    lw.simulate(sparse_mma.launch(1, values, lw.sparse_metadata(metadata), b, c, arch=arch), arch)

    assert (values == i + j + 1).all() and (metadata == 0x8888).all() and (b == n - k).all()
    i, n = np.indices((16, 8))
    assert (c == -2720 - 240 * i + 136 * n + 16 * i * n).all()
    print(c.astype(int))


if __name__ == "__main__":
    main()
