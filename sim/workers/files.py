"""One job over many launch files, here or on an executor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, TypeVar

from lanewise.ptx.launches.launch import Launch
from lanewise.specs.errors import LanewiseError, out_of_memory
from lanewise.specs.host import in_default_mode

from .pool import in_flight

Result = TypeVar("Result")
Loader = Callable[[Path], Launch]
IN_FLIGHT = 64


def each_launch(
    job: Callable[..., Result],
    paths: Iterable[Path],
    *arguments: Any,
    executor: Executor | None = None,
    load: Loader = Launch.load,
) -> Iterator[Result | LanewiseError]:
    """`job(launch, *arguments)` for each file in order, or the error that it met. Workers need not see the files."""
    if executor is None:
        yield from (_attempt(job, _attempt(load, path), *arguments) for path in paths)
        return
    for _, future in in_flight(
        lambda path: executor.submit(_attempt, job, _attempt(load, path), *arguments), paths, IN_FLIGHT
    ):
        yield future.result()


@in_default_mode
def _attempt(job: Callable[..., Result], subject: Any, *arguments: Any) -> Result | LanewiseError:
    try:
        return subject if isinstance(subject, LanewiseError) else job(subject, *arguments)
    except LanewiseError as error:
        return error
    except MemoryError as error:
        return out_of_memory(error)
