"""`lw.mma`: a matrix product with a tensor core's bits."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

from lanewise.ptx.launches.arrays import as_array
from lanewise.specs.architectures import Architecture, architecture
from lanewise.specs.arithmetic import INSTRUCTION_REQUIRES, arithmetic
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError
from lanewise.specs.fragments import MMAS
from lanewise.specs.host import in_default_mode
from lanewise.specs.types import TYPES, ElementType

from .numerics.tensor.products import Product, double_product, float_product, integer_product, padded

_OPERANDS = {TYPES[name].dtype: TYPES[name] for name in ("f16", "bf16", "tf32", "e4m3", "e5m2", "f64", "s8", "u8")}
_OPERANDS |= {np.dtype(ml_dtypes.int4): TYPES["s4"], np.dtype(ml_dtypes.uint4): TYPES["u4"]}

_ELEMENTS_AT_ONCE = 1 << 20  # of small matrices in a batch, which grow when they are padded to whole tiles


@in_default_mode
def mma(a: Any, b: Any, c: Any, arch: str = "sm_80", instruction: str = "mma") -> np.ndarray:
    """a[..., M, K] @ b[..., K, N] + c[..., M, N], as a chain of `instruction` ("mma" or "wgmma") gives it on `arch`.

    The chain uses the instruction's widest K, with k rising, and pads any size with zeros. Types come from the
    arrays: ml_dtypes has bf16 and fp8, and float32 operands mean tf32. The result is a new array of c's dtype.
    """
    a, b, c = (as_matrices(array, name) for array, name in ((a, "a"), (b, "b"), (c, "c")))
    product = product_for(a.dtype, b.dtype, c.dtype, architecture(arch), instruction)
    shape = result_shape(a.shape, b.shape, c.shape)
    if not (math.prod(shape) and a.shape[-1]):
        return np.broadcast_to(c, shape).copy()
    x, y, z = (array.view(f"u{array.itemsize}") for array in (a, b, c))
    return _batched(product, x, y, z, shape).view(c.dtype)


def as_matrices(value: Any, name: str) -> np.ndarray:
    array = as_array(np.asarray(value) if isinstance(value, np.generic) else value, name)
    if array.ndim < 2 and name != "c":
        raise InputError(f"{name} must have at least two dimensions, and its shape is {array.shape}")
    return array


def result_shape(a: tuple[int, ...], b: tuple[int, ...], c: tuple[int, ...]) -> tuple[int, ...]:
    if a[-1] != b[-2]:
        raise InputError(f"a of shape {a} has {a[-1]} columns, but b of shape {b} has {b[-2]} rows")
    try:
        shape = (*np.broadcast_shapes(a[:-2], b[:-2], c[:-2]), a[-2], b[-1])
    except ValueError:
        raise InputError(f"the batch dimensions of a {a}, b {b} and c {c} do not broadcast") from None
    if any(size not in (1, wanted) for size, wanted in zip(c[::-1], shape[::-1], strict=False)):
        raise InputError(f"c has shape {c}, but the product has shape {shape}")
    return shape


def operand_type(dtype: np.dtype, name: str) -> ElementType:
    if dtype not in _OPERANDS:
        raise InputTypeError(f"{name} is {dtype}, and tensor cores take {', '.join(map(str, _OPERANDS))}")
    return _OPERANDS[dtype]


def product_for(a: np.dtype, b: np.dtype, c: np.dtype, arch: Architecture, instruction: str) -> Product:
    if not isinstance(instruction, str) or instruction not in INSTRUCTION_REQUIRES:
        raise InputError(f"the instruction is 'mma' or 'wgmma', not {instruction!r}")
    arch.require(INSTRUCTION_REQUIRES[instruction], instruction)
    left, right = operand_type(a, "a"), operand_type(b, "b")
    forms = [form for form in MMAS if left in form.types and not form.sparse]
    if right not in forms[0].types:
        raise InputTypeError(f"no tensor core multiplies {a} by {b}; convert one of them")
    accumulator = next((t for t in forms[0].accumulators if t.dtype == c), None)
    if accumulator is None:
        fitting = " or ".join(str(t.dtype) for t in forms[0].accumulators)
        raise InputTypeError(f"c is {c}, but products of {a} accumulate in {fitting}")
    if instruction == "wgmma" and left.bits in (4, 64):
        raise UnsupportedError(f"wgmma has no form for {a}; use instruction='mma'")
    if accumulator.name in ("f16", "f32"):
        return partial(float_product, rule=arithmetic(arch, instruction, left, right, accumulator))
    arch.require(forms[0].requires, f"mma of {left}")
    if accumulator.name == "s32":
        return partial(integer_product, types=(left, right))
    # Padding matters here: adding a zero product turns -0 into +0.
    k = max(form.mnk[2] for form in forms if arch.has(form.requires))
    return lambda x, y, z: double_product(padded(x, 1, k), padded(y, k, 1), z)


def _batched(product: Product, a: np.ndarray, b: np.ndarray, c: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    (m, n), k = shape[-2:], a.shape[-1]
    batch = shape[:-2]
    a, c = np.broadcast_to(a, (*batch, m, k)), np.broadcast_to(c, shape)
    if b.size == k * n:  # one B serves all, so the batch is just more rows
        return np.ascontiguousarray(product(a.reshape(1, -1, k), b.reshape(1, k, n), c.reshape(1, -1, n))).reshape(
            shape
        )
    b = np.broadcast_to(b, (*batch, k, n))
    d = np.empty((math.prod(batch), m, n), c.dtype)
    at_once = max(_ELEMENTS_AT_ONCE // ((m + 8) * (n + 8) + (m + n + 16) * (k + 32)), 1)
    for start in range(0, len(d), at_once):
        part = np.unravel_index(np.arange(start, min(start + at_once, len(d))), batch)
        d[start : start + at_once] = product(a[part], b[part], c[part])
    return d.reshape(shape)
