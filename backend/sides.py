"""The two sides of a comparison."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.values import Scratch
from lanewise.sim.simulate import Run, run_quietly
from lanewise.specs.architectures import ARCHITECTURES, Architecture, architecture
from lanewise.specs.errors import LanewiseError, SetupError, UnsupportedError

from .errors import CardError
from .gpu.run import card, cubin_for, provenance, run_cubin, run_on_gpu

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
        about = provenance(_least_launch(gpu.arch), gpu)
        return cls(own, partial(run_on_gpu, timeout=timeout), about, own, _run_unoptimised, workers=workers)

    @classmethod
    def with_simulator(cls, arch: str, other: str, workers: int | None = 1) -> Sides:
        first, second = _simulated(arch), _simulated(other)
        reference = partial(run_quietly, arch=second.name, workers=workers)
        about = {"gpu": f"simulated {second}", "arch": second.name}
        shared = (arch for arch in ARCHITECTURES.values() if first.has(arch.target) and second.has(arch.target))
        common = max(shared, key=lambda arch: arch.number)
        return cls(first, reference, about, common, labels=(arch, other), workers=workers)

    @classmethod
    def with_tried_gpu(cls) -> Sides:
        """For a long run, in which a machine that can run no kernel would otherwise show as many mismatches."""
        sides = cls.with_gpu()
        try:
            sides.reference(_least_launch(sides.about["arch"]))
        except SetupError:
            raise
        except LanewiseError as error:
            raise CardError(f"a kernel that does nothing cannot be run on the {sides.name}: {error}") from None
        return sides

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
        launch.recorded = dict(twin.buffers)
        launch.notes["recorded"] = provenance(launch, card()) if self.is_card else self.about

    def simulated(self, launch: Launch) -> Launch:
        twin = launch.copy()
        self.simulator(twin)
        return twin


def _least_launch(arch: str) -> Launch:
    """In the version of PTX that the suite and the fuzzer write, so that it gets the same assembler."""
    text = f".version 8.7\n.target {arch}\n.address_size 64\n.visible .entry k(.param .u64 x) {{ ret; }}"
    return Launch(Kernel.from_text(text), 1, 1, [Scratch(4)])


def _run_unoptimised(launch: Launch) -> None:
    run_cubin(launch, cubin_for(launch, card(), optimise=False), _GPU_SECONDS)


def _simulated(name: str) -> Architecture:
    arch = architecture(name)
    if not arch.simulated:
        raise UnsupportedError(f"only the tensor cores of {arch} are modelled, so it cannot run whole kernels")
    return arch
