"""The places in a launch that hold fixed addresses: what keeps it from being run just anywhere."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx.calls import address_taken

from .addresses import function_address, words_of
from .arrays import raw_bytes
from .memory_image import Allocation, allocations
from .values import Argument, Struct, arrays_in

if TYPE_CHECKING:
    from .launch import Launch

Range = tuple[int, int]  # an address, and the bytes from there


def raw_words(argument: Argument) -> np.ndarray:
    """The 64-bit words of an argument that is passed as plain bytes."""
    data = (
        argument.data
        if isinstance(argument, Struct)
        else argument.tobytes()
        if isinstance(argument, np.integer)
        else b""
    )
    return words_of(np.frombuffer(data, np.uint8))


def fixed_ranges(launch: Launch, memory: list[Allocation]) -> list[Range]:
    """Everything that a fixed address in the launch can point into. One past the end still points there."""
    functions = (
        [(function_address(name), 0) for name in address_taken(launch.kernel.module)] if launch.addresses else []
    )
    return [(a.address, a.data.size) for a in memory if a.address is not None] + functions


def pointing_into(words: np.ndarray, ranges: list[Range]) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the words that point into one of the ranges, and which range each points into."""
    if not ranges:
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    order = np.argsort([start for start, _ in ranges])
    starts, sizes = np.array(ranges, np.int64)[order].T
    near = np.flatnonzero((words >= starts[0]) & (words <= (starts + sizes).max()))
    which = np.searchsorted(starts, words[near], side="right") - 1
    inside = words[near] - starts[which] <= sizes[which]
    return near[inside], order[which[inside]]


def needs_addresses(launch: Launch) -> bool:
    """Whether it would do anything else with its buffers at other addresses."""
    if not launch.addresses:
        return False
    memory = allocations(launch)
    ranges = fixed_ranges(launch, memory)
    return bool(unnamed(launch, memory)) or any(
        pointing_into(words, ranges)[0].size for words in _words(launch, memory)
    )


def unnamed(launch: Launch, memory: list[Allocation]) -> list[Allocation]:
    """The allocations that no argument or variable leads straight to."""
    named = {launch.name_of(array) for argument in launch.args for _, array in arrays_in(argument)}
    named |= set(launch.variables)
    return [a for a in memory if not a.is_scratch and named.isdisjoint(view.name for view in a.views)]


def _words(launch: Launch, memory: list[Allocation]) -> Iterator[np.ndarray]:
    yield from map(raw_words, launch.args)
    yield from (words_of(allocation.data, allocation.skew) for allocation in memory)
    if launch.has_current_recording:
        yield from (words_of(raw_bytes(array).reshape(-1)) for array in (launch.recorded or {}).values())
