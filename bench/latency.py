"""Small launches and start-up: python bench/latency.py [FOLDER of launch files]."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from launches import seconds

import lanewise as lw


def replay(path: Path) -> float:
    start = time.perf_counter()
    lw.simulate(lw.Launch.load(path))
    return time.perf_counter() - start


def command(*words: str, **environment: str) -> None:
    program = [sys.executable, "-c", "from lanewise.cli import main; main()", *words]
    subprocess.run(program, check=True, capture_output=True, env=os.environ | environment)


folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "tests" / "recordings" / "kernels"
paths = sorted(folder.rglob("*.zip"))
times = [[replay(path) for path in paths] for _ in range(2)][1]
print(f"replaying {len(paths)} kernels: median {statistics.median(times):.3f} s, slowest {max(times):.2f} s")
for word in ("--help", "demo"):
    print(f"lanewise {word}: {seconds(lambda word=word: command(word), clock=time.perf_counter):.2f} s")
with tempfile.TemporaryDirectory() as empty:
    start = time.perf_counter()
    command("demo", NUMBA_CACHE_DIR=empty)
    print(f"lanewise demo, compiling: {time.perf_counter() - start:.0f} s")
