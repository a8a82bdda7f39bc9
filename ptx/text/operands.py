"""Reads the operands of one instruction."""

from __future__ import annotations

import re

from lanewise.ptx.ir import (
    Address,
    Arguments,
    Immediate,
    Not,
    Operand,
    Pair,
    Part,
    Register,
    Sink,
    Symbol,
    Variable,
    Vector,
)

from .constants import constant, integer
from .scanner import PtxError, Scanner, is_name
from .scopes import Meaning, Scope

_SELECTORS = {f".{letter}": index for letters in ("xyzw", "rgba") for index, letter in enumerate(letters)}
_PART = re.compile(r"\.(b[0-7]{1,4}|h[0-3]{1,2})")


class Undeclared(PtxError):
    """A name that means nothing so far. It may yet turn out to be a label."""


class OperandReader:
    def __init__(self, scanner: Scanner, scope: Scope, opcode: str, labels_known: bool) -> None:
        self.scanner, self.scope, self.opcode, self.labels_known = scanner, scope, opcode, labels_known

    def whole(self) -> Operand:
        """The operand that is all of the scanner's text."""
        scanner = self.scanner
        operand: Operand
        if scanner.token == "[":
            operand = self._address()
        elif scanner.token == "(" and self.opcode == "call":
            operand = Arguments(scanner.enclosed("()", self._simple))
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
        if isinstance(operand, Register) and scanner.token == "+":
            raise scanner.unsupported("a register with an offset outside brackets is")
        return operand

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
            raise self.scanner.unsupported("an array indexed by a register is")
        offset = integer(self.scanner) * array.type.size
        self.scanner.expect("]")
        return Symbol(array.name, offset) if self.opcode in ("mov", "cvta") else Address(Symbol(array.name), offset)

    def _address(self) -> Address:
        scanner = self.scanner
        scanner.expect("[")
        base = self._named() if self._at_name() else None
        if base is not None and not isinstance(base, Register | Symbol):
            raise scanner.error("an address starts with a register, a variable or a constant")
        offset = integer(scanner) if base is None or scanner.token in ("+", "-") else 0
        extra = scanner.separated(self._value) if scanner.accept(",") else ()
        scanner.expect("]")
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
