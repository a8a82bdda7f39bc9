"""From a kernel to its program: ptxas's rewrites, the order of the steps, liveness, and the loops that poll.

PTX that the card would not load is refused here. An instruction that is only not modelled becomes a step that refuses
to run.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, get_args

from lanewise.ptx import flow, ir
from lanewise.ptx.calls import Call
from lanewise.ptx.kernel import Kernel
from lanewise.sim.address_map import LOCAL_START, AddressMap
from lanewise.sim.isa.decoded import Decoded, decode
from lanewise.sim.isa.effects import NO_EFFECTS, Control
from lanewise.sim.isa.literals import OperandMismatch
from lanewise.sim.isa.matching import MissingFeature
from lanewise.sim.isa.refused import require_defined
from lanewise.sim.isa.table import Form, Op
from lanewise.sim.ptxas.old_targets import with_implied_flushing
from lanewise.sim.ptxas.rewrite import as_assembled
from lanewise.specs.architectures import Architecture
from lanewise.specs.errors import InputError, UnsupportedError
from lanewise.specs.evidence import Evidence
from lanewise.specs.host import in_default_mode

from .calls import through_memory
from .layout import lay_out
from .liveness import Liveness
from .spins import mark_polls
from .steps import Program, Routine, Step, SymbolAddress
from .subwords import mark_subword_atomics

if TYPE_CHECKING:
    from lanewise.sim.engine.lanes import Lanes


def _refuse(lanes: Lanes, op: Op) -> None:
    raise UnsupportedError(f"{lanes.step.refusal}{lanes.whereabouts()}")


_REFUSED = Form("refused", "", {}, _refuse, True, None, None, None, Evidence.PUBLISHED, NO_EFFECTS)


@lru_cache(maxsize=32)
@in_default_mode
def decode_kernel(kernel: Kernel, arch: Architecture, fmad: bool) -> Program:
    addresses = AddressMap(kernel.module, kernel.function, arch)
    assembled = [as_assembled(with_implied_flushing(f, kernel.module), fmad, arch) for f in addresses.functions]
    routines = [Routine(through_memory(function, addresses.by_name)) for function, _ in assembled]
    steps: list[Step] = []
    for routine in routines:
        if routine.function.body is not None:
            lay_out(routine, len(steps), _Decoder(kernel, arch, addresses, routine).step)
            mark_subword_atomics(routine)
            steps += routine.steps
    live = Liveness(steps)
    mark_polls(steps)
    return Program(kernel, arch, addresses, routines, steps, [pair for _, pairs in assembled for pair in pairs], live)


@contextmanager
def blaming(kernel: Kernel, instruction: ir.Instruction) -> Iterator[None]:
    """Gives a refusal its line."""
    try:
        yield
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}\n  at {kernel.describe(instruction)}") from None
    except OperandMismatch as error:
        raise InputError(f"{instruction.spelling}: {error}\n  at {kernel.describe(instruction)}") from None


class _Decoder:
    """Makes the steps of one routine, and gives their registers slots and their symbols addresses."""

    def __init__(self, kernel: Kernel, arch: Architecture, addresses: AddressMap, routine: Routine) -> None:
        self.kernel, self.arch, self.addresses, self.routine = kernel, arch, addresses, routine

    def step(self, instruction: ir.Instruction, pc: int) -> Step:
        routine = self.routine
        with blaming(self.kernel, instruction):
            try:
                step = self._modelled(instruction, pc)
            except MissingFeature:
                raise
            except UnsupportedError as refusal:
                op = Op(instruction.opcode, instruction.modifiers, self.arch)
                step = Step(instruction, _REFUSED, op, NO_EFFECTS, {}, routine, pc, refusal=str(refusal))
        step.next, step.written, step.control = pc + 1, instruction.line > 0, step.effects.control
        if step.control is Control.RETURN and routine.function.is_entry:
            step.control = Control.EXIT
        if guard := instruction.guard:
            step.negated = isinstance(guard, ir.Not)
            step.guard = routine.slot(guard.predicate if isinstance(guard, ir.Not) else guard)
        return step

    def _modelled(self, instruction: ir.Instruction, pc: int) -> Step:
        routine, found = self.routine, decode(instruction, self.arch)
        step = Step(instruction, found.form, found.op, found.effects, found.operands, routine, pc)
        self._place_symbols(found)
        step.spaces = dict(self._implied_spaces(found))
        if found.effects.control is Control.CALL:
            call = Call.of(instruction)
            if isinstance(call.target, ir.Symbol) and (callee := self.addresses.by_name.get(call.target.name)):
                require_defined(callee)
            step.passed = [self._address(operand) for operand in call.passed if isinstance(operand, ir.Symbol)]
        step.reads = {role.name: [] for role in found.form.sources}
        for role in found.form.sources:
            step.reads[role.name] += map(routine.slot, found.registers(role))
        step.writes = [routine.slot(register) for role in found.form.results for register in found.registers(role)]
        return step

    def _place_symbols(self, found: Decoded) -> None:
        for role in found.form.sources:
            for leaf in flow.leaves(found.operands[role.name]) if role.mark != "@" else ():
                if isinstance(leaf, ir.Symbol):
                    self.routine.symbols[leaf] = self._address(leaf)

    def _implied_spaces(self, found: Decoded) -> Iterator[tuple[str, str]]:
        """A generic address that names a variable is in its space, and a function's parameters are in local memory."""
        for role, operand in found.operands.items():
            if not isinstance(operand, ir.Address):
                continue
            written = {word for word in found.op.modifiers if word.partition("::")[0] in get_args(ir.Space)}
            named = {word.partition("::")[0] for word in written}
            if isinstance(operand.base, ir.Symbol):
                space = self.routine.symbols[operand.base].space
                if space is None or (named and space not in named and (space, named) != ("local", {"param"})):
                    name = operand.base.name
                    raise OperandMismatch(f"{name} is not a variable in the state space that the instruction names")
                if named <= {"param"}:
                    yield role, space
            elif operand.base and written & {"param", "param::func"} and not self.routine.function.is_entry:
                yield role, "local"

    def _address(self, symbol: ir.Symbol) -> SymbolAddress:
        routine, name = self.routine, symbol.name
        if name in routine.offsets:
            return SymbolAddress("local", LOCAL_START + routine.offsets[name] + symbol.offset, "frame")
        if name in routine.formals:
            index = routine.formals.index(name)
            if routine.function.is_entry:
                return SymbolAddress("param", self.addresses.parameters[index] + symbol.offset)
            return SymbolAddress("local", symbol.offset, "formal", index)
        if placed := self.addresses.find(routine.function.name, name):
            space = placed.variable.space
            if space == "global":
                return SymbolAddress(space, symbol.offset, "variable", placed.index)
            return SymbolAddress(space, placed.address + symbol.offset, "cta" if space == "shared" else "fixed")
        if (address := self.addresses.function_address(name)) is not None:
            return SymbolAddress(None, address + symbol.offset)
        for variable in (*routine.function.variables, *self.kernel.module.variables):
            if variable.name == name and variable.opaque:
                raise UnsupportedError(f"{name} is a .{variable.opaque}, which is not modelled")
            if variable.name == name and variable.linkage == "extern":
                raise UnsupportedError(f"the variable {name} is declared .extern and defined in another module")
        raise UnsupportedError(
            f"{name} is not a variable or a device function; launching kernels from a kernel is not modelled"
        )
