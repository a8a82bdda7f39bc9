"""`lw.debug`: a launch that runs one warp's instruction at a time."""

from __future__ import annotations

import difflib
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lanewise.ptx.ir import Instruction
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.text.printer import print_instruction
from lanewise.sim.engine.faults import Fault
from lanewise.sim.plan import MAX_INSTRUCTIONS, Plan, positive
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.host import in_default_mode, methods_in_default_mode
from lanewise.specs.layouts.layout import Layout

from . import operands
from .explanation import SumExplanation
from .memory import global_buffers, shared_array, tensor_array
from .origins import Origins
from .places import Breakpoint, find_breakpoint, no_source_lines
from .products import Product
from .session import Session, Until, Visit
from .state import ClusterState, RegisterFile
from .sums import explain_product
from .threads import Cta, checked_warp, locate_cta, plan_for, ranges
from .values import dtype_of, masked, named_dtype, split, written_types


@dataclass(frozen=True, repr=False)
class Stop:
    """A warp before an instruction, which `lanes` are about to execute."""

    cta: tuple[int, int, int]
    warp: int
    lanes: tuple[int, ...]
    instruction: str
    ptx_line: int
    file: str | None
    line: int | None
    _place: str = field(compare=False)

    def __repr__(self) -> str:
        lanes = f"lane{'s' * (len(self.lanes) > 1)} {ranges(self.lanes)}" if self.lanes else "no lane passes the guard"
        return f"CTA {self.cta}, warp {self.warp}, {lanes}: {self._place}"


@in_default_mode
def debug(
    launch: Launch, arch: str = "sm_90", cta: Cta = 0, warp: int = 0, *, max_instructions: int = MAX_INSTRUCTIONS
) -> Debugger:
    """Starts a copy of a launch, and stops before the first instruction of one warp.

    `cta` is (x, y, z), or a number with x fastest. Only its cluster runs, unless the kernel's CTAs communicate.
    """
    plan = plan_for(launch, arch, [cta], max_instructions)
    return Debugger(replace(plan, launch=_own_copy(launch)), cta, warp)


def _own_copy(launch: Launch) -> Launch:
    """The caller may go on using its arrays while the debugger is open."""
    twin = launch.copy()
    for name, array in launch.buffers.items():
        twin.buffers[name].flags.writeable = array.flags.writeable
    return twin


@methods_in_default_mode
class Debugger:
    """Follows one warp, while the others run as they do in `simulate`.

    Each method that runs returns the `Stop`, or None once the launch has ended. A fault is raised as `simulate` raises
    it, and the debugger then stands at the faulting instruction. Values that were never written are masked.
    """

    def __init__(self, plan: Plan, cta: Cta, warp: int) -> None:
        self._launch = plan.launch
        self._session = Session(plan, *locate_cta(plan.launch, cta), checked_warp(plan.launch, warp))
        self._close = weakref.finalize(self, self._session.close)
        self._program = self._session.machine.program
        self._breaks: list[Breakpoint] = []
        self._fault: Fault | None = None
        try:
            self.step()
        except BaseException:
            self.close()
            raise
        self._has_moved = False

    def close(self) -> None:
        """Ends the run. What it had written can still be read."""
        self._close()

    def __enter__(self) -> Debugger:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        session = self._session
        ending = "closed" if session.closed else "failed" if session.error else "ended" if session.ended else None
        place = self.where or (None if ending else f"warp {session.warp} is between instructions")
        return f"<Debugger of {self._launch.kernel.name}: {', at '.join(map(str, filter(None, (ending, place))))}>"

    # Running

    def step(self, count: int = 1) -> Stop | None:
        """Runs `count` instructions of the warp."""
        left = iter(range(positive("count", count) - 1, -1, -1))
        return self._go(lambda pc, previous: next(left) == 0)

    def step_line(self) -> Stop | None:
        """Runs until the warp comes to another source line, or comes round to this one again."""
        kernel, steps = self._launch.kernel, self._program.steps
        if not any(step.instruction.location for step in steps):
            raise no_source_lines()

        def line_of(pc: int | None) -> tuple[str, int] | None:
            place = None if pc is None else kernel.user_location(steps[pc].instruction)
            return (place.file, place.line) if place else None

        start = line_of(self._session.previous)
        return self._go(
            lambda pc, previous: line_of(pc) is not None and (line_of(pc) != start or pc <= (previous or 0))
        )

    def run_to(
        self, line: int | str | None = None, *, ptx_line: int | None = None, opcode: str | None = None
    ) -> Stop | None:
        """Runs until the warp next comes to a source line (12 or "kernel.py:12"), a PTX line or an opcode."""
        return self._go_to([find_breakpoint(self._program, line, ptx_line, opcode)])

    def break_at(
        self, line: int | str | None = None, *, ptx_line: int | None = None, opcode: str | None = None
    ) -> None:
        """Makes `resume` stop at a place, named as for `run_to`."""
        self._breaks.append(find_breakpoint(self._program, line, ptx_line, opcode))

    def resume(self) -> Stop | None:
        """Runs until the warp comes to a place given to `break_at`, or else to the end."""
        return self._go_to(list(self._breaks))

    def follow(self, warp: int, cta: Cta | None = None) -> Stop | None:
        """Turns to another warp, of this CTA or of another in its cluster. Nothing runs."""
        session = self._session
        cluster, rank = (session.cluster, session.rank) if cta is None else locate_cta(self._launch, cta)
        if cluster != session.cluster:
            raise InputError(f"CTA {cta} is outside the cluster that is being debugged; pass it to a new debug()")
        session.rank, session.warp, session.previous = rank, checked_warp(self._launch, warp), None
        if arrival := self._arrival():
            session.previous = arrival.step.pc
        return self.where

    def _go_to(self, places: list[Breakpoint]) -> Stop | None:
        here = self._session.previous
        if not self._has_moved and any(here in place.steps for place in places):
            self._has_moved = True
            return self.where
        return self._go(lambda pc, previous: any(place.is_entered(pc, previous) for place in places))

    def _go(self, until: Until) -> Stop | None:
        session = self._session
        if session.closed:
            raise InputError("the debugger is closed; start another with debug()")
        self._has_moved, had_ended = True, session.ended
        try:
            if not had_ended:
                session.go(until)
        finally:
            print(end="".join(session.machine.printed))
            session.machine.printed.clear()
        if session.error:
            if not had_ended:
                self._turn_to(session.error)
            raise session.error
        return self.where

    def _turn_to(self, fault: BaseException) -> None:
        session = self._session
        if not isinstance(fault, Fault):  # a trap, a failed assertion or a limit
            if session.arrival and not self._arrival():
                session.rank, session.warp = np.argwhere(session.arrival.present)[0, :2].tolist()
            return
        cluster, rank = locate_cta(self._launch, fault.thread.cta)
        self._fault = fault
        if session.arrival and session.arrival.step.instruction.line != fault.line:
            session.arrival = None
        if cluster == session.cluster:
            session.rank, session.warp = rank, fault.thread.warp
        else:
            session.arrival = None
            fault.add_note(f"to see that CTA's state, pass cta={fault.thread.cta} to debug()")

    # Looking

    @property
    def where(self) -> Stop | None:
        """None if the warp is not at an instruction: the launch has ended, or it is another warp's turn."""
        session, fault = self._session, self._fault
        if arrival := self._arrival():
            return self._stop(arrival.step.instruction, arrival.active[session.rank, session.warp])
        followed = (session.cluster, session.rank, session.warp)
        if fault is None or followed != (*locate_cta(self._launch, fault.thread.cta), fault.thread.warp):
            return None
        # The scheduler found this fault between instructions: a deadlock, or lanes missing from a warp.
        lanes = self._state.companions(session.rank, session.warp, fault.thread.lane)
        return self._stop(next(s.instruction for s in self._program.steps if s.instruction.line == fault.line), lanes)

    def _stop(self, instruction: Instruction, lanes: np.ndarray) -> Stop:
        session, kernel = self._session, self._launch.kernel
        cta = self._state.batch.thread(self._state.first_row + session.rank, 0, 0).cta
        source = kernel.user_location(instruction)
        return Stop(
            cta,
            session.warp,
            tuple(np.flatnonzero(lanes).tolist()),
            print_instruction(instruction),
            instruction.line,
            source.file if source else None,
            source.line if source else None,
            kernel.describe(instruction),
        )

    def _arrival(self) -> Visit | None:
        session = self._session
        return (
            session.arrival if session.arrival and session.arrival.present[session.rank, session.warp].any() else None
        )

    @property
    def _state(self) -> ClusterState:
        if self._session.state is None:
            raise InputError("the CTA has not started")
        return self._session.state

    def _file(self) -> RegisterFile:
        """Of the function that the warp is in."""
        state, arrival, session = self._state, self._arrival(), self._session
        if arrival:
            return state.files[state.file_number(arrival.lanes.group.frame)]
        lane = self._fault.thread.lane if self._fault and self.where else 0
        return state.files[state.file_of[session.rank, session.warp, lane]]

    @property
    def registers(self) -> list[str]:
        """The names of the registers that the warp has written in its current function."""
        file, at = self._file(), (self._session.rank, self._session.warp)
        names = [file.routine.registers[slot].name for slot, (_, written) in file.slots.items() if written[at].any()]
        return [name for name in names if not name.startswith("<")]

    def register(self, name: str, type: Any = None) -> np.ndarray:
        """The latest value that each lane wrote. A `type` narrower than the register gives a row for each lane."""
        file, slot, at = self._written(name)
        register = file.routine.registers[slot]
        values, written = (array[at] for array in file.slots[slot])
        dtype = dtype_of(written_types(file.writers[slot])[slot]) if type is None else named_dtype(type)
        if dtype.itemsize > values.itemsize or (dtype.kind == "b") != (register.type.kind == "pred"):
            raise InputTypeError(f"{register.name} is a .{register.type}, and cannot be read as {dtype}")
        return masked(split(values, dtype), written)

    __getitem__ = register
    __iter__ = None

    def _written(self, name: str) -> tuple[RegisterFile, int, tuple[int, int]]:
        """A register's file and slot, and the warp's place there."""
        file, at = self._file(), (self._session.rank, self._session.warp)
        slot = _slot(file, name)
        if slot not in file.slots or not file.slots[slot][1][at].any():
            raise InputError(f"no lane of warp {at[1]} has written {file.routine.registers[slot].name} yet")
        return file, slot, at

    @property
    def origins(self) -> Origins:
        """`register`, `shared` and `matrix` again, but naming the input elements that they hold."""
        return Origins(self)

    def shared(
        self,
        name: str | None = None,
        type: Any = None,
        shape: int | Sequence[int] | None = None,
        layout: Layout | str | None = None,
        offset: int = 0,
    ) -> np.ndarray:
        """The CTA's copy of a shared variable, from byte `offset`. Element i is at `layout(i)`, counted in `type`."""
        return shared_array(self._state, self._session.rank, name, type, shape, layout, offset)

    def tensor_memory(self, type: Any = None) -> np.ndarray:
        """The CTA's tensor memory, by lane and column. With a `type` narrower than a cell, the rows are longer."""
        return tensor_array(self._state, self._session.rank, self._session.follower, type)

    @property
    def buffers(self) -> dict[str, np.ndarray]:
        """Copies of the launch's arrays as they stand."""
        return global_buffers(self._session.machine.grid)

    def matrix(self, operand: str) -> np.ndarray:
        """Operand "a", "b" or "c" of the tensor-core product that the warp stands at, or "d", which it will give.

        "scale_a" and "scale_b" are its block scales. A sparse A has its zeros filled in; "stored" and "metadata" are
        what the instruction is given.
        """
        return operands.matrix(self._products(), operand)

    def explain(self, row: int, column: int) -> SumExplanation:
        """How that instruction is about to sum one element of D."""
        return explain_product(self._products(), row, column)

    def _products(self) -> Sequence[Product]:
        if not (arrival := self._arrival()):
            raise InputError("the warp is not at a tensor-core instruction; run to one first")
        session = self._session
        return operands.products(self._state, session.follower, arrival, session.rank, session.warp)


def _slot(file: RegisterFile, name: str) -> int:
    if not isinstance(name, str):
        raise InputTypeError(f"a register's name is text such as '%r1', not {name!r}")
    names = [register.name for register in file.routine.registers]
    for spelling in (name, f"%{name}"):
        if spelling in names:
            return names.index(spelling)
    # Our kernel language calls registers after the variable that first held them, which may have changed since.
    if named := [known for known in names if re.fullmatch(rf"%{re.escape(name)}_\d+", known)]:
        raise InputError(f"{name} is no register, but these hold values that it has had: {', '.join(named[:16])}")
    nearest = difflib.get_close_matches(name[:200], names, n=4, cutoff=0)
    raise InputError(f"{file.routine.function.name} uses no register {name}; the nearest are {', '.join(nearest)}")
