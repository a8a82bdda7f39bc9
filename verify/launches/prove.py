"""Proves, for each memory instruction of any PTX, that it is aligned and in bounds in every thread of a launch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx.launches.launch import Launch
from lanewise.sim.address_map import RANK_SHIFT
from lanewise.sim.engine.faults import Kind
from lanewise.sim.isa.decoded import Decoded
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.host import in_default_mode
from lanewise.verify.errors import Unfollowable
from lanewise.verify.proof import Proof, conjunction
from lanewise.verify.terms.evaluation import Point, evaluate
from lanewise.verify.terms.solver import DEFAULT_TIMEOUT, Undecided, check_timeout, find
from lanewise.verify.terms.terms import (
    Value,
    all_of,
    any_of,
    bounds,
    equal,
    is_,
    less,
    negate,
    signed,
    unsigned,
)

from .convergence import other
from .executor import SymbolicExecutor
from .footprints import Footprint, named_accesses
from .overflow import BITS, Cut
from .rules import Rule, Uniform, forbidden, left_out
from .state import Provenance
from .symbolic_launch import MemoryObject, Size, SymbolicLaunch
from .visits import Visit

if TYPE_CHECKING:
    from .columns import ColumnProver
    from .search import Answer

_LEGAL = "its operands are legal"


@in_default_mode
def prove_launch(
    launch: Launch,
    symbolic: Mapping[str, int | str] | Sequence[str] = (),
    *,
    grid: Size | Sequence[Size] | None = None,
    sizes: Mapping[str, Size] | None = None,
    shared_bytes: Size | None = None,
    assume: str | Sequence[str] = (),
    arch: str = "sm_90",
    timeout: float = DEFAULT_TIMEOUT,
) -> Proof:
    """A proof with one part for each memory instruction, for all CTAs, threads and values of the `symbolic` scalars.

    `symbolic` maps a name to an integer parameter's position or name. The grid, the buffers' `sizes` in bytes and
    `shared_bytes` may be expressions in those names. What the buffers hold is never assumed.
    """
    if not isinstance(launch, Launch):
        raise InputTypeError(f"prove_launch takes a Launch, not a {type(launch).__name__}")
    if not isinstance(symbolic, Mapping | Sequence) or not isinstance(sizes, Mapping | None):
        raise InputTypeError("symbolic and sizes are dicts, such as {'n': 3} and {'x': '4 * n'}")
    check_timeout(timeout)
    if not isinstance(symbolic, Mapping):
        symbolic = {name: name for name in ([symbolic] if isinstance(symbolic, str) else symbolic)}
    world = SymbolicLaunch(launch, symbolic, grid, sizes or {}, shared_bytes, assume, timeout, arch)
    return prove_world(world, timeout)


@in_default_mode
def prove_world(world: SymbolicLaunch, timeout: float, only: str = "") -> Proof:
    """`only` names a state space, and leaves out the instructions that do not name it."""
    if find(world.condition, timeout) is None:
        raise InputError("no launch meets the assumptions: the grid is empty or too large, or a size is out of range")
    prover = _Prover(world, timeout, only)
    parts = prover.parts()
    accesses = f"to {only} memory" if only else f"of {world.kernel.name}"
    claim = f"addresses only: every access {accesses} is aligned and in bounds"
    claim += "".join(f", and {clause}" for clause in prover.also_refuted)
    omitted = [*left_out(prover.executor.code.values()), *prover.omitted]
    proof = conjunction(claim, parts, (*world.statements, *prover.search.assumed))
    return replace(proof, notes=(*_specialised(world, proof), f"not covered: {'; '.join(omitted)}"))


def _specialised(world: SymbolicLaunch, proof: Proof) -> Iterator[str]:
    """Triton's code for a multiple of 16 is never run with any other value. Only its launches note their parameters."""
    for index, name in world.symbolic.items() if "parameters" in world.launch.notes else ():
        given, value = world.launch.args[index], proof.counterexample.get(name)
        if isinstance(given, np.integer) and isinstance(value, int) and not given % 16 and value % 16:
            yield f"Triton compiles for any multiple of 16 when {name} is {given}: if it did, assume {name} % 16 == 0"


@dataclass(frozen=True)
class _Target:
    """A place that an access may be meant for."""

    place: MemoryObject
    meant: Value  # the condition that it is
    offset: Value
    inside: Value


class _Prover:
    def __init__(self, world: SymbolicLaunch, timeout: float, only: str) -> None:
        # This loads every instruction, which proofs of layouts and copies can do without.
        from .search import Search

        self.world, self.only = world, only
        self.search = Search(world, timeout, only)
        self.also_refuted: dict[str, None] = {}  # what a refutation denies, if it is neither bounds nor alignment
        self.omitted: dict[str, None] = {}

    @property
    def executor(self) -> SymbolicExecutor:
        return self.search.executor

    def parts(self) -> list[Proof]:
        code = sorted(self.executor.instructions.values(), key=lambda decoded: decoded.instruction.line)
        spaces = {decoded: [access.space or "" for access in named_accesses(decoded)] for decoded in code}
        code = [decoded for decoded in code if not self.only or any(self.only in space for space in spaces[decoded])]
        try:
            self.columns = self._walk()
        except Unfollowable as reason:
            return [Proof(self.world.kernel.describe(decoded.instruction), "unknown", str(reason)) for decoded in code]
        proofs = {decoded: self._instruction(decoded) for decoded in code}
        # That a parameter is read from its own place, or that a barrier has a good number, is not worth a line.
        plain = {decoded for decoded in code if spaces[decoded] in ([], ["param"]) and not decoded.effects.columns}
        return [proof for decoded, proof in proofs.items() if not (proof and decoded in plain)]

    def _walk(self) -> ColumnProver:
        """Again, whenever a walk has shown that more loads get an address in tensor memory."""
        from .allocations import Allocations
        from .columns import ColumnProver

        while True:
            self.executor.walk()
            allocations = Allocations(self.search)
            if not (found := dict(allocations.new_loads())):
                return ColumnProver(allocations)
            self.search.executor = SymbolicExecutor(self.world, {**self.executor.known_loads, **found})

    def _instruction(self, decoded: Decoded) -> Proof:
        instruction = decoded.instruction
        claim, key = self.world.kernel.describe(instruction), id(instruction)
        doubt = self.executor.unmodelled.get(key)
        if self.executor.unfollowed_call and not any(s is instruction for s in self.world.kernel.function.body or ()):
            doubt = self.executor.unfollowed_call
        visits = [visit for visit in self.executor.visits[key] if not is_(visit.reached, 0)]
        for answer in (answer for visit in visits for answer in self._answers(decoded, visit)):
            if isinstance(answer, Proof):
                return replace(answer, claim=claim)
            doubt = doubt or (answer.reason if answer else None)
        if doubt:
            causes = self.columns.allocations.doubts if decoded.effects.uses_tensor_memory else {}
            return Proof(claim, "unknown", "\n".join([doubt, *causes]))
        if not visits:
            return Proof(claim, "proved", "it is never executed")
        return replace(self._matrix(decoded, visits), claim=claim)

    def _answers(self, decoded: Decoded, visit: Visit) -> Iterator[Answer]:
        if not self.only:
            yield from (self._denying("its columns are allocated and freed", a) for a in self.columns.answers(visit))
        for rule in visit.rules:
            yield self._obeys(decoded, visit, rule) if isinstance(rule, Rule) else self._uniform(decoded, visit, rule)
        for footprint, provenance in visit.footprints:
            if self.only in footprint.space:
                here = replace(visit, reached=all_of(visit.reached, footprint.when))
                targets = self._targets(here, footprint, provenance)
                yield self._in_bounds(decoded, here, footprint, provenance, targets)
                yield from (self._unwrapped(decoded, here, footprint, target) for target in targets)

    def _denying(self, clause: str, answer: Answer) -> Answer:
        if isinstance(answer, Proof):
            self.also_refuted[clause] = None
        return answer

    # Operands

    def _obeys(self, decoded: Decoded, visit: Visit, rule: Rule) -> Answer:
        wrong = negate(rule.holds)
        answer: Answer
        if not isinstance(point := self.search.counterexample(visit.reached, wrong), dict):
            answer = point
        else:
            story = rule.story.format(evaluate(rule.value, point))
            answer = self.search.confirmed(decoded, visit, wrong, point, story)
            if isinstance(answer, Undecided) and (found := self.search.shown(visit, point, story)) is not None:
                answer = found
        if isinstance(answer, Undecided) and rule.aside:
            self.omitted[rule.aside] = None
            return None
        return self._denying(_LEGAL, answer)

    def _uniform(self, decoded: Decoded, visit: Visit, rule: Uniform) -> Answer:
        """Each thread's loaded data is its own here, so a value that all load alike cannot be shown to be the same."""
        world = self.world
        warp = world.warp // rule.warps * rule.warps + other(world.warp) % rule.warps
        ids = {world.lane: other(world.lane), world.warp: warp}
        value, reached = self.executor.convergence.seen_by(ids, [rule.value, visit.reached], visit.iterations)
        differs = all_of(negate(equal(value, rule.value)), less(warp, world.warp.high + 1))
        answer: Point | Answer = self.search.counterexample(all_of(visit.reached, reached), differs)
        if isinstance(answer, dict):
            peer = f"warp {evaluate(warp, answer)}, lane {evaluate(other(world.lane), answer)}"
            story = f"gives another {rule.name} than {peer}, and they must agree"
            answer = self.search.confirmed(decoded, visit, all_of(differs, reached), answer, story)
        if isinstance(answer, Undecided):
            self.omitted[f"whether all threads give the same {rule.name} to {decoded.op.opcode}"] = None
            return None
        return self._denying(_LEGAL, answer)

    def _matrix(self, decoded: Decoded, visits: list[Visit]) -> Proof:
        """For an access that is proved: whether two lanes ever give the same row, which is how Triton broadcasts."""
        rows = [(visit, footprint) for visit in visits for footprint, _ in visit.footprints if footprint.rows]
        answer = next((found for pair in rows if (found := self._same_row(decoded, *pair)) is not None), None)
        if answer is None:
            return Proof("", "proved", "its lanes also map one-to-one to rows" if rows else "")
        if isinstance(answer, Proof):
            self.also_refuted["no row is given two values"] = None
            return answer
        outcome = "loads the row twice" if "read" in decoded.effects.modes else "a race unless both store the same"
        return Proof("", "proved", notes=(f"{answer.reason}; that is legal, and {outcome}",))

    def _same_row(self, decoded: Decoded, visit: Visit, footprint: Footprint) -> Answer:
        """Two lanes of a warp, in the same iteration of the loops around them. It is refuted if their stores race."""
        lane, here = self.world.lane, all_of(visit.reached, footprint.when)
        peer = other(lane)
        address, there = self.executor.convergence.seen_by({lane: peer}, [footprint.address, here], visit.iterations)
        same = all_of(less(lane, peer), equal(unsigned(address - footprint.address, 32), 0))
        if not isinstance(point := self.search.counterexample(all_of(here, there), same), dict):
            return None if point is None else Undecided(f"two lanes may give the same row: {point.reason}")
        proof = self.search.refuted(visit, point, f"gives the same row as lane {evaluate(peer, point)}", None)
        stores = "write" in decoded.effects.modes
        if stores and (launch := self.search.witnesses.reports(point, decoded.instruction, Kind.RACE)):
            return replace(proof, detail=f"{proof.detail}, and stores other data", launch=launch)
        return Undecided(
            "could not rule out that " * (not self.search.is_exact(point, same, here, there)) + proof.detail
        )

    # Bounds

    def _targets(self, visit: Visit, footprint: Footprint, provenance: Provenance) -> list[_Target]:
        """Where its pointer came from. One whose origin is lost may be meant for any place in its state space."""
        space = footprint.space.partition("::")[0]
        places = [p for p in self.world.places if space in ("", p.space) and p.owner in ("", *visit.functions)]
        lost = negate(any_of(*(provenance.get(place, 0) for place in places)))
        meant = {place: any_of(provenance.get(place, 0), lost) for place in places}
        return [self._target(footprint, place, when) for place, when in meant.items() if not is_(when, 0)]

    def _target(self, footprint: Footprint, place: MemoryObject, meant: Value) -> _Target:
        space, address = footprint.space, footprint.address
        exists: Value = 1
        if place.space == "global":
            offset = signed(address - place.start, 64)
        else:
            address = unsigned(address, 32) if space else signed(address - self.world.generic(place.space), 64)
            if place.space == "shared" and self.world.cluster_size > 1:
                if space not in ("shared", "shared::cta"):
                    exists = all_of(less(-1, address), less(address >> RANK_SHIFT, self.world.cluster_size))
                address = unsigned(address, RANK_SHIFT)
            offset = address - place.start
        return _Target(place, meant, offset, all_of(exists, place.holds(offset, footprint.size)))

    def _in_bounds(
        self, decoded: Decoded, visit: Visit, footprint: Footprint, provenance: Provenance, targets: list[_Target]
    ) -> Answer:
        if not self.search.is_impossible(all_of(visit.reached, negate(footprint.premise))):
            return Undecided("more than the start address of its descriptor may vary")
        allowed = [target for target in targets if not forbidden(footprint.access, target.place)]
        inside = any_of(*(all_of(target.meant, target.inside) for target in allowed))
        wrong = negate(all_of(inside, equal(footprint.address % footprint.alignment, 0)))
        if not isinstance(point := self.search.counterexample(visit.reached, wrong), dict):
            return point
        meant = [target for target in targets if evaluate(target.meant, point)]
        hit = [target for target in meant if evaluate(target.inside, point)]
        where, unseen = f"address {evaluate(unsigned(footprint.address, 64), point):#x}, which is in no buffer", ""
        if hit or len(meant) == 1 or (meant and not all(is_(target.meant, 1) for target in meant)):
            target = min(hit or meant, key=lambda target: abs(evaluate(target.offset, point)))
            place, why = target.place, f"has {evaluate(target.place.size, point)} bytes"
            if hit:
                why = forbidden(footprint.access, place) or f"is not a multiple of {footprint.alignment}"
            elif place.steps and evaluate(place.spans(target.offset, footprint.size), point):
                why = "reaches between its elements"
            where = f"byte {evaluate(target.offset, point)} of {place.name}, which {why}"
            unseen = self._unseen(footprint, place, point) if not hit and place in provenance else ""
        story = f"touches {evaluate(footprint.size, point)} bytes at {where}"
        causes = (self._overflow(cut, point) for cut in self.executor.arithmetic.feeding(footprint.address))
        if not hit and (cause := next(filter(None, causes), None)):
            story += f"\n{cause}{self.search.least(all_of(visit.reached, wrong), point)}"
        answer = self.search.confirmed(decoded, visit, wrong, point, story, unseen)
        return self._denying(_LEGAL, answer) if hit and not evaluate(inside, point) else answer

    def _unseen(self, footprint: Footprint, place: MemoryObject, point: Point) -> str:
        """The simulator tells variables apart only in shared memory, and accepts any that a pointer might come from."""
        others = [self._target(footprint, p, 1) for p in self.world.places if p.space == place.space]
        strays = place.space == "shared" and any(evaluate(target.inside, point) for target in others)
        if (strays or place.space in ("local", "const", "param")) and not self.executor.takes_distances:
            return "it lands in a neighbouring variable, which the simulator does not report"
        return ""

    # Overflow

    def _overflow(self, cut: Cut, point: Point) -> str | None:
        return self.executor.arithmetic.explain(self.world.kernel, cut, point, self.executor.iterations)

    def _unwrapped(self, decoded: Decoded, visit: Visit, footprint: Footprint, target: _Target) -> Answer:
        """An index that wraps may stay in bounds. It is an overflow if the buffer has the element that was meant."""
        if target.place.space != "global" or bounds(target.place.size)[1] <= 1 << BITS:
            return None
        for cut in self.executor.arithmetic.feeding(footprint.address):
            if is_(scale := cut.scale_in(footprint.address), 0):
                continue
            offset = target.offset + scale * (cut.meant - cut.number)
            moved = all_of(less(cut.number, cut.meant), less(target.offset, offset))
            wrong = all_of(target.meant, target.inside, moved, target.place.holds(offset, footprint.size))
            answer: Point | Answer = self.search.counterexample(visit.reached, wrong)
            if isinstance(point := answer, dict):
                at, meant = (evaluate(value, point) for value in (target.offset, offset))
                story = f"touches byte {at} of {target.place.name} in place of byte {meant}\n"
                answer = Undecided("")
                if cause := self._overflow(cut, point):
                    story += cause + self.search.least(all_of(visit.reached, wrong), point)
                    answer = self.search.confirmed(decoded, visit, wrong, point, story, "it is in bounds all the same")
            if isinstance(answer, Proof):
                return self._denying("no index overflows", answer)
            if answer is not None:
                self.omitted[f"whether the index at PTX line {decoded.instruction.line} overflows"] = None
        return None
