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

    A function whose address is taken counts as called.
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

    def callee(key: Name) -> ir.Function | None:
        return None if key[0] or key[1] in own[""] else device_functions.get(key[1])

    def mentioned(key: Name) -> Iterator[Name]:
        if found := callee(key):
            return resolved(found.name, (o for instruction in found.instructions for o in instruction.operands))
        variable = own[key[0]].get(key[1])
        return resolved(key[0], variable.initialiser or () if isinstance(variable, ir.Variable) else ())

    names = reachable(resolved(function.name, (o for instruction in code for o in instruction.operands)), mentioned)
    return [found for key in names if (found := callee(key))], set(names)
