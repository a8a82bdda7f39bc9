"""Differences that depend on ptxas's choices, where the ISA promises nothing. They are counted, and do not fail."""

from __future__ import annotations

from collections.abc import Iterator

from numpy import ndarray as Array

from .bench import Probe


def explain(probe: Probe, ours: Array, theirs: Array) -> Iterator[tuple[str, Array]]:
    """Each cause that applies to this instruction, with the lanes that it covers."""
    yield from ()
