"""PTX for the targets before sm_20 flushes subnormal f32 values without saying so, on any card that runs it."""

from __future__ import annotations

from dataclasses import replace

from lanewise.ptx.ir import Function, Instruction, Module, Statement
from lanewise.sim.isa.table import forms
from lanewise.specs.architectures import target_number
from lanewise.specs.types import TYPES


def with_implied_flushing(function: Function, module: Module) -> Function:
    if target_number(module.target) >= 20 or not function.body:
        return function

    def flushing(statement: Statement) -> Statement:
        if not isinstance(statement, Instruction) or not _flushes(statement, module.version):
            return statement
        words = [word for word in statement.modifiers if word not in TYPES and word != "sat"]
        rest = [word for word in statement.modifiers if word not in words]
        rounding = ["rn"] * (statement.opcode == "mad" and not words)
        return replace(statement, modifiers=(*words, *rounding, "ftz", *rest))

    return replace(function, body=tuple(map(flushing, function.body)))


def _flushes(instruction: Instruction, version: tuple[int, int]) -> bool:
    opcode, words = instruction.opcode, instruction.modifiers
    types = [word for word in words if word in TYPES]
    if "ftz" in words or "f32" not in types or not any("ftz" in form.words for form in forms().get(opcode, ())):
        return False
    if opcode != "cvt":
        return types[-1] == "f32"
    return version > (1, 4) or not (types[0].endswith("64") or types in (["f32", "f16"], ["f32", "f64"]))
