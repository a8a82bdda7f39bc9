"""Generators that the interpreter runs, each step when its item is asked for."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from lanewise.specs.errors import InputTypeError

from .bytecode.nodes import JumpTarget, Unstructured, Yield
from .frames import PythonFrame
from .heap import Interpreted

if TYPE_CHECKING:
    from .expressions import Expressions


class Generator(Interpreted):
    """`steps` evaluates in `frame`."""

    def __init__(self, interpreter: Expressions, frame: PythonFrame, steps: Iterator[Any], *held: Any) -> None:
        self.interpreter, self.frame, self.steps, self.held = interpreter, frame, steps, list(held)

    def reaches(self) -> Iterable[Any]:
        return [*self.held, *self.frame.scopes()]

    def __iter__(self) -> Generator:
        return self

    def __next__(self) -> Any:
        interpreter = self.interpreter
        interpreter.watch.require_usable(self)
        interpreter.watch.changed(self)
        mark, waiting, location = len(interpreter.held), len(interpreter.paths.pending), interpreter.builder.location
        with interpreter.entered(self.frame):
            item = next(self.steps, self)
        if len(interpreter.paths.pending) > waiting:
            raise InputTypeError("a run-time condition decides what this generator yields; use a loop with an `if`")
        interpreter.builder.location = location
        self.held += interpreter.held[mark:]
        if item is self:
            raise StopIteration
        return item


def yielded(interpreter: Expressions, node: ast.AST) -> Iterator[Any]:
    """Run a statement of translated bytecode, pausing at each `yield`. Loops that have one are always unrolled."""
    paths = interpreter.paths
    if isinstance(node, Yield):
        yield interpreter.evaluate(node.value)
    elif not has_yield(node):
        interpreter.evaluate(node)
    elif isinstance(node, Unstructured):
        for statement in node.body:
            if paths.alive or isinstance(statement, JumpTarget):
                interpreter.locate(statement)
                yield from yielded(interpreter, statement)
    elif isinstance(node, ast.For):
        for item in interpreter.watch.iterate(interpreter.evaluate(node.iter)):
            interpreter.assign(node.target, item)
            yield from yielded(interpreter, node.body[0])
            if not paths.alive:
                break
    else:
        assert isinstance(node, ast.While)
        while paths.alive:
            yield from yielded(interpreter, node.body[0])


def has_yield(node: ast.AST) -> bool:
    if isinstance(node, Unstructured | ast.For | ast.While):
        return any(map(has_yield, node.body))
    return isinstance(node, Yield)
