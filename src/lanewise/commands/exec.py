"""The command that runs another command with a simulated card."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from lanewise.options import option
from lanewise.specs.errors import InputError


def exec(
    command: Annotated[list[str], typer.Argument(help="The command and its arguments.", show_default=False)],
    arch: Annotated[str | None, option("The card. By default sm_90, or with --diff the real one.", "CARD")] = None,
    check: Annotated[bool, typer.Option("--check", help="Check each distinct kernel and launch shape.")] = False,
    diff: Annotated[bool, typer.Option("--diff", help="Run each launch on the real card too, and compare.")] = False,
    save: Annotated[Path | None, option("Keep each distinct launch in this folder.", "FOLDER")] = None,
    accept: Annotated[Path | None, option("Findings to accept: lines such as `race kernel.py:12`.", "FILE")] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results as JSON.", metavar="FILE")] = None,
    sarif: Annotated[Path | None, option("Write the results as SARIF.", "FILE")] = None,
    max_instructions: Annotated[int | None, typer.Option(min=1, help="Stop a kernel that runs longer.")] = None,
) -> None:
    """Run a CUDA or Python program, a .cu file, or a test suite, with a simulated card in place of a real one.

    The exit code is the command's. If that is 0, it is 1 for a finding or a difference, and 3 for an incomplete check.
    """
    from lanewise.backend.programs.accepted import read_accepted
    from lanewise.backend.programs.command import checked_settings, run_command
    from lanewise.backend.programs.formats import as_json, as_sarif
    from lanewise.backend.programs.summary import Summary

    reports = [(path, form) for path, form in ((json_file, as_json), (sarif, as_sarif)) if path]
    for path, _ in reports:
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(f"cannot write {path}: it is a folder, or not in one that can be written")
    if json_file and sarif and json_file.resolve() == sarif.resolve():
        raise InputError("--json and --sarif name the same file")
    if accept and not check:
        raise InputError("--accept goes with --check")
    accepted = read_accepted(accept) if accept else []
    summary = Summary(replace(checked_settings(arch, check, diff, save), max_instructions=max_instructions), accepted)
    code = run_command(command, summary)
    print(summary, file=sys.stderr)
    for path, form in reports:
        from lanewise.ptx.launches.writer import replacing  # which needs numpy, and most commands do not

        with replacing(path) as file:
            file.write(json.dumps(form(summary, code), indent=1).encode())
    raise typer.Exit(code or summary.exit_code)


# Options after the first word of the command are the command's own.
exec.context_settings = {"allow_interspersed_args": False}  # type: ignore[attr-defined]

COMMANDS = (exec,)
