"""The Python objects that a kernel can reach: a record of what they hold, and the way back to it."""

from __future__ import annotations

import dis
import gc
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, EnumType
from functools import lru_cache
from io import IOBase
from numbers import Number
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple, NoReturn

import numpy as np

from lanewise.lang.values.scalar import RUN_TIME_TEXT, refusal
from lanewise.specs.errors import InputTypeError

_MAX_COPIED = 1 << 16  # elements of an array
_NATIVE_PACKAGES = frozenset((*sys.stdlib_module_names, "lanewise", "numpy", "ml_dtypes")) - {"__main__", "test"}
_CONSTANTS = Number, str, bytes, range, type(None), type(...), Enum, EnumType, np.generic, np.dtype, np.ufunc, CodeType
_STATELESS = "lanewise", "_thread", "_abc", "_struct"  # as far as a kernel's values go
_RECORDS = "SimpleNamespace", "Namespace", "UserDict", "UserList", "ChainMap"  # the library's, but plain attributes
_ABSTRACT = "abc", "typing", "collections.abc", "contextlib", "types"  # their classes add no state to a subclass
_CONTAINERS = list, dict, set, deque, OrderedDict
_WRAPPERS = "builtins", "functools", "operator", "collections"  # their other objects only refer to others


@dataclass(frozen=True, eq=False)
class Unbound:
    """What a variable, an item or an attribute holds when reading it is an error."""

    reason: str = "is used before it is assigned"
    is_total: bool = False  # not even the size of the container that holds it is known

    def __repr__(self) -> str:
        return f"{RUN_TIME_TEXT}value that {self.reason}>"

    def refuse(self, *args: Any, **keywords: Any) -> NoReturn:
        raise refusal(f"a value in use here {self.reason}")

    # Python's own code, such as `sum`, may come upon one in a container.
    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = __format__ = __str__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __index__ = __iter__ = __call__ = refuse


UNASSIGNED = Unbound()


class Interpreted:
    """An object of the interpreter's own, through which a program can reach values."""

    def reaches(self) -> Iterable[Any]:
        raise NotImplementedError


def is_library(module: str | None) -> bool:
    """Code from these modules is called as it is."""
    package = (module or "").partition(".")[0]
    return package in _NATIVE_PACKAGES and package in sys.modules and not _is_shadowed(package)


def _is_shadowed(package: str) -> bool:
    """Whether a file of the user's has the name of a module of the standard library."""
    file = getattr(sys.modules[package], "__file__", None)
    return package in sys.stdlib_module_names and bool(file) and not str(file).startswith(sys.base_prefix)


def _is_installed(module: str | None) -> bool:
    """A search through the code of such a package, as torch is, would have no end."""
    return is_library(module) or "-packages" in str(getattr(sys.modules.get(module or ""), "__file__", ""))


class Attributes:
    """An object's attributes, read and set behind the back of any property or `__setattr__`."""

    def __init__(self, owner: Any, namespace: Any, names: Iterable[str] | None = None) -> None:
        self.owner, self.namespace, self.names = owner, namespace, names
        kind: Any = type(owner)
        self.slots = _slots(kind)

    def copy(self) -> dict[str, Any]:
        if self.names is not None:
            return {name: self.namespace[name] for name in self.names if name in self.namespace}
        found = dict(self.namespace)
        if isinstance(self.owner, type | ModuleType):  # Python keeps caches of its own in these
            found = {name: value for name, value in found.items() if name[:2] != "__" or callable(value)}
        for name, slot in self.slots.items():
            with suppress(AttributeError, ValueError):
                found[name] = slot.__get__(self.owner)
        return found

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(self.owner, type):
            type.__setattr__(self.owner, name, value)
        elif name in self.slots:
            self.slots[name].__set__(self.owner, value)
        else:
            self.namespace[name] = value

    def __delitem__(self, name: str) -> None:
        if isinstance(self.owner, type):
            type.__delattr__(self.owner, name)
        elif name in self.slots:
            self.slots[name].__delete__(self.owner)
        else:
            del self.namespace[name]


@lru_cache(maxsize=1024)
def _slots(kind: Any) -> dict[str, Any]:
    if kind is CellType:
        return {"cell_contents": vars(kind)["cell_contents"]}
    members = [item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


class Entry(NamedTuple):
    """An object, or the attributes of one. Without contents, it cannot change, or cannot be changed back."""

    box: Any
    contents: Any = None
    is_opaque: bool = False  # it may have a state that cannot be read


Snapshot = dict[Hashable, Entry]  # by the object's id, and for attributes by a pair that starts with it
Seen = tuple[Any, Snapshot]  # a value, and the state in which to read the containers in it
Place = tuple[Hashable, Any]  # an entry of a snapshot, and a key in its contents
Look = Callable[[Any, Snapshot], Iterable[Any]]  # records an object, and gives those that it leads to


def _attributes(value: Any, found: Snapshot) -> Iterable[Any]:
    box = Attributes(value, vars(value) if type(value).__dictoffset__ else {})
    found[id(value), "attributes"] = entry = Entry(box, box.copy())
    return entry.contents.values()


def _contents(container: Any) -> Any:
    kind: Any = _builtin(container)
    if isinstance(container, dict):
        return dict(kind.items(container))
    return (set if kind is set else list)(kind.__iter__(container))


def _container(value: Any, found: Snapshot) -> Iterable[Any]:
    found[id(value)] = Entry(value, contents := _contents(value))
    if isinstance(value, dict):
        return [*contents, *contents.values(), getattr(value, "default_factory", None)]
    return contents


def root_of(value: Any) -> Any:
    """A change to an array is a change to all its views."""
    return root_of(value.base) if isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray) else value


def _array(value: np.ndarray, found: Snapshot) -> Iterable[Any]:
    if value.flags.writeable:
        found[id(value)] = (
            Entry(value, value.copy()) if root_of(value).size <= _MAX_COPIED else Entry(value, None, True)
        )
    shared = value.base if isinstance(value.base, np.ndarray) and not value.flags.writeable else None
    return [shared, *(value.flat if value.dtype == object else ())]


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that some code uses, and all its names."""
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    used = frozenset(step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return used.union(*(each[0] for each in inner)), frozenset(code.co_names).union(*(each[1] for each in inner))


def _function(value: FunctionType, found: Snapshot) -> Iterable[Any]:
    module = value.__globals__.get("__name__")
    if is_library(module):
        return [vars(value).get("__wrapped__")]
    parts = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__, *_attributes(value, found)]
    used, names = _names(value.__code__)
    if used and not _is_installed(module):
        box = Attributes(value, value.__globals__, sorted(used))
        found[id(value), "globals"] = entry = Entry(box, box.copy())
        for item in entry.contents.values():
            parts.append(item)
            if isinstance(item, ModuleType) and not _is_installed(item.__name__):
                parts += map(vars(item).get, sorted(names))
    return parts


def _class(value: type, found: Snapshot) -> Iterable[Any]:
    return () if _is_installed(value.__module__) else [*_attributes(value, found), *value.__bases__]


def _module(value: ModuleType, found: Snapshot) -> Iterable[Any]:
    """What it holds is followed only once it is named."""
    if not _is_installed(value.__name__):
        _attributes(value, found)
    return ()


def _opaque(value: Any, found: Snapshot) -> Iterable[Any]:
    found[id(value)] = Entry(value, None, True)
    return ()


def _wrapped(value: Any, found: Snapshot) -> Iterable[Any]:
    if isinstance(value, BuiltinFunctionType):
        return [value.__self__]
    return [value.__wrapped__] if hasattr(value, "cache_info") else gc.get_referents(value)


def _generator(value: Any, found: Snapshot) -> Iterable[Any]:
    """Its variables and stack, and its function, which leads to its globals."""
    return [item for item in gc.get_referents(value) if not isinstance(item, FrameType)]


@lru_cache(maxsize=1024)
def _looks(kind: Any) -> tuple[Look, ...]:
    """How to record an object of this type. None are needed for one that never changes."""
    package = str(kind.__module__).partition(".")[0]
    if issubclass(kind, Interpreted):
        return (lambda value, found: value.reaches(),)
    if issubclass(kind, _CONSTANTS) or (package in _STATELESS and not issubclass(kind, tuple)):
        return ()
    for base, look in ((FunctionType, _function), (type, _class), (ModuleType, _module), (CellType, _attributes)):
        if issubclass(kind, base):
            return (look,)
    bases = [base for base in kind.__mro__ if is_library(base.__module__)]
    native = next(base for base in bases if base.__module__ not in _ABSTRACT or base.__name__ in _RECORDS)
    own: tuple[Look, ...] = () if native is kind else (_attributes, lambda value, found: [kind])
    if issubclass(kind, list | dict | set | deque):
        return (*own, _container)
    if issubclass(kind, tuple | frozenset):
        return (*own, lambda value, found: value)
    if issubclass(kind, np.ndarray):
        return (*own, _array)
    if native is object or native.__name__ in _RECORDS:
        is_hidden = any(_is_compiled(base) for base in kind.__mro__[: kind.__mro__.index(native)])
        return (*(own or [_attributes]), *[_opaque] * is_hidden)
    if issubclass(kind, IOBase):
        return (*own, _opaque)
    if hasattr(native, "__next__"):
        return (*own, _opaque, _generator if kind is GeneratorType else _wrapped)
    is_wrapper = native.__module__ in _WRAPPERS and not issubclass(kind, bytearray)
    return (*own, _wrapped if is_wrapper else _opaque)


def _is_compiled(kind: type) -> bool:
    """Python's own classes say where their instances keep things."""
    return not {"__dict__", "__slots__", "__weakref__"} & vars(kind).keys() and kind.__basicsize__ > max(
        base.__basicsize__ for base in kind.__bases__
    )


def _ways(value: Any) -> tuple[Look, ...]:
    kind: Any = type(value)
    return _looks(kind)


def can_change(value: Any) -> bool:
    """Whether it, or something that it leads to, may."""
    return bool(_ways(value))


def is_followed(owner: Any) -> bool:
    """Whether its attributes are in a snapshot."""
    found: Snapshot = {}
    for look in _ways(owner):
        look(owner, found)
    return (id(owner), "attributes") in found


def snapshot(roots: Iterable[Any], interpreted: bool = True) -> Snapshot:
    """Without `interpreted`, only what Python's own code can reach from the roots."""
    found: Snapshot = {}
    waiting = list(roots)
    while waiting:
        value = waiting.pop()
        if (ways := _ways(value)) and id(value) not in found and (interpreted or not isinstance(value, Interpreted)):
            found[id(value)] = Entry(value)
            for look in ways:
                waiting += look(value, found)
    return found


def keys_of(contents: Any) -> Collection[Any]:
    return contents.keys() if isinstance(contents, dict) else range(len(contents))


def differing(one: Any, other: Any) -> list[Any] | None:
    """The keys at which two lists or dicts hold different objects; None if they do not have the same keys."""
    if len(one) != len(other) or (isinstance(one, dict) and one.keys() != other.keys()):
        return None
    return [key for key in keys_of(one) if one[key] is not other[key]]


def is_same(one: Any, other: Any) -> bool:
    """Of the contents of one entry at two times."""
    if one is other:
        return True
    if isinstance(one, np.ndarray):
        return one.shape == other.shape and one.tobytes() == other.tobytes()
    if isinstance(one, set):
        return one == other
    return differing(one, other) == [] and (isinstance(one, list) or list(one) == list(other))


def restore(state: Snapshot) -> None:
    for box, contents, _ in state.values():
        if contents is None:
            continue
        if isinstance(box, Attributes):
            now = box.copy()
            for name in now.keys() - contents.keys():
                del box[name]
            for name, value in contents.items():
                if name not in now or now[name] is not value:
                    box[name] = value
        elif isinstance(box, np.ndarray):
            box[...] = contents
        elif isinstance(box, set) and box == contents:
            continue
        elif not isinstance(box, set) and list(keys_of(now := _contents(box))) == list(keys_of(contents)):
            for key in differing(now, contents) or ():  # in place, so that an iterator over it keeps its position
                put(box, key, contents[key])
        else:
            kind: Any = _builtin(box)
            kind.clear(box)
            if isinstance(box, dict):
                for key, value in contents.items():
                    kind.__setitem__(box, key, value)
            else:
                (kind.update if isinstance(box, set) else kind.extend)(box, contents)


def _builtin(container: Any) -> type:
    """Its type, without the methods that a user's subclass or a Counter overrides."""
    return next(kind for kind in type(container).__mro__ if kind in _CONTAINERS)


def put(box: Any, key: Any, value: Any) -> None:
    kind: Any = Attributes if isinstance(box, Attributes) else _builtin(box)
    kind.__setitem__(box, key, value)


def seen_at(place: Place, state: Snapshot) -> Seen:
    box, contents, _ = state[place[0]]
    return contents.get(place[1], UNASSIGNED) if isinstance(box, Attributes) else contents[place[1]], state


def changes(states: Sequence[Snapshot]) -> Iterator[Place]:
    """The places that all the states have, and that do not hold the same object in all."""
    for identity, (box, first, _) in states[0].items():
        if first is None or not all(identity in state for state in states):
            continue
        others = [each for state in states[1:] if not is_same(first, each := state[identity].contents)]
        if not others:
            continue
        kind = type(box).__name__
        if isinstance(box, set | np.ndarray):
            raise InputTypeError(f"this {kind} changes in a run-time branch or loop; use a list or a buffer")
        if isinstance(box, Attributes):
            names = {name: UNASSIGNED for each in (first, *others) for name in each}
            first, others = names | first, [names | each for each in others]
        keys = [differing(first, each) for each in others]
        if any(each is None for each in keys):
            raise InputTypeError(
                f"a {kind} changes its size in a run-time branch or loop, and sizes have to be known at compile time; "
                "give it all its elements beforehand, or use a buffer"
            )
        yield from ((identity, key) for key in dict.fromkeys(key for each in keys for key in each or ()))
