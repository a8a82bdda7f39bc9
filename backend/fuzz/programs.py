"""Random programs as plain data, and the strategies that draw them.

A number that picks a register, a spelling or a constant is taken modulo the choices, so every value of these
classes is a valid program, and stays one as hypothesis shrinks it.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from hypothesis import strategies as st

MAX_TRIPS = 4
MAX_DEPTH = 3
_TOKEN = struct.Struct(">BHHH")
_LEAST_TOKENS = 14


@dataclass(frozen=True)
class ScalarStatement:
    """An instruction of the table. `detail` seeds the choice of registers, constants and a guard."""

    family: int
    spelling: int
    detail: int


@dataclass(frozen=True)
class SpecialStatement:
    """One of the builder's exchanges between lanes, memory accesses and matrix instructions."""

    kind: int
    detail: int


@dataclass(frozen=True)
class Branch:
    """Each lane takes one arm: by a predicate if there are up to two, otherwise through a table."""

    detail: int
    arms: tuple[Block, ...]


@dataclass(frozen=True)
class CountedLoop:
    """Up to MAX_TRIPS trips, counted in a register that the body cannot write. So no program can hang."""

    detail: int
    body: Block


Block = tuple[ScalarStatement | SpecialStatement | Branch | CountedLoop, ...]


@dataclass(frozen=True)
class RandomProgram:
    body: Block
    data: int  # seeds the inputs


def programs() -> st.SearchStrategy[RandomProgram]:
    """A program is drawn as a flat list of tokens, which is quick, and lets shrinking drop any one of them."""
    token = st.binary(min_size=_TOKEN.size, max_size=_TOKEN.size)
    return st.builds(_program, st.lists(token, min_size=_LEAST_TOKENS, max_size=100), token)


def _program(tokens: list[bytes], data: bytes) -> RandomProgram:
    remaining = (_TOKEN.unpack(token) for token in tokens if any(token))  # zeros, which shrinking tries, are nothing
    return RandomProgram(_block(remaining, 0), int.from_bytes(data))


def _block(tokens: Iterator[tuple[int, ...]], depth: int) -> Block:
    statements: list[ScalarStatement | SpecialStatement | Branch | CountedLoop] = []
    for kind, first, second, detail in tokens:
        if kind >= 200 and depth:  # the end of this block
            break
        if 160 <= kind < 180 and depth < MAX_DEPTH:
            statements.append(Branch(detail, tuple(_block(tokens, depth + 1) for _ in range(1 + first % 3))))
        elif 180 <= kind < 192 and depth < MAX_DEPTH:
            statements.append(CountedLoop(detail, _block(tokens, depth + 1)))
        elif kind % 4 == 3:
            statements.append(SpecialStatement(first, detail))
        else:
            statements.append(ScalarStatement(first, second, detail))
    return tuple(statements)


def size(block: Block) -> int:
    """How many statements there are, at every depth."""
    inner = [
        arm
        for s in block
        for arm in (s.arms if isinstance(s, Branch) else [s.body] if isinstance(s, CountedLoop) else [])
    ]
    return len(block) + sum(map(size, inner))
