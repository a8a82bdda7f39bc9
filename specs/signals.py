"""Signals that would end a piece of work half way."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

# Ctrl-C, a job scheduler, a closed terminal, and the time limits of test runners.
_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM") if hasattr(signal, name)]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's handlers of those signals, which may raise anywhere, wait until the end."""
    arrived: list[int] = []
    try:
        with _handling((number for number in _STOPPING if callable(signal.getsignal(number))), arrived.append):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


def unwinding_when_terminated() -> AbstractContextManager[None]:
    """Those that would end the process on the spot raise SystemExit, so that `finally` clauses run."""
    fatal = (number for number in _STOPPING if signal.getsignal(number) is signal.SIG_DFL)
    return _handling(fatal, lambda number: sys.exit(128 + number))


@contextmanager
def _handling(numbers: Iterable[int], handle: Callable[[int], None]) -> Iterator[None]:
    """Python runs handlers in the main thread alone, and lets no other set them."""
    with ExitStack() as undo:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            undo.callback(signal.signal, number, signal.signal(number, lambda arrived, frame: handle(arrived)))
        yield
