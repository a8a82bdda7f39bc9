"""The variants of each operation, and the choice among them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from lanewise.ptx.ir import Instruction
from lanewise.specs.architectures import ARCHITECTURES, architecture
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError
from lanewise.specs.fragments import MATRIX_REQUIRES
from lanewise.verify.copies.banks import prove_conflict_free
from lanewise.verify.copies.prove import CopyProof, prove_copy
from lanewise.verify.proof import Proof
from lanewise.verify.terms.solver import DEFAULT_TIMEOUT

from .call import CopyCall, CopyStep, Declined
from .emit import emit
from .requirements import objections

OPERATIONS = ("copy", "copy_async")
_REQUIRES = {**MATRIX_REQUIRES, "cp.async": "sm_80"}

Predicate = Callable[[CopyCall], bool | str]  # True, or else False or the reason
Lowering = Callable[
    [CopyCall], Sequence[CopyStep] | Iterator[Sequence[CopyStep]]
]  # a plan, or plans from the best down
Written = tuple[tuple[Instruction, ...], CopyProof]
Writer = Callable[[CopyCall, float], Iterator[Written]]  # code with its verdict, within a timeout, from the best down


@dataclass(frozen=True, eq=False)
class Variant:
    name: str
    priority: int
    predicates: Mapping[str, Predicate]
    write: Writer
    operations: frozenset[str]
    targets: frozenset[str]
    is_own: bool = True

    def unregister(self) -> None:
        if self in _variants:
            _variants.remove(self)


_variants: list[Variant] = []


def copy_variant(
    name: str,
    priority: int = 0,
    predicates: Mapping[str, Predicate] | None = None,
    operations: str | Iterable[str] = "copy",
    targets: str | Iterable[str] = tuple(ARCHITECTURES),
) -> Callable[[Lowering], Variant]:
    """Register a way to copy. Registering a name again replaces it, as rerunning a notebook cell would expect."""
    if not isinstance(name, str) or not isinstance(priority, int):
        raise InputTypeError("write @copy_variant(name, priority), with a string and an integer")
    chosen = frozenset([operations] if isinstance(operations, str) else operations)
    if not chosen <= set(OPERATIONS):
        raise InputError(f"the operations are {' and '.join(OPERATIONS)}, not {', '.join(sorted(chosen))}")
    cards = frozenset(architecture(target).name for target in ([targets] if isinstance(targets, str) else targets))

    def register(lower: Lowering) -> Variant:
        rivals = [v for v in _variants if v.name == name and v.operations & chosen and v.targets & cards]
        if any(rival.is_own for rival in rivals):
            raise InputError(f"{name} is one of lanewise's own variants; choose another name")
        for rival in rivals:
            rival.unregister()
        is_own = str(getattr(lower, "__module__", "")).startswith(str(__package__))
        _variants.append(Variant(name, priority, dict(predicates or {}), by_steps(lower), chosen, cards, is_own))
        return _variants[-1]

    return register


def bulk_variant(name: str, priority: int, predicates: Mapping[str, Predicate]) -> Callable[[Writer], None]:
    """The copy engine has no steps of threads, so its variants write their code themselves."""
    operations, targets = frozenset(["copy_bulk"]), frozenset(ARCHITECTURES)
    return lambda write: _variants.append(Variant(name, priority, predicates, write, operations, targets))


def by_steps(lower: Lowering) -> Writer:
    def write(call: CopyCall, timeout: float) -> Iterator[Written]:
        lowered = lower(call)
        for plan in lowered if isinstance(lowered, Iterator) else [lowered]:
            _check_plan(call, plan)
            code = emit(call, plan)
            yield code, prove_copy(call.claim, code, timeout)

    return write


def candidates(call: CopyCall, forced: str | None) -> tuple[Variant, ...]:
    found = [v for v in _variants if call.operation in v.operations and call.arch.name in v.targets]
    found.sort(key=lambda variant: (-variant.priority, variant.name))
    if forced is not None and forced not in (names := [variant.name for variant in found]):
        raise InputError(f"{call.operation} has no variant {forced!r} for {call.arch}; it has {', '.join(names)}")
    return tuple(variant for variant in found if forced in (None, variant.name))


@dataclass(frozen=True)
class Attempt:
    """How one variant fared: proved, rejected by its predicates, declined, refuted, unknown or not tried."""

    variant: str
    priority: int
    verdict: str
    reasons: tuple[str, ...] = ()
    code: tuple[Instruction, ...] = field(default=(), repr=False)
    result: CopyProof | None = field(default=None, repr=False)
    what: str = field(default="", repr=False)  # that the code computes, if it moves no data itself

    def __str__(self) -> str:
        head = f"{self.variant} (priority {self.priority}): {self.verdict}"
        head += f", {self._counts}" if self.verdict == "proved" else ""
        return "\n".join([head, *(f"    {reason}" for reason in self.reasons)])

    @property
    def instructions(self) -> dict[str, int]:
        """How many of each instruction that moves data it takes."""
        moving = [i.spelling for i in self.code if i.opcode in ("ld", "st", "ldmatrix", "stmatrix", "cp")]
        return dict(Counter(moving or [instruction.spelling for instruction in self.code]))

    @property
    def _counts(self) -> str:
        counts = [f"{count} × {spelling}" for spelling, count in self.instructions.items()]
        tensor_map = self.result.tensor_map if self.result else None
        return self.what or ", ".join([*counts, *([str(tensor_map)] if tensor_map else [])])

    @property
    def summary(self) -> str:
        return f"{self.variant}: {self._counts}"

    @property
    def proof(self) -> Proof:
        return self.result.proof if self.result else Proof(self.variant, "unknown", "; ".join(self.reasons))

    def conflicts(self) -> Proof:
        """Whether its accesses to shared memory are free of bank conflicts."""
        return prove_conflict_free(self.result.claim, self.result.touched) if self.result and self.proof else self.proof


@dataclass(frozen=True, repr=False)
class Explanation:
    call: CopyCall
    objections: tuple[str, ...]
    attempts: tuple[Attempt, ...]

    @property
    def chosen(self) -> Attempt | None:
        return next((attempt for attempt in self.attempts if attempt.verdict == "proved"), None)

    def __repr__(self) -> str:
        head = f"{self.call}: {f'uses {self.chosen.variant}' if self.chosen else 'no variant can do this'}"
        return "\n  ".join([head, *self.objections, *map(str, self.attempts)])


class DispatchError(UnsupportedError):
    """No variant can do a copy."""

    def __init__(self, explanation: Explanation) -> None:
        super().__init__(str(explanation))
        self.explanation = explanation


def weigh(call: CopyCall, variants: Sequence[Variant], every: bool, timeout: float = DEFAULT_TIMEOUT) -> Explanation:
    """Try the variants in order: all of them, or up to the first that is proved."""
    failed = tuple(f"{name}: {reason}" for name, reason in dict.fromkeys(objections(call)))
    attempts = []
    for variant in variants:
        attempts.append(_attempt(call, variant, bool(failed), timeout))
        if attempts[-1].verdict == "proved" and not every:
            break
    return Explanation(call, failed, tuple(attempts))


@lru_cache(maxsize=1024)
def choose(call: CopyCall, variants: tuple[Variant, ...]) -> Attempt:
    explanation = weigh(call, variants, every=False)
    if explanation.chosen is None:
        raise DispatchError(explanation)
    return explanation.chosen


def _attempt(call: CopyCall, variant: Variant, hopeless: bool, timeout: float) -> Attempt:
    answers = {name: predicate(call) for name, predicate in variant.predicates.items()}
    reasons = [
        f"{name}: {answer or 'not so'}" for name, answer in answers.items() if isinstance(answer, str) or not answer
    ]
    if reasons or hopeless:
        return Attempt(variant.name, variant.priority, "rejected" if reasons else "not tried", tuple(reasons))
    failure = None
    try:
        for code, result in variant.write(call, timeout):
            details = (result.proof.detail,) if result.proof.detail else ()
            attempt = Attempt(variant.name, variant.priority, result.proof.verdict, details, code, result)
            if result.proof:
                return attempt
            failure = failure or attempt
        call.decline("it has no plan for this call")
    except Declined as reason:
        return failure or Attempt(variant.name, variant.priority, "declined", (str(reason),))


def _check_plan(call: CopyCall, plan: Sequence[CopyStep]) -> None:
    if not isinstance(plan, Sequence) or not all(isinstance(step, CopyStep) for step in plan):
        raise InputTypeError(f"a variant returns a list of steps, or yields such lists, and this one gave {plan!r}")
    for step in plan:
        if not call.arch.has(_REQUIRES.get(step.kind, call.arch.name)):
            call.decline(f"{step.kind} requires {_REQUIRES[step.kind]}")
        if call.trans is not None and step.kind not in MATRIX_REQUIRES:
            call.decline(f"trans={call.trans} asks for ldmatrix or stmatrix")
        if call.trans not in (None, step.trans):
            call.decline(f"the call says trans={call.trans}, and the layouts need trans={step.trans}")
