"""The commands that run a launch on a GPU, to save its answers or compare them: record and diff."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from lanewise.inputs import Case, Given
from lanewise.options import BAD_INPUT, Cases, launch_files, option_groups
from lanewise.specs.errors import InputError, LanewiseError

Timeout = Annotated[float, typer.Option(help="Stop a kernel on the GPU after this many seconds.")]


def record(
    paths: Cases,
    out: Annotated[Path | None, typer.Option(help="A .zip file or a folder to write to. By default, in place.")] = None,
    runs: Annotated[int, typer.Option(min=1, help="Run each this often, to see whether its bits repeat.")] = 3,
    timeout: Timeout = 60,
    force: Annotated[bool, typer.Option("--force", help="Replace an earlier recording.")] = False,
) -> None:
    """Run launches on the GPU, and save them with its answers, for replay anywhere."""
    from lanewise.backend.gpu.record import record_files

    targets = _targets(paths, out)
    failures = 0
    for path, result in record_files(targets, timeout, runs, replace=force):
        if isinstance(result, LanewiseError):
            failures += 1
            print(f"{path}: error: {result}", file=sys.stderr, flush=True)
        else:
            origin = result.notes["recorded"]
            warning = "; its bits change from run to run" if origin.get("repeatable") is False else ""
            print(f"{targets[path]}: recorded on the {origin['gpu']}{warning}", flush=True)
    raise typer.Exit(BAD_INPUT if failures else 0)


def _targets(paths: list[Path], out: Path | None) -> dict[Path, Path]:
    targets = {}
    for path in paths:
        for file in launch_files([path]):
            name = file.relative_to(path) if path.is_dir() else file.name
            targets[file] = file if out is None else out if out.suffix == ".zip" else out / name
    if len(set(targets.values())) < len(targets):
        raise InputError(f"several launches would be written to one file in {out}; record them to different places")
    return targets


@option_groups
def diff(
    case: Case,
    given: Given,
    arch: Annotated[str | None, typer.Option(help="The card to model. By default, the one compared with.")] = None,
    against: Annotated[
        str | None,
        typer.Option(help="gpu, recorded, or an architecture to simulate. By default the GPU, or else the recording."),
    ] = None,
    search: Annotated[bool, typer.Option(help="Find the first instruction that differs.")] = True,
    timeout: Timeout = 60,
) -> None:
    """Compare the simulator with the GPU, a recording or another architecture. Exit code 1 on a difference."""
    from lanewise.backend.diff import run as backend

    launch = given.launch(case, _oldest(arch, against) if case.suffix.lower() in (".cu", ".ptx") else None)
    report = backend.diff(launch, arch, against, search=search, timeout=timeout)
    print(report)
    raise typer.Exit(1 if report else 0)


def _oldest(arch: str | None, against: str | None) -> str:
    """The architecture to compile for, or to take from cuobjdump's output, so that both sides can run the kernel."""
    from lanewise.backend.gpu.run import card
    from lanewise.specs.architectures import target_number

    names = [card().arch, arch] if against in (None, "gpu") else [against, arch or "sm_80"]
    return min((name for name in names if name and name.startswith("sm_")), key=target_number, default="sm_90")


COMMANDS = [diff, record]
