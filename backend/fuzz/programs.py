"""Random programs as plain data, and the strategies that draw them.

A number that picks a register, a spelling or a constant is taken modulo the choices, so every value of these
classes is a valid program, and stays one as hypothesis shrinks it.
"""

from __future__ import annotations

from dataclasses import dataclass

from hypothesis import strategies as st

MAX_TRIPS = 4
MAX_DEPTH = 3


@dataclass(frozen=True)
class Scalar:
    """An instruction of the table. `detail` seeds the choice of registers, constants and a guard."""

    family: int
    spelling: int
    detail: int


@dataclass(frozen=True)
class Special:
    """One of the builder's exchanges between lanes, memory accesses and matrix instructions."""

    kind: int
    detail: int


@dataclass(frozen=True)
class Branch:
    """Each lane takes one arm: by a predicate if there are up to two, otherwise through a table."""

    detail: int
    arms: tuple[Block, ...]


@dataclass(frozen=True)
class Loop:
    """Up to MAX_TRIPS trips, counted in a register that the body cannot write. So no program can hang."""

    detail: int
    body: Block


Block = tuple[Scalar | Special | Branch | Loop, ...]


@dataclass(frozen=True)
class Program:
    body: Block
    data: int  # seeds the inputs


_NUMBERS = st.integers(0, 2**24)


def _blocks(depth: int, least: int = 0) -> st.SearchStrategy[Block]:
    scalar, special = st.builds(Scalar, _NUMBERS, _NUMBERS, _NUMBERS), st.builds(Special, _NUMBERS, _NUMBERS)
    kinds: list[st.SearchStrategy] = [scalar] * 12 + [special] * 4
    if depth:
        inner = _blocks(depth - 1)
        kinds += [
            st.builds(Branch, _NUMBERS, st.lists(inner, min_size=1, max_size=3).map(tuple)),
            st.builds(Loop, _NUMBERS, inner),
        ]
    statement = st.sampled_from(kinds).flatmap(lambda kind: kind)
    return st.lists(statement, min_size=least, max_size=6 if least == 0 else 60).map(tuple)


def programs() -> st.SearchStrategy[Program]:
    # Hypothesis draws short lists, so a body is several blocks on end.
    blocks = st.lists(_blocks(MAX_DEPTH, least=1), min_size=1, max_size=6)
    return st.builds(Program, blocks.map(lambda parts: sum(parts, ())), _NUMBERS)
