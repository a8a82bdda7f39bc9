"""Races between a program's operations: in different streams, or across a dependent launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from numpy import ndarray as Array

from lanewise.sim.check.report import Finding
from lanewise.sim.device.order import HostOrder, Moment
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.heap import Heap
from lanewise.sim.engine.runs import common

from .footprints import Contact, Seek

_BY_EVENT = "put both in one stream, or make the second wait for the first, by an event or a graph's edge"
_BY_WAIT = "move the access after the kernel's griddepcontrol.wait (cudaGridDependencySynchronize, gdc_wait)"


@dataclass(frozen=True, eq=False)
class Operation:
    """A launch, a copy or an operator."""

    name: str
    moment: Moment
    touches: list[Contact]
    changes: Callable[[int, Array], bool] = lambda window, runs: True  # whether its writes there change any byte
    seek: Seek = lambda touch, offset: None


@dataclass(frozen=True)
class _Record:
    name: str
    moment: Moment
    touch: Contact


class StreamRaces:
    def __init__(self, heap: Heap, order: HostOrder) -> None:
        self._heap, self._order = heap, order
        # By window and stream, oldest first. A touch takes the place of an earlier one that is just like it.
        self._records: dict[int, dict[Hashable, dict[Hashable, _Record]]] = defaultdict(lambda: defaultdict(dict))
        self._said: set[Hashable] = set()
        self._waited = order.clock

    def add(self, operation: Operation) -> list[Finding]:
        self._forget_complete()
        clashes = [(touch, *found) for touch in operation.touches for found in self._clashes(operation, touch)]
        # A kernel that polls what another writes has an order of its own, which is not followed.
        signalled = {record.moment for touch, record, _ in clashes if touch.polls and record.touch.is_strong}
        findings = [
            self._finding(operation, touch, record, int(runs[0, 0]))
            for touch, record, runs in clashes
            if record.moment not in signalled
            and not (touch.is_strong and record.touch.is_strong)
            and ((touch.reads and record.touch.writes) or operation.changes(touch.window, runs))
            and self._is_new(operation, touch, record)
        ]
        for touch in operation.touches:
            records = self._records[touch.window][operation.moment.stream]
            key = touch.writes, touch.is_strong, touch.is_late, touch.runs.tobytes()
            records.pop(key, None)
            records[key] = _Record(operation.name, operation.moment, touch)
        return findings

    def _forget_complete(self) -> None:
        if self._waited is self._order.clock:
            return
        clock = self._waited = self._order.clock
        for window, streams in list(self._records.items()):
            for stream, records in list(streams.items()):
                if next(reversed(records.values())).moment.is_in(clock):
                    del streams[stream]
            if not streams:
                del self._records[window]

    def _clashes(self, operation: Operation, touch: Contact) -> Iterator[tuple[_Record, Array]]:
        moment = operation.moment
        for records in self._records.get(touch.window, {}).values():
            for record in reversed(records.values()):
                if record.moment.key == moment.overlaps:
                    # The kernel ahead has finished what it did before it let this one start, but may not have shown it.
                    is_unordered = touch.is_early and (record.touch.writes or record.touch.is_late)
                elif not (is_unordered := not record.moment.is_in(moment.clock)):
                    break
                is_conflict = is_unordered and (touch.writes or record.touch.writes)
                if is_conflict and len(runs := common(touch.runs, record.touch.runs)):
                    yield record, runs

    def _is_new(self, operation: Operation, touch: Contact, record: _Record) -> bool:
        cause = operation.name, operation.moment.where, touch.places(), record.name, record.touch.places()
        is_new = cause not in self._said
        self._said.add(cause)
        return is_new

    def _finding(self, operation: Operation, touch: Contact, record: _Record, offset: int) -> Finding:
        block, thread = self._heap.at(touch.window), operation.seek(touch, offset)
        is_dependent = record.moment.key == operation.moment.overlaps
        how = " across a dependent launch" * is_dependent
        first, second = ("write" if each.writes else "read" for each in (record.touch, touch))
        message = (
            f"the {first} and the {second} of {block.place(offset) if block else 'memory'}{how} are not "
            f"ordered\n  {first} by {record.name}, in {record.moment.where}{record.touch.at()}"
            f"\n  {second} by {operation.name}, in {operation.moment.where}{touch.at(thread)}"
            f"\n  fix: {_BY_WAIT if is_dependent else _BY_EVENT}"
        )
        return Finding(Kind.RACE, message, (*record.touch.places(), *touch.places(thread)))
