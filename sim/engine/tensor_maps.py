"""The 128 bytes of a tensor map. NVIDIA's encoding is opaque, so the simulator has its own."""

from __future__ import annotations

import numpy as np

from lanewise.ptx.launches.tensor_map import INTERLEAVES, SWIZZLES, TENSOR_MAP_BYTES, TensorMap

# The fields that tensormap.replace names, with its codes. Dimensions are innermost first, and strides are in bytes.
REPLACEABLE = {
    "global_address": "i8",
    "global_stride": "5i8",
    "global_dim": "5u4",
    "box_dim": "5u2",  # of an im2col map, the channels and the pixels
    "element_stride": "5u1",
    "rank": "u1",
    "elemtype": "u1",
    "interleave_layout": "u1",
    "swizzle_mode": "u1",
    "fill_mode": "u1",
}
# As on a card, these hold one less than they mean: zeros are ones, and 32 bits reach 2^32.
COUNTS = ("global_dim", "box_dim", "element_stride")
_FIELDS = REPLACEABLE | {"is_tf32": "?", "is_im2col": "?", "lower_corner": "3i2", "upper_corner": "3i2"}
_FIELDS["swizzle_atomicity"] = "u1"  # which tensormap.replace names from sm_100 on
DESCRIPTOR = np.dtype({"names": list(_FIELDS), "formats": list(_FIELDS.values()), "itemsize": TENSOR_MAP_BYTES})

# By their codes. A descriptor never holds those of tf32, which is f32 and a flag that makes a load round.
ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16", "tf32", "tf32")
F32_CODE, F32_FTZ_CODE = 7, 8
TF32_CODES = {11: F32_CODE, 12: F32_FTZ_CODE}
# From sm_100 on there are 4-bit elements, of which 16 may be followed by 8 bytes of padding in shared memory, and
# 6-bit ones. The swizzle of 128 bytes may keep atoms of 32 or 64 bytes together, or also flip their halves.
B4_CODE, PADDED_B4_CODE, B6_CODE = 13, 14, 15
ATOM_32, FLIPPED_ATOM_32, ATOM_64 = 1, 2, 3

MARK = b"\x9dTMA map"  # ends each one that the host encodes, so that those in global memory can be found


def encode(tensor_map: TensorMap, address: int) -> bytes:
    element, rank = tensor_map.element, len(tensor_map.shape)
    fields = np.zeros((), DESCRIPTOR)
    fields["global_address"], fields["rank"] = address, rank - 1
    fields["global_stride"][: rank - 1] = [stride * element.size for stride in tensor_map.strides[-2::-1]]
    for name, counts in zip(COUNTS, (tensor_map.shape, tensor_map.box, tensor_map.element_strides), strict=True):
        fields[name][: len(counts)] = [count - 1 for count in reversed(counts)]
    if element.name in ("f32", "tf32"):
        fields["elemtype"], fields["is_tf32"] = F32_FTZ_CODE if tensor_map.ftz else F32_CODE, element.name == "tf32"
    else:
        fields["elemtype"] = ELEMENTS.index(element.name if element.name in ELEMENTS else f"u{element.bits}")
    fields["interleave_layout"] = INTERLEAVES.index(tensor_map.interleave)
    fields["swizzle_mode"] = SWIZZLES.index(tensor_map.swizzle)
    fields["fill_mode"] = tensor_map.nan_fill
    if tensor_map.im2col:
        fields["is_im2col"] = True
        for name, corner in zip(("lower_corner", "upper_corner"), tensor_map.im2col, strict=True):
            fields[name][: rank - 2] = corner[::-1]
    return fields.tobytes()[: -len(MARK)] + MARK


def element_name(fields: np.ndarray | np.void) -> str:
    """Narrow elements are moved as bytes."""
    return ELEMENTS[code] if (code := int(fields["elemtype"])) < len(ELEMENTS) else "u8"


def counts(fields: np.ndarray | np.void, name: str) -> np.ndarray:
    """One of `COUNTS`, as it is meant."""
    return fields[name].astype(np.int64) + 1
