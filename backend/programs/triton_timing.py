"""Triton's autotuner and benchmarks, on a card whose times mean nothing."""

from __future__ import annotations

import copy
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import triton
from triton.runtime import Autotuner

if TYPE_CHECKING:
    from .hooks import Installation

_UNFIT = [math.inf] * 3  # the times that Triton gives a configuration that cannot run


def install(installation: Installation) -> None:
    run, trial, sweep = Autotuner.run, Autotuner._bench, triton.testing.Mark._run

    def search(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.is_settled = False
        return run(tuner, *args, **kwargs)

    def try_until_one_fits(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """Unless they are checked, the rest would be compiled for nothing."""
        if getattr(tuner, "is_settled", False) and not installation.settings.check:
            return _UNFIT
        times = trial(tuner, *args, **kwargs)
        tuner.is_settled = times != _UNFIT
        return times

    def sweep_first_size(mark: Any, benchmark: Any, *args: Any, **kwargs: Any) -> Any:
        print(f"lanewise: the benchmark {benchmark.plot_name} runs at its first size only", file=sys.stderr)
        shortened = copy.copy(benchmark)
        shortened.x_vals = list(benchmark.x_vals)[:1]
        return sweep(mark, shortened, *args, **kwargs)

    Autotuner.run, Autotuner._bench, triton.testing.Mark._run = search, try_until_one_fits, sweep_first_size
    triton.testing.do_bench = triton.testing.do_bench_cudagraph = _time_once
    # A choice from the disk would skip the other configurations' checks, and one made here would mislead a real card.
    Autotuner.check_disk_cache = lambda tuner, key, configs, tune: tune() and False


def _time_once(
    fn: Callable[[], object],
    warmup: object = None,
    rep: object = None,
    grad_to_none: object = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> float | list[float]:
    """For do_bench. The simulator's time says nothing about a card's, so it is not worth repeating."""
    start = time.perf_counter()
    fn()
    milliseconds = 1000 * (time.perf_counter() - start)
    if quantiles is not None and len(quantiles) > 1:
        return [milliseconds] * len(quantiles)
    return [milliseconds] if return_mode == "all" and quantiles is None else milliseconds
