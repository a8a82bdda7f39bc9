"""How a launch is cut into batches. The cut depends on the launch alone, never on the number of workers."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.values import Struct
from lanewise.specs.architectures import WARP_SIZE, architecture, simulated_architecture
from lanewise.specs.errors import InputError, InputTypeError, RunError, UnsupportedError
from lanewise.specs.host import in_default_mode

from .engine.binding import bind
from .engine.grid import Grid
from .engine.heap import Heap
from .engine.machine import Machine
from .engine.observer import Observer
from .engine.schedule import Schedule
from .engine.scheduler import Scheduler
from .native.tier import tiers
from .program.decode import decode_kernel
from .program.steps import Program

MAX_INSTRUCTIONS = 10_000_000
MAX_THREADS = 1 << 36
# Large batches spread Python's cost for each instruction; small ones keep the registers in cache.
BATCH_BYTES = 16 << 20
BATCH_THREADS = 1 << 17
LARGEST_WAVE = 1 << 22  # clusters whose order a schedule changes at once

Ctas = Iterable[int | tuple[int, ...]]


@dataclass(frozen=True)
class Plan:
    launch: Launch
    arch: str
    clusters: range | np.ndarray  # the numbers of those to run
    max_instructions: int
    batch_clusters: int = 1
    heap: Heap | None = None  # memory beyond the launch's own
    schedule: Schedule | None = None

    @staticmethod
    @in_default_mode
    def of(
        launch: Launch,
        arch: str,
        ctas: Ctas | None = None,
        max_instructions: int = MAX_INSTRUCTIONS,
        batch_bytes: int = BATCH_BYTES,
    ) -> Plan:
        if not isinstance(launch, Launch):
            raise InputTypeError(f"a Launch is needed, not a {type(launch).__name__}")
        card = simulated_architecture(arch)
        size = math.prod(launch.cluster)
        clusters = range(math.prod(launch.grid) // size) if ctas is None else _clusters_of(launch, ctas)
        threads = -(-math.prod(launch.block) // WARP_SIZE) * WARP_SIZE * size
        if len(clusters) * threads > MAX_THREADS:
            raise InputError(f"the grid has over {MAX_THREADS:,} threads; choose some of its CTAs with `ctas`")
        plan = Plan(launch, card.name, clusters, positive("max_instructions", max_instructions))
        program = bind(plan.program()).program  # which checks the operands
        _warn_of_wide_arrays(launch, program)
        own = 4 * program.peak_registers + sum(routine.frame_bytes for routine in program.routines)
        # Every step goes through the registers, and only some through part of the shared memory.
        needs = threads * own + size * program.addresses.shared_end(launch.shared_bytes) // 2
        most = max(min(batch_bytes // max(needs, 1), BATCH_THREADS // threads), 1)
        count = max(-(-len(clusters) // most), 1)
        count += -count % min(1 << (count - 1).bit_length(), 16)  # so that the usual numbers of cores share it evenly
        return replace(plan, batch_clusters=-(-len(clusters) // count) or 1)

    def program(self) -> Program:
        return decode_kernel(self.launch.kernel, architecture(self.arch), self.launch.fmad)

    @property
    def batch_count(self) -> int:
        return -(-len(self.clusters) // self.batch_clusters)

    @property
    def cta_count(self) -> int:
        return len(self.clusters) * math.prod(self.launch.cluster)

    def part(self, first: int, count: int) -> Plan:
        """The plan for some consecutive batches."""
        return replace(
            self, clusters=self.clusters[first * self.batch_clusters : (first + count) * self.batch_clusters]
        )

    @in_default_mode
    def machine(self, observer: Observer | None = None, marks_reads: bool = False) -> Machine:
        return Machine(Grid(self.launch, bind(self.program()), self.heap, marks_reads), observer)

    @in_default_mode
    def run(self, machine: Machine, tick: Callable[[int], None] = lambda finished: None) -> None:
        if self.schedule is None:
            self._run_in_order(machine, tick)
            return
        from .engine.seeded import SeededScheduler

        # Cards start CTAs in rising order, and a scan that looks back at earlier ones ends only because they do.
        grid = machine.grid
        wave = grid.resident_ctas // grid.cluster_size if machine.program.may_await_ctas else LARGEST_WAVE
        batches = self.schedule.starts(self.clusters, wave, self.batch_clusters)
        SeededScheduler(machine, batches, self.max_instructions, tick, self.schedule).run()

    def _run_in_order(self, machine: Machine, tick: Callable[[int], None]) -> None:
        """Compiled code meets faults in an order of its own. So after one, the run is made again with more care."""
        for tier in tiers(machine, self.max_instructions, tick):
            scheduler = Scheduler(machine, self._batches(), self.max_instructions, tick)
            scheduler.tier = tier
            try:
                return scheduler.run()
            except (RunError, UnsupportedError) as error:
                if not (tier and tier.may_differ(error)):
                    raise
            tick(-scheduler.finished)
            machine.restart()

    def under(self, seed: int | None) -> Plan:
        """The same launch under the schedule of that seed, or under the default one."""
        return replace(self, schedule=None if seed is None else Schedule.of(_integer("schedule", seed)))

    def _batches(self) -> Iterator[np.ndarray]:
        for number in range(self.batch_count):
            yield np.array(self.part(number, 1).clusters)


def _warn_of_wide_arrays(launch: Launch, program: Program) -> None:
    for start, argument in zip(program.addresses.parameters, launch.args, strict=True):
        for offset, array in (argument.pointers if isinstance(argument, Struct) else {0: argument}).items():
            if not (isinstance(array, np.ndarray) and array.itemsize == 8):
                continue
            from .check.element_types import misread_pointers

            dtype = {"f": "float64", "i": "int64"}.get(array.dtype.kind, "")
            if step := misread_pointers(program).get((start + offset, dtype)):
                warnings.warn(
                    f"{launch.name_of(array)} is {dtype}, as numpy makes arrays by default, but the kernel takes its "
                    f"elements to be narrower; convert it with astype\n  at {launch.kernel.describe(step.instruction)}",
                    stacklevel=1,
                )


def positive(name: str, value: Any) -> int:
    return at_least(1, name, value)


def at_least(least: int, name: str, value: Any) -> int:
    if _integer(name, value) < least:
        raise InputError(f"{name} must be at least {least}, not {value}")
    return int(value)


def _integer(name: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise InputTypeError(f"{name} is an integer, not {value!r}")
    return int(value)


def _clusters_of(launch: Launch, ctas: Ctas) -> np.ndarray:
    """The clusters that hold these CTAs, each given as (x, y, z) or by its number with x fastest."""
    grid, cluster = np.array(launch.grid), np.array(launch.cluster)
    found = set()
    try:
        for cta in ctas:
            if isinstance(cta, Iterable):
                place = [operator.index(value) for value in cta]
                place += [0] * (3 - len(place))
            else:
                rest, x = divmod(operator.index(cta), launch.grid[0])
                place = [x, *reversed(divmod(rest, launch.grid[1]))]
            if len(place) != 3 or not all(0 <= p < extent for p, extent in zip(place, launch.grid, strict=True)):
                raise InputError(f"CTA {cta} is not in the grid {launch.grid}")
            found.add(np.ravel_multi_index(tuple(place // cluster), tuple(grid // cluster), order="F"))
    except TypeError:
        raise InputTypeError(f"ctas is a list of CTA numbers or of (x, y, z) tuples, not {ctas!r}") from None
    return np.array(sorted(found), np.int64)
