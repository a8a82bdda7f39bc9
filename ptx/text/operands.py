"""Reads the operands of one instruction."""

from __future__ import annotations

import re

from lanewise.ptx.ir import (
    Address,
    Arguments,
    Immediate,
    Instruction,
    Not,
    Operand,
    Pair,
    Part,
    Register,
    Sink,
    Special,
    Symbol,
    Variable,
    Vector,
)
from lanewise.specs.types import TYPES, ElementType

from .constants import constant, integer
from .scanner import PtxError, Scanner, is_name
from .scopes import Meaning, Scope

_SELECTORS = {f".{letter}": index for letters in ("xyzw", "rgba") for index, letter in enumerate(letters)}
_PART = re.compile(r"\.(b[0-7]{1,4}|h[0-3]{1,2})")


class Undeclared(PtxError):
    """A name that means nothing so far. It may yet turn out to be a label."""


class OperandReader:
    """The IR has no operand that needs arithmetic, such as `r+1` or `a[r]`: `before` gets instructions for it."""

    def __init__(
        self, scanner: Scanner, scope: Scope, opcode: str, modifiers: tuple[str, ...], labels_known: bool
    ) -> None:
        self.scanner, self.scope, self.labels_known = scanner, scope, labels_known
        self.opcode, self.modifiers = opcode, modifiers
        self.before: list[Instruction] = []

    def whole(self) -> Operand:
        """The operand that is all of the scanner's text."""
        scanner = self.scanner
        operand: Operand
        if scanner.token == "[":
            operand = self._address()
        elif scanner.token == "(" and self.opcode == "call":
            passed = scanner.enclosed("()", self._simple)
            operand = Arguments(
                tuple(i for item in passed for i in (item.items if isinstance(item, Vector) else (item,)))
            )
        else:
            operand = self._value()
            if scanner.accept("|"):
                second = self._simple()
                if not isinstance(second, Register | Sink):
                    raise scanner.error("what follows '|' must be a register or '_'")
                operand = Pair(operand, second)
        if scanner.token:
            raise scanner.expected("',' or ';'")
        return operand

    def _value(self) -> Operand:
        if self.scanner.token != "{":
            return self._simple()
        items = self.scanner.enclosed("{}", self._simple)
        if not items or any(isinstance(item, Vector | Address) for item in items):
            raise self.scanner.error("a vector holds one or more registers or constants")
        return Vector(items)

    def _at_name(self) -> bool:
        return bool(is_name(self.scanner.token)) and self.scanner.token != "WARP_SZ"

    def _simple(self) -> Operand:
        scanner = self.scanner
        if not scanner.token:
            raise scanner.expected("an operand")
        if scanner.accept("_"):
            return Sink()
        if scanner.token in ("!", "-"):
            start, sign = scanner.start, scanner.take()
            if self._at_name():
                return self._negated(sign, self._named())
            scanner.seek(start)
        if not self._at_name():
            return constant(scanner)
        operand = self._named()
        if isinstance(operand, Symbol) and scanner.token in ("+", "-"):
            return Symbol(operand.name, operand.offset + integer(scanner))
        if isinstance(operand, Register | Special) and scanner.token == "+":
            return self._sum(operand, integer(scanner))
        return operand

    def _computed(self, spelling: str, element: ElementType, *sources: Operand) -> Register:
        result = self.scope.temporary(element, self.scanner)
        self.before.append(Instruction.of(spelling, result, *sources))
        return result

    def _sum(self, register: Register | Special, offset: int) -> Register:
        if isinstance(register, Special):
            bits = 64 if register.name.endswith(("64", "%globaltimer", "%gridid", "exec")) else 32
            register = self._computed(f"mov.u{bits}", TYPES[f"u{bits}"], register)
        element = register.type
        if element.kind in ("float", "pred") or element.bits > 64:
            raise self.scanner.error(f"{register.name} is a .{element}, and cannot take an offset")
        if element.bits > 8:
            return self._computed(f"add.u{element.bits}", element, register, Immediate(offset))
        total = self._sum(self._computed("cvt.u32.u8", TYPES["u32"], register), offset)
        return self._computed("cvt.u8.u32", element, total)

    def _negated(self, sign: str, operand: Operand) -> Not | Part:
        if isinstance(operand, Register):
            return Not(operand) if sign == "!" else Part(operand, negated=True)
        if isinstance(operand, Part) and sign == "-":
            return Part(operand.register, operand.selector, negated=True)
        raise self.scanner.error(f"what follows {sign!r} must be a register")

    def _meaning(self) -> Meaning:
        name = self.scanner.token
        label = self.scope.find_label(name) if self.labels_known else None
        found = Symbol(label) if label else self.scope.find(name, self.scanner)
        if found is None:
            kind = "label " if self.opcode == "bra" else "register " if name[0] == "%" else ""
            raise Undeclared(self.scanner.line, f"{kind}{name} is not declared")
        self.scanner.take()
        return found

    def _named(self) -> Operand:
        scanner = self.scanner
        found = self._meaning()
        if isinstance(found, Variable):
            return self._element(found) if scanner.token == "[" else Symbol(found.name)
        if isinstance(found, Vector) and _SELECTORS.get(scanner.token, len(found.items)) < len(found.items):
            return found.items[_SELECTORS[scanner.take()]]
        if isinstance(found, Register) and _PART.fullmatch(scanner.token):
            return Part(found, scanner.take()[1:])
        return found

    def _element(self, array: Variable) -> Operand:
        """`a[3]`: an address to mov and cvta, and the memory there to the rest."""
        self.scanner.expect("[")
        if self._at_name():
            return self._indexed(array)
        offset = integer(self.scanner) * array.type.size
        self.scanner.expect("]")
        return Symbol(array.name, offset) if self.opcode in ("mov", "cvta") else Address(Symbol(array.name), offset)

    def _indexed(self, array: Variable) -> Operand:
        """`a[r+1]`. ptxas works the index out in 32 bits, and takes it as unsigned."""
        scanner, u32, u64 = self.scanner, TYPES["u32"], TYPES["u64"]
        index = self._named()
        if not isinstance(index, Register) or index.type.kind in ("float", "pred"):
            raise scanner.error(f"the index of {array.name} must be a constant or an integer register")
        if index.type.bits != 32:
            index = self._computed(
                f"cvt.u32.{'s' if index.type.kind == 'signed' else 'u'}{index.type.bits}", u32, index
            )
        if scanner.token == "+":
            index = self._sum(index, integer(scanner))
        scanner.expect("]")
        start = self._computed("mov.u64", u64, Symbol(array.name))
        if self.opcode != "mov" and not any(word.startswith(array.space) for word in self.modifiers):
            start = self._computed(f"cvta.{array.space}.u64", u64, start)
        address = self._computed("mad.wide.u32", u64, index, Immediate(array.type.size), start)
        if self.opcode not in ("mov", "cvta"):
            return Address(address)
        return address if "".join(self.modifiers).endswith("64") else self._computed("cvt.u32.u64", u32, address)

    def _address(self) -> Address:
        scanner = self.scanner
        scanner.expect("[")
        base = self._named() if self._at_name() else None
        if base is not None and not isinstance(base, Register | Symbol):
            raise scanner.error("an address starts with a register, a variable or a constant")
        offset = integer(scanner) if base is None or scanner.token in ("+", "-") else 0
        extra = scanner.separated(self._value) if scanner.accept(",") else ()
        scanner.expect("]")
        scanner.accept(".unified")  # with one GPU, a unified address is the plain one
        if isinstance(base, Symbol):
            return Address(Symbol(base.name), base.offset + offset, extra)
        return Address(base, offset, extra)


def plain_operand(text: str, scope: Scope, scanner: Scanner) -> Operand | None:
    """A shortcut for a lone register or small decimal, which most operands are."""
    if text[:1] == "%" and text[1:].isalnum():
        found = scope.find(text, scanner)
        return found if isinstance(found, Register) else None
    if text.isdigit() and text.isascii() and text[0] != "0" and len(text) < 18:
        return Immediate(int(text))
    return None
