"""Streams and events. Work is done when it is launched, so their order matters only to a check."""

from __future__ import annotations

import threading
import time
from typing import Any

from lanewise.sim.device.order import Clock, HostOrder, Timeline

from .placement import CARD, is_card


class _Ordering:
    host: HostOrder  # the installation's
    timelines: list[Timeline]


ordering = _Ordering()


def install(host: HostOrder) -> None:
    ordering.host, ordering.timelines, DEFAULT_STREAM.timeline = host, [host.default], host.default


def synchronize(device: object = None) -> None:
    ordering.host.wait(*(timeline.clock for timeline in ordering.timelines))


class CardEvent:
    """Times are the simulator's."""

    device, cuda_event = CARD, 0

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._time = 0.0
        self._clock: Clock = {}

    def record(self, stream: Stream | None = None) -> None:
        self._time = time.perf_counter()
        self._clock = (stream or current_stream()).timeline.advance(ordering.host.clock).clock

    def elapsed_time(self, end: CardEvent) -> float:
        return 1000 * (end._time - self._time)

    def query(self) -> bool:
        self.synchronize()
        return True

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).timeline.advance(ordering.host.clock, self._clock)

    def synchronize(self) -> None:
        ordering.host.wait(self._clock)


class Stream:
    device, device_index, device_type, cuda_stream, stream_id, priority = CARD, 0, 1, 0, 0, 0

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.timeline = Timeline()
        ordering.timelines.append(self.timeline)

    def __enter__(self) -> Stream:
        _streams.entered.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _streams.entered.pop()

    def record_event(self, event: CardEvent | None = None) -> CardEvent:
        event = event or CardEvent()
        event.record(self)
        return event

    def wait_event(self, event: CardEvent) -> None:
        event.wait(self)

    def wait_stream(self, other: Stream) -> None:
        other.record_event().wait(self)

    def query(self) -> bool:
        self.synchronize()
        return True

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        ordering.host.wait(self.timeline.clock)


DEFAULT_STREAM = Stream.__new__(Stream)  # whose timeline is the installation's


class _Streams(threading.local):
    def __init__(self) -> None:
        self.entered = [DEFAULT_STREAM]  # the last is the current one


_streams = _Streams()


def current_stream(device: object = None) -> Stream:
    return _streams.entered[-1]


def set_stream(stream: Stream | None) -> None:
    _streams.entered[-1] = stream or current_stream()


def for_any_device(own: Any, on_card: type) -> type:
    """In place of torch.Stream or torch.Event, whose default device is the card."""

    class Either(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, own)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if own not in cls.__bases__:  # a subclass, for another kind of device
                return super().__call__(*args, **kwargs)
            device = args[0] if args else kwargs.get("device")
            return on_card() if device is None or is_card(device) else own(*args, **kwargs)

    return Either(own.__name__, (own,), {"__module__": "torch"})
