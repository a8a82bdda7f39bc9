"""Time and memory by a kernel's length: PYTHONPATH=tests python bench/long_kernels.py [INSTRUCTIONS ...]."""

import resource
import subprocess
import sys
import time

import numpy as np

import lanewise as lw
from support.long_kernels import SHAPES, long_kernel

if sys.argv[1:2] == ["one"]:
    for length in (20, int(sys.argv[3])):  # the first loads the compiled code
        started = time.process_time()
        lw.simulate(lw.Launch(long_kernel(sys.argv[2], length), 1, 32, [np.zeros(32, np.float32)], fmad=True))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"{sys.argv[2]}, {length:,} instructions: {time.process_time() - started:.1f} s, {peak} MiB")
else:
    for shape in SHAPES:
        for length in sys.argv[1:] or ("25000", "100000"):
            subprocess.run([sys.executable, __file__, "one", shape, length], check=True)
