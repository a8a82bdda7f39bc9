"""The arrays that a claim is written in. numpy's operators and functions on them make nodes."""

from __future__ import annotations

import functools
import math
import operator
import string
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy import ndarray as Array
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.types import find_type

from . import nodes as n
from .codes import CODED, decoded
from .graph import LN_2, LOG2_E, Graph
from .nodes import ONE, ZERO

BOOLEAN, INTEGER, REAL = range(3)  # each holds the one before

_SORTS = ("booleans", "integers", "reals")
_NO_VALUES = "an array of a claim stands for all inputs, and has no values"


def sort_of(dtype: np.dtype) -> int:
    element = find_type(dtype)
    if dtype.kind in "biu":
        return BOOLEAN if dtype.kind == "b" else INTEGER
    if dtype.kind != "f" and dtype.name not in CODED and not (element and element.kind == "float"):
        raise InputTypeError(f"a claim is about reals and integers, not {dtype}")
    return REAL


class ClaimArray(NDArrayOperatorsMixin):
    def __init__(self, graph: Graph, nodes: Any, sort: int) -> None:
        self.graph, self.nodes, self.sort = graph, np.asarray(nodes, np.int32), sort
        self.is_scalar = self.nodes.ndim == 0  # which `+=` replaces, and does not change

    def like(self, nodes: Any, sort: int | None = None) -> ClaimArray:
        return ClaimArray(self.graph, nodes, self.sort if sort is None else sort)

    def __repr__(self) -> str:
        return f"<any {_SORTS[self.sort]} of shape {self.shape}>"

    shape = property(lambda self: self.nodes.shape)
    ndim = property(lambda self: self.nodes.ndim)
    size = property(lambda self: self.nodes.size)
    dtype = property(lambda self: np.dtype(("bool", "int64", "float64")[self.sort]))
    T = property(lambda self: self.like(self.nodes.T))
    mT = property(lambda self: self.like(self.nodes.mT))

    def __len__(self) -> int:
        return len(self.nodes)

    def __iter__(self) -> Iterator[ClaimArray]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> ClaimArray:
        return self.like(self.nodes[_plain_index(index)])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.nodes[_plain_index(index)] = _stored(lifted(self.graph, value), self.sort)

    def __bool__(self) -> bool:
        raise InputTypeError(f"{_NO_VALUES} to branch on; use np.where, np.maximum or np.minimum")

    def __array__(self, *arguments: Any, **options: Any) -> Array:
        raise InputTypeError(f"{_NO_VALUES} to put in a plain array; start from np.zeros_like, or use np.stack")

    def __float__(self) -> float:
        raise InputTypeError(f"{_NO_VALUES} to make a number of; start from np.zeros_like, or use np.stack")

    __int__ = __index__ = __float__

    def astype(self, dtype: Any, copy: bool = True) -> ClaimArray:
        """Nothing is rounded. An integer wraps to a type of up to 32 bits."""
        sort = sort_of(np.dtype(dtype))
        if sort == INTEGER and self.sort == REAL:
            raise InputTypeError("a claim cannot round reals to integers")
        if sort == INTEGER and (kept := np.iinfo(dtype)).bits <= 32:
            return self.like(self.graph.wrapped(self.nodes, kept.bits, kept.min < 0), sort)
        return self != 0 if sort == BOOLEAN else self.like(self.nodes.copy(), sort)

    def view(self, dtype: Any) -> ClaimArray:
        """Each integer is the code of a float of up to a byte."""
        graph, name = self.graph, np.dtype(dtype).name
        if name not in CODED or self.sort != INTEGER:
            raise InputTypeError(f"a claim can only view integers, and as {', '.join(CODED)}")
        if not graph.within(self.nodes, 0, most := 2 ** CODED[name].bits - 1).all():
            raise InputError(f"the codes of {name} are from 0 to {most}, and these may not be; take `& {most}` first")
        codes = graph.assembled(graph.bits(self.nodes[..., None], np.arange(CODED[name].bits)), False)  # as kernels do
        return self.like(decoded(graph, codes, CODED[name]), REAL)

    def __getattr__(self, name: str) -> Any:
        if name in _MOVING_METHODS:
            return lambda *arguments, **options: self.like(getattr(self.nodes, name)(*arguments, **options))
        if name in _COMPUTING_METHODS:
            return functools.partial(getattr(np, name), self)
        raise AttributeError(f"an array of a claim has no .{name}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, out: Any = None, **options: Any) -> Any:
        if (dtype := options.pop("dtype", None)) is not None:
            given = tuple(_widened(lifted(self.graph, x), dtype) for x in given)
        if method == "reduce" and ufunc in _REDUCTIONS and out is None:
            return _FUNCTIONS[_REDUCTIONS[ufunc]](*given, **{"axis": 0, **options})
        if method == "accumulate" and ufunc in _REDUCTIONS and out is None:
            return _scan(ufunc, *given, **{"axis": 0, **options})
        if method != "__call__" or ufunc.__name__ not in _UFUNCS or options:
            spelling = ufunc.__name__ + f".{method}" * (method != "__call__")
            raise InputTypeError(f"a claim cannot use np.{spelling}" + "".join(f" with {name}=" for name in options))
        result = _UFUNCS[ufunc.__name__](*(lifted(self.graph, x) for x in given))
        if out is None or getattr(out[0], "is_scalar", False):
            return result
        if not isinstance(out[0], ClaimArray):
            raise InputTypeError(f"{_NO_VALUES} to put in a plain array; write x = x + y, not x += y")
        out[0][...] = result
        return out[0]

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: dict[str, Any]) -> Any:
        if function in _MOVING and "out" not in options:
            return _moved(self.graph, function, *arguments, **options)
        if function in _MEASURING:
            return function(self.nodes, *arguments[1:], **options)
        if function not in _FUNCTIONS:
            raise InputTypeError(f"a claim cannot use np.{function.__name__}")
        return _FUNCTIONS[function](*arguments, **options)


def lifted(graph: Graph, value: Any) -> ClaimArray:
    if isinstance(value, ClaimArray):
        return value
    array = np.asarray(value)
    sort = sort_of(array.dtype)
    return ClaimArray(graph, graph.constant(array) if sort == REAL else graph.integer(array), sort)


def would_round(x: ClaimArray, sort: int) -> bool:
    """To go in an array of that sort. Reals that are whole constants do not."""
    return x.sort == REAL and sort != REAL and bool((x.graph.value(x.nodes) % 1 != 0).any())


def _stored(x: ClaimArray, sort: int) -> Array:
    """In an array of that sort."""
    if would_round(x, sort):
        raise InputTypeError("reals cannot be put into an array of integers")
    return _truth(x) if sort == BOOLEAN else x.nodes


def _widened(x: ClaimArray, dtype: Any) -> ClaimArray:
    """For the `dtype=` of arithmetic, which neither rounds nor wraps."""
    if dtype is None:
        return x
    if (sort := sort_of(np.dtype(dtype))) < x.sort or sort == BOOLEAN:
        raise InputTypeError(f"a claim cannot compute with {_SORTS[x.sort]} in the dtype {np.dtype(dtype)}")
    return x.like(x.nodes, sort)


def _summed(x: ClaimArray, nodes: Array, sort: int) -> ClaimArray:
    """numpy's + and @ of booleans are booleans."""
    return x.like(x.graph.greater(nodes, ZERO) if sort == BOOLEAN else nodes, sort)


def _together(*values: Any) -> list[ClaimArray]:
    graph = next(value.graph for value in values if isinstance(value, ClaimArray))
    return [lifted(graph, value) for value in values]


def _plain_index(index: Any) -> Any:
    if any(isinstance(part, ClaimArray) for part in (index if isinstance(index, tuple) else (index,))):
        raise InputTypeError(f"{_NO_VALUES} to index by; name that buffer in `fixed`, or use np.where")
    return index


# Moving elements. The node of 0 is 0, so numpy's own functions fill with it.

_MOVING_METHODS = {*"copy diagonal flatten ravel repeat reshape squeeze swapaxes take transpose".split()}  # noqa: SIM905
_COMPUTING_METHODS = {*"all any clip cumprod cumsum dot max mean min prod std sum trace var".split()}  # noqa: SIM905
_JOINING = {np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack}
_MOVING = _JOINING | {
    *(np.reshape, np.ravel, np.squeeze, np.expand_dims, np.copy, np.broadcast_to, np.atleast_1d, np.atleast_2d),
    *(np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.flip, np.fliplr, np.flipud, np.rot90, np.roll),
    *(np.take, np.take_along_axis, np.repeat, np.tile, np.tril, np.triu, np.diag, np.diagonal, np.delete),
    *(np.split, np.array_split, np.hsplit, np.vsplit, np.lib.stride_tricks.sliding_window_view),
}
_MEASURING = {np.shape, np.ndim, np.size}


def _moved(graph: Graph, function: Any, first: Any, *arguments: Any, **options: Any) -> Any:
    parts = [lifted(graph, part) for part in (first if function in _JOINING else [first])]
    if (dtype := options.pop("dtype", None)) is not None:
        parts = [part.astype(dtype) for part in parts]
    nodes, sort = [part.nodes for part in parts], max(part.sort for part in parts)
    result = function(nodes if function in _JOINING else nodes[0], *map(_plain_index, arguments), **options)
    return (
        [ClaimArray(graph, part, sort) for part in result]
        if isinstance(result, list)
        else ClaimArray(graph, result, sort)
    )


def _pad(x: ClaimArray, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> ClaimArray:
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return x.like(np.pad(x.nodes, pad_width, mode))  # type: ignore[call-overload]
    if mode != "constant":
        raise InputTypeError(f"a claim cannot use np.pad with the mode {mode!r}")
    return x.like(np.pad(x.nodes, pad_width, constant_values=_stored(lifted(x.graph, constant_values), x.sort)))


def _full_like(x: ClaimArray, fill_value: Any, dtype: Any = None, shape: Any = None) -> ClaimArray:
    sort = x.sort if dtype is None else sort_of(np.dtype(dtype))
    return x.like(np.full(x.shape if shape is None else shape, _stored(lifted(x.graph, fill_value), sort)), sort)


# Element by element


def _elementwise(method: Callable[..., Array], least: int = INTEGER, most: int = REAL) -> Callable[..., ClaimArray]:
    def apply(*given: ClaimArray) -> ClaimArray:
        np.broadcast_shapes(*(x.shape for x in given))
        return given[0].like(
            method(given[0].graph, *(x.nodes for x in given)), min(max(least, *(x.sort for x in given)), most)
        )

    return apply


def _function(kind: int) -> Callable[..., ClaimArray]:
    return _elementwise(lambda graph, x: graph.function(kind, x), REAL)


def _comparison(relation: str) -> Callable[..., ClaimArray]:
    return _elementwise(lambda graph, a, b: graph.compare(relation, a, b), BOOLEAN, BOOLEAN)


def _truth(x: ClaimArray) -> Array:
    return x.nodes if x.sort == BOOLEAN else x.graph.compare("ne", x.nodes, ZERO)


def _logical(operation: str) -> Callable[..., ClaimArray]:
    return lambda a, b: a.like(a.graph.logic(operation, _truth(a), _truth(b)), BOOLEAN)


def _add(a: ClaimArray, b: ClaimArray) -> ClaimArray:
    return (_logical("or") if a.sort == b.sort == BOOLEAN else _elementwise(Graph.add))(a, b)


def _numbers(x: ClaimArray, what: str) -> Array:
    values = x.graph.value(x.nodes)
    if np.isnan(values).any():
        raise InputTypeError(f"{what} must be a constant")
    return values


def _power(x: ClaimArray, exponent: ClaimArray) -> ClaimArray:
    if x.size == 1 and x.graph.value(x.nodes).item() == 2:
        return _UFUNCS["exp2"](exponent)
    powers = np.unique(_numbers(exponent, "an exponent, unless the base is 2,"))
    if len(powers) != 1 or powers[0] % 0.5 or abs(powers[0]) > 64:
        raise InputTypeError("an exponent must be one multiple of 0.5, from -64 to 64")
    result = x.like(np.full(np.broadcast_shapes(x.shape, exponent.shape), ONE), max(x.sort, exponent.sort))
    for _ in range(int(abs(powers[0]))):
        result = result * x
    result = result * _UFUNCS["sqrt"](x) if powers[0] % 1 else result
    return 1 / result if powers[0] < 0 else result


def _width(*given: ClaimArray) -> int:
    """The bits that hold all these integers, with a sign."""
    if any(x.sort == REAL for x in given):
        raise InputTypeError("bit operations are for integers")
    largest = max(np.abs(x.graph.bounds(x.nodes)).max(initial=0) for x in given)
    if math.isinf(largest):
        raise InputTypeError("a claim's bit operations are for integers that are known to be below 2^52")
    return int(largest).bit_length() + 1


def _bitwise(operation: str) -> Callable[..., ClaimArray]:
    def apply(a: ClaimArray, b: ClaimArray) -> ClaimArray:
        if a.sort == b.sort == BOOLEAN:
            return _logical(operation)(a, b)
        graph, positions = a.graph, np.arange(_width(a, b))
        return a.like(
            graph.assembled(graph.logic(operation, *(graph.bits(x.nodes[..., None], positions) for x in (a, b))), True),
            INTEGER,
        )

    return apply


def _counts(count: ClaimArray) -> Array:
    counts = _numbers(count, "the count of a shift")
    if count.sort == REAL or (counts < 0).any() or (counts > 64).any():
        raise InputTypeError("the count of a shift is an integer from 0 to 64")
    return counts.astype(np.int64)


def _right_shift(x: ClaimArray, count: ClaimArray) -> ClaimArray:
    positions = _counts(count)[..., None] + np.arange(_width(x))
    return x.like(x.graph.assembled(x.graph.bits(x.nodes[..., None], positions), True), INTEGER)


def _unpackbits(x: ClaimArray, axis: int | None = None, bitorder: str = "big") -> ClaimArray:
    _width(x)
    nodes = x.nodes.reshape(-1) if axis is None else np.moveaxis(x.nodes, axis, -1)
    bits = x.graph.bits(nodes[..., None], np.arange(8)[:: 1 if bitorder == "little" else -1])
    return x.like(np.moveaxis(bits.reshape(*nodes.shape[:-1], -1), -1, axis or 0), INTEGER)


def _where(condition: Any, a: Any, b: Any) -> ClaimArray:
    truth, x, y = _together(condition, a, b)
    return x.like(x.graph.select(_truth(truth), x.nodes, y.nodes), max(x.sort, y.sort))


def _clip(x: ClaimArray, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    raised = x if low is None else np.maximum(x, low)
    return raised if high is None else np.minimum(raised, high)


# Reductions and products


def _reduction(reduce: Callable[[Graph, Array], Array], least: int, empty: int | None = None) -> Callable[..., Any]:
    def apply(x: ClaimArray, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> ClaimArray:
        x = _widened(x, dtype)
        axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
        kept = tuple(1 if i in axes else extent for i, extent in enumerate(x.shape))
        count = math.prod(x.shape[i] for i in axes)
        if not count and empty is None:
            raise InputError("there is no maximum or minimum of nothing")
        lines = np.moveaxis(x.nodes, axes, range(-len(axes), 0)).reshape(*kept, count)
        found = reduce(x.graph, lines) if count else np.full(kept, empty)
        return x.like(found if keepdims else found.squeeze(axes), max(x.sort, least))

    return apply


_sum = _reduction(Graph.sum, INTEGER, ZERO)
_max = _reduction(lambda graph, x: graph.reduce(graph.maximum, x), BOOLEAN)
_min = _reduction(lambda graph, x: graph.reduce(graph.minimum, x), BOOLEAN)
_all = _reduction(lambda graph, x: graph.reduce(graph.mul, x), BOOLEAN, ONE)


def _mean(x: ClaimArray, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, ddof: int = 0) -> Any:
    if dtype is not None and sort_of(np.dtype(dtype)) != REAL:
        raise InputTypeError("a claim cannot round a mean to integers")
    total = _sum(x, axis, keepdims=keepdims)
    return total / (x.size // max(total.size, 1) - ddof)


def _var(x: ClaimArray, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return _mean(np.square(x - _mean(x, axis, dtype, keepdims=True)), axis, keepdims=keepdims, ddof=ddof)


def _scan(ufunc: Any, x: ClaimArray, axis: int | None = None, dtype: Any = None) -> ClaimArray:
    """By pairs, which takes two nodes for each element."""
    if axis is None:
        x, axis = x.reshape(-1), 0
    x = _widened(x, int if dtype is None and x.sort == BOOLEAN and ufunc in (np.add, np.multiply) else dtype)
    x = x.swapaxes(normalize_axis_index(axis, x.ndim), 0)
    result: ClaimArray = x.copy()
    if len(x) > 1:
        result[1::2] = _scan(ufunc, ufunc(x[:-1:2], x[1::2]), 0)
        result[2::2] = ufunc(result[1:-1:2], x[2::2])
    return result.swapaxes(axis, 0)


def _matmul(a: ClaimArray, b: ClaimArray) -> ClaimArray:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise InputError(f"arrays of shapes {a.shape} and {b.shape} have no matrix product")
    x, y = a.nodes[None] if a.ndim == 1 else a.nodes, b.nodes[:, None] if b.ndim == 1 else b.nodes
    found = a.graph.matmul(x, y).squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))
    return _summed(a, found, max(a.sort, b.sort))


def _tensordot(a: Any, b: Any, axes: Any = 2) -> ClaimArray:
    a, b = _together(a, b)
    left, right = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    if [a.shape[i] for i in left] != [b.shape[i] for i in right]:
        raise InputError(f"the axes to be summed differ, in shapes {a.shape} and {b.shape}")
    x, y = np.moveaxis(a.nodes, left, range(-len(left), 0)), np.moveaxis(b.nodes, right, range(len(right)))
    rows, columns, count = x.shape[: x.ndim - len(left)], y.shape[len(right) :], math.prod(y.shape[: len(right)])
    product = _matmul(a.like(x.reshape(math.prod(rows), count)), b.like(y.reshape(count, math.prod(columns))))
    return product.reshape(*rows, *columns) if rows or columns else product.reshape(())


def _dot(a: Any, b: Any) -> Any:
    a, b = _together(a, b)
    return _tensordot(a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else a * b


def _einsum(subscripts: str, *operands: Any, optimize: Any = None) -> ClaimArray:
    """From left to right, summing each index as soon as nothing later has it."""
    arrays, (given, arrow, wanted) = _together(*operands), subscripts.replace(" ", "").partition("->")
    if len(given.split(",")) != len(arrays):
        raise InputError(f"np.einsum has {len(arrays)} operands for {subscripts!r}")
    spare = [letter for letter in string.ascii_letters if letter not in subscripts]
    counts = [x.ndim - len(text) + 3 if "..." in text else 0 for x, text in zip(arrays, given.split(","), strict=True)]
    batch = "".join(spare[: max(counts)])
    texts = [text.replace("...", batch[len(batch) - k :]) for text, k in zip(given.split(","), counts, strict=True)]
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    wanted = wanted.replace("...", batch) if arrow else batch + "".join(once)
    if not set(wanted) <= set("".join(texts)):
        raise InputError(f"the result of np.einsum has an index that no operand has, in {subscripts!r}")
    if len(arrays) == 1 and set(wanted) == set(texts[0]):  # a view, which can be written through
        return arrays[0].like(np.einsum(f"{texts[0]}->{wanted}", arrays[0].nodes))

    def laid_out(x: ClaimArray, text: str, order: list[str]) -> Array:
        nodes = np.einsum(f"{text}->{''.join(letter for letter in order if letter in text)}", x.nodes)
        return np.expand_dims(nodes, [i for i, letter in enumerate(order) if letter not in text])

    total, held = arrays[0].like(ONE, BOOLEAN), ""
    for place, (x, text) in enumerate(zip(arrays, texts, strict=True)):
        later, letters = wanted + "".join(texts[place + 1 :]), list(dict.fromkeys(held + text))
        kept, summed = [i for i in letters if i in later], [i for i in letters if i not in later]
        pair = [laid_out(total, held, kept + summed), laid_out(x, text, kept + summed)]
        extents = np.broadcast_shapes(*(side.shape for side in pair))[len(kept) :]
        rows = (np.broadcast_to(side, side.shape[: len(kept)] + extents) for side in pair)
        a, b = (side.reshape(*side.shape[: len(kept)], math.prod(extents)) for side in rows)
        found = x.graph.dot(a, b) if summed else x.graph.mul(a[..., 0], b[..., 0])
        total, held = x.like(found, max(total.sort, x.sort)), "".join(kept)
    return _summed(total, laid_out(total, held, list(wanted)), total.sort)


_UFUNCS: dict[str, Callable[..., ClaimArray]] = {
    "add": _add,
    "subtract": _elementwise(Graph.sub),
    "multiply": _elementwise(Graph.mul, BOOLEAN),
    "divide": _elementwise(Graph.div, REAL),
    "negative": _elementwise(Graph.neg),
    "positive": operator.methodcaller("copy"),
    "reciprocal": _elementwise(Graph.reciprocal, REAL),
    "square": _elementwise(lambda graph, x: graph.mul(x, x)),
    "power": _power,
    "matmul": _matmul,
    "absolute": _elementwise(Graph.absolute, BOOLEAN),
    "fabs": _elementwise(Graph.absolute, REAL),
    **dict.fromkeys(("maximum", "fmax"), _elementwise(Graph.maximum, BOOLEAN)),
    **dict.fromkeys(("minimum", "fmin"), _elementwise(Graph.minimum, BOOLEAN)),
    "exp2": _elementwise(Graph.exp2, REAL),
    "exp": lambda x: _UFUNCS["exp2"](x * LOG2_E),
    "log2": _function(n.LOG2),
    "log": lambda x: _UFUNCS["log2"](x) * LN_2,
    "sqrt": _function(n.SQRT),
    "tanh": _function(n.TANH),
    "sin": _function(n.SIN),
    "cos": _function(n.COS),
    "equal": _comparison("eq"),
    "not_equal": _comparison("ne"),
    "less": _comparison("lt"),
    "less_equal": _comparison("le"),
    "greater": _comparison("gt"),
    "greater_equal": _comparison("ge"),
    **{f"logical_{operation}": _logical(operation) for operation in ("and", "or", "xor")},
    **{f"bitwise_{operation}": _bitwise(operation) for operation in ("and", "or", "xor")},
    "logical_not": lambda x: x.like(x.graph.inverted(_truth(x)), BOOLEAN),
    "invert": lambda x: _UFUNCS["logical_not"](x) if x.sort == BOOLEAN else x ^ -1,
    "left_shift": lambda x, count: x * x.like(x.graph.constant(2.0 ** _counts(count)), INTEGER),
    "right_shift": _right_shift,
}
_REDUCTIONS: dict[np.ufunc, Any] = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.sum: _sum,
    np.prod: _reduction(lambda graph, x: graph.reduce(graph.mul, x), INTEGER, ONE),
    **dict.fromkeys((np.max, np.amax), _max),
    **dict.fromkeys((np.min, np.amin), _min),
    np.all: lambda x, *arguments, **options: _all(x != 0, *arguments, **options),
    np.any: lambda x, *arguments, **options: ~_all(x == 0, *arguments, **options),
    np.mean: _mean,
    np.var: _var,
    np.std: lambda *arguments, **options: np.sqrt(_var(*arguments, **options)),
    np.trace: lambda x, *arguments, **options: x.diagonal(*arguments, **options).sum(-1),
    np.cumsum: functools.partial(_scan, np.add),
    np.cumprod: functools.partial(_scan, np.multiply),
    np.dot: _dot,
    np.tensordot: _tensordot,
    np.einsum: _einsum,
    np.outer: lambda a, b: np.reshape(a, (-1, 1)) * np.reshape(b, -1),
    np.where: _where,
    np.clip: _clip,
    np.pad: _pad,
    np.unpackbits: _unpackbits,
    np.astype: ClaimArray.astype,
    np.full_like: _full_like,
    np.zeros_like: lambda x, *arguments, **options: _full_like(x, False, *arguments, **options),
    np.ones_like: lambda x, *arguments, **options: _full_like(x, True, *arguments, **options),
}
