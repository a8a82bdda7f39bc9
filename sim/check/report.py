"""What `check` returns."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, field, replace

from lanewise.ptx.ir import Instruction
from lanewise.ptx.kernel import Kernel
from lanewise.sim.engine.faults import Kind, Thread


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

    def __str__(self) -> str:
        seen = f"\n  seen {self.count:,} times" if self.count > 1 else ""
        shown = f"\n  with schedule={self.schedule} the launch {self.symptom}" if self.symptom else ""
        return f"{self.kind}: {self.message}{seen}{shown}"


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
        return "\n".join([*lines, verdict if self.complete else f"{verdict}, and the check is incomplete"])


class Log:
    """Collects findings and notes, one for each cause."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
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

    def at(self, label: str, instruction: Instruction, thread: Thread | None = None) -> str:
        """The lines of a message that name one instruction."""
        return f"\n  {label} {self.kernel.describe(instruction)}" + (f"\n    by {thread}" if thread else "")


class Incomplete(Exception):
    """The check cannot go on within its limits."""
