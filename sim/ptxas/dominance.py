"""The dominator tree, and the blocks at which different writes of a register meet."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence

from lanewise.ptx import flow


class Dominance:
    """By the method of Cooper, Harvey and Kennedy (2001). `order` has each block after its dominators."""

    def __init__(self, order: Sequence[int], predecessors: Sequence[Sequence[int]]) -> None:
        self.parent = _immediate_dominators(order, predecessors)
        self.frontiers: dict[int, set[int]] = {block: set() for block in order}
        for block in order:
            for runner in predecessors[block]:
                while runner != self.parent[block] and block not in self.frontiers[runner]:
                    self.frontiers[runner].add(block)
                    runner = self.parent[runner]
        sizes = dict.fromkeys(order, 1)
        for block in reversed(order[1:]):
            sizes[self.parent[block]] += sizes[block]
        # In preorder, the blocks that one dominates are a range.
        self.subtree, free = {order[0]: range(len(order))}, {order[0]: 1}
        for block in order[1:]:
            start = free[self.parent[block]]
            self.subtree[block], free[block] = range(start, start + sizes[block]), start + 1
            free[self.parent[block]] += sizes[block]

    def joins(self, blocks: Iterable[int]) -> set[int]:
        """The iterated dominance frontier."""
        first = (join for block in blocks for join in self.frontiers[block])
        return set(flow.reachable(first, self.frontiers.__getitem__))


class NearestDominator:
    """Finds, for any block, the nearest of some marked blocks that dominates it."""

    def __init__(self, dominance: Dominance, marked: Iterable[int]) -> None:
        self._subtree = subtree = dominance.subtree
        self._starts: list[int] = [0]  # from each of these places in preorder on, the answer is that in `_answers`
        self._answers: list[int | None] = [None]
        enclosing: list[int] = []

        def leave(until: int) -> None:
            while enclosing and subtree[enclosing[-1]].stop <= until:
                self._starts.append(subtree[enclosing.pop()].stop)
                self._answers.append(enclosing[-1] if enclosing else None)

        for block in sorted(marked, key=lambda block: subtree[block].start):
            leave(subtree[block].start)
            enclosing.append(block)
            self._starts.append(subtree[block].start)
            self._answers.append(block)
        leave(len(subtree))

    def __call__(self, block: int) -> int | None:
        return self._answers[bisect_right(self._starts, self._subtree[block].start) - 1]


def _immediate_dominators(order: Sequence[int], predecessors: Sequence[Sequence[int]]) -> dict[int, int]:
    place = {block: index for index, block in enumerate(order)}
    parent = {order[0]: order[0]}
    changed = True
    while changed:
        changed = False
        for block in order[1:]:
            # From the latest back, so that a block which many others branch to climbs the tree once.
            found, *others = (before for before in reversed(predecessors[block]) if before in parent)
            for other in others:
                while found != other:
                    found, other = (parent[found], other) if place[found] > place[other] else (found, parent[other])
            if parent.get(block) != found:
                parent[block], changed = found, True
    return parent
