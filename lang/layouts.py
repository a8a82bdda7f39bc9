"""The layouts that users give to buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.layouts.layout import Layout, Swizzle, Triple

from .values.dtypes import is_integer
from .values.facts import log2
from .values.scalar import is_value, known


def span(layout: Layout) -> int:
    """How many elements of storage a layout reaches."""
    reach = layout.span("m")
    if layout.swizzle:
        reach += -reach % (1 << layout.swizzle.bits + layout.swizzle.base - min(layout.swizzle.shift, 0))
    return reach


def rescaled(layout: Layout, shape: Sequence[int], old: int, new: int) -> Layout | None:
    """The layout for elements of `new` bytes in place of `old`."""
    *outer, inner = layout.merged().shard or (Triple(1, 1),)
    if (inner.stride, inner.axis) != (1, "m"):
        outer, inner = [*outer, inner], Triple(1, 1)
    start = dict(layout.offset).get("m", 0)
    amounts = [shape[-1], inner.extent, start, *(t.stride for t in (*outer, *layout.replica) if t.axis == "m")]
    swizzle = layout.swizzle
    if any(amount * old % new for amount in amounts) or (swizzle and old << swizzle.base < new):
        return None
    shard, replica = (
        [t._replace(stride=t.stride * old // new) if t.axis == "m" else t for t in triples]
        for triples in (outer, layout.replica)
    )
    swizzle = swizzle and Swizzle(swizzle.bits, swizzle.base + log2(old) - log2(new), swizzle.shift)
    offsets = dict(layout.offset) | {"m": start * old // new}
    return Layout([*shard, Triple(inner.extent * old // new, 1)], replica, offsets, swizzle)


def described(shape: Any, layout: Layout | str | None, space: str) -> tuple[tuple[int, ...], Layout]:
    """A user's shape and layout, checked against each other and against the space."""
    shape = tuple(map(known, shape)) if isinstance(shape, tuple | list) else (known(shape),)
    if not shape or not all(is_integer(extent) and extent > 0 for extent in shape):
        raise InputTypeError(
            f"a buffer's shape is positive compile-time integers, not {shape}; use lw.const parameters"
        )
    layout = (
        Layout.strided(shape) if layout is None else Layout.parse(layout, shape) if isinstance(layout, str) else layout
    )
    if not isinstance(layout, Layout):
        raise InputTypeError(f"a layout is an lw.Layout or its text, not {layout!r}")
    if layout.xor:
        raise InputError(f"{layout} has an Xor, which can be proved and drawn, but is not a buffer's layout")
    if layout.size != math.prod(shape):
        raise InputError(f"{layout} lays out {layout.size} elements, and shape {shape} has {math.prod(shape)}")
    layout = layout.mapped(known)
    if not all(is_value(amount) for amount in layout.amounts) or (space == "register" and not layout.is_static):
        raise InputTypeError(f"the strides and offsets of {layout} have to be numbers here; give them with .bind")
    if space != "register" and (set(layout.axes) - {"m"} or layout.replica):
        raise InputError(f"{layout} names threads or replicas, which only registers have; this is {space} memory")
    if layout.is_static:
        lowest = sum((t.extent - 1) * min(t.stride, 0) for t in layout.shard + layout.replica if t.axis == "m")
        if lowest + dict(layout.offset).get("m", 0) < 0:
            raise InputError(f"{layout} reaches below offset 0")
    return shape, layout
