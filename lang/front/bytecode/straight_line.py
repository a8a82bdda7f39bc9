"""Translates the operations that move and compute values. The stack's slots are the variables $0, $1 and so on."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import Any

from .nodes import Raw

Stack = list[bool]  # for each slot, whether it is the NULL that pads a call


def variable(name: str) -> str:
    """The argument of a comprehension is called .0, which no parameter may be."""
    return name.replace(".", "implicit")


def load(name: str) -> ast.Name:
    return ast.Name(variable(name), ast.Load())


def store(name: str) -> ast.Name:
    return ast.Name(variable(name), ast.Store())


def call(function: Callable[..., Any], argument: ast.expr) -> ast.Call:
    return ast.Call(constant(function), [argument], [])


def call_method(owner: str, method: str, args: list[ast.expr]) -> ast.Call:
    return ast.Call(ast.Attribute(load(owner), method, ast.Load()), args, [])


def constant(value: Any) -> ast.Constant:
    """Of any object, which only the interpreter will see."""
    return ast.Constant(value)


def _parsed(expression: str) -> Any:
    """Python's own parser knows which node each symbol is."""
    return ast.parse(expression, mode="eval").body


class StraightLine:
    """The half of the translator that knows nothing of jumps."""

    def __init__(self, line: int) -> None:
        self.body: list[ast.stmt] = []
        self.stack: Stack = []
        self.line = line

    def add(self, statement: ast.stmt) -> None:
        statement.lineno, statement.col_offset = self.line, 0
        self.body.append(statement)

    def slot(self, depth: int) -> str:
        """The variable of the top slot at depth 1, and of the first free one at depth 0."""
        return f"${len(self.stack) - depth}"

    def push(self, value: ast.expr, is_null: bool = False) -> None:
        self.add(ast.Assign([store(self.slot(0))], value))
        self.stack.append(is_null)

    def pop(self, count: int) -> list[ast.expr]:
        """The top slots, deepest first. They have to be used before the next push."""
        values: list[ast.expr] = [load(self.slot(depth)) for depth in range(count, 0, -1)]
        del self.stack[len(self.stack) - count :]
        return values

    def pop_one(self) -> ast.expr:
        return self.pop(1)[0]

    # The stack

    def _NOP(self) -> None:
        pass

    def _POP(self, count: int) -> None:
        self.pop(count)

    def _PUSH_NULL(self) -> None:
        self.push(constant(None), is_null=True)

    def _COPY(self, depth: int) -> None:
        self.push(Raw(self.slot(depth)), self.stack[-depth])

    def _SWAP(self, depth: int) -> None:
        upper, lower = self.slot(1), self.slot(depth)
        targets = ast.Tuple([store(upper), store(lower)], ast.Store())
        self.add(ast.Assign([targets], ast.Tuple([Raw(lower), Raw(upper)], ast.Load())))
        self.stack[-1], self.stack[-depth] = self.stack[-depth], self.stack[-1]

    # Constants, variables, attributes and items

    def _LOAD_CONST(self, value: Any) -> None:
        self.push(constant(value))

    def _LOAD_ASSERTION_ERROR(self) -> None:
        self.push(constant(AssertionError))

    def _LOAD_NAME(self, name: str) -> None:
        self.push(load(name))

    def _LOAD_RAW(self, name: str) -> None:
        self.push(Raw(name))

    def _STORE_NAME(self, name: str) -> None:
        self.add(ast.Assign([store(name)], Raw(self.slot(1))))
        self.pop(1)

    def _DELETE_FAST(self, name: str) -> None:
        self.add(ast.Delete([store(name)]))

    def _LOAD_ATTR(self, name: str) -> None:
        self.push(ast.Attribute(self.pop_one(), name, ast.Load()))

    def _STORE_ATTR(self, name: str) -> None:
        value, owner = self.pop(2)
        self.add(ast.Assign([ast.Attribute(owner, name, ast.Store())], value))

    def _BINARY_SUBSCR(self, key_slots: int) -> None:
        self.push(self._item(key_slots, ast.Load()))

    def _STORE_SUBSCR(self, key_slots: int) -> None:
        item = self._item(key_slots, ast.Store())
        self.add(ast.Assign([item], self.pop_one()))

    def _item(self, key_slots: int, context: ast.expr_context) -> ast.expr:
        """A key in two slots is the start and stop of a slice."""
        container, *key = self.pop(1 + key_slots)
        return ast.Subscript(container, key[0] if key_slots == 1 else ast.Slice(*key), context)

    # Operators

    def _UNARY_OP(self, symbol: str) -> None:
        self.push(ast.UnaryOp(_parsed(f"{symbol} a").op, self.pop_one()))

    def _BINARY_OP(self, symbol: str) -> None:
        left, right = self.pop(2)
        self.push(ast.BinOp(left, _parsed(f"a {symbol} b").op, right))

    def _INPLACE_OP(self, symbol: str) -> None:
        right = self.pop_one()
        self.add(ast.AugAssign(store(self.slot(1)), _parsed(f"a {symbol} b").op, right))

    def _COMPARE_OP(self, symbol: str) -> None:
        left, right = self.pop(2)
        self.push(ast.Compare(left, _parsed(f"a {symbol} b").ops, [right]))

    # Containers and strings

    def _BUILD_TUPLE(self, count: int) -> None:
        self.push(ast.Tuple(self.pop(count), ast.Load()))

    def _BUILD_LIST(self, count: int) -> None:
        self.push(ast.List(self.pop(count), ast.Load()))

    def _BUILD_SET(self, count: int) -> None:
        self.push(ast.Set(self.pop(count)))

    def _BUILD_SLICE(self, count: int) -> None:
        self.push(ast.Slice(*self.pop(count)))

    def _BUILD_MAP(self, count: int) -> None:
        pairs = self.pop(2 * count)
        self.push(ast.Dict([*pairs[::2]], pairs[1::2]))

    def _BUILD_CONST_KEY_MAP(self, keys: Sequence[Any]) -> None:
        self.push(ast.Dict([constant(key) for key in keys], self.pop(len(keys))))

    def _ADD_TO(self, depth: int, method: str, count: int) -> None:
        """Give the top `count` slots to the container that is then at `depth`."""
        args = self.pop(count)
        self.add(ast.Expr(call_method(self.slot(depth), method, args)))

    def _LIST_TO_TUPLE(self) -> None:
        self.push(call(tuple, self.pop_one()))

    def _UNPACK_SEQUENCE(self, count: int, starred: int | None) -> None:
        """The first item ends on top."""
        items = self.pop_one()
        self.stack += [False] * count
        targets: list[ast.expr] = [store(self.slot(depth + 1)) for depth in range(count)]
        if starred is not None:
            targets[starred] = ast.Starred(targets[starred], ast.Store())
        self.add(ast.Assign([ast.Tuple(targets, ast.Store())], items))

    def _FORMAT_VALUE(self, conversion: str | None, has_spec: bool) -> None:
        spec = self.pop_one() if has_spec else None
        self.push(ast.FormattedValue(self.pop_one(), ord(conversion) if conversion else -1, spec))

    def _BUILD_STRING(self, count: int) -> None:
        self.push(ast.JoinedStr(self.pop(count)))

    # Calls

    def _CALL(self, slots: int, keywords: Sequence[str]) -> None:
        """The last arguments belong to the keywords."""
        function, *args = self._without_nulls(slots)
        split = len(args) - len(keywords)
        self.push(ast.Call(function, args[:split], list(map(ast.keyword, keywords, args[split:]))))

    def _CALL_FUNCTION_EX(self, slots: int) -> None:
        function, args, *keywords = self._without_nulls(slots)
        self.push(ast.Call(function, [ast.Starred(args, ast.Load())], [ast.keyword(None, each) for each in keywords]))

    def _without_nulls(self, count: int) -> list[ast.expr]:
        nulls = self.stack[-count:]
        return [value for value, is_null in zip(self.pop(count), nulls, strict=True) if not is_null]
