"""Which of a program's operations are ordered, as vector clocks over its streams."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

Clock = Mapping[Hashable, int]  # how many of each stream's operations are complete


def joined(*clocks: Clock) -> dict[Hashable, int]:
    found = dict(clocks[0])
    for clock in clocks[1:]:
        for stream, count in clock.items():
            if count > found.get(stream, 0):
                found[stream] = count
    return found


@dataclass(frozen=True)
class Moment:
    """One operation's place in the order."""

    stream: Hashable
    clock: Clock  # with itself
    where: str = ""  # its stream, for messages
    overlaps: Moment | None = None  # the kernel that a dependent launch may start beside

    @staticmethod
    def after(clock: Clock, stream: Hashable, where: str, overlaps: Moment | None = None) -> Moment:
        return Moment(stream, {**clock, stream: clock.get(stream, 0) + 1}, where, overlaps)

    def is_in(self, clock: Clock) -> bool:
        return self.clock[self.stream] <= clock.get(self.stream, 0)


class HostOrder:
    """What the host has waited for. Its threads share this, as their own ordering cannot be seen."""

    def __init__(self) -> None:
        self.clock: Clock = {}

    def wait(self, *clocks: Clock) -> None:
        self.clock = joined(self.clock, *clocks)
