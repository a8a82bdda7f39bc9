"""The command line."""

import io
import os
import pkgutil
import sys
import traceback
import warnings
from importlib import import_module
from typing import Any

import typer
from typer.core import TyperGroup

from lanewise.specs.errors import LanewiseError, RunError, out_of_memory
from lanewise.specs.host import in_default_mode

from . import commands
from .options import BAD_INPUT


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # typer's exit code for it would mean a finding
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails too
            sys.exit(BAD_INPUT)  # with no message, as standard error may be the same pipe


def build() -> typer.Typer:
    app = typer.Typer(
        cls=_Commands,
        help="Run NVIDIA PTX on a CPU with the GPU's own bits.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
    for module in pkgutil.iter_modules(commands.__path__):
        for command in import_module(f".{module.name}", commands.__name__).COMMANDS:
            app.command(context_settings=getattr(command, "context_settings", None))(command)
    return app


@in_default_mode
def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a kernel may print what the terminal cannot show
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            build()(arguments, prog_name="lanewise")
    except (LanewiseError, OSError, MemoryError, ImportError) as error:  # a library may not fit in memory either
        print(f"error: {out_of_memory(error) if isinstance(error, MemoryError) else error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, RunError) else BAD_INPUT)
    except Exception:
        traceback.print_exc()  # a fault of lanewise's own; Python's exit code would mean a finding
        sys.exit(BAD_INPUT)
