"""The registers of a random program."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from lanewise.backend.conform.kernel_builder import Bench
from lanewise.backend.conform.spelling import PRED, register_type
from lanewise.backend.conform.values import from_numbers, random_values
from lanewise.specs.types import TYPES, ElementType

_PER_KIND = 4
B16, B32, B64 = TYPES["b16"], TYPES["b32"], TYPES["b64"]


def kind_of(type: ElementType) -> ElementType:
    """Floats that arithmetic can turn into NaNs each have their own registers. All else is plain bits."""
    return type if type.element.name in ("f16", "bf16", "f32", "f64") else register_type(type)


class Registers:
    """A few registers of each kind, loaded before the program and stored after it.

    Which NaN an instruction gives depends on how ptxas has rewritten the code round it. So that programs are well
    defined, a float's bits are seen only through `exact`, which leaves one NaN.
    """

    def __init__(self, bench: Bench, seed: int) -> None:
        self.bench, self.seed = bench, seed
        self.prologue: list[str] = []
        self.written: dict[str, ElementType] = {}
        self._names: dict[tuple[ElementType, int], str] = {}

    def given(self, type: ElementType, bits: np.ndarray) -> str:
        """A register that is loaded with `bits` before the program starts."""
        start = len(self.bench.lines)
        register = self.bench.load(type, bits)
        self.prologue += self.bench.lines[start:]
        del self.bench.lines[start:]
        return register

    def read(self, rng: Generator, type: ElementType) -> str:
        key = kind_of(type), int(rng.integers(_PER_KIND))
        if key not in self._names:
            self._names[key] = self.given(register_type(type), self._inputs(*key))
        return self._names[key]

    def write(self, rng: Generator, type: ElementType) -> str:
        name = self.read(rng, type)
        self.written[name] = kind_of(type)
        return name

    def _inputs(self, kind: ElementType, number: int) -> np.ndarray:
        """They depend on the register alone, so that dropping a statement changes no other's operands."""
        rng, lanes = np.random.default_rng([self.seed, number, *kind.name.encode()]), self.bench.lanes
        bits = random_values(rng, kind, lanes)
        if kind.kind == "float":  # one CTA has ordinary numbers, whose sums and products stay finite
            bits[: lanes // 2] = from_numbers(rng.standard_normal(lanes // 2 * kind.count), kind.element).view(
                bits.dtype
            )
        elif number == 0:  # the same across each warp
            bits = bits[::32].repeat(32)
        return bits

    def exact(self, register: str, type: ElementType) -> str:
        """A register with the same value, and the same bits whatever ptxas has done."""
        kind, bench = kind_of(type), self.bench
        if kind.kind != "float":
            return register
        result = bench.register(register_type(kind))
        if kind.count == 2:
            low, high = (bench.register(register_type(kind.element)) for _ in range(2))
            bench.add(f"mov.b{kind.bits} {{{low}, {high}}}, {register};")
            low, high = self.exact(low, kind.element), self.exact(high, kind.element)
            bench.add(f"mov.b{kind.bits} {result}, {{{low}, {high}}};")
            return result
        size, is_nan, n = bench.register(register_type(kind)), bench.register(PRED), kind.bits
        nan = (1 << n - 1) - 1
        bench.add(
            f"and.b{n} {size}, {register}, {nan:#x};",
            f"setp.gt.u{n} {is_nan}, {size}, {nan >> kind.fraction_bits << kind.fraction_bits:#x};",
            f"selp.b{n} {result}, {nan:#x}, {register}, {is_nan};",
        )
        return result

    def bits(self, rng: Generator, type: ElementType) -> str:
        """A register to read as plain bits: usually an integer, sometimes a float of that width."""
        floats = {16: ("f16", "bf16"), 32: ("f32", "f16x2", "bf16x2"), 64: ("f64",)}.get(type.bits)
        if floats and rng.random() < 0.15:
            type = TYPES[rng.choice(floats)]
        return self.exact(self.read(rng, type), type)
