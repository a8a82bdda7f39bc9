"""Times examples/tile_matmul.py at 4096³ on a GPU, beside Triton's sm_80 PTX for the same product and cuBLAS.

    python bench/tile_matmul.py [FOLDER]

Needs torch with CUDA. Compiled kernels are kept in FOLDER and reused, so one machine can compile (it needs z3) and
another can time. Exits with 1 if the example is under half as fast as Triton's kernel.
"""

import json
import runpy
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

SIZE, TILE, THREADS = 4096, 128, 128
ROUNDS, CALLS = 9, 20
HERE = Path(__file__).parent
TRITON_SHARED_BYTES = 32768


def compile_example(folder):
    matmul = runpy.run_path(str(HERE.parent / "examples/tile_matmul.py"))["matmul"]
    for arch in ("sm_80", "sm_90"):
        launch = matmul.launch(1, *(np.zeros((SIZE, SIZE), np.float16) for _ in "abc"), arch=arch)
        names = [parameter.name for parameter in launch.kernel.parameters]
        args = [name if name in launch.buffers else int(arg) for name, arg in zip(names, launch.args, strict=True)]
        record = {"ptx": launch.kernel.ptx, "args": args, "shared_bytes": launch.shared_bytes}
        (folder / f"tile_{arch}.json").write_text(json.dumps(record))


def checked(status, *results):
    if status:
        raise SystemExit(f"the CUDA driver answered {status!r}")
    return results[0] if results else None


def launcher(record, tensors, target):
    from cuda.bindings import driver

    from lanewise.backend.compilers.ptxas import assemble

    module = checked(*driver.cuModuleLoadData(assemble(record["ptx"], target, True)))
    function = checked(*driver.cuModuleGetFunction(module, b"matmul"))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(*driver.cuFuncSetAttribute(function, limit, record["shared_bytes"]))
    # Each argument gets 8 little-endian bytes, of which the driver reads as many as its parameter has.
    values = np.array([tensors[arg].data_ptr() if arg in tensors else arg for arg in record["args"]], np.uint64)
    grid = SIZE // TILE, SIZE // TILE, 1

    def launch():
        pointers = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uint64)
        checked(
            *driver.cuLaunchKernel(function, *grid, THREADS, 1, 1, record["shared_bytes"], 0, pointers.ctypes.data, 0)
        )

    return launch


def milliseconds(torch, call):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(CALLS):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS


def main(folder):
    if not (folder / "tile_sm_90.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        compile_example(folder)
    try:
        import torch
    except ImportError:
        raise SystemExit(f"compiled into {folder}; timing needs torch with CUDA") from None
    a, b, c = (torch.randn(SIZE, SIZE, dtype=torch.float16, device="cuda") for _ in range(3))
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    triton = {"ptx": (HERE / "kernels/matmul_sm80.ptx").read_text(), "shared_bytes": TRITON_SHARED_BYTES}
    records = {"triton_sm_80": triton | {"args": ["a", "b", "c", SIZE, SIZE, SIZE, 0, 0]}}
    records |= {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    calls = {
        name: launcher(record, {"a": a, "b": b, "c": c}, target)
        for name, record in records.items()
        if name[-5:] <= target
    }
    results = {}
    for name, call in calls.items():
        c.zero_()
        call()
        results[name] = c.clone()
    calls["cublas"] = lambda: torch.matmul(a, b, out=c)
    rounds = [{name: milliseconds(torch, call) for name, call in calls.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in calls}
    print(f"{torch.cuda.get_device_name()}, {SIZE}³, median of {ROUNDS} interleaved rounds of {CALLS} calls")
    for name, time in times.items():
        same = torch.equal(results[name], results["triton_sm_80"]) if name in results else "not compared"
        print(
            f"{name:14} {time:.3f} ms {2e-9 * SIZE**3 / time:4.0f} TFLOP/s  {times['triton_sm_80'] / time:.2f} "
            f"of Triton's speed, {times['cublas'] / time:.2f} of cuBLAS's; same bits as Triton: {same}"
        )
    right = all(torch.equal(result, results["triton_sm_80"]) for result in results.values())
    return int(not right or times["tile_sm_80"] > 2 * times["triton_sm_80"])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp())))
