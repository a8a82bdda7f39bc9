"""Work done in threads ahead of its use, such as assembling while the GPU runs."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def ahead(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[tuple[Item, Future[Result]]]:
    """Each item in order with the future of `work(item)`. Only a few items for each core are held at once."""
    threads = min(os.cpu_count() or 1, 16)
    pool = ThreadPoolExecutor(threads)
    started: deque[tuple[Item, Future[Result]]] = deque()
    try:
        for item in items:
            started.append((item, pool.submit(work, item)))
            if len(started) > 2 * threads:
                yield started.popleft()
        yield from started
    finally:
        pool.shutdown(cancel_futures=True)
