"""The one way that lanewise compiles a function."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import sys
from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

Result = TypeVar("Result")


class Compiled(Generic[Result]):
    """A function that numba compiles at its first call, and not before: importing numba takes half a second."""

    def __init__(self, function: Callable[..., Result], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self.py_func, self._options = function, {"nogil": True, "fastmath": False, "error_model": "numpy", **options}
        self._signature = self._options.pop("signature_or_function", None)

    @functools.cached_property
    def dispatcher(self) -> Any:
        import numba

        from .code_cache import CodeCache

        _announce_compilation()
        signature = self._signature  # numba would compile it before the cache is set
        dispatcher = numba.njit(**{"no_cfunc_wrapper": signature is None, **self._options})(self.py_func)
        with contextlib.suppress(RuntimeError):  # no folder for the cache can be written
            dispatcher._cache = CodeCache(self.py_func)  # as `cache=True` does
        if signature is not None:
            dispatcher.compile(signature)
            dispatcher.disable_compile()
        return dispatcher

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """Lets one compiled function call another."""
        from .callees import callee_type

        return callee_type(self.py_func, self._options)

    def __call__(self, *arguments: Any) -> Result:
        return self.dispatcher(*arguments)


@functools.cache
def _announce_compilation() -> None:
    """Tells the user why the first run is slow, once, if numba finds no cached code."""
    from numba.core import event

    class Notice(event.Listener):  # type: ignore[misc]
        said = False

        def on_start(self, happening: Any) -> None:
            ours = happening.data["dispatcher"].py_func.__module__.startswith("lanewise.")
            if ours and not self.said and multiprocessing.parent_process() is None:
                self.said = True
                print("lanewise: compiling inner loops for this CPU; later runs find them cached", file=sys.stderr)

        def on_end(self, happening: Any) -> None:
            pass

    event.register("numba:compile", Notice())


@overload
def compiled(function: Callable[..., Result], /) -> Compiled[Result]: ...
@overload
def compiled(**options: Any) -> Callable[[Callable[..., Result]], Compiled[Result]]: ...
def compiled(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`@compiled`, or `@compiled(forceinline=True)` with more of numba.njit's options.

    The code is cached on disk where that is possible, releases the GIL, keeps IEEE arithmetic, and does not
    raise on division by zero. The cache does not notice a change in a callee that lies in another file.
    Another compiled function may call it with positional arguments. With a fixed signature, it also has a C entry.
    """
    if function is None:
        return lambda later: Compiled(later, options)
    return Compiled(function, options)


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """numba's decorator for a function written in LLVM, with a type. Using it loads numba."""
    from numba import extending

    return extending.intrinsic(definition)
