"""The commands that hold the simulator to a card: fuzz, conform and measure."""

from __future__ import annotations

import importlib.util
import itertools
import os
import secrets
import tempfile
import time
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lanewise.options import Scheduler, Workers, executor_at, launch_files
from lanewise.specs.errors import InputError

if TYPE_CHECKING:
    from lanewise.backend.fuzz.search import Mismatch
    from lanewise.backend.sides import Sides

Against = Annotated[str | None, typer.Option(metavar="ARCH", help="Compare with this simulated card, not with a GPU.")]
OwnArch = Annotated[str | None, typer.Option(help="With --against, the card to model. By default, sm_90.")]

_SPELLINGS_SHOWN = 20


def _sides(arch: str | None, against: str | None, executor: Executor | None = None) -> Sides:
    from lanewise.backend.sides import Sides

    if against:
        return Sides.with_simulator(arch or "sm_90", against)
    if arch:
        raise InputError("--arch goes with --against; otherwise the simulator models the GPU that is present")
    return executor.submit(Sides.with_tried_gpu).result() if executor else Sides.with_tried_gpu()


def _check_folder(folder: Path) -> None:
    """Before the run, so that its findings are not lost after it."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"cannot write to {folder}: {existing} is not a writable folder")


def _save(mismatch: Mismatch, folder: Path, stem: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = next(p for n in itertools.count(1) if not (p := folder / f"{stem}_{n}.zip").exists())
    mismatch.launch.notes["about"] = f"Found by lanewise fuzz: {mismatch.message}"
    mismatch.launch.save(path)
    print(f"{path}: {mismatch.message}")


def fuzz(
    programs: Annotated[int, typer.Option(min=1, help="Stop after this many programs.")] = 10_000,
    seconds: Annotated[float, typer.Option(min=1, help="Stop drawing programs after this long.")] = 300,
    seed: Annotated[int | None, typer.Option(min=0, help="Draws the same programs again. By default, random.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for mismatches.")] = Path("mismatches"),
    keep_going: Annotated[bool, typer.Option("--keep-going", help="Do not stop at the first mismatch.")] = False,
    shrink: Annotated[float, typer.Option(min=0, help="The most seconds to spend shrinking a mismatch.")] = 30,
    against: Against = None,
    arch: OwnArch = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Run random programs on the simulator and the GPU. A mismatch is shrunk and saved, and the exit code is 1."""
    if not importlib.util.find_spec("hypothesis"):
        raise InputError("fuzz needs hypothesis: install lanewise with its `fuzz` extra")
    from hypothesis.configuration import set_hypothesis_home_dir

    from lanewise.backend.fuzz.search import search
    from lanewise.sim.progress import Progress

    _check_folder(output)
    seed = secrets.randbelow(2**32) if seed is None else seed
    found, miscompiled, started = 0, 0, time.monotonic()
    with executor_at(scheduler) as executor, tempfile.TemporaryDirectory() as scratch, ExitStack() as undo:
        set_hypothesis_home_dir(scratch)  # or it leaves a cache in the current folder
        undo.callback(set_hypothesis_home_dir, None)
        sides = _sides(arch, against, executor)
        print(f"{sides.arch} against the {sides.name}, with --seed {seed}")
        with Progress(programs, "programs") as progress:
            for batch in search(sides, seed, programs, seconds, workers, executor, shrink):
                progress(batch.programs)
                miscompiled += len(batch.miscompiled)
                for fault in batch.miscompiled:
                    _save(fault, output, f"ptxas_{seed}")
                if batch.mismatch:
                    found += 1
                    _save(batch.mismatch, output, f"fuzz_{seed}")
                    if not keep_going:
                        break
    if miscompiled:
        print(f"ptxas's optimiser changed the results of {miscompiled}; with -O0 the card agrees with the simulator")
    cut_short = "; the time ran out" if progress.done < programs and not found else ""
    verdict = f"{found or 'no'}{' other' * bool(miscompiled)} mismatch{'es' * (found > 1)}"
    print(f"{progress.done:,} programs in {time.monotonic() - started:.0f} s, {verdict}{cut_short}")
    if not progress.done:
        raise InputError("no program ran in that time, so nothing was compared; give more --seconds")
    raise typer.Exit(1 if found else 0)


def conform(
    kernels: Annotated[list[str] | None, typer.Argument(help="Only kernels named like this, such as 'cvt_*'.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the report.")] = Path("conformance"),
    lanes: Annotated[int, typer.Option(help="How many lanes each kernel has: a multiple of 128.")] = 8192,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the random operands.")] = 0,
    list_only: Annotated[bool, typer.Option("--list", help="Name the kernels, and run nothing.")] = False,
    against: Against = None,
    arch: OwnArch = None,
    workers: Workers = None,
) -> None:
    """Run every instruction on the simulator and the GPU, and write a report. The exit code is 1 if any differs."""
    from lanewise.backend.conform import suite
    from lanewise.backend.conform.report import SuiteReport
    from lanewise.sim.progress import Progress
    from lanewise.specs.architectures import architecture

    if list_only:
        print("\n".join(suite.chosen_kernels(architecture(arch or "sm_90"), kernels)))
        return
    _check_folder(output)
    sides, report = _sides(arch, against), SuiteReport()
    names = suite.chosen_kernels(sides.common, kernels)
    with Progress(len(names), "kernels") as progress:
        for part in suite.run(sides, names, seed, lanes, output, workers):
            report.merge(part)
            progress(1)
    path = report.save(output, sides, {"seed": seed, "lanes": lanes, "kernels": kernels or ["*"]})
    print(report.summary(sides, _SPELLINGS_SHOWN))
    print(f"wrote {path}")
    raise typer.Exit(0 if report.passed else 1)


def measure(
    paths: Annotated[list[Path] | None, typer.Argument(help="Recorded launches to run too, or their folders.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("measurements.zip"),
    sample: Annotated[bool, typer.Option("--sample", help="Try each thing on a few inputs only.")] = False,
    kernels: Annotated[list[str] | None, typer.Option(help="Only the suite's kernels named like this.")] = None,
    against: Against = None,
    arch: OwnArch = None,
    workers: Workers = None,
) -> None:
    """Measure all that is only inferred for the GPU, and write one file to send back. Exit code 1 if any differs."""
    from lanewise.backend.measure.run import Measurement

    if output.exists():
        raise InputError(f"{output} exists; move it, or give another --output")
    if against and not sample:
        raise InputError("--against goes with --sample, as a simulated card would take hours over every input")
    _check_folder(output.parent)
    launches, sides = launch_files(paths or []), _sides(arch, against)
    measurement = Measurement(sides, launches, kernels, sample, workers, partial(print, flush=True))
    output.parent.mkdir(parents=True, exist_ok=True)
    print(f"{sides.arch} against the {sides.name}", flush=True)
    measurement.write(output)
    raise typer.Exit(0 if measurement.agrees else 1)


COMMANDS = [fuzz, conform, measure]
