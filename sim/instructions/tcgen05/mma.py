"""tcgen05.mma: one thread's asynchronous matrix product, which accumulates in tensor memory."""

from __future__ import annotations

from typing import Any

from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.isa.effects import Effects
from lanewise.sim.isa.table import Illegal, Meaning, Op, derives, effect
from lanewise.specs.evidence import Evidence
from lanewise.specs.tensor_memory import QUARTERS, REQUIRES

from .issue import GROUPS, ctas_of, described, queued_cells
from .multiplication import IssuedMma, multiplications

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
def mma(lanes: Lanes, op: Op, *operands: Any) -> None:
    for one in multiplications(lanes, op, *operands):
        _collect(one, (op.collector or "discard").rpartition(":")[2])
        if one.what.d.bits == 16:
            lanes.machine.inferred["the unused half of each cell of an f16 D"] = None
        one.issue.write(one.d, one.result())


def _collect(one: IssuedMma, use: str) -> None:
    """The card may take A from the collector or read it again, so the two must be the same."""
    lanes = one.issue.lanes
    held, owners = lanes.batch.tensor.collectors, (lanes.ctas & -one.issue.members).tolist()
    if use == "discard" and not held:
        return
    data = [None] * len(owners) if use == "discard" else one.factors()[0].reshape(len(owners), -1)
    for cta, owner, a in zip(lanes.ctas, owners, data, strict=True):
        earlier, given = held.pop(owner, None), None if a is None else (one.places["a"], a.tobytes())
        if use in ("use", "lastuse") and earlier != given:
            why = "was filled with another A, or A has changed since" if earlier else "no earlier mma has left filled"
            lanes.fault(Kind.INVALID_OPERAND, lanes.ctas[:, None, None] == cta, f"uses the collector, which {why}")
        if given and use != "lastuse":
            held[owner] = given
