"""Draws programs in batches, runs both sides, and shrinks a program on which they differ."""

from __future__ import annotations

import hashlib
import itertools
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial

import hypothesis
from hypothesis.errors import Flaky

from ...ptx.launch import Launch
from ...specs.errors import LanewiseError
from ..compare import compare
from ..conform.sides import Sides, in_parallel
from .builder import build
from .programs import Program, programs

BATCH = 50
SHRINK_SECONDS = 60.0


@dataclass(frozen=True)
class Mismatch:
    launch: Launch  # with the reference's answers, if it gave any
    message: str


@dataclass
class Batch:
    digests: set[bytes] = field(default_factory=set)  # of the distinct programs run, not counting the shrinking
    mismatch: Mismatch | None = None


class _Differs(Exception):
    pass


class _OutOfTime(BaseException):
    """Not an Exception, so that hypothesis does not take it for a failure."""


def search(
    sides: Sides,
    seed: int,
    count: int,
    seconds: float,
    workers: int | None = None,
    executor: Executor | None = None,
    shrink_seconds: float = SHRINK_SECONDS,
) -> Iterator[Batch]:
    """Batches, as they finish, until `count` distinct programs have run or the time is up.

    Each holds only the programs that no earlier one had. A batch ends at its first mismatch.
    """
    deadline, seen = time.time() + seconds, set[bytes]()
    numbers = itertools.takewhile(lambda _: len(seen) < count and time.time() < deadline, itertools.count())
    job = partial(_run_batch, sides, seed, min(BATCH, count), deadline, shrink_seconds)
    for batch in in_parallel(job, numbers, workers, executor):
        batch.digests -= seen
        seen |= batch.digests
        yield batch


def find_mismatch(launch: Launch, sides: Sides) -> Mismatch | None:
    """Every program is well defined, so an error on either side is a mismatch too."""
    try:
        sides.record(launch)
        difference = compare(sides.simulated(launch).buffers, launch.recorded or {}, sides.name)
    except LanewiseError as error:
        return Mismatch(launch, f"the {'simulator' if launch.recorded else sides.name} failed: {error}")
    return Mismatch(launch, str(difference)) if difference else None


def _run_batch(sides: Sides, seed: int, size: int, deadline: float, shrink_seconds: float, number: int) -> Batch:
    batch = Batch()

    @hypothesis.seed(seed << 32 | number)
    @hypothesis.settings(
        max_examples=size,
        database=None,
        deadline=None,
        derandomize=False,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(programs())
    def agree(program: Program) -> None:
        nonlocal deadline
        if time.time() > deadline:
            raise _OutOfTime
        launch = build(program, sides.common)
        if batch.mismatch is None:
            batch.digests.add(hashlib.md5(launch.kernel.ptx.encode(), usedforsecurity=False).digest())
        if mismatch := find_mismatch(launch, sides):
            if batch.mismatch is None:
                deadline = time.time() + shrink_seconds
            if batch.mismatch is None or len(launch.kernel.ptx) <= len(batch.mismatch.launch.kernel.ptx):
                batch.mismatch = mismatch
            raise _Differs

    try:
        agree()
    except (_Differs, _OutOfTime):
        pass
    except Flaky:
        if batch.mismatch is None:
            raise
        batch.mismatch = Mismatch(batch.mismatch.launch, f"{batch.mismatch.message} (not on every run)")
    return batch
