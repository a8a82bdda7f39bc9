"""Tiled copies by the tensor memory accelerator (TMA), and tensor maps built in the kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.launches.tensor_map import SWIZZLES
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import EVERY_LANE, LANE, Lanes
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.engine.tensor_maps import DESCRIPTOR, ELEMENTS, FLUSHING_ELEMENTS
from lanewise.sim.isa.effects import Access, Effects
from lanewise.sim.isa.table import Illegal, Op, derives, effect, pure
from lanewise.sim.numerics.formats import F32, encode, flush
from lanewise.specs.errors import UnsupportedError
from lanewise.specs.layouts.layout import Swizzle
from lanewise.specs.types import TYPES, ElementType

from . import atomic
from .async_copy import CHUNK, MULTICAST, SIGNAL, deliver, delivery, receivers, signal_bytes
from .evidence import isa_defined
from .load_store import HINT, SCOPES
from .mbarrier import mbarrier_at
from .warp import warp_sync

_LONG = np.dtype(np.uint64)
_NAN_FILL = 0x7FF7  # repeated, it is a NaN in every float format
_TF32_BITS = 0xFFFFE000
BOX_ALIGNMENT = 128
_READS_MAP = Access("tensor", "read", None, DESCRIPTOR.itemsize, 64, proxy="tensormap")
_SHAPE_FIELDS = ["box_dim", "element_stride", "rank", "elemtype", "interleave_layout", "swizzle_mode", "fill_mode"]
Pick = Callable[[Array], Array]


@dataclass(frozen=True)
class BoxTransfer:
    """One box for each CTA of `lanes`, cut into pieces of `count` words. Arrays are (CTAs, 1, pieces)."""

    lanes: Lanes
    pick: Pick
    code: int  # the map's element type
    fills_nan: bool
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
        return TYPES[ELEMENTS[self.code]]


@lru_cache(maxsize=64)
def _box(extents: tuple[int, ...], steps: tuple[int, ...], size: int, piece: int, span: int) -> tuple[Array, Array]:
    """Each piece's coordinates in the box, innermost first, and its offset in shared memory before the swizzle."""
    axes = [np.arange(0, extent, step) for extent, step in zip(extents, (piece // size, *steps[1:]), strict=True)]
    places = np.stack(np.meshgrid(*axes[::-1], indexing="ij")[::-1]).reshape(len(axes), 1, 1, -1)
    row, column = np.divmod(np.arange(places.shape[-1]), len(axes[0]))
    return places, row * max(extents[0] * size, span) + column * piece


def _transfers(lanes: Lanes, op: Op, tensor: Pointer, shared: Pointer) -> Iterator[BoxTransfer]:
    rank = int(op.dimensions[0])
    lanes.fault(Kind.INVALID_OPERAND, len(tensor.coordinates) != rank, f"a .{rank}d copy takes {rank} coordinates")
    lanes.fault(
        Kind.MISALIGNED,
        shared.value % BOX_ALIGNMENT != 0,
        f"a box in shared memory must start at a multiple of {BOX_ALIGNMENT}",
    )
    for one, pick in lanes.one_by_one():
        words = one.load(
            pick(tensor.value), _LONG, DESCRIPTOR.itemsize // 8, role="tensor", alignment=_READS_MAP.alignment
        )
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
            yield _plan(part, narrow, op, maps[alike], narrow(shared.value), [narrow(c) for c in tensor.coordinates])


def _plan(lanes: Lanes, pick: Pick, op: Op, maps: Array, start: Array, corner: list[Array]) -> BoxTransfer:
    first, rank = maps[0], len(corner)
    code, mode = int(first["elemtype"]), int(first["swizzle_mode"])
    extents, steps = (tuple(first[field][:rank].tolist()) for field in ("box_dim", "element_stride"))
    known = code < len(ELEMENTS) and mode < len(SWIZZLES) and 0 < min(extents + steps) <= max(extents) <= 256
    lanes.fault(Kind.INVALID_OPERAND, not known or first["rank"] + 1 != rank, f"this is no tensor map of rank {rank}")
    if first["interleave_layout"]:
        raise UnsupportedError(f"interleaved tensor maps are not modelled\n  at {lanes.place}")
    element = TYPES[ELEMENTS[code]]
    size = element.size
    too_large = np.prod(np.divide(extents, (1, *steps[1:]))) * size > lanes.batch.shared.size
    lanes.fault(Kind.OUT_OF_BOUNDS, bool(too_large), f"a box of {extents[::-1]} is larger than shared memory")
    askew = (corner[0] * size % CHUNK != 0) | (extents[0] * size % CHUNK != 0)
    lanes.fault(Kind.MISALIGNED, askew, "a box's innermost coordinate and extent must be multiples of 16 bytes")

    limits = maps["global_dim"].astype(np.int64).T[..., None, None]
    strides = (size, *maps["global_stride"].T[..., None, None])
    piece = size if (limits[0] * size % CHUNK).any() else CHUNK
    places, offsets = _box(extents, steps, size, piece, SWIZZLES[mode])
    address, inside = maps["global_address"][:, None, None], np.ones((1, 1, 1), bool)
    for origin, place, limit, stride in zip(corner, places, limits, strides, strict=False):
        address = address + (origin + place) * stride
        inside = inside & (origin + place >= 0) & (origin + place < limit)
    if lanes.step.effects.issues == "bulk" and piece < CHUNK:
        # A store does not stop at the end of a row, but at the end of that row's last 16 bytes.
        rows = [(o + p >= 0) & (o + p < limit) for o, p, limit in zip(corner[1:], places[1:], limits[1:], strict=False)]
        tail = reduce(np.logical_and, rows, (corner[0] + places[0]) * size // CHUNK * CHUNK < limits[0] * size)
        inside = inside | tail & lanes.machine.grid.holds(address)
    word = element.carrier if op.operation or piece < CHUNK or element.name == "tf32" else _LONG
    if lanes.observer and mode and (skew := int((start % (8 * SWIZZLES[mode])).max())):
        text = f"the box starts {skew} bytes past a multiple of {8 * SWIZZLES[mode]}, and the swizzle acts on"
        lanes.observer.advise(
            lanes, "swizzle-base", f"{text} the address, not on the offset in the tile: align the tile"
        )
    swizzled = Swizzle.mode(mode, 1)(start + offsets)
    return BoxTransfer(
        lanes, pick, code, bool(first["fill_mode"]), word, piece // word.itemsize, swizzled, address, inside
    )


def _converted(words: Array, box: BoxTransfer) -> Array:
    """What a load makes of the tensor's elements."""
    if box.element.name == "tf32":
        values = words.view(np.float32)
        values = flush(values, F32) if box.code in FLUSHING_ELEMENTS else values
        words = encode(values.astype(np.float64), box.element).view(words.dtype) & _TF32_BITS
    if box.fills_nan:
        words = np.where(box.inside, words, np.full(4, _NAN_FILL, np.uint16).view(words.dtype)[0])
    return words


def _loads(op: Op) -> Effects:
    box = Access("to", "write", op.to, None, BOX_ALIGNMENT, "mbarrier", "async")
    tensor = Access(None, "read", "global", queue="mbarrier", proxy="async")
    return Effects((box, tensor, _READS_MAP, mbarrier_at("signal", op.to)))


def _stores(op: Op) -> Effects:
    box = Access("source", "read", "shared::cta", None, BOX_ALIGNMENT, "bulk", "async")
    return Effects((box, Access(None, delivery(op), "global", queue="bulk", proxy="async"), _READS_MAP))


_TILED: dict[str, Any] = {"dimensions": "1d 2d 3d 4d 5d", "hint": HINT, "requires": "sm_90"}


@effect(
    f"cp.async.bulk.tensor.dimensions.to.global{{.tile}}.{SIGNAL}{{.multicast}}{{.hint}}",
    "[to], [tensor], [signal], ranks:b16?multicast, policy:b64?hint",
    evidence=isa_defined,
    to="shared::cta shared::cluster",
    multicast=MULTICAST,
    effects=_loads,
    **_TILED,
)
def load(lanes: Lanes, op: Op, to: Pointer, tensor: Pointer, signal: Pointer, ranks: Array | None, _: object) -> None:
    for box in _transfers(lanes, op, tensor, to):
        words = _converted(box.lanes.load(box.address, box.word, box.count, where=box.inside, per_warp=True), box)
        named = None if ranks is None else box.pick(ranks)
        for part, places, barrier in receivers(box.lanes, box.shared, box.pick(signal.value), named):
            part.store(places, words, per_warp=True)
            signal_bytes(part, barrier, box.size)


@effect(
    "cp.async.bulk.tensor.dimensions.global.shared::cta{.tile}.bulk_group{.hint}",
    "[tensor], [source], policy:b64?hint",
    evidence=isa_defined,
    effects=_stores,
    **_TILED,
)
@effect(
    "cp.reduce.async.bulk.tensor.dimensions.global.shared::cta.operation{.tile}.bulk_group{.hint}",
    "[tensor], [source], policy:b64?hint",
    evidence=isa_defined,
    operation=atomic.REDUCTIONS,
    effects=_stores,
    **_TILED,
)
def store(lanes: Lanes, op: Op, tensor: Pointer, source: Pointer, _: object) -> None:
    for corner in tensor.coordinates:
        lanes.fault(Kind.INVALID_OPERAND, corner < 0, "a box that is stored cannot start at a negative coordinate")
    for box in _transfers(lanes, op, tensor, source):
        how: dict[str, Any] = {"per_warp": True, "where": box.inside}
        words = box.lanes.load(box.shared, box.word, box.count, **how)
        element = F32 if box.element.name == "tf32" else box.element
        if op.operation:
            name = f"b{element.bits}" if op.operation in ("and", "or", "xor") else element.name
            unfit = name not in atomic.TYPES_OF[op.operation].split()
            box.lanes.fault(Kind.INVALID_OPERAND, unfit, f"a tensor of {box.element} cannot take .{op.operation}")
            words = words.view(element.carrier)
        deliver(box.lanes, op, element, box.address, words, **how)


@pure("cp.async.bulk.prefetch.tensor.dimensions.L2.global{.tile}{.hint}", "[tensor], policy:b64?hint", **_TILED)
def prefetch(op: Op, *operands: object) -> None:
    pass


@derives("field_type", "field_offset", "is_array")
def _field(op: Op) -> None:
    op.field_type, op.field_offset = DESCRIPTOR.fields[op.field]  # type: ignore[index, misc]
    op.is_array = bool(op.field_type.shape)
    if op.type.bits != (64 if op.field in ("global_address", "global_stride") else 32):
        raise Illegal("an address or a stride is .b64, and any other field .b32")


@effect(
    "tensormap.replace.tile.field{.space}.b1024.type",
    "[a], #dimension?is_array, value",
    evidence=isa_defined,
    field=" ".join(DESCRIPTOR.names or ()),
    space="global shared::cta",
    type="b32 b64",
    legal=_field,
    requires="sm_90a",
    effects=lambda op: Effects((Access("a", "write", op.space, DESCRIPTOR.itemsize),)),
)
def replace(lanes: Lanes, op: Op, a: Pointer, dimension: int | None, value: Array) -> None:
    lanes.fault(Kind.INVALID_OPERAND, not 0 <= (dimension or 0) < 5, "a tensor map has dimensions 0 to 4")
    word = op.field_type.base
    lanes.store(a.value + op.field_offset + (dimension or 0) * word.itemsize, [value.astype(word)])


@effect(
    "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.scope.sync.aligned",
    "[to], [source], #size",
    evidence=isa_defined,
    scope=SCOPES,
    sync="warp",
    requires="sm_90",
    effects=Effects(
        (
            Access("to", "write", "global", DESCRIPTOR.itemsize),
            Access("source", "read", "shared::cta", DESCRIPTOR.itemsize),
        )
    ),
)
def publish(lanes: Lanes, op: Op, to: Pointer, source: Pointer, size: int) -> None:
    """The warp copies the map, a word for each lane."""
    warp_sync(lanes, op, EVERY_LANE)
    word = lanes.load(source.value + 4 * LANE, np.dtype(np.uint32))
    lanes.store(to.value + 4 * LANE, word)
    warp_sync(lanes, op, EVERY_LANE)
