"""The descriptors of tcgen05: where an operand lies in shared memory, and what an mma multiplies."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.instructions.tensor.descriptors import MODES, fields_of, row_addresses
from lanewise.sim.isa.table import Illegal, Op
from lanewise.specs.layouts.swizzle import CHUNK_BYTES, WIDE_ATOM_SWIZZLE, Swizzle
from lanewise.specs.tensor_memory import BAND, LANES, PATHS, ROW_WORDS, DataPath, data_path
from lanewise.specs.types import TYPES, ElementType

from .issue import Issue, ctas_of, not_modelled

ROW_BYTES = 4 * ROW_WORDS
_WIDE_ATOMS = 1  # a descriptor's code for `WIDE_ATOM_SWIZZLE`
_SMALL = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
# By kind, what each code stands for as the type of A or B, and of D. With scales D is f32.
OPERANDS = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "f8f6f4": _SMALL,
    "i8": {0: "u8", 1: "s8"},
    "mxf8f6f4": _SMALL,
    "mxf4": {1: "e2m1"},
    "mxf4nvf4": {1: "e2m1"},
}
_SUMS = {"f16": {0: "f16", 1: "f32"}, "tf32": {1: "f32"}, "f8f6f4": {0: "f16", 1: "f32"}, "i8": {2: "s32"}}


@dataclass(frozen=True)
class SharedMatrix:
    """An operand in shared memory, as rows of `depth` chunks. Transposed, it has one along M or N for each k."""

    rows: int
    depth: int
    transposed_bytes: int = 0  # of an element

    @staticmethod
    def of(extent: int, size: int, is_transposed: bool) -> SharedMatrix:
        """One of an mma, with `extent` along M or N, and elements of `size` bytes."""
        if is_transposed:
            return SharedMatrix(ROW_BYTES // size, extent * size // CHUNK_BYTES, size)
        return SharedMatrix(extent, ROW_BYTES // CHUNK_BYTES)

    def flaw(self, descriptor: int) -> str:
        """Why it cannot have this descriptor, wherever that starts."""
        mode, version = descriptor >> 61, descriptor >> 46 & 7
        if version != 1:
            return f"bits 46 to 48 of a matrix descriptor must be 1, and are {version}"
        if descriptor >> 53 & 0xFF:
            return "bits 53 to 60 of a matrix descriptor must be 0"
        if mode in (3, 5, 7):
            return f"a matrix descriptor has the swizzle mode {mode}, which does not exist"
        if descriptor >> 52 & 1:
            return "a matrix descriptor with an absolute leading address needs sm_103a"
        if self.transposed_bytes and (mode == _WIDE_ATOMS) != (self.transposed_bytes == 4):
            return "an operand that is transposed has the swizzle with 32-byte atoms if it is tf32, and only then"
        return ""

    def unmodelled(self, descriptor: int) -> str:
        is_wide = descriptor >> 61 == _WIDE_ATOMS and not self.transposed_bytes
        return "32-byte swizzle atoms in an operand that is not transposed" * is_wide

    def addresses(self, descriptor: int) -> Array:
        """Of each 16 bytes, by row and then along it."""
        return _chunk_addresses(descriptor, self.rows, self.depth, bool(self.transposed_bytes))

    def read(self, issue: Issue, role: str, descriptor: int) -> Array:
        issue.fault(bool(flaw := self.flaw(descriptor)), flaw)
        if what := self.unmodelled(descriptor):
            not_modelled(issue.lanes, what)
        return issue.chunks(role, self.addresses(descriptor))


def swizzle_of(descriptor: int) -> Swizzle:
    return WIDE_ATOM_SWIZZLE if descriptor >> 61 == _WIDE_ATOMS else Swizzle.mode(MODES[descriptor >> 62])


@lru_cache(maxsize=1024)
def _chunk_addresses(descriptor: int, rows: int, depth: int, transposed: bool) -> Array:
    if descriptor >> 61 == _WIDE_ATOMS:
        (start, leading, stride, base), (k, chunk) = fields_of(descriptor), np.ogrid[:rows, :depth]
        plain = start + chunk // 8 * leading + k // 4 * stride + (k % 4 * 8 + chunk % 8) * CHUNK_BYTES
        return WIDE_ATOM_SWIZZLE(plain - 128 * base) + 128 * base
    if transposed:
        return row_addresses(descriptor, rows // 8, depth, True).swapaxes(1, 2).reshape(rows, depth)
    return row_addresses(descriptor, depth, -(-rows // 8), False).reshape(depth, -1).T[:rows]


@dataclass(frozen=True)
class Factor:
    """A or B."""

    type: ElementType
    is_negated: bool
    is_transposed: bool
    scale_byte: int  # the first of its scales in each word
    is_packed: bool  # two elements share a byte

    @property
    def size(self) -> int:
        """The bytes of an element, once it is unpacked."""
        return max(self.type.bits // 8, 1)

    @property
    def flaw_in_cells(self) -> str:
        return "A cannot be transposed when it is in tensor memory" * self.is_transposed

    @property
    def unmodelled_in_cells(self) -> str:
        is_padded = self.type.bits == 4 and not self.is_packed
        return "an A of e2m1 that has a byte of tensor memory for each element" * is_padded

    def signed(self, bits: Array) -> Array:
        """Its raw elements as they are multiplied."""
        return bits ^ bits.dtype.type(1 << self.type.bits - 1) if self.is_negated else bits

    def lines(self, data: Array, ctas: int) -> Array:
        """Its bytes as they were read, by CTA, row along M or N, k and byte."""
        k = ROW_BYTES // self.size * (1 + self.is_packed)
        if self.is_transposed:
            return data.reshape(ctas, k, -1, self.size).swapaxes(1, 2)
        return data.reshape(ctas, -1, k, self.size)


@dataclass(frozen=True)
class MmaDescriptor:
    """What an instruction descriptor says."""

    path: DataPath
    a: Factor
    b: Factor
    d: ElementType
    scale: ElementType | None
    saturates: bool

    @property
    def d_lanes(self) -> tuple[int, ...]:
        """Those at which D may start. An A in tensor memory starts at the same."""
        return (0, BAND) if self.path.m < LANES else (0,)

    def in_shared(self, role: str) -> SharedMatrix:
        """One CTA's share of A or B."""
        factor, extent = (self.a, self.path.rows) if role == "a" else (self.b, self.path.n // self.path.ctas)
        return SharedMatrix.of(extent, factor.size, factor.is_transposed)

    def matrices(self, a: Array, b: Array, ctas: int) -> tuple[Array, Array]:
        """A and B for each part of each CTA's D, with an element's bytes, or marks of them, along the last axis."""
        path, left, right = self.path, self.a.lines(a, ctas), self.b.lines(b, ctas)
        if left.shape[1] == path.rows:  # tensor memory has a copy for each part
            left = left.repeat(path.parts, 0)
        # Each CTA of a pair holds half of B, and both use all of it.
        right = right.reshape(-1, path.n, *right.shape[2:]).repeat(path.ctas, 0)
        right = right.reshape(-1, path.width, *right.shape[2:])
        return left.reshape(-1, path.rows, *left.shape[2:]), right.swapaxes(1, 2)


@lru_cache(maxsize=256)
def mma_descriptor(descriptor: int, op: Op) -> MmaDescriptor:
    """Raises `Illegal`."""
    kind, ctas, scales = op.kind.removeprefix("kind::"), ctas_of(op), op.scales
    is_packed = kind.startswith("mxf4")

    def field(first: int, width: int = 1) -> int:
        return descriptor >> first & (1 << width) - 1

    def named(what: str, code: int, names: dict[int, str]) -> ElementType:
        if code not in names:
            raise Illegal(f"gives {what} the type {code}, which .kind::{kind} does not have")
        return TYPES[names[code]]

    a, b = (
        Factor(named(name, code, OPERANDS[kind]), bool(field(13 + i)), bool(field(15 + i)), byte, is_packed)
        for i, (name, code, byte) in enumerate((("A", field(7, 3), field(29, 2)), ("B", field(10, 3), field(4, 2))))
    )
    d = TYPES["f32"] if scales else named("D", field(4, 2), _SUMS[kind])
    scale = named("the scales", field(23), {1: "ue8m0"} | ({0: "ue4m3"} if scales == 4 else {})) if scales else None
    m, n = field(24, 5) << 4, field(17, 6) << 3
    heights = [height for group, height in PATHS if group == ctas and (not scales or height >= 128)]
    is_coarse = (b.is_transposed and b.type.bits <= 8) or (kind == "i8" and (n > 32 or ctas == 2))
    step = 8 * ctas * (1 + is_coarse)
    reserved = (0, 1, 3, 6, *[31] * (not is_packed)) if scales else (6, 23, 29, *[3] * (kind != "i8"))
    rules = {
        **{f"sets bit {bit}, which .kind::{kind} reserves": field(bit) for bit in reserved},
        "says that A is sparse, and the instruction has no .sp": field(2),
        f"has M = {m}, which must be {' or '.join(map(str, heights))} here": m not in heights,
        f"has N = {n}, which must be a multiple of {step} up to 256 here": n % step or not 0 < n <= 256,
        f"multiplies {a.type} by {b.type} into {d}": kind == "f16"
        and (a.type is not b.type or (a.type.name, d.name) == ("bf16", "f16")),
        "negates integers": kind == "i8" and (a.is_negated or b.is_negated),
        f"transposes an operand, which .kind::{kind} cannot": is_packed and (a.is_transposed or b.is_transposed),
        "has K = 96, which needs sm_103a": is_packed and field(31),
        f"has a scale factor ID that is not a multiple of {scales}": scales and (a.scale_byte | b.scale_byte) % scales,
    }
    if broken := next((text for text, is_broken in rules.items() if is_broken), None):
        raise Illegal(broken)
    return MmaDescriptor(data_path(ctas, m, n), a, b, d, scale, bool(field(3)))
