"""A matrix instruction: which register of which lane holds each element."""

from __future__ import annotations

import numpy as np

from lanewise.sim.isa.table import Op
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.fragments import (
    WARPGROUP_WARPS,
    Fragment,
    Mma,
    m8n8k4_fragment,
    matrix_fragment,
    matrix_suppliers,
    scale_suppliers,
    wgmma_accumulator,
)
from lanewise.specs.layouts.layout import Layout

from .grids import FOLDED_COLUMNS, by, span
from .model import Cell, Panel, Picture
from .spellings import find_instruction

KEY = "L5 r1 is register 1 of lane 5. Elements that share a register fill it from the low bits up."
_CORNERS = {"A": "m\\k", "B": "k\\n"}
_HALVES = ("lo", "hi")


def instruction_picture(text: str) -> Picture:
    op = find_instruction(text)
    draw = {"mma": _mma, "wgmma": _wgmma, "wmma": _wmma, "movmatrix": _movmatrix}.get(op.opcode, _matrix_move)
    return Picture(op.spelling, *draw(op))


def fragment_panel(name: str, fragment: Fragment, element: object, remark: str = "", corner: str = "m\\n") -> Panel:
    """One cell for each register. Matrices that are stacked, as in m8n8k4, are drawn one under another."""
    *stack, height, width = fragment.shape
    threads, slots = (array.reshape(-1, width, fragment.layout.copies) for array in fragment.layout.holders())
    packed = fragment.register_bits // fragment.bits
    along_rows = width > 1 and (threads[0, 1, 0], slots[0, 1, 0]) == (threads[0, 0, 0], slots[0, 0, 0] + 1)
    run = 2 if along_rows and packed == 1 and width > FOLDED_COLUMNS else 1  # a wide accumulator, in pairs
    down, across = (1, packed * run) if along_rows else (packed, 1)
    thread, registers = threads[::down, ::across, 0], slots[::down, ::across] // packed
    letter = "T" if thread.max() >= WARP_SIZE else "L"
    if stack:
        groups = np.indices(thread.shape)[0] * down // height
    elif letter == "T":
        groups = thread // WARP_SIZE
    else:
        groups = registers[..., 0] * _forms_blocks(registers[..., 0])
    cells = [
        [Cell(f"{letter}{t}", _registers(r, run), t, group=g) for t, r, g in zip(*row, strict=True)]
        for row in zip(thread.tolist(), registers.tolist(), groups.tolist(), strict=True)
    ]
    rows = [f"{i // height}: " * bool(stack) + span(i % height, down) for i in range(0, len(threads), down)]
    count = f"{fragment.registers} register{'s' * (fragment.registers > 1)}"
    title = f"{name}: {by(fragment.shape)} {element}{remark}, {count}"
    return Panel(title, rows, [span(j, across) for j in range(0, width, across)], cells, _CORNERS.get(name, corner))


def _registers(copies: list[int], run: int) -> str:
    return "r" + ",".join(span(register, run) for register in copies)


def _forms_blocks(registers: np.ndarray) -> bool:
    return all(np.count_nonzero(np.diff(registers, axis=axis)) <= registers.size // 4 for axis in (0, 1))


def _in_warpgroup(fragment: Fragment) -> Fragment:
    rows, columns = fragment.shape
    warps = Layout([(WARPGROUP_WARPS, 1, "wid_in_wg")])
    layout = fragment.layout.tiled(fragment.shape, warps, (WARPGROUP_WARPS, 1))
    return Fragment((WARPGROUP_WARPS * rows, columns), fragment.bits, layout)


def _metadata(form: Mma, fragment: Fragment, selector: int) -> Panel:
    thread, slot = (array.reshape(fragment.shape).tolist() for array in fragment.layout.holders())
    letter = "T" if fragment.layout.span("wid_in_wg") > 1 else "L"
    cells = [
        [Cell(f"{letter}{t}", f"b{fragment.bits * s}", t, group=t // WARP_SIZE) for t, s in zip(*row, strict=True)]
        for row in zip(thread, slot, strict=True)
    ]
    columns = [span(k, form.chunk) for k in range(0, form.mnk[2], form.chunk)]
    return Panel(f"metadata, selector {selector}", list(map(str, range(len(cells)))), columns, cells, _CORNERS["A"])


def _sparsity(form: Mma) -> str:
    position = {32: "half a value", 4: "a pair of values"}.get(form.bits, "a value")
    return (
        "A stores the kept half of each row. In the metadata, b8 is the nibble at bits 8 to 11 of a lane's register. "
        f"Its two 2-bit fields, low first, each pick {position} to keep from those {form.chunk} columns "
        "of the whole A. Lanes that the selector does not pick are not read."
    )


def _containers(op: Op) -> str:
    """Where the elements lie that do not fill their bytes."""
    types = dict.fromkeys(type for type in (op.atype, op.btype) if type.bits < op.form.bits)
    return " ".join(f"Each {type} has a byte, and is its bits {2 * (type.bits == 4)} to 5." for type in types)


def _scales(op: Op, operand: str) -> Panel:
    suppliers = scale_suppliers(operand)
    cells = [[Cell(f"L{lane}", "", lane) for lane in lanes] for lanes in suppliers.tolist()]
    rows, columns = (list(map(str, range(extent))) for extent in suppliers.shape)
    line, axis = ("row", "m") if operand == "a" else ("column", "n")
    title = f"scales of {operand.upper()}: {op.blocks} {op.stype} for each {line}"
    return Panel(title, rows, columns, cells, f"thread\\{axis}")


def _scaling(op: Op) -> str:
    length, selectors = op.form.mnk[2] // op.blocks, " or ".join(map(str, range(0, 4, op.blocks)))
    blocks = ", ".join(f"byte b{f' + {i}' * (i > 0)} scales k = {span(i * length, length)}" for i in range(op.blocks))
    return (
        f"An operand's selectors are {{b, thread}}, where b is {selectors}. Only the lanes listed for that thread give "
        f"scales. In their register, {blocks}."
    )


def _accumulators(op: Op, c: Fragment, d: Fragment) -> list[Panel]:
    if op.ctype is op.dtype:
        return [fragment_panel("C and D", c, op.ctype)]
    return [fragment_panel("C", c, op.ctype), fragment_panel("D", d, op.dtype)]


def _mma(op: Op) -> tuple[list[Panel], list[str]]:
    form = op.form
    if form is None:
        a, b = m8n8k4_fragment("a", op.aorder), m8n8k4_fragment("b", op.border)
        c, d = (m8n8k4_fragment("c", element.name) for element in (op.ctype, op.dtype))
        panels = [fragment_panel("A", a, "f16"), fragment_panel("B", b, "f16"), *_accumulators(op, c, d)]
        return panels, [KEY, "The warp computes four separate products, numbered 0 to 3 here."]
    panels = [fragment_panel("A", form.a, op.atype, " kept" * form.sparse), fragment_panel("B", form.b, op.btype)]
    panels += _accumulators(op, form.c(op.ctype), form.c(op.dtype))
    if op.stype:
        return [*panels, _scales(op, "a"), _scales(op, "b")], [KEY, _containers(op), _scaling(op)]
    if not form.sparse:
        return panels, [KEY, _containers(op)]
    panels += [_metadata(form, form.metadata(selector), selector) for selector in range(form.selectors)]
    return panels, [KEY, _sparsity(form)]


def _wgmma(op: Op) -> tuple[list[Panel], list[str]]:
    form = op.form
    panels = [fragment_panel("D", _in_warpgroup(wgmma_accumulator(op.n, op.dtype)), op.dtype)]
    panels.append(fragment_panel("A", _in_warpgroup(form.a), op.atype, " kept" * form.sparse))
    notes = [
        KEY.replace("L5", "T5").replace("lane 5", "the warpgroup's thread 5"),
        f"B ({form.mnk[2]} × {op.n} {op.btype}) is read from shared memory through a descriptor, as A may be too.",
    ]
    if form.sparse:
        panels += [_metadata(form, _in_warpgroup(form.metadata(number)), number) for number in range(form.selectors)]
        notes.append(_sparsity(form))
    return panels, notes


def _wmma(op: Op) -> tuple[list[Panel], list[str]]:
    if op.fragments:
        a, b, c, d = op.fragments
        panels = [fragment_panel("A", a, op.atype), fragment_panel("B", b, op.btype), *_accumulators(op, c, d)]
    else:
        panels = [fragment_panel((op.operand or "d").upper(), op.fragment, op.type)]
    notes = [KEY, "The ISA leaves wmma's layouts open. These are the ones of ptxas 13.0, for .row and .col alike."]
    if any("," in panel.cells[0][0].detail for panel in panels):
        notes.append("Where a cell names several registers, each holds a copy.")
    return panels, notes


def _movmatrix(op: Op) -> tuple[list[Panel], list[str]]:
    panels = [_elements(title, matrix_fragment(1, trans)) for title, trans in (("before", False), ("after", True))]
    return panels, ["Who holds each element of the source matrix. L5 r0.hi is the high half of lane 5's register."]


def _part(fragment: Fragment, slot: int) -> str:
    register, place = divmod(slot, fragment.register_bits // fragment.bits)
    return f"r{register}.{_HALVES[place] if fragment.bits == 16 else f'b{place}'}"


def _register(fragment: Fragment, slot: int) -> int:
    return slot * fragment.bits // fragment.register_bits


def _elements(title: str, fragment: Fragment, rows: list[str] | None = None, corner: str = "") -> Panel:
    width = fragment.shape[-1]
    lanes, slots = (array.reshape(-1, width).tolist() for array in fragment.layout.holders())
    cells = [
        [
            Cell(f"L{lane}", _part(fragment, slot), lane, group=_register(fragment, slot))
            for lane, slot in zip(*row, strict=True)
        ]
        for row in zip(lanes, slots, strict=True)
    ]
    return Panel(title, rows or list(map(str, range(len(cells)))), list(map(str, range(width))), cells, corner)


def _matrix_move(op: Op) -> tuple[list[Panel], list[str]]:
    """Rows are named by the lane that supplies their address, which is all that the instruction knows of them."""
    fragment, loads = op.byte_fragment or matrix_fragment(op.count, op.trans), op.opcode == "ldmatrix"
    suppliers, width = matrix_suppliers(op.count).holders()[0][:, 0].tolist(), fragment.shape[-1]
    title = f"shared memory: where each element {'goes' if loads else 'comes from'}"
    memory = _elements(title, fragment, [f"p{lane}" for lane in suppliers], "row")
    cells = [
        [
            Cell(f"p{suppliers[i // width]}[{i % width}]", "", lane, group=_register(fragment, slot))
            for slot, i in enumerate(held)
        ]
        for lane, held in enumerate(fragment.table.tolist())
    ]
    title = f"registers: what each lane {'receives' if loads else 'stores'}"
    parts = [_part(fragment, slot) for slot in range(fragment.slots)]
    registers = Panel(title, [f"L{lane}" for lane in range(WARP_SIZE)], parts, cells)
    bits = op.packed_bits or fragment.bits
    packing = (
        f"They are packed, lowest first, into its first {2 * bits} bytes, and each goes to the low bits of a byte."
    )
    notes = [
        f"p3 is the address that lane 3 supplies: a row of {width} elements of {bits} bits, aligned to 16 bytes.",
        packing * bool(op.packed_bits),
        f"L5 {_part(fragment, 1)} is {'byte 1' if op.byte_fragment else 'the high half'} of lane 5's register 0.",
        f"The addresses of lanes {len(suppliers)} to {WARP_SIZE - 1} are not used." * (len(suppliers) < WARP_SIZE),
    ]
    return [memory, registers], notes
