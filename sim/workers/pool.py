"""Worker processes, and the feeding of any executor."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

from lanewise.specs.errors import SetupError

Item = TypeVar("Item")
Result = TypeVar("Result")

FORKS = sys.platform == "linux"  # elsewhere, forking is not safe


def serve_parent(parent: int) -> None:
    """Makes this process leave Ctrl-C to its parent, and end when the parent does, however that comes about."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        known = multiprocessing.parent_process()  # Windows does not give an orphan another parent
        while os.getppid() == parent and (known is None or known.is_alive()):
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, name="lanewise watchdog", daemon=True).start()


@contextmanager
def processes(workers: int) -> Iterator[Executor]:
    """A pool that Ctrl-C, or any error, ends at once."""
    context = multiprocessing.get_context("fork" if FORKS else "spawn")
    pool = ProcessPoolExecutor(workers, context, serve_parent, (os.getpid(),))
    try:
        with warnings.catch_warnings():
            # The other threads are numpy's idle BLAS pool, which the workers never use.
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            pool.submit(int).result()  # the workers start here
        yield pool
    except BrokenExecutor:
        raise SetupError("a worker process died, perhaps for lack of memory; try fewer workers") from None
    finally:
        for process in list(getattr(pool, "_processes", {}).values()):
            process.kill()
        pool.shutdown(cancel_futures=True)


def in_flight(
    submit: Callable[[Item], Future[Result]], items: Iterable[Item], limit: int, ordered: bool = True
) -> Generator[tuple[Item, Future[Result]]]:
    """Each item with its future, in order or as they finish. Closing this cancels the rest.

    An item is taken only when fewer than `limit` are under way, so the items may be large, or depend on the time.
    """
    items = iter(items)
    running: dict[Future[Result], Item] = {}
    try:
        while True:
            running.update((submit(item), item) for item in itertools.islice(items, limit - len(running)))
            if not running:
                return
            future = next(iter(running if ordered else wait(running, return_when=FIRST_COMPLETED).done))
            yield running.pop(future), future
    finally:
        for future in running:
            future.cancel()


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
