"""The choice of ptxas and of headers, among stand-ins for several releases."""

import sys

import pytest

from lanewise.backend.compilers import toolkits
from lanewise.backend.compilers.ptxas import assemble
from lanewise.backend.errors import MissingToolError
from lanewise.specs.errors import SetupError

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are shell scripts")
NEWEST_PTX = {"12.4": "8.4", "12.9": "8.8", "13.0": "9.0", "13.1": "9.1"}
STAND_IN = """#!/bin/sh
[ "$1" = --version ] && {{ echo "Cuda compilation tools, release {release}, V{release}.0"; exit; }}
case "{release} $*" in 13*sm_70*) echo "Value 'sm_70' is not defined for option 'gpu-name'"; exit 255;; esac
read -r _ version feature < kernel.ptx
[ "${{version%.*}}${{version#*.}}" -gt {number} ] && {{ echo "current version is '{newest}'"; exit 255; }}
[ "$feature" = killed ] && kill -9 $$
[ "$feature" = huge ] && {{ echo "ptxas fatal   : Memory allocation failure"; exit 255; }}
[ -n "$feature" ] && {{ echo "unknown $feature"; exit 255; }}
printf "{release} $version" > kernel.cubin
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A machine with nothing but what is installed through this function."""
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site"), *(p for p in sys.path if "site-packages" not in p)])
    monkeypatch.setattr(toolkits, "_toolkits", lambda: [tmp_path / "toolkit"])
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("LANEWISE_PTXAS", raising=False)

    def add(folder, release):
        program, newest = tmp_path / folder / "ptxas", NEWEST_PTX[release]
        program.parent.mkdir(parents=True)
        program.write_text(STAND_IN.format(release=release, newest=newest, number=newest.replace(".", "")))
        program.chmod(0o755)
        return str(program)

    return add


@pytest.mark.parametrize(
    ("version", "target", "driver", "expected"),
    [
        ("8.0", "sm_80", "13.0", "13.0 8.0"),
        ("9.1", "sm_80", "13.0", "13.1 9.1"),
        ("8.7", "sm_80", "12.4", "12.9 8.7"),
        ("9.0", "sm_80", "12.4", "12.9 8.8"),
        ("8.0", "sm_70", "13.0", "12.9 8.0"),
    ],
)
def test_the_assembler_suits_the_driver_the_card_and_the_ptx(install, version, target, driver, expected):
    install("bin", "12.4"), install("site/nvidia/cuda_nvcc/bin", "12.9")
    install("toolkit/bin", "13.0"), install("site/nvidia/cu13/bin", "13.1")
    assert assemble(f".version {version}\n", target, driver=driver).decode() == expected


def test_one_that_is_too_new_for_the_driver_is_named_with_the_remedy(install):
    program = install("bin", "13.0")
    with pytest.raises(MissingToolError, match=f"(?s)driver for CUDA 12.4; .*`gpu-cu12`.*{program}: ptxas 13.0"):
        assemble(".version 8.0\n", "sm_80", driver="12.4")


def test_one_that_is_too_old_for_the_ptx_is_named_with_its_complaint(install):
    install("bin", "12.4")
    with pytest.raises(MissingToolError, match=r"version 8\.7.*ptxas 12\.4 .* knows 8\.4.*unknown novelty"):
        assemble(".version 8.7 novelty\n", "sm_80", driver="12.4")


@pytest.mark.parametrize("fate", ["killed", "huge"])
def test_one_that_runs_out_of_memory_is_the_machines_fault_and_not_the_kernels(install, fate):
    install("bin", "13.0")
    with pytest.raises(SetupError, match="ptxas ran out of memory"):
        assemble(f".version 8.0 {fate}\n", "sm_80")


def test_the_one_that_the_user_names_is_the_only_one(install, monkeypatch):
    install("bin", "13.0")
    monkeypatch.setenv("LANEWISE_PTXAS", install("mine", "12.4"))
    assert assemble(".version 8.0\n", "sm_80") == b"12.4 8.0"


def test_headers_are_those_of_the_compilers_own_release(install, tmp_path):
    folders = [tmp_path / name / "include" for name in ("site/nvidia/cuda_runtime", "site/nvidia/cu13", "toolkit")]
    for folder in folders:
        folder.mkdir(parents=True)
    (folders[2] / "cuda.h").write_text("#define CUDA_VERSION 12040\n")
    assert (toolkits.include_folders(12), toolkits.include_folders(13)) == (folders[::2], folders[1:2])
