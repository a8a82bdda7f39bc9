"""What a launch costs on the simulated card, beyond Triton's own work: python bench/exec_cost.py."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

import lanewise as lw


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


@triton.jit
def poke(x, at):
    tl.store(x + at, 1.0)


def milliseconds(launch: Callable[[], Any]) -> float:
    times = []
    for _ in range(1000):
        start = time.perf_counter()
        launch()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def report(what: str, launch: Callable[[], Any]) -> None:
    compiled = launch()
    whole = milliseconds(launch)
    compiled._run = lambda *args: None  # the driver's launcher, so that only Triton's share is left
    own = milliseconds(launch)
    print(f"{what}: {whole - own:.2f} ms, beyond Triton's {own:.2f} ms")


lw.emulate()
x, y, out = torch.randn(3, 1000, device="cuda")
report("adding 1,000 floats", lambda: add[(4,)](x, y, out, 1000, BLOCK=256))
large = torch.zeros(1 << 27, device="cuda")
report("one word of 512 MiB", lambda: poke[(1,)](large, 12345678))
assert torch.equal(out, x + y) and large.sum() == 1
