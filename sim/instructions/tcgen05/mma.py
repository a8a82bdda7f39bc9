"""tcgen05.mma: one thread's asynchronous matrix product, which accumulates in tensor memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.engine.spaces import Pointer
from lanewise.sim.isa.effects import Effects
from lanewise.sim.isa.table import Illegal, Meaning, Op, derives, effect
from lanewise.sim.numerics.tensor.narrow import narrow_product
from lanewise.sim.numerics.tensor.products import float_product, integer_product
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.arithmetic import arithmetic, narrow_arithmetic
from lanewise.specs.evidence import Evidence
from lanewise.specs.layouts.swizzle import CHUNK_BYTES
from lanewise.specs.tensor_memory import BAND, LANE_SHIFT, LANES, QUARTERS, REQUIRES, Pattern

from .descriptors import ROW_BYTES, Factor, MmaDescriptor, chunk_addresses, mma_descriptor, unpacked
from .issue import GROUPS, Issue, ctas_of, described, issues, not_modelled, queued_cells

MOST_HALVINGS = 15
# By kind, how many scales a row has under each modifier.
_SCALES: dict[str, dict[str | None, int]] = {
    "kind::mxf8f6f4": {None: 1, "scale_vec::1X": 1, "block32": 1},
    "kind::mxf4": {None: 2, "scale_vec::2X": 2, "block32": 2},
    "kind::mxf4nvf4": {"scale_vec::2X": 2, "block32": 2, "scale_vec::4X": 4, "block16": 4},
}


@derives("scales", "mask_words", "never")
def _legal(op: Op) -> None:
    op.mask_words, op.scales = ctas_of(op) * QUARTERS, 0
    if op.kind in _SCALES:
        if op.blocks not in _SCALES[op.kind]:
            raise Illegal(f".{op.kind} takes .{' or .'.join(filter(None, _SCALES[op.kind]))}")
        op.scales = _SCALES[op.kind][op.blocks]


def _effects(op: Op, a_in_cells: bool) -> Effects:
    scales = [queued_cells(role, "read") for role in ("scale_a", "scale_b") if op.scales]
    factors = queued_cells("a", "read") if a_in_cells else described("a", op), described("b", op)
    return Effects((queued_cells("d", "write"), queued_cells("d", "read"), *factors, *scales))


def _requires(op: Op) -> str:
    return "sm_100a" if op.kind == "kind::i8" or (op.blocks or "").startswith("scale_vec") else REQUIRES


def _forms(meaning: Meaning) -> Meaning:
    """Every kind, with A in either memory, and with and without each operand that may be left out."""
    blocks = " ".join(dict.fromkeys(word for words in _SCALES.values() for word in words if word))
    families: list[tuple[str, str, str, dict[str, Any]]] = [
        (".block_scale{.blocks}", "?never", "?never", {"kind": " ".join(_SCALES), "blocks": blocks})
    ]
    for masks in ("?never", ""):
        families.append(("", masks, "?never", {"kind": "kind::f16 kind::tf32 kind::f8f6f4 kind::i8"}))
        # No source says how a scaled D is rounded where it becomes subnormal.
        families.append(("", masks, "", {"kind": "kind::f16 kind::tf32", "evidence": Evidence.INFERRED}))
    for extra, masks, halvings, choices in families:
        for a in ("a:b64", "[a]"):
            effect(
                f"tcgen05.mma.cta_group.kind{extra}{{.collector}}",
                f"[d], {a}, b:b64, shape:b32, masks:b32*mask_words{masks}, [scale_a]?scales, [scale_b]?scales, "
                f"keep:pred, #halvings{halvings}",
                cta_group=GROUPS,
                collector=" ".join(f"collector::a::{use}" for use in ("fill", "use", "lastuse", "discard")),
                legal=_legal,
                requires=_requires,
                effects=lambda op, in_cells=a == "[a]": _effects(op, in_cells),
                **choices,
            )(meaning)
    return meaning


@_forms
def mma(
    lanes: Lanes,
    op: Op,
    d: Pointer,
    a: Array | Pointer,
    b: Array,
    shape: Array,
    masks: list[Array] | None,
    scale_a: Pointer | None,
    scale_b: Pointer | None,
    keep: Array,
    halvings: int | None,
) -> None:
    """A collector only lets the card reuse an A that it may also read again, so here it always does that."""
    rest = [scale_a, scale_b] if scale_a and scale_b else masks or []
    for issue, (at_d, at_a, at_b, descriptor, keeps, *more) in issues(lanes, op, d, a, b, shape, keep, *rest):
        issue.fault(not 0 <= (halvings or 0) <= MOST_HALVINGS, f"scale-input-d must be from 0 to {MOST_HALVINGS}")
        try:
            what = mma_descriptor(descriptor, op)
        except Illegal as illegal:
            issue.fault(True, f"the instruction descriptor {descriptor:#x} {illegal}")
        path = what.path
        cells = issue.cells("d", at_d, path.d, (0, BAND) if path.m < LANES else (0,))
        if isinstance(a, Pointer):
            left = _from_cells(issue, what, at_a, at_d)
        else:
            left = _from_shared(issue, "a", at_a, what.a, path.rows)
        right = _from_shared(issue, "b", at_b, what.b, path.n // path.ctas)
        left, right = (x.view(f"u{x.shape[-1]}")[..., 0] for x in what.matrices(left, right, len(cells.starts)))
        old = issue.read(cells) if keeps else np.zeros(cells.indices.shape, np.uint32)
        c = old.reshape(len(left), path.rows, -1).astype(what.d.raw, copy=False)
        if halvings:
            c = np.ldexp(c.view(f"f{c.itemsize}"), -halvings).view(c.dtype)
        left, right = _signed(left, what.a), _signed(right, what.b)
        new = _scaled(issue, op, what, left, right, c, *more) if op.scales else _product(op, what, left, right, c)
        new = new.reshape(old.shape)
        if masks and any(more):
            new = np.where(_disabled(more, path.d, at_d, len(old)), issue.read(cells), new)
        issue.write(cells, new)


def _from_shared(issue: Issue, role: str, descriptor: int, factor: Factor, rows: int) -> Array:
    if factor.is_transposed:
        size = factor.size
        addresses = chunk_addresses(issue, descriptor, ROW_BYTES // size, rows * size // CHUNK_BYTES, size)
    else:
        addresses = chunk_addresses(issue, descriptor, rows, ROW_BYTES // CHUNK_BYTES)
    data = issue.chunks(role, addresses)
    if factor.type.bits < 8:  # unless they are packed, 16 elements are padded to 16 bytes
        return unpacked(data, factor.type.bits, CHUNK_BYTES * (1 + factor.is_packed))
    return data


def _from_cells(issue: Issue, what: MmaDescriptor, address: int, d: int) -> Array:
    issue.fault(what.a.is_transposed, "A cannot be transposed when it is in tensor memory")
    if what.a.type.bits == 4 and not what.a.is_packed:
        not_modelled(issue.lanes, "an A of e2m1 that has a byte of tensor memory for each element")
    data = issue.read(issue.cells("a", address, what.path.a, (d >> LANE_SHIFT,))).view(np.uint8)
    return unpacked(data, 4, 2 * ROW_BYTES) if what.a.is_packed else data


def _signed(bits: Array, factor: Factor) -> Array:
    return bits ^ bits.dtype.type(1 << factor.type.bits - 1) if factor.is_negated else bits


def _product(op: Op, what: MmaDescriptor, a: Array, b: Array, c: Array) -> Array:
    types = what.a.type, what.b.type
    if what.d.kind != "float":
        return integer_product(a, b, c, types, what.saturates)
    if types[0].bits <= 8:
        return narrow_product(a, b, c, narrow_arithmetic(op.arch, *types, what.d))
    return float_product(a, b, c, arithmetic(op.arch, "mma", *types, what.d))


def _scaled(issue: Issue, op: Op, what: MmaDescriptor, a: Array, b: Array, c: Array, at_a: int, at_b: int) -> Array:
    """Each quarter of tensor memory uses its own copy of the scales."""
    path, count = what.path, len(a) * what.path.rows // WARP_SIZE

    def scales(role: str, address: int, pattern: Pattern, factor: Factor) -> Array:
        # CUTLASS takes the scale factor ID from the address's top bits, and leaves them there.
        words = issue.read(issue.cells(role, address & (1 << 30) - 1, pattern))
        return words.reshape(count, -1, 1).view(np.uint8)[..., factor.scale_byte : factor.scale_byte + op.scales]

    of_a, of_b = scales("scale_a", at_a, path.a_scales, what.a), scales("scale_b", at_b, path.b_scales, what.b)
    rule = narrow_arithmetic(op.arch, what.a.type, what.b.type, what.d, what.scale, what.a.is_packed)
    a, c = (x.reshape(count, WARP_SIZE, -1) for x in (a, c))
    return narrow_product(a, b.repeat(count // len(b), 0), c, rule, of_a, of_b.swapaxes(1, 2))


def _disabled(masks: list[int], pattern: Pattern, address: int, ctas: int) -> Array:
    bits = np.unpackbits(np.array(masks, np.uint32).view(np.uint8), bitorder="little").reshape(-1, LANES)
    return bits[np.arange(ctas) % len(bits)][:, pattern.lanes + (address >> LANE_SHIFT)].astype(bool)
