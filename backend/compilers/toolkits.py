"""Where parts of CUDA may be. A machine often has several releases: in wheels, on PATH and in toolkits."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

STAND_INS = "LANEWISE_CUDA"  # names the folder of the libraries that take CUDA's place under `lanewise exec`


def real_environment() -> dict[str, str]:
    """This process's, without those stand-ins."""
    environment = dict(os.environ)
    if folder := environment.pop(STAND_INS, None):
        for name in environment.keys() & {"LD_PRELOAD", "LD_LIBRARY_PATH"}:
            entries = environment[name].split(os.pathsep)
            environment[name] = os.pathsep.join(entry for entry in entries if not entry.startswith(folder))
    return environment


def _wheels() -> Iterator[tuple[Path, int]]:
    """With their major release. From CUDA 13 on, it names the folder; before, each part has its own."""
    for entry in sys.path:
        for folder in sorted(Path(entry, "nvidia").glob("cu*"), reverse=True):
            if named := re.fullmatch(r"cu(\d+)|cuda_\w+", folder.name):
                yield folder, int(named[1] or 12)


def _toolkits() -> Iterator[Path]:
    yield from (Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name))
    yield Path("/usr/local/cuda")
    yield from sorted(Path("/usr/local").glob("cuda-*"), reverse=True)


def programs(name: str) -> Iterator[str]:
    """Each copy once: NVIDIA's wheels, PATH, the toolkits, and last the ones that Triton brings."""
    folders = [wheel / "bin" for wheel, _ in _wheels()] + [Path(folder) for folder in os.get_exec_path()]
    folders += [home / "bin" for home in (*_toolkits(), *(Path(e, "triton/backends/nvidia") for e in sys.path))]
    found = (shutil.which(name, path=folder) for folder in folders)
    return iter(dict.fromkeys(os.path.realpath(program) for program in found if program))


def include_folders(major: int) -> list[Path]:
    """Those of one major release, as its compiler may not understand the headers of another."""
    homes = [wheel for wheel, release in _wheels() if release == major]
    homes += [home for home in _toolkits() if _version_in(home / "include") // 1000 == major]
    return [folder for home in homes for folder in (home / "include", home / "include/cccl") if folder.is_dir()]


def runtime_headers(major: int) -> list[Path]:
    """The folder of the newest headers of that release's driver and runtime, and one with their crt/; or none."""
    homes = [Path(program).parent.parent for program in programs("nvcc")]
    beside = [folder for home in homes for folder in (home / "include", *home.glob("targets/*/include"))]
    folders = include_folders(major) + [folder for folder in beside if _version_in(folder) // 1000 == major]
    folders.sort(key=_version_in, reverse=True)
    needed = ("cuda_runtime_api.h", "crt/host_defines.h")
    found = [folder for name in needed for folder in [f for f in folders if (f / name).is_file()][:1]]
    return found if len(found) == len(needed) else []


def _version_in(include: Path) -> int:
    try:
        found = re.search(rb"#define CUDA_VERSION (\d+)", (include / "cuda.h").read_bytes())
    except OSError:
        return 0
    return int(found[1]) if found else 0
