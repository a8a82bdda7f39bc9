"""Whether a copy's addresses are right: at one point by evaluation, and at every point as a question for z3."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from lanewise.verify.terms.evaluation import Point, evaluate
from lanewise.verify.terms.lookup import lookup, member
from lanewise.verify.terms.terms import (
    Term,
    Value,
    all_of,
    any_of,
    equal,
    factors,
    less,
    negate,
    parts,
    total,
    unknown,
    unknowns,
    unsigned,
)

from .claim import ADDRESS_BITS, CopyClaim, CopyEnd
from .deliveries import Counterexample, Deliveries, Ends, Touched, byte_offsets, elements_at


def address_fault(claim: CopyClaim, moved: Deliveries, point: Point) -> None:
    """Raise the first Fault that the addresses have at this point, if they have any."""
    accesses = moved.flow.accesses
    offsets = byte_offsets(claim, accesses, point)
    for access, offset in zip(accesses, offsets, strict=True):
        region = moved.region(access)
        skew = evaluate(claim.base(region), point) % access.size
        misaligned = ((offset + skew) % access.size != 0) & access.active
        if misaligned.any():
            thread = int(np.argmax(misaligned))
            start = f"byte {offset[thread]} of {region.name}"
            start += f", which may itself start {skew} past a multiple of {access.size}" if skew else ""
            message = f"{claim.name_thread(thread)}'s {'row' if access.is_matrix else 'access'} starts at {start}"
            needs = f"{access.instruction.spelling} needs a multiple of {access.size}"
            raise Counterexample(f"{message}; {needs}", point, thread=thread, byte=offset[thread])
    for ends, region in ((moved.destination, claim.destination), (moved.source, claim.source)):
        if region.in_memory:
            actual = offsets[ends.access, ends.thread] // region.element.size + ends.position
            declared = region.offsets(point)[moved.elements]
            if (actual != declared).any():
                raise _misplaced_fault(moved, region, ends, actual, declared, point)
            outside = (declared < 0) | (declared >= region.capacity) if region.capacity else np.False_
            if outside.any():
                which = int(np.argmax(outside))
                where = f"{region.describe(moved.elements[which], point)} is at offset {declared[which]}"
                raise Counterexample(f"{where}, out of bounds: {region.name} has {region.capacity} elements", point)


def _misplaced_fault(
    moved: Deliveries, region: CopyEnd, ends: Ends, actual: np.ndarray, declared: np.ndarray, point: Point
) -> Counterexample:
    claim, wrong = moved.claim, actual != declared
    registers = moved.source if not claim.source.in_memory else moved.destination
    in_registers = not (claim.source.in_memory and claim.destination.in_memory)
    blamed = registers if in_registers else ends
    which = min(np.flatnonzero(wrong), key=lambda i: (blamed.thread[i], blamed.access[i], blamed.position[i]))
    who = claim.name_thread(blamed.thread[which])
    values = {"thread": blamed.thread[which]}
    if in_registers:
        slot = values["slot"] = blamed.position[which]
        who += f", slot {slot} (register {slot * region.element.size // max(region.element.size, 4)})"
    meant = f"{region.describe(moved.elements[which], point)} at offset {declared[which]}"
    there = elements_at(region, point, actual[which : which + 1])[0]
    met = f"{region.describe(there, point)} at offset {actual[which]}" if there >= 0 else f"offset {actual[which]}"
    if there < 0:
        met += ", outside the region"
    story = f"should get {meant}, but gets {met}" if ends is moved.source else f"should write {meant}, but writes {met}"
    return Counterexample(f"{who} {story}; {np.count_nonzero(~wrong)} of {len(wrong)} elements arrive", point, **values)


def misplaced(claim: CopyClaim, touched: Sequence[Touched]) -> tuple[Value, Value]:
    """The condition that some access is wrong, and a weaker one in which no symbolic stride is multiplied.

    Where the weaker one never holds, neither does the first, and z3 is spared the wide multiplications.
    """
    strides = set(unknowns(*(triple.stride for region in claim.regions for triple in region.layout.shard)))
    exact, weaker = [], []
    for family in _families(touched):
        access, region, _ = family[0]
        bits = ADDRESS_BITS[access.space]
        number = unknown("instruction", 0, len(family) - 1)
        position = unknown("position", 0, access.size // region.element.size - 1)
        constants = np.array([parts(item.access.address)[0] for item in family])
        address = access.address + lookup(constants - constants[0], number)
        offset = region.place(_coordinates(family, claim.thread, number, position))["m"]
        error = address + (position - offset) * region.element.size - claim.base(region)
        others = [negate(equal(address % access.size, 0))]
        if region.capacity:
            others += [less(offset, 0), less(region.capacity - 1, offset)]
        active = member(access.active, claim.thread)
        exact.append(all_of(active, any_of(negate(equal(unsigned(error, bits), 0)), *others)))
        nonzero = [
            negate(equal(unsigned(part, bits), 0)) for part in _coefficients(unsigned(error, bits), bits, strides)
        ]
        weaker.append(all_of(active, any_of(*nonzero, *others)))
    return any_of(*exact), any_of(*weaker)


def _coefficients(error: Value, bits: int, strides: set[Term]) -> Iterator[Value]:
    """The coefficients of an error, seen as a polynomial in the strides modulo 2**bits."""
    constant, pairs = parts(error)
    grouped: dict[tuple[Term, ...], list[tuple[int, Value]]] = defaultdict(list)
    grouped[()].append((1, constant))
    waiting = list(pairs)
    while waiting:
        coefficient, monomial = waiting.pop()
        modulus = monomial.operands[1] if monomial.operator == "mod" else None
        if isinstance(modulus, int) and coefficient * modulus % (1 << bits) == 0:
            constant, pairs = parts(coefficient * monomial.operands[0])
            grouped[()].append((1, constant))
            waiting += pairs
        else:
            rest = math.prod(term for term in factors(monomial) if term not in strides)
            grouped[tuple(term for term in factors(monomial) if term in strides)].append((coefficient, rest))
    return map(total, grouped.values())


def _families(touched: Sequence[Touched]) -> list[list[Touched]]:
    """Accesses that differ only by a constant address and a constant move of their elements share one question."""
    families = defaultdict(list)
    for item in touched:
        access = item.access
        coordinates = _touched_coordinates(item)[:, access.active]
        pattern = (coordinates - coordinates[:, :1, :1]).tobytes()
        families[access.stored is None, access.size, parts(access.address)[1], access.active.tobytes(), pattern].append(
            item
        )
    return list(families.values())


def _touched_coordinates(item: Touched) -> np.ndarray:
    """(dimensions, threads, positions)."""
    return np.array([c[item.elements] for c in item.region.coordinates], dtype=np.int64).reshape(
        -1, *item.elements.shape
    )


def _coordinates(family: list[Touched], thread: Term, number: Term, position: Term) -> list[Value]:
    """The element that access `number` of the family must touch at `position`, for `thread`."""
    active = family[0].access.active
    first = int(np.argmax(active))
    result = []
    for table, whole in zip(_touched_coordinates(family[0]), family[0].region.coordinates, strict=True):
        starts = np.array([whole[item.elements[first, 0]] for item in family])
        along = table[first] - table[first, 0]
        if (table[active] == table[active, :1] + along).all():
            value = lookup(table[:, 0], thread, active) + lookup(along, position)
        else:
            width = table.shape[1]
            value = lookup(table.ravel(), thread * width + position, np.repeat(active, width))
        result.append(value + lookup(starts - starts[0], number))
    return result
