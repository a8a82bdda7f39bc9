"""Where parts of CUDA may be. A machine often has several releases: in wheels, on PATH and in toolkits."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path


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
    homes += [home for home in _toolkits() if _major_of(home) == major]
    return [folder for home in homes for folder in (home / "include", home / "include/cccl") if folder.is_dir()]


def _major_of(toolkit: Path) -> int | None:
    try:
        found = re.search(rb"#define CUDA_VERSION (\d+)", (toolkit / "include/cuda.h").read_bytes())
    except OSError:
        return None
    return int(found[1]) // 1000 if found else None
