"""The suite's kernels for ldmatrix and stmatrix of bytes, which no recording covers."""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.random import Generator

from lanewise.sim.isa.table import Form, Op, forms
from lanewise.specs.architectures import WARP_SIZE, Architecture
from lanewise.specs.banks import ROW_BYTES

from .kernel_builder import THREADS, Case, Probe
from .memory_bench import B32, MemoryBench
from .spelling import instruction, vector
from .values import random_bits

_ROW_WORDS = ROW_BYTES // B32.size


@cache
def groups(arch: Architecture) -> dict[str, list[tuple[Form, Op]]]:
    """The spellings of each kernel, under its name."""
    found = {
        f"{opcode}_bytes": [(form, op) for form in forms()[opcode] for op in form.spellings(arch) if op.byte_fragment]
        for opcode in ("ldmatrix", "stmatrix")
    }
    return {name: spellings for name, spellings in found.items() if spellings}


def on_rows(spellings: list[tuple[Form, Op]], arch: Architecture, rng: Generator, lanes: int) -> Case:
    """Each lane fills a row with random bits, padding included, and gives the address of another row of its warp."""
    bench = MemoryBench(arch, rng, 0, is_clustered=False)

    def words(count: int) -> list[str]:
        return [bench.given(B32, random_bits(rng, B32.raw, bench.lanes)) for _ in range(count)]

    own = bench.made(B32, f"mad.lo.u32 {{}}, %thread, {ROW_BYTES}, {bench.shared};")
    for form, op in spellings:
        rows = rng.permuted((np.arange(bench.lanes) % THREADS).reshape(-1, WARP_SIZE), axis=1).ravel()
        row = bench.made(B32, f"mad.lo.u32 {{}}, {bench.given(B32, rows)}, {ROW_BYTES}, {bench.shared};")
        given = {"row": f"[{bench.in_shared(row, op.space)}]"}
        results = [bench.register(B32) for _ in range(op.count if form.results else _ROW_WORDS)]
        if not form.results:
            given["a"] = vector(words(op.count))
        bench.add(f"st.shared.v4.b32 [{own}], {vector(words(_ROW_WORDS))};")
        bench.sync()
        bench.add(instruction(form, op, {"d": vector(results)}, given))
        bench.sync()
        if not form.results:
            bench.add(f"ld.shared.v4.b32 {vector(results)}, [{own}];")
        for register in results:
            bench.store(B32, register, Probe(form, op))
    return bench.case(THREADS * ROW_BYTES)
