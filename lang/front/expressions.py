"""Evaluates expressions. Python's own values stay Python's; operators on run-time values emit PTX."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Number
from typing import Any, NoReturn

import numpy as np

from lanewise.lang.buffers import Buffer
from lanewise.lang.thread.mbarriers import Mbarrier
from lanewise.lang.values.dtypes import bool_
from lanewise.lang.values.scalar import Operators, Scalar, is_value, known, refusal
from lanewise.ptx.ir import Location
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError

from .bytecode import ExtraNode
from .calls import Calls
from .exactness import exact
from .frames import PythonFunction, assigned_names, signature_of
from .generators import Generator
from .heap import Unbound, can_change
from .operations import COMPARISONS, UNARY, RunTimeSet, binary, is_run_time, negated
from .paths import Edge


class Expressions(Calls):
    """The part of the interpreter that evaluates."""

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
        mark = len(self.held)
        value = getattr(self, f"_{type(node).__name__}", self.refuse)(node)
        if self.paths.escaped:
            raise self.paths.escaped
        del self.held[mark:]
        if isinstance(value, Unbound):
            raise InputTypeError(f"{self.text_of(node)} {value.reason}")
        if can_change(value):
            self.watch.require_usable(value)
            self.held.append(value)
        return value

    def text_of(self, node: ast.AST) -> str:
        return ast.unparse(node) if self.frame.source.text else "a value in use here"

    def assign(self, target: ast.AST, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.frame.write(target.id, value)
            self._name_value(target.id, value)
        elif isinstance(target, ast.Subscript):
            self.set_item(self.evaluate(target.value), self.index(target.slice), value)
        elif isinstance(target, ast.Attribute):
            self.set_attribute(self.evaluate(target.value), target.attr, value)
        elif isinstance(target, ast.Tuple | ast.List):
            self.held.append(values := list(self.watch.iterate(value)))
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
        elif isinstance(value, Mbarrier):
            value.cells.storage.call(name)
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
            condition = known(self.truth(self.evaluate(test)))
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
        condition = known(self.truth(first))
        return self._choose(
            lambda: self.paths.fork(condition) if isinstance(condition, Scalar) else condition,
            *(sides if isinstance(node.op, ast.And) else reversed(sides)),
        )

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        value = self.frame.read(node.id)
        if can_change(value) and self.frame.is_global(node.id):
            self.paths.adopt(value)
        return value

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    def _Attribute(self, node: ast.Attribute) -> Any:
        return self.attribute(self.evaluate(node.value), node.attr)

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(binary(node.op), self.evaluate(node.left), self.evaluate(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.evaluate(node.operand)
        if isinstance(node.op, ast.Not):
            return exact(negated(self.truth(operand)), operand)
        return self.operate(UNARY[type(node.op)], operand)

    def _Compare(self, node: ast.Compare) -> Any:
        return self._chain(self.evaluate(node.left), None, list(zip(node.ops, node.comparators, strict=True)))

    def _chain(self, left: Any, result: Any, rest: list[tuple[ast.cmpop, ast.expr]]) -> Any:
        """What follows a run-time comparison needs no branch, unless evaluating it does something."""
        (op, comparator), *later = rest
        doubtful = isinstance(result, Scalar) and not isinstance(comparator, ast.Name | ast.Constant)
        saved = self.paths.save() if doubtful else None
        right = self.evaluate(comparator)
        if saved and not self.is_quiet(saved, loads=False):
            self.paths.go_back(saved)
            return self._choose(lambda: self.paths.fork(result), lambda: self._chain(left, None, rest), lambda: False)
        outcome = exact(self._compared(op, left, right), left, right)
        result = outcome if result is None else exact(result & outcome, result, outcome)
        return self._chain(right, result, later) if later and known(result) is not False else result

    def _compared(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        if type(op) not in COMPARISONS:
            result = self.contains(right, left) if isinstance(op, ast.In | ast.NotIn) else self._is(left, right)
            return negated(result) if isinstance(op, ast.NotIn | ast.IsNot) else result
        if isinstance(left, Buffer) and isinstance(op, ast.Eq | ast.NotEq):
            self._is(left, right)
        result = self.operate(COMPARISONS[type(op)], left, right)
        if isinstance(result, bool) and (is_run_time(left) or is_run_time(right)):
            for side in (left, right):
                if isinstance(side, Number | np.ndarray):
                    raise InputTypeError(f"cannot compare a run-time value with {side!r}; convert that to a number")
        return result

    def _is(self, left: Any, right: Any) -> Any:
        if left is right:
            return True
        for one, other in ((left, right), (right, left)):
            if isinstance(one, Scalar) and isinstance(other, bool):
                return one == other if one.dtype is bool_ else False
        aliases = self.paths.aliases
        if isinstance(left, list | dict):
            unknown = aliases.may_be(left, right)
        elif is_value(left) and is_value(right):
            unknown = isinstance(left, Scalar) != isinstance(right, Scalar)
            unknown |= id(left) in aliases.merged or id(right) in aliases.merged
        else:
            alike = type(left) is type(right) or (isinstance(left, Operators) and isinstance(right, Operators))
            unknown = alike and (id(left) in aliases.merged or id(right) in aliases.merged)
        if unknown:
            raise InputTypeError(
                "whether these are the same object is decided at run time; compare numbers with ==, or keep a flag"
            )
        return False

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
        return self.item(self.evaluate(node.value), self.index(node.slice))

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.watch.iterate(self.evaluate(node.value))
                self.held.append(tuple(items))
            else:
                items.append(self.evaluate(node))
        return items

    def _Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self._items(node.elts))

    def _List(self, node: ast.List) -> list[Any]:
        return self._items(node.elts)

    def _Set(self, node: ast.Set) -> set[Any] | RunTimeSet:
        items = self._items(node.elts)
        return RunTimeSet(tuple(items)) if any(map(is_run_time, items)) else set(items)

    def _Dict(self, node: ast.Dict) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            result |= {self.evaluate(key): self.evaluate(value)} if key else self.watch.call(dict, self.evaluate(value))
        return result

    def _JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(map(self.evaluate, node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> str:
        value = known(self.evaluate(node.value))
        if node.conversion != -1:
            value = self.call({"s": str, "r": repr, "a": ascii}[chr(node.conversion)], value)
        return self.call(format, value, self.evaluate(node.format_spec) if node.format_spec else "")

    def _comprehend(self, generators: list[ast.comprehension], element: Callable[[], Any]) -> Generator:
        def passes(condition: ast.expr) -> bool:
            if isinstance(outcome := known(self.truth(self.evaluate(condition))), Scalar):
                raise refusal(
                    "a comprehension cannot filter on a run-time value, since its length has to be known at compile "
                    "time; write `x if condition else 0` as its element, or use a loop"
                )
            return bool(outcome)

        def run(loops: list[ast.comprehension], items: Any) -> Iterator[Any]:
            for item in self.watch.iterate(items):
                self.assign(loops[0].target, item)
                if all(map(passes, loops[0].ifs)):
                    yield from run(loops[1:], self.evaluate(loops[1].iter)) if loops[1:] else [element()]

        outermost = self.evaluate(generators[0].iter)
        names = assigned_names([generator.target for generator in generators])
        frame = replace(self.frame, parent=self.frame, variables=names)
        return Generator(self, frame, run(generators, outermost), outermost)

    def _GeneratorExp(self, node: ast.ListComp | ast.GeneratorExp | ast.SetComp) -> Generator:
        return self._comprehend(node.generators, lambda: self.evaluate(node.elt))

    def _ListComp(self, node: ast.ListComp) -> list[Any]:
        return list(self._GeneratorExp(node))

    def _SetComp(self, node: ast.SetComp) -> set[Any]:
        return set(self._GeneratorExp(node))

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
            value = self.evaluate(keyword.value)
            keywords |= {keyword.arg: value} if keyword.arg else self.watch.call(dict, value)
        around = self.builder.location
        self.locate(node)
        result = self.call(callee, *args, **keywords)
        self.builder.location = around
        return result
