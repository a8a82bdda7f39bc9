"""Times cold compilations of the examples, imports and proofs included: python bench/compile_time.py.

Each runs in a fresh process. Exits with 1 if the GEMM takes 3 s of CPU time or more.
"""

import statistics
import subprocess
import sys
from pathlib import Path

LIMIT, RUNS = 3.0, 3
CASES = {
    "gemm": "gemm.compile('sm_90')",
    "tile_matmul": "matmul.build(*(np.zeros((1024, 1024), np.float16) for _ in range(3)))",
    "tile_attention": "attention.build(*(np.zeros((4, 1024, 64), np.float16) for _ in range(4)), 0.125, 64, True)",
}


def seconds(name):
    """The process's whole CPU time, from the start of Python."""
    code = f"from {name} import *; {CASES[name]}; import time; print(time.process_time())"
    folder = Path(__file__).parents[1] / "examples"
    return float(subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, check=True).stdout)


if __name__ == "__main__":
    times = {name: statistics.median(seconds(name) for _ in range(RUNS)) for name in CASES}
    for name, time in times.items():
        print(f"{name:16} {time:.2f} s")
    sys.exit(int(times["gemm"] >= LIMIT))
