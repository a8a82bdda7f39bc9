"""Writes any form of the instruction table as PTX, for the suite and the fuzzer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache

from lanewise.sim.isa.effects import Depends
from lanewise.sim.isa.table import Form, Op, Role, forms
from lanewise.specs.architectures import Architecture
from lanewise.specs.types import TYPES, ElementType

PRED = TYPES["pred"]
BYTE_PAIR = TYPES["e2m1x2"]  # which takes only 8-bit registers


@cache
def scalar_spellings(arch: Architecture, in_bytes: bool = False) -> tuple[tuple[Form, Op], ...]:
    """Every spelling whose results depend on one lane's operands alone: those with a `BYTE_PAIR`, or the others."""
    return tuple(
        (form, op)
        for _, family in sorted(forms().items())
        for form in family
        if form.results and not (form.is_effect or form.sync)
        if not any(role.mark in ("[", "@") or role.count for role in (*form.results, *form.sources))
        for op in form.spellings(arch)
        if all(role.type_in(op).bits <= 64 for role in form.results)
        if (BYTE_PAIR.name in op.modifiers) == in_bytes
        if form.effects_of(op).depends is not Depends.MACHINE
    )


def sources(form: Form, op: Op) -> list[Role]:
    """The sources that this spelling has."""
    return [role for role in form.sources if role.is_in(op)]


def has_pair(role: Role, op: Op) -> bool:
    """Whether a result can be written `d|p`. The setp of one half-precision value cannot."""
    return role.paired and op.type.name not in ("f16", "bf16")


def register_type(type: ElementType) -> ElementType:
    """What a register that holds `type` is declared as."""
    return type if type is PRED else TYPES[f"b{max(type.bits, 16)}"]


def literal(bits: int, type: ElementType) -> str | None:
    """The constant as an operand, if PTX has literals of that type."""
    if type.name in ("f32", "f64"):
        return f"0f{bits:08X}" if type.bits == 32 else f"0d{bits:016X}"
    return hex(bits) if type.kind in ("bits", "signed", "unsigned") and type.count == 1 else None


def in_range(op: Op, role: Role, bits: int) -> int:
    """ptxas takes only bytes as a bit field's constant position and length."""
    return bits % 256 if op.opcode in ("bfe", "bfi") and role.name in ("start", "length") else bits


def instruction(form: Form, op: Op, results: Mapping[str, str], given: Mapping[str, str]) -> str:
    """The instruction with these operands, by the name of their roles. One that is empty is left out."""
    written = [results[role.name] for role in form.results if role.mark != "%"]
    written += [given[role.name] for role in sources(form, op) if role.mark != "%" and role.name not in results]
    return f"{op.spelling} {', '.join(filter(None, written))};"


def vector(registers: list[str]) -> str:
    return "{" + ", ".join(registers) + "}"


def module(
    arch: Architecture, buffers: list[str], body: list[str], others: Iterable[str] = (), variables: Iterable[str] = ()
) -> str:
    """A module with one entry, which takes a pointer to each buffer and then the other parameters, as declared.

    Its dynamic shared memory is `memory`.
    """
    version = "8.8" if arch.number > 90 else "8.7"
    parameters = ", ".join(f".param {text}" for text in (*(f".u64 {name}" for name in buffers), *others))
    lines = "".join(f"    {line}\n" for line in body)
    head = f".version {version}\n.target {arch.target}\n.address_size 64\n\n.extern .shared .align 1024 .b8 memory[];\n"
    head += "".join(f"{variable}\n" for variable in variables)
    return f"{head}\n.visible .entry k({parameters})\n{{\n{lines}}}\n"
