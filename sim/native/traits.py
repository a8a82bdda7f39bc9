"""What compiled code can make of each step, and whose order it has to keep."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cache

from lanewise.ptx import ir
from lanewise.sim.engine.barriers import BARRIER_COUNT
from lanewise.sim.isa.effects import Control, Depends
from lanewise.sim.llvm.code import WORD, Code, Unit
from lanewise.sim.llvm.values import Untranslatable, Value, llvm_type
from lanewise.sim.program.steps import Program, Routine, Step
from lanewise.specs.architectures import WARP_SIZE

from .frames import FrameWords, header_bytes
from .lanes import NativeLanes
from .translate import Given, Translator

MOST_CALLED_STEPS = 3000


class BlockKind(IntEnum):
    CODE = 0
    WARP = 1  # needs the warp's lanes together
    CALL = 2  # runs a lane at a time
    LATCH = 3
    EXIT = 4  # from here on, there is no code for it
    BARRIER = 5
    HOLE = 6  # the numpy engine's


class Level(IntEnum):
    """The lanes that can tell when others execute a step. They must all reach it, and pass it together."""

    LANE = 0
    WARP = 1
    CTA = 2
    BATCH = 3


@dataclass(frozen=True)
class Traits:
    kind: BlockKind
    level: Level = Level.LANE
    reads: frozenset[str] = frozenset()  # the spaces, of those that can be written
    writes: frozenset[str] = frozenset()
    may_stop: bool = False
    is_fatal: bool = False
    given: tuple[Given, ...] = ()


_HOLE = Traits(BlockKind.HOLE, Level.BATCH)
_FATAL = Traits(BlockKind.CODE, may_stop=True, is_fatal=True)
_TRIALS = Unit("trials", 0, Code.end)  # is never compiled, and saves outlining the same rules for each program
_WRITABLE = frozenset(("global", "shared", "local"))


class Survey:
    """Finds the traits of a program's steps by translating them."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._routines = {routine.function.name: routine for routine in program.routines[1:]}
        self.led_to = {pc for step in program.steps if step.successors != [step.pc + 1] for pc in step.successors}
        self._own, self.callees = cache(self._find_own), cache(self._find_callees)

    def traits(self, step: Step, is_called: bool) -> Traits:
        """`is_called` says that the step is in a function which compiled code has called."""
        own = self._own(step)
        if step.control is Control.RETURN and not is_called:
            return _HOLE
        if own.kind is BlockKind.CALL and not is_called and not self.callees(self.callee(step)):
            return _HOLE
        return own

    def callee(self, step: Step) -> Routine | None:
        return self._routines.get(step.callee_name or "")

    def _find_callees(self, routine: Routine) -> list[Routine]:
        """It and those that it calls, or none if what one lane does in them could matter to another."""
        reached, count = [routine], 0
        for step in (step for one in reached for step in one.steps):
            own, count = self._own(step), count + 1
            if own.level > Level.LANE or own.kind is BlockKind.EXIT or count > MOST_CALLED_STEPS:
                return []
            if own.kind is BlockKind.CALL and (callee := self.callee(step)) and callee not in reached:
                reached.append(callee)
        return reached

    def _find_own(self, step: Step) -> Traits:
        if step.refusal or (step.instruction.opcode in ("trap", "brkpt") and step.control is Control.NONE):
            return _FATAL
        match step.control:
            case Control.NONE:
                return self._of_barrier(step) if step.effects.barrier else self._by_translating(step)
            case Control.JUMP | Control.RETURN:
                return Traits(BlockKind.CODE)
            case Control.TABLE if isinstance(step.operands["index"], ir.Register):
                return Traits(BlockKind.CODE, may_stop=True)
            case Control.LATCH if not step.poll:
                return Traits(BlockKind.LATCH)
            case Control.EXIT:
                return Traits(BlockKind.EXIT)
            case Control.CALL if callee := self.callee(step):
                if callee.function.body is not None:
                    return Traits(BlockKind.CALL, may_stop=True)
                return _FATAL if callee.function.name == "__assertfail" else _HOLE
        return _HOLE

    def _of_barrier(self, step: Step) -> Traits:
        number = step.operands["a"]
        is_plain = step.op.action == "sync" and step.operands["threads"] is None and step.guard is None
        if is_plain and isinstance(number, ir.Immediate) and 0 <= number.value < BARRIER_COUNT:
            return Traits(BlockKind.BARRIER, Level.CTA)
        return _HOLE

    def _by_translating(self, step: Step) -> Traits:
        code, given = Code(_TRIALS), []
        context = Value(code, "%context", WORD)
        lanes = NativeLanes(
            context, FrameWords(context, header_bytes(step.routine)), None, Value(code, "%present", bool, WARP_SIZE)
        )

        def fetch(key: int | Given) -> Value:
            given.extend([] if isinstance(key, int) else [key])
            value = Value(
                code, "%row", step.routine.registers[key].type.raw if isinstance(key, int) else key[1], WARP_SIZE
            )
            return code.compute(f"load {value.type}", value.dtype, WARP_SIZE)

        try:
            translator = Translator(lanes, fetch)
            translator.execute(step)
            for value in translator.written.values():
                llvm_type(value.dtype)  # which may not exist
        except Untranslatable:
            return _HOLE
        reads, writes = _spaces(step, "read"), _spaces(step, "write") | _spaces(step, "update")
        is_shared = bool(step.form.sync) or step.effects.depends in (Depends.WARP, Depends.SCHEDULE)
        is_seen = "shared" in writes or step.effects.issues == "wgmma"  # whose warps compare their descriptors
        level = Level.BATCH if "global" in writes else Level.CTA if is_seen else Level(is_shared)
        kind = BlockKind.WARP if is_shared else BlockKind.CODE
        return Traits(kind, level, reads, writes, lanes.may_stop, False, tuple(given))


def _spaces(step: Step, mode: str) -> frozenset[str]:
    named = [step.spaces.get(a.role or "") or a.space for a in step.effects.accesses if a.mode == mode]
    return _WRITABLE if None in named else _WRITABLE & {space.partition("::")[0] for space in named if space}
