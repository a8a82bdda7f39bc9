"""Copies and fills, of bytes, rows and slices."""

import numpy as np

from ..allocations import MemoryKind
from ..entry import Call
from ..streams import CudaStream
from ..table import NotServed, Pointer, require, serves
from ..work import Fill, Transfer, Work, box_at
from .modules import symbol

Shape = tuple[int, int, int]  # slices, rows and bytes
End = tuple[int, int, int]  # a pointer, and the pitches of slices and of rows

_DEFAULT = 4  # cudaMemcpyDefault. In the other kinds, bit 0 is set for a target on the card, and bit 1 for a source.
_TO_DEVICE, _FROM_DEVICE = 1, 2


def _both(names: str) -> str:
    return " ".join(f"{name} {name}Async" for name in names.split())


def transfer(call: Call, target: End, source: End, shape: Shape, kind: int) -> Work:
    require(0 <= kind <= _DEFAULT, "InvalidMemcpyDirection", "InvalidValue")
    if not all(shape):
        return Work()
    for _, slices, rows in (target, source):
        require(shape[1] == 1 or rows >= shape[2], "InvalidPitchValue", "InvalidValue")
        require(shape[0] == 1 or slices >= rows * shape[1], "InvalidPitchValue", "InvalidValue")
        require(rows >= shape[2] or not rows)
    to, of = (box_at(call.process.memory, end[0], shape, end[1:]) for end in (target, source))
    require((to.block or not kind & _TO_DEVICE) and (of.block or not kind & _FROM_DEVICE))
    return Transfer(call.name, to, of)


def fill(call: Call, target: End, shape: Shape, value: int, size: int = 1) -> Work:
    if not all(shape):
        return Work()
    require(shape[1] == 1 or target[2] >= shape[2])
    require(size in (1, 2, 4) and not target[0] % size and not target[2] % size)
    box = box_at(call.process.memory, target[0], shape, target[1:])
    require(box.block)
    return Fill(call.name, box, np.dtype(f"u{size}").type(value % (1 << 8 * size)))


def _submit(call: Call, work: Work, stream: CudaStream | None) -> None:
    """Even a call that is not Async returns at once if it touches only the card's memory."""
    process, kinds = call.process, []
    if isinstance(work, Transfer | Fill):
        boxes = (work.target, work.source) if isinstance(work, Transfer) else (work.target,)
        kinds = [box.block and process.memory.kind_of(box.block) for box in boxes]
    if stream:  # the host waits only for what comes into its pageable memory
        waits = kinds[:1] == [None] and not stream.capture
    else:
        waits = any(kind is not MemoryKind.DEVICE for kind in kinds)
    stream = stream or call.stream()
    process.streams.submit(process, stream, work)
    if waits:
        process.wait(stream.timeline.clock)


@serves(_both("cudaMemcpy"))
def copy(call: Call, target: int, source: int, size: int, kind: int, stream: CudaStream | None = None) -> None:
    _submit(call, transfer(call, (target, 0, 0), (source, 0, 0), (1, 1, size), kind), stream)


@serves(_both("cuMemcpy cuMemcpyHtoD cuMemcpyDtoH cuMemcpyDtoD"))
def driver_copy(call: Call, target: int, source: int, size: int, stream: CudaStream | None = None) -> None:
    kind = _TO_DEVICE * ("toD" in call.name) + _FROM_DEVICE * ("Dto" in call.name)
    copy(call, target, source, size, kind, stream)


@serves("cudaMemcpyBatchAsync cuMemcpyBatchAsync")
def copy_batch(call: Call, targets: Pointer, sources: Pointer, sizes: Pointer, count: int, *rest: Pointer) -> None:
    for index in range(count):
        copy(call, targets[index], sources[index], sizes[index], _DEFAULT, call.stream(rest[-1]))


@serves(_both("cudaMemcpyPeer"))
def copy_between_cards(
    call: Call, target: int, to: int, source: int, of: int, size: int, stream: CudaStream | None = None
) -> None:
    require(to == of == 0, "InvalidDevice")
    copy(call, target, source, size, _DEFAULT, stream)


def symbol_place(call: Call, shadow: int, size: int, offset: int, kind: int, side: int) -> int:
    block = symbol(call, shadow)
    require(offset + size <= block.array().nbytes)
    require(kind == _DEFAULT or kind & side, "InvalidMemcpyDirection")
    return block.address + offset


@serves(_both("cudaMemcpyToSymbol"))
def copy_to_symbol(
    call: Call, shadow: int, source: int, size: int, offset: int, kind: int, stream: CudaStream | None = None
) -> None:
    copy(call, symbol_place(call, shadow, size, offset, kind, _TO_DEVICE), source, size, kind, stream)


@serves(_both("cudaMemcpyFromSymbol"))
def copy_from_symbol(
    call: Call, target: int, shadow: int, size: int, offset: int, kind: int, stream: CudaStream | None = None
) -> None:
    copy(call, target, symbol_place(call, shadow, size, offset, kind, _FROM_DEVICE), size, kind, stream)


@serves(_both("cudaMemcpy2D"))
def copy_rows(
    call: Call,
    target: int,
    target_pitch: int,
    source: int,
    source_pitch: int,
    width: int,
    height: int,
    kind: int,
    stream: CudaStream | None = None,
) -> None:
    ends = (target, 0, target_pitch), (source, 0, source_pitch)
    _submit(call, transfer(call, *ends, (1, height, width), kind), stream)


def box_transfer(call: Call, given: Pointer) -> Work:
    """From a cudaMemcpy3DParms, a CUDA_MEMCPY3D or a CUDA_MEMCPY2D."""
    if given.srcArray or given.dstArray:
        raise NotServed("a CUDA array")
    if call.is_driver:
        shape = getattr(given, "Depth", 1), given.Height, given.WidthInBytes
        return transfer(call, _driver_end(call, given, "dst"), _driver_end(call, given, "src"), shape, _DEFAULT)
    require(given.dstPtr.ptr and given.srcPtr.ptr)
    target, source = (
        _end(pitched.ptr, pitched.pitch, pitched.ysize, at.x, at.y, at.z)
        for pitched, at in ((given.dstPtr, given.dstPos), (given.srcPtr, given.srcPos))
    )
    return transfer(call, target, source, (given.extent.depth, given.extent.height, given.extent.width), given.kind)


def _driver_end(call: Call, given: Pointer, side: str) -> End:
    is_host = getattr(given, f"{side}MemoryType") == call.constant("CU_MEMORYTYPE_HOST")
    names = "Host" if is_host else "Device", "Pitch", "Height", "XInBytes", "Y", "Z"
    return _end(*(getattr(given, side + name, 0) for name in names))


def _end(pointer: int, pitch: int, height: int, x: int, y: int, z: int) -> End:
    return pointer + (z * height + y) * pitch + x, pitch * height, pitch


@serves(_both("cudaMemcpy3D cuMemcpy3D cuMemcpy2D") + " cuMemcpy2DUnaligned")
def copy_box(call: Call, given: Pointer, stream: CudaStream | None = None) -> None:
    _submit(call, box_transfer(call, given), stream)


def _element_bytes(call: Call) -> int:
    return 4 if "D32" in call.name else 2 if "D16" in call.name else 1


@serves(_both("cudaMemset cuMemsetD8 cuMemsetD16 cuMemsetD32"))
def fill_bytes(call: Call, target: int, value: int, count: int, stream: CudaStream | None = None) -> None:
    fill_rows(call, target, 0, value, count, 1, stream)


@serves(_both("cudaMemset2D cuMemsetD2D8 cuMemsetD2D16 cuMemsetD2D32"))
def fill_rows(
    call: Call, target: int, pitch: int, value: int, width: int, height: int, stream: CudaStream | None = None
) -> None:
    size = _element_bytes(call)
    _submit(call, fill(call, (target, 0, pitch), (1, height, width * size), value, size), stream)


@serves(_both("cudaMemset3D"))
def fill_box(call: Call, pitched: Pointer, value: int, extent: Pointer, stream: CudaStream | None = None) -> None:
    target = _end(pitched.ptr, pitched.pitch, pitched.ysize, 0, 0, 0)
    _submit(call, fill(call, target, (extent.depth, extent.height, extent.width), value), stream)
