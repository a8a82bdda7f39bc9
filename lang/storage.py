"""Where buffers keep their elements, and the instructions that reach them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from lanewise.ptx import ir
from lanewise.ptx.flow import ends_block, reads, writes
from lanewise.specs.errors import InputError
from lanewise.specs.types import TYPES, ElementType

from .codegen.builder import Block, current
from .values.casts import bitcast, cast, pack, unpack
from .values.dtypes import UNSIGNED, DType, bool_, u32
from .values.facts import Facts
from .values.scalar import Scalar, compute

VECTOR_BYTES = 16  # the most that one thread moves with one instruction
MAX_REGISTER_BYTES = 8192  # for each thread; far beyond the hardware's 255 registers
_LOOK_BACK = 64  # instructions

Space = Literal[
    "global", "shared", "shared::cluster", "register"
]  # the third is shared memory of any CTA of the cluster


@dataclass(eq=False)
class Storage:
    name: str
    space: Space
    nbytes: int = 0
    alignment: int = 0
    home: Block = field(default_factory=lambda: current().block)
    symbol: str = ""  # of shared memory, until the kernel is assembled
    uses: list[Block] | None = None  # of a temporary, whose bytes can serve another when it is done with
    words: tuple[ir.Register, ...] = ()  # of registers
    zeroed: set[ir.Register] = field(default_factory=set)
    is_named: bool = False
    latest: tuple[ir.Statement, int, Scalar] | None = None  # the last write to part of a word: its place and value

    def call(self, name: str) -> None:
        """Take the name of the first variable that holds it."""
        if not self.is_named:
            self.name, self.is_named = name, True
            current().names.update((word.name, name) for word in self.words)

    def read(self, slot: int, dtype: DType) -> Scalar:
        word, place = self._locate(slot, dtype)
        # A copy, since the value has to outlast later writes to the buffer.
        snapshot = current().register(word.type)
        current().emit(f"mov.{word.type}", snapshot, word)
        return unpack(snapshot, dtype)[place]

    def write(self, slot: int, value: Scalar) -> None:
        builder, dtype = current(), value.dtype
        word, place = self._locate(slot, dtype)
        if dtype.bits >= 32:
            builder.emit(f"mov.{word.type}", word, value.register if value.terms else ir.Immediate(value.constant))
            return
        if dtype.is_float and dtype.bits == 16 and (other := self._take_back(word, 1 - place, dtype)) is not None:
            builder.emit("mov.b32", word, pack([other, value] if place else [value, other]))
            return
        if word not in self.zeroed:  # the rest of the word is about to be read
            self.zeroed.add(word)
            with builder.at(self.home):
                builder.emit("mov.b32", word, ir.Immediate(0))
        position = ir.Immediate(place * dtype.bits), ir.Immediate(dtype.bits)
        builder.emit("bfi.b32", word, _bits(value).operand, word, *position)
        self.latest = builder.block.statements[-1], place, value

    def _take_back(self, word: ir.Register, place: int, dtype: DType) -> Scalar | None:
        """Undo the latest write if it was to this half and nothing has used it, and give its value.

        ptxas converts two floats at once only if they are packed at once. Otherwise it may also serialise wgmma.
        """
        statements = current().block.statements
        if self.latest is None or self.latest[1] != place or self.latest[2].dtype is not dtype:
            return None
        for index in reversed(range(max(len(statements) - _LOOK_BACK, 0), len(statements))):
            statement = statements[index]
            if not isinstance(statement, ir.Instruction) or ends_block(statement):
                return None
            if word in reads(statement) + writes(statement):
                if statement is not self.latest[0] or statement.operands[0] != word:
                    return None
                del statements[index]
                return self.latest[2]
        return None

    def _locate(self, slot: int, dtype: DType) -> tuple[ir.Register, int]:
        word, place = divmod(slot, max(4 // dtype.size, 1))
        return self.words[word], place


def _bits(value: Scalar) -> Scalar:
    return cast(value if value.dtype is bool_ else bitcast(value, UNSIGNED[value.dtype.bits]), u32)


def word_type(dtype: DType) -> ElementType:
    return TYPES[f"b{max(dtype.bits, 32)}"]


def new_registers(dtype: DType, slots: int) -> Storage:
    builder, nbytes = current(), slots * dtype.size
    if nbytes > MAX_REGISTER_BYTES:
        raise InputError(
            f"{slots} {dtype} elements in each thread's registers are over the limit of {MAX_REGISTER_BYTES} bytes; "
            "spread them over more threads, or use shared memory"
        )
    kind = word_type(dtype)
    words = tuple(builder.register(kind) for _ in range(-(-nbytes // kind.size)))
    return Storage("registers", "register", nbytes, words=words)


def new_shared(nbytes: int, alignment: int) -> tuple[Storage, Scalar]:
    """The storage, and its address."""
    builder = current()
    storage = Storage("buffer", "shared", nbytes, alignment, symbol=f"$shared{len(builder.shared)}")
    builder.shared.append(storage)
    with builder.at(builder.prologue):
        return storage, compute("mov.u32", u32, ir.Symbol(storage.symbol), facts=Facts.of(0, 1 << 20, alignment))


def realigned(address: Scalar, wanted: int) -> int:
    """Move the shared buffer that an address points into to a multiple of `wanted`. Gives the address's alignment."""
    builder, alignment = current(), math.gcd(wanted, address.constant)
    by_symbol = {ir.Symbol(storage.symbol): storage for storage in builder.shared}
    for atom, coefficient in address.terms:
        made = builder.definitions.get(atom.register)
        if made and made.opcode == "mov" and (storage := by_symbol.get(made.operands[1])):  # type: ignore[arg-type]
            storage.alignment = max(storage.alignment, wanted)
        else:
            alignment = math.gcd(alignment, atom.facts.divisor * coefficient)
    return alignment


def words_of(values: Sequence[Scalar]) -> list[ir.Register]:
    """Values of one type, packed into whole registers; the last is filled up with zeros."""
    dtype = values[0].dtype
    count = max(4 // dtype.size, 1)
    padded = [*values, *[Scalar(dtype)] * (-len(values) % count)]
    return [pack(padded[start : start + count]) for start in range(0, len(padded), count)]


def values_of(words: Sequence[ir.Register], dtype: DType) -> list[Scalar]:
    return [value for word in words for value in unpack(word, dtype)]


def _access(nbytes: int, dtype: DType) -> tuple[str, int]:
    """The modifiers of an access of this size, and how many registers it takes."""
    if nbytes < 4:
        return (
            f"b{8 * nbytes}"
            if dtype.is_float and dtype.size == 2
            else f"{'s' if dtype.is_signed else 'u'}{8 * nbytes}",
            1,
        )
    kind = word_type(dtype)
    count = nbytes // kind.size
    return (f"v{count}.{kind}" if count > 1 else str(kind)), count


def _operand(registers: Sequence[ir.Register]) -> ir.Operand:
    return registers[0] if len(registers) == 1 else ir.Vector(tuple(registers))


def guard_of(condition: Scalar | None) -> ir.Register | None:
    return None if condition is None or (condition.is_constant and condition.constant) else condition.register


def load(
    space: str,
    address: Scalar | ir.Symbol,
    dtype: DType,
    count: int = 1,
    mask: Scalar | None = None,
    other: Scalar | None = None,
) -> list[Scalar]:
    """`count` adjacent elements in one instruction. Where `mask` is false, each is `other`."""
    builder = current()
    modifiers, words = _access(count * dtype.size, dtype)
    single = count == 1 and dtype is not bool_
    registers = [builder.register(dtype.holder if single else word_type(dtype)) for _ in range(words)]
    guard = guard_of(mask)
    if guard and other is not None:
        filler = other.register if single else words_of([other] * max(4 // dtype.size, 1))[0]
        for register in registers:
            builder.emit(f"mov.{register.type}", register, filler)
    place, sources = (address.address, (address,)) if isinstance(address, Scalar) else (ir.Address(address), ())
    builder.emit(f"ld.{space}.{modifiers}", _operand(registers), place, guard=guard)
    return [Scalar.of(registers[0], dtype, sources=sources)] if single else values_of(registers, dtype)[:count]


def store(space: str, address: Scalar, values: Sequence[Scalar], mask: Scalar | None = None) -> None:
    dtype = values[0].dtype
    modifiers, _ = _access(len(values) * dtype.size, dtype)
    registers = [values[0].register] if len(values) == 1 and dtype is not bool_ else words_of(values)
    current().emit(f"st.{space}.{modifiers}", address.address, _operand(registers), guard=guard_of(mask))
