"""Cores and growth: python bench/scaling.py cores [WORKERS ...], or python bench/scaling.py growth."""

import hashlib
import os
import resource
import subprocess
import sys
import time
from functools import partial

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

from launches import launch, seconds

import lanewise as lw


def cores(counts: list[int], size: int = 4096) -> None:
    lw.simulate(launch("matmul_sm80", 128))
    case, times = launch("matmul_sm80", size), {}
    output = list(case.buffers.values())[-1]
    for workers in counts:
        output[...] = 0
        start = time.perf_counter()
        lw.simulate(case, workers=workers)
        times[workers] = time.perf_counter() - start
        speed, digest = times[counts[0]] / times[workers], hashlib.sha256(output).hexdigest()[:12]
        print(f"{size}^3 on {workers:2} workers: {times[workers]:.2f} s, {speed:.2f} times, bits {digest}", flush=True)


def one_size(name: str, ctas: int) -> None:
    """In a process of its own, so that the peak is this launch's."""
    case = launch(name, ctas)
    arrays = list(case.buffers.values())
    spent = seconds(partial(lw.simulate, case, workers=1), 2)
    beyond = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - sum(a.nbytes for a in [*arrays, arrays[-1]])
    print(f"{name}, {ctas:7,} CTAs: {spent:.3f} s, {beyond >> 20} MiB beyond the arrays and a copy of the output")


if sys.argv[1:2] == ["growth"]:
    for kernel in ("vector_add", "softmax"):
        for count in (1024, 10240, 102400):
            subprocess.run([sys.executable, __file__, "one", kernel, str(count)], check=True)
elif sys.argv[1:2] == ["one"]:
    one_size(sys.argv[2], int(sys.argv[3]))
else:
    cores([int(word) for word in sys.argv[2:]] or [1, os.cpu_count() or 1])
