"""The tensor maps that a kernel's copies need. Each is a parameter after the kernel's own, made at launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lanewise.ptx import ir
from lanewise.ptx.launches.tensor_map import TensorMap
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.layout import Layout
from lanewise.specs.layouts.swizzle import CHUNK_BYTES
from lanewise.verify import semantics
from lanewise.verify.copies.bulk import BoxMap
from lanewise.verify.terms.evaluation import evaluate
from lanewise.verify.terms.terms import Value, parts, signed, unknown, unknowns

from .buffers import Buffer
from .codegen.builder import current
from .values.dtypes import u64
from .values.scalar import Scalar, known

_ANY = 1 << 64


class NoMap(Exception):
    """Why the host cannot make a tensor map of a buffer."""


def _argument(position: int, is_pointer: bool = False) -> Any:
    return unknown(f"{'pointer' if is_pointer else 'argument'} {position}", -_ANY, _ANY)


def _at_launch(value: Any, what: str) -> Value:
    """A number, or a run-time integer as a term in the kernel's arguments."""
    if not isinstance(known(value), Scalar):
        return known(value)
    return semantics.as_type(_low_bits(value, what), value.dtype.element)


def _low_bits(value: Scalar, what: str) -> Value:
    builder, terms = current(), {}

    def refuse(*_: object) -> Value:
        raise NoMap(f"the host makes the map, so {what} has to follow from the kernel's arguments alone")

    def read(operand: ir.Operand) -> Value:
        if operand in builder.arguments:
            return _argument(*builder.arguments[operand])
        if operand not in terms and operand in builder.definitions:
            terms.update(semantics.results(builder.definitions[operand], read, refuse) or {})
        return terms[operand] if operand in terms else refuse()

    return read(value.register)


def as_strided(view: Buffer) -> Layout | None:
    """The layout of the view's whole array as one stride for each dimension, if it is that."""
    layout = view.layout
    if not view.is_bounded:
        return layout
    if layout.swizzle or layout.offset:
        return None
    if tuple(triple.extent for triple in layout.shard) == view.whole:
        return layout
    try:
        groups = layout.grouped(view.whole)
    except InputError:
        return None
    if any(len(group) > 1 for group in groups):
        return None
    return Layout.strided(view.whole, [group[0].stride if group else 0 for group in groups])


@dataclass(frozen=True)
class MapParameter:
    """An array in global memory, in terms of the kernel's arguments, and the boxes in which it is copied."""

    name: str = field(compare=False)
    position: int  # of the argument that it lies in
    offset: Value  # from there, in bytes
    itemsize: int
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]
    is_written: bool
    boxes: BoxMap | None = None

    @classmethod
    def of(cls, view: Buffer, is_written: bool) -> MapParameter:
        name, layout = view.name, as_strided(view)
        if layout is None:
            raise NoMap(f"a map has one stride for each dimension, and {name} has the layout {view.layout}")
        if any(extent is None for extent in view.whole):
            raise NoMap(f'the length of {name} is not known; name it in the annotation, as in lw.f32["n"]')
        assert view.base is not None
        base = _low_bits(view.base, f"the start of {name}")
        pointers = {_argument(*argument): argument[0] for argument in current().arguments.values() if argument[1]}
        pointer = next((term for scale, term in parts(base)[1] if term in pointers and scale == 1), None)
        if pointer is None or pointers.keys() & unknowns(base - pointer):
            raise NoMap(f"the host makes the map, so {name} has to lie in one array of the launch")
        shape = tuple(_at_launch(extent, f"the shape of {name}") for extent in view.whole)
        strides = tuple(_at_launch(triple.stride, f"each stride of {name}") for triple in layout.shard)
        found = cls(name, pointers[pointer], signed(base - pointer, 64), view.dtype.size, shape, strides, is_written)
        rows = [extent for extent, stride in zip(shape, strides, strict=True) if stride == 1]
        if rows and isinstance(rows[-1], int) and (reason := found._ragged(rows[-1])):
            raise NoMap(reason)
        return found

    def _ragged(self, row: int) -> str | None:
        if self.is_written and row * self.itemsize % CHUNK_BYTES:
            return f"TMA writes whole pieces of 16 bytes, and the rows of {self.name} have {row * self.itemsize}"
        return None

    def register(self, boxes: BoxMap) -> ir.Register:
        """The map's address. Copies that need the same map share one."""
        builder = current()
        symbol = ir.Symbol(f"$map{len(builder.tensor_maps)}")
        symbol = builder.tensor_maps.setdefault(replace(self, boxes=boxes), symbol)
        with builder.at(builder.prologue):
            return builder.pure("cvta.param.u64", u64.holder, builder.pure("mov.u64", u64.holder, symbol))

    def stand_in(self) -> TensorMap:
        """A map with the same boxes, for a proof that has no arrays."""
        assert self.boxes is not None
        return TensorMap(np.zeros(self.boxes.box, f"u{self.itemsize}"), self.boxes.box, self.boxes.swizzle)

    def made_for(self, arguments: Sequence[Any]) -> TensorMap:
        assert self.boxes is not None
        point = {_argument(n): int(value) for n, value in enumerate(arguments) if isinstance(value, int | np.integer)}
        shape, strides = ([evaluate(row[dim], point) for dim in self.boxes.dims] for row in (self.shape, self.strides))
        array, offset = arguments[self.position], evaluate(self.offset, point)
        try:
            if reason := self._ragged(shape[-1]):
                raise InputError(reason)
            if offset:
                if not (0 <= offset < array.nbytes and array.flags.c_contiguous):
                    raise InputError(f"it starts at byte {offset}, outside its array")
                array = array.reshape(-1)[offset // array.itemsize :]
            # As integers, since a map of floats may convert them.
            dtype = f"uint{8 * self.itemsize}"
            return TensorMap(array, self.boxes.box, self.boxes.swizzle, shape=shape, strides=strides, dtype=dtype)
        except InputError as error:
            raise InputError(f"TMA cannot copy {self.name}, of shape {tuple(shape)}: {error}") from None
