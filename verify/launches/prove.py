"""Proves, for each memory instruction of any PTX, that it is aligned and in bounds in every thread of a launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lanewise.ptx.ir import Instruction
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.address_map import RANK_SHIFT, window_start
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.host import in_default_mode
from lanewise.verify.errors import Unfollowable
from lanewise.verify.proof import Proof, conjunction, given, named
from lanewise.verify.terms.evaluation import Point, evaluate, smallest, substitute
from lanewise.verify.terms.solver import DEFAULT_TIMEOUT, Undecided, check_timeout, find, find_smallest
from lanewise.verify.terms.terms import (
    Value,
    all_of,
    any_of,
    conjuncts,
    equal,
    is_,
    less,
    negate,
    signed,
    unknown,
    unknowns,
    unsigned,
)

from .executor import SymbolicExecutor, Visit
from .footprints import named_accesses
from .symbolic_launch import MemoryObject, Size, SymbolicLaunch

PATIENCE = 3  # after this many timeouts, each further question gets a tenth of the time
QUICK = 0.1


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
        raise InputError("no launch meets the assumptions: the grid is empty or too large, or a size is negative")
    prover = _Prover(world, timeout, only)
    claim = f"every access of {world.kernel.name} is aligned and in bounds"
    return conjunction(claim, prover.parts(), world.statements)


class _Prover:
    def __init__(self, world: SymbolicLaunch, timeout: float, only: str) -> None:
        # These load every instruction, which proofs of layouts and copies can do without.
        from lanewise.sim.plan import Plan

        from .witness import Witnesses

        Plan.of(world.launch, world.arch.name, [0]).program().require_modelled()
        self.world, self.timeout, self.only = world, timeout, only
        self.executor = SymbolicExecutor(world)
        self.witnesses = Witnesses(world, world.arch.name, only)
        self.timeouts = 0
        self.order = [*world.assumptions.unknowns, *world.cta[::-1], world.warp, world.lane]

    def parts(self) -> list[Proof]:
        executor, describe = self.executor, self.world.kernel.describe
        code = sorted(executor.instructions.values(), key=lambda decoded: decoded.instruction.line)
        spaces = {decoded: [access.space or "" for access in named_accesses(decoded)] for decoded in code}
        code = [decoded for decoded in code if any(self.only in space for space in spaces[decoded])]
        try:
            executor.walk()
        except Unfollowable as reason:
            return [Proof(describe(decoded.instruction), "unknown", str(reason)) for decoded in code]
        proofs = {decoded: self._instruction(decoded.instruction) for decoded in code}
        # That a parameter is read from its own place is not worth a line.
        return [proof for decoded, proof in proofs.items() if not (proof and spaces[decoded] == ["param"])]

    def _instruction(self, instruction: Instruction) -> Proof:
        claim, key = self.world.kernel.describe(instruction), id(instruction)
        doubt = self.executor.unmodelled.get(key)
        if self.executor.unfollowed_call and not any(s is instruction for s in self.world.kernel.function.body or ()):
            doubt = self.executor.unfollowed_call
        visits = [visit for visit in self.executor.visits[key] if self.only in visit.footprint.space]
        for visit in visits:
            for question in (self._in_bounds, self._rows) if visit.footprint.rows else (self._in_bounds,):
                answer = question(instruction, visit)
                if isinstance(answer, Proof):
                    return replace(answer, claim=claim)
                doubt = doubt or (answer.reason if answer else None)
        if doubt:
            return Proof(claim, "unknown", doubt)
        if all(is_(visit.reached, 0) for visit in visits):
            return Proof(claim, "proved", "it is never executed")
        return Proof(claim, "proved", "its lanes also map one-to-one to rows" if visits[0].footprint.rows else "")

    def _search(self, reached: Value, wrong: Value) -> Point | Undecided | None:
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
        return {term: smallest(term) for term in self.order} | point if isinstance(point, dict) else point

    def _offset(self, visit: Visit, place: MemoryObject) -> tuple[Value, Value]:
        """How far into the place the address is, and whether it is in a CTA of the cluster at all."""
        space, address = visit.footprint.space, visit.footprint.address
        if place.space == "global":
            return signed(address - place.start, 64), 1
        address = unsigned(address, 32) if space else signed(address - window_start(place.space), 64)
        if place.space != "shared" or self.world.cluster_size == 1:
            return address - place.start, 1
        rank = address >> RANK_SHIFT
        exists = (
            1 if space in ("shared", "shared::cta") else all_of(less(-1, rank), less(rank, self.world.cluster_size))
        )
        return unsigned(address, RANK_SHIFT) - place.start, exists

    def _places(self, visit: Visit) -> list[MemoryObject]:
        space = visit.footprint.space.partition("::")[0]
        allowed = [place for place in self.world.places if space in ("", place.space)]
        return [place for place in allowed if place in visit.provenance] or allowed

    def _in_bounds(self, instruction: Instruction, visit: Visit) -> Proof | Undecided | None:
        if find(all_of(visit.reached, negate(visit.footprint.premise)), self.timeout * QUICK) is not None:
            return Undecided("more than the start address of its descriptor may vary")
        size, alignment = visit.footprint.size, visit.footprint.alignment
        offsets = [(place, *self._offset(visit, place)) for place in self._places(visit)]
        inside = any_of(
            *(all_of(exists, less(-1, at), less(at + size, place.size + 1)) for place, at, exists in offsets)
        )
        aligned = equal(visit.footprint.address % alignment, 0)
        point = self._search(visit.reached, negate(all_of(inside, aligned)))
        if not isinstance(point, dict):
            return point
        target = f"address {evaluate(unsigned(visit.footprint.address, 64), point):#x}, which is in no buffer"
        if offsets and (visit.provenance or evaluate(inside, point)):
            place, at, _ = min(offsets, key=lambda entry: abs(evaluate(entry[1], point)))
            target = f"byte {evaluate(at, point)} of {place.name}"
            outside = f", which has {evaluate(place.size, point)} bytes"
            target += f", which is not a multiple of {alignment}" if evaluate(inside, point) else outside
        story = f"touches {evaluate(size, point)} bytes at {target}"
        witness = self.witnesses.at(point)
        if instruction.line in witness.faulty_lines:
            return self._refuted(visit, point, story, witness.launch)
        if self._is_exact(visit.reached, inside, aligned):
            # The simulator tells one variable from the next only in shared memory.
            unseen = visit.provenance and all(place.space in ("local", "const", "param") for place in visit.provenance)
            if witness.trouble or unseen:
                note = witness.trouble or "it lands in a neighbouring variable, which the simulator does not report"
                return replace(self._refuted(visit, point, story, witness.launch), notes=(note,))
        outcome = witness.trouble or "the simulator shows no such fault with this launch's data"
        return Undecided(f"could not rule out that {self._refuted(visit, point, story, None).detail}; {outcome}")

    def _rows(self, instruction: Instruction, visit: Visit) -> Proof | Undecided | None:
        """Two lanes of a warp, in the same iteration of the loops around them, never give the same row."""
        lane = self.world.lane
        private = [
            t
            for t in unknowns(visit.footprint.address, visit.reached)
            if t in self.executor.reasons and t not in visit.iterations
        ]
        twins = {term: unknown(f"{term}'", term.low, term.high) for term in (lane, *private)}
        self.executor.reasons |= {twins[term]: self.executor.reasons[term] for term in private}
        address, reached = substitute([visit.footprint.address, visit.reached], twins)
        same = all_of(
            less(lane, twins[lane]),
            less(twins[lane], visit.footprint.rows),
            equal(unsigned(address - visit.footprint.address, 32), 0),
        )
        point = self._search(all_of(visit.reached, reached), same)
        if not isinstance(point, dict):
            return point
        story = f"gives the same row as lane {evaluate(twins[lane], point)}"
        if not self._is_exact(same, visit.reached, first_trip=point):
            return Undecided(f"could not rule out that {self._refuted(visit, point, story, None).detail}")
        proof = self._refuted(visit, point, story, self.witnesses.at(point).launch)
        loads = "read" in self.executor.code[id(instruction)].effects.modes
        return replace(proof, notes=("the hardware allows this, and loads the row twice",) if loads else ())

    def _is_exact(self, *values: Value, first_trip: Point | None = None) -> bool:
        """Whether nothing in the values was left free. The first iteration of a loop is always reached."""
        free = [term for term in unknowns(*values) if term in self.executor.reasons]
        return all(first_trip is not None and t in self.executor.iterations and not first_trip.get(t) for t in free)

    def _refuted(self, visit: Visit, point: Point, story: str, launch: Launch | None) -> Proof:
        world = self.world
        values = named(point, world.assumptions.unknowns)
        cta = tuple(point[id] for id in world.cta)
        ids = {"cta": cta, "warp": point[world.warp], "lane": point[world.lane]}
        trips = "".join(f", in iteration {point.get(term, 0)} of its loop," for term in visit.iterations[-1:])
        detail = f"{given(values)}CTA {cta}, warp {ids['warp']}, lane {ids['lane']}{trips} {story}"
        return Proof("", "refuted", detail, values | ids, launch=launch)
