"""One execution of an instruction, with the marks and the bits of all that it reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx import ir
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.isa.table import Op, Role
from lanewise.sim.program.steps import Step

from .marks import CONSTANT, bytes_of, side_by_side, size_of


@dataclass(frozen=True)
class Fetched:
    """What one access read, by (CTA, warp, lane or piece, byte). Absent lanes have constant zeros."""

    marks: Array
    bits: Array | None = None  # kept only where the instruction does arithmetic on memory
    role: str | None = None


@dataclass(frozen=True)
class Exchanged:
    """The operand `a` of all the lanes in a warp-level instruction, which may stand at different copies of it."""

    marks: Array
    bits: Array
    members: Array  # a word for each lane, with a bit for each that takes part with it
    source: Array | None  # in a shuffle, the lane that each reads


@dataclass
class Execution:
    lanes: Lanes
    step: Step
    marked: dict[str, Array]  # by role, for the sources that have marks: the bytes of their items, end to end
    values: dict[str, Any]  # every source, as the meaning gets it
    fetched: list[Fetched] = field(default_factory=list)
    stores: int = 0  # how many it has made, or for a copy how many since it last read
    storing: Array = field(default_factory=lambda: CONSTANT)  # the marks of the store that it is making
    exchanged: Exchanged | None = None
    map_elements: dict[int, str] = field(default_factory=dict)  # by CTA: the type in the tensor map that it last read

    @property
    def op(self) -> Op:
        return self.step.op

    def role(self, name: str) -> Role:
        return next(role for role in self.step.form.sources if role.name == name)

    def marks(self, name: str) -> Array:
        if name in self.marked:
            return self.marked[name]
        role = self.role(name)
        return np.zeros((1, 1, 1, size_of(role.type_in(self.op)) * (role.count_in(self.op) or 1)), np.int64)

    def bits(self, name: str) -> Array:
        """As bytes, laid out as `marks` are."""
        value = self.values[name]
        items = [value] if self.role(name).count_in(self.op) is None else value
        return side_by_side([bytes_of(item) for item in items])

    def result(self) -> Array:
        """The bytes of the first register that it has written."""
        return bytes_of(self.lanes.group.registers[self.step.writes[0]])

    def is_negated(self, name: str) -> bool:
        """Whether a predicate is written with a `!`, which its bits show and its marks do not."""
        return isinstance(self.step.operands[name], ir.Not)

    def has_data(self, *names: str) -> Array:
        """The lanes in which these sources, or by default any, depend on the inputs."""
        found = np.zeros((1, 1, 1), bool)
        for name in names or self.marked:
            if name in self.marked:
                found = found | (self.marked[name] > 0).any(-1)
        return found

    @property
    def payload(self) -> str | None:
        """The operand that a store or an atomic takes to memory: its one vector."""
        if self.step.effects.copies or self.step.effects.modes.isdisjoint(("write", "update")):
            return None
        return next((role.name for role in self.step.form.sources if role.count and not role.mark), None)
