"""The 128 bytes of a tensor map. NVIDIA's encoding is opaque, so the simulator has its own."""

from __future__ import annotations

import numpy as np

from lanewise.ptx.launches.tensor_map import SWIZZLES, TensorMap

# The fields that tensormap.replace names, with its codes. Dimensions are innermost first, and strides are in bytes.
DESCRIPTOR = np.dtype(
    {
        "names": [
            "global_address",
            "global_stride",
            "global_dim",
            "box_dim",
            "element_stride",
            "rank",
            "elemtype",
            "interleave_layout",
            "swizzle_mode",
            "fill_mode",
        ],
        "formats": ["i8", "5i8", "5u4", "5u2", "5u1", "u1", "u1", "u1", "u1", "u1"],
        "offsets": [0, 8, 48, 68, 78, 83, 84, 85, 86, 87],
        "itemsize": 128,
    }
)
ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16", "tf32", "tf32")
FLUSHING_ELEMENTS = (8, 12)


MARK = b"\x9dTMA map"  # ends each one that the host encodes, so that those in global memory can be found


def encode(tensor_map: TensorMap, address: int) -> bytes:
    element, rank = tensor_map.element, len(tensor_map.shape)
    fields = np.zeros((), DESCRIPTOR)
    fields["global_address"], fields["rank"] = address, rank - 1
    fields["global_dim"][:rank] = tensor_map.shape[::-1]
    fields["global_stride"][: rank - 1] = [stride * element.size for stride in tensor_map.strides[-2::-1]]
    fields["box_dim"][:rank] = tensor_map.box[::-1]
    fields["element_stride"][:rank] = tensor_map.element_strides[::-1]
    fields["elemtype"] = ELEMENTS.index(element.name if element.name in ELEMENTS else f"u{element.bits}")
    fields["swizzle_mode"] = SWIZZLES.index(tensor_map.swizzle)
    fields["fill_mode"] = tensor_map.nan_fill
    return fields.tobytes()[: -len(MARK)] + MARK
