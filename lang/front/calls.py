"""Calls, attributes, items and operators. The user's functions are inlined; the rest is Python's, under watch."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, getattr_static
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from lanewise import lang
from lanewise.lang.codegen.builder import Builder
from lanewise.lang.values.scalar import Scalar, known
from lanewise.ptx import ir
from lanewise.ptx.flow import writes
from lanewise.specs.errors import InputTypeError, UnsupportedError

from .caches import Caches
from .exactness import exact
from .frames import PythonFrame, PythonFunction, signature_of
from .generators import Generator
from .heap import Unbound, can_change, is_followed, is_library, is_same, snapshot
from .operations import BUILTINS, RunTimeSet, is_run_time, truth
from .paths import Paths, Range, Saved
from .source import source_of
from .watch import Watch, known_text

_EXACT = min, max, abs, int, float, bool, round
_IDENTITIES = id, operator.is_, operator.is_not
_INTROSPECTING = locals, globals, eval, exec
_NOT_INTERPRETED = ast.Try, ast.TryStar, ast.With, ast.ClassDef, ast.Global, ast.Match, ast.Yield, ast.YieldFrom


def _is_host_mma(function: FunctionType) -> bool:
    """Importing lw.mma loads numba, so that waits for a function of its name from outside the language."""
    if function.__name__ != "mma" or function.__module__.startswith(lang.__name__):
        return False
    from lanewise.sim.matmul import mma

    return function is mma


def _is_plain(*values: Any) -> bool:
    return not any(can_change(value) or isinstance(value, str) for value in values)


class Calls:
    """The part of the interpreter that acts on values, and knows nothing of syntax."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.frames: list[PythonFrame] = []
        self.held: list[Any] = []  # the values of the expressions in progress
        self.paths = Paths(builder, self._roots)
        self.watch = Watch(self.paths)
        self.caches = Caches(self)
        self.texts: dict[str, str | None] = {}

    def _roots(self) -> list[Any]:
        return [*self.held, *(scope for frame in self.frames for scope in frame.scopes())]

    @property
    def frame(self) -> PythonFrame:
        return self.frames[-1]

    @contextmanager
    def entered(self, frame: PythonFrame) -> Iterator[None]:
        forks = self.paths.forks
        self.frames.append(frame)
        try:
            yield
        except Exception as error:
            if self.paths.forks != forks:
                self.paths.escaped = error
            raise
        finally:
            self.frames.pop()

    def operate(self, function: Callable[..., Any], *operands: Any) -> Any:
        result = function(*operands) if _is_plain(*operands) else self.watch.call(function, *operands)
        return exact(result, *operands)

    def truth(self, value: Any) -> Scalar | bool:
        return truth(value) if _is_plain(value) or type(value) in (list, tuple, dict) else self.watch.call(bool, value)

    def item(self, container: Any, key: Any) -> Any:
        if isinstance(container, dict | np.ndarray):
            keys = [
                item.value if isinstance(item, Scalar) else item for item in (key if isinstance(key, tuple) else [key])
            ]
            key = tuple(keys) if isinstance(key, tuple) else keys[0]
        if type(container) in (list, tuple, dict, np.ndarray):
            self.watch.require_usable(container)
            return container[known_text(key)]
        if can_change(container) or isinstance(container, str):
            return self.watch.call(operator.getitem, container, key)
        return container[key]

    def set_item(self, container: Any, key: Any, value: Any) -> None:
        if type(container) in (list, dict) and not isinstance(key, slice):
            self.watch.store(container, known_text(key), value)
        elif can_change(container):
            self.watch.call(operator.setitem, container, key, value)
        else:
            container[key] = value

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, ModuleType):
            self.paths.adopt(value := getattr(owner, name))
            return value
        if not can_change(owner) or type(owner) in (list, tuple, dict, np.ndarray):
            return getattr(owner, name)
        found = getattr_static(owner, name, owner)
        if isinstance(owner, type):
            self.paths.adopt(owner)
        elif type(found) is property and found.fget:
            return self.call(found.fget, owner)
        elif isinstance(found, Unbound) and self._can_compute_again(owner, name):
            return self.call(getattr(type(owner), name).func, owner)
        is_stored = not hasattr(found, "__get__") or isinstance(found, FunctionType | MemberDescriptorType)
        if found is not owner and is_stored and not isinstance(type(owner).__getattribute__, FunctionType):
            return getattr(owner, name)
        return self.watch.call(getattr, owner, name)

    def _can_compute_again(self, owner: Any, name: str) -> bool:
        """A cached property that only some paths have asked for is the same on all, if its object never changed."""
        if not isinstance(getattr(type(owner), name, None), cached_property):
            return False
        first = self.paths.outside
        for identity, (_, now, _) in snapshot([owner]).items():
            if identity == (id(owner), "attributes"):
                now = {
                    key: value
                    for key, value in now.items()
                    if not isinstance(vars(type(owner)).get(key), cached_property)
                }
            if identity in first and now is not None and not is_same(first[identity].contents, now):
                return False
        return id(owner) in first

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        found = getattr_static(type(owner), name, None)
        if type(found) is property and found.fset:
            self.call(found.fset, owner, value)
        elif self.paths.is_conditional and not is_followed(owner):
            raise InputTypeError(f"an attribute of {type(owner).__name__} cannot change in a run-time branch or loop")
        elif isinstance(found, MemberDescriptorType | None) and not isinstance(type(owner).__setattr__, FunctionType):
            setattr(owner, name, value)
        else:
            self.watch.call(setattr, owner, name, value)

    def contains(self, items: Any, item: Any) -> Any:
        is_range = isinstance(items, Range) or (isinstance(items, range) and is_run_time(item))
        if is_range and known(items.step) == 1 and not (isinstance(item, Scalar) and item.dtype.is_float):
            return (items.start <= item) & (item < items.stop)
        if isinstance(items, RunTimeSet):
            items = items.members
        elif not is_run_time(item) or isinstance(getattr(type(items), "__contains__", None), FunctionType):
            if isinstance(method := getattr(type(items), "__contains__", None), FunctionType):
                return self.truth(self.call(method, items, known(item)))
            if type(items) is dict:
                return known_text(known(item)) in items
            if not (type(items) in (list, tuple) and any(map(is_run_time, items))):
                return self.watch.call(operator.contains, items, known(item))
        return self._first(True, (self.operate(operator.eq, item, other) for other in self.watch.iterate(items)))

    def _first(self, wanted: bool, items: Iterator[Any]) -> Any:
        """`any`, or `all`. After a run-time item, the others are evaluated where Python might have stopped."""
        result: Any = not wanted
        saved, logged = None, 0
        for item in items:
            result = (operator.or_ if wanted else operator.and_)(result, self.truth(item))
            if known(result) is wanted:
                break
            if not saved and is_run_time(result):
                saved, logged = self.paths.save(), len(self.watch.log)
        if saved:
            if not self.is_quiet(saved, steps=True):
                raise InputTypeError(
                    "Python stops at the first item that decides, and the later ones here have effects; use a loop"
                )
            self.watch.doubt(logged)
        return result

    def is_quiet(self, saved: Saved, loads: bool = True, steps: bool = False) -> bool:
        """Whether nothing has changed since, in memory or among Python's objects. `loads` and `steps` are allowed."""
        builder, before, now = self.builder, saved.state, self.paths.state()
        own = {id(box.frame.variables) for box, _, _ in before.values() if steps and isinstance(box, Generator)}
        lasting = (before.keys() & now.keys()) - own
        if any(not is_same(before[identity].contents, now[identity].contents) for identity in lasting):
            return False
        if not steps and any(self.watch.has_changed_since(entry.box, saved.checkpoint) for entry in before.values()):
            return False
        # The tile level's temporaries are the compiler's own business.
        private = {"shared", "sync", "async"} if all(storage.uses is not None for storage in builder.shared) else set()
        blocks = builder.blocks[saved.checkpoint.blocks :]
        with builder.at(saved.checkpoint.block):
            for step in (step for block in blocks for step in block.statements if isinstance(step, ir.Instruction)):
                if step.opcode == "ld" and not loads:
                    return False
                changes = step.opcode in ("atom", "call") or not writes(step) or any(map(builder.reaches, writes(step)))
                if changes and not private & set(step.modifiers) and not (loads and step.opcode == "trap"):
                    return False
        return builder.exited is saved.checkpoint.exited

    def call(self, callee: Any, /, *args: Any, **keywords: Any) -> Any:
        """The user's own functions are interpreted too, so that they can branch on run-time values."""
        if isinstance(callee, MethodType):
            return self.call(callee.__func__, callee.__self__, *args, **keywords)
        if isinstance(callee, partial):
            return self.call(callee.func, *callee.args, *args, **(callee.keywords | keywords))
        if isinstance(callee, FunctionType):
            callee = self._inlined(callee)
        if isinstance(callee, PythonFunction) or callee is print:
            return callee(*args, **keywords)
        if own := self._own_way(callee, args, keywords):
            return own()
        is_ours = next((ours for native, ours in BUILTINS.items() if callee is native), None)
        if self._is_shallow(callee, args) or callee is isinstance or callee is type:
            return (is_ours or callee)(*args, **keywords)
        result = self.watch.call(is_ours or callee, *args, **keywords)
        return exact(result, *args) if any(callee is builtin for builtin in _EXACT) else result

    def _is_shallow(self, callee: Any, args: tuple[Any, ...]) -> bool:
        """A search through a long list at each of these calls would be slow."""
        if callee is len:
            return len(args) == 1 and type(args[0]) in (list, tuple, dict, np.ndarray)
        if not isinstance(callee, BuiltinMethodType) or id(callee.__self__) in self.paths.aliases.others:
            return False
        kind = type(callee.__self__), callee.__name__
        return kind == (list, "append") or (kind == (dict, "get") and bool(args) and known_text(args[0]) is args[0])

    def _own_way(self, callee: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Callable[[], Any] | None:
        if any(callee is builtin for builtin in _INTROSPECTING) or (callee is vars and not args):
            raise UnsupportedError(f"a kernel cannot use {callee.__name__}(); name the variables that it needs")
        if any(callee is test for test in _IDENTITIES) and self.paths.aliases.merged.keys() & set(map(id, args)):
            raise InputTypeError(
                "which object this is, is decided at run time; compare numbers with ==, or keep a flag"
            )
        if hasattr(type(callee), "cache_info"):
            if _has_run_time([*args, *keywords.values()]):
                return partial(self.call, callee.__wrapped__, *args, **keywords)
            return partial(self.caches.call, callee, args, keywords)
        if keywords:
            return None
        if (callee is any or callee is all) and len(args) == 1:
            return partial(self._first, callee is any, self.watch.iterate(args[0]))
        if callee is setattr and len(args) == 3:
            return partial(self.set_attribute, *args)
        if (callee is getattr and len(args) in (2, 3)) or (callee is hasattr and len(args) == 2):
            return partial(self._looked_up, callee is hasattr, *args)
        return None

    def _looked_up(self, only_whether: bool, owner: Any, name: str, *default: Any) -> Any:
        try:
            value = self.attribute(owner, known_text(name))
        except AttributeError:
            if not (default or only_whether):
                raise
            return default[0] if default else False
        if isinstance(value, Unbound):
            raise InputTypeError(f"the attribute {name} {value.reason}")
        return only_whether or value

    def _inlined(self, callee: FunctionType) -> FunctionType | PythonFunction:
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
        plain = any(isinstance(node, _NOT_INTERPRETED) for node in ast.walk(function.tree))
        return callee if plain or "__class__" in callee.__code__.co_freevars else function

    def function(self, real: FunctionType) -> PythonFunction:
        source = source_of(real)
        self.texts[source.file] = source.text or self.texts.get(source.file)
        cells = dict(zip(real.__code__.co_freevars, real.__closure__ or (), strict=True))
        signature = signature_of(source.tree.args, real.__defaults__ or (), real.__kwdefaults__ or {})
        return PythonFunction(source.tree, signature, PythonFrame(source, real.__globals__, cells), self)


def _has_run_time(values: Iterable[Any]) -> bool:
    return any(_has_run_time(value) if isinstance(value, tuple) else is_run_time(value) for value in values)
