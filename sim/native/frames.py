"""The innermost frame of the stack, as compiled code holds it."""

from __future__ import annotations

from collections.abc import Iterable

from lanewise.sim.llvm.code import WORD, Variable
from lanewise.sim.llvm.values import Value
from lanewise.sim.program.steps import Routine

from .context import WORD_BYTES, Called


def header_bytes(routine: Routine) -> int:
    """What comes before its registers."""
    return Called.PASSED.offset + WORD_BYTES * len(routine.formals)


class FrameWords:
    """Each word is written to the stack, where a stop finds it, but read from a variable, which is quicker."""

    def __init__(self, address: Value, size: int) -> None:
        self.code, self.size, self.address = address.code, size, Variable(address)
        self._words = {offset: Variable(self.code.value(0, WORD)) for offset in range(0, size, WORD_BYTES)}

    def get(self, offset: int) -> Value:
        return self._words[offset].get()

    def set(self, offset: int, value: Value | int) -> None:
        self._words[offset].set(value)
        self.code.store(self.address.get() + offset, self.get(offset))

    def fetch(self, offsets: Iterable[int]) -> None:
        for offset in offsets:
            self._words[offset].set(self.code.load(self.address.get() + offset))

    def move(self, frames: int) -> None:
        """The words must then be set or fetched."""
        self.address.set(self.address.get() + frames * self.size)
