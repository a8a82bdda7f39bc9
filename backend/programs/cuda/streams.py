"""Streams and events. Work runs as soon as it is submitted, which is an order that every stream allows."""

from __future__ import annotations

import itertools
import threading
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lanewise.sim.device.order import Clock, Moment, Timeline, joined

from .graphs import CudaGraph, GraphNode
from .handles import Handled
from .table import ApiError, require
from .work import Work

if TYPE_CHECKING:
    from lanewise.backend.programs.session import Session

    from .entry import Call
    from .process import Process

_CAPTURES = itertools.count(1)


class CudaStream(Handled):
    def __init__(self, timeline: Timeline, flags: int, priority: int) -> None:
        super().__init__()
        self.timeline, self.flags, self.priority = timeline, flags, priority
        self.attributes: dict[int, bytes] = {}
        self.capture: Capture | None = None
        self.tail: list[GraphNode] = []  # what the next captured node will follow
        self.shown: Any = None  # the same as C arrays, which the program may still be reading

    @classmethod
    def given_to(cls, call: Call, handle: int) -> Handled:
        return call.stream(handle)


@dataclass(eq=False)
class Capture:
    graph: CudaGraph
    origin: CudaStream
    mode: str  # "Global", "ThreadLocal" or "Relaxed"
    thread: int = field(default_factory=threading.get_ident)
    number: int = field(default_factory=lambda: next(_CAPTURES))
    is_valid: bool = True

    def spoil(self, code: str) -> ApiError:
        self.is_valid = False
        return ApiError(code)


class CudaEvent(Handled):
    def __init__(self, is_timed: bool) -> None:
        super().__init__()
        self.is_timed = is_timed
        self.time = 0.0
        self.clock: Clock = {}
        self.capture: Capture | None = None  # in which it was last recorded
        self.tail: list[GraphNode] = []


@dataclass(frozen=True)
class Record(Work):
    event: CudaEvent
    kind = "EventRecord"

    def submit(self, process: Process, moment: Moment) -> Clock:
        self.event.clock, self.event.capture = moment.clock, None
        return super().submit(process, moment)

    def run(self, process: Process, moment: Moment) -> None:
        self.event.time = time.perf_counter()


@dataclass(frozen=True)
class Await(Work):
    event: CudaEvent
    kind = "WaitEvent"

    def follows(self) -> Clock:
        return self.event.clock


class _ThreadMode(threading.local):
    mode = "Global"  # as cudaThreadExchangeStreamCaptureMode sets it


class Streams:
    def __init__(self, session: Session) -> None:
        self._order = session.order
        self.legacy = CudaStream(session.order.default, 0, 0)
        self._ended = [CudaStream(Timeline(is_default=True), flags, 0) for flags in range(2)]
        self.all = [self.legacy, *self._ended]
        self.captures: list[Capture] = []
        self.modes = _ThreadMode()

    def create(self, flags: int = 0, priority: int = 0) -> CudaStream:
        self.all.append(stream := CudaStream(Timeline(), flags, priority))
        return stream

    def destroy(self, stream: CudaStream) -> None:
        """Its work goes on, so it stays in the one stream that stands for all ended ones of its kind."""
        self.all.remove(stream)
        ended = self._ended[stream.flags].timeline
        ended.clock = joined(ended.clock, stream.timeline.clock)

    def pending(self, stream: CudaStream) -> Clock:
        """All that its next operation comes after. The legacy stream and the blocking ones wait for each other."""
        if stream is self.legacy:
            for capture in self.captures:
                if any(each.capture is capture and not each.flags for each in self.all):
                    raise capture.spoil("StreamCaptureImplicit")
            others = [each.timeline.clock for each in self.all if not each.flags]
        else:
            others = [] if stream.flags else [self.legacy.timeline.clock]
        return joined(stream.timeline.clock, *others)

    def submit(self, process: Process, stream: CudaStream, work: Work) -> None:
        if capture := stream.capture:
            require(capture.is_valid, "StreamCaptureInvalidated")
            stream.tail = [process.add(capture.graph.add(work, stream.tail))]
            return
        timeline, clocks = stream.timeline, (self._order.clock, self.pending(stream), work.follows())
        moment = timeline.advance(*clocks, is_kernel=work.kind == "Kernel", is_dependent=work.is_dependent)
        timeline.clock = work.submit(process, moment)

    def record(self, process: Process, stream: CudaStream, event: CudaEvent, is_external: bool) -> None:
        """An external record or wait is a node of the graph, and not an edge."""
        if stream.capture and not is_external:
            require(stream.capture.is_valid, "StreamCaptureInvalidated")
            event.capture, event.tail = stream.capture, stream.tail
        else:
            self.submit(process, stream, Record(event))

    def await_event(self, process: Process, stream: CudaStream, event: CudaEvent, is_external: bool) -> None:
        """Waiting for a captured event draws a stream into the capture."""
        if event.capture and event.capture in self.captures and not is_external:
            if stream is self.legacy:
                raise event.capture.spoil("StreamCaptureImplicit")
            if stream.capture and stream.capture is not event.capture:
                raise stream.capture.spoil("StreamCaptureMerge")
            stream.capture, stream.tail = event.capture, list(dict.fromkeys((*stream.tail, *event.tail)))
        elif is_external or not stream.capture:
            self.submit(process, stream, Await(event))
        elif event.clock:
            raise stream.capture.spoil("StreamCaptureIsolation")

    def begin_capture(self, stream: CudaStream, graph: CudaGraph, mode: str, tail: list[GraphNode]) -> None:
        require(stream is not self.legacy, "StreamCaptureUnsupported")
        require(not stream.capture, "IllegalState")
        stream.capture, stream.tail = Capture(graph, stream, mode), tail
        self.captures.append(stream.capture)

    def end_capture(self, stream: CudaStream) -> CudaGraph:
        if not (capture := stream.capture):
            raise ApiError("IllegalState")
        if capture.origin is not stream:
            raise capture.spoil("StreamCaptureUnmatched")
        require(capture.mode == "Relaxed" or capture.thread == threading.get_ident(), "StreamCaptureWrongThread")
        members = [each for each in self.all if each.capture is capture]
        before = capture.graph.ancestors(stream.tail)
        is_joined = all(node in before for each in members for node in each.tail)
        for each in members:
            each.capture, each.tail = None, []
        self.captures.remove(capture)
        require(capture.is_valid, "StreamCaptureInvalidated")
        require(is_joined, "StreamCaptureUnjoined")
        return capture.graph

    def forbid_in_capture(self, always: bool = False) -> None:
        """For a call that acts at once, and so would be missing from the graph."""
        mode = self.modes.mode
        for capture in self.captures:
            is_own = capture.thread == threading.get_ident() and "Relaxed" not in (capture.mode, mode)
            if always or is_own or capture.mode == mode == "Global":
                raise capture.spoil("StreamCaptureUnsupported")
