"""From the simulator's tensor map to the driver call that makes a card's."""

from __future__ import annotations

import numpy as np

from lanewise.ptx.launches.tensor_map import INTERLEAVES, SWIZZLES
from lanewise.sim.engine.tensor_maps import COUNTS, DESCRIPTOR, ELEMENTS, F32_FTZ_CODE, counts

from .driver import MapArguments

_KINDS = {"u": "UINT", "s": "INT", "f": "FLOAT", "bf": "BFLOAT", "tf": "TFLOAT"}


def map_arguments(descriptor: bytes) -> MapArguments:
    """For a descriptor that `sim.engine.tensor_maps.encode` made."""
    fields = np.frombuffer(descriptor, DESCRIPTOR)[0]
    rank, element = int(fields["rank"]) + 1, "tf32" if fields["is_tf32"] else ELEMENTS[fields["elemtype"]]
    kind = element.rstrip("0123456789")
    shape, box, element_strides = (tuple(counts(fields, name)[:rank].tolist()) for name in COUNTS)
    lower, upper = (tuple(fields[name][: rank - 2].tolist()) for name in ("lower_corner", "upper_corner"))
    return MapArguments(
        _KINDS[kind] + element.removeprefix(kind) + ("_FTZ" if fields["elemtype"] == F32_FTZ_CODE else ""),
        int(fields["global_address"]),
        shape,
        tuple(fields["global_stride"][: rank - 1].tolist()),
        box[:2] if fields["is_im2col"] else box,
        element_strides,
        INTERLEAVES[fields["interleave_layout"]],
        SWIZZLES[fields["swizzle_mode"]],
        bool(fields["fill_mode"]),
        (lower, upper) if fields["is_im2col"] else None,
    )
