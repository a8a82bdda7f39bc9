"""Runs each part, and writes the one file that a card's owner sends back. docs/gpu.md describes it."""

from __future__ import annotations

import json
import platform
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lanewise.backend.compare import compare
from lanewise.backend.conform import suite
from lanewise.backend.conform.report import SuiteReport
from lanewise.backend.gpu.run import card
from lanewise.backend.sides import Sides
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.launches.writer import replacing
from lanewise.sim.isa.matching import matches
from lanewise.sim.isa.table import Form, forms
from lanewise.sim.progress import Progress
from lanewise.specs.errors import LanewiseError, SetupError
from lanewise.specs.evidence import Evidence
from lanewise.specs.signals import uninterrupted, unwinding_when_terminated

from . import approximate, facts

MAX_KEPT_BYTES = 20 << 20  # of the files that show differences, so that the whole can be sent by mail
_RUNS_KEPT = 2
_SAMPLE_LANES = 128
_SPELLINGS_SEEN = 400  # of a form, in asking how it is known; ld has millions


class Measurement:
    """`sample` tries each thing on a few inputs. `kernels` are patterns that choose among those of the suite."""

    def __init__(
        self,
        sides: Sides,
        launches: Sequence[Path],
        kernels: list[str] | None,
        sample: bool,
        workers: int | None,
        say: Callable[[str], None],
    ) -> None:
        self.sides, self.launches, self.sample, self.workers, self.say = sides, launches, sample, workers, say
        self.names = suite.chosen_kernels(sides.common, kernels)
        for path in launches:
            Launch.load(path)  # a file that cannot be read says nothing of the card, so it stops the run at once
        self.agrees, self._suite = True, SuiteReport()
        self.report: dict[str, Any] = {
            "simulated": sides.arch.name,
            "reference": sides.about | (asdict(card()) if sides.is_card else {}),
            "host": {"machine": platform.machine(), "python": platform.python_version()}
            | {name: version(name) for name in ("lanewise", "numpy", "numba")},
            "options": {"sample": sample, "kernels": kernels or ["*"]},
            "finished": False,
        }

    def write(self, target: Path) -> None:
        """The file is written however the run ends, since the card may not be at hand again."""
        with unwinding_when_terminated(), tempfile.TemporaryDirectory() as scratch:
            self._folder = Path(scratch)
            try:
                for part in (self._facts, self._instructions, self._launches, self._approximate):
                    part()
                self.report["finished"] = True
            except BaseException as error:
                self.report["stopped_by"] = f"{type(error).__name__}: {error}"
                raise
            finally:
                with uninterrupted():
                    self._pack(target)

    def _facts(self) -> None:
        found = self.report["facts"] = {}
        for shared_bytes in (0, 5000):
            names, launch = facts.questions(self.sides.common, shared_bytes)
            self.sides.record(launch)
            assert launch.recorded is not None
            answers = zip(
                names, self.sides.simulated(launch).buffers["answers"], launch.recorded["answers"], strict=True
            )
            for name, ours, theirs in answers:
                found[f"{name}, with {shared_bytes} dynamic bytes"] = {"simulated": int(ours), "reference": int(theirs)}
                if ours != theirs:
                    self.agrees &= name in facts.VARIES_BY_PRODUCT
                    self.say(f"{name}, with {shared_bytes} dynamic bytes, is {theirs}; the simulator has {ours}")
        self.say(f"facts: {sum(len(set(pair.values())) == 1 for pair in found.values())} of {len(found)} agree")

    def _instructions(self) -> None:
        folder, lanes = self._folder / "suite", _SAMPLE_LANES if self.sample else suite.DEFAULT_LANES
        try:
            with Progress(len(self.names), "kernels") as progress:
                for part in suite.run(self.sides, self.names, 0, lanes, folder, self.workers):
                    self._suite.merge(part)
                    progress(1)
        finally:
            self.report["suite"] = json.loads(self._suite.save(folder, self.sides, {"lanes": lanes}).read_text())
            (folder / "report.json").unlink()
        self.agrees &= self._suite.passed
        self.say(self._suite.summary(self.sides, most=10))

    def _launches(self) -> None:
        verdicts = self.report["launches"] = {}
        with Progress(len(self.launches), "launches") as progress:
            for number, path in enumerate(self.launches):
                verdicts[f"{path.parent.name}/{path.name}"] = self._launch(path, f"launches/{number}_{path.name}")
                progress(1)
        if verdicts:
            same, skipped = (sum(v.startswith(word) for v in verdicts.values()) for word in ("same", "skipped"))
            self.agrees &= same + skipped == len(verdicts)
            self.say(f"launches: {same} of {len(verdicts) - skipped} agree, and {skipped} were skipped")

    def _launch(self, path: Path, name: str) -> str:
        launch = Launch.load(path)
        try:
            origin = launch.notes.get("recorded")
            if not isinstance(origin, dict):
                return "skipped: no card has run it, so it may hang one"
            if origin.get("repeatable") is False or "-O0" in str(origin.get("assembler")):
                return "skipped: its bits are not repeatable, or only without ptxas's optimiser"
            if not self.sides.common.has(launch.kernel.module.target):
                return f"skipped: it is for {launch.kernel.module.target}"
            self.sides.record(launch)
            difference = compare(self.sides.simulated(launch).buffers, launch.recorded or {}, self.sides.name)
        except SetupError:
            raise
        except LanewiseError as error:
            return f"error: {error}"
        if difference:
            launch.save(self._kept(name))
        return f"differs: {difference}" if difference else "same bits"

    def _approximate(self) -> None:
        found = self.report["approximate"] = {}
        spellings = approximate.spellings(self.sides.common)
        with Progress(len(spellings), "approximate instructions") as progress:
            for spelling in spellings:
                sweep = approximate.Sweep.of(spelling, self.sides.arch, self.sample)
                checksums = sweep.checksums(self.sides)
                runs = sweep.differing(checksums, self.workers)
                found[spelling] = {"inputs": sweep.runs * sweep.length, "runs": sweep.runs, "differing_runs": len(runs)}
                if runs:
                    np.save(self._kept(f"approximate/{spelling}.npy"), checksums)
                for run in runs[:: -(-len(runs) // _RUNS_KEPT) or 1]:
                    launch = sweep.results(run)
                    self.sides.record(launch)
                    launch.save(self._kept(f"approximate/{spelling}_{run}.zip"))
                progress(1)
        same = sum(not counts["differing_runs"] for counts in found.values())
        self.agrees &= same == len(found)
        inputs = "a sample" if self.sample else "every input"
        self.say(f"approximate instructions: {same} of {len(found)} agree on {inputs}")

    def _kept(self, name: str) -> Path:
        (self._folder / name).parent.mkdir(exist_ok=True)
        return self._folder / name

    def _still_inferred(self) -> list[str]:
        """The forms of which the card ran no spelling, or one that differed."""
        arch, swept = self.sides.arch, self.report.get("approximate", {})

        def forms_of(spellings: Iterable[str]) -> set[Form]:
            words = (spelling.split(".") for spelling in spellings)
            return {form for opcode, *rest in words for form, _, _ in matches(opcode, tuple(rest), arch)}

        differing = [*self._suite.differing, *(name for name, counts in swept.items() if counts["differing_runs"])]
        measured = forms_of(self._suite.spellings if self.sides.is_card else ()) - forms_of(differing)
        return [
            form.syntax
            for family in forms().values()
            for form in family
            if form not in measured and not (isinstance(form.requires, str) and not arch.has(form.requires))
            if any(form.evidence_for(op) is Evidence.INFERRED for op in islice(form.spellings(arch), _SPELLINGS_SEEN))
        ]

    def _pack(self, target: Path) -> None:
        report: dict[str, Any] = self.report | {"agrees": self.agrees and self.report["finished"], "left_out": []}
        report["still_inferred"] = self._still_inferred()
        files, room = [path for path in self._folder.rglob("*") if path.is_file()], MAX_KEPT_BYTES
        with replacing(target) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(files, key=lambda path: (path.stat().st_size, path)):
                name, room = path.relative_to(self._folder).as_posix(), room - path.stat().st_size
                if room >= 0:
                    archive.write(path, name)
                else:
                    report["left_out"].append(name)
            archive.writestr("report.json", json.dumps(report, indent=1) + "\n")
        self.say(f"wrote {target}; {len(report['still_inferred']):,} forms are still inferred for {self.sides.arch}")
