"""Proves that a copy's emitted code puts every element where the two layouts say.

Which bytes go to which registers does not depend on any address, so that is followed exactly, for every thread.
It tells which element each access must touch. z3 then proves that the address code gets there, aligned, for every
thread and every value of the origins, strides and base addresses.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx.ir import Instruction
from lanewise.verify.errors import Unfollowable
from lanewise.verify.proof import Proof, given, named
from lanewise.verify.terms.evaluation import Point, evaluate, smallest
from lanewise.verify.terms.solver import DEFAULT_TIMEOUT, Undecided, find, find_smallest
from lanewise.verify.terms.terms import Value, all_of, any_of, less, unknowns

from .addresses import address_fault, misplaced
from .claim import CopyClaim, CopyEnd
from .collisions import find_collision
from .deliveries import Counterexample, Touched, deliveries
from .follow import CopyCase, Flow, follow

if TYPE_CHECKING:
    from .bulk import BoxMap


@dataclass(frozen=True)
class CopyProof:
    claim: CopyClaim
    proof: Proof
    touched: tuple[Touched, ...] = ()  # if proved
    tensor_map: BoxMap | None = None  # that the code copies through


@lru_cache(maxsize=512)
def _decided(claim: CopyClaim, code: tuple[Instruction, ...], timeout: float) -> CopyProof:
    flow = follow(claim, code)
    try:
        touched = _prove(claim, flow, timeout)
    except Counterexample as fault:
        values = named(fault.point, claim.parameters)
        detail = given(values) + str(fault)
        case = CopyCase(claim, flow, fault.point)
        return CopyProof(
            claim, Proof(statement(claim), "refuted", detail, values | fault.values, claim.assumptions, case=case)
        )
    proof = Proof(statement(claim), "proved", assumptions=claim.assumptions, case=CopyCase(claim, flow, claim.sample))
    return CopyProof(claim, proof, tuple(touched))


def prove_copy(claim: CopyClaim, code: Sequence[Instruction], timeout: float = DEFAULT_TIMEOUT) -> CopyProof:
    try:
        return _decided(claim, tuple(code), timeout)
    except Unfollowable as reason:
        return CopyProof(claim, Proof(statement(claim), "unknown", str(reason), assumptions=claim.assumptions))


def statement(claim: CopyClaim) -> str:
    return f"each element of {claim.source.name} reaches its place in {claim.destination.name}, aligned and in bounds"


def _prove(claim: CopyClaim, flow: Flow, timeout: float) -> list[Touched]:
    for region in claim.regions:
        check_inside(claim, region, timeout)
    if claim.destination.in_memory:
        check_apart(claim, claim.destination, "so their stores overlap", timeout)
    if claim.source.in_memory and claim.source.base == claim.destination.base and not claim.parameters:
        _check_disjoint(claim)
    moved = deliveries(claim, flow)
    address_fault(claim, moved, claim.sample)
    touched = moved.touched()
    if any(access.is_matrix for access in flow.accesses) and claim.source.in_memory:
        check_apart(claim, claim.source, "so lanes would not map one-to-one to rows", timeout)
    exact, sufficient = misplaced(claim, touched)
    if find(all_of(claim.assumed, sufficient), timeout) is not None:
        point = counterexample(claim, exact, timeout)
        if point is not None:
            address_fault(claim, moved, point)
            raise Unfollowable("z3's counterexample shows no fault when the code is evaluated")
    return touched


def counterexample(claim: CopyClaim, condition: Value, timeout: float) -> Point | None:
    point = find_smallest(all_of(claim.assumed, condition), claim.parameters, timeout)
    if isinstance(point, Undecided):
        raise Unfollowable(point.reason)
    return None if point is None else {term: smallest(term) for term in claim.parameters} | point


def check_inside(claim: CopyClaim, region: CopyEnd, timeout: float) -> None:
    """The region's corners are coordinates of its buffer."""
    corners = [(element, region.in_buffer([int(c[element]) for c in region.coordinates])) for element in (0, -1)]
    for element, corner in corners if region.bounded else ():
        outside = [any_of(less(c, 0), less(extent - 1, c)) for c, extent in zip(corner, region.shape, strict=True)]
        if (point := counterexample(claim, any_of(*outside), timeout)) is not None:
            where = region.describe(element % region.size, point)
            raise Counterexample(f"{where} is out of range: {region.name} has shape {region.shape}", point)


def check_apart(claim: CopyClaim, region: CopyEnd, consequence: str, timeout: float) -> None:
    """No two elements of a region in memory share an offset."""
    point = claim.sample
    symbolic_strides = unknowns(*(triple.stride for triple in region.layout.shard))
    if not (symbolic_strides and claim.strides_keep_apart) and (symbolic_strides or unknowns(*region.origin)):
        found = find_collision(region, claim.assumed, claim.parameters, timeout)
        if isinstance(found, Undecided):
            raise Unfollowable(found.reason)
        point = point | (found or {})
    offsets = region.offsets(point)
    order = np.argsort(offsets, kind="stable")
    repeats = np.flatnonzero(np.diff(offsets[order]) == 0)
    if len(repeats) and evaluate(claim.assumed, point):
        which = repeats[order[repeats].argmin()]
        first, second = (region.describe(element, point) for element in order[which : which + 2])
        raise Counterexample(f"{first} and {second} are both at offset {offsets[order[which]]}, {consequence}", point)


def _check_disjoint(claim: CopyClaim) -> None:
    """Threads run in no fixed order, so a copy within one buffer must not write what it reads."""
    both = np.intersect1d(claim.source.offsets({}), claim.destination.offsets({}))
    if len(both):
        raise Counterexample(f"the two regions overlap: offset {both[0]} is both read and written", {})
