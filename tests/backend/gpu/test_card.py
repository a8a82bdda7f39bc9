"""What only a real card can show. Tests that take `run_launch` also run on the simulator."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.errors import GpuError
from lanewise.backend.gpu.record import record
from support.devices import MODULE, calls
from support.ptx_text import kernel_of, over_array


def test_views_alias_and_keep_their_alignment(run_launch):
    body = """.reg .b64 a, b; .reg .b32 r; ld.param.u64 a, [first]; ld.param.u64 b, [second];
        st.u32 [a+8], 7; ld.u32 r, [b]; st.u32 [b+-4], r; cvt.u32.u64 r, a; and.b32 r, r, 255; st.u32 [a], r;"""
    x = np.zeros(8, np.uint32)
    run_launch(lw.Launch(kernel_of(body, ".param .u64 first, .param .u64 second"), 1, 1, [x[3:], x[5::-1]]))
    assert x.tolist() == [0, 0, 0, 12, 7, 7, 0, 0]


@pytest.mark.parametrize(("fmad", "expected"), [(False, 0), (True, 2.0**-24)])
def test_fmad_decides_whether_a_product_is_rounded(run_launch, fmad, expected):
    body = "ld.global.f32 %f1, [%at]; mul.f32 %f1, %f1, %f1; sub.f32 %f1, %f1, 0f3F801000; st.global.f32 [%at], %f1;"
    x = np.array([1 + 2.0**-12], np.float32)
    run_launch(lw.Launch(over_array(body), 1, 1, [x], fmad=fmad))
    assert x[0] == expected


TWO_SECONDS = """mov.u64 %rd1, %globaltimer;
    again: mov.u64 %rd2, %globaltimer; sub.u64 %rd2, %rd2, %rd1; setp.lt.u64 %p1, %rd2, 2000000000; @%p1 bra again;"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("trap;", "faulted on the GPU: CUDA_ERROR"),
        ("st.global.u32 [%at+16], 1;", "outside x, which has 16 bytes: 4 bytes changed, at offsets 16 to 19"),
        ("st.global.u32 [%at+-4], 1;", "offsets -4 to -1"),
        (TWO_SECONDS, "time limit of 0.3 s"),
    ],
    ids=["trap", "after", "before", "slow"],
)
def test_a_bad_kernel_spoils_neither_the_arrays_nor_the_next_launch(run_on_card, body, message):
    x, write = np.zeros(4, np.uint32), "st.global.u32 [%at], 5;"
    with pytest.raises(GpuError, match=message):
        lw.run_on_gpu(lw.Launch(over_array(write + body), 1, 1, [x]), timeout=0.3)
    assert not x.any()
    run_on_card(lw.Launch(over_array(write), 1, 1, [x]))
    assert x[0] == 5


def test_a_recording_replays(run_on_card, tmp_path):
    launch = lw.Launch(over_array("st.global.u32 [%at], %i;"), 2, 32, [np.zeros(64, np.uint32)])
    record(launch).save(tmp_path / "case.zip")
    loaded = lw.Launch.load(tmp_path / "case.zip")
    assert loaded.recorded["x"].tolist() == list(range(64)) and not loaded.buffers["x"].any()
    assert not lw.diff(loaded, against="recorded") and not lw.diff(loaded, against="gpu")


def test_launches_from_a_device_leave_what_they_leave_there(run_launch):
    for module, entry, args in calls(lw.Device()):
        launch = module.launch(entry, 1, 1, args)
        elsewhere = launch.copy()
        run_launch(elsewhere)
        module.run(entry, 1, 1, args)
        for name, array in launch.buffers.items():
            start = int((entry, name) == ("keep", "table"))  # a card's function addresses are small numbers
            lw.assert_same_bits(elsewhere.buffers[name].reshape(-1)[start:], array.reshape(-1)[start:])


def test_variables_are_set_and_read_back(run_launch):
    out, variables = np.zeros(1, np.uint32), {"calls": np.array([4], np.uint32), "factor": np.array([3], np.uint32)}
    run_launch(lw.Launch(lw.load_ptx(MODULE, "count"), 1, 1, [out], variables=variables))
    assert (out[0], variables["calls"][0]) == (12, 5)


def test_a_cooperative_launch_has_a_workspace(run_launch):
    body = "mov.u32 %r1, %envreg1; mov.u32 %r2, %envreg2; or.b32 %r1, %r1, %r2; min.u32 %r1, %r1, 1; st.u32 [%at], %r1;"
    x = np.zeros(2, np.uint32)
    run_launch(lw.Launch(over_array(body), 2, 1, [x], cooperative=True))
    assert x.tolist() == [1, 1]
