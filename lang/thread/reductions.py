"""Reductions over a whole CTA, in a stated order."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lanewise.lang.buffers import Buffer, shared
from lanewise.lang.codegen.builder import current
from lanewise.lang.storage import load, store
from lanewise.lang.values import arithmetic
from lanewise.lang.values.casts import as_scalar, constant
from lanewise.lang.values.dtypes import DType, i32
from lanewise.lang.values.scalar import Scalar, known
from lanewise.ptx import ir
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError, InputTypeError

from . import ids
from .sync import barrier, require_everyone, shuffle_xor

_OPERATIONS = {"sum": arithmetic.add, "max": arithmetic.maximum, "min": arithmetic.minimum}
_WARP_COUNTS = (1, 2, 4, 8, 16, 32)


def _identity(op: str, dtype: DType) -> Scalar:
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return constant({"sum": 0, "max": low, "min": high}[op], dtype)


def _butterfly(value: Scalar, combine: Callable[[Any, Any], Scalar]) -> Scalar:
    for bits in (16, 8, 4, 2, 1):
        value = combine(value, shuffle_xor(value, bits))
    return value


def cta_reduce(value: Any, op: str, warps: int | None = None, scratch: Buffer | None = None) -> Scalar:
    """The "sum", "max" or "min" of every thread's value, in every thread.

    Each warp runs a butterfly over lane masks 16, 8, 4, 2 and 1; warp 0 then runs one over the warps' results,
    padded with the identity. `scratch` holds those, and is free again when this returns.
    """
    builder = current()
    warps = builder.threads // WARP_SIZE if warps is None else known(warps)
    if op not in _OPERATIONS:
        raise InputError(f"a reduction is 'sum', 'max' or 'min', not {op!r}")
    if not isinstance(warps, int) or warps not in _WARP_COUNTS:
        raise InputError(f"a reduction needs a count of warps that is a power of two from 1 to 32, not {warps!r}")
    if warps * WARP_SIZE != builder.threads:
        raise InputError(f"the reduction is over {warps} warps, and the CTA has {builder.threads} threads")
    require_everyone("a CTA reduction", "cta")
    (value,) = arithmetic.promoted(as_scalar(value), at_least=i32)
    if scratch is None:
        scratch = shared(warps, value.dtype)
        scratch.storage.call("scratch")
    if not isinstance(scratch, Buffer) or (scratch.space, scratch.dtype, scratch.ndim) != ("shared", value.dtype, 1):
        raise InputTypeError(f"scratch has to be a flat shared buffer of {value.dtype}, not {scratch!r}")
    if len(scratch) < warps:
        raise InputError(f"scratch is too short: {warps} warps need {warps} elements, and {scratch} has {len(scratch)}")

    builder.block.statements.append(ir.Comment(f"cta_reduce_{op}_{warps}"))
    lane, warp, combine = ids.lane_id(), ids.warp_id(), _OPERATIONS[op]
    store("shared", scratch.address([warp]), [_butterfly(value, combine)], lane == 0)
    barrier()
    # The other warps reduce the identity, which costs no more than waiting for warp 0 would.
    mine = (warp == 0) & (lane < warps)
    (partial,) = load("shared", scratch.address([lane % warps]), value.dtype, 1, mine, _identity(op, value.dtype))
    store("shared", scratch.address(), [_butterfly(partial, combine)], ids.thread_id() == 0)
    barrier()
    result = scratch[0]
    barrier()  # without it, the next use of scratch would race with that read
    return result


def cta_sum(value: Any, warps: int | None = None, scratch: Buffer | None = None) -> Scalar:
    return cta_reduce(value, "sum", warps, scratch)


def cta_max(value: Any, warps: int | None = None, scratch: Buffer | None = None) -> Scalar:
    return cta_reduce(value, "max", warps, scratch)


def cta_min(value: Any, warps: int | None = None, scratch: Buffer | None = None) -> Scalar:
    return cta_reduce(value, "min", warps, scratch)
