"""The instruction at which two runs first differ, in the user's terms."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lanewise.backend.compare import contrast, show
from lanewise.sim.engine.faults import Thread
from lanewise.sim.isa.decoded import Decoded
from lanewise.sim.isa.effects import Depends
from lanewise.specs.types import TYPES

from .instrument import Value
from .traces import Event

_OPERANDS_SHOWN = 12
_EXPLANATIONS = {
    Depends.MEMORY: "no instruction gave different results from the same operands, but memory held different values "
    "here; `lanewise check` finds races and uninitialised reads",
    Depends.SCHEDULE: "no instruction gave different results from the same operands, but this result depends on the "
    "order in which threads run",
}


@dataclass(frozen=True)
class FirstDifference:
    """The first instruction whose result differs. Values are raw bits."""

    line: int  # in the PTX
    cta: tuple[int, int, int]
    warp: int
    lane: int
    occurrence: int  # how often this lane had executed the instruction before
    operands: dict[str, int]  # its source registers, on the first side
    register: str
    values: tuple[int, int]  # of that register afterwards, on each side
    is_origin: bool  # the operands were the same; otherwise the value came from memory or the schedule
    text: str

    def __str__(self) -> str:
        return self.text


def first_difference_at(event: Event, place: str, thread: Thread, names: tuple[str, str]) -> FirstDifference:
    site, (ours, theirs) = event.site, event.records
    decoded = site.decoded
    result = next(value for value in site.results if _bits(value, ours) != _bits(value, theirs))
    a, b = _typed(decoded, result, ours), _typed(decoded, result, theirs)
    element = next(i for i in range(len(a)) if a[i].tobytes() != b[i].tobytes())
    register = result.register.name + (f"[{element}]" if len(a) > 1 else "")
    again = f", on execution {event.occurrence + 1}" if event.occurrence else ""
    lines = [
        f"the first {'instruction that differs' if event.is_origin else 'different value'} is at {place}",
        f"  in {thread}{again}",
        f"  {register}: {names[0]} {contrast(a[element], b[element], names[1])}",
    ]
    # Of a wgmma's accumulators, only the one that differs took part.
    sources = [value for value in site.sources if value.operand or value.register == result.register]
    if event.is_origin:
        lines += (_operand(decoded, value, ours) for value in sources[:_OPERANDS_SHOWN])
        if len(sources) > _OPERANDS_SHOWN:
            lines.append(f"  and {len(sources) - _OPERANDS_SHOWN} more operands")
    if site.depends is Depends.WARP and site.decoded.effects.accesses:
        lines.append(
            "  its operands in registers were the same on both sides; those in shared memory were not compared"
        )
    elif site.depends is Depends.WARP:
        lines.append("  every lane of the warp had the same operands on both sides")
    elif site.depends in _EXPLANATIONS:
        lines.append(f"  {_EXPLANATIONS[site.depends]}")
    return FirstDifference(
        site.instruction.line,
        thread.cta,
        thread.warp,
        thread.lane,
        event.occurrence,
        {value.register.name: _bits(value, ours) for value in sources},
        result.register.name,
        (_bits(result, ours), _bits(result, theirs)),
        event.is_origin,
        "\n".join(lines),
    )


def _bits(value: Value, record: np.ndarray) -> int:
    return int.from_bytes(record[value.words].tobytes(), "little")


def _operand(decoded: Decoded, value: Value, record: np.ndarray) -> str:
    return f"  operand {value.register.name} = {', '.join(map(show, _typed(decoded, value, record)))}"


def _typed(decoded: Decoded, value: Value, record: np.ndarray) -> np.ndarray:
    """The elements in a register, of the type that the instruction takes them for."""
    register = value.register.type
    data = record[value.words].view(np.uint8)[: max(register.size, 1)]
    written = [TYPES[word].element for word in decoded.op.modifiers if word in TYPES]
    kind = written[min(value.operand, len(written) - 1)] if written else register
    if register.kind != "pred" and kind.kind != "pred" and kind.dtype is not None and kind.size <= data.size:
        is_packed = data.size <= 4 and (
            kind.kind == "float" or decoded.effects.multiplies or decoded.op.fragment is not None
        )
        if kind.size == data.size or is_packed:
            return data.view(kind.dtype)
    return data.view(f"u{min(data.size, 8)}")
