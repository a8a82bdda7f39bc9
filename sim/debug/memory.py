"""Shared variables, tensor memory and global buffers as arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from lanewise.sim.address_map import Placed, plain_name
from lanewise.sim.engine.grid import Grid
from lanewise.sim.origins.follower import UNDEFINED, Follower
from lanewise.sim.origins.marks import opaque
from lanewise.specs import tensor_memory
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.layouts.layout import Layout
from lanewise.specs.layouts.notation import parse_layout

from .state import ClusterState
from .values import dtype_of, masked, named_dtype

_TENSOR_SHAPE = tensor_memory.LANES, tensor_memory.COLUMNS


def global_buffers(grid: Grid) -> dict[str, np.ndarray]:
    arrays = grid.launch.buffers
    copies = {
        view.name: allocation.view_of(arrays[view.name], region.current()).copy()
        for allocation, region in zip(grid.allocations, grid.staged, strict=True)
        for view in allocation.views
        if not allocation.is_scratch
    }
    return {name: copies[name] for name in arrays}


def shared_array(
    state: ClusterState,
    rank: int,
    name: str | None,
    type: Any,
    shape: int | Sequence[int] | None,
    layout: Layout | str | None,
    offset: int,
) -> np.ndarray:
    dtype, offsets = shared_places(state, name, type, shape, layout, offset)
    data, written = (array[offsets[..., None] + np.arange(dtype.itemsize)] for array in state.shared(rank))
    return masked(data.view(dtype)[..., 0], written.all(-1))


def tensor_marks(state: ClusterState, rank: int, follower: Follower) -> np.ndarray:
    """By lane, column and byte."""
    state.batch.machine.program.arch.require(tensor_memory.REQUIRES, "tensor memory")
    cells = (state.first_row + rank) * tensor_memory.CELLS + tensor_memory.block_pattern(*_TENSOR_SHAPE).offsets
    return follower.cell_marks(state.batch, cells)


def tensor_array(state: ClusterState, rank: int, follower: Follower, type: Any) -> np.ndarray:
    written = (tensor_marks(state, rank, follower) != opaque(UNDEFINED)).all(-1)
    dtype = named_dtype("b32" if type is None else type)
    if dtype.itemsize > 4 or dtype.kind == "b":
        raise InputTypeError(f"a cell of tensor memory has 32 bits, and cannot be read as {dtype}")
    values = state.batch.tensor.of_cta(state.first_row + rank).copy().view(dtype)
    return masked(values, written.repeat(4 // dtype.itemsize, 1))


def shared_places(
    state: ClusterState,
    name: str | None,
    type: Any,
    shape: int | Sequence[int] | None,
    layout: Layout | str | None,
    offset: int,
) -> tuple[np.dtype, np.ndarray]:
    """The elements' type, and the byte at which each starts in a CTA's shared memory."""
    machine = state.batch.machine
    placed = _variable(machine.program.addresses.shared, name)
    name = plain_name(placed.variable.name)
    size = machine.launch.shared_bytes if placed.is_dynamic else placed.variable.size
    if not isinstance(offset, int | np.integer) or not 0 <= offset <= size:
        raise InputError(f"the offset counts bytes of {name}, from 0 to {size}, and cannot be {offset!r}")
    dtype = dtype_of(placed.variable.type) if type is None else named_dtype(type)
    count = (size - offset) // dtype.itemsize
    places = _places(count, shape, layout, f"{name} has {count} elements of {dtype} from byte {offset}")
    return dtype, placed.address - state.batch.shared.start + offset + places * dtype.itemsize


def _variable(variables: list[Placed], name: str | None) -> Placed:
    exact = [placed for placed in variables if name in (None, placed.variable.name)]
    found = exact or [placed for placed in variables if plain_name(placed.variable.name) == name]
    if len(found) == 1:
        return found[0]
    if not variables:
        raise InputError("the kernel uses no shared variable")
    names = [placed.variable.name for placed in variables]
    plain = list(map(plain_name, names))
    listed = ", ".join(plain if len(set(plain)) == len(plain) else names)
    raise InputError(f"name one of the shared variables{'' if name is None else f', not {name!r}'}: {listed}")


def _places(count: int, shape: int | Sequence[int] | None, layout: Layout | str | None, room: str) -> np.ndarray:
    """The offset of each element of the array to be read."""
    natural: tuple[int, ...] = (count,)
    if isinstance(layout, str):
        layout, natural = parse_layout(layout)
    elif isinstance(layout, Layout):
        natural = tuple(triple.extent for triple in layout.shard)
    elif layout is not None:
        raise InputTypeError(f"a layout is a Layout or its text, not {layout!r}")
    extents = natural if shape is None else _extents(shape)
    size = math.prod(extents)
    if layout is None:
        if size > count:
            raise InputError(f"shape {extents} has {size} elements, but {room}")
        return np.arange(size).reshape(extents)
    if set(layout.axes) - {"m"}:
        raise InputError(f"{layout} spreads elements over threads; a layout of memory has only offsets")
    if size != layout.size:
        raise InputError(f"{layout} lays out {layout.size} elements, and shape {extents} has {size}")
    places = layout.holders()[1][:, 0]
    if places.min() < 0 or places.max() >= count:
        raise InputError(f"{layout} reaches from element {places.min()} to {places.max()}, but {room}")
    return places.reshape(extents)


def _extents(shape: Any) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, tuple | list) else (shape,)))
    except TypeError:
        raise InputTypeError(f"a shape is an integer or a tuple of them, not {shape!r}") from None
    if not extents or min(extents) < 1:
        raise InputError(f"the extents of a shape are at least 1, not {extents}")
    return extents
