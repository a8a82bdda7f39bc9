"""What makes two launches of a kernel distinct, so that each is checked and saved."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from lanewise.ptx.launches.addresses import likely_pointers, window_address, window_of
from lanewise.ptx.launches.arrays import address, root_address
from lanewise.ptx.launches.relocation import raw_words
from lanewise.ptx.launches.tensor_map import TensorMap
from lanewise.ptx.launches.values import Argument, Struct
from lanewise.sim.device.calls import DeviceCall
from lanewise.sim.engine.faults import Fault
from lanewise.sim.engine.grid import Grid
from lanewise.specs.errors import RunError


def shape_of(call: DeviceCall) -> Hashable:
    """A kernel's launches of one shape differ only in their floats, and in what their arrays hold."""
    launch = call.given
    blocks = list(call.blocks)
    homes = [(blocks.index(block := call.device.block_of(a)), block.array().nbytes) for a in launch.buffers.values()]
    return launch.grid, launch.block, launch.shared_bytes, *map(_outline, launch.args), *homes


def outcome_of(call: DeviceCall, run: Grid, error: RunError | None) -> Hashable:
    """What the run has shown of those contents: the sizes of what it reached by stored pointers, and how it failed."""
    given = {block.address for block in call.blocks}
    reached = sorted(region.size for region in run.globals.values() if region.start not in given)
    return tuple(reached), (error.kind, error.line) if isinstance(error, Fault) else type(error).__name__


def _outline(argument: Argument) -> Hashable:
    if isinstance(argument, np.ndarray):
        return argument.shape, argument.strides, argument.itemsize, address(argument) - root_address(argument)
    if isinstance(argument, TensorMap):
        return argument.shape, argument.strides, argument.box, _outline(argument.array)
    if isinstance(argument, Struct):
        words = raw_words(argument).copy()
        pointers = likely_pointers(words)
        words[pointers] -= np.array([window_address(window_of(word)) for word in words[pointers].tolist()], np.int64)
        return *map(_outline, argument.pointers.values()), words.tobytes(), argument.data[words.nbytes :]
    return int(argument) if isinstance(argument, np.integer) else None
