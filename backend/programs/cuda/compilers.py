"""Watches NVRTC and nvJitLink make cubins, so that the PTX of each is known when the program loads it."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_size_t
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lanewise.backend.programs.hooks import inherited_installation
from lanewise.specs.architectures import architecture

from .images import image_of, remember_source
from .native.libraries import RELEASES, WATCHED
from .table import ApiError

_Real = Callable[..., int]  # calls the library's function whose name ends as the first argument says


@dataclass
class _Link:
    options: list[bytes]
    inputs: list[tuple[int, bytes]] = field(default_factory=list)  # the nvJitLinkInputType of each, and its bytes


_links: dict[int, _Link] = {}


def watcher(name: str) -> Any:
    """A callback that calls the real function, and then looks at what it did."""
    library = "nvrtc" if name.startswith("nvrtc") else "nvJitLink"
    prefix, _, rest = name.partition(library)
    verb, mark, release = rest.partition("_")

    def real(verb: str, *arguments: Any) -> int:
        function = _loaded(library)[f"{prefix}{library}{verb}{mark}{release}"]
        return function(*(c_size_t(each) if isinstance(each, int) else each for each in arguments))

    def watch(*arguments: int) -> int:
        code = real(verb, *arguments)
        try:
            if not code:
                _AFTER[verb](real, *arguments)
        except Exception as error:
            print(f"lanewise: the PTX behind {name} could not be kept: {error!r}", file=sys.stderr)
        return code

    return ctypes.CFUNCTYPE(ctypes.c_int, *[c_size_t] * WATCHED[name])(watch)


def _loaded(library: str) -> ctypes.CDLL:
    for release in RELEASES:
        with suppress(OSError):
            return ctypes.CDLL(f"lib{library}.so.{release}", os.RTLD_NOLOAD | os.RTLD_LAZY)
    raise OSError(f"lib{library} is not loaded")


def _output(real: _Real, what: str, handle: int) -> bytes:
    size = c_size_t()
    if real(f"Get{what}Size", handle, byref(size)) or not size.value:
        return b""
    real(f"Get{what}", handle, data := ctypes.create_string_buffer(size.value))
    return data.raw


def _remember(real: _Real, what: str, handle: int, cubin: int, texts: list[str]) -> None:
    real(f"Get{what}Size", handle, byref(size := c_size_t()))
    if size.value and texts:
        remember_source(ctypes.string_at(cubin, size.value), texts)


def _texts(data: bytes) -> list[str]:
    with suppress(ApiError):
        return image_of(data, architecture(inherited_installation().settings.arch)).texts
    return []


def _compiled(real: _Real, program: int, cubin: int) -> None:
    _remember(real, "CUBIN", program, cubin, _texts(_output(real, "PTX", program)))


def _created(real: _Real, handle: int, count: int, options: int) -> None:
    given: Any = (ctypes.c_char_p * (count % 2**32)).from_address(options) if options else []
    _links[c_size_t.from_address(handle).value] = _Link(list(given))


def _added_data(real: _Real, handle: int, kind: int, data: int, size: int, name: int) -> None:
    _links[handle].inputs.append((kind, ctypes.string_at(data, size)))


def _added_file(real: _Real, handle: int, kind: int, path: int) -> None:
    _links[handle].inputs.append((kind, Path(os.fsdecode(ctypes.string_at(path))).read_bytes()))


def _linked(real: _Real, handle: int, cubin: int) -> None:
    """With link-time optimisation, a second link gives the PTX of the inputs that are not PTX already."""
    link = _links.pop(handle, None) or _Link([])
    found = [_texts(data) for _, data in link.inputs]
    if b"-lto" in link.options:
        options, second = [*link.options, b"-ptx"], c_size_t()
        real("Create", byref(second), len(options), (ctypes.c_char_p * len(options))(*options))
        for (kind, data), texts in zip(link.inputs, found, strict=True):
            if not texts:
                real("AddData", second, kind, data, len(data), b"input")
        if not real("Complete", second):
            found.append(_texts(_output(real, "LinkedPtx", second.value)))
        real("Destroy", byref(second))
    _remember(real, "LinkedCubin", handle, cubin, [text for texts in found for text in texts])


_AFTER: dict[str, Callable[..., None]] = {
    "GetCUBIN": _compiled,
    "Create": _created,
    "AddData": _added_data,
    "AddFile": _added_file,
    "GetLinkedCubin": _linked,
}
