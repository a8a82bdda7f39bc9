"""The typed IR: a module of PTX as immutable values.

Scopes are flat. The parser gives each name of a nested scope a spelling that is unique in its function,
so a name means one thing throughout a function. Equality ignores PTX line numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lanewise.specs.types import ElementType

Space = Literal["global", "shared", "local", "const", "param"]


@dataclass(frozen=True, slots=True)
class Register:
    """A scalar register. One declared as a vector becomes a `Vector` of these."""

    name: str
    type: ElementType


@dataclass(frozen=True, slots=True)
class Special:
    """A special register, such as %tid.x."""

    name: str


@dataclass(frozen=True, slots=True)
class Immediate:
    """An integer, or the bits of a float of `float_bits` bits: 32 for 0f literals, 64 for 0d and decimal ones."""

    value: int
    float_bits: Literal[0, 32, 64] = 0


@dataclass(frozen=True, slots=True)
class Symbol:
    """The address of a variable, a parameter or a function, or a label."""

    name: str
    offset: int = 0
    generic: bool = False  # generic(name), in an initialiser
    byte: int | None = None  # 0xFF00(name) is byte 1 of the address, in an initialiser


@dataclass(frozen=True, slots=True)
class Sink:
    """`_`: a result that nobody wants."""


@dataclass(frozen=True, slots=True)
class Not:
    predicate: Register


@dataclass(frozen=True, slots=True)
class Part:
    """`a.b0`, `a.h10` or `-a`: an operand of a video instruction."""

    register: Register
    selector: str = ""  # "b0"
    negated: bool = False


@dataclass(frozen=True, slots=True)
class Pair:
    """`d|p`: two results in one operand."""

    first: Operand
    second: Register | Sink


@dataclass(frozen=True, slots=True)
class Vector:
    """`{a, b}`."""

    items: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Arguments:
    """`(a, b)`: the arguments or the results of a call."""

    items: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Address:
    """`[base + offset]`, or `[base, {x, y}]` with a tensor's coordinates in `extra`. An absolute one has no base."""

    base: Register | Symbol | None
    offset: int = 0
    extra: tuple[Operand, ...] = ()


Operand = Register | Special | Immediate | Symbol | Sink | Not | Part | Pair | Vector | Arguments | Address


@dataclass(frozen=True, slots=True)
class Location:
    """A `.loc`: a place in the source that the PTX was compiled from."""

    file: str
    line: int
    column: int = 0
    inlined_at: Location | None = None


@dataclass(frozen=True, slots=True)
class Instruction:
    opcode: str  # "ld"
    modifiers: tuple[str, ...] = ()  # ("global", "v4", "f32"), as written
    operands: tuple[Operand, ...] = ()
    guard: Register | Not | None = None
    location: Location | None = None
    line: int = field(default=0, compare=False)  # in the PTX text, from 1

    @staticmethod
    def of(
        spelling: str, *operands: Operand, guard: Register | Not | None = None, location: Location | None = None
    ) -> Instruction:
        opcode, *modifiers = spelling.split(".")
        return Instruction(opcode, tuple(modifiers), operands, guard, location)

    @property
    def spelling(self) -> str:
        return ".".join((self.opcode, *self.modifiers))

    def derived(self, spelling: str, *operands: Operand) -> Instruction:
        """Another instruction, with this one's guard, line and location."""
        return replace(Instruction.of(spelling, *operands, guard=self.guard, location=self.location), line=self.line)

    def mapped(self, change: Callable[[Operand], Operand], skip: int = 0) -> Instruction:
        """With `change` applied to each register, symbol and constant, bar those of the first `skip` operands."""
        operands = (*self.operands[:skip], *(_mapped(operand, change) for operand in self.operands[skip:]))
        return replace(self, operands=operands, guard=_mapped(self.guard, change))


def _mapped(operand: Any, change: Callable[[Operand], Operand]) -> Any:
    """`change` must leave a register wherever only a register can stand."""
    match operand:
        case None:
            return None
        case Vector(items) | Arguments(items):
            return type(operand)(tuple(_mapped(item, change) for item in items))
        case Pair(first, second):
            return Pair(_mapped(first, change), _mapped(second, change))
        case Not(predicate):
            return Not(_mapped(predicate, change))
        case Part(register):
            return replace(operand, register=_mapped(register, change))
        case Address(base, offset, extra):
            base = _mapped(base, change)
            if isinstance(base, Symbol):
                base, offset = Symbol(base.name), offset + base.offset
            return Address(base, offset, tuple(_mapped(part, change) for part in extra))
    return change(operand)


@dataclass(frozen=True, slots=True)
class Label:
    name: str


@dataclass(frozen=True, slots=True)
class Targets:
    """`name: .branchtargets a, b;` or `name: .calltargets f, g;`."""

    name: str
    kind: Literal["branchtargets", "calltargets"]
    names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Prototype:
    """`name: .callprototype (results) _ (parameters);`."""

    name: str
    results: tuple[Variable | Register, ...]
    parameters: tuple[Variable | Register, ...]
    noreturn: bool = False


@dataclass(frozen=True, slots=True)
class Pragma:
    texts: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Comment:
    """A line for the reader of printed PTX. The parser makes none."""

    text: str


Statement = Instruction | Label | Targets | Prototype | Pragma | Comment


@dataclass(frozen=True, slots=True)
class Variable:
    """A variable in memory, or a parameter."""

    name: str
    space: Space
    type: ElementType
    shape: tuple[int, ...] = ()  # (0,) is an array of unstated size; a .v4 variable has a last extent of 4
    align: int | None = None
    linkage: str = ""  # "extern", "visible", "weak" or "common"
    initialiser: tuple[Immediate | Symbol, ...] | None = None  # flat, one per element; zeros follow it
    attributes: tuple[str, ...] = ()  # as written, such as ".ptr .global .align 1"
    opaque: str = ""  # "texref", "samplerref" or "surfref", which then stands for its type
    position: int = field(default=0, compare=False)  # in the text; inside a function, that of its block's end

    @property
    def size(self) -> int:
        size = self.type.size
        for extent in self.shape:
            size *= extent
        return size

    @property
    def alignment(self) -> int:
        return max(self.align or 1, self.type.size)


@dataclass(frozen=True)
class Function:
    """An `.entry` or a `.func`. Registers are not listed: each use carries its type."""

    name: str
    is_entry: bool
    parameters: tuple[Variable | Register, ...] = ()
    results: tuple[Variable | Register, ...] = ()
    variables: tuple[Variable, ...] = ()  # local, shared and call-parameter variables, in order of declaration
    body: tuple[Statement, ...] | None = None  # None: declared, and defined elsewhere
    directives: tuple[tuple[str, tuple[int, ...]], ...] = ()  # (("reqntid", (128,)), ("noreturn", ()))
    linkage: str = ""

    @property
    def instructions(self) -> list[Instruction]:
        return [statement for statement in self.body or () if isinstance(statement, Instruction)]


@dataclass(frozen=True)
class Module:
    version: tuple[int, int]
    target: str  # "sm_90a"
    variables: tuple[Variable, ...] = ()
    functions: tuple[Function, ...] = ()
