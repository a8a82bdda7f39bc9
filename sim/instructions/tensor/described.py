"""How compiled code, which runs a warp at a time, reads the operands that a wgmma's descriptors name."""

from __future__ import annotations

from functools import partial

import numpy as np

from lanewise.sim.llvm.code import WORD, Code, Variable
from lanewise.sim.llvm.values import Value
from lanewise.sim.native import matrices as native
from lanewise.sim.native.accesses import LANES, Reach
from lanewise.sim.native.context import DESCRIPTORS, SITES
from lanewise.sim.native.lanes import NativeLanes
from lanewise.sim.numerics.tensor.kernel import ATOM_BYTES
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.fragments import WARPGROUP_WARPS
from lanewise.specs.layouts.swizzle import CHUNK_BYTES

from .descriptors import MODES, fields_of, row_address

DEPTH = 2  # atoms along K, in a dense product


def rank_of(lanes: NativeLanes) -> Value:
    """The warp's place in its warpgroup, which must be whole."""
    warp, x, y, z = (lanes.special(name).pick([0]) for name in ("%warpid", "%ntid.x", "%ntid.y", "%ntid.z"))
    lanes.hand_back((warp | WARPGROUP_WARPS - 1) * WARP_SIZE >= x * y * z)
    return (warp & WARPGROUP_WARPS - 1).astype(WORD)


def read_operand(
    lanes: NativeLanes, rank: Value, descriptors: Value, to: int, first: Value | int, blocks: int, transposed: bool
) -> None:
    """Puts some atoms along M or N, from `first` on, at the offset `to` in the context.

    The warps of a warpgroup come one after another, and each compares its descriptor with that of the first.
    """
    code, context, descriptor = lanes.code, lanes.context, descriptors.pick([0]).view(WORD)
    leader = context + (DESCRIPTORS - SITES + lanes.site())
    wanted = np.where(rank == 0, descriptor, code.load(leader))
    lanes.hand_back(descriptors.view(WORD) != wanted)
    code.store(leader, descriptor)
    body = partial(_read, Reach(lanes.step.op.arch, "shared", False, CHUNK_BYTES), blocks, transposed)
    lanes.hand_back(code.call(f"described.{blocks}.{int(transposed)}", body, context, descriptor, to, first) == 0)


def _read(
    reach: Reach, blocks: int, transposed: bool, code: Code, context: Value, descriptor: Value, to: Value, first: Value
) -> None:
    count, fields = DEPTH * blocks, [field.astype(np.int32) for field in fields_of(descriptor)]
    with code.counting(0, count, native.AT_ONCE) as start:
        # Past the last atom it is read again, into room that the workspace has.
        atom = np.minimum(start.astype(np.int32) + (LANES // native.ROWS).astype(np.int32), count - 1)
        k = (atom >= blocks).astype(np.int32)
        place = k, atom - k * blocks + first.astype(np.int32), (LANES % native.ROWS).astype(np.int32)
        addresses = Variable(atom)
        for bits, mode in enumerate(MODES):
            with code.when(descriptor >> 62 & 3 == bits):
                addresses.set(row_address(fields, mode, *place, transposed))
        target = context + to + start * ATOM_BYTES
        is_good = native.read_rows(context, reach, addresses.get().astype(WORD), target, native.AT_ONCE, transposed)
        with code.when(~is_good):
            code.leave(0)
    code.end(1)
