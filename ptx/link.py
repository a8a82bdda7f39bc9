"""Joins separately compiled modules by name, as nvlink does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from lanewise.specs.architectures import target_number
from lanewise.specs.errors import InputError

from . import ir
from .text.parser import parse
from .text.printer import print_module

Item = TypeVar("Item", ir.Variable, ir.Function)


def link(texts: Sequence[str]) -> str:
    """The text of one module. What none of them defines stays declared."""
    if len(texts) == 1:
        return texts[0]
    modules = [parse(text) for text in texts]
    taken = {item.name for module in modules for item in _items(module) if item.linkage}
    variables: dict[str, ir.Variable] = {}
    functions: dict[str, ir.Function] = {}
    for number, module in enumerate(modules):
        own = {item.name for item in _items(module) if not item.linkage}
        renamed = {name: f"{name}$in{number}" for name in own & taken}
        taken |= own
        for variable in module.variables:
            _keep_stronger(variables, replace(_variable(variable, renamed), name=_new(variable.name, renamed)))
        for function in module.functions:
            _keep_stronger(functions, _function(function, renamed))
    target = max((module.target for module in modules), key=lambda name: (target_number(name), name))
    version = max(module.version for module in modules)
    return print_module(ir.Module(version, target, tuple(variables.values()), tuple(functions.values())))


def _items(module: ir.Module) -> tuple[ir.Variable | ir.Function, ...]:
    return (*module.variables, *module.functions)


def _strength(item: ir.Variable | ir.Function) -> int:
    if item.linkage == "extern" or (isinstance(item, ir.Function) and item.body is None):
        return 0
    return 1 if item.linkage in ("weak", "common") else 2


def _keep_stronger(known: dict[str, Item], item: Item) -> None:
    rival = known.setdefault(item.name, item)
    if _strength(item) > _strength(rival):
        known[item.name] = item
    elif item is not rival and _strength(item) == 2:
        raise InputError(f"two of the linked modules define {item.name}")


def _new(name: str, renamed: dict[str, str]) -> str:
    return renamed.get(name, name)


def _operand(operand: Any, renamed: dict[str, str]) -> Any:
    return replace(operand, name=_new(operand.name, renamed)) if isinstance(operand, ir.Symbol) else operand


def _variable(variable: ir.Variable, renamed: dict[str, str]) -> ir.Variable:
    values = variable.initialiser and tuple(_operand(value, renamed) for value in variable.initialiser)
    return replace(variable, initialiser=values)


def _function(function: ir.Function, renamed: dict[str, str]) -> ir.Function:
    if not renamed:
        return function
    name, body = _new(function.name, renamed), function.body or ()
    inner = {item.name for item in (*function.variables, *function.parameters, *function.results)}
    inner |= {each.name for each in body if isinstance(each, ir.Label | ir.Targets | ir.Prototype)}
    renamed = {old: new for old, new in renamed.items() if old not in inner}

    def statement(each: ir.Statement) -> ir.Statement:
        if isinstance(each, ir.Targets):
            return replace(each, names=tuple(_new(target, renamed) for target in each.names))
        return each.mapped(lambda operand: _operand(operand, renamed)) if isinstance(each, ir.Instruction) else each

    variables = tuple(_variable(variable, renamed) for variable in function.variables)
    return replace(function, name=name, variables=variables, body=function.body and tuple(map(statement, body)))
