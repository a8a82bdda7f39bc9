"""atom and red. Lanes take their turns in order of CTA, warp and lane."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy import ndarray as Array

from lanewise.ptx.ir import Immediate
from lanewise.sim.engine import atomics
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.memory import ABSENT, Span, gather, scatter
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.isa.effects import Effects, ordered
from lanewise.sim.isa.lowering import lowers
from lanewise.sim.isa.table import Illegal, Op, derives, effect
from lanewise.sim.llvm.values import Untranslatable, Value
from lanewise.sim.native.lanes import NativeLanes, NativePointer
from lanewise.sim.program.steps import Step
from lanewise.specs.evidence import Evidence
from lanewise.specs.types import ElementType

from .evidence import isa_defined, machine_specific
from .load_store import GATES, HINT, SCOPES, SHARED, vector_access, vector_count

HALVES = "f16 f16x2 bf16 bf16x2"
TYPES_OF = {
    "add": f"u32 s32 u64 f32 f64 {HALVES}",
    **dict.fromkeys(("min", "max"), f"u32 s32 u64 s64 {HALVES}"),
    **dict.fromkeys(("and", "or", "xor"), "b32 b64"),
    **dict.fromkeys(("inc", "dec"), "u32"),
    "exch": "b32 b64 b128",
    "cas": "b16 b32 b64 b128",
}
REDUCTIONS = "add min max and or xor inc dec"
ALL_TYPES = f"b16 b32 b64 b128 u32 s32 u64 s64 f32 f64 {HALVES}"
_UPDATES: dict[str, Literal["exchange", "compare", "count"]] = {
    "exch": "exchange",
    "cas": "compare",
    "add": "count",
    "inc": "count",
    "dec": "count",
}


def check_operation(op: Op) -> None:
    if op.type.name not in TYPES_OF[op.operation].split():
        raise Illegal(f".{op.operation} takes {TYPES_OF[op.operation]}")


def commutes(op: Op) -> bool:
    """A copy through a tensor map has no type of its own, and may be of floats."""
    is_exact = op.type is not None and op.type.kind != "float"
    return op.operation in ("min", "max", "and", "or", "xor") or (op.operation == "add" and is_exact)


@derives("compares")
def _legal(op: Op) -> None:
    check_operation(op)
    vector_count(op)
    op.compares = op.operation == "cas"
    if op.noftz != (op.type.name in HALVES.split()):
        raise Illegal(".noftz goes with the 16-bit floats, and they need it")
    if op.vector and (op.type.name not in ("f32", *HALVES.split()) or op.space not in (None, "global")):
        raise Illegal("vectors are of f16, bf16 or f32, in global memory")
    if op.noftz and op.operation != "add" and not op.vector:
        raise Illegal(f".{op.operation} of floats needs a vector")


def _evidence(op: Op) -> Evidence:
    return machine_specific(op) if op.type.kind == "float" else isa_defined(op)


def _effects(op: Op) -> Effects:
    access = replace(vector_access(op, "update"), confined="global" if op.vector else None)
    effects = ordered(op.order, op.scope, access, default="relaxed")
    return replace(effects, update=_UPDATES.get(op.operation), commutes=commutes(op), polls=True)


def _unit(step: Step, space: str, is_bulk: bool = False) -> atomics.Unit:
    if space == "shared":
        return "shared, constant" if isinstance(step.operands.get("b"), Immediate) else "shared"
    return "bulk" if is_bulk else "global"


def apply(
    lanes: Lanes,
    operation: str,
    element: ElementType,
    a: Pointer | Array,
    b: Sequence[Array],
    c: Array | None = None,
    ftz: bool = False,
    **how: Any,
) -> list[Array]:
    """Updates consecutive elements, and returns what they held. With `ftz`, a bulk reduction flushes as atom does."""
    shape = np.broadcast_shapes(b[0].shape, (*lanes.shape[:2], 1)) if how.get("per_warp") else lanes.shape
    found = [np.zeros(shape, element.carrier) for _ in b]
    for span in lanes.reach(a, element.size * len(b), "update", **how):
        region = span.region
        lanes.fault(Kind.INVALID_OPERAND, region.space == "local", "an atomic cannot be in local memory")
        offsets = np.full(shape, span.offsets).reshape(-1)
        here = offsets != ABSENT
        unit = _unit(lanes.step, region.space, bool(how.get("per_warp")) and not ftz)
        if element.count == 2 and region.space == "shared":
            here = here & ~_add_remote_pairs(lanes, span, b[0], found[0])
        for i, value in enumerate(b):
            flat = [np.full(shape, v).reshape(-1) for v in (value, value if c is None else c)]
            places = np.where(here, offsets + i * element.size, ABSENT)
            old, changed = atomics.update(region.for_writing(), places, operation, element, flat[0], flat[1], unit)
            found[i].reshape(-1)[here] = old[here]
            if changed:
                lanes.machine.changed()
    return found


def _add_remote_pairs(lanes: Lanes, span: Span, b: Array, found: Array) -> Array:
    """For f16x2 and bf16x2 in another CTA's shared memory, ptxas 13.0 emits a load, an integer add and a store.

    Does that for such lanes, and says which they are.
    """
    owners = span.offsets // lanes.batch.shared_stride
    is_remote = np.broadcast_to((span.offsets != ABSENT) & (owners != lanes.ctas[:, None, None]), found.shape)
    if is_remote.any():
        places, old = np.where(is_remote, span.offsets, ABSENT).reshape(-1), np.empty((1, found.size), np.uint32)
        gather(span.region.bytes, places, old)
        np.copyto(found, old.reshape(found.shape), where=is_remote)
        if scatter(span.region.for_writing(), places, old + np.broadcast_to(b, found.shape).reshape(-1)):
            lanes.machine.changed()
        if lanes.observer:
            text = "in another CTA's shared memory, ptxas adds a pair of halves as one integer, and not atomically"
            lanes.observer.advise(lanes, "miscompiled", f"{text}: add each half alone")
    return is_remote.reshape(-1)


_CHOICES: dict[str, Any] = {
    "scope": SCOPES,
    "space": f"global {SHARED}",
    "hint": HINT,
    "vector": "v2 v4 v8",
    "type": ALL_TYPES,
    "legal": _legal,
    "effects": _effects,
    "requires": GATES | dict.fromkeys(("bf16", "bf16x2", "b128", "v2", "v4", "v8"), "sm_90"),
}


@effect(
    "atom{.order}{.scope}{.space}.operation{.noftz}{.hint}{.vector}.type",
    "d*count = [a], b*count, c?compares, policy:b64?hint",
    evidence=_evidence,
    order="relaxed acquire release acq_rel",
    operation=" ".join(TYPES_OF),
    **_CHOICES,
)
def atom(lanes: Lanes, op: Op, a: Pointer, b: list[Array], c: Array | None, policy: Array | None) -> list[Array]:
    return apply(lanes, op.operation, op.type, a, b, c)


@effect(
    "red{.order}{.scope}{.space}.operation{.noftz}{.hint}{.vector}.type",
    "[a], b*count, policy:b64?hint",
    evidence=_evidence,
    order="relaxed release",
    operation=REDUCTIONS,
    **_CHOICES,
)
def red(lanes: Lanes, op: Op, a: Pointer, b: list[Array], policy: Array | None) -> None:
    apply(lanes, op.operation, op.type, a, b)


@lowers(atom, red)
def _update(lanes: NativeLanes, op: Op, a: NativePointer, b: list[Any], *others: Any) -> list[Value] | None:
    space = a.space or op.space or "global"
    if op.type.count == 2 and space == "shared::cluster":
        raise Untranslatable("a pair that may be another CTA's")
    change = partial(atomics.combine, op.operation, op.type, unit=_unit(lanes.step, space.partition("::")[0]))
    found = lanes.update(a, change, b, [others[0]] if op.compares else b)
    return found if op.opcode == "atom" else None
