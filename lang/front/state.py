"""How values are carried where run-time paths meet."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lanewise.lang.buffers import Buffer
from lanewise.lang.codegen.builder import current
from lanewise.lang.values.casts import adopt, as_scalar
from lanewise.lang.values.dtypes import DType, common_type, dtype_of, is_literal
from lanewise.lang.values.facts import Facts
from lanewise.lang.values.scalar import Scalar, is_value, known
from lanewise.ptx import ir
from lanewise.specs.errors import InputTypeError
from lanewise.specs.layouts.layout import Layout

from .aliases import is_lost
from .exactness import Inexact, is_python
from .heap import UNASSIGNED, Seen, Snapshot, Unbound

_DICTS = dict, defaultdict, OrderedDict, Counter


class Carrier:
    """How one variable crosses a meeting of paths. Equal carriers make the same registers."""

    def create(self) -> tuple[Any, list[ir.Register]]:
        """The variable's value after the meeting, and the registers that each path has to set."""
        raise NotImplementedError

    def sources(self, seen: Seen) -> list[ir.Operand]:
        """What one path puts in those registers."""
        return []

    def made_of(self, seen: Seen, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """The parts of a value that are made anew at the meeting, the whole among them, each with its path."""
        yield path, seen[0]


@dataclass(frozen=True)
class Fixed(Carrier):
    """The same on every path, or else not usable."""

    value: Any = field(compare=False)
    is_usable: bool = True
    is_lost: bool = False

    def create(self) -> tuple[Any, list[ir.Register]]:
        return self.value, []

    def made_of(self, seen: Seen, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
        return iter(())


@dataclass(frozen=True)
class Number(Carrier):
    dtype: DType
    facts: Facts | None
    inputs: tuple[Scalar, ...] = field(compare=False, default=())
    widenings: int = field(compare=False, default=0)
    is_python: bool = False
    made: list[Scalar] = field(compare=False, default_factory=list)

    def create(self) -> tuple[Any, list[ir.Register]]:
        register = current().register(self.dtype.holder)
        value = Scalar.of(register, self.dtype, self.facts, sources=self.inputs)
        value.is_python = self.is_python
        self.made.append(value)
        return value, [register]

    def sources(self, seen: Seen) -> list[ir.Operand]:
        return [source_operand(adopt(seen[0], self.dtype))]


def source_operand(value: Scalar) -> ir.Operand:
    """What `mov` takes to give this value."""
    return ir.Immediate(value.constant) if value.is_constant else value.register


@dataclass(frozen=True)
class Compound(Carrier):
    parts: tuple[Carrier, ...]
    rebuild: Callable[[list[Any]], Any] = field(compare=False)

    def create(self) -> tuple[Any, list[ir.Register]]:
        made = [part.create() for part in self.parts]
        return self.rebuild([value for value, _ in made]), [register for _, registers in made for register in registers]

    def sources(self, seen: Seen) -> list[ir.Operand]:
        children = _taken_apart(*seen)[1]
        pairs = zip(self.parts, children, strict=True)
        return [operand for part, child in pairs for operand in part.sources((child, seen[1]))]

    def made_of(self, seen: Seen, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
        yield path, seen[0]
        for number, (part, child) in enumerate(zip(self.parts, _taken_apart(*seen)[1], strict=True)):
            yield from part.made_of((child, seen[1]), (*path, number))


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Scalar):
        return a.same_as(b)
    return repr(a) == repr(b) if is_value(a) else isinstance(a, str | range | Layout) and a == b


def _taken_apart(value: Any, state: Snapshot) -> tuple[Any, list[Any], Callable[[list[Any]], Any]]:
    """(what has to agree between paths, the parts that need not, how to put them together again)"""
    contents = state[id(value)].contents if id(value) in state and isinstance(value, list | dict) else value
    if isinstance(value, tuple | list) and not getattr(value, "__dict__", None):
        rebuild = getattr(value, "_make", None) or partial(_sequence, type(value))
        return (type(value), len(contents)), list(contents), rebuild
    if type(value) in _DICTS:
        signature: Any = type(value), tuple(contents), getattr(value, "default_factory", None)
        return signature, list(contents.values()), partial(_mapping, value, tuple(contents))
    if isinstance(value, Buffer) and value.space != "register" and value.is_static:
        whole = tuple(extent if isinstance(extent, int) else id(extent) for extent in value.whole)
        signature = value.space, value.dtype, value.layout, whole, value.shape, value.dims, value.steps
        return (
            signature,
            [value.base, *value.origin],
            lambda parts: replace(value, base=parts[0], origin=tuple(parts[1:])),
        )
    return id(value), [], lambda parts: value


def _sequence(kind: Any, parts: list[Any]) -> Any:
    """Without a subclass's own constructor, which may take anything."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    list.extend(made := list.__new__(kind), parts)
    return made


def _mapping(like: dict[Any, Any], keys: tuple[Any, ...], parts: list[Any]) -> dict[Any, Any]:
    made = copy(like)
    made.clear()
    for key, part in zip(keys, parts, strict=True):
        made[key] = part
    return made


def _unusable(reason: str) -> Fixed:
    return Fixed(Unbound(reason), is_usable=False)


def carrier(seen: Sequence[Seen], previous: Carrier | None = None, constant: bool = False, trips: int = 0) -> Carrier:
    """The carrier for a variable with these values. `previous` is what a loop's last pass used, and is only widened.

    `constant` says that these paths would not exist if a loop were unrolled, and `trips` how often it goes round.
    """
    values = [value for value, _ in seen]
    for value in filter(is_lost, values):
        return Fixed(value, is_usable=False, is_lost=True)
    if isinstance(previous, Fixed) and not previous.is_usable:
        return previous
    if all(_same(values[0], value) for value in values) and isinstance(previous, Fixed | None):
        return Fixed(values[0], not isinstance(values[0], Unbound))
    for value in values:
        if isinstance(value, Unbound):
            reason = "is not assigned on every path that leads here; give it a value before the branch or the loop"
            return _unusable(reason if value is UNASSIGNED else value.reason)
    try:
        for value in values:
            if hasattr(type(value), "carrier_for"):
                return value.carrier_for(values, previous)
        if all(map(is_value, values)):
            before = previous if isinstance(previous, Number) else None
            if constant and all(map(is_python, values)):
                return _python_number(values, before, trips)
            return _number(values, before)
    except Inexact:
        raise
    except InputTypeError as error:
        return _unusable(str(error))
    signatures, children, rebuilds = zip(*(_taken_apart(*each) for each in seen), strict=True)
    if any(signature != signatures[0] for signature in signatures):
        keys = [signature[1] for value, signature in zip(values, signatures, strict=True) if type(value) in _DICTS]
        if len(keys) == len(values) and (other := next((each for each in keys if each != keys[0]), None)) is not None:
            return _unusable(
                f"has the keys {list(keys[0])} on one run-time path and {list(other)} on another; a dict needs the "
                "same keys, in the same order, on all"
            )
        different = next((value for value in values if not _same(value, values[0])), values[0])
        return _unusable(
            f"is {_brief(values[0])} on one run-time path and {_brief(different)} on another; only numbers, tiles and "
            "slices of memory can differ between paths"
        )
    earlier: Sequence[Carrier | None] = [None] * len(children[0])
    if isinstance(previous, Compound) and len(previous.parts) == len(earlier):
        earlier = previous.parts
    states = [state for _, state in seen]
    parts = tuple(
        carrier(list(zip(group, states, strict=True)), before, constant, trips)
        for group, before in zip(zip(*children, strict=True), earlier, strict=True)
    )
    broken = [part for part in parts if isinstance(part, Fixed) and not part.is_usable]
    return broken[0] if broken and not isinstance(values[0], list | dict) else Compound(parts, rebuilds[0])


def _brief(value: Any) -> str:
    text = f"a {type(value).__name__}" if isinstance(value, list | dict) else repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def one_type(values: Sequence[Any]) -> DType:
    """The type of a variable that has these values on different paths. Only literals adapt."""
    dtype = common_type(*[value for value in values if not is_literal(value)][:1], *filter(is_literal, values))
    for value in values:
        if not is_literal(value) and dtype_of(value) is not dtype:
            raise InputTypeError(
                f"is {dtype} on one run-time path and {dtype_of(value)} on another; convert one of them with .astype"
            )
    return dtype


def _python_number(values: list[Any], previous: Number | None, trips: int) -> Number:
    number = _number(values, previous)
    if number.dtype.is_float:
        raise Inexact
    if trips and previous and previous.made and previous.dtype is number.dtype and number.dtype.is_integer:
        first, step = adopt(values[0], number.dtype).facts, known(values[-1] - previous.made[-1])
        if isinstance(step, int) and previous.made[-1].terms:  # a counter: its range follows from the trips
            facts = first.plus(Facts.of(0, trips).times(step))
            number = replace(number, facts=facts.wrapped(number.dtype.limits))
    return replace(number, is_python=True)


def _number(values: list[Any], previous: Number | None) -> Number:
    dtype = one_type(values)
    inputs = tuple(value for value in values if isinstance(value, Scalar))
    if not dtype.is_integer:
        return Number(dtype, None, inputs)
    facts = as_scalar(adopt(values[0], dtype)).facts
    for value in values[1:]:
        facts = facts.either(adopt(value, dtype).facts)
    if previous is None or previous.dtype is not dtype or previous.facts is None:
        return Number(dtype, facts, inputs)
    facts = facts.either(previous.facts)
    if facts == previous.facts:
        return replace(previous, is_python=False)
    # It grew again, so give up on its range. A small cycle, such as a stage number, gets one more chance.
    if previous.widenings or not 0 <= facts.low <= facts.high < 4:
        low = facts.low if facts.low == previous.facts.low else dtype.limits[0]
        high = facts.high if facts.high == previous.facts.high else dtype.limits[1]
        divisor = facts.divisor if previous.widenings < 3 else 1
        facts = Facts.of(low, high, divisor)
    return Number(dtype, facts, inputs, previous.widenings + 1)
