"""Which slots hold a value that may yet be read. Sets are kept only where short runs of steps end."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from lanewise.sim.isa.effects import Control

if TYPE_CHECKING:
    from .steps import Step

LONGEST_RUN = 64  # so that what is live inside a run is soon worked out from its end
_WORD = 1024

# A sparse bit set: its non-zero words, by number. One whole mask would be as long as the kernel, at every place.
Slots = dict[int, int]


class Liveness:
    """Also tells each step which slots die with it."""

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps
        starts = set(range(0, len(steps), LONGEST_RUN))
        for step in steps:
            if step.targets or step.next != step.pc + 1:
                starts.update((*step.successors, step.pc + 1))
        self._starts = sorted(starts - {len(steps)})
        self._runs = runs = [range(*ends) for ends in zip(self._starts, [*self._starts[1:], len(steps)], strict=True)]
        self._after = _solve(steps, runs)
        self.peak = max(self._mark_deaths(run, after) for run, after in zip(runs, self._after, strict=True))

    def at(self, pc: int) -> list[int]:
        """The slots that are live on entry to a step, in order."""
        number = bisect_right(self._starts, pc) - 1
        live = _before(self._after[number], *_summary(self._steps[pc : self._runs[number].stop]))
        return [slot for word in sorted(live) for slot in (word * _WORD + _bits(live[word])).tolist()]

    def _mark_deaths(self, run: range, after: Slots) -> int:
        """Returns the most slots that are live at once in the run."""
        changed: dict[int, bool] = {}
        count, peak = sum(bits.bit_count() for bits in after.values()), 0

        def is_live(slot: int) -> bool:
            return changed[slot] if slot in changed else bool(after.get(slot // _WORD, 0) >> slot % _WORD & 1)

        for step in reversed(self._steps[run.start : run.stop]):
            if step.control is Control.NONE:
                step.dead = [slot for slot in {*step.used, *step.writes} if not is_live(slot)]
            for slot, live in _changes(step):
                count += live - is_live(slot)
                changed[slot] = live
            peak = max(peak, count)
        return peak


def _changes(step: Step) -> Iterator[tuple[int, bool]]:
    """Each slot that is dead or live before the step, whatever follows. A guarded write may not happen."""
    if step.guard is None:
        yield from ((slot, False) for slot in step.writes)
    yield from ((slot, True) for slot in step.used)


def _summary(steps: list[Step]) -> tuple[Slots, Slots]:
    """The slots that a run of steps writes before it reads them, and those that it reads first."""
    killed: Slots = {}
    used: Slots = {}
    for slot, live in dict(change for step in reversed(steps) for change in _changes(step)).items():
        slots = used if live else killed
        slots[slot // _WORD] = slots.get(slot // _WORD, 0) | 1 << slot % _WORD
    return killed, used


def _before(after: Slots, killed: Slots, used: Slots) -> Slots:
    kept = {word: bits & ~killed[word] if word in killed else bits for word, bits in after.items()}
    return _union({word: bits for word, bits in kept.items() if bits}, used)


def _union(slots: Slots, more: Slots) -> Slots:
    """Words that do not change are shared."""
    if not slots:
        return more
    return slots | {word: bits | slots.get(word, 0) for word, bits in more.items() if bits & ~slots.get(word, 0)}


def _solve(steps: list[Step], runs: list[range]) -> list[Slots]:
    """What is live after each run."""
    summaries = [_summary(steps[run.start : run.stop]) for run in runs]
    before: dict[int, Slots] = {run.start: {} for run in runs}
    after: list[Slots] = [{}] * len(runs)
    changed = True
    while changed:
        changed = False
        for number, run in reversed(list(enumerate(runs))):
            after[number] = reduce(_union, (before[pc] for pc in steps[run[-1]].successors), Slots())
            live = _before(after[number], *summaries[number])
            if live != before[run.start]:
                before[run.start], changed = live, True
    return after


def _bits(word: int) -> np.ndarray:
    data = np.frombuffer(word.to_bytes(_WORD // 8, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(data, bitorder="little"))
