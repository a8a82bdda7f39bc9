"""Runs statements. A branch or a loop on compile-time values runs here; one on run-time values becomes PTX."""

from __future__ import annotations

import ast
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from itertools import count
from operator import delitem
from typing import Any

from lanewise.lang.codegen.builder import RunTimeLoop, TooLarge
from lanewise.ptx.text.locations import base_name, frames
from lanewise.specs.errors import InputError, InputTypeError, LanewiseError

from .exactness import marked
from .expressions import Expressions
from .frames import RESULT, PythonFrame, PythonFunction, assigned_names
from .generators import Generator, has_yield, yielded
from .heap import UNASSIGNED, Snapshot, Unbound
from .operations import binary
from .paths import Edge, Range

UNROLL_BUDGET = 256  # a constant loop that would take more instructions than this runs at run time, if it can
MAX_UNROLLED = 100_000  # iterations
MAX_CALL_DEPTH = 40

LoopNode = ast.For | ast.While
Unrolled = Callable[[Snapshot | None], None]  # given the state before the loop, it may give up


class _StayRolled(Exception):
    """Unrolling has turned out to be the wrong choice for a loop."""


class _TooLong(_StayRolled):
    """It would have worked, and only the loop's size is against it."""


class Interpreter(Expressions):
    targets: list[object]  # the loops around the current statement

    def run_kernel(self, function: PythonFunction, arguments: dict[str, Any]) -> None:
        self.targets = []
        try:
            for value in (*arguments.values(), *function.scope.cells.values()):
                self.paths.adopt(value)
            self._run_body(function, arguments, None)
        except RecursionError:
            raise self.located(InputError("the kernel's calls or expressions are nested too deeply")) from None
        except LanewiseError as error:
            raise self.located(error) from error.with_traceback(None)  # the interpreter's frames would only be noise
        except Exception as error:
            raise self.located(error) from error
        finally:
            self.paths.release()
        if self.paths.alive:
            self.builder.leave("ret")

    def located(self, error: Exception) -> Exception:
        """The error as a LanewiseError that shows the user's line, and the calls that led there."""
        lines: list[str] = []
        for place in frames(self.builder.location)[:6]:
            text = "".join((self.texts.get(place.file) or "").split("\n")[place.line - 1 : place.line]).strip()
            lines.append(
                f"  {'called from' if lines else 'at'} {base_name(place.file)}:{place.line}{text and ': '}{text}"
            )
        if isinstance(error, LanewiseError):
            kind = InputError if isinstance(error, TooLarge) else type(error)
            located = kind.__new__(kind)
            vars(located).update(vars(error))
            located.args = ("\n".join([str(error), *lines]),)
            return located
        kind = InputTypeError if isinstance(error, TypeError | AttributeError) else InputError
        hint = "; numpy works on compile-time values only, so use lanewise's functions, such as lw.exp" * (
            "ufunc" in str(error)
        )
        return kind("\n".join([f"{type(error).__name__}: {error}{hint}", *lines]))

    def run(self, function: PythonFunction, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Inline a call."""
        if len(self.frames) > MAX_CALL_DEPTH:
            raise TooLarge(f"calls are nested over {MAX_CALL_DEPTH} deep; recursion has to end at compile time")
        try:
            bound = function.signature.bind(*args, **keywords)
        except TypeError as error:
            raise InputTypeError(f"cannot call {function}: {error}") from None
        bound.apply_defaults()
        caller = self.builder.location
        result = self._run_body(function, bound.arguments, caller)
        self.builder.location = caller
        if isinstance(result, Unbound):
            raise InputTypeError(f"the result of {function} {result.reason}")
        if not self.paths.alive:
            raise InputError(f"{function} never returns")
        self.held.append(result)  # Python's own code may have made the call, and keep the result
        return result

    def _run_body(self, function: PythonFunction, arguments: dict[str, Any], caller: Any) -> Any:
        tree, scope = function.tree, function.scope
        body = tree.body if isinstance(tree.body, list) else [ast.copy_location(ast.Return(tree.body), tree.body)]
        variables = assigned_names(body) | arguments | {RESULT: None}
        frame = PythonFrame(scope.source, scope.globals, scope.cells, scope, caller, variables)
        if has_yield(body[-1]):
            return Generator(self, frame, self._generate(frame, body[-1]))
        frame.last = body[-1]
        with self.entered(frame):
            self.locate(tree)
            self.execute(body)
            self.paths.land(frame)
        return variables[RESULT]

    def _generate(self, frame: PythonFrame, body: ast.stmt) -> Iterator[Any]:
        yield from yielded(self, body)
        self.paths.land(frame)

    def execute(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            if self.paths.alive:
                self.locate(statement)
                self.evaluate(statement)

    def _Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _Pass(self, node: ast.stmt) -> None:
        pass

    _Nonlocal = _Pass

    def _Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.evaluate(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        def combined(old: Any) -> Any:
            if isinstance(old, Unbound):
                raise InputTypeError(f"{self.text_of(target)} {old.reason}")
            self.held.append(old)
            return self.operate(binary(node.op, in_place=True), old, self.evaluate(node.value))

        target = node.target
        if isinstance(target, ast.Name):
            self.assign(target, combined(self.frame.read(target.id)))
        elif isinstance(target, ast.Subscript):
            container, key = self.evaluate(target.value), self.index(target.slice)
            self.set_item(container, key, combined(self.item(container, key)))
        else:
            owner = self.evaluate(target.value)
            self.set_attribute(owner, target.attr, combined(self.attribute(owner, target.attr)))

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                self.watch.call(delitem, self.evaluate(target.value), self.index(target.slice))
            elif isinstance(target, ast.Attribute):
                self.watch.call(delattr, self.evaluate(target.value), target.attr)
            elif isinstance(target, ast.Tuple | ast.List):
                self._Delete(ast.Delete(target.elts))
            else:
                self.assign(target, UNASSIGNED)

    def _FunctionDef(self, node: ast.FunctionDef) -> None:
        function: Any = self._Lambda(node)
        for decorator in reversed(node.decorator_list):
            function = self.call(self.evaluate(decorator), function)
        self.frame.write(node.name, function)

    def _Import(self, node: ast.Import) -> None:
        for alias in node.names:
            package = __import__(alias.name)
            module = importlib.import_module(alias.name) if alias.asname else package
            self.paths.adopt(module)
            self.frame.write(alias.asname or package.__name__, module)

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        module = __import__(node.module or "", self.frame.globals, None, [a.name for a in node.names], node.level)
        for alias in node.names:
            self.frame.write(alias.asname or alias.name, self.attribute(module, alias.name))

    def _Assert(self, node: ast.Assert) -> None:
        outcome = self.branch(node.test)
        if outcome is False:
            detail = self.evaluate(node.msg) if node.msg else ast.unparse(node.test)
            raise InputError(f"assertion failed: {detail}")
        if outcome is not True:
            self.paths.join(outcome[1])
            self._trap()
            self.paths.join(outcome[0])

    def _trap(self) -> None:
        if self.paths.alive:
            self.builder.exited = self.builder.exited | self.builder.block.active
            self.builder.leave("trap")
            self.builder.leave("ret")
            self.paths.alive = False

    def _Raise(self, node: ast.Raise) -> None:
        if node.exc is None:
            self.refuse(node)
        raise self.evaluate(node.exc)

    def _Return(self, node: ast.Return) -> None:
        value = self.evaluate(node.value) if node.value else None
        if len(self.frames) > 1:
            self.frame.variables[RESULT] = value
            if node is not self.frame.last:  # whose path is at the end already, and need not be set aside
                self.paths.jump(self.frame)
            return
        if value is not None:
            raise InputTypeError("a kernel returns nothing; store its results in an array")
        for loop in self.paths.loops:
            loop.exits.append(self.builder.block)
        self.builder.exited = self.builder.exited | self.builder.block.active
        self.builder.leave("ret")
        self.paths.alive = False

    def _If(self, node: ast.If) -> None:
        outcome = self.branch(node.test)
        if isinstance(outcome, bool):
            self.execute(node.body if outcome else node.orelse)
            return
        ends = []
        for edges, body in zip(outcome, (node.body, node.orelse), strict=True):
            if body:
                self.paths.join(edges)
                self.execute(body)
            ends += self.paths.suspend() if body else edges
        self.locate(node)
        self.paths.join(ends)

    def _Break(self, node: ast.Break) -> None:
        self.paths.jump((self.targets[-1], "break"))

    def _Continue(self, node: ast.Continue) -> None:
        self.paths.jump((self.targets[-1], "continue"))

    def _For(self, node: ast.For) -> None:
        items = self.evaluate(node.iter)
        if isinstance(items, Range):
            self._loop(node, None, lambda constant: self._rolled(node, items, constant))
        elif isinstance(items, range):
            self._loop(
                node,
                lambda before: self._unrolled(node, items, before),
                lambda constant: self._rolled(node, items, constant),
            )
        else:
            self._loop(node, lambda before: self._unrolled(node, self.watch.iterate(items), before), None)

    def _While(self, node: ast.While) -> None:
        self._loop(
            node,
            lambda before: self._unrolled(node, count(), before),
            lambda constant: self._rolled(node, None, constant),
        )

    def _loop(self, node: LoopNode, unrolled: Unrolled | None, rolled: Callable[[bool], None] | None) -> None:
        """A short loop is unrolled. A long one runs at run time, unless it needs its variables at compile time."""
        target = object()
        self.targets.append(target)
        try:
            if unrolled and rolled:
                self._either_way(unrolled, rolled)
            elif unrolled:
                unrolled(None)
            elif rolled:
                rolled(False)
        finally:
            self.targets.pop()
        self.execute(node.orelse)
        self.locate(node)
        self.paths.land((target, "break"))

    def _either_way(self, unrolled: Unrolled, rolled: Callable[[bool], None]) -> None:
        saved = self.paths.save()
        try:
            return unrolled(saved.state)
        except _StayRolled as reason:
            constant = isinstance(reason, _TooLong)
            self.paths.go_back(saved)
        try:
            return rolled(constant)
        except TooLarge:
            raise
        except Exception as error:
            failure, place = error, self.builder.location
            self.paths.go_back(saved)
        try:
            unrolled(None)
        except (_StayRolled, TooLarge):
            self.builder.location = place
            raise failure from failure.__cause__

    def _iterate(self, node: LoopNode) -> None:
        self.execute(node.body)
        self.locate(node)
        self.paths.land((self.targets[-1], "continue"))

    def _unrolled(self, node: LoopNode, items: Iterable[Any], before: Snapshot | None) -> None:
        cost, waiting, exited = self.builder.cost, len(self.paths.pending), self.builder.exited
        budget, logged = before is not None, len(self.watch.log)
        total = len(items) if isinstance(items, range) and abs(items.stop - items.start) < 1 << 62 else 0

        def left() -> bool:
            """Whether some path has left the loop at run time."""
            return len(self.paths.pending) > waiting or self.builder.exited is not exited

        for done, item in enumerate(items):
            if any(self.paths.is_older(value, before or {}) for value in self.watch.log[logged:]):
                budget = False  # there is no going back on such a change
            spent, logged = self.builder.cost - cost, len(self.watch.log)
            if budget and done and (spent * max(total, done) > UNROLL_BUDGET * done or max(total, done) > MAX_UNROLLED):
                raise _StayRolled if isinstance(node, ast.While) and left() else _TooLong
            if done > MAX_UNROLLED:
                raise TooLarge(f"this loop is unrolled, and has not ended after {MAX_UNROLLED} iterations")
            self.locate(node)
            if isinstance(node, ast.For):
                self.assign(node.target, item)
            else:
                outcome = self.branch(node.test)
                if not isinstance(outcome, bool) or (outcome and budget and left()):
                    raise _StayRolled
                if not outcome:
                    return
            self._iterate(node)
            if not self.paths.alive:
                return

    def _rolled(self, node: LoopNode, over: Range | range | None, constant: bool) -> None:
        def body(loop: RunTimeLoop) -> list[Edge]:
            leaving: list[Edge] = []
            self.locate(node)
            if isinstance(node, ast.For):
                assert loop.counter is not None
                self.assign(node.target, marked(loop.counter.index) if constant else copy(loop.counter.index))
            elif (outcome := self.branch(node.test)) is False:
                return self.paths.suspend()
            elif outcome is not True:
                self.paths.join(outcome[0])
                leaving = outcome[1]
            self._iterate(node)
            return leaving

        self.locate(node)
        self.paths.join(self.paths.loop(body, over, constant))
