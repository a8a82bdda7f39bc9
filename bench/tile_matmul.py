"""Times examples/tile_matmul.py at 4096³ on an sm_90 card, beside cuBLAS and Triton's sm_80 PTX for the same product.

    python bench/tile_matmul.py [FOLDER]

Needs torch with CUDA. The launches are kept in FOLDER and reused, so one machine can compile (it needs z3) and another
can time. Exits with 1 if a result differs from Triton's in any bit, if a sample of it differs from lw.mma, or if the
example has under 0.7 of cuBLAS's speed.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
from card import CALLS, ROUNDS, launcher, median_milliseconds

import lanewise as lw
import lanewise.tile as lt

SIZE, TILE, GOAL = 4096, 128, 0.7
SAMPLE = np.s_[::61]  # the rows and the columns that are compared with lw.mma
HERE = Path(__file__).parent
TRITON_THREADS, TRITON_SHARED_BYTES = 128, 32768


def compile_into(folder):
    folder.mkdir(parents=True, exist_ok=True)
    matmul = runpy.run_path(str(HERE.parent / "examples/tile_matmul.py"))["matmul"]
    arrays, grid = {name: np.zeros((SIZE, SIZE), np.float16) for name in "abc"}, (SIZE // TILE,) * 2
    triton, args = lw.load_ptx(HERE / "kernels/matmul_sm80.ptx"), [*arrays.values(), SIZE, SIZE, SIZE, None, None]
    lw.Launch(triton, grid, TRITON_THREADS, args, TRITON_SHARED_BYTES, buffers=arrays).save(folder / "triton_sm_80.zip")
    wider = lt.kernel(matmul.function, warps=8, stages=4)
    wider.launch((grid[0], grid[1] // 2), **arrays, TN=2 * TILE, TK=64).save(folder / "tile_sm_90_wide.zip")
    for arch in ("sm_80", "sm_90"):
        matmul.launch(grid, **arrays, arch=arch).save(folder / f"tile_{arch}.zip")


def main(folder):
    if not (folder / "tile_sm_90.zip").exists():
        compile_into(folder)
    try:
        import torch
    except ImportError:
        raise SystemExit(f"compiled into {folder}; timing needs torch with CUDA") from None
    if not torch.cuda.is_available():
        raise SystemExit(f"compiled into {folder}; timing needs a card")
    a, b, c = (torch.randn(SIZE, SIZE, dtype=torch.float16, device="cuda") for _ in range(3))
    tensors, results = {"a": a, "b": b, "c": c}, {}
    calls = {path.stem: launcher(lw.Launch.load(path), tensors) for path in sorted(folder.glob("*.zip"))}
    for name, call in calls.items():
        c.zero_()
        call()
        results[name] = c.cpu().numpy()
    times = median_milliseconds(calls | {"cublas": lambda: torch.matmul(a, b, out=c)})
    same = {name: result.tobytes() == results["triton_sm_80"].tobytes() for name, result in results.items()}
    print(f"{torch.cuda.get_device_name()}, {SIZE}³, median of {ROUNDS} interleaved rounds of {CALLS} calls")
    for name, time in times.items():
        print(
            f"{name:16} {time:.3f} ms {2e-9 * SIZE**3 / time:4.0f} TFLOP/s  {times['cublas'] / time:.2f} of cuBLAS's "
            f"speed; the same bits as Triton: {same.get(name, 'not compared')}"
        )
    sample = results["tile_sm_90"][SAMPLE, SAMPLE]
    expected = lw.mma(a[SAMPLE].cpu().numpy(), b[:, SAMPLE].cpu().numpy(), np.zeros(sample.shape, "f"), arch="sm_90")
    right = sample.tobytes() == expected.astype(np.float16).tobytes()
    print(f"{sample.size} elements have the bits of lw.mma: {right}")
    return int(not (right and all(same.values())) or times["cublas"] < GOAL * times["tile_sm_90"])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp())))
