"""Control flow and the stack. The scheduler moves the lanes; a meaning here only says where to."""

from __future__ import annotations

import numpy as np
from numpy import ndarray as Array

from lanewise.sim.address_map import LOCAL_START
from lanewise.sim.engine.faults import Kind
from lanewise.sim.engine.lanes import Lanes
from lanewise.sim.isa.effects import OPAQUE, Access, Control, Effects
from lanewise.sim.isa.lowering import lowered
from lanewise.sim.isa.table import Op, effect, pure
from lanewise.sim.program.calls import ALLOCA_AREA
from lanewise.specs.architectures import FROM_HOPPER
from lanewise.specs.errors import RunError

from .evidence import isa_defined

# The functions that the driver supplies make their accesses in the name of the call.
_CALL = Effects((Access(None, "read"), Access(None, "write", "local")), Control.CALL)


@effect("bra{.uni}", "@target", evidence=isa_defined, effects=Effects(control=Control.JUMP))
@effect("ret{.uni}", evidence=isa_defined, effects=Effects(control=Control.RETURN))
@effect("exit", evidence=isa_defined, effects=Effects(control=Control.EXIT))
def transfer(lanes: Lanes, op: Op, *operands: object) -> None:
    pass


@effect("brx.idx{.uni}", "index:u32, @targets", evidence=isa_defined, effects=Effects(control=Control.TABLE))
@effect("call{.uni}", "function:u64", evidence=isa_defined, effects=_CALL)
def choose(lanes: Lanes, op: Op, choice: Array, *operands: object) -> Array:
    return choice


@effect("trap")
@effect("brkpt")
def trap(lanes: Lanes, op: Op) -> None:
    machine, hint = lanes.machine, ""
    if "%envreg2" in machine.executable.specials and not machine.launch.cooperative:
        hint = "\n  it looks for the workspace of grid.sync(), which only a launch with cooperative=True has"
    raise RunError(f"the kernel executed {op.opcode}{lanes.whereabouts()}{hint}")


@pure("nanosleep.u32", "time")
@pure("pmevent{.mask}", "#event")
@pure(
    "griddepcontrol.action",
    action="launch_dependents wait",
    requires="sm_90",
    effects=lambda op: Effects(grids=op.action),
)
@pure(
    "setmaxnreg.action.sync.aligned.u32",
    "#count",
    action="inc dec",
    requires=FROM_HOPPER,
    effects=lambda op: Effects(registers=op.action),
)
@lowered
def no_effect(op: Op, *operands: object) -> None:
    """These concern time, counters, other launches and the register file: no bit depends on them."""


@effect(
    "alloca.type", "d, %used:u32 = size, #alignment?, %used:u32", evidence=isa_defined, type="u32 u64", effects=OPAQUE
)
def alloca(lanes: Lanes, op: Op, size: Array, alignment: int | None, used: Array) -> tuple[Array, Array]:
    start = used + (-used & (alignment or 8) - 1)
    beyond = (size > ALLOCA_AREA.size) | (start + size > ALLOCA_AREA.size)
    lanes.fault(Kind.OUT_OF_BOUNDS, beyond, f"a function may alloca {ALLOCA_AREA.size} bytes at most")
    frame = lanes.group.frame
    area = LOCAL_START + frame.base + frame.routine.offsets[ALLOCA_AREA.name]
    return (area + start).astype(op.type.raw), (start + size).astype(np.uint32)


@effect("stacksave.type", "d = %used:u32", evidence=isa_defined, type="u32 u64", effects=OPAQUE)
@lowered
def stacksave(lanes: Lanes, op: Op, used: Array) -> Array:
    return used.astype(op.type.raw)


@effect("stackrestore.type", "%used:u32 = a", evidence=isa_defined, type="u32 u64")
@lowered
def stackrestore(lanes: Lanes, op: Op, a: Array) -> Array:
    return a.astype(np.uint32)
