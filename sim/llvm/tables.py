"""Looks numbers up in tables that never change."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from .values import Value, llvm_type

# By the table's `id`: the table, which keeps that from being reused, the copy that code reads, and its name.
_PLACED: dict[int, tuple[np.ndarray, np.ndarray, str]] = {}


def look_up(table: np.ndarray, index: Any) -> Any:
    """`table.take(index)`. In compiled code the table is kept for good, and an index outside it gives its last item."""
    if not isinstance(index, Value):
        return table.take(index)
    if id(table) not in _PLACED:
        words = np.array(table, np.uint32 if table.itemsize < 4 else None)  # no CPU gathers anything narrower
        _PLACED[id(table)] = table, words, hashlib.sha256(words.tobytes()).hexdigest()[:32]
    code, (_, words, name) = index.code, _PLACED[id(table)]
    start = code.address(f"table.{name}", words.ctypes.data)
    place: Any = np.minimum(index.astype(f"u{max(index.itemsize, 4)}"), table.size - 1)
    if place.width == 1:
        return code.load(start + place.astype(start.dtype) * words.itemsize, words.dtype).astype(table.dtype)
    return _gather(start, place.astype(np.int32), words.dtype).astype(table.dtype)


def _gather(start: Value, place: Value, dtype: np.dtype) -> Value:
    code, width = start.code, place.width
    kind, pointers, mask = llvm_type(dtype, width), f"<{width} x ptr>", f"<{width} x i1>"
    name = f"llvm.masked.gather.v{width}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}.v{width}p0"
    code.unit.parts.setdefault(name, f"declare {kind} @{name}({pointers}, i32, {mask}, {kind})")
    first = code.compute(f"inttoptr {start} to ptr", start.dtype)
    each = code.compute(f"getelementptr {llvm_type(dtype)}, ptr {first.name}, {place}", start.dtype)
    operands = f"{pointers} {each.name}, i32 {dtype.itemsize}, {mask} splat (i1 1), {kind} poison"
    return code.compute(f"call {kind} @{name}({operands})", dtype, width)
