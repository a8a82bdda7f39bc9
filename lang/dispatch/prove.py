"""Proves a copy between two layouts with no kernel around it, so strides and offsets can be plain names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lanewise.ptx.ir import Operand, Register, Symbol
from lanewise.specs.architectures import MAX_CTA_THREADS, WARP_SIZE, architecture
from lanewise.specs.errors import InputError
from lanewise.specs.fragments import MATRIX_COUNTS
from lanewise.specs.host import in_default_mode
from lanewise.specs.layouts.expressions import names_in, parse_expression
from lanewise.specs.layouts.layout import Layout
from lanewise.specs.types import TYPES, ElementType
from lanewise.verify.copies.claim import CopyClaim, CopyEnd
from lanewise.verify.layouts.reading import Described, common_shape, element_of, read_one, read_two
from lanewise.verify.proof import Proof, conjunction
from lanewise.verify.terms.assumptions import Assumptions
from lanewise.verify.terms.solver import DEFAULT_TIMEOUT, check_timeout
from lanewise.verify.terms.terms import Value, unknown

from .call import CopyCall, CopyStep
from .canonical import base_address
from .registry import Explanation, Variant, by_steps, candidates, weigh
from .requirements import MAX_ELEMENTS_PER_THREAD, objections

ALIGNMENT = 16
_INT32 = (-(2**31), 2**31 - 1)


@in_default_mode
def prove_copy(
    destination: Described,
    source: Described,
    dtype: object = None,
    *,
    shape: Sequence[int] | None = None,
    size: int | None = None,
    assume: str | Sequence[str] = (),
    variant: str | None = None,
    rows: str | None = None,
    trans: bool | None = None,
    banks: bool = False,
    arch: str = "sm_90",
    timeout: float = DEFAULT_TIMEOUT,
) -> Proof:
    """Dispatch and prove a copy between shared memory and registers, which are the layout that has thread axes.

    `dtype` is by default of the width that a layout's text states, or else f16.
    `size` is the shared buffer's, in elements. `rows` is an expression in `lane`: the offset that each lane gives
    to one ldmatrix or stmatrix, to be proved in place of dispatch's own. `banks` also asks for no bank conflicts.
    """
    check_timeout(timeout)
    ends = (
        read_two(destination, source, None)
        if shape is None
        else (read_one(destination, shape), read_one(source, shape))
    )
    threaded = [end.layout.has_threads for end in ends]
    if sum(threaded) != 1:
        cure = "; put `TV:` before a thread-value layout of CuTe's" * (not any(threaded))
        raise InputError(f"one layout of a copy must have thread axes, such as 4L, and the other none{cure}")
    fragment, memory = (end.layout for end in (ends if threaded[0] else ends[::-1]))
    extents = common_shape(*ends) or ends[threaded[0]].shape
    for end in (fragment, memory):
        read_one(end, extents)
    if size is not None and (not isinstance(size, int) or size < 1):
        raise InputError(f"a buffer's size is a positive number of elements, not {size!r}")
    offset = None if rows is None else parse_expression(rows)
    if fragment.unknowns or "lane" in memory.unknowns:
        raise InputError("only the layout in memory can have unknowns, and none may be called lane")
    names = [name for name in (*memory.unknowns, *names_in(offset)) if name != "lane"]
    assumptions = Assumptions(names, assume, timeout, dict.fromkeys(names, _INT32))
    element, origin, dims = element_of(dtype, *ends), (0,) * len(extents), tuple(range(len(extents)))
    tile = CopyEnd("tile", "shared", element, assumptions.layout(memory), extents, origin, extents, dims)
    tile = replace(tile, base=Symbol("tile"), alignment=ALIGNMENT, capacity=size)
    held = CopyEnd("fragment", "register", element, fragment, extents, origin, extents, dims)
    held = replace(held, registers=_registers(fragment, element))
    scope, threads = _scope(fragment)
    inputs: list[tuple[Operand, Value]] = [(Symbol("tile"), base_address("&tile", tile))]
    inputs += [(Register(f"%input{i}", TYPES["s32"]), value) for i, value in enumerate(assumptions.values.values())]
    stated = (*assumptions.statements, f"the tile starts at a multiple of {ALIGNMENT} bytes")
    stated += () if size else ("every offset lies inside the buffer, since no size is given",)
    regions = (held, tile) if threaded[0] else (tile, held)
    claim = CopyClaim(*regions, (True,) * threads, (threads, 1, 1), tuple(inputs), assumptions.condition)
    call = CopyCall(claim, scope, architecture(arch), trans=trans)
    # A limit of dispatch is no counterexample.
    if limits := [reason for name, reason in objections(call) if name in ("size", "whole bytes")]:
        raise InputError(limits[0])
    if rows is not None and (element.bits != 16 or held.slots // 2 not in MATRIX_COUNTS):
        raise InputError("rows are those of one ldmatrix or stmatrix, which moves 2, 4 or 8 slots of 16 bits")
    if rows is None:
        variants = candidates(call, variant)
    elif variant is None:
        assumptions.values["lane"] = unknown("thread", 0, threads - 1) % WARP_SIZE
        variants = (_given_rows(assumptions.term(offset)),)
    else:
        raise InputError("give a variant or rows, not both")
    explanation = weigh(call, variants, every=False, timeout=timeout)
    proof = conjunction(f"copy to {ends[0].layout} from {ends[1].layout}", proofs_of(explanation, banks), stated)
    return replace(proof, notes=tuple(note for end in ends for note in end.notes))


def proofs_of(explanation: Explanation, banks: bool = False) -> list[Proof]:
    """What dispatch found, as verdicts. If no variant is proved, the copy is refuted unless one stayed unknown."""
    if chosen := explanation.chosen:
        passed_over = [
            f"passed over {a.variant}: {a.reasons[0]}"
            for a in explanation.attempts
            if a.verdict in ("refuted", "unknown")
        ]
        return [
            replace(chosen.proof, notes=(f"uses {chosen.summary}", *passed_over)),
            *([chosen.conflicts()] if banks else []),
        ]
    tried = [attempt.proof for attempt in explanation.attempts if attempt.result]
    decisive = next((proof for proof in tried if proof.verdict == "unknown"), tried[0] if tried else None)
    if decisive is not None and len(explanation.attempts) == 1:
        return [decisive]
    detail = "\n".join([*explanation.objections, *map(str, explanation.attempts)])
    verdict = Proof("", "refuted") if decisive is None else decisive
    return [replace(verdict, claim="some variant can do this copy", detail=detail)]


def _registers(fragment: Layout, element: ElementType) -> tuple[Register, ...]:
    if fragment.span("m") > MAX_ELEMENTS_PER_THREAD:
        raise InputError(f"a thread holds at most {MAX_ELEMENTS_PER_THREAD} slots, and {fragment} has more")
    return tuple(Register(f"%slot{i}", TYPES["b32"]) for i in range(-(-fragment.span("m") * element.bits // 32)))


def _scope(fragment: Layout) -> tuple[str, int]:
    if {"warpid", "tid"} & set(fragment.axes):
        last = Layout.thread_of({axis: fragment.span(axis) - 1 for axis in fragment.axes} | {"m": 0})
        return "cta", min(max(last // WARP_SIZE + 1, 1) * WARP_SIZE, MAX_CTA_THREADS)
    return ("warp", WARP_SIZE) if set(fragment.axes) <= {"m", "laneid"} else ("warpgroup", 4 * WARP_SIZE)


def _given_rows(offset: Value) -> Variant:
    def lower(call: CopyCall) -> list[CopyStep]:
        make = call.ldmatrix if call.memory is call.source else call.stmatrix
        step = make(np.zeros(call.threads, dtype=int), range(call.fragment.slots), bool(call.trans))
        return [replace(step, offset=offset)]

    return Variant("the given rows", 0, {}, by_steps(lower), frozenset(), frozenset())
