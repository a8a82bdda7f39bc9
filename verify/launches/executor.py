"""Runs any one thread of a kernel symbolically, and lists each access to memory with the condition for it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lanewise.ptx.calls import Call
from lanewise.ptx.flow import BasicBlock, Loop, blocks, ends_block, leaves, nest, writes
from lanewise.ptx.ir import (
    Address,
    Function,
    Immediate,
    Instruction,
    Not,
    Operand,
    Register,
    Special,
    Symbol,
    Variable,
)
from lanewise.sim.address_map import RANK_SHIFT, WINDOWS
from lanewise.sim.isa.decoded import Decoded, decode_function
from lanewise.sim.isa.effects import Control
from lanewise.specs.architectures import WARP_SIZE
from lanewise.verify import semantics
from lanewise.verify.errors import Unfollowable
from lanewise.verify.terms.evaluation import substitute
from lanewise.verify.terms.solver import find
from lanewise.verify.terms.terms import (
    Term,
    Value,
    all_of,
    any_of,
    choose,
    conjuncts,
    equal,
    is_,
    less,
    negate,
    unknown,
    unknowns,
    unsigned,
)

from . import induction
from .convergence import Convergence
from .footprints import Footprint, NotModelled, address_of, named_accesses, outer_bounds
from .overflow import NarrowArithmetic
from .rules import is_recorded, stops
from .state import (
    NOWHERE,
    Provenance,
    State,
    chosen,
    either,
    joined,
    merge,
    overlaps,
    relevant_registers,
    with_parameters_in_registers,
)
from .symbolic_launch import MemoryObject, SymbolicLaunch
from .visits import WORD_BYTES, Load, Visit, ruled_values, stored_words

MAX_NESTING = 8  # of loops and calls together; each loop is walked twice
MAX_STEPS = 400_000
_EVERY_LANE = (1 << WARP_SIZE) - 1


Edges = dict[int, list[State]]


@dataclass
class _Body:
    function: Function
    blocks: list[BasicBlock]
    order: list[int | Loop]
    relevant: set[Register]


class SymbolicExecutor:
    def __init__(self, world: SymbolicLaunch, known_loads: Mapping[Load, Value]) -> None:
        self.world, self.known_loads = world, known_loads
        self.word_loads: dict[Load, None] = {}  # of 32 bits that matter, and that may be from shared memory
        self.visits: dict[int, list[Visit]] = defaultdict(list)  # by the id of the instruction, as two may be equal
        self.unmodelled: dict[int, str] = {}
        self.reasons: dict[Term, str] = {}  # what each unknown that the walk made stands for
        self.iterations: set[Term] = set()
        self.continues: dict[Term, induction.ClosedForm] = {}  # for each loop whose condition is known in full
        self.courses: dict[Term, tuple[Value, Value]] = {}  # for each loop, who enters, and who goes on from there
        self.in_the_end: dict[Term, Value] = {}  # what is true of any thread that is past a loop with one way out
        self.traps: list[Value] = []  # the condition for each
        self.convergence = Convergence(world, self.reasons)
        self.arithmetic = NarrowArithmetic()
        self.takes_distances = False  # between pointers, which can carry one to the other's variable
        self.unfollowed_call: str | None = None
        self.code: dict[int, Decoded] = {}
        self.instructions: dict[int, Decoded] = {}  # those whose visits are recorded
        self._bodies = {f.name: self._prepare(f) for f in world.map.functions if f.body is not None}
        self._stack: list[_Body] = []
        self._loops: list[Term | None] = []  # None while a loop is only being summarised
        self._steps = 0
        self._visits = 0
        self._broadcasts = 0

    def _prepare(self, function: Function) -> _Body:
        self.code |= decode_function(function, self.world.arch)
        found = blocks(with_parameters_in_registers(function, self.code))
        instructions = [instruction for block in found for instruction in block.instructions]
        decoded = (self.code[id(instruction)] for instruction in instructions if id(instruction) in self.code)
        self.instructions |= {id(each.instruction): each for each in decoded if is_recorded(each)}
        order = nest([block.successors for block in found])
        return _Body(function, found, order, relevant_registers(function, instructions, self.code))

    def walk(self) -> None:
        self._function(self._bodies[self.world.kernel.name], State(self.world.condition))

    def _function(self, body: _Body, state: State) -> State | None:
        """The state on return."""
        self._stack.append(body)
        edges: Edges = defaultdict(list, {0: [state]})
        self._sequence(body.order, edges)
        self._stack.pop()
        return merge(edges[-1])

    def _sequence(self, order: Sequence[int | Loop], edges: Edges) -> None:
        for item in order:
            if isinstance(item, Loop):
                self._loop(item, edges)
            elif state := merge(edges.pop(item, [])):
                self._block(self._stack[-1].blocks[item], state, edges)

    def _block(self, block: BasicBlock, state: State, edges: Edges) -> None:
        """Edge -1 is the function's return."""
        self._steps += len(block.instructions)
        if self._steps > MAX_STEPS:
            raise Unfollowable(f"the kernel takes more than {MAX_STEPS} steps to walk")
        for instruction in block.instructions:
            if not ends_block(instruction):
                self._execute(instruction, state)
                continue
            taken = self._guard(instruction, state)
            self._record(instruction, state, len(block.targets))
            control = self.code[id(instruction)].effects.control
            if control is Control.TABLE:
                index = unsigned(self._read(instruction.operands[0], state), 32)
                for number, target in enumerate(block.targets):
                    edges[target].append(state.when(all_of(taken, equal(index, number))))
            elif control in (Control.JUMP, Control.RETURN):
                edges[block.targets[0] if block.targets else -1].append(state.when(taken))
            state.require(negate(taken))
        edges[-1 if block.following is None else block.following].append(state)

    def _loop(self, loop: Loop, edges: Edges) -> None:
        body = self._stack[-1]
        inside = [instruction for number in loop.blocks() for instruction in body.blocks[number].instructions]
        where = f"the loop at PTX line {inside[0].line}" if inside else "a loop"
        if any(edges.get(number) for number in loop.blocks() if number != loop.head):
            raise Unfollowable(f"{where} can be entered in the middle")
        if len(self._loops) + len(self._stack) > MAX_NESTING:
            raise Unfollowable(f"loops and calls nest more than {MAX_NESTING} deep")
        entry = merge(edges.pop(loop.head, []))
        if entry is None:
            return
        code = [self.code[id(instruction)] for instruction in inside if id(instruction) in self.code]
        calls = [Call.of(each.instruction) for each in code if each.effects.control is Control.CALL]
        written = dict.fromkeys(register for instruction in inside for register in writes(instruction))
        self._forget(entry, [result for call in calls for result in call.results if isinstance(result, Symbol)])
        for register in written:
            self._clobber(entry, register)
        changed = [register for register in written if register in entry.values]
        state, iteration = self._summarise(loop, entry, changed, where)
        edges_out = self._trip(loop, state, iteration).items()
        exits = {to: found for to, found in edges_out if to != loop.head and any(not is_(s.reached, 0) for s in found)}
        has_one_way_out = len(exits) == 1 and not calls and not any(each.op.opcode == "exit" for each in code)
        for target, states in exits.items():
            if has_one_way_out and not any(each.op.opcode == "shfl" for each in code):
                # All that went in come out here, however long each takes.
                states = [replace(state, together=entry.together) for state in states]
            elif has_one_way_out and (left := merge(states)):
                self.in_the_end |= {fact: 1 for fact in conjuncts(left.together) if iteration in unknowns(fact)}
            edges[target] += states

    def _trip(self, loop: Loop, state: State, iteration: Term | None) -> Edges:
        self._loops.append(iteration)
        edges: Edges = defaultdict(list, {loop.head: [state]})
        self._sequence(loop.body, edges)
        self._loops.pop()
        return edges

    def _summarise(
        self, loop: Loop, entry: State, changed: list[Register], where: str, apart: bool = False
    ) -> tuple[State, Term]:
        """The state at the top of any iteration, and that iteration."""
        known, broadcasts = len(self.reasons), self._broadcasts
        last = {register: self._anything(register, where) for register in changed}
        again, origins = self._any_trip(loop, entry, last, where)
        varying = set(list(self.reasons)[known:])
        kept = {r: induction.Carried(entry.values[r], last[r], again.values[r]) for r in changed if r in again.values}
        carried = list(kept.values())
        carried += [
            induction.Carried(entry.provenance.get(r, NOWHERE).get(place, 0), when, again.provenance[r].get(place, 0))
            for r in kept
            for place, when in origins[r].items()
            if isinstance(when, Term)
        ]
        forms, orbit = induction.closed_forms(carried, varying)
        # What the loop's condition says about data or inner loops is dropped, which only lets more iterations in.
        steady = all_of(
            *(fact for fact in conjuncts(again.reached) if not varying.intersection(unknowns(fact)) - set(forms))
        )

        def continues(number: Value) -> Value:
            return induction.at_iteration(steady, forms, number)

        probe = self._fresh(0, induction.MAX_ITERATIONS, where)
        in_step = self.convergence.is_whole(induction.at_iteration(again.together, forms, probe), [probe])
        if not (in_step or apart) and self._broadcasts > broadcasts:  # which took it for granted
            return self._summarise(loop, self._apart(entry.when(1), where), changed, where, apart=True)
        exits = [*induction.likely_exits(continues(probe), probe)]
        exits += [number for number in range(orbit) if is_(continues(number), 0)][:1]
        iteration = self._fresh(
            0, induction.last_iteration(exits, continues, entry.reached), f"the iteration of {where}"
        )
        self.iterations.add(iteration)
        if None not in self._loops:
            self.courses[iteration] = entry.together, induction.at_iteration(again.together, forms, iteration)
        if steady == again.reached:
            self.continues[iteration] = continues
        always = induction.at_iteration(induction.invariant(carried, varying, entry.reached, steady), forms, iteration)
        state = entry.when(1)
        state.reached = all_of(state.reached, always, induction.reaches(iteration, exits, continues))
        if in_step:
            self.convergence.in_step.add(iteration)
        else:
            self._apart(state, where)

        def origin(register: Register, when: Value) -> Value:
            if isinstance(when, Term) and when in forms:
                return forms[when](iteration) % 2
            return self._fresh(0, 1, f"where {register.name} points in {where}") if isinstance(when, Term) else when

        units = induction.alignments(carried) if any(term not in forms for term in last.values()) else {}
        for register in changed:
            state.provenance[register] = {place: origin(register, when) for place, when in origins[register].items()}
            if last[register] in forms:
                state.values[register] = forms[last[register]](iteration)
            else:
                unit = units.get(last[register], 1)
                state.values[register] = self._unsummarised(register, kept.get(register), where) // unit * unit
        return state, iteration

    def _any_trip(
        self, loop: Loop, entry: State, last: dict[Register, Term], where: str
    ) -> tuple[State, dict[Register, Provenance]]:
        """The state at the end of a trip that starts with any values, and the provenance that it started with.

        A register that may point to several places has an unknown for each, which the loop carries like any other.
        """
        places: dict[Register, dict[MemoryObject, Value]] = {r: dict(entry.provenance.get(r, NOWHERE)) for r in last}
        while True:
            origins: dict[Register, Provenance] = {
                r: found if [*found.values()] == [1] else {place: self._fresh(0, 1, where) for place in found}
                for r, found in places.items()
            }
            start = State(1, entry.values | last, entry.provenance | origins, entry.together)
            again = merge(self._trip(loop, start, None)[loop.head]) or State(0)
            new = [(r, place) for r in last for place in again.provenance.get(r, NOWHERE) if place not in places[r]]
            if not new:
                return again, origins
            for register, place in new:
                places[register][place] = 0

    def _apart(self, state: State, reason: str) -> State:
        """From here on, no two lanes are known to be together."""
        state.together = all_of(state.together, self._fresh(0, 1, reason))
        return state

    def _unsummarised(self, register: Register, carried: induction.Carried | None, where: str) -> Value:
        """Anything, unless it starts under a ceiling that no trip takes it past."""
        reason = f"{register.name}, which {where} changes in a way that is not summarised"
        anything = self._anything(register, reason)
        if carried is None or (most := induction.ceiling(carried)) is None:
            return anything
        return choose(less(unsigned(carried.first, carried.bits), most + 1), self._fresh(0, most, reason), anything)

    def _fresh(self, low: int, high: int, reason: str) -> Term:
        term = unknown(f"#{len(self.reasons)}", low, high)
        self.reasons[term] = reason
        return term

    def _anything(self, register: Register, reason: str) -> Term:
        return self._fresh(0, (1 << register.type.bits) - 1, reason)

    def _read(self, operand: Operand, state: State) -> Value:
        match operand:
            case Immediate(value):
                return value
            case Not(predicate):
                return negate(self._read(predicate, state))
            case Register():
                if operand not in state.values:
                    state.values[operand] = self._anything(operand, f"{operand.name}, which may not have been set")
                return state.values[operand]
            case Special(name) if name in self.world.specials:
                return self.world.specials[name]
            case Symbol() if found := self.world.symbol(self._stack[-1].function, operand):
                return found[0]
        return self._fresh(0, (1 << 64) - 1, getattr(operand, "name", "an operand"))

    def _provenance(self, operand: Operand | None, state: State) -> Provenance:
        if isinstance(operand, Symbol) and (found := self.world.symbol(self._stack[-1].function, operand)):
            return {found[1]: 1}
        return state.provenance.get(operand, NOWHERE) if isinstance(operand, Register) else NOWHERE

    def _space(self, named: str) -> str:
        """A callee's parameters are in local memory."""
        return "local" if named in ("param", "param::func") and not self._stack[-1].function.is_entry else named

    def _guard(self, instruction: Instruction, state: State) -> Value:
        return 1 if instruction.guard is None else self._read(instruction.guard, state)

    def _execute(self, instruction: Instruction, state: State) -> None:
        decoded, guard = self.code.get(id(instruction)), self._guard(instruction, state)
        self._record(instruction, state)
        if decoded and stops(decoded):
            state.require(negate(guard))
            return
        if decoded and decoded.effects.control is Control.CALL:
            self._call(instruction, state, guard)
            return
        if wanted := [register for register in writes(instruction) if register in self._stack[-1].relevant]:
            is_load = decoded and named_accesses(decoded)
            what = "data loaded" if is_load else f"the result of {instruction.spelling}"
            reason = f"{what} at PTX line {instruction.line}"
            values, provenance = self._results(instruction, state, reason)
            for register in wanted:
                value = values[register] if register in values else self._anything(register, reason)
                self._write(state, register, value, provenance.get(register, NOWHERE), guard)
        # Lanes that skip a shuffle would meet the others at a later one.
        is_broadcast = decoded and instruction.opcode == "shfl" and decoded.op.mode == "idx"
        if is_broadcast and not self.convergence.is_whole(all_of(state.together, guard)):
            self._apart(state, f"the shuffle at PTX line {instruction.line}")

    def _write(self, state: State, register: Register, value: Value, provenance: Provenance, guard: Value) -> None:
        if not is_(guard, 1):
            value = choose(guard, value, self._read(register, state))
            provenance = chosen(guard, provenance, self._provenance(register, state))
        self._clobber(state, register)
        state.values[register], state.provenance[register] = value, provenance

    def _clobber(self, state: State, register: Register) -> None:
        for other in [r for r in state.values if overlaps(r, register)] if "+" in register.name else ():
            del state.values[other]
            state.provenance.pop(other, None)

    def _forget(self, state: State, results: Sequence[Operand]) -> None:
        names = {result.name for result in results if isinstance(result, Symbol | Register)}
        for register in [r for r in state.values if r.name.partition("+")[0] in names]:
            del state.values[register]
            state.provenance.pop(register, None)

    def _holds(self, state: State, fact: Value) -> bool:
        return is_(fact, 1) or find(all_of(state.reached, negate(fact)), induction.LEMMA_SECONDS) is None

    def _results(
        self, instruction: Instruction, state: State, reason: str
    ) -> tuple[dict[Register, Value], dict[Register, Provenance]]:
        decoded, written = self.code.get(id(instruction)), writes(instruction)
        if decoded and instruction.opcode in ("ld", "ldu"):
            return self._loaded(decoded, state, reason)
        # What is not decoded is the move of a call's parameter.
        kept = self._kept(decoded, state) if decoded else self._provenance(instruction.operands[1], state)
        if decoded and instruction.opcode == "shfl":
            found = self._broadcast(decoded, state, kept) if written[0].type.kind != "pred" else None
            return ({written[0]: found[0]}, {written[0]: found[1]}) if found else ({}, {})
        if decoded and instruction.opcode in ("cvta", "mapa"):
            values = {written[0]: self._converted(decoded, state)}
        else:
            read, arbitrary = partial(self._read, state=state), partial(self._fresh, reason=reason)
            values = semantics.results(instruction, read, arbitrary, partial(self._holds, state)) or {}
            if None not in self._loops:
                self.arithmetic.note(instruction, read, values, state.reached)
        return values, dict.fromkeys(written, kept)

    def _kept(self, decoded: Decoded, state: State) -> Provenance:
        def through(*roles: str) -> Provenance:
            found = (leaf for role in roles for leaf in leaves(decoded.operands[role]))
            return joined(*(self._provenance(leaf, state) for leaf in found))

        effects = decoded.effects
        if effects.selects and (selector := decoded.operands[effects.selects]):
            return chosen(self._read(selector, state), through("a"), through("b"))
        is_distance = any_of(*through(effects.pointer_cancels).values()) if effects.pointer_cancels else 0
        self.takes_distances |= not is_(is_distance, 0)
        return chosen(is_distance, NOWHERE, through(*effects.pointer_from))

    def _loaded(
        self, decoded: Decoded, state: State, reason: str
    ) -> tuple[dict[Register, Value], dict[Register, Provenance]]:
        """Any value but a parameter or a known load is anything that its type allows."""
        instruction = decoded.instruction
        items, operand = list(leaves(instruction.operands[0])), instruction.operands[1]
        assert isinstance(operand, Address)
        type, space = decoded.op.type, self._space(decoded.op.space or "")
        address = address_of(operand, lambda base: self._read(base, state))
        start = address if space.startswith("param") else address - self.world.generic("param") if not space else None
        values, provenance, relevant = {}, {}, self._stack[-1].relevant
        for i, register in enumerate(items):
            if isinstance(register, Register):
                found = self.world.parameter(start + i * type.size, type.size) if isinstance(start, int) else None
                value, place = found or (self._fresh(0, (1 << type.bits) - 1, reason), None)
                if type.size == WORD_BYTES and (space or "shared").startswith("shared") and register in relevant:
                    self.word_loads[load := Load(id(instruction), i)] = None
                    value = self.known_loads.get(load, value)
                values[register] = semantics.as_type(value, type) if register.type.bits > type.bits else value
                provenance[register] = {place: 1} if place else NOWHERE
        return values, provenance

    def _converted(self, decoded: Decoded, state: State) -> Value:
        instruction, space = decoded.instruction, (decoded.op.space or "").partition("::")[0]
        value = self._read(instruction.operands[1], state)
        if instruction.opcode == "mapa":
            rank = unsigned(self._read(instruction.operands[2], state), 32)
            return value + (rank - unsigned(value, 32) // (1 << RANK_SHIFT) << RANK_SHIFT)
        if space not in WINDOWS:
            return value
        if decoded.op.to:
            return value - self.world.generic(space)
        return self.world.generic(space) + unsigned(value, decoded.op.type.bits)

    def _broadcast(self, decoded: Decoded, state: State, kept: Provenance) -> tuple[Value, Provenance] | None:
        """shfl.sync.idx across the whole warp, from a lane that is sure to be at the same instruction."""
        mask = decoded.operands.get("membermask")
        if decoded.op.mode != "idx" or mask is None or not is_(unsigned(self._read(mask, state), 32), _EVERY_LANE):
            return None
        value, lane, limits = (self._read(operand, state) for operand in decoded.instruction.operands[1:4])
        if not is_(limits, WARP_SIZE - 1) or not isinstance(lane, int):
            return None
        lane %= WARP_SIZE
        if lane > (math.prod(self.world.launch.block) - 1) % WARP_SIZE:  # the last warp has no such lane
            return None
        if not self.convergence.includes(all_of(state.together, self._guard(decoded.instruction, state)), lane):
            return None
        values = [value, *kept.values()]
        if any(term in self.reasons and term not in self.convergence.in_step for term in unknowns(*values)):
            return None
        self._broadcasts += 1
        value, *conditions = substitute(values, {self.world.lane: lane})
        return value, dict(zip(kept, conditions, strict=True))

    def _record(self, instruction: Instruction, state: State, targets: int = 0) -> None:
        decoded = self.code.get(id(instruction))
        if decoded is None or None in self._loops or not (id(instruction) in self.instructions or stops(decoded)):
            return
        here = replace(state)  # with the same registers
        here.require(self._guard(instruction, state))
        if stops(decoded):
            self.traps.append(here.reached)
            return
        read, self._visits = partial(self._read, state=state), self._visits + 1
        loops = tuple(iteration for iteration in self._loops if iteration is not None)
        functions = tuple(body.function.name for body in self._stack)
        values = ruled_values(decoded, read), stored_words(decoded, state, self._stack[-1].relevant)
        visit = Visit(decoded, self._visits, here.reached, here.together, loops, functions, *values)
        try:
            found = list(visit.in_full(self.world, read, targets, partial(self._placed, state)))
        except NotModelled as reason:
            self.unmodelled[id(instruction)] = str(reason)
            bounds = (self._placed(state, footprint)[0] for footprint in outer_bounds(decoded, read))
            found = [replace(visit, outer_bounds=tuple(bounds))]
        self.visits[id(instruction)] += found

    def _placed(self, state: State, footprint: Footprint) -> tuple[Footprint, Provenance]:
        provenance = self._provenance(footprint.pointer, state)
        if not footprint.space and isinstance(footprint.pointer, Symbol) and provenance:
            footprint = replace(footprint, space=next(iter(provenance)).space)
        return replace(footprint, space=self._space(footprint.space)), provenance

    def _call(self, instruction: Instruction, state: State, guard: Value) -> None:
        call, where = Call.of(instruction), f"the call at PTX line {instruction.line}"
        callee = self._bodies.get(call.target.name) if isinstance(call.target, Symbol) else None
        if callee is None or callee in self._stack or len(self._stack) + len(self._loops) > MAX_NESTING:
            if callee or not isinstance(call.target, Symbol):
                self.unfollowed_call = f"{where} is indirect, recursive or too deep"
                state.require(self._fresh(0, 1, f"whether {where} returns"))
            self._forget(state, call.results)
            return
        inner = State(all_of(state.reached, guard), together=all_of(state.together, guard))
        self._pass(state, call.arguments, inner, callee.function.parameters)
        returned = self._function(callee, inner) or State(0, together=0)
        self._forget(state, call.results)
        if is_(guard, 1):
            self._pass(returned, callee.function.results, state, call.results)
        # A thread that trapped or left in the callee does not come back.
        state.reached = either(all_of(state.reached, negate(guard)), returned.reached)[0]
        state.together = either(all_of(state.together, negate(guard)), returned.together)[0]

    def _pass(
        self, giver: State, given: Sequence[Operand | Variable], taker: State, taken: Sequence[Operand | Variable]
    ) -> None:
        for source, target in zip(given, taken, strict=False):
            if isinstance(source, Register | Immediate) and isinstance(target, Register):
                self._write(taker, target, self._read(source, giver), self._provenance(source, giver), 1)
            elif isinstance(source, Symbol | Variable) and isinstance(target, Symbol | Variable):
                for register in [r for r in giver.values if r.name.startswith(f"{source.name}+")]:
                    home = replace(register, name=target.name + register.name[len(source.name) :])
                    self._write(taker, home, giver.values[register], self._provenance(register, giver), 1)
