"""ldmatrix and stmatrix, found by solving the register layout against the instruction's own fragment layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.banks import ROW_BYTES, WORD_BYTES
from lanewise.specs.fragments import MATRIX_COUNTS, MATRIX_REQUIRES, matrix_fragment, matrix_suppliers

from .call import MATRIX_BITS, CopyCall, CopyStep, Declined
from .registry import Predicate, copy_variant
from .requirements import describe_narrowing

PRIORITY = 25
SIDE = 8

Share = tuple[int, ...]  # the slots in which each lane has its 32 bits of one matrix


class _Solver:
    """Which groups of slots are, across each warp, a matrix of 8 rows of 16 bytes that are whole in memory."""

    def __init__(self, call: CopyCall, offsets: np.ndarray, trans: bool) -> None:
        self.call, self.offsets, self.trans = call, offsets, trans
        self.count = WORD_BYTES // call.itemsize
        halves = np.argsort(matrix_fragment(1, trans).table.ravel()).reshape(SIDE, SIDE, 1)
        # holders[row, column] is count × lane + the place in the lane's share
        self.holders = (2 * halves + np.arange(2)).reshape(SIDE, -1)[:, :: call.itemsize] // call.itemsize
        self.table = call.table.reshape(-1, WARP_SIZE, call.table.shape[1])

    def matrix(self, share: Share) -> np.ndarray:
        """(warps, rows, columns): the elements that the instruction would put side by side."""
        return self.table[:, :, share].reshape(len(self.table), -1)[:, self.holders]

    def _broken_rows(self, share: Share) -> np.ndarray:
        elements = self.matrix(share)
        offsets = self.offsets[:, elements]
        in_a_row = np.arange(elements.shape[-1])
        broken = (offsets - offsets[..., :1] != in_a_row).any(axis=(0, 3)) | (elements < 0).any(axis=2)
        return broken & (elements.max(axis=(1, 2)) >= 0)[:, None]

    def _options(self, slot: int, others: list[int]) -> Iterator[Share]:
        if self.count == 2:
            yield from (share for other in others for share in ((slot, other), (other, slot)))
        elif len(others) >= self.count - 1:
            # Without trans, a lane's share is one aligned word of memory.
            places = self.offsets[0, self.call.table[np.argmax(self.call.table[:, slot] >= 0)]]
            nearest = sorted(others, key=lambda other: places[other] // self.count != places[slot] // self.count)
            yield tuple(sorted([slot, *nearest[: self.count - 1]], key=places.__getitem__))

    def shares(self) -> list[Share]:
        waiting = [int(slot) for slot in np.flatnonzero((self.table >= 0).any(axis=(0, 1)))]
        shares = []
        while waiting:
            slot = waiting.pop(0)
            share = next((share for share in self._options(slot, waiting) if not self._broken_rows(share).any()), None)
            if share is None:
                raise Declined(self._why_not(slot, waiting))
            waiting = [other for other in waiting if other not in share]
            shares.append(share)
        return shares

    def _why_not(self, slot: int, others: list[int]) -> str:
        name = "with trans" if self.trans else "without trans"
        if (share := next(self._options(slot, others), None)) is None:
            return f"{name}, slot {slot} has no partner to fill a register"
        warp, row = np.argwhere(self._broken_rows(share))[0]
        elements = self.matrix(share)[warp, row]
        lanes = sorted(set((self.holders[row] // self.count).tolist()))
        if (elements < 0).any():
            return f"{name}, lanes {lanes} would share a row, and not all of them hold an element in slot {slot}"
        offsets = next(found for found in self.offsets[:, elements] if (np.diff(found) != 1).any()).tolist()
        return f"{name}, lanes {lanes} would share one 16-byte row, and their elements are at offsets {offsets}"


def _solve(call: CopyCall) -> tuple[_Solver, list[Share]]:
    offsets, reasons = call.offsets(call.memory), []
    for trans in (False, True) if call.itemsize == 2 else (False,):  # it is 16-bit elements that are transposed
        solver = _Solver(call, offsets, trans)
        try:
            return solver, solver.shares()
        except Declined as reason:
            reasons.append(str(reason))
    raise Declined("; ".join(reasons))


def _batches(solver: _Solver, shares: list[Share]) -> Iterator[list[Share]]:
    """The widest instructions that the matrices fill. One instruction's matrices are in the same warps."""
    by_warps: dict[bytes, list[Share]] = {}
    for share in shares:
        by_warps.setdefault((solver.matrix(share)[:, 0, 0] >= 0).tobytes(), []).append(share)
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
    solver, shares = _solve(call)
    make = call.ldmatrix if call.memory is call.source else call.stmatrix
    steps = []
    for batch in _batches(solver, shares):
        starts = np.hstack([solver.matrix(share)[:, :, 0] for share in batch])
        # The lanes that supply no row repeat one, as sm_75 needs a valid address in every lane.
        row = matrix_suppliers(len(batch)).element(np.arange(WARP_SIZE) % starts.shape[1], 0)
        steps.append(make(starts[:, row].ravel(), [slot for share in batch for slot in share], solver.trans))
    return steps


def _predicates(instruction: str, scope: str) -> dict[str, Predicate]:
    spaces = ("shared", "register") if instruction == "ldmatrix" else ("register", "shared")
    target, sizes = MATRIX_REQUIRES[instruction], " or ".join(f"b{bits}" for bits in MATRIX_BITS[instruction])
    return {
        "architecture": lambda call: call.arch.has(target) or f"{instruction} requires {target}",
        "scope": lambda call: call.scope == scope or f"it is for {scope} scope, not {call.scope}",
        "direction": lambda call: (
            (call.source.space, call.destination.space) == spaces or "it copies {} to {}".format(*spaces)
        ),
        "element size": lambda call: (
            call.memory.element.bits in MATRIX_BITS[instruction]
            or f"it moves {sizes} elements, not {call.memory.element}"
        ),
        "whole warps": lambda call: call.threads % WARP_SIZE == 0 or f"the scope has {call.threads} threads",
        "all lanes active": lambda call: not call.narrowed or describe_narrowing(call),
    }


for _scope in ("warp", "warpgroup", "cta"):
    for _instruction in ("ldmatrix", "stmatrix"):
        copy_variant(f"{_scope}_{_instruction}", PRIORITY, _predicates(_instruction, _scope))(lower)
