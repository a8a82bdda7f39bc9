"""A bar for a long run on a terminal."""

from __future__ import annotations

import multiprocessing
import sys
import time
from types import TracebackType
from typing import Any

QUIET_SECONDS = 1.5


class Progress:
    """Call it with the number of items just finished."""

    def __init__(self, total: int, unit: str) -> None:
        self.total, self.unit, self.done = total, unit, 0
        self.started = time.monotonic()
        self._shows = sys.stderr is not None and sys.stderr.isatty() and multiprocessing.parent_process() is None
        self._bar: Any = None
        self._drawn = 0.0

    def __call__(self, finished: int) -> None:
        self.done += finished
        if self._shows and (now := time.monotonic()) > max(self.started + QUIET_SECONDS, self._drawn + 0.1):
            self._drawn = now
            self._draw()

    def _draw(self) -> None:
        if self._bar is None:
            from rich import console, progress

            columns = (progress.SpinnerColumn(), progress.BarColumn(), progress.MofNCompleteColumn(), self.unit)
            self._bar = progress.Progress(
                *columns,
                progress.TimeRemainingColumn(),
                console=console.Console(stderr=True),
                transient=True,
                auto_refresh=False,
            )
            self._task = self._bar.add_task("", total=self.total)
            self._bar.start()
        self._bar.update(self._task, completed=self.done, refresh=True)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._bar is not None:
            self._bar.stop()
