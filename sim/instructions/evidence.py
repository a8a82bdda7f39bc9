"""How the instructions that `lanewise conform` has run on an sm_90 card are known."""

from __future__ import annotations

from lanewise.sim.isa.table import Op
from lanewise.specs.evidence import Evidence


def isa_defined(op: Op) -> Evidence:
    """For an instruction whose every result the ISA defines."""
    return Evidence.MEASURED if op.arch.name == "sm_90" else Evidence.PUBLISHED


def machine_specific(op: Op) -> Evidence:
    """For an instruction with results that the ISA leaves to the machine, such as the bits of a NaN."""
    return Evidence.MEASURED if op.arch.name == "sm_90" else Evidence.INFERRED
