"""Where a TMA copy puts a box in shared memory: `tma(f16, box=(64,64), swizzle=128)`."""

from __future__ import annotations

import math
import re

from lanewise.specs.errors import InputError
from lanewise.specs.layouts.layout import Layout, Swizzle
from lanewise.specs.layouts.reading import Reading, Shape, by
from lanewise.specs.layouts.swizzle import CHUNK_BYTES
from lanewise.specs.types import ElementType, element_type

_TEXT = re.compile(r"tma\((\w+),box=[(\[]((?:\d{1,9},)*\d{1,9}),?[)\]](?:,swizzle=(\d{1,9}))?\)")
_SPANS = (0, 32, 64, 128)
MAX_RANK, MAX_BOX = 5, 256
BOX_ALIGNMENT = 128  # bytes; a box starts at a multiple of this, and the swizzle's pattern has a step for each


def recognises(text: str) -> bool:
    return bool(re.match(r"tma\s*\(", text))


def read(text: str, shape: Shape | None) -> Reading:
    if not (found := _TEXT.fullmatch("".join(text.split()))):
        raise InputError("write it like tma(f16, box=(64,64), swizzle=128)")
    box = tuple(map(int, found[2].split(",")))
    if len(box) > MAX_RANK or max(box) > MAX_BOX:
        raise InputError(f"a box has at most {MAX_RANK} extents of at most {MAX_BOX}; for several, give a shape")
    return boxes(element_type(found[1]), box, int(found[3] or 0), shape)


def boxes(element: ElementType, box: Shape, span: int, shape: Shape | None) -> Reading:
    """A larger shape is filled with boxes, one after another: first along the outermost dimension."""
    shape, width = shape or box, box[-1] * element.size
    if span not in _SPANS or not all(box):
        raise InputError("a box has extents from 1 on, and a swizzle of 0, 32, 64 or 128 bytes")
    if not width or width % CHUNK_BYTES or width > (span or width):
        raise InputError(
            f"a box's rows are a multiple of {CHUNK_BYTES} bytes and no wider than its swizzle, not {width}"
        )
    if len(shape) != len(box) or any(extent % side for extent, side in zip(shape, box, strict=True)):
        raise InputError(f"boxes of {by(box)} do not fill the shape {by(shape)}")
    spaced = (*box[:-1], max(width, span) // element.size)  # short rows are as far apart as the swizzle is wide
    if shape != box and math.prod(spaced) * element.size % BOX_ALIGNMENT:
        raise InputError(f"a second box would not start at a multiple of {BOX_ALIGNMENT} bytes")
    shard, stride = [], math.prod(spaced)
    for extent, side, inner in zip(shape, box, Layout.strided(spaced).shard, strict=True):
        shard += [(extent // side, stride), (side, inner.stride)]
        stride *= extent // side
    layout = Layout(shard, swizzle=Swizzle.mode(_SPANS.index(span), element.size)).merged()
    note = f"the swizzle acts on addresses, so offsets count from a multiple of {8 * span} bytes"
    return Reading(layout, shape, True, element.bits, True, (note,) * bool(span))
