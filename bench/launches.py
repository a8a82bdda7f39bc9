"""The launches that the benchmarks time: Triton 3.6 kernels, compiled to the PTX in kernels/."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import lanewise as lw

KERNELS = Path(__file__).parent / "kernels"
# The constants that each was compiled with, and its dynamic shared memory.
COMPILED = {
    "vector_add": ({"BLOCK": 1024}, 0),
    "softmax": ({"BLOCK": 1024}, 16),
    "matmul_sm80": ({"BM": 128, "BN": 128, "BK": 32}, 32768),
    "matmul_sm90": ({"BM": 128, "BN": 128, "BK": 64}, 98304),
    "attention_sm80": ({"D": 64, "BM": 128, "BN": 64}, 49152),
    "attention_sm90": ({"D": 64, "BM": 128, "BN": 64}, 65536),
}


def arguments(name: str, size: int = 1024) -> tuple[tuple[int, ...], list]:
    """The grid and the arguments. `size` is a matmul's side, a sequence's length, or a number of rows of 1024."""
    rng = np.random.default_rng(0)

    def normal(count: int, shape: tuple[int, ...], dtype: type) -> list[np.ndarray]:
        inputs = [rng.standard_normal(shape, np.float32).astype(dtype, copy=False) for _ in range(count)]
        return [*inputs, np.zeros(shape, dtype)]

    if name == "vector_add":
        return (size,), [*normal(2, (size * 1024,), np.float32), size * 1024]
    if name == "softmax":
        return (size,), [*normal(1, (size, 1024), np.float32), 1024]
    if name.startswith("matmul"):
        return (size // 128, size // 128), [*normal(2, (size, size), np.float16), size, size, size]
    return (size // 128, 4), [*normal(3, (4, size, 64), np.float16), size, 0.125]


def launch(name: str, size: int = 1024) -> lw.Launch:
    grid, given = arguments(name, size)
    return lw.Launch(lw.load_ptx(KERNELS / f"{name}.ptx"), grid, 128, [*given, None, None], COMPILED[name][1])


def seconds(run: Callable[[], object], repeats: int = 3, clock: Callable[[], float] = time.process_time) -> float:
    """The best of some runs, after a warm-up."""
    times = []
    for _ in range(repeats + 1):
        start = clock()
        run()
        times.append(clock() - start)
    return min(times[1:])
