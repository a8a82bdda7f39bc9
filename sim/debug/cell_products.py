"""The matrices of a tcgen05.mma, put together from the shared and tensor memory of its CTA or its pair."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from lanewise.sim.engine.tensor_memory import CellSpan
from lanewise.sim.instructions.tcgen05.issue import Issue
from lanewise.sim.instructions.tcgen05.multiplication import IssuedMma, Unpack, multiplications, whole
from lanewise.sim.instructions.tensor.matrices import unpacked
from lanewise.sim.origins.follower import UNDEFINED, Follower
from lanewise.sim.origins.marks import opaque
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.swizzle import CHUNK_BYTES
from lanewise.specs.types import ElementType

from .products import SCALES, TCGEN05, Bits, Dot, ProductOfKind, named, never_written
from .session import Visit
from .state import ClusterState

_UNDEFINED = opaque(UNDEFINED)


@dataclass(frozen=True)
class _MarkedIssue(Issue):
    """Gives the marks of the bytes that an `Issue` gives."""

    follower: Follower

    def bytes_in(self, cells: CellSpan) -> np.ndarray:
        return self.follower.cell_marks(self.lanes.batch, cells.indices)

    def chunks(self, role: str, addresses: np.ndarray) -> np.ndarray:
        (span,) = self.lanes.reach(self.in_members(addresses), CHUNK_BYTES, role=role, per_warp=True)
        return self.follower.read(self.lanes.batch, span, CHUNK_BYTES).reshape(-1, *addresses.shape, CHUNK_BYTES)


def _unpacked_marks(marks: np.ndarray, bits: int, count: int) -> np.ndarray:
    """An element has the mark of the byte that it starts in, unless it ends in an undefined one."""
    first, last = (marks[..., (np.arange(count) * bits + bit) // 8] for bit in (0, bits - 1))
    return np.where(last == _UNDEFINED, last, first)


class CellProduct(ProductOfKind):
    """The one that a warp's first active lane issues.

    Tensor memory has several copies of the scales, and may have two of A. Each serves a part of D.
    """

    instruction = TCGEN05

    def __init__(self, state: ClusterState, follower: Follower, arrival: Visit, rank: int, warp: int) -> None:
        lanes, own = arrival.lanes, np.flatnonzero(arrival.active[rank, warp])
        if not own.size:
            raise InputError(f"no lane of warp {warp} executes {lanes.place}; follow the warp that issues it")
        issuer = lanes.only(lanes.threads == state.thread_number(rank, warp, own[0]))
        self.op, self.warp = arrival.step.op, warp
        self.values = next(multiplications(issuer, self.op, *lanes.sources()))
        issue, self.what = self.values.issue, self.values.what
        issue.lanes.observer = None  # looking is no part of the run
        self.marked = replace(self.values, issue=_MarkedIssue(issue.lanes, issue.members, follower))
        self.shape, self.scale = (self.what.path.m, self.what.path.n), self.what.scale
        self.is_packed = self.what.a.is_packed

    def element(self, operand: str) -> ElementType:
        if operand in SCALES and self.scale:
            return self.scale
        return {"a": self.what.a.type, "b": self.what.b.type}.get(operand, self.what.d)

    def _as_d(self, stack: np.ndarray) -> np.ndarray:
        path = self.what.path
        return stack.reshape(path.ctas, path.parts, path.rows, -1).swapaxes(1, 2).reshape(*self.shape, -1)

    def _copies(self, source: IssuedMma, unpack: Unpack, operand: str) -> np.ndarray:
        """By copy, row, column and byte. A's serve equal runs of D's columns, and B's of its rows."""
        path = self.what.path
        if operand == "c":
            return self._as_d(source.old())[None] * source.keeps
        stack = source.scales(operand) if operand in SCALES else source.factors(unpack)[operand == "b"]
        if operand[-1] == "a":
            by_part = stack.reshape(path.ctas, path.parts, path.rows, *stack.shape[2:]).swapaxes(0, 1)
            return by_part.reshape(path.parts, path.m, *stack.shape[2:])
        stack = stack.swapaxes(1, 2) if operand in SCALES else stack
        depth, _, size = stack.shape[1:]
        by_part = stack.reshape(path.ctas, path.parts, -1, *stack.shape[1:])
        return np.moveaxis(by_part, 1, 3).reshape(-1, depth, path.n, size)

    def _bits(self, operand: str) -> Bits:
        """Of each copy."""
        data, marks = self._copies(self.values, unpacked, operand), self._copies(self.marked, _unpacked_marks, operand)
        return whole(np.ascontiguousarray(data)), (marks != _UNDEFINED).all(-1)

    def stored(self, operand: str) -> Bits:
        bits, known = self._bits(operand)
        return bits[0], (known & (bits == bits[0])).all(0)

    def marks(self, follower: Follower, operand: str) -> np.ndarray:
        marks = self._copies(self.marked, _unpacked_marks, operand)
        return np.where((marks == _UNDEFINED).any(0), _UNDEFINED, marks[0])

    def holders(self, operand: str) -> np.ndarray:
        return np.full(self.stored(operand)[0].shape, -1)

    def _operands(self) -> tuple[str, ...]:
        return "a", "b", *(SCALES if self.scale else ())

    def _disabled(self) -> tuple[np.ndarray, Bits]:
        """Which elements of D stay as they are, and what all of them are now."""
        values, marks = (self._as_d(source.old()) for source in (self.values, self.marked))
        where = self._as_d(self.values.disabled())[..., 0] if self.values.masks else np.zeros(self.shape, bool)
        return where, (whole(values), (marks != _UNDEFINED).all(-1))

    def result(self) -> Bits:
        known = self.stored("c")[1]
        for operand in self._operands():
            axis = int(operand[-1] == "a")  # of D, along which its copies take turns
            lines = np.asarray(self._bits(operand)[1].all(axis + 1))
            known = known & (lines.T if axis else lines).repeat(self.shape[axis] // len(lines), axis)
        with np.errstate(all="ignore"):
            bits = self._as_d(self.values.result())[..., 0].astype(self.what.d.raw)
        disabled, (_, was_known) = self._disabled()
        return bits, np.where(disabled, was_known, known)

    def dot(self, row: int, column: int) -> Dot:
        what, picked, notes = self.what, {}, []
        types, (disabled, old) = (what.a.type, what.b.type, what.d), self._disabled()
        for operand in self._operands():
            axis, (bits, known) = int(operand[-1] == "a"), self._bits(operand)
            copy, line = (row, column)[axis] * len(bits) // self.shape[axis], np.s_[row] if axis else np.s_[:, column]
            picked[operand] = bits[copy][line]
            if not known[copy][line].all():
                notes.append(never_written(operand))
            elif any((other[line] != picked[operand]).any() for other in bits):
                notes.append(f"the copies of {named(operand)} in tensor memory differ; this element uses copy {copy}")
        is_disabled = bool(disabled[row, column])
        c, is_known = (np.array(x[row, column]) for x in (old if is_disabled else self.stored("c")))
        if negated := [name for name, factor in (("A", what.a), ("B", what.b)) if factor.is_negated]:
            notes.append(f"the instruction negates {' and '.join(negated)}, which is shown in the signs")
        notes = [*(() if is_disabled else notes), *(() if is_known else [never_written("c")])]
        a, b, *scales = picked.values()
        a, b, halvings = what.a.signed(a), what.b.signed(b), self.values.halvings * self.values.keeps
        return Dot(a, b, c, types, list(range(len(a))), tuple(notes), tuple(scales), halvings, is_disabled)

    def multiply(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        return self.values.product(a, b, c)
