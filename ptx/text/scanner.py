"""PTX text as tokens, read on demand, and the errors that point into it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from lanewise.ptx.limits import MAX_NESTING
from lanewise.specs.errors import InputError, UnsupportedError

Item = TypeVar("Item")

NAME = r"(?:[A-Za-z][\w$]*|[_$%][\w$]+)"
STRING = r'"(?:[^"\\\n]|\\.)*+"'
_COMMENT = re.compile(rf'{STRING}|"[^\n]*|//[^\n]*|\#[ \t]*(?:line\b|[0-9])[^\n]*|/\*.*?(?:\*/|\Z)', re.S)
_TOKEN = re.compile(
    rf"""\s*+( {NAME} | 0[fFdDxXbB]\w+ | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?\w* | \.\w+(?:::\w+)* | {STRING}
             | << | >> | <= | >= | == | != | && | \|\| | . | )""",
    re.X | re.A,
)
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2}|[\\\"])")
is_name = re.compile(NAME, re.A).fullmatch


class PtxError(InputError):
    """Malformed PTX."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(line, cause)
        self.line, self.cause = line, cause

    def __str__(self) -> str:
        return f"PTX line {self.line}: {self.cause}"


def without_comments(text: str) -> str:
    """The same lines, with blanks for comments and for the line markers that a preprocessor leaves."""

    def blank(match: re.Match[str]) -> str:
        found = match[0]
        if found[0] == '"':
            return found
        if found[1] == "*" and (len(found) < 4 or not found.endswith("*/")):
            raise PtxError(text.count("\n", 0, match.start()) + 1, "this comment is never closed")
        return "\n" * found.count("\n") or " "

    return _COMMENT.sub(blank, text)


def unquote(literal: str) -> str:
    def character(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8)]) if len(match[1]) == 3 else match[1]

    return _ESCAPE.sub(character, literal[1:-1].encode(errors="replace")).decode(errors="replace")


def shown(token: str) -> str:
    """A token as an error quotes it."""
    return repr(token if len(token) <= 60 else token[:57] + "...")


class Scanner:
    """A place in text that has no comments. `token` is the next token, and is empty at the end."""

    def __init__(self, text: str, line: int = 1, ending: str = "the end of the text") -> None:
        self.text, self._ending = text, ending
        self._line, self._counted, self._depth = line, 0, 0
        self.seek(0)

    def seek(self, position: int) -> None:
        match = _TOKEN.match(self.text, position)
        assert match
        self.token: str = match[1]
        self.start, self._end = match.span(1)

    def line_at(self, position: int) -> int:
        """Lines are counted onwards from the last position asked for, so positions must not decrease."""
        self._line += self.text.count("\n", self._counted, position)
        self._counted = position
        return self._line

    @property
    def line(self) -> int:
        return self.line_at(self.start)

    def error(self, cause: str) -> PtxError:
        return PtxError(self.line, cause)

    def unsupported(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"PTX line {self.line}: {what} not modelled")

    def expected(self, what: str) -> PtxError:
        return self.error(f"expected {what}, found {shown(self.token) if self.token else self._ending}")

    def take(self) -> str:
        token = self.token
        self.seek(self._end)
        return token

    def accept(self, token: str) -> bool:
        if self.token != token:
            return False
        self.seek(self._end)
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.expected(repr(token))

    def name(self, what: str = "a name") -> str:
        if not is_name(self.token):
            raise self.expected(what)
        return self.take()

    def string(self) -> str:
        if len(self.token) < 2 or self.token[0] != '"':
            raise self.expected("a string")
        return unquote(self.take())

    def separated(self, read: Callable[[], Item]) -> tuple[Item, ...]:
        """One or more items with commas between them."""
        items = [read()]
        while self.accept(","):
            items.append(read())
        return tuple(items)

    def enclosed(self, brackets: str, read: Callable[[], Item]) -> tuple[Item, ...]:
        """Any number of items between a pair of brackets."""
        self.expect(brackets[0])
        with self.nested():
            items = () if self.token == brackets[1] else self.separated(read)
        self.expect(brackets[1])
        return items

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise self.error(f"nested more than {MAX_NESTING} deep")
        yield
        self._depth -= 1
