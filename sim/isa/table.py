"""The instruction table. An instruction is a function under one of two decorators:

    @pure("add{.rnd}{.ftz}{.sat}.f32", "d = a, b", rnd="rn rz rm rp")
    def add(op, a, b): ...

    @effect("st.space.b32", "[a], b", space="global shared",
            effects=lambda op: Effects((Access("a", "write", op.space, 4),)))
    def store(lanes, op, a, b): ...

**Syntax** is written as in the ISA. A word that is also a keyword argument stands for one of that argument's
words; braces make it optional. As in ptxas, modifiers may come in any order, except that types, state spaces
and row/col keep theirs. `op` holds what was written: `op.rnd` is a word or None, `op.ftz` a bool, and a word
that names a type is its `ElementType`. `op.type` is the last type written, unless a choice has that name.
A `legal` function may add attributes, which it names with `@derives`.

**Operands** are "results = sources", separated by commas:

    a           a register or a constant of type `op.type`
    a:u32       of that type, or of the type in the attribute of `op` with that name
    a:~type     the register may be wider: a source is cut, a result extended (ld, st, cvt)
    a:b32*4     a vector, passed and returned as a sequence; the count may be an attribute of `op` (None: scalar)
    d|p         a result with an optional predicate beside it (`d|p:b32` types d); both are returned
    [a]         a `Pointer` (engine/spaces.py)
    #n          an integer constant, passed as an int
    c?          may be left out, and is then None; `c?hint` is there exactly when `op.hint` is true
    %carry      a hidden register, not written in the PTX: a predicate, unless it has a type
    @target     the IR operand itself

**Effects** (effects.py) say what the form touches and orders, as a value or as a function of `op`.

A source with the name of a result is that same operand, read before it is written.

**Values** are arrays that broadcast to (CTAs, warps, 32), of the type's `carrier` dtype, and are never changed
in place. Inactive lanes hold anything, so a meaning must not raise on any value; floating-point warnings are
off. A result may have any dtype of the right width. Several results are returned as a tuple.
"""

from __future__ import annotations

import importlib
import itertools
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, TypeVar

from lanewise.specs.architectures import Architecture
from lanewise.specs.evidence import Evidence
from lanewise.specs.types import TYPES, ElementType

from .effects import NO_EFFECTS, Effects

Meaning = TypeVar("Meaning", bound=Callable[..., Any])

# Who executes an instruction together: every lane of the warp, or the lanes in its `membermask` operand.
Sync = Literal["warp", "members"]

_ORDERED = {*TYPES, "row", "col", "global", "shared", "shared::cta", "shared::cluster"}
_OPERAND = re.compile(r"(?P<mark>[\[#%@]?)(?P<name>\w+)\]?(?P<pair>\|\w+)?"
                      r"(?::(?P<loose>~?)(?P<type>\w+))?(?:\*(?P<count>\w+))?(?:\?(?P<when>\w*))?")  # fmt: skip


class Illegal(Exception):
    """Raised by a `legal` function: these modifiers do not go together, for the reason given."""


_ATTRIBUTES = {"opcode", "modifiers", "arch", "spelling", "type"}  # grows with each form's syntax, and by `derives`


class Op:
    """The modifiers of one instruction, and whatever its `legal` function added.

    An attribute that only other forms declare is None, so that forms can share a meaning.
    """

    def __init__(self, opcode: str, modifiers: tuple[str, ...], arch: Architecture) -> None:
        self.opcode, self.modifiers, self.arch = opcode, modifiers, arch
        self.spelling = ".".join((opcode, *modifiers))

    def __getattr__(self, name: str) -> Any:
        if name not in _ATTRIBUTES:
            raise AttributeError(f"no form declares op.{name}")
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _ATTRIBUTES:
            raise AttributeError(f"no form declares op.{name}; name it with @derives")
        self.__dict__[name] = value


def derives(*names: str) -> Callable[[Meaning], Meaning]:
    """Declares the attributes that a `legal` function adds to `op`."""
    _ATTRIBUTES.update(names)
    return lambda legal: legal


@dataclass(frozen=True)
class Field:
    """One dotted place in a syntax."""

    name: str
    words: tuple[str, ...]
    optional: bool
    is_choice: bool


@dataclass(frozen=True)
class Role:
    """One operand of a form."""

    name: str
    mark: str  # "", "[", "#", "%" or "@"
    type: str
    loose: bool
    count: str | None
    paired: bool
    when: str | None  # None: always there; "": optional; otherwise an attribute of `op`

    def type_in(self, op: Op) -> ElementType:
        return TYPES.get(self.type) or getattr(op, self.type)

    def count_in(self, op: Op) -> int | None:
        """The length of a vector; None for a scalar."""
        if self.count is None:
            return None
        return int(self.count) if self.count.isdigit() else getattr(op, self.count)

    def is_in(self, op: Op) -> bool:
        """Whether this spelling can have the operand."""
        return not self.when or bool(getattr(op, self.when))


@dataclass(frozen=True, eq=False)
class Form:
    """One line of an instruction's syntax, with its meaning."""

    syntax: str
    operands: str
    choices: Mapping[str, str]
    meaning: Callable[..., Any]
    is_effect: bool
    sync: Sync | None
    legal: Callable[[Op], None] | None
    requires: str | Mapping[str, str] | Callable[[Op], str | None] | None
    evidence: Evidence | Callable[[Op], Evidence]
    effects: Effects | Callable[[Op], Effects]

    @cached_property
    def opcode(self) -> str:
        return re.split(r"[.{]", self.syntax)[0]

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        return tuple(
            Field(name, tuple(self.choices.get(name, name).split()), bool(brace), name in self.choices)
            for brace, name in re.findall(r"(\{?)\.([\w:]+)", self.syntax)
        )

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset(word for field in self.fields for word in field.words)

    @cached_property
    def results(self) -> tuple[Role, ...]:
        return _roles(self.operands.rpartition("=")[0])

    @cached_property
    def sources(self) -> tuple[Role, ...]:
        return _roles(self.operands.rpartition("=")[2])

    def match(self, modifiers: tuple[str, ...], arch: Architecture) -> Op | None:
        """The `Op` for these modifiers, or None if they are not of this form. Raises `Illegal`."""
        chosen = self._assign(modifiers, {}, -1) if self.words.issuperset(modifiers) else None
        if chosen is None:
            return None
        op = Op(self.opcode, modifiers, arch)
        op.type = next((TYPES[word] for word in reversed(modifiers) if word in TYPES), None)
        for place, field in enumerate(self.fields):
            word = chosen.get(place)
            if field.is_choice:
                setattr(op, field.name, TYPES.get(word or "", word))
            elif field.optional:
                setattr(op, field.name, word is not None)
        if self.legal:
            self.legal(op)
        return op

    def written(self, modifiers: tuple[str, ...]) -> dict[str, str]:
        """The word that these modifiers, which are of this form, put in each field that leaves a choice."""
        chosen = ((self.fields[place], word) for place, word in (self._assign(modifiers, {}, -1) or {}).items())
        return {field.name: word for field, word in chosen if field.optional or field.is_choice}

    def _assign(self, words: tuple[str, ...], chosen: dict[int, str], last_ordered: int) -> dict[int, str] | None:
        if not words:
            return chosen if all(f.optional or i in chosen for i, f in enumerate(self.fields)) else None
        word, ordered = words[0], words[0] in _ORDERED
        for place in range(last_ordered + 1 if ordered else 0, len(self.fields)):
            if place not in chosen and word in self.fields[place].words:
                found = self._assign(words[1:], {**chosen, place: word}, place if ordered else last_ordered)
                if found is not None:
                    return found
        return None

    def missing_target(self, op: Op) -> str | None:
        """The target that `op` needs and its architecture lacks."""
        if isinstance(self.requires, Mapping):
            targets: list[str | None] = [t for word, t in self.requires.items() if word in op.modifiers]
        else:
            targets = [self.requires(op) if callable(self.requires) else self.requires]
        return next((target for target in targets if target and not op.arch.has(target)), None)

    def evidence_for(self, op: Op) -> Evidence:
        return self.evidence(op) if callable(self.evidence) else self.evidence

    def effects_of(self, op: Op) -> Effects:
        return self.effects(op) if callable(self.effects) else self.effects

    def spellings(self, arch: Architecture) -> Iterator[Op]:
        """Every legal way to write this form on `arch`."""
        for words in itertools.product(*(("",) * f.optional + f.words for f in self.fields)):
            try:
                op = self.match(tuple(filter(None, words)), arch)
            except Illegal:
                continue
            if op is not None and not self.missing_target(op):
                yield op


def _roles(text: str) -> tuple[Role, ...]:
    roles = []
    for item in text.replace(",", " ").split():
        m = _OPERAND.fullmatch(item)
        assert m, f"cannot read the operand {item!r}"
        default = "pred" if m["mark"] == "%" else "type"
        roles.append(
            Role(m["name"], m["mark"], m["type"] or default, bool(m["loose"]), m["count"], bool(m["pair"]), m["when"])
        )
    return tuple(roles)


_FORMS: list[Form] = []


def _decorator(is_effect: bool) -> Callable[..., Callable[[Meaning], Meaning]]:
    def describe(
        syntax: str,
        operands: str = "",
        *,
        sync: Sync | None = None,
        legal: Callable[[Op], None] | None = None,
        requires: str | Mapping[str, str] | Callable[[Op], str | None] | None = None,
        evidence: Evidence | Callable[[Op], Evidence] = Evidence.PUBLISHED,
        effects: Effects | Callable[[Op], Effects] = NO_EFFECTS,
        **choices: str,
    ) -> Callable[[Meaning], Meaning]:
        """`legal` raises `Illegal`, and may add attributes to `op`. `requires` is a target, or one per modifier."""

        def register(meaning: Meaning) -> Meaning:
            form = Form(syntax, operands, choices, meaning, is_effect, sync, legal, requires, evidence, effects)
            _ATTRIBUTES.update(field.name for field in form.fields if field.is_choice or field.optional)
            _FORMS.append(form)
            return meaning

        return register

    return describe


# A pure instruction's results depend on its operands alone. An effect also gets the `Lanes` that execute it.
pure = _decorator(is_effect=False)
effect = _decorator(is_effect=True)


@cache
def forms() -> dict[str, list[Form]]:
    """Every form, by opcode."""
    package = importlib.import_module("lanewise.sim.instructions")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    by_opcode: dict[str, list[Form]] = {}
    for form in sorted(_FORMS, key=lambda form: form.meaning.__module__):  # whichever module was imported first
        by_opcode.setdefault(form.opcode, []).append(form)
    return by_opcode
