"""What a copy by the copy engine needs beside its two views: its mbarrier, its multicast and its tensor map."""

from __future__ import annotations

from typing import Any

from lanewise.lang import dispatch
from lanewise.lang.buffers import Buffer
from lanewise.lang.codegen.builder import current
from lanewise.lang.dispatch.bulk import MAP, MBARRIER, RANKS
from lanewise.lang.tensor_maps import MapParameter, NoMap
from lanewise.lang.values.casts import as_scalar, cast
from lanewise.lang.values.dtypes import u32
from lanewise.ptx import ir
from lanewise.specs.errors import InputError, InputTypeError

from .mbarriers import Mbarrier


def checked(destination: Buffer, source: Buffer, mbarrier: Mbarrier | None, multicast: Any) -> dispatch.Bulk:
    if not isinstance(mbarrier, Mbarrier | None):
        raise InputTypeError(f"mbarrier= takes what lw.mbarrier gives, not {mbarrier!r}")
    if (mbarrier is None) == destination.space.startswith("shared"):
        raise InputError("a bulk copy takes mbarrier= if it is to shared memory, and only then")
    if mbarrier is not None and mbarrier.cells.space != destination.space:
        raise InputError(
            "a copy counts on an mbarrier of the CTA that gets the data; take .remote of both or of neither"
        )
    if multicast is not None:
        ranks, most = as_scalar(multicast), (1 << current().cluster_size) - 1
        if (source.space, destination.space) != ("global", "shared"):
            raise InputError("a multicast goes from global memory to a buffer that is not .remote")
        if not ranks.dtype.is_integer or (ranks.is_constant and not 1 <= ranks.constant <= most):
            raise InputError(f"multicast has a bit for each CTA of the cluster: 1 to {most}, not {multicast!r}")
    try:
        _map_of(destination, source)
    except NoMap as reason:
        return dispatch.Bulk(multicast is not None, str(reason))
    return dispatch.Bulk(multicast is not None)


def _map_of(destination: Buffer, source: Buffer) -> MapParameter:
    if "global" not in (destination.space, source.space):
        raise NoMap("neither end is in global memory")
    is_written = destination.space == "global"
    return MapParameter.of(destination if is_written else source, is_written)


def issue(
    request: dispatch.Request,
    destination: Buffer,
    source: Buffer,
    mbarrier: Mbarrier | None,
    multicast: Any,
    guard: ir.Register | None,
) -> dispatch.Attempt:
    builder = current()

    def operands(attempt: dispatch.Attempt) -> dict[ir.Operand, ir.Operand]:
        found: dict[ir.Operand, ir.Operand] = {}
        if attempt.result and attempt.result.tensor_map:
            found[MAP] = _map_of(destination, source).register(attempt.result.tensor_map)
        if mbarrier is not None:
            found[MBARRIER] = mbarrier.address.register
        if multicast is not None:
            found[RANKS] = builder.pure("cvt.u16.u32", RANKS.type, cast(multicast, u32).register)
        return found

    attempt = dispatch.copy(builder, request, operands, guard)
    if mbarrier is None:
        builder.emit("cp.async.bulk.commit_group", guard=guard)
    builder.record(attempt)
    return attempt
