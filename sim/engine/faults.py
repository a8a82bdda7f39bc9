"""What stops a run."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from lanewise.specs.errors import RunError


class Kind(StrEnum):
    RACE = "race"
    OUT_OF_BOUNDS = "out-of-bounds"
    MISALIGNED = "misaligned"
    UNINITIALIZED = "uninitialized"
    DIVERGENCE = "divergence"
    DEADLOCK = "deadlock"
    ASYNC_HAZARD = "async-hazard"
    INVALID_OPERAND = "invalid-operand"


@dataclass(frozen=True)
class Thread:
    cta: tuple[int, int, int]
    warp: int
    lane: int

    def __str__(self) -> str:
        return f"CTA {self.cta}, warp {self.warp}, lane {self.lane}"


class Fault(RunError):
    """The kernel did something that a GPU leaves undefined."""

    space: str | None = None  # of the memory that a bad access was aimed at, if it was aimed at any

    def __init__(self, kind: Kind, message: str, line: int, thread: Thread) -> None:
        super().__init__(kind, message, line, thread)
        self.kind, self.message, self.line, self.thread = kind, message, line, thread

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


class StillRunning(RunError):
    """The kernel has used up its instructions."""


class FailedAssertion(RunError):
    """The kernel's own assert."""
