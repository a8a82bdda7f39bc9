"""Checks, saves and compares a program's launches as the settings ask, and says what came of it."""

from __future__ import annotations

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lanewise.backend.compare import compare
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.check.report import Finding, Report
from lanewise.sim.device.calls import DeviceCall
from lanewise.sim.engine.faults import Fault
from lanewise.sim.engine.grid import Grid
from lanewise.sim.plan import MAX_INSTRUCTIONS
from lanewise.sim.simulate import Run
from lanewise.specs.errors import LanewiseError, RunError

from .copies import Copies
from .events import LaunchEvent, What
from .replayed_heap import without_table
from .summary import Summary

if TYPE_CHECKING:
    from .hooks import Installation


class Examiner:
    def __init__(self, installation: Installation, copies: Copies) -> None:
        self.installation, self.copies = installation, copies
        self.summary = Summary(installation.settings)
        self._traced: set[object] = set()

    def examine(
        self, call: DeviceCall, run: Grid, error: RunError | None, about: LaunchEvent, identity: object
    ) -> LaunchEvent:
        settings = self.installation.settings
        report = self._check(call.value(run)) if settings.check else Report()
        if settings.save:
            # A file with findings shows them again, and any other runs again even if the kernel leaves a view.
            about = self._save(call.value(run, around_views=not report.findings), about, identity)
        if settings.check:
            self.tell(LaunchEvent("checked"))
        for finding in report.findings:
            self.tell(self.found(_knowing_frees(finding, error), about))
        for why in report.unchecked:
            self.say("incomplete", why, about)
        return about

    def found(self, finding: Finding, about: LaunchEvent) -> LaunchEvent:
        given = [(place.file, place.line or place.ptx_line) for place in finding.places]
        places = tuple(self.copies.original(*place) for place in given)
        lines = [str(finding).removeprefix(f"{finding.kind}: ")]
        lines += ["  which torch.compile copied from {}:{}".format(*p) for p in dict.fromkeys(places) if p not in given]
        alike = tuple(tuple(self.copies.original(p.file, p.line or p.ptx_line) for p in ps) for ps in finding.alike)
        message = "\n".join(lines)
        return replace(about, what="finding", kind=str(finding.kind), message=message, places=places, alike=alike)

    def _check(self, launch: Launch) -> Report:
        from lanewise.sim.check.checker import check

        return check(
            launch,
            self.installation.settings.arch,
            max_instructions=self.installation.settings.max_instructions or MAX_INSTRUCTIONS,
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
            self.say("incomplete", f"the launch was not saved: {error}", about)
            return about
        self.tell(LaunchEvent("saved"))
        return replace(about, saved=str(path))

    def compare(self, before: Launch, simulated: Launch, run: Run, about: LaunchEvent, identity: object) -> None:
        from lanewise.backend.gpu.run import run_on_gpu, silence

        silence()  # the program has had the simulator's text
        on_card = before.copy()
        try:
            run_on_gpu(on_card)
        except LanewiseError as error:
            self.say("incomplete", f"the launch was not compared: {error}", about)
            return
        self.tell(LaunchEvent("compared"))
        if difference := compare(without_table(simulated), without_table(on_card), "GPU"):
            if self.installation.settings.save and not about.saved:
                about = self._save(before, about, identity)
            story = self._explained(before, difference.details())
            self.say("difference", "\n".join([*story, f"note: the simulator {run}"] if str(run) else story), about)

    def _explained(self, launch: Launch, details: str) -> list[str]:
        """The first instruction that differs, and what the checker makes of it. That is slow, so once for a kernel."""
        from lanewise.backend.diff.run import diff

        if launch.kernel in self._traced:
            return [details]
        self._traced.add(launch.kernel)
        try:
            again, findings = diff(launch, self.installation.settings.arch, "gpu"), self._check(launch).findings
        except LanewiseError:
            return [details]
        story = (
            [str(again)] if again else [details, "note: the GPU agreed on another run, so its schedule decides this"]
        )
        return [*story, *(f"note: check finds {finding}" for finding in findings[:1])]

    def say(self, what: What, message: str, about: LaunchEvent) -> None:
        self.tell(replace(about, what=what, message=message))

    def tell(self, event: LaunchEvent) -> None:
        """To `lanewise exec`, whose standard error no test runner has captured; or else to the user."""
        is_told = False
        if path := self.installation.settings.journal:
            # It is gone if this process has outlived the command.
            with suppress(FileNotFoundError), open(os.open(path, os.O_WRONLY | os.O_APPEND), "wb", 0) as journal:
                is_told = bool(journal.write(event.to_line()))
        self.summary.add(event, quietly=is_told)


def _knowing_frees(finding: Finding, error: RunError | None) -> Finding:
    """A launch that is taken off its device cannot tell freed memory from none."""
    if isinstance(error, Fault) and "which has been freed" in error.message:
        is_same = finding.places[:1] and finding.places[0].ptx_line == error.line and finding.kind == error.kind
        return replace(finding, message=error.message) if is_same else finding
    return finding
