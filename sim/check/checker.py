"""`check`: runs a launch under every observer, and reports what they saw."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache

from lanewise.ptx.launches.launch import Launch
from lanewise.sim.engine.broadcast import Broadcast
from lanewise.sim.engine.faults import Fault, Kind
from lanewise.sim.engine.observer import Observer
from lanewise.sim.plan import MAX_INSTRUCTIONS, Ctas, Plan, at_least
from lanewise.sim.program.steps import Program
from lanewise.sim.progress import Progress
from lanewise.sim.ptxas.refusals import refusals
from lanewise.specs.errors import RunError
from lanewise.specs.host import in_default_mode

from .advice import Advice
from .barriers import ClusterBarrier, CountedBarriers
from .bounds import Bounds
from .confirm import confirmed
from .convergence import Convergence
from .dependence import Dependence
from .dependent import DependentLaunch
from .launch_control import LaunchControl
from .provenance import Provenance
from .races.clocks import Agent, Clocks
from .races.detector import Races, StartAgain
from .races.mbarriers import MAX_MBARRIERS, MbarrierPhases
from .races.memory_model import MemoryModel
from .races.ordering import Ordering
from .races.release_acquire import ReleaseAcquire
from .races.relevance import Excuses, excuses_for
from .races.tensor_memory import TensorHazards
from .registers import RegisterPool
from .remote import Remote
from .report import Finding, Incomplete, Log, Report
from .schedules import under_other_schedules
from .spaces import Spaces
from .tensor_maps import TensorMaps
from .traffic import Costs
from .uninitialized import Uninitialized
from .wgmma import WgmmaRules


@in_default_mode
def check(
    launch: Launch,
    arch: str = "sm_90",
    *,
    ctas: Ctas | None = None,
    max_instructions: int = MAX_INSTRUCTIONS,
    schedules: int | None = None,
) -> Report:
    """Looks for races, hazards, bad addresses and undefined values in a launch. Its arrays are left alone.

    `schedules` is how many to try beside the default one: by default a few, if the kernel's order can depend on them.
    """
    plan = Plan.of(launch, arch, ctas, max_instructions)
    count = None if schedules is None else at_least(0, "schedules", schedules)
    examine = _Examiner().examine
    report = under_other_schedules(plan, examine(plan), count, examine)
    if plan.cta_count < math.prod(launch.grid):
        report.unchecked.append(f"only {plan.cta_count} of the {math.prod(launch.grid)} CTAs ran")
    report.findings[:0] = _refused(plan)
    return report


def _refused(plan: Plan) -> Iterator[Finding]:
    """These come first, as no card would get further."""
    program, log = plan.program(), Log(plan.launch.kernel)
    for refusal in refusals(program.kernel, program.arch, program.addresses):
        where = [refusal.instruction] if refusal.instruction else []
        message = (
            refusal.cause + "".join(log.at("at", at) for at in where) + f"\n  fix: {refusal.fix}" * bool(refusal.fix)
        )
        yield Finding(Kind.INVALID_OPERAND, message, tuple(map(log.place, where)))


class _Examiner:
    """Checks one launch under one schedule after another. What a run has found out spares the next a false start."""

    def __init__(self) -> None:
        self.written: set[int] = set()
        self.follows_signals = False
        self.tested: set[tuple[int, str]] = set()  # suspicions of undefined values

    def examine(self, plan: Plan) -> Report:
        checker = _run(plan, self.written, self.follows_signals)
        excuses = excuses_for(plan, checker.model, self.written) if checker.races.has_racy_loads else {}
        if excuses:
            checker = _run(plan, self.written, self.follows_signals, excuses)
        # Following order through atomics is costly, and can only take races away.
        suspects = (finding.kind in (Kind.RACE, Kind.ASYNC_HAZARD) for finding in checker.log.findings.values())
        if not self.follows_signals and checker.model.signals and any(suspects):
            self.follows_signals = True
            checker = _run(plan, self.written, self.follows_signals, excuses)
        log, traffic = checker.log, checker.costs.summarise()
        suspicions = {key: found for key, found in checker.undefined.suspicions.items() if key not in self.tested}
        self.tested.update(suspicions)
        findings = [*log.findings.values(), *confirmed(plan, log, suspicions), *checker.fatal]
        return Report(findings, list(log.notes.values()), traffic, log.unchecked)


@lru_cache(maxsize=8)
def _analysed(program: Program) -> tuple[Dependence, Provenance, MemoryModel]:
    dependence = Dependence(program)
    provenance = Provenance(dependence)
    return dependence, provenance, MemoryModel(program, provenance)


class Checker(Broadcast):
    """The observers that one launch needs, and their log."""

    shadows = True

    def __init__(self, plan: Plan, written: set[int], follows_signals: bool, excuses: Excuses | None = None) -> None:
        launch, program = plan.launch, plan.program()
        dependence, provenance, self.model = _analysed(program)
        log = self.log = Log(launch.kernel)
        self.fatal: list[Finding] = []
        self._lines = {step.instruction.line: step.instruction for step in program.steps}
        size = math.prod(launch.cluster)
        clusters = math.prod(launch.grid) // size if follows_signals and program.communicates else 0
        threads = -(-math.prod(launch.block) // 32) * 32 * size
        clocks = Clocks(threads, MAX_MBARRIERS * size, self.model.agents, clusters)
        ordering = Ordering(clocks, self.model, ReleaseAcquire(clocks) if follows_signals else None)
        phases = MbarrierPhases(ordering, log)
        self.undefined, self.costs = Uninitialized(log), Costs(log)
        observers: list[Observer] = [ordering, Bounds(provenance, log), Convergence(ordering, dependence, log)]
        self.races, steps = Races(ordering, phases, log, written, excuses or {}), program.steps
        observers += [Spaces(log)] if Spaces.is_needed(launch, steps) else []
        observers += [Remote(ordering, log)] if size > 1 else []
        observers += [self.races, phases, self.undefined, self.costs, Advice(dependence, log), ClusterBarrier(log)]
        observers += [WgmmaRules(ordering, steps, log)] if Agent.WGMMA in self.model.agents else []
        observers += [TensorHazards(ordering, log)] if TensorHazards.is_needed(steps) else []
        observers += [CountedBarriers(ordering, log)] if CountedBarriers.is_needed(steps) else []
        observers += [TensorMaps(self.races, log)] if TensorMaps.is_needed(steps) else []
        observers += [DependentLaunch(ordering, log)] if DependentLaunch.is_needed(launch, steps) else []
        observers += [LaunchControl(log)] if LaunchControl.is_needed(steps) else []
        observers += [RegisterPool(steps, log)] if any(step.effects.registers for step in steps) else []
        super().__init__(observers)

    def finding(self, fault: Fault) -> Finding:
        return Finding(fault.kind, fault.message, (self.log.place(self._lines[fault.line], fault.thread),))

    def survives(self, fault: Fault, count: int) -> bool:
        self.log.add((fault.kind, self.log.cause(self._lines[fault.line])), count, lambda: self.finding(fault))
        return True


def _run(plan: Plan, written: set[int], follows_signals: bool, excuses: Excuses | None = None) -> Checker:
    while True:
        checker = Checker(plan, written, follows_signals, excuses)
        try:
            with Progress(plan.cta_count, "CTAs checked") as progress:
                plan.run(plan.machine(checker), progress)
        except StartAgain:
            continue
        except Fault as fault:
            checker.fatal.append(checker.finding(fault))
            checker.log.unchecked.append(f"the run stopped at the {fault.kind} finding")
        except (RunError, Incomplete) as error:
            checker.log.unchecked.append(str(error))
        return checker
