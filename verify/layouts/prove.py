"""Layout proofs as the user asks for them: with text, names and assumptions."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lanewise.specs.errors import InputError
from lanewise.specs.host import in_default_mode
from lanewise.specs.layouts.expressions import Expression, names_in, parse_expression
from lanewise.specs.layouts.reading import Unheld
from lanewise.verify.proof import Proof, conjunction
from lanewise.verify.terms.assumptions import Assumptions
from lanewise.verify.terms.solver import DEFAULT_TIMEOUT, check_timeout

from .prover import LayoutProver
from .reading import Described, caveats, common_shape, read_one, read_two, rewordings


def read_size(size: int | str) -> int | Expression:
    return int(size) if isinstance(size, int | np.integer) else parse_expression(size)


@in_default_mode
def prove_layout(
    layout: Described,
    *,
    shape: Sequence[int] | None = None,
    one_to_one: bool | None = None,
    within: int | str | None = None,
    covers: int | str | None = None,
    equals: Described | None = None,
    assume: str | Sequence[str] = (),
    timeout: float = DEFAULT_TIMEOUT,
) -> Proof:
    """Prove what is asked about a layout, or with nothing asked, that it is one-to-one.

    `within` and `covers` are sizes along axis m. Names in strides, offsets and sizes are unknowns, held to `assume`.
    """
    check_timeout(timeout)
    try:
        readings = [read_one(layout, shape)] if equals is None else list(read_two(layout, equals, shape))
    except Unheld as error:
        return Proof("every element has a holder", "refuted", str(error).rpartition(": ")[2])
    first, other = readings[0], None if equals is None else readings[1].layout
    named = first.shape if other is None or other.size != first.layout.size else common_shape(*readings) or first.shape
    limit, extent = (None if size is None else read_size(size) for size in (within, covers))
    used = [*first.layout.amounts, *(other.amounts if other else ()), limit, extent]
    assumptions = Assumptions([name for value in used for name in names_in(value)], assume, timeout, used=used)
    prover = LayoutProver(first.layout, named if shape is None else first.shape, assumptions, timeout)
    notes = [note for reading in readings for note in reading.notes]
    notes += caveats(*readings) if other else []
    parts = []
    if one_to_one or (one_to_one is None and all(question is None for question in (within, covers, equals))):
        parts.append(prover.one_to_one())
    if limit is not None:
        parts.append(prover.in_bounds(assumptions.term(limit)))
    if extent is not None:
        parts.append(prover.covers(assumptions.term(extent)))
    if other is not None and equals is not None:
        parts.append(prover.equals(other))
        if parts[-1].verdict == "refuted":
            notes = _misreading(layout, equals, shape, prover) or notes
    if not parts:
        raise InputError("nothing is asked about the layout")
    proof = conjunction(str(first.layout), parts, assumptions.statements)
    return replace(proof, notes=tuple(dict.fromkeys(notes)))


def _misreading(first: Described, second: Described, shape: Sequence[int] | None, prover: LayoutProver) -> list[str]:
    """A note, if two layouts that differ would be equal had one been meant in another way."""
    attempts = [(side, how, text) for side, each in ((1, second), (0, first)) for how, text in rewordings(each)]
    for side, how, text in attempts:
        with contextlib.suppress(InputError):
            one, two = read_two(first, text, shape) if side else read_two(text, second, shape)
            if replace(prover, layout=one.layout, shape=common_shape(one, two) or one.shape).equals(two.layout):
                spelled = f": {text}" if len(text) < 200 and "\n" not in text else f", with `{text[:12]}` before it"
                return [f"they are equal if the {'second' if side else 'first'} is read {how}{spelled}"]
    return []
