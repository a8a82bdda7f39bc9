"""Times lw.mma on one core beside numpy's float32 matmul: python bench/mma.py [SIZE]."""

import os
import sys
import time
from collections.abc import Callable

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import lanewise as lw

# A name, the operands' and the accumulator's dtypes, the architecture, the instruction, and the share of zeros.
CASES = (
    ("f16", np.float16, np.float32, "sm_90", "mma", 0),
    ("f16, 90% zeros", np.float16, np.float32, "sm_90", "mma", 0.9),
    ("f16 into f16", np.float16, np.float16, "sm_90", "mma", 0),
    ("bf16", bfloat16, np.float32, "sm_90", "mma", 0),
    ("tf32", np.float32, np.float32, "sm_90", "mma", 0),
    ("e4m3, mma", float8_e4m3fn, np.float32, "sm_90", "mma", 0),
    ("e4m3, wgmma", float8_e4m3fn, np.float32, "sm_90", "wgmma", 0),
    ("f16", np.float16, np.float32, "sm_80", "mma", 0),
    ("tf32", np.float32, np.float32, "sm_80", "mma", 0),
)


def cpu_seconds(run: Callable[..., object], *arguments: object) -> float:
    """The best of three, after a warm-up."""
    times = []
    for _ in range(4):
        start = time.process_time()
        run(*arguments)
        times.append(time.process_time() - start)
    return min(times[1:])


def main(size: int) -> None:
    rng = np.random.default_rng(0)
    values = rng.standard_normal((2, size, size), np.float32)
    limit = cpu_seconds(np.matmul, *values)
    print(f"numpy's float32 matmul, {size}^3: {limit:.3f} s")
    for name, operand, accumulator, arch, instruction, zeros in CASES:
        a, b = (values * (rng.random(values.shape) >= zeros)).astype(operand)
        seconds = cpu_seconds(lw.mma, a, b, np.zeros((size, size), accumulator), arch, instruction)
        print(f"{arch} {name:16} {seconds:.3f} s, {limit / seconds:.2f} of numpy's speed")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1024)
