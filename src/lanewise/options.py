"""Arguments and options that several commands share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from lanewise.specs.errors import InputError, LanewiseError, RunError

BAD_INPUT = 2

Arch = Annotated[str, typer.Option(help="The card to model: sm_80, sm_86, sm_89, sm_90, sm_100 or sm_120.")]
Cases = Annotated[list[Path], typer.Argument(help="Launch files, or folders of them.")]
Workers = Annotated[int | None, typer.Option(min=1, help="How many cores to use. By default, all.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on the Dask cluster with this scheduler.")]
Chosen = Annotated[list[str] | None, typer.Option(metavar="X[,Y[,Z]]", help="Run only this CTA. May be repeated.")]
Seed = Annotated[int | None, typer.Option(metavar="SEED", help="Run in another legal order.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Stop a kernel that runs longer than this.")]


def option(help: str, metavar: str = "TEXT") -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=False)


def option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Each parameter of the command that is a dataclass becomes an option for each field, after its other options."""
    own = inspect.signature(command, eval_str=True).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}
    members = {name: inspect.get_annotations(group, eval_str=True) for name, group in groups.items()}
    parameters = [p for p in own if p.name not in groups] + [
        inspect.Parameter(field, inspect.Parameter.KEYWORD_ONLY, default=getattr(group, field), annotation=hint)
        for name, group in groups.items()
        for field, hint in members[name].items()
    ]

    @functools.wraps(command)
    def run(**options: Any) -> None:
        for name, group in groups.items():
            options[name] = group(**{field: options.pop(field) for field in members[name]})
        command(**options)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def integers(name: str, text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.strip("()[] ").split(","))
    except ValueError:
        raise InputError(f"{name} takes integers with commas between them, not {text!r}") from None


def chosen_ctas(texts: list[str] | None) -> list[tuple[int, ...]] | None:
    return [integers("--cta", text) for text in texts] if texts else None


def launch_files(paths: list[Path]) -> list[Path]:
    found = []
    for path in paths:
        inside = sorted(path.rglob("*.zip")) if path.is_dir() else [path]
        if not inside:
            raise InputError(f"{path} holds no launch files (.zip)")
        found += inside
    return found


@contextmanager
def executor_at(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask: install lanewise with its `dask` extra") from None
    try:
        client = Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from None
    with client:
        yield client.get_executor(pure=False)


Job = Callable[..., tuple[int, Any]]


def over_files(
    job: Job, paths: list[Path], scheduler: str | None, *arguments: Any, **loading: Any
) -> Iterator[tuple[Path, int, Any]]:
    """The exit code and result of `job(launch, *arguments)` for each file, in order. One bad file stops no other."""
    from lanewise.sim.workers.files import each_launch

    with executor_at(scheduler) as executor:
        for path, outcome in zip(paths, each_launch(job, paths, *arguments, executor=executor, **loading), strict=True):
            if isinstance(outcome, LanewiseError):
                yield path, 1 if isinstance(outcome, RunError) else BAD_INPUT, f"error: {outcome}"
            else:
                yield path, *outcome
