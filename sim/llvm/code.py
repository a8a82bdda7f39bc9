"""The text of an LLVM module, written a function at a time. Addresses are plain 64-bit integers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from . import operations as operations
from .values import Untranslatable, Value, llvm_type

WORD = np.dtype(np.int64)
# Probing makes a frame of any size meet the stack's guard page, and not jump over it.
ATTRIBUTES = 'nounwind noinline "probe-stack"="inline-asm" "min-legal-vector-width"="512"'
_LIKELY = {None: "", True: ", !prof !0", False: ", !prof !1"}
_PREAMBLE = '!0 = !{!"branch_weights", i32 1000, i32 1}\n!1 = !{!"branch_weights", i32 1, i32 1000}'


class Unit:
    """A function of `WORD`s, with what is compiled beside it. `body` gets the `Code` and the arguments."""

    def __init__(self, name: str, arity: int, body: Callable[..., None]) -> None:
        self.name = name
        self.parts: dict[str, str] = {}
        self.symbols: dict[str, int | Unit] = {}  # their addresses in this process, which the text must not depend on
        code = Code(self)
        arguments = [Value(code, f"%a{i}", WORD) for i in range(arity)]
        body(code, *arguments)
        head = f"define i64 @{name}({', '.join(map(str, arguments))})"
        self.parts[name] = "\n".join([f"{head} {ATTRIBUTES} {{", *code.prologue, *code.lines, "}"])

    def __str__(self) -> str:
        return "\n".join([*self.parts.values(), _PREAMBLE])


_HELPERS: dict[str, Unit] = {}


class Variable:
    """A value that is assigned on several paths."""

    def __init__(self, first: Value) -> None:
        self.code, self.like = first.code, first
        self.place = self.code.fresh("%m")
        self.code.prologue.append(f"{self.place} = alloca {first.type}")
        self.set(first)

    def get(self) -> Value:
        return self.code.compute(f"load {self.like.type}, ptr {self.place}", self.like.dtype, self.like.width)

    def set(self, value: Any) -> None:
        self.code.do(f"store {self.code.value(value, self.like.dtype).spread(self.like.width)}, ptr {self.place}")


class Code:
    """One function's instructions."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self._numbers = count()
        self._computed: dict[str, str] = {}  # the names of what every path to this point has computed, by its text
        self._once: dict[Hashable, Value] = {}

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """What `make` computes, at the start of the function, from its arguments."""
        if key not in self._once:
            later, self.lines, self._computed = (self.lines, self._computed), self.prologue, {}
            self._once[key] = make()
            self.lines, self._computed = later
        return self._once[key]

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, text: str) -> None:
        self.lines.append(text)

    def compute(self, text: str, dtype: Any, width: int = 1) -> Value:
        value = Value(self, self.fresh("%v"), dtype, width)
        self.do(f"{value.name} = {text}")
        return value

    def shared(self, text: str, dtype: Any, width: int = 1) -> Value:
        """`compute`, unless the same has been computed on the way here. It must depend on its operands alone."""
        if text not in self._computed:
            self._computed[text] = self.compute(text, dtype, width).name
        return Value(self, self._computed[text], dtype, width)

    def value(self, given: Any, dtype: Any = None) -> Value:
        """A `Value`, a number or a small array, as a `Value`."""
        if isinstance(given, Value):
            return given if dtype is None else given.astype(dtype)
        try:
            array = (
                np.asarray(given, dtype)
                if isinstance(given, int | float)
                else np.asarray(given).astype(dtype or given.dtype)
            )
        except OverflowError as error:
            raise Untranslatable(str(error)) from None
        if array.size == 1:
            return Value(self, _literal(array.flat[0]), array.dtype, known=array.flat[0])
        return Value(self, _vector_literal(array.dtype, array.tobytes()), array.dtype, array.size)

    # Memory

    def _pointer(self, address: Value) -> str:
        return self.compute(f"inttoptr {address} to ptr", WORD).name

    def load(self, address: Value, dtype: Any = WORD, width: int = 1) -> Value:
        """From any alignment. A bool takes a byte."""
        if np.dtype(dtype).kind == "b":
            return self.load(address, np.uint8, width) != 0
        kind = llvm_type(np.dtype(dtype), width)
        return self.compute(f"load {kind}, ptr {self._pointer(address)}, align 1", dtype, width)

    def store(self, address: Value, value: Value | int) -> None:
        value = self.value(value, WORD) if isinstance(value, int) else value
        value = value.astype(np.uint8) if value.dtype.kind == "b" else value
        self.do(f"store {value}, ptr {self._pointer(address)}, align 1")

    def address(self, name: str, address: int | Unit) -> Value:
        """Of a table or a function that lives as long as the process. The name must always mean the same one."""
        symbol = f"lanewise.{name}"
        self.unit.symbols[symbol] = address
        self.unit.parts.setdefault(symbol, f"@{symbol} = external global i8")
        return self.compute(f"ptrtoint ptr @{symbol} to i64", WORD)

    def copy(self, to: Value, source: Value, size: Value) -> None:
        self.unit.parts.setdefault("memcpy", "declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)")
        self.do(f"call void @llvm.memcpy.p0.p0.i64(ptr {self._pointer(to)}, ptr {self._pointer(source)}, {size}, i1 0)")

    # Calls

    def _words(self, arguments: Sequence[Any]) -> str:
        return ", ".join(str(self.value(argument, WORD)) for argument in arguments)

    def call(self, name: str, body: Callable[..., None], *arguments: Any) -> Value:
        """A helper, which `body` defines if its name is new. It is compiled once, for all units."""
        if name not in _HELPERS:
            _HELPERS.setdefault(name, Unit(name, len(arguments), body))
        return self.call_at(self.address(name, _HELPERS[name]), *arguments)

    def call_at(self, address: Value, *arguments: Any) -> Value:
        return self.compute(f"call i64 {self._pointer(address)}({self._words(arguments)})", WORD)

    def call_declared(self, name: str, *arguments: Value, result: np.dtype, width: int) -> Value:
        kind = llvm_type(result, width)
        self.unit.parts.setdefault(name, f"declare {kind} @{name}({', '.join(a.type for a in arguments)})")
        return self.compute(f"call {kind} @{name}({', '.join(map(str, arguments))})", result, width)

    # Control flow. What is written after a jump or a return, up to the next label, is never reached.

    def label(self, name: str) -> None:
        self.do(f"br label %{name}\n{name}:")
        self._computed = {}

    def _unreached(self) -> None:
        self.do(f"{self.fresh('u')}:")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")
        self._unreached()

    def leave(self, result: Any) -> None:
        self.do(f"ret {self.value(result, WORD)}")
        self._unreached()

    def end(self, result: Any = 0) -> None:
        self.do(f"ret {self.value(result, WORD)}")

    def jump_if(self, condition: Value, label: str, likely: bool | None = None) -> None:
        onward = self.fresh("c")
        self.do(f"br {condition}, label %{label}, label %{onward}{_LIKELY[likely]}\n{onward}:")

    def switch(self, choice: Value, labels: dict[int, str]) -> None:
        """Goes on if there is no label for it."""
        onward = self.fresh("c")
        cases = " ".join(f"{choice.type} {number}, label %{label}" for number, label in labels.items())
        self.do(f"switch {choice}, label %{onward} [{cases}]\n{onward}:")

    @contextmanager
    def when(self, condition: Value | None, likely: bool | None = None) -> Iterator[None]:
        """Values that are made inside cannot be used afterwards, except through a `Variable`. None is always."""
        after, before = self.fresh("c"), self._computed.copy()
        if condition is not None:
            self.jump_if(~condition, after, None if likely is None else not likely)
        yield
        if condition is not None:
            self.label(after)
            self._computed = before

    @contextmanager
    def counting(self, start: Any, stop: Any, step: int = 1) -> Iterator[Value]:
        counter, head = Variable(self.value(start, WORD)), self.fresh("c")
        self.label(head)
        number = counter.get()
        with self.when(number < stop):
            yield number
            counter.set(number + step)
            self.jump(head)

    @contextmanager
    def each_bit(self, bits: Value) -> Iterator[Value]:
        """The place of each bit that is set, lowest first."""
        rest, head = Variable(bits), self.fresh("c")
        self.label(head)
        left = rest.get()
        with self.when(left != 0):
            yield operations.intrinsic("cttz", left, flag=True).astype(WORD)
            rest.set(left & left - 1)
            self.jump(head)


@lru_cache(maxsize=1024)
def _vector_literal(dtype: np.dtype, data: bytes) -> str:
    return f"<{', '.join(f'{llvm_type(dtype)} {_literal(item)}' for item in np.frombuffer(data, dtype))}>"


def _literal(number: Any) -> str:
    if number.dtype.kind == "f":
        integer = llvm_type(np.dtype(f"i{number.itemsize}"))
        return f"bitcast ({integer} {number.view(f'i{number.itemsize}')} to {llvm_type(number.dtype)})"
    return str(int(number))
