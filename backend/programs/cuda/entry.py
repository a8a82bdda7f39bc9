"""Where the stand-ins enter Python: each exported call becomes a callback round the function that serves it."""

from __future__ import annotations

import _thread
import ctypes
import gc
import importlib
import inspect
import json
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from lanewise.backend.compilers.toolkits import STAND_INS
from lanewise.backend.programs.hooks import inherited_installation
from lanewise.sim.engine.faults import Kind
from lanewise.specs.errors import LanewiseError

from .handles import Handled
from .table import SERVED, ApiError, Misuse, Needs, NotServed, Served, plain_call

if TYPE_CHECKING:
    from .process import Process
    from .streams import CudaStream

_FINDER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)
_COLLECTED_AFTER = 50_000  # new objects; at Python's 700, a fifth of the start goes on looking for garbage
_kept: list[object] = []  # C holds the addresses of these


def attach(address: int, is_embedded: bool) -> None:
    """Called by loader.c, with the address of its `find`."""
    inherited_installation()
    if is_embedded:
        gc.set_threshold(_COLLECTED_AFTER)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # importing `signal` took Ctrl-C from the program
    _kept.append(finder := _FINDER(_find))
    ctypes.c_void_p.from_address(address).value = ctypes.cast(finder, ctypes.c_void_p).value


def _find(name: bytes, release: int) -> int | None:
    try:
        if not release:
            from .compilers import watcher

            _kept.append(callback := watcher(name.decode()))
            return ctypes.cast(callback, ctypes.c_void_p).value
        return _release(release).function(name.decode())
    except Exception as error:
        print(f"lanewise: the simulated card cannot start: {error!r}", file=sys.stderr)
        return None


class Release:
    """The types and constants of one major release of CUDA."""

    def __init__(self, major: int) -> None:
        self.major, self.folder = major, Path(os.environ[STAND_INS])
        self.ffi = runpy.run_path(str(self.folder / f"cuda{major}.py"))["ffi"]
        self.constant: Callable[[str], int] = cache(self.ffi.integer_const)
        self.function: Callable[[str], int] = cache(self._function)

    @cached_property
    def error_texts(self) -> dict[str, str]:
        return json.loads((self.folder / f"errors{self.major}.json").read_bytes())

    def _function(self, name: str) -> int:
        """The address of a call, by its exported name or by that of its type in cudaTypedefs.h."""
        call, served = Call(self, name), SERVED.get(plain_call(name))
        if served:
            kind = self.ffi.typeof(name if name.startswith("PFN_") else f"{name}_t")
            callback = self.ffi.callback(kind, call.entry(served, kind.args))
        else:
            callback = self.ffi.callback("int(void)", call.entry(Served(_refuse, Needs.NOTHING, True), ()))
        _kept.append(callback)
        return int(self.ffi.cast("uintptr_t", callback))


def _refuse(call: Call) -> None:
    raise NotServed


@cache
def _release(major: int) -> Release:
    importlib.import_module(f"{__package__}.calls")
    return Release(major)


@cache
def _process() -> Process:
    from .process import Process

    return Process(inherited_installation().session)


class Call:
    """One exported call, as the function that serves it sees it."""

    def __init__(self, release: Release, exported: str) -> None:
        self.release, self.ffi, self.constant = release, release.ffi, release.constant
        self.name, self.process = plain_call(exported), _process()
        self.is_driver = not self.name.startswith(("cuda", "__cuda"))
        self.is_per_thread = exported.endswith(("_ptsz", "_ptds"))

    def stream(self, handle: int = 0) -> CudaStream:
        return self.process.stream(handle, self.is_per_thread)

    def named(self, enumeration: str, value: int) -> str:
        """The name of a value, which must be one of the enumeration's."""
        if (name := self.ffi.typeof(enumeration).elements.get(value)) is None:
            raise ApiError("InvalidValue")
        return name

    def text(self, pointer: Any) -> str:
        return os.fsdecode(self.ffi.string(pointer))

    def lasting(self, text: str) -> Any:
        """As a C string that is never freed."""
        return _lasting(self.ffi, text)

    def code(self, error: ApiError) -> int:
        was_dropped = error.code == "InvalidConfiguration" and self.release.major >= 13
        code = self.constant(f"cudaError{error.driver if self.is_driver or was_dropped else error.code}")
        if not self.is_driver and error.code != "NotReady":
            self.process.thread.last_error = code
        return code

    def entry(self, served: Served, types: tuple[Any, ...]) -> Callable[..., Any]:
        parameters = list(inspect.signature(served.body, eval_str=True).parameters.values())[1:]
        named = [each.annotation for each in parameters if each.kind is not each.VAR_POSITIONAL]
        taken = len(parameters) if len(named) == len(parameters) else None
        readers = [(i, read) for i, pair in enumerate(zip(named, types, strict=False)) if (read := self._reader(*pair))]
        process, body = self.process, served.body

        def enter(*given: Any) -> Any:
            with process.lock:
                try:
                    process.begin(served.needs, self.is_driver)
                    arguments = list(given[:taken])
                    for index, read in readers:
                        arguments[index] = read(arguments[index])
                    result = body(self, *arguments)
                    return 0 if served.is_code else result
                except ApiError as error:
                    if isinstance(error, Misuse):
                        process.find_fault(Kind.OUT_OF_BOUNDS, f"{self.name} {error.what}")
                    code = self.code(error)
                except BaseException as error:
                    code = self.code(self._explained(error))
                return code if served.is_code else None

        return enter

    def _reader(self, annotation: Any, kind: Any) -> Callable[[Any], Any] | None:
        wanted, *optional = get_args(annotation) or (annotation,)
        if isinstance(wanted, type) and issubclass(wanted, Handled):
            return partial(wanted.given_to, self)
        if kind.kind in ("pointer", "function"):
            return (lambda pointer: pointer or None) if optional else _not_null
        return None

    def _explained(self, error: BaseException) -> ApiError:
        """Nothing may be raised into C."""
        if isinstance(error, KeyboardInterrupt):
            _thread.interrupt_main()  # again, for when the program's own Python code next runs
            return ApiError("Unknown")
        if isinstance(error, MemoryError):
            return ApiError("MemoryAllocation")
        if isinstance(error, NotServed):
            self.process.give_up(" with ".join((self.name, *error.args)) + " is not supported")
        elif isinstance(error, LanewiseError):
            self.process.give_up(f"{self.name} failed: {error}")
        else:
            trace = "".join(traceback.format_exception(error)).rstrip()
            self.process.give_up(f"{self.name} met a fault in lanewise itself\n{trace}")
        return ApiError("NotSupported")


@cache
def _lasting(ffi: Any, text: str) -> Any:
    return ffi.new("char[]", os.fsencode(text))


def _not_null(pointer: Any) -> Any:
    if not pointer:
        raise ApiError("InvalidValue")
    return pointer
