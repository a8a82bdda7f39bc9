"""What `check` returns."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field, replace

from lanewise.ptx.ir import Instruction
from lanewise.ptx.kernel import Kernel
from lanewise.ptx.text.locations import base_name
from lanewise.sim.engine.faults import Kind, Thread

from .languages import language_of


@dataclass(frozen=True)
class Place:
    """An instruction, and a thread that executed it."""

    ptx_line: int
    file: str | None
    line: int | None  # in `file`
    thread: Thread | None = None


@dataclass(frozen=True)
class Finding:
    """One cause of faults. `count` is how often it struck; the message describes one of those times."""

    kind: Kind
    message: str
    places: tuple[Place, ...]
    count: int = 1
    schedule: int | None = None  # a seed for `simulate`, under which the launch goes wrong
    symptom: str = ""  # what it does then
    alike: tuple[tuple[Place, ...], ...] = ()  # the places of other pairs of lines that conflict for the same cause

    def __str__(self) -> str:
        pairs = dict.fromkeys(" and ".join(dict.fromkeys(map(_line, places))) for places in self.alike)
        alike = f"\n  likewise {'; '.join(pairs)}" if pairs else ""
        seen = f"\n  seen {self.count:,} times" if self.count > 1 else ""
        shown = f"\n  with schedule={self.schedule} the launch {self.symptom}" if self.symptom else ""
        return f"{self.kind}: {self.message}{alike}{seen}{shown}"


@dataclass(frozen=True)
class Note:
    """Advice. docs/checking.md lists the kinds."""

    kind: str
    message: str
    place: Place

    def __str__(self) -> str:
        return f"note: {self.message}"


@dataclass(frozen=True)
class Traffic:
    """The cost of one memory instruction, over all the warps that executed it."""

    place: Place
    instruction: str
    requests: int  # executions by one warp
    conflict_degree: int | None = None  # shared memory: the worst phase's passes; 1 is no conflict
    sectors: int | None = None  # global memory: 32-byte sectors touched, summed over the requests


@dataclass(frozen=True)
class Report:
    findings: list[Finding] = field(default_factory=list)  # causes before their effects
    notes: list[Note] = field(default_factory=list)
    traffic: list[Traffic] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)  # why any part went unchecked
    schedules: list[int] = field(default_factory=list)  # the seeds that were checked after the default schedule
    sampled: int | None = None  # how many CTAs those ran, if not all
    varies: int | None = None  # one of them that gives other bits, as the order of this kernel's atomics may

    @property
    def complete(self) -> bool:
        return not self.unchecked

    @property
    def clean(self) -> bool:
        return self.complete and not self.findings

    def __bool__(self) -> bool:
        """So that `assert check(launch)` means what it says."""
        return self.clean

    def to_json(self) -> str:
        return json.dumps({"complete": self.complete, **asdict(self)})

    def __str__(self) -> str:
        count = len(self.findings)
        verdict = "clean" if self.clean else f"{count or 'no'} finding{'s' * (count != 1)}"
        lines = [*map(str, self.findings), *map(str, self.notes), *(f"incomplete: {why}" for why in self.unchecked)]
        if self.schedules:
            part = f", on {self.sampled} of the CTAs" if self.sampled else ""
            lines.append(f"schedules checked: the default, and {', '.join(map(str, self.schedules))}{part}")
        if self.varies:
            lines.append(
                f"schedule {self.varies} gives other bits, which the order of atomics or of allocations may explain"
            )
        return "\n".join([*lines, verdict if self.complete else f"{verdict}, and the check is incomplete"])


class Log:
    """Collects findings and notes, one for each cause."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.language = kernel, language_of(kernel)
        self._pairs: dict[
            tuple[Kind, Hashable], list[frozenset[Hashable]]
        ] = {}  # the causes that each key of `add_pair` stands for
        self.findings: dict[Hashable, Finding] = {}
        self._ranks: dict[Hashable, int] = {}
        self.notes: dict[Hashable, Note] = {}
        self.unchecked: list[str] = []

    def place(self, instruction: Instruction, thread: Thread | None = None) -> Place:
        location = self.kernel.user_location(instruction)
        file, line = (location.file, location.line) if location else (None, None)
        return Place(instruction.line, file, line, thread)

    def cause(self, instruction: Instruction) -> Hashable:
        """The copies that unrolling makes of a source line are one cause. Bare PTX goes by spelling."""
        location = self.kernel.user_location(instruction)
        return (location.file, location.line) if location else instruction.spelling

    def add(self, key: Hashable, count: int, describe: Callable[[], Finding], rank: int = 0) -> None:
        """The first example of the highest rank describes a cause."""
        known = self.findings.get(key)
        if known is None or rank > self._ranks[key]:
            self.findings[key], self._ranks[key] = describe(), rank
        self.findings[key] = replace(self.findings[key], count=count + (known.count if known else 0))

    def count(self, key: Hashable, count: int) -> None:
        self.findings[key] = replace(self.findings[key], count=self.findings[key].count + count)

    def add_pair(
        self, finding: Finding, pair: tuple[Instruction, Instruction], remedy: Hashable, count: int, rank: int
    ) -> Hashable:
        """Conflicts are one finding if they have one remedy, or have none and share a line. Returns its key."""
        causes = frozenset(map(self.cause, pair))
        key = self._key_of_pair(finding.kind, causes, remedy)
        pairs = self._pairs.setdefault(key, [causes])
        alike = self.findings[key].alike if key in self.findings else ()
        if causes not in pairs:
            pairs.append(causes)
            alike += (finding.places,)
        self.add(key, count, lambda: finding, rank if causes == pairs[0] else 0)
        self.findings[key] = replace(self.findings[key], alike=alike)
        return key

    def _key_of_pair(self, kind: Kind, causes: frozenset[Hashable], remedy: Hashable) -> tuple[Kind, Hashable]:
        known = {key: pairs for key, pairs in self._pairs.items() if key[0] == kind}
        keys = [key for key, pairs in known.items() if causes in pairs]
        keys += [key for key, (first, *_) in known.items() if not remedy and key[1] == first and first & causes]
        return keys[0] if keys else (kind, remedy or causes)

    def fault(
        self,
        kind: Kind,
        headline: str,
        fix: str,
        *parts: tuple[str, Instruction, Thread | None],
        count: int = 1,
        key: Hashable = None,
    ) -> None:
        """One for each key, or else for each fix and last part's line. A part is a label, and who did what."""

        def describe() -> Finding:
            message = f"{headline}{''.join(self.at(*part) for part in parts)}\n  fix: {fix}"
            return Finding(kind, message, tuple(self.place(*part[1:]) for part in parts))

        self.add(key or (fix, self.cause(parts[-1][1])), count, describe)

    def note(self, kind: str, text: str, instruction: Instruction, label: str = "at", key: Hashable = None) -> None:
        """One of each kind for each source line, or else for each key."""
        key = key or (kind, self.cause(instruction))
        if key not in self.notes:
            self.notes[key] = Note(kind, text + self.at(label, instruction), self.place(instruction))

    def mentions(self, instruction: Instruction) -> bool:
        """Whether a finding already names it, so that another would only repeat the cause."""
        named = (places for finding in self.findings.values() for places in (finding.places, *finding.alike))
        return any(place.ptx_line == instruction.line for places in named for place in places)

    def line(self, instruction: Instruction) -> str:
        """The shortest name of a place, for use inside a sentence."""
        return _line(self.place(instruction))

    def at(self, label: str, instruction: Instruction, thread: Thread | None = None) -> str:
        """The lines of a message that name one instruction."""
        return f"\n  {label} {self.kernel.describe(instruction)}" + (f"\n    by {thread}" if thread else "")


def _line(place: Place) -> str:
    return f"{base_name(place.file)}:{place.line}" if place.file else f"PTX line {place.ptx_line}"


class Incomplete(Exception):
    """The check cannot go on within its limits."""
