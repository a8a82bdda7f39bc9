"""What Triton's encodings mean: for each bit of a register, lane, warp or offset, the coordinates that it XORs in."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.layout import Layout, Triple, flatten
from lanewise.specs.layouts.linear import MAX_BITS
from lanewise.specs.layouts.reading import Reading, Shape, by
from lanewise.specs.layouts.swizzle import CHUNK_BYTES
from lanewise.specs.types import is_power_of_two

from .tma import MAX_BOX

_AXES = {"register": "m", "lane": "laneid", "warp": "warpid", "offset": "m"}
_CLUSTER_FIELDS = ("ctaspercga", "ctasplitnum", "ctaorder", "cgalayout", "block")


@dataclass(frozen=True)
class Encoding:
    kind: str
    fields: dict[str, Any]  # by name, in lower case and without underscores

    def number(self, name: str, default: int | None = None) -> int:
        if not isinstance(value := self.fields.get(name, default), int):
            raise InputError(f"{self.kind} needs a number for {name}")
        return value

    def numbers(self, name: str, count: int | None = None) -> list[int]:
        return self._numbers(name, self.fields.get(name), count)

    def rows(self, name: str, width: int | None = None) -> list[list[int]]:
        if not isinstance(value := self.fields.get(name, []), list):
            raise InputError(f"{self.kind} needs a list of lists for {name}")
        return [self._numbers(name, row, width) for row in value]

    def _numbers(self, name: str, value: Any, count: int | None) -> list[int]:
        if not isinstance(value, list) or not all(isinstance(n, int) for n in value) or count not in (None, len(value)):
            raise InputError(f"{self.kind} needs {count or 'a list of'} numbers for {name} here, not {value}")
        return value

    def order(self, rank: int) -> list[int]:
        if sorted(order := self.numbers("order", rank)) != list(range(rank)):
            raise InputError(f"{order} is not an order of {rank} dimensions")
        return order

    @property
    def parent(self) -> Encoding:
        if not isinstance(parent := self.fields.get("parent"), Encoding):
            raise InputError(f"{self.kind} needs a parent")
        return parent

    def own_shape(self) -> Shape | None:
        """Of an encoding that lists its bases."""
        if "shape" in self.fields:
            return tuple(self.numbers("shape"))
        rows = [row for name in _AXES for row in self.rows(name)]
        return tuple(1 << max(column).bit_length() for column in zip(*rows, strict=False)) or None


class _Bases:
    """Built from the fastest bit up. `covered` is how far each dimension has been laid out."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.covered = shape, [1] * len(shape)
        self.images: dict[str, list[list[int]]] = {name: [] for name in _AXES}

    def add(self, name: str, dimension: int, count: int, broadcast: bool = False) -> None:
        """Past the end of the dimension, the elements repeat."""
        if not is_power_of_two(count) or count >> MAX_BITS:
            raise InputError(f"Triton's sizes are powers of two, and {count} is not one below 2**{MAX_BITS}")
        for _ in range(count.bit_length() - 1):
            step = 0 if broadcast else self.covered[dimension]
            self.images[name].append([step % extent * (d == dimension) for d, extent in enumerate(self.shape)])
            self.covered[dimension] += step

    def fill(self, name: str, order: Iterable[int], limits: Sequence[int] | None = None) -> None:
        for dimension in order:
            self.add(name, dimension, max((limits or self.shape)[dimension] // self.covered[dimension], 1))


def _blocked(encoding: Encoding, bases: _Bases, depth: int | None = None) -> None:
    """As an operand of a dot, each thread has the whole of dimension `depth`."""
    rank = len(bases.shape)
    order, sizes = encoding.order(rank), encoding.numbers("sizeperthread", rank)
    for dimension in order:
        bases.add("register", dimension, bases.shape[dimension] if dimension == depth else sizes[dimension])
    for name, field in (("lane", "threadsperwarp"), ("warp", "warpspercta")):
        for dimension in order:
            bases.add(name, dimension, encoding.numbers(field, rank)[dimension])
    bases.fill("register", order)


def _warps(encoding: Encoding, bases: _Bases, depth: int | None = None) -> None:
    rank, version = len(bases.shape), encoding.number("versionmajor")
    if version not in (2, 3) or (version == 3 and rank > 2):
        raise InputError("nvidia_mma is read in version 2, for mma, and in version 3 of rank 2, for wgmma")
    for dimension in range(rank)[:: -1 if version == 2 else 1]:
        bases.add("warp", dimension, encoding.numbers("warpspercta", rank)[dimension], dimension == depth)


def _matrix(bases: _Bases) -> tuple[int, int]:
    """The dimensions of the rows and of the columns."""
    if len(bases.shape) not in (2, 3):
        raise InputError(f"the tile of a dot has 2 or 3 dimensions, not {len(bases.shape)}")
    return len(bases.shape) - 2, len(bases.shape) - 1


def _mma(encoding: Encoding, bases: _Bases) -> None:
    row, column = _matrix(bases)
    instruction = encoding.numbers("instrshape", 3 if encoding.number("versionmajor") == 3 else len(bases.shape))
    bases.add("register", column, 2)
    bases.add("lane", column, 4)
    bases.add("lane", row, 8)
    bases.add("register", row, instruction[row] // 8)
    bases.add("register", column, instruction[column] // 8)
    _warps(encoding, bases)
    bases.fill("register", range(len(bases.shape))[::-1])


def _operand(encoding: Encoding, bases: _Bases) -> None:
    parent, which, (row, column) = _checked(encoding.parent), encoding.number("opidx"), _matrix(bases)
    depth, outer = (row, column) if which else (column, row)
    if which not in (0, 1) or parent.kind not in ("blocked", "nvidia_mma"):
        raise InputError("dot_op is read with opIdx 0 or 1, and a parent that is blocked or nvidia_mma")
    if parent.kind == "blocked":
        return _blocked(parent, bases, depth)
    if parent.number("versionmajor") == 2 and parent.numbers("instrshape")[-2:] != [16, 8]:
        raise InputError("the operands of an mma are read for an instrShape of 16 × 8")
    bases.add("register", depth, encoding.number("kwidth"))
    bases.add("lane", depth, 4)
    bases.add("lane", outer, 8)
    bases.add("register", outer, 1 if which else 2)
    bases.add("register", depth, 2)
    _warps(parent, bases, depth)
    bases.fill("register", (depth, outer, *range(row)))


def _slice(encoding: Encoding, bases: _Bases) -> None:
    dimension, shape = encoding.number("dim"), bases.shape
    if not 0 <= dimension <= len(shape):
        raise InputError(f"a slice of shape {by(shape)} cannot have lost dimension {dimension}")
    parent = _bases(encoding.parent, (*shape[:dimension], 1, *shape[dimension:]))
    if parent.images["offset"]:
        raise InputError("the parent of a slice is a layout of registers")
    bases.images = {
        name: [image[:dimension] + image[dimension + 1 :] for image in images if any(image) or name != "register"]
        for name, images in parent.images.items()
    }


def _listed(encoding: Encoding, bases: _Bases) -> None:
    """A dimension of 1 is what a slice has taken away."""
    own = encoding.own_shape() or bases.shape
    if len(own) != len(bases.shape) or any(extent not in (1, n) for extent, n in zip(bases.shape, own, strict=True)):
        raise InputError(f"its bases lay out {by(own)}, not {by(bases.shape)}")
    for name in _AXES:
        rows = encoding.rows(name, len(own))
        if any(c >= extent for row in rows for c, extent in zip(row, own, strict=True)):
            raise InputError(f"a basis of {name} lies outside {by(own)}")
        bases.images[name] = [[c % extent for c, extent in zip(row, bases.shape, strict=True)] for row in rows]


def _rotate(images: list[list[int]], column: int, width: int, vector: int, per_phase: int, phases: int) -> None:
    """`images` are those of the bits of a row's number. Each row XORs its phase into the number of a vector."""
    if not all(map(is_power_of_two, (vector, per_phase, phases))):
        raise InputError("vec, perPhase and maxPhase are powers of two")
    for bit, image in enumerate(images):
        image[column] ^= vector * ((1 << bit) // per_phase % phases) % width


def _swizzled(encoding: Encoding, bases: _Bases) -> None:
    column, *others = encoding.order(len(bases.shape))
    if encoding.number("hasleadingoffset", 0):
        raise InputError("hasLeadingOffset is not read; later releases of Triton print that as nvmma_shared")
    bases.fill("offset", [column])
    first = len(bases.images["offset"])
    bases.fill("offset", others[:1])
    rule = (encoding.number(name) for name in ("vec", "perphase", "maxphase"))
    _rotate(bases.images["offset"][first:], column, bases.shape[column], *rule)
    bases.fill("offset", others[1:])


def _nvmma(encoding: Encoding, bases: _Bases) -> None:
    """The boxes of a TMA copy, one after another."""
    span, bits, rank = encoding.number("swizzlingbytewidth"), encoding.number("elementbitwidth"), len(bases.shape)
    transposed = encoding.number("transposed", 0)
    if span not in (0, 32, 64, 128) or bits not in (8, 16, 32, 64):
        raise InputError("nvmma_shared has a swizzle of 0, 32, 64 or 128 bytes, and elements of 8 to 64 bits")
    if encoding.number("fp4padded", 0) or (transposed and rank > 2):
        raise InputError("nvmma_shared is not read with fp4Padded, nor transposed above rank 2")
    box, rows_first = [min(extent, MAX_BOX) for extent in bases.shape], list(range(rank))[::-1]
    if not span:
        bases.fill("offset", rows_first, box)
        return bases.fill("offset", rows_first)
    column, *others = rows_first[::-1] if transposed else rows_first
    box[column] = 8 * span // bits
    if bases.shape[column] < box[column] or math.prod(box) < 8 * box[column]:
        raise InputError(f"a swizzle of {span} bytes needs 8 rows of {box[column]} elements")
    bases.fill("offset", [column], box)
    first = len(bases.images["offset"])
    bases.fill("offset", others, box)
    _rotate(bases.images["offset"][first:], column, box[column], 8 * CHUNK_BYTES // bits, 128 // span, span // 16)
    bases.fill("offset", range(rank))


def _padded(encoding: Encoding, bases: _Bases) -> None:
    if "order" not in encoding.fields:
        return _listed(encoding, bases)
    if encoding.own_shape() not in (None, bases.shape):
        raise InputError(f"it lays out {by(encoding.own_shape() or ())}, not {by(bases.shape)}")
    bases.fill("offset", encoding.order(len(bases.shape)))


# Each kind's meaning and fields. A field that a later Triton adds could change the meaning, and so is refused.
_KINDS: dict[str, tuple[Callable[[Encoding, _Bases], None], str]] = {
    "blocked": (_blocked, "sizeperthread threadsperwarp warpspercta order"),
    "nvidia_mma": (_mma, "versionmajor versionminor warpspercta instrshape"),
    "dot_op": (_operand, "opidx parent kwidth"),
    "slice": (_slice, "dim parent"),
    "linear": (_listed, "register lane warp shape"),
    "swizzled_shared": (_swizzled, "vec perphase maxphase order"),
    "shared": (_swizzled, "vec perphase maxphase order hasleadingoffset"),
    "nvmma_shared": (_nvmma, "swizzlingbytewidth elementbitwidth transposed fp4padded rank"),
    "shared_linear": (_listed, "offset alignment shape"),
    "padded_shared": (_padded, "padding offset order shape"),
}


def _checked(encoding: Encoding) -> Encoding:
    if encoding.kind not in _KINDS:
        raise InputError(f"the encoding {encoding.kind} is not read; those that are: {', '.join(_KINDS)}")
    if strays := sorted(set(encoding.fields) - {*_KINDS[encoding.kind][1].split(), *_CLUSTER_FIELDS}):
        raise InputError(f"{encoding.kind} has no field {strays[0]} that lanewise knows")
    ctas = math.prod(encoding.numbers("ctaspercga")) if "ctaspercga" in encoding.fields else 1
    if ctas > 1 or encoding.rows("cgalayout") or encoding.rows("block"):
        raise InputError("it is spread over the CTAs of a cluster, and a layout has no axis for those")
    return encoding


def _bases(encoding: Encoding, shape: Shape) -> _Bases:
    if not all(map(is_power_of_two, shape)) or math.prod(shape) >> MAX_BITS:
        raise InputError(f"Triton's extents are powers of two, with fewer than 2**{MAX_BITS} elements, not {by(shape)}")
    bases = _Bases(shape)
    _KINDS[_checked(encoding).kind][0](encoding, bases)
    return bases


def _stages(encoding: Encoding, shape: Shape) -> Shape:
    """The leading dimensions of a buffer in shared memory that its encoding does not have: a pipeline's stages."""
    if "shared" not in encoding.kind:
        return ()
    own = encoding.numbers("order") if "order" in encoding.fields else encoding.own_shape()
    rank = encoding.number("rank", 2) if encoding.kind == "nvmma_shared" else len(own or shape)
    return shape[:-rank] if rank > 0 else ()


def layout_of(encoding: Encoding, shape: Shape) -> Reading:
    stages = _stages(encoding, shape)
    tile = shape[len(stages) :]
    images, padding = _bases(encoding, tile).images, encoding.rows("padding", 2)
    if "shared" not in encoding.kind and 1 << len(images["lane"]) != WARP_SIZE:
        raise InputError(f"a warp has {WARP_SIZE} lanes, and this has {1 << len(images['lane'])}")
    if not all(is_power_of_two(interval) for interval, _ in padding):
        raise InputError("the intervals of a padding are powers of two")

    def padded(offset: int) -> int:
        return offset + sum(offset // interval * gap for interval, gap in padding)

    layout = Layout.linear(
        math.prod(tile),
        [
            (_AXES[name], padded(1 << bit), flatten(image, tile))
            for name in _AXES
            for bit, image in enumerate(images[name])
        ],
    )
    if stages:
        if layout.xor or padding:
            raise InputError(f"stages are read only for swizzled_shared and nvmma_shared; give one stage, {by(tile)}")
        layout = replace(layout, shard=(Triple(math.prod(stages), layout.size * layout.copies), *layout.shard)).merged()
    is_hardware = encoding.kind == "nvmma_shared"
    return Reading(layout, shape, True, encoding.number("elementbitwidth") if is_hardware else None)
