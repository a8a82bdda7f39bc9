"""Which products of tiles wgmma takes, and how their operands are handed to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lanewise.lang.buffers import Buffer
from lanewise.lang.codegen.builder import current
from lanewise.lang.dispatch.descriptors import DEPTH_BYTES
from lanewise.lang.thread.warpgroups import ROWS
from lanewise.lang.values.dtypes import bf16, f16, i8, tf32, u8
from lanewise.lang.values.facts import log2
from lanewise.lang.values.scalar import Scalar
from lanewise.specs.architectures import REGISTERS_PER_MULTIPROCESSOR
from lanewise.specs.banks import BANK_ROW_BYTES
from lanewise.specs.fragments import WARPGROUP_WARPS

from .spread import LANE_BITS, Spread, axis_bits
from .staging import has_hopper, in_registers
from .tiles import Affinity, Rearranged, Tile

GROUP_BITS = LANE_BITS + log2(WARPGROUP_WARPS)
_SAME_BITS = (f16, bf16, tf32, i8, u8)  # as mma; in fp8, wgmma keeps fewer
_FEWEST_COLUMNS = 16
_WARP_ROW_BITS = log2(ROWS // WARPGROUP_WARPS)
_MOST_REGISTERS, _SPARE_REGISTERS = 255, 32  # of a thread; those beside the operands are for addresses and the like


@dataclass(frozen=True)
class SharedOperand:
    """A matrix that is, or can be, in shared memory in a layout that wgmma reads."""

    tile: Tile
    source: Tile  # what is staged
    origins: list[int]  # the source's bit for each of the tile's

    @classmethod
    def of(cls, tile: Tile, summed_axis: int) -> SharedOperand | None:
        source, origins = tile, list(tile.bits)
        while isinstance(source, Rearranged) and None not in source.origins:
            source, origins = source.source, [source.origins[bit] for bit in origins]
        if isinstance(source, Rearranged) or source.affinity is Affinity.NONE:
            return None  # it is made in registers, where it is needed
        order, row_bits = source.staging()
        axes = [[origins[bit] for bit in bits] for bits in axis_bits(tile.shape)[-2:]]
        for along in (summed_axis, 1 - summed_axis)[: 1 + (tile.dtype.size == 2)]:
            if (list(order[:row_bits]), list(order[row_bits:])) == (axes[along], axes[1 - along]):
                return cls(tile, source, origins)
        return None

    def part(self, spread: Spread) -> Buffer:
        """The rows and columns that this warpgroup has in a spread. Warpgroups take the highest bits of each axis."""
        whole = self.source.staged_for_wgmma().view(self.tile.shape[-2:], self.origins)
        groups = Spread((), (None,) * GROUP_BITS + spread.threads[GROUP_BITS:])
        slices = []
        for bits in axis_bits(self.tile.shape)[-2:]:
            start = groups.coordinate(bits)
            slices.append(slice(start, start + (1 << len(set(bits) - set(groups.threads)))))
        return whole.sliced(tuple(slices))


def suits(x: Tile, y: Tile, acc: Tile, threads: Sequence[tuple[str, int] | None], x_in_registers: bool) -> bool:
    """Whether wgmma can take a product whose warps stand for these bits."""
    warps, groups = threads[: GROUP_BITS - LANE_BITS], threads[GROUP_BITS - LANE_BITS :]
    if not has_hopper() or x.dtype not in _SAME_BITS or acc.size != acc.shape[-2] * acc.shape[-1] or None in threads:
        return False
    splits = sum(bit is not None and bit[0] == "n" for bit in groups)
    # A warpgroup's columns cannot start within a swizzled row.
    fewest = BANK_ROW_BYTES // y.dtype.size if splits else _FEWEST_COLUMNS
    words = (acc.size * acc.dtype.size + x_in_registers * (x.size * x.dtype.size << splits)) // (4 * current().threads)
    return (
        [bit and bit[0] for bit in warps] == ["m", "m"]
        and acc.shape[-1] >> splits >= fewest
        and x.shape[-1] * x.dtype.size >= DEPTH_BYTES
        and words + _SPARE_REGISTERS <= min(REGISTERS_PER_MULTIPROCESSOR // current().threads, _MOST_REGISTERS)
    )


def fragment(tile: Tile, spread: Spread, values: Sequence[Scalar]) -> Buffer:
    """A copy of the warpgroup's part of a tile. Its rows are numbered as wgmma wants: by lane, by warp, by slot."""
    threads = spread.threads[:GROUP_BITS]
    rows, columns = ([bit for bit in bits if bit in (*spread.slots, *threads)] for bits in axis_bits(tile.shape)[-2:])
    warps = list(threads[LANE_BITS:])
    others = [bit for bit in rows if bit not in warps]
    order = [*columns, *others[:_WARP_ROW_BITS], *warps, *others[_WARP_ROW_BITS:]]
    own = Spread(spread.slots, threads).renamed(order.index)
    return in_registers(tile.dtype, (1 << len(rows), 1 << len(columns)), own, tile.name, values)
