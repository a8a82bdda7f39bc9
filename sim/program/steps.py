"""A decoded kernel as plain data. Nothing here knows how a step is executed."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from lanewise.ptx import ir
from lanewise.ptx.calls import Call
from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.addresses import function_address
from lanewise.sim.address_map import AddressMap, pack
from lanewise.sim.isa.decoded import Decoded
from lanewise.sim.isa.effects import Control
from lanewise.sim.isa.refused import HEAP_FUNCTIONS
from lanewise.specs.architectures import Architecture
from lanewise.specs.errors import UnsupportedError

from .liveness import Liveness


@dataclass(frozen=True)
class SymbolAddress:
    """Where a name points, in its own state space: `offset` bytes past a base that only a running thread knows.

    The base is 0, the thread's frame, the CTA's place in its cluster, or the address of the `index`-th formal of the
    function or global variable of the program.
    """

    space: str | None  # None for a function
    offset: int
    base: Literal["fixed", "frame", "cta", "formal", "variable"] = "fixed"
    index: int = 0


@dataclass(eq=False, slots=True)
class Step(Decoded):
    """An instruction at its place in a program. Registers are slots of its routine, and other steps are pcs."""

    routine: Routine
    pc: int
    control: Control = Control.NONE
    guard: int | None = None
    negated: bool = False
    reads: dict[str, list[int]] = field(default_factory=dict)  # by role
    writes: list[int] = field(default_factory=list)
    spaces: dict[str, str] = field(default_factory=dict)  # of an address, by role, where the spelling does not say
    dead: list[int] = field(default_factory=list)  # slots that nothing reads after this step
    next: int = 0
    targets: list[int] = field(default_factory=list)
    passed: list[SymbolAddress] = field(default_factory=list)  # a call's results, then its arguments
    poll: Step | None = None  # of a latch: the step in its loop that looks for another thread's write
    ignored: frozenset[int] = frozenset()  # of a latch: the slots that its loop's idle steps write
    calls_quietly: bool = False  # a call whose callee cannot poll
    idle: bool = False  # see spins.py
    overhangs: bool = False  # see subwords.py
    written: bool = True  # False for a step that the PTX does not have
    refusal: str = ""  # why it is not modelled; it then has no operands, and executing it ends the run

    @property
    def used(self) -> list[int]:
        """The slots read, the guard among them."""
        return [slot for slots in self.reads.values() for slot in slots] + ([] if self.guard is None else [self.guard])

    @property
    def successors(self) -> list[int]:
        return self.targets if self.next == self.pc else [self.next, *self.targets]

    @property
    def only_computes(self) -> bool:
        return not self.form.is_effect or self.control is Control.JUMP

    @property
    def result_is_used(self) -> bool:
        return any(slot not in self.dead for slot in self.writes)

    @property
    def polls(self) -> bool:
        return not self.calls_quietly if self.control is Control.CALL else self.effects.polls and self.result_is_used

    @property
    def callee_name(self) -> str | None:
        """Of a call; None if it goes through a register."""
        target = Call.of(self.instruction).target
        return target.name if isinstance(target, ir.Symbol) else None


class Routine:
    """One function's steps, registers and frame."""

    def __init__(self, function: ir.Function) -> None:
        self.function = function
        self.steps: list[Step] = []
        self.registers: list[ir.Register] = []
        self._slots: dict[str, int] = {}
        self.symbols: dict[ir.Symbol, SymbolAddress] = {}
        self.locals = [v for v in function.variables if v.space in ("local", "param")]
        self.offsets, self.frame_bytes = pack(self.locals)
        self.alignment = max([16, *(v.alignment for v in self.locals)])
        self.formals = [v.name for v in (*function.results, *function.parameters)]

    @property
    def entry(self) -> int:
        return self.steps[0].pc

    def slot(self, register: ir.Register) -> int:
        if register.name not in self._slots:
            self._slots[register.name] = len(self.registers)
            self.registers.append(register)
        return self._slots[register.name]


@dataclass(frozen=True, eq=False)
class Program:
    """A kernel decoded for one architecture. The entry's routine comes first."""

    kernel: Kernel
    arch: Architecture
    addresses: AddressMap
    routines: list[Routine]
    steps: list[Step]
    fused: list[tuple[ir.Instruction, ir.Instruction]]  # each multiply and add that ptxas is predicted to fuse
    liveness: Liveness

    def live(self, pc: int) -> list[int]:
        """The slots whose values matter on entry to a step."""
        return self.liveness.at(pc)

    @property
    def peak_registers(self) -> int:
        return self.liveness.peak

    @cached_property
    def refused(self) -> list[Step]:
        """The steps that stop a run which reaches them, in the order of the text."""
        return sorted((step for step in self.steps if step.refusal), key=lambda step: step.instruction.line)

    def require_modelled(self) -> None:
        """For whatever speaks of every path, and not only of those that one run takes."""
        for step in self.refused:
            raise UnsupportedError(f"{step.refusal}\n  at {self.kernel.describe(step.instruction)}")

    @cached_property
    def callees(self) -> dict[int, Routine]:
        return {function_address(routine.function.name): routine for routine in self.routines[1:]}

    @cached_property
    def communicates(self) -> bool:
        """Whether CTAs can signal one another, so that their order matters."""
        supplied = (routine.function.name for routine in self.routines if routine.function.body is None)
        return any(name in HEAP_FUNCTIONS for name in supplied) or any(
            step.effects.cancels or (access.may_be_global and (step.effects.is_strong or access.mode == "update"))
            for step in self.steps
            for access in step.effects.accesses
        )

    @cached_property
    def may_await_ctas(self) -> bool:
        """Whether one CTA may wait for another, so that it matters which are resident together."""
        return self.communicates and any(step.poll for step in self.steps)
