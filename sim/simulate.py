"""`simulate`."""

from __future__ import annotations

import time
from concurrent.futures import Executor
from dataclasses import dataclass, field

from lanewise.ptx.launches.launch import Launch
from lanewise.specs.errors import RunError
from lanewise.specs.host import in_default_mode

from .engine.grid import Grid
from .engine.machine import Machine
from .engine.observer import Observer
from .plan import MAX_INSTRUCTIONS, Ctas, Plan, positive
from .progress import Progress
from .workers.pool import available_cores

# Starting workers costs about this much, so they start only once a launch has shown itself to be longer.
TRIAL_SECONDS = 0.1
WORTHWHILE_SECONDS = 0.4


@dataclass(frozen=True)
class Run:
    """What the bits of a run rest on, beyond measured and published rules."""

    inferred: tuple[str, ...]  # instructions and special registers whose results on this architecture are inferred
    fused: tuple[tuple[int, int], ...]  # the PTX lines of each multiply and add that ptxas is predicted to fuse
    printed: str = field(default="", repr=False)  # by the kernel
    unset: tuple[str, ...] = ()  # constants that are read as zeros, as nothing has set them
    unreached: tuple[int, ...] = ()  # the PTX lines of instructions that are not modelled, which no thread executed

    def __str__(self) -> str:
        notes = [f"predicted that ptxas fuses {len(self.fused)} multiply-add pairs"] if self.fused else []
        if self.inferred:
            notes.append(f"used inferred rules for {', '.join(self.inferred)}")
        if self.unreached:
            more = f" and {len(self.unreached) - 1} more" * (len(self.unreached) > 1)
            notes.append(f"did not reach what is not modelled, at PTX line {self.unreached[0]}{more}")
        if self.unset:
            notes.append(f"read zeros from {', '.join(self.unset)}, as nothing set that constant memory")
        return "; ".join(notes)

    @staticmethod
    def of(machine: Machine) -> Run:
        fused = tuple((mul.line, add.line) for mul, add in machine.program.fused)
        unreached = tuple(step.instruction.line for step in machine.program.refused)
        printed = "".join(machine.printed)
        return Run(tuple(machine.inferred), fused, printed, machine.grid.unset_constants, unreached)


class _WorthSharing(Exception):
    pass


@in_default_mode
def simulate(
    launch: Launch,
    arch: str = "sm_90",
    workers: int | None = None,
    *,
    ctas: Ctas | None = None,
    executor: Executor | None = None,
    max_instructions: int = MAX_INSTRUCTIONS,
    schedule: int | None = None,
) -> Run:
    """Runs a launch as the card `arch` would, and writes into its arrays. After an error they are as they were.

    `workers` is how many cores to use, by default all; the bits do not depend on it. `ctas` runs only those CTAs
    (with the rest of their clusters). `executor` takes the work instead of local processes. A kernel that is still
    running after `max_instructions` is stopped. `schedule` is the seed of another legal order of warps, CTAs and
    asynchronous operations, which runs on one core.
    """
    run = run_quietly(launch, arch, workers, ctas, executor, max_instructions, schedule)
    print(end=run.printed)
    return run


def run_quietly(
    launch: Launch,
    arch: str,
    workers: int | None = None,
    ctas: Ctas | None = None,
    executor: Executor | None = None,
    max_instructions: int = MAX_INSTRUCTIONS,
    schedule: int | None = None,
) -> Run:
    """`simulate`, which shows what the kernel printed only if it fails, as there is then no `Run` to hold it."""
    return finish(*run_staged(Plan.of(launch, arch, ctas, max_instructions).under(schedule), workers, executor))


def run_staged(
    plan: Plan, workers: int | None = None, executor: Executor | None = None
) -> tuple[Machine, RunError | None]:
    """Runs to the end, or to the error that is returned. The result is in the machine's grid, and not yet committed."""
    workers = available_cores() if workers is None else positive("workers", workers)
    machine = plan.machine()
    divisible = plan.batch_count > 1 and not machine.program.communicates and plan.schedule is None
    with Progress(plan.cta_count, "CTAs") as progress:
        try:
            if not (divisible and (executor or workers > 1)):
                plan.run(machine, progress)
            elif executor or not _finishes_soon(plan, machine, progress):
                from .workers.parallel import run_apart

                machine, progress.done = plan.machine(), 0
                if not run_apart(plan, machine, workers, executor, progress):
                    machine, progress.done = plan.machine(), 0
                    plan.run(machine, progress)
        except RunError as error:
            return machine, error
        except BaseException:
            print(end="".join(machine.printed))
            raise
    return machine, None


def finish(machine: Machine, error: RunError | None) -> Run:
    if error:
        print(end="".join(machine.printed))
        raise error
    machine.grid.commit()
    return Run.of(machine)


def _finishes_soon(plan: Plan, machine: Machine, progress: Progress) -> bool:
    """Runs in this process, and gives up once that looks slow. Workers then inherit the code that it loaded."""
    started = time.monotonic()

    def tick(finished: int) -> None:
        progress(finished)
        spent = time.monotonic() - started
        share = progress.done / progress.total or 1 / plan.batch_count
        if spent > TRIAL_SECONDS and share < 0.5 and spent / share > WORTHWHILE_SECONDS:
            raise _WorthSharing

    try:
        plan.run(machine, tick)
    except _WorthSharing:
        return False
    return True


def observe(launch: Launch, arch: str, observer: Observer, ctas: Ctas | None = None) -> Grid:
    """Runs a launch in order under an observer. The launch's arrays change only if the grid is then committed."""
    plan = Plan.of(launch, arch, ctas)
    machine = plan.machine(observer)
    plan.run(machine)
    return machine.grid
