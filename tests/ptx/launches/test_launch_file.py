import io
import json
import pickle

import numpy as np
import pytest

import lanewise as lw
from lanewise.ptx.launches import reader, writer
from lanewise.ptx.launches.memory_image import allocations
from lanewise.ptx.launches.reader import from_bytes
from lanewise.ptx.launches.writer import to_bytes
from support.launch_files import every_form, members_of, zipped
from support.ptx_text import module_text

MEMBERS = members_of(to_bytes(every_form()))


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def described(**changes):
    return {"launch.json": json.dumps({**json.loads(MEMBERS["launch.json"]), **changes})}


def test_everything_survives_a_save(tmp_path):
    launch = every_form()
    launch.save(tmp_path / "case.zip")
    loaded = lw.Launch.load(tmp_path / "case.zip")
    lw.assert_same_bits(loaded.buffers, launch.buffers)
    lw.assert_same_bits(loaded.recorded, launch.recorded)
    for name in ("grid", "block", "cluster", "shared_bytes", "fmad", "notes"):
        assert getattr(loaded, name) == getattr(launch, name)
    for ours, theirs in zip(allocations(loaded), allocations(launch), strict=True):
        assert (ours.views, ours.skew, ours.data.tobytes()) == (theirs.views, theirs.skew, theirs.data.tobytes())
    assert loaded.args[6].data == launch.args[6].tobytes()
    assert (loaded.args[7].element_strides, loaded.args[7].nan_fill) == ((2, 1), True)
    assert loaded.args[8].tensor_maps[64].element.name == "tf32"
    assert [name for name in MEMBERS if name.startswith("out/")] == ["out/plain.npy"]


def test_pickling_keeps_aliases():
    twin = pickle.loads(pickle.dumps(every_form()))
    assert np.shares_memory(twin.buffers["low"], twin.buffers["high"])


def test_the_plainest_file_of_version_1_opens():
    spec = {"entry": "k", "grid": [2, 1, 1], "block": [32, 1, 1], "shared_bytes": 0, "dtypes": {"x": "bfloat16"}}
    spec["args"] = [{"buffer": "x"}, {"scalar": "int32", "value": -3}]
    ptx = module_text(parameters=".param .u64 a, .param .u32 n")
    launch = from_bytes(
        zipped({"launch.json": json.dumps(spec), "kernel.ptx": ptx, "in/x.npy": npy(np.uint16([0x3FC0]))})
    )
    assert (launch.buffers["x"][0], launch.args[1], launch.recorded, launch.fmad) == (1.5, -3, None, False)


def test_a_file_that_was_unpacked_edited_and_zipped_again_opens():
    members = {f"case\\{name}": data for name, data in MEMBERS.items()}
    members["case\\launch.json"] = b"\xef\xbb\xbf" + MEMBERS["launch.json"].replace(b"\n", b"\r\n")
    members["__MACOSX/case/._launch.json"] = b"\0"
    lw.assert_same_bits(from_bytes(zipped(members)).buffers, every_form().buffers)


def test_a_recording_is_not_saved_with_other_inputs():
    launch = every_form()
    launch.buffers["plain"][0] += 1
    assert from_bytes(to_bytes(launch)).recorded is None
    with pytest.raises(lw.LanewiseError, match="changed since its recording"):
        lw.diff(launch, against="recorded")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (described(version=3), "version 3, and this release reads up to version 2"),
        (described(grid=None), "lacks 'grid'"),
        (described(fmad="no"), "'fmad' in launch.json must be true or false"),
        (described(args=[{"buffer": "../y"}]), "has no in/../y.npy"),
        (described(args=[{"scalar": "int8", "value": 300}]), "300 in launch.json is not a value of int8"),
        (described(args=[{"scalar": "object_", "value": 1}]), "unknown type"),
        (described(args=[{"scratch": 2**40}]), "scratch memory is 0 to"),
        (described(views={"low": {"memory": 1, "offset": 4, "strides": [-24, 8]}}), "does not lie within"),
        ({"launch.json": "{"}, "not valid JSON"),
        ({"kernel.ptx": ".version 8.0\nsm_80"}, "PTX line 2"),
        ({"in/plain.npy": npy(np.array([print]))}, "pickled objects"),
        ({"in/plain.npy": MEMBERS["in/plain.npy"].replace(b"(5,), }    ", b"(99999,), }")}, "its header describes"),
        ({"in/../x.npy": MEMBERS["in/plain.npy"]}, "cannot name a buffer"),
        ({"out/plain.npy": npy(np.arange(4))}, "in shape or type"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(changes, cause):
    with pytest.raises(lw.LanewiseError, match=cause):
        from_bytes(zipped({**MEMBERS, **changes}))


def test_a_file_past_the_size_limit_is_neither_written_nor_read(tmp_path, monkeypatch):
    for module in (reader, writer):
        monkeypatch.setattr(module, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(lw.LanewiseError, match="over the limit"):
        from_bytes(zipped(MEMBERS))
    with pytest.raises(lw.LanewiseError, match="over a launch file's limit"):
        every_form().save(tmp_path / "case.zip")
    assert not list(tmp_path.iterdir())


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "case.zip"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(writer.os, "fsync", full)
    with pytest.raises(lw.LanewiseError, match="No space left"):
        every_form().save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"
    with pytest.raises(lw.LanewiseError, match="not a launch file"):
        lw.Launch.load(path)
