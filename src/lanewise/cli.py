"""The command line."""

import pkgutil
import sys
from importlib import import_module

import typer

from lanewise.specs.errors import LanewiseError, RunError

from . import commands
from .options import BAD_INPUT


def build() -> typer.Typer:
    app = typer.Typer(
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


def main(arguments: list[str] | None = None) -> None:
    try:
        build()(arguments, prog_name="lanewise")
    except (LanewiseError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, RunError) else BAD_INPUT)
