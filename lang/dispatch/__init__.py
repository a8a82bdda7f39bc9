"""Copy dispatch: chooses instructions for a copy between two regions, and emits them only once they are proved."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from lanewise.lang.scopes import scope_threads
from lanewise.ptx.ir import Immediate, Instruction, Operand, Register, Special, Symbol
from lanewise.specs.architectures import Architecture, architecture
from lanewise.specs.errors import InputError
from lanewise.specs.types import ElementType
from lanewise.verify.copies.claim import CopyEnd

from . import matrix, vector  # noqa: F401  (they register their variants)
from .call import CopyCall
from .canonical import Block, Canonical, RunTime, narrowing
from .registry import Attempt, DispatchError, Explanation, candidates, choose, copy_variant, weigh

__all__ = ["Attempt", "DispatchError", "Explanation", "RunTime", "Target", "copy", "copy_variant", "explain"]

Active = Mapping[str, Sequence[int]]  # an axis, and the start and stop of the range that the branches leave of it


class Target(Protocol):
    """The kernel that is being written."""

    def register(self, type: ElementType, /) -> Register: ...

    def append(self, instruction: Instruction, /) -> object: ...

    def hoist(
        self, opcode: str, modifiers: tuple[str, ...], operands: tuple[Operand, ...], type: ElementType, /
    ) -> Register:
        """The result of an instruction on ids and constants, computed once at the kernel's start."""


def copy(
    target: Target,
    destination: CopyEnd,
    source: CopyEnd,
    scope: str,
    arch: str | Architecture,
    block: Block,
    active: Active | None = None,
    variant: str | None = None,
    trans: bool | None = None,
    asynchronous: bool = False,
) -> Attempt:
    """Write the copy into `target`, or raise a DispatchError that gives every variant's reasons."""
    call, actual = _call(destination, source, scope, arch, block, active, trans, asynchronous)
    attempt = choose(call, candidates(call, variant))
    _install(target, attempt.code, actual)
    return attempt


def explain(
    destination: CopyEnd,
    source: CopyEnd,
    scope: str,
    arch: str | Architecture,
    block: Block,
    active: Active | None = None,
    variant: str | None = None,
    trans: bool | None = None,
    asynchronous: bool = False,
) -> Explanation:
    call, _ = _call(destination, source, scope, arch, block, active, trans, asynchronous)
    return weigh(call, candidates(call, variant), every=True)


def _call(
    destination: CopyEnd,
    source: CopyEnd,
    scope: str,
    arch: str | Architecture,
    block: Block,
    active: Active | None,
    trans: bool | None,
    asynchronous: bool,
) -> tuple[CopyCall, dict[Operand, Operand]]:
    threads = scope_threads(scope, math.prod(block))
    if threads > math.prod(block):
        raise InputError(f"a copy at {scope} scope needs {threads} threads, and the CTA has {math.prod(block)}")
    mask, narrowed = narrowing(active or {}, threads, block)
    canonical = Canonical(destination, source, mask, block)
    return CopyCall(canonical.claim, scope, architecture(arch), narrowed, trans, asynchronous), canonical.actual


def _install(target: Target, code: Sequence[Instruction], actual: dict[Operand, Operand]) -> None:
    """Copy proved code into the kernel. Only its names change, and the place of what never varies in a thread."""
    hoisted: set[Operand] = set()

    def renamed(operand: Operand) -> Operand:
        if isinstance(operand, Register) and operand not in actual:
            actual[operand] = target.register(operand.type)
        return actual.get(operand, operand)

    for instruction in code:
        result, *sources = instruction.operands
        fixed = all(isinstance(source, Immediate | Special | Symbol) or source in hoisted for source in sources)
        if fixed and isinstance(result, Register) and result not in actual and instruction.guard is None:
            operands = tuple(map(renamed, sources))
            actual[result] = target.hoist(instruction.opcode, instruction.modifiers, operands, result.type)
            hoisted.add(result)
        else:
            target.append(instruction.mapped(renamed))
