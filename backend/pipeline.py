"""Work done side by side: assembling while the GPU runs, and many comparisons at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing, nullcontext
from typing import TypeVar

from lanewise.sim.workers.pool import available_cores, in_flight, processes

Item = TypeVar("Item")
Result = TypeVar("Result")


def ahead(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[tuple[Item, Future[Result]]]:
    """Each item in order with the future of `work(item)`. Only a few items for each core are held at once."""
    threads = min(available_cores(), 16)
    with ThreadPoolExecutor(threads) as pool:
        yield from in_flight(lambda item: pool.submit(work, item), items, 2 * threads + 1)


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None, executor: Executor | None = None
) -> Iterator[Result]:
    """The results, as they finish. Items are taken only as workers fall idle."""
    workers = workers or available_cores()
    if workers == 1 and executor is None:
        yield from map(function, items)
        return
    with (
        nullcontext(executor) if executor else processes(workers) as pool,
        closing(in_flight(lambda item: pool.submit(function, item), items, workers, ordered=False)) as tasks,
    ):
        yield from (future.result() for _, future in tasks)
