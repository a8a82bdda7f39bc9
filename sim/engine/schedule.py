"""What a seed says about the order of a run."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from lanewise.specs.architectures import WARP_SIZE

Order = Literal["falling", "rising", "shuffled"]
MOST_TEAMS = 32  # in a batch


@dataclass(frozen=True)
class Schedule:
    """A batch's warps and CTAs are dealt into teams, which never run in lockstep with one another.

    The team that comes first runs until it has to wait, and takes over again as soon as it can.
    """

    seed: int
    order: Order  # of CTAs, of warps, and of the copies that land
    warp_sets: int
    cta_sets: int
    is_restless: bool = False  # the teams' order is drawn afresh at each turn
    stalls: float = 0  # the chance that a team comes last after its turn
    pauses_at_memory: bool = False  # turns end after each access to memory, and not only after those that signal
    parts_lanes: bool = False  # some lanes of a warp run ahead of the others
    parts_strangers: bool = True  # CTAs are apart even if they have no means to signal one another
    alternates: bool = False  # shuffled sets take warps and CTAs in turn, and not by lot
    crowds: bool = False  # where an SM has room for a second CTA, that one takes columns of tensor memory
    is_late: bool = True  # asynchronous operations complete as late as they can, and not at issue
    late: frozenset[int] | None = None  # the steps of the only copies that are late, to find the one at fault

    @staticmethod
    def of(seed: int) -> Schedule:
        """The first five are extremes, and three of those are cheap. A negative seed makes nothing late."""
        if seed < 0:
            return replace(Schedule.of(-seed), is_late=False)
        if seed in (1, 2):
            return Schedule(seed, "falling" if seed == 1 else "rising", 4, 3, parts_strangers=False, crowds=seed == 2)
        if seed == 3:
            return Schedule(seed, "shuffled", 2, 2, is_restless=True, parts_strangers=False, alternates=True)
        if seed in (4, 5):
            return Schedule(seed, "falling" if seed == 4 else "rising", MOST_TEAMS, MOST_TEAMS, parts_lanes=True)
        sets = (MOST_TEAMS, MOST_TEAMS) if seed <= 8 else np.random.default_rng(seed).choice([2, 3, 4, 8], 2).tolist()
        return Schedule(
            seed, "shuffled", sets[0], sets[1], seed % 3 == 2, (0.15, 0.4, 0)[seed % 3], seed % 4 < 2, seed % 2 == 0
        )

    def sets(self, ctas: int, warps: int) -> tuple[int, int]:
        """How many of each there are in a batch. Each set of CTAs makes a team with each set of warps."""
        ctas, warps = min(ctas, self.cta_sets), min(warps, self.warp_sets)
        while ctas * warps > MOST_TEAMS:
            ctas, warps = (ctas - 1, warps) if ctas >= warps else (ctas, warps - 1)
        return ctas, warps

    def leaders(self, draw: np.random.Generator) -> np.ndarray:
        """The lanes of a warp that run ahead: about half, in runs as long as a tile may be."""
        run = int(draw.choice([1, 1, 1, 2, 4, 8, 16]))
        chosen = (draw.permutation(WARP_SIZE // run) % 2 == 0).repeat(run)
        return chosen if self.order == "shuffled" or chosen[0] == (self.order == "rising") else ~chosen

    def random(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, purpose])

    def starts(self, clusters: range | np.ndarray, wave: int, batch: int) -> Iterator[np.ndarray]:
        """The batches. Clusters change places only within a wave."""
        draw = self.random(0)
        for first in range(0, len(clusters), wave):
            ordered = np.array(clusters[first : first + wave])
            if self.order != "rising":
                ordered = ordered[::-1].copy() if self.order == "falling" else draw.permutation(ordered)
            yield from np.array_split(ordered, -(-len(ordered) // batch))

    def deal(self, count: int, sets: int, draw: np.random.Generator) -> list[np.ndarray]:
        """`range(count)` as at most that many sorted sets."""
        items = np.arange(count)
        if count <= sets or sets == 1:
            return np.array_split(items, min(count, sets))
        if self.order != "shuffled":  # one runs ahead of all, and one is left behind
            return [items[:1], *np.array_split(items[1:-1], sets - 2), items[-1:]]
        items = items if self.alternates else draw.permutation(items)
        return [np.sort(items[first::sets]) for first in range(sets)]
