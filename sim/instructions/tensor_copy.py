"""Copies by the tensor memory accelerator (TMA), and tensor maps built in the kernel."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.launches.tensor_map import CORNER_BITS
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import EVERY_LANE, LANE, Lanes
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.engine.tensor_maps import COUNTS, DESCRIPTOR, REPLACEABLE, TF32_CODES
from lanewise.sim.isa.effects import Access, Effects
from lanewise.sim.isa.table import Illegal, Op, derives, effect, pure
from lanewise.sim.numerics.formats import encode
from lanewise.specs.architectures import BLACKWELL, FROM_HOPPER
from lanewise.specs.evidence import Evidence
from lanewise.specs.types import TYPES

from . import atomic
from .async_copy import MULTICAST, SIGNAL, deliver, delivery, receivers, signal_bytes
from .evidence import isa_defined
from .load_store import HINT, SCOPES
from .mbarrier import mbarrier_at
from .tensor_boxes import BOX_ALIGNMENT, GATHERED_ROWS, MAP_ALIGNMENT, BoxTransfer, transfers
from .warp import warp_sync

_NAN_FILL = 0x7FF7  # repeated, it is a NaN in every float format
_TF32_BITS = 0xFFFFE000
_TF32_FLAG = DESCRIPTOR.fields["is_tf32"][1]  # type: ignore[index]
_READS_MAP = Access("tensor", "read", None, DESCRIPTOR.itemsize, MAP_ALIGNMENT, proxy="tensormap")
REDUCED_TYPES = atomic.TYPES_OF | dict.fromkeys(("and", "or", "xor"), "u32 s32 u64")  # a card traps on any other


def _converted(words: Array, box: BoxTransfer) -> Array:
    """What a load makes of the tensor's elements. It flushes nothing, even from a map that is .ftz."""
    if box.fields["is_tf32"]:
        words = encode(words.view(np.float32).astype(np.float64), TYPES["tf32"]).view(np.uint32) & _TF32_BITS
    if box.fields["fill_mode"]:
        words = np.where(box.inside, words, np.full(4, _NAN_FILL, np.uint16).view(words.dtype)[0])
    return words


@derives("rank", "is_im2col", "offset_count", "gathers", "coordinate_count")
def _mode(op: Op) -> None:
    op.rank, op.is_im2col = int(op.dimensions[0]), (op.mode or "").startswith("im2col")
    op.gathers = (op.mode or "").startswith("tile::")  # or scatters: a column, and then four rows
    op.coordinate_count = 1 + GATHERED_ROWS if op.gathers else op.rank
    if op.gathers and op.rank != 2:
        raise Illegal(f".{op.mode} needs 2 dimensions")
    op.offset_count = op.rank - 2 if op.is_im2col else 0
    if op.is_im2col and op.rank not in CORNER_BITS:
        raise Illegal("im2col needs 3 to 5 dimensions")


def _gate(op: Op) -> str:
    if op.cta_group:
        return "sm_100f"
    if not op.gathers:
        return "sm_90"
    return "sm_100" if op.to == "shared::cta" else "sm_100f"


def _loads(op: Op) -> Effects:
    box = Access("to", "write", op.to, None, BOX_ALIGNMENT, "mbarrier", "async")
    tensor = Access(None, "read", "global", queue="mbarrier", proxy="async")
    return Effects((box, tensor, _READS_MAP, mbarrier_at("signal", op.to)))


def _stores(op: Op) -> Effects:
    box = Access("source", "read", "shared::cta", None, BOX_ALIGNMENT, "bulk", "async")
    return Effects((box, Access(None, delivery(op), "global", queue="bulk", proxy="async"), _READS_MAP))


_COPY: dict[str, Any] = {
    "dimensions": "1d 2d 3d 4d 5d",
    "hint": HINT,
    "legal": _mode,
    "requires": _gate,
    "evidence": isa_defined,
}
_OFFSETS = "offsets:b16*offset_count?is_im2col"


@effect(
    f"cp.async.bulk.tensor.dimensions.to.global{{.mode}}.{SIGNAL}{{.multicast}}{{.cta_group}}{{.hint}}",
    f"[to], [tensor], [signal], {_OFFSETS}, ranks:b16?multicast, policy:b64?hint",
    to="shared::cta shared::cluster",
    mode="tile im2col tile::gather4",
    multicast=MULTICAST,
    cta_group="cta_group::1 cta_group::2",
    effects=_loads,
    **_COPY,
)
def load(
    lanes: Lanes,
    op: Op,
    to: Pointer,
    tensor: Pointer,
    signal: Pointer,
    offsets: list[Array] | None,
    ranks: Array | None,
    _: object,
) -> None:
    for box in transfers(lanes, op, tensor, to, offsets or ()):
        words = _converted(box.lanes.load(box.address, box.word, box.count, where=box.inside, per_warp=True), box)
        named = None if ranks is None else box.pick(ranks)
        for part, places, barrier in receivers(box.lanes, box.shared, box.pick(signal.value), named):
            part.store(places, words, per_warp=True)
            signal_bytes(part, barrier, box.size)


@effect(
    "cp.async.bulk.tensor.dimensions.global.shared::cta{.mode}.bulk_group{.hint}",
    "[tensor], [source], policy:b64?hint",
    mode="tile im2col_no_offs tile::scatter4",
    effects=_stores,
    **_COPY,
)
@effect(
    "cp.reduce.async.bulk.tensor.dimensions.global.shared::cta.operation{.mode}.bulk_group{.hint}",
    "[tensor], [source], policy:b64?hint",
    operation=atomic.REDUCTIONS,
    mode="tile im2col_no_offs",
    effects=_stores,
    **_COPY,
)
def store(lanes: Lanes, op: Op, tensor: Pointer, source: Pointer, _: object) -> None:
    for corner in tensor.coordinates:
        lanes.fault(Kind.INVALID_OPERAND, corner < 0, "a box that is stored cannot start at a negative coordinate")
    for box in transfers(lanes, op, tensor, source):
        how: dict[str, Any] = {"per_warp": True, "where": box.inside}
        words = box.lanes.load(box.shared, box.word, box.count, **how)
        if op.operation:
            unfit = box.element.name not in REDUCED_TYPES[op.operation].split()
            box.lanes.fault(Kind.INVALID_OPERAND, unfit, f"a tensor of {box.element} cannot take .{op.operation}")
            how["ftz"] = box.ftz
        deliver(box.lanes, op, box.element, box.address, words, **how)


@pure(
    "cp.async.bulk.prefetch.tensor.dimensions.L2.global{.mode}{.hint}",
    f"[tensor], {_OFFSETS}, policy:b64?hint",
    mode="tile im2col tile::gather4",
    **_COPY | {"evidence": Evidence.PUBLISHED},
)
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
    field=" ".join((*REPLACEABLE, "swizzle_atomicity")),
    space="global shared::cta",
    type="b32 b64",
    legal=_field,
    requires=lambda op: FROM_HOPPER if op.field in REPLACEABLE else BLACKWELL,
    effects=lambda op: Effects((Access("a", "write", op.space, DESCRIPTOR.itemsize),)),
)
def replace(lanes: Lanes, op: Op, a: Pointer, dimension: int | None, value: Array) -> None:
    lanes.fault(Kind.INVALID_OPERAND, not 0 <= (dimension or 0) < 5, "a tensor map has dimensions 0 to 4")
    word = op.field_type.base
    if op.field in COUNTS:
        value = value - 1
    elif op.field == "elemtype" and (code := int(value.max())) in TF32_CODES:  # no other type clears the flag again
        lanes.store(a.value + _TF32_FLAG, [np.ones((1, 1, 1), np.uint8)])
        value = np.full((1, 1, 1), TF32_CODES[code])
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
        ),
        fence="tensormap",
    ),
)
def publish(lanes: Lanes, op: Op, to: Pointer, source: Pointer, size: int) -> None:
    """The warp copies the map, a word for each lane."""
    warp_sync(lanes, op, EVERY_LANE)
    word = lanes.load(source.value + 4 * LANE, np.dtype(np.uint32))
    lanes.store(to.value + 4 * LANE, word)
    warp_sync(lanes, op, EVERY_LANE)
