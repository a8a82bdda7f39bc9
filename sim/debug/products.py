"""What the debugger asks of a tensor-core instruction, whoever issues it and wherever its operands lie."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from lanewise.sim.instructions.tcgen05.multiplication import rule_for
from lanewise.sim.isa.table import Op
from lanewise.sim.origins.follower import Follower
from lanewise.specs import tensor_memory
from lanewise.specs.architectures import Architecture
from lanewise.specs.arithmetic import INSTRUCTION_REQUIRES, Arithmetic, arithmetic
from lanewise.specs.errors import InputError, UnsupportedError
from lanewise.specs.types import ElementType

Bits = tuple[np.ndarray, np.ndarray]  # a matrix of raw elements, and which of them are known

SCALES = ("scale_a", "scale_b")
TCGEN05 = "tcgen05.mma"


@dataclass(frozen=True)
class Dot:
    """The raw bits of a row of A, a column of B and an element of C."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    types: tuple[ElementType, ElementType, ElementType]
    ks: list[int]  # the k of each product, which a sparse instruction skips along
    notes: tuple[str, ...] = ()
    scales: tuple[np.ndarray, ...] = ()  # the row's and the column's, by block
    halvings: int = 0  # of c, before it is added
    is_disabled: bool = False  # the element stays c


class Product(ABC):
    """Some or all of the rows of one product. An operand is "a", "b", "c" or one of `SCALES`."""

    op: Op
    warp: int
    instruction: str  # "mma", "wgmma" or "tcgen05.mma"
    shape: tuple[int, ...]  # of its share of D
    is_here = True
    compared: tuple[str, ...] = tuple(INSTRUCTION_REQUIRES)  # the instructions that `rule_on` knows
    scale: ElementType | None = None

    @abstractmethod
    def element(self, operand: str) -> ElementType:
        """Of "d" too."""

    @abstractmethod
    def stored(self, operand: str) -> Bits:
        """As the instruction is given it: a sparse A has only its kept elements."""

    @abstractmethod
    def marks(self, follower: Follower, operand: str) -> np.ndarray:
        """By element and byte. Elements narrower than a byte have that byte's mark, and a sparse A has its zeros."""

    @abstractmethod
    def holders(self, operand: str) -> np.ndarray:
        """The lane that has each element, or -1."""

    @abstractmethod
    def result(self) -> Bits:
        """What the instruction is about to give, by its own meaning."""

    @abstractmethod
    def dot(self, row: int, column: int) -> Dot:
        """What one element of D is made of."""

    @abstractmethod
    def multiply(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        """Its own product of stacks, where that is of integers or f64."""

    @abstractmethod
    def rule_on(self, card: Architecture, instruction: str) -> Arithmetic:
        """The rule of an instruction with the same types and K. Raises `UnsupportedError` if there is none."""

    def dense_a(self) -> Bits:
        return self.stored("a")

    def metadata(self) -> Bits:
        raise InputError(f"only a sparse instruction has metadata, and this is {self.op.spelling}")


class ProductOfKind(Product):
    """That of an instruction with a .kind."""

    compared = (*Product.compared, TCGEN05)
    is_packed: bool

    def rule_on(self, card: Architecture, instruction: str) -> Arithmetic:
        a, b, d = map(self.element, "abd")
        if instruction == TCGEN05:
            card.require(tensor_memory.REQUIRES, instruction)
        elif min(a.bits, b.bits) >= 8 and not self.scale:
            return arithmetic(card, instruction, a, b, d)
        elif instruction != "mma" or not card.has("sm_120f"):
            raise UnsupportedError(f"{instruction} on {card} has no fp6, fp4 or scales")
        return rule_for(card, a, b, d, self.scale, self.is_packed)


def named(operand: str) -> str:
    return f"{operand[-1].upper()}'s scales" if operand in SCALES else operand.upper()


def never_written(operand: str) -> str:
    return f"some of {named(operand)} here was never written; a GPU would have other values than these"
