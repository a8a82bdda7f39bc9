"""Calls, and the functions and variables that some code can reach."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from . import ir
from .flow import has_result, leaves, reachable

Name = tuple[str, str]  # the function that declares it, or "" for the module; and the name itself


@dataclass(frozen=True)
class Call:
    """The operands of a call instruction."""

    results: tuple[ir.Operand, ...]
    target: ir.Operand | None
    arguments: tuple[ir.Operand, ...]

    @staticmethod
    def of(instruction: ir.Instruction) -> Call:
        operands = list(instruction.operands)
        results = operands.pop(0) if has_result(instruction) else None
        arguments = operands[1] if len(operands) > 1 else None
        return Call(_items(results), operands[0] if operands else None, _items(arguments))

    @property
    def passed(self) -> tuple[ir.Operand, ...]:
        return (*self.results, *self.arguments)


def _items(operand: ir.Operand | None) -> tuple[ir.Operand, ...]:
    return operand.items if isinstance(operand, ir.Arguments) else ()


def in_reach(
    module: ir.Module, function: ir.Function, code: Iterable[ir.Instruction]
) -> tuple[list[ir.Function], set[Name]]:
    """The device functions that some of a function's code can lead to, and every name on the way.

    A function whose address the code takes counts as called. An indirect call can lead to any function whose address
    the module takes, since another kernel may have stored it.
    """
    defined = {f.name: f for f in sorted(module.functions, key=lambda f: f.body is not None)}
    device_functions = {name: f for name, f in defined.items() if not f.is_entry}
    own = {
        f.name: {v.name: v for v in (*f.variables, *f.parameters, *f.results)} for f in (*defined.values(), function)
    }
    own[""] = {v.name: v for v in module.variables}

    def resolved(owner: str, operands: Iterable[ir.Operand]) -> Iterator[Name]:
        names = (leaf.name for operand in operands for leaf in leaves(operand) if isinstance(leaf, ir.Symbol))
        return ((owner if name in own[owner] else "", name) for name in names)

    def taken() -> Iterator[Name]:
        yield from (("", name) for name in address_taken(module))

    indirect = taken()  # the first indirect call uses these up, as no later one leads anywhere new

    def named_by(owner: str, instructions: Iterable[ir.Instruction]) -> Iterator[Name]:
        for instruction in instructions:
            yield from resolved(owner, instruction.operands)
            if instruction.opcode == "call" and isinstance(Call.of(instruction).target, ir.Register):
                yield from indirect

    def callee(key: Name) -> ir.Function | None:
        return None if key[0] or key[1] in own[""] else device_functions.get(key[1])

    def mentioned(key: Name) -> Iterator[Name]:
        if found := callee(key):
            return named_by(found.name, found.instructions)
        variable = own[key[0]].get(key[1])
        return resolved(key[0], variable.initialiser or () if isinstance(variable, ir.Variable) else ())

    names = reachable(named_by(function.name, code), mentioned)
    return [found for key in names if (found := callee(key))], set(names)


def address_taken(module: ir.Module) -> list[str]:
    """The device functions that the module names other than to call them."""
    variables = (*module.variables, *(v for function in module.functions for v in function.variables))
    operands: list[ir.Operand] = [item for variable in variables for item in variable.initialiser or ()]
    for function in module.functions:
        operands += (o for i in function.instructions if i.opcode == "mov" for o in i.operands)
    named = {operand.name for operand in operands if isinstance(operand, ir.Symbol)}
    return list(dict.fromkeys(f.name for f in module.functions if f.name in named and not f.is_entry))
