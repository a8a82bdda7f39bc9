"""Proves copies by the copy engine, from their code: boxes of a tensor map (TMA), and plain runs of bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lanewise.ptx.ir import Address, Immediate, Instruction, Vector
from lanewise.ptx.launches.tensor_map import MAX_BOX, SWIZZLES
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.foreign.tma import BOX_ALIGNMENT, MAX_RANK, boxes
from lanewise.specs.layouts.swizzle import CHUNK_BYTES, Swizzle
from lanewise.verify.errors import Unfollowable
from lanewise.verify.proof import Proof
from lanewise.verify.semantics import Read
from lanewise.verify.terms.evaluation import Point, evaluate
from lanewise.verify.terms.terms import Value, any_of, is_, less, signed

from .claim import ADDRESS_BITS, CopyClaim, CopyEnd
from .deliveries import Counterexample, elements_at
from .follow import follow_arithmetic
from .placement import (
    Corner,
    Walk,
    address_of,
    any_place_in,
    check_multiple,
    check_walks,
    compare,
    differ,
    elements_in,
    refute,
    verdict,
)
from .prove import check_apart, check_inside, counterexample, statement


@dataclass(frozen=True)
class BoxMap:
    """A tensor map over a whole array, with that array's extents and strides. Tuples have the outermost first."""

    dims: tuple[int, ...]  # the array's dimension that each of the map's is
    box: tuple[int, ...]
    swizzle: int  # in bytes

    def __str__(self) -> str:
        order = f" of dimensions {self.dims}" * (list(self.dims) != sorted(self.dims))
        return f"box {self.box}{order}, {f'{self.swizzle}-byte' if self.swizzle else 'no'} swizzle"

    def pattern(self, array: CopyEnd) -> np.ndarray:
        """Each element's bytes from the box's start before the swizzle, in the order of the region's dimensions."""
        layout = boxes(array.element, self.box, self.swizzle, None).layout
        swizzled = layout.holders()[1].reshape(self.box)
        plain = (layout.swizzle(swizzled) if layout.swizzle else swizzled) * array.element.size
        long = [self.dims.index(dim) for dim in array.long_dims]
        others = [axis for axis in range(len(self.box)) if axis not in long]
        if any(self.box[axis] > 1 for axis in others):
            raise InputError(f"the box {self.box} reaches along a dimension in which the region has one element")
        return plain.transpose(long + others).reshape([self.box[axis] for axis in long])


def _address(operand: object, read: Read) -> Value:
    if not isinstance(operand, Address) or operand.base is None or operand.extra:
        raise Unfollowable("a copy's operand is no address")
    return read(operand.base) + operand.offset


def _check_direction(claim: CopyClaim, instruction: Instruction, lead: str) -> None:
    """A CTA's own address is also one of its cluster's."""
    destination, source = (region.space for region in claim.regions)
    ends = "global" if destination == "global" else "shared::cluster", source.replace("shared", "shared::cta")
    if not instruction.spelling.startswith(".".join((lead, *ends, ""))) or instruction.guard:
        raise Counterexample(f"{instruction.spelling} is not this copy from {source} to {destination}", claim.sample)


def _check_covered(claim: CopyClaim, corners: Sequence[Corner], extents: Sequence[int]) -> None:
    region, counts = claim.destination, np.zeros(claim.destination.size, int)
    for corner in corners:
        if any(not 0 <= at <= whole - n for at, n, whole in zip(corner, extents, region.long_extents, strict=True)):
            where = f"a box of {tuple(extents)} from {corner} on leaves the region, which is {region.long_extents}"
            raise Counterexample(where, claim.sample)
        counts[elements_in(region, corner, extents)] += 1
    if (counts != 1).any():
        element = int(np.argmax(counts != 1))
        how = f"is copied {counts[element]} times" if counts[element] else "is never copied"
        raise Counterexample(f"{region.describe(element, claim.sample)} {how}", claim.sample)


def _check_regions(claim: CopyClaim, timeout: float) -> None:
    for region in claim.regions:
        check_inside(claim, region, timeout)
    check_apart(claim, claim.destination, "so their stores overlap", timeout)


def prove_tensor_copy(claim: CopyClaim, code: Sequence[Instruction], tensor_map: BoxMap, timeout: float) -> Proof:
    """Every cp.async.bulk.tensor of the code is taken to go through `tensor_map`."""
    loads = claim.source.space == "global"
    tile, array = claim.regions if loads else claim.regions[::-1]

    def check() -> None:
        pattern = _checked_pattern(claim, array, tensor_map)
        swizzle, walks = Swizzle.mode(SWIZZLES.index(tensor_map.swizzle)), []
        _check_regions(claim, timeout)
        for instruction, read in follow_arithmetic(claim, code):
            _check_direction(claim, instruction, f"cp.async.bulk.tensor.{len(tensor_map.box)}d")
            shared, tensor = instruction.operands[:2] if loads else instruction.operands[1::-1]
            start = _address(shared, read)
            check_multiple(claim, start, BOX_ALIGNMENT, f"the address of a box in {tile.name}", timeout)
            walks.append(Walk(_corner(claim, array, tensor_map, tensor, read, timeout), start, pattern, swizzle))
        _check_covered(claim, [walk.corner for walk in walks], pattern.shape)
        check_walks(claim, tile, walks, f"TMA {'writes' if loads else 'reads'}", ADDRESS_BITS["shared"], timeout)

    assumed = [text for text in claim.assumptions if text != array.lies_inside]
    assumed += [] if loads else [f"the region of {array.name} starts at no negative index"]
    beyond = "reads as zero" if loads else "is dropped"
    return verdict(claim, f"{statement(claim)}; what is beyond the edge of {array.name} {beyond}", assumed, check)


def _checked_pattern(claim: CopyClaim, array: CopyEnd, tensor_map: BoxMap) -> np.ndarray:
    dims, box = tensor_map.dims, tensor_map.box
    if array.bounded or array.layout.swizzle or array.layout.offset:
        raise Unfollowable(f"{array.name} is not described by one stride for each dimension")
    try:
        if sorted(dims) != list(range(len(array.origin))) or len(box) != len(dims):
            raise InputError(f"the map's dimensions {dims} are not those of {array.name}")
        if len(box) > MAX_RANK or max(box) > MAX_BOX:
            raise InputError(f"a box has at most {MAX_RANK} extents of at most {MAX_BOX}, not {box}")
        if not is_(array.layout.shard[dims[-1]].stride, 1):
            raise InputError(f"the elements of {array.name} are not adjacent along the map's innermost dimension")
        if any(step > 1 and box[dims.index(dim)] > 1 for dim, step in zip(array.dims, array.steps, strict=False)):
            raise InputError(f"a box takes every element, and the region of {array.name} has a step")
        return tensor_map.pattern(array)
    except InputError as reason:
        raise Counterexample(str(reason), claim.sample) from None


def _corner(claim: CopyClaim, array: CopyEnd, tensor_map: BoxMap, tensor: object, read: Read, timeout: float) -> Corner:
    """Where in the region an instruction's box starts. That has to be the same for every value of the unknowns."""
    given = tensor.extra[0] if isinstance(tensor, Address) and len(tensor.extra) == 1 else None
    if not isinstance(given, Vector) or len(given.items) != len(tensor_map.dims):
        raise Unfollowable("a tensor copy has not one coordinate for each dimension")
    coordinates = [item.value if isinstance(item, Immediate) else read(item) for item in given.items]
    what = f"the byte at which a box starts in a row of {array.name}"
    check_multiple(claim, coordinates[0] * array.element.size, CHUNK_BYTES, what, timeout)
    steps, found = dict(zip(array.dims, array.steps, strict=False)), {}
    for dim, coordinate in zip(tensor_map.dims, reversed(coordinates), strict=True):
        step, origin = steps.get(dim, 1), array.origin[dim]
        found[dim] = evaluate(signed(coordinate - origin, 32), claim.sample) // step * (dim in array.long_dims)
        meant = origin + found[dim] * step
        if (point := counterexample(claim, differ(coordinate, meant, 32), timeout)) is not None:
            wrong, right = (evaluate(signed(value, 32), point) for value in (coordinate, meant))
            raise Counterexample(f"a box starts at {wrong} in dimension {dim} of {array.name}, not at {right}", point)
    return tuple(found[dim] for dim in array.long_dims)


def prove_runs(claim: CopyClaim, code: Sequence[Instruction], extents: Sequence[int], timeout: float) -> Proof:
    """Every cp.async.bulk of the code has to move a box of these extents, in whatever order both ends have it."""

    def check() -> None:
        _check_regions(claim, timeout)
        nbytes, runs = math.prod(extents) * claim.source.element.size, []
        for instruction, read in follow_arithmetic(claim, code):
            _check_direction(claim, instruction, "cp.async.bulk")
            if instruction.operands[2] != Immediate(nbytes) or nbytes % CHUNK_BYTES:
                size = getattr(instruction.operands[2], "value", "a run-time number of")
                raise Counterexample(f"a run has {size} bytes, for {nbytes} in whole pieces of 16", claim.sample)
            starts = [_address(operand, read) for operand in instruction.operands[:2]]
            for region, start in zip(claim.regions, starts, strict=True):
                check_multiple(claim, start, CHUNK_BYTES, f"the address of a run in {region.name}", timeout)
            runs.append((_box_at(claim, starts[0], extents), starts))
        _check_covered(claim, [corner for corner, _ in runs], extents)
        for corner, (to, source) in runs:
            _check_run(claim, corner, extents, to, source, timeout)

    return verdict(claim, statement(claim), claim.assumptions, check)


def _box_at(claim: CopyClaim, address: Value, extents: Sequence[int]) -> Corner:
    region = claim.destination
    byte = evaluate(signed(address - claim.base(region), ADDRESS_BITS[region.space]), claim.sample)
    (element,) = elements_at(region, claim.sample, np.array([byte // region.element.size]))
    if element < 0:
        raise Counterexample(f"a run starts at byte {byte} of {region.name}, outside the region", claim.sample)
    return tuple(int(c) // n * n for c, n in zip(np.unravel_index(element, region.long_extents), extents, strict=True))


def _check_run(
    claim: CopyClaim, corner: Corner, extents: Sequence[int], to: Value, source: Value, timeout: float
) -> None:
    """Each element is as far into the run at one end as at the other. No two share a place, so they fill it."""
    destination, size = claim.destination, claim.source.element.size
    to_bits, source_bits = (ADDRESS_BITS[region.space] for region in claim.regions)
    elements, place = elements_in(destination, corner, extents), any_place_in(extents)

    def look(point: Point) -> None:
        skew = evaluate(signed(to - claim.base(destination), to_bits), point)
        along = destination.offsets(point)[elements] * size - skew
        if (outside := (along < 0) | (along >= elements.size * size)).any():
            missed = destination.describe(elements[outside][0], point)
            raise Counterexample(f"{missed} is not in the run of bytes from {skew} on", point)
        start = evaluate(source, point) % (1 << min(source_bits, 62))
        compare(claim, claim.source, elements, start + along, "the copy reads", source_bits, point)

    along = signed(address_of(claim, destination, corner, place) - to, to_bits)
    misread = differ(source + along, address_of(claim, claim.source, corner, place), source_bits)
    look(claim.sample)
    refute(claim, any_of(less(along, 0), less(elements.size * size - 1, along), misread), look, timeout)
