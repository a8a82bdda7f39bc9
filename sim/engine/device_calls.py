"""The functions that the CUDA driver supplies. Each gets the local addresses of its results and arguments."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx.launches.addresses import window_of

from .faults import FailedAssertion, Kind
from .memory import ABSENT
from .spaces import Pointer

if TYPE_CHECKING:
    from .lanes import Lanes

MAX_PRINTED = 1 << 16  # calls of printf whose text is kept; a GPU's buffer overflows too
_LONGEST_TEXT = 4096
_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d{0,4})(?:\.(\*|\d{0,4}))?(hh|h|ll|l|z|t|j|L)?([diuxXocspeEfFgGaA%])")


def _uniform(address: int, space: str | None = None) -> Pointer:
    return Pointer(np.full((1, 1, 1), address, np.uint64), space=space)


class _Thread:
    """One thread's view of memory."""

    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes

    def read(self, address: int, code: str, space: str | None = None) -> int:
        size = struct.calcsize(code)
        word = self.lanes.load(_uniform(address, space), np.dtype(f"u{size}"), where=self.lanes.active).max()
        return struct.unpack(code, word.tobytes())[0]

    def text(self, address: int) -> str:
        for span in self.lanes.reach(_uniform(address), 1, where=self.lanes.active):
            start = int(span.offsets.max())
            if start != ABSENT:
                size = min(_LONGEST_TEXT, span.region.bytes.size - start)
                span.region.touch(np.array([start]), size, writes=False)
                return span.region.bytes[start : start + size].tobytes().partition(b"\0")[0].decode(errors="replace")
        return ""


def _threads(lanes: Lanes) -> Iterator[_Thread]:
    for cta, warp, lane in np.argwhere(lanes.active):
        yield _Thread(lanes.thread_across(np.array([cta]), warp, lane))


def _format(thread: _Thread, template: str, cursor: int) -> tuple[str, int]:
    """The text, and how many arguments it took from the packed ones at `cursor`."""
    taken = 0

    def take(code: str) -> int:
        nonlocal cursor, taken
        size = struct.calcsize(code)
        cursor += -cursor % size + size
        taken += 1
        return thread.read(cursor - size, code)

    def convert(match: re.Match[str]) -> str:
        flags, width, precision, length, kind = match.groups()
        if kind == "%":
            return "%"
        width, precision = (str(max(min(take("i"), 9999), -9999)) if n == "*" else n for n in (width, precision))
        spec = f"%{flags}{width}" + ("" if precision is None or precision.startswith("-") else f".{precision}")
        if kind in "aA":
            digits = re.sub(r"\.?0*p", "p", float(take("d")).hex())
            return f"%{flags}{width}s" % (digits if kind == "a" else digits.upper())
        if kind in "eEfFgG":
            return f"{spec}{kind}" % take("d")
        if kind in "sp":
            pointer = take("Q")
            shown = (
                ("(null)", "(nil)")[kind == "p"]
                if not pointer
                else thread.text(pointer)
                if kind == "s"
                else hex(pointer)
            )
            return f"{spec}s" % shown
        value = take("q" if length in ("l", "ll", "z", "t", "j") else "i")
        bits = {"hh": 8, "h": 16, None: 32}.get(length, 64)
        value %= 1 << (8 if kind == "c" else bits)
        if kind in "di" and value >> bits - 1:
            value -= 1 << bits
        return (f"{spec}{kind}" % value).replace("0o", "0")

    return _CONVERSION.sub(convert, template), taken


def vprintf(lanes: Lanes, result: int, template: int, arguments: int) -> None:
    for thread in _threads(lanes):
        form = thread.text(thread.read(template, "Q", "local"))
        text, taken = _format(thread, form, thread.read(arguments, "Q", "local"))
        thread.lanes.store(_uniform(result, "local"), [np.full((1, 1, 1), taken, np.uint32)])
        if len(lanes.machine.printed) < MAX_PRINTED:
            lanes.machine.printed.append(text)


def assertfail(lanes: Lanes, message: int, file: int, line: int, function: int, size: int) -> None:
    thread = next(_threads(lanes))
    claim, path = (thread.text(thread.read(pointer, "Q", "local")) for pointer in (message, file))
    raise FailedAssertion(f"{path}:{thread.read(line, 'I', 'local')}: assertion `{claim}` failed{lanes.whereabouts()}")


def malloc(lanes: Lanes, result: int, size: int) -> None:
    for thread in _threads(lanes):
        one = thread.lanes
        caller = one.thread((0, 0, int(one.active.argmax())))
        pointer = one.machine.grid.kernel_heap.allocate(thread.read(size, "Q", "local"), caller)
        one.store(_uniform(result, "local"), [np.full((1, 1, 1), pointer, np.uint64)])
    lanes.machine.changed()


def free(lanes: Lanes, argument: int) -> None:
    grid = lanes.machine.grid
    for thread in _threads(lanes):
        if pointer := thread.read(argument, "Q", "local"):
            region = grid.allocation(window := window_of(pointer))
            why = "has been freed already" if grid.was_freed(window) else "malloc did not return"
            is_valid = region is not None and region.start == pointer and grid.kernel_heap.free(region)
            thread.lanes.fault(Kind.INVALID_OPERAND, not is_valid, f"frees {pointer:#x}, which {why}")
    lanes.machine.changed()


LIBRARY: dict[str, Callable[..., None]] = {
    "vprintf": vprintf,
    "__assertfail": assertfail,
    "malloc": malloc,
    "free": free,
}
