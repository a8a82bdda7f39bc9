"""Other schedules, as the checker uses them: to find what the default one hides, and to show a finding at work."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lanewise.sim.engine.faults import Fault, Kind, StillRunning
from lanewise.sim.engine.schedule import MOST_TEAMS
from lanewise.sim.isa.effects import Depends
from lanewise.sim.plan import Plan
from lanewise.sim.program.steps import Program, Step
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import UnsupportedError

from .endings import RunEnd, writer_of
from .report import Finding, Log, Report

HOSTILE = 3  # seeds, from 1, that a kernel which synchronises gets
MOST_HOSTILE, SMALL_STEPS, SMALL_THREADS = 8, 8_000, 1 << 14  # a small launch gets more, while they take so few steps
MOST_CTAS = 128  # that they run, of a launch whose CTAs cannot signal one another
WITNESSES = 20  # seeds that may be tried to show a finding
WITNESS_STEPS = 100_000  # after which no more are, beyond the hostile ones
MOST_SUSPECTS = 16  # asynchronous instructions that are made late one at a time
_TIMING = (Kind.RACE, Kind.ASYNC_HAZARD)


def synchronises(program: Program) -> bool:
    """Whether who waits for whom, or gets which columns, can depend on who comes first. Whole barriers alone cannot."""
    return any(
        _reads_signal(step)
        or step.effects.columns
        or "sync" in step.effects.modes
        or (step.effects.barrier and step.operands.get("threads") is not None)
        for step in program.steps
    )


def _reads_signal(step: Step) -> bool:
    return step.effects.is_strong and step.result_is_used


def order_may_show(plan: Plan) -> bool:
    """Whether a correct kernel of these instructions could give other bits under another schedule, or under its own."""
    machine = plan.machine()
    steps = machine.program.steps
    updates = [step for step in steps if "update" in step.effects.modes]
    return (
        any(_reads_signal(step) or (step.effects.is_strong and "write" in step.effects.modes) for step in steps)
        or len({step.op.operation for step in updates}) > 1
        or not all(step.effects.commutes for step in updates)
        or any(step.effects.depends is Depends.SCHEDULE and not step.form.sync for step in steps)
        or any(step.effects.columns and plan.schedule and plan.schedule.crowds for step in steps)
        or any(name.startswith(("%clock", "%globaltimer")) for name in machine.executable.specials)
    )


def under_other_schedules(plan: Plan, report: Report, count: int | None, examine: Callable[[Plan], Report]) -> Report:
    """Adds to the report of the default schedule. `examine` makes such a report of any plan."""
    if count == 0:
        return report
    if report.clean and (count or synchronises(plan.program())):
        report = _hostile(plan, report, count, examine)
    return _witnessed(plan, report, max(count or 0, WITNESSES))


def _sample(plan: Plan) -> Plan:
    most = max(MOST_CTAS // math.prod(plan.launch.cluster), 1)
    if plan.program().communicates or len(plan.clusters) <= most:
        return plan
    chosen = np.linspace(0, len(plan.clusters) - 1, most).round().astype(np.int64)
    return replace(plan, clusters=np.array([plan.clusters[index] for index in chosen.tolist()]))


def _bounded(plan: Plan, usual: RunEnd) -> Plan:
    """So that a loop which never ends under some schedule is soon given up."""
    return replace(plan, max_instructions=min(plan.max_instructions, 20 * usual.machine.steps + 10_000))


def _affords_another(plan: Plan, usual: RunEnd, spent: int) -> bool:
    warps = plan.cta_count * usual.machine.grid.warp_count
    return warps * WARP_SIZE <= SMALL_THREADS and spent + usual.machine.steps * min(warps, MOST_TEAMS) <= SMALL_STEPS


def _hostile(whole: Plan, report: Report, count: int | None, examine: Callable[[Plan], Report]) -> Report:
    """Each seed runs twice: with asynchronous operations late, and under the observers, which need them prompt."""
    plan = _sample(whole)
    usual = RunEnd(plan)
    plan = _bounded(plan, usual)
    report = replace(report, sampled=plan.cta_count if plan.cta_count < whole.cta_count else None)
    spent = 0
    for seed in range(1, (count or MOST_HOSTILE) + 1):
        if not count and seed > HOSTILE and not _affords_another(plan, usual, spent):
            break
        report = replace(report, schedules=[*report.schedules, seed])
        # Where ptxas supplies a missing wait for wgmma, lateness would show what no card does.
        late = RunEnd(plan.under(-seed if any(note.kind == "serialised" for note in report.notes) else seed))
        spent += late.machine.steps
        if isinstance(late.error, StillRunning | UnsupportedError):
            return replace(report, unchecked=[*report.unchecked, f"under schedule {seed}, {late.error}"])
        observed = examine(plan.under(seed))
        # Whether threads that skip a barrier are excused is judged by lockstep's timing.
        findings = [f for f in observed.findings if f.kind is not Kind.DIVERGENCE or not observed.complete]
        if any(finding.kind in _TIMING for finding in findings):  # a read that comes too soon finds nothing written
            findings = [finding for finding in findings if finding.kind is not Kind.UNINITIALIZED]
        if not findings and (late.error or late.difference(usual)):
            compares = not order_may_show(plan.under(seed))
            if late.error or compares or (report.varies is None and _only_lateness_shows(plan, usual)):
                findings = [_symptom(plan.under(seed), late, usual)]
            else:
                report = replace(report, varies=report.varies or seed)
        unchecked = [f"under schedule {seed}, {why}" for why in observed.unchecked if not late.error]
        if findings or unchecked:
            where = f"\n  found under schedule {seed}; the default one hides it"
            findings = [replace(finding, message=finding.message + where) for finding in findings]
            return replace(report, findings=findings, unchecked=[*report.unchecked, *unchecked])
    return report


def _only_lateness_shows(plan: Plan, usual: RunEnd) -> bool:
    """Whether the order of threads, and so that of their atomics, changes no bit while nothing is late."""
    endings = (RunEnd(plan.under(-seed)) for seed in range(1, MOST_HOSTILE + 1))
    return _is_asynchronous(plan) and not any(ending.error or ending.difference(usual) for ending in endings)


def _is_asynchronous(plan: Plan) -> bool:
    return any(step.effects.is_asynchronous for step in plan.program().steps)


def _symptom(plan: Plan, late: RunEnd, usual: RunEnd) -> Finding:
    """A finding for a run that went wrong, though no observer saw why."""
    log, error, program = Log(plan.launch.kernel), late.error, plan.program()
    if isinstance(error, Fault):
        instruction = next(step.instruction for step in program.steps if step.instruction.line == error.line)
        kind, message, places = error.kind, error.message, [log.place(instruction, error.thread)]
    elif error:
        kind, message, places = Kind.RACE, f"the kernel fails if its threads run in another order: {error}", []
    else:
        difference = late.difference(usual)
        assert difference is not None
        kind, message, places = Kind.RACE, f"the value of {difference.first} depends on timing", []
        if written := writer_of(difference, plan.under(None)) or writer_of(difference, plan):
            message += log.at("written at", written[0].instruction, written[1])
            places.append(log.place(written[0].instruction, written[1]))
    if step := _late_cause(plan, usual, compares=not error):
        kind = kind if kind is Kind.DEADLOCK else Kind.ASYNC_HAZARD
        message += log.at("if this completes late, at", step.instruction)
        message += "\n  fix: wait for it before anything relies on it, and count all of its bytes in that wait"
        places.insert(0, log.place(step.instruction))
    return Finding(kind, message, tuple(places))


def _late_cause(plan: Plan, usual: RunEnd, compares: bool) -> Step | None:
    """An asynchronous step that is enough to spoil the run, if it alone is late."""
    schedule = plan.schedule
    assert schedule is not None

    def spoils(late: list[Step]) -> bool:
        ending = RunEnd(replace(plan, schedule=replace(schedule, late=frozenset(step.pc for step in late))))
        return bool(ending.error or (compares and ending.difference(usual)))

    steps = [step for step in plan.program().steps if step.effects.is_asynchronous and step.effects.issues != "wgmma"]
    if not steps or spoils([]):
        return None
    return next((step for step in steps[:MOST_SUSPECTS] if spoils([step])), None)


def _witnessed(plan: Plan, report: Report, count: int) -> Report:
    """Gives the findings that are about timing a seed under which the launch goes wrong, if one is found."""
    timed = [f for f in report.findings if f.kind in _TIMING or report.schedules]
    if not timed or (usual := RunEnd(plan)).error:
        return report
    plan, spent, best = _bounded(plan, usual), 0, None
    is_unsure = order_may_show(plan)
    signs = (1, -1) if _is_asynchronous(plan) else (1,)
    seeds = dict.fromkeys([*report.schedules[-1:], *range(1, count + 1)])
    for seed in (sign * seed for seed in seeds for sign in signs):
        ending = RunEnd(plan.under(seed))
        if ending.error and not isinstance(ending.error, StillRunning | UnsupportedError):
            hangs = isinstance(ending.error, Fault) and ending.error.kind is Kind.DEADLOCK
            best = seed, "hangs" if hangs else f"stops: {str(ending.error).splitlines()[0]}"
            break
        if not ending.error and (difference := ending.difference(usual)):
            best = seed, f"{difference}{', in which the order of atomics may have a part' * is_unsure}"
            break
        spent += ending.machine.steps
        if abs(seed) >= HOSTILE and spent > WITNESS_STEPS:
            break
    if best is None:
        return report
    shown = [replace(f, schedule=best[0], symptom=best[1]) if f in timed else f for f in report.findings]
    return replace(report, findings=shown)
