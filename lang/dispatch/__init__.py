"""Copy dispatch: chooses instructions for a copy between two regions, and emits them only once they are proved."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from lanewise.lang.scopes import scope_threads
from lanewise.ptx.ir import Immediate, Instruction, Operand, Register, Special, Symbol
from lanewise.specs.architectures import Architecture, architecture
from lanewise.specs.errors import InputError
from lanewise.specs.layouts.layout import Layout
from lanewise.specs.types import ElementType
from lanewise.verify.copies.claim import CopyEnd
from lanewise.verify.copies.placement import Corner

from . import bulk, matrix, vector  # noqa: F401  (they register their variants)
from .call import Bulk, CopyCall, Declined
from .canonical import Block, Canonical, RunTime, narrowing
from .descriptors import describe_operand
from .registry import Attempt, DispatchError, Explanation, candidates, choose, copy_variant, weigh

__all__ = [
    "Attempt",
    "Bulk",
    "Declined",
    "DispatchError",
    "Explanation",
    "Request",
    "RunTime",
    "Target",
    "copy",
    "copy_variant",
    "explain",
]

Active = Mapping[str, Sequence[int]]  # an axis, and the start and stop of the range that the branches leave of it


class Target(Protocol):
    """The kernel that is being written."""

    def register(self, type: ElementType, /) -> Register: ...

    def append(self, instruction: Instruction, /) -> object: ...

    def hoist(
        self, opcode: str, modifiers: tuple[str, ...], operands: tuple[Operand, ...], type: ElementType, /
    ) -> Register:
        """The result of an instruction on ids and constants, computed once at the kernel's start."""


@dataclass(frozen=True)
class Request:
    """A copy as a kernel asks for it."""

    destination: CopyEnd
    source: CopyEnd
    scope: str
    arch: str | Architecture
    block: Block
    active: Active | None = None
    variant: str | None = None
    trans: bool | None = None
    asynchronous: bool = False
    bulk: Bulk | None = None

    def call(self) -> tuple[CopyCall, dict[Operand, Operand]]:
        """As the variants see it, and the kernel's operand for each stand-in."""
        scope, present = self.scope, math.prod(self.block)
        if (threads := scope_threads(scope, present)) > present:
            raise InputError(f"a copy at {scope} scope needs {threads} threads, and the CTA has {present}")
        mask, narrowed = narrowing(self.active or {}, threads, self.block)
        canonical = Canonical(self.destination, self.source, mask, self.block)
        options = self.trans, self.asynchronous, self.bulk
        return CopyCall(canonical.claim, scope, architecture(self.arch), narrowed, *options), canonical.actual


def copy(
    target: Target,
    request: Request,
    operands: Callable[[Attempt], dict[Operand, Operand]] = lambda attempt: {},
    guard: Register | None = None,
) -> Attempt:
    """Write the copy into `target`, or raise a DispatchError that gives every variant's reasons.

    For a bulk copy, `operands` gives the map, the mbarrier and the ranks, and it is issued only where `guard` holds.
    """
    call, actual = request.call()
    attempt = choose(call, candidates(call, request.variant))
    _install(target, attempt.code, actual | operands(attempt), guard)
    return attempt


def explain(request: Request) -> Explanation:
    call, _ = request.call()
    return weigh(call, candidates(call, request.variant), every=True)


def write_descriptors(
    target: Target, tile: CopyEnd, extent: int, block: Block
) -> tuple[Attempt, dict[Corner, Operand], bool]:
    """Write the descriptors of a wgmma's operand, M or N by K. Gives one for each box, and whether they transpose."""
    # The tensor core stands for the other end of a copy.
    core = replace(tile, space="register", layout=Layout.strided(tile.shape), origin=(0,) * len(tile.origin), base=None)
    canonical = Canonical(core, tile, (True,) * scope_threads("warpgroup", 0), block)
    found, actual = describe_operand(canonical.claim, extent), canonical.actual
    _install(target, found.attempt.code, actual)
    return found.attempt, {corner: actual[operand] for corner, operand in found.descriptors.items()}, found.trans


def _install(
    target: Target, code: Sequence[Instruction], actual: dict[Operand, Operand], guard: Register | None = None
) -> None:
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
            written = instruction.mapped(renamed)
            target.append(replace(written, guard=guard) if guard and written.opcode == "cp" else written)
