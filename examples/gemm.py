"""A GEMM by four warps: double-buffered cp.async into swizzled shared memory, and a proved copy for every fragment."""

import numpy as np

import lanewise as lw

BLOCK, STEP = 64, 32  # each CTA computes BLOCK × BLOCK of c, STEP columns of a at a time
WARP = BLOCK // 2  # the warps form a 2 × 2 grid


@lw.kernel(threads=128)
def gemm(a: lw.f16["M", "K"], b: lw.f16["K", "N"], c: lw.f32["M", "N"]):
    assert c.shape[0] % BLOCK == c.shape[1] % BLOCK == a.shape[1] % STEP == 0
    steps = a.shape[1] // STEP
    top, left = lw.cta_id(0) * BLOCK, lw.cta_id(1) * BLOCK
    row, column = lw.warp_id() // 2 * WARP, lw.warp_id() % 2 * WARP

    a_tiles = lw.shared((2, BLOCK, STEP), lw.f16, swizzle=64)
    b_tiles = lw.shared((2, STEP, BLOCK), lw.f16, swizzle=128)
    a_part = lw.fragment("a", (WARP, STEP), lw.f16)
    b_part = lw.fragment("b", (STEP, WARP), lw.f16)
    total = lw.fragment("c", (WARP, WARP), lw.f32)
    total.fill(0)

    def fetch(step):
        k = step * STEP
        lw.copy(a_tiles[step % 2], a[top : top + BLOCK, k : k + STEP], asynchronous=True)
        lw.copy(b_tiles[step % 2], b[k : k + STEP, left : left + BLOCK], asynchronous=True)
        lw.cp_async_commit()

    fetch(0)
    for step in range(steps):
        lw.cp_async_wait()
        lw.barrier()  # this step's tiles have arrived, and every warp is done with the other two
        if step + 1 < steps:
            fetch(step + 1)
        lw.copy(a_part, a_tiles[step % 2, row : row + WARP, :])
        lw.copy(b_part, b_tiles[step % 2, :, column : column + WARP])
        lw.mma_sync(total, a_part, b_part, total)

    lw.copy(c[top + row : top + row + WARP, left + column : left + column + WARP], total)


def main(arch="sm_90", m=128, n=64, k=160):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n)))
    c = np.zeros((m, n), np.float32)
    launch = gemm.launch((m // BLOCK, n // BLOCK), a, b, c, arch=arch)
    lw.simulate(launch, arch)
    lw.assert_same_bits(c, lw.mma(a, b, np.zeros_like(c), arch=arch))
    print(gemm.build(arch, M=m, N=n, K=k).explain())
    print(f"{m} × {n} × {k} on {arch}: every bit equals lw.mma")


if __name__ == "__main__":
    main()
