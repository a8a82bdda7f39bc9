"""Copies between shared memory and registers, in random layouts, with the instructions that dispatch chooses."""

from __future__ import annotations

from numpy.random import Generator

from lanewise.backend.conform.kernel_builder import THREADS, Bench
from lanewise.lang import dispatch
from lanewise.ptx import ir
from lanewise.ptx.text.printer import print_instruction
from lanewise.specs.layouts.layout import Layout
from lanewise.specs.types import TYPES, ElementType
from lanewise.verify.copies.claim import CopyEnd


class _Target:
    """A bench, as dispatch writes to it."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench

    def register(self, type: ElementType) -> ir.Register:
        return ir.Register(self.bench.register(type), type)

    def append(self, instruction: ir.Instruction) -> None:
        self.bench.add(print_instruction(instruction))

    def hoist(
        self, opcode: str, modifiers: tuple[str, ...], operands: tuple[ir.Operand, ...], type: ElementType
    ) -> ir.Register:
        result = self.register(type)
        self.append(ir.Instruction(opcode, modifiers, (result, *operands)))
        return result


def _bits(count: int, axis: str) -> list[tuple[int, int, str]]:
    """An axis of `count` places as one triple for each bit, highest first."""
    return [(2, count >> shift, axis) for shift in range(1, count.bit_length())]


def _held(rng: Generator, slots: int, columns: int, element: ElementType) -> Layout:
    """Deals the bits of an element's index out to slots, lanes and warps."""
    own, lanes, warps = _bits(slots, "m"), _bits(32, "laneid"), _bits(THREADS // 32, "warpid")
    along_row, along_column = [], []
    style = rng.choice(["matrix", "vector", "any"])
    if style == "matrix" and element.bits == 16:  # as ldmatrix has it, or its transpose
        along_row, along_column = [*lanes[3:], own.pop()], lanes[:3]
        if rng.random() < 0.5:
            along_row, along_column = along_column, along_row
        lanes = []
    elif style != "any":
        along_row = [own.pop() for _ in range(rng.integers(len(own) + 1))][::-1]
    rest = [*own, *lanes, *warps]
    rest = [rest[i] for i in rng.permutation(len(rest))]
    split = columns.bit_length() - 1 - len(along_row)
    return Layout([*rest[split:], *along_column, *rest[:split], *along_row])


def copy(bench: Bench, rng: Generator, words: list[str], stores: bool) -> None:
    """Moves every thread's `words` to or from a tile that starts shared memory."""
    element = TYPES[rng.choice(["f16", "f16", "f32", "u8"])]
    slots, mode = 4 * len(words) // element.size, int(rng.integers(4))
    columns = 128 // element.size
    shape = THREADS * slots // columns, columns
    layout = Layout.swizzled(shape, mode, element.size) if mode else Layout.strided(shape)
    tile = CopyEnd(
        "tile", "shared", element, layout, shape, (0, 0), shape, (0, 1), ir.Symbol("memory"), 1024, THREADS * slots
    )
    registers = tuple(ir.Register(word, TYPES["b32"]) for word in words)
    held = CopyEnd(
        "held",
        "register",
        element,
        _held(rng, slots, columns, element),
        shape,
        (0, 0),
        shape,
        (0, 1),
        registers=registers,
    )
    ends = (tile, held) if stores else (held, tile)
    dispatch.copy(_Target(bench), dispatch.Request(*ends, "cta", bench.arch, (THREADS, 1, 1)))
