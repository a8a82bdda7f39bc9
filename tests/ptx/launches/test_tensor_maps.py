"""Tensor maps that are im2col, interleaved or ftz: their checks, their launch file, and the driver's arguments."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.gpu.driver import MapArguments
from lanewise.backend.gpu.tensor_maps import map_arguments
from lanewise.sim.engine.tensor_maps import encode
from support.ptx_text import kernel_of

IMAGES = np.zeros((2, 5, 6, 8), np.float32)
CORNERS = ((-1, -2), (0, 3))
TILED = MapArguments("FLOAT32", 4096, (8, 6, 5, 2), (32, 192, 960), (4, 3, 2, 1), (1, 1, 1, 1), 0, 0, False, None)
SLICES = {"shape": (6, 5, 2), "strides": (192, 960), "box": (4, 1, 2), "element_strides": (1, 1, 1), "interleave": 32}
MAPS = [
    ({"box": (1, 2, 3, 4)}, 1, TILED),
    ({"box": (1, 2, 3, 4), "dtype": "tf32", "nan_fill": True}, 1, replace(TILED, element="TFLOAT32", nan_fill=True)),
    ({"box": (1, 2, 3, 4), "ftz": True}, 2, replace(TILED, element="FLOAT32_FTZ")),
    ({"box": (1, 2, 3, 4), "dtype": "tf32", "ftz": True}, 2, replace(TILED, element="TFLOAT32_FTZ")),
    ({"box": (2, 1, 4), "interleave": 32, "swizzle": 32}, 2, replace(TILED, swizzle=32, **SLICES)),
    ({"box": (2, 1, 4), "interleave": 32, "shape": (2, 5, 6)}, 2, replace(TILED, **SLICES)),
    ({"box": (1024, 8), "im2col": CORNERS}, 2, replace(TILED, box=(8, 1024), corners=((-2, -1), (3, 0)))),
    (
        {"box": (1, 2, 3, 4), "shape": (2**32, 5, 6, 8), "strides": (0, 48, 8, 1), "dtype": "int32"},
        1,
        replace(TILED, element="INT32", shape=(8, 6, 5, 2**32), strides=(32, 192, 0)),
    ),
]


@pytest.mark.parametrize("in_struct", [False, True])
@pytest.mark.parametrize(("given", "version", "arguments"), MAPS)
def test_a_map_reaches_the_driver_through_the_oldest_file_that_can_hold_it(
    tmp_path, given, version, arguments, in_struct
):
    tensor_map = lw.TensorMap(IMAGES, **given)
    value = lw.Struct(bytes(128), tensor_maps={0: tensor_map}) if in_struct else tensor_map
    lw.Launch(kernel_of(parameters=".param .align 64 .b8 m[128]"), 1, 1, [value]).save(tmp_path / "map.zip")
    with zipfile.ZipFile(tmp_path / "map.zip") as archive:
        assert json.loads(archive.read("launch.json"))["version"] == version
    (loaded,) = lw.Launch.load(tmp_path / "map.zip").args
    assert map_arguments(encode(loaded.tensor_maps[0] if in_struct else loaded, 4096)) == arguments


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"dtype": "int32", "ftz": True}, "cannot be ftz"),
        ({"interleave": 8}, "0, 16 or 32 bytes"),
        ({"interleave": 16}, "a last axis of 16 adjacent bytes"),
        ({"interleave": 32, "shape": (10, 6), "box": (1, 4)}, "3 to 5 dimensions"),
        ({"interleave": 32, "box": (1, 1, 4), "strides": (240, 44, 8)}, "multiples of 32 bytes"),
        ({"interleave": 32, "box": (1, 1, 4), "strides": (240, 48, 1)}, "last stride of 8"),
        ({"im2col": CORNERS}, "1 to 1024 pixels"),
        ({"im2col": CORNERS, "box": (1025, 8)}, "1 to 1024 pixels"),
        ({"im2col": CORNERS, "box": (16, 6)}, "multiple of 16 bytes"),
        ({"im2col": ((0,), (0,)), "box": (16, 8)}, "corners of 2 offsets"),
        ({"im2col": ((0, 0), (0, 128)), "box": (16, 8)}, "from -128 to 127"),
        ({"im2col": ((3, 0), (-2, 0)), "box": (16, 8)}, "not empty"),
        ({"im2col": 1}, "a lower and an upper corner"),
    ],
)
def test_what_the_driver_refuses_is_refused(given, cause):
    with pytest.raises(lw.LanewiseError, match=cause):
        lw.TensorMap(IMAGES, **{"box": (1, 2, 3, 4), **given})
