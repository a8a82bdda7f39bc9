"""Evaluates expressions. Python's own values stay Python's; operators on run-time values emit PTX."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from types import FunctionType, MethodType
from typing import Any, NoReturn

import numpy as np

from lanewise import lang
from lanewise.lang.buffers import Buffer
from lanewise.lang.codegen.builder import Builder
from lanewise.lang.values.scalar import Operators, Scalar, known
from lanewise.ptx.ir import Location
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError

from .bytecode import ExtraNode
from .exactness import exact
from .frames import PythonFrame, PythonFunction, assigned_names, signature_of
from .operations import BUILTINS, COMPARISONS, binary, truth, unary
from .paths import Edge, Paths
from .source import source_of
from .state import MUTABLE, Unbound, is_library


def _is_host_mma(function: FunctionType) -> bool:
    """Importing lw.mma loads numba, so that waits for a function of its name from outside the language."""
    if function.__name__ != "mma" or function.__module__.startswith(lang.__name__):
        return False
    from lanewise.sim.matmul import mma

    return function is mma


class Expressions:
    """The half of the interpreter that evaluates."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.frames: list[PythonFrame] = []
        self.held: list[dict[str, Any]] = []  # the values of conditional expressions in progress
        self.paths = Paths(builder, self._roots)
        self.texts: dict[str, str | None] = {}
        self.consumed = 0  # calls of next()

    def _roots(self) -> list[Any]:
        return [*self.held, *(scope.variables for frame in self.frames for scope in frame.chain())]

    @property
    def frame(self) -> PythonFrame:
        return self.frames[-1]

    def locate(self, node: ast.AST) -> None:
        frame = self.frame
        line, column = getattr(node, "lineno", 0), getattr(node, "col_offset", 0) + 1
        if line:
            self.builder.location = Location(frame.source.file, line, column, frame.caller)

    def refuse(self, node: ast.AST) -> NoReturn:
        raise UnsupportedError(
            f"a kernel cannot use Python's {type(node).__name__.lower()}; do that outside, and pass the result in"
        )

    def evaluate(self, node: ast.AST) -> Any:
        if isinstance(node, ExtraNode):
            return node.run(self)
        return getattr(self, f"_{type(node).__name__}", self.refuse)(node)

    def assign(self, target: ast.AST, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.frame.write(target.id, value)
            self._name_value(target.id, value)
        elif isinstance(target, ast.Subscript):
            self.evaluate(target.value)[self.index(target.slice)] = value
        elif isinstance(target, ast.Attribute):
            setattr(self.evaluate(target.value), target.attr, value)
        elif isinstance(target, ast.Tuple | ast.List):
            values = list(value)
            for place, item in enumerate(target.elts):
                if isinstance(item, ast.Starred) and len(values) >= len(target.elts) - 1:
                    end = len(values) - (len(target.elts) - 1 - place)
                    values[place:end] = [values[place:end]]
            if len(values) != len(target.elts):
                raise InputError(f"cannot unpack {len(values)} values into {len(target.elts)} variables")
            for item, each in zip(target.elts, values, strict=True):
                self.assign(item.value if isinstance(item, ast.Starred) else item, each)
        else:
            self.refuse(target)

    def _name_value(self, name: str, value: Any) -> None:
        """Let messages and the PTX call a value by its first variable."""
        if not name.isidentifier():
            return
        if isinstance(value, Buffer):
            value.storage.call(name)
        elif isinstance(value, Operators) and not value.name:
            value.name = name
            if isinstance(value, Scalar) and len(value.terms) == 1 and (value.terms[0][1], value.constant) == (1, 0):
                self.builder.names.setdefault(value.terms[0][0].register.name, name)

    def branch(self, test: ast.expr) -> bool | tuple[list[Edge], list[Edge]]:
        """A condition's value if it is known, and otherwise the paths on which it is true and false."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            inner = self.branch(test.operand)
            return not inner if isinstance(inner, bool) else (inner[1], inner[0])
        if not isinstance(test, ast.BoolOp):
            condition = known(truth(self.evaluate(test)))
            return self.paths.fork(condition) if isinstance(condition, Scalar) else condition
        decisive = isinstance(test.op, ast.Or)  # the outcome that ends the evaluation
        decided: list[Edge] = []
        for value in test.values:
            outcome = self.branch(value)
            if isinstance(outcome, bool) and outcome == decisive:
                if not decided:
                    return decisive
                decided += self.paths.suspend()
            elif not isinstance(outcome, bool):
                decided += outcome[not decisive]
                self.paths.join(outcome[decisive])
            if not self.paths.alive:
                break
        if not decided:
            return not decisive
        return (decided, self.paths.suspend()) if decisive else (self.paths.suspend(), decided)

    def _choose(self, decide: Callable[[], Any], chosen: Callable[[], Any], other: Callable[[], Any]) -> Any:
        """A conditional expression, of which each thread evaluates one side only."""
        box: dict[str, Any] = {"value": None}
        self.held.append(box)
        try:
            outcome = decide()
            if isinstance(outcome, bool):
                return chosen() if outcome else other()
            ends = []
            for edges, side in zip(outcome, (chosen, other), strict=True):
                self.paths.join(edges)
                if self.paths.alive:
                    box["value"] = side()
                ends += self.paths.suspend()
            self.paths.join(ends)
        finally:
            self.held.pop()
        if isinstance(box["value"], Unbound):
            raise InputTypeError(f"this expression {box['value'].reason}")
        return box["value"]

    def _IfExp(self, node: ast.IfExp) -> Any:
        return self._choose(
            lambda: self.branch(node.test), lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse)
        )

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        first = self.evaluate(node.values[0])
        rest = node.values[1] if len(node.values) == 2 else ast.BoolOp(node.op, node.values[1:])
        sides = [lambda: self.evaluate(rest), lambda: first]
        condition = known(truth(first))
        return self._choose(
            lambda: self.paths.fork(condition) if isinstance(condition, Scalar) else condition,
            *(sides if isinstance(node.op, ast.And) else reversed(sides)),
        )

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        value = self.frame.read(node.id)
        if isinstance(value, MUTABLE) and not any(node.id in scope.variables for scope in self.frame.chain()):
            self.paths.adopt(value)
        return value

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    def _Attribute(self, node: ast.Attribute) -> Any:
        return getattr(self.evaluate(node.value), node.attr)

    def _BinOp(self, node: ast.BinOp) -> Any:
        return binary(node.op)(self.evaluate(node.left), self.evaluate(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        return unary(node.op)(self.evaluate(node.operand))

    def _Compare(self, node: ast.Compare) -> Any:
        left, result = self.evaluate(node.left), None
        for op, comparator in zip(node.ops, node.comparators, strict=True):
            right = self.evaluate(comparator)
            outcome = exact(COMPARISONS[type(op)](left, right), left, right)
            left, result = right, outcome if result is None else exact(result & outcome, result, outcome)
            if known(result) is False:
                break
        return result

    def index(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Tuple) and not any(isinstance(item, ast.Starred) for item in node.elts):
            return tuple(map(self.index, node.elts))
        value = self.evaluate(node)
        if isinstance(value, Scalar) and not value.name:
            value.name = ast.unparse(node)
        return value

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.index(part) for part in (node.lower, node.upper, node.step)))

    def _Subscript(self, node: ast.Subscript) -> Any:
        container, key = self.evaluate(node.value), self.index(node.slice)
        if isinstance(container, dict | np.ndarray):
            keys = [
                item.value if isinstance(item, Scalar) else item for item in (key if isinstance(key, tuple) else [key])
            ]
            key = tuple(keys) if isinstance(key, tuple) else keys[0]
        return container[key]

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            items += self.evaluate(node.value) if isinstance(node, ast.Starred) else [self.evaluate(node)]
        return items

    def _Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self._items(node.elts))

    def _List(self, node: ast.List) -> list[Any]:
        return self._items(node.elts)

    def _Set(self, node: ast.Set) -> set[Any]:
        return set(self._items(node.elts))

    def _Dict(self, node: ast.Dict) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            result |= {self.evaluate(key): self.evaluate(value)} if key else self.evaluate(value)
        return result

    def _JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(map(self.evaluate, node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> str:
        value = known(self.evaluate(node.value))
        if node.conversion != -1:
            value = {"s": str, "r": repr, "a": ascii}[chr(node.conversion)](value)
        return format(value, self.evaluate(node.format_spec) if node.format_spec else "")

    def _comprehend(self, generators: list[ast.comprehension], element: Callable[[], Any]) -> list[Any]:
        def run(loops: list[ast.comprehension], items: Any) -> Iterator[Any]:
            for item in items:
                self.assign(loops[0].target, item)
                if all(self.evaluate(condition) for condition in loops[0].ifs):
                    yield from run(loops[1:], self.evaluate(loops[1].iter)) if loops[1:] else [element()]

        outermost = self.evaluate(generators[0].iter)
        names = assigned_names([generator.target for generator in generators])
        self.frames.append(replace(self.frame, parent=self.frame, variables=names))
        try:
            return list(run(generators, outermost))
        finally:
            self.frames.pop()

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp | ast.SetComp) -> list[Any]:
        return self._comprehend(node.generators, lambda: self.evaluate(node.elt))

    def _GeneratorExp(self, node: ast.GeneratorExp) -> Iterator[Any]:
        return iter(self._ListComp(node))

    def _SetComp(self, node: ast.SetComp) -> set[Any]:
        return set(self._ListComp(node))

    def _DictComp(self, node: ast.DictComp) -> dict[Any, Any]:
        return dict(self._comprehend(node.generators, lambda: (self.evaluate(node.key), self.evaluate(node.value))))

    def _Lambda(self, node: ast.Lambda | ast.FunctionDef) -> PythonFunction:
        arguments = node.args
        pairs = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        keywords = {argument.arg: self.evaluate(default) for argument, default in pairs if default}
        return PythonFunction(
            node, signature_of(arguments, self._items(arguments.defaults), keywords), self.frame, self
        )

    def _Call(self, node: ast.Call) -> Any:
        callee, args = self.evaluate(node.func), self._items(node.args)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            keywords |= {keyword.arg: self.evaluate(keyword.value)} if keyword.arg else self.evaluate(keyword.value)
        if callee is next:
            self.consume()
        around = self.builder.location
        self.locate(node)
        result = self.inlined(callee)(*args, **keywords)
        if any(callee is builtin for builtin in (min, max, abs, int, float, bool, round)):
            result = exact(result, *args)
        self.builder.location = around
        return result

    def consume(self) -> None:
        """An iterator cannot be wound back, so a loop that advances one has to stay unrolled."""
        if self.paths.loops:
            raise InputTypeError("next() happens once, at compile time, so it cannot be in a run-time loop")
        self.consumed += 1

    def inlined(self, callee: Any) -> Any:
        """The user's own functions are interpreted too, so that they can branch on run-time values."""
        if isinstance(callee, MethodType):
            return partial(self.inlined(callee.__func__), callee.__self__)
        if isinstance(callee, partial):
            return partial(self.inlined(callee.func), *callee.args, **callee.keywords)
        if not isinstance(callee, FunctionType):
            return next((ours for native, ours in BUILTINS.items() if callee is native), callee)
        if is_library(callee.__globals__.get("__name__")):
            if _is_host_mma(callee):
                raise InputTypeError("lw.mma multiplies arrays on the host; in a kernel, use lw.mma_sync")
            return callee
        if callee.__code__.co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR):
            return callee
        try:
            function = self.function(callee)
        except UnsupportedError:
            return callee
        # Such a helper still serves for work on compile-time values, and for run-time work that does not branch.
        plain = any(
            isinstance(node, ast.Try | ast.With | ast.ClassDef | ast.Global) for node in ast.walk(function.tree)
        )
        return callee if plain or "__class__" in callee.__code__.co_freevars else function

    def function(self, real: FunctionType) -> PythonFunction:
        source = source_of(real)
        self.texts[source.file] = source.text
        cells = dict(zip(real.__code__.co_freevars, real.__closure__ or (), strict=True))
        signature = signature_of(source.tree.args, real.__defaults__ or (), real.__kwdefaults__ or {})
        return PythonFunction(source.tree, signature, PythonFrame(source, real.__globals__, cells), self)
