"""A batch: the CTAs that run in lockstep, with their shared, local and tensor memory and their barriers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lanewise.sim.address_map import LOCAL_START, WINDOWS, align_up, reserved_start
from lanewise.specs.architectures import RESERVED_SHARED_BYTES, WARP_SIZE
from lanewise.specs.errors import RunError

from .barriers import ClusterBarriers, CtaBarriers
from .faults import Thread
from .grid import coordinates, nearest
from .group import Frame
from .memory import Region
from .tensor_memory import TensorMemory

if TYPE_CHECKING:
    from .backlog import Backlog
    from .machine import Machine

MAX_LOCAL_BYTES = 512 << 10  # for one thread, as on a GPU
MAX_BATCH_LOCAL_BYTES = 8 << 30


def _shared_window(machine: Machine) -> tuple[int, int]:
    """The first address that a CTA may use, and how many. It gets the card's reserved bytes only if it means to."""
    arch, size = machine.program.arch, machine.grid.shared_bytes
    if machine.executable.uses_reserved_shared:
        return 0, max(arch.shared_start + size, reserved_start(arch, size) + RESERVED_SHARED_BYTES)
    if size and not machine.program.addresses.shared:  # with no variable to start from, it counts from 0
        return 0, arch.shared_start + size
    return arch.shared_start, size


class Batch:
    """Whole clusters, given by their numbers in the grid. Each cluster's CTAs lie together, in order of rank."""

    cluster_size: int
    ranks: np.ndarray  # of each CTA in its cluster
    numbers: np.ndarray  # of each CTA, counting cluster after cluster

    def __init__(self, machine: Machine, number: int, clusters: np.ndarray) -> None:
        grid, launch = machine.grid, machine.launch
        self.machine, self.number, self.clusters = machine, number, clusters
        self.cluster_size, self.warp_count = grid.cluster_size, grid.warp_count
        self.cta_count = len(clusters) * self.cluster_size
        rows = np.arange(self.cta_count).reshape(-1, 1, 1)
        self.ranks = rows % self.cluster_size
        cluster_numbers = clusters.repeat(self.cluster_size).reshape(-1, 1, 1)
        self.numbers = cluster_numbers * self.cluster_size + self.ranks
        cluster_grid = tuple(g // c for g, c in zip(launch.grid, launch.cluster, strict=True))
        outer, inner = coordinates(cluster_numbers, cluster_grid), coordinates(self.ranks, launch.cluster)
        self.cta_ids = [o * np.uint32(c) + i for o, c, i in zip(outer, launch.cluster, inner, strict=True)]
        self.live = grid.exists.repeat(self.cta_count, 0)

        start, size = _shared_window(machine)
        self.shared_stride = align_up(size, 128)
        self.shared_rows = rows * self.shared_stride
        data = np.zeros(self.cta_count * self.shared_stride, np.uint8)
        self.shared = Region("shared memory", "shared", data, start, size)
        self.local = Region("local memory", "local", np.zeros(0, np.uint8), LOCAL_START)
        self.local_rows = np.zeros((1, 1, 1), np.int64)
        self.barriers, self.cluster_barrier = CtaBarriers(self), ClusterBarriers(self)
        self.steps = 0
        self.backlog: Backlog | None = None  # under a seeded schedule
        self.has_neighbours = False  # whether each SM is to hold as many CTAs as it can
        self.cancel_cluster: Callable[[], int | None] = lambda: None  # takes one that has not started from the launch

    @cached_property
    def mbarrier_history(self) -> np.ndarray:
        """For each 8 bytes of shared memory, what a deadlock report tells about an mbarrier there."""
        return np.zeros((self.shared.bytes.size // 8, 6), np.int32)

    @cached_property
    def tensor(self) -> TensorMemory:
        grid = self.machine.grid
        return TensorMemory(
            self.cta_count, self.has_neighbours and grid.resident_ctas > grid.program.arch.multiprocessors
        )

    def region(self, window: int) -> Region | None:
        if window == WINDOWS["shared"]:
            return self.shared
        return self.local if window == WINDOWS["local"] else self.machine.grid.region(window)

    def make_room(self, frame: Frame) -> None:
        """Grows every thread's local memory to hold `frame`."""
        old = self.local
        if frame.top <= old.size:
            return
        if frame.top > MAX_LOCAL_BYTES:
            raise RunError(f"{frame.routine.function.name} needs over {MAX_LOCAL_BYTES} bytes of local memory a thread")
        size = align_up(max(frame.top, min(2 * old.size, MAX_LOCAL_BYTES)), 16)
        if self.live.size * size > MAX_BATCH_LOCAL_BYTES:
            raise RunError(f"the threads' calls take over {MAX_BATCH_LOCAL_BYTES >> 30} GiB of local memory together")
        data = np.zeros((self.live.size, size), np.uint8)
        data[:, : old.size] = old.bytes.reshape(self.live.size, old.size)
        self.local = Region(old.name, old.space, data.reshape(-1), old.start, size)
        self.local_rows = np.arange(0, self.live.size, WARP_SIZE).reshape(self.cta_count, -1, 1) * size

    def thread(self, cta: int, warp: int, lane: int) -> Thread:
        x, y, z = (int(ids.flat[min(cta, ids.size - 1)]) for ids in self.cta_ids)
        return Thread((x, y, z), int(warp), int(lane))

    def thread_at(self, index: int) -> Thread:
        cta, warp, lane = np.unravel_index(index, self.live.shape)
        return self.thread(int(cta), int(warp), int(lane))

    def name_place(self, region: Region, offset: int, frame: Frame | None = None) -> str:
        """An offset into one CTA's or thread's part of a region, as the nearest name before it plus bytes."""
        addresses = self.machine.program.addresses
        names: list[tuple[int, str]] = []
        if region.space in ("shared", "const"):
            variables = addresses.shared if region.space == "shared" else addresses.constants
            names = [(placed.address - region.start, placed.variable.name) for placed in variables]
        elif region.space == "param":
            kernel = self.machine.kernel
            names = list(zip(addresses.parameters, (p.name for p in kernel.function.parameters), strict=False))
        elif region.space == "global":
            return self.machine.grid.name_place(region, offset)
        while region.space == "local" and frame:
            names += [(frame.base + start, name) for name, start in frame.routine.offsets.items()]
            frame = frame.caller
        return nearest(names or [(0, region.name)], offset)
