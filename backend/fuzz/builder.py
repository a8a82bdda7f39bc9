"""Turns a random program into a launch."""

from __future__ import annotations

import itertools
from collections import defaultdict
from functools import cache

import numpy as np
from numpy.random import Generator

from lanewise.backend.conform.kernel_builder import THREADS, Bench
from lanewise.backend.conform.known_differences import loses_its_guard
from lanewise.backend.conform.scalars import constant
from lanewise.backend.conform.spelling import (
    PRED,
    has_pair,
    in_range,
    instruction,
    register_type,
    scalar_spellings,
    sources,
)
from lanewise.backend.conform.values import random_values
from lanewise.ptx.launches.launch import Launch
from lanewise.sim.isa.table import Form, Op, Role
from lanewise.specs.architectures import Architecture

from .programs import MAX_TRIPS, Block, Branch, CountedLoop, RandomProgram, ScalarStatement, SpecialStatement
from .registers import B32, Registers, kind_of
from .statements import ALL_LANES, SHARED_BYTES, Context, specials

_CTAS = 2


@cache
def _families(arch: Architecture) -> list[list[tuple[Form, Op]]]:
    """Spellings by form, so that set's thousands do not crowd out add's few."""
    by_form = defaultdict(list)
    for form, op in scalar_spellings(arch):
        by_form[form].append((form, op))
    return list(by_form.values())


def build(program: RandomProgram, arch: Architecture) -> Launch:
    bench = Bench(arch, _CTAS * THREADS)
    registers = Registers(bench, program.data)
    _Builder(registers).block(program.body, Context(registers, ALL_LANES))
    bench.lines[:0] = [".local .align 4 .b8 stack[16];", *registers.prologue]
    bench.store(B32, "%index")
    for name, kind in registers.written.items():
        bench.store(register_type(kind), registers.exact(name, kind))
    return bench.case(SHARED_BYTES).launch


class _Builder:
    def __init__(self, registers: Registers) -> None:
        self.registers, self.bench = registers, registers.bench
        self.labels = (f"L{number}" for number in itertools.count())

    def block(self, block: Block, place: Context) -> None:
        for statement in block:
            rng = np.random.default_rng(statement.detail)
            match statement:
                case ScalarStatement(family, spelling):
                    families = _families(self.bench.arch)
                    members = families[family % len(families)]
                    self.scalar(rng, *members[spelling % len(members)])
                case SpecialStatement(kind):
                    choices = specials(place)
                    choices[kind % len(choices)](place, rng)
                case Branch(_, arms):
                    self.branch(rng, arms, place)
                case CountedLoop(_, body):
                    self.loop(rng, body, place)

    def scalar(self, rng: Generator, form: Form, op: Op) -> None:
        bench, registers = self.bench, self.registers
        given = {role.name: self.source(rng, op, role) for role in sources(form, op)}
        if "carry" in given:
            scratch = bench.register(B32)
            bench.add(f"add.cc.u32 {scratch}, {registers.read(rng, B32)}, {registers.read(rng, B32)};")
        results, after = {}, []
        for role in form.results:
            results[role.name] = registers.write(rng, B32 if role.mark == "%" else role.type_in(op))
            if role.mark == "%":
                after.append(f"addc.u32 {results[role.name]}, {results[role.name]}, 0;")
        is_guarded = rng.random() < 0.15 and not (after or loses_its_guard(op))
        guard = f"@{'!' * rng.integers(2)}{registers.read(rng, PRED)} " if is_guarded else ""
        if has_pair(first := form.results[0], op):
            # Through fresh registers: in a loop, ptxas 13.0 can overlook that a packed setp rewrites a predicate.
            type = register_type(first.type_in(op))
            pair = bench.register(type), bench.register(PRED)
            after += [
                f"mov.{type} {results[first.name]}, {pair[0]};",
                f"mov.pred {registers.write(rng, PRED)}, {pair[1]};",
            ]
            results[first.name], guard = "|".join(pair), ""
        bench.add(guard + instruction(form, op, results, given), *after)
        if _passes_for_positive(op):  # a zero that ptxas cannot see keeps it from relying on that
            zero = registers.given(register_type(op.type), np.zeros(bench.lanes))
            bench.add(f"xor.b{op.type.bits} {results['d']}, {results['d']}, {zero};")

    def source(self, rng: Generator, op: Op, role: Role) -> str:
        if role.mark:
            return str(rng.integers(256))
        type, registers = role.type_in(op), self.registers
        if limit := _limit(rng, op, role):
            safe = self.bench.register(register_type(type))
            self.bench.add(f"{limit[0]}.b{type.bits} {safe}, {registers.bits(rng, type)}, {limit[1]};")
            return safe
        if type is not PRED and rng.random() < 0.12:
            return constant(self.bench, in_range(op, role, int(random_values(rng, type, 1)[0])), op, role)
        if kind_of(type).kind != "float":
            return registers.bits(rng, type)
        register = registers.read(rng, type)
        return registers.exact(register, type) if _sees_nan_bits(op) else register

    def branch(self, rng: Generator, arms: tuple[Block, ...], place: Context) -> None:
        bench, end = self.bench, next(self.labels)
        starts = [next(self.labels) for _ in arms]
        choice, chosen = bench.register(B32), bench.register(PRED)
        if len(arms) <= 2:
            bench.add(f"selp.b32 {choice}, 0, 1, {self.registers.read(rng, PRED)};")
        else:
            bench.add(f"rem.u32 {choice}, {self.registers.bits(rng, B32)}, {len(arms)};")
        places = []
        for number in range(len(arms)):
            bench.add(f"setp.eq.u32 {chosen}, {choice}, {number};")
            places.append(place.narrowed(chosen))
        if len(arms) <= 2:
            bench.add(f"setp.ne.u32 {chosen}, {choice}, 0;", f"@{chosen} bra {[*starts, end][1]};")
        else:
            table = next(self.labels)
            bench.add(f"{table}: .branchtargets {', '.join(starts)};", f"brx.idx {choice}, {table};")
        for start, arm, inside in zip(starts, arms, places, strict=True):
            bench.add(f"{start}:")
            self.block(arm, inside)
            bench.add(f"bra {end};")
        bench.add(f"{end}:", f"bar.warp.sync {place.members};")

    def loop(self, rng: Generator, body: Block, place: Context) -> None:
        bench, top, end = self.bench, next(self.labels), next(self.labels)
        trips, goes_on, inside = bench.register(B32), bench.register(PRED), place
        is_uniform = rng.random() < 0.4
        if is_uniform:
            bench.add(f"add.u32 {trips}, %cta, {rng.integers(1, MAX_TRIPS - _CTAS + 2)};")
        else:
            inside = Context(self.registers, bench.register(B32))
            bench.add(f"rem.u32 {trips}, {self.registers.bits(rng, B32)}, {MAX_TRIPS + 1};")
            bench.add(f"mov.b32 {inside.members}, {place.members};")
        bench.add(f"{top}:", f"setp.gt.s32 {goes_on}, {trips}, 0;")
        if not is_uniform:
            if rng.random() < 0.3:  # a break
                bench.add(f"and.pred {goes_on}, {goes_on}, {self.registers.read(rng, PRED)};")
            bench.add(f"vote.sync.ballot.b32 {inside.members}, {goes_on}, {inside.members};")
        bench.add(f"@!{goes_on} bra {end};")
        self.block(body, inside)
        bench.add(f"sub.s32 {trips}, {trips}, 1;", f"bra {top};", f"{end}:", f"bar.warp.sync {place.members};")


def _limit(rng: Generator, op: Op, role: Role) -> tuple[str, int] | None:
    """The logic instruction and constant that keep an operand to defined and telling values."""
    if op.opcode in ("div", "rem") and role.name == "b" and op.type.kind != "float":
        return "or", 1 << int(rng.integers(8))
    if op.opcode == "fns" and role.name == "base":
        return "and", 31
    if op.opcode in ("shl", "shr", "bfe", "bfi") and role.name in ("count", "start", "length") and rng.random() < 0.8:
        return "and", 2 * op.type.bits - 1 if rng.random() < 0.3 else op.type.bits - 1  # else most results are 0
    return None


def _passes_for_positive(op: Op) -> bool:
    """Whether ptxas 13.0 wrongly takes the result's sign bit to be clear. For abs, the least integer sets it."""
    return (op.opcode == "tanh" and op.type.element.name == "f16") or (op.opcode == "abs" and op.type.kind == "signed")


def _sees_nan_bits(op: Op) -> bool:
    """The approximate f64 instructions read only the upper word, where some NaNs look like infinities."""
    return bool(op.opcode == "copysign" or op.oob or "rna" in op.modifiers or {"approx", "f64"} <= set(op.modifiers))
