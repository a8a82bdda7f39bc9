"""Tensor maps, which are checked as lanewise's own are, and encoded as the simulator reads them."""

import re
from typing import Any

import numpy as np

from lanewise.ptx.launches.tensor_map import INTERLEAVES, SWIZZLES, TENSOR_MAP_BYTES, TensorMap
from lanewise.sim.engine import tensor_maps
from lanewise.specs.architectures import BLACKWELL
from lanewise.specs.errors import InputError, InputTypeError

from ..entry import Call
from ..table import ApiError, Needs, NotServed, Pointer, require, serves

_MAX_RANK, _MAP_ALIGNMENT = 5, 64
_PREFIX = "CU_TENSOR_MAP_DATA_TYPE_"
_NARROW_CODES = {"16U4_ALIGN8B": tensor_maps.B4_CODE, "16U4_ALIGN16B": tensor_maps.PADDED_B4_CODE}


@serves("cuTensorMapEncodeTiled", Needs.DRIVER)
def encode_tiled(call: Call, room: Pointer, element: int, rank: int, start: int, *rest: Pointer) -> None:
    shape, strides, box, *modes = rest
    _encode(call, room, element, rank, start, shape, strides, *modes, box=_outermost_first(box, rank))


@serves("cuTensorMapEncodeIm2col", Needs.DRIVER)
def encode_im2col(call: Call, room: Pointer, element: int, rank: int, start: int, *rest: Pointer) -> None:
    shape, strides, lower, upper, channels, pixels, *modes = rest
    corners = tuple(_outermost_first(corner, rank - 2) for corner in (lower, upper))
    _encode(call, room, element, rank, start, shape, strides, *modes, box=(pixels, channels), im2col=corners)


@serves("cuTensorMapReplaceAddress", Needs.DRIVER)
def replace_address(call: Call, room: Pointer, start: int) -> None:
    require(not start % 16)
    np.frombuffer(call.ffi.buffer(room), tensor_maps.DESCRIPTOR)["global_address"] = start


def _outermost_first(values: Pointer, count: int) -> list[int]:
    require(0 <= count <= _MAX_RANK and (values or not count))
    return list(values[0:count])[::-1] if count else []


def _encode(call: Call, room: Pointer, element: int, rank: int, start: int, *given: Pointer, **box: Any) -> None:
    shape, strides, steps, interleave, swizzle, _, fill = given
    name, atomicity = call.named("CUtensorMapDataType", element), 0
    extents, narrow = _outermost_first(shape, rank), _NARROW_CODES.get(name.removeprefix(_PREFIX))
    if narrow and call.process.arch.has(BLACKWELL) and rank and "im2col" not in box:
        require(not (extents[-1] | box["box"][-1]) % 2)  # it is checked as a map of bytes
        name, extents[-1], box["box"][-1] = f"{_PREFIX}UINT8", extents[-1] // 2, box["box"][-1] // 2
    if not (found := re.fullmatch(rf"{_PREFIX}([A-Z]+(\d+))(_FTZ)?", name)):
        raise NotServed(name)
    if swizzle >= len(SWIZZLES) and call.process.arch.has(BLACKWELL):  # the widest one, with each other atomicity
        swizzle, atomicity = len(SWIZZLES) - 1, swizzle - len(SWIZZLES) + 1
        require(atomicity <= tensor_maps.ATOM_64)
    require(rank and interleave < len(INTERLEAVES) and swizzle < len(SWIZZLES))
    require(not int(call.ffi.cast("uintptr_t", room)) % _MAP_ALIGNMENT)
    size, pitches = int(found[2]) // 8, _outermost_first(strides, rank - 1)
    require(not any(pitch % size for pitch in pitches))
    try:
        made = TensorMap(
            np.zeros(64, np.uint8)[start % 32 :],  # of the start, only its alignment is checked
            swizzle=SWIZZLES[swizzle],
            shape=extents,
            strides=[*(pitch // size for pitch in pitches), INTERLEAVES[interleave] // size or 1],
            dtype=found[1].lower(),
            element_strides=_outermost_first(steps, rank),
            nan_fill=bool(fill),
            ftz=bool(found[3]),
            interleave=INTERLEAVES[interleave],
            **box,
        )
    except (InputError, InputTypeError) as error:
        call.process.say(f"{call.name} fails: {error}")
        raise ApiError("InvalidValue") from None
    call.ffi.memmove(room, tensor_maps.encode(made, start), TENSOR_MAP_BYTES)
    fields = np.frombuffer(call.ffi.buffer(room), tensor_maps.DESCRIPTOR)
    fields["swizzle_atomicity"] = atomicity
    if narrow:
        fields["elemtype"] = narrow
        fields["global_dim"][0, 0], fields["box_dim"][0, 0] = 2 * made.shape[-1] - 1, 2 * made.box[-1] - 1
