"""What the scheduler asks of compiled code (sim/native/), which must never change what a run gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from .group import Group

NO_STOP = 1 << 62


class Handed(NamedTuple):
    """What has become of a group."""

    groups: list[Group]
    exited: Group | None
    has_lapped: bool


class Tier(Protocol):
    """`others` are all the scheduler's groups, this one among them."""

    def run(self, group: Group, others: Sequence[Group], stop: int) -> Handed | None:
        """Takes the group up to the pc `stop` at most. Returns None if it is the numpy engine's turn."""

    def next_door(self, group: Group, others: Sequence[Group]) -> int:
        """The pc at which that turn should end."""

    def note(self, group: Group, first: int, count: int) -> None:
        """It ran `count` steps, from the pc `first`."""
