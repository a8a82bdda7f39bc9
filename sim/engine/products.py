"""A wgmma that reads shared memory and gives its result only at the wait.

Until then its registers hold tickets: NaNs that name the product and the register. Compilers move accumulators about
in flight, and a ticket goes where its value would. The wait redeems it, and any other use of it computes garbage.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.isa.effects import Control
from lanewise.sim.program.steps import Program, Step

from .lanes import LANE, Lanes

if TYPE_CHECKING:
    from .group import Group

MOST_HELD = 256  # by one team, after which those of the lanes that issue another are complete
_NAN, _NUMBERS, _REGISTERS = 0xFFA00000, 1 << 14, 1 << 7
_SALT = LANE * 0x9E377 % (_NUMBERS * _REGISTERS)  # by lane, so that no real result is taken for a ticket


@dataclass(frozen=True)
class TicketHolders:
    """Where in a program tickets can be. Only the entry's wgmma are late."""

    slots: frozenset[int]
    escapes: frozenset[int]  # the steps that would take a ticket apart or out of reach, before which all are redeemed

    @staticmethod
    @lru_cache(maxsize=8)
    def of(program: Program) -> TicketHolders:
        steps = program.routines[0].steps
        reached = [slot for step in steps if step.effects.issues == "wgmma" for slot in step.writes]
        copies: dict[int, list[int]] = defaultdict(list)
        slots = set(reached)
        for step in filter(_copies_a_register, steps):
            copies[step.reads["a"][0]] += step.writes
        for slot in reached:
            reached += [other for other in copies[slot] if other not in slots]
            slots.update(copies[slot])

        def is_escape(step: Step) -> bool:
            if step.control is Control.CALL:
                return bool(slots)
            spills = any(access.space in ("local", "param") for access in step.effects.accesses)
            return (spills or step.effects.moves) and not _copies_a_register(step) and not slots.isdisjoint(step.used)

        return TicketHolders(frozenset(slots), frozenset(step.pc for step in steps if is_escape(step)))


def _copies_a_register(step: Step) -> bool:
    if not (step.effects.moves and len(step.reads["a"]) == len(step.writes) == 1):
        return False
    return all(step.routine.registers[slot].type.bits == 32 for slot in (*step.reads["a"], *step.writes))


@dataclass(eq=False)
class LateProduct:
    lanes: Lanes
    operands: list[Any]
    claims: list[list[Claim]]  # for each register of the accumulator that it starts from
    groups: Array  # for each thread of the batch, how many groups it had committed before
    unredeemed: Array  # a mask in the shape of its lanes
    results: Any = None

    def is_due(self, complete: Array) -> Array:
        return self.unredeemed & (self.lanes.take(self.groups) < self.lanes.take(complete))

    def run(self) -> None:
        """Those whose tickets it holds must have run."""
        if self.results is None:
            lanes, (d, *rest) = self.lanes, self.operands
            d = [_redeemed(lanes, *pair) for pair in zip(d, self.claims, strict=True)]
            self.results = lanes.step.form.meaning(lanes, lanes.step.op, d, *rest)
            self.operands, self.claims = [], []


Claim = tuple[LateProduct, int, Array | None]  # a product's register, and the warps that hold its ticket (None: all)


def _redeemed(lanes: Lanes, values: Array, claims: list[Claim]) -> Array:
    for product, register, warps in claims:
        result, own = product.results[register].view(np.uint32), product.lanes
        for axis, (has, wanted) in enumerate(((own.ctas, lanes.ctas), (own.warps, lanes.warps))):
            if has is not wanted and result.shape[axis] > 1:
                result = result.take(np.searchsorted(has, wanted).clip(max=len(has) - 1), axis)
        values = result if warps is None else np.where(warps, result, values)
    return values


class LateProducts:
    """Those of one batch that are not yet redeemed."""

    def __init__(self, holders: TicketHolders) -> None:
        self.slots = holders.slots
        self.by_number: dict[int, LateProduct] = {}  # oldest first
        self._numbers = (number % _NUMBERS for number in count())

    def issue(self, lanes: Lanes, operands: list[Any], groups: Array) -> Any:
        step = lanes.step
        if lanes.group.frame.caller:
            return step.form.meaning(lanes, step.op, *operands)
        claims = [list(self._claims(lanes, values)) for values in operands[0]]
        product = LateProduct(copy.copy(lanes), operands, claims, groups, lanes.active)
        if len(earlier := self._of_team(lanes)) >= MOST_HELD:
            for other in earlier:
                other.run()
            self._redeem(lanes, earlier)
            threads = np.zeros(groups.shape, bool)
            threads.flat[lanes.threads[lanes.active]] = True
            self._forget({other: other.lanes.take(threads) for other in earlier})
        number = next(number for number in self._numbers if number not in self.by_number)
        self.by_number[number] = product
        registers = np.arange(len(step.writes), dtype=np.uint32).reshape(-1, 1, 1, 1)
        return (_NAN + number * _REGISTERS + registers) ^ _SALT

    def wait(self, lanes: Lanes, complete: Array, in_warpgroup: Array) -> None:
        """Each gives a number of groups for every thread: those it waits for, and those its warpgroup does."""
        products, teams = list(self.by_number.values()), set()
        needed = []
        for product in reversed(products):
            if product.results is None and (product.lanes.group.team in teams or product.is_due(in_warpgroup).any()):
                teams.add(product.lanes.group.team)
                needed.append(product)
        for product in reversed(needed):
            product.run()
        due = {product: mask for product in self._of_team(lanes) if (mask := product.is_due(complete)).any()}
        if due:
            self._redeem(lanes, list(due))
            self._forget(due)

    def settle(self, groups: list[Group]) -> None:
        """Completes every product of the team whose groups these are."""
        if products := self._of_team(Lanes(groups[0])):
            for product in products:
                product.run()
            for group in groups:
                if not group.frame.caller:
                    self._redeem(Lanes(group), products)
            self._forget({product: product.unredeemed for product in products})

    def _of_team(self, lanes: Lanes) -> list[LateProduct]:
        return [product for product in self.by_number.values() if product.lanes.group.team == lanes.group.team]

    def _claims(self, lanes: Lanes, values: Array) -> Iterator[Claim]:
        if values.shape[2] == 1 or not self.by_number:
            return
        named = (values ^ _SALT) - np.uint32(_NAN)
        if lanes.mask is not None:  # lanes that are elsewhere hold anything
            lowest = np.where(lanes.mask, named, ~np.uint32(0)).min(2, keepdims=True)
            named = np.where(lanes.mask, named, lowest)
        first = named[..., :1]
        holds = (first < _NUMBERS * _REGISTERS) & (named == first).all(2, keepdims=True)
        for ticket in set(first[holds].tolist()):
            if product := self.by_number.get(ticket // _REGISTERS):
                warps = holds & (first == ticket)
                yield product, ticket % _REGISTERS, None if warps.all() else warps

    def _redeem(self, lanes: Lanes, products: list[LateProduct]) -> None:
        registers, complete = lanes.group.registers, set(products)
        for slot in self.slots:
            claims = [claim for claim in self._claims(lanes, registers[slot]) if claim[0] in complete]
            registers[slot] = _redeemed(lanes, registers[slot], claims)

    def _forget(self, redeemed: dict[LateProduct, Array]) -> None:
        for product, mask in redeemed.items():
            product.unredeemed = product.unredeemed & ~mask
        self.by_number = {number: product for number, product in self.by_number.items() if product.unredeemed.any()}
