"""CUDA C++ to a kernel through NVRTC, which needs no GPU and no toolkit."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lanewise.backend.errors import CompileError, MissingToolError
from lanewise.ptx.kernel import Kernel, decode, read_text
from lanewise.ptx.text.parser import normalised
from lanewise.specs.architectures import target_number
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.host import in_default_mode

from .toolkits import include_folders

_INSTALL = "install lanewise with its `cuda` extra"
_LINES_QUOTED = 30
# NVRTC refuses host functions, such as those that cuda.h declares, unless it may take them for device functions.
_FLAGS = ("--generate-line-info", "--device-as-default-execution-space")

# NVRTC has no host headers. These stand in for the ones that device code commonly includes.
_INTEGERS = [f"{sign}int{width}_t" for sign in ("", "u") for width in (8, 16, 32, 64, "ptr")]
_STDINT = "#include <cuda/std/cstdint>\n" + "".join(
    f"using ::cuda::std::{name}; namespace std {{ using ::cuda::std::{name}; }}\n" for name in _INTEGERS
)
_MAIN = re.compile(r"\bint\s+main\s*\(")
_MATH = "#ifndef INFINITY\n#define INFINITY __int_as_float(0x7f800000)\n#define NAN __int_as_float(0x7fffffff)\n#endif"
_STAND_INS = {
    "stdint": _STDINT,
    "float": "#include <cuda/std/cfloat>",
    "limits": "#include <cuda/std/climits>",
    "math": _MATH,
    **dict.fromkeys(("assert", "stddef", "stdio", "stdlib", "string"), ""),  # built into NVRTC
}
_HEADERS = {name: f"#pragma once\n{text}\n" for stem, text in _STAND_INS.items() for name in (f"{stem}.h", f"c{stem}")}
# CUB's own cub.cuh refuses NVRTC, because it also brings in the host's algorithms.
_CUB_PARTS = ("block/block_*.cuh", "warp/warp_*.cuh", "thread/thread_*.cuh")
_HOST_HEADER = re.compile(rb"^#include <(iterator|limits)>", re.M)  # as two parts of CUDA 12's CUB do


@in_default_mode
def compile_cuda(
    source: str | os.PathLike[str], entry: str | None = None, arch: str = "sm_90", *, options: Sequence[str] = ()
) -> Kernel:
    """Compiles CUDA C++ text, or a .cu file.

    `entry` is the kernel's name in C++, such as "scan<float, 128>", and may be left out if there is only one.
    `options` go to NVRTC: "-DN=4", "-Iinclude", "--use_fast_math".
    """
    target_number(arch)
    if not isinstance(source, str | os.PathLike) or not isinstance(entry, str | None):
        raise InputTypeError("compile_cuda takes source text or a path, and the entry's name as a string")
    if isinstance(options, str) or not all(isinstance(option, str) for option in options):
        raise InputTypeError(f"options is a list of strings, not {options!r}")
    path = Path(source) if not isinstance(source, str) or re.fullmatch(r"[^\n{;]*\.cuh?", source) else None
    text = normalised(read_text(path) if path else str(source))
    if "\0" in text:
        raise InputError("the CUDA source holds a NUL character")

    nvrtc, major = _load()
    folders = include_folders(major)
    flags = [f"--gpu-architecture={arch.replace('sm', 'compute')}", *_FLAGS, *options]
    flags += [f"-I{folder}" for folder in (*([path.absolute().parent] if path else []), *folders)]
    name = str(path.absolute()) if path else "kernel.cu"
    ptx, lowered = _compile(nvrtc, text, name, {**_HEADERS, **_cub_header(folders)}, entry, flags)
    return Kernel.from_text(ptx, lowered, text)


def _load() -> tuple[Any, int]:
    try:
        from cuda.bindings import nvrtc
    except ImportError:
        raise MissingToolError(f"cuda-python is not installed; {_INSTALL}") from None
    try:
        return nvrtc, nvrtc.nvrtcVersion()[1]
    except (RuntimeError, OSError):
        raise MissingToolError(f"NVRTC is not installed; {_INSTALL}") from None


def _cub_header(folders: list[Path]) -> dict[str, str]:
    for folder in folders:
        if parts := sorted(part for pattern in _CUB_PARTS for part in (folder / "cub").glob(pattern)):
            parts = [part for part in parts if not _HOST_HEADER.search(part.read_bytes())]
            return {"cub/cub.cuh": "".join(f"#include <{part.relative_to(folder).as_posix()}>\n" for part in parts)}
    return {}


def _compile(
    nvrtc: Any, text: str, name: str, headers: dict[str, str], entry: str | None, flags: list[str]
) -> tuple[str, str | None]:
    """The PTX, and the entry's name in it."""

    def call(function: str, *arguments: Any) -> Any:
        status, *results = getattr(nvrtc, function)(*arguments)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"{function} failed: {status.name}")
        return results[0] if results else None

    def output(function: str) -> str:
        buffer = bytearray(call(f"{function}Size", program))
        call(function, program, buffer)
        return decode(bytes(buffer)).rstrip("\0")

    texts, names = [header.encode() for header in headers.values()], [header.encode() for header in headers]
    program = call("nvrtcCreateProgram", text.encode(errors="replace"), os.fsencode(name), len(names), texts, names)
    try:
        if entry:
            call("nvrtcAddNameExpression", program, entry.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [os.fsencode(flag) for flag in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = "\n".join(output("nvrtcGetProgramLog").strip().splitlines()[:_LINES_QUOTED]) or status.name
            if log.startswith("__nv_name_map"):
                raise CompileError(
                    f"the source has no one kernel named {entry!r}: {log.splitlines()[0].partition(': ')[2]}"
                )
            hint = "\nA whole program, with a main(), runs under `lanewise exec`." * bool(_MAIN.search(text))
            raise CompileError(f"NVRTC refused the source:\n{log}{hint}")
        lowered = call("nvrtcGetLoweredName", program, entry.encode()).decode() if entry else None
        return output("nvrtcGetPTX"), lowered
    finally:
        nvrtc.nvrtcDestroyProgram(program)
