"""Work runs as it is submitted, unless a kernel waits for what the program has yet to do, such as set a flag.

Such a kernel changes nothing. It is tried again, with all that comes after it, when the host asks for the result.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from lanewise.backend.programs.session import Stalled
from lanewise.sim.device.order import Clock, Moment

from .work import Work

if TYPE_CHECKING:
    from .process import Process


class Backlog:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._held: list[tuple[Work, Moment]] = []

    def holds(self, clock: Clock) -> bool:
        """Whether any of the work that this clock counts has yet to run."""
        return any(moment.is_in(clock) for _, moment in self._held)

    def put(self, work: Work, moment: Moment) -> None:
        try:
            if not self.holds(moment.clock):
                return self._run(work, moment)
        except Stalled:
            pass
        self._held.append((work.for_later(), moment))

    def retry(self) -> None:
        while self._held:
            held, self._held = self._held, []
            for work, moment in held:
                self.put(work, moment)
            if len(self._held) == len(held):
                return

    def finish(self, clock: Clock | None) -> None:
        """What the clock counts, or everything, can wait no longer."""
        self.retry()
        while due := next((pair for pair in self._held if clock is None or pair[1].is_in(clock)), None):
            self._held.remove(due)
            self._run(due[0].at_last(), due[1])
            self.retry()

    def _run(self, work: Work, moment: Moment) -> None:
        if not self._process.failure:
            work.run(self._process, moment)
