"""Finds the forms that a spelling belongs to, or says why there are none."""

from __future__ import annotations

from functools import lru_cache

from lanewise.specs.architectures import Architecture
from lanewise.specs.errors import UnsupportedError

from .declarations import validate
from .effects import Effects
from .refused import reason_refused
from .table import Form, Illegal, Op, forms


class MissingFeature(UnsupportedError):
    """The card has no such instruction, so it would not load the kernel at all."""


@lru_cache(maxsize=1 << 14)
def matches(opcode: str, modifiers: tuple[str, ...], arch: Architecture) -> list[tuple[Form, Op, Effects]]:
    spelling = ".".join((opcode, *modifiers))
    candidates = forms().get(opcode, [])
    found, reasons, gates = [], [], []
    for form in candidates:
        try:
            op = form.match(modifiers, arch)
        except Illegal as illegal:
            reasons.append(f"{spelling} is not legal: {illegal}")
            continue
        if op is None:
            continue
        if target := form.missing_target(op):
            gated = form.requires == target or callable(form.requires) or not modifiers
            name = opcode if gated and all(other.requires for other in candidates) else spelling
            gates.append(f"{name} requires {target}, and the architecture is {arch}")
        else:
            effects = form.effects_of(op)
            validate(form, effects)
            found.append((form, op, effects))
    if found:
        return found
    if gates:
        raise MissingFeature(gates[-1])
    if reason := reason_refused(opcode, modifiers):
        reasons.append(f"{spelling} is not modelled: {reason}")
    if not candidates:
        reasons.append(f"{opcode} is not an instruction that lanewise knows")
    for word in modifiers:
        if not any(word in form.words for form in candidates):
            reasons.append(f"the modifier .{word} of {opcode} is not modelled")
    raise UnsupportedError(reasons[0] if reasons else f"{spelling} is not a form of {opcode} that is modelled")
