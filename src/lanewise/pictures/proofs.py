"""A proof: its counterexample, or the copy that it is about."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.layout import MAX_TABLE, flatten
from lanewise.verify.copies.follow import CopyCase
from lanewise.verify.proof import LayoutCase, Proof

from .copies import CopyView
from .grids import Viewport, by, coordinates
from .layouts import SHARED, Holders, check_drawable, key
from .model import Cell, Panel, Picture


def proof_picture(proof: Proof, warp: int | None = None) -> Picture:
    """Of several parts, the first refuted one that can be drawn."""
    drawable = [part for part in _parts(proof) if part.case or "lane" in part.counterexample]
    leaves = [part for part in drawable if part.case or not part.parts]
    part = next((part for part in leaves if part.verdict == proof.verdict), None)
    if part is None:
        raise InputError(f"this proof has no counterexample and no copy to draw; it is {proof.verdict}: {proof.claim}")
    if isinstance(part.case, CopyCase):
        view = CopyView(part, part.case, warp)
        panels, notes = view.panels(), view.notes
    elif isinstance(part.case, LayoutCase):
        panels, notes = _layout(part.case, dict(part.counterexample))
    else:
        panels, notes = [_thread(part)], []
    # Indented lines of a detail are its own sketch of the banks.
    story = [line.strip() for line in part.detail.splitlines() if not line.startswith(("  .", "  #"))]
    return Picture(f"{part.verdict}: {part.claim}", panels, [*story, *notes])


def _parts(proof: Proof) -> Iterator[Proof]:
    yield proof
    for part in proof.parts:
        yield from _parts(part)


def _layout(case: LayoutCase, values: dict[str, Any]) -> tuple[list[Panel], list[str]]:
    layout, shape = case.layout, case.shape or (1,)
    check_drawable(layout)
    blamed = [values[name] for name in ("first", "second", "element") if isinstance(values.get(name), tuple)]
    indices = [flatten(element, case.shape) for element in blamed]
    windows = list(dict.fromkeys(Viewport.of(shape, index) for index in indices or [0]))
    views = [Holders(layout, window.indices) for window in windows]
    title, panels = f"{layout}, as {by(shape)}", []
    for window, view in zip(windows, views, strict=True):
        if case.other is not None:
            other = Holders(case.other, window.indices)
            differs = np.array([a != b for a, b in zip(_places(view), _places(other), strict=True)])
            panels.append(window.panel(title, view.cells(differs), "is elsewhere in the other layout"))
            panels.append(window.panel(str(case.other), other.cells(differs)))
        elif len(blamed) == 1:
            panels.append(window.panel(title, view.cells(view.outside(case.size)), "is out of bounds"))
        else:
            panels.append(window.panel(title, view.cells(view.shared(*views)), SHARED))
    if len(blamed) != 1 and layout.size * layout.copies <= MAX_TABLE:
        panels += _owners(case, values["thread"], values["m"])
    return panels, [key(layout), windows[0].note]


def _places(holders: Holders) -> Iterator[set[tuple[int, int]]]:
    for threads, slots in zip(holders.thread.tolist(), holders.m.tolist(), strict=True):
        yield set(zip(threads, slots, strict=True))


def _owners(case: LayoutCase, thread: int, m: int) -> list[Panel]:
    """The other way round: for each place, its element. Holes are marked if the claim was to cover."""
    layout = case.layout
    threads, slots = layout.holders()
    if min(thread, m) < 0:
        return []
    width = case.size or max(int(slots.max()) + 1, 0 if layout.has_threads else layout.size)
    height = (max(int(threads.max()), thread) // WARP_SIZE + 1) * WARP_SIZE
    shape = (height, width) if layout.has_threads else (width,)
    if math.prod(shape) >= 1 << 62:
        return []
    window = Viewport.of(shape, thread * width + m)
    places = np.where((slots >= 0) & (slots < width), threads * width + slots, -1)
    owners: dict[int, set[int]] = {place: set() for place in window.indices.tolist()}
    for element, copy in np.argwhere(np.isin(places, window.indices)).tolist():
        owners[places[element, copy]].add(element)
    cells = []
    for elements in owners.values():
        if len(elements) == 1:
            cells.append(Cell(coordinates(min(elements), case.shape), shade=0))
        else:
            cells.append(Cell(f"×{len(elements)}" if elements else "-", marked=bool(elements) != bool(case.size)))
    title = f"the element {'in each slot of each thread' if layout.has_threads else 'at each offset'}"
    mark = "has no element" if case.size else "has this many elements"
    return [window.panel(title, cells, mark, "T\\m" * layout.has_threads)]


def _thread(proof: Proof) -> Panel:
    """A counterexample in a kernel names one thread."""
    values: dict[str, Any] = dict(proof.counterexample)
    culprit = values["warp"] * WARP_SIZE + values["lane"]
    count = math.prod(proof.launch.block) if proof.launch else (values["warp"] + 1) * WARP_SIZE
    cells = [Cell("×", marked=True) if thread == culprit else Cell("·") for thread in range(count)]
    window = Viewport.of((-(-count // WARP_SIZE), WARP_SIZE))
    return window.panel(f"the threads of CTA {values['cta']}", cells, "the counterexample; others may fail too", "W\\L")
