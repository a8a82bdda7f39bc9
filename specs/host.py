"""The host's floating-point mode, which belongs to a thread, and which any library may change.

lanewise computes with the host's arithmetic, so it needs IEEE's default: rounding to nearest, with subnormals.
"""

from __future__ import annotations

import functools
import struct
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType
from typing import Any, ParamSpec, TypeVar

from .errors import SetupError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Class = TypeVar("Class", bound=type)

# The least subnormal and 2**-60. From their bits, since reading a literal depends on the mode too.
_LEAST, _SMALL = struct.unpack("<2d", struct.pack("<2Q", 1, 963 << 52))


def _is_default() -> bool:
    return _LEAST + _LEAST != 0 and 1 + _SMALL == 1 - _SMALL


def in_default_mode(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Marks a way into lanewise: a public function, or one that another thread or process starts in."""

    @functools.wraps(function)
    def wrapper(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        __tracebackhide__ = True
        if _is_default():
            return function(*arguments, **keywords)
        import ctypes

        libm = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
        callers = (ctypes.c_uint64 * 32)()  # room for any platform's fenv_t
        libm.fegetenv(callers)
        try:
            if sys.platform == "linux":  # FE_DFL_ENV is a macro
                libm.fesetenv(ctypes.c_void_p(-1))
            elif sys.platform == "darwin":
                libm.fesetenv(ctypes.byref(ctypes.c_char.in_dll(libm, "_FE_DFL_ENV")))
            if not _is_default():
                raise SetupError(
                    "this thread flushes subnormal numbers or does not round to nearest, which lanewise cannot undo "
                    "on this platform; call it from a thread with the default floating-point mode"
                )
            return function(*arguments, **keywords)
        finally:
            libm.fesetenv(callers)

    return wrapper


def methods_in_default_mode(owner: Class) -> Class:
    """`in_default_mode` for each public or special method and property that a class defines."""
    for name, member in list(vars(owner).items()):
        if name.startswith("_") and not name.endswith("__"):
            continue
        if isinstance(member, FunctionType):
            setattr(owner, name, in_default_mode(member))
        elif isinstance(member, property) and member.fget:
            setattr(owner, name, member.getter(in_default_mode(member.fget)))
    return owner


class DefaultModeImports:
    """A finder for `sys.meta_path`. A module's constants are worked out, and its bytecode cached, as it is imported."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if _is_default() or not name.startswith("lanewise."):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            spec.loader.exec_module = in_default_mode(spec.loader.exec_module)  # type: ignore[method-assign]
        return spec
