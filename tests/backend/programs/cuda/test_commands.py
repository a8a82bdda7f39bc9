"""The ways in which a program is built and started, and those that cannot work."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lanewise.backend.programs.cuda.images import image_of
from lanewise.backend.programs.cuda.native import libraries
from lanewise.specs.architectures import architecture
from lanewise.specs.errors import SetupError
from support.commands import built, lanewise_exec, needs_nvcc

LATCH = Path(__file__).with_name("programs") / "latch.cu"
OTHER = "static __device__ __noinline__ int own(int x) { return x + 1; }\n__device__ int k = 4, other(int x);\n"
MAIN = """#include <cstdio>
extern __device__ int k, other(int);
static __device__ __noinline__ int own(int x) { return x * k; }
__global__ void say() { printf("%d\\n", own(other(2))); }
int main() {
    cudaArray_t array;
    for (int i = 0; i < 2; ++i) printf("%s\\n", cudaGetErrorName(cudaMallocArray(&array, nullptr, 1)));
    say<<<1, 1>>>();
    return cudaDeviceSynchronize();
}"""
LATE = """#include <cstdio>
__global__ void set(int* x) { if (x) *x = 1; }
int* x;
struct Last { ~Last() { set<<<1, 1>>>(x); cudaDeviceSynchronize(); printf("%d\\n", *x); } } last;
int main() { cudaMallocManaged(&x, 4); set<<<1, 1>>>(nullptr); }"""
COMPILING = """
import ctypes
from cuda.bindings import driver, nvrtc
_, program = nvrtc.nvrtcCreateProgram(b'extern "C" __global__ void k() { printf("%d\\\\n", 42); }', b"k.cu", 0, [], [])
nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_90"])
nvrtc.nvrtcGetCUBIN(program, cubin := b" " * nvrtc.nvrtcGetCUBINSize(program)[1])
driver.cuInit(0), driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
kernel = driver.cuModuleGetFunction(driver.cuModuleLoadData(cubin)[1], b"k")[1]
driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0), driver.cuCtxSynchronize()
"""
ENCODING = """
import ctypes, numpy as np
from cuda.bindings import driver as d
from lanewise.sim.engine.tensor_maps import DESCRIPTOR
d.cuInit(0), d.cuCtxSetCurrent(d.cuDevicePrimaryCtxRetain(0)[1])
sizes, pitches, box, steps = (
    np.array(values, kind) for values, kind in (([256, 8], "u8"), ([128], "u8"), ([128, 4], "u4"), ([1, 1], "u4"))
)
room = np.zeros(256, np.uint8)
room = room[-room.ctypes.data % 64 :][:128]
given = room, 14, 2, int(d.cuMemAlloc(1024)[1]), sizes, pitches, box, steps, 0, 4, 0, 0
words = (ctypes.c_size_t(x if isinstance(x, int) else x.ctypes.data) for x in given)
code, (made,) = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(*words), room.view(DESCRIPTOR)
print(code, *(made[name].flat[0] for name in ("elemtype", "global_dim", "box_dim", "swizzle_atomicity")))
"""

pytestmark = needs_nvcc


def test_a_source_file_is_built_and_a_kernel_may_wait_for_the_host():
    run = lanewise_exec("--arch", "sm_80", LATCH)
    assert (run.returncode, run.stdout) == (0, "cudaErrorNotReady\ncudaSuccess\n20\n")


def test_make_links_the_shared_runtime_and_separate_files(tmp_path):
    (tmp_path / "main.cu").write_text(MAIN)
    (tmp_path / "other.cu").write_text(OTHER + "__device__ int other(int x) { return own(x); }")
    (tmp_path / "Makefile").write_text("test:\n\t@nvcc -rdc=true main.cu other.cu && ./a.out\n")
    run = lanewise_exec("--check", "make", "-s", "test", cwd=tmp_path)
    assert (run.returncode, run.stdout) == (3, "cudaErrorNotSupported\n" * 2 + "12\n"), run.stderr
    assert run.stderr.count("cudaMallocArray is not supported") == 1


def test_a_static_destructor_may_launch_what_has_yet_to_be_compiled(tmp_path):
    (source := tmp_path / "late.cu").write_text(LATE)
    run = lanewise_exec(source, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)})
    assert (run.returncode, run.stdout) == (0, "1\n"), run.stderr


def test_a_flag_that_never_comes_is_a_deadlock(tmp_path):
    run = lanewise_exec("--check", built(tmp_path, LATCH), "never")
    assert (run.returncode, run.stdout) == (1, "cudaErrorNotReady\ncudaErrorLaunchFailure\n3\n")
    assert run.stderr.count("deadlock:") == 1


def test_a_static_runtime_is_named_at_the_start_or_when_it_calls(tmp_path):
    program = built(tmp_path, LATCH, "-arch=sm_90")
    run = lanewise_exec(program)
    assert run.returncode == 2 and "-cudart shared" in run.stderr
    assert lanewise_exec("env", program).stderr.count("-cudart shared") == 1


def test_a_vendor_library_is_named(tmp_path):
    (tmp_path / "a.c").write_text("int cublasCreate(void); int main(void) { return cublasCreate(); }")
    (tmp_path / "b.c").write_text("int cublasCreate(void) { return 0; }")
    subprocess.run("cc -shared b.c -o libcublas.so && cc a.c -L. -lcublas", shell=True, cwd=tmp_path, check=True)
    run = lanewise_exec(tmp_path / "a.out")
    assert run.returncode == 2 and "uses cuBLAS" in run.stderr


def test_machine_code_alone_is_refused_with_the_flag_to_use(tmp_path):
    flags = "-cudart", "shared", "-gencode", "arch=compute_80,code=sm_80"
    run = lanewise_exec("--check", built(tmp_path, LATCH, *flags))
    assert run.returncode == 3 and run.stderr.count("-arch=sm_90") == 1


@pytest.mark.parametrize("mode", ["none", "speed", "size"])
def test_the_best_ptx_is_found_however_it_is_compressed(tmp_path, mode):
    images = []
    for number in (80, 90, 100):
        (path := tmp_path / f"{number}.ptx").write_text(
            f".version 8.7\n.target sm_{number}\n" + ".global .u32 a;\n" * 99
        )
        images.append(f"--image3=kind=ptx,sm={number},file={path}")
    nvcc = subprocess.run(["nvcc", "--dryrun", "-c", LATCH], capture_output=True, text=True).stderr
    folder = next(line.partition("=")[2] for line in nvcc.splitlines() if "_HERE_=" in line)
    subprocess.run([f"{folder}/fatbinary", f"--create={tmp_path}/a", f"--compress-mode={mode}", *images], check=True)
    data = (tmp_path / "a").read_bytes()
    assert (data.count(b".global") > 200) == (mode == "none")
    for arch in ("sm_80", "sm_90"):
        (text,) = image_of(data, architecture(arch)).texts
        assert f".target {arch}" in text and text.count(".global") == 99


@pytest.mark.skipif(not importlib.util.find_spec("cuda"), reason="needs the cuda extra")
def test_a_later_cards_driver_encodes_padded_4_bit_elements_and_wide_atoms():
    run = lanewise_exec("--arch", "sm_120", sys.executable, "-c", ENCODING)
    assert run.stdout == "0 14 255 127 1\n", run.stderr


@pytest.mark.skipif(not importlib.util.find_spec("cuda"), reason="needs the cuda extra")
def test_a_cubin_from_nvrtc_runs_as_its_ptx():
    run = lanewise_exec(sys.executable, "-c", COMPILING)
    assert (run.stdout, run.stderr) == ("42\n", "lanewise: 1 launch on a simulated sm_90\n")


def test_a_missing_compiler_stops_only_cuda_programs(tmp_path):
    environment = os.environ | {"PATH": "", "XDG_CACHE_HOME": str(tmp_path)}
    run = lanewise_exec(LATCH, env=environment)
    assert run.returncode == 2 and "install gcc" in run.stderr
    assert lanewise_exec(sys.executable, "-c", "", env=environment).returncode == 0


def test_another_system_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(SetupError, match="only on Linux"):
        libraries.stand_ins(tmp_path)
