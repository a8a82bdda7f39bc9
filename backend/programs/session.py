"""One process's launches: each is run on its device, and examined as the settings ask."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from lanewise.ptx.names import demangled
from lanewise.sim.check.report import Finding
from lanewise.sim.device.calls import DeviceCall
from lanewise.sim.device.device import Device
from lanewise.sim.device.order import Moment
from lanewise.sim.device.repeats import Repeats
from lanewise.sim.engine.faults import FailedAssertion, Fault, Kind
from lanewise.sim.engine.machine import Machine
from lanewise.sim.history.footprints import Contact, run_with_footprints
from lanewise.sim.history.history import ProgramHistory
from lanewise.sim.history.races import Operation
from lanewise.sim.plan import MAX_INSTRUCTIONS
from lanewise.sim.simulate import Run, run_staged
from lanewise.specs.errors import RunError, SetupError, UnsupportedError

from .copies import Copies
from .events import LaunchEvent, current_test, host_line
from .examiner import Examiner
from .replayed_heap import with_replayed_heap
from .shapes import outcome_of, shape_of
from .summary import Summary

if TYPE_CHECKING:
    from .hooks import Installation

_LAUNCHED, _REPEATED = LaunchEvent("launched"), LaunchEvent("repeated")


class Stalled(Exception):
    """A kernel polls memory that none of its own threads will change. It has had no effect."""


@dataclass(frozen=True)
class Submission:
    """A launch in a stream."""

    moment: Moment
    write: Callable[[str], object]  # takes what the kernel prints
    constants: str = ""
    key: Hashable = None  # equal for launches of one kernel, sizes and parameters, whose result may then be known
    may_stall: bool = False


class _Thread(threading.local):
    tuning = False


class Session:
    def __init__(self, installation: Installation) -> None:
        self.installation = installation
        self.device = Device(installation.settings.arch)
        self._thread = _Thread()
        self._count = 0
        self.copies = Copies()
        self.order, self._repeats = installation.order, Repeats(self.device.heap)
        self.start_afresh()

    def start_afresh(self) -> Summary:
        self._examiner = Examiner(self.installation, self.copies)
        self._inferred: set[str] = set()  # the rules that have been told
        self._seen: dict[Hashable, set[Hashable]] = {}  # the outcomes of each kernel and shape
        self.history = ProgramHistory(self.device.heap, self.order) if self.installation.settings.check else None
        self._repeats.clear()
        return self._examiner.summary

    @property
    def shape_count(self) -> int:
        return len(self._seen)

    @contextmanager
    def tuning(self) -> Iterator[None]:
        """Launches made only to be timed. They are not run, but they are checked: a card may pick any of them."""
        before, self._thread.tuning = self._thread.tuning, True
        try:
            yield
        finally:
            self._thread.tuning = before

    @contextmanager
    def attempt(self, kernel: str, constants: str = "") -> Iterator[None]:
        """Round a launch. A program may catch the error of one that cannot be simulated, and carry on without it."""
        try:
            yield
        except (UnsupportedError, SetupError, MemoryError) as error:
            about = _about(kernel, constants, 0 if self._thread.tuning else self._count + 1)
            self.leave_out(f"the launch was not simulated: {error}", about)
            raise

    def leave_out(self, why: str, about: LaunchEvent = _LAUNCHED) -> bool:
        """Part of the program did not run. Says so only if that leaves a check or a comparison incomplete."""
        if matters := self.installation.settings.check or self.installation.settings.diff:
            self._examiner.say("incomplete", why, about)
        return matters

    def follow(
        self, operation: Callable[[ProgramHistory], Iterable[Finding]], about: LaunchEvent | None = None
    ) -> None:
        """Under --check, tells the history of an operation that is about to take effect."""
        for finding in operation(self.history) if self.history else ():
            self._examiner.tell(self._examiner.found(finding, replace(about or _about("", "", 0), spans_launches=True)))

    def launch(self, call: DeviceCall, moment: Moment, constants: str = "") -> None:
        if error := self._run(call, Submission(moment, sys.stdout.write, constants)):
            raise _as_cuda_says(error, call.given.kernel.name) from None

    def submit(self, name: str, call: Callable[[], DeviceCall], given: Submission) -> RunError | None:
        known = self._repeats.find(given.key)
        if not known or (self.history and self.history.holes(known.note)):
            return self._run(call(), given)
        self._count += 1
        changes = self._repeats.apply(given.key, known)
        if self.history:
            self.history.define(known.note)
            repeat = Operation(demangled(name), given.moment, known.note, lambda window, runs: changes)
            self.follow(lambda history: history.races.add(repeat), _about(name, "", self._count))
        self._examiner.tell(_REPEATED)
        given.write(known.printed)
        return None

    def _run(self, call: DeviceCall, given: Submission) -> RunError | None:
        settings, is_trial, examiner = self.installation.settings, self._thread.tuning, self._examiner
        kernel = call.given.kernel
        with self.device.lock:
            shape = shape_of(call) if settings.check or settings.save else None
            if is_trial and (not settings.check or (kernel, shape) in self._seen):
                return None
            plan, started = call.plan(settings.max_instructions or MAX_INSTRUCTIONS), time.perf_counter()
            touches: list[Contact] = []
            if self.history and not is_trial:
                machine, error, touches, steps = run_with_footprints(plan)
                plan = replace(plan, max_instructions=min(4 * steps + 1000, plan.max_instructions))  # for garbage
            else:
                machine, error = run_staged(plan)
            seconds = time.perf_counter() - started
            if given.may_stall and _polls_in_vain(machine, error):
                raise Stalled
            self._count += not is_trial
            outcome = outcome_of(call, machine.grid, error) if shape else None
            is_new = shape is not None and outcome not in self._seen.get((kernel, shape), ())
            compares = settings.diff and not (is_trial or error)  # a faulty kernel could hang the card
            number = 0 if is_trial else self._count
            about = _about(kernel.name, given.constants, number) if shape or compares else _LAUNCHED
            if not is_trial:
                ran = demangled(kernel.name) if self.history else "", given.moment, touches, plan, machine, error
                self.follow(lambda history: history.launch(*ran), about)
            if is_new:
                about = examiner.examine(call, machine.grid, error, about, (shape, outcome))
                self._seen.setdefault((kernel, shape), set()).add(outcome)
            if is_trial:
                return None
            examiner.tell(_LAUNCHED)
            for rule in machine.inferred.keys() - self._inferred:
                self._inferred.add(rule)
                examiner.tell(LaunchEvent("inferred", message=rule))
            given.write("".join(machine.printed))
            if error:
                return error
            if given.key:
                self._repeats.keep(given.key, machine, seconds, touches)
            value = with_replayed_heap(call.value(machine.grid, around_views=True), machine.grid) if compares else None
            before = value.copy() if value else None
            machine.grid.commit()
            if before and value:
                examiner.compare(before, value, Run.of(machine), about, (shape, outcome))
            return None


def _polls_in_vain(machine: Machine, error: RunError | None) -> bool:
    return isinstance(error, Fault) and error.kind is Kind.DEADLOCK and machine.program.communicates


def _about(kernel: str, constants: str, number: int) -> LaunchEvent:
    return replace(_LAUNCHED, kernel=kernel, constants=constants, host=host_line(), test=current_test(), number=number)


def _as_cuda_says(error: RunError, kernel: str) -> RunError:
    """Programs look for these words."""
    words = "device-side assert triggered" if isinstance(error, FailedAssertion) else "the kernel failed"
    return RunError(f"CUDA error: {words} in {kernel}, on lanewise's simulated card\n{error}")
