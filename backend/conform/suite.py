"""Runs the instruction suite on both sides."""

from __future__ import annotations

import fnmatch
import zlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.random import Generator

from lanewise.backend.pipeline import in_parallel
from lanewise.backend.sides import Sides
from lanewise.specs.architectures import Architecture
from lanewise.specs.errors import InputError, LanewiseError, SetupError

from . import accesses, barriers, byte_matrices, matrices, scalars, tensor_copies
from .kernel_builder import THREADS, Case, Probe
from .known_differences import explain
from .report import SuiteReport, Tally

DEFAULT_LANES = 8192
MAX_LANES = 1 << 18
_TRIES_WITH_CONSTANTS = 6


@cache
def kernels(arch: Architecture) -> dict[str, Callable[[Generator, int], Case]]:
    """How to make each kernel of the suite, from random numbers and a count of lanes."""
    made: dict[str, Callable[[Generator, int], Case]] = {}
    for name, spellings in scalars.groups(arch).items():
        made[name] = partial(scalars.on_registers, spellings, arch)
        made[f"{name}_constants"] = partial(scalars.on_constants, spellings, arch, tries=_TRIES_WITH_CONSTANTS)
        made[f"{name}_guarded"] = partial(scalars.under_guard, spellings, arch)
    made |= {name: partial(matrices.product, *found, arch) for name, found in matrices.spellings(arch).items()}
    made |= {name: partial(byte_matrices.on_rows, found, arch) for name, found in byte_matrices.groups(arch).items()}
    return made | memory_kernels(arch)


@cache
def memory_kernels(arch: Architecture) -> dict[str, Callable[[Generator, int], Case]]:
    made: dict[str, Callable[[Generator, int], Case]] = {}
    made |= {name: partial(accesses.on_cells, found, arch) for name, found in accesses.groups(arch).items()}
    made |= {
        name: partial(barriers.across_barriers, found, arch) for name, found in barriers.barrier_groups(arch).items()
    }
    made |= {
        name: partial(barriers.on_mbarriers, found, arch) for name, found in barriers.mbarrier_groups(arch).items()
    }
    return made | {
        name: partial(tensor_copies.through_maps, found, arch) for name, found in tensor_copies.groups(arch).items()
    }


def chosen_kernels(arch: Architecture, patterns: list[str] | None) -> list[str]:
    names = list(kernels(arch))
    for pattern in patterns or ():
        if not fnmatch.filter(names, pattern):
            raise InputError(f"no kernel of the suite is named like {pattern!r}; --list shows the names")
    return [name for name in names if not patterns or any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]


def make(name: str, arch: Architecture, seed: int, lanes: int) -> Case:
    return kernels(arch)[name](np.random.default_rng([seed, zlib.crc32(name.encode())]), lanes)


def run(
    sides: Sides,
    names: list[str],
    seed: int = 0,
    lanes: int = DEFAULT_LANES,
    keep: Path | None = None,
    workers: int | None = None,
) -> Iterator[SuiteReport]:
    """A report for each kernel, as it finishes. Those that differ are saved in the folder `keep`."""
    if lanes % THREADS or not 0 < lanes <= MAX_LANES:
        raise InputError(f"lanes must be a multiple of {THREADS}, up to {MAX_LANES}, not {lanes}")
    return in_parallel(partial(_run_kernel, sides, seed, lanes, keep), names, workers)


def _run_kernel(sides: Sides, seed: int, lanes: int, keep: Path | None, name: str) -> SuiteReport:
    case = make(name, sides.common, seed, lanes)
    try:
        sides.record(case.launch)
        report = judge(case, sides)
    except SetupError:
        raise
    except LanewiseError as error:
        return SuiteReport(errors={name: str(error)}, kernels=1)
    if keep and not report.passed:
        keep.mkdir(parents=True, exist_ok=True)
        case.launch.save(keep / f"{name}.zip")
    return report


def judge(case: Case, sides: Sides) -> SuiteReport:
    """Holds the simulator to a case's recorded answers."""
    assert case.launch.recorded is not None
    simulated, report = sides.simulated(case.launch), SuiteReport(kernels=1)
    for buffer, probes in case.rows.items():
        for probe, ours, theirs in zip(probes, simulated.buffers[buffer], case.launch.recorded[buffer], strict=True):
            assert probe is not None
            tally = _tally(probe, ours, theirs, sides)
            report.spellings.setdefault(probe.op.spelling, Tally(tally.evidence, tally.is_matrix)).merge(tally)
    return report


def _tally(probe: Probe, ours: np.ndarray, theirs: np.ndarray, sides: Sides) -> Tally:
    is_matrix = probe.form.effects_of(probe.op).multiplies
    if is_matrix:  # count elements, not registers
        ours, theirs = ours.view(probe.op.dtype.raw), theirs.view(probe.op.dtype.raw)
    op = probe.form.match(probe.op.modifiers, sides.arch)
    tally = Tally(probe.form.evidence_for(op or probe.op), is_matrix, results=len(ours))
    differs = ours != theirs
    if differs.any():
        for cause, lanes in explain(probe, ours, theirs):
            if count := np.count_nonzero(differs & lanes):
                tally.explained[cause] = int(count)
                differs &= ~lanes
    if differs.any():
        lane = int(differs.argmax())
        operands = [f"constant {x:#x}" if isinstance(x, int) else f"{x[lane]:#x}" for _, x in probe.operands]
        place = f"on {', '.join(operands)}" if operands else f"element {lane}"
        tally.differing = int(np.count_nonzero(differs))
        tally.example = (
            f"{place}{' ' * bool(probe.about)}{probe.about}: {ours[lane]:#x}, and {theirs[lane]:#x} on the {sides.name}"
        )
    return tally
