"""`simulate`: plans a launch's batches, runs them, and commits what they wrote."""

from __future__ import annotations

import numpy as np

from ..ptx.launch import Launch
from ..specs.architectures import architecture
from .engine.decode import Program
from .engine.device import Device
from .engine.machine import Machine
from .engine.scheduler import Scheduler


def simulate(launch: Launch, arch: str = "sm_90", workers: int | None = None) -> None:
    key = (arch, launch.fmad)
    cache = launch.kernel.__dict__.setdefault("_programs", {})
    if key not in cache:
        cache[key] = Program(launch.kernel, architecture(arch), launch.fmad)
    device = Device(launch, cache[key])
    lanes = min(max((8 << 20) // (4 * device.program.peak_registers + 4), 4096), 1 << 17)
    n = max(lanes // (device.warp_count * 32 * device.cluster_size), 1)
    batches = enumerate(np.arange(i, min(i + n, device.cluster_count)) for i in range(0, device.cluster_count, n))
    machine = Machine(device)
    Scheduler(machine, batches, 10_000_000, lambda done: None).run()
    print(end="".join(machine.printed))
    device.commit()
