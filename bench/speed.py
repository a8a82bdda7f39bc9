"""One core, beside the other ways to run a kernel without a GPU: python bench/speed.py [PLOT.svg].

A peer that is not installed is left out. Triton 3.6's interpreter needs torch and numpy below 2.4.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TRITON_INTERPRET="1", NUMBA_ENABLE_CUDASIM="1")
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import numpy as np
from launches import COMPILED, arguments, launch, seconds
from numba import cuda

import lanewise as lw

Race = tuple[str, Callable[[], object], str, Callable[[], object]]


def against_triton() -> Iterator[Race]:
    import torch
    from kernels import triton_source

    for name, (constants, _) in COMPILED.items():
        grid, given = arguments(name)
        tensors = [torch.from_numpy(value) if isinstance(value, np.ndarray) else value for value in given]
        kernel = getattr(triton_source, name.partition("_sm")[0])[grid]
        ours = partial(lw.simulate, launch(name), workers=1)
        yield name, ours, "Triton's interpreter", partial(kernel, *tensors, **constants)


@cuda.jit
def add(x, y, out):
    for i in range(cuda.blockIdx.x * 1024 + cuda.threadIdx.x, (cuda.blockIdx.x + 1) * 1024, 128):
        out[i] = x[i] + y[i]


def against_numba() -> Iterator[Race]:
    """It starts a Python thread for each lane, so the grid is small."""
    grid, (x, y, out, _) = arguments("vector_add", 32)
    ours = partial(lw.simulate, launch("vector_add", 32), workers=1)
    yield "vector_add, 32 CTAs", ours, "numba's CUDA simulator", lambda: add[grid, 128](x, y, out)


def against_mmasim(size: int = 256) -> Iterator[Race]:
    import torch
    from mmasim.nv_ptx.sim import MMA

    a, b = np.random.default_rng(0).standard_normal((2, size, size)).astype(np.float16)
    zero, step = np.zeros((size, size), np.float32), MMA("Hopper", "m16n8k16.f32.f16.f16.f32")

    def theirs() -> np.ndarray:
        total = torch.from_numpy(zero)
        for k in range(0, size, 16):  # one call takes a step for the whole matrix
            total = step(torch.from_numpy(a[:, k : k + 16]), torch.from_numpy(b[k : k + 16]), total)
        return total.numpy()

    ours = partial(lw.mma, a, b, zero, arch="sm_90")
    lw.assert_same_bits(ours(), theirs())
    yield f"lw.mma, {size}³", ours, "MMA-Sim", theirs


def plot(ratios: dict[str, float], path: str) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure((7.5, 0.36 * len(ratios) + 0.9), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), list(ratios.values()), color="#3b6ea5", log=True)
    axes.bar_label(bars, [f"{ratio:,.0f}×" for ratio in ratios.values()], padding=3)
    axes.set(xlim=(1, 4 * max(ratios.values())), xlabel="times faster than the peer, on one core")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    ratios = {}
    for races, needs in ((against_triton, "triton"), (against_numba, "numba"), (against_mmasim, "mmasim")):
        for name, ours, peer, theirs in races() if find_spec(needs) else ():
            own, other = seconds(ours), seconds(theirs, repeats=1)
            ratios[f"{name}: {peer}"] = other / own
            print(f"{name:20} {own:.4f} s; {peer} {other:.2f} s; {other / own:.1f} times", flush=True)
    if sys.argv[1:]:
        plot(ratios, sys.argv[1])


main()
