"""Prepares a command for the stand-ins: its environment, the build of a .cu file, and the programs that cannot run."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from lanewise.backend.compilers.toolkits import STAND_INS, programs
from lanewise.specs.architectures import architecture
from lanewise.specs.errors import InputError, SetupError

from .native.libraries import DRIVER, LOADER, NO_LIBPYTHON, RELEASES, libpython, runtime_name

_VENDORS = "cuBLAS cuDNN cuFFT cuRAND cuSOLVER cuSPARSE cuTENSOR NCCL NPP nvJPEG"
_STATIC = (
    "the program links the CUDA runtime statically, and that needs the real driver; build it again under "
    "`lanewise exec`, or with `nvcc -cudart shared` (in CMake, -DCMAKE_CUDA_RUNTIME_LIBRARY=Shared)"
)


def environment_for(folder: Path) -> dict[str, str]:
    """The libraries are preloaded, which also wins over a program's own search path."""
    names = [LOADER, DRIVER, *map(runtime_name, RELEASES)]
    preloaded = [str(folder / name) for name in names if (folder / name).exists()]

    def joined(name: str, *first: str, mark: str = os.pathsep) -> dict[str, str]:
        return {name: mark.join(filter(None, (*first, os.environ.get(name))))}

    return {
        STAND_INS: str(folder),
        **joined("LD_PRELOAD", *preloaded),
        **joined("LD_LIBRARY_PATH", str(folder)),
        **joined("LIBRARY_PATH", str(folder)),  # for -lcuda
        **joined("ASAN_OPTIONS", "verify_asan_link_order=0"),
        # Source lines name the places of faults, and put the PTX into any cubin.
        **joined("NVCC_APPEND_FLAGS", "-cudart shared -lineinfo", mark=" "),
    }


def is_source(command: Sequence[str]) -> bool:
    return command[0].endswith(".cu")


def built(command: Sequence[str], arch: str, scratch: Path, environment: dict[str, str]) -> list[str]:
    """The command that runs the program of a .cu file."""
    source = Path(command[0])
    if not source.is_file():
        raise InputError(f"cannot run {source}: there is no such file")
    if not (nvcc := next(programs("nvcc"), None)):
        raise SetupError(f"{source} needs nvcc, and there is none on PATH or in CUDA_HOME; install the CUDA toolkit")
    program, target = scratch / source.stem, architecture(arch).target
    code = f"arch={target.replace('sm', 'compute')},code=[{target},{target.replace('sm', 'compute')}]"
    words = [nvcc, "-gencode", code, os.path.abspath(source), "-o", str(program), "-ldl", "-lcuda"]
    if subprocess.run(words, env=environment, stdout=2).returncode:
        raise InputError(f"nvcc could not build {source}")
    return [str(program), *command[1:]]


def needs_stand_ins(command: Sequence[str]) -> bool:
    """Whether it is sure to. One that could not run on them is refused."""
    if is_source(command):
        return True
    needed, has_kernels = _linked(shutil.which(command[0]) or command[0])
    is_served = any(name.startswith(("libcudart.", "libcuda.")) for name in needed)
    if _vendors(needed) or (has_kernels and not any(name.startswith("libcudart.") for name in needed)):
        raise InputError(f"cannot run {command[0]}: {unserved_library(needed)}")
    if is_served and not libpython():
        raise SetupError(NO_LIBPYTHON)
    return is_served


def require_runtime(command: Sequence[str], folder: Path) -> None:
    for name in _linked(shutil.which(command[0]) or command[0])[0]:
        if name.startswith("libcudart.") and not (folder / name).exists():
            release = name.rpartition("so.")[2]
            if release not in map(str, RELEASES):
                raise InputError(f"cannot run {command[0]}: it needs {name}; build it with CUDA 12 or 13")
            raise SetupError(
                f"{command[0]} needs {name}, which is made from the headers of CUDA {release}; set CUDA_HOME to that "
                f"toolkit, or install lanewise's `{'cuda-cu12' if release == '12' else 'cuda'}` extra"
            )


def unserved_library(loaded: Iterable[str]) -> str:
    if not (vendors := _vendors(loaded)):
        return _STATIC
    return (
        f"the program uses {' and '.join(vendors)}, which has machine code and no PTX, and needs the real driver; "
        "leave those calls out, or compute their results on the host"
    )


def _vendors(libraries: Iterable[str]) -> list[str]:
    names = list(libraries)
    return [vendor for vendor in _VENDORS.split() if any(name.startswith(f"lib{vendor.lower()}") for name in names)]


def _linked(path: str) -> tuple[list[str], bool]:
    """The libraries that an executable needs, and whether it registers kernels. A script has neither."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        with open(path, "rb") as file:
            elf = ELFFile(file)
            tags = (tag for section in elf.iter_sections("SHT_DYNAMIC") for tag in section.iter_tags("DT_NEEDED"))
            return [tag.needed for tag in tags], elf.has_section(".nvFatBinSegment")
    except (OSError, ELFError):
        return [], False
