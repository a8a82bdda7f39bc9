"""demo, run, replay and check, as a user types them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise.cli import main
from support.paths import RECORDINGS
from support.snippets import snippet

GOOD, BAD = RECORDINGS / "twins/fixed/shared_raw_good.zip", RECORDINGS / "twins/faulty/shared_raw_bad.zip"
SCALE = "ld.global.u32 %r0, [%w0]; mul.lo.u32 %r0, %r0, %n2; st.global.u32 [%w1], %r0;"


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    array = np.zeros(1, np.uint32)
    Path("scale.ptx").write_text(snippet(SCALE, array, array, 0).kernel.ptx)

    def run(*words):
        with pytest.raises(SystemExit) as end:
            main([word for part in words for word in (part.split() if isinstance(part, str) else [str(part)])])
        printed = capsys.readouterr()
        return end.value.code, printed.out + printed.err

    return run


def test_the_demo_matches_its_recording(command):
    code, text = command("demo")
    assert code == 0 and "All 65,536 results have the bits recorded" in text


def test_help_loads_nothing_heavy():
    script = "import sys, lanewise.cli; lanewise.cli.build(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "numba", "z3", "PIL"} & set(loaded)


def test_replay_names_the_first_difference_and_goes_on_past_a_bad_file(command):
    launch = lw.Launch.load(GOOD)
    launch.recorded["y"] = launch.recorded["y"].copy()
    launch.recorded["y"][5] += 1
    launch.save("a.zip")
    Path("b.zip").write_text("not a zip")
    code, text = command("replay a.zip b.zip", GOOD)
    assert code == 1
    assert "a.zip: DIFFERS: 1 of" in text and "y[5]" in text and "b.zip: error" in text and "1 of 3" in text
    assert command("replay", GOOD)[0] == 0


def test_a_bare_kernel_runs_on_files_zeros_and_numbers(command):
    np.save("x.npy", np.arange(64, dtype=np.int32))
    code, text = command(
        "run scale.ptx --grid 2 --block 32 -a x.npy -a y=zeros:i32:2x32 -a -3 --out results --save case.zip"
    )
    assert code == 0 and "y: int32[2, 32]" in text
    assert np.array_equal(np.load("results/y.npy").ravel(), -3 * np.arange(64))
    assert not lw.Launch.load("case.zip").buffers["y"].any()


@pytest.mark.parametrize("options", ["--out .", "--out link", "--save y.npy", "--save scale.ptx"])
def test_an_input_is_never_overwritten(command, options):
    np.save("y.npy", np.ones(32, np.int32))
    Path("link").symlink_to(".")
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    code, text = command(f"run scale.ptx --grid 1 --block 32 -a x=zeros:i32:32 -a y=y.npy -a 1 {options}")
    assert code == 2 and "is an input, and would be overwritten" in text
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


@pytest.mark.parametrize("target", ["scale.ptx", "y.npy"])
def test_nor_does_a_proof_overwrite_one(command, target):
    np.save("y.npy", np.ones(1, np.int32))
    code, text = command(f"verify scale.ptx --grid 1 --block 32 -a y.npy -a zeros:i32:1 -a 1 --save {target}")
    assert code == 2 and "is an input, and would be overwritten" in text


def test_a_closed_pipe_is_an_error_and_no_difference():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        words = [sys.executable, "-c", "from lanewise.cli import main; main()", "replay", GOOD]
        assert subprocess.run(words, stdout=closed, stderr=closed).returncode == 2


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path):
    path = tmp_path / "caf\xe9.zip"
    path.write_bytes(GOOD.read_bytes())
    words = [sys.executable, "-c", "from lanewise.cli import main; main()", "replay", path]
    run = subprocess.run(words, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert run.returncode == 0 and rb"caf\xe9" in run.stdout


def test_results_may_be_saved_beside_an_input_that_did_not_change(command):
    np.save("x.npy", np.ones(32))
    assert command("run scale.ptx --grid 1 --block 32 -a x=x.npy:i32 -a y=zeros:i32:32 -a 5 --out .")[0] == 0
    assert np.load("x.npy").dtype == np.float64 and (np.load("y.npy") == 5).all()


@pytest.mark.parametrize("name", ["run", "check"])
def test_running_out_of_memory_is_an_error_and_no_finding(command, monkeypatch, name):
    monkeypatch.setattr("lanewise.sim.plan.Plan.run", lambda *_: np.zeros(1 << 60, np.uint8))
    code, text = command(name, GOOD)
    assert code == 2 and "error: out of memory: Unable to allocate" in text and "Traceback" not in text


def test_a_warning_is_a_plain_line(command):
    code, text = command("run scale.ptx --grid 1 --block 32 -a x=zeros:f64:32 -a zeros:u32:32 -a 1")
    assert code == 0 and "warning: x is float64" in text and ".py" not in text


@pytest.mark.parametrize(
    ("stored", "name", "expected"),
    [
        (np.array([0x3F80, 0x4000], ">u2"), "bf16", [1, 2]),
        (np.array([-1, 2**32 - 1]), "i32", [-1, -1]),
        (np.array([-1.5, 3]), "i8", [-1, 3]),
        (np.array([-np.inf, 1e-30]), "f16", [-np.inf, 0]),
        (np.array([1, 2**32 + 5]), "i32", "4294967301, which does not fit in int32"),
        (np.array([1, np.nan]), "i32", "nan, which does not fit"),
        (np.array([1, -1.0]), "u32", "-1.0, which does not fit"),
        (np.array([1, 500.0]), "e4m3", "500.0, which does not fit"),
        (np.array(["a"]), "f32", "cannot be converted"),
        (np.zeros(1, "f4, f4"), "f32", "cannot be converted"),
    ],
)
def test_a_files_values_survive_their_conversion_or_are_refused(command, stored, name, expected):
    np.save("x.npy", stored)
    Path("k.ptx").write_text(snippet("", np.zeros(1)).kernel.ptx)
    code, text = command(f"run k.ptx --grid 1 --block 1 -a x=x.npy:{name} --save case.zip")
    if isinstance(expected, str):
        assert code == 2 and expected in text and "Traceback" not in text
    else:
        assert lw.Launch.load("case.zip").buffers["x"].tolist() == expected


def test_random_arguments_follow_their_seeds(command):
    def made(first):
        command(f"run scale.ptx --grid 1 --block 1 -a x={first} -a y=random:bf16:64 -a 1 --save case.zip")
        return lw.Launch.load("case.zip").buffers

    one, again, other = made("random:bf16:64"), made("random:bf16:64"), made("random:bf16:64:9")
    assert one["x"].dtype == ml_dtypes.bfloat16
    assert one["x"].tobytes() == again["x"].tobytes()
    assert len({array.tobytes() for array in (one["x"], one["y"], other["x"])}) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run missing.zip", "cannot read missing.zip"),
        ("run scale.ptx --block 32", "needs --grid"),
        ("run scale.ptx --grid two --block 32", "--grid takes integers"),
        ("run scale.ptx --grid 1 --block 32 -a zeros:f32:8", "nothing is given for parameter 1 (arg1"),
        ("run scale.ptx --grid 1 --block 32 -a ones:f32:8", "argument 0 (ones:f32:8): an argument is"),
        ("run scale.ptx --grid 1 --block 32 -a zeros:f33:8", "f33"),
        ("run scale.ptx --grid 1 --block 32 -a zeros:f32:999999x999999", "limit of 8 GiB"),
        ("run scale.ptx --grid 1 --block 32 -a absent.npy", "cannot read absent.npy"),
        ("run scale.ptx --grid 1 --block 32 -a null -a null -a 1.5", "parameter 2"),
        ("check case.zip --grid 1", "for a .ptx or .cu file"),
        ("replay .", "holds no launch files"),
    ],
)
def test_bad_input_is_named_and_exits_with_2(command, words, message):
    code, text = command(words)
    assert code == 2 and message in text and "Traceback" not in text


def test_a_fault_exits_with_1(command):
    code, text = command("run scale.ptx --grid 1 --block 32 -a zeros:u32:31 -a zeros:u32:32 -a 1")
    assert code == 1 and "out-of-bounds" in text and "lane 31" in text


def test_check_has_an_exit_code_for_each_verdict(command):
    assert command("check", GOOD) == (0, "clean\n")
    assert command("check", BAD)[0] == 1
    assert command("check missing.zip")[0] == 2
    assert command("check --cta 0", GOOD)[0] == 3
    assert command("check scale.ptx --grid 1 --block 32 -a zeros:u32:32 -a zeros:u32:31 -a 1")[0] == 1


def test_check_prints_json(command):
    report = json.loads(command("check --json", BAD)[1])
    assert report["complete"] and report["findings"][0]["kind"] == "race"
    assert [place["line"] for place in report["findings"][0]["places"]] == [8, 10]


def test_a_cuda_file_is_compiled_and_checked(command):
    pytest.importorskip("cuda.bindings.nvrtc")
    Path("k.cu").write_text("__global__ void k(float* y) { y[threadIdx.x / N] = threadIdx.x; }")
    code, text = command("check k.cu -D N=2 --grid 1 --block 32 -a y=zeros:f32:32")
    assert code == 1 and "k.cu:1" in text


def test_a_cuda_file_is_built_for_all_that_the_card_has(command):
    pytest.importorskip("cuda.bindings.nvrtc")
    Path("k.cu").write_text('__global__ void k() { asm volatile("tcgen05.fence::after_thread_sync;"); }')
    assert command("check k.cu --arch sm_100 --grid 1 --block 32")[0] == 0


def test_replay_and_check_run_on_a_dask_cluster(command):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        assert command("replay --scheduler", cluster.scheduler_address, GOOD)[0] == 0
        code, text = command("check --scheduler", cluster.scheduler_address, GOOD, BAD)
    assert code == 1 and "clean" in text and "race" in text
