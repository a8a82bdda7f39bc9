"""The worker process and everything around it, on a mock driver."""

import json
import shutil
import signal
import zipfile

import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.errors import CompileError, GpuError, NoGpuError
from lanewise.backend.gpu import record, run as gpu
from lanewise.backend.gpu.worker import Worker
from lanewise.backend.pipeline import in_parallel
from lanewise.cli import main
from lanewise.sim.workers.pool import FORKS
from lanewise.specs.errors import SetupError
from support import mock_driver
from support.paths import RECORDINGS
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
    monkeypatch.setattr(gpu, "assembler", lambda *_: "mock")
    monkeypatch.setattr(gpu, "_relay", None)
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


def test_what_another_thread_writes_during_a_launch_is_kept(mock_gpu, monkeypatch):
    x, call = np.zeros(4, np.uint32), Worker.call

    def meanwhile(worker, method, *arguments, **options):
        x[3] += method == "launch"
        return call(worker, method, *arguments, **options)

    monkeypatch.setattr(Worker, "call", meanwhile)
    lw.run_on_gpu(launch_over(x))
    assert x.tolist() == [7, 0, 0, 1]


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


def second_word_after_a_launch(size):
    x = np.zeros(size, np.uint32)
    try:
        lw.run_on_gpu(launch_over(x))
    except GpuError as error:
        return str(error)
    return int(x[1])


@pytest.mark.skipif(not FORKS, reason="workers are forked")
def test_workers_take_turns_at_a_card_in_exclusive_process_mode(mock_gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("MOCK_LOCK", str(tmp_path / "lock"))
    mock_gpu("fault")
    assert gpu.card().exclusive
    mock_gpu("stray:4")
    results = list(in_parallel(second_word_after_a_launch, range(2, 22), workers=3))
    assert results.count(7) == 19 and "ILLEGAL_ADDRESS" in max(map(str, results), key=len)
    with pytest.raises(SetupError, match="allows one process, and another may hold it"):
        Worker()


COMMANDS = {
    "fuzz": ["fuzz", "--programs", "2", "--seed", "1"],
    "conform": ["conform", "brev_*", "--lanes", "128"],
    "measure": ["measure", "--sample", "--kernels", "brev_*"],
}


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize(
    ("mode", "cause"),
    [
        ("bad image", "INVALID_IMAGE (as planned), with a driver for CUDA 13.0"),
        ("fills up", "OUT_OF_MEMORY"),
        ("fault", "a kernel that does nothing cannot be run"),
    ],
)
def test_a_fault_of_the_set_up_is_an_error_and_no_mismatch(mock_gpu, capsys, monkeypatch, tmp_path, name, mode, cause):
    mock_gpu(mode)
    monkeypatch.chdir(tmp_path)
    code, output = command(capsys, *COMMANDS[name], "--workers", "1")
    assert code == 2 and cause in output and "mismatch" not in output and "differ" not in output
    if (name, mode) == ("measure", "fills up"):
        report = json.loads(zipfile.Path("measurements.zip", "report.json").read_text())
        assert not report["finished"] and not report["agrees"] and cause in report["stopped_by"]


def test_measure_keeps_the_answers_of_a_card_that_differs(mock_gpu, capsys, tmp_path):
    mock_gpu("a100")
    recordings = [RECORDINGS / "twins/fixed/shared_raw_good.zip", RECORDINGS / "twins/faulty/shared_raw_bad.zip"]
    words = [*COMMANDS["measure"], "--workers", "1", "-o", tmp_path / "a100.zip", *recordings]
    code, output = command(capsys, *words)
    assert code == 1 and "the first shared variable" not in output and "%nwarpid, with 0 dynamic bytes, is 0" in output
    with zipfile.ZipFile(tmp_path / "a100.zip") as archive:
        archive.extractall(tmp_path / "sent")
    report = json.loads((tmp_path / "sent/report.json").read_text())
    assert report["finished"] and not report["agrees"] and report["reference"]["arch"] == "sm_80"
    assert report["launches"]["faulty/shared_raw_bad.zip"].startswith("skipped")
    assert report["approximate"]["sin.approx.f32"]["differing_runs"] and "sin" in "".join(report["still_inferred"])
    for name in ("suite/brev_b32.zip", "approximate/ex2.approx.f32_0.zip"):
        assert command(capsys, "replay", tmp_path / "sent" / name)[0] == 1
    assert "exists" in command(capsys, *words)[1]


def test_measure_agrees_with_the_card_that_is_modelled(capsys, tmp_path):
    words = [*COMMANDS["measure"], "--arch", "sm_90", "--against", "sm_90", "--workers", "1"]
    code, output = command(capsys, *words, "-o", tmp_path / "m.zip", RECORDINGS / "twins/fixed/shared_raw_good.zip")
    assert code == 0 and "facts: 26 of 26" in output and "launches: 1 of 1" in output and "25 of 25 agree" in output
    assert zipfile.ZipFile(tmp_path / "m.zip").namelist() == ["report.json"]


SIMULATED = [*COMMANDS["measure"], "--against", "sm_90", "--workers", "1"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_measure_writes_its_file_when_its_job_is_ended(capsys, monkeypatch, request, tmp_path, number):
    earlier = signal.signal(number, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(number, earlier))
    monkeypatch.setattr("lanewise.backend.measure.run.Measurement._launches", lambda _: signal.raise_signal(number))
    assert command(capsys, *SIMULATED, "-o", tmp_path / "m.zip")[0] == 128 + number
    report = json.loads(zipfile.Path(tmp_path / "m.zip", "report.json").read_text())
    assert report["suite"] and not report["finished"] and signal.getsignal(number) is signal.SIG_DFL


def test_measure_does_not_take_a_wrong_path_for_a_difference(capsys, tmp_path):
    code, output = command(capsys, *SIMULATED, "-o", tmp_path / "m.zip", tmp_path / "recordnigs")
    assert code == 2 and "recordnigs" in output and not (tmp_path / "m.zip").exists()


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
