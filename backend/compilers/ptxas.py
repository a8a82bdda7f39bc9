"""Assembles PTX with ptxas. The driver's own assembler has no documented way to turn contraction off."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from lanewise.backend.errors import CompileError, MissingToolError
from lanewise.specs.errors import SetupError

from .toolkits import programs

Version = tuple[int, int]

MODELLED = (13, 0)  # the release whose rewrites the simulator predicts
_TIME_LIMIT = 600
_LINES_QUOTED = 10
_KILLED = (-9, -15)  # by SIGKILL or SIGTERM, which come from outside, unlike a crash on the kernel
_VERSION = re.compile(r"^[ \t]*\.version\s+(\d+)\.(\d+)", re.M)


class Ptxas(NamedTuple):
    program: str
    release: Version
    newest_ptx: Version
    trouble: str = ""  # why it cannot assemble for the target

    def __str__(self) -> str:
        return f"ptxas {_dotted(self.release)}"


def find_ptxas(target: str, driver: str | None = None, ptx: str = "") -> Ptxas:
    """The best one whose code a driver for that release of CUDA loads: it takes any of its own major release or older.

    One that knows the PTX's version is best, and among those the modelled release, or else the newest.
    """
    if chosen := os.environ.get("LANEWISE_PTXAS"):
        if not (program := shutil.which(chosen)):
            raise MissingToolError(f"LANEWISE_PTXAS is {chosen!r}, which is not a program")
        candidates = [program]
    else:
        candidates = list(programs("ptxas"))
    major, needed = int(driver.partition(".")[0]) if driver else None, _version_of(ptx)
    usable, unfit = [], []
    for program in candidates:
        found = _examine(program, target)
        if found.trouble or (major and found.release[0] > major):
            unfit.append(f"\n  {program}: {found.trouble or f'{found} writes code that the driver cannot load'}")
        elif found.release == MODELLED and found.newest_ptx >= needed:
            return found
        else:
            usable.append(found)
    if usable:
        return max(usable, key=lambda found: (found.newest_ptx >= needed, found.release))
    purpose = f"{target} and a driver for CUDA {driver}" if driver else target
    remedy = "LANEWISE_PTXAS names this one" if chosen else _install(driver)
    raise MissingToolError(f"no ptxas was found for {purpose}; {remedy}{''.join(unfit)}")


def assembler(target: str, driver: str, ptx: str, fmad: bool) -> str:
    """How a recording names the assembler, such as "ptxas 13.0 --fmad=false"."""
    return f"{find_ptxas(target, driver, ptx)} {_fmad_option(fmad)}"


def assemble(ptx: str, target: str, fmad: bool = False, optimise: bool = True, driver: str | None = None) -> bytes:
    """The cubin of `ptx` for a target such as "sm_90a"."""
    ptxas = find_ptxas(target, driver, ptx)
    options = (*["-O0"] * (not optimise), _fmad_option(fmad))
    if _version_of(ptx) <= ptxas.newest_ptx:
        return _assemble(ptxas.program, ptx, target, options)
    # Compilers write their own version, whether or not the code needs it.
    try:
        older = _VERSION.sub(f".version {_dotted(ptxas.newest_ptx)}", ptx, count=1)
        return _assemble(ptxas.program, older, target, options)
    except CompileError as error:
        raise MissingToolError(
            f"the PTX is of version {_dotted(_version_of(ptx))}, and the best assembler here, {ptxas} at "
            f"{ptxas.program}, knows {_dotted(ptxas.newest_ptx)}; {_install(driver)}, or a newer one. As that version, "
            f"{error}"
        ) from None


@lru_cache(maxsize=64)
def _assemble(program: str, ptx: str, target: str, options: tuple[str, ...]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        # ptxas refuses anything but ASCII, even in a comment.
        Path(folder, "kernel.ptx").write_bytes(ptx.encode("ascii", errors="replace"))
        result = _run(program, [*options, f"--gpu-name={target}", "kernel.ptx", "--output-file=kernel.cubin"], folder)
        if result.returncode in _KILLED or "Memory allocation failure" in result.stdout:
            raise SetupError("ptxas ran out of memory, or was killed; try fewer workers")
        if result.returncode:
            lines = result.stdout.replace("ptxas kernel.ptx, line", "PTX line").splitlines()
            complaints = [" ".join(line.split()) for line in lines if "aborted due to errors" not in line]
            cause = "\n".join(complaints[:_LINES_QUOTED]) or f"it ended with status {result.returncode}"
            raise CompileError(f"ptxas refused the kernel for {target}: {cause}")
        return Path(folder, "kernel.cubin").read_bytes()


@cache
def _examine(program: str, target: str) -> Ptxas:
    """ptxas names its newest version of PTX only in refusing a newer one."""
    release, newest = (0, 0), (99, 9)
    try:
        if found := re.search(r"release (\d+)\.(\d+)", _run(program, ["--version"], None).stdout):
            release = int(found[1]), int(found[2])
        _assemble(program, f".version {_dotted(newest)}\n.target {target}\n", target, ())
    except (CompileError, MissingToolError) as error:
        if not (found := re.search(r"current version is '(\d+)\.(\d+)'", str(error))):
            return Ptxas(program, release, (0, 0), str(error))
        newest = int(found[1]), int(found[2])
    return Ptxas(program, release, newest)


def _version_of(ptx: str) -> Version:
    found = _VERSION.search(ptx)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def _install(driver: str | None) -> str:
    return f"install lanewise with its `{'gpu-cu12' if driver and driver.startswith('12.') else 'gpu'}` extra"


def _fmad_option(fmad: bool) -> str:
    return f"--fmad={str(fmad).lower()}"


def _run(program: str, options: list[str], folder: str | None) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            [os.path.abspath(program), *options],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_TIME_LIMIT,
        )
    except subprocess.TimeoutExpired:
        raise CompileError(f"ptxas did not finish in {_TIME_LIMIT} s") from None
    except OSError as error:
        raise MissingToolError(f"cannot run {program}: {error.strerror}") from None
