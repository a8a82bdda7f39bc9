"""What threads do together: barriers, shuffles, votes, atomics and asynchronous copies."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.lang.buffers import Buffer
from lanewise.lang.codegen.builder import current
from lanewise.lang.scopes import scope_threads
from lanewise.lang.storage import guard_of, words_of
from lanewise.lang.values.casts import as_scalar, bitcast, cast, select, unpack
from lanewise.lang.values.dtypes import DType, bf16, bool_, f16, f32, f64, i32, i64, is_integer, u32, u64
from lanewise.lang.values.scalar import Scalar, known
from lanewise.ptx import ir
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError, InputTypeError

from . import ids

ALL_LANES = 0xFFFFFFFF
ATOMICS = ("add", "min", "max", "and", "or", "xor", "exchange", "cas")
_ORDERS = ("relaxed", "acquire", "release", "acq_rel")
_CP_ASYNC_BYTES = (4, 8, 16)


def require_everyone(what: str, scope: str, excuse_exited: bool = False) -> None:
    """Refuse an operation of a whole scope under a branch on ids that keeps some of its threads away."""
    builder = current()
    size = scope_threads(scope, builder.threads)
    missing = -builder.threads % size
    if missing and not (excuse_exited and scope == "warp"):
        raise InputError(f"{what} needs whole {scope}s of {size} threads, and the CTA has {builder.threads} threads")
    here = np.append(builder.block.active, [False] * missing).reshape(-1, size).astype(bool)
    excused = np.append(builder.exited & excuse_exited, [True] * missing).reshape(-1, size).astype(bool)
    absent = here.any(axis=1, keepdims=True) & ~here & ~excused
    if absent.any():
        thread = int(np.flatnonzero(absent)[0])
        raise InputError(
            f"{what} needs every thread of the {scope}, and a branch narrows it: thread {thread} "
            f"(warp {thread // WARP_SIZE}, lane {thread % WARP_SIZE}) never gets here; move it out of the branch"
        )


def barrier(scope: str = "cta") -> None:
    """Wait for the other threads of the cluster, the CTA, the warpgroup or the warp, and see what they wrote."""
    require_everyone("a barrier", "cta" if scope == "cluster" else scope, excuse_exited=True)
    if scope == "cluster":
        current().arch.require("sm_90", "a cluster's barrier")
        current().emit("barrier.cluster.arrive")
        current().emit("barrier.cluster.wait")
    elif scope == "cta":
        current().emit("bar.sync", ir.Immediate(0))
    elif scope == "warpgroup":
        threads = ir.Immediate(scope_threads(scope, current().threads))
        current().emit("bar.sync", (ids.warpgroup_id() + 1).operand, threads)
    elif scope == "warp":
        current().emit("bar.warp.sync", ir.Immediate(ALL_LANES))


def _members(what: str, mask: Any) -> ir.Operand:
    if mask is None:
        require_everyone(f"{what} without a mask", "warp", excuse_exited=True)
    return cast(ALL_LANES if mask is None else mask, u32).operand


def _shuffle(mode: str, value: Any, lane: Any, width: int, mask: Any) -> Scalar:
    value, lane = as_scalar(value), as_scalar(lane)
    if known(width) not in (1, 2, 4, 8, 16, 32) or not lane.dtype.is_integer:
        raise InputError("a shuffle takes an integer lane, and a compile-time width that is a power of two up to 32")
    control = ir.Immediate((WARP_SIZE - int(width)) << 8 | (0 if mode == "up" else WARP_SIZE - 1))
    operands = cast(lane, i32).operand, control, _members("a shuffle", mask)

    def moved(word: ir.Register) -> ir.Register:
        result = current().register(word.type)
        current().emit(f"shfl.sync.{mode}.b32", result, word, *operands)
        return result

    if value.dtype in (i32, u32) and mask is None and mode == "idx" and width == WARP_SIZE:
        return Scalar.of(moved(value.register), value.dtype, lanes=_broadcast(value, lane))
    if value.dtype.bits < 64:
        return unpack(moved(words_of([value])[0]), value.dtype)[0]
    bits = bitcast(value, u64)
    low, high = (cast(Scalar.of(moved(cast(bits >> shift, u32).register), u32), u64) for shift in (0, 32))
    return bitcast(high << 32 | low, value.dtype)


def _broadcast(value: Scalar, lane: Scalar) -> np.ndarray | None:
    """What each thread gets, if that follows from its id: `shuffle(warp_id(), 0)` is still the warp's id."""
    if value.lanes is None or lane.lanes is None or current().threads % WARP_SIZE:
        return None
    return np.take_along_axis(
        value.lanes.reshape(-1, WARP_SIZE), lane.lanes.reshape(-1, WARP_SIZE) % WARP_SIZE, 1
    ).ravel()


def shuffle(value: Any, lane: Any, width: int = WARP_SIZE, mask: Any = None) -> Scalar:
    """`value` as `lane` has it, within groups of `width` lanes. `mask` names the lanes that take part."""
    return _shuffle("idx", value, lane, width, mask)


def shuffle_xor(value: Any, bits: Any, width: int = WARP_SIZE, mask: Any = None) -> Scalar:
    return _shuffle("bfly", value, bits, width, mask)


def shuffle_up(value: Any, distance: Any, width: int = WARP_SIZE, mask: Any = None) -> Scalar:
    """`value` from the lane `distance` below; a lane that has none keeps its own."""
    return _shuffle("up", value, distance, width, mask)


def shuffle_down(value: Any, distance: Any, width: int = WARP_SIZE, mask: Any = None) -> Scalar:
    return _shuffle("down", value, distance, width, mask)


def ballot(condition: Any, mask: Any = None) -> Scalar:
    """A u32 whose bit n is set if the condition holds in lane n."""
    result = current().register(u32.holder)
    current().emit("vote.sync.ballot.b32", result, cast(condition, bool_).register, _members("a ballot", mask))
    return Scalar.of(result, u32)


def elect() -> Scalar:
    """True in one lane of the warp, the same each time."""
    builder = current()
    builder.arch.require("sm_90", "elect")
    require_everyone("elect", "warp")
    result = builder.register(bool_.holder)
    builder.emit("elect.sync", ir.Pair(ir.Sink(), result), ir.Immediate(ALL_LANES))
    return Scalar.of(result, bool_, sources=(ids.lane_id(),))


def atomic(op: str, buffer: Buffer, index: Any, value: Any, expected: Any = None, order: str = "relaxed") -> Scalar:
    """Update one element indivisibly, and return what it was. "cas" writes `value` only if it was `expected`."""
    if not isinstance(buffer, Buffer) or buffer.space == "register":
        raise InputTypeError(f"an atomic needs a global or shared buffer, not {buffer!r}")
    element = buffer.sliced(index)
    if element.shape:
        raise InputTypeError(f"an atomic updates one element; give all {buffer.ndim} indices of {buffer}")
    if (op == "cas") != (expected is not None):
        raise InputTypeError('the atomic "cas" needs expected=, and no other takes it')
    operands = [buffer.convert(item) for item in (expected, value) if item is not None]
    return update(op, buffer.space, element.address(), operands, order)


def update(
    op: str, space: str, address: Scalar, operands: list[Scalar], order: str, mask: Scalar | None = None
) -> Scalar:
    """One atom instruction. Where `mask` is false, it does nothing and gives 0."""
    dtype, builder = operands[0].dtype, current()
    if op not in ATOMICS or order not in _ORDERS:
        raise InputError(f"an atomic is one of {', '.join(ATOMICS)}, and its order one of {', '.join(_ORDERS)}")
    if dtype in (f32, f64) and op in ("min", "max"):
        return _float_extreme(op, space, address, operands[0], order, mask)
    result, guard = builder.register(dtype.holder), guard_of(mask)
    if guard:
        builder.emit(f"mov.{result.type}", result, ir.Immediate(0))
    scope = "gpu" if space == "global" else "cluster" if builder.cluster_size > 1 else "cta"
    spelling = f"atom.{order}.{scope}.{space}.{_atomic_spelling(op, dtype)}"
    builder.emit(spelling, result, address.address, *(operand.register for operand in operands), guard=guard)
    return Scalar.of(result, dtype)


def _atomic_spelling(op: str, dtype: DType) -> str:
    if op == "add" and dtype in (f16, bf16):
        current().arch.require("sm_90" if dtype is bf16 else "sm_70", f"an atomic add of {dtype}")
        return f"add.noftz.{dtype.element}"
    if dtype not in (i32, u32, i64, u64, f32, f64) or (dtype.is_float and op in ("and", "or", "xor")):
        raise InputTypeError(f"there is no atomic {op} of {dtype}; use a 32-bit or 64-bit type")
    if op in ("add", "min", "max"):
        return f"{op}.{'u64' if (op, dtype) == ('add', i64) else dtype.element}"
    return f"{'exch' if op == 'exchange' else op}.b{dtype.bits}"


def _float_extreme(op: str, space: str, address: Scalar, value: Scalar, order: str, mask: Scalar | None) -> Scalar:
    """Floats without a sign order as signed integers do, and the others as unsigned ones do, backwards."""
    signed, unsigned = (i32, u32) if value.dtype is f32 else (i64, u64)
    negative = bitcast(value, signed) < 0
    wanted = (value == value) & (True if mask is None else mask)
    rising = update(op, space, address, [bitcast(value, signed)], order, wanted & ~negative)
    falling = update(
        {"min": "max", "max": "min"}[op], space, address, [bitcast(value, unsigned)], order, wanted & negative
    )
    return select(negative, bitcast(falling, value.dtype), bitcast(rising, value.dtype))


def cp_async(destination: Buffer, source: Buffer, count: Any = None) -> None:
    """Start this thread's copy of 4, 8 or 16 bytes from global to shared memory.

    Only the first `count` elements are read, and the rest become zeros.
    """
    spaces = [getattr(buffer, "space", None) for buffer in (destination, source)]
    if spaces != ["shared", "global"] or destination.dtype is not source.dtype:
        raise InputTypeError(
            f"cp_async copies a slice of global memory to a shared one of its type, not {source!r} to {destination!r}"
        )
    for view in (destination, source):
        if not (view.is_static and view.size * view.dtype.size in _CP_ASYNC_BYTES and view.size == destination.size):
            raise InputError(f"cp_async moves 4, 8 or 16 bytes, the same at both ends; {view} is not that size")
        if not view.is_dense:
            raise InputError(f"the elements of {view} are not known to be adjacent; align the slice to its size")
    valid = None if count is None else cast(count, i32) * source.dtype.size
    start_copy(destination.address(), source.address(), source.size * source.dtype.size, valid)


def start_copy(
    destination: Scalar, source: Scalar, nbytes: int, valid: Scalar | None, mask: Scalar | None = None
) -> None:
    current().arch.require("sm_80", "cp.async")
    sizes = [ir.Immediate(nbytes), *([] if valid is None or known(valid == nbytes) is True else [valid.operand])]
    spelling = f"cp.async.{'cg' if nbytes == 16 else 'ca'}.shared.global"
    current().emit(spelling, destination.address, source.address, *sizes, guard=guard_of(mask))


def cp_async_commit() -> None:
    """Close the group of this thread's asynchronous copies so far."""
    current().arch.require("sm_80", "cp.async")
    current().emit("cp.async.commit_group")


def cp_async_wait(pending: int = 0) -> None:
    """Wait until at most `pending` of this thread's committed groups, the newest, are unfinished."""
    current().arch.require("sm_80", "cp.async")
    current().emit("cp.async.wait_group", pending_groups("cp_async_wait", pending))


def pending_groups(what: str, pending: Any) -> ir.Immediate:
    if not is_integer(known(pending)) or pending < 0:
        raise InputTypeError(f"{what} takes a compile-time count of groups, not {pending!r}")
    return ir.Immediate(int(pending))


def bulk_wait(pending: int = 0, read: bool = False) -> None:
    """Wait until at most `pending` of this thread's bulk copies to global memory, the newest, are unfinished.

    With `read`, wait only until they have read their sources.
    """
    current().arch.require("sm_90", "a bulk copy")
    current().emit(f"cp.async.bulk.wait_group{'.read' * bool(read)}", pending_groups("bulk_wait", pending))


def proxy_fence(space: str = "shared") -> None:
    """Order this thread's ordinary accesses to shared or global memory with those of bulk copies and of wgmma."""
    current().arch.require("sm_90", "a proxy fence")
    if space not in ("shared", "global"):
        raise InputError(f'a proxy fence is for "shared" or "global" memory, not {space!r}')
    current().emit(f"fence.proxy.async.{'shared::cta' if space == 'shared' else space}")
