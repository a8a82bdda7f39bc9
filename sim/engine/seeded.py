"""Runs a launch under a seeded schedule: warps and CTAs apart, and asynchronous work as late as it can be."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator

import numpy as np

from lanewise.sim.isa.effects import Control, Depends
from lanewise.sim.program.steps import Step

from .backlog import Backlog
from .batch import Batch
from .group import Group
from .lanes import Lanes
from .machine import Machine
from .products import TicketHolders
from .schedule import Schedule
from .scheduler import Scheduler
from .tier import NO_STOP

_FREED = 0xFF  # what the shared memory of a CTA that has exited holds: NaN as floats, and no trap as an mbarrier


def _signals(step: Step) -> bool:
    """Whether another thread may be able to go on after this step."""
    effects = step.effects
    return effects.is_strong or effects.releases or "sync" in effects.modes or effects.commits == "wgmma"


def _is_shared_access(step: Step) -> bool:
    return any(access.may_be_global or str(access.space).startswith("shared") for access in step.effects.accesses)


def _needs_warp(step: Step) -> bool:
    """Whether lanes that have run ahead must stop here for the rest of their warp."""
    effects = step.effects
    together = effects.depends in (Depends.WARP, Depends.SCHEDULE) and not step.form.sync  # those that are here
    return (
        together
        or step.form.sync == "warp"
        or effects.barrier is not None
        or "sync" in effects.modes
        or step.control not in (Control.NONE, Control.JUMP)
    )


def _next(pcs: list[int], pc: int) -> int:
    index = bisect_right(pcs, pc)
    return pcs[index] if index < len(pcs) else NO_STOP


def _fill_shared(batch: Batch, ctas: np.ndarray | list[int] | slice, byte: int) -> None:
    batch.shared.for_writing().reshape(batch.cta_count, batch.shared_stride)[ctas] = byte


class SeededScheduler(Scheduler):
    """Observers follow an asynchronous operation from its issue, so under one nothing is late."""

    patience = 16
    sets_losers_aside = False  # the seed alone says which lanes wait

    def __init__(
        self,
        machine: Machine,
        batches: Iterator[np.ndarray],
        limit: int,
        tick: Callable[[int], None],
        schedule: Schedule,
    ) -> None:
        super().__init__(machine, batches, limit, tick)
        self.schedule, self.draw = schedule, schedule.random(1)
        self.is_late = schedule.is_late and machine.observer is None
        self.holders = TicketHolders.of(machine.program)
        self.ranks: dict[tuple[int, int], float] = {}  # by batch and team; the lowest runs first
        self.started_ctas: dict[Batch, set[int]] = {}
        self.accesses = [step.pc for step in self.steps if _is_shared_access(step)]
        self.signals = {step.pc for step in self.steps if _signals(step)}
        self.signalled = 0  # the machine's count of events at the latest signal
        ends = [*self.signals, *self.accesses * schedule.pauses_at_memory]
        if schedule.parts_lanes:
            ends += [step.pc for step in self.steps if step.form.sync or step.effects.barrier]
        self.pauses = sorted({pc + 1 for pc in ends} | self.holders.escapes)
        self.meetings = sorted({step.pc for step in self.steps if _needs_warp(step)} | self.holders.escapes)

    def _begin(self, group: Group) -> list[Group]:
        batch, schedule = group.batch, self.schedule
        batch.backlog = Backlog(batch, self.holders, self.is_late, schedule.late)
        batch.has_neighbours = schedule.crowds
        apart = schedule.parts_strangers or self.machine.program.communicates or batch.cluster_size > 1
        across, down = schedule.sets(batch.cta_count if apart else 1, batch.warp_count)
        cta_sets = schedule.deal(batch.cta_count, across, self.draw)
        warp_sets = schedule.deal(batch.warp_count, down, self.draw)
        if schedule.order == "falling":  # as the clusters already are
            warp_sets.reverse()
            if batch.cluster_size > 1:
                cta_sets = [np.sort(ctas + batch.cluster_size - 1 - 2 * batch.ranks.flat[ctas]) for ctas in cta_sets]
        teams = [group.part(ctas, warps) for ctas in cta_sets for warps in warp_sets]
        for number, team in enumerate(teams):
            team.team = number
            self.ranks[batch.number, number] = self.draw.random() if schedule.order == "shuffled" else batch.number
        return teams

    def _choose(self) -> Group | None:
        for group in self.groups if self.schedule.parts_lanes else ():
            if group.leads and (group.waiting or group.blocked_at is not None or self._meeting(group) == group.pc):
                group.leads = False
        return super()._choose()

    def _pick(self, ready: Iterator[Group]) -> Group | None:
        if self.schedule.is_restless:
            self.ranks = dict(zip(self.ranks, self.draw.random(len(self.ranks)).tolist(), strict=True))
        return min(ready, key=self._rank, default=None)

    def _rank(self, group: Group) -> tuple[bool, float, int, bool]:
        """Lanes that spin come last until the next signal, or they would look again after every store."""
        dozes = group.spins is not None and group.blocked_at is not None and group.blocked_at >= self.signalled
        return dozes, self.ranks[group.batch.number, group.team], group.team, not group.leads

    def _advance(self, group: Group) -> None:
        backlog = group.batch.backlog
        assert backlog is not None
        if self.is_late and group.batch.cluster_size > 1 and group.pc == self.machine.program.routines[0].entry:
            self._start(group)
        if group.pc in self.holders.escapes:
            backlog.products.settle([other for other in self.groups if other.is_mate_of(group)])
        if self.schedule.parts_lanes and not (group.leads or group.waiting) and group.blocked_at is None:
            self._part_lanes(group)
        if self.draw.random() < self.schedule.stalls:
            self.ranks[group.batch.number, group.team] = max(self.ranks.values()) + 1
        writes = self.machine.writes
        super()._advance(group)
        if self.machine.writes > writes and group.pc - 1 in self.signals:
            self.signalled = self.machine.events

    def _start(self, group: Group) -> None:
        """Shared memory begins with its CTA, whatever another has written there before."""
        started = self.started_ctas.setdefault(group.batch, set())
        _fill_shared(group.batch, [cta for cta in group.ctas.tolist() if cta not in started], 0)
        started.update(group.ctas.tolist())

    def _meeting(self, group: Group) -> int:
        return _next(self.meetings, group.pc - 1)

    def _part_lanes(self, group: Group) -> None:
        """Leaves some lanes behind, if that can matter."""
        meeting = self._meeting(group)
        if self.steps[group.pc].form.sync or _next(self.accesses, group.pc - 1) >= meeting:
            return
        if any(other.is_mate_of(group) and group.pc < other.pc <= meeting for other in self.groups):
            return  # these are the lanes that were left behind
        ahead, behind = group.split(self.schedule.leaders(self.draw).reshape(1, 1, -1))
        if ahead and behind:
            ahead.leads = True
            self.groups.append(behind)

    def _stop(self, group: Group) -> int:
        stop = min(super()._stop(group), _next(self.pauses, group.pc))
        return min(stop, self._meeting(group)) if group.leads else stop

    def _make_way(self) -> bool:
        for batch in self.resident:
            if batch.backlog and batch.backlog.land_one(self._which):
                self._hear_again()
                self.signalled = self.machine.events = self.machine.events + 1
                return True
        return super()._make_way()

    def _which(self, count: int) -> int:
        order = self.schedule.order
        return int(self.draw.integers(count)) if order == "shuffled" else 0 if order == "rising" else count - 1

    def _leave(self, lanes: Lanes) -> None:
        """Shared memory ends with its CTA, whatever copy or other CTA has yet to read it."""
        super()._leave(lanes)
        if self.is_late:
            _fill_shared(lanes.batch, lanes.ctas[~lanes.batch.live[lanes.ctas].any((1, 2))], _FREED)

    def _finish(self, batch: Batch) -> None:
        assert batch.backlog is not None
        if self.is_late:
            _fill_shared(batch, slice(None), _FREED)
        while batch.backlog.land_one(self._which):
            pass
        batch.backlog = None
        self.started_ctas.pop(batch, None)
        self.ranks = {key: rank for key, rank in self.ranks.items() if key[0] != batch.number}
        super()._finish(batch)
