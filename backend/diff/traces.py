"""Compares two traces of one launch.

A result that differs proves little: it may hold an address, follow from an earlier difference, or depend on which
thread won an atomic. An instruction is the origin of a difference when it had the *same* operands on both sides
and still gave different results. That holds whatever the addresses and the schedule were.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lanewise.ptx.ir import Immediate, Not
from lanewise.sim.isa.effects import Depends
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.types import TYPES

from .instrument import TracePoint, Value


@dataclass(frozen=True)
class Event:
    """One execution of a site by one thread, with its record on each side."""

    site: TracePoint
    thread: int  # among those traced
    position: int  # among the thread's records
    occurrence: int  # among the thread's executions of the site
    records: tuple[np.ndarray, np.ndarray]

    @property
    def is_origin(self) -> bool:
        return self.site.depends in (Depends.LANE, Depends.WARP)

    @property
    def order(self) -> tuple[bool, int, int]:
        return not self.is_origin, self.position, self.thread


class Trace:
    """The records in `words`, which has a row for each thread. Each attribute has an entry for each record."""

    def __init__(self, words: np.ndarray, sites: list[TracePoint]) -> None:
        self.words = words
        sizes = np.array([0, *(site.size for site in sites)])
        threads, starts = np.arange(len(words)), np.ones(len(words), np.int64)
        rounds: list[np.ndarray] = []
        self.longest = 1
        while threads.size:
            numbers = words[threads, np.minimum(starts, words.shape[1] - 1)]
            going = (numbers > 0) & (numbers <= len(sites))
            threads, starts, numbers = threads[going], starts[going], numbers[going].astype(np.int64)
            going = starts + sizes[numbers] < words.shape[1]  # a kernel's stray write can spoil a trace
            threads, starts, numbers = threads[going], starts[going], numbers[going]
            rounds.append(np.stack((numbers - 1, threads, starts, np.full_like(starts, len(rounds)))).astype(np.int32))
            starts = starts + sizes[numbers]
            self.longest = int(starts.max(initial=self.longest))
        table = np.concatenate(rounds, axis=1)
        self.site, self.thread, self.start, self.position = table[:, np.lexsort((table[1], table[0]))]
        self._bounds = np.searchsorted(self.site, np.arange(len(sites) + 1))

    def of_site(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The site's records, and for each a key of its occurrence and thread that pairs it with the other side's."""
        records = np.arange(self._bounds[number], self._bounds[number + 1])
        threads = self.thread[records]
        occurrences = np.arange(len(records)) - np.searchsorted(threads, threads)
        return records, occurrences * len(self.words) + threads

    def read(self, records: np.ndarray, size: int) -> np.ndarray:
        return self.words[self.thread[records, None], self.start[records, None] + np.arange(size)]


def first_event(left: Trace, right: Trace, sites: list[TracePoint], block_threads: int) -> Event | None:
    """The earliest origin of a difference; failing that, the earliest different value that came from memory."""
    events = (_first_at(number, site, left, right, block_threads) for number, site in enumerate(sites))
    return min((event for event in events if event), key=lambda event: event.order, default=None)


def _first_at(number: int, site: TracePoint, left: Trace, right: Trace, block_threads: int) -> Event | None:
    (ours, our_keys), (theirs, their_keys) = left.of_site(number), right.of_site(number)
    keys, our_places, their_places = np.intersect1d(our_keys, their_keys, assume_unique=True, return_indices=True)
    ours, theirs = ours[our_places], theirs[their_places]
    a, b = left.read(ours, site.size), right.read(theirs, site.size)
    differs = a != b
    if site.depends in (Depends.MEMORY, Depends.SCHEDULE):
        found = _different_data(site, a, b)
    else:
        found = _any_of(differs, site.results)
        if found.any():
            found &= ~_different_operands(site, a, differs, keys, block_threads, len(left.words))
    if not found.any():
        return None
    candidates = np.flatnonzero(found)
    first = candidates[np.lexsort((left.thread[ours[candidates]], left.position[ours[candidates]]))[0]]
    occurrence, thread = divmod(int(keys[first]), len(left.words))
    return Event(site, thread, int(left.position[ours[first]]), occurrence, (a[first], b[first]))


def _columns(values: Sequence[Value]) -> list[int]:
    return [word for value in values for word in value.words]


def _any_of(differs: np.ndarray, values: Sequence[Value]) -> np.ndarray:
    """For each record, whether any of these values differs."""
    return np.asarray(differs[:, _columns(values)].any(axis=1))


def _different_data(site: TracePoint, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Loads whose results differ, unless they may be pointers that were kept in memory."""
    differs = a != b
    if site.decoded.op.type is not TYPES["f64"]:
        differs &= ~(_could_be_address(a) & _could_be_address(b))
    return _any_of(differs, site.results)


def _could_be_address(words: np.ndarray) -> np.ndarray:
    return (words >= 1 << 32) & (words < 1 << 57)


def _different_operands(
    site: TracePoint, a: np.ndarray, differs: np.ndarray, keys: np.ndarray, block_threads: int, threads: int
) -> np.ndarray:
    described = {access.role for access in site.decoded.effects.accesses}  # descriptors hold addresses
    sources = [value for value in site.sources if value.role not in described]
    different = _any_of(differs, [value for value in sources if value.operand])
    if keep := site.decoded.effects.accumulates:  # accumulators that are not read hold anything
        different |= _holds(site, keep, a) & _any_of(differs, [value for value in sources if not value.operand])
    if site.depends is Depends.WARP:
        warps = keys - keys % threads % block_threads % WARP_SIZE
        different = np.isin(warps, warps[different])
    return different


def _holds(site: TracePoint, predicate: str, records: np.ndarray) -> np.ndarray:
    operand = site.decoded.operands[predicate]
    if isinstance(operand, Immediate):
        return np.array(bool(operand.value))
    word = next(value.word for value in site.sources if value.role == predicate)
    return (records[:, word] != 0) ^ isinstance(operand, Not)
