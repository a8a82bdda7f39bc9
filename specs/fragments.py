"""Fragments: how a warp's registers hold the matrices of tensor-core instructions."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from .architectures import WARP_SIZE, Architecture, target_number
from .data import read_table
from .errors import InputError, UnsupportedError
from .evidence import Evidence
from .layouts.layout import Layout
from .types import TYPES, ElementType

_TABLE = read_table("fragments")

MATRIX_REQUIRES = {"ldmatrix": "sm_75", "movmatrix": "sm_75", "stmatrix": "sm_90"}
MATRIX_COUNTS = (1, 2, 4)
WARPGROUP_WARPS = 4

# A metadata nibble is two 2-bit positions in a chunk of four, the first kept value's in the low bits.
NIBBLES = frozenset(n for n in range(16) if n & 3 != n >> 2)
ORDERED_NIBBLES = frozenset(n for n in range(16) if n & 3 < n >> 2)
TF32_NIBBLES = frozenset((0b0100, 0b1110))  # a tf32 value fills two positions


@dataclass(frozen=True, eq=False)
class Fragment:
    """A matrix of `bits`-wide elements in registers. The layout's axis m counts a lane's elements."""

    shape: tuple[int, ...]
    bits: int
    layout: Layout

    def __post_init__(self) -> None:
        if self.layout.size != np.prod(self.shape) or self.slots * self.bits % self.register_bits:
            raise InputError(f"{self.layout} is no fragment of shape {self.shape} in whole registers")

    @cached_property
    def table(self) -> np.ndarray:
        """table[thread, slot] is the row-major index of the element held there, or -1."""
        return self.layout.table()

    @property
    def slots(self) -> int:
        return self.table.shape[1]

    @property
    def register_bits(self) -> int:
        return max(self.bits, 32)

    @property
    def registers(self) -> int:
        return self.slots * self.bits // self.register_bits


@dataclass(frozen=True, eq=False)
class Mma:
    """One shape of mma or mma.sp for one family of operand types."""

    shape: str
    sparse: bool
    types: tuple[ElementType, ...]  # A and B may each be any of these
    accumulators: tuple[ElementType, ...]
    requires: str

    def __post_init__(self) -> None:
        target_number(self.requires)
        if len({t.bits for t in self.types}) != 1:
            raise InputError(f"the operand types of {self.shape} differ in width")

    @cached_property
    def mnk(self) -> tuple[int, int, int]:
        return parse_shape(self.shape)

    @property
    def bits(self) -> int:
        return self.types[0].bits

    @cached_property
    def a(self) -> Fragment:
        """M × K, or the stored M × K/2 if sparse."""
        m, _, k = self.mnk
        return operand_fragment("a", m, k // 2 if self.sparse else k, self.bits)

    @cached_property
    def b(self) -> Fragment:
        """K × N."""
        _, n, k = self.mnk
        return operand_fragment("b", k, n, self.bits)

    def c(self, accumulator: ElementType) -> Fragment:
        """M × N, for C and D."""
        m, n, _ = self.mnk
        return _fragment(_TABLE["c"][f"{m}x{n}"], m, n, accumulator.bits)

    @property
    def chunk(self) -> int:
        """How many columns of a sparse A one metadata nibble describes."""
        return {32: 2, 4: 8}.get(self.bits, 4)

    @property
    def selectors(self) -> int:
        """How many sparsity selectors are valid."""
        return 4 // self._metadata_lanes

    @property
    def _metadata_lanes(self) -> int:
        """How many lanes in four hold metadata: each has 8 nibbles, and four lanes share two rows."""
        return 2 * (self.mnk[2] // self.chunk) // 8

    def metadata(self, selector: int = 0) -> Fragment:
        """M × K/chunk nibbles, in one register of the lanes that the selector picks."""
        if not 0 <= selector < self.selectors:
            raise InputError(f"the sparsity selector of {self.shape} must be below {self.selectors}, not {selector}")
        m, _, k = self.mnk
        chunks = k // self.chunk
        first = _TABLE["metadata"]["wide" if self.bits >= 16 else "narrow"][f"{m}x{chunks}"]
        return _fragment(f"{first} + {selector * self._metadata_lanes}L", m, chunks, 4)


def parse_shape(shape: str) -> tuple[int, int, int]:
    match = re.fullmatch(r"m(\d+)n(\d+)k(\d+)", shape)
    if not match:
        raise InputError(f"{shape!r} is not a shape; write it like 'm16n8k16'")
    return int(match[1]), int(match[2]), int(match[3])


def _types(names: list[str]) -> tuple[ElementType, ...]:
    return tuple(TYPES[name] for name in names)


MMAS = tuple(
    Mma(shape, kind == "sparse", _types(row["types"]), _types(row["accumulators"]), requires)
    for row in _TABLE["mma"]
    for kind in ("dense", "sparse")
    for shape, requires in row.get(kind, {}).items()
)


def mma_form(shape: str, operand: ElementType | str, sparse: bool = False) -> Mma:
    """The form of this shape that takes `operand` as A or B."""
    family = [form for form in MMAS if form.sparse == sparse and str(operand) in map(str, form.types)]
    for form in family:
        if form.shape == shape:
            return form
    shapes = f"; its shapes are {', '.join(form.shape for form in family)}" if family else ""
    raise UnsupportedError(f"{'mma.sp' if sparse else 'mma'} has no shape {shape} for {operand}{shapes}")


@cache
def _fragment(text: str, rows: int, columns: int, bits: int) -> Fragment:
    return Fragment((rows, columns), bits, Layout.parse(text))


def operand_fragment(operand: str, rows: int, columns: int, bits: int) -> Fragment:
    """Operand "a" or "b" of mma, by its size."""
    return _fragment(_TABLE[operand][f"{rows}x{columns}.{bits}"], rows, columns, bits)


# For each (shape, operand type) of wmma, the mma that it is built from.
WMMAS = {
    (shape, TYPES[name]): mma_form(part, name)
    for row in _TABLE["mma"]
    for name in row["types"]
    for shape, part in row.get("wmma", {}).items()
}


@cache
def wmma_fragment(operand: str, shape: str, element: ElementType) -> Fragment:
    """Operand "a", "b" or "c" of wmma."""
    m, n, k = parse_shape(shape)
    if operand == "c":
        return _fragment(_TABLE["c"][f"{m}x{n}"], m, n, element.bits)
    once = operand_fragment(operand, *((m, k) if operand == "a" else (k, n)), element.bits)
    if element.name != "f16":
        return once
    # Volta needed eight registers, and later cards fill them with copies.
    return Fragment(once.shape, once.bits, Layout(once.layout.shard, [(8 // once.registers, once.slots)]))


@cache
def m8n8k4_fragment(operand: str, variant: str) -> Fragment:
    """The four matrices of f16 mma.m8n8k4's operand "a" or "b" ("row" or "col"), or "c" ("f16" or "f32")."""
    shape = {"a": (4, 8, 4), "b": (4, 4, 8), "c": (4, 8, 8)}[operand]
    return Fragment(shape, 32 if variant == "f32" else 16, Layout.parse(_TABLE["m8n8k4"][operand][variant]))


@cache
def wgmma_shapes(operand: ElementType | str, sparse: bool) -> tuple[str, ...]:
    """K is that of the widest mma. Past N = 32, integers take every other N."""
    element = TYPES[str(operand)]
    k = (512 if sparse else 256) // element.bits
    return tuple(f"m64n{n}k{k}" for n in range(8, 257, 8) if element.kind == "float" or n <= 32 or n % 16 == 0)


@cache
def wgmma_accumulator(n: int, accumulator: ElementType) -> Fragment:
    """One warp's 16 rows of D: mma's tiles side by side. Warp w of the warpgroup has the rows from 16w on."""
    tile = _fragment(_TABLE["c"]["16x8"], 16, 8, accumulator.bits)
    return Fragment((16, n), tile.bits, tile.layout.tiled(tile.shape, (1, n // 8)))


@cache
def across_warpgroup(fragment: Fragment) -> Fragment:
    """A or D of wgmma, from one warp's 16 rows of it."""
    rows, columns = fragment.shape
    layout = Layout([(WARPGROUP_WARPS, 1, "wid_in_wg"), *fragment.layout.shard])
    return Fragment((WARPGROUP_WARPS * rows, columns), fragment.bits, layout)


@cache
def wgmma_b(form: Mma, n: int) -> Fragment:
    """B as if its core matrices were loaded into registers, N fastest and then K."""
    k = form.mnk[2] // form.b.registers
    core = operand_fragment("b", k, 8, form.bits)
    return Fragment((form.mnk[2], n), form.bits, core.layout.tiled(core.shape, (form.b.registers, n // 8)))


def _stacked(name: str, count: int, stride: int, axis: str) -> Layout:
    if count not in MATRIX_COUNTS:
        raise InputError(f"ldmatrix and stmatrix move 1, 2 or 4 matrices, not {count}")
    return Layout([(count, stride, axis), *Layout.parse(_TABLE["matrix"][name]).shard])


@cache
def matrix_fragment(count: int = 1, trans: bool = False) -> Fragment:
    """Who holds the data of ldmatrix and stmatrix, by (matrix, row in memory, column)."""
    return Fragment((count, 8, 8), 16, _stacked("trans" if trans else "plain", count, 2, "m"))


@cache
def matrix_suppliers(count: int = 1) -> Layout:
    """Which lane supplies the address of each (matrix, row)."""
    return _stacked("suppliers", count, 8, "laneid")


@cache
def byte_matrix_fragment(shape: str, count: int) -> Fragment:
    """Who holds the data of ldmatrix and stmatrix of bytes, by (row in memory, column). Lane i supplies row i."""
    one = Layout.parse(_TABLE["byte_matrix"][shape])
    return Fragment((count * one.size // 16, 16), 8, Layout([(count, one.size // WARP_SIZE, "m"), *one.shard]))


@cache
def scale_suppliers(operand: str) -> np.ndarray:
    """[thread selector, i] is the lane with the scales of row i of "a", or of column i of "b"."""
    first = Layout.parse(_TABLE["scales"][operand]).holders()[0][:, 0]
    return np.arange(0, 4, len(first) // 8)[:, None] + first


def fragment_evidence(arch: Architecture) -> Evidence:
    return Evidence.MEASURED if arch.name in _TABLE["measured_on"] else Evidence.PUBLISHED
