"""Writes launch files. docs/launches.md describes the format."""

from __future__ import annotations

import io
import json
import math
import os
import secrets
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from lanewise.ptx.limits import MAX_DESCRIPTION_BYTES, MAX_UNPACKED_BYTES
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.types import is_extension

from .arrays import raw_bytes
from .launch import Launch
from .memory_image import allocations
from .relocation import needs_addresses
from .tensor_map import TensorMap
from .values import Argument, Scratch, Struct

FORMAT_VERSION = 2
_HEADER_BYTES = 10_000  # the most that numpy reads of a .npy header
# The keys of launch.json that say what the launch is. Any others are notes.
KEYS = ("version", "entry", "grid", "block", "shared_bytes", "args", "cluster", "fmad", "dtypes", "views", "source")
KEYS_OF_VERSION_2 = ("addresses", "variables", "cooperative")  # in a file of version 1, these are notes
_MAP_KEYS_OF_VERSION_2 = ("ftz", "interleave", "im2col")


def write_launch(launch: Launch, path: str | os.PathLike[str]) -> None:
    with replacing(path) as file:
        _write(launch, file, zipfile.ZIP_DEFLATED, MAX_UNPACKED_BYTES)


def save_array(array: np.ndarray, path: str | os.PathLike[str]) -> None:
    """Writes a .npy file as a launch file holds it: bfloat16 and float8 as unsigned integers."""
    with replacing(path) as file:
        _write_array(file, array)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` only once it is whole."""
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"a file is saved to a path, not a {type(path).__name__}")
    try:
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise OSError(0, "it is not a regular file")
        partial = target.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                partial.chmod(target.stat().st_mode)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None


def to_bytes(launch: Launch) -> bytes:
    file = io.BytesIO()
    _write(launch, file, zipfile.ZIP_STORED, math.inf)
    return file.getvalue()


def _write(launch: Launch, file: IO[bytes], compression: int, limit: float) -> None:
    arrays, views = _inputs(launch)
    is_recorded = launch.has_current_recording
    if is_recorded:
        arrays.update(_outputs(launch))
    try:
        description = json.dumps(_description(launch, views, is_recorded), indent=1)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputTypeError(f"a launch's notes must be JSON values: {error}") from None
    size = len(description) + len(launch.kernel.ptx) + sum(array.nbytes + _HEADER_BYTES for array in arrays.values())
    if size > limit:
        raise InputError(f"the launch takes {size} bytes, over a launch file's limit of {MAX_UNPACKED_BYTES >> 30} GiB")
    if len(description) > MAX_DESCRIPTION_BYTES:
        raise InputError(f"the launch's source and notes are over the limit of {MAX_DESCRIPTION_BYTES >> 20} MiB")
    with zipfile.ZipFile(file, "w") as archive:

        def member(name: str, size: int) -> IO[bytes]:
            info = zipfile.ZipInfo(name)  # with no date, equal launches make equal files
            info.compress_type, info.external_attr, info.file_size = compression, 0o644 << 16, size
            return archive.open(info, "w")

        for name, text in (("launch.json", description), ("kernel.ptx", launch.kernel.ptx)):
            with member(name, len(text)) as stream:
                stream.write(text.encode(errors="replace"))
        for name, array in arrays.items():
            with member(f"{name}.npy", array.nbytes) as stream:
                _write_array(stream, array)


def _write_array(stream: IO[bytes], array: np.ndarray) -> None:
    stored = array.view(f"u{array.itemsize}") if is_extension(array.dtype) else array
    np.lib.format.write_array(stream, np.asarray(stored, order="C"), allow_pickle=False)


def _inputs(launch: Launch) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays to store, and the place of each buffer that is not a plain allocation of its own."""
    arrays, views = {}, {}
    for index, allocation in enumerate(allocations(launch)):
        if allocation.is_scratch:
            continue
        buffers = {view.name: launch.buffers[view.name] for view in allocation.views}
        arrays.update({f"in/{name}": array for name, array in buffers.items()})
        if len(buffers) > 1 or allocation.skew or not all(array.flags.c_contiguous for array in buffers.values()):
            arrays[f"memory/{index}"] = allocation.padded()
            for name, array in buffers.items():
                offset = allocation.skew + allocation.place(array)
                views[name] = {"memory": index, "offset": offset, "strides": array.strides}
    order = {f"in/{name}": index for index, name in enumerate(launch.buffers)}
    return dict(sorted(arrays.items(), key=lambda item: order.get(item[0], len(order)))), views


def _outputs(launch: Launch) -> Iterator[tuple[str, np.ndarray]]:
    for name, array in (launch.recorded or {}).items():
        buffer = launch.buffers.get(name)
        if buffer is None or (array.shape, array.dtype) != (buffer.shape, buffer.dtype):
            raise InputError(f"the recorded array {name!r} matches no buffer of the launch")
        if not np.array_equal(raw_bytes(array), raw_bytes(buffer)):
            yield f"out/{name}", array


def keys_of(version: int) -> tuple[str, ...]:
    return KEYS if version == 1 else (*KEYS, *KEYS_OF_VERSION_2)


def _version_needed(description: dict[str, Any]) -> int:
    """The oldest that can hold the launch, so that earlier releases open all that they can."""
    maps = [m for a in description["args"] for m in (a.get("tensor_map", {}), *a.get("tensor_maps", {}).values())]
    has_newer_map = any(key in tensor_map for tensor_map in maps for key in _MAP_KEYS_OF_VERSION_2)
    return 2 if has_newer_map or any(key in description for key in KEYS_OF_VERSION_2) else 1


def _description(launch: Launch, views: dict[str, Any], is_recorded: bool) -> dict[str, Any]:
    kernel = launch.kernel
    description = {
        "version": 1,
        "entry": kernel.name,
        "grid": launch.grid,
        "block": launch.block,
        "shared_bytes": launch.shared_bytes,
        "args": [_argument(launch, argument) for argument in launch.args],
    }
    optional = {
        "cluster": launch.cluster if launch.is_clustered else None,
        "fmad": launch.fmad,
        "dtypes": {name: array.dtype.name for name, array in launch.buffers.items() if is_extension(array.dtype)},
        "views": views,
        "source": kernel.source,
        "addresses": {name: hex(at) for name, at in launch.addresses.items()} if needs_addresses(launch) else None,
        "variables": launch.variables,
        "cooperative": launch.cooperative,
    }
    description.update((key, value) for key, value in optional.items() if value)
    description["version"] = version = _version_needed(description)
    description.update((key, value) for key, value in launch.notes.items() if key not in keys_of(version))
    # This key is what tells a kernel that changed nothing from one that was never run.
    if is_recorded:
        description.setdefault("recorded", {})
    else:
        description.pop("recorded", None)
    return description


def _argument(launch: Launch, argument: Argument) -> dict[str, Any]:
    if argument is None:
        return {"null": True}
    if isinstance(argument, np.ndarray):
        return {"buffer": launch.name_of(argument)}
    if isinstance(argument, Scratch):
        return {"scratch": argument.nbytes}
    if isinstance(argument, TensorMap):
        return {"tensor_map": _tensor_map(launch, argument)}
    if isinstance(argument, Struct):
        return {
            "bytes": argument.data.hex(),
            "pointers": {str(at): launch.name_of(array) for at, array in argument.pointers.items()},
            "tensor_maps": {str(at): _tensor_map(launch, m) for at, m in argument.tensor_maps.items()},
        }
    if is_extension(argument.dtype) or not math.isfinite(argument.item()):
        return {"bytes": argument.tobytes().hex()}  # JSON has no infinity, and would lose a NaN's payload
    return {"scalar": argument.dtype.name, "value": argument.item()}


def _tensor_map(launch: Launch, tensor_map: TensorMap) -> dict[str, Any]:
    element = tensor_map.element
    description = {
        "buffer": launch.name_of(tensor_map.array),
        "dtype": "tf32" if element.name == "tf32" else str(element.dtype),
        "shape": tensor_map.shape,
        "strides": tensor_map.strides,
        "box": tensor_map.box,
        "swizzle": tensor_map.swizzle,
    }
    if set(tensor_map.element_strides) != {1}:
        description["element_strides"] = tensor_map.element_strides
    if tensor_map.nan_fill:
        description["nan_fill"] = True
    description.update((key, value) for key in _MAP_KEYS_OF_VERSION_2 if (value := getattr(tensor_map, key)))
    return description
