"""Layouts: which thread, slot or offset holds each element of a tile.

Evaluation uses only + - * // % ^ & >> and <<, so one statement of a layout serves ints, numpy arrays, the
prover's terms and a kernel's run-time values. Extents are ints; strides and offsets may be any of those.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lanewise.specs.errors import InputError

from .expressions import evaluate, names_in
from .linear import Xor, independent
from .swizzle import CHUNK_BYTES, Swizzle
from .triples import (
    AXES,
    Triple,
    add,
    as_amount,
    as_axis,
    as_shape,
    as_triples,
    flatten,
    group_by_dimension,
    identity,
    is_number,
    merge,
    slice_dimension,
    spread,
    spread_digits,
    times,
    unflatten,
)

__all__ = ["AXES", "Layout", "Swizzle", "Triple", "flatten", "unflatten"]

MAX_TABLE = 1 << 22


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Layout:
    """A shard, a replica, an offset for each axis, and a swizzle that is applied to axis m last.

    The row-major index of an element is split into digits by the shard's extents, last fastest, and each digit
    times its stride is added to its axis. Every combination of replica digits adds another holder.

    `xor` is for what Triton's linear layouts can say and triples cannot. It comes first: from the index, with the
    holder's number in the bits above it, it makes the index that is split into digits.
    """

    shard: tuple[Triple, ...]
    replica: tuple[Triple, ...]
    offset: tuple[tuple[str, Any], ...]
    swizzle: Swizzle | None
    xor: Xor | None

    def __init__(
        self,
        shard: Iterable[Sequence[Any]],
        replica: Iterable[Sequence[Any]] = (),
        offset: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
        swizzle: Swizzle | None = None,
        xor: Xor | None = None,
    ) -> None:
        if isinstance(shard, str):
            raise InputError("Layout takes (extent, stride, axis) triples; for text, use Layout.parse")
        if not isinstance(swizzle, Swizzle | None):
            raise InputError(f"a layout's swizzle is a Swizzle, not {swizzle!r}")
        offsets = {as_axis(axis): as_amount(value) for axis, value in dict(offset).items()}
        kept = tuple((axis, offsets[axis]) for axis in AXES if not is_number(offsets.get(axis, 0), 0))
        object.__setattr__(self, "shard", as_triples(shard))
        object.__setattr__(self, "replica", as_triples(replica))
        object.__setattr__(self, "offset", kept)
        object.__setattr__(self, "swizzle", swizzle if swizzle and swizzle.bits else None)
        object.__setattr__(self, "xor", xor)
        if xor is not None:
            self._unmixing()

    def _unmixing(self) -> Xor:
        """The inverse of `xor` for holder 0."""
        xor, bits = self.xor, self.size.bit_length() - 1
        if not isinstance(xor, Xor) or self.size * self.copies != 1 << len(xor.images) or not self.is_static:
            raise InputError("a layout with an Xor has no unknowns, and an image for each bit of its index and replica")
        if any(image >> bits for image in xor.images):
            raise InputError(f"{xor} reaches past the {self.size} elements of its layout")
        return Xor(xor.images[:bits]).inverse()

    @classmethod
    def parse(cls, text: str, shape: Sequence[int] | None = None) -> Layout:
        """Read `(8,4,2):(4L,1L,1)`, or a layout as CuTe, Triton or TVM prints it. Some of those need the `shape`."""
        from .text import read

        return read(text, None if shape is None else as_shape(shape)).layout

    @classmethod
    def linear(cls, size: int, bases: Sequence[tuple[str, int, int]]) -> Layout:
        """From an (axis, stride, index) for each bit of a holder: its element is the XOR of the indices of its bits."""
        # With single bits first, a layout that triples can describe needs no Xor.
        bases = sorted(bases, key=lambda basis: (basis[2].bit_count(), basis[2]))
        chosen = independent(index for _, _, index in bases)
        if 1 << len(chosen) != size or any(index >= size for _, _, index in bases):
            raise InputError(f"its bases reach {1 << len(chosen)} elements, and not each of {size}")
        pivots, spare = [bases[i] for i in chosen], [basis for i, basis in enumerate(bases) if i not in chosen]
        swizzle = None if spare else _as_swizzle(pivots)
        if swizzle:
            image = {stride: index for _, stride, index in pivots}
            pivots = [(axis, s, index ^ image.get(swizzle(s) ^ s, 0)) for axis, s, index in pivots]
        pivots.sort(key=lambda basis: basis[2])
        mixing = Xor(tuple(index for _, _, index in pivots)).inverse()
        xor = Xor((*mixing.images, *(mixing(index) for _, _, index in spare)))
        is_plain = xor.images == (*(1 << bit for bit in range(len(pivots))), *[0] * len(spare))
        shard, replica = ([(2, stride, axis) for axis, stride, _ in reversed(part)] for part in (pivots, spare))
        return cls(shard, replica, (), swizzle, None if is_plain else xor).merged()

    @classmethod
    def strided(cls, shape: Sequence[int], strides: Sequence[Any] | None = None) -> Layout:
        """An array in memory: row-major, unless `strides` are given."""
        if strides is None:
            strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        if len(strides) != len(shape):
            raise InputError(f"shape {tuple(shape)} needs {len(shape)} strides, not {len(strides)}")
        return cls(zip(shape, strides, strict=True))

    @classmethod
    def swizzled(cls, shape: Sequence[int], mode: int, itemsize: int) -> Layout:
        """Matrices in the hardware's swizzle mode 0 to 3: column panels of 16 << mode bytes, then the XOR."""
        swizzle = Swizzle.mode(mode, itemsize)
        width = (CHUNK_BYTES << mode) // itemsize
        if len(shape) < 2 or shape[-1] % width:
            raise InputError(f"swizzle mode {mode} needs rows of a multiple of {width} elements, not {tuple(shape)}")
        *stack, rows, columns = shape
        shard = [(math.prod(stack), rows * columns), (rows, width), (columns // width, rows * width), (width, 1)]
        return cls([triple for triple in shard if triple[0] > 1], swizzle=swizzle)

    def __repr__(self) -> str:
        from .notation import print_layout

        return print_layout(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        triples = tuple((t.extent, identity(t.stride), t.axis) for t in self.shard + self.replica)
        return len(self.shard), triples, tuple((axis, identity(v)) for axis, v in self.offset), self.swizzle, self.xor

    @property
    def size(self) -> int:
        return math.prod(triple.extent for triple in self.shard)

    @property
    def copies(self) -> int:
        """How many holders each element has."""
        return math.prod(triple.extent for triple in self.replica)

    @property
    def axes(self) -> tuple[str, ...]:
        used = {triple.axis for triple in self.shard + self.replica} | {axis for axis, _ in self.offset}
        return tuple(axis for axis in AXES if axis in used)

    @property
    def has_threads(self) -> bool:
        return bool(set(self.axes) - {"m"})

    @property
    def amounts(self) -> tuple[Any, ...]:
        """Every stride and offset."""
        return (*(triple.stride for triple in self.shard + self.replica), *(value for _, value in self.offset))

    @property
    def is_static(self) -> bool:
        return all(isinstance(amount, int) for amount in self.amounts)

    @property
    def unknowns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for amount in self.amounts for name in names_in(amount)))

    def bind(self, **values: Any) -> Layout:
        """Give values to the names in symbolic strides and offsets."""
        return self.mapped(lambda amount: evaluate(amount, values))

    def mapped(self, change: Callable[[Any], Any]) -> Layout:
        """The layout with `change` applied to every stride and offset."""
        shard = [triple._replace(stride=change(triple.stride)) for triple in self.shard]
        replica = [triple._replace(stride=change(triple.stride)) for triple in self.replica]
        return Layout(shard, replica, {axis: change(value) for axis, value in self.offset}, self.swizzle, self.xor)

    def __call__(self, index: Any, copy: Any = 0) -> dict[str, Any]:
        """Where holder number `copy` of the element with this row-major index is, by axis. Axis m is always there."""
        return self.at_digits(unflatten(index, [triple.extent for triple in self.shard]), copy)

    def at_digits(self, digits: Sequence[Any], copy: Any = 0) -> dict[str, Any]:
        """The same from one digit for each triple of the shard."""
        place: dict[str, Any] = {"m": 0}
        if self.xor:
            extents = [triple.extent for triple in self.shard]
            digits = unflatten(self.xor(add(flatten(digits, extents), times(copy, self.size))), extents)
        spread_digits(place, self.shard, digits)
        return self._finish(place, copy)

    def at(self, shape: Sequence[int], coordinates: Sequence[Any], copy: Any = 0) -> dict[str, Any]:
        """The same from coordinates, dimension by dimension where the triples allow: that needs fewer divisions."""
        self._check_shape(shape)
        groups = group_by_dimension(self.shard, shape)
        if groups is None or self.xor:
            return self(flatten(coordinates, shape), copy)
        place: dict[str, Any] = dict.fromkeys(("m", *self.axes), 0)
        for group, coordinate in zip(groups, coordinates, strict=True):
            spread(place, group, coordinate)
        return self._finish(place, copy)

    def _finish(self, place: dict[str, Any], copy: Any) -> dict[str, Any]:
        spread(place, self.replica, copy)
        for axis, value in self.offset:
            place[axis] = add(place.get(axis, 0), value)
        if self.swizzle:
            place["m"] = self.swizzle(place["m"])
        return place

    def holder(self, index: Any, copy: Any = 0) -> tuple[Any, Any]:
        """(thread, m) of an element, where the thread is 32 × warp + lane."""
        place = self(index, copy)
        return self.thread_of(place), place["m"]

    @staticmethod
    def thread_of(place: Mapping[str, Any]) -> Any:
        thread: Any = 0
        for axis, value in place.items():
            thread = add(thread, times(value, AXES[axis].threads))
        return thread

    def holders(self) -> tuple[np.ndarray, np.ndarray]:
        """`holder` of everything, as two arrays of shape (size, copies)."""
        if not self.is_static or self.size * self.copies > MAX_TABLE:
            raise InputError(f"cannot list the holders of {self}: that needs numbers, and at most {MAX_TABLE} holders")
        index, copy = np.indices((self.size, self.copies), dtype=np.int64)
        if any(abs(amount) >> 32 for amount in self.amounts):  # int64 might wrap
            index, copy = index.astype(object), copy.astype(object)
        thread, m = self.holder(index, copy)
        return np.broadcast_to(thread, index.shape), np.broadcast_to(m, index.shape)

    def table(self) -> np.ndarray:
        """table[thread, m] is the index of the element held there, or -1."""
        thread, m = self.holders()
        shape = int(thread.max()) + 1, int(m.max()) + 1
        if min(thread.min(), m.min()) < 0 or math.prod(shape) > MAX_TABLE:
            raise InputError(f"{self} has holders below 0, or too far apart to list")
        table = np.full(shape, -1, dtype=np.int64)
        index = np.arange(self.size)[:, None]
        table[thread, m] = index
        if (table[thread, m] != index).any():
            raise InputError(f"{self} is not one-to-one: two elements have the same holder")
        return table

    def element(self, thread: Any, m: Any) -> Any:
        """The inverse of `holder`: the index of the element that a holder has. Meaningless for one that has none."""
        if not all(isinstance(triple.stride, int) for triple in self.shard + self.replica):
            raise InputError(f"cannot invert {self}: its strides are symbolic")
        if self.xor:
            both = Layout(self.replica + self.shard, (), self.offset, self.swizzle).element(thread, m)
            return self._unmixing()(both % self.size ^ self.xor(both - both % self.size))
        extents = [triple.extent for triple in self.shard]
        weights = [math.prod(extents[i + 1 :]) for i in range(len(extents))] + [0] * len(self.replica)
        index: Any = 0
        for in_threads, rest in ((True, thread), (False, self.swizzle(m) if self.swizzle else m)):
            scales = {name: axis.threads if in_threads else int(name == "m") for name, axis in AXES.items()}
            for axis, value in self.offset:
                rest = add(rest, times(value, -scales[axis]))
            digits = [
                (triple.stride * scales[triple.axis], triple.extent, weight)
                for triple, weight in zip(self.shard + self.replica, weights, strict=True)
                if scales[triple.axis] and triple.extent > 1 and (weight or triple.stride)
            ]
            index = add(index, self._weigh(rest, digits))
        return index

    def _weigh(self, value: Any, digits: list[tuple[int, int, int]]) -> Any:
        """Take `value` apart into (stride, extent, weight) digits, and sum each digit times its weight."""
        digits = sorted(digits, key=lambda digit: abs(digit[0]))
        value = add(value, sum((extent - 1) * -stride for stride, extent, _ in digits if stride < 0))
        reach = 0
        for stride, extent, _ in digits:
            if abs(stride) <= reach:
                raise InputError(f"cannot invert {self}: its strides overlap or interleave")
            reach += abs(stride) * (extent - 1)
        nested = all(outer[0] % (inner[0] * inner[1]) == 0 for inner, outer in itertools.pairwise(digits))
        total: Any = 0
        for stride, extent, weight in reversed(digits):
            digit = value if abs(stride) == 1 else value // abs(stride)
            if nested:
                digit = digit % extent
            else:
                value = value % abs(stride)
            total = add(total, times(digit if stride > 0 else extent - 1 - digit, weight))
        return total

    def merged(self) -> Layout:
        """The same map in the fewest triples."""
        return replace(self, shard=merge(self.shard), replica=merge(self.replica))

    def grouped(self, shape: Sequence[int]) -> tuple[tuple[Triple, ...], ...]:
        """The shard's triples, split and merged so that each dimension of `shape` has its own."""
        self._check_shape(shape)
        groups = group_by_dimension(self.shard, shape)
        if groups is None or self.xor:
            raise InputError(f"the extents of {self} do not divide into the dimensions of shape {tuple(shape)}")
        return groups

    def regrouped(self, shape: Sequence[int]) -> Layout:
        """The same map, with a boundary between triples at every boundary of `shape`."""
        return replace(self, shard=sum(self.grouped(shape), ()))

    def _check_shape(self, shape: Sequence[int]) -> None:
        if math.prod(shape) != self.size or any(extent < 1 for extent in shape):
            raise InputError(f"{self} lays out {self.size} elements, and shape {tuple(shape)} has {math.prod(shape)}")

    def permuted(self, shape: Sequence[int], order: Sequence[int]) -> Layout:
        """The layout of the view whose dimension i is dimension order[i] of `shape`."""
        if sorted(order) != list(range(len(shape))):
            raise InputError(f"{tuple(order)} is not an order of {len(shape)} dimensions")
        if self.xor:
            self._check_shape(shape)
            view = Layout.strided(shape).permuted(shape, order)
            bits = [1 << bit for bit in range(len(self.xor.images))]
            return replace(self, xor=self.xor.after(Xor(tuple(view(n)["m"] if n < self.size else n for n in bits))))
        groups = self.grouped(shape)
        return replace(self, shard=sum((groups[dimension] for dimension in order), ()))

    def sliced(
        self, shape: Sequence[int], origin: Sequence[Any], extents: Sequence[int], aligned: bool = False
    ) -> Layout:
        """The layout of a box of `extents` that starts at `origin`.

        A symbolic origin in a dimension of several triples needs `aligned`: the caller's word that the origin is a
        multiple of the extent.
        """
        if not len(shape) == len(origin) == len(extents):
            raise InputError(f"a slice of shape {tuple(shape)} needs {len(shape)} origins and extents")
        shard: list[Triple] = []
        offset = dict(self.offset)
        for group, whole, start, extent in zip(self.grouped(shape), shape, origin, extents, strict=True):
            start = as_amount(start)
            if not 1 <= extent <= whole or (isinstance(start, int) and not 0 <= start <= whole - extent):
                raise InputError(f"a slice of {extent} from {start} does not lie inside a dimension of {whole}")
            part = slice_dimension(group, start, extent, aligned)
            if part is None:
                raise InputError(f"no layout describes the slice of {extent} from {start}: it cuts across {self}")
            shard += part
            spread(offset, group, start)
        return replace(self, shard=tuple(shard), offset=tuple(offset.items()))

    def span(self, axis: str) -> int:
        """One more than the largest value on an axis, before the swizzle."""
        if not self.is_static:
            raise InputError(f"the span of {self} depends on its symbolic strides and offsets")
        steps = [(t.extent - 1) * t.stride for t in self.shard + self.replica if t.axis == axis and t.stride > 0]
        return 1 + dict(self.offset).get(axis, 0) + sum(steps)

    def tiled(self, shape: Sequence[int], outer: Layout | Sequence[int], counts: Sequence[int] | None = None) -> Layout:
        """A grid of tiles of `shape`, as one layout of shape counts × shape.

        `outer` lays out the grid, of shape `counts`, and its strides count whole tiles. Given just the counts,
        the tiles follow each other along m in row-major order.
        """
        if not isinstance(outer, Layout):
            return self.tiled(shape, Layout.strided(outer), outer)
        if counts is None or len(counts) != len(shape) or outer.swizzle:
            raise InputError(f"tiling shape {tuple(shape)} needs {len(shape)} counts, and a grid without a swizzle")

        def scaled(triples: Iterable[Triple]) -> tuple[Triple, ...]:
            return tuple(t._replace(stride=times(t.stride, self.span(t.axis))) for t in triples)

        pairs = zip(outer.grouped(counts), self.grouped(shape), strict=True)
        shard = [triple for grid, tile in pairs for triple in scaled(grid) + tile]
        offset = dict(self.offset)
        for axis, value in outer.offset:
            offset[axis] = add(offset.get(axis, 0), times(value, self.span(axis)))
        return Layout(shard, scaled(outer.replica) + self.replica, offset, self.swizzle)


def _as_swizzle(bases: Sequence[tuple[str, int, int]]) -> Swizzle | None:
    """The one swizzle, if there is one, without which each bit of an offset would be a bit of the index."""
    if sorted((axis, stride) for axis, stride, _ in bases) != [("m", 1 << bit) for bit in range(len(bases))]:
        return None
    single = {index: stride.bit_length() - 1 for _, stride, index in bases if index.bit_count() == 1}
    mixed = [(stride.bit_length() - 1, index) for _, stride, index in bases if index not in single]
    pairs = sorted((bit, single[part]) for bit, index in mixed for part in single if index & part)
    if not pairs or len(bases) > 31 or any(index.bit_count() != 2 for _, index in mixed):
        return None
    (source, target), count = pairs[0], len(mixed)
    fits = pairs == [(source + i, target + i) for i in range(count)] and abs(source - target) >= count
    return Swizzle(count, min(source, target), source - target) if fits else None
