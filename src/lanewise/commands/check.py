"""The command that finds a launch's races, hazards and bad addresses: check."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lanewise.inputs import Given
from lanewise.options import (
    BAD_INPUT,
    Arch,
    Chosen,
    Limit,
    Scheduler,
    chosen_ctas,
    launch_files,
    option_groups,
    over_files,
)

if TYPE_CHECKING:
    from lanewise.ptx.launches.launch import Launch
    from lanewise.sim.check.report import Report

FINDINGS, INCOMPLETE = 1, 3


def check_one(launch: Launch, arch: str, options: dict[str, Any]) -> tuple[int, Report]:
    from lanewise.sim.check.checker import check

    report = check(launch, arch, **options)
    return FINDINGS if report.findings else 0 if report.complete else INCOMPLETE, report


@option_groups
def check(
    paths: Annotated[list[Path], typer.Argument(help="Launch files, folders of them, or a .ptx or .cu file.")],
    given: Given,
    arch: Arch = "sm_90",
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each launch.")] = False,
    traffic: Annotated[bool, typer.Option(help="List each memory instruction's bank conflicts and sectors.")] = False,
    cta: Chosen = None,
    scheduler: Scheduler = None,
    max_instructions: Limit = None,
    schedules: Annotated[
        int | None, typer.Option(min=0, help="How many other schedules to try. By default 3 to 8, if they can matter.")
    ] = None,
) -> None:
    """Find races, async hazards, bad addresses and undefined values.

    Exit code 0 clean, 1 findings, 2 bad input, 3 incomplete.
    """
    cases, codes = launch_files(paths), set()
    options: dict[str, Any] = {"ctas": chosen_ctas(cta), "schedules": schedules}
    options |= {"max_instructions": max_instructions} if max_instructions else {}
    for path, code, report in over_files(
        check_one, cases, scheduler, arch, options, load=lambda path: given.launch(path, arch)
    ):
        codes.add(code)
        if isinstance(report, str):
            typer.echo(
                json.dumps({"path": str(path), "error": report}) if as_json else f"{path}: {report}", err=not as_json
            )
        elif as_json:
            print(json.dumps({"path": str(path), **json.loads(report.to_json())}))
        else:
            print(f"{path}:\n" * (len(cases) > 1), end="")
            for row in report.traffic if traffic else ():
                cost = (
                    f"{row.sectors:,} sectors"
                    if row.conflict_degree is None
                    else f"conflict degree {row.conflict_degree}"
                )
                print(f"PTX line {row.place.ptx_line}: {row.instruction}: {row.requests:,} requests, {cost}")
            print(report, flush=True)
    raise typer.Exit(next((code for code in (FINDINGS, BAD_INPUT, INCOMPLETE) if code in codes), 0))


COMMANDS = [check]
