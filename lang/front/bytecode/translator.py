"""Translates a function: its parameters, its jumps and loops, and the functions inside it."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from inspect import CO_GENERATOR, CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import Any, NoReturn

from lanewise.specs.errors import UnsupportedError

from .nodes import Goto, JumpTarget, Unstructured, Yield
from .straight_line import Stack, StraightLine, constant, load, store, variable
from .versions import Operation, read


def translate(code: CodeType) -> ast.FunctionDef:
    body = [ast.Nonlocal(list(code.co_freevars)), _Translator(code).function_body()]
    return ast.FunctionDef(code.co_name, _parameters(code), body, [], None, lineno=code.co_firstlineno)


def _parameters(code: CodeType) -> ast.arguments:
    """Without their defaults, which belong to the function and not to its code."""
    names = (ast.arg(variable(name)) for name in code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    return ast.arguments(
        posonlyargs=positional[: code.co_posonlyargcount],
        args=positional[code.co_posonlyargcount :],
        vararg=next(names) if code.co_flags & CO_VARARGS else None,
        kwonlyargs=keywords,
        kw_defaults=[None] * len(keywords),
        kwarg=next(names) if code.co_flags & CO_VARKEYWORDS else None,
        defaults=[],
    )


def _loops(operations: Sequence[Operation]) -> dict[int, int]:
    """For the first operation of each loop, the one after its last. It reaches to the end of any that starts in it."""
    ends: dict[int, int] = {}
    for index, operation in enumerate(operations):
        if operation.target is None:
            continue
        if operation.name == "FOR_ITER":
            ends[index] = operation.target
        elif operation.target <= index:
            ends[operation.target] = max(ends.get(operation.target, 0), index + 1)
    for start in sorted(ends, reverse=True):
        ends[start] = max(end for inner, end in ends.items() if start <= inner < ends[start])
    return ends


def _next_iteration(start: int) -> tuple[str, int]:
    """The label at the end of a loop's body. A back edge goes there, so that every goto goes forwards."""
    return "again", start


class _Translator(StraightLine):
    """One pass over the operations, in order. A label is the index of the operation that it stands before."""

    defined: ast.FunctionDef  # the nested function that was made last

    def __init__(self, code: CodeType) -> None:
        super().__init__(code.co_firstlineno)
        self.code = code
        self.is_generator = bool(code.co_flags & CO_GENERATOR)
        self.operations = read(code)
        self.loops = _loops(self.operations)
        self.index = 0  # of the operation being translated
        self.is_reachable = True
        self.arrivals: dict[int, Stack] = {}  # the labels ahead that are jumped to, each with its stack

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"the source of {self.code.co_name} is not available, and its bytecode has {what} (line {self.line}), "
            "which lanewise cannot translate; define it in a file or a notebook cell"
        )

    def _UNSUPPORTED(self, name: str) -> NoReturn:
        self.refuse(f"the instruction {name}")

    def function_body(self) -> ast.stmt:
        # No jump leads to a handler, so the pass would skip it without a word.
        if any(operation.name == "PUSH_EXC_INFO" for operation in self.operations):
            self.refuse("a try or a with")
        if self.is_generator:
            self.stack.append(False)  # the value that is sent in at its start
        self._translate_until(len(self.operations))
        return Unstructured(self.body)

    def _translate_until(self, end: int, loop_start: int | None = None) -> None:
        while self.index < end:
            if self.index in self.arrivals:
                self.stack, self.is_reachable = self.arrivals.pop(self.index), True
                self.add(self._forget())
                self.add(JumpTarget(self.index))
            operation = self.operations[self.index]
            self.line = operation.line or self.line
            if self.is_reachable and self.index in self.loops and self.index != loop_start:
                self._loop()
                continue
            if self.is_reachable:
                getattr(self, f"_{operation.name}")(*operation.args)
            self.index += 1

    # Jumps

    @property
    def target(self) -> int:
        target = self.operations[self.index].target
        assert target is not None
        return target

    def _forget(self) -> ast.stmt:
        """Unbind the slots above the stack, so that no registers are spent on carrying them."""
        return ast.Delete([store(f"${n}") for n in range(len(self.stack), self.code.co_stacksize + 1)])

    def _goto(self, target: int) -> list[ast.stmt]:
        if target <= self.index:
            return [self._forget(), Goto(_next_iteration(target))]
        self.arrivals[target] = list(self.stack)
        return [self._forget(), Goto(target)]

    def _JUMP(self) -> None:
        self.body += self._goto(self.target)
        self.is_reachable = False

    def _JUMP_IF(self, condition: str, keeps_value: bool) -> None:
        """With `keeps_value`, the top slot is popped only on the path that does not jump."""
        value = load(self.slot(1)) if keeps_value else self.pop_one()
        test = {
            "TRUE": value,
            "FALSE": ast.UnaryOp(ast.Not(), value),
            "NONE": ast.Compare(value, [ast.Is()], [constant(None)]),
            "NOT_NONE": ast.Compare(value, [ast.IsNot()], [constant(None)]),
        }[condition]
        # A `raise` would happen at compile time, so a branch to a failed assertion becomes an `assert` again.
        following = next(operation for operation in self.operations[self.index + 1 :] if operation.name != "NOP")
        if self.operations[self.target].name == "LOAD_ASSERTION_ERROR":
            self._assert(ast.UnaryOp(ast.Not(), test))
        elif following.name == "LOAD_ASSERTION_ERROR":
            self._assert(test)
            self._JUMP()
        else:
            self.add(ast.If(test, self._goto(self.target), []))
            if keeps_value:
                self.pop(1)

    def _assert(self, test: ast.expr) -> None:
        self.add(ast.Assert(test, constant("its condition is false")))

    # Loops

    def _loop(self) -> None:
        """A `for`, or else a `while True` that only a goto leaves."""
        start, head = self.index, self.operations[self.index]
        self.add(self._forget())
        if head.name != "FOR_ITER":
            self.add(ast.While(constant(True), self._loop_body(start), []))
            return
        items, item, label, (growth,) = load(self.slot(1)), store(self.slot(0)), self.target, head.args
        exhausted = [*self.stack, False][: len(self.stack) + growth]
        self.stack.append(False)
        self.index += 1
        self.add(ast.For(item, items, self._loop_body(start), []))
        self.arrivals[label] = exhausted
        self.add(Goto(label))

    def _loop_body(self, start: int) -> list[ast.stmt]:
        end, outer, line = self.loops[start], self.body, self.line
        self.body = body = []
        self._translate_until(end, start)
        if self.is_reachable:  # to run off the end is to leave the loop
            self.arrivals[end] = list(self.stack)
            body += [self._forget(), Goto(end)]
        body.append(JumpTarget(_next_iteration(start)))
        self.body, self.line, self.is_reachable = outer, line, False
        return [Unstructured(body)]

    # Leaving the function

    def _RETURN_VALUE(self) -> None:
        self._return(self.pop_one())

    def _RETURN_CONST(self, value: Any) -> None:
        self._return(constant(value))

    def _return(self, value: ast.expr) -> None:
        self.add(ast.Return(value))
        self.is_reachable = False

    def _YIELD_VALUE(self) -> None:
        self.add(Yield(self.pop_one()))
        self.push(constant(None))

    def _RAISE_VARARGS(self, count: int) -> None:
        self.add(ast.Raise(self.pop(count)[0]))
        self.is_reachable = False

    # Nested functions

    def _MAKE_FUNCTION(self, code: CodeType, attributes: Sequence[str]) -> None:
        self.defined = translate(code)
        for attribute in attributes:
            self._set_attribute(attribute, self.pop_one())
        self.defined.name = self.slot(0)
        self.add(self.defined)
        self.stack.append(False)

    def _SET_FUNCTION_ATTRIBUTE(self, attribute: str) -> None:
        value, function = self.pop(2)
        self._set_attribute(attribute, value)
        self.push(function)

    def _set_attribute(self, attribute: str, value: ast.expr) -> None:
        """Closures find their variables by name, and annotations mean nothing here, so only defaults matter."""
        if attribute == "defaults":
            self.defined.args.defaults = [ast.Starred(value, ast.Load())]
        elif attribute == "keyword defaults":
            self.refuse("a nested function with defaults for keyword-only parameters")
