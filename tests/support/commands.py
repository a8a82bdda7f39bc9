"""Running `lanewise exec`, and building CUDA programs for it."""

import shutil
import subprocess
import sys

import pytest

needs_nvcc = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("nvcc"), reason="needs Linux and nvcc")


def lanewise_exec(*args, **options):
    command = [sys.executable, "-c", "from lanewise.cli import main; main()", "exec", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def built(folder, source, *flags):
    program = folder / source.stem
    flags = flags or ("-arch=sm_90", "-cudart", "shared")
    subprocess.run(["nvcc", "-w", "-std=c++17", "-lineinfo", *flags, source, "-ldl", "-o", program], check=True)
    return program
