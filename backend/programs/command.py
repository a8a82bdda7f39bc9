"""Runs a command so that each process in it has a simulated card, and listens to what they say."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from lanewise.backend.compilers.toolkits import real_environment
from lanewise.specs.architectures import simulated_architecture
from lanewise.specs.errors import InputError, SetupError

from .cuda import command as cuda
from .cuda.native.libraries import stand_ins
from .events import LaunchEvent
from .settings import Settings
from .summary import Summary

_STARTUP = Path(__file__).with_name("startup")
_POLL_SECONDS = 0.1


def checked_settings(arch: str | None, check: bool, diff: bool, save: str | os.PathLike[str] | None) -> Settings:
    """What cannot work is refused now, and not at the first launch."""
    if diff:
        from lanewise.backend.compilers.ptxas import find_ptxas
        from lanewise.backend.gpu.run import card, release

        gpu = card()
        release()
        find_ptxas(gpu.arch, gpu.driver)
        if arch and simulated_architecture(arch).name != gpu.arch:
            raise InputError(f"{arch} cannot be compared with the {gpu.name}, which is {gpu.arch}")
        arch = gpu.arch
    if save is not None:
        try:
            Path(save).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the folder {save}: {error.strerror}") from None
    folder = None if save is None else os.path.abspath(save)
    return Settings(simulated_architecture(arch or "sm_90").name, bool(check), bool(diff), folder)


def run_command(command: Sequence[str], summary: Summary) -> int:
    """Its exit code, as a shell gives it."""
    with tempfile.TemporaryDirectory(prefix="lanewise-") as scratch, Path(scratch, "journal").open("x+b") as journal:
        path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        for_cuda, lack = _cuda_environment(command, Path(scratch))
        settings = replace(summary.settings, journal=journal.name)
        environment = {**real_environment(), "PYTHONPATH": path, **for_cuda, **settings.as_environment()}
        if cuda.is_source(command):
            command = cuda.built(command, settings.arch, Path(scratch), environment)
        try:
            process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        unfinished = b""
        with _signals_passed_to(process):
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
                *lines, unfinished = (unfinished + journal.read()).split(b"\n")
                for line in lines:
                    summary.add(LaunchEvent.from_line(line))
    if lack and not summary.counts:
        print(f"lanewise: only Triton and torch had a simulated card. {lack}", file=sys.stderr)
    if (summary.settings.check or summary.settings.diff) and not (process.returncode or summary.counts):
        # As when a runner drops the environment, and the tests skip themselves for want of a card.
        summary.add(LaunchEvent("incomplete", message="the command launched no kernel on the simulated card"))
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _cuda_environment(command: Sequence[str], scratch: Path) -> tuple[dict[str, str], SetupError | None]:
    """Or why there can be none, which a command that uses only Triton does not mind."""
    is_needed = cuda.needs_stand_ins(command)
    try:
        folder = stand_ins(scratch)
    except SetupError as error:
        if is_needed:
            raise
        return {}, error
    cuda.require_runtime(command, folder)
    return cuda.environment_for(folder), None


@contextmanager
def _signals_passed_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """A terminal sends Ctrl-C to the command too, which decides whether to stop."""
    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda number, frame: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda number, frame: process.terminate()),
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
