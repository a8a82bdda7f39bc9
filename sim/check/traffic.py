"""Bank conflicts and global sectors, for each instruction."""

from __future__ import annotations

from collections import Counter, defaultdict

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Span
from lanewise.sim.engine.observer import Observer
from lanewise.sim.isa.effects import Access
from lanewise.sim.numerics.compiled import compiled
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.banks import conflict_degree

from .report import Log, Note, Traffic

SECTOR_BYTES = 32
WASTEFUL = 2  # times the sectors that the same bytes would fill


class Costs(Observer):
    def __init__(self, log: Log) -> None:
        self.log = log
        self.totals: dict[tuple[Step, str], Counter[str]] = defaultdict(Counter)
        self._degrees: dict[tuple[bytes, int], int] = {}

    def access(self, lanes: Lanes, spans: list[Span], size: int, access: Access, per_warp: bool) -> None:
        for span in spans:
            space, offsets = span.region.space, span.offsets
            if (
                per_warp
                or space not in ("shared", "global")
                or access.mode == "sync"
                or access.proxy == "tensormap"
                or size & size - 1
            ):
                continue
            if offsets.shape != lanes.shape:
                offsets = np.where(lanes.active, offsets, ABSENT)
            totals = self.totals[lanes.step, space]
            if space == "global":
                requests, sectors, least = count_sectors(
                    offsets.reshape(-1, WARP_SIZE), span.region.start % SECTOR_BYTES, size
                )
                totals.update(requests=requests, sectors=sectors, least=least)
                continue
            within = np.where(offsets == ABSENT, ABSENT, offsets - lanes.take(lanes.batch.shared_rows))
            totals["requests"] += int((offsets != ABSENT).any(2).sum())
            # Nearly always every CTA, and every round of a loop, has the same pattern.
            pattern = within[:1] if (within == within[:1]).all() else offsets
            key = (pattern.tobytes() if len(pattern) == 1 else b"", size)
            if not key[0] or key not in self._degrees or len(self._degrees) > 1 << 14:
                self._degrees[key] = conflict_degree(pattern % (1 << 30), size, pattern != ABSENT)
            totals["degree"] = max(totals["degree"], self._degrees[key])

    def summarise(self) -> list[Traffic]:
        """Every instruction's traffic. Notes go to the log, for the worst instruction of each source line."""
        log, found = self.log, []
        for (step, space), totals in sorted(self.totals.items(), key=lambda item: -item[1]["degree"]):
            instruction, requests = step.instruction, totals["requests"]
            place, at = log.place(instruction), log.at("at", instruction)
            found.append(Traffic(place, instruction.spelling, requests, totals.get("degree"), totals.get("sectors")))
            if totals["degree"] > 1:
                note = Note("bank-conflict", f"a {totals['degree']}-way bank conflict{at}", place)
                log.notes.setdefault((space, log.cause(instruction)), note)
            elif totals["sectors"] > WASTEFUL * totals["least"]:
                each, least = totals["sectors"] / requests, totals["least"] / requests
                note = Note(
                    "sectors", f"a warp touches {each:.3g} sectors, where {least:.3g} would hold its bytes{at}", place
                )
                log.notes.setdefault((space, log.cause(instruction)), note)
        return sorted(found, key=lambda traffic: traffic.place.ptx_line)


@compiled
def count_sectors(offsets: Array, skew: int, size: int) -> tuple[int, int, int]:
    """Over the warps with any lane: how many there are, their distinct sectors, and the fewest that could serve."""
    requests = sectors = least = 0
    for warp in offsets:
        lanes, highest = 0, -1
        for lane in range(warp.size):
            if warp[lane] == ABSENT:
                continue
            sector = (warp[lane] + skew) // SECTOR_BYTES
            is_new = sector != highest
            for earlier in range(lane if sector < highest else 0):
                is_new &= warp[earlier] == ABSENT or (warp[earlier] + skew) // SECTOR_BYTES != sector
            lanes, sectors, highest = lanes + 1, sectors + is_new, max(highest, sector)
        requests += lanes > 0
        least += -(-lanes * size // SECTOR_BYTES)
    return requests, sectors, least
