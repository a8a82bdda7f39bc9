"""Typed buffers in global memory, shared memory and registers, and their views."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lanewise.ptx import ir
from lanewise.ptx.launches.tensor_map import SWIZZLES
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.banks import BANK_ROW_BYTES
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.layouts.layout import Layout, unflatten

from .codegen.builder import current
from .layouts import described, rescaled, span
from .storage import VECTOR_BYTES, Storage, load, new_registers, new_shared, store, word_type, words_of
from .thread import ids
from .values.casts import adopt, as_scalar, cast, require_value
from .values.dtypes import DType, as_dtype, bool_, common_type, dtype_of, i32, is_integer, is_literal, u32
from .values.facts import Facts
from .values.scalar import Scalar, compute, known

Index = Any  # an int, or a run-time integer


@dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """A box of the elements that `layout` places. Indexing reads and writes elements, and slicing gives a view."""

    storage: Storage
    dtype: DType
    base: Scalar | None  # the address of offset 0; registers have none
    layout: Layout  # of the whole; if `whole` is not static, only its strides count
    whole: tuple[Index, ...]
    origin: tuple[Index, ...]  # by the dimensions of the whole
    shape: tuple[Index, ...]
    dims: tuple[int, ...]  # the dimension of the whole along which each of the view's runs
    steps: tuple[int, ...]

    @classmethod
    def over(
        cls, storage: Storage, dtype: DType, base: Scalar | None, shape: Sequence[Index], layout: Layout
    ) -> Buffer:
        shape, rank = tuple(shape), len(shape)
        return cls(storage, dtype, base, layout, shape, (0,) * rank, shape, tuple(range(rank)), (1,) * rank)

    def __repr__(self) -> str:
        return f"{self.name} ({self.space} {self.dtype}[{', '.join(':' if n is None else str(n) for n in self.shape)}])"

    @property
    def name(self) -> str:
        return self.storage.name

    @property
    def space(self) -> str:
        return self.storage.space

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Index:
        if any(extent is None for extent in self.shape):
            raise InputTypeError(f'the length of {self} is not known; name it in the annotation, as in lw.f32["n"]')
        return math.prod(self.shape)

    @property
    def nbytes(self) -> Index:
        return self.size * self.dtype.size

    @property
    def is_static(self) -> bool:
        return all(isinstance(extent, int) for extent in self.shape)

    @property
    def is_bounded(self) -> bool:
        return all(isinstance(extent, int) for extent in self.whole)

    @property
    def is_distributed(self) -> bool:
        """Whether its elements are spread over the registers of several threads."""
        return any(axis != "m" for axis in self.layout.axes)

    @property
    def length(self) -> Index:
        """What `len` gives in a kernel, where it may be a run-time value."""
        return self.size if self.shape[0] is None else self.shape[0]

    def __len__(self) -> int:
        return int(self.length)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        view = self.sliced(key)
        if view.shape:
            return view
        if self.space == "register":
            return self.storage.read(view._slot(), self.dtype)
        return load(self.space, view.address(), self.dtype)[0]

    def __setitem__(self, key: Any, value: Any) -> None:
        view = self.sliced(key)
        if isinstance(value, Buffer):
            raise InputTypeError(f"to copy {value} into {view}, write lw.copy(destination, source)")
        if view.shape:
            view.fill(value)
        elif self.space == "register":
            self.storage.write(view._slot(), self.convert(value))
        else:
            store(self.space, view.address(), [self.convert(value)])

    def convert(self, value: Any) -> Scalar:
        """A value to be stored here. It may widen, and a literal may round; anything else has to be asked for."""
        require_value(value)
        source = dtype_of(value)
        if is_literal(value):
            fits = self.dtype.is_float or source is bool_ or (source.is_integer and self.dtype.is_integer)
        elif source.is_integer and self.dtype.is_integer and as_scalar(value).facts.fits(self.dtype.limits):
            fits = True
        else:
            fits = source is self.dtype or widens(source, self.dtype)
        if not fits:
            raise InputTypeError(
                f"cannot store {source} in {self} without losing bits; convert it with .astype({self.name}.dtype)"
            )
        return adopt(value, self.dtype)

    def fill(self, value: Any) -> None:
        """Set every element of a view of registers; each thread sets those that it holds."""
        if self.space != "register":
            raise InputTypeError(f"only registers can be filled, and {self} is memory; assign its elements in a loop")
        value = self.convert(value)
        holders = self.holders()
        slots = set(holders[1].flat)
        if len(set(zip(holders[0].flat, holders[1].flat, strict=True))) != len(slots) * len(set(holders[0].flat)):
            raise InputError(f"{self} has different slots in different threads; fill the slots of .local instead")
        if set(holders[0].flat) != set(self.layout.holders()[0].flat):
            raise InputError(f"only some threads hold this slice of {self}; branch on them and fill .local instead")
        count = max(4 // self.dtype.size, 1)
        for index, word in enumerate(self.storage.words):
            mine = [slot for slot in range(index * count, (index + 1) * count) if slot in slots]
            if len(mine) == count > 1:
                current().emit("mov.b32", word, words_of([value] * count)[0])
            else:
                for slot in mine:
                    self.storage.write(slot, value)

    def sliced(self, key: Any) -> Buffer:
        keys = list(key) if isinstance(key, tuple) else [key]
        ellipses = [place for place, item in enumerate(keys) if item is ...]
        if len(keys) - len(ellipses) > self.ndim or len(ellipses) > 1:
            raise InputTypeError(f"{self} has {self.ndim} dimensions, and this index has {len(keys)}")
        place = ellipses[0] if ellipses else len(keys)
        keys[place : place + 1] = [slice(None)] * (self.ndim - len(keys) + len(ellipses))
        origin, kept = list(self.origin), []
        for item, extent, dim, step in zip(keys, self.shape, self.dims, self.steps, strict=True):
            if isinstance(item, slice):
                start, count, stride = self._range(item, extent)
                kept.append((count, dim, step * stride))
            else:
                start = self._position(item, extent, last=-1)
            origin[dim] = known(origin[dim] + start * step)
        shape, dims, steps = (tuple(entry[field] for entry in kept) for field in range(3))
        return replace(self, origin=tuple(origin), shape=shape, dims=dims, steps=steps)

    def _position(self, index: Any, extent: Index, last: int) -> Index:
        """A checked index. `last` is how far it may be from the extent: -1 for an element, 0 for the end of a slice."""
        index = known(index)
        if isinstance(index, Scalar) and index.dtype.is_integer:
            if self.space == "register":
                raise InputTypeError(
                    f"registers have no addresses, so an index into {self} has to be known at compile time; "
                    "loop over a constant range, or keep the data in shared memory"
                )
            position = cast(index, i32)
            if index.dtype.bits > 32 and not index.facts.fits(i32.limits):
                cut = (cast(position, index.dtype) != index).register
                current().names[cut.name] = "index_beyond_32_bits"
                current().emit("trap", guard=cut)
            position.name = position.name or index.name
            return position
        if not is_integer(index):
            raise InputTypeError(f"an index into {self} is an integer or a slice, not {index!r}")
        if isinstance(extent, int) and not -extent <= index <= extent + last:
            raise InputError(f"index {index} is out of range for a dimension of {extent} in {self}")
        if index < 0 and extent is None:
            raise InputError(f"the length of {self} is not known, so an index cannot count from its end")
        return index + extent if index < 0 else index

    def _range(self, item: slice, extent: Index) -> tuple[Index, Index, int]:
        step = 1 if item.step is None else known(item.step)
        if not is_integer(step) or step < 1:
            raise InputTypeError(f"the step of a slice is a positive compile-time integer, not {step!r}")
        start = 0 if item.start is None else self._position(item.start, extent, last=0)
        stop = extent if item.stop is None else self._position(item.stop, extent, last=0)
        count = None if stop is None else known((stop - start + step - 1) // step)
        if isinstance(count, int) and count < 1:
            raise InputError(f"this slice of {self} is empty")
        if isinstance(count, int) and isinstance(extent, int) and (count - 1) * step >= extent:
            raise InputError(f"a slice of {count} is out of range for a dimension of {extent} in {self}")
        return start, count, step

    def position(self, coordinates: Sequence[Any] = ()) -> list[Any]:
        """The coordinates in the whole of one of the view's elements: by default, of its first."""
        position = list(self.origin)
        for dim, step, coordinate in zip(self.dims, self.steps, coordinates, strict=False):
            position[dim] = position[dim] + step * coordinate
        return position

    def offset(self, coordinates: Sequence[Any] = ()) -> Any:
        position = self.position(coordinates)
        if self.is_bounded:
            return self.layout.at(self.whole, position)["m"]
        return sum(index * triple.stride for index, triple in zip(position, self.layout.shard, strict=True))

    def address(self, coordinates: Sequence[Any] = ()) -> Scalar:
        assert self.base is not None
        return self.base + cast(self.offset(coordinates), self.base.dtype) * self.dtype.size

    def _slot(self) -> int:
        if self.is_distributed:
            raise InputTypeError(
                f"the elements of {self} are spread over threads, so one thread cannot index them; "
                "use .local[slot] for its own, and .coordinates(slot) to learn which they are"
            )
        return int(self.offset())

    def holders(self) -> tuple[np.ndarray, np.ndarray]:
        """The thread and the slot that hold each element of a view of registers, as arrays of shape + (copies,)."""
        *coordinates, copy = np.indices((*self.shape, self.layout.copies))
        place = self.layout.at(self.whole, self.position(coordinates), copy)
        return np.broadcast_to(self.layout.thread_of(place), copy.shape), np.broadcast_to(place["m"], copy.shape)

    @property
    def local(self) -> Buffer:
        """This thread's own slots, as a flat buffer."""
        if self.space != "register":
            raise InputTypeError(f"only registers have .local, and {self} is memory")
        slots = self.storage.nbytes // self.dtype.size
        return Buffer.over(self.storage, self.dtype, None, (slots,), Layout.strided((slots,)))

    def coordinates(self, slot: Any) -> tuple[Index, ...]:
        """Which element of the whole this thread holds in a slot of `.local`."""
        widths = {"laneid": WARP_SIZE, "wid_in_wg": 4 * WARP_SIZE, "tid_in_wg": 4 * WARP_SIZE, "m": 1}
        threads = max(widths.get(axis, current().threads) for axis in self.layout.axes)
        return unflatten(self.layout.element(ids.thread_id() % threads, known(slot)), self.whole)

    def remote(self, rank: Any) -> Buffer:
        """The same view of the shared memory of the cluster's CTA with this rank."""
        builder, number = current(), as_scalar(rank)
        builder.arch.require("sm_90", "another CTA's shared memory")
        if self.space != "shared" or self.base is None:
            raise InputTypeError(f"only the CTA's own shared memory has .remote, and {self} is not that")
        if not number.dtype.is_integer or (number.is_constant and not 0 <= number.constant < builder.cluster_size):
            raise InputError(f"a rank is an integer below the cluster's size, {builder.cluster_size}, not {rank!r}")
        facts = Facts.of(0, (1 << 31) - 1, math.gcd(self.base.facts.divisor, BANK_ROW_BYTES))
        base = compute("mapa.shared::cluster.u32", u32, self.base, cast(number, u32), facts=facts)
        return replace(self, storage=Storage(f"{self.name}.remote", "shared::cluster", is_named=True), base=base)

    def permute(self, *order: int) -> Buffer:
        """The view whose dimension i is this one's dimension order[i]."""
        if sorted(order) != list(range(self.ndim)):
            raise InputError(f"{order} is not an order of the {self.ndim} dimensions of {self}")
        shape, dims, steps = (tuple(field[i] for i in order) for field in (self.shape, self.dims, self.steps))
        return replace(self, shape=shape, dims=dims, steps=steps)

    @property
    def T(self) -> Buffer:
        return self.permute(*reversed(range(self.ndim)))

    @property
    def is_whole(self) -> bool:
        same = all(known(a == b) is True for a, b in zip(self.shape, self.whole, strict=False))
        return same and self.dims == tuple(range(len(self.whole))) and all(known(n == 0) is True for n in self.origin)

    @property
    def is_dense(self) -> bool:
        """Whether the elements follow each other in storage, in row-major order."""
        if not self.is_bounded and self.is_whole:
            return True
        if not self.is_static or self.is_distributed:
            flat = self.steps == (1,) and not self.is_distributed and not self.layout.swizzle
            return (
                flat
                and len(self.layout.shard) == len(self.whole)
                and known(self.layout.shard[self.dims[0]].stride == 1) is True
            )
        if any(isinstance(value, Scalar) for value in (*self.origin, *self.layout.amounts)):
            first = self.offset()
            corners = [[n - 1 if i == j else 0 for j, n in enumerate(self.shape)] for i in range(self.ndim)]
            distances = [known(self.offset(corner) - first) for corner in corners]
            expected = [(n - 1) * math.prod(self.shape[i + 1 :]) for i, n in enumerate(self.shape)]
            return all(isinstance(d, int) for d in distances) and distances == expected
        offsets = np.ravel(self.offset(list(np.indices(self.shape))))
        return bool((np.diff(offsets) == 1).all())

    def view(self, shape: Any, layout: Layout | str | None = None) -> Buffer:
        """The same storage under another shape and layout (row-major by default), from this view's first element."""
        shape = tuple(map(known, shape)) if isinstance(shape, tuple | list) else (known(shape),)
        if self.space == "global" and layout is None and any(isinstance(extent, Scalar) for extent in shape):
            return global_buffer(self.storage, self.dtype, self._rebased(0)[0], shape)  # type: ignore[arg-type]
        shape, layout = described(shape, layout, self.space)
        base, start = self._rebased(span(layout) if layout.is_static else 0)
        if start:
            offsets = dict(layout.offset)
            layout = Layout(layout.shard, layout.replica, offsets | {"m": offsets.get("m", 0) + start}, layout.swizzle)
        return Buffer.over(self.storage, self.dtype, base, shape, layout)

    def _rebased(self, needed: int) -> tuple[Scalar | None, int]:
        """The address, or else the slot, where the view's storage starts, if that holds `needed` elements."""
        if self.is_bounded and self.is_whole and self.layout.is_static:
            start = dict(self.layout.offset).get("m", 0) if self.space == "register" else 0
            base, available = self.base, span(self.layout) - start
        elif self.is_dense:
            base, start = (None, int(self.offset())) if self.space == "register" else (self.address(), 0)
            available = self.size if self.is_static else needed
        else:
            raise InputError(f"the elements of {self} are not adjacent; take a view of the whole, and slice that")
        if needed > available:
            unit = "slots in each thread's registers" if self.space == "register" else "elements"
            raise InputError(f"the view needs {needed} {unit}, and {self} has too few: {available}")
        return base, start

    def reinterpret(self, dtype: Any) -> Buffer:
        """The same bytes as another type. If the size differs, the last dimension grows or shrinks."""
        dtype = as_dtype(dtype)
        old, new = self.dtype.size, dtype.size
        if old == new:
            return replace(self, dtype=dtype)
        if self.space == "register" and word_type(dtype) is not word_type(self.dtype):
            raise InputTypeError(f"{self} cannot be viewed as {dtype}: 64-bit values have registers of their own")
        if not self.is_static:
            flat = self.view(1 if self.shape == (None,) else self.size)
            length = None if self.shape == (None,) else self.size * old // new
            return global_buffer(self.storage, dtype, flat.base, (length,))  # type: ignore[arg-type]
        whole = self if self.is_whole else self.view(self.shape)
        layout = rescaled(whole.layout, whole.shape, old, new) if whole.layout.is_static else None
        if layout is None:
            raise InputError(f"{self} cannot be viewed as {dtype}: its rows are not made of whole, adjacent {dtype}s")
        shape = (*whole.shape[:-1], whole.shape[-1] * old // new)
        return Buffer.over(self.storage, dtype, whole.base, shape, layout)

    def words(self) -> list[ir.Register]:
        """The whole registers that a thread's own elements fill, in order."""
        if self.space != "register":
            raise InputTypeError(f"this needs registers, and {self} is memory; lw.copy it into lw.registers first")
        slots = self.holders()[1].ravel().tolist()
        return self.words_at(sorted(set(slots)) if self.is_distributed else slots)

    def words_at(self, slots: Sequence[int]) -> list[ir.Register]:
        count = max(4 // self.dtype.size, 1)
        firsts = slots[::count]
        if list(slots) != [first // count * count + place for first in firsts for place in range(count)]:
            raise InputError(
                f"slots {list(slots)} of {self} do not fill whole registers: the {count} elements of a 32-bit register "
                "are adjacent, low bits first"
            )
        return [self.storage.words[first // count] for first in firsts]


def widens(source: DType, target: DType) -> bool:
    try:
        return common_type(Scalar(source), Scalar(target)) is target
    except InputTypeError:
        return False


def global_buffer(storage: Storage, dtype: DType, base: Scalar, shape: Sequence[Index]) -> Buffer:
    """A row-major array, whose extents may be run-time values or, for a flat one, None."""
    strides = [known(math.prod(shape[i + 1 :])) for i in range(len(shape))]
    extents = [extent if isinstance(extent, int) else 1 for extent in shape]
    return Buffer.over(storage, dtype, base, shape, Layout.strided(extents, strides))


def shared(shape: Any, dtype: Any, layout: Layout | str | None = None, swizzle: int = 0) -> Buffer:
    """A buffer in the CTA's shared memory: row-major, in `layout`, or in the swizzle of 32, 64 or 128 bytes."""
    dtype = as_dtype(dtype)
    if swizzle not in SWIZZLES or (swizzle and layout is not None):
        raise InputError(f"give either a layout, or a swizzle of 32, 64 or 128 bytes; the swizzle here is {swizzle!r}")
    shape, layout = described(shape, layout, "shared")
    if swizzle:
        layout = Layout.swizzled(shape, SWIZZLES.index(swizzle), dtype.size)
    if not layout.is_static:
        raise InputTypeError(
            f"the size of a buffer in {layout} is not known; allocate a flat one and take a .view of it"
        )
    nbytes = span(layout) * dtype.size
    storage, base = new_shared(nbytes, BANK_ROW_BYTES if nbytes >= BANK_ROW_BYTES else VECTOR_BYTES)
    return Buffer.over(storage, dtype, base, shape, layout)


def registers(shape: Any, dtype: Any, layout: Layout | str | None = None) -> Buffer:
    """A buffer in registers: each thread's own, or with a layout that names threads, one tile spread over them."""
    dtype = as_dtype(dtype)
    shape, layout = described(shape, layout, "register")
    storage = new_registers(dtype, span(layout))
    current().advance()  # so that what its first use adds to the storage's home comes before that use
    return Buffer.over(storage, dtype, None, shape, layout)
