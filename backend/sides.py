"""The two sides of a comparison."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lanewise.ptx.launches.launch import Launch
from lanewise.sim.simulate import Run, run_quietly
from lanewise.specs.architectures import Architecture, architecture
from lanewise.specs.errors import UnsupportedError

from .compilers.ptxas import assemble, assembler
from .gpu.addresses import with_function_table
from .gpu.run import card, run_cubin, run_on_gpu

_GPU_SECONDS = 20  # our kernels take microseconds, but other processes share the card


@dataclass(frozen=True)
class Sides:
    """The simulator, set to `arch`, and a reference: any function that runs a launch in place."""

    arch: Architecture
    reference: Callable[[Launch], object]
    about: dict[str, str]  # the reference, as a launch file's "recorded" describes it
    common: Architecture  # the programs use what this has
    unoptimised: Callable[[Launch], object] | None = None  # the reference, without the assembler's optimiser
    labels: tuple[str, str] = ("simulator", "GPU")  # for their values, in a message
    workers: int | None = 1

    @classmethod
    def with_gpu(cls, arch: str | None = None, timeout: float = _GPU_SECONDS, workers: int | None = 1) -> Sides:
        gpu = card()
        own = _simulated(arch or gpu.arch)
        about = {"gpu": gpu.name, "arch": gpu.arch, "assembler": assembler(False)}
        return cls(own, partial(run_on_gpu, timeout=timeout), about, own, _run_unoptimised, workers=workers)

    @classmethod
    def with_simulator(cls, arch: str, other: str, workers: int | None = 1) -> Sides:
        first, second = _simulated(arch), _simulated(other)
        reference = partial(run_quietly, arch=second.name, workers=workers)
        about, common = {"gpu": f"simulated {second}", "arch": second.name}, min(first, second, key=lambda a: a.number)
        return cls(first, reference, about, common, labels=(arch, other), workers=workers)

    def simulator(self, launch: Launch) -> Run:
        return run_quietly(launch, self.arch.name, self.workers)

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
        self.simulator(twin)
        return twin


def _run_unoptimised(launch: Launch) -> None:
    run_cubin(launch, assemble(with_function_table(launch), launch.kernel.module.target, optimise=False), _GPU_SECONDS)


def _simulated(name: str) -> Architecture:
    arch = architecture(name)
    if not arch.simulated:
        raise UnsupportedError(f"only the tensor cores of {arch} are modelled, so it cannot run whole kernels")
    return arch
