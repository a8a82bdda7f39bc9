"""Ordinary CUDA on one core, beside the same source built by g++ -O2: python bench/ordinary.py [KERNEL ...].

The peer runs one thread after another and checks no bounds. Needs g++ and the `cuda` extra.
"""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from launches import seconds

import lanewise as lw

SOURCE = Path(__file__).parent / "kernels" / "ordinary.cu"
ON_HOST = f"""
#include <math.h>
#define __global__
#define __device__
#define __noinline__ __attribute__((noinline))
static struct {{ unsigned x; }} threadIdx, blockIdx, blockDim, gridDim;
static void atomicAdd(unsigned* word, unsigned amount) {{ *word += amount; }}
#include "{SOURCE}"
extern "C" void each_thread(void (*kernel)(long, long, long, long, long), unsigned ctas, unsigned threads, long* a) {{
    gridDim.x = ctas, blockDim.x = threads;
    for (unsigned cta = 0; cta < ctas; ++cta)
        for (unsigned thread = 0; thread < threads; ++thread)
            blockIdx.x = cta, threadIdx.x = thread, kernel(a[0], a[1], a[2], a[3], a[4]);
}}
"""

random = np.random.default_rng(0)
normal = partial(random.standard_normal, dtype=np.float32)
below = partial(random.integers, dtype=np.int32)
rows = np.r_[0, (8 * random.pareto(1.2, 2**16)).clip(max=8000).astype(int).cumsum()].astype(np.int32)
LAUNCHES = {
    "sgemm": (576, 256, *normal((3, 384 * 384)), 384),
    "nbody": (16, 256, *normal((3, 4096)), 4096),
    "mandelbrot": (1024, 256, np.zeros(512 * 512, np.int32), 512),
    "spmv": (256, 256, rows, below(2**16, size=rows[-1]), normal(rows[-1]), *normal((2, 2**16))),
    "insertion_sort": (64, 256, *below(2**31, size=(2, 2**20))),
    "histogram": (64, 256, below(2**31, size=2**22), np.zeros(251, np.int32), 2**22),
    "one_cta": (1, 256, normal(2**22), normal(256), 2**22),
    "one_thread": (1, 1, below(2**31, size=4096), np.zeros(1, np.int32), 200_000),
    "recursion": (16, 256, np.zeros(4096, np.int32)),
}


def race(host: ctypes.CDLL, name: str) -> float:
    ctas, threads, *given = LAUNCHES[name]
    ours, theirs = ([a.copy() if isinstance(a, np.ndarray) else a for a in given] for _ in range(2))
    launch = lw.Launch(lw.compile_cuda(SOURCE, name, options=["--fmad=false"]), ctas, threads, ours)
    words = (ctypes.c_long * 5)(*(a.ctypes.data if isinstance(a, np.ndarray) else a for a in theirs))
    simulate, native = (
        partial(lw.simulate, launch, workers=1),
        partial(host.each_thread, host[name], ctas, threads, words),
    )
    start = time.process_time()
    simulate()
    first = time.process_time() - start
    native()
    own, peer = seconds(simulate), seconds(native)
    assert all(np.array_equal(a, b) for a, b in zip(ours, theirs, strict=True)), f"{name} has other bits"
    print(f"{name:15} first {first:.2f} s, then {own:.4f} s; g++ {peer:.4f} s; {own / peer:.1f} times", flush=True)
    return own / peer


with tempfile.TemporaryDirectory() as folder:
    os.environ["XDG_CACHE_HOME"] = folder  # so that a first run compiles
    flags = ["-O2", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC", "-xc++"]
    subprocess.run(["g++", *flags, "-", "-o", f"{folder}/host.so"], input=ON_HOST, text=True, check=True)
    factors = [race(ctypes.CDLL(f"{folder}/host.so"), name) for name in sys.argv[1:] or LAUNCHES]
print(f"geometric mean {statistics.geometric_mean(factors):.1f}")
