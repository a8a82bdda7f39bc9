"""A region as a function for one lane, or for the lanes of a warp for as long as they branch alike.

    function(context, rows, lanes, block, until) -> block

`lanes` is the lane's number, or a bit for each. It returns the block at which they stand: the first that is `until` or
later, that it has no code for, or that stops. The budget of steps ends it too, at the next latch, call or return.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from lanewise.sim.isa.effects import Control
from lanewise.sim.llvm.code import Code, Unit, Variable
from lanewise.sim.llvm.operations import any_of, where
from lanewise.sim.llvm.values import Value
from lanewise.specs.architectures import WARP_SIZE

from .accesses import bits_of, field, fixed, mask_of
from .blocks import Block
from .context import WORD_BYTES, Called, Context, Reason
from .frames import FrameWords, header_bytes
from .lanes import NativeLanes
from .region import NativeRegion, Rows
from .traits import BlockKind
from .translate import Given, Translator


def unit_of(region: NativeRegion, width: int) -> Unit:
    return Unit("region", 5, lambda *arguments: _Writer(region, width, *arguments).write())


class _Writer:
    def __init__(
        self,
        region: NativeRegion,
        width: int,
        code: Code,
        context: Value,
        rows: Value,
        who: Value,
        block: Value,
        until: Value,
    ) -> None:
        self.region, self.width, self.code, self.context = region, width, code, context
        self.rows, self.who, self.until = rows, who, until
        self.at = Variable(block)
        self.budget = Variable(field(context, Context.BUDGET))
        self.frame = FrameWords(field(context, Context.FRAME), region.frame_bytes)
        self.lanes = NativeLanes(context, self.frame, *((who, None) if width == 1 else (None, mask_of(who))))
        absent = BlockKind.WARP if width == 1 else BlockKind.CALL
        blocks = region.blocks if width == 1 else region.own
        self.blocks = {b.number: b for b in blocks if b.kind <= BlockKind.LATCH and b.kind is not absent}

    def _set(self, name: Context, value: Value | int) -> None:
        self.code.store(self.context + name.offset, value)

    def write(self) -> None:
        code = self.code
        self.frame.fetch(range(0, header_bytes(self.region.routine), WORD_BYTES))
        if self.width == 1 and self.region.called:
            with code.when(self.at.get() >= len(self.region.own)):
                self.frame.fetch(range(0, self.frame.size, WORD_BYTES))
        code.switch(self.at.get(), {number: f"b{number}" for number in self.blocks})
        code.jump("out")
        for block in self.blocks.values():
            self._block(block)
        code.label("stopped")
        with code.when(field(self.context, Context.STOPPED) == 0):
            self._set(Context.STOPPED, int(Reason.HAND_BACK))
        code.label("out")
        self._set(Context.BUDGET, self.budget.get())
        self._set(Context.FRAME, self.frame.address.get())
        self._set(Context.CHANGED, field(self.context, Context.CHANGED) | self.lanes.changed.get())
        code.end(self.at.get())

    def _go(self, block: Block) -> None:
        self.at.set(block.number)
        self.code.jump(f"b{block.number}" if block.number in self.blocks else "out")

    def _is_own(self, block: Block) -> bool:
        return block.number < len(self.region.own)

    def _rows(self, block: Block) -> Rows:
        return self.region.rows if self._is_own(block) else self.region.frames[block.first.routine]

    def _place(self, block: Block, key: int | Given) -> Value:
        size = (block.first.routine.registers[key].type.raw if isinstance(key, int) else key[1]).itemsize
        start = self.rows + self.who * size if self.width == 1 else self.rows
        return start + (self.region.rows.offsets[key] if isinstance(key, int) else self.region.given[key])

    def _fetch(self, block: Block, key: int | Given) -> Value:
        dtype = block.first.routine.registers[key].type.raw if isinstance(key, int) else key[1]
        if isinstance(key, int) and not self._is_own(block):
            return self.frame.get(self._rows(block).offsets[key]).astype(dtype)
        return self.code.load(self._place(block, key), dtype, self.width)

    def _keep(self, block: Block, slot: int, value: Value) -> None:
        if not self._is_own(block):
            return self.frame.set(self._rows(block).offsets[slot], value)
        present = self.lanes.present
        kept = value if present is None else where(present, value, self._fetch(block, slot))
        self.code.store(self._place(block, slot), kept.spread(self.width))

    def _block(self, block: Block) -> None:
        code, lanes, last = self.code, self.lanes, block.steps[-1]
        code.label(f"b{block.number}")
        self.at.set(block.number)
        budget = self.budget.get()
        if self._is_own(block):
            code.jump_if(self.until <= block.number, "out")
        if block.kind >= BlockKind.CALL or last.control is Control.RETURN:  # one of which is in every cycle
            code.jump_if(budget < block.cost, "out", likely=False)
        if not block.is_test and self.region.survey.traits(last, True).is_fatal:
            return code.jump("stopped")
        translator = Translator(lanes, partial(self._fetch, block))
        for step in () if block.is_test else block.steps:
            if step.control is Control.NONE:
                translator.execute(step)
        guard = translator.guard_of(last) if block.target else None
        if block.table:
            return self._choose(block, self._fetch(block, last.reads["index"][0]))
        if block.kind is BlockKind.CALL:
            self._push(block, translator)
        live = self.region.live_after(block)
        for slot, value in translator.written.items():
            if slot in live:
                self._keep(block, slot, value)
        self.budget.set(budget - block.cost)
        self._leave(block, guard)

    def _leave(self, block: Block, guard: Value | None) -> None:
        last = block.steps[-1]
        if block.kind is BlockKind.CALL:
            callee = self.region.survey.callee(last)
            assert callee is not None
            return self._go(self.region.called[callee][0])
        if last.control is Control.RETURN and not block.is_test:
            return self._pop(block)
        if block.kind is BlockKind.LATCH:
            self._set(Context.LAPPED, 1)
        if block.next and block.target and guard is not None:
            return self._branch(guard, block.target, block.next)
        self._go(block.successors[0])

    def _choose(self, block: Block, index: Value) -> None:
        """The lanes with the least index go on, and the others stay."""
        code, present = self.code, self.lanes.present
        is_beyond = index >= len(block.table)
        code.jump_if(any_of(is_beyond if present is None else is_beyond & present), "stopped", likely=False)
        least = index if present is None else where(present, index, len(block.table))
        while least.width > 1:
            half = least.width // 2
            least = np.minimum(least.pick(range(half)), least.pick(range(half, 2 * half)))
        labels = {number: code.fresh("t") for number in range(len(block.table))}
        code.switch(least, labels)
        for label, target in zip(labels.values(), block.table, strict=True):
            code.label(label)
            self._branch(None if present is None else index == least, target, block)

    def _branch(self, taking: Value | None, target: Block, other: Block) -> None:
        """None is all lanes."""
        code = self.code
        if taking is not None and taking.width > 1:
            taken = bits_of(taking).astype(self.who.dtype) & self.who
            with code.when((taken != 0) & (taken != self.who)):
                self._set(Context.TAKEN, taken)
                self._set(Context.TARGET, target.number)
                self.at.set(other.number)
                code.jump("out")
            taking = taken != 0
        with code.when(taking):
            self._go(target)
        self._go(other)

    def _push(self, block: Block, translator: Translator) -> None:
        code, region, step = self.code, self.region, block.first
        callee = region.survey.callee(step)
        assert callee is not None and block.next is not None
        code.jump_if(
            self.frame.address.get() + self.frame.size >= fixed(self.context, Context.STACK_END),
            "stopped",
            likely=False,
        )
        base = self.lanes.in_frame(Called.TOP) + (callee.alignment - 1) & -callee.alignment
        with code.when(base + callee.frame_bytes > fixed(self.context, Context.LOCAL_SIZE), likely=False):
            self._set(Context.STOPPED, int(Reason.ROOM))
            self._set(Context.WANTED, base)
            self._set(Context.TARGET, block.number)
            code.jump("stopped")
        words = [base, base + callee.frame_bytes, block.number, *map(translator.symbol, step.passed)]
        self.frame.move(1)
        for index, word in enumerate(words):
            self.frame.set(WORD_BYTES * index, word)
        for slot in sorted(region.live(callee.entry) & region.frames[callee].offsets.keys()):
            self.frame.set(region.frames[callee].offsets[slot], 0)

    def _pop(self, block: Block) -> None:
        code, call = self.code, self.lanes.in_frame(Called.CALL)
        self.frame.move(-1)
        calls = [b for b in self.blocks.values() if b.kind is BlockKind.CALL]
        labels = {b: code.fresh("r") for b in calls if self.region.survey.callee(b.first) is block.first.routine}
        code.switch(call, {b.number: label for b, label in labels.items()})
        for caller, label in labels.items():
            assert caller.next is not None
            code.label(label)
            self.frame.fetch(range(0, header_bytes(caller.first.routine), WORD_BYTES))
            if not self._is_own(caller):
                offsets = self._rows(caller).offsets
                self.frame.fetch(offsets[slot] for slot in sorted(self.region.live(caller.next.pc) & offsets.keys()))
            self._go(caller.next)


WIDTHS = {Reason.ONE_LANE: 1, Reason.WHOLE_WARP: WARP_SIZE}
