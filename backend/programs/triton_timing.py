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


class _Choices(dict[Any, Any]):
    """An autotuner's cache, which also keeps the configurations that each choice was made from."""

    def __init__(self, choices: dict[Any, Any]) -> None:
        super().__init__(choices)
        self.candidates: dict[Any, list[Any]] = {}
        self.trying: list[Any] = []
        self.on_reuse: Callable[[list[Any]], None] | None = None

    def __contains__(self, key: object) -> bool:
        is_known = super().__contains__(key)
        if not is_known:
            self.trying = self.candidates[key] = []
        elif self.on_reuse:
            self.on_reuse([self[key], *self.candidates.get(key, ())])
        return is_known


def install(installation: Installation) -> None:
    run, trial, sweep = Autotuner.run, Autotuner._bench, triton.testing.Mark._run

    def search(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.is_settled = False
        tuner.do_bench = triton.runtime.driver.active.get_benchmarker()  # the program's own would run the trials
        if not installation.settings.check:
            return run(tuner, *args, **kwargs)
        if not isinstance(tuner.cache, _Choices):
            tuner.cache = _Choices(tuner.cache)
        tuner.cache.on_reuse = lambda configs: try_again(tuner, configs, args, kwargs)
        try:
            return run(tuner, *args, **kwargs)
        finally:
            tuner.cache.on_reuse = None

    def try_again(tuner: Any, configs: list[Any], args: Any, kwargs: dict[str, Any]) -> None:
        """A choice serves every shape with its key, so whichever a card made has to be right for this one too."""
        session, hooks = installation.session, (tuner.pre_hook, tuner.post_hook)
        known = session.shape_count
        tuner.pre_hook = tuner.post_hook = lambda *args, **kwargs: None  # a card resets nothing once it has chosen
        try:
            for config in configs:
                trial(tuner, *args, config=config, **kwargs)
                if session.shape_count == known:
                    break
        finally:
            tuner.pre_hook, tuner.post_hook = hooks

    def try_until_one_fits(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        """Unless they are checked, the rest would be compiled for nothing."""
        if getattr(tuner, "is_settled", False) and not installation.settings.check:
            return _UNFIT
        times = trial(tuner, *args, config=config, **kwargs)
        tuner.is_settled = times != _UNFIT
        if tuner.is_settled and isinstance(tuner.cache, _Choices):
            tuner.cache.trying.append(config)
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
