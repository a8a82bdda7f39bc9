"""The launch that a command is given: a launch file, or a bare .ptx or .cu file with a grid and arguments."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lanewise.specs.errors import InputError

from .options import integers

if TYPE_CHECKING:
    import numpy as np

    from lanewise.ptx.launches.launch import Launch

MAX_MADE_BYTES = 8 << 30
FORMS = "FILE.npy[:TYPE], zeros:TYPE:SHAPE, random:TYPE:SHAPE[:SEED], a number, or null"
_FILE = re.compile(r"(.*\.npy)(?::(\w+))?", re.IGNORECASE)

Case = Annotated[Path, typer.Argument(help="A launch file, or a .ptx or .cu file.")]


def _text(help: str, metavar: str | None = None) -> Any:
    """An option that counts as not given if it is empty, as a script's unset variable is."""
    return typer.Option(help=help, metavar=metavar, callback=lambda text: text or None)


@dataclass(frozen=True)
class Given:
    """The options that make a launch of a bare kernel."""

    grid: Annotated[str | None, _text(metavar="X[,Y[,Z]]", help="For a bare kernel: its CTAs.")] = None
    block: Annotated[str | None, _text(metavar="X[,Y[,Z]]", help="Its threads. By default, .reqntid.")] = None
    arg: Annotated[
        list[str] | None, typer.Option("--arg", "-a", metavar="[NAME=]VALUE", help=f"Its next argument: {FORMS}.")
    ] = None
    entry: Annotated[str | None, _text(help="Its name, if the file has several.")] = None
    shared_bytes: Annotated[int, typer.Option(help="Its dynamic shared memory.")] = 0
    cluster: Annotated[str | None, _text(metavar="X[,Y[,Z]]", help="Its CTAs in a cluster.")] = None
    fmad: Annotated[bool, typer.Option("--fmad", help="Let ptxas fuse its multiplies with adds.")] = False
    define: Annotated[list[str] | None, typer.Option("-D", metavar="NAME[=VALUE]", help="A macro for a .cu file.")] = (
        None
    )
    include: Annotated[list[str] | None, typer.Option("-I", metavar="FOLDER", help="Headers for a .cu file.")] = None

    @property
    def files(self) -> dict[str, Path]:
        """Those that arrays are read from, by the buffer's name."""
        named = (_name_and_value(text, position) for position, text in enumerate(self.arg or ()))
        return {name: Path(file[1]) for name, value in named if (file := _FILE.fullmatch(value))}

    def launch(self, path: Path, arch: str | None = None) -> Launch:
        from lanewise.ptx.kernel import load_ptx
        from lanewise.ptx.launches.launch import Launch

        suffix = path.suffix.lower()
        if suffix not in (".ptx", ".cu"):
            if self != Given():
                raise InputError(f"--grid, --arg and the like are for a .ptx or .cu file, and {path} is neither")
            return Launch.load(path)
        if suffix == ".cu":
            from lanewise.backend.compilers.nvrtc import compile_cuda
            from lanewise.specs.architectures import ARCHITECTURES

            options = [f"-D{macro}" for macro in self.define or ()] + [f"-I{folder}" for folder in self.include or ()]
            target = ARCHITECTURES[arch].target if arch in ARCHITECTURES else arch or "sm_90"
            kernel = compile_cuda(path, self.entry, target, options=options)
        else:
            kernel = load_ptx(path, self.entry, arch=arch or "sm_90")
        block = integers("--block", self.block) if self.block else kernel.directive("reqntid")
        if self.grid is None or block is None:
            raise InputError(f"{path} is a bare kernel, and needs {'--grid' if self.grid is None else '--block'}")
        named = [_argument(text, position) for position, text in enumerate(self.arg or ())]
        buffers = {name: value for name, value in named if hasattr(value, "shape")}
        if len({name for name, _ in named}) < len(named):
            raise InputError("two arguments have the same name")
        cluster = integers("--cluster", self.cluster) if self.cluster else None
        grid, values = integers("--grid", self.grid), [value for _, value in named]
        return Launch(kernel, grid, block, values, self.shared_bytes, cluster, self.fmad, buffers=buffers)


def refuse_overwriting(target: Path, inputs: Iterable[Path]) -> None:
    if any(is_same_file(target, path) for path in inputs):
        raise InputError(f"{target} is an input, and would be overwritten; save to another place")


def is_same_file(path: Path, other: Path) -> bool:
    return path.exists() and other.exists() and path.samefile(other)


def _name_and_value(text: str, position: int) -> tuple[str, str]:
    named = re.fullmatch(r"\s*(?:([A-Za-z_]\w*)\s*=\s*)?(.*?)\s*", text, re.DOTALL)
    assert named
    return named[1] or f"arg{position}", named[2]


def _argument(text: str, position: int) -> tuple[str, Any]:
    name, value = _name_and_value(text, position)
    try:
        return name, _value(value, position)
    except InputError as error:
        raise InputError(f"argument {position} ({text}): {error}") from None


def _value(text: str, position: int) -> Any:
    if text.lower() in ("null", "none", "nullptr"):
        return None
    if file := _FILE.fullmatch(text):
        return _loaded(Path(file[1]), file[2])
    if made := re.fullmatch(r"(zeros|random):(\w+):(\d{1,12}(?:[x,]\d{1,12}){0,7})(?::(\d{1,18}))?", text):
        shape = tuple(map(int, re.split("[x,]", made[3])))
        return _made(made[1], _dtype(made[2]), shape, int(made[4] or position))
    for number in (lambda: int(text, 0), lambda: int(text), lambda: float(text)):
        try:
            return number()
        except ValueError:
            continue
    raise InputError(f"an argument is {FORMS}")


def _dtype(name: str) -> np.dtype:
    from lanewise.specs.types import named_dtype

    return named_dtype(name, "its type", ptx_names=True)


def _loaded(path: Path, type_name: str | None) -> np.ndarray:
    import numpy as np

    try:
        stored = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read {path} as a plain .npy array: {getattr(error, 'strerror', error)}") from None
    array = np.array(stored, stored.dtype.newbyteorder("="), order="C")
    if type_name is None:
        if array.dtype.kind == "V":
            raise InputError(f"the file does not say what its elements are; write {path}:bf16, :e4m3 or :e5m2")
        return array
    dtype = _dtype(type_name)
    holds_bits = array.itemsize == dtype.itemsize and (
        array.dtype.kind == "V" or (array.dtype.kind == "u" and dtype.kind not in "iu")
    )
    return array.view(dtype) if holds_bits else _converted(array, dtype)


def _converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Values may be rounded, but not lost. As for a scalar, an integer may be in the signed or the unsigned range."""
    import numpy as np

    if array.dtype.kind not in "biufc":
        raise InputError(f"the file holds {array.dtype}, which cannot be converted to {dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if dtype.kind in "iu":  # what a cast makes of any other value depends on the host
            whole = np.trunc(array.real) if array.dtype.kind in "fc" else array
            other_sign = np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")
            kept = (converted == whole) | (converted.view(other_sign) == whole) & (array.dtype.kind in "iu")
        else:
            kept = np.isfinite(converted) | ~np.isfinite(array)
    if not kept.all():
        raise InputError(f"the file holds {array.flat[kept.argmin()]}, which does not fit in {dtype}")
    return converted


def _made(kind: str, dtype: np.dtype, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Random floats are standard normal, and random integers take any value of their type."""
    import numpy as np

    if math.prod(max(extent, 1) for extent in shape) * dtype.itemsize > MAX_MADE_BYTES:
        raise InputError(f"the array is larger than the limit of {MAX_MADE_BYTES >> 30} GiB")
    if kind == "zeros":
        return np.zeros(shape, dtype)
    random = np.random.default_rng(seed)
    if dtype.kind in "iub":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return random.integers(low, high, shape, dtype, endpoint=True)
    return random.standard_normal(shape).astype(dtype)
