"""Scopes of names, and the functions that the interpreter defines."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from typing import Any

from lanewise.ptx.ir import Location
from lanewise.specs.errors import InputError, InputTypeError

from .heap import UNASSIGNED, Interpreted, Unbound
from .source import Definition, Source

RESULT = "the result"  # a frame's variable that no program can name
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(eq=False)
class PythonFrame:
    source: Source
    globals: dict[str, Any]
    cells: dict[str, Any]  # of the real function that is, or encloses, this one
    parent: PythonFrame | None = None
    caller: Location | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    last: object = None  # the function's last statement

    def chain(self) -> Iterator[PythonFrame]:
        frame: PythonFrame | None = self
        while frame:
            yield frame
            frame = frame.parent

    def scopes(self) -> list[Any]:
        """The variables that it can name, but for globals."""
        return [*(frame.variables for frame in self.chain()), *self.cells.values()]

    def is_global(self, name: str) -> bool:
        return name not in self.cells and not any(name in frame.variables for frame in self.chain())

    def read(self, name: str) -> Any:
        for frame in self.chain():
            if name in frame.variables:
                value = frame.variables[name]
                if isinstance(value, Unbound):
                    raise InputTypeError(f"{name} {value.reason}")
                return value
        if name in self.cells:
            return self.cells[name].cell_contents
        for namespace in (self.globals, vars(builtins)):
            if name in namespace:
                return namespace[name]
        raise InputError(f"name {name!r} is not defined")

    def write(self, name: str, value: Any) -> None:
        for frame in self.chain():
            if name in frame.variables:
                frame.variables[name] = value
                return
        raise InputError(f"{name} belongs to a function outside the kernel, so the kernel cannot assign it")


def assigned_names(nodes: Sequence[ast.AST]) -> dict[str, Any]:
    """The local variables of these statements, unbound."""
    found, outer = [RESULT], []
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.append(node.id)
        elif isinstance(node, ast.FunctionDef):
            found.append(node.name)
        elif isinstance(node, ast.alias):
            found.append(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Nonlocal):
            outer += node.names
        if not isinstance(node, _SCOPES):
            waiting += ast.iter_child_nodes(node)
        elif not isinstance(node, Definition):  # a comprehension's := assigns to the function around it
            found += [inner.target.id for inner in ast.walk(node) if isinstance(inner, ast.NamedExpr)]
    return {name: UNASSIGNED for name in reversed(found) if name not in outer}


def signature_of(arguments: ast.arguments, defaults: Sequence[Any], keyword_defaults: dict[str, Any]) -> Signature:
    named = [(a, Parameter.POSITIONAL_ONLY) for a in arguments.posonlyargs]
    plain = [*named, *((a, Parameter.POSITIONAL_OR_KEYWORD) for a in arguments.args)]
    values = [*[Parameter.empty] * (len(plain) - len(defaults)), *defaults]
    parameters = [Parameter(a.arg, kind, default=value) for (a, kind), value in zip(plain, values, strict=True)]
    if arguments.vararg:
        parameters.append(Parameter(arguments.vararg.arg, Parameter.VAR_POSITIONAL))
    for a in arguments.kwonlyargs:
        parameters.append(
            Parameter(a.arg, Parameter.KEYWORD_ONLY, default=keyword_defaults.get(a.arg, Parameter.empty))
        )
    if arguments.kwarg:
        parameters.append(Parameter(arguments.kwarg.arg, Parameter.VAR_KEYWORD))
    return Signature(parameters)


@dataclass(frozen=True, eq=False, repr=False)
class PythonFunction(Interpreted):
    """A function for the interpreter to run. Ordinary code, such as `map`, can call it too."""

    tree: Definition
    signature: Signature
    scope: PythonFrame
    interpreter: Any

    def __repr__(self) -> str:
        return f"the function {getattr(self.tree, 'name', 'lambda')}"

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.interpreter.run(self, args, keywords)

    def reaches(self) -> Iterable[Any]:
        return [*self.scope.scopes(), *(parameter.default for parameter in self.signature.parameters.values())]
