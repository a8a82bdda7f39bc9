"""The objects that a program knows by a number."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from .entry import Call

_NUMBERS = itertools.count(0x1A5E_0000_0000, 16)  # where the host has no code, as a kernel's stub is a handle too


class Handled:
    when_unknown: ClassVar[str] = "InvalidResourceHandle"  # the error for a number that is none of this class's

    def __init__(self) -> None:
        self.handle = next(_NUMBERS)

    @classmethod
    def given_to(cls, call: Call, handle: int) -> Handled:
        return call.process.find(handle, cls)


class CudaContext(Handled):
    """All contexts share the one device, with its memory and streams."""

    when_unknown = "DeviceUninitialized"
