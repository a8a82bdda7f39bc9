"""From a kernel to its program: ptxas's rewrites, the order of the steps, liveness, and the loops that poll.

Anything that is not modelled is refused here, before a thread runs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import get_args

from lanewise.ptx import flow, ir
from lanewise.ptx.calls import Call
from lanewise.ptx.kernel import Kernel
from lanewise.sim.address_map import LOCAL_START, AddressMap
from lanewise.sim.isa.decoded import Decoded, decode
from lanewise.sim.isa.effects import Control
from lanewise.sim.isa.literals import OperandMismatch
from lanewise.sim.ptxas.rewrite import as_assembled
from lanewise.specs.architectures import Architecture
from lanewise.specs.errors import InputError, UnsupportedError

from .calls import through_memory
from .layout import lay_out
from .spins import mark_polls
from .steps import Program, Routine, Step, SymbolAddress
from .subwords import mark_subword_atomics


@lru_cache(maxsize=32)
def decode_kernel(kernel: Kernel, arch: Architecture, fmad: bool) -> Program:
    addresses = AddressMap(kernel.module, kernel.function, arch)
    assembled = [as_assembled(function, fmad, arch) for function in addresses.functions]
    routines = [Routine(through_memory(function)) for function, _ in assembled]
    steps: list[Step] = []
    for routine in routines:
        if routine.function.body is not None:
            lay_out(routine, len(steps), _Decoder(kernel, arch, addresses, routine).step)
            mark_subword_atomics(routine)
            steps += routine.steps
    live = _liveness(steps)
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
            found = decode(instruction, self.arch)
            step = Step(instruction, found.form, found.op, found.effects, found.operands, routine, pc)
            self._place_symbols(found)
            step.spaces = dict(self._implied_spaces(found))
            if found.effects.control is Control.CALL:
                passed = Call.of(instruction).passed
                step.passed = [self._address(operand) for operand in passed if isinstance(operand, ir.Symbol)]
        step.reads = {role.name: [] for role in found.form.sources}
        for role in found.form.sources:
            step.reads[role.name] += map(routine.slot, found.registers(role))
        step.writes = [routine.slot(register) for role in found.form.results for register in found.registers(role)]
        step.next, step.written, step.control = pc + 1, instruction.line > 0, found.effects.control
        if step.control is Control.RETURN and routine.function.is_entry:
            step.control = Control.EXIT
        if guard := instruction.guard:
            step.negated = isinstance(guard, ir.Not)
            step.guard = routine.slot(guard.predicate if isinstance(guard, ir.Not) else guard)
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
                return SymbolAddress("param", self.kernel.parameter_offsets[index] + symbol.offset)
            return SymbolAddress("local", symbol.offset, "formal", index)
        if placed := self.addresses.find(routine.function.name, name):
            space = placed.variable.space
            if space == "global":
                return SymbolAddress(space, symbol.offset, "variable", self.addresses.globals.index(placed))
            return SymbolAddress(space, placed.address + symbol.offset, "cta" if space == "shared" else "fixed")
        if (address := self.addresses.function_address(name)) is not None:
            return SymbolAddress(None, address + symbol.offset)
        raise OperandMismatch(
            f"{name} is not a variable or a device function; launching kernels from a kernel is not modelled"
        )


def _liveness(steps: list[Step]) -> list[int]:
    """What is live on entry to each step. Also tells each step which slots die with it."""

    def bits(slots: Iterable[int]) -> int:
        return sum(1 << slot for slot in set(slots))

    used = [step.used for step in steps]
    kills = [bits(step.writes) if step.guard is None else 0 for step in steps]
    live = flow.liveness([step.successors for step in steps], [bits(slots) for slots in used], kills)
    for step, slots in zip(steps, used, strict=True):
        if step.control is Control.NONE:
            step.dead = [slot for slot in {*slots, *step.writes} if not live[step.next] >> slot & 1]
    return live
