"""Runs the batches of a launch side by side, with the result that they give one after another.

Each task starts from the launch's first memory and returns what it read and wrote. Writes are applied in the
batches' order. If a task read what an earlier one wrote, the kernel has a race, and it is run again in order.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lanewise.sim.engine.machine import Machine
from lanewise.sim.plan import Plan
from lanewise.specs.errors import RunError, UnsupportedError

from .pool import FORKS, in_flight, processes

TASKS_PER_WORKER = 4
MAX_TASK_BATCHES = 32  # bounds what a task holds

# Plans that local workers reach without a copy: forked ones inherit this.
_SHARED: dict[int, Plan] = {}


class Usage(NamedTuple):
    """Of one allocation: the runs of bytes read and written, and the bytes written."""

    read: np.ndarray
    written: np.ndarray
    data: np.ndarray


@dataclass(frozen=True)
class Outcome:
    uses: dict[int, Usage]  # by window
    printed: list[str]
    inferred: dict[str, None]
    error: RunError | UnsupportedError | None


class Abandoned(Exception):
    """Nobody waits for this task any more."""


def run_task(source: Plan | int, first: int, count: int) -> Outcome:
    plan = (source if isinstance(source, Plan) else _SHARED[source]).part(first, count)
    machine = plan.machine(marks_reads=True)

    def tick(finished: int) -> None:
        if isinstance(source, int) and source not in _SHARED:
            raise Abandoned

    error = None
    try:
        plan.run(machine, tick)
    except (RunError, UnsupportedError) as stopped:
        error = stopped
    uses = {window: Usage(region.runs_read(), *region.changes()) for window, region in machine.grid.globals.items()}
    return Outcome(uses, machine.printed, machine.inferred, error)


def run_apart(
    plan: Plan, machine: Machine, workers: int, executor: Executor | None, tick: Callable[[int], None]
) -> bool:
    """Leaves the result in `machine`. Returns False, with that result void, if the batches must run in order."""
    size = min(max(plan.batch_count // (workers * TASKS_PER_WORKER), 1), MAX_TASK_BATCHES)
    firsts = range(0, plan.batch_count, size)
    written: dict[int, list[np.ndarray]] = {}
    with (
        _submitter(plan, min(workers, plan.batch_count), executor) as submit,
        closing(in_flight(lambda first: submit(first, size), firsts, 2 * workers + 1)) as tasks,
    ):
        for first, future in tasks:
            outcome = _result(future, tick)
            for window, use in outcome.uses.items():
                region = machine.grid.allocation(window)
                assert region is not None
                region.is_read |= bool(use.read.size)
                if any(_overlap(use.read, earlier) for earlier in _near(use.read, written.get(window, []))):
                    return False
                if use.data.size:
                    region.apply(use.written, use.data)
                    written.setdefault(window, []).append(use.written)
            machine.printed += outcome.printed
            machine.inferred |= outcome.inferred
            if outcome.error:
                raise outcome.error
            tick(plan.part(first, size).cta_count)
    return True


def _overlap(runs: np.ndarray, others: np.ndarray) -> bool:
    """Whether two sorted lists of disjoint runs share a byte."""
    following = np.searchsorted(others[:, 1], runs[:, 0], side="right")
    inside = following < len(others)
    return bool((others[following[inside], 0] < runs[inside, 1]).any())


def _near(runs: np.ndarray, others: list[np.ndarray]) -> Iterator[np.ndarray]:
    return (other for other in others if len(runs) and other[0, 0] < runs[-1, 1] and runs[0, 0] < other[-1, 1])


def _result(future: Future[Outcome], tick: Callable[[int], None]) -> Outcome:
    while True:
        try:
            return future.result(timeout=0.2)
        except TimeoutError:
            tick(0)


@contextmanager
def _submitter(plan: Plan, workers: int, executor: Executor | None) -> Iterator[Callable[[int, int], Future[Outcome]]]:
    if executor is not None:
        yield lambda first, count: executor.submit(run_task, plan, first, count)
        return
    key = id(plan)
    _SHARED[key] = plan
    # Threads share the interpreter's lock, so they serve only where forking is unsafe or not allowed.
    forks = FORKS and not multiprocessing.current_process().daemon
    with ExitStack() as stack:
        stack.callback(_SHARED.pop, key, None)
        pool = stack.enter_context(processes(workers) if forks else ThreadPoolExecutor(workers))
        stack.callback(_SHARED.pop, key, None)  # first of all, which tells threads to stop
        yield lambda first, count: pool.submit(run_task, key, first, count)
