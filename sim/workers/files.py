"""One job over many launch files, here or on an executor."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, TypeVar

from lanewise.ptx.launches.launch import Launch
from lanewise.specs.errors import LanewiseError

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
    futures = (executor.submit(_attempt, job, _attempt(load, path), *arguments) for path in paths)
    running = deque(itertools.islice(futures, IN_FLIGHT))
    while running:
        yield running.popleft().result()
        running.extend(itertools.islice(futures, 1))


def _attempt(job: Callable[..., Result], subject: Any, *arguments: Any) -> Result | LanewiseError:
    try:
        return subject if isinstance(subject, LanewiseError) else job(subject, *arguments)
    except LanewiseError as error:
        return error
