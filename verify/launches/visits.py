"""What a walk records of each instruction that a proof is about."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from lanewise.ptx.ir import Operand, Register, Vector
from lanewise.sim.isa.decoded import Decoded, items_of
from lanewise.verify.terms.evaluation import evaluate
from lanewise.verify.terms.solver import find
from lanewise.verify.terms.terms import Term, Value, all_of, equal, negate, unsigned

from .footprints import Footprint, NotModelled, Read, footprints
from .induction import LEMMA_SECONDS
from .rules import Rule, Uniform, ruled_roles, rules
from .state import Provenance, State
from .symbolic_launch import SymbolicLaunch
from .tensor_operands import UsedColumns, deciding_role, tensor_demands

MAX_CASES = 16  # values of an instruction descriptor
WORD_BYTES = 4

Place = Callable[[Footprint], tuple[Footprint, Provenance]]


class Load(NamedTuple):
    instruction: int  # its id
    item: int  # of its vector


@dataclass(frozen=True)
class Visit:
    """One arrival at an instruction."""

    decoded: Decoded
    number: int  # a thread makes its visits in this order, but for those of a loop
    reached: Value
    together: Value  # as in `State`
    iterations: tuple[Term, ...]  # of the loops around it
    functions: tuple[str, ...]  # that are running
    given: Mapping[str, Value]  # the operands that have a rule, by role
    stored: Mapping[int, Value]  # by item, those words of a plain store that have terms
    footprints: tuple[tuple[Footprint, Provenance], ...] = ()
    rules: tuple[Rule | Uniform, ...] = ()
    columns: tuple[UsedColumns, ...] = ()
    outer_bounds: tuple[Footprint, ...] = ()  # of its writes, if it is not modelled

    def in_full(self, world: SymbolicLaunch, read: Read, targets: int, place: Place) -> Iterator[Visit]:
        """With what it touches and demands, for each value that its deciding operand can have."""
        decoded = self.decoded
        for reached, case in self._cases(read):
            found = [
                *footprints(decoded, world, case),
                *rules(decoded, world, case, targets),
                *tensor_demands(decoded, world, case),
            ]
            yield replace(
                self,
                reached=reached,
                footprints=tuple(place(each) for each in found if isinstance(each, Footprint)),
                rules=tuple(each for each in found if isinstance(each, Rule | Uniform)),
                columns=tuple(each for each in found if isinstance(each, UsedColumns)),
            )

    def _cases(self, read: Read) -> Iterator[tuple[Value, Read]]:
        operand, rest = self.decoded.operands.get(deciding_role(self.decoded) or ""), self.reached
        if operand is None or isinstance(value := unsigned(read(operand), 32), int):
            yield rest, read
            return
        for _ in range(MAX_CASES + 1):
            if not isinstance(point := find(rest, LEMMA_SECONDS), dict):
                break
            is_case = equal(value, number := evaluate(value, point))
            yield all_of(self.reached, is_case), _with(read, operand, number)
            rest = all_of(rest, negate(is_case))
        if point is not None:
            raise NotModelled(f"its instruction descriptor may have more than {MAX_CASES} values")


def _with(read: Read, operand: Operand, number: int) -> Read:
    return lambda other: number if other == operand else read(other)


def ruled_values(decoded: Decoded, read: Read) -> dict[str, Value]:
    operands = ((role, decoded.operands[role]) for role in ruled_roles(decoded))
    return {role: unsigned(read(item), 32) for role, item in operands if item and not isinstance(item, Vector)}


def stored_words(decoded: Decoded, state: State, relevant: Collection[Register]) -> dict[int, Value]:
    is_plain = decoded.op.opcode == "st" and not decoded.effects.is_asynchronous
    if not (is_plain and (source := decoded.operands.get("b")) and decoded.op.type.size == WORD_BYTES):
        return {}
    known = ((i, item) for i, item in enumerate(items_of(source)) if isinstance(item, Register) and item in relevant)
    return {i: unsigned(state.values[register], 32) for i, register in known if register in state.values}
