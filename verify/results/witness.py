"""Looks for inputs on which the simulator shows that two sides differ, and by more than rounding could."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.launches.launch import Launch
from lanewise.sim.origins.inputs import element_of
from lanewise.sim.plan import Plan
from lanewise.sim.simulate import run_quietly
from lanewise.specs.errors import RunError
from lanewise.specs.types import TYPES

from .codes import CodedInputs
from .doubles import DOUBLE, Valuation
from .graph import Graph
from .nodes import CONSTANT, INPUT
from .reading import limits
from .sides import Side

_SIZES = np.array([0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1, 1.25, 1.5, 1.75])  # which every format holds exactly
# Of random inputs: a scale, and whether they have signs.
_STYLES = ((1, True), (1, False), (0.125, True), (0.125, False), *((2.0**power, True) for power in (3, -8, 10, 17)))
_MARGIN = 8  # times the estimate of what rounding does
_MOST_EDGES = 4  # constants that inputs are set to
_MOST_TRIALS = 400  # of smaller supports
_COARSEST_SUM = TYPES["f16"].fraction_bits  # tf32, the approximate instructions and fp8's sums are as fine or finer


@dataclass(frozen=True)
class Witness:
    place: int  # among the sides' nodes
    values: Array  # of the inputs, by node
    results: tuple[float, float]  # from the simulator, or the claim


class WitnessSearch:
    def __init__(self, graph: Graph, sides: Sequence[Side], arch: str) -> None:
        self.graph, self.sides, self.arch = graph, sides, arch
        self.nodes = np.stack([side.nodes for side in sides])
        self.inputs = [side.inputs for side in sides if side.inputs]
        self._is_input = graph.kind(np.arange(max(inputs.end for inputs in self.inputs))) == INPUT
        self._coded = CodedInputs(graph)
        self.rest = self._with_codes(
            self._coded.with_unit_scales(np.zeros(len(self._is_input)))
        )  # of inputs not in play
        arrays = [[inputs.launch.buffers[name] for inputs in self.inputs] for name in sides[0].buffers]
        counts, elements = (
            [group[0].size for group in arrays],
            [[element_of(x.dtype) for x in group] for group in arrays],
        )
        # For each element: the spacing of its type, relative to 1 for floats; and the range of an integer.
        self.spacing = np.repeat(
            [max(2.0**-t.fraction_bits * (t.kind == "float") for t in group) for group in elements], counts
        )
        ranges = [(-np.inf, np.inf) if group[0].kind == "float" else limits(group[0]) for group in elements]
        self.low, self.high = np.repeat(np.array(ranges, float), counts, 0).T

    def samples(self, styles: Sequence[tuple[float, bool]] = _STYLES, keeps_integers: bool = False) -> Iterator[Array]:
        random = np.random.default_rng(0)  # what is found is checked, so nothing rests on these
        for scale, is_signed in styles:
            count = len(self._is_input)
            signs = random.choice((-1, 1), count) if is_signed else 1
            reals, shares = random.choice(_SIZES, count) * signs * scale, random.random(count)
            values = np.zeros(count)
            for inputs in self.inputs:
                for cells, numbers in inputs.numbered():
                    if cells.element.kind == "float":
                        most = float(ml_dtypes.finfo(cells.dtype).max)
                        values[numbers] = reals[numbers] = reals[numbers].clip(-most, most).astype(cells.dtype)
                    elif keeps_integers:
                        values[numbers] = (
                            inputs.allocations[cells.allocation].data[cells.start : cells.end].view(cells.held)
                        )
                    else:
                        low, high = (0, 1) if cells.dtype.kind == "b" else limits(cells.element)
                        reach = 2.0**31 if scale > 1 else max(128 * scale, 2) + 128 * (low == 0)
                        least, most = max(low, -reach * is_signed), min(high, reach - 1)
                        values[numbers] = np.floor(least + shares[numbers] * (most - least + 1))
            yield self._with_codes(self._coded.drawn(values, random, is_signed))

    def _with_codes(self, values: Array) -> Array:
        """What the inputs' types make of these, in which codes may have been put into sign bits."""
        for cells, numbers in (pair for inputs in self.inputs for pair in inputs.numbered()):
            if cells.element.kind == "signed":
                values[numbers] = values[numbers].astype(np.int64).astype(cells.held)
        return self._held(values)

    def _held(self, values: Array) -> Array:
        """The nearest that the inputs' types have."""
        return np.clip(values, *self.graph.bounds(np.arange(len(values)))) * self._is_input + 0.0

    def _all(self, value: float) -> Array:
        """In every input, as nearly as its type allows."""
        values = self._held(self.rest + value)
        for cells, numbers in (pair for inputs in self.inputs for pair in inputs.numbered()):
            most = float(ml_dtypes.finfo(cells.dtype).max) if cells.element.kind == "float" else 2.0**52
            values[numbers] = values[numbers].clip(-most * (cells.held.kind != "u"), most).astype(cells.held)
        return values

    def _valued(
        self, valuation: Valuation, places: Array, values: Array, rounding: float = DOUBLE
    ) -> tuple[Array, Array]:
        """Both sides at some places, and their errors. A kernel's integers wrap; a claim's must fit."""
        valuation.values[valuation.inputs] = values[valuation.inputs]
        valuation.run(rounding)
        (found, errors), low, high = valuation.at(self.nodes[:, places]), self.low[places], self.high[places]
        for side, row in zip(self.sides, found, strict=True):
            with np.errstate(invalid="ignore"):
                outside = (row < low) | (row > high)
                row[outside] = ((row - low) % (high - low + 1) + low)[outside] if side.inputs else np.nan
        return found, errors

    def _gaps(self, valuation: Valuation, places: Array, values: Array) -> Array:
        """How far apart the two sides are, from 0 to 1; 0 unless their type could show it."""
        (x, y), errors = self._valued(valuation, places, values)
        with np.errstate(invalid="ignore"):
            gap, size = np.abs(x - y), np.abs(x) + np.abs(y)
            is_clear = gap > _MARGIN * errors.sum(0) + self.spacing[places] * size
            return np.where(np.isinf(gap), 1.0, np.where(is_clear, gap / size, 0))

    def differences(self, places: Array) -> Iterator[tuple[int, Array]]:
        """Of these places, where both sides are followed: some at which they may differ, with inputs to try."""
        valuation = Valuation(self.graph, self.nodes[:, places])
        for values in itertools.chain(self.samples(), self._edges(valuation)):
            if (gaps := self._gaps(valuation, places, values)).any():
                for choice in dict.fromkeys((int((gaps > 0).argmax()), int(gaps.argmax()))):
                    yield int(places[choice]), values
        # A maximum of many seldom shows its fault by chance, but its terms may say how to; or it may start from 0.
        yield int(places[0]), self._all(-1)

    def _edges(self, valuation: Valuation) -> Iterator[Array]:
        """Random inputs miss a tie, and a threshold that is far out. So try 0, and at and beyond each constant."""
        constants = self.graph.value(valuation.order[self.graph.kind(valuation.order) == CONSTANT])
        largest = np.unique(np.abs(constants[np.isfinite(constants)]))[::-1][:_MOST_EDGES]
        for level in dict.fromkeys([0, *np.outer(largest, (1, -1, 4, -4)).flat]):
            yield self._all(level)

    def confirmed(self, place: int, values: Array, suggested: Sequence[Sequence[int]]) -> Witness | None:
        """On inputs that are as plain as can be: first, a step from rest for a suggested set."""
        places = np.array([place])
        valuation = Valuation(self.graph, self.nodes[:, places])

        def candidates() -> Iterator[Array]:
            for sign, ones in itertools.product((1, -1), suggested):
                yield self._held(self.rest + sign * np.isin(np.arange(len(values)), ones))
            if self._gaps(valuation, places, values)[0]:
                yield self._shrunk(valuation, places, values)
                yield values

        for candidate in candidates():
            if self._gaps(valuation, places, candidate)[0]:
                expected = self._valued(valuation, places, candidate)[0][:, 0]
                found = self._simulated(candidate, expected, places)[:, 0]
                with np.errstate(invalid="ignore"):
                    if ((found == expected) | (4 * np.abs(found - expected) < abs(expected[0] - expected[1]))).all():
                        return Witness(place, candidate, (found[0].item(), found[1].item()))
        return None

    def _shrunk(self, valuation: Valuation, places: Array, values: Array) -> Array:
        support = valuation.inputs[values[valuation.inputs] != self.rest[valuation.inputs]]
        enough, trials, count = min(self._gaps(valuation, places, values)[0], 0.1), 0, len(support)
        kept = self.rest.copy()
        kept[support] = values[support]
        while count > 1 or not trials:
            count = -(-count // 2) or 1
            for start in range(0, len(support), count):
                part, trials = support[start : start + count], trials + 1
                kept[part] = self.rest[part]
                if trials > _MOST_TRIALS or self._gaps(valuation, places, kept)[0] < enough:
                    kept[part] = values[part]
            support, trials = support[kept[support] != self.rest[support]], trials + 1
        ones = self._held(self.rest + (kept != self.rest))
        return ones if self._gaps(valuation, places, ones)[0] >= enough else kept

    def _simulated(self, values: Array, claimed: Array, places: Array) -> Array:
        found = np.empty((2, len(places)))
        for row, side, given in zip(found, self.sides, claimed, strict=True):
            if side.inputs is None:
                row[:] = given
                continue
            launch = side.inputs.filled(values)
            run_quietly(launch, self.arch, workers=1)
            row[:] = np.concatenate([launch.buffers[name].astype(np.float64).ravel() for name in side.buffers])[places]
        return found

    def where_undefined(self) -> Witness | None:
        """Inputs on which one side has a value, and a kernel divides by 0 or leaves a function's domain."""
        places = np.arange(self.nodes.shape[1])
        valuation = Valuation(self.graph, self.nodes)
        is_kernel = np.array([[side.inputs is not None] for side in self.sides])
        for values in itertools.chain(map(self._all, (0, -1)), self.samples(_STYLES[:1])):
            expected = self._valued(valuation, places, values)[0]
            is_defined = np.isfinite(expected)
            is_lacking = ~is_defined & is_kernel & is_defined.all(1, keepdims=True)[::-1]
            if is_lacking.any():
                found = self._simulated(values, expected, places)
                if (is_shown := is_lacking.any(0) & (np.isfinite(found) == is_defined).all(0)).any():
                    place = int(is_shown.argmax())
                    return Witness(place, values, (found[0, place].item(), found[1, place].item()))
        return None

    def by_trial(self, places: Array) -> Witness | None:
        """Where only one side is followed. That side says how much rounding may do, on inputs near 1."""
        places = places[self.nodes[slice(None) if self.sides[1].inputs else slice(1, 2), places].max(0) >= 0]
        valuation, rounding = Valuation(self.graph, self.nodes[:, places]), self._rounding()
        known = (self.nodes[1, places] >= 0).astype(int), np.arange(len(places))
        is_whole = all(side.followed for side in self.sides if side.inputs)  # or else integers may be addresses
        styles = _STYLES[:4] if rounding > DOUBLE else _STYLES[:5]
        for values in self.samples(styles, keeps_integers=not is_whole) if len(places) else ():
            expected, errors = self._valued(valuation, places, values, rounding)
            with contextlib.suppress(RunError), np.errstate(invalid="ignore"):
                found, sizes = self._simulated(values, expected, places), np.abs(expected[known])
                typical = np.mean(sizes[np.isfinite(sizes)]) if np.isfinite(sizes).any() else 1.0
                allowed = _MARGIN * (errors[known] + rounding * (sizes + (typical or 1.0)))
                is_wrong = np.isfinite(allowed) & np.isfinite(found[known]) & ~(np.abs(found[0] - found[1]) <= allowed)
                if (is_wrong := is_wrong & ~np.isinf(found).any(0)).any():  # an overflow is a matter of rounding
                    choice = int(is_wrong.argmax())
                    return Witness(int(places[choice]), values, (found[0, choice].item(), found[1, choice].item()))
        return None

    def _rounding(self) -> float:
        """Of the coarsest floats that any instruction gives, or that are compared."""
        types = [
            element
            for inputs in self.inputs
            for step in Plan.of(inputs.launch, self.arch).program().steps
            if (element := step.op.dtype or step.op.type) and element.kind == "float"
        ]
        return max([DOUBLE, self.spacing.max(), *(2.0 ** -min(t.fraction_bits, _COARSEST_SUM) for t in types)])

    def launches(self, witness: Witness) -> list[Launch]:
        return [inputs.filled(witness.values) for inputs in self.inputs]
