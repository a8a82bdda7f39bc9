"""Proofs of addresses, on one core: python bench/launch_proofs.py [LAUNCH.zip or FOLDER]...

With no arguments, the CPU time of Triton kernels whose shapes are unknown. Otherwise, the verdicts on those launches.
"""

import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import triton
import triton.language as tl

import lanewise as lw


@triton.jit
def add(x, out, n):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + at, at < n) + 1, at < n)


@triton.jit
def normalise(x, out, rows, n, pitch):
    start, total = tl.program_id(0) * pitch, tl.zeros([128], tl.float32)
    for first in range(0, n, 128):
        columns = first + tl.arange(0, 128)
        total += tl.load(x + start + columns, columns < n, 0.0)
    for first in range(0, n, 128):
        columns = first + tl.arange(0, 128)
        tl.store(out + start + columns, tl.load(x + start + columns, columns < n) / tl.sum(total), columns < n)


@triton.jit
def matmul(a, b, c, M, N, K, sa, sb, sc, GROUP: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1)
    if GROUP:
        width = GROUP * tl.cdiv(N, 64)
        first, rank = row // width * GROUP, row % width
        height = min(tl.cdiv(M, 64) - first, GROUP)
        row, column = first + rank % height, rank // height
    i, j, k = row * 64 + tl.arange(0, 64), column * 64 + tl.arange(0, 64), tl.arange(0, 32)
    left, right = a + (i % M)[:, None] * sa + k[None, :], b + k[:, None] * sb + (j % N)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(tl.cdiv(K, 32)):
        x = tl.load(left, k[None, :] < K - step * 32, 0.0)
        total = tl.dot(x, tl.load(right, k[:, None] < K - step * 32, 0.0), total)
        left, right = left + 32, right + 32 * sb
    tl.store(c + i[:, None] * sc + j[None, :], total.to(tl.float16), (i[:, None] < M) & (j[None, :] < N))


def claims():
    """A name, a launch, and the other arguments of prove_launch. Each buffer ends with its last element."""
    x, out = (np.ones(111, np.float32) for _ in range(2))
    options = {"symbolic": ["n"], "grid": "ceil(n / 1024)", "sizes": {"x": "4 * n", "out": "4 * n"}}
    yield "vector add", lw.triton_launch(add, 1, x, out, 111), options

    launch = lw.triton_launch(normalise, 3, x, out, 3, 37, 37)
    sizes = dict.fromkeys(("x", "out"), "4 * ((rows - 1) * pitch + n)")
    options = {"symbolic": ["rows", "n", "pitch"], "grid": "rows", "sizes": sizes}
    yield "row kernel", launch, options | {"assume": ["n <= pitch", "rows * pitch <= 2**30"]}
    yield "row kernel, of any size", launch, options | {"assume": "n <= pitch"}

    names = ["M", "N", "K", "sa", "sb", "sc"]
    assume = [f"16 <= {name} <= 16384 and {name} % 16 == 0" for name in names] + ["sa >= K", "sb >= N", "sc >= N"]
    sizes = {"a": "2 * ((M - 1) * sa + K)", "b": "2 * ((K - 1) * sb + N)", "c": "2 * ((M - 1) * sc + N)"}
    for name, group, grid in (
        ("strided matmul", 0, ("ceil(M / 64)", "ceil(N / 64)")),
        ("strided matmul, in groups of rows", 8, "ceil(M / 64) * ceil(N / 64)"),
    ):
        launch = lw.triton_launch(matmul, 1, *(np.zeros((64, 64), np.float16) for _ in "abc"), *[64] * 6, GROUP=group)
        yield name, launch, {"symbolic": names, "grid": grid, "sizes": sizes, "assume": assume}


def timed(name, launch, options):
    started = time.process_time()
    try:
        verdict = lw.prove_launch(launch, **options).verdict
    except lw.LanewiseError:
        verdict = "refused"
    seconds = time.process_time() - started
    print(f"{seconds:7.2f} s  {verdict:8} {name}", flush=True)
    return verdict, seconds


def main() -> None:
    paths = [found for path in map(Path, sys.argv[1:]) for found in sorted(path.rglob("*.zip")) or [path]]
    cases = ((path.stem, lw.Launch.load(path), {}) for path in paths) if paths else claims()
    verdicts, times = zip(*(timed(*case) for case in cases), strict=True)
    print(f"{dict(Counter(verdicts))}; the median is {statistics.median(times):.2f} s, and the most {max(times):.1f} s")


if __name__ == "__main__":
    main()
