"""The bank conflicts of a launch: a count for each instruction, and the worst phases."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lanewise.ptx.ir import Instruction
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access
from lanewise.sim.simulate import observe
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.banks import phase_degrees

from .banks import SIZES, passes_panel, verdict
from .model import Cell, Panel, Picture

MAX_DRAWN, MAX_LISTED = 4, 64


class Request(NamedTuple):
    degree: int
    size: int
    addresses: np.ndarray  # of one warp


class WorstRequests(Observer):
    def __init__(self) -> None:
        self.worst: dict[int, tuple[Instruction, Request]] = {}

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        if per_warp or access.mode == "sync" or access.proxy == "tensormap" or size not in SIZES:
            return
        instruction = lanes.step.instruction
        for span in spans:
            if span.region.space == "shared":
                warps = np.where(lanes.active, span.offsets, ABSENT).reshape(-1, WARP_SIZE)
                degrees = phase_degrees(warps, size, warps != ABSENT).max(axis=1)
                known = self.worst.get(instruction.line)
                if degrees.max() > (known[1].degree if known else 0):
                    self.worst[instruction.line] = (
                        instruction,
                        Request(int(degrees.max()), size, warps[degrees.argmax()]),
                    )


def traffic_picture(launch: Launch, arch: str) -> Picture:
    observer = WorstRequests()
    observe(launch, arch, observer)
    found = sorted(observer.worst.values(), key=lambda pair: (-pair[1].degree, pair[0].line))
    if not found:
        return Picture(f"{launch.kernel.name}: no lane accesses shared memory by an address of its own", [])
    per_warp = found[:MAX_LISTED]
    cells = [
        [Cell(f"{request.degree}-way", instruction.spelling, None, request.degree > 1)]
        for instruction, request in per_warp
    ]
    lines = [str(instruction.line) for instruction, _ in per_warp]
    panels = [Panel("each instruction at its worst", lines, [""], cells, "PTX line", "has conflicts")]
    notes = [
        f"Only the worst {len(per_warp)} of {len(found)} instructions are per_warp." * (len(found) > len(per_warp))
    ]
    drawn: set[tuple[str, int]] = set()
    for instruction, (degree, size, addresses) in found:
        if degree > 1 and len(drawn) < MAX_DRAWN and (instruction.spelling, degree) not in drawn:
            drawn.add((instruction.spelling, degree))
            names = [f"L{lane}" for lane in range(WARP_SIZE)]
            title = f"PTX line {instruction.line}: {verdict(degree)}"
            panels.append(passes_panel(title, addresses, size, addresses != ABSENT, names))
            notes.append(launch.kernel.describe(instruction))
    return Picture(f"{launch.kernel.name}: {verdict(found[0][1].degree)}", panels, notes)
