"""Watches what Python itself does for a kernel: it runs once, at compile time, whatever the run-time path.

Changes to containers and attributes are carried between paths. Any other change, such as a step of an iterator, cannot
be undone. It is remembered with its block, and the object serves only where every path has been through that block.
"""

from __future__ import annotations

import gc
import operator
import pickle
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType
from typing import Any

import numpy as np

from lanewise.lang.codegen.builder import Block, Checkpoint
from lanewise.lang.values.scalar import LAST_REFUSAL, RUN_TIME_TEXT
from lanewise.specs.errors import InputTypeError

from .aliases import is_lost
from .heap import Interpreted, Snapshot, Unbound, can_change, differing, is_library, is_same, root_of, snapshot
from .paths import Paths

_END = "the end of an iterator"
_PASSING_TEXT = "str", "repr", "format", "join", "append", "add", "iadd", "mod", "setitem", "setattr", "write", "printf"


def known_text(value: Any) -> Any:
    """The value, unless it is text that was made from a run-time value."""
    if isinstance(value, tuple):
        for item in value:
            known_text(item)
    elif isinstance(value, str) and RUN_TIME_TEXT in value:
        raise InputTypeError(f"the text {value!r} stands for a run-time value, and can only be printed")
    return value


def _passes_text_on(function: Any) -> bool:
    if isinstance(function, type) and issubclass(function, Exception):
        return True
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package in ("logging", "_warnings") or getattr(function, "__name__", "") in _PASSING_TEXT


def _fingerprint(value: Any) -> Any:
    """Equal at two times only if the object has not changed in between. What it refers to has its own."""
    if isinstance(value, GeneratorType):
        return (frame := value.gi_frame) and frame.f_lasti, [(id(item), [item]) for item in gc.get_referents(value)]
    if hasattr(value, "__length_hint__"):
        return operator.length_hint(value)
    if isinstance(value, zip | map | filter | enumerate) or any(value is each for each in (sys.stdout, sys.stderr)):
        return None
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    try:
        return (
            object()
            if isinstance(value, Iterator)
            else pickle.dumps(dict(value) if isinstance(value, Mapping) else value)
        )
    except Exception:  # whatever an object that cannot be pickled raises
        return object()


def _is_users(function: Any) -> bool:
    function = function.__func__ if isinstance(function, MethodType) else function
    if isinstance(function, FunctionType):
        return not is_library(function.__globals__.get("__name__"))
    return not is_library((function if isinstance(function, type) else type(function)).__module__)


class Watch:
    def __init__(self, paths: Paths) -> None:
        self.paths, self.aliases = paths, paths.aliases
        self.latest: dict[int, tuple[Any, Block | None, str]] = {}  # each object's last change: its block and line
        self.log: list[Any] = []  # the objects that have changed, in order

    def call(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Let Python do something, and follow or refuse whatever comes of it."""
        operands = [function, *args, *keywords.values()]
        if not _passes_text_on(function):
            known_text((*operands, function.__self__ if isinstance(function, BuiltinMethodType) else None))
        before = snapshot(operands, interpreted=False)
        opaque = [entry.box for entry in before.values() if entry.is_opaque]
        self._require_known(before, any(map(_is_users, operands)))
        prints = list(map(_fingerprint, opaque))
        LAST_REFUSAL.set(None)
        result = function(*args, **keywords)
        error = LAST_REFUSAL.get()
        if error and error.__traceback__ and not is_library(error.__traceback__.tb_frame.f_globals.get("__name__")):
            raise error  # the user's `except` took it for an answer
        for value, earlier in zip(opaque, prints, strict=True):
            if _fingerprint(value) != earlier:
                self.changed(value)
        linked = [before[identity] for identity in self.aliases.others.keys() & before.keys()]
        for box, contents, _ in [entry for entry in linked if not is_same(entry.contents, entry.box)]:
            if any(other.box is not box and self.aliases.may_be(box, other.box) for other in linked):
                raise self._chosen(box)
            self._written(box, contents)
        return result

    def store(self, container: list[Any] | dict[Any, Any], key: Any, value: Any) -> None:
        """`container[key] = value`, which needs no look at the other items."""
        before = container.copy() if id(container) in self.aliases.others else None
        container[key] = value
        if before is not None and differing(before, container) != []:
            self._written(container, before)

    def _written(self, container: Any, before: Any) -> None:
        if not self.aliases.written(container, before, self.paths.line):
            raise self._chosen(container)

    def _chosen(self, container: Any) -> InputTypeError:
        return InputTypeError(
            f"this changes a {type(container).__name__} that may or may not be another, by a choice made at run time; "
            "make the change in each branch instead"
        )

    def _require_known(self, state: Snapshot, is_users: bool) -> None:
        """The user's code could ask of an unreadable item whether it `is None`, and nothing would notice."""
        for box, contents, _ in state.values():
            self.require_usable(box)
            self.paths.require_order(box)
            if is_users and isinstance(contents, list | dict):
                for item in contents.values() if isinstance(contents, dict) else contents:
                    if isinstance(item, Unbound):
                        item.refuse()

    def require_usable(self, value: Any) -> None:
        if id(value) in self.aliases.others:
            item = next(iter(value.values() if isinstance(value, dict) else value), None)
            if is_lost(item):
                raise InputTypeError(f"the size of this {type(value).__name__} {item.reason}")  # type: ignore[union-attr]
        if self.latest and not self._is_current(value):
            raise InputTypeError(
                f"this {_kind(value)} was changed at {self.latest[id(root_of(value))][2]} under a run-time condition, "
                "and Python can do that only once for all threads; keep such state in numbers and lists"
            )

    def _is_current(self, value: Any) -> bool:
        if id(root_of(value)) not in self.latest:
            return True
        block = self.latest[id(root_of(value))][1]
        return block is not None and block.placed and block.dominates(self.paths.builder.block)

    def changed(self, value: Any) -> None:
        loops = self.paths.loops
        if loops and (root_of(value) is not value or self.paths.is_older(value, self.paths.entries[loops[-1]])):
            raise InputTypeError(
                f"this {_kind(value)} changes once, at compile time, so it cannot change in a run-time loop"
            )
        self.log.append(root_of(value))
        if self._is_current(value):
            self.latest[id(root_of(value))] = root_of(value), self.paths.builder.block, self.paths.line

    def has_changed_since(self, value: Any, checkpoint: Checkpoint) -> bool:
        block = self.latest.get(id(value), (None, None))[1]
        return block is not None and block.number > checkpoint.block.number

    def doubt(self, since: int) -> None:
        """Python would have made the latest changes in only some threads."""
        for value in self.log[since:]:
            self.latest[id(value)] = value, None, self.paths.line

    def iterate(self, items: Iterable[Any]) -> Iterator[Any]:
        if type(items) in (list, tuple) or not (can_change(items) or isinstance(items, str)):
            for item in items:
                yield item
                self.require_usable(items)
            return
        iterator = self.call(iter, items)
        parts = _plain_parts(iterator)
        while True:
            for part in parts or ():
                self.require_usable(part)
                if isinstance(part, Iterator):
                    self.changed(part)
            if (item := self.call(next, iterator, _END) if parts is None else next(iterator, _END)) is _END:
                return
            yield item


def _plain_parts(iterator: Any) -> list[Any] | None:
    """The iterators and containers in one that only hands out their items. A search at each step would be slow."""
    if isinstance(iterator, zip | enumerate):
        inner = [_plain_parts(part) for part in iterator.__reduce__()[1] if isinstance(part, Iterator)]
        return None if None in inner else [iterator, *(part for parts in inner for part in parts or ())]
    if type(iterator).__name__.startswith(("list_", "tuple_", "range_", "dict_")) and not _is_users(iterator):
        return [iterator, *gc.get_referents(iterator)]
    return [] if isinstance(iterator, Interpreted) else None


def _kind(value: Any) -> str:
    return "iterator" if isinstance(value, Iterator) else type(value).__name__
