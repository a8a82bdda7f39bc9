"""Draws programs in batches, runs both sides, and shrinks a program on which they differ."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cache, partial
from subprocess import CalledProcessError

import hypothesis
from hypothesis.errors import Flaky

from lanewise.backend.compare import Difference, compare
from lanewise.backend.pipeline import in_parallel
from lanewise.backend.sides import Sides
from lanewise.ptx.launches.launch import Launch
from lanewise.specs.errors import LanewiseError, SetupError
from lanewise.specs.host import in_default_mode

from .builder import build
from .programs import RandomProgram, programs, size

BATCH = 25
_LEAST_STATEMENTS = 10
_HOST_ERRORS = (SetupError, OSError, MemoryError)


@dataclass(frozen=True)
class Mismatch:
    launch: Launch  # with the reference's answers, if it gave any
    message: str
    is_the_optimisers: bool = False  # the card agrees with the simulator when ptxas does not optimise


@dataclass
class Round:
    programs: int = 0  # not counting those tried while shrinking
    mismatch: Mismatch | None = None
    miscompiled: list[Mismatch] = field(default_factory=list)  # by the optimiser; these do not end the batch


class _Differs(Exception):
    pass


class _Finished(BaseException):
    """Not an Exception, so that hypothesis does not take it for a failure."""


def search(
    sides: Sides,
    seed: int,
    count: int,
    seconds: float,
    workers: int | None = None,
    executor: Executor | None = None,
    shrink_seconds: float = 30,
) -> Iterator[Round]:
    """Batches, as they finish, until `count` programs have run or the time is up. A batch ends at a mismatch.

    The programs depend on the seed and the count alone, and not on the workers.
    """
    deadline = time.time() + seconds
    sizes = (min(BATCH, count - start) for start in range(0, count, BATCH))
    jobs = itertools.takewhile(lambda _: time.time() < deadline, enumerate(sizes))
    return in_parallel(partial(_run_batch, sides, seed, deadline, shrink_seconds), jobs, workers, executor)


def find_mismatch(launch: Launch, sides: Sides) -> Mismatch | None:
    """Every program is well defined, so an error on either side is a mismatch too, unless it is the machine's."""
    try:
        sides.record(launch)
        difference = compare(sides.simulated(launch).buffers, launch.recorded or {}, sides.name)
    except _HOST_ERRORS:
        raise
    except Exception as error:
        side = "simulator" if launch.recorded else sides.name
        return Mismatch(launch, f"the {side} failed with {type(error).__name__}: {error}")
    return Mismatch(launch, str(difference), _is_the_optimisers(launch, difference, sides)) if difference else None


def _is_the_optimisers(launch: Launch, difference: Difference, sides: Sides) -> bool:
    """Whether every element that differs has the simulator's bits once ptxas stops optimising.

    Other elements may then differ, since the simulator folds approximate instructions as the optimiser does.
    """
    if sides.unoptimised is None:
        return False
    twin = launch.copy()
    try:
        sides.unoptimised(twin)
    except SetupError:
        raise
    except (LanewiseError, CalledProcessError):
        return False
    return all((twin.buffers[b.name] == b.actual)[b.mask].all() for b in difference.buffers)


@in_default_mode
def _run_batch(sides: Sides, seed: int, deadline: float, shrink_seconds: float, job: tuple[int, int]) -> Round:
    number, count = job
    batch, inputs_seen = Round(), set[int]()
    mismatch_of = cache(lambda program: find_mismatch(build(program, sides.common), sides))

    def explore(program: RandomProgram) -> bool:
        nonlocal deadline
        # Hypothesis also offers nearly empty programs, and several slight variations of each.
        if size(program.body) < _LEAST_STATEMENTS or program.data in inputs_seen:
            return False
        mismatch = find_mismatch(build(program, sides.common), sides)
        batch.programs += 1
        inputs_seen.add(program.data)
        if mismatch and mismatch.is_the_optimisers:
            batch.miscompiled.append(mismatch)
        elif mismatch:
            batch.mismatch, deadline = mismatch, time.time() + shrink_seconds
        return batch.mismatch is not None

    def shrink(program: RandomProgram, best: Mismatch) -> bool:
        mismatch = mismatch_of(program)
        if mismatch is None or mismatch.is_the_optimisers:
            return False
        batch.mismatch = min(mismatch, best, key=lambda found: len(found.launch.kernel.ptx))
        if size(program.body) == 1:  # hypothesis would go on to try every smaller byte
            raise _Finished
        return True

    @hypothesis.seed(seed << 32 | number)
    @hypothesis.settings(
        max_examples=100 * count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(programs())
    def agree(program: RandomProgram) -> None:
        if time.time() > deadline or (batch.programs == count and not batch.mismatch):
            raise _Finished
        try:
            differs = shrink(program, batch.mismatch) if batch.mismatch else explore(program)
        except _HOST_ERRORS as error:
            raise _Finished from error
        if differs:
            raise _Differs

    try:
        agree()
    except _Differs:
        pass
    except _Finished as end:
        if end.__cause__ and not batch.mismatch:
            raise end.__cause__ from None
    except Flaky:
        if batch.mismatch is None:
            raise
        batch.mismatch = Mismatch(batch.mismatch.launch, f"{batch.mismatch.message} (not on every run)")
    return batch
