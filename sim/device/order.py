"""Which of a program's operations are ordered, as vector clocks over its streams."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

Clock = Mapping[Hashable, int]  # how many of each stream's operations are complete

_NUMBERS = itertools.count(1)


def joined(*clocks: Clock) -> dict[Hashable, int]:
    found = dict(clocks[0])
    for clock in clocks[1:]:
        for stream, count in clock.items():
            if count > found.get(stream, 0):
                found[stream] = count
    return found


@dataclass(frozen=True, eq=False)
class Moment:
    """One operation's place in the order."""

    stream: Hashable
    clock: Clock  # with itself
    where: str  # its stream, for messages
    overlaps: tuple[Hashable, int] | None = None  # the `key` of the kernel that a dependent launch may start beside

    @staticmethod
    def after(clock: Clock, stream: Hashable, where: str, overlaps: Moment | None = None) -> Moment:
        return Moment(stream, {**clock, stream: clock.get(stream, 0) + 1}, where, overlaps.key if overlaps else None)

    @property
    def key(self) -> tuple[Hashable, int]:
        return self.stream, self.clock[self.stream]

    def is_in(self, clock: Clock) -> bool:
        return self.clock[self.stream] <= clock.get(self.stream, 0)


class Timeline:
    """One stream's operations."""

    def __init__(self, is_default: bool = False) -> None:
        self.number = 0 if is_default else next(_NUMBERS)
        self.name = f"stream {self.number}" if self.number else "the default stream"
        self.clock: Clock = {}
        self.last_kernel: Moment | None = None  # if nothing has come after it

    def advance(self, host: Clock, *others: Clock, is_kernel: bool = False, is_dependent: bool = False) -> Moment:
        """Its next operation, which the host submits now, and which also waits for `others`."""
        last = self.last_kernel
        overlaps = last if is_dependent and last and not last.is_in(host) else None
        moment = Moment.after(joined(self.clock, host, *others), self.number, self.name, overlaps)
        self.clock, self.last_kernel = moment.clock, moment if is_kernel else None
        return moment


class HostOrder:
    """What the host has waited for. Its threads share this, as their own ordering cannot be seen."""

    def __init__(self) -> None:
        self.clock: Clock = {}
        self.default = Timeline(is_default=True)

    def wait(self, *clocks: Clock) -> None:
        self.clock = joined(self.clock, *clocks)
