"""The two sides of a comparison, and running many comparisons at once."""

from __future__ import annotations

import itertools
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, wait
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from lanewise.ptx.launches.launch import Launch
from lanewise.sim.simulate import available_cores, simulate
from lanewise.sim.workers.pool import processes
from lanewise.specs.architectures import Architecture, architecture
from lanewise.specs.errors import UnsupportedError

from .compilers.ptxas import assembler, find_ptxas
from .gpu.run import card, run_cubin, run_on_gpu

Item = TypeVar("Item")
Result = TypeVar("Result")

_GPU_SECONDS = 20  # our kernels take microseconds, but other processes share the card


@dataclass(frozen=True)
class Sides:
    """The simulator, set to `arch`, and a reference: any function that runs a launch in place."""

    arch: Architecture
    reference: Callable[[Launch], object]
    about: dict[str, str]  # the reference, as a launch file's "recorded" describes it
    common: Architecture  # the programs use what this has
    unoptimised: Callable[[Launch], object] | None = None  # the reference, without the assembler's optimiser

    @classmethod
    def with_gpu(cls) -> Sides:
        gpu = card()
        arch = _simulated(gpu.arch)
        about = {"gpu": gpu.name, "arch": gpu.arch, "assembler": assembler(False)}
        return cls(arch, partial(run_on_gpu, timeout=_GPU_SECONDS), about, arch, _run_unoptimised)

    @classmethod
    def with_simulator(cls, arch: str, other: str) -> Sides:
        first, second = _simulated(arch), _simulated(other)
        about = {"gpu": f"simulated {second}", "arch": second.name}
        return cls(
            first, partial(simulate, arch=second.name, workers=1), about, min(first, second, key=lambda a: a.number)
        )

    @property
    def name(self) -> str:
        return self.about["gpu"]

    @property
    def is_card(self) -> bool:
        return "assembler" in self.about

    def record(self, launch: Launch) -> None:
        """Keeps the reference's answers with the launch, and leaves its arrays alone."""
        twin = launch.copy()
        self.reference(twin)
        launch.recorded, launch.notes["recorded"] = dict(twin.buffers), self.about

    def simulated(self, launch: Launch) -> Launch:
        twin = launch.copy()
        simulate(twin, self.arch.name, workers=1)
        return twin


def unoptimised_cubin(launch: Launch) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(launch.kernel.ptx)
        options = ["-O0", "--fmad=false", f"--gpu-name={launch.kernel.module.target}", f"--output-file={cubin}"]
        subprocess.run([find_ptxas(), *options, source], check=True, capture_output=True)
        return cubin.read_bytes()


def _run_unoptimised(launch: Launch) -> None:
    run_cubin(launch, unoptimised_cubin(launch), _GPU_SECONDS)


def _simulated(name: str) -> Architecture:
    arch = architecture(name)
    if not arch.simulated:
        raise UnsupportedError(f"only the tensor cores of {arch} are modelled, so it cannot run whole kernels")
    return arch


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None, executor: Executor | None = None
) -> Iterator[Result]:
    """The results, as they finish. Items are taken only as workers fall idle, so they may depend on the time."""
    workers, items = workers or available_cores(), iter(items)
    if workers == 1 and executor is None:
        yield from map(function, items)
        return
    with nullcontext(executor) if executor else processes(workers) as pool:
        running = {pool.submit(function, item) for item in itertools.islice(items, workers)}
        try:
            while running:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
                running |= {pool.submit(function, item) for item in itertools.islice(items, len(done))}
        finally:
            for future in running:
                future.cancel()
