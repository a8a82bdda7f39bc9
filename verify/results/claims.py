"""Runs a user's claim, as text or as a function, to find what it says that each buffer must hold."""

from __future__ import annotations

import inspect
import symtable
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.origins.inputs import Inputs, element_of
from lanewise.specs.errors import InputError, InputTypeError, LanewiseError
from lanewise.verify.errors import Unfollowable

from .arrays import REAL, ClaimArray, lifted, sort_of, would_round
from .codes import CODED, SCALE, decoded
from .graph import Graph
from .running import buffer_nodes

Claim = str | Callable[..., Any]

_FILE = "<claim>"
_LONGEST_TITLE = 200


def title_of(claim: Claim) -> str:
    if not isinstance(claim, str):
        if not callable(claim):
            raise InputTypeError(f"a claim is text such as 'c = a @ b', or a function, not a {type(claim).__name__}")
        return f"what {getattr(claim, '__name__', 'a function')} says"
    text = "; ".join(filter(None, map(str.strip, claim.splitlines())))
    return text if len(text) <= _LONGEST_TITLE else text[: _LONGEST_TITLE - 3] + "..."


def claimed(graph: Graph, inputs: Inputs, claim: Claim, fixed: Collection[str]) -> dict[str, Array]:
    """The nodes of each buffer that the claim assigns to, or changes in place."""
    buffers = inputs.launch.buffers
    given = {name: _before(graph, inputs, name, name in fixed) for name in buffers if _is_numeric(buffers[name])}
    before = {name: lifted(graph, value).nodes.copy() for name, value in given.items()}
    try:
        with np.errstate(all="ignore"):
            said = _run_text(claim, given, buffers) if isinstance(claim, str) else _run_function(claim, given)
            changed = {name: x for name, x in given.items() if not np.array_equal(lifted(graph, x).nodes, before[name])}
    except (Unfollowable, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        raise InputError(_failure(claim, error, buffers)) from None
    said = changed | said
    if strays := [name for name in said if name not in given or _has_codes(buffers[name])]:
        why = f"has the type {buffers[strays[0]].dtype}" if strays[0] in buffers else "is no buffer"
        raise InputError(f"the claim gives a value for {strays[0]!r}, which {why}; {_listing(given)}")
    if not said:
        raise InputError(f"the claim assigns to no buffer; {_listing(given)}")
    return {name: _fitted(graph, name, said[name], buffers[name]) for name in buffers if name in said}


def _is_numeric(array: Array) -> bool:
    try:
        sort_of(array.dtype)
    except InputTypeError:
        return False
    return array.itemsize <= 8 and (not _has_codes(array) or CODED[array.dtype.name] is SCALE)


def _has_codes(array: Array) -> bool:
    """Floats that kernels are followed as having the bytes of."""
    return array.dtype.name in CODED and element_of(array.dtype).kind != "float"


def _listing(buffers: Collection[str]) -> str:
    return f"the buffers are {', '.join(buffers)}" if buffers else "the launch has no buffers"


def _before(graph: Graph, inputs: Inputs, name: str, is_fixed: bool) -> ClaimArray | Array:
    """Fixed integers stay a plain array, to serve as indices."""
    array, (number, places) = inputs.launch.buffers[name], inputs.places(name)
    sort = sort_of(array.dtype)
    if is_fixed and sort != REAL:
        return array.astype(np.int64 if array.dtype.kind != "b" and array.itemsize < 8 else array.dtype)
    nodes = buffer_nodes(graph, inputs.marks(number, places), array)
    found = ClaimArray(graph, decoded(graph, nodes, SCALE) if _has_codes(array) else nodes, sort)
    found.is_scalar = False
    return found


def _run_text(text: str, given: dict[str, Any], buffers: Collection[str]) -> dict[str, Any]:
    text = inspect.cleandoc("\n" + text)
    names = {"np": np, **given}
    exec(compile(text, _FILE, "exec"), names)
    assigned = {
        symbol.get_name() for symbol in symtable.symtable(text, _FILE, "exec").get_symbols() if symbol.is_assigned()
    }
    return {
        name: names[name]
        for name in buffers
        if name in names and (name in assigned or names[name] is not given.get(name))
    }


def _run_function(function: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if strays := [p.name for p in named if p.name not in given and p.default is p.empty]:
        raise InputError(f"its parameter {strays[0]} is no buffer; {_listing(given)}")
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    said = function(**{name: x for name, x in given.items() if takes_all or name in {p.name for p in named}})
    if said is not None and not isinstance(said, Mapping):
        raise InputTypeError("it must return a dict from buffers' names to their values, such as {'c': a @ b}")
    return dict(said or {})


def _failure(claim: Claim, error: BaseException, buffers: Mapping[str, Array]) -> str:
    own_file = _FILE if isinstance(claim, str) else getattr(getattr(claim, "__code__", None), "co_filename", None)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == own_file]
    cause = error.__cause__ if isinstance(error.__cause__, LanewiseError) else error  # numpy wraps some
    if isinstance(error, SyntaxError) and error.filename == _FILE:
        return f"the claim is not Python: {error.msg}, in line {error.lineno}"
    text = str(cause) if isinstance(cause, LanewiseError) else f"{type(cause).__name__}: {cause}"
    if isinstance(error, NameError) and (name := error.name or "") in buffers and not _is_numeric(buffers[name]):
        text = f"{name} has the type {buffers[name].dtype}; view it as reals or integers"
    elif isinstance(error, NameError):
        text += f"; {_listing(buffers)}"
    return f"the claim fails{f' in line {lines[-1]}' if lines else ''}: {text}"


def _fitted(graph: Graph, name: str, value: Any, buffer: Array) -> Array:
    try:
        found = lifted(graph, value)
    except (TypeError, ValueError):
        raise InputTypeError(f"the claim gives {name} a {type(value).__name__}, which is no array of numbers") from None
    if would_round(found, sort_of(buffer.dtype)):
        raise InputTypeError(f"the claim gives reals to {name}, which has the type {buffer.dtype}")
    if buffer.dtype.kind == "b" and not graph.within(found.nodes, 0, 1).all():
        found = found.astype(bool)
    if found.nodes.squeeze().shape == buffer.squeeze().shape:
        return found.nodes.reshape(buffer.shape)
    try:
        return np.broadcast_to(found.nodes, buffer.shape)
    except ValueError:
        raise InputError(f"the claim gives {name} the shape {found.shape}, but it has {buffer.shape}") from None
