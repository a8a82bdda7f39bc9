"""Decodes a kernel once, into steps that the scheduler runs.

Steps are laid out so that control only moves forwards, except at the latch that closes each loop. Always
running the lanes at the lowest step then brings divergent lanes together again where their paths join.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ptx import flow, ir
from lanewise.ptx.calls import Call
from lanewise.ptx.kernel import Kernel
from lanewise.sim.address_map import LOCAL_START, RANK_SHIFT, AddressMap, pack
from lanewise.sim.engine.binding import Binding, Reader, Writer
from lanewise.sim.engine.device_calls import LIBRARY
from lanewise.sim.engine.specials import UNREPEATABLE
from lanewise.sim.isa.literals import OperandMismatch
from lanewise.sim.isa.matching import matches
from lanewise.sim.isa.table import Form, Op
from lanewise.sim.ptxas.rewrite import as_assembled
from lanewise.specs.architectures import Architecture
from lanewise.specs.errors import InputError, UnsupportedError
from lanewise.specs.evidence import Evidence

from .calls import through_memory
from .spins import idle_steps

if TYPE_CHECKING:
    from lanewise.sim.engine.lanes import Lanes

CLEAN = np.zeros((1, 1, 1), np.uint8)  # the shadow of a register about which an observer has noted nothing
_STRONG = {"volatile", "relaxed", "acquire", "release", "mmio"}


class Control(Enum):
    NONE = auto()
    JUMP = auto()
    TABLE = auto()
    LATCH = auto()
    CALL = auto()
    RETURN = auto()
    EXIT = auto()


_CONTROLS = {
    "bra": Control.JUMP,
    "brx": Control.TABLE,
    "call": Control.CALL,
    "ret": Control.RETURN,
    "exit": Control.EXIT,
}


@dataclass(eq=False, slots=True)
class Step:
    instruction: ir.Instruction
    routine: Routine
    pc: int
    form: Form
    op: Op
    control: Control = Control.NONE
    guard: int | None = None  # a register slot
    negated: bool = False
    readers: list[Reader] = field(default_factory=list)
    writers: list[Writer] = field(default_factory=list)
    reads: dict[str, list[int]] = field(default_factory=dict)  # slots, by role
    writes: list[int] = field(default_factory=list)
    dead: list[int] = field(default_factory=list)  # slots that nothing reads after this step
    next: int = 0
    targets: list[int] = field(default_factory=list)
    passed: list[Reader] = field(default_factory=list)  # the addresses of a call's results, then of its arguments
    poll: Step | None = None  # of a latch: the step in its loop that looks for another thread's write
    ignored: frozenset[int] = frozenset()  # of a latch: the slots that its loop's idle steps write
    idle: bool = False  # see spins.py
    written: bool = True  # False for a step that the PTX does not have

    def source(self, name: str) -> Reader:
        return self.readers[[role.name for role in self.form.sources].index(name)]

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
    def is_strong(self) -> bool:
        """Whether this is an access through which threads may signal one another."""
        opcode = self.instruction.opcode
        return opcode in ("atom", "red") or (opcode in ("ld", "st") and not _STRONG.isdisjoint(self.op.modifiers))

    @property
    def polls(self) -> bool:
        waits = not {"test_wait", "try_wait"}.isdisjoint(self.op.modifiers)
        return (
            waits or self.control is Control.CALL or (self.is_strong and any(s not in self.dead for s in self.writes))
        )


class Routine:
    """One function's registers and frame."""

    def __init__(self, program: Program, function: ir.Function) -> None:
        self.program, self.function = program, function
        self.entry = -1
        self.registers: list[ir.Register] = []
        self.blank: list[np.ndarray] = []  # the registers as they start
        self._slots: dict[str, int] = {}
        self.locals = [v for v in function.variables if v.space in ("local", "param")]
        self.offsets, self.frame_bytes = pack(self.locals)
        self.alignment = max([16, *(v.alignment for v in self.locals)])
        self.formals = [v.name for v in (*function.results, *function.parameters)]

    def slot(self, register: ir.Register) -> int:
        if register.name not in self._slots:
            self._slots[register.name] = len(self.registers)
            self.registers.append(register)
        return self._slots[register.name]

    def symbol(self, symbol: ir.Symbol) -> tuple[str | None, Reader]:
        """The state space of a name, and a reader of its address there."""
        name, addresses = symbol.name, self.program.addresses

        def uniform(address: int) -> np.ndarray:
            return np.full((1, 1, 1), (address + symbol.offset) % 2**64, np.uint64)

        def fixed(address: int) -> Reader:
            value = uniform(address)
            return lambda lanes: value

        if name in self.offsets:
            return "local", lambda lanes: uniform(LOCAL_START + lanes.group.frame.base + self.offsets[name])
        if name in self.formals:
            index = self.formals.index(name)
            if self.function.is_entry:
                return "param", fixed(self.program.kernel.parameter_offsets[index])
            return "local", lambda lanes: uniform(lanes.group.frame.passed[index])
        if placed := addresses.find(self.function.name, name):
            if placed.variable.space != "shared":
                return placed.variable.space, fixed(placed.address)
            own = uniform(placed.address)

            def shared(lanes: Lanes) -> np.ndarray:
                if lanes.batch.cluster_size == 1:
                    return own
                return own + (lanes.take(lanes.batch.ranks) << RANK_SHIFT).astype(np.uint64)

            return "shared", shared
        if (address := addresses.function_address(name)) is not None:
            return None, fixed(address)
        raise OperandMismatch(
            f"{name} is not a variable or a device function; launching kernels from a kernel is not modelled"
        )


class Program:
    """A kernel decoded for one architecture.

    With `shadows`, each register has a second slot for an observer's use, which follows it through divergence.
    """

    def __init__(self, kernel: Kernel, arch: Architecture, fmad: bool, shadows: bool = False) -> None:
        self.kernel, self.arch, self.shadows = kernel, arch, shadows
        self.addresses = AddressMap(kernel.module, kernel.function)
        self.steps: list[Step] = []
        self.fused: list[tuple[ir.Instruction, ir.Instruction]] = []
        self.inferred: dict[str, None] = {}  # an ordered set
        self.uses_reserved_shared = False
        self.routines: list[Routine] = []
        for function in self.addresses.functions:
            if function.body:
                function, pairs = as_assembled(function, fmad)
                self.fused += pairs
            self.routines.append(Routine(self, through_memory(function)))
        for routine in self.routines:
            if routine.function.body is not None:
                self._lay_out(routine)
        self._live = self._find_live()
        self._live_slots: dict[int, list[int]] = {}
        self._find_polls()

    def note_special(self, name: str) -> None:
        self.uses_reserved_shared |= name.startswith("%reserved_smem")  # as cooperative groups do, for scratch
        if name in UNREPEATABLE:
            self.inferred[name] = None

    def live(self, pc: int) -> list[int]:
        """The slots whose values matter on entry to a step."""
        if pc not in self._live_slots:
            count = len(self.steps[pc].routine.registers)
            bits = np.frombuffer(self._live[pc].to_bytes(count // 8 + 1, "little"), np.uint8)
            slots = np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist()
            self._live_slots[pc] = slots + [slot + count for slot in slots] if self.shadows else slots
        return self._live_slots[pc]

    @cached_property
    def peak_registers(self) -> int:
        return max(live.bit_count() for live in self._live)

    @cached_property
    def communicates(self) -> bool:
        """Whether CTAs can signal one another, so that their order matters."""
        return any(
            "reduce" in step.op.modifiers or (step.is_strong and step.op.space in (None, "global"))
            for step in self.steps
        )

    def _lay_out(self, routine: Routine) -> None:
        blocks = flow.blocks(routine.function)
        blocks[-1].instructions.append(ir.Instruction("ret"))
        starts: dict[int, int] = {}
        links: list[tuple[Step, flow.BasicBlock, dict[int, Step | None]]] = []

        def emit(items: list[int | flow.Loop], latches: dict[int, Step | None]) -> None:
            for item in items:
                if isinstance(item, flow.Loop):
                    first = len(links)
                    emit(item.body, {**latches, item.head: None})
                    latch = self._filler(routine, Control.LATCH, self.steps[starts[item.head]].instruction)
                    latch.next = starts[item.head]
                    for _, _, enclosing in links[first:]:
                        enclosing[item.head] = latch
                    continue
                starts[item] = len(self.steps)
                for instruction in blocks[item].instructions:
                    self._decode(routine, instruction)
                if not blocks[item].instructions:
                    following = next(block for block in blocks[item:] if block.instructions)
                    self._filler(routine, Control.JUMP, following.instructions[0])
                links.append((self.steps[-1], blocks[item], dict(latches)))

        routine.entry = len(self.steps)
        emit(flow.nest([block.successors for block in blocks]), {})
        for step, block, latches in links:
            places = {b: latch.pc if (latch := latches.get(b)) else starts[b] for b in block.successors}
            step.next = step.pc if block.following is None else places[block.following]
            step.targets = [places[b] for b in block.targets] if block.instructions else [step.next]
        for step, _, _ in reversed(links):
            # Lanes that branch straight to the end leave at once, and so do not hold up a barrier.
            end = self.steps[step.targets[0]] if step.control is Control.JUMP else None
            if end and end.control is Control.EXIT and end.guard is None:
                step.control = Control.EXIT
        zeros = {r.type: np.zeros((1, 1, 1), r.type.raw) for r in set(routine.registers)}
        routine.blank = [zeros[r.type] for r in routine.registers] + [CLEAN] * (len(routine.registers) * self.shadows)

    def _filler(self, routine: Routine, control: Control, near: ir.Instruction) -> Step:
        form, op = matches("bra", (), self.arch)[0]
        self.steps.append(Step(near, routine, len(self.steps), form, op, control, written=False))
        return self.steps[-1]

    def _decode(self, routine: Routine, instruction: ir.Instruction) -> None:
        try:
            step = self._bind(routine, instruction)
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}\n  at {self.kernel.describe(instruction)}") from None
        except OperandMismatch as error:
            raise InputError(f"{instruction.spelling}: {error}\n  at {self.kernel.describe(instruction)}") from None
        step.next, step.written = step.pc + 1, instruction.line > 0
        step.control = _CONTROLS.get(instruction.opcode, Control.NONE)
        if step.control is Control.RETURN and routine.function.is_entry:
            step.control = Control.EXIT
        if guard := instruction.guard:
            step.negated = isinstance(guard, ir.Not)
            step.guard = routine.slot(guard.predicate if isinstance(guard, ir.Not) else guard)
        if step.form.evidence_for(step.op) is Evidence.INFERRED:
            self.inferred[instruction.spelling] = None
        self.steps.append(step)

    def _bind(self, routine: Routine, instruction: ir.Instruction) -> Step:
        operands, passed = instruction.operands, []
        if instruction.opcode == "call" and (call := Call.of(instruction)).target:
            operands = (call.target,)
            passed = [routine.symbol(s)[1] for s in (*call.results, *call.arguments) if isinstance(s, ir.Symbol)]
            self._check_callee(call)
        mismatches = []
        for form, op in matches(instruction.opcode, instruction.modifiers, self.arch):
            try:
                bound = Binding(routine, form, op, operands)
            except OperandMismatch as mismatch:
                mismatches.append(mismatch)
                continue
            step = Step(instruction, routine, len(self.steps), form, op, passed=passed)
            step.readers, step.writers, step.reads, step.writes = (
                bound.readers,
                bound.writers,
                bound.reads,
                bound.writes,
            )
            return step
        raise mismatches[0]

    def _check_callee(self, call: Call) -> None:
        name = call.target.name if isinstance(call.target, ir.Symbol) else None
        callee = next((routine for routine in self.routines if routine.function.name == name), None)
        if callee and callee.function.body is None and name not in LIBRARY:
            raise UnsupportedError(f"{name} is defined outside this module, and is not one of {', '.join(LIBRARY)}")
        if callee and len(callee.formals) != len(call.results) + len(call.arguments):
            raise OperandMismatch(f"the arguments and results are not those that {name} declares")

    def _find_live(self) -> list[int]:
        def bits(slots: Iterable[int]) -> int:
            return sum(1 << slot for slot in set(slots))

        used = [step.used for step in self.steps]
        kills = [bits(step.writes) if step.guard is None else 0 for step in self.steps]
        live = flow.liveness([step.successors for step in self.steps], [bits(slots) for slots in used], kills)
        for step, slots in zip(self.steps, used, strict=True):
            if step.control is Control.NONE:
                step.dead = [slot for slot in {*slots, *step.writes} if not live[step.next] >> slot & 1]
        return live

    def _find_polls(self) -> None:
        """Gives each poll to the innermost loop round it."""
        unclaimed: list[Step] = []
        for step in self.steps:
            while step.control is Control.LATCH and unclaimed and unclaimed[-1].pc >= step.next:
                step.poll = unclaimed.pop()
            if step.poll:
                idle = idle_steps(self.steps[step.next : step.pc + 1])
                step.ignored = frozenset(slot for other in idle for slot in other.writes)
                for other in idle:
                    other.idle = True
            if step.polls:
                unclaimed.append(step)
