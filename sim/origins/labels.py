"""Marks as text, such as A[34, 49]."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy import ndarray as Array

from .follower import UNDEFINED
from .inputs import Inputs
from .marks import OPAQUE, bytes_in, codes_in, format_of, size_of, values_in

CONSTANT_LABEL, COMPUTED_LABEL, UNDEFINED_LABEL = "constant", "computed", "undefined"


def labels(inputs: Inputs, marks: Array) -> Array:
    """One for the bytes along the last axis. Several values in them are joined by `|`, the lowest first."""
    rows, row_of = np.unique(marks.reshape(-1, marks.shape[-1]).clip(0), axis=0, return_inverse=True)
    parts = zip(*(x.tolist() for x in (values_in(rows), codes_in(rows), bytes_in(rows))), strict=True)
    texts = np.array([_label(inputs, list(zip(*row, strict=True))) for row in parts], str)
    return texts[row_of.reshape(marks.shape[:-1])]


def _label(inputs: Inputs, marks: Sequence[tuple[int, int, int]]) -> str:
    parts: list[str] = []
    while marks:
        (value, code, byte), element, size = marks[0], format_of(marks[0][1]), 1
        if element is None:
            text = CONSTANT_LABEL if code != OPAQUE else UNDEFINED_LABEL if value == UNDEFINED else COMPUTED_LABEL
            parts += [text] * (parts[-1:] != [text])
        elif marks[: size_of(element)] == [(value, code, i) for i in range(size_of(element))]:
            size = size_of(element)
            parts.append(inputs.name(value))
        else:
            parts.append(f"{inputs.name(value)}.b{byte}")
        marks = marks[size:]
    return "|".join(parts)
