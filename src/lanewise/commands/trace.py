"""The command that prints what each instruction of a launch wrote: trace."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from lanewise.inputs import Case, Given
from lanewise.options import Arch, Limit, chosen_ctas, integers, option_groups


def _filter(metavar: str, help: str) -> object:
    return typer.Option(metavar=metavar, help=f"{help} May be repeated.")


def _numbers(name: str, texts: list[str] | None) -> list[int]:
    return [number for text in texts or () for number in integers(name, text)]


@option_groups
def trace(
    case: Case,
    given: Given,
    arch: Arch = "sm_90",
    cta: Annotated[list[str] | None, _filter("X[,Y[,Z]]", "Only this CTA.")] = None,
    warp: Annotated[list[str] | None, _filter("N[,N...]", "Only these warps of each CTA.")] = None,
    lane: Annotated[list[str] | None, _filter("N[,N...]", "Only these lanes of each warp.")] = None,
    line: Annotated[list[str] | None, _filter("[FILE:]N", "Only this source line.")] = None,
    ptx_line: Annotated[list[str] | None, _filter("N[,N...]", "Only these PTX lines.")] = None,
    opcode: Annotated[list[str] | None, _filter("NAME", "Only instructions such as mma or st.shared.")] = None,
    origins: Annotated[bool, typer.Option("--origins", help="Name input elements in place of their values.")] = False,
    max_instructions: Limit = None,
) -> None:
    """Print a line for each instruction that a warp executes, with the registers and memory that it wrote."""
    from lanewise.sim.debug.trace import trace as run
    from lanewise.sim.plan import MAX_INSTRUCTIONS

    launch = given.launch(case, arch)
    try:
        run(
            launch,
            lambda text: print(text, flush=True),
            arch,
            ctas=chosen_ctas(cta),
            warps=_numbers("--warp", warp),
            lanes=_numbers("--lane", lane),
            lines=line or (),
            ptx_lines=_numbers("--ptx-line", ptx_line),
            opcodes=opcode or (),
            origins=origins,
            max_instructions=max_instructions or MAX_INSTRUCTIONS,
        )
    except BrokenPipeError:
        # The reader has seen enough. Python flushes once more as it exits, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


COMMANDS = [trace]
