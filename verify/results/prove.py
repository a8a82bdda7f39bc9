"""`prove_result` and `prove_equivalent`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.launches.arrays import raw_bytes
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.origins.inputs import element_of
from lanewise.sim.plan import Plan
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.host import in_default_mode
from lanewise.verify.errors import Unfollowable
from lanewise.verify.proof import Proof

from . import nodes as n
from .claims import Claim, claimed, title_of
from .conditions import Conditions, risk_of, without_cancelling
from .fields import ERROR_BITS, DividesByZero, fingerprints
from .graph import Graph, is_infinite
from .refutation import Refutation
from .running import NotClean, checked, follow
from .sides import GraphInputs, Side
from .trails import last_store
from .witness import Witness, WitnessSearch

_LONGEST_NAME = 64
_MOST_ATTEMPTS = 4  # at showing a difference in the simulator
_FUNCTIONS = {n.MAX: "maximum or minimum", n.EXP2: "exponential", n.LOG2: "logarithm", n.SQRT: "root"}
_FUNCTIONS |= {n.TANH: "tanh", n.SIN: "sine", n.COS: "cosine", n.POSITIVE: "comparison"}
_FUNCTIONS |= {n.BIT: "integer that may wrap, or whose bits are taken,", n.DECODED: "integer that is read as a float"}


@in_default_mode
def prove_result(launch: Launch, claim: Claim, *, fixed: str | Iterable[str] = (), arch: str = "sm_90") -> Proof:
    """Whether the launch computes what the claim says, for all inputs at its shape, over the reals.

    The claim is Python over `np` and the buffers' names, such as "c = a @ b.T"; or a function of buffers, which returns
    a dict of what they must hold. Buffers named in `fixed`, such as indices, are taken with the values that they have.
    """
    Plan.of(launch, arch)
    title, names, graph = f"{_name_of(launch)} computes {title_of(claim)}", _names(fixed, launch), Graph()
    try:
        inputs = GraphInputs(graph, launch, names)
        wanted = Side("the claim", None, claimed(graph, inputs, claim, names))
        graph.take_dropped()  # the claim's own, which the kernel does not have to answer for
        return Comparison(title, graph, (Side("the kernel", inputs), wanted), names, arch).decide(list(wanted.buffers))
    except Unfollowable as error:
        return Proof(title, "unknown", str(error))


@in_default_mode
def prove_equivalent(launch: Launch, other: Launch, *, fixed: str | Iterable[str] = (), arch: str = "sm_90") -> Proof:
    """Whether the buffers that two launches have in common, by name, end equal whenever they start equal.

    That is for all inputs at the launches' shapes, over the reals, as in `prove_result`.
    """
    Plan.of(launch, arch), Plan.of(other, arch)
    title, graph = f"{_name_of(launch)} is equivalent to {_name_of(other)}", Graph()
    names, common = _names(fixed, launch, other), [name for name in launch.buffers if name in other.buffers]
    if not common:
        listed = (", ".join(each.buffers) or "none" for each in (launch, other))
        raise InputError(f"no buffer has the same name in both launches: one has {', and the other '.join(listed)}")
    for name in common:
        _check_alike(name, launch.buffers[name], other.buffers[name], name in names)
    try:
        inputs = GraphInputs(graph, launch, names)
        sides = Side("the kernel", inputs), Side("the other kernel", GraphInputs(graph, other, names, inputs))
        return Comparison(title, graph, sides, names, arch).decide(common)
    except Unfollowable as error:
        return Proof(title, "unknown", str(error))


def _name_of(launch: Launch) -> str:
    return launch.kernel.name[:_LONGEST_NAME] + "..." * (len(launch.kernel.name) > _LONGEST_NAME)


def _names(fixed: str | Iterable[str], *launches: Launch) -> list[str]:
    if not isinstance(fixed, Iterable):
        raise InputTypeError(f"fixed is a list of buffers' names, not {fixed!r}")
    names, known = [fixed] if isinstance(fixed, str) else list(fixed), [name for x in launches for name in x.buffers]
    if strays := [name for name in names if not isinstance(name, str) or name not in known]:
        raise InputError(f"{strays[0]!r} cannot be fixed, as the buffers are {', '.join(dict.fromkeys(known))}")
    return names


def _has_other_variables(launch: Launch, arch: str) -> bool:
    """Whether the kernel uses any that are not among the launch's buffers."""
    addresses = Plan.of(launch, arch).program().addresses
    return any(placed.name not in launch.variables for placed in (*addresses.globals, *addresses.constants))


def _check_alike(name: str, one: Array, other: Array, is_fixed: bool) -> None:
    are_floats = all(element_of(array.dtype).kind == "float" for array in (one, other))
    if one.shape != other.shape or not (one.dtype == other.dtype or (are_floats and not is_fixed)):
        kinds = " and ".join(f"{array.dtype} of shape {array.shape}" for array in (one, other))
        raise InputError(f"the two launches' {name} differ: they are {kinds}")
    if element_of(one.dtype).size != one.itemsize:
        raise InputError(f"{name} has the type {one.dtype}; view it as reals or integers")
    if is_fixed and not np.array_equal(raw_bytes(one), raw_bytes(other)):
        raise InputError(f"{name} is fixed, but the two launches have different values in it")


class Comparison:
    """`granted` are the conditions that the proof assumes. Each side's own must follow from every one of them."""

    def __init__(self, title: str, graph: Graph, sides: Sequence[Side], fixed: list[str], arch: str) -> None:
        self.title, self.graph, self.sides, self.fixed, self.arch = title, graph, sides, fixed, arch
        self.granted: list[Conditions] = []
        self.notes: list[str] = []
        self.stopped: str | None = None  # why a kernel could not be followed at all

    def decide(self, names: list[str]) -> Proof:
        try:
            self._follow(names)
        except NotClean as error:
            return Proof(self.title, "unknown", f"a proof needs a clean check, and {error}")
        graph, (got, wanted) = self.graph, (side.nodes for side in self.sides)
        is_lost = np.minimum(got, wanted) < 0
        kernels = [side.nodes for side in self.sides if side.inputs]
        needed = Conditions.of(graph, *kernels, graph.take_dropped())
        self.granted = [Conditions.of(graph, nodes) for nodes in (kernels if self.sides[1].inputs else [wanted])]
        conditions = [each.compared for each in (needed, *self.granted)]
        pairs = (got, wanted), tuple(map(self._as_stored, self.sides))
        roots = np.concatenate([x[~is_lost] for pair in pairs for x in pair] + conditions)
        order, compared = graph.cone(roots), without_cancelling(graph, needed, self.granted)
        outcomes, others = [], sum(map(len, conditions)) + 1  # that are compared; the 1 covers the second pair
        for is_exact in (True, False) if (graph.arrays.kinds[order] == n.EITHER).any() else (True,):
            try:
                values = fingerprints(compared, order, roots, others, is_exact)
            except DividesByZero as error:
                return self._unknown(f"it divides by a value that is always 0{self._place(error.args[0])}")
            differs = np.all([(values[x.clip(0)] != values[y.clip(0)]).any(1) for x, y in pairs], 0)
            differs |= is_infinite(got) | is_infinite(wanted)
            outcomes.append((differs & (got != wanted) & ~is_lost, values))
            if not outcomes[-1][0].any():
                break
        differs, values = min(outcomes, key=lambda outcome: outcome[0].sum())
        if differs.any() or is_lost.any():
            refuted = self._refuted(differs, is_lost, values)
            return self._unknown(self._obstacle(differs, is_lost, values)) if refuted is None else refuted
        for given in self.granted:
            if (node := needed.first_not_implied(given, values)) is not None:
                why = f"the two agree wherever both are defined, but {risk_of(graph, node)}{self._place(node)}"
                search = WitnessSearch(graph, self.sides, self.arch)
                if (witness := search.where_undefined()) is None:
                    return self._unknown(why)
                refutation = Refutation(graph, self.sides, witness.place, None, self.arch)
                return self._report(search, refutation, witness, [why], None)
        return self._proved(is_rounded=len(outcomes) > 1)

    def _follow(self, names: list[str]) -> None:
        is_changed = False
        for side in self.sides:
            if side.inputs is None:
                continue
            buffers = side.inputs.launch.buffers
            try:
                launch = checked(side.inputs.launch, self.arch)
                run = follow(self.graph, side.inputs, launch, self.arch)
            except NotClean as error:
                raise NotClean(f"{side.title} has none:\n{error}") from None
            except Unfollowable as error:
                self.stopped = self.stopped or f"in {side.title}, {error}"
                side.buffers, is_changed = {name: np.full(buffers[name].shape, -1, np.int32) for name in names}, True
                continue
            side.followed, side.buffers = launch, {name: run.nodes(name) for name in names}
            changed = [name for name in buffers if run.changes(name)]
            is_changed |= bool(set(changed) & set(names))
            if others := [name for name in changed if name not in names]:
                self.notes.append(f"{side.title} also writes {', '.join(others)}, of which this says nothing")
        if not is_changed and self.sides[1].inputs:
            raise InputError(f"neither launch writes a buffer that both have; those are {', '.join(names)}")

    def _as_stored(self, side: Side) -> Array:
        """Its nodes, without any wrapping that an integer buffer would do anyway."""
        assert self.sides[0].inputs is not None
        types = {name: self.sides[0].inputs.launch.buffers[name].dtype for name in side.buffers}
        parts = (
            self.graph.unwrapped(x.ravel(), 8 * types[name].itemsize) if types[name].kind in "iu" else x.ravel()
            for name, x in side.buffers.items()
        )
        return np.concatenate(list(parts))

    def _place(self, node: int) -> str:
        maker = self.graph.maker(node)
        return f"\n  at {maker[0].describe(maker[1].instruction)}" if maker else "\n  in the claim"

    def _unknown(self, detail: str) -> Proof:
        return Proof(self.title, "unknown", detail, notes=tuple(self.notes))

    def _proved(self, is_rounded: bool) -> Proof:
        kernel, (first, second) = self.sides[0].inputs, self.sides
        assert kernel is not None
        count, names = sum(nodes.size for nodes in first.buffers.values()), ", ".join(first.buffers)
        detail = f"for all inputs, over the reals, in all {count:,} elements of {names}"
        detail += f"; the chance that this is wrong is below 2^-{ERROR_BITS}"
        assumptions = ["finite inputs, and that nothing is rounded or approximated, overflows or underflows"]
        assumptions += [text.format(line) for text, line in self.graph.left_out.items()]
        assumptions += ["these shapes, strides, scalars and grid" + "".join(f", and this {x}" for x in self.fixed)]
        assumptions += ["that the check, which is clean, would be so under any schedule"]
        if any(side.inputs and _has_other_variables(side.inputs.launch, self.arch) for side in self.sides):
            assumptions.append("that the module's variables start from their initialisers, or from 0")
        if is_rounded:
            assumptions.append("that what is computed from constants alone is rounded as in the simulator")
        if len(self.granted[0].nodes):
            defined = f"that no divisor in {second.title} is 0, and that its roots and logarithms are defined"
            assumptions.append(defined + ", where it selects them" * bool(self.granted[0].guarded))
        for name, nodes in second.buffers.items() if second.inputs is None else ():
            dtype = kernel.launch.buffers[name].dtype
            if dtype.kind in "iu" and not self._fits(nodes, dtype):
                assumptions.append(f"that what the claim gives {name} fits {dtype}; if not, {name} has its low bits")
        return Proof(self.title, "proved", detail, assumptions=tuple(assumptions), notes=tuple(self.notes))

    def _fits(self, nodes: Array, dtype: np.dtype) -> bool:
        return bool(self.graph.within(nodes, np.iinfo(dtype).min, np.iinfo(dtype).max).all())

    def _refuted(self, differs: Array, is_lost: Array, values: Array) -> Proof | None:
        search = WitnessSearch(self.graph, self.sides, self.arch)
        candidates = search.differences(np.flatnonzero(differs)) if differs.any() else iter(())
        cleared = self.graph.cone(self.sides[0].nodes[~(differs | is_lost)])
        for place, inputs in itertools.islice(candidates, _MOST_ATTEMPTS):
            refutation = Refutation(self.graph, self.sides, place, self._twin(place, values), self.arch, cleared)
            if witness := search.confirmed(place, inputs, refutation.supports()):
                count = int(differs.sum())
                extent = f"{count:,} of the {differs.size:,} elements {'differs' if count == 1 else 'differ'}"
                return self._report(search, refutation, witness, [*refutation.terms(), *refutation.trails()], extent)
        if is_lost.any() and (witness := search.by_trial(np.flatnonzero(is_lost))):
            refutation = Refutation(self.graph, self.sides, witness.place, None, self.arch)
            return self._report(search, refutation, witness, [self._loss(witness.place)], None)
        return None

    def _twin(self, place: int, values: Array) -> int | None:
        """The one element that should have what this one has."""
        got, wanted = (side.nodes for side in self.sides)
        twins = np.flatnonzero((values[wanted.clip(0)] == values[got[place]]).all(1) & (wanted >= 0))
        return int(twins[0]) if len(twins) == 1 and self.graph.kind(got[place]) != n.CONSTANT else None

    def _report(
        self, search: WitnessSearch, refutation: Refutation, witness: Witness, lines: list[str], extent: str | None
    ) -> Proof:
        name, index = self.sides[0].element(witness.place)
        first, *others = search.launches(witness)
        facts = {"buffer": name, "index": index, "got": witness.results[0], "wanted": witness.results[1]}
        facts |= refutation.facts | ({"other": others[0]} if others else {})
        detail = "\n".join([*lines, refutation.inputs(witness, search.rest), *filter(None, [extent])])
        return replace(self._unknown(detail), verdict="refuted", counterexample=facts, launch=first)

    def _loss(self, place: int) -> str:
        if self.stopped:
            return self.stopped
        side = min(self.sides, key=lambda side: side.nodes[place] >= 0)
        why = self.graph.reasons.explain(-int(side.nodes[place]))
        if "\n" not in why and side.inputs and side.followed:  # no one instruction is the cause
            store = last_store(side.inputs, side.followed, *side.element(place), self.arch)
            why += f"\n  it is stored at {side.followed.kernel.describe(store)}" if store else ""
        return f"in {side.title}, {side.name(place)} depends on a value that is not followed: {why}"

    def _obstacle(self, differs: Array, is_lost: Array, values: Array) -> str:
        if is_lost.any():
            return self._loss(int(is_lost.argmax()))
        place = int(differs.argmax())
        lines = [f"{self.sides[0].name(place)} differs in form between the two, but no inputs were found that show it"]
        return "\n".join([*lines, *itertools.islice(self._hints(place, values), 1)])

    def _hints(self, place: int, values: Array) -> Iterator[str]:
        graph, (ours, theirs) = self.graph, (self.graph.cone(side.nodes[place]) for side in self.sides)
        refutation = Refutation(graph, self.sides, place, None, self.arch)
        if refutation.is_slight:
            yield f"{next(refutation.terms())}; a constant in a claim must be the kernel's own, such as np.float32(0.1)"
        if refutation.discrepancy and refutation.discrepancy.inside:
            yield from refutation.terms()
        known = {row.tobytes() for row in values[theirs]}
        for node in ours[np.isin(graph.kind(ours), list(_FUNCTIONS))].tolist():
            kind = int(graph.kind(node))
            is_shift = kind == n.MAX or (kind == n.EXP2 and graph.has(graph.operands(node)[0], n.SHIFTED))
            if values[node].tobytes() not in known and not is_shift:
                yield f"the {_FUNCTIONS[kind]} here has no match in {self.sides[1].title}{self._place(node)}"
        yield from refutation.terms()
