"""Runs any one thread of a kernel symbolically, and lists each access to memory with the condition for it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from lanewise.ptx.calls import Call
from lanewise.ptx.flow import BasicBlock, Loop, blocks, ends_block, leaves, nest, writes
from lanewise.ptx.ir import Address, Function, Immediate, Instruction, Not, Operand, Register, Special, Symbol, Variable
from lanewise.sim.address_map import RANK_SHIFT, WINDOWS, window_start
from lanewise.sim.isa.decoded import Decoded, decode_function
from lanewise.sim.isa.effects import Control
from lanewise.specs.architectures import WARP_SIZE
from lanewise.verify import semantics
from lanewise.verify.errors import Unfollowable
from lanewise.verify.terms.evaluation import substitute
from lanewise.verify.terms.terms import (
    Term,
    Value,
    all_of,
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
from .footprints import Footprint, NotModelled, address_of, footprints, named_accesses
from .state import NOWHERE, Provenance, State, merge, relevant_registers, with_parameters_in_registers
from .symbolic_launch import SymbolicLaunch

MAX_NESTING = 8  # of loops and calls together; each loop is walked twice
MAX_STEPS = 400_000


Edges = dict[int, list[State]]


@dataclass(frozen=True)
class Visit:
    """One footprint of one arrival at an instruction."""

    footprint: Footprint
    reached: Value
    provenance: Provenance
    iterations: tuple[Term, ...]  # of the loops around it


@dataclass
class _Body:
    function: Function
    blocks: list[BasicBlock]
    order: list[int | Loop]
    relevant: set[Register]


class SymbolicExecutor:
    def __init__(self, world: SymbolicLaunch) -> None:
        self.world = world
        self.visits: dict[int, list[Visit]] = defaultdict(list)  # by the id of the instruction, as two may be equal
        self.unmodelled: dict[int, str] = {}
        self.reasons: dict[Term, str] = {}  # what each unknown that the walk made stands for
        self.iterations: set[Term] = set()
        self.unfollowed_call: str | None = None
        self.code: dict[int, Decoded] = {}
        self.instructions: dict[int, Decoded] = {}  # those that touch memory
        self._bodies = {f.name: self._prepare(f) for f in world.map.functions if f.body is not None}
        self._stack: list[_Body] = []
        self._loops: list[Term | None] = []  # None while a loop is only being summarised
        self._steps = 0

    def _prepare(self, function: Function) -> _Body:
        self.code |= decode_function(function, self.world.arch)
        found = blocks(with_parameters_in_registers(function, self.code))
        instructions = [instruction for block in found for instruction in block.instructions]
        decoded = (self.code[id(instruction)] for instruction in instructions if id(instruction) in self.code)
        self.instructions |= {id(each.instruction): each for each in decoded if named_accesses(each)}
        order = nest([block.successors for block in found])
        return _Body(function, found, order, relevant_registers(instructions, self.code))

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
            control = self.code[id(instruction)].effects.control
            if control is Control.TABLE:
                index = unsigned(self._read(instruction.operands[0], state), 32)
                for number, target in enumerate(block.targets):
                    edges[target].append(state.when(all_of(taken, equal(index, number))))
            elif control in (Control.JUMP, Control.RETURN):
                edges[block.targets[0] if block.targets else -1].append(state.when(taken))
            state.reached = all_of(state.reached, negate(taken))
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
        changed = [r for r in dict.fromkeys(r for i in inside for r in writes(i)) if r in entry.values]
        state, iteration = self._summarise(loop, entry, changed, where)
        for target, states in self._trip(loop, state, iteration).items():
            if target != loop.head:
                edges[target] += states

    def _trip(self, loop: Loop, state: State, iteration: Term | None) -> Edges:
        self._loops.append(iteration)
        edges: Edges = defaultdict(list, {loop.head: [state]})
        self._sequence(loop.body, edges)
        self._loops.pop()
        return edges

    def _summarise(self, loop: Loop, entry: State, changed: list[Register], where: str) -> tuple[State, Term]:
        """The state at the top of any iteration, and that iteration."""
        known = len(self.reasons)
        last = {register: self._anything(register, where) for register in changed}
        again = merge(
            self._trip(loop, State(1, entry.values | last, dict(entry.provenance)), None)[loop.head]
        ) or State(0)
        varying = set(list(self.reasons)[known:])
        kept = {r: induction.Carried(entry.values[r], last[r], again.values[r]) for r in changed if r in again.values}
        carried = list(kept.values())
        forms, orbit = induction.closed_forms(carried, varying)
        # What the loop's condition says about data or inner loops is dropped, which only lets more iterations in.
        steady = all_of(
            *(fact for fact in conjuncts(again.reached) if not varying.intersection(unknowns(fact)) - set(forms))
        )

        def continues(number: Value) -> Value:
            return induction.at_iteration(steady, forms, number)

        probe = self._fresh(0, induction.MAX_ITERATIONS, where)
        exits = [*induction.likely_exits(continues(probe), probe)]
        exits += [number for number in range(orbit) if is_(continues(number), 0)][:1]
        iteration = self._fresh(
            0, induction.last_iteration(exits, continues, entry.reached), f"the iteration of {where}"
        )
        self.iterations.add(iteration)
        always = induction.at_iteration(induction.invariant(carried, varying, entry.reached, steady), forms, iteration)
        state = entry.when(all_of(always, induction.reaches(iteration, exits, continues)))
        for register in changed:
            state.provenance[register] = self._provenance(register, entry) | self._provenance(register, again)
            if last[register] in forms:
                state.values[register] = forms[last[register]](iteration)
            else:
                state.values[register] = self._unsummarised(register, kept.get(register), where)
        return state, iteration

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
            return frozenset([found[1]])
        return state.provenance.get(operand, NOWHERE) if isinstance(operand, Register) else NOWHERE

    def _guard(self, instruction: Instruction, state: State) -> Value:
        return 1 if instruction.guard is None else self._read(instruction.guard, state)

    def _execute(self, instruction: Instruction, state: State) -> None:
        if id(instruction) in self.instructions and None not in self._loops:
            self._record(instruction, state)
        if id(instruction) in self.code and self.code[id(instruction)].effects.control is Control.CALL:
            self._call(instruction, state)
            return
        wanted = [register for register in writes(instruction) if register in self._stack[-1].relevant]
        if not wanted:
            return
        what = "data loaded" if id(instruction) in self.instructions else f"the result of {instruction.spelling}"
        reason = f"{what} at PTX line {instruction.line}"
        values, provenance = self._results(instruction, state, reason)
        for register in wanted:
            value = values[register] if register in values else self._anything(register, reason)
            self._write(state, register, value, provenance.get(register, NOWHERE), self._guard(instruction, state))

    def _write(self, state: State, register: Register, value: Value, provenance: Provenance, guard: Value) -> None:
        if not is_(guard, 1):
            value, provenance = (
                choose(guard, value, self._read(register, state)),
                provenance | self._provenance(register, state),
            )
        state.values[register], state.provenance[register] = value, provenance

    def _results(
        self, instruction: Instruction, state: State, reason: str
    ) -> tuple[dict[Register, Value], dict[Register, Provenance]]:
        decoded, written = self.code.get(id(instruction)), writes(instruction)
        if decoded and instruction.opcode in ("ld", "ldu"):
            return self._loaded(decoded, state, reason)
        if decoded and instruction.opcode in ("cvta", "mapa", "shfl"):
            value = self._broadcast(decoded, state) if instruction.opcode == "shfl" else self._converted(decoded, state)
            values = {} if value is None or written[0].type.kind == "pred" else {written[0]: value}
        else:
            found = semantics.results(instruction, lambda o: self._read(o, state), partial(self._fresh, reason=reason))
            values = found or {}
        # What is not decoded is the move of a call's parameter.
        kept = self._kept(decoded, state) if decoded else self._provenance(instruction.operands[1], state)
        return values, dict.fromkeys(values, kept)

    def _kept(self, decoded: Decoded, state: State) -> Provenance:
        def through(*roles: str) -> Provenance:
            found = (leaf for role in roles for leaf in leaves(decoded.operands[role]))
            return NOWHERE.union(*(self._provenance(leaf, state) for leaf in found))

        effects = decoded.effects
        is_distance = effects.pointer_cancels and through(effects.pointer_cancels)
        return NOWHERE if is_distance else through(*effects.pointer_from)

    def _loaded(
        self, decoded: Decoded, state: State, reason: str
    ) -> tuple[dict[Register, Value], dict[Register, Provenance]]:
        """Parameters are known. Any other value is anything that its type allows."""
        instruction = decoded.instruction
        items, operand = list(leaves(instruction.operands[0])), instruction.operands[1]
        assert isinstance(operand, Address)
        type, space = decoded.op.type, decoded.op.space or ""
        address = address_of(operand, lambda base: self._read(base, state))
        start = address if space.startswith("param") else address - window_start("param") if not space else None
        values, provenance = {}, {}
        for i, register in enumerate(items):
            if isinstance(register, Register):
                found = self.world.parameter(start + i * type.size, type.size) if isinstance(start, int) else None
                value, place = found or (self._fresh(0, (1 << type.bits) - 1, reason), None)
                values[register] = semantics.as_type(value, type) if register.type.bits > type.bits else value
                provenance[register] = frozenset([place]) if place else NOWHERE
        return values, provenance

    def _converted(self, decoded: Decoded, state: State) -> Value | None:
        instruction, space = decoded.instruction, (decoded.op.space or "").partition("::")[0]
        value = self._read(instruction.operands[1], state)
        if instruction.opcode == "mapa":
            rank = unsigned(self._read(instruction.operands[2], state), 32)
            return value + (rank - unsigned(value, 32) // (1 << RANK_SHIFT) << RANK_SHIFT)
        if space not in WINDOWS:
            return value
        if decoded.op.to:
            return value - window_start(space)
        return window_start(space) + unsigned(value, decoded.op.type.bits)

    def _broadcast(self, decoded: Decoded, state: State) -> Value | None:
        """shfl.idx across the whole warp, of a value that the ids and parameters determine."""
        value, lane, limits = (self._read(operand, state) for operand in decoded.instruction.operands[1:4])
        if decoded.op.mode != "idx" or not is_(limits, WARP_SIZE - 1) or self.world.lane.high < WARP_SIZE - 1:
            return None
        if any(term in self.reasons for term in unknowns(value)) or not isinstance(lane, int):
            return None
        return substitute([value], {self.world.lane: lane % WARP_SIZE})[0]

    def _record(self, instruction: Instruction, state: State) -> None:
        reached = all_of(state.reached, self._guard(instruction, state))
        try:
            found = list(footprints(self.code[id(instruction)], self.world, lambda operand: self._read(operand, state)))
        except NotModelled as reason:
            self.unmodelled[id(instruction)] = str(reason)
            return
        loops = tuple(iteration for iteration in self._loops if iteration is not None)
        for footprint in found:
            provenance = self._provenance(footprint.pointer, state)
            if not footprint.space and isinstance(footprint.pointer, Symbol) and provenance:
                footprint = replace(footprint, space=next(iter(provenance)).space)
            self.visits[id(instruction)].append(Visit(footprint, all_of(reached, footprint.when), provenance, loops))

    def _call(self, instruction: Instruction, state: State) -> None:
        call = Call.of(instruction)
        callee = self._bodies.get(call.target.name) if isinstance(call.target, Symbol) else None
        guard, returned = self._guard(instruction, state), None
        if callee is None or callee in self._stack or len(self._stack) + len(self._loops) > MAX_NESTING:
            if callee or not isinstance(call.target, Symbol):
                self.unfollowed_call = f"the call at PTX line {instruction.line} is indirect, recursive or too deep"
        else:
            inner = State(all_of(state.reached, guard))
            self._pass(state, call.arguments, inner, callee.function.parameters)
            returned = self._function(callee, inner)
        for name in (result.name for result in call.results if isinstance(result, Symbol | Register)):
            for register in [r for r in state.values if r.name.partition("+")[0] == name]:
                del state.values[register]
        if callee and returned and is_(guard, 1):
            self._pass(returned, callee.function.results, state, call.results)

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
