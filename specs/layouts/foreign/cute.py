"""CuTe's text that says more than a map to offsets: thread-value layouts, and swizzles that act on bytes.

A thread-value layout maps (thread, value) to the column-major index of an element. Nothing in its numbers tells it
from a layout of memory, so it is known by the label that CuTe prints before it, in C++ or in the DSL.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lanewise.specs.architectures import MAX_CTA_THREADS, WARP_SIZE
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.layout import MAX_TABLE, Layout, Swizzle, Triple
from lanewise.specs.layouts.notation import items, parse_own, split_outside_brackets
from lanewise.specs.layouts.reading import NeedsShape, Reading, Shape, Unheld, by
from lanewise.specs.layouts.triples import progression
from lanewise.specs.types import is_power_of_two

_LABELS = {
    "threads": r"ThrLayoutVMNK|Thr Layout VMNK",
    "permutation": r"Permutation ?MNK",
    "ids": r"ThrID",
    "atom": r"Shape[_ ]MNK",
    **{operand: rf"Layout{operand}_TV|TV Layout {operand}" for operand in "ABC"},
    "tiler": r"Tiler[_ ]MN",
    "tiled": r"TiledLayout_TV|TV Layout tiled|TV Layout|TV",
    **{side: rf"ValLayout{side}|TV Layout {side}" for side in ("Src", "Dst", "Ref")},
    "type": r"ValueType|Value type",
    "slice": r"Thr VMNK|ThrIdx",
}
_LABEL = re.compile(rf"\b(?:{'|'.join(f'(?P<{name}>{label})' for name, label in _LABELS.items())})\s*:")
_HEADING = re.compile(r"\b(?:Tiled ?|Thr)(?:MMA|Copy)\b|\b(?:MMA|Copy)[_ ]Atom\b")
_OPERAND = re.compile(r"([ABC]) of\s")
_WITH_TILER = re.compile(r"\((\([\d, ]+\)), (\(.*\):\(.*\))\)")  # as the DSL's make_layout_tv returns it
_SWIZZLE = r"(?P<swizzle>(?:Swizzle|Sw|S)\s*<[^<>]*>)"
_POINTERS = (
    re.compile(
        rf"(?:{_SWIZZLE}(?: o |_))?smem_ptr\[(?P<bits>\d{{1,4}})b\](?:\((?P<at>unset|0x[0-9a-f]+)\))? o (?P<rest>.*)"
    ),
    re.compile(rf"tensor<ptr<[a-z]+(?P<bits>\d{{1,4}})\w*, smem(?:, align<\d+>)?(?:, {_SWIZZLE})?> o (?P<rest>.*)>"),
)
_MLIR = re.compile(r'!cute\.(?:composed_)?layout<"(.*)">')
_DIMENSIONS = {"A": (0, 2), "B": (1, 2), "C": (0, 1)}  # among M, N and K


def recognises(text: str) -> bool:
    starts = (_LABEL, _HEADING, _OPERAND, _MLIR, *_POINTERS)
    return any(pattern.match(_plain(text)) for pattern in starts) or _with_tiler(_plain(text)) is not None


def _plain(text: str) -> str:
    return re.sub(r"\b_(-?\d+)\b", r"\1", " ".join(text.split()))


def _with_tiler(text: str) -> re.Match[str] | None:
    """A layout of memory never has its colon inside its brackets."""
    try:
        return _WITH_TILER.fullmatch(text) if len(split_outside_brackets(text, ":")) == 1 else None
    except InputError:
        return None


def read(text: str, shape: Shape | None) -> Reading:
    text = _plain(text)
    if typed := _MLIR.fullmatch(text):
        return parse_own(typed[1])
    if pointer := next(filter(None, (pattern.fullmatch(text) for pattern in _POINTERS)), None):
        return _behind_pointer(pointer.groupdict())
    if pair := _with_tiler(text):
        text = f"Tiler_MN: {pair[1]} TV: {pair[2]}"
    chosen = _OPERAND.match(text)
    text = _HEADING.sub("", text[chosen.end() if chosen else 0 :]).strip()
    labels = list(_LABEL.finditer(text))
    if not labels or labels[0].start():
        raise InputError("give a TiledMMA, a TiledCopy or one of their labelled lines, as CuTe prints it")
    ends = [*(label.start() for label in labels[1:]), len(text)]
    fields = {str(label.lastgroup): text[label.end() : end].strip() for label, end in zip(labels, ends, strict=True)}
    if len(fields) < len(labels):
        raise InputError("it has a label twice; give one TiledMMA or TiledCopy at a time")
    operands = [name for name in _DIMENSIONS if name in fields and (not chosen or name == chosen[1])]
    if len(operands) > 1 or (chosen and not operands):
        raise InputError("say which operand of an MMA is meant, by putting `A of`, `B of` or `C of` before it")
    return _mma(fields, operands[0], shape) if operands else _copy(fields, shape)


def _behind_pointer(found: dict[str, str | None]) -> Reading:
    reading, bits = parse_own(found["rest"] or ""), int(found["bits"] or 0)
    if not is_power_of_two(bits):
        raise InputError(f"an element of {bits} bits is not read")
    in_bytes = found["swizzle"] and parse_own(f"{found['swizzle']} o 1:1").layout.swizzle
    if not in_bytes:
        return replace(reading, bits=bits)
    if reading.layout.swizzle or 8 << in_bytes.base < bits:
        raise InputError("it has two swizzles, or one that splits an element")
    swizzle = Swizzle(in_bytes.bits, ((8 << in_bytes.base) // bits).bit_length() - 1, in_bytes.shift)
    skew = int((found.get("at") or "0").replace("unset", "0"), 16) % in_bytes.period
    offset = dict(reading.layout.offset)
    offset["m"] = offset.get("m", 0) + 8 * skew // bits
    note = f"the swizzle acts on addresses, so offsets count from a multiple of {in_bytes.period} bytes"
    return Reading(
        replace(reading.layout, offset=tuple(offset.items()), swizzle=swizzle),
        reading.shape,
        False,
        bits,
        True,
        (note,),
    )


def _table(text: str, rank: int | None = None) -> np.ndarray:
    """A layout's value at every coordinate, with an axis for each top-level mode."""
    reading = parse_own(text)
    if reading.layout.axes not in ((), ("m",)) or reading.layout.copies > 1 or rank not in (None, len(reading.shape)):
        raise InputError(f"{text} is not a CuTe layout{f' of {rank} modes' if rank else ''}")
    if any(abs(amount) > MAX_TABLE for amount in reading.layout.amounts if isinstance(amount, int)):
        raise InputError(f"{text} has a stride above {MAX_TABLE}")
    return reading.layout.holders()[1].reshape(reading.shape)


def _tiler(text: str) -> list[np.ndarray | None]:
    """For each dimension, where its coordinates go. `_` leaves one as it is."""
    modes = items(text) or [text]
    return [None if mode == "_" else _table(mode if ":" in mode else f"{mode}:1").ravel("F") for mode in modes]


def _extents(text: str, count: int) -> list[int]:
    extents = [len(mode) for mode in _tiler(text) if mode is not None]
    if len(extents) != count:
        raise InputError(f"{text} is not {count} extents")
    return extents


def _coordinates(text: str, shape: Sequence[int]) -> list[np.ndarray]:
    """Each coordinate of the element at [thread, value]."""
    table = _table(text, 2)
    if not 0 <= table.min() <= table.max() < math.prod(shape) <= MAX_TABLE:
        raise InputError(f"{text} reaches index {table.max()} or {table.min()}, outside a tile of {by(tuple(shape))}")
    return list(np.unravel_index(table, shape, order="F"))


def _mma(fields: dict[str, str], operand: str, shape: Shape | None) -> Reading:
    dimensions = _DIMENSIONS[operand]
    atom = [_extents(fields["atom"], 3)[d] for d in dimensions] if "atom" in fields else shape
    if atom is None:
        raise NeedsShape(f"a thread-value layout needs its tile's shape: {' × '.join('MNK'[d] for d in dimensions)}")
    if len(atom) != 2:
        raise InputError(f"an operand of an MMA has 2 dimensions, not {len(atom)}")
    coordinates = _coordinates(fields[operand], atom)
    if "threads" in fields:
        ids = _table(fields["threads"], 4)
    else:
        ids = _table(fields.get("ids", f"{len(coordinates[0])}:1")).ravel("F").reshape(-1, 1, 1, 1)
    permutations = _tiler(fields.get("permutation", "(_,_,_)"))
    if len(ids) != len(coordinates[0]) or len(permutations) != 3 or ids.size * coordinates[0].shape[1] > MAX_TABLE:
        raise InputError("its threads or its permutation do not fit its atom")
    thread, *position = np.indices(ids.shape).reshape(4, -1)
    coordinates = [c[thread] + n * position[d][:, None] for c, n, d in zip(coordinates, atom, dimensions, strict=True)]
    covered = [extent * ids.shape[1 + d] for extent, d in zip(atom, dimensions, strict=True)]
    reading = _tiled(ids.ravel(), coordinates, covered, [permutations[d] for d in dimensions], shape)
    note = "CuTe's operand B is N × K; for K × N, put `transpose of` before it"
    return replace(reading, notes=(note,) * (operand == "B"))


def _copy(fields: dict[str, str], shape: Shape | None) -> Reading:
    """A TiledCopy's own layout is that of the registers: what ldmatrix fills, or stmatrix empties."""
    names = ["tiled"] if "tiled" in fields else [name for name in ("Src", "Dst", "Ref") if name in fields]
    if len(names) != 1:
        raise InputError("give one thread-value layout: a Copy_Atom has several, so take the line that you mean")
    tiler = _tiler(fields["tiler"]) if "tiler" in fields else [None] * len(shape or ())
    covered = [len(mode) for mode in tiler if mode is not None] if "tiler" in fields else shape
    if covered is None:
        raise NeedsShape("a thread-value layout needs its tile's shape")
    if len(covered) != len(tiler):
        raise InputError(f"the tiler {fields['tiler']} leaves a dimension open")
    coordinates = _coordinates(fields[names[0]], covered)
    reading = _tiled(np.arange(len(coordinates[0])), coordinates, covered, tiler, shape)
    width = re.search(r"\d{1,3}", fields.get("type", ""))
    return replace(reading, bits=int(width[0]) if width else None)


def _tiled(
    ids: np.ndarray,
    coordinates: list[np.ndarray],
    covered: Sequence[int],
    tiler: Sequence[np.ndarray | None],
    shape: Shape | None,
) -> Reading:
    """The threads cover a tile once. Further values repeat that over the shape, and then the tiler permutes it."""
    moves = [np.arange(extent) if mode is None else mode for mode, extent in zip(tiler, covered, strict=True)]
    if not all(np.array_equal(np.sort(move), np.arange(len(move))) for move in (*moves, ids)):
        raise InputError("its tiler is not a permutation of a whole tile, or its threads are not numbered from 0 on")
    units = tuple(math.lcm(len(move), extent) for move, extent in zip(moves, covered, strict=True))
    shape = shape or units
    if len(shape) != len(units) or any(extent % unit for extent, unit in zip(shape, units, strict=True)):
        raise InputError(f"its tile is {by(units)}, which does not divide the shape {by(shape)}")
    counts = [extent // step for extent, step in zip(shape, covered, strict=True)]
    if len(ids) > MAX_CTA_THREADS or coordinates[0].size * math.prod(counts) > MAX_TABLE:
        raise InputError(f"it has more than {MAX_CTA_THREADS} threads, or {MAX_TABLE} values in all")
    repeats, index = np.unravel_index(np.arange(math.prod(counts)), counts, order="F"), np.zeros(1, int)
    for inner, repeat, step, move, extent in zip(coordinates, repeats, covered, moves, shape, strict=True):
        tile, within = np.divmod(inner[:, None, :] + step * repeat[:, None], len(move))
        index = index * extent + tile * len(move) + move[within]
    return Reading(_inverted(index.reshape(len(ids), -1)[np.argsort(ids)], shape), shape, True)


def _inverted(table: np.ndarray, shape: Shape) -> Layout:
    """The layout in which the element with row-major index table[thread, value] has that holder."""
    if len(missing := np.setdiff1d(np.arange(math.prod(shape)), table)):
        first = tuple(map(int, np.unravel_index(missing[0], shape)))
        raise Unheld(f"no thread holds element {first}, nor {len(missing) - 1} more of the {by(shape)} tile")
    digits: list[tuple[int, Triple]] = []
    for axis, values in (("laneid" if len(table) <= WARP_SIZE else "tid", table[:, 0]), ("m", table[0])):
        stride = 1
        for extent, weight in progression(values) or ():
            digits.append((weight, Triple(extent, stride, axis)))
            stride *= extent
    ordered = sorted(digits, key=lambda digit: (-digit[0], -digit[1].stride))
    layout = Layout(
        [triple for weight, triple in ordered if weight], [triple for weight, triple in ordered if not weight]
    )
    if (
        layout.size != math.prod(shape)
        or layout.size * layout.copies != table.size
        or not np.array_equal(layout.table(), table)
    ):
        raise InputError("no layout describes it: its modes overlap, or cut across the dimensions of the tile")
    return layout
