"""Triton's 1024³ matmul in other formats, beside f16: python bench/formats.py. It needs Triton."""

from functools import partial

import ml_dtypes
import numpy as np
from kernels.triton_source import matmul
from launches import seconds

import lanewise as lw

SIZE = 1024
# The dtype, and the share of zeros.
FORMATS = {
    "f16": (np.float16, 0),
    "f16, 90% zeros": (np.float16, 0.9),
    "bf16": (ml_dtypes.bfloat16, 0),
    "tf32": (np.float32, 0),
    "e4m3": (ml_dtypes.float8_e4m3fn, 0),
}

rng = np.random.default_rng(0)
for arch in ("sm_80", "sm_90"):
    times = {}
    for name, (dtype, zeros) in FORMATS.items():
        if (arch, name) == ("sm_80", "e4m3"):
            continue
        a, b = (rng.standard_normal((2, SIZE, SIZE)) * (rng.random((2, SIZE, SIZE)) >= zeros)).astype(dtype)
        c = np.zeros((SIZE, SIZE), np.float16)
        launch = lw.triton_launch(matmul, (8, 8), a, b, c, SIZE, SIZE, SIZE, arch=arch, BM=128, BN=128, BK=64)
        times[name] = seconds(partial(lw.simulate, launch, workers=1), 8)
        print(f"code for {arch}, {name:15} {times[name]:.2f} s, {times[name] / times['f16']:.1f} times f16", flush=True)
