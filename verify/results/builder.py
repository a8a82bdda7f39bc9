"""The follower that makes a graph of all that a kernel computes from its inputs.

The run is one of many: other inputs and other schedules give others. Whatever could differ in those is made opaque, and
if that is an address or a branch round an effect, the whole kernel is `Unfollowable`.
"""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx import flow, ir
from lanewise.sim.engine.batch import Batch
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Span
from lanewise.sim.engine.specials import UNREPEATABLE
from lanewise.sim.engine.tensor_memory import CellSpan, Use
from lanewise.sim.instructions import approximate, bits, mbarrier, warp
from lanewise.sim.isa.decoded import pair_of
from lanewise.sim.isa.effects import Control, Depends
from lanewise.sim.origins import routes
from lanewise.sim.origins.execution import Execution, Fetched
from lanewise.sim.origins.follower import Follower, bytes_at
from lanewise.sim.origins.inputs import Inputs
from lanewise.sim.origins.marks import CONSTANT, heads, is_opaque, marks_of, opaque, size_of, split, values_in
from lanewise.sim.origins.pages import MarkedPages
from lanewise.sim.program.steps import Step
from lanewise.sim.ptxas.contraction import Scaling
from lanewise.sim.ptxas.folding import Reciprocal
from lanewise.specs.types import TYPES, ElementType
from lanewise.verify.errors import Unfollowable

from . import rules
from .cell_products import Collectors, accumulation
from .detours import BRANCHES, Detour, detour_of, is_private, tests_mbarrier
from .graph import Graph, is_infinite
from .nodes import ONE
from .products import FACTORS, product
from .reading import WAITED, note_cuts, read, unpacked, written

_BY_SCHEDULE = "it depends on the order in which threads run"


@lru_cache(maxsize=1 << 14)
def _odd_operands(step: Step) -> dict[str, ir.Operand]:
    """By role, those that are not what their bits in this run say."""
    return {
        role.name: leaf
        for role in step.form.sources
        for leaf in flow.leaves(step.operands[role.name])
        if isinstance(leaf, Reciprocal)
        or (isinstance(leaf, ir.Special) and leaf.name in UNREPEATABLE and "reserved_smem" not in leaf.name)
    }


def _is_rational(step: Step) -> bool:
    """What such a step makes of constants is kept both exact and as it is rounded."""
    is_arithmetic = step.form.meaning in (*rules.IEEE_ARITHMETIC, approximate.divide) and step.op.opcode != "sqrt"
    return (is_arithmetic or step.op.opcode == "rcp") and bool(step.writes) and not (step.op.sat or step.op.relu)


def _varies(step: Step) -> bool:
    """Whether its result could be another under another schedule. elect always chooses the same lane."""
    is_elected = step.form.meaning is warp.elect
    return (step.depends is Depends.SCHEDULE and not is_elected) or step.form.meaning is mbarrier.pending_count


class GraphBuilder(Follower):
    def __init__(self, graph: Graph, inputs: Inputs) -> None:
        super().__init__(inputs, graph.reasons)
        self.graph, self._waited = graph, opaque(graph.reasons.number(WAITED))
        # By join: the detours that some threads of a batch are on, with those threads and what their registers become.
        self._detours: dict[int, dict[tuple[Batch, Detour, int], Array]] = {}
        self._collectors: dict[Batch, Collectors] = defaultdict(dict)
        self._guard: Array | None = None  # the lanes in which data is the current step's guard
        self._updates: dict[MarkedPages, dict[tuple[str, ElementType], list[Array]]] = defaultdict(dict)

    def follows(self, step: Step) -> bool:
        is_special = _is_rational(step) or _varies(step) or _odd_operands(step)
        return bool(is_special) or super().follows(step)

    def _stop(self, lanes: Lanes, marks: Array, what: str) -> None:
        """If an active lane has data among these marks."""
        if (index := lanes.first((marks > 0).any(-1))) is None:
            return
        own = np.broadcast_to(marks, (*lanes.shape, marks.shape[-1]))[index]
        if not is_opaque(own).any():
            advice = "".join(f"\nto take {name} as it is, name it in `fixed`" for name in self._indices_in(own))
            raise Unfollowable(f"{what} depends on the inputs{lanes.whereabouts(index)}{advice}")
        why = self.reasons.explain(int(values_in(own[is_opaque(own)][0])))
        raise Unfollowable(f"{what} depends on a value that is not followed{lanes.whereabouts(index)}\nbecause {why}")

    def _indices_in(self, marks: Array) -> list[str]:
        """The buffers of integers that these bytes were made from."""
        cone, found = self.graph.cone(values_in(marks[marks > 0])), []
        for cells in self.inputs.cells:
            used = np.flatnonzero(np.isin(self.inputs.number(cells, np.arange(cells.count)), cone))
            if cells.element.kind != "float" and len(used) and (place := self.inputs.locate(cells.first + used[0])):
                found.append(place[0])
        return found

    # Guards and branches

    def guard(self, lanes: Lanes) -> None:
        self._rejoin(lanes)
        step, group = lanes.step, lanes.group
        assert step.guard is not None
        marks = self.register(group, step.guard)
        if not self.is_marked(group, step.guard) or not (decided := (marks[..., 0] > 0) & lanes.active).any():
            return
        only_waited = (marks[..., 0] == self._waited) | ~decided
        reason = self.reasons.number(WAITED if only_waited.all() else "data decides which instructions give it", lanes)
        if is_private(step):
            for slot in step.writes:
                self.set_register(group, slot, CONSTANT + opaque(reason), decided)
            return
        detour = detour_of(lanes.machine.program, step) if step.control in BRANCHES else None
        if detour is None or (detour.waits and not only_waited.all()):
            self._stop(lanes, marks, "a guard" if step.control is Control.NONE else "a branch")
        elif detour.changed:
            taken = self._detours.setdefault(detour.join, {})
            threads = taken.setdefault((lanes.batch, detour, reason), np.zeros(lanes.batch.live.shape, bool))
            threads.flat[lanes.threads[decided]] = True

    def _rejoin(self, lanes: Lanes) -> None:
        for (batch, detour, reason), threads in self._detours.get(lanes.step.pc, {}).items():
            if batch is lanes.batch and (here := lanes.take(threads) & lanes.active).any():
                threads.flat[lanes.threads[here]] = False
                for slot in detour.changed:
                    self.set_register(lanes.group, slot, CONSTANT + opaque(reason), here)

    def before(self, lanes: Lanes) -> None:
        self._rejoin(lanes)
        step = lanes.step
        self._guard = None
        if step.guard is not None and self.is_marked(lanes.group, step.guard):
            self._guard = self.register(lanes.group, step.guard) > 0
        super().before(lanes)

    def after(self, lanes: Lanes) -> None:
        """Lanes that passed a guard by the grace of data keep the mark that `guard` gave them."""
        group, decided, self._guard = lanes.group, self._guard, None
        kept = {slot: self.register(group, slot) for slot in lanes.step.writes} if decided is not None else {}
        super().after(lanes)
        for slot, marks in kept.items():
            assert decided is not None
            self.set_register(group, slot, marks, decided[..., 0])

    def finish(self, batch: Batch) -> None:
        super().finish(batch)
        self._collectors.pop(batch, None)
        for taken in self._detours.values():
            for key in [key for key in taken if key[0] is batch]:
                del taken[key]

    # Operands

    def begin(self, now: Execution) -> None:
        step, graph = now.step, self.graph
        graph.work_for(now.lanes)
        for name, operand in _odd_operands(step).items():
            if isinstance(operand, Reciprocal):
                exact = graph.reciprocal(graph.constant(np.full((1, 1, 1, 1), operand.divisor)))
                is_plain = np.isfinite(operand.divisor) and operand.divisor != 0
                now.marked[name] = -written(exact, TYPES["f32"]) if is_plain else now.marks(name)
            else:
                now.marked[name] = now.marks(name) * 0 + self.opaque_mark(now, "it differs from run to run")
        if (
            step.effects.update == "compare"
            or step.effects.cancels
            or (step.effects.accesses and not step.form.is_effect)
        ):
            raise Unfollowable(f"{rules.NO_RULE}{now.lanes.whereabouts()}")
        for name, marks in now.marked.items() if step.form.is_effect else ():
            role = now.role(name)
            is_matrix = step.effects.multiplies and name in FACTORS and (role.count is not None or now.op.stype)
            is_exchanged = name == "a" and not role.mark and not step.effects.barrier and not step.effects.accesses
            if not (name == now.payload or is_matrix or (is_exchanged and step.writes)):
                self._stop(now.lanes, marks, "an address" if role.mark == "[" else f"the operand `{name}`")

    def advise(self, lanes: Lanes, kind: str, text: str) -> None:
        if kind == "miscompiled":  # so the instruction does not mean what it says
            raise Unfollowable(f"{text}{lanes.whereabouts()}")

    def read_map(self, now: Execution, lanes: Lanes, descriptors: Fetched) -> None:
        self._stop(lanes, descriptors.marks.max((1, 2), keepdims=True), "a tensor map")
        super().read_map(now, lanes, descriptors)

    # Results

    def compute(self, now: Execution) -> list[Array]:
        step, graph = now.step, self.graph
        if tests_mbarrier(step):
            return [CONSTANT + self._waited]
        if _varies(step):
            return [self.opaque_mark(now, _BY_SCHEDULE)]
        if step.effects.multiplies:
            return product(graph, now)
        if step.form.is_effect:
            return self._by_rule(now) if now.exchanged and (now.exchanged.marks > 0).any() else super().compute(now)
        has_data = now.has_data()[..., None]
        is_chosen = step.effects.selects and not now.has_data(step.effects.selects).any()
        if routes.is_identity(now) or is_chosen or step.form.sync:
            return super().compute(now)
        if not has_data.any():
            is_inexact = _is_rational(step) and now.result().any()
            return [self._constant(now, rules.arithmetic(graph, now))] if is_inexact else []
        waited, other = self._timing(now)
        if waited.any():
            return [np.where(other, self.opaque_mark(now, WAITED), waited * self._waited)] * 2
        if step.effects.selects:
            is_scale = isinstance(step.operands["a"], Scaling)  # which cancels, whichever it is
            chosen = [written(CONSTANT + ONE, TYPES["f32"])] if is_scale else rules.selection(graph, now) or []
            return [np.where(now.has_data(step.effects.selects)[..., None], chosen[0], super().compute(now)[0])]
        results = self._by_rule(now)
        if now.step.form.results[0].type_in(now.op).kind == "pred":
            results = self._settled(now, results)
        if has_data.all():
            return results
        constant = self._constant(now, results) if _is_rational(step) else CONSTANT
        return [np.where(has_data, marks, constant) for marks in results]

    def _settled(self, now: Execution, results: list[Array]) -> list[Array]:
        """A predicate that is the same for all inputs, and is that in this run, is a constant."""
        step, settled = now.step, list(results)
        pair = pair_of(step.form.results[0], step.operand(step.form.results[0]))
        for place, register in enumerate((pair.first, pair.second)[: len(results)]):
            if isinstance(register, ir.Register):
                found = now.lanes.group.registers[step.routine.slot(register)]
                settled[place] = np.where(results[place] == marks_of(found, TYPES["pred"]), 0, results[place])
        return settled

    def _timing(self, now: Execution) -> tuple[Array, Array]:
        """The lanes that read whether a wait was over, and those that read any other data."""
        waited = other = np.zeros((1, 1, 1, 1), bool)
        for marks in now.marked.values():
            waited = waited | (marks == self._waited).any(-1, keepdims=True)
            other = other | ((marks > 0) & (marks != self._waited)).any(-1, keepdims=True)
        return waited, other

    def _by_rule(self, now: Execution) -> list[Array]:
        rule, moved = rules.RULES.get(now.step.form.meaning), routes.routed_roles(now) or routes.bitwise_roles(now)
        if results := rule(self.graph, now) if rule else None:
            return results
        if now.exchanged and now.exchanged.source is not None:
            return super().compute(now)
        if not moved:
            return self.opaque_results(now, rules.NO_RULE)
        marks = self.rearranged(now)
        if routes.bitwise_roles(now):
            marks = rules.float_masks(self.graph, now, marks)
        elif now.step.form.meaning is bits.shl:
            marks = rules.shifted_left(self.graph, now, marks)
        note_cuts(self.graph, marks)
        if controls := [name for name in now.marked if name not in moved]:
            why = self.opaque_mark(now, "data decides which bits it takes")
            marks = np.where(now.has_data(*controls)[..., None], why, marks)
        return [marks]

    def opaque_results(self, now: Execution, why: str) -> list[Array]:
        """What is made from an opaque value has that value's reason."""
        marks = super().opaque_results(now, why)[0]
        for given in now.marked.values():
            earlier = np.where(is_opaque(given) & (given != self._waited), given, 0).max(-1, keepdims=True)
            marks = np.where(earlier > 0, earlier, marks)
        return [marks] * 2

    def _constant(self, now: Execution, results: list[Array] | None) -> Array:
        """The marks of what was worked out from constants alone. They say what it would be without rounding."""
        element, graph = rules.result_type(now), self.graph
        if not results:
            return CONSTANT
        data = now.result() * ~now.has_data()[..., None]
        if not data.any():
            return CONSTANT
        rounded = read(graph, np.zeros((1, 1, 1, data.shape[-1]), np.int64), data, element)
        first = heads(split(results[0], element.size))
        exact, number = np.where(first > 0, values_in(first), -1), graph.value(rounded)
        is_kept = (exact >= 0) & ~is_infinite(exact) & np.isfinite(number) & (number != 0)
        both = graph.either(np.where(is_kept, exact, rounded), rounded)
        return np.where((both != rounded).repeat(element.size, -1), -written(both, element), 0)

    def mixed_bytes(self, now: Execution) -> Array:
        return rules.single_bits(self.graph, now, lambda: self.bit_routes(now))

    def converted(self, now: Execution, marks: Array, source: ElementType, target: ElementType) -> Array:
        self.graph.leave_out(rules.conversion_to(target))
        return super().converted(now, marks, source, target)

    def sign_extended(self, now: Execution, marks: Array, bits: Array, source: ElementType) -> Array:
        wide = rules.extended(self.graph, marks, bits[..., : source.size], source, TYPES[f"s{8 * bits.shape[-1]}"])
        return np.where((marks > 0).any(-1, keepdims=True), wide, 0)

    # Memory

    def cells(self, lanes: Lanes, cells: CellSpan, use: Use) -> None:
        if use == "allocate":
            self.graph.leave_out("that what tcgen05.alloc gives, as at PTX line {}, only has offsets added to it")
        super().cells(lanes, cells, use)

    def accumulated(self, now: Execution, cells: CellSpan) -> Array:
        return accumulation(self.graph, now, cells, self._collectors[now.lanes.batch])

    def unpacked(self, now: Execution, width: int) -> Array:
        rows = now.fetched[0]
        assert rows.bits is not None
        return unpacked(self.graph, rows.marks[..., : 2 * width], rows.bits[..., : 2 * width], width)

    def to_store(self, now: Execution, marks: Array) -> Array:
        """Strong stores may race with each other, and then the last one stands."""
        return marks * 0 + self.opaque_mark(now, _BY_SCHEDULE) if now.step.effects.is_strong else marks

    def update(self, now: Execution, lanes: Lanes, span: Span, operands: Fetched) -> None:
        """Sums, maxima and minima are the same in any order, as long as a place gets only one of them."""
        graph, operation, size = self.graph, now.op.operation, operands.marks.shape[-1]
        element = now.op.type or TYPES[now.map_elements[int(lanes.ctas[0])].replace("tf32", "f32")]
        element, wraps = element.element, operation == "add"
        assert operands.bits is not None
        shape = np.broadcast_shapes(span.offsets.shape, operands.marks.shape[:-1], operands.bits.shape[:-1])
        shape = shape if now.step.effects.copies else lanes.shape
        here = np.broadcast_to(span.offsets, shape) != ABSENT
        if not here.any():
            return
        marks, data = (
            np.broadcast_to(x, (*shape, size))[here].reshape(-1, element.size) for x in (operands.marks, operands.bits)
        )
        offsets = (np.broadcast_to(span.offsets, shape)[here][:, None] + np.arange(0, size, element.size)).reshape(-1)
        places, place_of = np.unique(offsets, return_inverse=True)
        target = Span(span.region, places.reshape(1, 1, -1))
        if operation not in ("add", "min", "max") or element.size > 8:
            self.write(lanes, target, self.opaque_mark(now, _BY_SCHEDULE).repeat(element.size, -1))
            return
        old = self.read(lanes.batch, target, element.size)
        combine = {"add": graph.add, "min": graph.minimum, "max": graph.maximum}[operation]
        given = graph.by_group(combine, read(graph, marks, data, element, wraps)[:, 0], place_of)
        total = combine(read(graph, old, bytes_at(target, element.size), element, wraps), given[:, None])
        has_data = (old.max(-1)[0, 0] > 0) | (np.bincount(place_of, (marks > 0).any(-1)) > 0)
        result = written(total, TYPES[f"b{element.bits}"] if wraps and element.kind != "float" else element)
        result = np.where(has_data[:, None], result, 0)
        is_mixed = self._mixed_updates(lanes, target, operation, element)
        self.write(lanes, target, np.where(is_mixed[:, None], self.opaque_mark(now, _BY_SCHEDULE), result))

    def _mixed_updates(self, lanes: Lanes, span: Span, operation: str, element: ElementType) -> Array:
        """Which of these places have had another kind of update."""
        pages, places = self.located(lanes.batch, span.region, span.offsets[0, 0], size_of(element))
        kinds = self._updates[pages]
        kinds.setdefault((operation, element), []).append(places.reshape(-1))
        others = [part for kind, parts in kinds.items() if kind != (operation, element) for part in parts]
        return np.isin(places, np.concatenate(others) if others else []).sum(-1) > 0
