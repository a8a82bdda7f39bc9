"""ldmatrix and stmatrix, found by solving the register layout against the instruction's own fragment layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.banks import ROW_BYTES
from lanewise.specs.fragments import MATRIX_COUNTS, MATRIX_REQUIRES, matrix_fragment, matrix_suppliers

from .call import CopyCall, CopyStep, Declined
from .registry import Predicate, copy_variant
from .requirements import describe_narrowing

PRIORITY = 25
SIDE = 8

Pair = tuple[int, int]  # the two slots in which each lane has its share of one matrix


class _Solver:
    """Which pairs of slots are, across each warp, an 8 × 8 matrix whose rows are whole in memory."""

    def __init__(self, call: CopyCall, offsets: np.ndarray, trans: bool) -> None:
        self.call, self.offsets, self.trans = call, offsets, trans
        # holders[row, column] is 2 × lane + half
        self.holders = np.argsort(matrix_fragment(1, trans).table.ravel()).reshape(SIDE, SIDE)
        self.table = call.table.reshape(-1, WARP_SIZE, call.table.shape[1])

    def matrix(self, pair: Pair) -> np.ndarray:
        """(warps, rows, columns): the elements that the instruction would put side by side."""
        return self.table[:, :, pair].reshape(len(self.table), -1)[:, self.holders]

    def _broken_rows(self, pair: Pair) -> np.ndarray:
        elements = self.matrix(pair)
        offsets = self.offsets[:, elements]
        broken = (offsets - offsets[..., :1] != np.arange(SIDE)).any(axis=(0, 3)) | (elements < 0).any(axis=2)
        return broken & (elements.max(axis=(1, 2)) >= 0)[:, None]

    def pairs(self) -> list[Pair]:
        waiting = [int(slot) for slot in np.flatnonzero((self.table >= 0).any(axis=(0, 1)))]
        pairs = []
        while waiting:
            slot = waiting.pop(0)
            options = (pair for other in waiting for pair in ((slot, other), (other, slot)))
            pair = next((pair for pair in options if not self._broken_rows(pair).any()), None)
            if pair is None:
                raise Declined(self._why_not(slot, waiting))
            waiting.remove(sum(pair) - slot)
            pairs.append(pair)
        return pairs

    def _why_not(self, slot: int, others: list[int]) -> str:
        name = "with trans" if self.trans else "without trans"
        if not others:
            return f"{name}, slot {slot} has no partner to fill a register"
        warp, row = np.argwhere(self._broken_rows((slot, others[0])))[0]
        elements = self.matrix((slot, others[0]))[warp, row]
        lanes = sorted(set((self.holders[row] // 2).tolist()))
        if (elements < 0).any():
            return f"{name}, lanes {lanes} would share a row, and not all of them hold an element in slot {slot}"
        offsets = next(found for found in self.offsets[:, elements] if (np.diff(found) != 1).any()).tolist()
        return f"{name}, lanes {lanes} would share one 16-byte row, and their elements are at offsets {offsets}"


def _solve(call: CopyCall) -> tuple[_Solver, list[Pair]]:
    offsets, reasons = call.offsets(call.memory), []
    for trans in (False, True):
        solver = _Solver(call, offsets, trans)
        try:
            return solver, solver.pairs()
        except Declined as reason:
            reasons.append(str(reason))
    raise Declined("; ".join(reasons))


def _batches(solver: _Solver, pairs: list[Pair]) -> Iterator[list[Pair]]:
    """The widest instructions that the matrices fill. One instruction's matrices are in the same warps."""
    by_warps: dict[bytes, list[Pair]] = {}
    for pair in pairs:
        by_warps.setdefault((solver.matrix(pair)[:, 0, 0] >= 0).tobytes(), []).append(pair)
    for waiting in by_warps.values():
        while waiting:
            count = max(count for count in MATRIX_COUNTS if count <= len(waiting))
            yield waiting[:count]
            waiting = waiting[count:]


def lower(call: CopyCall) -> Sequence[CopyStep]:
    if call.memory.alignment % ROW_BYTES:
        call.decline(
            f"rows must be 16-byte aligned, and {call.memory.name} is only {call.memory.alignment}-byte aligned"
        )
    solver, pairs = _solve(call)
    make = call.ldmatrix if call.memory is call.source else call.stmatrix
    steps = []
    for batch in _batches(solver, pairs):
        starts = np.hstack([solver.matrix(pair)[:, :, 0] for pair in batch])
        # The lanes that supply no row repeat one, as sm_75 needs a valid address in every lane.
        row = matrix_suppliers(len(batch)).element(np.arange(WARP_SIZE) % starts.shape[1], 0)
        steps.append(make(starts[:, row].ravel(), [slot for pair in batch for slot in pair], solver.trans))
    return steps


def _predicates(instruction: str, scope: str) -> dict[str, Predicate]:
    spaces = ("shared", "register") if instruction == "ldmatrix" else ("register", "shared")
    target = MATRIX_REQUIRES[instruction]
    return {
        "architecture": lambda call: call.arch.has(target) or f"{instruction} requires {target}",
        "scope": lambda call: call.scope == scope or f"it is for {scope} scope, not {call.scope}",
        "direction": lambda call: (
            (call.source.space, call.destination.space) == spaces or "it copies {} to {}".format(*spaces)
        ),
        "16-bit elements": lambda call: (
            call.memory.element.bits == 16 or f"it moves b16 elements, not {call.memory.element}"
        ),
        "whole warps": lambda call: call.threads % WARP_SIZE == 0 or f"the scope has {call.threads} threads",
        "all lanes active": lambda call: not call.narrowed or describe_narrowing(call),
    }


for _scope in ("warp", "warpgroup", "cta"):
    for _instruction in ("ldmatrix", "stmatrix"):
        copy_variant(f"{_scope}_{_instruction}", PRIORITY, _predicates(_instruction, _scope))(lower)
