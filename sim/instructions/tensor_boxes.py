"""Which bytes of a tensor, and of shared memory, a TMA copy moves: tiled or im2col, interleaved or not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.launches.tensor_map import (
    CORNER_BITS,
    INTERLEAVES,
    MAX_BOX,
    MAX_ELEMENT_STRIDE,
    MAX_STRIDE,
    SWIZZLES,
)
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.engine.tensor_maps import (
    ATOM_32,
    ATOM_64,
    B4_CODE,
    B6_CODE,
    DESCRIPTOR,
    F32_FTZ_CODE,
    FLIPPED_ATOM_32,
    PADDED_B4_CODE,
    TF32_CODES,
    counts,
    element_name,
)
from lanewise.sim.isa.table import Op
from lanewise.specs.architectures import BLACKWELL
from lanewise.specs.errors import UnsupportedError
from lanewise.specs.layouts.layout import Swizzle
from lanewise.specs.layouts.swizzle import WIDE_ATOM_SWIZZLE
from lanewise.specs.types import TYPES, ElementType

from .async_copy import CHUNK

BOX_ALIGNMENT = 128
MAP_ALIGNMENT = 64
_LONG = np.dtype(np.uint64)
_MAX_EXTENT = 1 << 31  # the driver encodes twice as much, but a copy through such a map traps
_SHAPE_FIELDS = [name for name in DESCRIPTOR.names or () if not name.startswith("global_")]
_ATOM_SWIZZLES = {ATOM_32: WIDE_ATOM_SWIZZLE, ATOM_64: Swizzle(1, 6, 1)}
_PADDED_ROW = 128  # elements
GATHERED_ROWS = 4
Pick = Callable[[Array], Array]


@dataclass(frozen=True)
class BoxTransfer:
    """One box for each CTA of `lanes`, cut into pieces of `count` words. Arrays are (CTAs, 1, pieces)."""

    lanes: Lanes
    pick: Pick
    fields: np.void  # of the first CTA's map; the others differ only in their tensor's address, shape and strides
    word: np.dtype
    count: int
    shared: Array
    address: Array
    inside: Array

    @property
    def size(self) -> int:
        return self.shared.shape[2] * self.count * self.word.itemsize

    @property
    def element(self) -> ElementType:
        return TYPES[element_name(self.fields)]

    @property
    def ftz(self) -> bool:
        return bool(self.fields["elemtype"] == F32_FTZ_CODE)


@dataclass(frozen=True)
class Axis:
    """One dimension of a copy. Arrays have a value for each CTA."""

    origin: Array | int
    limit: Array | int  # the tensor's extent
    stride: Array | int  # in bytes
    step: int


def transfers(
    lanes: Lanes, op: Op, tensor: Pointer, shared: Pointer, offsets: Sequence[Array] = ()
) -> Iterator[BoxTransfer]:
    wanted, kind = op.coordinate_count, op.mode if op.gathers else op.dimensions
    lanes.fault(Kind.INVALID_OPERAND, len(tensor.coordinates) != wanted, f"a .{kind} copy takes {wanted} coordinates")
    lanes.fault(
        Kind.MISALIGNED,
        shared.value % BOX_ALIGNMENT != 0,
        f"a box in shared memory must start at a multiple of {BOX_ALIGNMENT}",
    )
    for one, pick in lanes.one_by_one():
        words = one.load(pick(tensor.value), _LONG, DESCRIPTOR.itemsize // 8, role="tensor", alignment=MAP_ALIGNMENT)
        maps = np.full((len(one.ctas), len(words)), words.max((2, 3)).T).view(DESCRIPTOR)[:, 0]
        left = np.ones(len(maps), bool)
        while left.any():
            alike = left & (maps[_SHAPE_FIELDS] == maps[_SHAPE_FIELDS][left.argmax()])
            left &= ~alike
            index = one.first()
            assert index is not None

            def narrow(values: Array, pick: Pick = pick, alike: Array = alike) -> Array:
                return pick(values)[alike]

            part = one.thread_across(np.flatnonzero(alike), 0, index[2])
            _check(part, op, maps[alike])
            corner, shifts = ([narrow(x).astype(np.int64) for x in given] for given in (tensor.coordinates, offsets))
            yield _plan(part, narrow, op, maps[alike], narrow(shared.value), corner, shifts)


def _check(lanes: Lanes, op: Op, maps: Array) -> None:
    """The driver checks a map that the host makes, but a kernel can write any."""
    first, rank = maps[0], op.rank
    is_blackwell = op.arch.has(BLACKWELL)
    codes = *range(min(TF32_CODES)), *(B4_CODE, PADDED_B4_CODE, B6_CODE) * is_blackwell
    known = (
        first["rank"] + 1 == rank
        and first["elemtype"] in (TF32_CODES.values() if first["is_tf32"] else codes)
        and first["swizzle_atomicity"] <= ATOM_64 * (is_blackwell and first["swizzle_mode"] == SWIZZLES.index(128))
        and first["swizzle_mode"] < len(SWIZZLES)
        and first["interleave_layout"] < (len(INTERLEAVES) if rank in CORNER_BITS else 1)
        and first["box_dim"][: 1 if first["is_im2col"] else rank].max() < MAX_BOX
        and first["element_stride"][:rank].max() < MAX_ELEMENT_STRIDE
    )
    lanes.fault(Kind.INVALID_OPERAND, not known, f"this is no tensor map of rank {rank}")
    if is_blackwell:
        _check_additions(lanes, op, maps)
    is_float = TYPES[element_name(first)].kind == "float"
    lanes.fault(Kind.INVALID_OPERAND, first["fill_mode"] > is_float, "a tensor map of integers cannot fill with NaN")
    modes = "a tiled", "an im2col"
    lanes.fault(
        Kind.INVALID_OPERAND,
        bool(first["is_im2col"]) != op.is_im2col,
        f"{modes[op.is_im2col]} copy cannot use {modes[not op.is_im2col]} tensor map",
    )
    lanes.fault(
        Kind.INVALID_OPERAND,
        maps["global_dim"][:, None, :rank].max(-1, keepdims=True) >= _MAX_EXTENT,
        "a copy cannot use a tensor map with an extent of 0, or of more than 2^31",
    )
    least = 2 * CHUNK if first["elemtype"] == PADDED_B4_CODE else CHUNK
    strides, unit = maps["global_stride"][:, None, : rank - 1], max(least, INTERLEAVES[first["interleave_layout"]])
    askew = ((strides % unit != 0) | (strides < 0) | (strides >= MAX_STRIDE)).any(-1, keepdims=True)
    lanes.fault(
        Kind.MISALIGNED,
        askew | (maps["global_address"][:, None, None] % unit != 0),
        f"a tensor's address must be a multiple of {unit} bytes, and its strides such multiples from 0 to 2^40",
    )


def _check_additions(lanes: Lanes, op: Op, maps: Array) -> None:
    """What sm_100 and sm_120 add."""
    first, is_store = maps[0], lanes.step.effects.issues == "bulk"
    code, atom, box = first["elemtype"], first["swizzle_atomicity"], counts(first, "box_dim")
    for is_used, what in (
        (code == B6_CODE, "a tensor map of 6-bit elements"),
        (atom == FLIPPED_ATOM_32, "the swizzle that flips 8 bytes"),
        (code >= B4_CODE and (op.is_im2col or first["interleave_layout"]), "im2col or interleave of 4-bit elements"),
        (code >= B4_CODE and op.operation, "a reduction of 4-bit elements"),
    ):
        if is_used:
            raise UnsupportedError(f"{what} is not modelled{lanes.whereabouts()}")
    if op.gathers:
        lanes.fault(Kind.INVALID_OPERAND, bool(box[1] != 1), f"a .{op.mode} copy needs a box of one row, not {box[1]}")
    if code >= B4_CODE:
        extent = counts(maps, "global_dim")[:, None, :1]
        lanes.fault(Kind.INVALID_OPERAND, (extent | box[0]) % 2 != 0, "rows of 4-bit elements must be whole bytes")
    if code == PADDED_B4_CODE:
        lanes.fault(Kind.INVALID_OPERAND, is_store, "padded 4-bit elements can only be loaded")
        wrong = (extent % _PADDED_ROW != 0) | (box[0] != _PADDED_ROW)
        cause = f"padded 4-bit elements need box rows of {_PADDED_ROW}, and tensor rows of a multiple of that"
        lanes.fault(Kind.INVALID_OPERAND, wrong, cause)


@lru_cache(maxsize=64)
def _box(extents: tuple[int, ...], steps: tuple[int, ...], size: int, piece: int, span: int) -> tuple[Array, Array]:
    """Each piece's coordinates in the box, innermost first, and its offset in shared memory before the swizzle."""
    axes = [np.arange(0, extent, step) for extent, step in zip(extents, (piece // size, *steps[1:]), strict=True)]
    places = np.stack(np.meshgrid(*axes[::-1], indexing="ij")[::-1]).reshape(len(axes), 1, 1, -1)
    row, column = np.divmod(np.arange(places.shape[-1]), len(axes[0]))
    return places, row * max(extents[0] * size, span) + column * piece


def _plan(
    lanes: Lanes, pick: Pick, op: Op, maps: Array, start: Array, corner: list[Array], shifts: list[Array]
) -> BoxTransfer:
    first, is_store = maps[0], lanes.step.effects.issues == "bulk"
    element, mode = TYPES[element_name(first)], int(first["swizzle_mode"])
    size, span, interleave = element.size, SWIZZLES[mode], INTERLEAVES[first["interleave_layout"]]
    limits, strides = counts(maps, "global_dim").T[..., None, None], maps["global_stride"].T[..., None, None]
    steps, extents = counts(first, "element_stride").tolist(), counts(first, "box_dim")[: op.rank].tolist()
    axes = list(map(Axis, corner[: op.rank], limits, (interleave or size, *strides), steps))
    is_padded = first["elemtype"] == PADDED_B4_CODE
    if first["elemtype"] >= B4_CODE:  # from here on, its elements are bytes
        unit = _PADDED_ROW if is_padded else 2 * CHUNK
        lanes.fault(Kind.MISALIGNED, corner[0] % unit != 0, f"this box must start at a multiple of {unit} elements")
        axes[0], extents[0] = Axis(corner[0] // 2, limits[0] // 2, 1, 1), extents[0] // 2
    if op.gathers:
        axes[1], extents[1] = replace(axes[1], step=1), GATHERED_ROWS
    if interleave:
        # What the map counts are slices of channels, which lie inside its innermost dimension. A copy takes one slice
        # of each pixel, whatever the box says of channels, and does not pad rows to the swizzle's span.
        axes, span = [Axis(0, interleave // size, size, 1), *axes], 0
        extents = [interleave // size, *([extents[1]] if op.is_im2col else [*extents[:-2], 1, extents[-1]])]
    extents, steps = (extents[:2], [1, 1]) if op.is_im2col else (extents, [1, *(axis.step for axis in axes[1:])])

    too_large = np.prod(np.divide(extents, steps)) * size > lanes.batch.shared.size
    lanes.fault(Kind.OUT_OF_BOUNDS, bool(too_large), f"a box of {tuple(extents[::-1])} is larger than shared memory")
    askew = (axes[0].origin * size % CHUNK != 0) | (extents[0] * size % CHUNK != 0)
    lanes.fault(Kind.MISALIGNED, askew, "a box's innermost coordinate and extent must be multiples of 16 bytes")
    spread = 2 if is_padded else 1  # the bytes of shared memory for each of the tensor's
    too_wide = 0 < span < extents[0] * size * spread
    lanes.fault(Kind.INVALID_OPERAND, too_wide, f"a box with a {span}-byte swizzle cannot have longer rows")
    piece = size if np.any(axes[0].limit * size % CHUNK) else CHUNK // spread
    places, offsets = _box(tuple(extents), tuple(steps), size, piece, span // spread)
    if op.is_im2col:
        coordinates = [axes[0].origin + places[0], *_pixels(lanes, first, axes[1:], places[1], shifts, is_store)]
    elif op.gathers:
        coordinates = [axes[0].origin + places[0], np.choose(places[1], corner[1:])]
    else:
        coordinates = [axis.origin + place for axis, place in zip(axes, places, strict=True)]

    address = sum(
        (x * axis.stride for x, axis in zip(coordinates, axes, strict=True)), maps["global_address"][:, None, None]
    )
    within = [(x >= 0) & (x < axis.limit) for x, axis in zip(coordinates, axes, strict=True)]
    if is_store and piece < CHUNK:
        # A store does not stop at the end of a row, but at the end of that row's last 16 bytes.
        tail = coordinates[0] * size // CHUNK * CHUNK < axes[0].limit * size
        within[0] = within[0] | tail & lanes.machine.grid.holds(address)
    word = element.carrier if op.operation or piece == size or first["is_tf32"] else _LONG
    swizzle = _ATOM_SWIZZLES.get(int(first["swizzle_atomicity"]), Swizzle.mode(mode, 1))
    if lanes.observer and mode and (skew := int((start % swizzle.period).max())):
        text = f"the box starts {skew} bytes past a multiple of {swizzle.period}, and the swizzle acts on"
        lanes.observer.advise(
            lanes, "swizzle-base", f"{text} the address, not on the offset in the tile: align the tile"
        )
    swizzled = swizzle(start + offsets * spread)
    return BoxTransfer(
        lanes, pick, first, word, piece // word.itemsize, swizzled, address, reduce(np.logical_and, within)
    )


def _pixels(
    lanes: Lanes, fields: np.void, axes: list[Axis], pixel: Array, shifts: list[Array], is_store: bool
) -> list[Array]:
    """The coordinates of an im2col copy's pixels along `axes`, which are W, H and D, any slices of channels, and N.

    The pixels are counted as by an odometer. A dimension that passes the bounding box's upper corner starts again from
    its lower one, and the next takes a step. The instruction's offsets then shift them all.
    """
    rank = int(fields["rank"]) + 1
    lower, upper = (fields[name][: rank - 2].tolist() for name in ("lower_corner", "upper_corner"))
    leaves = is_store and (min(lower) < 0 or max(upper) > 0)
    lanes.fault(Kind.INVALID_OPERAND, leaves, "the bounding box of an im2col store must lie inside the tensor")
    found, taken = [], pixel
    for axis, low, high, shift in zip(axes, lower, upper, shifts or [np.zeros(1, int)] * rank, strict=False):
        end = axis.limit + high
        outside = (axis.origin < low) | (axis.origin >= end)
        lanes.fault(Kind.INVALID_OPERAND, outside, "an im2col copy must start inside its map's bounding box")
        most = (1 << CORNER_BITS[rank]) - 1  # a card packs them into one word, where more would spill into the next
        lanes.fault(Kind.INVALID_OPERAND, shift > most, f"an im2col offset of a .{rank}d copy is at most {most}")
        past = taken + (axis.origin - end) // axis.step  # steps since the first time round
        rounds, rest = np.divmod(past, -((low - end) // axis.step))
        place = np.where(past < 0, axis.origin + taken * axis.step, low + rest * axis.step)
        found.append(place + shift)
        taken = np.where(past < 0, 0, rounds + 1)
    *slices, images = axes[rank - 2 :]
    return [*found, *(axis.origin + np.zeros_like(pixel) for axis in slices), images.origin + taken * images.step]
