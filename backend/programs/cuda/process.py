"""What the runtime and the driver know of one process: its handles, its threads, and whether a kernel has failed."""

from __future__ import annotations

import atexit
import ctypes
import sys
import threading
from typing import Any, TypeVar

from lanewise.backend.programs.session import Session
from lanewise.sim.check.report import Finding
from lanewise.sim.device.order import Clock, joined
from lanewise.sim.engine.faults import Kind
from lanewise.specs.architectures import architecture

from .allocations import Allocations
from .backlog import Backlog
from .handles import CudaContext, Handled
from .streams import CudaStream, Streams
from .table import ApiError, Needs, require

Made = TypeVar("Made", bound=Handled)

_LEGACY, _PER_THREAD = 1, 2  # cudaStreamLegacy and cudaStreamPerThread


class HostThread(threading.local):
    def __init__(self) -> None:
        self.last_error = 0
        self.contexts: list[CudaContext] = []
        self.configurations: list[Any] = []  # between <<<...>>> and the launch
        self.stream: CudaStream | None = None


class Process:
    def __init__(self, session: Session) -> None:
        self.session, self.device, self.lock = session, session.device, session.device.lock
        self.arch = architecture(self.device.arch)
        self.thread = HostThread()
        self.handles: dict[int, Handled] = {}
        self.primary = self.add(CudaContext())
        self.is_initialised = False
        self.memory, self.streams = Allocations(session), Streams(session)
        self.backlog = Backlog(self)
        self.settings: dict[Any, int] = {}  # flags, limits and preferences, which are only kept and given back
        self.failure: str | None = None  # a kernel's error, which stays once the host has waited for the kernel
        self._has_failed = False
        self.printed: list[str] = []
        self._said: set[str] = set()
        atexit.register(self._end)

    def _end(self) -> None:
        with self.lock:
            self.backlog.finish(None)
            if any(self.printed):
                self.say("a kernel printed, but nothing waited for it, so as on a card its text is lost")

    def add(self, made: Made) -> Made:
        self.handles[made.handle] = made
        return made

    def find(self, handle: int, kind: type[Made]) -> Made:
        if not isinstance(found := self.handles.get(handle), kind):
            raise ApiError(kind.when_unknown)
        return found

    def stream(self, handle: int, is_per_thread: bool) -> CudaStream:
        if handle == _PER_THREAD or (is_per_thread and not handle):
            self.thread.stream = self.thread.stream or self.streams.create()
            return self.thread.stream
        return self.streams.legacy if handle <= _LEGACY else self.find(handle, CudaStream)

    def begin(self, needs: Needs, is_driver: bool) -> None:
        if needs and is_driver:
            require(self.is_initialised, "InitializationError")
            require(needs < Needs.CONTEXT or self.thread.contexts, "DeviceUninitialized")
        elif needs:
            self.is_initialised = True
            if needs is Needs.CONTEXT and not self.thread.contexts:
                self.thread.contexts.append(self.primary)
        if needs is Needs.CONTEXT and self._has_failed:
            raise ApiError(str(self.failure))

    def wait(self, *clocks: Clock) -> None:
        self.backlog.finish(clock := joined(*clocks))
        self.learn(clock)

    def query(self, *clocks: Clock) -> None:
        self.backlog.retry()
        require(not self.backlog.holds(joined(*clocks)), "NotReady")
        self.wait(*clocks)

    def learn(self, clock: Clock) -> None:
        """The host knows that some work is done. Only then does it get a kernel's failure, and what kernels printed."""
        self.session.order.wait(clock)
        if self.printed:
            text, libc = "".join(self.printed).encode(), ctypes.CDLL(None)
            self.printed.clear()
            libc.fwrite(text, ctypes.c_size_t(1), ctypes.c_size_t(len(text)), ctypes.c_void_p.in_dll(libc, "stdout"))
        if self.failure:
            self._has_failed = True
            raise ApiError(self.failure)

    def wait_for_all(self) -> None:
        self.wait(*(stream.timeline.clock for stream in self.streams.all))

    def recover(self) -> None:
        """As a context ends."""
        self.backlog.finish(None)
        self.failure, self._has_failed = None, False
        self.wait_for_all()

    def find_fault(self, kind: Kind, message: str) -> None:
        self.session.follow(lambda history: [Finding(kind, message, ())])

    def say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            print(f"lanewise: {message}", file=sys.stderr, flush=True)

    def give_up(self, message: str) -> None:
        """A check that missed part of the program is incomplete."""
        if message not in self._said and self.session.leave_out(message):
            self._said.add(message)
        self.say(message)
