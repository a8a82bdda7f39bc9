"""The approximate instructions on every input.

The card folds each run of results into a checksum, and so does the host. The f64 forms with .ftz read only the upper
32 bits of their operand, so those are their inputs.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy import ndarray as Array

from lanewise.backend.pipeline import in_parallel
from lanewise.backend.sides import Sides
from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.isa.matching import matches
from lanewise.specs.architectures import Architecture
from lanewise.specs.errors import UnsupportedError
from lanewise.specs.host import in_default_mode

_NARROW = ["ex2.approx.f16", "ex2.approx.ftz.bf16", "tanh.approx.f16", "tanh.approx.bf16"]
_SPELLINGS = [
    *_NARROW,
    *(f"{name}x2" for name in _NARROW),
    *(
        f"{name}.approx{ftz}.f32"
        for name in ("ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos")
        for ftz in ("", ".ftz")
    ),
    "tanh.approx.f32",
    "rcp.approx.ftz.f64",
    "rsqrt.approx.ftz.f64",
]
_THREADS = 256
_MIXER = 2654435761
_RUNS_A_TASK = 64
_KERNEL = """.version 8.0
.target {arch}
.address_size 64
.entry k(.param .u64 data) {{
    .reg .pred more;
    .reg .b16 narrow;
    .reg .b32 cta, i, x, weight;
    .reg .b64 address, wide, total;
    ld.param.u64 address, [data];
    mov.u32 cta, %ctaid.x;
    mov.u32 i, %tid.x;
    {body}
}}"""


def spellings(arch: Architecture) -> list[str]:
    def exists(spelling: str) -> bool:
        opcode, *modifiers = spelling.split(".")
        try:
            return bool(matches(opcode, tuple(modifiers), arch))
        except UnsupportedError:
            return False

    return list(filter(exists, _SPELLINGS))


@dataclass(frozen=True)
class Sweep:
    """`runs` runs of `length` inputs, which start `stride` apart."""

    spelling: str
    arch: Architecture
    runs: int
    length: int
    stride: int

    @staticmethod
    def of(spelling: str, arch: Architecture, sample: bool = False) -> Sweep:
        inputs = 1 << (16 if spelling in _NARROW else 32)
        runs, length = (64, _THREADS) if sample else (inputs // min(inputs, 1 << 18), min(inputs, 1 << 18))
        return Sweep(spelling, arch, runs, length, inputs // runs)

    def inputs(self, run: int) -> Array:
        return np.arange(self.length, dtype=np.uint32) + np.uint32(run * self.stride)

    def checksums(self, sides: Sides) -> Array:
        """The reference's. Each weight is odd, so that one wrong result always shows."""
        body = f"""mov.u64 total, 0;
next:
    mad.lo.u32 x, cta, {self.stride}, i; {self._operation()}
    mad.lo.u32 weight, i, 2, 1; mul.lo.u32 weight, weight, {_MIXER}; mad.wide.u32 total, x, weight, total;
    add.u32 i, i, {_THREADS}; setp.lt.u32 more, i, {self.length}; @more bra next;
    mad.wide.u32 address, cta, 8, address; red.global.add.u64 [address], total;"""
        sums = np.zeros(self.runs, np.uint64)
        sides.reference(self._launch(body, self.runs, sums))
        return sums

    def differing(self, checksums: Array, workers: int | None) -> list[int]:
        """The runs for which the simulator has other checksums."""
        found = np.empty_like(checksums)
        for first, sums in in_parallel(partial(_simulated, self), range(0, self.runs, _RUNS_A_TASK), workers):
            found[first : first + len(sums)] = sums
        return np.flatnonzero(found != checksums).tolist()

    def results(self, run: int) -> Launch:
        """A launch that replaces each input of one run with its result."""
        body = f"""mad.lo.u32 i, cta, {_THREADS}, i; mad.wide.u32 address, i, 4, address;
    ld.global.b32 x, [address]; {self._operation()} st.global.b32 [address], x;"""
        return self._launch(body, self.length // _THREADS, self.inputs(run))

    def _operation(self) -> str:
        """PTX that applies the instruction to the 32 bits of x."""
        if self.spelling.endswith("f64"):
            return f"mov.b64 wide, {{0, x}}; {self.spelling} wide, wide; mov.b64 {{_, x}}, wide;"
        if self.spelling in _NARROW:
            return f"cvt.u16.u32 narrow, x; {self.spelling} narrow, narrow; cvt.u32.u16 x, narrow;"
        return f"{self.spelling} x, x;"

    def _launch(self, body: str, grid: int, data: Array) -> Launch:
        return Launch(Kernel.from_text(_KERNEL.format(arch=self.arch, body=body)), grid, _THREADS, [data])


@in_default_mode
def _simulated(sweep: Sweep, first: int) -> tuple[int, list[np.uint64]]:
    opcode, *modifiers = sweep.spelling.split(".")
    form, op, _ = matches(opcode, tuple(modifiers), sweep.arch)[0]
    weights = ((2 * sweep.inputs(0) + 1) * np.uint32(_MIXER)).astype(np.uint64)

    def results(inputs: Array) -> Array:
        if op.type.bits == 64:
            return form.meaning(op, (inputs.astype(np.uint64) << 32).view(np.float64)).view(np.uint64) >> 32
        return form.meaning(op, inputs.astype(op.type.raw, copy=False).view(op.type.carrier)).view(op.type.raw)

    with np.errstate(all="ignore"):
        runs = range(sweep.runs)[first : first + _RUNS_A_TASK]
        return first, [results(sweep.inputs(run)).astype(np.uint64) @ weights for run in runs]
