"""Which bits of a device's memory are defined: written, and not from memory that nothing wrote."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.check.report import Place
from lanewise.sim.engine.heap import HeapBlock
from lanewise.sim.engine.runs import merged, other_than, paint, runs_at

DEFINED = 0xFF
POISON = 0xCB
MAX_POISONED_BYTES = 1 << 30
_WORD = 8
_MOST_CAUSES = 255


@dataclass(frozen=True)
class Cause:
    """The first read of memory that nothing wrote, from which a value came."""

    what: str
    lines: str = ""
    places: tuple[Place, ...] = ()


class ShadowOfBlock:
    """Its arrays start as zeros, whose pages cost nothing until they are used."""

    def __init__(self, block: HeapBlock, maker: str, is_new: bool) -> None:
        size = block.array().nbytes
        self.maker = maker
        self.bits = np.zeros(size, np.uint8) if is_new else np.full(size, DEFINED, np.uint8)
        self.causes = np.zeros(size, np.uint8)  # from 1; 0 where nothing has written
        self.element_bytes = 1  # of the widest scalar stored there, and a struct's padding is shorter than that
        # Where the host can write unseen, bytes are undefined only while they keep their values: these, ^ POISON.
        self.held = np.zeros(size, np.uint8) if block.version is None else None


class Shadows:
    def __init__(self) -> None:
        self._of: weakref.WeakKeyDictionary[HeapBlock, ShadowOfBlock] = weakref.WeakKeyDictionary()
        self._causes: dict[Cause, int] = {}

    def __contains__(self, block: HeapBlock | None) -> bool:
        return block is not None and block in self._of

    def __getitem__(self, block: HeapBlock) -> ShadowOfBlock:
        return self._of[block]

    def start(self, block: HeapBlock, maker: str) -> None:
        """Nothing has written it."""
        if block.version is None:
            if block.array().nbytes > MAX_POISONED_BYTES:
                return
            block.bytes()[:] = POISON
        self._of[block] = ShadowOfBlock(block, maker, True)

    def undefined(self, block: HeapBlock | None, runs: Array) -> Array:
        """The offsets of the bytes that have any undefined bit."""
        if block is None or not (shadow := self._of.get(block)):
            return np.zeros(0, np.int64)
        offsets = other_than(shadow.bits, runs, DEFINED)
        if shadow.held is None or not offsets.size:
            return offsets
        words = offsets // _WORD
        is_written = np.isin(words, words[block.bytes()[offsets] != shadow.held[offsets] ^ POISON], kind="table")
        shadow.bits[offsets[is_written]] = DEFINED
        return offsets[~is_written]

    def define(self, block: HeapBlock, runs: Array, element_bytes: int = 1) -> None:
        if shadow := self._of.get(block):
            if len(runs) == 1 and runs[0, 1] - runs[0, 0] >= shadow.bits.size:
                del self._of[block]
            else:
                paint(shadow.bits, runs, DEFINED)
                shadow.element_bytes = max(shadow.element_bytes, element_bytes)

    def spoil(self, block: HeapBlock, offsets: Array, bits: Array, values: Array, cause: Cause, widest: int) -> None:
        """Those bits of those bytes, which are about to hold `values`, depend on the cause."""
        if block not in self._of:
            self._of[block] = ShadowOfBlock(block, "", False)
        shadow = self._of[block]
        if len(self._causes) < _MOST_CAUSES:
            self._causes.setdefault(cause, len(self._causes) + 1)
        shadow.bits[offsets], shadow.causes[offsets] = ~bits, self._causes.get(cause, _MOST_CAUSES)
        shadow.element_bytes = max(shadow.element_bytes, widest)
        if shadow.held is not None:
            shadow.held[offsets] = values ^ POISON

    def cause(self, block: HeapBlock, offset: int) -> Cause | None:
        """None for a byte that nothing has written."""
        number = int(self._of[block].causes[offset])
        return list(self._causes)[number - 1] if number else None

    def beyond_padding(self, block: HeapBlock, offsets: Array) -> Array:
        """Without the holes that may be a struct's padding: those that are shorter than a member, and end on one."""
        if not offsets.size:
            return offsets
        holes, widest = merged([runs_at(offsets, 1)]), min(self._of[block].element_bytes, _WORD)
        lengths = holes[:, 1] - holes[:, 0]
        is_padding = (lengths < widest) & (lengths < (holes[:, 1] & -holes[:, 1]))
        return offsets[~is_padding.repeat(lengths)]
