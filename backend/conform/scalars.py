"""The suite's kernels for instructions that work on one lane's operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy import ndarray as Array
from numpy.random import Generator

from lanewise.sim.isa.table import Form, Op, Role
from lanewise.specs.architectures import Architecture
from lanewise.specs.types import TYPES, ElementType

from .kernel_builder import Bench, Case, Probe
from .spelling import (
    BYTE_PAIR,
    PRED,
    has_pair,
    in_range,
    instruction,
    literal,
    register_type,
    scalar_spellings,
    sources,
)
from .values import edges, operand_values, random_bits, random_values

_SPELLINGS_PER_KERNEL = 96
_FEW_LANES = 256
_UNWRITTEN = 0x9ABC_DEF0_C123_4597  # what a guarded result holds before; any extension or conversion changes it
_B8, _B32 = TYPES["b8"], TYPES["b32"]

Spellings = Sequence[tuple[Form, Op]]


def _inputs(form: Form, op: Op) -> list[Role]:
    return [role for role in sources(form, op) if role.mark != "#"]


@cache
def groups(arch: Architecture) -> dict[str, Spellings]:
    """The spellings of each kernel, under its name. They share an opcode and their source types."""
    by_types = defaultdict(list)
    for form, op in (*scalar_spellings(arch), *scalar_spellings(arch, in_bytes=True)):
        by_types["_".join([op.opcode, *(role.type_in(op).name for role in _inputs(form, op))])].append((form, op))
    return {
        f"{name}_{start // _SPELLINGS_PER_KERNEL}" if start else name: members[start : start + _SPELLINGS_PER_KERNEL]
        for name, members in by_types.items()
        for start in range(0, len(members), _SPELLINGS_PER_KERNEL)
    }


class _Operands:
    """The sources of a group, loaded."""

    def __init__(self, bench: Bench, rng: Generator, form: Form, op: Op) -> None:
        self.types = [role.type_in(op) for role in _inputs(form, op)]
        self.bits = operand_values(rng, self.types, bench.lanes)
        self.registers = [
            bench.load(register_type(type), _with_noise(rng, bits, type))
            for type, bits in zip(self.types, self.bits, strict=True)
        ]


def _with_noise(rng: Generator, bits: Array, type: ElementType) -> Array:
    """A byte lies in a 16-bit register, whose other bits must not matter."""
    return bits | random_bits(rng, np.dtype(np.uint16), len(bits)) << 8 if type.bits == 8 else bits


def on_registers(spellings: Spellings, arch: Architecture, rng: Generator, lanes: int) -> Case:
    bench = Bench(arch, lanes)
    operands = _Operands(bench, rng, *spellings[0])
    for form, op in spellings:
        for _ in range(32 if any(role.mark == "#" for role in form.sources) else 1):
            _probe(bench, rng, form, op, operands, {})
        if _may_widen(form, op):
            _probe(bench, rng, form, op, operands, {}, widened=True)
    return bench.case()


def _may_widen(form: Form, op: Op) -> bool:
    """Whether the result is an integer that cvt extends into a wider register."""
    type = form.results[0].type_in(op)
    return form.results[0].loose and type.kind != "float" and type.bits < 64 and "bf16" not in op.modifiers


def on_constants(spellings: Spellings, arch: Architecture, rng: Generator, lanes: int, tries: int) -> Case:
    """ptxas folds an instruction whose operands are all constants, and may rewrite one that has some."""
    bench = Bench(arch, min(lanes, _FEW_LANES))
    operands = _Operands(bench, rng, *spellings[0])
    places = range(len(operands.types))
    for form, op in spellings:
        roles = _inputs(form, op)
        for attempt in range(max(tries, 16 * tries // len(spellings))):
            chosen = places if attempt % 2 else [rng.choice(places)]
            constants = {i: in_range(op, roles[i], _random_constant(rng, operands.types[i])) for i in chosen}
            _probe(bench, rng, form, op, operands, constants)
    return bench.case()


def under_guard(spellings: Spellings, arch: Architecture, rng: Generator, lanes: int) -> Case:
    """ptxas makes several instructions of some, and must then guard them all."""
    bench = Bench(arch, min(lanes, _FEW_LANES))
    operands = _Operands(bench, rng, *spellings[0])
    bits = random_values(rng, PRED, bench.lanes)
    guard = bench.load(PRED, bits), bits
    for form, op in spellings:
        _probe(bench, rng, form, op, operands, {}, guard=guard)
    return bench.case()


def _random_constant(rng: Generator, type: ElementType) -> int:
    return int(rng.choice(edges(type)) if rng.random() < 0.7 else random_values(rng, type, 1)[0])


def _probe(
    bench: Bench,
    rng: Generator,
    form: Form,
    op: Op,
    operands: _Operands,
    constants: dict[int, int],
    widened: bool = False,
    guard: tuple[str, Array] | None = None,
) -> None:
    given = {role.name: str(rng.integers(256)) for role in form.sources if role.mark == "#"}
    for i, (role, type) in enumerate(zip(_inputs(form, op), operands.types, strict=True)):
        given[role.name] = constant(bench, constants[i], op, role) if i in constants else operands.registers[i]
        if type is BYTE_PAIR:
            wide, given[role.name] = given[role.name], bench.register(_B8)
            bench.add(f"cvt.u8.u16 {given[role.name]}, {wide};")
        if role.mark == "%":
            scratch = bench.register(_B32)
            bench.add(f"selp.b32 {scratch}, 1, 0, {given[role.name]};", f"add.cc.u32 {scratch}, {scratch}, -1;")
    results, stored, before, after = {}, [], [], []
    for role in form.results:
        type = _B32 if role.mark == "%" else register_type(TYPES["b64"] if widened else role.type_in(op))
        results[role.name] = bench.register(type)
        stored.append((type, results[role.name]))
        if role.mark == "%":
            after.append(f"addc.u32 {results[role.name]}, 0, 0;")
        if role.type_in(op) is BYTE_PAIR:
            wide, results[role.name] = results[role.name], bench.register(_B8)
            before += [f"cvt.u8.u16 {results[role.name]}, {wide};"] * bool(guard)
            after.append(f"cvt.u16.u8 {wide}, {results[role.name]};")
        if has_pair(role, op):
            stored.append((PRED, bench.register(PRED)))
            results[role.name] += f"|{stored[-1][1]}"
    line = instruction(form, op, results, given)
    if guard:
        bench.add(*(f"mov.{type} {register}, {_UNWRITTEN % (1 << type.bits):#x};" for type, register in stored))
        line = f"@{guard[0]} {line}"
        if (
            any(role.mark == "%" for role in form.results) and "carry" not in given
        ):  # lanes that skip the instruction read an earlier carry
            bench.add(f"add.cc.u32 {bench.register(_B32)}, %index, -64;")
    bench.add(*before, line, *after)
    bits = [constants.get(i, lanes) for i, lanes in enumerate(operands.bits)]
    probe = Probe(form, op, tuple(zip(operands.types, bits, strict=True)), guard[1] == 0 if guard else None)
    for type, register in stored:
        bench.store(type, register, probe)


def constant(bench: Bench, bits: int, op: Op, role: Role) -> str:
    """The constant as an operand. ptxas takes cvt.rs's random bits only in a register."""
    type = role.type_in(op)
    if role.name != "random" and (text := literal(bits, type)):
        return text
    register = bench.register(register_type(type))
    bench.add(f"mov.{register_type(type)} {register}, {bits};")
    return register
