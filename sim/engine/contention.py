"""Keeps a lap of a contended loop from costing the whole batch.

Where lanes leave a polling loop a few at a time, the clusters that keep losing are set aside, and come back as the
winners draw near. That is a bet, which is called off when it has cost more than it saved, or when no thread exits.
Any order of clusters is one that a card may take. Only laps and active lanes decide it, so it depends on the launch
alone.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.program.contended import may_be_contended, only_waits
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .group import Group, Roll
from .sidelines import Sidelines, clusters_of

if TYPE_CHECKING:
    from .batch import Batch
    from .machine import Machine

# Costs are in lanes: the time that a lap takes for one more of them.
LAP_COST = 2048  # of a lap that has none
REVIEW_COST = 4 * LAP_COST
NARROWEST = 256  # lanes; fewer run hardly any faster
REVIEW_LAPS = 24
LONGEST_REVIEW_LAPS = 160  # without a winner; a holder may have to wait until the losers' patience ends

_NONE = np.zeros(0, np.int64)


def _union(pieces: list[Array]) -> Array:
    return np.unique(np.concatenate([_NONE, *pieces]))


def _near(waiting: Array, winners: Array, each: int) -> Array:
    """A mask over sorted clusters: `each` for every winner, upwards from it, or downwards where there are no more."""
    offsets = each * np.arange(len(winners))
    starts = np.maximum.accumulate(np.searchsorted(waiting, winners) - offsets)
    starts = np.minimum(starts, len(waiting) - each * len(winners)) + offsets
    edges = np.bincount(starts.clip(0), minlength=len(waiting) + 1)
    edges -= np.bincount((starts + each).clip(0), minlength=len(waiting) + 1)
    return edges.cumsum()[:-1] > 0


@dataclass
class _Tally:
    """Who has come round the polling loops since the last review. A lane that is missing from a lap has won."""

    writes: int  # the machine's count at the start
    laps: int = 0
    wins: int = 0
    # For each loop, the first and the latest lap since lanes last joined it.
    loops: dict[tuple[Batch, tuple[int, ...], int], tuple[Roll, Roll]] = field(default_factory=dict)
    ended: list[tuple[Batch, Roll, Roll]] = field(default_factory=list)

    def add(self, group: Group) -> None:
        key, now = (group.batch, group.frame.path, group.pc), group.roll()
        first, last = self.loops.get(key, (now, now))
        if now.total > last.total:
            self.ended.append((group.batch, first, last))
            first = now
        self.wins += max(last.total - now.total, 0)
        self.loops[key] = first, now

    def winners(self) -> Array:
        spans = self.ended + [(batch, first, last) for (batch, _, _), (first, last) in self.loops.items()]
        return _union([clusters_of(batch, a.ctas_with_more_than(b)) for batch, a, b in spans if a.total > b.total])

    def polling(self) -> Array:
        lasts = ((batch, last) for (batch, _, _), (_, last) in self.loops.items())
        return _union([clusters_of(batch, last.ctas[last.counts() > 0]) for batch, last in lasts])


class Contention:
    """Each method that takes the scheduler's groups changes that list in place."""

    def __init__(self, machine: Machine, is_wanted: bool) -> None:
        grid, program = machine.grid, machine.program
        self.machine, self.sidelines = machine, Sidelines()
        self.width = grid.cluster_size * grid.warp_count * WARP_SIZE  # lanes of a cluster
        is_possible = is_wanted and program.may_await_ctas and grid.cluster_count * self.width > LAP_COST
        latches = [step for step in program.steps if may_be_contended(program, step)] if is_possible else []
        self.latches, self.heads = {latch.pc for latch in latches}, {latch.next for latch in latches}
        self.waits = {latch.pc for latch in latches if only_waits(program, latch)}
        self.roused_at = -1  # the machine's count of writes when dozing was last given up
        self.tally = _Tally(machine.writes)
        self.pause = REVIEW_LAPS  # polling laps from the end of one bet to the next; doubles after each that fails
        self.rest = 0  # what is left of the pause
        # Of the current bet:
        self.winners = _NONE  # the latest
        self.reach = 0  # clusters that run for each of them
        self.price = 0  # of a win, before the bet; 0 until the first
        self.stake = self.credit = 0  # what it may lose; that and what it has saved
        self.laps_without_exit = self.most_without_exit = 0

    @property
    def is_narrow(self) -> bool:
        """Whether any cluster is set aside. The laps of every loop then count, as it may be waiting for one."""
        return bool(self.sidelines.clusters.size)

    def lap(self, groups: list[Group], group: Group, latch: Step) -> None:
        """A group has come round a loop."""
        if self.is_narrow:
            self.laps_without_exit += 1
            if self.laps_without_exit > self.most_without_exit:
                self._call_off(groups)
                return
            if latch.pc in self.waits and self.roused_at != self.machine.writes:
                group.dozes_at = self.machine.writes  # which saves the laps that would show it to be blocked
        if latch.pc not in self.latches:
            return
        if self.rest:
            self.rest -= 1
            return
        tally = self.tally
        tally.add(group)
        tally.laps += 1
        if tally.laps >= (REVIEW_LAPS if tally.wins else LONGEST_REVIEW_LAPS):
            self._review(groups, False) if self.is_narrow else self._consider(groups)

    def trim(self, group: Group) -> None:
        """A group is about to run. A winner should not drag along the rectangle of those it has beaten."""
        is_suspect = self.price and group.size > LAP_COST // 2 and not group.waiting and group.pc not in self.heads
        if is_suspect and 4 * group.roll().total <= group.size:
            group.tighten()

    def exit(self) -> None:
        self.laps_without_exit = 0

    def forget(self, batch: Batch) -> None:
        """It has finished, and its memory should be freed."""
        self.tally.loops = {key: laps for key, laps in self.tally.loops.items() if key[0] is not batch}
        self.tally.ended = [laps for laps in self.tally.ended if laps[0] is not batch]

    def widen(self, groups: list[Group]) -> bool:
        """No group can run. Lets more lanes try, and says whether any were being kept from it."""
        if not self.is_narrow:
            return False
        if not self._rouse(groups):
            self._review(groups, True)
        return True

    def _rouse(self, groups: list[Group]) -> bool:
        self.roused_at = self.machine.writes
        dozing = [group for group in groups if group.dozes_at == self.roused_at]
        for group in dozing:
            group.dozes_at = None
        return bool(dozing)

    def _close_tally(self) -> tuple[_Tally, Array, int]:
        """With the clusters that poll, and what the laps have cost."""
        tally, self.tally = self.tally, _Tally(self.machine.writes)
        polling = tally.polling()
        return tally, polling, tally.laps * (LAP_COST + len(polling) * self.width)

    def _aim_at(self, winners: Array) -> None:
        # More than one for each, so that the lanes which run grow in number for as long as they all win.
        self.winners, self.reach = winners, max(2, NARROWEST // (self.width * len(winners)))

    def _consider(self, groups: list[Group]) -> None:
        tally, polling, cost = self._close_tally()
        if not len(winners := tally.winners()):
            return
        self._aim_at(winners)
        if self._set_aside(groups, tally, polling, polling[_near(polling, self.winners, self.reach)]):
            self.price, self.stake, self.credit = cost // tally.wins, cost // 2, cost // 2
            # So many that the pause, in which all lanes run, costs a small part of them.
            self.most_without_exit = self.pause * max(16, len(polling) * self.width // 256)
            self.laps_without_exit = 0

    def _set_aside(self, groups: list[Group], tally: _Tally, polling: Array, wanted: Array) -> bool:
        """If that is worth it. With no write there was no winner, and a deadlock must be left to show itself."""
        losers = np.setdiff1d(polling, np.concatenate([wanted, self.winners]))
        if self.machine.writes == tally.writes or len(losers) < max(LAP_COST // 2 // self.width, len(polling) // 2, 1):
            return False
        groups[:] = self.sidelines.put(groups, losers)
        return self.is_narrow

    def _review(self, groups: list[Group], is_stalled: bool) -> None:
        tally, polling, cost = self._close_tally()
        self.credit += tally.wins * self.price - cost - REVIEW_COST
        if self.credit < 0:
            self._call_off(groups)
            return
        aside = self.sidelines.clusters
        waiting = np.union1d(polling, aside)
        if len(winners := tally.winners()):
            self._aim_at(winners)
        else:
            self.reach *= 4
        while True:
            near = _near(waiting, self.winners, self.reach)
            due = near[np.searchsorted(waiting, aside)]
            if due.any() or not is_stalled:
                break
            self.reach *= 2
        for group in groups:
            group.tighten()
        groups += self.sidelines.take(due)
        if not self.is_narrow:
            self._end(groups, has_paid=self.credit > 2 * self.stake)
        elif len(winners):
            self._set_aside(groups, tally, polling, waiting[near])

    def _call_off(self, groups: list[Group]) -> None:
        groups += self.sidelines.take(np.ones(self.sidelines.clusters.size, bool))
        self._end(groups, has_paid=False)

    def _end(self, groups: list[Group], has_paid: bool) -> None:
        self._rouse(groups)
        self.rest = self.pause = REVIEW_LAPS if has_paid else 2 * self.pause
        self.tally = _Tally(self.machine.writes)
