"""The suite's kernels for tensor-core instructions, on raw registers and raw shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.random import Generator

from lanewise.sim.isa.table import Form, Illegal, Op, forms
from lanewise.specs.architectures import WARP_SIZE, Architecture
from lanewise.specs.fragments import NIBBLES, ORDERED_NIBBLES, TF32_NIBBLES, scale_suppliers
from lanewise.specs.types import TYPES, ElementType

from .kernel_builder import THREADS, Bench, Case, Probe
from .spelling import PRED, instruction, vector
from .values import matrix_values, scale_values

_B16, _B32, _B64 = TYPES["b16"], TYPES["b32"], TYPES["b64"]

# N does not change wgmma's arithmetic, so the suite tries three of its 32 values.
_WGMMA_SHAPES = ("m64n8k", "m64n24k", "m64n128k")
_LINE_BYTES = 128  # an operand has one line of shared memory for each of its rows, of which wgmma reads a part
_PATTERN_BYTES = 1024
_SELECTOR_VALUES = 4  # the most that a selector of scales has


@cache
def spellings(arch: Architecture) -> dict[str, tuple[Form, Op]]:
    """Every matrix product, under the name of its kernel."""
    found = [
        (form, op)
        for form in (*forms()["mma"], *(form for form in forms()["wmma"] if "mma" in form.words))
        for op in form.spellings(arch)
        if not (op.blocks == 4 and op.stype.name == "ue8m0")  # which ptxas 13.0 does not know
    ]
    found += [(form, op) for form in forms()["wgmma"] if form.results for op in _wgmma_spellings(form, arch)]
    return {_name(form, op): (form, op) for form, op in found}


def _wgmma_spellings(form: Form, arch: Architecture) -> Iterator[Op]:
    fields = [
        [word for word in field.words if field.name != "shape" or word.startswith(_WGMMA_SHAPES)]
        + [""] * field.optional
        for field in form.fields
    ]
    for words in itertools.product(*fields):
        try:
            op = form.match(tuple(filter(None, words)), arch)
        except Illegal:
            continue
        if op and not form.missing_target(op):
            yield op


def _a_is_shared(form: Form) -> bool:
    return any(role.name == "a" and not role.count for role in form.sources)


def _name(form: Form, op: Op) -> str:
    words = [word.replace("::", "_") for word in op.modifiers if word not in ("sync", "aligned", "mma_async", "mma")]
    return "_".join([op.opcode, *words, *["shared"] * _a_is_shared(form)])


def _load(
    bench: Bench, rng: Generator, type: ElementType, count: int, group: int, accumulates: bool = False
) -> list[str]:
    """`count` registers of matrix elements. Each `group` of lanes makes one product."""
    bits = matrix_values(rng, type, bench.lanes // group, count * group, accumulates).reshape(-1, count, group)
    return [bench.load(_B64 if type.bits == 64 else _B32, bits[:, i].ravel()) for i in range(count)]


def valid_metadata(rng: Generator, op: Op, lanes: int) -> np.ndarray:
    valid = TF32_NIBBLES if op.atype.bits == 32 else NIBBLES if op.sp == "sp" else ORDERED_NIBBLES
    return (rng.choice(sorted(valid), (lanes, 8)) << 4 * np.arange(8)).sum(axis=1)


def _sparse_operands(bench: Bench, rng: Generator, op: Op) -> dict[str, str]:
    if not op.sp:
        return {}
    metadata = bench.load(_B32, valid_metadata(rng, op, bench.lanes))
    return {"metadata": metadata, "selector": str(rng.integers(op.form.selectors))}


def product(form: Form, op: Op, arch: Architecture, rng: Generator, lanes: int) -> Case:
    bench = Bench(arch, lanes)
    d, shared_bytes = (
        _by_warpgroups(bench, rng, form, op) if op.opcode == "wgmma" else (_by_warps(bench, rng, form, op), 0)
    )
    for register in d:
        bench.store(form.results[0].type_in(op), register, Probe(form, op))
    return bench.case(shared_bytes)


def _by_warps(bench: Bench, rng: Generator, form: Form, op: Op) -> list[str]:
    given = _sparse_operands(bench, rng, op)
    for role, type in zip(form.sources, (op.atype, op.btype, op.ctype), strict=False):
        type = TYPES["u4"] if op.is_packed and role.name != "c" else type  # any bits are two e2m1 to a byte
        given[role.name] = vector(
            _load(bench, rng, type or TYPES["f16"], role.count_in(op) or 1, WARP_SIZE, role.name == "c")
        )
    results = []
    for scales in _scale_operands(bench, rng, op) if op.stype else [{}]:
        d = [bench.register(form.results[0].type_in(op)) for _ in range(form.results[0].count_in(op) or 1)]
        bench.add(instruction(form, op, {"d": vector(d)}, given | scales))
        results += d
    return results


def _scale_operands(bench: Bench, rng: Generator, op: Op) -> list[dict[str, str]]:
    """Those of several products, among which each selector has each of its values. The last has them in registers."""
    products: list[dict[str, str]] = [{} for _ in range(_SELECTOR_VALUES + 1)]
    for operand in "ab":
        scales = bench.load(_B32, scale_values(rng, op.stype, bench.lanes // WARP_SIZE, WARP_SIZE).ravel())
        valid = range(0, _B32.size, op.blocks), range(len(scale_suppliers(operand)))
        constants = zip(*(rng.permutation(np.resize(each, _SELECTOR_VALUES)).tolist() for each in valid), strict=True)
        by_warp = [bench.load(_B16, rng.choice(each, bench.lanes // WARP_SIZE).repeat(WARP_SIZE)) for each in valid]
        for given, selectors in zip(products, [*constants, by_warp], strict=True):
            given |= {f"scales_{operand}": scales, f"select_{operand}": vector(list(map(str, selectors)))}
    return products


def _by_warpgroups(bench: Bench, rng: Generator, form: Form, op: Op) -> tuple[list[str], int]:
    # Transposed, an operand has a line for each k, of which there are at most 32, for each 64 rows.
    a_bytes, b_bytes = (max(rows, 64) * _LINE_BYTES for rows in (64, op.n))
    given = _sparse_operands(bench, rng, op)
    given["b"] = _in_shared(bench, rng, op.btype, 0, b_bytes)
    given["a"] = (
        _in_shared(bench, rng, op.atype, b_bytes, a_bytes)
        if _a_is_shared(form)
        else vector(_load(bench, rng, op.atype, 4, THREADS))
    )
    given |= {name: str(rng.choice([1, -1])) for name in ("scale_a", "scale_b")}
    given |= {name: str(rng.integers(2)) for name in ("trans_a", "trans_b")}
    given["keep"] = bench.register(PRED)
    d = _load(bench, rng, op.dtype, op.nd, THREADS, accumulates=True)
    bench.add(
        f"setp.ne.u32 {given['keep']}, %cta, 1;",
        "fence.proxy.async;",
        "bar.sync 0;",
        "wgmma.fence.sync.aligned;",
        instruction(form, op, {"d": vector(d)}, given),
        "wgmma.commit_group.sync.aligned;",
        "wgmma.wait_group.sync.aligned 0;",
    )
    return d, a_bytes + b_bytes


def _in_shared(bench: Bench, rng: Generator, type: ElementType, start: int, size: int) -> str:
    """Fills shared memory with elements, and returns a descriptor of it with the 128-byte swizzle."""
    base, own, descriptor = bench.register(_B32), bench.register(_B32), bench.register(_B64)
    bench.add(f"mov.u32 {base}, memory;", f"mad.lo.u32 {own}, %thread, 4, {base};")
    for i, register in enumerate(_load(bench, rng, type, size // (4 * THREADS), THREADS)):
        bench.add(f"st.shared.b32 [{own}+{start + 4 * THREADS * i}], {register};")
    fields = start >> 4 | 4 * _PATTERN_BYTES >> 4 << 16 | _PATTERN_BYTES >> 4 << 32 | 1 << 62
    bench.add(
        f"bfe.u32 {base}, {base}, 4, 14;",
        f"cvt.u64.u32 {descriptor}, {base};",
        f"add.u64 {descriptor}, {descriptor}, {fields:#x};",
    )
    return descriptor
