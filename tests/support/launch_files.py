"""A launch with every form of argument, and ways to take launch files apart."""

import io
import zipfile

import ml_dtypes
import numpy as np

import lanewise as lw
from lanewise.ptx.launches.values import Scratch
from support.ptx_text import kernel_of


def every_form():
    declared = [f".u64 {name}" for name in ("plain", "low", "high", "null", "scratch")]
    declared += [".u32 count", ".f32 nan", ".align 64 .b8 map[128]", ".align 64 .b8 fields[192]"]
    kernel = kernel_of(parameters=", ".join(f".param {text}" for text in declared))
    rng = np.random.default_rng(0)
    whole, tiles = rng.standard_normal((4, 6), np.float32), rng.standard_normal((4, 16)).astype(ml_dtypes.bfloat16)
    tensor_map = lw.TensorMap(tiles, (2, 16), 32, element_strides=(2, 1), nan_fill=True)
    struct = lw.Struct(bytes(range(192)), {8: whole[1]}, {64: lw.TensorMap(np.ones(8, np.float32), 4, dtype="tf32")})
    nan = np.uint32(0xFFC12345).view(np.float32)
    args = [np.arange(5), whole[1:, 1::2], whole[::-1][:2].T, None, Scratch(48), -3, nan, tensor_map, struct]
    launch = lw.Launch(kernel, (4, 2), 32, args, shared_bytes=16, cluster=2, fmad=True)
    launch.recorded = {**launch.copy().buffers, "plain": np.arange(5) * 2}
    launch.notes = {"about": 'A "sample".', "recorded": {"gpu": "none"}, "expect": ["race"]}
    return launch


def members_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()
