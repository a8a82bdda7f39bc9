"""Finds the PTX in what a program loads: text, a fatbin, or a cubin whose source is known."""

from __future__ import annotations

import ctypes
import hashlib
import io
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cramjam

from lanewise.ptx.launches.writer import replacing
from lanewise.specs.architectures import Architecture, runs_on
from lanewise.specs.errors import LanewiseError
from lanewise.specs.folders import cache_folder

from .table import ApiError

_WRAPPER = struct.Struct("<iiQQ")  # __fatBinC_Wrapper_t: a magic number, a version, the fatbin, and those it links
_FATBIN = struct.Struct("<IHHQ")  # a magic number, a version, and the sizes of this header and of the entries
_ENTRY = struct.Struct("<H2xIQI8xI24xQ")  # kind, header size, padded size, compressed size, target, and plain size
_ELF = struct.Struct("<32xQQ6xHHHH")  # where the program and section headers are, with the size and number of each
_WRAPPER_MAGIC, _FATBIN_MAGIC, _ELF_MAGIC, _ZSTD_MAGIC = b"\xb1CbF", b"P\xedU\xba", b"\x7fELF", b"(\xb5/\xfd"
_PTX, _CUBIN, _LINKED = 1, 2, 2
# The attributes in a cubin's .nv.info that give a symbol's registers and its stack, each by its header.
_RESOURCES = {"registers": b"\x04\x2f\x08\x00", "stack": b"\x04\x12\x08\x00"}
_TARGET = re.compile(r"^\s*\.target\s+(sm_\d+[af]?)", re.M)

_sources: dict[str, list[str]] = {}


@dataclass(frozen=True)
class Image:
    texts: list[str]  # the modules of PTX to link; none if there is only machine code
    cubin: bytes | None = None  # for this card


def image_at(address: int, arch: Architecture) -> Image:
    start = ctypes.string_at(address, 4)
    if start == _WRAPPER_MAGIC:
        _, version, data, parts = _WRAPPER.unpack(ctypes.string_at(address, _WRAPPER.size))
        whole = image_at(data, arch)
        if version != _LINKED:
            return whole
        found: list[list[str]] = []
        while part := ctypes.c_uint64.from_address(parts + 8 * len(found)).value:
            found.append(image_at(part, arch).texts)
        return Image([text for texts in found for text in texts] if all(found) else whole.texts, whole.cubin)
    if start == _FATBIN_MAGIC:
        size = sum(_FATBIN.unpack(ctypes.string_at(address, _FATBIN.size))[2:])
    else:
        size = _elf_size(ctypes.string_at(address, _ELF.size)) if start == _ELF_MAGIC else -1
    return image_of(ctypes.string_at(address, size), arch)


def image_of(data: bytes, arch: Architecture) -> Image:
    if data.startswith(_FATBIN_MAGIC):
        return _best_in_fatbin(data, arch)
    if data.startswith(_ELF_MAGIC):
        return Image(source_of(data), data)
    if b".version" not in data:
        raise ApiError("InvalidKernelImage")
    return Image([_text(data)])


def _text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="replace")


def _best_in_fatbin(data: bytes, arch: Architecture) -> Image:
    """The code for the newest target that the card runs. A cubin stands for its source."""
    entries = [e for e in _entries(data) if e[0] <= arch.number and (e[1] or e[0] // 10 == arch.number // 10)]
    entries.sort(key=lambda entry: entry[:2], reverse=True)
    cubin = next((_unpacked(*rest) for _, is_ptx, *rest in entries if not is_ptx), None)
    for _, is_ptx, *rest in entries:
        texts = [_text(_unpacked(*rest))] if is_ptx else source_of(_unpacked(*rest))
        if texts and fits(texts, arch):
            return Image(texts, cubin)
    return Image([], cubin)


def fits(texts: list[str], arch: Architecture) -> bool:
    return all(runs_on(found[1], arch.name) for found in map(_TARGET.search, texts) if found)


def _entries(data: bytes) -> Iterator[tuple[int, bool, bytes, int]]:
    """The target of each, whether it is PTX, its bytes, and their size once unpacked."""
    _, _, at, size = _FATBIN.unpack_from(data)
    end = min(at + size, len(data))
    while at + _ENTRY.size <= end:
        kind, header, padded, packed, target, plain = _ENTRY.unpack_from(data, at)
        if kind in (_PTX, _CUBIN):
            yield target, kind == _PTX, data[at + header : at + header + (packed or padded)], plain if packed else 0
        at += max(header + padded, _ENTRY.size)


def _unpacked(*entry: Any) -> bytes:
    data, size = entry
    try:
        if size and data.startswith(_ZSTD_MAGIC):
            return bytes(cramjam.zstd.decompress(data))
        return bytes(cramjam.lz4.decompress_block(data, output_len=size)) if size else data
    except cramjam.DecompressionError:
        raise ApiError("InvalidKernelImage") from None


def _elf_size(data: bytes) -> int:
    programs, sections, *sizes = _ELF.unpack_from(data)
    return max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])


def _kept_at(cubin: bytes) -> Path:
    return cache_folder() / "cubins" / hashlib.sha256(cubin[: _elf_size(cubin)]).hexdigest()


def remember_source(cubin: bytes, texts: list[str]) -> None:
    """On disk too, since programs keep their cubins from one run to the next."""
    path = _kept_at(cubin)
    _sources[path.name] = texts
    with suppress(OSError, LanewiseError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(cramjam.gzip.compress("\0".join(texts).encode()))


def source_of(cubin: bytes) -> list[str]:
    """As its compiler was seen to make it, or else as -lineinfo and -G put it inside, which is without source lines."""
    path = _kept_at(cubin)
    with suppress(OSError, cramjam.DecompressionError):
        return _sources.get(path.name) or bytes(cramjam.gzip.decompress(path.read_bytes())).decode().split("\0")
    sections = _elf(cubin).iter_sections()
    found = (each.data() for each in sections if each.name.startswith(".nv_debug_ptx_txt"))
    return [data.replace(b"\0", b"\n").decode(errors="replace") for data in found]


def _elf(cubin: bytes) -> Any:
    from elftools.elf.elffile import ELFFile

    return ELFFile(io.BytesIO(cubin))


def resources_in(cubin: bytes) -> dict[tuple[str, str], int]:
    """By the name of a kernel and that of one of `_RESOURCES`."""
    elf = _elf(cubin)
    info, symbols = elf.get_section_by_name(".nv.info"), elf.get_section_by_name(".symtab")
    records = struct.iter_unpack(
        "<4sII", b"".join(re.findall(b"\x04.\x08\x00.{8}", info.data() if info else b"", re.S))
    )
    kinds = {header: name for name, header in _RESOURCES.items()}
    return {(symbols.get_symbol(at).name, kinds[header]): value for header, at, value in records if header in kinds}
