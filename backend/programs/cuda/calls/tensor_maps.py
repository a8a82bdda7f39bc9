"""Tensor maps, which are checked as lanewise's own are, and encoded as the simulator reads them."""

import re
from typing import Any

import numpy as np

from lanewise.ptx.launches.tensor_map import INTERLEAVES, SWIZZLES, TENSOR_MAP_BYTES, TensorMap
from lanewise.sim.engine import tensor_maps
from lanewise.specs.errors import InputError, InputTypeError

from ..entry import Call
from ..table import ApiError, Needs, NotServed, Pointer, require, serves

_MAX_RANK, _MAP_ALIGNMENT = 5, 64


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
    name = call.named("CUtensorMapDataType", element)
    if not (found := re.fullmatch(r"CU_TENSOR_MAP_DATA_TYPE_([A-Z]+(\d+))(_FTZ)?", name)):
        raise NotServed(name)
    require(rank and interleave < len(INTERLEAVES) and swizzle < len(SWIZZLES))
    require(not int(call.ffi.cast("uintptr_t", room)) % _MAP_ALIGNMENT)
    size, pitches = int(found[2]) // 8, _outermost_first(strides, rank - 1)
    require(not any(pitch % size for pitch in pitches))
    try:
        made = TensorMap(
            np.zeros(64, np.uint8)[start % 32 :],  # of the start, only its alignment is checked
            swizzle=SWIZZLES[swizzle],
            shape=_outermost_first(shape, rank),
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
