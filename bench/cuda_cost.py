"""What `lanewise exec` costs a CUDA program, to start and for each launch: python bench/cuda_cost.py."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXEC = [sys.executable, "-c", "from lanewise.cli import main; main()", "exec"]


def run(*words: str) -> tuple[float, float]:
    """The seconds that it takes, and the number that it prints."""
    start = time.perf_counter()
    done = subprocess.run([*EXEC, *words], capture_output=True, check=True)
    return time.perf_counter() - start, float(done.stdout)


with tempfile.TemporaryDirectory() as folder:
    program, source = f"{folder}/launches", Path(__file__).with_name("kernels") / "launches.cu"
    subprocess.run(["nvcc", "-arch=sm_90", "-cudart", "shared", source, "-o", program], check=True)
    run(program, "5")  # fills the caches
    print(f"the whole command, with one launch: {statistics.median(run(program, '1')[0] for _ in range(5)):.2f} s")
    print(f"adding 1,000 floats: {run(program, '2000')[1]:.2f} ms")
    print(f"a repeat of that: {run(program, '2000', 'repeat')[1]:.2f} ms")
