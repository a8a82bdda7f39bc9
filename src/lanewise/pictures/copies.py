"""A copy: the address that each lane supplies, the data that it gets or gives, and the banks."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.banks import phase_degrees
from lanewise.specs.errors import InputError
from lanewise.verify.copies.claim import CopyEnd
from lanewise.verify.copies.deliveries import Counterexample, Deliveries, byte_offsets, deliveries, elements_at
from lanewise.verify.copies.follow import CopyCase
from lanewise.verify.proof import Proof, given, named

from .banks import bank_group, passes_panel, verdict
from .grids import WINDOW
from .model import Cell, Panel


class CopyView:
    """One warp of a copy: the one asked for, or that of the counterexample, or that with the worst conflicts."""

    def __init__(self, proof: Proof, case: CopyCase, warp: int | None) -> None:
        self.claim, self.flow, self.point = case
        unknowns = named(self.point, self.claim.parameters)
        self.blamed: dict[str, Any] = {key: value for key, value in proof.counterexample.items() if key not in unknowns}
        self.accesses = self.flow.accesses
        self.offsets = byte_offsets(self.claim, self.accesses, self.point).astype(np.int64)
        self.warps = -(-self.claim.threads // WARP_SIZE)
        self.degrees = np.array([self._degrees(i) for i in range(len(self.accesses))]).reshape(-1, self.warps)
        self.culprit = self.blamed.get("thread")
        if warp is None:
            worst = int(self.degrees.max(axis=0, initial=0).argmax())
            warp = worst if self.culprit is None else self.culprit // WARP_SIZE
        if not isinstance(warp, int) or not 0 <= warp < self.warps:
            raise InputError(f"the copy's warps are 0 to {self.warps - 1}, so there is no warp {warp!r}")
        self.warp = warp
        self.threads = range(warp * WARP_SIZE, min((warp + 1) * WARP_SIZE, self.claim.threads))
        self.lanes = [f"L{lane}" for lane in range(len(self.threads))]
        self.notes = [f"This is warp {warp} of {self.warps}." * (self.warps > 1)]
        if values := given(unknowns):
            self.notes.append(f"Drawn {values.removesuffix(': ')}.")

    def _region(self, number: int) -> CopyEnd:
        return self.claim.source if self.accesses[number].stored is None else self.claim.destination

    def _by_warp(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        padding = 0, -self.claim.threads % WARP_SIZE
        addresses, active = (np.pad(row, padding) for row in (self.offsets[number], self.accesses[number].active))
        return addresses.reshape(-1, WARP_SIZE), active.reshape(-1, WARP_SIZE)

    def _degrees(self, number: int) -> np.ndarray:
        """Each warp's conflicts; 0 where banks do not come into it, or the addresses are no good."""
        access, (addresses, active) = self.accesses[number], self._by_warp(number)
        if access.space != "shared" or ((addresses % access.size != 0) | (addresses < 0))[active].any():
            return np.zeros(self.warps, int)
        return phase_degrees(addresses, access.size, active).max(axis=1)

    def _name(self, region: CopyEnd, element: int) -> str:
        return "outside" if element < 0 else region.describe(element, self.point)[len(region.name) :].replace(" ", "")

    def _part(self, count: int, what: str, focus: int) -> range:
        start = focus - focus % WINDOW
        shown = range(start, min(start + WINDOW, count))
        self.notes.append(f"Only {len(shown)} of the {count} {what} are drawn." * (len(shown) < count))
        return shown

    def panels(self) -> list[Panel]:
        panels = [self._addresses()] if self.accesses else []
        # A refutation of "no bank conflicts" keeps only the accesses to one buffer.
        if "degree" not in self.blamed and not all(region.in_memory for region in self.claim.regions):
            panels.append(self._data())
        if self.degrees[:, self.warp].any():
            number = int(self.degrees[:, self.warp].argmax())
            addresses, active = (array[self.warp] for array in self._by_warp(number))
            title = f"banks of #{number}: {verdict(self.degrees[number, self.warp])}"
            panels.append(passes_panel(title, addresses, self.accesses[number].size, active, self.lanes))
        return panels

    def _addresses(self) -> Panel:
        shown = self._part(len(self.accesses), "accesses", int(self.degrees[:, self.warp].argmax()))
        columns = []
        for number in shown:
            access, region, offsets = self.accesses[number], self._region(number), self.offsets[number]
            elements = elements_at(region, self.point, offsets // region.element.size)
            shades = bank_group(offsets, access.size).tolist()
            columns.append(
                [
                    Cell(str(offsets[t]), self._name(region, elements[t]), shades[t], offsets[t] % access.size != 0)
                    if access.active[t]
                    else Cell()
                    for t in self.threads
                ]
            )
        kinds: dict[str, list[int]] = {}
        for number in shown:
            verb = "reads" if self.accesses[number].stored is None else "writes"
            text = f"{self.accesses[number].instruction.spelling} {verb} {self._region(number).name}"
            kinds.setdefault(text, []).append(number)
        self.notes += [f"{' '.join(f'#{n}' for n in numbers)}: {text}." for text, numbers in kinds.items()]
        self.notes.append("An address is in bytes from the buffer's start, beside the element that lies there.")
        degrees = self.degrees[shown, self.warp]
        heads = [f"#{n}" + f" {degree}-way" * int(degree > 1) for n, degree in zip(shown, degrees, strict=True)]
        return Panel("addresses supplied", self.lanes, heads, list(zip(*columns, strict=True)), mark="misaligned")

    def _data(self) -> Panel:
        claim = self.claim
        loads = not claim.destination.in_memory
        registers, other = claim.regions if loads else claim.regions[::-1]
        meant = registers.table(claim.threads)
        slot = self.blamed.get("slot", 0)
        try:
            moved = deliveries(claim, self.flow)
        except Counterexample:
            moved = None
        actual = meant if moved is None or not other.in_memory else self._met(moved, other, meant, loads)
        wrong = actual != meant
        if moved is None and self.culprit is not None:
            wrong[self.culprit, slot if "slot" in self.blamed else slice(None)] = True
        slots, cells = self._part(registers.slots, "slots", slot), []
        packed = max(4 // registers.element.size, 1)
        for t in self.threads:
            row = []
            for s in slots:
                name = self._name(other, actual[t, s]) if meant[t, s] >= 0 else ""
                should = f"≠{self._name(other, meant[t, s])}" if actual[t, s] != meant[t, s] else ""
                row.append(Cell(name, should, t if name else None, wrong[t, s], s // packed * (packed > 1)))
            cells.append(row)
        heads = [f"r{s // packed}" + f".{s % packed}" * (packed > 1) for s in slots]
        if moved is None:
            return Panel("elements that the layout declares", self.lanes, heads, cells, mark="goes astray")
        title = "elements received" if loads else "elements written"
        return Panel(title, self.lanes, heads, cells, mark="the wrong element, beside the right one")

    def _met(self, moved: Deliveries, memory: CopyEnd, meant: np.ndarray, loads: bool) -> np.ndarray:
        """For each thread and slot, the element at the place in memory that it really reads or writes."""
        ends, slots = (moved.source, moved.destination) if loads else (moved.destination, moved.source)
        offsets = self.offsets[ends.access, ends.thread] // memory.element.size + ends.position
        actual = meant.copy()
        actual[slots.thread, slots.position] = elements_at(memory, self.point, offsets)
        return actual
