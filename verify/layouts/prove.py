"""Layout proofs as the user asks for them: with text, names and assumptions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.layouts.expressions import Expression, names_in, parse_expression
from lanewise.specs.layouts.layout import Layout
from lanewise.specs.layouts.notation import parse_layout
from lanewise.verify.proof import Proof, conjunction
from lanewise.verify.terms.assumptions import Assumptions
from lanewise.verify.terms.solver import DEFAULT_TIMEOUT, check_timeout

from .prover import LayoutProver


def read_layout(layout: Layout | str, shape: Sequence[int] | None = None) -> tuple[Layout, tuple[int, ...]]:
    """The layout, and the shape by which its elements are named: by default its own top-level extents."""
    if isinstance(layout, Layout):
        modes = tuple(triple.extent for triple in layout.shard)
    else:
        layout, modes = parse_layout(layout)
    if shape is None:
        return layout, modes
    if not isinstance(shape, Sequence) or not all(
        isinstance(extent, int | np.integer) and extent > 0 for extent in shape
    ):
        raise InputTypeError(f"a shape is a sequence of positive integers, not {shape!r}")
    if math.prod(shape) != layout.size:
        raise InputError(f"{layout} lays out {layout.size} elements, and shape {tuple(shape)} has {math.prod(shape)}")
    return layout, tuple(map(int, shape))


def read_size(size: int | str) -> int | Expression:
    return int(size) if isinstance(size, int | np.integer) else parse_expression(size)


def prove_layout(
    layout: Layout | str,
    *,
    shape: Sequence[int] | None = None,
    one_to_one: bool | None = None,
    within: int | str | None = None,
    covers: int | str | None = None,
    equals: Layout | str | None = None,
    assume: str | Sequence[str] = (),
    timeout: float = DEFAULT_TIMEOUT,
) -> Proof:
    """Prove what is asked about a layout, or with nothing asked, that it is one-to-one.

    `within` and `covers` are sizes along axis m. Names in strides, offsets and sizes are unknowns, held to `assume`.
    """
    check_timeout(timeout)
    layout, shape = read_layout(layout, shape)
    other = None if equals is None else read_layout(equals)[0]
    limit, extent = (None if size is None else read_size(size) for size in (within, covers))
    names = [*layout.unknowns, *(other.unknowns if other else ()), *names_in(limit), *names_in(extent)]
    assumptions = Assumptions(names, assume, timeout)
    prover = LayoutProver(layout, shape, assumptions, timeout)
    parts = []
    if one_to_one or (one_to_one is None and all(question is None for question in (within, covers, equals))):
        parts.append(prover.one_to_one())
    if limit is not None:
        parts.append(prover.in_bounds(assumptions.term(limit)))
    if extent is not None:
        parts.append(prover.covers(assumptions.term(extent)))
    if other is not None:
        parts.append(prover.equals(other))
    if not parts:
        raise InputError("nothing is asked about the layout")
    return conjunction(str(layout), parts, assumptions.statements)
