"""The nodes that translated bytecode needs and Python's syntax lacks."""

from __future__ import annotations

import ast
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lanewise.lang.front.expressions import Expressions


class ExtraNode:
    """A node that the interpreter does not know, and asks to run itself."""

    def run(self, interpreter: Expressions) -> Any:
        raise NotImplementedError


@dataclass(eq=False)
class Goto(ExtraNode, ast.stmt):
    """Sets the current path aside until its target, which comes later, is reached."""

    label: Hashable

    def run(self, interpreter: Expressions) -> None:
        interpreter.paths.jump((interpreter.frame, self.label))


@dataclass(eq=False)
class JumpTarget(ExtraNode, ast.stmt):
    label: Hashable

    def run(self, interpreter: Expressions) -> None:
        interpreter.paths.land((interpreter.frame, self.label))


@dataclass(eq=False)
class Unstructured(ExtraNode, ast.stmt):
    """Statements with jump targets among them. What follows a goto is skipped only as far as a target in use."""

    body: list[ast.stmt]
    _fields = ("body",)  # so that a walk of the tree finds the variables in it

    def run(self, interpreter: Expressions) -> None:
        for statement in self.body:
            if interpreter.paths.alive or isinstance(statement, JumpTarget):
                interpreter.locate(statement)
                interpreter.evaluate(statement)


@dataclass(eq=False)
class Yield(ExtraNode, ast.stmt):
    """`generators` runs it."""

    value: ast.expr


@dataclass(eq=False)
class Raw(ExtraNode, ast.expr):
    """What a variable holds, even if it is unbound: bytecode saves, restores and captures such variables."""

    name: str

    def run(self, interpreter: Expressions) -> Any:
        scopes = (frame.variables for frame in interpreter.frame.chain())
        return next((variables[self.name] for variables in scopes if self.name in variables), None)
