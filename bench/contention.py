"""Locks and compare-and-swap loops at three sizes: python bench/contention.py [THREADS at the smallest] [SHAPE ...]."""

import sys
import time
from functools import cache

import numpy as np
import triton
import triton.language as tl
from launches import KERNELS

import lanewise as lw

BLOCK = 128
BY_THREAD = [
    "float_by_cas",
    "double_by_cas",
    "histogram_by_cas",
    "section_after_loop",
    "section_in_loop",
    "several_locks",
    "ticket_lock",
]
BY_CTA = ["lock_per_cta", "rising_chain", "falling_chain", "scattered_chain", "triton_lock", "triton_locks"]


@triton.jit
def add_under_lock(state, total, LOCKS: tl.constexpr, BLOCK: tl.constexpr):
    which = tl.program_id(0) % LOCKS
    row = total + which * BLOCK + tl.arange(0, BLOCK)
    while tl.atomic_cas(state + which, 0, 1) == 1:
        pass
    tl.store(row, tl.load(row) + 1)
    tl.debug_barrier()
    tl.atomic_xchg(state + which, 0)


@cache
def cuda_kernel(shape: str) -> lw.Kernel:
    return lw.compile_cuda(KERNELS / "contention.cu", shape)


def seconds(shape: str, ctas: int) -> float:
    state, total = np.zeros(64, np.int32), np.zeros(64 * BLOCK, np.float64 if "double" in shape else np.float32)
    if shape.startswith("triton"):
        locks = 64 if shape == "triton_locks" else 1
        launch = lw.triton_launch(add_under_lock, (ctas,), state, total, LOCKS=locks, BLOCK=BLOCK)
    else:
        launch = lw.Launch(cuda_kernel(shape), ctas, BLOCK, [state, total])
    started = time.process_time()
    lw.simulate(launch)
    spent = time.process_time() - started
    assert total.sum() == ctas * BLOCK
    return spent


words = sys.argv[1:]
least = int(words.pop(0)) if words and words[0].isdigit() else 4096
for shape in words or BY_THREAD + BY_CTA:
    seconds(shape, 2)  # loads the compiled code
    # Where CTAs contend there are four times as many, which an H100 still holds at once.
    unit, each, first = ("CTA", 1, 4 * least // BLOCK) if shape in BY_CTA else ("thread", BLOCK, least // BLOCK)
    print(f"{shape:19}", end="")
    for ctas in (first, 4 * first, 16 * first):
        spent = seconds(shape, ctas)
        print(f"{ctas * each:8,}: {spent:5.2f} s, {spent / ctas / each * 1e6:5.0f} us a {unit:6}", end="", flush=True)
    print()
