"""Chooses spellings of the forms that touch memory. Hints and orderings multiply those of ld alone into millions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TypeVar

from lanewise.sim.instructions.load_store import WIDE_BYTES
from lanewise.sim.isa.effects import Effects
from lanewise.sim.isa.table import Form, Illegal, Op, forms
from lanewise.specs.architectures import Architecture, architecture

Item = TypeVar("Item")
_Words = dict[int, str]  # by the field's place in the form

_SHAPING = ("space", "vector", "noftz", "mode", "kind", "parity")  # optional fields that change what is done
_MOST_QUALIFIERS = 3
_TRIES_OF_A_SHAPE = 4


@cache
def memory_forms(arch: Architecture) -> tuple[tuple[Form, Effects], ...]:
    """Each form that is a barrier or accesses memory through an operand, with the effects of its first spelling.

    The matrix instructions that a whole warp executes are not among them.
    """
    found = []
    for _, family in sorted(forms().items()):
        for form in family:
            if form.is_effect and not form.sync and (op := next(_legal(form, arch, _shapes(form)), None)):
                effects = form.effects_of(op[1])
                if form.opcode == "barrier" or effects.barrier or any(access.role for access in effects.accesses):
                    found.append((form, effects))
    return tuple(found)


@cache
def sampled(form: Form, arch: Architecture) -> list[Op]:
    """Every shape (the state spaces, operation, vector and type) several times, and in each state space every choice
    of up to three qualifiers (the orderings, scopes and hints), each paired with the next shape if that can take it."""
    by_space: dict[str | None, list[_Words]] = {}
    for shape, op in _legal(form, arch, _shapes(form)):
        by_space.setdefault(op.space, []).append(shape)
    chosen: dict[str, Op] = {}
    for shapes in by_space.values():
        plain = {0: shapes[0], -1: shapes[-1]}.values()
        qualifiers = [q for q in _qualifiers(form) if any(_legal(form, arch, (shape | q for shape in plain)))]
        wanted = [*shapes, *(shape | q for shape, q in _paired(shapes * (_TRIES_OF_A_SHAPE - 1), qualifiers))]
        chosen |= {op.spelling: op for _, op in _legal(form, arch, wanted)}
    return list(chosen.values())


def in_chunks(name: str, items: list[Item], most: int) -> dict[str, list[Item]]:
    """The items of one kernel, or of as many as they need."""
    return {f"{name}_{i // most}" if i else name: items[i : i + most] for i in range(0, len(items), most)}


def _paired(shapes: list[_Words], qualifiers: list[_Words]) -> Iterator[tuple[_Words, _Words]]:
    pairs = zip(itertools.cycle(shapes), itertools.cycle(qualifiers))
    return itertools.islice(pairs, max(len(shapes), len(qualifiers)))


def _shapes(form: Form) -> Iterator[_Words]:
    fields = {
        i: ("",) * f.optional + f.words for i, f in enumerate(form.fields) if not f.optional or f.name in _SHAPING
    }
    return (dict(zip(fields, words, strict=True)) for words in itertools.product(*fields.values()))


def _qualifiers(form: Form) -> Iterator[_Words]:
    places = [i for i, field in enumerate(form.fields) if field.optional and field.name not in _SHAPING]
    for count in range(1, _MOST_QUALIFIERS + 1):
        for some in itertools.combinations(places, count):
            for words in itertools.product(*(form.fields[i].words for i in some)):
                yield dict(zip(some, words, strict=True))


def _legal(form: Form, arch: Architecture, candidates: Iterable[_Words]) -> Iterator[tuple[_Words, Op]]:
    for words in candidates:
        try:
            op = form.match(tuple(word for _, word in sorted(words.items()) if word), arch)
        except Illegal:
            continue
        if op and not form.missing_target(op) and (is_wide(op) or _is_hoppers(form, op)) and _assembles(op):
            yield words, op


def is_wide(op: Op) -> bool:
    """Whether it loads or stores 32 bytes."""
    return op.opcode in ("ld", "st") and bool(op.vector) and op.count * op.type.size == WIDE_BYTES


def _is_hoppers(form: Form, op: Op) -> bool:
    """The suite has no kernels for the other accesses that later cards add."""
    hoppers = form.match(op.modifiers, architecture("sm_90")) if op.arch.number > 90 else op
    return hoppers is not None and not form.missing_target(hoppers)


def needs_global(op: Op) -> bool:
    """Whether the spelling has a modifier that only global memory takes."""
    is_vector_atomic = op.opcode in ("atom", "red") and op.vector
    return is_wide(op) or bool(
        op.hint or op.eviction or op.prefetch or op.mmio or op.nc or is_vector_atomic or op.opcode == "ldu"
    )


def _assembles(op: Op) -> bool:
    """The table takes some combinations of qualifiers that ptxas 13.0 does not. They change no bits."""
    if op.opcode == "mbarrier":
        if op.kind == "noComplete" and (
            op.order == "relaxed" or op.scope == "cluster" or op.space == "shared::cluster"
        ):
            return False
        return bool(op.order) == bool(op.scope)
    if op.opcode == "cp" or "async" in op.modifiers:
        return _copy_assembles(op)
    if needs_global(op) and op.space not in (None, "global"):
        return False
    if op.opcode in ("atom", "red"):
        return not (op.hint and op.operation == "cas")
    is_strong = op.order not in (None, "weak")
    return not (
        (is_strong and (op.cache or not (op.space or "global").startswith(("global", "shared"))))
        or (op.order == "volatile" and (op.hint or op.eviction))
        or (op.cache and op.eviction)
        or (op.nc and (op.order or op.cache in ("lu", "cv")))
        or (op.mmio and (op.order != "relaxed" or op.scope != "sys" or op.vector))
    )


def _copy_assembles(op: Op) -> bool:
    if op.source == "shared::cta" and op.to != "global" and (op.to == "shared::cta" or op.hint or op.multicast):
        return False
    if op.operation and op.type and op.to != "global" and op.type.bits == 64:
        return op.operation == "add"
    if op.operation == "add" and op.type and op.type.bits == 16:
        return bool(op.noftz)
    return not (op.multicast and op.to == "shared::cta")
