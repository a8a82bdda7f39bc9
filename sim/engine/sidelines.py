"""Clusters that are kept from running for a while, with all their lanes as they stood."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy import ndarray as Array

from .group import Group, merged

if TYPE_CHECKING:
    from .batch import Batch


def clusters_of(batch: Batch, ctas: Array) -> Array:
    """The number in the grid of each CTA's cluster."""
    return batch.clusters[ctas // batch.cluster_size]


@dataclass(eq=False)
class _Parcel:
    """Groups of one batch, as they were when some of their clusters were set aside. They never run again: each
    cluster is cut out of them when its turn comes, which costs that cluster alone."""

    batch: Batch
    groups: list[Group]


class Sidelines:
    def __init__(self) -> None:
        self.clusters = np.zeros(0, np.int64)  # sorted
        self._parcels: dict[int, _Parcel] = {}  # by cluster
        self._counts: Counter[Batch] = Counter()

    def holds(self, batch: Batch) -> bool:
        return batch in self._counts

    def put(self, groups: list[Group], clusters: Array) -> list[Group]:
        """Takes these clusters out of the groups, and returns what is left."""
        left: list[Group] = []
        parcels: dict[Batch, _Parcel] = {}
        for group in groups:
            own, present = clusters_of(group.batch, group.ctas), group.roll().counts() > 0
            goes = present & np.isin(own, clusters)
            if not goes.any():
                left.append(group)
                continue
            parcel = parcels.setdefault(group.batch, _Parcel(group.batch, []))
            parcel.groups.append(group)
            self._parcels.update(dict.fromkeys(own[goes].tolist(), parcel))
            left += group.cut(np.flatnonzero(present & ~goes))
        self.clusters = np.array(sorted(self._parcels), np.int64)
        self._counts = Counter(parcel.batch for parcel in self._parcels.values())
        return left

    def take(self, wanted: Array) -> list[Group]:
        """The groups of the clusters that a mask over `clusters` chooses."""
        chosen: dict[_Parcel, list[int]] = defaultdict(list)
        for cluster in self.clusters[wanted].tolist():
            chosen[self._parcels.pop(cluster)].append(cluster)
        self.clusters = self.clusters[~wanted]
        found: list[Group] = []
        for parcel, clusters in chosen.items():
            self._counts -= Counter({parcel.batch: len(clusters)})
            for group in parcel.groups:
                found += group.cut(np.flatnonzero(np.isin(clusters_of(group.batch, group.ctas), clusters)))
        return merged(found)
