"""The typed IR: a module of PTX as immutable values.

Scopes are flat. The parser gives each name of a nested scope a spelling that is unique in its function,
so a name means one thing throughout a function. Equality ignores PTX line numbers.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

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

    @property
    def spelling(self) -> str:
        return ".".join((self.opcode, *self.modifiers))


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

    @property
    def size(self) -> int:
        size = self.type.size
        for extent in self.shape:
            size *= extent
        return size

    @property
    def alignment(self) -> int:
        return self.align or self.type.size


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


@dataclass(frozen=True)
class Module:
    version: tuple[int, int]
    target: str  # "sm_90a"
    variables: tuple[Variable, ...] = ()
    functions: tuple[Function, ...] = ()
