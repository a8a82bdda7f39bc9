"""One process's launches: each is run on its device, and checked, saved and compared as the settings ask."""

from __future__ import annotations

import hashlib
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lanewise.backend.compare import compare
from lanewise.backend.diff.run import diff
from lanewise.backend.gpu.run import run_on_gpu
from lanewise.ptx.launches.addresses import likely_pointers, window_address, window_of
from lanewise.ptx.launches.arrays import address, root_address
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.relocation import raw_words
from lanewise.ptx.launches.tensor_map import TensorMap
from lanewise.ptx.launches.values import Argument, Struct
from lanewise.sim.check.checker import check
from lanewise.sim.check.report import Finding, Report
from lanewise.sim.device.calls import DeviceCall
from lanewise.sim.device.device import Device
from lanewise.sim.device.order import HostOrder, Moment
from lanewise.sim.device.repeats import Repeats
from lanewise.sim.engine.faults import FailedAssertion, Fault
from lanewise.sim.engine.grid import Grid
from lanewise.sim.plan import MAX_INSTRUCTIONS
from lanewise.sim.simulate import Run, run_staged
from lanewise.specs.errors import LanewiseError, RunError, SetupError, UnsupportedError

from .copies import Copies
from .events import LaunchEvent, What, current_test, host_line
from .replayed_heap import with_replayed_heap, without_table
from .summary import Summary

if TYPE_CHECKING:
    from .hooks import Installation

_LAUNCHED, _REPEATED = LaunchEvent("launched"), LaunchEvent("repeated")


class _Thread(threading.local):
    tuning = False


class Session:
    def __init__(self, installation: Installation) -> None:
        self.installation = installation
        self.device = Device(installation.settings.arch)
        self._thread = _Thread()
        self._count = 0
        self.copies = Copies()
        self.order, self._repeats = HostOrder(), Repeats(self.device.heap)
        self.start_afresh()

    def start_afresh(self) -> Summary:
        self.summary = Summary(self.installation.settings)
        self._seen: dict[Hashable, set[Hashable]] = {}  # the outcomes of each kernel and shape
        self._traced: set[object] = set()
        return self.summary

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
            self._say("incomplete", why, about)
        return matters

    def launch(self, call: DeviceCall, constants: str = "") -> None:
        if error := self._run(call, constants, sys.stdout.write):
            raise _as_cuda_says(error, call.given.kernel.name) from None

    def submit(
        self, key: Hashable, call: Callable[[], DeviceCall], moment: Moment, write: Callable[[str], object]
    ) -> RunError | None:
        """A launch in a stream. `key` is equal for those of one kernel, sizes and parameters."""
        if not (known := self._repeats.find(key)):
            return self._run(call(), "", write, key)
        self._repeats.apply(key, known)
        self._count += 1
        self._tell(_REPEATED)
        write(known.printed)
        return None

    def _run(
        self, call: DeviceCall, constants: str, write: Callable[[str], object], key: Hashable = None
    ) -> RunError | None:
        settings, is_trial = self.installation.settings, self._thread.tuning
        name = call.given.kernel.name
        with self.device.lock:
            shape = _shape(call) if settings.check or settings.save else None
            if is_trial and (not settings.check or (call.given.kernel, shape) in self._seen):
                return None
            started = time.perf_counter()
            machine, error = run_staged(call.plan(settings.max_instructions or MAX_INSTRUCTIONS))
            seconds = time.perf_counter() - started
            self._count += not is_trial
            outcome = _outcome(call, machine.grid, error) if shape else None
            is_new = shape is not None and outcome not in self._seen.get((call.given.kernel, shape), ())
            compares = settings.diff and not (is_trial or error)  # a faulty kernel could hang the card
            value = with_replayed_heap(call.value(machine.grid, around_views=True), machine.grid) if compares else None
            about = _about(name, constants, 0 if is_trial else self._count) if is_new or compares else _LAUNCHED
            identity = shape, outcome
            if is_new:
                about = self._examine(call, machine.grid, about, identity)
                self._seen.setdefault((call.given.kernel, shape), set()).add(outcome)
            if is_trial:
                return None
            self._tell(_LAUNCHED)
            write("".join(machine.printed))
            if error:
                return error
            if key:
                self._repeats.keep(key, machine, seconds, None)
            before = value.copy() if value else None
            machine.grid.commit()
            if before and value:
                self._compare(before, value, Run.of(machine), about, identity)
            return None

    def _examine(self, call: DeviceCall, run: Grid, about: LaunchEvent, identity: object) -> LaunchEvent:
        settings = self.installation.settings
        report = self._check(call.value(run)) if settings.check else Report()
        if settings.save:
            # A file with findings shows them again, and any other runs again even if the kernel leaves a view.
            about = self._save(call.value(run, around_views=not report.findings), about, identity)
        if settings.check:
            self._tell(LaunchEvent("checked"))
        for finding in report.findings:
            self._tell(self._found(finding, about))
        for why in report.unchecked:
            self._say("incomplete", why, about)
        return about

    def _found(self, finding: Finding, about: LaunchEvent) -> LaunchEvent:
        given = [(place.file, place.line or place.ptx_line) for place in finding.places]
        places = tuple(self.copies.original(*place) for place in given)
        lines = [str(finding).removeprefix(f"{finding.kind}: ")]
        lines += ["  which torch.compile copied from {}:{}".format(*p) for p in dict.fromkeys(places) if p not in given]
        return replace(about, what="finding", kind=str(finding.kind), message="\n".join(lines), places=places)

    def _check(self, launch: Launch) -> Report:
        return check(
            launch, self.device.arch, max_instructions=self.installation.settings.max_instructions or MAX_INSTRUCTIONS
        )

    def _save(self, launch: Launch, about: LaunchEvent, identity: object) -> LaunchEvent:
        """The name says which test or line launched it, so that processes do not clash and a rerun replaces it."""
        where = about.test or "{}:{}".format(*about.host or ("?", 0))
        launch.notes["about"] = f"{launch.kernel.name}, launched by {about.test or Path(where).name}"
        content = (where, launch.kernel.ptx, identity)
        digest = hashlib.sha256(repr(content).encode()).hexdigest()[:10]
        name = re.sub(r"[^A-Za-z0-9_]", "_", launch.kernel.name)[:80]
        path = Path(str(self.installation.settings.save), f"{name}_{digest}.zip")
        try:
            launch.save(path)
        except LanewiseError as error:
            self._say("incomplete", f"the launch was not saved: {error}", about)
            return about
        self._tell(LaunchEvent("saved"))
        return replace(about, saved=str(path))

    def _compare(self, before: Launch, simulated: Launch, run: Run, about: LaunchEvent, identity: object) -> None:
        on_card = before.copy()
        try:
            run_on_gpu(on_card)
        except LanewiseError as error:
            self._say("incomplete", f"the launch was not compared: {error}", about)
            return
        self._tell(LaunchEvent("compared"))
        if difference := compare(without_table(simulated), without_table(on_card), "GPU"):
            if self.installation.settings.save and not about.saved:
                about = self._save(before, about, identity)
            story = self._explained(before, difference.details())
            self._say("difference", "\n".join([*story, f"note: the simulator {run}"] if str(run) else story), about)

    def _explained(self, launch: Launch, details: str) -> list[str]:
        """The first instruction that differs, and what the checker makes of it. That is slow, so once for a kernel."""
        if launch.kernel in self._traced:
            return [details]
        self._traced.add(launch.kernel)
        try:
            again, findings = diff(launch, self.device.arch, "gpu"), self._check(launch).findings
        except LanewiseError:
            return [details]
        story = (
            [str(again)] if again else [details, "note: the GPU agreed on another run, so its schedule decides this"]
        )
        return [*story, *(f"note: check finds {finding}" for finding in findings[:1])]

    def _say(self, what: What, message: str, about: LaunchEvent) -> None:
        self._tell(replace(about, what=what, message=message))

    def _tell(self, event: LaunchEvent) -> None:
        """To `lanewise exec`, whose standard error no test runner has captured; or else to the user."""
        is_told = False
        if path := self.installation.settings.journal:
            # It is gone if this process has outlived the command.
            with suppress(FileNotFoundError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", 0) as journal:
                is_told = bool(journal.write(event.to_line()))
        self.summary.add(event, quietly=is_told)


def _about(kernel: str, constants: str, number: int) -> LaunchEvent:
    return replace(_LAUNCHED, kernel=kernel, constants=constants, host=host_line(), test=current_test(), number=number)


def _shape(call: DeviceCall) -> Hashable:
    """A kernel's launches of one shape differ only in their floats, and in what their arrays hold."""
    launch = call.given
    blocks = list(call.blocks)
    homes = [(blocks.index(block := call.device.block_of(a)), block.array().nbytes) for a in launch.buffers.values()]
    return launch.grid, launch.block, launch.shared_bytes, *map(_outline, launch.args), *homes


def _outcome(call: DeviceCall, run: Grid, error: RunError | None) -> Hashable:
    """What the run has shown of those contents: the sizes of what it reached by stored pointers, and how it failed."""
    given = {block.address for block in call.blocks}
    reached = sorted(region.size for region in run.globals.values() if region.start not in given)
    return tuple(reached), (error.kind, error.line) if isinstance(error, Fault) else type(error).__name__


def _outline(argument: Argument) -> Hashable:
    if isinstance(argument, np.ndarray):
        return argument.shape, argument.strides, argument.itemsize, address(argument) - root_address(argument)
    if isinstance(argument, TensorMap):
        return argument.shape, argument.strides, argument.box, _outline(argument.array)
    if isinstance(argument, Struct):
        words = raw_words(argument).copy()
        pointers = likely_pointers(words)
        words[pointers] -= np.array([window_address(window_of(word)) for word in words[pointers].tolist()], np.int64)
        return *map(_outline, argument.pointers.values()), words.tobytes(), argument.data[words.nbytes :]
    return int(argument) if isinstance(argument, np.integer) else None


def _as_cuda_says(error: RunError, kernel: str) -> RunError:
    """Programs look for these words."""
    words = "device-side assert triggered" if isinstance(error, FailedAssertion) else "the kernel failed"
    return RunError(f"CUDA error: {words} in {kernel}, on lanewise's simulated card\n{error}")
