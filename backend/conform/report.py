"""What a run of the suite found, by spelling."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lanewise.backend.sides import Sides
from lanewise.specs.evidence import Evidence


@dataclass
class Tally:
    """What became of one spelling."""

    evidence: Evidence  # before this run
    is_matrix: bool
    results: int = 0
    differing: int = 0
    example: str = ""
    explained: dict[str, int] = field(default_factory=dict)  # differences that no model could avoid, by cause

    def merge(self, other: Tally) -> None:
        self.results += other.results
        self.differing += other.differing
        self.example = self.example or other.example
        for cause, count in other.explained.items():
            self.explained[cause] = self.explained.get(cause, 0) + count


@dataclass
class SuiteReport:
    spellings: dict[str, Tally] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # by kernel
    kernels: int = 0

    def merge(self, other: SuiteReport) -> None:
        self.kernels += other.kernels
        self.errors |= other.errors
        for spelling, tally in other.spellings.items():
            self.spellings.setdefault(spelling, Tally(tally.evidence, tally.is_matrix)).merge(tally)

    @property
    def differing(self) -> dict[str, Tally]:
        return {spelling: tally for spelling, tally in sorted(self.spellings.items()) if tally.differing}

    @property
    def passed(self) -> bool:
        return not (self.errors or self.differing)

    def totals(self) -> dict[str, Any]:
        total = Tally(Evidence.INFERRED, False)
        for tally in self.spellings.values():
            total.merge(tally)
        return {
            "kernels": self.kernels,
            "spellings": len(self.spellings),
            "results": total.results,
            "tensor_core_results": sum(tally.results for tally in self.spellings.values() if tally.is_matrix),
            "differing": total.differing,
            "explained": total.explained,
        }

    def confirmed(self) -> list[str]:
        """The spellings that had not been measured on this architecture, and agreed."""
        return [s for s, t in sorted(self.spellings.items()) if t.evidence is not Evidence.MEASURED and not t.differing]

    def summary(self, sides: Sides, most: int) -> str:
        totals = self.totals()
        faults = [f"{name}: {error}" for name, error in sorted(self.errors.items())]
        faults += [
            f"{s}: {t.differing:,} of {t.results:,} differ, such as {t.example}" for s, t in self.differing.items()
        ]
        lines = faults[:most] + [f"and {len(faults) - most} more"] * (len(faults) > most)
        lines.append(
            f"{sides.arch} against the {sides.name}: {totals['spellings'] - len(self.differing):,} of "
            f"{totals['spellings']:,} spellings agree, in {totals['results']:,} results "
            f"({totals['tensor_core_results']:,} from tensor cores)"
        )
        lines += [f"{count:,} more differ for a known cause: {why}" for why, count in totals["explained"].items()]
        if self.errors:
            lines.append(f"{len(self.errors)} of {self.kernels} kernels did not run")
        if sides.is_card and (confirmed := self.confirmed()):
            lines.append(f"{len(confirmed):,} that agree had not been measured on {sides.arch} before")
        return "\n".join(lines)

    def save(self, folder: Path, sides: Sides, options: dict[str, Any]) -> Path:
        content = {
            "simulated": sides.arch.name,
            "reference": sides.about,
            "options": options,
            "passed": self.passed,
            "totals": self.totals(),
            "errors": self.errors,
            "newly_measured": self.confirmed() if sides.is_card else [],
            "spellings": {spelling: asdict(tally) for spelling, tally in sorted(self.spellings.items())},
        }
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / "report.json.part"
        draft.write_text(json.dumps(content, indent=1) + "\n")
        return draft.replace(folder / "report.json")
