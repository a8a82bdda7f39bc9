"""Compares the approximate instructions on a GPU with the simulator's, on every input.

    python tools/check_approximate.py [SPELLING ...]

The GPU folds each run of 2^18 results into a checksum, and the host does the same on all of its cores. The f64
forms with .ftz read only the upper 32 bits of their operand, so those are their inputs. Exits 1 on any difference.
"""

from __future__ import annotations

import multiprocessing
import sys
from functools import partial

import numpy as np

import lanewise as lw
from lanewise.sim.isa.matching import matches
from lanewise.specs.architectures import architecture

SINGLE = [
    f"{name}.approx{ftz}.f32" for name in ("ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos") for ftz in ("", ".ftz")
]
NARROW = ["ex2.approx.f16", "ex2.approx.ftz.bf16", "tanh.approx.f16", "tanh.approx.bf16"]
SPELLINGS = [
    *NARROW,
    *(f"{name}x2" for name in NARROW),
    *SINGLE,
    "tanh.approx.f32",
    "rcp.approx.ftz.f64",
    "rsqrt.approx.ftz.f64",
]

RUN = 1 << 18
MIXER = 2654435761
OFFSETS = np.arange(RUN, dtype=np.uint32)
WEIGHTS = ((2 * OFFSETS + 1) * np.uint32(MIXER)).astype(np.uint64)  # odd, so that one wrong result always shows

KERNEL = """.version 8.0
.target sm_90
.address_size 64
.entry k(.param .u64 data) {{
    .reg .pred more;
    .reg .b16 narrow;
    .reg .b32 cta, i, x, weight;
    .reg .b64 address, wide, total;
    ld.param.u64 address, [data];
    mov.u32 cta, %ctaid.x;
    mov.u32 i, %tid.x;
    {}
}}"""


def operation(spelling: str) -> str:
    """PTX that applies the instruction to the 32 bits of x."""
    if spelling.endswith("f64"):
        return f"mov.b64 wide, {{0, x}}; {spelling} wide, wide; mov.b64 {{_, x}}, wide;"
    if spelling.endswith("f16"):
        return f"cvt.u16.u32 narrow, x; {spelling} narrow, narrow; cvt.u32.u16 x, narrow;"
    return f"{spelling} x, x;"


def results_on_gpu(spelling: str, inputs: np.ndarray) -> np.ndarray:
    body = f"""mad.lo.u32 i, cta, 256, i; mad.wide.u32 address, i, 4, address;
    ld.global.b32 x, [address]; {operation(spelling)} st.global.b32 [address], x;"""
    data = inputs.copy()
    lw.run_on_gpu(lw.Launch(lw.load_ptx(KERNEL.format(body)), len(data) // 256, 256, [data]))
    return data


def checksums_on_gpu(spelling: str) -> np.ndarray:
    body = f"""mov.u64 total, 0;
next:
    mad.lo.u32 x, cta, {RUN}, i; {operation(spelling)}
    mad.lo.u32 weight, i, 2, 1; mul.lo.u32 weight, weight, {MIXER}; mad.wide.u32 total, x, weight, total;
    add.u32 i, i, 256; setp.lt.u32 more, i, {RUN}; @more bra next;
    mad.wide.u32 address, cta, 8, address; red.global.add.u64 [address], total;"""
    sums = np.zeros(2**32 // RUN, np.uint64)
    lw.run_on_gpu(lw.Launch(lw.load_ptx(KERNEL.format(body)), len(sums), 256, [sums]))
    return sums


def simulated(spelling: str, inputs: np.ndarray) -> np.ndarray:
    opcode, *modifiers = spelling.split(".")
    form, op, _ = matches(opcode, tuple(modifiers), architecture("sm_90"))[0]
    with np.errstate(all="ignore"):
        if op.type.bits == 64:
            return form.meaning(op, (inputs.astype(np.uint64) << 32).view(np.float64)).view(np.uint64) >> 32
        return form.meaning(op, inputs.astype(op.type.raw, copy=False).view(op.type.carrier)).view(op.type.raw)


def simulated_checksum(spelling: str, run: int) -> np.uint64:
    return simulated(spelling, OFFSETS + np.uint32(run * RUN)).astype(np.uint64) @ WEIGHTS


def main(spellings: list[str]) -> int:
    failed = False
    with multiprocessing.Pool() as pool:  # forked before the driver is loaded
        for spelling in spellings:
            if spelling in NARROW:
                inputs = np.arange(1 << 16, dtype=np.uint32)
                wrong = inputs[results_on_gpu(spelling, inputs) != simulated(spelling, inputs)]
            else:
                expected = checksums_on_gpu(spelling)
                found = np.array(pool.map(partial(simulated_checksum, spelling), range(len(expected)), 64))
                wrong = np.flatnonzero(found != expected) * RUN
            verdict = f"differs in {len(wrong)} places, first from input {wrong[0]:#x}" if len(wrong) else "equal"
            print(f"{spelling:24} 2^{16 if spelling in NARROW else 32} inputs: {verdict}", flush=True)
            failed |= len(wrong) > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or SPELLINGS))
