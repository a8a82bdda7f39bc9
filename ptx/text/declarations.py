"""Reads declarations of registers, variables and parameters."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import cast, get_args

from lanewise.ptx.ir import Immediate, Register, Space, Symbol, Variable, Vector
from lanewise.ptx.limits import MAX_INITIALISER_ELEMENTS, MAX_NESTING, MAX_VARIABLE_BYTES
from lanewise.specs.types import TYPES, ElementType

from .constants import as_single, constant, count, integer
from .scanner import Scanner, is_name
from .scopes import RegisterType, Scope

SPACES = (".global", ".shared", ".local", ".const", ".param")
LINKAGES = (".extern", ".visible", ".weak", ".common")
_DECLARABLE = "pred b8 b16 b32 b64 b128 u8 u16 u32 u64 s8 s16 s32 s64 f16 f16x2 bf16 bf16x2 f32 f64"
_TYPES = {f".{name}": TYPES[name] for name in _DECLARABLE.split()}
_OPAQUE = (".texref", ".samplerref", ".surfref")
_SMALL = r"\s*+(?:0|[1-9][0-9]{0,17})\s*+"
_PLAIN_ROW = re.compile(rf"\{{((?:{_SMALL},)*+{_SMALL})\}}", re.A)
_MASKS = {0xFF << 8 * byte: byte for byte in range(8)}

Initialiser = list[Immediate | Symbol]


@dataclass
class _Head:
    """What stands between the state space and the names."""

    element: ElementType
    width: int
    align: int | None
    attributes: tuple[str, ...]
    opaque: str


class DeclarationReader:
    def __init__(self, scanner: Scanner) -> None:
        self.scanner = scanner
        self._elements = 0

    def registers(self, scope: Scope) -> None:
        scanner = self.scanner
        scanner.expect(".reg")
        head = self._head()
        kind = RegisterType(head.element, head.width)

        def declare() -> None:
            name = scanner.name("a register's name")
            if scanner.accept("<"):
                scope.declare_range(name, count(scanner), kind, scanner)
                scanner.expect(">")
            else:
                scope.declare_register(name, kind, scanner)

        scanner.separated(declare)
        scanner.expect(";")

    def variables(self, scope: Scope, linkage: str) -> list[Variable]:
        scanner = self.scanner
        space, head = cast(Space, scanner.take()[1:]), self._head()
        if space not in get_args(Space):  # `.tex .u32` is how PTX 1 declares a texture
            space, head = "global", _Head(TYPES["b64"], 1, None, (), "texref")
        made = []
        while True:
            name = scanner.name("a variable's name")
            if scanner.accept("<"):
                numbered = count(scanner)
                self._spend(numbered * 256)  # a variable costs far more than an element
                scanner.expect(">")
                declared = [self._variable(f"{name}{i}", space, head) for i in range(numbered)]
            else:
                declared = [self._variable(name, space, head)]
            for variable in declared:
                made.append(self._define(replace(variable, linkage=linkage), scope))
            if not scanner.accept(","):
                scanner.expect(";")
                return made

    def parameters(self, scope: Scope | None) -> tuple[Variable | Register, ...]:
        """A list in parentheses, if there is one. A prototype's has no scope, and `_` for names."""
        declared = self.scanner.enclosed("()", lambda: self._parameter(scope)) if self.scanner.token == "(" else ()
        return tuple(chain.from_iterable(declared))

    def _parameter(self, scope: Scope | None) -> tuple[Variable | Register, ...]:
        """A vector register becomes a parameter for each element, as it becomes an argument for each in a call."""
        scanner = self.scanner
        if scanner.token not in (".param", ".reg"):
            raise scanner.expected("'.param' or '.reg'")
        in_register = scanner.take() == ".reg"
        head = self._head()
        name = scanner.take() if scanner.token == "_" else scanner.name("a parameter's name")
        if name == "_":
            scope = None
        if not in_register:
            variable = self._variable(name, "param", head)
            return (scope.declare_variable(variable, scanner) if scope else variable,)
        if scope is None:
            return (Register(name, head.element),) * head.width
        register = scope.declare_register(name, RegisterType(head.element, head.width), scanner)
        return cast(tuple[Register, ...], register.items) if isinstance(register, Vector) else (register,)

    def _head(self) -> _Head:
        scanner = self.scanner
        element, width, align, attributes, opaque = None, 1, None, [], ""
        while True:
            if scanner.token in _TYPES and element is None:
                element = _TYPES[scanner.take()]
            elif scanner.token in (".v2", ".v4", ".v8"):
                width = int(scanner.take()[2:])
            elif scanner.accept(".align"):
                align = self._alignment()
            elif scanner.accept(".ptr"):
                space = f" {scanner.take()}" if scanner.token in SPACES else ""
                target = f" .align {self._alignment()}" if scanner.accept(".align") else ""
                attributes.append(f".ptr{space}{target}")
            elif scanner.token == ".attribute":
                attributes.append(self.attribute())
            elif scanner.token in _OPAQUE and element is None:
                element, opaque = TYPES["b64"], scanner.take()[1:]
            elif element is None:
                raise scanner.expected("a type")
            else:
                return _Head(element, width, align, tuple(attributes), opaque)

    def attribute(self) -> str:
        scanner = self.scanner

        def one() -> str:
            if scanner.token not in (".managed", ".unified"):
                raise scanner.expected("'.managed' or '.unified'")
            word = scanner.take()
            numbers = scanner.enclosed("()", lambda: str(count(scanner))) if scanner.token == "(" else ()
            return f"{word}({', '.join(numbers)})" if numbers else word

        scanner.expect(".attribute")
        return f".attribute({', '.join(scanner.enclosed('()', one))})"

    def _alignment(self) -> int:
        align = count(self.scanner)
        if align.bit_count() != 1 or align > MAX_VARIABLE_BYTES:
            raise self.scanner.error(f"an alignment is a power of two up to {MAX_VARIABLE_BYTES}, not {align}")
        return align

    def _variable(self, name: str, space: Space, head: _Head) -> Variable:
        scanner = self.scanner
        if head.element.kind == "pred":
            raise scanner.error(f"{name} is a predicate, which only a register can be")
        shape: list[int] = []
        while scanner.accept("["):
            extent = 0 if scanner.token == "]" else integer(scanner)
            if extent < 0 or (shape and not extent) or len(shape) == MAX_NESTING:
                raise scanner.error(f"{name} has an impossible shape")
            shape.append(extent)
            scanner.expect("]")
        align = head.align
        if head.width > 1:
            shape.append(head.width)
            align = max(align or 1, head.width * head.element.size)
        self._check_size(name, shape, head.element)
        return Variable(name, space, head.element, tuple(shape), align, attributes=head.attributes, opaque=head.opaque)

    def _define(self, variable: Variable, scope: Scope) -> Variable:
        """Declares the variable, and reads its initialiser, which may hold its own address."""
        scanner, name = self.scanner, variable.name
        earlier = scope.meanings.get(name)
        if scope.parent is None and isinstance(earlier, Variable) and "extern" in (earlier.linkage, variable.linkage):
            if variable.linkage == "extern":
                return earlier
        else:
            variable = scope.declare_variable(variable, scanner)
        if variable.opaque and scanner.accept("="):
            self._skip_fields()
        elif scanner.accept("="):
            if variable.space not in ("global", "const"):
                raise scanner.error(f"{name} is in .{variable.space} space, which cannot be initialised")
            values: Initialiser = []
            rows, shape = self._initialiser(variable.shape, scope, values), variable.shape
            if variable.type.name == "b32":  # unlike an operand of that type, it takes a double as an f32 does
                values = [as_single(v) if isinstance(v, Immediate) and v.float_bits == 64 else v for v in values]
            if shape and not shape[0]:
                shape = (max(rows, 1), *shape[1:])
                self._check_size(name, shape, variable.type)
            variable = replace(variable, shape=shape, initialiser=tuple(values) or None)
        scope.meanings[name] = variable
        return variable

    def _spend(self, elements: int) -> None:
        self._elements += elements
        if self._elements > MAX_INITIALISER_ELEMENTS:
            raise self.scanner.error(f"the module initialises more than {MAX_INITIALISER_ELEMENTS} elements")

    def _check_size(self, name: str, shape: Sequence[int], element: ElementType) -> None:
        if math.prod(extent or 1 for extent in shape) * element.size > MAX_VARIABLE_BYTES:
            raise self.scanner.error(f"{name} is larger than the limit of {MAX_VARIABLE_BYTES} bytes")

    def _skip_fields(self) -> None:
        """`{filter_mode = nearest, ...}` matters only to instructions that are refused."""
        scanner = self.scanner
        if scanner.token == "{":
            scanner.enclosed("{}", self._skip_fields)
            return
        scanner.name("a field's name")
        scanner.expect("=")
        scanner.take()

    def _initialiser(self, shape: tuple[int, ...], scope: Scope, values: Initialiser) -> int:
        """Adds to `values`, and counts the rows. ptxas does not pad a short row as C does: the next one follows on."""
        scanner = self.scanner
        if not shape:
            self._spend(1)
            values.append(self._initial_value(scope))
            return 1
        if len(shape) == 1 and (plain := _PLAIN_ROW.match(scanner.text, scanner.start)):
            numbers = plain[1].split(",")
            rows = len(numbers)
            self._spend(rows)
            known = {number: Immediate(int(number)) for number in set(numbers)}
            values += map(known.__getitem__, numbers)
            scanner.seek(plain.end())
        else:
            rows = len(scanner.enclosed("{}", lambda: self._initialiser(shape[1:], scope, values)))
        if rows > shape[0] > 0:
            raise scanner.error(f"an initialiser has more than the {shape[0]} elements of its array")
        return rows

    def _initial_value(self, scope: Scope) -> Immediate | Symbol:
        scanner = self.scanner
        if is_name(scanner.token) and scanner.token != "WARP_SZ":
            return self._initial_address(scope)
        value = constant(scanner)
        if not scanner.accept("("):
            return value
        if value.value not in _MASKS:
            raise scanner.error("a mask must select one whole byte")
        byte = _MASKS[value.value]
        with scanner.nested():
            masked = self._initial_value(scope)
        scanner.expect(")")
        return replace(masked, byte=byte) if isinstance(masked, Symbol) else Immediate(masked.value >> 8 * byte & 0xFF)

    def _initial_address(self, scope: Scope) -> Symbol:
        scanner = self.scanner
        name = scanner.take()
        generic = name == "generic" and scanner.accept("(")
        if generic:
            name = scanner.name()
            scanner.expect(")")
        found = scope.find(name, scanner)
        if not isinstance(found, Variable | Symbol):
            raise scanner.error(f"{name} is not a declared variable or function")
        return Symbol(found.name, integer(scanner) if scanner.token in ("+", "-") else 0, generic)
