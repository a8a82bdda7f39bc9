"""Looks numbers up in tables that never change."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from .features import permutes_words
from .operations import where
from .values import Value, joined, llvm_type

_VECTOR = 16  # words
_MOST_PERMUTED = 128  # items; a longer table is gathered from faster

# By the table's `id`: the table, which keeps that from being reused, the copy that code reads, and its name.
_PLACED: dict[int, tuple[np.ndarray, np.ndarray, str]] = {}


def look_up(table: np.ndarray, index: Any) -> Any:
    """`table.take(index)`. In compiled code the table is kept for good, and an index outside it gives its last item."""
    if not isinstance(index, Value):
        return table.take(index)
    if index.known is not None:
        return index.code.value(table[min(int(index.known) % 2**64, table.size - 1)])
    place: Any = np.minimum(index.astype(f"u{max(index.itemsize, 4)}"), table.size - 1)
    if table.size <= _MOST_PERMUTED and table.dtype.kind in "iu" and place.width >= _VECTOR and permutes_words():
        return _permuted(table, place.astype(np.uint32))
    if id(table) not in _PLACED:
        words = np.array(table, np.uint32 if table.itemsize < 4 else None)  # no CPU gathers anything narrower
        _PLACED[id(table)] = table, words, hashlib.sha256(words.tobytes()).hexdigest()[:32]
    code, (_, words, name) = index.code, _PLACED[id(table)]
    start = code.address(f"table.{name}", words.ctypes.data)
    if place.width == 1:
        return code.load(start + place.astype(start.dtype) * words.itemsize, words.dtype).astype(table.dtype)
    return _gather(start, place.astype(np.int32), words.dtype).astype(table.dtype)


def _permuted(table: np.ndarray, place: Value) -> Value:
    if table.itemsize == 8:
        low, high = (_permuted(half.astype(np.uint32), place).astype(table.dtype) for half in (table, table >> 32))
        return high << 32 | low
    code, word = place.code, np.dtype(np.uint32)
    pairs = np.pad(table.astype(word), (0, -table.size % (2 * _VECTOR))).reshape(-1, 2, _VECTOR)

    def vector(own: Value) -> Value:
        name = "llvm.x86.avx512.vpermi2var.d.512"
        found = [
            code.call_declared(name, code.value(a), own, code.value(b), result=word, width=_VECTOR) for a, b in pairs
        ]
        chosen = found[0]
        for number, later in enumerate(found[1:], 1):
            chosen = where(own >= 2 * _VECTOR * number, later, chosen)
        return chosen

    starts = range(0, place.width, _VECTOR)
    return joined([vector(place.pick(range(start, start + _VECTOR))) for start in starts]).astype(table.dtype)


def _gather(start: Value, place: Value, dtype: np.dtype) -> Value:
    code, width = start.code, place.width
    kind, pointers, mask = llvm_type(dtype, width), f"<{width} x ptr>", f"<{width} x i1>"
    name = f"llvm.masked.gather.v{width}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}.v{width}p0"
    code.unit.parts.setdefault(name, f"declare {kind} @{name}({pointers}, i32, {mask}, {kind})")
    first = code.compute(f"inttoptr {start} to ptr", start.dtype)
    each = code.compute(f"getelementptr {llvm_type(dtype)}, ptr {first.name}, {place}", start.dtype)
    operands = f"{pointers} {each.name}, i32 {dtype.itemsize}, {mask} splat (i1 1), {kind} poison"
    return code.compute(f"call {kind} @{name}({operands})", dtype, width)
