"""A tensor-core instruction in a running kernel: the input elements in its operands, beside what they should be."""

from __future__ import annotations

import numpy as np

from lanewise.ptx.launches.launch import Launch
from lanewise.sim.debug import Debugger, debug
from lanewise.sim.debug.operands import PRODUCTS, is_product
from lanewise.sim.debug.threads import Cta
from lanewise.sim.origins.labels import COMPUTED_LABEL, CONSTANT_LABEL, UNDEFINED_LABEL
from lanewise.sim.plan import Plan
from lanewise.specs.errors import InputError

from .model import Cell, Panel, Picture

_CORNERS = {"a": "m\\k", "b": "k\\n"}
_SHORT = {CONSTANT_LABEL: "·", COMPUTED_LABEL: "f", UNDEFINED_LABEL: "?"}


def operands_picture(debugger: Debugger) -> Picture:
    panels, wrong = [], 0
    for operand, corner in _CORNERS.items():
        held, expected = (
            x.reshape(-1, x.shape[-1]) for x in (debugger.origins.matrix(operand), debugger.origins.expected(operand))
        )
        differs, lanes = held != expected, debugger.origins.lanes(operand).reshape(held.shape)
        buffers = sorted({text.partition("[")[0] for text in held.flat if "[" in text})
        name, wrong = f"{operand.upper()}{f', from {buffers[0]}' if len(buffers) == 1 else ''}", wrong + differs.sum()
        for title, texts in (
            (f"{name}: what it holds", held),
            *[(f"{name}: what it should hold", expected)] * bool(differs.any()),
        ):
            cells = [
                [
                    Cell(
                        _short(text, len(buffers) == 1),
                        f"L{lane}" * (lane >= 0),
                        max(lane, 0),
                        is_wrong and texts is held,
                    )
                    for text, lane, is_wrong in zip(*row, strict=True)
                ]
                for row in zip(texts.tolist(), lanes.tolist(), differs.tolist(), strict=True)
            ]
            rows, columns = (list(map(str, range(extent))) for extent in held.shape)
            panels.append(Panel(title, rows, columns, cells, corner, "is not what it should be"))
    notes = [
        f"{wrong} elements are out of place." if wrong else "No element is seen to be out of place.",
        "A cell has its element's index, and the lane that holds it. · is a constant, f is computed, and ? undefined.",
        "What it should hold is the nearest pair of tiles that agree on k; this needs buffers with rows and columns.",
    ]
    return Picture(str(debugger.where), panels, notes)


def _short(text: str, drops_name: bool) -> str:
    if drops_name and text.count("[") == 1 and text.endswith("]"):
        return text.partition("[")[2][:-1].replace(" ", "")
    return _SHORT.get(text, text)


def first_misplaced(launch: Launch, arch: str, cta: Cta, warp: int, ptx_line: int | None) -> Picture:
    """Of one warp's first product with an element out of place, or else of its first product."""
    lines = {step.instruction.line for step in Plan.of(launch, arch).program().steps if is_product(step)}
    if not lines or (ptx_line is not None and ptx_line not in lines):
        others = f"; the nearest is at line {min(lines, key=lambda line: abs(line - (ptx_line or 0)))}" if lines else ""
        raise InputError(f"{f'PTX line {ptx_line}' if lines else 'the kernel'} has no {PRODUCTS}{others}")
    first = None
    with debug(launch, arch, cta, warp) as debugger:
        for line in lines if ptx_line is None else [ptx_line]:
            debugger.break_at(ptx_line=line)
        while stop := debugger.resume():
            if not stop.lanes:
                continue
            first, origins = first or operands_picture(debugger), debugger.origins
            if not all(np.array_equal(origins.matrix(operand), origins.expected(operand)) for operand in _CORNERS):
                return operands_picture(debugger)
    if first is None:
        raise InputError(f"warp {warp} of CTA {cta} executes no such product; choose another with --warp or --cta")
    return first
