"""Builds the stand-in libraries with the C compiler, once for each Python and set of headers."""

from __future__ import annotations

import hashlib
import json
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lanewise.backend.compilers.toolkits import runtime_headers
from lanewise.specs.errors import SetupError
from lanewise.specs.folders import cache_folder

if TYPE_CHECKING:
    from .headers import Prototype

RELEASES = (13, 12)
DRIVER, LOADER = "libcuda.so.1", "liblanewise.so"
NO_LIBPYTHON = (
    "CUDA programs need Python as a shared library, and this Python has none; "
    "install its libpython package, or use a Python that was built with --enable-shared"
)
# The compilers' calls that show which PTX a cubin came from, and their numbers of parameters. nvJitLink.h turns each
# of its own into one that is named after the release.
_LINKER_CALLS = {"Create": 3, "AddData": 5, "AddFile": 3, "GetLinkedCubin": 2}
WATCHED = {
    "nvrtcGetCUBIN": 2,
    **{f"nvJitLink{name}": count for name, count in _LINKER_CALLS.items()},
    **{
        f"__nvJitLink{name}_{release}_{minor}": count
        for name, count in _LINKER_CALLS.items()
        for release in RELEASES
        for minor in range(10)
    },
}
_HERE = Path(__file__).parent


def libpython() -> str:
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    folders = (sysconfig.get_config_var("LIBDIR") or "", Path(sys.base_prefix, "lib"))
    return next((str(path) for folder in folders if (path := Path(folder, name)).is_file()), "")


def runtime_name(release: int) -> str:
    return f"libcudart.so.{release}"


def stand_ins(scratch: Path) -> Path:
    """Their folder. It is in `scratch` if the cache cannot hold it."""
    if sys.platform != "linux":
        raise SetupError(f"CUDA programs run only on Linux, not on {platform.system()}; use WSL or a container")
    headers = {release: found for release in RELEASES if (found := runtime_headers(release))}
    if not headers:
        raise SetupError(
            "CUDA programs need CUDA's headers; put nvcc on PATH, set CUDA_HOME, or install lanewise's `cuda` extra"
        )
    files = [*_HERE.glob("*.[cp]*"), *(folders[0] / "cuda.h" for folders in headers.values())]
    stamps = sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    name = "cuda-" + hashlib.sha256(repr((sys.executable, libpython(), stamps)).encode()).hexdigest()[:16]
    folder = cache_folder() / name
    if not set(" :;$") & set(str(folder)):  # which the dynamic loader's lists cannot hold
        with suppress(OSError):
            if not _is_whole(folder):
                _build_at(folder, headers)
            return folder
    _build_at(scratch / name, headers)
    return scratch / name


def _contents(folder: Path) -> str:
    files = sorted(file for file in folder.iterdir() if file.is_file() and file.name != "contents")
    return repr([(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files])


def _is_whole(folder: Path) -> bool:
    """Every process of the command loads these, so a damaged one would stop them all."""
    return (folder / "contents").is_file() and (folder / "contents").read_bytes() == _contents(folder).encode()


def _build_at(folder: Path, headers: dict[int, list[Path]]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as work:
        (built := Path(work, "built")).mkdir()
        _build(built, headers)
        (built / "contents").write_text(_contents(built))
        if not _is_whole(folder):  # or another command was quicker
            shutil.rmtree(folder, ignore_errors=True)
            built.rename(folder)


def _build(folder: Path, headers: dict[int, list[Path]]) -> None:
    from .headers import PRELUDE, Prototype, other_calls, read_declarations

    watched = [
        Prototype(name, "int", ", ".join(f"size_t {a}" for a in "abcde"[:count]), ", ".join("abcde"[:count]))
        for name, count in WATCHED.items()
    ]
    texts = {"EXECUTABLE": "L" + _quoted(sys.executable), "LIBPYTHON": _quoted(libpython())}
    texts["NO_LIBPYTHON"] = _quoted(NO_LIBPYTHON)
    defines = "".join(f"#define {name} {text}\n" for name, text in texts.items())
    _library(folder, LOADER, defines + (_HERE / "loader.c").read_text() + _exports(watched, 0), "-ldl", "-pthread")
    for release, includes in headers.items():
        flags = [f"-I{include}" for include in includes]
        declared = read_declarations(_cc(PRELUDE, folder, "-E", "-dD", "-D__attribute__(x)=", *flags), includes[0])
        declared.ffi.set_source(f"cuda{release}", None)
        declared.ffi.compile(str(folder))
        calls = [*declared.prototypes, *other_calls(includes[0], {each.name for each in declared.prototypes})]
        flags += [f"-l:{LOADER}", f"-L{folder}", "-Wl,-rpath,$ORIGIN"]
        runtime = [call for call in calls if call.name.startswith(("cuda", "__cuda"))]
        _library(folder, runtime_name(release), PRELUDE + _exports(runtime, release), "-Wl,--default-symver", *flags)
        if release == max(headers):
            _library(folder, DRIVER, PRELUDE + _exports(sorted(set(calls) - set(runtime), key=str), release), *flags)
            (folder / "libcuda.so").symlink_to(DRIVER)
        (folder / f"errors{release}.json").write_text(json.dumps(_error_texts(includes[0], release)))


def _exports(calls: Iterable[Prototype], release: int) -> str:
    lines = ["int lanewise_find(void **, const char *, int, int *);"]
    for call in calls:
        is_code = call.result in ("cudaError_t", "CUresult", "int", "unsigned")
        failure = "code_" if is_code else '"no simulated card"' if "char" in call.result and "*" in call.result else ""
        failure = failure or ("" if call.result == "void" else f"({call.result}){{0}}")
        lines.append(
            f"#undef {call.name}\n{call.result} {call.name}({call.parameters}) {{\n"
            f"    static void *f_; int code_;\n"
            f'    if (!lanewise_find(&f_, "{call.name}", {release}, &code_)) return {failure};\n'
            f"    return (({call.result} (*)({call.parameters}))f_)({call.arguments});\n}}"
        )
    return "\n".join(lines)


def _error_texts(include: Path, release: int) -> dict[int, str]:
    """Only the real runtime has the descriptions of errors. It needs no driver to give them."""
    script = (
        "import ctypes, json, sys; say = ctypes.CDLL(sys.argv[1]).cudaGetErrorString; say.restype = ctypes.c_char_p;"
        "print(json.dumps({code: say(code).decode() for code in range(1000)}))"
    )
    for library in include.parent.glob(f"lib*/{runtime_name(release)}"):
        done = subprocess.run([sys.executable, "-I", "-c", script, library], capture_output=True, env={})
        if not done.returncode:
            return json.loads(done.stdout)
    return {}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _library(folder: Path, name: str, source: str, *flags: str) -> None:
    _cc(source, folder, "-shared", "-fPIC", "-o", name, f"-Wl,-soname,{name}", *flags)


def _cc(source: str, folder: Path, *flags: str) -> str:
    if not (compiler := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)):
        raise SetupError("CUDA programs need a C compiler, as nvcc does, and there is none on PATH; install gcc")
    command = [compiler, "-w", "-x", "c", "-", *flags]
    done = subprocess.run(command, input=source, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise SetupError(f"{compiler} could not build the stand-ins for CUDA's libraries:\n{done.stderr[:2000]}")
    return done.stdout
