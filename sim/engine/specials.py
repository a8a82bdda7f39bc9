"""Special registers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lanewise.sim.address_map import SHARED_GRANULE, align_up, reserved_start
from lanewise.specs.architectures import RESERVED_SHARED_BYTES

from .lanes import LANE, Lanes

Special = Callable[["Lanes"], np.ndarray]

_OWN_BIT = np.uint32(1) << LANE
_BELOW = _OWN_BIT - np.uint32(1)


def _uniform(value: Callable[[Lanes], int]) -> Special:
    return lambda lanes: np.full((1, 1, 1), value(lanes), np.uint64)


def _clock(lanes: Lanes) -> int:
    """Time moves on at each look, so that a loop which waits for it ends."""
    if not lanes.step.idle:
        lanes.machine.changed()
        lanes.machine.clock += 1000
    return lanes.machine.clock


def _along(axis: int) -> dict[str, Special]:
    def grid(lanes: Lanes) -> int:
        return lanes.machine.launch.grid[axis]

    def cluster(lanes: Lanes) -> int:
        return lanes.machine.launch.cluster[axis]

    def cta(lanes: Lanes) -> np.ndarray:
        return lanes.take(lanes.batch.cta_ids[axis])

    return {
        "%tid": lambda lanes: lanes.take(lanes.machine.grid.thread_ids[axis]),
        "%ntid": _uniform(lambda lanes: lanes.machine.launch.block[axis]),
        "%ctaid": cta,
        "%nctaid": _uniform(grid),
        "%clusterid": lambda lanes: cta(lanes) // cluster(lanes),
        "%nclusterid": _uniform(lambda lanes: grid(lanes) // cluster(lanes)),
        "%cluster_ctaid": lambda lanes: cta(lanes) % cluster(lanes),
        "%cluster_nctaid": _uniform(cluster),
    }


def _total_shared(lanes: Lanes) -> int:
    return align_up(lanes.machine.grid.shared_bytes, SHARED_GRANULE)


def _reserved(offset: int) -> Special:
    return _uniform(lambda lanes: reserved_start(lanes.machine.program.arch, lanes.machine.grid.shared_bytes) + offset)


CLOCKS: dict[str, Special] = {
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), _uniform(_clock)),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), _uniform(lambda lanes: _clock(lanes) >> 32)),
}

# These depend on where and when a CTA runs. They get a possible value, and a run that reads one says so.
UNREPEATABLE: dict[str, Special] = {
    "%warpid": lambda lanes: lanes.warps.reshape(1, -1, 1),
    "%smid": lambda lanes: lanes.take(lanes.batch.numbers) % lanes.machine.program.arch.multiprocessors,
    "%nsmid": _uniform(lambda lanes: lanes.machine.program.arch.multiprocessors),
    "%gridid": _uniform(lambda lanes: 1),
    **CLOCKS,
    **dict.fromkeys(
        (
            *(f"%pm{i}{width}" for i in range(8) for width in ("", "_64")),
            *(f"%envreg{i}" for i in (0, *range(3, 32))),
            "%current_graph_exec",
        ),
        _uniform(lambda lanes: 0),
    ),
    **{f"%reserved_smem_offset_{name}": _reserved(0) for name in ("begin", "0", "1")},
    "%reserved_smem_offset_end": _reserved(0x120),
    "%reserved_smem_offset_cap": _reserved(RESERVED_SHARED_BYTES),
}

SPECIALS: dict[str, Special] = {
    **{f"{name}.{letter}": read for axis, letter in enumerate("xyz") for name, read in _along(axis).items()},
    **{f"{name}.w": _uniform(lambda lanes: 0) for name in _along(0)},
    "%laneid": lambda lanes: LANE,
    "%lanemask_eq": lambda lanes: _OWN_BIT,
    "%lanemask_lt": lambda lanes: _BELOW,
    "%lanemask_le": lambda lanes: _BELOW | _OWN_BIT,
    "%lanemask_gt": lambda lanes: ~(_BELOW | _OWN_BIT),
    "%lanemask_ge": lambda lanes: ~_BELOW,
    "%envreg1": _uniform(lambda lanes: lanes.machine.grid.workspace >> 32),
    "%envreg2": _uniform(lambda lanes: lanes.machine.grid.workspace),
    "%nwarpid": _uniform(lambda lanes: lanes.machine.program.arch.warps_per_multiprocessor),
    "%cluster_ctarank": lambda lanes: lanes.take(lanes.batch.ranks),
    "%cluster_nctarank": _uniform(lambda lanes: lanes.batch.cluster_size),
    "%is_explicit_cluster": _uniform(lambda lanes: lanes.machine.grid.explicit_cluster),
    "%dynamic_smem_size": _uniform(lambda lanes: lanes.machine.launch.shared_bytes),
    "%total_smem_size": _uniform(_total_shared),
    "%aggr_smem_size": _uniform(
        lambda lanes: lanes.machine.grid.shared_bytes + lanes.machine.program.arch.shared_start
    ),
    **UNREPEATABLE,
}
