"""One group's way through a region: its registers go into rows, the driver runs, and groups come out."""

from __future__ import annotations

import zlib
from collections.abc import Callable

import numpy as np

from lanewise.sim.address_map import RANK_SHIFT, WINDOWS
from lanewise.sim.engine.group import Frame, Group, lane_bits
from lanewise.sim.engine.lanes import LANE, Lanes
from lanewise.sim.engine.scheduler import MAX_CALL_DEPTH
from lanewise.sim.engine.spaces import kept_bits
from lanewise.sim.engine.specials import SPECIALS
from lanewise.sim.engine.tier import Handed
from lanewise.sim.llvm.machine_code import MachineCode
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.fragments import WARPGROUP_WARPS

from .allocations import OpenAllocations
from .blocks import Block
from .context import ADDRESSES, CONTEXT_BYTES, SITES, WORD_BYTES, Called, Context as C, Reason
from .driver import CONTEXT, NOWHERE, WARP, drive
from .functions import WIDTHS, unit_of
from .region import Door, NativeRegion
from .traits import Level

LONGEST_TURN = 1 << 22  # steps between looks at Ctrl-C and the progress bar
_LINE = 64


def _aligned(size: int) -> np.ndarray:
    data = np.empty(size + _LINE, np.uint8)
    return data[-data.ctypes.data % _LINE :][:size]


class Passage:
    def __init__(self, region: NativeRegion, door: Door, group: Group, allocations: OpenAllocations) -> None:
        self.region, self.door, self.group, self.allocations = region, door, group, allocations
        self.batch, self.lanes = group.batch, Lanes(group)
        self.shape = self.lanes.shape[:2]
        count = self.shape[0] * self.shape[1]
        self.rows = _aligned(count * region.rows.end).reshape(*self.shape, -1)
        self.context = _aligned(CONTEXT_BYTES).view(np.int64)
        self.record = self.context[: len(C)].view(CONTEXT)[0]
        self.warps = np.empty(self.shape, WARP)
        self.own = np.zeros((count, WARP_SIZE), np.int64)  # the steps that each lane has taken apart from its warp
        depth = MAX_CALL_DEPTH - len(group.frame.path) if region.called else 0
        self.stack = np.empty((depth + 1, region.frame_bytes // WORD_BYTES), np.int64)
        self._fill_rows()
        self._fill_context()
        self._fill_warps()
        self.lowest = np.where(self.warps["count"], door.block.number, NOWHERE).astype(np.int32).ravel()

    def _row(self, offset: int, dtype: np.dtype) -> np.ndarray:
        return self.rows[..., offset : offset + WARP_SIZE * dtype.itemsize].view(dtype)

    def _fill_rows(self) -> None:
        for slot in self.door.takes:
            values = self.group.registers[slot]
            self._row(self.region.rows.offsets[slot], values.dtype)[...] = values
        for (key, dtype), offset in self.region.given.items():
            given = SPECIALS[key](self.lanes) if isinstance(key, str) else self.batch.machine.grid.variables[key]
            self._row(offset, dtype)[...] = given

    def _fill_context(self) -> None:
        batch, context, frame = self.batch, self.context, self.group.frame
        context[: SITES // WORD_BYTES] = 0
        context[SITES // WORD_BYTES : ADDRESSES // WORD_BYTES] = context[C.ALLOCATIONS] = self.allocations.start
        context[C.ITSELF] = context.ctypes.data
        context[C.SHARED_START], context[C.SHARED_SIZE] = batch.shared.start, batch.shared.size
        context[C.SHARED_BITS] = kept_bits(self.lanes, "shared")
        context[C.CLUSTER_SIZE] = batch.shared.size * (batch.cluster_size == 1)
        for space in ("const", "param"):
            memory = batch.region(WINDOWS[space])
            assert memory is not None
            context[C[space.upper()]], context[C[f"{space.upper()}_SIZE"]] = memory.bytes.ctypes.data, memory.size
        context[C.FRAME] = self.stack.ctypes.data
        context[C.STACK_END] = context[C.FRAME] + self.stack.nbytes
        passed = np.array(frame.passed, np.uint64).view(np.int64)
        self.stack[0, : Called.PASSED + len(passed)] = frame.base, frame.top, 0, *passed

    def _fill_warps(self) -> None:
        batch, lanes, warps = self.batch, self.lanes, self.warps
        present = lane_bits(lanes.active)[..., 0] if lanes.mask is not None else np.uint32(0xFFFFFFFF)
        living = lane_bits(batch.live[lanes.ctas])[..., 0]
        warps["present"], warps["living"] = present, living[:, lanes.warps]
        warps["gone"] = warps["steps"] = warps["most"] = 0
        warps["count"], warps["parts"][..., 0] = present != 0, warps["present"] | self.door.block.number << WARP_SIZE
        here = np.bitwise_count(warps["present"]).sum(1) == np.bitwise_count(living).sum(1)
        warps["is_whole"] = here[:, None] & (not batch.barriers.open)
        warps["rows"] = self.rows.ctypes.data + np.arange(warps.size).reshape(self.shape) * self.region.rows.end
        warps["shared"] = batch.shared.bytes.ctypes.data + lanes.take(batch.shared_rows)[..., 0]
        warps["rank"] = lanes.take(batch.ranks)[..., 0] << RANK_SHIFT
        self._place_local()

    def _place_local(self) -> None:
        batch = self.batch
        self.warps["local"] = batch.local.bytes.ctypes.data + self.lanes.take(batch.local_rows)[..., 0]
        self.context[C.LOCAL_SIZE] = batch.local.size

    def run(self, end: int, room: int, least: Level, tick: Callable[[int], None]) -> bool:
        """Says whether the lanes got as far as they could: to the block `end` or a hole, within `room` steps each."""
        context, region, table = self.context, self.region, self.region.table(least)
        turn, changed = min(2 * (int(table["cost"].max()) + 1) * self.warps.size, LONGEST_TURN), 0
        seen: set[tuple[int, ...]] = set()
        context[C.ROOM], context[C.WORK] = min(room, 1 << 62), turn
        self.allocations.refresh()
        try:
            while True:
                context[C.ALLOCATIONS_END] = self.allocations.end
                for need, width in WIDTHS.items():
                    context[C[need.name]] = region.code[width].address if width in region.code else 0
                pause = turn // 2
                stop = Reason(
                    drive(self.record, table, self.warps.ravel(), self.own, self.lowest, self.shape[1], end, pause)
                )
                if stop is not Reason.PAUSED:
                    if not self._supply(stop):
                        return stop is Reason.DONE
                    continue
                tick(0)
                # Lanes that come to the same state twice are the scheduler's to block.
                if context[C.CHANGED]:
                    changed, context[C.CHANGED], seen = 1, 0, set()
                elif (state := self._state()) in seen:
                    return False
                else:
                    seen.add(state)
                turn = min(4 * turn, LONGEST_TURN)
                context[C.WORK] = turn
        finally:
            if changed or context[C.CHANGED]:
                self.batch.machine.changed()

    def _state(self) -> tuple[int, ...]:
        index = self.context[C.WARP]
        warp, rows = self.warps.flat[index], self.rows.reshape(self.warps.size, -1)[index]
        held = rows.tobytes() + self.stack[1 : self._depth() + 1].tobytes()
        return index, self.context[C.INNER], zlib.crc32(held), *warp["parts"][: warp["count"]]

    def _depth(self) -> int:
        return int(self.context[C.FRAME] - self.stack.ctypes.data) // self.region.frame_bytes

    def _supply(self, stop: Reason) -> bool:
        """Gives the driver what it stopped for, if that can be had."""
        region, wanted = self.region, int(self.context[C.WANTED])
        if stop in WIDTHS:
            # Another thread may have compiled it meanwhile, and be running that.
            region.code.setdefault(WIDTHS[stop], MachineCode(unit_of(region, WIDTHS[stop])))
        elif stop is Reason.ROOM:
            callee = region.survey.callee(region.blocks[self.context[C.TARGET]].first)
            assert callee is not None
            self.batch.make_room(Frame(callee, wanted))
            self._place_local()
        else:
            return stop in (Reason.READ, Reason.WRITE) and self.allocations.open(wanted, stop is Reason.WRITE)
        return True

    # Afterwards

    @property
    def steps(self) -> int:
        """The most that a lane has taken."""
        return int((self.warps["steps"] + self.warps["most"]).max())

    def has_split_warpgroup(self) -> bool:
        """Whether a warp stands at a wgmma that an earlier one of its warpgroup may have gone past."""
        index = int(self.context[C.WARP])
        place, number = index % self.shape[1], self.lowest[index]
        warpgroups = self.lanes.warps // WARPGROUP_WARPS
        if not place or warpgroups[place - 1] != warpgroups[place] or number == NOWHERE:
            return False
        return any(step.effects.issues == "wgmma" for step in self.region.blocks[number].steps)

    def handed(self) -> Handed:
        if self.context[C.LAPPED]:  # the last lap that the scheduler saw is no longer the one before the next
            self.group.laps = {pc: lap for pc, lap in self.group.laps.items() if pc not in self.region.latches}
        self.group.diverged_at = self.door.block.first  # a stand-in: a run whose error tells of it is made again
        warps, steps = self.warps, self.steps
        behind = steps - warps["steps"][..., None]
        if warps["most"].any():
            behind = behind - self.own.reshape(*self.shape, -1)
        lag = self.group.lag + behind if behind.any() else self.group.lag
        copies: dict[tuple[int, np.dtype], np.ndarray] = {}

        def group_at(block: Block, bits: np.ndarray) -> Group:
            group = self._with_lanes(bits)
            group.pc, group.steps, group.lag = block.pc, group.steps + steps - block.is_tested, lag
            group.age += steps
            registers, blank = group.registers, self.batch.machine.blank[self.region.routine]
            live = self.region.live(block.pc)
            for slot in self.region.live(self.group.pc) - live:
                registers[slot] = blank[slot]
            for slot in live & self.door.writes:
                key = self.region.rows.offsets[slot], blank[slot].dtype
                if key not in copies:
                    copies[key] = self._row(*key).copy()
                registers[slot] = copies[key]
            return group

        depth = int(warps["count"].max())
        parts = np.where(np.arange(depth) < warps["count"][..., None], warps["parts"][..., :depth], -1)
        groups = [
            group_at(self.region.blocks[number], (parts * (parts >> WARP_SIZE == number)).sum(-1))
            for number in np.unique(parts >> WARP_SIZE).tolist()
            if number >= 0
        ]
        if self.context[C.INNER]:
            bits = np.zeros(self.shape, np.int64)
            bits.flat[self.context[C.WARP]] = 1 << self.context[C.LANE]
            call = self.region.blocks[self.stack[1, Called.CALL]]
            groups.append(self._into_calls(group_at(call, bits), call))
        exited = self._with_lanes(warps["gone"]) if warps["gone"].any() else None
        return Handed(groups, exited, bool(self.context[C.LAPPED]))

    def _with_lanes(self, bits: np.ndarray) -> Group:
        group, words = self.group.copy(), bits.astype(np.uint32)[..., None]
        if (words[..., 0] != self.warps["present"]).any():
            group.mask = words >> LANE & 1 == 1
        return group

    def _into_calls(self, group: Group, outermost: Block) -> Group:
        """Gives a lane that stands at a call the frames that it has on the stack."""
        region, frames, blank = self.region, self.stack[1 : self._depth() + 1], self.batch.machine.blank
        blocks = [outermost, *(region.blocks[number] for number in (*frames[1:, Called.CALL], self.context[C.INNER]))]
        for words, call, block in zip(frames, blocks, blocks[1:], strict=False):
            routine = block.first.routine
            passed = words[Called.PASSED :][: len(routine.formals)].view(np.uint64).tolist()
            group.enter(routine, tuple(passed), call.pc)
            group.pc = block.pc
            for slot in region.live(block.pc) & region.frames[routine].offsets.keys():
                word = words[region.frames[routine].offsets[slot] // WORD_BYTES :][:1]
                group.registers[slot] = word.view(blank[routine][slot].dtype)[:1].reshape(1, 1, 1).copy()
        group.steps += outermost.is_tested - blocks[-1].is_tested
        return group
