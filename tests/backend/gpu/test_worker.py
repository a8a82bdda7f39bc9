"""The worker process and everything around it, on a mock driver."""

import shutil

import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.errors import CompileError, GpuError, NoGpuError
from lanewise.backend.gpu import record, run as gpu
from lanewise.cli import main
from support import mock_driver
from support.ptx_text import kernel_of, over_array

KERNEL = over_array("st.global.u32 [%at], 7;")


@pytest.fixture
def mock_gpu(tmp_path, monkeypatch):
    """A function that sets what the next worker's driver does."""
    package = tmp_path / "site/cuda/bindings"
    package.mkdir(parents=True)
    for folder in (package, package.parent):
        (folder / "__init__.py").touch()
    shutil.copy(mock_driver.__file__, package / "driver.py")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(gpu, "assemble", lambda *_: b"cubin")
    monkeypatch.setattr(record, "assembler", lambda fmad: "mock")
    gpu.release()
    yield lambda mode: monkeypatch.setenv("MOCK_GPU", mode)
    gpu.release()


def launch_over(x):
    return lw.Launch(KERNEL, 1, 1, [x])


@pytest.mark.parametrize(
    ("mode", "kind", "message"),
    [
        ("no driver", NoGpuError, "no NVIDIA driver is installed"),
        ("no card", NoGpuError, "finds no GPU"),
        ("old", GpuError, "the PTX is for sm_80, but the Mock GPU is sm_70, which is older"),
        ("fault", GpuError, r"faulted on the GPU: CUDA_ERROR_ILLEGAL_ADDRESS \(as planned\)"),
        ("slow", GpuError, "time limit of 0.05 s"),
        ("crash", GpuError, "died, with status"),
        ("stray:8", GpuError, "outside x, which has 8 bytes: 4 bytes changed, at offsets 8 to 11"),
        ("stray:-4", GpuError, "offsets -4 to -1"),
    ],
)
def test_a_failure_is_named_and_leaves_the_arrays_alone(mock_gpu, mode, kind, message):
    mock_gpu(mode)
    x = np.zeros(4, np.uint32)
    with pytest.raises(kind, match=message):
        lw.run_on_gpu(launch_over(x[1:3]), timeout=0.05)
    assert not x.any()


def test_the_worker_is_restarted_after_a_fault_and_then_kept(mock_gpu):
    mock_gpu("fault")
    gpu.card()
    mock_gpu("counts")
    x = np.zeros(3, np.uint32)
    errors = gpu.run_many(launch_over(x[i : i + 1]) for i in range(3))
    assert [type(error) for error in errors] == [GpuError, type(None), type(None)]
    assert x.tolist() == [0, 1, 2]


def test_a_write_to_a_read_only_array_is_refused(mock_gpu):
    with pytest.raises(lw.LanewiseError, match="wrote to x, which is a read-only array"):
        lw.run_on_gpu(launch_over(np.frombuffer(bytes(8), np.uint32)))


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main([str(argument) for argument in arguments])
    return exit.value.code, "".join(capsys.readouterr())


def test_record_saves_answers_that_replay_and_keeps_earlier_ones(mock_gpu, tmp_path, capsys):
    cases = tmp_path / "cases"
    cases.mkdir()
    launch_over(np.zeros(2, np.uint32)).save(cases / "good.zip")
    (cases / "bad.zip").write_text("not a zip")
    code, output = command(capsys, "record", cases, "--out", tmp_path / "out")
    assert code == 2 and "bad.zip is not a launch file" in output and "good.zip: recorded on the Mock GPU\n" in output
    assert lw.Launch.load(cases / "good.zip").recorded is None
    assert command(capsys, "replay", tmp_path / "out")[0] == command(capsys, "diff", cases / "good.zip")[0] == 0
    assert "--force replaces it" in command(capsys, "record", tmp_path / "out")[1]
    assert command(capsys, "record", tmp_path / "out", "--force")[0] == 0


def test_bits_that_change_from_run_to_run_are_noted(mock_gpu):
    mock_gpu("counts")
    recording = record.record(launch_over(np.zeros(1, np.uint32)))
    assert recording.notes["recorded"]["repeatable"] is False
    assert "different bits from run to run" in str(lw.diff(recording, against="recorded"))


def test_ptxas_complaints_give_the_line():
    try:
        gpu.assemble(KERNEL.ptx, "sm_90")
    except lw.LanewiseError as error:
        pytest.skip(str(error))
    with pytest.raises(CompileError, match=r"PTX line 5.*'st'"):
        gpu.assemble(KERNEL.ptx.replace("[%at], 7", "7, [%at]"), "sm_90")


def test_pointers_in_memory_and_in_arguments_go_to_the_card_and_back(mock_gpu):
    mock_gpu("")
    device = lw.Device()
    x = device.array(np.zeros(2, np.uint64))
    x[1] = device.address(x)
    argument = lw.Struct(x[1:].tobytes())
    lw.run_on_gpu(device.load(kernel_of("", ".param .align 8 .b8 job[8]")).launch(None, 1, 1, [argument]))
    assert x.tolist() == [7, device.address(x)]
