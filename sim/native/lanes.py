"""`NativeLanes`: the machine as the lowering of an instruction with effects sees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, count as counter
from typing import Any

import numpy as np

from lanewise.sim.isa.effects import Mode
from lanewise.sim.llvm import operations
from lanewise.sim.llvm.code import WORD, Code, Variable
from lanewise.sim.llvm.operations import any_of
from lanewise.sim.llvm.values import Untranslatable, Value, joined
from lanewise.sim.program.steps import Step
from lanewise.specs.architectures import WARP_SIZE

from .accesses import LANES, Reach, bits_of, field, fixed
from .context import ADDRESSES, DATA, SITE_COUNT, SITES, WIDEST_ACCESS, WORD_BYTES, Called, Context
from .frames import FrameWords


@dataclass(frozen=True)
class NativePointer:
    """An address, with its offset added. One written with a variable's name is in that variable's space."""

    value: Value
    space: str | None
    in_frame: int | None = None  # its offset in the function's own frame, if that is a constant


class NativeLanes:
    """One lane, or the lanes of one warp in `mask`.

    A lowering does whatever may stop before it writes, and writes at most once.
    """

    step: Step
    guard: Value | None = None
    may_stop = False
    observer = None

    def __init__(self, context: Value, frame: FrameWords, lane: Value | None, present: Value | None) -> None:
        """Either `lane` or `present` is given."""
        self.code: Code = context.code
        self.context, self._frame, self._entered = context, frame, present
        self.lane = self.code.value(LANES) if lane is None else lane
        self.width = self.lane.width
        self.changed = Variable(self.code.value(0, WORD))  # the bits that differed in any word written
        self._sites = (SITES + WORD_BYTES * (number % SITE_COUNT) for number in counter())

    def begin(self, read: Callable[[Any], Value]) -> None:
        """A block starts. `read` gives what its region is given."""
        self._read, self.present = read, self._entered
        self.accumulators: list[str] = []  # the names of the values that a product has left in the workspace

    def special(self, name: str) -> Value:
        return self._read((name, np.dtype(np.uint32)))

    def site(self) -> int:
        """The offset of a word at `SITES` that no other in the block has."""
        return next(self._sites)

    @property
    def mask(self) -> Value | None:
        """The lanes that execute the step. None if there is just one, and it does."""
        return _both(self.present, self.guard)

    @property
    def here(self) -> Value:
        """The mask of a warp, as a bit for each lane."""
        assert self.mask is not None
        return bits_of(self.mask)

    @property
    def living(self) -> Value:
        return field(self.context, Context.LIVING).astype(np.uint32)

    def in_frame(self, name: Called, index: int = 0) -> Value:
        return self._frame.get(name.offset + WORD_BYTES * index)

    def hand_back(self, where: Any = True) -> None:
        """Leaves the step to the numpy engine, if an active lane is in `where`. So does a fault."""
        self._stop_if(any_of(_both(self.mask, self.code.value(where))))

    def _stop_if(self, condition: Value) -> None:
        self.may_stop = True
        self.code.jump_if(condition, "stopped", likely=False)

    # Memory

    def _reach(self, address: NativePointer, mode: Mode, size: int, role: str | None = None) -> Reach:
        space = address.space or self.step.effects.access(mode, role).space or "generic"
        if size > WIDEST_ACCESS or (mode != "read" and space.startswith(("const", "param"))):
            raise Untranslatable(f"such a {mode} of {space} memory")
        return Reach(self.step.op.arch, space, mode != "read", size)

    def _host(self, reach: Reach, address: NativePointer) -> Value:
        """For one lane, or for all if they read one place."""
        context, top, lane = self.context, self.in_frame(Called.TOP), self.code.value(0, WORD)
        if not reach.is_fixed:
            self.may_stop = True
            return reach.host_address(context, context + self.site(), top, lane, address.value)
        start = address.in_frame
        if start is not None and start % reach.size == 0 and 0 <= start <= self.step.routine.frame_bytes - reach.size:
            return fixed(context, Context.LOCAL) + self.in_frame(Called.BASE) + start
        host, fits = reach.in_fixed(context, top, lane, address.value)
        self._stop_if(~fits)
        return host

    def _for_warp(self, function: Callable[..., Value], address: NativePointer, mask: Value) -> Value:
        self.code.store(self.context + ADDRESSES, address.value.spread(WARP_SIZE))
        result = function(self.context, self.context + self.site(), self.in_frame(Called.TOP), bits_of(mask))
        self._stop_if(result == 0)
        return result

    def when_any(self, mask: Value | None) -> Any:
        """What is written inside happens unless there is no lane in the mask."""
        return self.code.when(None if mask is None or mask is self.present else any_of(mask))

    def load_run(self, address: NativePointer, dtype: Any, count: int, where: Value | None = None) -> Value:
        """`count` words for each lane of the warp, lane after lane. Other lanes get anything."""
        reach, mask = self._reach(address, "read", np.dtype(dtype).itemsize * count), _both(self.mask, where)
        place = Variable(self.context + DATA)
        with self.when_any(mask):
            place.set(self._for_warp(reach.load, address, mask))
        return self.code.load(place.get(), dtype, WARP_SIZE * count)

    def load(self, address: NativePointer, dtype: Any, count: int = 1, where: Value | None = None) -> list[Value]:
        """`count` consecutive words for each lane. Other lanes get anything."""
        reach, mask = self._reach(address, "read", np.dtype(dtype).itemsize * count), _both(self.mask, where)
        if self.width > 1 and (address.value.width > 1 or reach.space in ("local", "generic")):
            run = self.load_run(address, dtype, count, where)
            return [run.pick(LANES * count + i) for i in range(count)] if count > 1 else [run]
        place = Variable(self.context + DATA)
        with self.when_any(mask):
            place.set(self._host(reach, address))
        return [self.code.load(place.get() + i * np.dtype(dtype).itemsize, dtype) for i in range(count)]

    def store_run(self, address: NativePointer, run: Value, where: Value | None = None) -> None:
        """The reverse of `load_run`."""
        reach, mask = self._reach(address, "write", run.itemsize * run.width // WARP_SIZE), _both(self.mask, where)
        with self.when_any(mask):
            self.code.store(self.context + DATA, run)
            self._for_warp(reach.store, address, mask)

    def store(self, address: NativePointer, values: Sequence[Value]) -> None:
        words = [value.view(f"u{value.itemsize}").spread(self.width) for value in values]
        if self.width > 1:
            order = np.arange(len(words) * WARP_SIZE).reshape(len(words), -1).T.ravel()
            return self.store_run(address, joined(words).pick(order))
        with self.when_any(self.mask):
            host = self._host(self._reach(address, "write", words[0].itemsize * len(words)), address)
            for i, word in enumerate(words):
                self._put(host + i * word.itemsize, word)

    def copy(self, to: NativePointer, source: NativePointer, size: int, where: Value | None) -> None:
        """With zeros for the lanes outside `where`."""
        count = size // 4
        if self.width == 1:
            words = self.load(source, np.uint32, count, where)
            return self.store(to, words if where is None else [word * where for word in words])
        run = self.load_run(source, np.uint32, count, where)
        if where is not None:
            run = operations.where(where.spread(WARP_SIZE).pick(LANES.repeat(count)), run, 0)
        self.store_run(to, run)

    def commit(self) -> None:
        """Compiled code runs under the default schedule only, in which operations take effect at issue."""

    def wait(self, pending: int, reads_only: bool = False) -> None:
        pass

    def _put(self, host: Value, word: Value) -> None:
        self.changed.set(self.changed.get() | (self.code.load(host, word.dtype) ^ word).astype(WORD))
        self.code.store(host, word)

    def update(self, address: NativePointer, change: Callable[..., Any], *operands: Sequence[Value]) -> list[Value]:
        """Lane after lane, each of a few consecutive words becomes `change(word, *its operands)`.

        Returns what each lane found. A generic address must be global.
        """
        code, dtype, size, count = self.code, operands[0][0].dtype, operands[0][0].itemsize, len(operands[0])
        reach, data = self._reach(address, "update", size * count).only_global(), self.context + DATA
        if reach.space == "local":
            raise Untranslatable("an atomic in local memory")
        # A row for each word of each operand. What is found replaces the first operand.
        rows = [[data + (i * count + word) * WARP_SIZE * size for word in range(count)] for i in range(len(operands))]

        def apply(host: Value, given: Sequence[Sequence[Value]], offset: Value | int) -> None:
            for word, own in enumerate(zip(*given, strict=True)):
                old = code.load(host + word * size, dtype)
                self._put(host + word * size, change(old, *own).view(f"u{size}"))
                code.store(rows[0][word] + offset, old)

        with self.when_any(self.mask):
            if self.mask is None or self.width == 1:
                apply(self._host(reach, address), operands, 0)
            else:
                self._for_warp(reach.locate, address, self.mask)
                for row, value in zip(chain(*rows), chain(*operands), strict=True):
                    code.store(row, value.spread(WARP_SIZE))
                with code.each_bit(self.here) as lane:
                    host, offset = code.load(self.context + ADDRESSES + WORD_BYTES * lane, WORD), size * lane
                    apply(host, [[code.load(row + offset, dtype) for row in own] for own in rows], offset)
        return [code.load(row, dtype, self.width) for row in rows[0]]


def _both(mask: Value | None, other: Value | None) -> Any:
    return mask if other is None else other if mask is None else mask & other
