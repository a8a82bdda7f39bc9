"""mma and matmul of whole tiles: on the tensor cores, or for float32 by fma."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, product
from typing import Any

from lanewise.lang.codegen.builder import current
from lanewise.lang.storage import values_of, word_type, words_of
from lanewise.lang.thread.matrix import emit_mma, widest_form
from lanewise.lang.thread.warpgroups import wgmma, wgmma_wait
from lanewise.lang.values.arithmetic import fma
from lanewise.lang.values.casts import select
from lanewise.lang.values.dtypes import DType, bf16, e4m3, e5m2, f16, f32, f64, i8, i32, promote, tf32, u8
from lanewise.lang.values.facts import log2
from lanewise.lang.values.scalar import Scalar
from lanewise.specs.fragments import Fragment, Mma

from .errors import TileTypeError, TileUnsupportedFeatureError
from .shapes import zeros
from .spread import LANE_BITS, Spread, axis_bits, thread_bits
from .tiles import Affinity, Rearranged, Tile, as_tile
from .warpgroups import GROUP_BITS, SharedOperand, fragment, suits

ACCUMULATORS = {f16: (f16, f32), bf16: (f32,), f32: (f32,), f64: (f64,), tf32: (f32,)}
ACCUMULATORS |= {e4m3: (f16, f32), e5m2: (f16, f32), i8: (i32,), u8: (i32,)}
_FP8_TARGET = "sm_90"

Bit = tuple[str, int]  # bit i of the batch ("b"), the row ("m"), the column ("n") or the summed index ("k")
Left = dict[str, list[Bit]]  # by axis, the bits that one instruction does not cover


def _subsets(bits: Sequence[Bit]) -> list[list[Bit]]:
    """The bits that are set in each number that these bits can make, in rising order."""
    return [list(compress(bits, reversed(choice))) for choice in product((0, 1), repeat=len(bits))]


def _fragment_bits(fragment: Fragment, axes: str) -> tuple[list[Bit], list[Bit]]:
    """What each bit of the slot, and of the lane, stands for in one instruction's operand."""
    names = [
        (axis, i) for axis, extent in zip(axes[::-1], fragment.shape[::-1], strict=True) for i in range(log2(extent))
    ]
    slots = [names[log2(int(fragment.table[0, 1 << i]))] for i in range(log2(fragment.slots))]
    return slots, [names[log2(int(fragment.table[1 << i, 0]))] for i in range(LANE_BITS)]


@dataclass
class _Side:
    """One of the three matrices: which bits each instruction covers, which number the threads, and which are left."""

    tile: Tile
    axes: str
    inner: list[Bit]
    threads: list[Bit | None]
    outer: list[Bit]

    def __post_init__(self) -> None:
        axes = zip(f"b{self.axes}"[-self.tile.ndim :], axis_bits(self.tile.shape), strict=True)
        self.places: dict[Bit | None, int] = {(axis, i): bit for axis, bits in axes for i, bit in enumerate(bits)}
        slots = tuple(self.places[bit] for bit in (*self.inner, *self.outer) if bit in self.places)
        self.spread = Spread(slots, tuple(map(self.places.get, self.threads)))

    def slots(self, chosen: Sequence[Bit]) -> list[int]:
        """Of one instruction's elements. Rows and columns beyond a small tile repeat those inside it."""
        indices = [
            sum(1 << self.places[b] for b in (*chosen, *inner) if b in self.places) for inner in _subsets(self.inner)
        ]
        return list(map(self.spread.slot, indices))

    def operand(self, values: list[Scalar], chosen: Sequence[Bit]) -> list[Scalar]:
        """One instruction's elements, with zeros where k is beyond the tile."""

        def beyond(bit: Bit | None) -> bool:
            return bit is not None and bit[0] == "k" and bit not in self.places

        zero = Scalar(self.tile.dtype)
        if not any(map(beyond, (*self.inner, *self.threads))):
            return [values[slot] for slot in self.slots(chosen)]
        real = Spread((), tuple(0 if beyond(bit) else None for bit in self.threads)).coordinate([0]) == 0
        pairs = zip(self.slots(chosen), _subsets(self.inner), strict=True)
        return [zero if any(map(beyond, inner)) else select(real, values[slot], zero) for slot, inner in pairs]


class _Product(Tile):
    operation = "mma"

    def __init__(self, x: Tile, y: Tile, acc: Tile) -> None:
        self.form: Mma | None = None if x.dtype is f32 else widest_form(x.dtype)
        sizes = dict(
            zip("bmnk", (acc.size // (acc.shape[-2] * acc.shape[-1]), *acc.shape[-2:], x.shape[-1]), strict=True)
        )
        covered = dict(zip("mnk", self.form.mnk, strict=True)) if self.form else {}
        left = {
            axis: [(axis, i) for i in range(log2(covered.get(axis, 1)), log2(size))] for axis, size in sizes.items()
        }
        self.x, self.y, self.acc = x, y, acc
        self.shared: tuple[SharedOperand | None, SharedOperand] | None = None  # what wgmma reads, if it is used
        chained = _is_chained(x)
        threads = self._share(
            left, partial(_share_among_warps, whole_rows=chained) if self.form else _share_among_threads
        )
        spread = self.sides[2].spread
        if self.form and (right := SharedOperand.of(y, 0)):
            # From registers, wgmma takes the rows as the warps have them. From shared memory, it has its own order.
            own = None if chained or x.affinity is not Affinity.LOOSE else SharedOperand.of(x, 1)
            other = threads if chained else _share_among_warpgroups({axis: list(bits) for axis, bits in left.items()})
            if suits(x, y, acc, other, x_in_registers=own is None):
                self.shared = own, right
                if not chained:
                    self._share(left, _share_among_warpgroups)
                    spread = replace(self.sides[2].spread, twin=spread)
        if self.shared:
            self.start, self.meanwhile = current().reserve(), current().reserve()
        super().__init__(acc.shape, acc.dtype, [x, y, acc], spread, Affinity.TENSOR)
        current().spend(len(self.spread.indices) << len(self.steps))

    def _share(self, bits: Left, share: Callable[[Left], list[Bit | None]]) -> list[Bit | None]:
        """Give some of the bits to threads, and lay the three matrices out for that."""
        left = {axis: list(each) for axis, each in bits.items()}
        threads = share(left)
        self.steps, self.outer = left["k"], [*left["n"], *left["m"], *left["b"]]
        self.sides = []
        for tile, axes, role in ((self.x, "mk", "a"), (self.y, "kn", "b"), (self.acc, "mn", "c")):
            inner: list[Bit] = []
            lanes: list[Bit] = []
            if self.form:
                inner, lanes = _fragment_bits(
                    self.form.c(self.acc.dtype.element) if role == "c" else getattr(self.form, role), axes
                )
            outer = [*self.outer, *self.steps] if role == "b" and not self.form else [*self.steps, *self.outer]
            self.sides.append(_Side(tile, axes, inner, [*lanes, *threads], outer))
        return threads

    def compute(self, spread: Spread) -> list[Scalar]:
        return self._by_warpgroups(spread, *self.shared) if self.shared else self._by_warps(spread)

    def _by_warpgroups(self, spread: Spread, x: SharedOperand | None, y: SharedOperand) -> list[Scalar]:
        a, b, _ = self.sides
        with current().at(self.start):
            left = x.part(a.spread) if x else fragment(self.x, a.spread, self.x.values(a.spread, as_operand=True))
            right, total = y.part(b.spread), fragment(self, spread, self.acc.values(spread))
            wgmma(total, left, right)
        if self.meanwhile.loops:
            self.meanwhile.loops[-1].idle.append(self.meanwhile)
        wgmma_wait()
        return values_of(total.storage.words, self.dtype)

    def _by_warps(self, spread: Spread) -> list[Scalar]:
        a, b, c = self.sides
        left, right = (side.tile.values(side.spread, as_operand=True) for side in (a, b))
        result = list(c.tile.values(spread))
        cached: dict[Any, Any] = {}

        def operand(side: _Side, values: list[Scalar], chosen: list[Bit]) -> Any:
            key = side.axes, *(bit for bit in chosen if bit in side.places)
            if key not in cached:
                elements = side.operand(values, chosen)
                cached[key] = words_of(elements) if self.form else elements[0]
            return cached[key]

        for chosen in _subsets(self.outer):
            cached["c", *chosen] = c.operand(result, chosen)
        for step, chosen in product(_subsets(self.steps), _subsets(self.outer)):
            x, y = operand(a, left, step + chosen), operand(b, right, step + chosen)
            cached["c", *chosen] = self._step(x, y, cached["c", *chosen])
        for chosen in _subsets(self.outer):
            for slot, value in reversed(list(zip(c.slots(chosen), cached["c", *chosen], strict=True))):
                result[slot] = value
        return result

    def _step(self, x: Any, y: Any, total: list[Scalar]) -> list[Scalar]:
        if not self.form:
            return [fma(x, y, total[0])]
        before = words_of(total)
        after = [current().register(word_type(self.dtype)) for _ in before]
        emit_mma(self.form, (self.sides[0].tile.dtype, self.sides[1].tile.dtype, self.dtype), after, x, y, before)
        return values_of(after, self.dtype)


def _is_chained(x: Tile) -> bool:
    """Whether this looks like attention: x is the result of a product, or stays the same while a loop goes round."""
    while isinstance(x, Rearranged):
        x = x.source
    return x.affinity is Affinity.TENSOR or (x.block is not None and len(x.block.loops) < len(current().block.loops))


def _share_among_warps(left: Left, whole_rows: bool) -> list[Bit | None]:
    """Warps take the highest bits, and get squarish parts. With `whole_rows`, a row's reduction stays in one warp."""
    taken: list[Bit | None] = []
    for _ in range(thread_bits() - LANE_BITS):
        axes = [axis for axis in "bmn" if left[axis]]
        if axes[:2] == ["m", "n"] and not whole_rows and left["n"][-1][1] > left["m"][-1][1]:
            axes.reverse()
        taken.append(left[axes[0]].pop() if axes else None)
    return taken[::-1]


def _share_among_warpgroups(left: Left) -> list[Bit | None]:
    """The warps of one take 64 neighbouring rows. Warpgroups take the highest bits, and keep rows whole if they can."""
    warps = min(thread_bits(), GROUP_BITS) - LANE_BITS
    inner = [left["m"].pop(0) if left["m"] else None for _ in range(warps)]
    outer = [bits.pop() if (bits := left["m"] or left["n"]) else None for _ in range(thread_bits() - GROUP_BITS)]
    return [*inner, *outer[::-1]]


def _share_among_threads(left: Left) -> list[Bit | None]:
    """Each thread takes up to four neighbouring columns, and eight threads cover 32 of them."""
    run = max(min(2, len(left["b"] + left["m"] + left["n"]) - thread_bits()), 0)
    order = [*left["n"][run : run + 3], *left["m"], *left["n"][run + 3 :], *left["b"]][: thread_bits()]
    for bit in order:
        left[bit[0]].remove(bit)
    return [*order, *[None] * (thread_bits() - len(order))]


def _accumulators(dtype: DType) -> tuple[DType, ...]:
    if dtype not in ACCUMULATORS:
        raise TileTypeError(f"Unsupported input dtype {dtype}; products take {', '.join(map(str, ACCUMULATORS))}")
    if dtype in (e4m3, e5m2) and not current().arch.has(_FP8_TARGET):
        raise TileUnsupportedFeatureError(f"{dtype} is not supported on {current().arch}: it needs {_FP8_TARGET}")
    return ACCUMULATORS[dtype]


def _result_shape(x: Tile, y: Tile) -> tuple[int, ...]:
    if not (2 <= x.ndim <= 3 and 2 <= y.ndim <= 3):
        raise TileTypeError(f"Incompatible shapes {x.shape} and {y.shape}: the operands of mma have 2 or 3 dimensions")
    batches = {*x.shape[:-2], *y.shape[:-2]}
    if x.shape[-1] != y.shape[-2] or len(batches - {1}) > 1:
        which = "inner" if x.shape[-1] != y.shape[-2] else "batch"
        raise TileTypeError(f"Incompatible shapes {x.shape} and {y.shape}: their {which} dimensions differ")
    return (*sorted(batches)[-1:], x.shape[-2], y.shape[-1])


def mma(x: Tile, y: Tile, acc: Tile) -> Tile:
    """x @ y + acc, in acc's type. Nothing is promoted. The bits are those of lw.mma; for f32, of fma with k rising."""
    x, y, acc = as_tile(x), as_tile(y), as_tile(acc)
    if x.dtype is not y.dtype and {x.dtype, y.dtype} != {i8, u8}:
        raise TileTypeError(
            f"x and y must have the same dtype, and are {x.dtype} and {y.dtype}; convert one with .astype"
        )
    allowed = _accumulators(x.dtype)
    if acc.dtype not in allowed:
        raise TileTypeError(
            f"Unsupported acc dtype {acc.dtype}; {x.dtype} accumulates in {' or '.join(map(str, allowed))}"
        )
    if acc.shape != _result_shape(x, y):
        raise TileTypeError(f"Incompatible shapes: the product has shape {_result_shape(x, y)}, and acc {acc.shape}")
    return _Product(x, y, acc)


def matmul(x: Tile, y: Tile) -> Tile:
    """x @ y in their promoted type. A 1-D x is a row and a 1-D y a column, and that axis is then dropped."""
    x, y = as_tile(x), as_tile(y)
    dtype = promote(x.dtype, y.dtype)
    natural = _accumulators(dtype)[0]
    accumulator = f32 if dtype in (e4m3, e5m2) else natural  # in f16, the instruction itself would round twice
    left, right = (x[None, :] if x.ndim == 1 else x).astype(dtype), (y[:, None] if y.ndim == 1 else y).astype(dtype)
    *batch, rows, columns = _result_shape(left, right)
    result = mma(left, right, zeros((*batch, rows, columns), accumulator)).astype(natural).astype(dtype)
    return result.reshape((*batch, *[rows] * (x.ndim > 1), *[columns] * (y.ndim > 1)))
