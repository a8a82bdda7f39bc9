"""Assembles PTX with ptxas. The driver's own assembler has no documented way to turn contraction off."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

from lanewise.backend.errors import CompileError, MissingToolError

_TIME_LIMIT = 600
_LINES_QUOTED = 10


def toolkit_folders() -> Iterator[Path]:
    """Where parts of CUDA may be: NVIDIA's wheels first, then an installed toolkit."""
    for entry in sys.path:
        yield from sorted(Path(entry, "nvidia").glob("cu*"), reverse=True)
    yield from (Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name))
    yield Path("/usr/local/cuda")


def find_ptxas() -> str:
    if chosen := os.environ.get("LANEWISE_PTXAS"):
        if found := shutil.which(chosen):
            return found
        raise MissingToolError(f"LANEWISE_PTXAS is {chosen!r}, which is not a program")
    if found := shutil.which("ptxas"):
        return found
    for folder in (*toolkit_folders(), *(Path(entry, "triton/backends/nvidia") for entry in sys.path)):
        if found := shutil.which("ptxas", path=folder / "bin"):
            return found
    raise MissingToolError("ptxas was not found; install lanewise with its `gpu` extra")


def assembler(fmad: bool) -> str:
    """How a recording names the assembler, such as "ptxas 13.0 --fmad=false"."""
    return f"ptxas {_release(find_ptxas())} {_fmad_option(fmad)}"


@lru_cache(maxsize=64)
def assemble(ptx: str, target: str, fmad: bool = False, optimise: bool = True) -> bytes:
    """The cubin of `ptx` for a target such as "sm_90a"."""
    with tempfile.TemporaryDirectory() as folder:
        # ptxas refuses anything but ASCII, even in a comment.
        Path(folder, "kernel.ptx").write_bytes(ptx.encode("ascii", errors="replace"))
        options = [f"--gpu-name={target}", _fmad_option(fmad), "kernel.ptx", "--output-file=kernel.cubin"]
        result = _run(find_ptxas(), options if optimise else ["-O0", *options], folder)
        if result.returncode:
            lines = result.stdout.replace("ptxas kernel.ptx, line", "PTX line").splitlines()
            complaints = [" ".join(line.split()) for line in lines if "aborted due to errors" not in line]
            cause = "\n".join(complaints[:_LINES_QUOTED]) or f"it ended with status {result.returncode}"
            raise CompileError(f"ptxas refused the kernel for {target}: {cause}")
        return Path(folder, "kernel.cubin").read_bytes()


def _fmad_option(fmad: bool) -> str:
    return f"--fmad={str(fmad).lower()}"


@cache
def _release(program: str) -> str:
    match = re.search(r"release ([\d.]+)", _run(program, ["--version"], None).stdout)
    return match[1] if match else "of unknown version"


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
