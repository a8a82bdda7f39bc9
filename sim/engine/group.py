"""A group: lanes that stand at the same step, with their own registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lanewise.sim.address_map import align_up
from lanewise.specs.architectures import WARP_SIZE

if TYPE_CHECKING:
    from lanewise.sim.program.steps import Routine, Step

    from .batch import Batch
    from .lanes import Wait

Registers = list[np.ndarray]

_NO_LAG = np.zeros((1, 1, 1), np.int64)
SHRINK_COST = 1 << 14  # of looking for a smaller rectangle, in steps of one lane


@dataclass(frozen=True)
class Frame:
    """A function's place in local memory, which is the same for all lanes that came by the same calls."""

    routine: Routine
    base: int = 0
    passed: tuple[int, ...] = ()  # the local addresses of its results and arguments
    caller: Frame | None = None
    path: tuple[int, ...] = ()  # the steps of the calls that led here

    @property
    def top(self) -> int:
        return self.base + self.routine.frame_bytes


@dataclass(slots=True)
class Roll:
    """The lanes that a group had at some time."""

    ctas: np.ndarray
    warps: np.ndarray
    mask: np.ndarray | None

    @property
    def total(self) -> int:
        size = len(self.ctas) * len(self.warps) * WARP_SIZE
        return size if self.mask is None else size // self.mask.size * int(np.count_nonzero(self.mask))

    def counts(self) -> np.ndarray:
        """Of the lanes in each of `ctas`."""
        size, mask = len(self.warps) * WARP_SIZE, self.mask
        return np.full(len(self.ctas), size if mask is None else size // mask[0].size * mask.sum((1, 2)))

    def ctas_with_more_than(self, later: Roll) -> np.ndarray:
        rows = later.ctas[:-1].searchsorted(self.ctas)
        return self.ctas[self.counts() > np.where(later.ctas[rows] == self.ctas, later.counts()[rows], 0)]

    def own(self, values: np.ndarray) -> np.ndarray:
        """The lanes' values, in order."""
        shape = len(self.ctas), len(self.warps), WARP_SIZE
        return np.broadcast_to(values, shape)[np.broadcast_to(True if self.mask is None else self.mask, shape)]

    def threads(self, warp_count: int) -> np.ndarray:
        return self.own(
            (self.ctas[:, None, None] * warp_count + self.warps[:, None]) * WARP_SIZE + np.arange(WARP_SIZE)
        )


@dataclass(slots=True)
class Lap:
    """A group's state when it last came round a loop."""

    writes: int
    lanes: Roll
    registers: Registers | None


class Group:
    """The lanes of `mask` (None: all) in a rectangle of a batch's CTAs and warps.

    Register arrays are never changed in place, so splitting a group copies references only. Lanes outside the
    mask hold anything.
    """

    def __init__(self, batch: Batch, routine: Routine) -> None:
        self.batch, self.frame, self.pc = batch, Frame(routine), routine.entry
        self.ctas, self.warps = np.arange(batch.cta_count), np.arange(batch.warp_count)
        self.mask: np.ndarray | None = None if batch.live.all() else batch.live[:1].copy()
        self.registers = list(batch.machine.blank[routine])
        self.laps: dict[int, Lap] = {}
        self.suspended: list[tuple[Registers, dict[int, Lap]]] = []  # the callers', outermost first
        self.waiting: Wait | None = None  # set once the step at `pc` has begun
        self.blocked_at: int | None = None  # the machine's event count when it last could not go on
        self.dozes_at: int | None = None  # its count of writes, if another lap is unlikely to help until the next
        self.why: Callable[[], str] | None = None  # what its last unsuccessful poll was for
        self.spins: Step | None = None  # the latch of the last loop in which it was found blocked
        self.diverged_at: Step | None = None  # where it last split
        self.polls = 0  # laps of polling loops since it last gave way
        self.steps, self.lag = 0, _NO_LAG  # each lane has taken `steps - lag` steps
        self.age = 0  # steps since it last split
        self.team = 0  # under a seeded schedule, only groups of one team merge
        self.leads = False  # and some run ahead of the other lanes of their warps

    @property
    def position(self) -> tuple[int, ...]:
        return (self.batch.number, self.team, *self.frame.path, self.pc, self.waiting is not None, self.leads)

    @property
    def size(self) -> int:
        """Of its rectangle, in lanes."""
        return len(self.ctas) * len(self.warps) * WARP_SIZE

    def enter(self, callee: Routine, passed: tuple[int, ...], call: int) -> None:
        """From the step `call`."""
        frame = self.frame
        self.suspended.append((self.registers, self.laps))
        self.frame = Frame(callee, align_up(frame.top, callee.alignment), passed, frame, (*frame.path, call))
        self.pc, self.registers, self.laps = callee.entry, list(self.batch.machine.blank[callee]), {}

    def is_mate_of(self, other: Group) -> bool:
        return self.batch is other.batch and self.team == other.team

    def pc_in(self, frame: Frame) -> int | None:
        """Where it stands in a frame, which may be a caller's; None if it did not come by the same calls."""
        path, depth = self.frame.path, len(frame.path)
        return (*path, self.pc)[depth] if path[:depth] == frame.path else None

    def most_steps(self) -> int:
        lag = self.lag if self.mask is None else np.where(self.mask, self.lag, self.steps)
        return self.steps - int(lag.min())

    def roll(self) -> Roll:
        return Roll(self.ctas, self.warps, self.mask)

    def copy(self) -> Group:
        other = object.__new__(Group)
        other.__dict__ = self.__dict__.copy()
        other.registers, other.laps = list(self.registers), dict(self.laps)
        other.suspended = [(list(registers), dict(laps)) for registers, laps in self.suspended]
        return other

    def part(self, rows: np.ndarray, columns: np.ndarray) -> Group:
        """A new group of the lanes in some of its CTAs and warps."""
        part = self.copy()
        part._reshape(self.ctas[rows], self.warps[columns], rows, columns)
        part.mask = None if part.mask is None or part.mask.all() else part.mask
        return part

    def cut(self, rows: np.ndarray) -> list[Group]:
        """A new group of just the lanes in some of its CTAs, if there are any. It has come round no loop."""
        present = np.broadcast_to(
            True if self.mask is None else self.mask, (len(self.ctas), len(self.warps), WARP_SIZE)
        )
        present = present[rows].any(2)
        if not present.any():
            return []
        part = self.part(rows[present.any(1)], np.flatnonzero(present.any(0)))
        part.laps, part.suspended = {}, [(registers, {}) for registers, _ in part.suspended]
        return [part]

    def split(self, chosen: np.ndarray) -> tuple[Group | None, Group | None]:
        """The lanes in `chosen` and the rest. When all fall on one side, that side is this very group."""
        inside, outside = (chosen, ~chosen) if self.mask is None else (self.mask & chosen, self.mask & ~chosen)
        if not np.count_nonzero(outside):
            return self, None
        if not np.count_nonzero(inside):
            return None, self
        self.age = 0
        other = self.copy()
        self.mask, other.mask = inside, outside
        return self, other

    def absorb(self, other: Group) -> None:
        """Takes in the lanes of a group at the same position."""
        share_rectangle([self, other])
        assert self.mask is not None and other.mask is not None
        for (mine, live), (theirs, _) in zip(self._files(), other._files(), strict=True):
            for slot in live:
                if mine[slot] is not theirs[slot]:
                    mine[slot] = blend(other.mask, theirs[slot], mine[slot])
        if self.steps != other.steps or self.lag is not other.lag:
            steps = max(self.steps, other.steps)
            self.lag = blend(other.mask, other.lag + (steps - other.steps), self.lag + (steps - self.steps))
            self.steps = steps
        mask = self.mask | other.mask
        self.mask = None if np.count_nonzero(mask) == mask.size else mask
        self.blocked_at = self.dozes_at = None
        self.polls, self.why = max(self.polls, other.polls), self.why or other.why
        other.why = None

    def shrink(self) -> None:
        """Drops CTAs and warps with no lane here, once the work wasted on them outweighs the copying."""
        if self.mask is not None and (self.age - len(self.batch.machine.live(self.pc))) * self.size >= SHRINK_COST:
            self.tighten()

    def tighten(self) -> None:
        """Drops them now, if they are a quarter of its rectangle."""
        if self.mask is None:
            return
        self.age = 0
        present = np.broadcast_to(self.mask.any(2), (len(self.ctas), len(self.warps)))
        ctas, warps = np.flatnonzero(present.any(1)), np.flatnonzero(present.any(0))
        if 4 * len(ctas) * len(warps) <= 3 * present.size:
            self._reshape(self.ctas[ctas], self.warps[warps], ctas, warps)
            self.mask = None if self.mask.all() else self.mask

    def widen(self, ctas: np.ndarray, warps: np.ndarray) -> None:
        """Spreads over a rectangle that holds its own."""
        if self.mask is not None and len(ctas) == len(self.ctas) and len(warps) == len(self.warps):
            self.ctas, self.warps = ctas, warps
            return
        rows, columns = self.ctas[:-1].searchsorted(ctas), self.warps[:-1].searchsorted(warps)
        own = (self.ctas[rows] == ctas)[:, None, None] & (self.warps[columns] == warps)[:, None]
        self._reshape(ctas, warps, rows, columns)
        self.mask = own if self.mask is None else self.mask & own

    def _reshape(self, ctas: np.ndarray, warps: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
        def pick(values: np.ndarray) -> np.ndarray:
            if values.shape[0] > 1 and len(ctas) != len(self.ctas):
                values = values.take(rows, 0)
            return values.take(columns, 1) if values.shape[1] > 1 and len(warps) != len(self.warps) else values

        frames = list(self._frames())
        for (registers, live), frame in zip(self._files(), frames, strict=True):
            kept = {slot: pick(registers[slot]) for slot in live}
            registers[:] = self.batch.machine.blank[frame.routine]
            for slot, values in kept.items():
                registers[slot] = values
        self.mask, self.lag = None if self.mask is None else pick(self.mask), pick(self.lag)
        self.ctas, self.warps = ctas, warps

    def _frames(self) -> Iterator[Frame]:
        frame: Frame | None = self.frame
        while frame:
            yield frame
            frame = frame.caller

    def _files(self) -> Iterator[tuple[Registers, list[int]]]:
        """The registers of each frame, innermost first, with the slots that are live in it."""
        machine = self.batch.machine
        yield self.registers, machine.live(self.pc)
        for (registers, _), call in zip(reversed(self.suspended), reversed(self.frame.path), strict=True):
            yield registers, machine.live(machine.program.steps[call].next)

    def repeats(self, lap: Lap, ignored: frozenset[int]) -> bool:
        """Whether the same lanes hold the same values as on that lap, whatever rectangle they lay in."""
        then, old, new = lap.lanes, lap.registers, self.registers
        if old is None:
            return False
        count = len(self.frame.routine.registers)
        slots = (slot for slot in self.batch.machine.live(self.pc) if slot < count and slot not in ignored)
        if then.ctas is not self.ctas or then.warps is not self.warps:
            now, warps = self.roll(), self.batch.warp_count
            return (
                then.total == now.total
                and np.array_equal(then.threads(warps), now.threads(warps))
                and all(np.array_equal(then.own(old[slot]), now.own(new[slot])) for slot in slots)
            )
        mask = True if self.mask is None else self.mask
        if then.mask is not self.mask and np.count_nonzero(mask != (True if then.mask is None else then.mask)):
            return False
        return not any(
            new[slot] is not old[slot] and np.count_nonzero((new[slot] != old[slot]) & mask) for slot in slots
        )


def merged(groups: list[Group]) -> list[Group]:
    """One group for each position, in order. They join in pairs, so that no lane is copied once for each."""
    alike: dict[tuple[int, ...], list[Group]] = {}
    for group in groups:
        alike.setdefault(group.position, []).append(group)
    for found in alike.values():
        while len(found) > 1:
            for first, second in zip(found[::2], found[1::2], strict=False):
                first.absorb(second)
            del found[1::2]
    return [alike[position][0] for position in sorted(alike)]


def share_rectangle(groups: list[Group]) -> None:
    first = groups[0]
    if all(group.ctas is first.ctas and group.warps is first.warps for group in groups):
        return
    ctas, warps = _joined([group.ctas for group in groups]), _joined([group.warps for group in groups])
    for group in groups:
        group.widen(ctas, warps)


def _joined(axes: list[np.ndarray]) -> np.ndarray:
    is_same = len({axis.tobytes() for axis in axes}) == 1
    return axes[0] if is_same else np.bincount(np.concatenate(axes)).nonzero()[0]


def blend(mask: np.ndarray, chosen: np.ndarray, other: np.ndarray) -> np.ndarray:
    """`chosen` in the mask and `other` outside it; two equal uniform values stay uniform."""
    if chosen.size == 1 == other.size and chosen.item() == other.item():
        return other
    return np.where(mask, chosen, other)


def lane_bits(mask: np.ndarray) -> np.ndarray:
    """One word for each warp, with a bit for each of its lanes in `mask`."""
    lanes = np.broadcast_to(mask, (*mask.shape[:2], WARP_SIZE))
    return np.packbits(lanes, axis=2, bitorder="little").view("<u4")
