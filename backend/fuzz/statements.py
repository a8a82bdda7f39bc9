"""The statements of a random program that involve other lanes or memory. Each is free of races by itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from numpy.random import Generator

from lanewise.backend.conform.kernel_builder import THREADS
from lanewise.backend.conform.matrices import spellings, valid_metadata
from lanewise.backend.conform.spelling import PRED, instruction, sources, vector
from lanewise.sim.isa.table import Form, Op, forms
from lanewise.specs.architectures import Architecture
from lanewise.specs.types import TYPES, ElementType

from .copies import copy
from .registers import B16, B32, B64, Registers

ALL_LANES = "0xffffffff"
_SLOT_BYTES = 16
SHARED_BYTES = THREADS * _SLOT_BYTES


@dataclass(frozen=True)
class Context:
    """Where a statement stands."""

    registers: Registers
    members: str  # the lanes of the warp that are here. If it is ALL_LANES, the whole CTA is.

    def add(self, *lines: str) -> None:
        self.registers.bench.add(*lines)

    def compute(self, type: ElementType, spelling: str, *operands: object) -> str:
        register = self.registers.bench.register(type)
        self.add(f"{spelling} {register}, {', '.join(map(str, operands))};")
        return register

    def narrowed(self, predicate: str) -> Context:
        return Context(self.registers, self.compute(B32, "vote.sync.ballot.b32", predicate, self.members))

    def slot(self, thread: str) -> str:
        """The address of a thread's bytes in shared memory."""
        start = self.compute(B32, "mov.u32", "memory")
        return self.compute(B32, "mad.lo.u32", self.compute(B32, "and.b32", thread, THREADS - 1), _SLOT_BYTES, start)

    def fresh(self, rng: Generator, type: ElementType, count: int) -> tuple[list[str], list[str]]:
        """Distinct registers for a vector of results, and the lines that then move them into the program's."""
        names = [self.registers.bench.register(TYPES[f"b{type.bits}"]) for _ in range(count)]
        return names, [f"mov.b{type.bits} {self.registers.write(rng, type)}, {name};" for name in names]


def specials(place: Context) -> list[Callable[[Context, Generator], None]]:
    anywhere: list[Callable[[Context, Generator], None]] = [shuffle, collective, collective, local_array, repack]
    return (
        [*anywhere, exchange, atomic, move_matrices, dispatched_copy, multiply, multiply]
        if place.members == ALL_LANES
        else anywhere
    )


def shuffle(place: Context, rng: Generator) -> None:
    registers = place.registers
    if place.members == ALL_LANES:
        mode, width = rng.choice(["up", "down", "bfly", "idx"]), 1 << rng.integers(1, 6)
        lane = registers.bits(rng, B32) if rng.random() < 0.5 else rng.integers(32)
        clamp = 32 - int(width) << 8 | (0 if mode == "up" else 31)
    else:  # only a lane that is here may be read
        mode, lane, clamp = "idx", place.compute(B32, "bfind.u32", place.members), 31
    type = TYPES[rng.choice(["b32", "f32"])]
    value, results = registers.read(rng, type), f"{registers.write(rng, type)}|{registers.write(rng, PRED)}"
    place.add(f"shfl.sync.{mode}.b32 {results}, {value}, {lane}, {clamp}, {place.members};")


@cache
def _collectives(arch: Architecture) -> list[tuple[Form, Op]]:
    return [
        (form, op)
        for name in ("vote", "match", "redux")
        for form in forms()[name]
        if form.sync == "members"
        for op in form.spellings(arch)
    ]


def collective(place: Context, rng: Generator) -> None:
    registers, choices = place.registers, _collectives(place.registers.bench.arch)
    form, op = choices[rng.integers(len(choices))]
    given = {
        role.name: registers.bits(rng, role.type_in(op)) for role in sources(form, op) if role.name != "membermask"
    }
    result = form.results[0]
    written = registers.write(rng, result.type_in(op)) + (f"|{registers.write(rng, PRED)}" if result.paired else "")
    place.add(instruction(form, op, {result.name: written}, {**given, "membermask": place.members}))


def local_array(place: Context, rng: Generator) -> None:
    """Fills four words of local memory, and reads a part that the data chooses."""
    registers, start = place.registers, place.compute(B64, "mov.u64", "stack")
    for word in range(4):
        place.add(f"st.local.b32 [{start}+{4 * word}], {registers.bits(rng, B32)};")
    type = TYPES[rng.choice(["b32", "s16", "u16", "s8", "u8"])]
    offset = place.compute(B64, "and.b64", registers.bits(rng, B64), 16 - type.size)
    address, space = place.compute(B64, "add.u64", start, offset), ".local"
    if rng.random() < 0.3:
        address, space = place.compute(B64, "cvta.local.u64", address), ""
    place.add(f"ld{space}.{type} {registers.write(rng, B32)}, [{address}];")


def repack(place: Context, rng: Generator) -> None:
    """Splits a register into two, or joins two. This is also how plain bits become floats."""
    registers = place.registers
    whole = TYPES[rng.choice(["b32", "f32", "f16x2", "bf16x2", "b64", "f64"])]
    half = B16 if whole.bits == 32 else B32
    if rng.random() < 0.5:
        parts = vector([registers.bits(rng, half), registers.bits(rng, half)])
        place.add(f"mov.b{whole.bits} {registers.write(rng, whole)}, {parts};")
    else:
        names, moves = place.fresh(rng, whole.element if whole.count == 2 else half, 2)
        place.add(f"mov.b{whole.bits} {vector(names)}, {registers.exact(registers.read(rng, whole), whole)};", *moves)


def _fill_shared(place: Context, rng: Generator) -> None:
    words = vector([place.registers.bits(rng, B32) for _ in range(4)])
    place.add("bar.sync 0;", f"st.shared.v4.b32 [{place.slot('%thread')}], {words};", "bar.sync 0;")


def _read_shared(place: Context, rng: Generator) -> None:
    address, space = place.slot(place.registers.bits(rng, B32)), ".shared"
    if rng.random() < 0.3:
        address, space = place.compute(B64, "cvta.shared.u64", place.compute(B64, "cvt.u64.u32", address)), ""
    type = TYPES[rng.choice(["b16", "f16", "bf16", "b32", "f32", "b64"])]
    count = rng.choice([n for n in (1, 2, 4) if n * type.size <= _SLOT_BYTES])
    offset = rng.integers(_SLOT_BYTES // (count * type.size)) * count * type.size
    names, moves = place.fresh(rng, type, count)
    spelling = f"ld{space}{f'.v{count}' * int(count > 1)}.b{type.bits}"
    place.add(f"{spelling} {vector(names)}, [{address}+{offset}];", *moves)


def exchange(place: Context, rng: Generator) -> None:
    _fill_shared(place, rng)
    _read_shared(place, rng)


def atomic(place: Context, rng: Generator) -> None:
    """Reductions whose result does not depend on their order."""
    _fill_shared(place, rng)
    operation = rng.choice(["add.u32", "min.s32", "max.u32", "and.b32", "or.b32", "xor.b32", "add.u64", "max.s64"])
    address, value = place.slot(place.registers.bits(rng, B32)), place.registers.bits(rng, TYPES[operation[-3:]])
    place.add(f"red.shared.{operation} [{address}], {value};", "bar.sync 0;")
    place.add(f"ld.shared.b64 {place.registers.write(rng, B64)}, [{place.slot('%thread')}];")


def move_matrices(place: Context, rng: Generator) -> None:
    registers, count = place.registers, rng.choice([1, 2, 4])
    shape = f"sync.aligned.m8n8.x{count}{'.trans' * rng.integers(2)}.shared.b16"
    _fill_shared(place, rng)
    if registers.bench.arch.has("sm_90") and rng.random() < 0.4:
        row = place.slot(place.compute(B32, "xor.b32", "%thread", rng.integers(THREADS)))
        place.add(
            f"stmatrix.{shape} [{row}], {vector([registers.bits(rng, B32) for _ in range(count)])};", "bar.sync 0;"
        )
        _read_shared(place, rng)
        return
    names, moves = place.fresh(rng, TYPES[rng.choice(["b32", "f16x2"])], count)
    place.add(f"ldmatrix.{shape} {vector(names)}, [{place.slot(registers.bits(rng, B32))}];", *moves)
    if rng.random() < 0.3:
        place.add(f"movmatrix.sync.aligned.m8n8.trans.b16 {registers.write(rng, B32)}, {names[0]};")


def dispatched_copy(place: Context, rng: Generator) -> None:
    bench, words = place.registers.bench, _SLOT_BYTES // 4
    if rng.random() < 0.5:
        _fill_shared(place, rng)
        names, moves = place.fresh(rng, B32, words)
        copy(bench, rng, names, stores=False)
        place.add(*moves)
        return
    place.add("bar.sync 0;")
    copy(bench, rng, [place.compute(B32, "mov.b32", place.registers.bits(rng, B32)) for _ in range(words)], stores=True)
    place.add("bar.sync 0;")
    _read_shared(place, rng)


@cache
def _products(arch: Architecture) -> list[list[tuple[Form, Op]]]:
    """The spellings of mma without scales, by the type of A."""
    found = [(form, op) for form, op in spellings(arch).values() if op.opcode == "mma" and not op.stype]
    return [
        [(form, op) for form, op in found if op.atype is type] for type in dict.fromkeys(op.atype for _, op in found)
    ]


def _holder(type: ElementType | None) -> ElementType:
    """The kind of register that holds matrix elements of this type."""
    holders = {"f16": "f16x2", "bf16": "bf16x2", "tf32": "f32", "f32": "f32", "f64": "f64"}
    return TYPES[holders.get(type.name if type else "f16", "b32")]


def multiply(place: Context, rng: Generator) -> None:
    registers, families = place.registers, _products(place.registers.bench.arch)
    family = families[rng.integers(len(families))]
    form, op = family[rng.integers(len(family))]
    given = {}
    for role, type in zip(form.sources, (op.atype, op.btype, op.ctype), strict=False):
        names = [registers.read(rng, _holder(type)) for _ in range(role.count_in(op) or 1)]
        if type is TYPES["tf32"]:  # cut to tf32, some NaNs are infinities
            names = [registers.exact(name, _holder(type)) for name in names]
        given[role.name] = vector(names)
    if op.sp:
        given["metadata"] = registers.given(B32, valid_metadata(rng, op, registers.bench.lanes))
        given["selector"] = str(rng.integers(op.form.selectors))
    names, moves = place.fresh(rng, _holder(op.dtype), form.results[0].count_in(op) or 1)
    place.add(instruction(form, op, {"d": vector(names)}, given), *moves)
