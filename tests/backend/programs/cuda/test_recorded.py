"""Programs print what they printed on an H100, with CUDA 13.0: see tests/recordings/README.md."""

import re
from pathlib import Path

import pytest

from support.commands import built, lanewise_exec, needs_nvcc

PROGRAMS = Path(__file__).with_name("programs")

pytestmark = needs_nvcc


def recorded(name):
    return (PROGRAMS / f"{name}.out").read_text()


def test_wrong_uses_get_the_cards_codes_and_a_kernels_fault_stays(tmp_path):
    program = built(tmp_path, PROGRAMS / "wrong_uses.cu")
    run = lanewise_exec(program)
    assert (run.returncode, run.stdout.splitlines()) == (0, recorded("wrong_uses").splitlines())
    _, *faults = re.split(r"^# (\w+)\n", recorded("faults"), flags=re.M)
    assert len(faults) == 10
    for kind, printed in zip(faults[::2], faults[1::2], strict=True):
        run = lanewise_exec(program, kind)
        assert run.stdout == printed
        assert re.search(r"at wrong_uses\.cu:\d+ .*\n  in CTA \(0, 0, 0\), warp 0, lane 0", run.stderr), run.stderr


@pytest.mark.parametrize("name", ["properties", "features"])
def test_a_right_program_prints_the_cards_answers_and_is_clean(tmp_path, name):
    run = lanewise_exec(*["--check"] * (name == "features"), built(tmp_path, PROGRAMS / f"{name}.cu"))
    assert (run.returncode, run.stdout.splitlines()) == (0, recorded(name).splitlines()), run.stderr
    assert ("known from an earlier one" in run.stderr) == (name == "features")
