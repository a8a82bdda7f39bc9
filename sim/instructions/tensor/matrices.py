"""What the tensor-core instructions share: matrices in registers and in shared memory, and their products."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import Span
from lanewise.sim.isa.effects import Effects
from lanewise.sim.isa.table import Op
from lanewise.sim.llvm.values import Untranslatable
from lanewise.sim.numerics.tensor.atoms import gather_atoms
from lanewise.sim.numerics.tensor.core import TensorCore, tensor_core
from lanewise.sim.numerics.tensor.products import (
    Product,
    double_product,
    float_product,
    integer_product,
    sparse_float_product,
    with_zeros,
)
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.arithmetic import Arithmetic, arithmetic, exact_evidence
from lanewise.specs.evidence import Evidence
from lanewise.specs.fragments import NIBBLES, ORDERED_NIBBLES, TF32_NIBBLES, Fragment, Mma
from lanewise.specs.layouts.swizzle import CHUNK_BYTES
from lanewise.specs.types import unsigned

Registers = Sequence[Array] | Array

PRODUCT: dict[str, Any] = {"sync": "warp", "effects": Effects(multiplies=True)}  # of registers alone
Shape = tuple[int, ...]


def common_shape(*operands: Registers) -> Shape:
    ctas = warps = 1
    for registers in operands:
        for shape in {register.shape for register in registers}:
            ctas, warps = max(ctas, shape[0]), max(warps, shape[1])
    return ctas, warps, WARP_SIZE


def split_bits(words: Array, bits: int) -> Array:
    """The elements packed along the last axis. Those narrower than a byte get a byte each."""
    if bits >= 8:
        return words.view(unsigned(bits))
    data = words.view(np.uint8)
    if bits == 1:
        return np.unpackbits(data, axis=-1, bitorder="little")
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)


@cache
def _places(fragment: Fragment) -> tuple[Array, Array]:
    """With a warp's registers end to end: where each element first is, and which element each place holds."""
    table = np.full((WARP_SIZE, fragment.slots), -1)
    table[: len(fragment.table)] = fragment.table
    held = table.reshape(WARP_SIZE, fragment.registers, -1).swapaxes(0, 1).reshape(-1)
    elements, first = np.unique(held, return_index=True)
    return first[elements >= 0], held


def unpack(registers: Registers, fragment: Fragment, shape: Shape) -> Array:
    """Each warp's matrix, as raw bits."""
    words = np.empty((*shape[:2], len(registers), WARP_SIZE), registers[0].dtype)
    for i, register in enumerate(registers):
        words[:, :, i] = register
    elements = split_bits(words.reshape(shape[0] * shape[1], -1), fragment.bits)
    return elements.take(_places(fragment)[0], axis=1).reshape(-1, *fragment.shape)


def pack(matrices: Array, fragment: Fragment, shape: Shape) -> Array:
    """The reverse of `unpack`, for elements of a byte or more."""
    elements = matrices.reshape(shape[0] * shape[1], -1).take(_places(fragment)[1], axis=1)
    words = elements.view(unsigned(fragment.register_bits)).reshape(*shape[:2], -1, WARP_SIZE)
    return np.ascontiguousarray(words.transpose(2, 0, 1, 3))


def unpacked(data: Array, bits: int, count: int = CHUNK_BYTES) -> Array:
    """The first `count` elements of 4 or 6 bits along the last axis of some bytes, with a byte for each."""
    byte, shift = np.divmod(np.arange(count) * bits, 8)
    pairs = data[..., byte] | data[..., np.minimum(byte + 1, data.shape[-1] - 1)].astype(np.uint16) << 8
    return np.ascontiguousarray(pairs >> shift.astype(np.uint16) & (1 << bits) - 1, np.uint8)


def read_atoms(spans: list[Span], count: int, trans: bool) -> Array:
    """`count` registers from rows of 16 bytes in shared memory, 8 rows to each, listed along the offsets' last axis."""
    if not spans or spans[0].region.bytes.size < 16:  # the checker has reported this access, and goes on
        return np.zeros((count, 1, 1, WARP_SIZE), np.uint32)
    offsets = spans[0].offsets
    if offsets.shape[2] < 8 * count:
        offsets = offsets.repeat(8 * count, axis=2)
    return gather_atoms(spans[0].region.bytes, np.ascontiguousarray(offsets, np.int64), trans, count)


def kept_columns(lanes: Lanes, form: Mma, metadata: Array, selector: int, ordered: bool) -> Array:
    """For each stored element of each warp's sparse A, its k."""
    if not 0 <= selector < form.selectors:
        valid = " or ".join(map(str, range(form.selectors)))
        lanes.fault("invalid-operand", True, f"the sparsity selector is {selector}, and must be {valid} here")
    fragment = form.metadata(selector)
    allowed = TF32_NIBBLES if form.bits == 32 else ORDERED_NIBBLES if ordered else NIBBLES
    held = split_bits(np.full(lanes.shape, metadata)[..., None], 4)
    is_read = _places(fragment)[1].reshape(WARP_SIZE, -1) >= 0
    wrong = is_read & ~np.isin(np.arange(16), list(allowed))[held]

    def cause(index: tuple[int, int, int]) -> str:
        place = wrong[index].argmax()
        return (
            f"the sparse metadata {lanes.at(metadata, index):#010x} has the nibble {held[index][place]:#x} at bit "
            f"{4 * place}, where only {', '.join(f'{nibble:#x}' for nibble in sorted(allowed))} are valid"
        )

    if wrong.any():
        lanes.fault("invalid-operand", wrong.any(-1), cause)
    nibbles = unpack([metadata], fragment, lanes.shape)
    quarters = np.stack([nibbles & 3, nibbles >> 2], -1) + 4 * np.arange(nibbles.shape[2], dtype=np.uint8)[:, None]
    quarters = quarters.reshape(*nibbles.shape[:2], -1)
    if form.bits == 32:
        return quarters[..., ::2] // 2
    if form.bits == 4:
        return np.stack([2 * quarters, 2 * quarters + 1], -1).reshape(*nibbles.shape[:2], -1)
    return quarters


def is_fused(op: Op) -> bool:
    """Whether the arithmetic is the tensor cores' own floating-point step, and not an exact one."""
    return op.atype.kind == "float" and op.atype.bits < 64


@cache
def rule_of(op: Op) -> Arithmetic:
    """`op.form` is the mma that has this instruction's K."""
    instruction = "wgmma" if op.opcode == "wgmma" else "mma"
    rule = arithmetic(op.arch, instruction, op.atype, op.btype, op.accumulator, op.form.sparse)
    return rule.for_k(op.form.a.shape[1])


@cache
def core_of(op: Op) -> TensorCore:
    return tensor_core(rule_of(op))


def native_core(op: Op) -> TensorCore:
    """For a product that compiled code can make."""
    if not is_fused(op) or op.sp or op.atype.bits == 8:
        raise Untranslatable("such a product")
    return core_of(op)


def product_of(op: Op) -> Product:
    if is_fused(op):
        return partial(float_product, rule=rule_of(op))
    if op.atype.bits == 64:
        return partial(double_product, rounding=op.rnd or "rn")
    return partial(integer_product, types=(op.atype, op.btype), saturate=bool(op.satfinite), xor=op.logic == "xor")


def sparse_product(op: Op, a: Array, kept: Array, b: Array, c: Array) -> Array:
    if is_fused(op):
        return sparse_float_product(a, kept, b, c, rule_of(op))
    return product_of(op)(with_zeros(a, kept), b, c)


def product_evidence(op: Op) -> Evidence:
    return rule_of(op).evidence if is_fused(op) else exact_evidence(op.arch)
