"""Atoms in compiled code: read from shared memory, and multiplied in the context's workspace."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from lanewise.sim.llvm.code import WORD, Code
from lanewise.sim.llvm.operations import any_of, where
from lanewise.sim.llvm.values import Value, joined
from lanewise.sim.numerics.tensor.core import TensorCore
from lanewise.sim.numerics.tensor.kernel import ATOM_BYTES, multiply_warp_address, scratch_bytes
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.banks import ROW_BYTES
from lanewise.specs.fragments import matrix_fragment

from .accesses import LANES, Reach
from .context import ADDRESSES, CONTEXT_BYTES, WORD_BYTES, WORKSPACE
from .lanes import NativeLanes

ROWS = ATOM_BYTES // ROW_BYTES
AT_ONCE = WARP_SIZE // ROWS  # the atoms that a warp's addresses reach
MOST_A, MOST_B, MOST_C = 16, 64, 128  # atoms

# Offsets in the context.
A = WORKSPACE
B = A + MOST_A * ATOM_BYTES
C = B + MOST_B * ATOM_BYTES
_SCRATCH = C + MOST_C * ATOM_BYTES


def read_rows(context: Value, reach: Reach, addresses: Value, to: Value, count: int, trans: bool) -> Value:
    """Puts up to `AT_ONCE` atoms at `to`, from the rows that the first lanes name. Says whether those are good."""
    context.code.store(context + ADDRESSES, addresses.spread(WARP_SIZE))
    name = f"rows.{reach.space.replace(':', '')}.{count}.{int(trans)}"
    return context.code.call(name, partial(_read_rows, reach, count, trans), context, to) != 0


def _read_rows(reach: Reach, count: int, trans: bool, code: Code, context: Value, to: Value) -> None:
    nothing = code.value(0, WORD)
    hosts, fits = reach.in_fixed(context, nothing, nothing, code.load(context + ADDRESSES, WORD, WARP_SIZE))
    with code.when(any_of(~fits & (ROWS * count > LANES)), likely=False):
        code.leave(0)
    code.store(context + ADDRESSES, hosts)
    with code.counting(0, count) as atom:
        listed = context + ADDRESSES + atom * (ROWS * WORD_BYTES)
        rows = joined([code.load(code.load(listed + WORD_BYTES * row), np.uint16, ROWS) for row in range(ROWS)])
        code.store(to + atom * ATOM_BYTES, rows.pick(matrix_fragment(1, trans).table.ravel()))
    code.end(1)


def atoms_at(place: Value, count: int) -> list[Value]:
    return [place.code.load(place + i * ATOM_BYTES, np.uint32, WARP_SIZE) for i in range(count)]


def put_atoms(place: Value, atoms: Sequence[Value]) -> None:
    for i, atom in enumerate(atoms):
        place.code.store(place + i * ATOM_BYTES, atom.spread(WARP_SIZE))


def put_accumulators(lanes: NativeLanes, atoms: Sequence[Value]) -> None:
    """In a chain of products they are there already."""
    assert len(atoms) <= MOST_C
    if [atom.name for atom in atoms] != lanes.accumulators:
        put_atoms(lanes.context + C, atoms)


def clear_accumulators(lanes: NativeLanes, count: int, mask: Value) -> None:
    code, first = lanes.code, lanes.context + C
    with code.when(any_of(mask)), code.counting(first, first + count * ATOM_BYTES, ATOM_BYTES) as place:
        put_atoms(place, [where(mask, 0, *atoms_at(place, 1))])


def multiply(lanes: NativeLanes, core: TensorCore, rows: int, columns: int, depth: int) -> list[Any]:
    """Adds the product of the atoms at `A` and `B` to those at `C`, and returns them."""
    code, context, count = lanes.code, lanes.context, rows * columns * core.tile_atoms
    assert rows * depth <= MOST_A and columns * depth <= MOST_B and count <= MOST_C and depth % core.step_atoms == 0
    assert _SCRATCH + scratch_bytes(rows, columns, depth) <= CONTEXT_BYTES
    fields = code.address(".".join(["arithmetic", *map(str, core.fields)]), core.fields.ctypes.data)
    places = (context + offset for offset in (A, B, C, C, _SCRATCH))
    code.call_at(code.address("multiply_warp", multiply_warp_address()), fields, *places, rows, columns, depth)
    results = atoms_at(context + C, count)
    lanes.accumulators = [atom.name for atom in results]
    return results
