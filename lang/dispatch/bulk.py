"""Copies by the copy engine. A box is found by trying each on the layouts, and the prover has the last word."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lanewise.ptx.ir import Address, Immediate, Operand, Register, Vector
from lanewise.ptx.launches.tensor_map import MAX_BOX, SWIZZLES
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.foreign.tma import BOX_ALIGNMENT, MAX_RANK
from lanewise.specs.layouts.swizzle import CHUNK_BYTES, MODES, Swizzle
from lanewise.specs.types import TYPES
from lanewise.verify.copies.bulk import BoxMap, prove_runs, prove_tensor_copy
from lanewise.verify.copies.claim import ADDRESS_BITS, CopyEnd
from lanewise.verify.copies.placement import Corner, address_of
from lanewise.verify.copies.prove import CopyProof
from lanewise.verify.terms.terms import Value, is_, parts

from .call import CopyCall, Declined
from .lowering import TermWriter
from .registry import Predicate, Written, bulk_variant

MAX_PIECES = 256  # instructions in one copy
# What the code reads beside the claim's inputs. The caller says which registers these are.
MAP, MBARRIER, RANKS = (Register(f"%{n}", TYPES[t]) for n, t in (("map", "b64"), ("mbarrier", "b32"), ("ranks", "b16")))

_SM_90: dict[str, Predicate] = {"architecture": lambda call: call.arch.has("sm_90") or "bulk copies require sm_90"}


def corners(whole: Sequence[int], extents: Sequence[int]) -> list[Corner]:
    return list(itertools.product(*(range(0, total, side) for total, side in zip(whole, extents, strict=True))))


def unswizzled(region: CopyEnd) -> CopyEnd:
    return replace(region, layout=replace(region.layout, swizzle=None))


def _tilings(whole: Sequence[int], most: int) -> list[tuple[int, ...]]:
    """The boxes that fill a region, the largest first."""
    sides = [[side for side in range(1, min(total, most) + 1) if total % side == 0] for total in whole]
    fewest = math.prod(whole) / MAX_PIECES
    return sorted((box for box in itertools.product(*sides) if math.prod(box) >= fewest), key=math.prod, reverse=True)


def _cut(table: np.ndarray, extents: Sequence[int]) -> np.ndarray:
    """A value for each element of a region, as (boxes, elements of a box)."""
    split = table.reshape([n for total, side in zip(table.shape, extents, strict=True) for n in (total // side, side)])
    return split.transpose([*range(0, split.ndim, 2), *range(1, split.ndim, 2)]).reshape(-1, math.prod(extents))


def _bytes(call: CopyCall, region: CopyEnd) -> np.ndarray:
    return region.offsets(call.claim.sample).reshape(region.long_extents) * call.itemsize


def _place(out: TermWriter, region: CopyEnd, address: Value) -> Address:
    register = out.value(address, ADDRESS_BITS[region.space])
    assert isinstance(register, Register)
    return Address(register)


def _issue(call: CopyCall, out: TermWriter, kind: str, *operands: Operand) -> None:
    if call.destination.space == "global":
        out.append(f"cp.async.bulk{kind}.global.shared::cta.bulk_group", *operands)
        return
    source = "global" if call.source.space == "global" else "shared::cta"
    spelling = f"cp.async.bulk{kind}.shared::cluster.{source}.mbarrier::complete_tx::bytes"
    multicast = bool(call.bulk and call.bulk.multicast)
    out.append(spelling + ".multicast::cluster" * multicast, *operands, Address(MBARRIER), *[RANKS] * multicast)


def _map_order(array: CopyEnd) -> tuple[int, ...]:
    """The array's dimensions, with the one that is contiguous last."""
    strides = [triple.stride for triple in array.layout.shard]
    adjacent = [dim for dim, stride in enumerate(strides) if is_(stride, 1)]
    if len(strides) > MAX_RANK or not adjacent:
        raise Declined(f"a tensor map has at most {MAX_RANK} dimensions, and one of stride 1; {array.name} is not so")
    if array.alignment % CHUNK_BYTES:
        raise Declined(f"a tensor map starts at a multiple of 16 bytes, and {array.name} at one of {array.alignment}")
    others = [dim for dim in range(len(strides)) if dim != adjacent[-1]]
    for dim in others:
        constant, variable = parts(strides[dim] * array.element.size)  # the launch checks a run-time stride
        if not variable and (constant % CHUNK_BYTES or constant < 0):
            raise Declined(f"a tensor map's strides are multiples of 16 bytes, and {array.name} has one of {constant}")
    return *others, adjacent[-1]


def _find_map(call: CopyCall, tile: CopyEnd, array: CopyEnd) -> BoxMap:
    dims, mode = _map_order(array), tile.layout.swizzle.bits if tile.layout.swizzle else 0
    if mode not in MODES or (mode and tile.layout.swizzle != Swizzle.mode(mode, call.itemsize)):
        raise Declined(f"{tile.name} has {tile.layout.swizzle}, and TMA swizzles over 32, 64 or 128 bytes")
    stepped = {dim for dim, step in zip(array.dims, array.steps, strict=False) if step > 1}
    if dims[-1] not in array.long_dims or dims[-1] in stepped:
        raise Declined(f"a box has rows of adjacent elements, and this region of {array.name} has none")
    places, inner = _bytes(call, unswizzled(tile)), array.long_dims.index(dims[-1])
    reason = ""
    for extents in _tilings(array.long_extents, MAX_BOX):
        sides = dict(zip(array.long_dims, extents, strict=True))
        found = BoxMap(dims, tuple(sides.get(dim, 1) for dim in dims), SWIZZLES[mode])
        try:
            pattern = found.pattern(array).ravel()
        except InputError:
            continue
        cut = _cut(places, extents)
        fits = (cut - cut[:, :1] == pattern).all() and all(sides.get(dim, 1) == 1 for dim in stepped)
        if fits and not (cut[:, 0] % BOX_ALIGNMENT).any():
            return found
        if fits and not reason:
            start = cut[:, 0][cut[:, 0] % BOX_ALIGNMENT != 0][0]
            reason = f"{found} fits {tile.name}, but one would start at byte {start}, no multiple of {BOX_ALIGNMENT}"
    if (gap := int(np.diff(places, axis=inner).flat[0])) != call.itemsize:
        reason = f"neighbours in a row of {array.name} are {gap} bytes apart in {tile.name}, and TMA does not transpose"
    raise Declined(reason or f"no {MAX_PIECES} boxes with rows of a multiple of 16 bytes fill {array.long_extents}")


@bulk_variant(
    "tma",
    priority=30,
    predicates=_SM_90
    | {
        "direction": lambda call: (
            {call.source.space, call.destination.space} == {"global", "shared"}
            or "it copies between global memory and the CTA's shared memory"
        ),
        "tensor map": lambda call: (call.bulk and call.bulk.no_map) or True,
    },
)
def _tma(call: CopyCall, timeout: float) -> Iterator[Written]:
    claim, loads = call.claim, call.source.space == "global"
    tile, array = claim.regions if loads else claim.regions[::-1]
    found, out = _find_map(call, tile, array), TermWriter(claim)
    for corner in corners(array.long_extents, found.pattern(array).shape):
        position = array.in_buffer(array.with_unit_extents(corner))
        tensor = Address(MAP, 0, (Vector(tuple(out.value(position[dim], 32) for dim in reversed(found.dims))),))
        shared = _place(out, tile, address_of(claim, unswizzled(tile), corner))
        _issue(call, out, f".tensor.{len(found.dims)}d", *((shared, tensor) if loads else (tensor, shared)))
    code = tuple(out.code)
    yield code, CopyProof(claim, prove_tensor_copy(claim, code, found, timeout), tensor_map=found)


@bulk_variant(
    "bulk",
    priority=20,
    predicates=_SM_90
    | {
        "direction": lambda call: (
            (call.source.space, call.destination.space.partition("::")[0]) == ("global", "shared")
            or (call.source.space == "shared" and call.destination.space in ("global", "shared::cluster"))
            or "it copies global to shared memory, and the CTA's shared memory to global memory or to another CTA's"
        )
    },
)
def _runs(call: CopyCall, timeout: float) -> Iterator[Written]:
    claim, size = call.claim, call.itemsize
    tables, whole = [_bytes(call, region) for region in claim.regions], call.source.long_extents
    for extents in _tilings(whole, call.source.size):
        to, source = (_cut(table, extents) for table in tables)
        if (np.ptp(to, axis=1) + size != to.shape[1] * size).any() or np.ptp(to - source, axis=1).any():
            continue
        if to.shape[1] * size % CHUNK_BYTES == 0:
            out = TermWriter(claim)
            for corner, lowest in zip(corners(whole, extents), to.argmin(axis=1), strict=True):
                first = list(map(int, np.unravel_index(lowest, extents)))
                ends = [_place(out, region, address_of(claim, region, corner, first)) for region in claim.regions]
                _issue(call, out, "", *ends, Immediate(to.shape[1] * size))
            yield tuple(out.code), CopyProof(claim, prove_runs(claim, out.code, extents, timeout))
    call.decline(f"the copy is not {MAX_PIECES} or fewer runs, each a multiple of 16 bytes in one order at both ends")
