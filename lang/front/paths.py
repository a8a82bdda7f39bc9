"""Run-time control flow: paths that fork, meet and go round."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lanewise.lang.codegen.builder import Block, Builder, Checkpoint, LoopCounter, RunTimeLoop
from lanewise.lang.values import arithmetic, integers
from lanewise.lang.values.casts import adopt
from lanewise.lang.values.dtypes import bool_, common_type, i32
from lanewise.lang.values.facts import Facts
from lanewise.lang.values.scalar import Operators, Scalar, known
from lanewise.ptx import ir
from lanewise.ptx.text.locations import base_name
from lanewise.specs.errors import InputError, InputTypeError

from .aliases import Aliases, Pair
from .heap import (
    Attributes,
    Place,
    Seen,
    Snapshot,
    Unbound,
    can_change,
    changes,
    keys_of,
    put,
    restore,
    seen_at,
    snapshot,
)
from .state import Carrier, carrier, source_operand

_MAX_PASSES = 12


@dataclass(frozen=True)
class Edge:
    """A path that has been set aside, to be taken up where it meets others."""

    block: Block
    state: Snapshot


@dataclass(frozen=True)
class Saved:
    checkpoint: Checkpoint
    state: Snapshot
    pending: int


@dataclass(frozen=True)
class Range:
    """A range with run-time bounds."""

    start: Any
    stop: Any
    step: Any

    def __iter__(self) -> Any:
        raise InputTypeError("a range with run-time bounds can only follow `for ... in`; it cannot be unrolled")


class Paths:
    """The current path, and those that wait for it. `roots` gives the variables in scope."""

    def __init__(self, builder: Builder, roots: Callable[[], Sequence[Any]]) -> None:
        self.builder = builder
        self.roots = roots
        self.alive = True
        self.loops: tuple[RunTimeLoop, ...] = ()
        self.pending: list[tuple[Any, Edge]] = []  # with where each is going
        self.dynamic = 0  # the blocks behind branches that no unrolling would remove, as bits
        self.outside: Snapshot = {}  # what is older than the kernel, as it was first seen
        self.named: list[Any] = []  # the roots of that
        self.aliases = Aliases()
        self.forks = 0
        self.escaped: Exception | None = None  # an error that left paths unjoined; no `except` can make up for that
        self.disordered: dict[Hashable, tuple[Any, str]] = {}  # dicts whose order differed between paths, and where
        self.entries: dict[RunTimeLoop, Snapshot] = {}  # the state before each loop

    @property
    def line(self) -> str:
        place = self.builder.location
        return f"{base_name(place.file)}:{place.line}" if place else "the kernel's start"

    def adopt(self, value: Any) -> None:
        """Follow an object from outside the kernel from now on."""
        if can_change(value) and id(value) not in self.outside:
            self.named.append(value)
            self.outside = snapshot([value]) | self.outside

    def release(self) -> None:
        """Take run-time values back out of the objects that outlive the kernel."""
        for box, first, _ in self.outside.values():
            now: Any = box.copy() if isinstance(box, Attributes | list | dict) else []
            for key in keys_of(now):
                if isinstance(now[key], Unbound | Operators) or id(now[key]) in self.aliases.merged:
                    if key in keys_of(first):
                        put(box, key, first[key])
                    elif isinstance(box, Attributes):
                        del box[key]

    def require_order(self, value: Any) -> None:
        if id(value) in self.disordered:
            raise InputTypeError(
                f"the order of this dict depends on the run-time path to {self.disordered[id(value)][1]}; "
                "give it its keys before the branch"
            )

    @property
    def is_conditional(self) -> bool:
        return bool(self.loops or self.builder.block.dominators & self.dynamic)

    def is_older(self, value: Any, state: Snapshot) -> bool:
        return id(value) in state or id(value) in self.outside

    def state(self) -> Snapshot:
        return snapshot([*self.roots(), *self.named])

    def _completed(self, state: Snapshot) -> Snapshot:
        """A state that was taken before some outside container was first named."""
        return state if self.outside.keys() <= state.keys() else self.outside | state

    def suspend(self) -> list[Edge]:
        """Set the current path aside, if there is one."""
        edges = [Edge(self.builder.block, self.state())] if self.alive else []
        self.alive = False
        return edges

    def jump(self, target: Any) -> None:
        self.pending += [(target, edge) for edge in self.suspend()]

    def take(self, target: Any) -> list[Edge]:
        edges = [edge for going, edge in self.pending if going == target]
        self.pending = [(going, edge) for going, edge in self.pending if going != target]
        return edges

    def land(self, target: Any) -> None:
        """Let the paths that jumped to `target` join the current one."""
        if edges := self.take(target):
            self.join(edges + self.suspend())

    def fork(self, condition: Scalar | bool) -> tuple[list[Edge], list[Edge]]:
        """End the current path in the paths where a bool is true and false. Either may be missing."""
        builder, (here,) = self.builder, self.suspend()
        if not isinstance(known(condition), Scalar):
            return ([here], []) if condition else ([], [here])
        assert isinstance(condition, Scalar)
        true, false = (self._where(condition, outcome) for outcome in (True, False))
        if not (true.active.any() and false.active.any()):
            return ([here], []) if true.active.any() else ([], [here])
        self.forks += 1
        if not condition.is_python:
            self.dynamic |= 1 << true.number | 1 << false.number
        builder.leave("bra", false.label, guard=ir.Not(condition.register))
        builder.enter(true)
        return [Edge(true, here.state)], [Edge(false, here.state)]

    def _where(self, condition: Scalar, outcome: bool) -> Block:
        block = self.builder.block
        active, conditions = block.active, block.conditions
        waiting = [(condition, outcome)]
        while waiting:
            fact, outcome = waiting.pop()
            if fact.dtype is not bool_:
                conditions += (fact,)
                continue
            if fact.lanes is not None:
                active = active & (fact.lanes == outcome)
            waiting += [(implied, True) for implied in fact.implies[outcome]]
        return self.builder.after(block, active=active, conditions=conditions)

    def join(self, edges: Sequence[Edge]) -> None:
        """Go on with these paths as one. Variables that differ between them get registers."""
        self.alive = bool(edges)
        if not edges:
            return
        states = [self._completed(edge.state) for edge in edges]
        for state in states:
            restore(state)
        for edge in edges:
            self.builder.enter(edge.block)
        meeting = self.builder.meeting([edge.block for edge in edges], self.loops)
        constant = not any(edge.block.dominators & ~meeting.dominators & self.dynamic for edge in edges)
        carriers = {
            place: carrier([seen_at(place, state) for state in states], None, constant)
            for place in self._changes(states)
        }
        registers = self._create(meeting, carriers, states[0], self._may_be_one(carriers, states))
        for edge, state in zip(edges, states, strict=True):
            self.builder.enter(edge.block)
            self._cross(meeting, registers, [(how, seen_at(place, state)) for place, how in carriers.items()])
        self.builder.enter(meeting)

    def _changes(self, states: Sequence[Snapshot]) -> list[Place]:
        if len(states) == 1:
            return []
        places = list(changes(states))
        for identity, (box, first, _) in states[0].items():
            is_kept = isinstance(box, dict) and all(identity in state for state in states)
            if is_kept and any(list(state[identity].contents) != list(first) for state in states[1:]):
                self.disordered[identity] = box, self.line
        return places

    def _may_be_one(self, carriers: Mapping[Place, Carrier], states: Sequence[Snapshot]) -> set[Pair]:
        sources: dict[Hashable, list[Any]] = {}
        for place, how in carriers.items():
            for state in states:
                for path, value in how.made_of(seen_at(place, state), place):
                    if isinstance(value, list | dict):
                        self.require_order(value)
                        sources.setdefault(path, []).append(value)
        return self.aliases.pairs(sources, states)

    def _create(
        self, block: Block, carriers: Mapping[Place, Carrier], state: Snapshot, aliases: set[Pair]
    ) -> list[ir.Register]:
        registers: list[ir.Register] = []
        parts: dict[Hashable, Any] = {}
        with self.builder.at(block):
            for place, how in carriers.items():
                value, made = how.create()
                put(state[place[0]].box, place[1], value)
                self.builder.names.update((register.name, str(place[1])) for register in made)
                registers += made
                parts.update(how.made_of((value, {}), place))
        self.aliases.merged.update((id(part), part) for part in parts.values())
        self.aliases.link(aliases, parts, state)
        return registers

    def _cross(
        self,
        target: Block,
        registers: Sequence[ir.Register],
        values: Sequence[tuple[Carrier, Seen]],
        extra: Sequence[Scalar] = (),
    ) -> None:
        """End the current block: set all the registers at once, and branch."""
        builder = self.builder
        sources = [source for how, seen in values for source in how.sources(seen)] + list(map(source_operand, extra))
        moves = [(register, source) for register, source in zip(registers, sources, strict=True) if register != source]
        overwritten = {register for register, _ in moves}
        for number, (register, source) in enumerate(moves):
            if source in overwritten:
                moves[number] = register, builder.register(register.type)
                builder.leave(f"mov.{register.type}", moves[number][1], source)
        for register, source in moves:
            builder.leave(f"mov.{register.type}", register, source)
        builder.leave("bra", target.label)

    def save(self) -> Saved:
        saved = Saved(self.builder.checkpoint(), self.state(), len(self.pending))
        self.builder.advance()
        return saved

    def go_back(self, saved: Saved) -> None:
        self.builder.roll_back(saved.checkpoint)
        self.builder.advance()
        restore(self._completed(saved.state))
        del self.pending[saved.pending :]
        self.alive, self.loops, self.escaped = True, saved.checkpoint.block.loops, None

    def loop(self, body: Callable[[RunTimeLoop], list[Edge]], over: Range | range | None, constant: bool) -> list[Edge]:
        """Write a run-time loop, and return the paths that leave it at its top.

        `body` runs one iteration, and returns those paths for a `while`. It is run again until it is known which
        variables the loop changes, and their types and ranges. A `constant` loop could have been unrolled.
        """
        self.forks += 1
        trips = len(over) if isinstance(over, range) else 0
        saved = self.save()
        carriers: dict[Place, Carrier] = {}
        aliases: set[Pair] = set()
        for _ in range(_MAX_PASSES):
            loop, header, bounds, counters = self._open(over)
            entering, self.entries[loop] = self.builder.block, saved.state
            registers = self._create(header, carriers, self._completed(saved.state), aliases)
            self.builder.enter(header)
            self.loops = header.loops
            leaving = self._enter_range(loop, bounds, counters) if counters else []
            if self.alive:
                leaving += body(loop)
            ends = self.suspend()
            self.loops = self.loops[:-1]
            entry = self._completed(saved.state)
            states = [entry, *(self._completed(edge.state) for edge in ends)]
            wider = {}
            for place in dict.fromkeys([*carriers, *self._changes(states)]):
                if place[0] in states[-1]:  # or else the body can no longer reach it
                    seen = [seen_at(place, state) for state in states]
                    wider[place] = carrier(seen, carriers.get(place) or carrier(seen[:1]), constant, trips)
            more = self._may_be_one(wider, states)
            settled = (how == (carriers.get(place) or carrier([seen_at(place, entry)])) for place, how in wider.items())
            if all(settled) and more <= aliases:
                break
            carriers, aliases = carriers | wider, aliases | more
            self.go_back(saved)
        else:
            raise InputError("the types of this loop's variables do not settle; give each one type with .astype")

        loop.complete = True
        loop.exits += [edge.block for edge in (*leaving, *(edge for _, edge in self.pending[saved.pending :]))]
        registers += counters
        counter = loop.counter
        if ends:
            loop.bottom = ends[0].block
            values = [(how, seen_at(at, states[-1] if at in wider else entry)) for at, how in carriers.items()]
            steps = [_following(counter), counter.iteration + 1] if counter else []
            self._cross(header, registers, values, steps)
        self.builder.enter(entering)
        starts = [counter.start, integers.number(0, i32)] if counter else []
        self._cross(header, registers, [(how, seen_at(place, entry)) for place, how in carriers.items()], starts)
        return leaving

    def _open(self, over: Range | range | None) -> tuple[RunTimeLoop, Block, list[Scalar], list[ir.Register]]:
        """A loop and its header. Of a range, also its start, stop and step, and its index and iteration number."""
        builder = self.builder
        loop = RunTimeLoop(builder.advance())
        header = builder.after(builder.block, loops=(*self.loops, loop))
        if over is None:
            return loop, header, [], []
        dtype = common_type(over.start, over.stop, over.step)
        if not dtype.is_integer:
            raise InputTypeError(f"range takes integers, not {dtype}")
        dtype = dtype if dtype.bits >= 32 else i32
        backwards = not isinstance(over.step, Scalar) and over.step < 0 and not dtype.is_signed
        if backwards:
            raise InputTypeError(f"a range of {dtype} cannot count down; convert its bounds with .astype(lw.i32)")
        bounds = [adopt(value, dtype) for value in (over.start, over.stop, over.step)]
        with builder.at(header):
            return loop, header, bounds, [builder.register(dtype.holder), builder.register(i32.holder)]

    def _enter_range(self, loop: RunTimeLoop, bounds: list[Scalar], counters: list[ir.Register]) -> list[Edge]:
        start, stop, step = bounds
        raw = Scalar.of(counters[0], start.dtype)
        rising, falling = (step > 0) & (raw < stop), (step < 0) & (raw > stop)
        inside, leaving = self.fork(arithmetic.bitwise_or(rising, falling))
        self.join(inside)
        low = start.facts.low if step.facts.low >= 0 else min(start.facts.low, stop.facts.low + 1)
        high = start.facts.high if step.facts.high <= 0 else stop.facts.high - 1
        high = high if step.facts.low >= 0 else max(high, start.facts.high)
        facts = Facts.of(low, max(low, high), start.facts.either(step.facts).divisor)
        index = Scalar.of(counters[0], start.dtype, facts, sources=(start, step))
        iteration = Scalar.of(counters[1], i32, Facts.of(0, i32.limits[1] - 16))
        loop.counter = LoopCounter(start, stop, step, index, iteration)
        if self.alive:
            loop.top = self.builder.reserve()
        return leaving


def _following(counter: LoopCounter) -> Scalar:
    """The next index. One that would wrap stops at its type's limit instead, which ends the loop."""
    index, step, (low, high) = counter.index, counter.step, counter.index.dtype.limits
    if step.facts.high > 0:
        index = arithmetic.minimum(index, high - arithmetic.maximum(step, 0))
    if step.facts.low < 0:
        index = arithmetic.maximum(index, low - arithmetic.minimum(step, 0))
    return index + step
