"""Reads a layout in any of the notations. Each other compiler's starts in a way that this project's never does."""

from __future__ import annotations

import re
from dataclasses import replace

from lanewise.specs.errors import InputError, InputTypeError

from .foreign import cute, tma, triton, tvm
from .notation import parse_own
from .reading import Reading, Shape

MAX_TEXT = 20_000
_TRANSPOSE = re.compile(r"transpose of\s+")
_CUTE_INTEGER = re.compile(r"\b_-?\d+\b")
_READERS = (triton, tvm, tma, cute)


def is_foreign(text: str) -> bool:
    return len(text) <= MAX_TEXT and (bool(_TRANSPOSE.match(text)) or any(r.recognises(text) for r in _READERS))


def read(text: str, shape: Shape | None = None) -> Reading:
    """`shape` is for the text that needs one. Whether it fits any other is the caller's concern."""
    if not isinstance(text, str):
        raise InputTypeError(f"a layout is parsed from text, not from {type(text).__name__}")
    if len(text) > MAX_TEXT:
        raise InputError(f"a layout is at most {MAX_TEXT} characters long")
    bare = text.lstrip("\ufeff").strip()
    try:
        if prefix := _TRANSPOSE.match(bare):
            return _transposed(_read(bare[prefix.end() :], shape and shape[::-1]), shape and shape[::-1])
        return _read(bare, shape)
    except (InputError, RecursionError) as error:
        shown = text if len(text) <= 200 else f"{text[:100]}...{text[-100:]}"
        kind, why = (type(error), error) if isinstance(error, InputError) else (InputError, "it nests too deeply")
        raise kind(f"cannot read the layout {shown!r}: {why}") from None


def _read(text: str, shape: Shape | None) -> Reading:
    reader = next((reader for reader in _READERS if reader.recognises(text)), None)
    reading: Reading = reader.read(text, shape) if reader else parse_own(text)
    return replace(reading, is_cute=reader is cute or bool(_CUTE_INTEGER.search(text)))


def _transposed(reading: Reading, shape: Shape | None) -> Reading:
    shape = shape or reading.shape
    if len(shape) != 2:
        raise InputError(f"a transpose is of 2 dimensions, not {len(shape)}; give a shape")
    notes = tuple(note for note in reading.notes if "transpose of" not in note)
    return replace(
        reading, layout=reading.layout.permuted(shape, (1, 0)), shape=shape[::-1], is_shaped=True, notes=notes
    )
