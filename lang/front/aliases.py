"""Lists and dicts that are one object in some threads, and two in others.

Where paths meet, a variable that holds a different list on each gets a new one, whose items are carried. That stands in
for the others only until one is written to. The write then makes the same item of the others unreadable.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

from .heap import Snapshot, Unbound, differing, keys_of, put

Pair = tuple[Hashable, Hashable]


class Aliases:
    def __init__(self) -> None:
        self.others: dict[int, dict[int, Any]] = {}  # by id, what each container may be
        self.merged: dict[int, Any] = {}  # every value that was made where paths meet

    def may_be(self, one: Any, other: Any) -> bool:
        return one is other or id(other) in self.others.get(id(one), ())

    def pairs(self, sources: Mapping[Hashable, Sequence[Any]], lasting: Sequence[Snapshot]) -> set[Pair]:
        """Which new containers, given by what each is on each path, may be each other, or one that is in all states.

        A new container is named by its key, and an old one by its id.
        """
        found: set[Pair] = {
            (one, other)
            for one, other in combinations(sources, 2)
            if any(map(self.may_be, sources[one], sources[other]))
        }
        for name, values in sources.items():
            old = {each for value in values for each in (id(value), *self.others.get(id(value), ()))}
            found |= {(name, each) for each in old if all(each in state for state in lasting)}
        return found

    def link(self, pairs: Iterable[Pair], made: Mapping[Hashable, Any], state: Snapshot) -> None:
        for names in pairs:
            if all(name in made or name in state for name in names):
                one, other = (made[name] if name in made else state[name].box for name in names)
                self.others.setdefault(id(one), {})[id(other)] = other
                self.others.setdefault(id(other), {})[id(one)] = one

    def written(self, container: Any, before: Any, line: str) -> bool:
        """Take note of how a container differs from its contents `before`. False if the others cannot show it."""
        keys = differing(before, container)
        if isinstance(container, dict) and list(before) != list(container):
            keys = None
        reason = (
            f"may have been changed at {line}, through a {type(container).__name__} that was chosen at run time; "
            "make the change in each branch instead, or choose the items and not their container"
        )
        for other in self.others[id(container)].values():
            own = list(keys_of(other))
            if keys is None and not own:
                return False
            for key in own if keys is None else keys:
                if key in own and not is_lost(other[key]):
                    put(other, key, Unbound(reason, is_total=keys is None))
        return True


def is_lost(item: Any) -> bool:
    return isinstance(item, Unbound) and item.is_total
