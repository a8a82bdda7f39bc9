"""What one worker holds while it runs batches."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx.launches.launch import Launch

from .grid import Device

if TYPE_CHECKING:
    from .observer import Observer

# glibc hands freed memory back to the system, to be faulted in again for the next register, until it has once seen
# a block this large freed. The block is never touched.
np.empty(30 << 20, np.uint8)


class Machine:
    device: Device
    launch: Launch

    def __init__(self, device: Device, observer: Observer | None = None) -> None:
        self.device, self.observer = device, observer
        self.launch, self.program, self.kernel = device.launch, device.program, device.launch.kernel
        self.writes = 0  # how often memory has changed
        self.events = 0  # how often anything has happened that a blocked lane might be waiting for
        self.printed: list[str] = []

    def changed(self) -> None:
        self.writes += 1
        self.events += 1
