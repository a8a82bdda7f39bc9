"""Turns bytecode back into a syntax tree, for functions whose source is gone: those typed at a prompt or piped in.

The tree means the same as the original but is far plainer. Each slot of the stack is a variable, each instruction is
an assignment, loops are found by their backward jumps, and every other jump is a `Goto`.
"""

from __future__ import annotations

import ast
import dis
import sys
from collections.abc import Callable
from dataclasses import dataclass
from inspect import CO_GENERATOR, CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import Any, NoReturn

from lanewise.specs.errors import UnsupportedError


@dataclass(eq=False)
class Goto(ast.stmt):
    name: Any


@dataclass(eq=False)
class JumpTarget(ast.stmt):
    name: Any


@dataclass(eq=False)
class Raw(ast.expr):
    """What a variable holds, even if it is unbound."""

    name: str


_IGNORED = {"RESUME", "NOP", "PRECALL", "CACHE", "EXTENDED_ARG", "NOT_TAKEN"}
_IGNORED |= {"MAKE_CELL", "COPY_FREE_VARS", "GET_ITER", "TO_BOOL"}  # the interpreter does these as it goes
_SYMBOLS = ["+", "-", "*", "@", "/", "//", "%", "**", "<<", ">>", "|", "^", "&"]
_OPERATORS = {symbol: ast.parse(f"a {symbol} b", mode="eval").body.op for symbol in _SYMBOLS}  # type: ignore[attr-defined]
_UNARY = {"NEGATIVE": ast.USub, "POSITIVE": ast.UAdd, "INVERT": ast.Invert, "NOT": ast.Not}
_DISPLAYS: dict[str, Any] = {"TUPLE": ast.Tuple, "LIST": ast.List, "SET": ast.Set}
_METHODS = {"LIST_APPEND": "append", "LIST_EXTEND": "extend", "SET_ADD": "add", "MAP_ADD": "__setitem__"}
_METHODS |= dict.fromkeys(("SET_UPDATE", "DICT_UPDATE", "DICT_MERGE"), "update")
_CONVERSIONS = (-1, ord("s"), ord("r"), ord("a"))
_NULL = object()
_YIELDED = "$yielded"


def translate(code: CodeType) -> ast.FunctionDef:
    names = [ast.arg(_variable(name)) for name in code.co_varnames]
    positional, rest = names[: code.co_argcount], names[code.co_argcount :]
    keywords, rest = rest[: code.co_kwonlyargcount], rest[code.co_kwonlyargcount :]
    vararg = rest.pop(0) if code.co_flags & CO_VARARGS else None
    kwarg = rest.pop(0) if code.co_flags & CO_VARKEYWORDS else None
    split = code.co_posonlyargcount
    arguments = ast.arguments(
        positional[:split], positional[split:], vararg, keywords, [None] * len(keywords), kwarg, []
    )
    body = [ast.Nonlocal(list(code.co_freevars)), *_Translator(code).statements()]
    return ast.FunctionDef(code.co_name, arguments, body, [], None, lineno=code.co_firstlineno)


def _variable(name: str) -> str:
    return name.replace(".", "implicit")


def _load(name: str) -> ast.expr:
    return ast.Name(_variable(name), ast.Load())


def _store(name: str) -> ast.expr:
    return ast.Name(_variable(name), ast.Store())


def _call(function: Callable[..., Any], *args: ast.expr) -> ast.expr:
    return ast.Call(_constant(function), list(args), [])


def _constant(value: Any) -> ast.expr:
    return ast.Constant(value)


def _is_assertion(instruction: dis.Instruction) -> bool:
    common = instruction.opname == "LOAD_COMMON_CONSTANT" and instruction.argrepr == "AssertionError"
    return common or instruction.opname == "LOAD_ASSERTION_ERROR"


class _Translator:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.instructions = list(dis.get_instructions(code))
        self.index = {instruction.offset: place for place, instruction in enumerate(self.instructions)}
        self.stack: list[Any] | None = []  # what is known of each slot: a constant, a definition or _NULL
        self.arrivals: dict[int, list[Any]] = {}  # the stack at each place that is jumped to
        self.keywords: tuple[str, ...] = ()
        self.body: list[ast.stmt] = []
        self.place = 0
        self.line = code.co_firstlineno
        self.loops = self._loops()

    def _loops(self) -> dict[int, int]:
        """Where each loop starts and ends. A loop reaches to the end of any that starts inside it."""
        ends: dict[int, int] = {}
        for place, instruction in enumerate(self.instructions):
            if instruction.opname == "FOR_ITER":
                while self.instructions[place - 1].opname == "EXTENDED_ARG":
                    place -= 1
                ends[place] = self.index[instruction.argval]
            elif instruction.opcode in dis.hasjrel and (start := self.index[instruction.argval]) <= place:
                ends[start] = max(ends.get(start, 0), place + 1)
        for start in sorted(ends, reverse=True):
            ends[start] = max(end for inner, end in ends.items() if start <= inner < ends[start])
        return ends

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(
            f"the source of {self.code.co_name} is not available, and its bytecode has {what} (line {self.line}), "
            "which lanewise cannot translate; define it in a file or a notebook cell"
        )

    def statements(self) -> list[ast.stmt]:
        if any(instruction.opname == "PUSH_EXC_INFO" for instruction in self.instructions):
            self.refuse("a try or a with")
        if self.code.co_flags & CO_GENERATOR:
            self.stack = [None]  # for the value sent in at its start
            self.add(ast.Assign([_store(_YIELDED)], ast.List([], ast.Load())))
        self.translate_until(len(self.instructions))
        return self.body

    def add(self, statement: ast.stmt) -> None:
        statement.lineno, statement.col_offset = self.line, 0
        self.body.append(statement)

    @property
    def slots(self) -> list[Any]:
        assert self.stack is not None
        return self.stack

    def slot(self, depth: int) -> str:
        return f"${len(self.slots) - depth}"

    def push(self, value: ast.expr, tag: Any = None) -> None:
        self.add(ast.Assign([_store(self.slot(0))], value))
        self.slots.append(tag)

    def pop(self, count: int = 1) -> list[ast.expr]:
        values = [_load(self.slot(depth)) for depth in range(count, 0, -1)]
        del self.slots[len(self.slots) - count :]
        return values

    def forget(self) -> ast.stmt:
        """Unbind the slots above the stack, so that no registers are spent on carrying them."""
        return ast.Delete([_store(f"${n}") for n in range(len(self.slots), self.code.co_stacksize + 1)])

    def jump(self, target: int) -> list[ast.stmt]:
        if target <= self.place:
            return [self.forget(), Goto(("again", target))]
        self.arrivals[target] = list(self.slots)
        return [self.forget(), Goto(target)]

    def translate_until(self, end: int, inside: int | None = None) -> None:
        while self.place < end:
            if self.place in self.arrivals:
                self.stack = self.arrivals.pop(self.place)
                self.add(self.forget())
                self.add(JumpTarget(self.place))
            instruction = self.instructions[self.place]
            self.line = (instruction.positions and instruction.positions.lineno) or self.line
            if self.stack is not None and self.place in self.loops and self.place != inside:
                self.loop()
                continue
            if self.stack is not None:
                self.step(instruction.opname, instruction.argval, instruction.arg or 0, instruction.argrepr)
            self.place += 1

    def loop(self) -> None:
        start, end, outer, line = self.place, self.loops[self.place], self.body, self.line
        self.add(self.forget())
        self.body, before = [], list(self.slots)
        head = next(item for item in self.instructions[start:] if item.opname != "EXTENDED_ARG")
        is_for, item, items = head.opname == "FOR_ITER", _store(self.slot(0)), _load(self.slot(1))
        if is_for:
            self.slots.append(None)
            self.place = self.index[head.offset] + 1
        self.translate_until(end, inside=start)
        if self.stack is not None:
            self.arrivals[end] = self.slots
            self.body += [self.forget(), Goto(end)]
        body, self.body, self.stack, self.line = [*self.body, JumpTarget(("again", start))], outer, None, line
        self.add(ast.For(item, items, body, []) if is_for else ast.While(_constant(True), body, []))
        if is_for:
            exit = self.index[head.argval]
            self.arrivals[exit] = before[:-1] if sys.version_info < (3, 12) else [*before, None]
            self.add(Goto(exit))

    def step(self, name: str, value: Any, number: int, text: str) -> None:
        family = name.partition("_")[0]
        if name in _IGNORED:
            return
        if "JUMP" in name:
            self.branch(name, self.index[value])
        elif family in ("LOAD", "STORE") and ("FAST" in name or "DEREF" in name or name == "LOAD_CLOSURE"):
            self.local(name, value if isinstance(value, tuple) else (value,))
        elif family == "UNARY":
            self.push(ast.UnaryOp(_UNARY[name.removeprefix("UNARY_")](), *self.pop()))
        elif name.removeprefix("BUILD_") in _DISPLAYS:
            self.push(_DISPLAYS[name.removeprefix("BUILD_")](self.pop(number), ast.Load()))
        elif name in _METHODS:
            args = self.pop(2 if name == "MAP_ADD" else 1)
            self.add(ast.Expr(ast.Call(ast.Attribute(_load(self.slot(number)), _METHODS[name], ast.Load()), args, [])))
        elif not (self.data(name, value, number, text) or self.calls(name, value, number)):
            self.refuse(f"the instruction {name}")

    def local(self, name: str, variables: tuple[str, ...]) -> None:
        """Newer Pythons do two of these in one instruction."""
        actions = [word for word in name.split("_") if word in ("LOAD", "STORE")]
        for action, variable in zip(actions, variables, strict=True):
            is_cell = variable in self.code.co_cellvars + self.code.co_freevars and "DEREF" not in name
            if action == "STORE":
                self.add(ast.Assign([_store(variable)], Raw(self.slot(1))))
                self.pop()
            else:
                self.push(Raw(variable) if is_cell or name == "LOAD_FAST_AND_CLEAR" else _load(variable))

    def branch(self, name: str, target: int) -> None:
        if "_IF_" not in name:
            self.body += self.jump(target)
            self.stack = None
            return
        test: ast.expr = _load(self.slot(1))
        if name.endswith("NONE"):
            test = ast.Compare(test, [ast.IsNot() if name.endswith("NOT_NONE") else ast.Is()], [_constant(None)])
        elif "FALSE" in name:
            test = ast.UnaryOp(ast.Not(), test)
        if not name.endswith("OR_POP"):
            self.pop()
        following = next(item for item in self.instructions[self.place + 1 :] if item.opname not in _IGNORED)
        if _is_assertion(self.instructions[target]):
            self.add(ast.Assert(ast.UnaryOp(ast.Not(), test), _constant("its condition is false")))
        elif _is_assertion(following):
            self.add(ast.Assert(test, _constant("its condition is false")))
            self.body += self.jump(target)
            self.stack = None
        else:
            self.add(ast.If(test, self.jump(target), []))
            self.pop(name.endswith("OR_POP"))

    def data(self, name: str, value: Any, number: int, text: str) -> bool:
        match name:
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                self.push(_constant(value), value)
            case "LOAD_ASSERTION_ERROR":
                self.push(_constant(AssertionError))
            case "PUSH_NULL":
                self.push(_constant(None), _NULL)
            case "LOAD_GLOBAL" | "LOAD_ATTR" | "LOAD_METHOD":
                if text.startswith("NULL + "):
                    self.push(_constant(None), _NULL)
                self.push(_load(value) if name == "LOAD_GLOBAL" else ast.Attribute(self.pop()[0], value, ast.Load()))
                if name == "LOAD_METHOD" or text.startswith("NULL|") or " + NULL" in text:
                    self.push(_constant(None), _NULL)
            case "POP_TOP" | "POP_ITER" | "END_FOR":
                self.pop(2 if name == "END_FOR" and sys.version_info < (3, 13) else 1)
            case "COPY":
                self.push(Raw(self.slot(number)), self.slots[-number])
            case "SWAP":
                pair = self.slot(1), self.slot(number)
                self.add(ast.Assign([ast.Tuple(list(map(_store, pair)))], ast.Tuple([Raw(pair[1]), Raw(pair[0])])))
                self.slots[-1], self.slots[-number] = self.slots[-number], self.slots[-1]
            case "BINARY_SUBSCR" | "BINARY_OP" if name != "BINARY_OP" or text == "[]":
                container, key = self.pop(2)
                self.push(ast.Subscript(container, key, ast.Load()))
            case "BINARY_OP":
                left, right = self.pop(2)
                if text in _OPERATORS:
                    self.push(ast.BinOp(left, _OPERATORS[text], right))
                else:
                    self.add(ast.AugAssign(ast.Name(self.slot(0), ast.Store()), _OPERATORS[text[:-1]], right))
                    self.slots.append(None)
            case "COMPARE_OP" | "IS_OP" | "CONTAINS_OP":
                symbol = {"IS_OP": ("is", "is not"), "CONTAINS_OP": ("in", "not in")}.get(name, (value, value))[
                    number & 1
                ]
                comparison: Any = ast.parse(f"a {symbol} b", mode="eval").body
                left, right = self.pop(2)
                self.push(ast.Compare(left, comparison.ops, [right]))
            case "BUILD_SLICE":
                self.push(ast.Slice(*self.pop(number)))
            case "BINARY_SLICE":
                container, start, stop = self.pop(3)
                self.push(ast.Subscript(container, ast.Slice(start, stop), ast.Load()))
            case "STORE_SUBSCR" | "STORE_SLICE":
                item, container, *keys = self.pop(3 if name == "STORE_SUBSCR" else 4)
                self.add(ast.Assign([ast.Subscript(container, ast.Slice(*keys) if keys[1:] else keys[0])], item))
            case "STORE_ATTR":
                item, owner = self.pop(2)
                self.add(ast.Assign([ast.Attribute(owner, value, ast.Store())], item))
            case "DELETE_FAST":
                self.add(ast.Delete([_store(value)]))
            case "UNPACK_SEQUENCE" | "UNPACK_EX":
                (items,), before = self.pop(), number & 255
                count = number if name == "UNPACK_SEQUENCE" else before + 1 + (number >> 8)
                self.slots.extend([None] * count)
                targets = [_store(self.slot(depth + 1)) for depth in range(count)]
                if name == "UNPACK_EX":
                    targets[before] = ast.Starred(targets[before], ast.Store())
                self.add(ast.Assign([ast.Tuple(targets, ast.Store())], items))
            case "LIST_TO_TUPLE" | "CALL_INTRINSIC_1" if "LIST_TO_TUPLE" in name + text:
                self.push(_call(tuple, *self.pop()))
            case "CALL_INTRINSIC_1" if "POSITIVE" in text:
                pass
            case "BUILD_MAP":
                pairs = self.pop(2 * number)
                self.push(ast.Dict(list(pairs[::2]), pairs[1::2]))
            case "BUILD_CONST_KEY_MAP":
                names = list(map(_constant, self.slots[-1]))
                self.push(ast.Dict(list(names), self.pop(number + 1)[:-1]))
            case "FORMAT_VALUE" | "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC" | "CONVERT_VALUE":
                item, *spec = self.pop(
                    2 if name == "FORMAT_WITH_SPEC" or (name == "FORMAT_VALUE" and number & 4) else 1
                )
                self.push(ast.FormattedValue(item, _CONVERSIONS[number & 3], spec[0] if spec else None))
            case "BUILD_STRING":
                self.push(ast.JoinedStr(self.pop(number)))
            case _:
                return False
        return True

    def calls(self, name: str, value: Any, number: int) -> bool:
        match name:
            case "KW_NAMES":
                self.keywords = self.code.co_consts[number]
            case "CALL" | "CALL_KW":
                if name == "CALL_KW":
                    self.keywords = self.slots[-1]
                    self.pop()
                function, *args = self.operands(number + 2)
                split = len(args) - len(self.keywords)
                self.push(ast.Call(function, args[:split], list(map(ast.keyword, self.keywords, args[split:]))))
                self.keywords = ()
            case "CALL_FUNCTION_EX":
                function, items, *named = self.operands(4 if number & 1 or sys.version_info >= (3, 14) else 3)
                self.push(ast.Call(function, [ast.Starred(items)], [ast.keyword(None, each) for each in named]))
            case "MAKE_FUNCTION":
                definition = translate(self.slots[-1])
                self.pop()
                for flag in (8, 4, 2, 1):
                    if number & flag:
                        self.furnish(definition, flag, self.pop()[0])
                definition.name = self.slot(0)
                self.add(definition)
                self.slots.append(definition)
            case "SET_FUNCTION_ATTRIBUTE":
                definition = self.slots[-1]
                attribute, function = self.pop(2)
                self.furnish(definition, number, attribute)
                self.push(function, definition)
            case "RETURN_GENERATOR":
                pass
            case "YIELD_VALUE":
                self.push(ast.Call(ast.Attribute(_load(_YIELDED), "append", ast.Load()), self.pop(), []))
            case "RETURN_VALUE" | "RETURN_CONST":
                result = _constant(value) if name == "RETURN_CONST" else self.pop()[0]
                self.add(ast.Return(_call(iter, _load(_YIELDED)) if self.code.co_flags & CO_GENERATOR else result))
                self.stack = None
            case "RAISE_VARARGS" if number:
                self.add(ast.Raise(self.pop(number)[0]))
                self.stack = None
            case _:
                return False
        return True

    def operands(self, count: int) -> list[ast.expr]:
        tags = self.slots[-count:]
        return [value for value, tag in zip(self.pop(count), tags, strict=True) if tag is not _NULL]

    def furnish(self, definition: ast.FunctionDef, flag: int, value: ast.expr) -> None:
        """Closures find their variables by name, and annotations mean nothing here, so only defaults matter."""
        if flag == 1:
            definition.args.defaults = [ast.Starred(value, ast.Load())]
        elif flag == 2:
            self.refuse("a nested function with defaults for keyword-only parameters")
