"""`copy`: describes two views to dispatch, which chooses the instructions and proves them."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.lang import dispatch
from lanewise.lang.buffers import Buffer
from lanewise.lang.codegen.builder import current
from lanewise.lang.layouts import span
from lanewise.lang.scopes import scope_threads
from lanewise.lang.storage import guard_of, realigned
from lanewise.lang.tensor_maps import as_strided
from lanewise.lang.values.dtypes import bool_
from lanewise.lang.values.integers import facts_here
from lanewise.lang.values.scalar import Scalar, known
from lanewise.ptx import ir
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.layouts.foreign.tma import BOX_ALIGNMENT
from lanewise.specs.layouts.layout import AXES
from lanewise.specs.layouts.swizzle import MODES, Swizzle
from lanewise.specs.types import TYPES
from lanewise.verify.copies.claim import CopyEnd

from . import bulk_copies
from .agreement import require_agreement
from .mbarriers import Mbarrier
from .overlap import require_apart

_SCOPES = {"tid": "cta", "warpid": "cta", "tid_in_wg": "warpgroup", "wid_in_wg": "warpgroup", "laneid": "warp"}
_MAX_ALIGNMENT = 128
_WIDEST_PERIOD = Swizzle.mode(MODES[-1]).period


def copy(
    destination: Buffer,
    source: Buffer,
    scope: str | None = None,
    variant: str | None = None,
    trans: bool | None = None,
    asynchronous: bool = False,
    *,
    bulk: bool = False,
    mbarrier: Mbarrier | None = None,
    multicast: Any = None,
) -> dispatch.Attempt:
    """Copy between two views of one shape, with the best instructions that can be proved right.

    Every thread of `scope` takes part. By default that is the scope that a register layout names, or the CTA for a
    copy from memory to memory. An `asynchronous` copy is complete after cp_async_commit and cp_async_wait.

    With `mbarrier` or `bulk`, each thread that gets here hands the whole copy to the copy engine. A copy to shared
    memory counts its bytes on `mbarrier`, in each CTA whose bit is set in `multicast`. A `bulk` one to global memory is
    complete after bulk_wait.
    """
    request = _request(destination, source, scope, variant, trans, asynchronous, bulk, mbarrier, multicast)
    if request.bulk:
        return bulk_copies.issue(request, destination, source, mbarrier, multicast, None)
    attempt = dispatch.copy(current(), request)
    current().record(attempt)
    return attempt


def explain_copy(
    destination: Buffer,
    source: Buffer,
    scope: str | None = None,
    variant: str | None = None,
    trans: bool | None = None,
    asynchronous: bool = False,
    *,
    bulk: bool = False,
    mbarrier: Mbarrier | None = None,
    multicast: Any = None,
) -> dispatch.Explanation:
    """Every variant's verdict on this copy, to print while the kernel compiles. It copies nothing."""
    return dispatch.explain(
        _request(destination, source, scope, variant, trans, asynchronous, bulk, mbarrier, multicast)
    )


def tma_where(
    condition: Scalar | None, destination: Buffer, source: Buffer, mbarrier: Mbarrier | None = None
) -> dispatch.Attempt:
    """A TMA copy by the threads in which `condition` holds, in straight-line code."""
    request = _request(destination, source, None, "tma", None, False, True, mbarrier, None)
    return bulk_copies.issue(request, destination, source, mbarrier, None, guard_of(condition))


def _request(
    destination: Buffer,
    source: Buffer,
    scope: str | None,
    variant: str | None,
    trans: bool | None,
    asynchronous: bool,
    bulk: bool,
    mbarrier: Mbarrier | None,
    multicast: Any,
) -> dispatch.Request:
    builder, views = current(), (destination, source)
    for view in views:
        if not isinstance(view, Buffer):
            raise InputTypeError(f"copy takes two buffers or slices, not {view!r}; to move one element, assign it")
        if not view.is_static:
            raise InputTypeError(f"copy needs static extents, and {view} has others; slice it as [i : i + 16]")
    require_apart(destination, source)
    engine = None
    if bulk or mbarrier is not None or multicast is not None:
        if scope not in (None, "thread") or trans is not None:
            raise InputError(
                "one thread starts a bulk copy, so it takes no scope or trans; put it under `if lw.elect():`"
            )
        scope, engine = "thread", bulk_copies.checked(destination, source, mbarrier, multicast)
    elif scope is None:
        named = [_SCOPES[axis] for axis in _SCOPES for view in views if axis in view.layout.axes]
        scope = named[0] if named else "thread" if any(view.space == "register" for view in views) else "cta"
    to, origin = (region_of(view, scope, for_hardware=bool(engine)) for view in views)
    active = _active_ranges(scope_threads(scope, builder.threads))
    return dispatch.Request(
        to, origin, scope, builder.arch, builder.shape, active, variant, trans, asynchronous, engine
    )


def region_of(view: Buffer, scope: str, for_hardware: bool = False) -> CopyEnd:
    """A view as dispatch takes it. `for_hardware` is for TMA and wgmma, which swizzle addresses and not offsets."""
    why = "which all have to name the same views; slice out what the whole scope "
    why += "multiplies" if for_hardware else 'copies, or pass scope="thread"'

    def require_shared(value: Scalar, what: str) -> None:
        require_agreement(value, what, scope, why, is_settled=view.storage.uses is not None)

    def described(value: Any) -> Any:
        value = known(value)
        if not isinstance(value, Scalar):
            return value
        name = value.name
        require_shared(value, f"{name or 'an index'}, in {view},")
        low, high, divisor, _ = facts_here(value)
        if low == high:
            return low
        # Dispatch reads the signedness from the register's type.
        return dispatch.RunTime(ir.Register(value.register.name, value.dtype.element), name, divisor, low, high)

    element = TYPES["u8"] if view.dtype is bool_ else view.dtype.element
    base: ir.Operand | None = None
    alignment = 0
    if view.base is not None:
        require_shared(view.base, f"the start of {view}")
        alignment = int(np.gcd(view.base.facts.divisor, _MAX_ALIGNMENT))
        if for_hardware and view.space == "shared":
            period = view.layout.swizzle.period * view.dtype.size if view.layout.swizzle else 0
            alignment = realigned(view.base, min(max(period, BOX_ALIGNMENT), _WIDEST_PERIOD))
        base = ir.Register(view.base.register.name, view.base.dtype.element)
    # TMA's boxes may hang over the edge of an array, so their origins are not taken to keep them inside.
    strided = as_strided(view) if for_hardware and view.space == "global" else None
    bounded = view.is_bounded and not strided
    return CopyEnd(
        view.name,
        view.storage.space,
        element,
        (strided or view.layout).mapped(described),
        tuple(extent if isinstance(extent, int) else 1 for extent in view.whole),
        tuple(map(described, view.origin)),
        view.shape,
        view.dims,
        base,
        alignment,
        span(view.layout) if bounded and view.layout.is_static else None,
        view.storage.words,
        bounded,
        view.steps,
    )


def _active_ranges(threads: int) -> dict[str, tuple[int, int]]:
    """The branches around the copy, as ranges of ids."""
    builder = current()
    active, everyone = builder.block.active, np.arange(builder.threads)
    ranges, passed = {}, np.ones(builder.threads, bool)
    for axis in ("laneid", "wid_in_wg", "tid_in_wg", "warpid", "tid"):
        values = everyone // AXES[axis].threads % (AXES[axis].extent or 1)
        start, stop = int(values[active].min()), int(values[active].max()) + 1
        inside = (start <= values) & (values < stop)
        if (passed & ~inside).any():
            ranges[axis] = start, stop
            passed &= inside
    entered = np.isin(everyone // threads, everyone[active] // threads)
    if (passed & entered & ~active).any():
        raise InputError(
            "the branches around this copy narrow its scope to threads that are no range of ids; move it out"
        )
    return ranges
