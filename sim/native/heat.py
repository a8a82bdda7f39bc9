"""How a program is cut into regions, and which of them have run long enough to be worth compiling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate

from lanewise.sim.isa.effects import Control
from lanewise.sim.program.steps import Program, Step

from .region import NativeRegion
from .traits import Survey

USUAL_STEPS = 400  # of a region
MOST_STEPS = 4000  # a longer loop is cut

# Heat counts plain steps of the numpy engine, of 5 µs each. A region is hot when that is a fair part of compiling it.
LANES_PER_HEAT = 8192
BASE_HEAT = 8000
HEAT_PER_RESULT = 30  # as compiling takes time for each
ACCESS_WEIGHT = 4  # in plain steps
PRODUCT_WEIGHT = 2  # for each register of the result
WIDE = 16384  # lanes, from which numpy runs code without branches as fast as compiled code does


@dataclass(eq=False)
class Candidate:
    steps: Sequence[Step]
    cold: int  # the heat that it still lacks
    region: NativeRegion | None = None

    @cached_property
    def is_straight(self) -> bool:
        return all(step.control in (Control.NONE, Control.EXIT) for step in self.steps)

    def is_hot(self, lanes: int) -> bool:
        return self.cold <= 0 and not (lanes >= WIDE and self.is_straight)


class Candidates:
    """They last as long as the decoded program, so many small launches add up."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.turns = 0  # of the numpy engine
        self.by_pc: list[Candidate] = []
        for steps in (steps for routine in program.routines for steps in _regions(routine.steps)):
            results = sum(max(len(step.writes), 1) for step in steps)
            self.by_pc += [Candidate(steps, BASE_HEAT + HEAT_PER_RESULT * results)] * len(steps)

        self._weights = [0, *accumulate(map(_weight, program.steps))]  # of the steps before each

    def warm(self, first: int, count: int, lanes: int) -> None:
        """The numpy engine has had a turn. Its steps are taken to be consecutive."""
        self.turns += 1
        weight = self._weights[min(first + count, len(self.by_pc))] - self._weights[first]
        self.by_pc[first].cold -= count + weight * lanes // LANES_PER_HEAT

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.program)

    def region(self, candidate: Candidate) -> NativeRegion:
        if candidate.region is None:
            candidate.region = NativeRegion(candidate.steps, self.survey)
        return candidate.region


candidates_of = lru_cache(maxsize=32)(Candidates)


def _weight(step: Step) -> int:
    if step.effects.multiplies:
        return PRODUCT_WEIGHT * len(step.writes)
    return ACCESS_WEIGHT if step.effects.accesses else 1


def _regions(steps: Sequence[Step]) -> Iterator[Sequence[Step]]:
    """Whole loops, joined with what is round them while that is short."""
    ends = {
        step.next: step.pc + 1 for step in steps if step.control is Control.LATCH and step.pc - step.next < MOST_STEPS
    }
    first = start = steps[0].pc if steps else 0
    pc = start
    while pc < first + len(steps):
        end = ends.get(pc, pc + 1)
        if end - start > USUAL_STEPS and pc > start:
            yield steps[start - first : pc - first]
            start = pc
        pc = end
    if steps:
        yield steps[start - first :]
