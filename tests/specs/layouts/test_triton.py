"""Random layouts, printed by Triton and by Gluon, against Triton's own conversion to a linear layout.

Set LANEWISE_EXAMPLES=5000 for the long run.
"""

import math
import os
import random
from collections import Counter

import numpy as np
import pytest

import lanewise as lw

pytest.importorskip("triton")

from triton._C.libtriton import gluon_ir, ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.experimental.gluon import language as gl
from triton.tools import LinearLayout

EXAMPLES = int(os.environ.get("LANEWISE_EXAMPLES", "300"))


class Triton:
    def __init__(self):
        self.context = ir.context()
        ir.load_dialects(self.context)
        make_backend(GPUTarget("cuda", 90, 32)).load_dialects(self.context)
        self.builder = gluon_ir.GluonOpBuilder(self.context)
        self.builder.set_insertion_point_to_start(self.builder.new_block())

    def convert(self, layout, shape):
        """Its printed type, and the row-major index at each [thread, register] or [0, offset]."""
        builder, attribute = self.builder, layout._to_ir(self.builder)
        if not is_shared(layout):
            linear = builder.to_linear_layout(attribute, shape)
            threads, registers = (spanned(b, shape) for b in (linear.lane_bases + linear.warp_bases, linear.reg_bases))
            return str(builder.get_distributed_ty(builder.get_half_ty(), shape, attribute)), threads[
                :, None
            ] ^ registers
        # to_linear_layout aborts on shared memory, but a reshape converts in the same way.
        bits = getattr(layout, "element_bitwidth", 16)
        element = getattr(builder, f"get_int{bits}_ty")()
        kind = builder.get_shared_mem_desc_ty(element, shape, attribute, shape)
        flat = [1, math.prod(shape), 1]
        linear = builder.get_gluon_layout_from_memdesc(
            builder.create_memdesc_reshape(builder.create_local_alloc(kind), flat)
        )
        return str(kind), spanned(linear.offset_bases, flat)[None]


def is_shared(layout):
    return "Shared" in type(layout).__name__


def spanned(bases, shape):
    indices = np.zeros(1, int)
    for basis in bases:
        indices = np.concatenate([indices, indices ^ np.ravel_multi_index(basis, shape)])
    return indices


def split(rng, bits, rank):
    """Powers of two whose product is 2**bits."""
    chosen = Counter(rng.randrange(rank) for _ in range(bits))
    return [1 << chosen[dimension] for dimension in range(rank)]


def blocked(rng, shape):
    rank = len(shape)
    sizes = (split(rng, bits, rank) for bits in (rng.randrange(4), 5, rng.randrange(4)))
    return gl.BlockedLayout(*sizes, rng.sample(range(rank), rank))


def mma(rng, shape):
    warps = split(rng, rng.randrange(4), len(shape))
    if len(shape) == 2 and rng.random() < 0.5:
        return gl.NVMMADistributedLayout([3, 0], warps, [16, 8 << rng.randrange(5), 16])
    return gl.NVMMADistributedLayout([2, 0], warps, [1, 16, 8][-len(shape) :])


def dot_operand(rng, shape):
    if rng.random() < 0.3:
        return gl.DotOperandLayout(rng.randrange(2), blocked(rng, shape), 0)
    parent = mma(rng, shape)
    return gl.DotOperandLayout(rng.randrange(2) * (parent.version[0] == 2), parent, 1 << rng.randrange(4))


def unit_bases(rng, shape):
    bases = [
        [(1 << bit) * (d == e) for e in range(len(shape))]
        for d, n in enumerate(shape)
        for bit in range(n.bit_length() - 1)
    ]
    rng.shuffle(bases)
    return bases


def linear(rng, shape):
    bases = unit_bases(rng, shape)
    bases += [[0] * len(shape)] * max(rng.randrange(3), 7 - len(bases))
    rng.shuffle(bases)
    warps = rng.randrange(3)
    return gl.DistributedLinearLayout(bases[5 + warps :], bases[:5], bases[5 : 5 + warps], [], shape)


def sliced(rng, shape):
    dimension = rng.randrange(len(shape) + 1)
    kind = rng.choice((blocked, mma, dot_operand, linear, sliced) if len(shape) < 3 else (blocked, linear))
    return gl.SliceLayout(dimension, kind(rng, [*shape[:dimension], 4, *shape[dimension:]]))


def swizzled(rng, shape):
    return gl.SwizzledSharedLayout(
        *(1 << rng.randrange(n) for n in (5, 3, 5)), rng.sample(range(len(shape)), len(shape))
    )


def nvmma(rng, shape):
    span, bits, transposed = (
        rng.choice((0, 32, 64, 128)),
        rng.choice((8, 16, 32)),
        len(shape) == 2 and rng.random() < 0.5,
    )
    column, row = (0, 1) if transposed else (-1, -2)
    shape[column] = max(shape[column], 8 * max(span, 16) // bits) << rng.choice((0, 0, 1, 3))
    shape[row] = max(shape[row], 8) << rng.choice((0, 0, 0, 4))
    return gl.NVMMASharedLayout(span, bits, len(shape), transposed)


def shared_linear(rng, shape):
    bases = unit_bases(rng, shape)
    for _ in range(rng.randrange(6) * (len(bases) > 1)):
        i, j = rng.sample(range(len(bases)), 2)
        bases[i] = [a ^ b for a, b in zip(bases[i], bases[j], strict=True)]
    return gl.SharedLinearLayout(bases)


RANKS = {blocked: (1, 2, 3), mma: (2, 2, 3), dot_operand: (2, 2, 3), linear: (1, 2, 3), sliced: (1, 1, 2)}
RANKS |= {swizzled: (1, 2, 2, 3), nvmma: (2, 2, 3), shared_linear: (1, 2, 3)}


def test_random_layouts_agree_with_tritons_conversion_element_by_element():
    rng, triton, done = random.Random(0), Triton(), Counter()
    while done.total() < EXAMPLES:
        kind = list(RANKS)[done.total() % len(RANKS)]
        shape = split(rng, rng.randint(1, 13), rng.choice(RANKS[kind]))
        layout = kind(rng, shape)
        if math.prod(shape) > 1 << 18:
            continue
        printed, expected = triton.convert(layout, shape)
        ours = lw.Layout.parse(printed)
        assert np.array_equal(ours.table(), expected), printed
        assert lw.Layout.parse(str(layout), shape) == ours == lw.Layout.parse(str(ours)), layout
        done[kind.__name__] += 1
    print(dict(done))


def test_a_printed_linear_layout_may_xor_anything_into_anything():
    rng = random.Random(1)
    for _ in range(20):
        shape = split(rng, rng.randint(5, 8), 2)
        bases = shared_linear(rng, shape).offset_bases
        bases += [[rng.randrange(extent) for extent in shape] for _ in range(2)]
        rng.shuffle(bases)
        named = [("register", bases[6:]), ("lane", bases[:5]), ("warp", bases[5:6]), ("block", [])]
        theirs = LinearLayout.from_bases(named, ["dim0", "dim1"])
        ours = lw.Layout.parse(str(theirs))
        for (thread, register), index in np.ndenumerate(ours.table()):
            at = theirs.apply({"register": register, "lane": thread % 32, "warp": thread // 32, "block": 0})
            assert at["dim0"] * shape[1] + at["dim1"] == index
        assert ours.table().size == 1 << len(bases)
        assert (ours.element(*ours.holders()) == np.arange(ours.size)[:, None]).all()
        assert lw.prove_layout(str(theirs), one_to_one=True, covers=ours.span("m"))
