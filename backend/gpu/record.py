"""Keeps the GPU's answers with a launch, for replay anywhere."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from lanewise.backend.compare import compare
from lanewise.backend.pipeline import ahead
from lanewise.ptx.launches.launch import Launch
from lanewise.specs.errors import InputError, LanewiseError
from lanewise.specs.host import in_default_mode

from .run import DEFAULT_TIMEOUT, card, check_timeout, cubin_for, provenance, run_cubin

DEFAULT_RUNS = 3


@in_default_mode
def record(launch: Launch, timeout: float = DEFAULT_TIMEOUT, runs: int = DEFAULT_RUNS) -> Launch:
    """A copy of the launch whose `recorded` holds what the GPU left in each buffer. The launch's arrays are untouched.

    The kernel runs `runs` times. If they disagree, the first is kept, and notes["recorded"]["repeatable"] is false.
    """
    check_timeout(timeout)
    if not isinstance(runs, int) or runs < 1:
        raise InputError(f"runs must be at least 1, not {runs!r}")
    gpu = card()
    cubin = cubin_for(launch, gpu)

    def run() -> Launch:
        twin = launch.copy()
        run_cubin(twin, cubin, timeout)
        return twin

    recording = launch.copy()
    recording.recorded = answers = dict(run().buffers)
    recording.notes["recorded"] = provenance(launch, gpu)
    if runs > 1:
        repeatable = not any(compare(run().buffers, answers) for _ in range(runs - 1))
        recording.notes["recorded"]["repeatable"] = repeatable
    return recording


def record_files(
    targets: Mapping[Path, Path], timeout: float = DEFAULT_TIMEOUT, runs: int = DEFAULT_RUNS, replace: bool = False
) -> Iterator[tuple[Path, Launch | LanewiseError]]:
    """Records each launch file to its target, several at a time, and yields its recording or its error."""
    card()

    def record_file(source: Path) -> Launch:
        launch, target = Launch.load(source), targets[source]
        if target.exists() and not replace:
            if not target.samefile(source):
                raise InputError(f"{target} exists; --force replaces it")
            if launch.recorded is not None:
                raise InputError("it already holds a recording; --force replaces it")
        recording = record(launch, timeout, runs)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {target.parent}: {error.strerror}") from None
        recording.save(target)
        return recording

    for source, future in ahead(record_file, targets):
        try:
            yield source, future.result()
        except LanewiseError as error:
            yield source, error
