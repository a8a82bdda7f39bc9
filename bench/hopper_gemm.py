"""Times examples/hopper_gemm.py at 4096³ on an sm_90 card, beside cuBLAS.

    python bench/hopper_gemm.py [FOLDER]

Needs torch with CUDA. The launch is kept in FOLDER and reused, so one machine can compile (it needs z3) and another can
time; any other launch there is timed too. Exits with 1 if a sample of the result differs from lw.mma in any bit, or if
the example has under 0.8 of cuBLAS's speed.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
from card import CALLS, ROUNDS, launcher, median_milliseconds, torch_with_cuda

import lanewise as lw

SIZE, CTAS, GOAL = 4096, 128, 0.8  # 128 CTAs take four tiles each
SAMPLE = np.s_[::61]  # the rows and the columns that are compared with lw.mma


def main(folder):
    if not (example := folder / "example.zip").exists():
        folder.mkdir(parents=True, exist_ok=True)
        gemm = runpy.run_path(str(Path(__file__).parents[1] / "examples/hopper_gemm.py"))["gemm"]
        gemm.launch(CTAS, *(np.zeros((SIZE, SIZE), np.float16) for _ in "abc"), SIZE, SIZE, SIZE).save(example)
    torch = torch_with_cuda(folder)
    a, b, c = (torch.randn(SIZE, SIZE, dtype=torch.float16, device="cuda") for _ in range(3))
    rows, columns = a[SAMPLE].cpu().numpy(), b[:, SAMPLE].cpu().numpy()
    zeros = np.zeros((len(rows), len(rows)), np.float32)
    expected = lw.mma(rows, columns, zeros, arch="sm_90", instruction="wgmma").astype(np.float16)
    tensors = {"a": a, "b": b, "c": c}
    calls = {path.stem: launcher(lw.Launch.load(path), tensors) for path in sorted(folder.glob("*.zip"))}
    calls["cublas"], right = lambda: torch.matmul(a, b, out=c), {}
    for name, call in calls.items():
        c.zero_()
        call()
        right[name] = c[SAMPLE, SAMPLE].cpu().numpy().tobytes() == expected.tobytes()
    times = median_milliseconds(calls)
    print(f"{torch.cuda.get_device_name()}, {SIZE}³, median of {ROUNDS} interleaved rounds of {CALLS} calls")
    for name, time in times.items():
        print(
            f"{name:14} {time:.3f} ms {2e-9 * SIZE**3 / time:4.0f} TFLOP/s  {times['cublas'] / time:.2f} of cuBLAS's "
            f"speed; the bits of lw.mma: {right[name]}"
        )
    return int(not right["example"] or times["cublas"] < GOAL * times["example"])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp())))
