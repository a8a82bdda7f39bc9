"""Launches whose result is known. The simulator is deterministic: the same launch on the same bytes writes the same."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.sim.engine.heap import Heap, HeapBlock
from lanewise.sim.engine.machine import Machine
from lanewise.sim.engine.staging import write_runs

MAX_KEPT_BYTES = 2 << 30
MAX_KEPT_LAUNCHES = 1 << 14
_HASHED_PER_SECOND = 1e9
_LONG_SECONDS = 0.05  # a launch that takes longer is kept at its first run, and any other at its second


@dataclass
class _Input:
    block: weakref.ref[HeapBlock]
    version: int | None
    digest: bytes | None  # none where hashing would cost more than the launch


@dataclass
class _Output:
    block: weakref.ref[HeapBlock]
    runs: np.ndarray
    data: np.ndarray
    version: int | None = None  # at which the block is known to hold these bytes


@dataclass
class KnownResult:
    inputs: list[_Input]
    outputs: list[_Output]
    printed: str
    seconds: float
    note: Any  # the caller's

    @property
    def nbytes(self) -> int:
        return sum(output.runs.nbytes + output.data.nbytes for output in self.outputs)


class Repeats:
    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self.clear()

    def clear(self) -> None:
        self._known: dict[Hashable, KnownResult] = {}
        self._runs: dict[Hashable, int] = {}  # since the launch was last skipped
        self._digests: weakref.WeakKeyDictionary[HeapBlock, tuple[int | None, bytes]] = weakref.WeakKeyDictionary()
        self._nbytes = 0

    def find(self, key: Hashable) -> KnownResult | None:
        """`key` stands for the kernel, its sizes and its parameters."""
        known = self._known.get(key)
        if known and all(map(self._is_same, known.inputs)) and all(self._live(each.block) for each in known.outputs):
            return known
        self._forget(key)
        return None

    def apply(self, key: Hashable, known: KnownResult) -> bool:
        """Says whether any byte changed."""
        self._runs[key], changes = 1, False
        for output in known.outputs:
            block = output.block()
            assert block is not None
            if block.version is None or block.version != output.version:
                if write_runs(block.bytes(), output.runs, output.data):
                    block.changed()
                    changes = True
                output.version = block.version
        return changes

    def keep(self, key: Hashable, machine: Machine, seconds: float, note: Any) -> None:
        """After a run that succeeded, and before its commit."""
        if len(self._runs) >= MAX_KEPT_LAUNCHES:
            self._forget(oldest := next(iter(self._runs)))
            del self._runs[oldest]
        runs = self._runs[key] = self._runs.get(key, 0) + 1
        grid = machine.grid
        # A launch that keeps getting other inputs is tried ever more seldom.
        is_due = runs in (2, 3) or (runs > 1 and runs.bit_count() == 1) or (runs == 1 and seconds > _LONG_SECONDS)
        if not is_due or grid.kernel_heap.is_used:
            return
        updates = any("update" in step.effects.modes for step in machine.program.steps)
        blocks = {block: region for window, region in grid.globals.items() if (block := self._heap.at(window))}
        read = [b for b, r in blocks.items() if r.is_read or b.is_variable or updates or not r.is_written]
        hashes = sum(block.array().nbytes for block in read) < seconds * _HASHED_PER_SECOND
        inputs = [_Input(weakref.ref(block), block.version, self._digest(block) if hashes else None) for block in read]
        outputs = [_Output(weakref.ref(b), *region.changes()) for b, region in blocks.items() if region.is_written]
        self._forget(key)
        known = self._known[key] = KnownResult(inputs, outputs, "".join(machine.printed), seconds, note)
        self._nbytes += known.nbytes
        while self._nbytes > MAX_KEPT_BYTES:
            self._forget(next(iter(self._known)))

    def _forget(self, key: Hashable) -> None:
        if known := self._known.pop(key, None):
            self._nbytes -= known.nbytes

    def _live(self, reference: weakref.ref[HeapBlock]) -> HeapBlock | None:
        block = reference()
        return block if block and self._heap.at(block.window) is block else None

    def _is_same(self, given: _Input) -> bool:
        if not (block := self._live(given.block)):
            return False
        is_unwritten = block.version is not None and block.version == given.version
        return is_unwritten or (given.digest is not None and given.digest == self._digest(block))

    def _digest(self, block: HeapBlock) -> bytes:
        known = self._digests.get(block)
        if known is None or block.version is None or known[0] != block.version:
            known = self._digests[block] = block.version, hashlib.sha256(block.bytes().data).digest()
        return known[1]
