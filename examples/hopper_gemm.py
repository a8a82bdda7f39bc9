"""A warp-specialised GEMM for sm_90: one thread feeds a ring of buffers by TMA, and two warpgroups run wgmma."""

# ruff: noqa: F821 (it takes the quoted extents for names of types)

import numpy as np

import lanewise as lw

ROWS, COLUMNS, STEP = 128, 256, 64  # a CTA computes tiles of ROWS × COLUMNS of c, STEP columns of a at a time
STAGES = 4
BAND = 16  # tiles are taken down bands of this many rows, so that CTAs find each other's operands in the L2 cache
PIECE = 128  # the columns of c that go through shared memory at once


@lw.kernel(threads=384)
def gemm(a: lw.f16["M", "K"], b: lw.f16["K", "N"], c: lw.f16["M", "N"], M: lw.i32, N: lw.i32, K: lw.i32):
    a_tiles = lw.shared((STAGES, ROWS, STEP), lw.f16, swizzle=128)
    b_tiles = lw.shared((STAGES, STEP, COLUMNS), lw.f16, swizzle=128)
    c_tiles = lw.shared((2, 64, PIECE), lw.f16, swizzle=128)
    full, empty = lw.mbarrier(1, STAGES), lw.mbarrier(8, STAGES)  # one arrival by the producer, and one by each warp
    down, across, steps = lw.cdiv(M, ROWS), lw.cdiv(N, COLUMNS), lw.cdiv(K, STEP)

    def corner(tile):
        first, rest = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = min(down - first, BAND)
        return (first + rest % height) * ROWS, rest // height * COLUMNS

    turn = lw.u32(0)  # counts the steps of all tiles: it goes round the ring, and each round is one phase
    if lw.warpgroup_id() == 2:
        lw.setmaxnreg(40)
        if lw.warp_in_warpgroup() == 0 and lw.elect():
            for tile in range(lw.cta_id(), down * across, lw.cta_count()):
                top, left = corner(tile)
                for step in range(steps):
                    stage, k = turn % STAGES, step * STEP
                    empty[stage].wait(turn // STAGES - 1)
                    full[stage].arrive(expect=a_tiles[stage].nbytes + b_tiles[stage].nbytes)
                    lw.copy(a_tiles[stage], a[top : top + ROWS, k : k + STEP], mbarrier=full[stage])
                    lw.copy(b_tiles[stage], b[k : k + STEP, left : left + COLUMNS], mbarrier=full[stage])
                    turn += 1
        return

    lw.setmaxnreg(232)
    row, staged = lw.warpgroup_id() * 64, c_tiles[lw.warpgroup_id()]
    total = lw.fragment("c", (64, COLUMNS), lw.f32, scope="warpgroup")
    rounded = lw.fragment("c", (64, COLUMNS), lw.f16, scope="warpgroup")
    for tile in range(lw.cta_id(), down * across, lw.cta_count()):
        for step in range(steps):
            stage = turn % STAGES
            full[stage].wait(turn // STAGES)
            lw.wgmma(total, a_tiles[stage, row : row + 64], b_tiles[stage], accumulate=step > 0)
            lw.wgmma_wait(1)  # the step before this one has read its buffers
            if step > 0 and lw.lane_id() == 0:
                empty[(turn - 1) % STAGES].arrive()
            turn += 1
        lw.wgmma_wait()
        if lw.lane_id() == 0:
            empty[(turn - 1) % STAGES].arrive()

        top, left = corner(tile)
        for slot in lw.unroll(range(len(total.local))):
            rounded.local[slot] = total.local[slot].astype(lw.f16)
        for n in lw.unroll(range(0, COLUMNS, PIECE)):
            lw.bulk_wait(read=True)  # the last piece has left the buffer
            lw.barrier("warpgroup")
            lw.copy(staged, rounded[:, n : n + PIECE])
            lw.proxy_fence()
            lw.barrier("warpgroup")
            if lw.thread_id() % 128 == 0:
                lw.copy(c[top + row : top + row + 64, left + n : left + n + PIECE], staged, bulk=True)
    lw.bulk_wait()


def main(arch="sm_90", m=200, n=264, k=168):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n)))
    c = np.zeros((m, n), np.float16)
    launch = gemm.launch(2, a, b, c, m, n, k, arch=arch)  # any number of CTAs will do; one for each SM is the fastest
    lw.simulate(launch, arch)
    product = lw.mma(a, b, np.zeros((m, n), np.float32), arch=arch, instruction="wgmma")
    lw.assert_same_bits(c, product.astype(np.float16))
    print(gemm.build(arch).explain())
    print(f"{m} × {n} × {k} on {arch}: every bit equals lw.mma")


if __name__ == "__main__":
    main()
