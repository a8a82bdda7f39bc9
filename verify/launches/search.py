"""Looks for the smallest thread and sizes at which an instruction goes wrong, and makes sure that it does."""

from __future__ import annotations

import math
from dataclasses import replace

from lanewise.ptx.launches.launch import Launch
from lanewise.sim.engine.faults import Kind
from lanewise.sim.isa.decoded import Decoded
from lanewise.specs.architectures import WARP_SIZE
from lanewise.verify.proof import Proof, given, named
from lanewise.verify.terms.evaluation import Point, smallest, substitute
from lanewise.verify.terms.solver import Undecided, find, find_smallest
from lanewise.verify.terms.terms import (
    Value,
    all_of,
    any_of,
    conjuncts,
    equal,
    larger,
    less,
    negate,
    unknown,
    unknowns,
)

from .executor import SymbolicExecutor
from .symbolic_launch import SymbolicLaunch
from .visits import Visit
from .witness import CROWDED, Witnesses

PATIENCE = 3  # after z3 has reached its limit so often, each further question gets a tenth of it
QUICK = 0.1

Answer = Proof | Undecided | None  # a refutation, a doubt, or neither


class Search:
    def __init__(self, world: SymbolicLaunch, timeout: float, only: str) -> None:
        self.world, self.timeout = world, timeout
        self.executor = SymbolicExecutor(world, {})
        self.witnesses = Witnesses(world, world.arch.name, only)
        self.timeouts = 0
        self.assumed: dict[str, None] = {}
        self.order = [*world.assumptions.unknowns, *world.cta[::-1], world.warp, world.lane]

    def is_impossible(self, condition: Value) -> bool:
        """For a question on the side, which gets little effort."""
        return find(condition, self.timeout * QUICK) is None

    def counterexample(self, reached: Value, wrong: Value) -> Point | Undecided | None:
        """The smallest way to go wrong. Most accesses are right however they are reached, so that is asked first."""
        timeout = self.timeout * (QUICK if self.timeouts >= PATIENCE else 1)
        facts, involved = conjuncts(reached), set(unknowns(wrong))
        near = [fact for fact in facts if involved.union(self.order).issuperset(unknowns(fact))]
        if len(near) < len(facts) and find(all_of(wrong, *near), timeout * QUICK) is None:
            return None
        condition = all_of(reached, wrong)
        hidden = [
            term for term in unknowns(wrong) if term in self.executor.reasons and term not in self.executor.iterations
        ]
        point = find(condition, timeout) if hidden else find_smallest(condition, self.order, timeout)
        self.timeouts += isinstance(point, Undecided)
        if hidden and point is not None:
            return Undecided(f"it depends on {self.executor.reasons[hidden[0]]}")
        if not isinstance(point, dict):
            return point
        if self._may_trap(point):  # in a thread that would stop the launch before this one shows its fault
            point = (
                found
                if isinstance(found := find_smallest(self._spared(condition), self.order, timeout), dict)
                else point
            )
        return {term: smallest(term) for term in self.order} | point

    def _may_trap(self, point: Point) -> bool:
        """Whether a thread of the counterexample's CTA may."""
        launch = {term: point.get(term, smallest(term)) for term in self.order[:-2]}
        return not self.is_impossible(*substitute([any_of(*self.executor.traps)], launch))

    def _spared(self, condition: Value) -> Value:
        """The condition, and that neither the first thread of the CTA traps nor the last."""
        world, reasons = self.world, self.executor.reasons
        traps = [trap for trap in self.executor.traps if reasons.keys().isdisjoint(unknowns(trap))]
        corners = (divmod(thread, WARP_SIZE) for thread in (0, math.prod(world.launch.block) - 1))
        fired = [trap for w, lane in corners for trap in substitute(traps, {world.warp: w, world.lane: lane})]
        return all_of(condition, negate(any_of(*fired)))

    def is_exact(self, point: Point, *values: Value) -> bool:
        """Whether a thread really gets there: nothing was left free, and each loop runs that far."""
        free = [term for term in unknowns(*values) if term in self.executor.reasons]
        for term in free:
            if term not in self.executor.iterations:
                return False
            if trips := point.get(term, 0):
                if term not in self.executor.continues:
                    return False
                earlier = unknown("an earlier iteration", 0, trips - 1)
                ends = negate(self.executor.continues[term](earlier))
                needed = [t for t in unknowns(ends) if t is not earlier]
                if any(t in self.executor.reasons and t not in free for t in needed):
                    return False
                (ends,) = substitute([ends], {t: point.get(t, smallest(t)) for t in needed})
                if not self.is_impossible(ends):
                    return False
        return not self._may_trap(point)

    def confirmed(
        self, decoded: Decoded, visit: Visit, wrong: Value, point: Point, story: str, unseen: str = ""
    ) -> Proof | Undecided:
        """A refutation, if the simulator shows the fault, or if it is certain and the simulator cannot: `unseen`."""
        witness = self.witnesses.at(point)
        proof = self.refuted(visit, point, story, witness.launch)
        if decoded.instruction.line in witness.faulty_lines:
            return proof
        if (note := witness.trouble or unseen) and not witness.stopped and self.is_exact(point, visit.reached, wrong):
            return replace(proof, notes=(note,))
        outcome = witness.trouble or "the simulator shows no such fault with this launch's data"
        return Undecided(f"could not rule out that {proof.detail}; {outcome}")

    def shown(self, visit: Visit, point: Point, story: str) -> Proof | None:
        """A refutation, only if the simulator stops at the instruction, or the checker finds it invalid."""
        instruction, witness = visit.decoded.instruction, self.witnesses.at(point)
        is_faulty = instruction.line in witness.faulty_lines
        launch = witness.launch if is_faulty else self.witnesses.reports(point, instruction, Kind.INVALID_OPERAND)
        return self.refuted(visit, point, story, launch) if launch else None

    def shown_crowded(self, visit: Visit, point: Point, story: str) -> Proof | None:
        """A refutation, if the simulator shows the fault when another CTA has the lowest columns of tensor memory."""
        witness = self.witnesses.at(point, CROWDED)
        if visit.decoded.instruction.line not in witness.faulty_lines:
            return None
        note = f"an allocation need not start at column 0: the simulator shows this with schedule={CROWDED}"
        return replace(self.refuted(visit, point, story, witness.launch), notes=(note,))

    def assumes(self, statement: str, doubt: Value) -> bool:
        """Takes an order for granted, if threads poll and the checker finds nothing where it is in doubt."""
        point = self.counterexample(doubt, 1)
        if not isinstance(point, dict):
            return point is None
        if not any(decoded.effects.polls for decoded in self.executor.code.values()):
            return False
        if self.witnesses.findings(point) or any(self.witnesses.at(point, seed).trouble for seed in (None, CROWDED)):
            return False
        self.assumed[statement] = None
        return True

    def refuted(self, visit: Visit, point: Point, story: str, launch: Launch | None = None) -> Proof:
        world = self.world
        values = named(point, world.assumptions.unknowns)
        cta = tuple(point[id] for id in world.cta)
        ids = {"cta": cta, "warp": point[world.warp], "lane": point[world.lane]}
        trips = "".join(f", in iteration {point.get(term, 0)} of its loop," for term in visit.iterations[-1:])
        detail = f"{given(values)}CTA {cta}, warp {ids['warp']}, lane {ids['lane']}{trips} {story}"
        return Proof("", "refuted", detail, values | ids, launch=launch)

    def least(self, condition: Value, point: Point) -> str:
        """A line to say that no smaller sizes go wrong, if z3 can show that."""
        sizes = self.world.assumptions.unknowns
        smaller: Value = 0
        for term in reversed(sizes):
            smaller = any_of(less(larger(term, -term), abs(point[term])), all_of(equal(term, point[term]), smaller))
        if not sizes or not self.is_impossible(all_of(condition, smaller)):
            return ""
        values = ", then ".join(f"{name} = {value}" for name, value in named(point, sizes).items())
        return f"\nthe least size at which it fails is {values}"
