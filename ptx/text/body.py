"""Reads the body of one function."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import Literal, NamedTuple, cast

from lanewise.ptx.flow import writes
from lanewise.ptx.ir import (
    Instruction,
    Label,
    Location,
    Not,
    Operand,
    Pragma,
    Prototype,
    Register,
    Statement,
    Symbol,
    Targets,
    Variable,
)

from .declarations import LINKAGES, SPACES, DeclarationReader
from .locations import LocationReader
from .operands import OperandReader, Undeclared, plain_operand
from .scanner import NAME, PtxError, Scanner, is_name, shown
from .scopes import Scope

# Instructions are nearly all of the text, so each is cut out whole, and each operand's text is read once.
_INSTRUCTION = re.compile(
    rf"""\s*+(?P<start>) (?:@\s*+(?P<guard>!?\s*+(?>{NAME}))\s*+)?
         (?P<spelling>[a-z][a-z0-9_]*+(?:\s*+\.\w++(?:::\w++)*+)*+) (?![\w$]|\s*:) (?P<operands>[^;]*+);""",
    re.X | re.A,
)
_LABEL = re.compile(rf"({NAME})\s*:", re.A)
_PUNCTUATION = re.compile(r"[][(){},]")
_BRACKET = re.compile(r"[\[({]")


class _Written(NamedTuple):
    """An instruction whose operands are still text."""

    guard: str | None
    spelling: str
    operands: str
    location: Location | None
    line: int


def read_pragma(scanner: Scanner) -> Pragma:
    scanner.expect(".pragma")
    pragma = Pragma(scanner.separated(scanner.string))
    scanner.expect(";")
    return pragma


@lru_cache(maxsize=4096)
def _split_spelling(spelling: str) -> tuple[str, tuple[str, ...]]:
    opcode, *modifiers = "".join(spelling.split()).split(".")
    return opcode, tuple(modifiers)


def _split_operands(text: str) -> list[str]:
    """Cuts at the commas that are outside brackets."""
    if not _BRACKET.search(text):
        return text.split(",") if text.strip() else []
    pieces, start, depth = [], 0, 0
    for mark in _PUNCTUATION.finditer(text):
        if mark[0] != ",":
            depth += 1 if mark[0] in "[({" else -1
        elif depth == 0:
            pieces.append(text[start : mark.start()])
            start = mark.end()
    return [*pieces, text[start:]]


class BodyReader:
    def __init__(self, scanner: Scanner, declarations: DeclarationReader, locations: LocationReader) -> None:
        self.scanner, self.declarations, self.locations = scanner, declarations, locations
        self.variables: list[Variable] = []
        self._statements: list[Sequence[Statement]] = []
        self._location: Location | None = None
        # A label may be used before it is declared, so whatever names one is finished last.
        self._unfinished: list[tuple[int, Scope, _Written | Targets, int]] = []

    def read(self, scope: Scope) -> tuple[Statement, ...]:
        self._block(scope)
        for index, inner, statement, line in self._unfinished:
            if isinstance(statement, Targets):
                names = tuple(self._target(name, statement.kind, inner, line) for name in statement.names)
                self._statements[index] = [replace(statement, names=names)]
            else:
                self._statements[index] = self._instruction(statement, inner, {}, labels_known=True)
        return tuple(chain.from_iterable(self._statements))

    def _block(self, scope: Scope) -> None:
        scanner = self.scanner
        opened = scanner.line
        scanner.expect("{")
        known: dict[str, Operand] = {}
        own: list[int] = []  # its variables, by their indices
        while True:
            self._instructions(scope, known)
            token, position = scanner.token, scanner.start
            if token == ".loc":
                self._location = self.locations.read()
            elif scanner.accept("}"):
                for index in own:
                    self.variables[index] = replace(self.variables[index], position=position)
                return
            elif token == "{":
                with scanner.nested():
                    self._block(Scope(scope))
            elif label := _LABEL.match(scanner.text, scanner.start):
                name = scope.declare_label(label[1], scanner)
                scanner.seek(label.end())
                self._labelled(name, scope)
            elif token == ".pragma":
                self._statements.append([read_pragma(scanner)])
            elif not token:
                raise PtxError(opened, "this '{' is never closed")
            else:
                before = len(self.variables)
                self._declaration(scope)
                own += range(before, len(self.variables))
                known.clear()

    def _declaration(self, scope: Scope) -> None:
        scanner = self.scanner
        linkage = scanner.take()[1:] if scanner.token in LINKAGES else ""
        if scanner.token == ".reg":
            self.declarations.registers(scope)
        elif scanner.token in SPACES:
            self.variables += self.declarations.variables(scope, linkage)
        elif scanner.token == ".file":
            self.locations.skip_file()
        elif is_name(scanner.token) and scanner.text.find(";", scanner.start) < 0:
            raise scanner.error(f"no ';' ends the instruction {shown(scanner.token)}")
        else:
            raise scanner.expected("an instruction, a label or a declaration")

    def _labelled(self, name: str, scope: Scope) -> None:
        scanner = self.scanner
        if scanner.token in (".branchtargets", ".calltargets"):
            line, kind = scanner.line, cast(Literal["branchtargets", "calltargets"], scanner.take()[1:])
            self._postpone(scope, Targets(name, kind, scanner.separated(scanner.name)), line)
            scanner.expect(";")
        elif scanner.accept(".callprototype"):
            results = self.declarations.parameters(None)
            scanner.expect("_")
            parameters = self.declarations.parameters(None)
            self._statements.append([Prototype(name, results, parameters, scanner.accept(".noreturn"))])
            scanner.expect(";")
        else:
            self._statements.append([Label(name)])

    def _postpone(self, scope: Scope, statement: _Written | Targets, line: int) -> None:
        self._unfinished.append((len(self._statements), scope, statement, line))
        self._statements.append(())

    def _target(self, name: str, kind: str, scope: Scope, line: int) -> str:
        if kind == "branchtargets":
            if label := scope.find_label(name):
                return label
        elif isinstance(scope.find(name, self.scanner), Symbol):
            return name
        raise PtxError(line, f"{'label' if kind == 'branchtargets' else 'function'} {name} is not declared")

    def _instructions(self, scope: Scope, known: dict[str, Operand]) -> None:
        """Reads a run of instructions. `known` holds the operands already seen in this scope."""
        scanner = self.scanner
        position = scanner.start
        while match := _INSTRUCTION.match(scanner.text, position):
            _, guard, spelling, operands = match.groups()
            written = _Written(guard, spelling, operands, self._location, scanner.line_at(match.start("start")))
            position = match.end()
            try:
                self._statements.append(self._instruction(written, scope, known, labels_known=False))
            except Undeclared:
                self._postpone(scope, written, written.line)
        if position != scanner.start:
            scanner.seek(position)

    def _instruction(
        self, written: _Written, scope: Scope, known: dict[str, Operand], labels_known: bool
    ) -> list[Instruction]:
        """The instruction, after any that work out its operands."""
        before: list[Instruction] = []
        opcode, modifiers = _split_spelling(written.spelling)
        if opcode == "bra" and not labels_known:
            raise Undeclared(written.line, "a label may hide another name")

        def read(piece: str) -> Operand:
            operand = plain_operand(piece.strip(), scope, self.scanner)
            if operand is None:
                scanner = Scanner(piece, written.line, "the end of the operand")
                reader = OperandReader(scanner, scope, opcode, modifiers, labels_known)
                operand = reader.whole()
                if reader.before:
                    before.extend(replace(i, location=written.location, line=written.line) for i in reader.before)
                    return operand
                if "(" in piece or ("[" in piece and not piece.lstrip().startswith("[")):
                    return operand  # `(1)` and `a[1]` depend on the opcode
            known[piece] = operand
            return operand

        guard = None
        if written.guard:
            guard = known.get(written.guard) or read(written.guard)
            predicate = guard.predicate if isinstance(guard, Not) else guard
            if not isinstance(predicate, Register) or predicate.type.kind != "pred":
                raise PtxError(written.line, f"the guard {written.guard} is not a predicate register")
        operands = tuple([known.get(piece) or read(piece) for piece in _split_operands(written.operands)])
        if opcode == "bra" and not (len(operands) == 1 and scope.find_label(written.operands.strip())):
            raise PtxError(written.line, "bra takes one label")
        checked = cast("Register | Not | None", guard)
        instruction = Instruction(opcode, modifiers, operands, checked, written.location, written.line)
        if any(earlier.operands[0] in writes(instruction) for earlier in before):
            raise PtxError(written.line, f"the result of {opcode} must be a register")
        return [*before, instruction]
