"""The layouts of a question, in any notation, and the shape that they share."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from lanewise.ptx.launches.tensor_map import TensorMap
from lanewise.specs.errors import InputError
from lanewise.specs.layouts import text
from lanewise.specs.layouts.foreign.tma import boxes
from lanewise.specs.layouts.layout import Layout
from lanewise.specs.layouts.reading import NeedsShape, Reading, Shape, by
from lanewise.specs.layouts.triples import as_shape
from lanewise.specs.types import ElementType, element_type

Described = Layout | TensorMap | str

_DSL_SWIZZLE = re.compile(r"\s*(S<\d,4,3>) o 0 o ")


def box_taken(tensor_map: TensorMap) -> Shape:
    """The extents of what a copy moves. The innermost element stride is ignored, and im2col's box counts pixels."""
    steps = (1, 1) if tensor_map.im2col else (*tensor_map.element_strides[:-1], 1)
    return tuple(-(-extent // step) for extent, step in zip(tensor_map.box, steps, strict=True))


def read_one(layout: Described, shape: Sequence[int] | None = None) -> Reading:
    """With the shape by which its elements are named: by default the text's own, or its top-level extents."""
    extents = None if shape is None else as_shape(shape)
    if isinstance(layout, Layout):
        reading = Reading(layout, tuple(triple.extent for triple in layout.shard))
    elif isinstance(layout, TensorMap):
        if layout.interleave:
            raise InputError("the box of an interleaved tensor map is not read as a layout")
        reading = boxes(layout.element, box_taken(layout), layout.swizzle, extents)
    else:
        reading = text.read(layout, extents)
    if extents is None:
        return reading
    if math.prod(extents) != reading.layout.size:
        size = reading.layout.size
        raise InputError(f"{reading.layout} lays out {size} elements, and shape {extents} has {math.prod(extents)}")
    return replace(reading, shape=extents)


def read_two(first: Described, second: Described, shape: Sequence[int] | None) -> tuple[Reading, Reading]:
    """Without a shape, one that is only a pattern takes the other's. They may differ in size."""
    if shape is not None:
        one = read_one(first, shape)
        with contextlib.suppress(NeedsShape):
            two = read_one(second)
            if one.layout.size % two.layout.size or (two.layout.size < one.layout.size and not _repeats(second, shape)):
                return one, two
        return one, read_one(second, shape)
    try:
        one = read_one(first)
    except NeedsShape as error:
        two = read_one(second)
        return _like(first, two, error), two
    try:
        return one, read_one(second)
    except NeedsShape as error:
        return one, _like(second, one, error)


def _repeats(layout: Described, shape: Sequence[int]) -> bool:
    """Whether it is a tile that fills a larger shape."""
    with contextlib.suppress(InputError):
        return read_one(layout, shape) is not None
    return False


def _like(layout: Described, other: Reading, error: NeedsShape) -> Reading:
    """The modes of a layout of registers, or of a tiled one, are digits and no shape."""
    if not other.is_shaped and (other.layout.has_threads or len(other.shape) > 2):
        raise error
    reading = read_one(layout, other.shape)
    return replace(
        reading, notes=(f"the tile is taken to be {by(other.shape)}, as the other layout is", *reading.notes)
    )


def common_shape(one: Reading, two: Reading) -> Shape | None:
    """The shape that either insists on. Row-major indices of two different shapes are not the same elements."""
    for fixed, other in ((one, two), (two, one)):
        # The modes of a layout of memory are its dimensions, where there are as many.
        is_tile = other.is_shaped or (not other.layout.has_threads and len(other.shape) == len(fixed.shape))
        insists = fixed.is_shaped or (fixed.is_cute and other.is_cute and not other.is_shaped)
        if insists and is_tile and other.shape != fixed.shape and other.layout.size == fixed.layout.size:
            cure = "; put `transpose of` before one of them" * (other.shape == fixed.shape[::-1])
            raise InputError(f"one layout is of a {by(one.shape)} tile, and the other of {by(two.shape)}{cure}")
    return next((reading.shape for reading in (one, two) if reading.is_shaped), None)


def caveats(one: Reading, two: Reading) -> list[str]:
    """What a comparison of their row-major indices, with offsets in elements, does not say."""
    if not (one.layout.has_threads or two.layout.has_threads) and one.bits and two.bits not in (None, one.bits):
        raise InputError(f"one layout is of elements of {one.bits} bits in memory, and the other of {two.bits}")
    if one.is_cute and two.is_cute and one.shape != two.shape and one.layout.size == two.layout.size:
        return ["their modes differ, so they are matched by row-major index; for CuTe's, add a pair of brackets"]
    return []


def element_of(dtype: object, *readings: Reading) -> ElementType:
    """The type that is given, or one of the width that the text states, or else f16."""
    widths = list(dict.fromkeys(reading.bits for reading in readings if reading.bits))
    if dtype is None:
        dtype = "f16" if widths in ([], [16]) else f"b{widths[0]}"
    element = element_type(dtype)
    if wrong := [bits for bits in widths if bits != element.bits]:
        raise InputError(f"a layout is for elements of {wrong[0]} bits, and {element} has {element.bits}")
    return element


def rewordings(layout: Described) -> Iterator[tuple[str, str]]:
    """What else the text of a layout may have been meant to say: the meaning, and the text that says it."""
    if not isinstance(layout, str):
        return
    yield "transposed", f"transpose of {layout}"
    if not text.is_foreign(layout):
        yield "as a thread-value layout of CuTe's, and not as offsets", f"TV: {layout}"
    for bits in (8, 16, 32, 64) if _DSL_SWIZZLE.match(layout) else ():
        yield (
            f"with its swizzle in bytes, of {bits}-bit elements",
            _DSL_SWIZZLE.sub(rf"\1 o smem_ptr[{bits}b] o ", layout),
        )
