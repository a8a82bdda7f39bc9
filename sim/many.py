"""One job over many launch files, here or on an executor."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, TypeVar

from ..ptx.launch import Launch
from ..specs.errors import LanewiseError

Result = TypeVar("Result")
IN_FLIGHT = 64


def each_launch(
    job: Callable[..., Result], paths: Iterable[Path], *arguments: Any, executor: Executor | None = None
) -> Iterator[Result | LanewiseError]:
    """`job(launch, *arguments)` for each file in order, or the error that it met. Workers need not see the files."""
    if executor is None:
        yield from (_attempt(job, _load(path), *arguments) for path in paths)
        return
    futures = (executor.submit(_attempt, job, _load(path), *arguments) for path in paths)
    running = deque(itertools.islice(futures, IN_FLIGHT))
    while running:
        yield running.popleft().result()
        running.extend(itertools.islice(futures, 1))


def _load(path: Path) -> Launch | LanewiseError:
    try:
        return Launch.load(path)
    except LanewiseError as error:
        return error


def _attempt(job: Callable[..., Result], launch: Launch | LanewiseError, *arguments: Any) -> Result | LanewiseError:
    try:
        return launch if isinstance(launch, LanewiseError) else job(launch, *arguments)
    except LanewiseError as error:
        return error
