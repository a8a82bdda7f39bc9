"""A pool of worker processes that Ctrl-C, or any error, ends at once."""

from __future__ import annotations

import multiprocessing
import signal
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import contextmanager

from lanewise.specs.errors import RunError

FORKS = sys.platform == "linux"  # elsewhere, forking is not safe


@contextmanager
def processes(workers: int) -> Iterator[Executor]:
    context = multiprocessing.get_context("fork" if FORKS else "spawn")
    pool = ProcessPoolExecutor(workers, context, signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        with warnings.catch_warnings():
            # The other threads are numpy's idle BLAS pool, which the workers never use.
            warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
            pool.submit(int).result()  # the workers start here
        yield pool
    except BrokenExecutor:
        raise RunError("a worker process died, perhaps for lack of memory; try fewer workers") from None
    finally:
        for process in list(getattr(pool, "_processes", {}).values()):
            process.kill()
        pool.shutdown(cancel_futures=True)
