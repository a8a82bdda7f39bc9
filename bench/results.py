"""Result proofs of other people's kernels, which the tests cannot hold.

    results.py times CLAIMS.json   CPU time for each claim of a list of {launch, claim, mutants: [[line, text]]}
    results.py gemms LAUNCH...     each computes c = a @ b.T: prove it equivalent to a Triton GEMM and a tile GEMM

It needs Triton. The second exits with 1 unless all are proved.
"""

import itertools
import json
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import triton
import triton.language as tl

import lanewise as lw
import lanewise.tile as lt


@lt.kernel
def tile_gemm(a, b, c):
    i, j, total = lt.bid(0), lt.bid(1), lt.zeros((64, 64), lw.f32)
    for k in range(lt.num_tiles(a, 1, (64, 32))):
        total = lt.mma(lt.load(a, (i, k), (64, 32), padding=0), lt.load(b, (j, k), (64, 32), padding=0).T, total)
    lt.store(c, (i, j), total.astype(c.dtype))


@triton.jit
def triton_gemm(a, b, c, M, N, K):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 32):
        k = start + tl.arange(0, 32)
        left = tl.load(a + rows * K + k[None, :], (rows < M) & (k[None, :] < K), 0.0)
        total = tl.dot(left, tl.load(b + columns * K + k[:, None], (columns < N) & (k[:, None] < K), 0.0), total)
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


def gemms(paths: list[str]) -> bool:
    proofs = []
    for given in map(lw.Launch.load, paths):
        a, b, c = (given.buffers[name] for name in "abc")
        grid = lt.cdiv(len(a), 64), lt.cdiv(len(b), 64)
        compiled = lw.triton_launch(triton_gemm, grid, a, b, c, *c.shape, a.shape[1])
        for pair in itertools.combinations((given, compiled, tile_gemm.launch(grid, a, b, c)), 2):
            proofs.append(lw.prove_equivalent(*pair))
            print(proofs[-1] if not proofs[-1] else f"proved: {proofs[-1].claim}")
    return all(proofs)


def times(manifest: Path) -> None:
    seconds, verdicts = [], Counter()
    for row in json.loads(manifest.read_text()):
        for line, text in [(0, ""), *row["mutants"]]:
            launch = lw.Launch.load(manifest.parent / row["launch"])
            lines = launch.kernel.ptx.split("\n")
            launch.kernel = lw.load_ptx("\n".join(text if i == line else old for i, old in enumerate(lines, 1)))
            start = time.process_time()
            verdicts["mutant" if line else "claim", lw.prove_result(launch, row["claim"]).verdict] += 1
            seconds.append(time.process_time() - start)
    print(", ".join(f"{count} {kind}s {verdict}" for (kind, verdict), count in verdicts.items()))
    print(f"CPU time for each: median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["times", path]:
            times(Path(path))
        case ["gemms", *paths] if paths:
            sys.exit(not gemms(paths))
        case _:
            sys.exit(__doc__)
