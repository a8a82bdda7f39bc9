"""`Debugger.origins`: which input element each lane, each place in shared memory and each matrix operand holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.sim.engine.memory import Span
from lanewise.sim.origins.inputs import element_name
from lanewise.sim.origins.labels import labels
from lanewise.sim.origins.marks import heads, values_in
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.layout import Layout

from . import operands
from .memory import shared_places, tensor_marks
from .tiles import Tile, aligned

if TYPE_CHECKING:
    from .debugger import Debugger


class Origins:
    """Each method gives an array of text, laid out as the debugger's method of the same name lays out values.

    An item is an element of a buffer as it was before the launch, such as `A[34, 49]`; or `computed` from such
    elements, `constant` whatever they are, or `undefined`.
    """

    def __init__(self, debugger: Debugger) -> None:
        self._debugger, self._follower = debugger, debugger._session.follower

    def register(self, name: str) -> np.ndarray:
        """One item for each lane. Several elements in the register are joined by `|`, the lowest first."""
        file, slot, at = self._debugger._written(name)
        return labels(self._follower.inputs, file.marks_of(slot)[at])

    __getitem__ = register
    __iter__ = None

    def shared(
        self,
        name: str | None = None,
        type: Any = None,
        shape: int | Sequence[int] | None = None,
        layout: Layout | str | None = None,
        offset: int = 0,
    ) -> np.ndarray:
        state = self._debugger._state
        dtype, offsets = shared_places(state, name, type, shape, layout, offset)
        row = (state.first_row + self._debugger._session.rank) * state.batch.shared_stride
        marks = self._follower.read(state.batch, Span(state.batch.shared, row + offsets), dtype.itemsize)
        return labels(self._follower.inputs, marks)

    def tensor_memory(self) -> np.ndarray:
        """One item for each cell."""
        debugger = self._debugger
        return labels(self._follower.inputs, tensor_marks(debugger._state, debugger._session.rank, self._follower))

    def matrix(self, operand: str) -> np.ndarray:
        """Operand "a", "b", "c", "scale_a" or "scale_b" of the tensor-core instruction at the stop."""
        return labels(self._follower.inputs, self._marks(operand))

    def expected(self, operand: str) -> np.ndarray:
        """What "a" or "b" would hold if the two were the nearest tiles of their buffers that have the same k."""
        if not isinstance(operand, str) or operand.lower() not in ("a", "b"):
            raise InputError(f"only the operands a and b are expected to be tiles, not {operand!r}")
        found, is_b = self.matrix(operand).astype(object), operand.lower() == "b"
        tile = aligned(self._tile("a"), self._tile("b"))[is_b]
        for row, k in np.argwhere(tile.is_known).tolist() if tile else ():
            assert tile is not None
            (found.T if is_b else found)[row, k] = element_name(tile.buffer, tuple(tile.indices[row, k].tolist()))
        return found.astype(str)

    def lanes(self, operand: str) -> np.ndarray:
        """The lane whose register has each element of that operand, or -1 where none has."""
        return operands.holders(self._debugger._products(), operand)

    def _marks(self, operand: str) -> np.ndarray:
        return operands.marks(self._debugger._products(), self._follower, operand)

    def _tile(self, operand: str) -> Tile | None:
        """None unless the operand's elements are all of one buffer, which has rows and columns."""
        marks, inputs = self._marks(operand), self._follower.inputs
        if marks.ndim > 3 or self._debugger._products()[0].element(operand).bits < 8:
            return None
        first = heads(marks if operand == "a" else marks.swapaxes(0, 1))
        is_known = first > 0
        places = [inputs.locate(value) for value in values_in(first[is_known]).tolist()]
        if len({place and place[0] for place in places}) != 1 or places[0] is None or len(places[0][1]) < 2:
            return None
        indices = np.zeros((*first.shape, len(places[0][1])), np.int64)
        indices[is_known] = [place[1] for place in places if place]
        return Tile(places[0][0], inputs.launch.buffers[places[0][0]].shape, indices, is_known)
