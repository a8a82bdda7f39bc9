"""Reads launch files. Nothing is unpickled or extracted, and sizes are checked before memory is taken."""

from __future__ import annotations

import io
import json
import math
import os
import re
import tokenize
import warnings
import zipfile
import zlib
from typing import IO, Any

import numpy as np

from lanewise.ptx.kernel import Kernel, decode
from lanewise.ptx.limits import MAX_DESCRIPTION_BYTES, MAX_PTX_BYTES, MAX_UNPACKED_BYTES
from lanewise.specs.errors import InputError, InputTypeError, LanewiseError, UnsupportedError
from lanewise.specs.host import in_default_mode
from lanewise.specs.types import named_dtype

from .addresses import is_lasting, window_address, window_of
from .arrays import raw_bytes
from .launch import Launch
from .memory_image import allocations
from .tensor_map import TensorMap
from .values import Scratch, Struct
from .writer import FORMAT_VERSION, keys_of

# What zipfile and its decompressors raise for a damaged or encrypted archive.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)
_JSON_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "true or false"}
_REQUIRED = object()
_CHUNK = 1 << 24


def read_launch(path: str | os.PathLike[str]) -> Launch:
    if not isinstance(path, str | os.PathLike):
        raise InputTypeError(f"a launch is loaded from a path, not a {type(path).__name__}")
    return _read(os.fspath(path), os.fspath(path))


def from_bytes(data: bytes) -> Launch:
    return _read(io.BytesIO(data), "the launch file")


@in_default_mode
def _read(file: str | IO[bytes], name: str) -> Launch:
    try:
        with zipfile.ZipFile(file) as archive:
            return _Reader(archive).launch()
    except LanewiseError as error:
        raise (UnsupportedError if isinstance(error, UnsupportedError) else InputError)(f"{name}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from None
    except (*_DAMAGE, OverflowError) as error:
        raise InputError(f"{name} is not a launch file, or is damaged: {error}") from None
    except MemoryError:
        raise InputError(f"{name} does not fit in memory") from None


def _field(owner: Any, key: str, kind: type, default: Any = _REQUIRED) -> Any:
    if not isinstance(owner, dict):
        raise InputError(f"launch.json has {json.dumps(owner)[:60]} where an object with {key!r} belongs")
    value = owner.get(key)
    if value is None:
        if default is _REQUIRED:
            raise InputError(f"launch.json lacks {key!r}")
        return default
    if kind is not object and type(value) is not kind:
        raise InputError(f"{key!r} in launch.json must be {_JSON_KINDS[kind]}, not {json.dumps(value)[:60]}")
    return value


class _Reader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        infos = [info for info in archive.infolist() if not info.filename.startswith("__MACOSX/")]
        unpacked = sum(info.file_size for info in infos)
        if unpacked > MAX_UNPACKED_BYTES:
            raise InputError(f"it unpacks to {unpacked} bytes, over the limit of {MAX_UNPACKED_BYTES >> 30} GiB")
        # zipfile unpacks the other methods with no bound on the memory that it takes.
        if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in infos):
            raise InputError("its members must be stored or deflated, which is what zip does by default")
        # A launch file that was unpacked and zipped again may have gained a folder, or Windows' separators.
        paths = {info.filename.replace("\\", "/"): info for info in infos}
        tops = [path.removesuffix("launch.json") for path in paths if path.rpartition("/")[2] == "launch.json"]
        top = tops[0] if len(tops) == 1 else ""
        self.members = {path.removeprefix(top): info for path, info in paths.items()}
        self.buffers: dict[str, np.ndarray] = {}

    def launch(self) -> Launch:
        everything = self._description()
        keys = keys_of(_field(everything, "version", int, 1))
        spec = {key: value for key, value in everything.items() if key in keys}
        source = _field(spec, "source", str, None)
        kernel = Kernel.from_text(self._text("kernel.ptx", MAX_PTX_BYTES), _field(spec, "entry", str, None), source)
        self._read_buffers(_field(spec, "dtypes", dict, {}), _field(spec, "views", dict, {}))
        launch = Launch(
            kernel,
            _field(spec, "grid", object),
            _field(spec, "block", object),
            [self._argument(argument) for argument in _field(spec, "args", list)],
            _field(spec, "shared_bytes", int, 0),
            _field(spec, "cluster", object, None),
            _field(spec, "fmad", bool, False),
            buffers=self.buffers,
            variables={self._name(name): self._buffer(name) for name in _field(spec, "variables", list, [])},
            cooperative=_field(spec, "cooperative", bool, False),
        )
        launch.addresses = {self._name(name): _address(at) for name, at in _field(spec, "addresses", dict, {}).items()}
        _check_addresses(launch)
        launch.notes = {key: value for key, value in everything.items() if key not in keys}
        if _field(everything, "recorded", dict, None) is not None or self._names("out"):
            launch.recorded = self._recorded()
        return launch

    def _text(self, member: str, limit: int) -> str:
        if member not in self.members:
            raise InputError(f"it has no {member}")
        if self.members[member].file_size > limit:
            raise InputError(f"{member} is longer than the limit of {limit >> 20} MiB")
        with self.archive.open(self.members[member]) as stream:
            return decode(stream.read(limit)).removeprefix("\ufeff")

    def _description(self) -> dict[str, Any]:
        text = self._text("launch.json", MAX_DESCRIPTION_BYTES)
        try:
            spec = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"launch.json is not valid JSON: {error}") from None
        version = _field(spec, "version", int, 1)
        if not 1 <= version <= FORMAT_VERSION:
            raise UnsupportedError(
                f"it is a launch file of version {version}, and this release reads up to version {FORMAT_VERSION}"
            )
        return spec

    def _names(self, folder: str) -> list[str]:
        paths = (path for path in self.members if path.startswith(f"{folder}/") and path.endswith(".npy"))
        return [path[len(folder) + 1 : -len(".npy")] for path in paths]

    def _array(self, member: str) -> np.ndarray:
        if member not in self.members:
            raise InputError(f"it has no {member}")
        info = self.members[member]
        with self.archive.open(info) as stream:
            shape, fortran_order, dtype = _npy_header(stream, member)
            size = math.prod(shape) * dtype.itemsize
            if min(shape, default=0) < 0 or size != info.file_size - stream.tell():
                raise InputError(f"{member} does not hold the {shape} array of {dtype} that its header describes")
            data = np.empty(size, np.uint8)
            for start in range(0, size, _CHUNK):
                data[start : start + _CHUNK] = np.frombuffer(stream.read(_CHUNK), np.uint8).reshape(
                    min(_CHUNK, size - start)
                )
        array = np.ndarray(shape, dtype, data, order="F" if fortran_order else "C")
        return np.asarray(array, dtype.newbyteorder("="), order="C")

    def _read_buffers(self, dtypes: dict[str, Any], views: dict[str, Any]) -> None:
        self.buffers = {name: self._array(f"in/{name}.npy") for name in self._names("in")}
        for name, type_name in dtypes.items():
            stored, dtype = self._buffer(name), named_dtype(type_name, f"buffer {name}")
            if dtype.itemsize != stored.itemsize:
                raise InputError(f"buffer {name} is stored as {stored.dtype}, which cannot hold {dtype}")
            self.buffers[name] = stored.view(dtype)
        memories: dict[int, np.ndarray] = {}
        for name, place in views.items():
            stored, index = self._buffer(name), _field(place, "memory", int)
            if index not in memories:
                memories[index] = raw_bytes(self._array(f"memory/{index}.npy")).reshape(-1)
            self.buffers[name] = _placed(name, stored, memories[index], place)

    def _recorded(self) -> dict[str, np.ndarray]:
        changed = {}
        for name in self._names("out"):
            buffer, array = self._buffer(name), self._array(f"out/{name}.npy")
            if (array.shape, array.itemsize) != (buffer.shape, buffer.itemsize):
                raise InputError(f"out/{name}.npy differs from in/{name}.npy in shape or type")
            changed[name] = array.view(buffer.dtype)
        return {name: changed[name] if name in changed else array.copy() for name, array in self.buffers.items()}

    def _buffer(self, name: Any) -> np.ndarray:
        return self.buffers[self._name(name)]

    def _name(self, name: Any) -> str:
        if not isinstance(name, str) or name not in self.buffers:
            raise InputError(f"it names the buffer {name!r}, but has no in/{name}.npy")
        return name

    def _argument(self, spec: Any) -> Any:
        if isinstance(spec, dict):
            if "buffer" in spec:
                return self._buffer(spec["buffer"])
            if "scalar" in spec:
                return _scalar(named_dtype(spec["scalar"], "a scalar"), _field(spec, "value", object))
            if spec.get("null") is True:
                return None
            if "scratch" in spec:
                return Scratch(_field(spec, "scratch", int))
            if "tensor_map" in spec:
                return self._tensor_map(spec["tensor_map"])
            if "bytes" in spec:
                return self._struct(spec)
        raise InputError(f"{json.dumps(spec)[:60]} in launch.json is not a form of argument")

    def _struct(self, spec: dict[str, Any]) -> Struct:
        text, pointers, maps = (
            _field(spec, "bytes", str),
            _field(spec, "pointers", dict, {}),
            _field(spec, "tensor_maps", dict, {}),
        )
        try:
            data, offsets = bytes.fromhex(text), {key: int(key) for key in (*pointers, *maps)}
        except ValueError:
            raise InputError("a struct needs hexadecimal bytes and decimal offsets") from None
        return Struct(
            data,
            {offsets[key]: self._buffer(name) for key, name in pointers.items()},
            {offsets[key]: self._tensor_map(tensor_map) for key, tensor_map in maps.items()},
        )

    def _tensor_map(self, spec: Any) -> TensorMap:
        return TensorMap(
            self._buffer(_field(spec, "buffer", str)),
            _field(spec, "box", list),
            _field(spec, "swizzle", int, 0),
            shape=_field(spec, "shape", list, None),
            strides=_field(spec, "strides", list, None),
            dtype=_field(spec, "dtype", str, None),
            element_strides=_field(spec, "element_strides", list, None),
            nan_fill=_field(spec, "nan_fill", bool, False),
            ftz=_field(spec, "ftz", bool, False),
            interleave=_field(spec, "interleave", int, 0),
            im2col=_field(spec, "im2col", list, None),
        )


def _address(text: Any) -> int:
    if not (isinstance(text, str) and re.fullmatch(r"0x[0-9a-fA-F]{1,16}", text)):
        raise InputError(f"{json.dumps(text)[:60]} in launch.json is not an address in hexadecimal")
    return int(text, 16)


def _check_addresses(launch: Launch) -> None:
    windows = set()
    for allocation in allocations(launch) if launch.addresses else ():
        if allocation.address is not None:
            window = window_of(allocation.address)
            fits = is_lasting(window) and allocation.address == window_address(window) + allocation.skew
            if not fits or window in windows:
                raise InputError(f"{allocation.name} is at {allocation.address:#x}, where no device would have put it")
            windows.add(window)


def _npy_header(stream: IO[bytes], member: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        with warnings.catch_warnings(action="ignore"):
            first = np.lib.format.read_magic(stream) == (1, 0)
            header = (np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0)(stream)
    except (ValueError, TypeError, IndexError, SyntaxError, tokenize.TokenError) as error:
        raise InputError(f"{member} is not a .npy file: {error}") from None
    dtype = header[2]
    if dtype.hasobject:
        raise InputError(f"{member} holds pickled objects, which are never loaded")
    if not dtype.itemsize or dtype.subdtype:
        raise InputError(f"{member} has dtype {dtype}, which a GPU cannot hold")
    return header


def _placed(name: str, stored: np.ndarray, memory: np.ndarray, place: dict[str, Any]) -> np.ndarray:
    """A view of `memory` that holds the stored buffer."""
    offset, strides = _field(place, "offset", int), _field(place, "strides", list)
    if len(strides) != stored.ndim or any(type(stride) is not int for stride in strides):
        raise InputError(f"the view {name} needs one integer stride for each of its {stored.ndim} dimensions")
    reaches = [stride * (extent - 1) for stride, extent in zip(strides, stored.shape, strict=True)]
    low, high = offset + sum(min(r, 0) for r in reaches), offset + sum(max(r, 0) for r in reaches) + stored.itemsize
    if not stored.size or low < 0 or high > memory.size:
        raise InputError(f"the view {name} does not lie within its memory of {memory.size} bytes")
    view = np.ndarray(stored.shape, stored.dtype, memory, offset, strides)
    view[...] = stored
    return view


def _scalar(dtype: np.dtype, value: Any) -> np.generic:
    if isinstance(value, int) or (isinstance(value, float) and dtype.kind not in "biu"):
        try:
            with np.errstate(over="raise"):
                return dtype.type(value)
        except (OverflowError, FloatingPointError, TypeError):
            pass
    raise InputError(f"{json.dumps(value)[:60]} in launch.json is not a value of {dtype}")
