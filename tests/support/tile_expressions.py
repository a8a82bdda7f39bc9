"""Random tile programs, each beside the numpy that must give the same bits."""

import math
import operator
import random
from typing import NamedTuple

import numpy as np

import lanewise as lw
import lanewise.tile as lt

from .kernels import run

DTYPES = [lw.i8, lw.i16, lw.i32, lw.i64, lw.f16, lw.f32, lw.f64]
MAX_SIZE = 2048


class Term(NamedTuple):
    value: np.ndarray
    emit: object  # from the kernel's input tiles to this tile


def _dtype(array):
    return next(dtype for dtype in (*DTYPES, lw.bool_) if dtype.dtype == array.dtype)


def _promoted(*terms):
    dtype = max(map(_dtype, (term.value for term in terms)), key=lambda t: (t.is_float, t.is_integer, t.bits))
    return [term.value.astype(dtype) for term in terms]


def _strided(generator, shape, dtype):
    """Zeros of this shape, as a view that may be transposed, stepped, reversed or offset."""
    order = generator.sample(range(len(shape)), len(shape))
    steps = [generator.choice([1, 1, 1, 2, -1]) for _ in shape]
    margins = [generator.choice([0, 0, 1, 8]) for _ in shape]
    root = np.zeros([shape[n] * abs(steps[n]) + margins[n] for n in order], dtype).transpose(np.argsort(order))
    return root[tuple(slice(margin, None) for margin in margins)][tuple(slice(None, None, step) for step in steps)]


def _input(generator, number, shape):
    """An array with a ragged edge, and its last tile."""
    dtype, padding = generator.choice(DTYPES), generator.choice([0, 0, 3])
    index = [generator.randrange(2) for _ in shape]
    array = _strided(
        generator,
        [i * n + generator.choice([n, generator.randint(1, n)]) for i, n in zip(index, shape, strict=True)],
        dtype,
    )
    array[...] = np.random.default_rng(generator.getrandbits(32)).uniform(-100, 100, array.shape)
    part = array[tuple(slice(i * n, None) for i, n in zip(index, shape, strict=True))]
    value = np.pad(part, [(0, n - have) for n, have in zip(shape, part.shape, strict=True)], constant_values=padding)
    return array, Term(value, lambda arrays: lt.load(arrays[number], index, shape, padding))


def _binary(generator, a, b):
    x, y = _promoted(a, b)
    if x.ndim + y.ndim and math.prod(np.broadcast_shapes(x.shape, y.shape)) > MAX_SIZE:
        raise ValueError
    name = generator.choice(
        ["add", "sub", "mul", "maximum", "minimum", "where"] + ["xor", "and_"] * (x.dtype.kind == "i")
    )
    if name == "where":
        return Term(
            np.where(x < y, x, -y),
            lambda t: (lambda p, q: lt.where(p < q, p, -q.astype(x.dtype)))(a.emit(t), b.emit(t)),
        )
    ours, theirs = (getattr(operator, name, None) or getattr(module, name) for module in (lt, np))
    return Term(theirs(x, y), lambda t: ours(a.emit(t), b.emit(t)))


def _integers(a):
    """Sums in another order give the same bits only for integers."""
    if a.value.dtype.kind == "i":
        return a
    return Term(np.clip(a.value, -99, 99).astype(np.int32), lambda t: min(max(a.emit(t), -99), 99).astype(lw.i32))


def _reduce(generator, a, b):
    name, keepdims = generator.choice(["sum", "prod", "max", "min", "argmax", "argmin"]), generator.random() < 0.6
    axis, a = generator.choice([None, *range(a.value.ndim)]), _integers(a) if name in ("sum", "prod") else a
    value = getattr(np, name)(a.value, axis, keepdims=keepdims).astype(np.int32 if "arg" in name else a.value.dtype)
    return Term(value, lambda t: getattr(lt, name)(a.emit(t), axis, keepdims))


def _scan(generator, a, b):
    name, axis, a = generator.choice(["cumsum", "cumsum", "cumprod"]), generator.randrange(a.value.ndim), _integers(a)
    reverse = generator.random() < 0.3
    flipped = (axis,) * reverse
    value = np.flip(getattr(np, name)(np.flip(a.value, flipped), axis, a.value.dtype), flipped)
    return Term(value, lambda t: getattr(lt, name)(a.emit(t), axis, reverse))


def _permute(generator, a, b):
    order = generator.sample(range(a.value.ndim), a.value.ndim)
    return Term(a.value.transpose(order), lambda t: lt.permute(a.emit(t), order))


def _reshape(generator, a, b):
    rows = 1 << generator.randrange(a.value.size.bit_length())
    return Term(a.value.reshape(rows, -1), lambda t: lt.reshape(a.emit(t), (rows, -1)))


def _widen(generator, a, b):
    axis = generator.randint(0, a.value.ndim)
    shape = (*a.value.shape[:axis], 2, *a.value.shape[axis:])
    value = np.broadcast_to(np.expand_dims(a.value, axis), shape)
    return Term(value, lambda t: lt.broadcast_to(lt.expand_dims(a.emit(t), axis), shape))


def _cat(generator, a, b):
    axis = generator.randrange(a.value.ndim)
    return Term(np.concatenate([a.value, a.value + 1], axis), lambda t: (lambda p: lt.cat([p, p + 1], axis))(a.emit(t)))


def _extract(generator, a, b):
    shape = [max(n >> generator.randrange(3), 1) for n in a.value.shape]
    index = [generator.randrange(n // part) for n, part in zip(a.value.shape, shape, strict=True)]
    value = a.value[tuple(slice(i * n, (i + 1) * n) for i, n in zip(index, shape, strict=True))]
    return Term(value, lambda t: lt.extract(a.emit(t), index, shape))


def _convert(generator, a, b):
    dtype = generator.choice([lw.f32, lw.f64] if a.value.dtype.kind == "f" else [t for t in DTYPES if t is not lw.f16])
    if a.value.dtype == np.float32 and generator.random() < 0.5:
        return Term((a.value + 0).view(np.int32), lambda t: lt.bitcast(a.emit(t) + 0, lw.i32))
    return Term(a.value.astype(dtype), lambda t: a.emit(t).astype(dtype))


def _count(generator, a, b):
    ramp = Term(np.arange(a.value.shape[-1], dtype=np.int32), lambda t: lt.arange(a.value.shape[-1]))
    return _binary(generator, a, ramp)


def _product(generator, a, b):
    a, b = _integers(a), _integers(b)
    x, y = a.value.astype(np.int8), b.value.astype(np.int8).swapaxes(-1, -2)
    if max(x.ndim, y.ndim) > 3:
        raise ValueError
    return Term(x @ y, lambda t: a.emit(t).astype(lw.i8) @ lt.transpose(b.emit(t).astype(lw.i8)))


STEPS = [_binary] * 5 + [_reduce] * 2 + [_scan, _permute, _reshape, _widen, _cat, _extract, _convert, _count, _product]


def _once(term):
    """Emit a term once in each compilation, so that its users share it."""
    return Term(term.value, lambda t: t.setdefault(id(term), t[id(term)] if id(term) in t else term.emit(t)))


def check_random_expression(seed):
    generator = random.Random(seed)
    shape = [1 << generator.randrange(bits) for bits in generator.choice([[11], [6, 6], [6, 6], [3, 5, 5]])]
    shapes = [shape, shape, [generator.choice([1, n]) for n in shape][generator.randrange(len(shape)) :]]
    arrays, terms = zip(*(_input(generator, number, each) for number, each in enumerate(shapes)), strict=True)
    terms = list(map(_once, terms))
    latest = terms[0]
    while len(terms) < 10:
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                term = generator.choice(STEPS)(generator, latest, generator.choice(terms))
        except (ValueError, IndexError):
            continue  # these shapes do not allow that step
        value = np.asarray(term.value)
        if (
            value.size <= MAX_SIZE
            and value.ndim <= 4
            and (abs(value.astype(np.float64)) < 6e4 + 1e30 * (value.dtype.kind == "i")).all()
        ):
            latest = _once(Term(value, term.emit))
            terms.append(latest)

    @lt.kernel(warps=generator.choice([1, 2, 4, 4, 8]))
    def expression(a, b, c, out):
        tile = latest.emit(dict(enumerate((a, b, c))))
        assert (tile.shape, tile.dtype) == (latest.value.shape, _dtype(latest.value))
        lt.store(out, (0,) * out.ndim, tile)

    expected = np.atleast_1d(latest.value)
    out = _strided(generator, [generator.choice([n, generator.randint(1, n)]) for n in expected.shape], expected.dtype)
    run(expression, 1, *arrays, out, arch=generator.choice(["sm_80", "sm_90"]), clean=True, twin=False)
    np.testing.assert_array_equal(out, expected[tuple(map(slice, out.shape))])
