"""What a copy delivers: for each place that it fills, the element that belongs there and where the bytes came from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lanewise.verify.errors import Unfollowable
from lanewise.verify.terms.evaluation import Point, evaluate_all
from lanewise.verify.terms.terms import signed

from .claim import ADDRESS_BITS, CopyClaim, CopyEnd
from .follow import REGISTERS, CopyAccess, Flow, untoken


class Counterexample(Exception):
    """A counterexample: what goes wrong with the parameters at `point`."""

    def __init__(self, message: str, point: Point, **values: object) -> None:
        super().__init__(message)
        self.point = point
        self.values = {name: int(value) if isinstance(value, np.integer) else value for name, value in values.items()}


class Ends(NamedTuple):
    """One end of each delivery: an element of a thread's access, or with access -1 a thread's slot."""

    access: np.ndarray
    thread: np.ndarray
    position: np.ndarray


class Touched(NamedTuple):
    """The elements that an access must touch: (threads, elements in the access), -1 for an idle thread."""

    access: CopyAccess
    region: CopyEnd
    elements: np.ndarray


@dataclass
class Deliveries:
    claim: CopyClaim
    flow: Flow
    source: Ends
    destination: Ends
    elements: np.ndarray  # which element each one is, by the register layout if there is one

    def region(self, access: CopyAccess) -> CopyEnd:
        return _region(self.claim, access)

    def touched(self) -> list[Touched]:
        """Also checks that every element is stored exactly once."""
        claim, accesses = self.claim, self.flow.accesses
        if claim.destination.in_memory:
            counts = np.bincount(self.elements, minlength=claim.destination.size)
            if (counts != 1).any():
                element = int(np.argmax(counts != 1))
                how = f"is stored {counts[element]} times" if counts[element] else "is never stored"
                raise Counterexample(f"{claim.destination.describe(element, claim.sample)} {how}", claim.sample)
        itemsize = claim.source.element.size
        widest = max((access.size // itemsize for access in accesses), default=0)
        wanted = np.full((len(accesses), claim.threads, widest), -1)
        for ends, region in ((self.source, claim.source), (self.destination, claim.destination)):
            if region.in_memory:
                wanted[ends] = self.elements
                if (wanted[ends] != self.elements).any():
                    raise Unfollowable("one loaded value stands for several elements")
        touched = []
        for access, elements in zip(accesses, wanted, strict=True):
            elements = elements[:, : access.size // itemsize]
            if (elements[access.active] < 0).any():
                raise Unfollowable(f"{access.instruction.spelling} reads bytes that it does not deliver")
            if access.is_matrix and _repeats_a_row(elements):
                raise Counterexample(f"two lanes give {access.instruction.spelling} the same row", claim.sample)
            if access.active.any():
                touched.append(Touched(access, self.region(access), elements))
        return touched


def _repeats_a_row(elements: np.ndarray) -> bool:
    rows = np.sort(elements[:, 0].reshape(-1, 32), axis=1)
    return bool(((rows[:, 1:] == rows[:, :-1]) & (rows[:, 1:] >= 0)).any())


def _region(claim: CopyClaim, access: CopyAccess) -> CopyEnd:
    return claim.source if access.stored is None else claim.destination


def byte_offsets(claim: CopyClaim, accesses: list[CopyAccess], point: Point) -> np.ndarray:
    """(accesses, threads): how far each address is past its buffer's start, as the machine's arithmetic has it."""
    offsets = [signed(a.address - claim.base(_region(claim, a)), ADDRESS_BITS[a.space]) for a in accesses]
    values = evaluate_all(offsets, point | {claim.thread: np.arange(claim.threads)})
    return np.array([np.broadcast_to(value, claim.threads) for value in values]).reshape(-1, claim.threads)


def deliveries(claim: CopyClaim, flow: Flow) -> Deliveries:
    """Raises a Fault if data goes astray whatever the addresses are."""
    itemsize = claim.source.element.size
    if flow.faults:
        raise Counterexample(flow.faults[0], claim.sample)
    for access in flow.accesses:
        region = _region(claim, access)
        if access.space != region.space:
            raise Counterexample(
                f"{access.instruction.spelling} is no access to {region.name} ({region.space})", claim.sample
            )
        if access.size % itemsize:
            raise Unfollowable(f"{access.instruction.spelling} moves part of an element")
    _check_bystanders(claim, flow)
    destination, tokens, elements = _stores(claim, flow) if claim.destination.in_memory else _slots(claim, flow)
    origin, thread, byte = untoken(tokens[:, 0])
    source = Ends(origin - 1, thread, byte // itemsize)
    whole = (tokens == tokens[:, :1] + np.arange(itemsize)).all(axis=1) & (origin >= 0) & (byte % itemsize == 0)
    whole &= (origin != REGISTERS) == claim.source.in_memory
    held = np.full(len(tokens), -1)
    if not claim.source.in_memory:
        whole &= source.position < claim.source.slots
        held[whole] = claim.source.table(claim.threads)[thread[whole], source.position[whole]]
        whole &= held >= 0 if elements is None else held == elements
    if not whole.all():
        raise _astray(claim, flow, destination, elements, int(np.argmin(whole)))
    if elements is None:
        elements = _stored_elements(claim, flow, destination) if claim.source.in_memory else held
    return Deliveries(claim, flow, source, destination, elements)


def _astray(claim: CopyClaim, flow: Flow, destination: Ends, elements: np.ndarray | None, which: int) -> Counterexample:
    access, thread, position = (end[which] for end in destination)
    who = claim.name_thread(thread)
    if elements is None:
        spelling = flow.accesses[access].instruction.spelling
        message = f"what {who} stores with {spelling} is not an element of {claim.source.name}"
        return Counterexample(message, claim.sample, thread=thread)
    element = claim.source.describe(elements[which], claim.sample)
    return Counterexample(f"{who}, slot {position} never gets {element}", claim.sample, thread=thread, slot=position)


def _slots(claim: CopyClaim, flow: Flow) -> tuple[Ends, np.ndarray, np.ndarray]:
    table = claim.destination.table(claim.threads)
    thread, slot = np.nonzero(table >= 0)
    tokens = np.hstack([flow.after[register] for register in claim.destination.registers])
    tokens = tokens.reshape(claim.threads, -1, claim.destination.element.size)
    return Ends(np.full(len(slot), -1), thread, slot), tokens[thread, slot], table[thread, slot]


def _stores(claim: CopyClaim, flow: Flow) -> tuple[Ends, np.ndarray, None]:
    itemsize = claim.destination.element.size
    ends, tokens = [], []
    for number, access in enumerate(flow.accesses):
        if access.stored is not None:
            thread, position = np.nonzero(np.repeat(access.active[:, None], access.size // itemsize, axis=1))
            ends.append((np.full(len(thread), number), thread, position))
            tokens.append(access.stored[access.active].reshape(-1, itemsize))
    if not sum(map(len, tokens)):
        raise Counterexample(f"nothing is stored to {claim.destination.name}", claim.sample)
    return Ends(*np.hstack(ends)), np.vstack(tokens), None


def _stored_elements(claim: CopyClaim, flow: Flow, stores: Ends) -> np.ndarray:
    """From memory to memory no layout of registers says which element is meant, so the store's address does."""
    region = claim.destination
    offsets = byte_offsets(claim, flow.accesses, claim.sample)[stores.access, stores.thread]
    offsets = offsets // region.element.size + stores.position
    elements = elements_at(region, claim.sample, offsets)
    if (elements < 0).any():
        which = int(np.argmin(elements))
        message = f"{claim.name_thread(stores.thread[which])} stores to offset {offsets[which]} of {region.name}"
        raise Counterexample(f"{message}, outside the region", claim.sample, thread=stores.thread[which])
    return elements


def elements_at(region: CopyEnd, point: Point, offsets: np.ndarray) -> np.ndarray:
    """The element of the region at each offset, or -1."""
    declared = region.offsets(point)
    order = np.argsort(declared, kind="stable")
    nearest = order[np.minimum(np.searchsorted(declared[order], offsets), region.size - 1)]
    return np.where(declared[nearest] == offsets, nearest, -1)


def _check_bystanders(claim: CopyClaim, flow: Flow) -> None:
    """Slots outside the destination keep their values."""
    destination = claim.destination
    filled = {}
    if not destination.in_memory:
        mask = np.repeat(destination.table(claim.threads) >= 0, destination.element.size, axis=1)
        filled = dict(zip(destination.registers, np.hsplit(mask, len(destination.registers)), strict=True))
    for register, before in flow.before.items():
        if flow.after[register] is not before:
            changed = (flow.after[register] != before) & ~filled.get(register, np.False_)
            if changed.any():
                region = destination if register in filled else claim.source
                thread, byte = np.argwhere(changed)[0]
                slot = (region.registers.index(register) * register.type.size + byte) // region.element.size
                message = f"{claim.name_thread(thread)}, slot {slot} of {region.name} is overwritten"
                raise Counterexample(
                    f"{message}, and is not part of the destination", claim.sample, thread=thread, slot=slot
                )
