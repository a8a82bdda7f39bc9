"""What a warpgroup does on sm_90: wgmma, and giving up or taking registers."""

from __future__ import annotations

from itertools import product
from typing import Any

import numpy as np

from lanewise.lang import dispatch
from lanewise.lang.buffers import Buffer
from lanewise.lang.codegen.builder import current
from lanewise.lang.dispatch.descriptors import DEPTH_BYTES
from lanewise.lang.scopes import scope_threads
from lanewise.lang.values.casts import cast
from lanewise.lang.values.dtypes import bool_
from lanewise.lang.values.scalar import known
from lanewise.ptx import ir
from lanewise.specs.architectures import REGISTERS_PER_MULTIPROCESSOR
from lanewise.specs.arithmetic import INSTRUCTION_REQUIRES
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError
from lanewise.specs.fragments import Mma, across_warpgroup, parse_shape, wgmma_accumulator, wgmma_shapes

from .agreement import require_agreement
from .copying import region_of
from .matrix import warpgroup_form, words_for
from .sync import pending_groups, require_everyone

ROWS = 64  # one instruction's M
_FEWEST, _MOST, _STEP = 24, 256, 8  # registers of a thread


def _require_warpgroup(what: str) -> None:
    current().arch.require(INSTRUCTION_REQUIRES["wgmma"], what)
    require_everyone(what, "warpgroup")


def _checked_form(d: Buffer, a: Buffer, b: Buffer) -> Mma:
    for role, operand, spaces in (("d", d, ["register"]), ("a", a, ["shared", "register"]), ("b", b, ["shared"])):
        if not (isinstance(operand, Buffer) and operand.space in spaces and operand.ndim == 2 and operand.is_static):
            where = " or ".join("registers" if space == "register" else "shared memory" for space in spaces)
            raise InputTypeError(f"{role} of wgmma is a matrix of constant size in {where}, not {operand!r}")
        if operand.space == "register" and not operand.is_distributed:
            raise InputTypeError(f'{operand} is no tile of the warpgroup; make it with lw.fragment(scope="warpgroup")')
    form = warpgroup_form(a.dtype)
    if b.dtype.element not in form.types:
        raise InputTypeError(f"wgmma cannot multiply {a.dtype} by {b.dtype}; give a and b one type")
    if d.dtype.element not in form.accumulators:
        raise InputTypeError(f"wgmma of {a.dtype} accumulates in {' or '.join(map(str, form.accumulators))}")
    if a.shape[1] != b.shape[0] or d.shape != (a.shape[0], b.shape[1]):
        raise InputError(f"wgmma takes d (M × N), a (M × K) and b (K × N), not {d.shape}, {a.shape} and {b.shape}")
    if d.shape[0] % ROWS or d.shape[1] % 8 or a.shape[1] % form.mnk[2]:
        sizes = (*d.shape, a.shape[1])
        raise InputError(f"M, N and K of wgmma in {a.dtype} are multiples of {ROWS}, 8 and {form.mnk[2]}, not {sizes}")
    if set(a.storage.words) & set(d.storage.words) and set(a.words()) & set(d.words()):
        raise InputError("d shares registers with a, which the wgmma still needs")
    return form


def _descriptors(role: str, tile: Buffer, extents: list[int]) -> tuple[int, dict[Any, ir.Operand], bool]:
    """The first of these extents that has descriptors, one for each of its boxes, and whether they transpose."""
    builder, reasons = current(), []
    region = region_of(tile, "warpgroup", for_hardware=True)
    for extent in extents:
        try:
            attempt, descriptors, trans = dispatch.write_descriptors(builder, region, extent, builder.shape)
        except dispatch.Declined as reason:
            reasons.append(reason)
        else:
            builder.record(attempt)
            return extent, descriptors, trans
    raise UnsupportedError(f"wgmma cannot take {role} from {tile.name}, in the layout {tile.layout}: {reasons[0]}")


def wgmma(d: Buffer, a: Buffer, b: Buffer, accumulate: Any = True) -> None:
    """Start d += a × b by the whole warpgroup, as one group for wgmma_wait. Without `accumulate`, d = a × b.

    b is in shared memory, and a there or in registers. Their descriptors follow from their layouts, and are proved.
    """
    _require_warpgroup("wgmma")
    builder, form = current(), _checked_form(d, a, b)
    (rows, columns), depth = d.shape, DEPTH_BYTES // a.dtype.size
    widths = [parse_shape(shape)[1] for shape in reversed(wgmma_shapes(a.dtype.element, False))]
    n, rights, trans_b = _descriptors("b", b.T, [width for width in widths if columns % width == 0])
    if a.space == "shared":
        _, lefts, trans_a = _descriptors("a", a, [ROWS])
        transposes = [trans_a, trans_b]
    else:
        boxes = product(range(rows // ROWS), range(a.shape[1] // depth))
        piece, transposes = across_warpgroup(form.a), [trans_b]
        lefts = {(i * ROWS, j * depth): ir.Vector(tuple(words_for([a], piece, "a", (i, j)))) for i, j in boxes}
    piece = across_warpgroup(wgmma_accumulator(n, d.dtype.element))
    boxes = product(range(rows // ROWS), range(columns // n))
    totals = {(i * ROWS, j * n): ir.Vector(tuple(words_for([d], piece, "d", (i, j)))) for i, j in boxes}
    keep = cast(accumulate, bool_)
    require_agreement(keep, "accumulate", "warpgroup", "and wgmma has one for all")
    keeps = keep.register, cast(True, bool_).register
    options = [1, 1] * a.dtype.is_float + transposes * (a.dtype.size == 2)
    types = ".".join(str(operand.dtype.element) for operand in (d, a, b))
    spelling = f"wgmma.mma_async.sync.aligned.m{ROWS}n{n}k{depth}.{types}"
    builder.emit("wgmma.fence.sync.aligned")
    for k, ((top, left), total) in product(range(0, a.shape[1], depth), totals.items()):
        immediates = (ir.Immediate(int(option)) for option in options)
        builder.emit(spelling, total, lefts[top, k], rights[left, k], keeps[k > 0], *immediates)
    builder.emit("wgmma.commit_group.sync.aligned")


def wgmma_wait(pending: int = 0) -> None:
    """Wait until at most `pending` of the warpgroup's calls of wgmma, the newest, are unfinished."""
    _require_warpgroup("wgmma_wait")
    current().emit("wgmma.wait_group.sync.aligned", pending_groups("wgmma_wait", pending))


def setmaxnreg(count: int) -> None:
    """Give each thread of the warpgroup this many registers. Taking more waits until others give theirs up."""
    _require_warpgroup("setmaxnreg")
    builder, count = current(), known(count)
    if not isinstance(count, int) or count not in range(_FEWEST, _MOST + 1, _STEP):
        raise InputError(f"a thread has a constant multiple of {_STEP} registers, {_FEWEST} to {_MOST}, not {count!r}")
    earlier = [block for block, _, _ in builder.register_counts if block.placed]
    if builder.block.loops or any((block.active & builder.block.active).any() for block in earlier):
        raise InputError("a warpgroup calls setmaxnreg once, outside loops, in a branch on its id")
    if not builder.register_counts:
        builder.finishers.append(_check_pool)
    builder.register_counts.append((builder.block, count, builder.location))
    action = "inc" if count > _registers_at_start() else "dec"
    builder.emit(f"setmaxnreg.{action}.sync.aligned.u32", ir.Immediate(count))


def _registers_at_start() -> int:
    return min(REGISTERS_PER_MULTIPROCESSOR // current().threads, _MOST - 1) // _STEP * _STEP


def _check_pool() -> None:
    """A card would wait for ever for registers that no warpgroup gives up."""
    builder, start = current(), _registers_at_start()
    counts = np.full(builder.threads, start)
    for block, count, location in builder.register_counts:
        if block.placed:
            counts[block.active], builder.location = count, location
            builder.directives["maxnreg"] = (start,)
    if counts.sum() > start * builder.threads:
        each = counts[:: scope_threads("warpgroup", builder.threads)].tolist()
        raise InputError(
            f"the warpgroups would have {each} registers for each thread, which is more than the {start} that each "
            "starts with; the kernel would hang"
        )
