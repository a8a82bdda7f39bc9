"""One process's launches: each is run on its device, and checked, saved and compared as the settings ask."""

from __future__ import annotations

import hashlib
import os
import re
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lanewise.backend.compare import compare
from lanewise.backend.diff.run import diff
from lanewise.backend.gpu.run import run_on_gpu
from lanewise.ptx.launches.arrays import address, root_address
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.tensor_map import TensorMap
from lanewise.ptx.launches.values import Argument
from lanewise.sim.check.checker import check
from lanewise.sim.check.report import Finding, Report
from lanewise.sim.device.calls import DeviceCall
from lanewise.sim.device.device import Device
from lanewise.sim.engine.faults import FailedAssertion
from lanewise.sim.plan import MAX_INSTRUCTIONS
from lanewise.sim.simulate import Run, run_staged
from lanewise.specs.errors import LanewiseError, RunError

from .events import LaunchEvent, What, current_test, host_line
from .summary import Summary

if TYPE_CHECKING:
    from .hooks import Installation


class Session:
    def __init__(self, installation: Installation) -> None:
        self.installation = installation
        self.device = Device(installation.settings.arch)
        self._lock = threading.RLock()
        self._thread = threading.local()
        self._count = 0
        self._journal: int | None = None
        self.start_afresh()

    def start_afresh(self) -> Summary:
        self.summary = Summary(self.installation.settings)
        self._seen: set[Hashable] = set()
        self._traced: set[object] = set()
        return self.summary

    @contextmanager
    def tuning(self) -> Iterator[None]:
        """Launches made only to be timed. They are not run, but they are checked: a card may pick any of them."""
        before, self._thread.tuning = getattr(self._thread, "tuning", False), True
        try:
            yield
        finally:
            self._thread.tuning = before

    def launch(self, call: DeviceCall, constants: str = "") -> None:
        settings, is_trial = self.installation.settings, getattr(self._thread, "tuning", False)
        with self._lock:
            shape = _shape(call) if settings.check or settings.save else None
            is_new = shape is not None and shape not in self._seen
            if is_trial and not (is_new and settings.check):
                return
            self._count += not is_trial
            machine, error = run_staged(call.plan(settings.max_instructions or MAX_INSTRUCTIONS))
            compares = settings.diff and not (is_trial or error)  # a faulty kernel could hang the card
            value = call.value(machine.grid) if is_new or compares else None
            about = _about(call, constants, 0 if is_trial else self._count) if value else LaunchEvent("launched")
            if value and is_new:
                about = self._examine(value, about)
                self._seen.add(shape)
            if is_trial:
                return
            self._tell(LaunchEvent("launched"))
            print(end="".join(machine.printed))
            if error:
                raise _as_cuda_says(error, call.given.kernel.name) from None
            before = value.copy() if value and compares else None
            machine.grid.commit()
            if before and value:
                self._compare(before, value, Run.of(machine), about)

    def _examine(self, launch: Launch, about: LaunchEvent) -> LaunchEvent:
        settings = self.installation.settings
        if settings.save:
            about = self._save(launch, about)
        if settings.check:
            report = self._check(launch)
            self._tell(LaunchEvent("checked"))
            for finding in report.findings:
                self._tell(
                    replace(
                        about, what="finding", kind=str(finding.kind), message=_text(finding), places=_places(finding)
                    )
                )
            # That a run stops at its finding is no news.
            for why in () if report.findings else report.unchecked:
                self._say("incomplete", why, about)
        return about

    def _check(self, launch: Launch) -> Report:
        return check(
            launch, self.device.arch, max_instructions=self.installation.settings.max_instructions or MAX_INSTRUCTIONS
        )

    def _save(self, launch: Launch, about: LaunchEvent) -> LaunchEvent:
        """The name says which test or line launched it, so that processes do not clash and a rerun replaces it."""
        where = about.test or "{}:{}".format(*about.host or ("?", 0))
        launch.notes["about"] = f"{launch.kernel.name}, launched by {about.test or Path(where).name}"
        content = (where, launch.kernel.ptx, launch.grid, launch.block, list(map(_outline, launch.args)))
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

    def _compare(self, before: Launch, simulated: Launch, run: Run, about: LaunchEvent) -> None:
        on_card = before.copy()
        try:
            run_on_gpu(on_card)
        except LanewiseError as error:
            self._say("incomplete", f"the launch was not compared: {error}", about)
            return
        self._tell(LaunchEvent("compared"))
        if difference := compare(simulated.buffers, on_card.buffers, "GPU"):
            if self.installation.settings.save and not about.saved:
                about = self._save(before, about)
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
        if not (path := self.installation.settings.journal):
            self.summary.add(event)
            return
        if self._journal is None:
            self._journal = os.open(path, os.O_WRONLY | os.O_APPEND)
        os.write(self._journal, event.to_line())


def _about(call: DeviceCall, constants: str, number: int) -> LaunchEvent:
    name = call.given.kernel.name
    return LaunchEvent(
        "launched", kernel=name, constants=constants, host=host_line(), test=current_test(), number=number
    )


def _shape(call: DeviceCall) -> Hashable:
    """Launches of one shape differ only in their floats, and in what their arrays hold."""
    launch = call.given
    blocks = list(call.blocks)
    homes = [(blocks.index(block := call.device.block_of(a)), block.array().nbytes) for a in launch.buffers.values()]
    return launch.kernel, launch.grid, launch.block, launch.shared_bytes, *map(_outline, launch.args), *homes


def _outline(argument: Argument) -> Hashable:
    if isinstance(argument, np.ndarray):
        return argument.shape, argument.strides, address(argument) - root_address(argument)
    if isinstance(argument, TensorMap):
        return argument.shape, argument.strides, argument.box, _outline(argument.array)
    return int(argument) if isinstance(argument, np.integer) else None


def _text(finding: Finding) -> str:
    return str(finding).removeprefix(f"{finding.kind}: ")


def _places(finding: Finding) -> tuple[tuple[str | None, int], ...]:
    return tuple((place.file, place.line or place.ptx_line) for place in finding.places)


def _as_cuda_says(error: RunError, kernel: str) -> RunError:
    """Programs look for these words."""
    words = "device-side assert triggered" if isinstance(error, FailedAssertion) else "the kernel failed"
    return RunError(f"CUDA error: {words} in {kernel}, on lanewise's simulated card\n{error}")
