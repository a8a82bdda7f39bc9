import importlib.util
import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import lanewise as lw
from lanewise.backend.programs.accepted import Accepted
from lanewise.backend.programs.events import LaunchEvent
from lanewise.backend.programs.settings import Settings
from lanewise.backend.programs.summary import Summary
from support import commands

ON_CARD = Path(__file__).with_name("on_card")
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--import-mode=prepend")
needs_torch = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("torch", "triton"))), reason="needs torch and Triton"
)


lanewise_exec = partial(commands.lanewise_exec, cwd=ON_CARD)


def line_of(file, text):
    return 1 + next(i for i, line in enumerate((ON_CARD / file).read_text().splitlines()) if text in line)


def test_the_summary_names_each_inferred_rule_once_and_stays_clean():
    summary = Summary(Settings("sm_120"))
    for rule in ("ex2.approx.f32", "add.f32", "add.f32"):
        summary.add(LaunchEvent.from_line(LaunchEvent("inferred", message=rule).to_line()))
    assert summary and str(summary).startswith("lanewise: used inferred rules for add.f32, ex2.approx.f32\n")


def test_output_and_exit_code_are_the_commands():
    run = lanewise_exec(sys.executable, "-c", "import sys; print(sys.argv[1:]); sys.exit(7)", "--check")
    assert (run.returncode, run.stdout) == (7, "['--check']\n")
    assert run.stderr.endswith("lanewise: no launches on a simulated sm_90\n")


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["no-such-program"], "cannot run no-such-program"),
        (["--arch", "sm_75", "true"], "sm_75"),
        (["--check", "--accept", "kernels.py", "true"], "kernels.py:1: write a kind and a source line"),
        (["--json", "gone/report.json", "true"], "cannot write"),
        (["--json", "report", "--sarif", "./report", "true"], "the same file"),
    ],
)
def test_bad_input_is_refused_before_the_command_runs(args, complaint):
    run = lanewise_exec(*args)
    assert run.returncode == 2 and complaint in run.stderr and "Traceback" not in run.stderr


def test_a_check_of_nothing_is_incomplete():
    run = lanewise_exec("--check", "true")
    assert run.returncode == 3 and "incomplete: the command launched no kernel" in run.stderr


@needs_torch
def test_a_suite_for_a_card_passes_and_is_clean():
    run = lanewise_exec("--check", *PYTEST, "correct.py")
    assert "21 passed" in run.stdout, run.stdout
    # The check of the kernel that is meant to fail stops at its assertion.
    assert re.findall(r"^([\w-]+): .*\n  ", run.stderr, re.M) == ["incomplete"], run.stderr


@needs_torch
def test_torch_compile_launches_triton_forwards_and_backwards(tmp_path):
    run = lanewise_exec("--check", "--json", tmp_path / "json", "--save", tmp_path, sys.executable, "compiled.py")
    assert (run.returncode, run.stdout) == (1, "cuda:0\n"), run.stderr
    (finding,) = json.loads((tmp_path / "json").read_text())["findings"]
    assert finding["places"][0] == [str(ON_CARD / "kernels.py"), line_of("kernels.py", "* step")]
    names = [lw.Launch.load(path).kernel.name for path in tmp_path.glob("*.zip")]
    assert {"backward" in name for name in names} == {True, False}


@needs_torch
def test_every_finding_names_its_test_and_lines(tmp_path):
    reports = ("--json", tmp_path / "json", "--sarif", tmp_path / "sarif", "--save", tmp_path)
    run = lanewise_exec("--check", *reports, *PYTEST, "-n1", "faulty.py", "hidden.py")
    assert run.returncode == 1 and "10 passed" in run.stdout, run.stdout
    assert re.search("^out-of-bounds: ", run.stderr, re.M)
    report = json.loads((tmp_path / "json").read_text())
    finding, *others = report["findings"]
    hidden = re.findall(r"^def (test_\w+)", (ON_CARD / "hidden.py").read_text(), re.M)
    assert [each["test"].split("::")[1] for each in others] == [name for name in hidden if "not_simulated" not in name]
    assert [each["test"].split("::")[1] for each in report["incomplete"]] == [name for name in hidden if "not_" in name]
    assert finding["test"].endswith("faulty.py::test_fill")
    assert finding["constants"].startswith("BLOCK=128, num_warps=4")
    assert finding["host"] == [str(ON_CARD / "faulty.py"), line_of("faulty.py", "unmasked[")]
    for each in report["findings"]:
        assert lw.check(lw.Launch.load(each["saved"])).findings[0].kind == each["kind"]
    result, *_ = json.loads((tmp_path / "sarif").read_text())["runs"][0]["results"]
    place = {"artifactLocation": {"uri": "kernels.py"}, "region": {"startLine": line_of("kernels.py", ", 1.0)")}}
    assert (result["ruleId"], result["locations"]) == ("out-of-bounds", [{"physicalLocation": place}])


@needs_torch
def test_an_accepted_finding_does_not_fail(tmp_path):
    text = f"\ufeff# known\r\n\r\n  out-of-bounds\tkernels.py:{line_of('kernels.py', ', 1.0)')}  # why\r\nrace a.py:1"
    (tmp_path / "accepted").write_bytes(text.encode())
    run = lanewise_exec("--check", "--accept", tmp_path / "accepted", *PYTEST, "faulty.py")
    assert run.returncode == 0
    assert "no findings and 1 accepted" in run.stderr and "nothing matched the accepted race at a.py:1" in run.stderr


@needs_torch
def test_one_call_does_the_same_after_the_imports():
    program = """import torch, faulty, lanewise as lw
summary = lw.emulate("sm_80", check=True)
faulty.test_fill()
print(torch.cuda.get_device_capability(), bool(summary), [finding.kind for finding in summary.findings])"""
    run = subprocess.run([sys.executable, "-c", program], cwd=ON_CARD, capture_output=True, text=True)
    assert run.stdout == "(8, 0) False ['out-of-bounds']\n", run.stderr


@needs_torch
def test_faults_across_launches_are_found_and_their_twins_are_clean(tmp_path):
    run = lanewise_exec("--check", "--json", tmp_path / "json", *PYTEST, "across.py")
    assert run.returncode == 1 and "failed" not in run.stdout, run.stdout
    found = [
        (each["test"].split("::")[1], each["kind"]) for each in json.loads((tmp_path / "json").read_text())["findings"]
    ]
    cases = re.findall(r"^def (test_(\w+?)_\w+)", (ON_CARD / "across.py").read_text(), re.M)
    assert found == [(f"{name}[faulty]", kind) for name, kind in cases]


def test_a_finding_is_accepted_only_with_every_pair_that_it_stands_for():
    event = LaunchEvent("finding", "race", "m", places=(("k.py", 1), ("k.py", 2)), alike=((("k.py", 2), ("k.py", 3)),))
    for line, is_accepted in ((1, False), (2, True)):
        summary = Summary(Settings("sm_90"), [Accepted("race", ("k.py",), line)])
        summary.add(LaunchEvent.from_line(event.to_line()), quietly=True)
        assert bool(summary) == is_accepted
