"""ptxas merges abs.f32 and neg.f32 into a selp.f32 that reads them. They then change only the sign of a NaN."""

from __future__ import annotations

from dataclasses import replace

from lanewise.ptx.ir import Function, Immediate, Instruction, Operand, Register

from .definitions import ReachingDefinitions, is_plain

_ON_BITS = {"abs.f32": ("and.b32", Immediate(0x7FFFFFFF)), "neg.f32": ("xor.b32", Immediate(0x80000000))}


def merge_signs(function: Function) -> Function:
    """The function with each such selection reading a twin of its operand, made by logic on the bits."""
    opcodes = {s.opcode for s in function.body or () if isinstance(s, Instruction) and s.modifiers == ("f32",)}
    if "selp" not in opcodes or opcodes.isdisjoint(("abs", "neg")):
        return function
    values = ReachingDefinitions(function)
    changes: dict[int, list[Instruction]] = {}
    twins: dict[int, Register] = {}

    def sign_change(pc: int, operand: Operand) -> int | None:
        """The abs or neg that an operand comes from."""
        source = values.definition(pc, operand)
        if source is None:
            return None
        change = values.code[source]
        if change.spelling not in _ON_BITS or not is_plain(change, 1, 32):
            return None
        return source if isinstance(change.operands[1], Register) and change.operands[0] == operand else None

    def on_bits(pc: int, operand: Operand) -> Operand:
        chain = []  # of changes with no twin yet, each of which reads the next
        source = first = sign_change(pc, operand)
        while source is not None and source not in twins:
            twins[source] = values.fresh(32)
            chain.append(source)
            source = sign_change(source, values.code[source].operands[1])
        for link in reversed(chain):
            change = values.code[link]
            spelling, mask = _ON_BITS[change.spelling]
            read = change.operands[1] if source is None else twins[source]
            changes[link], source = [change.derived(spelling, twins[link], read, mask), change], link
        return operand if first is None else twins[first]

    for pc in values.pcs:
        selection = values.code[pc]
        if selection.spelling == "selp.f32" and len(selection.operands) == 4:
            d, a, b, condition = selection.operands
            changes[pc] = [replace(selection, operands=(d, on_bits(pc, a), on_bits(pc, b), condition))]
    return values.rewritten(changes) if twins else function
