"""Places in a kernel, as a user names them: source lines, PTX lines and opcodes."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from lanewise.ptx.ir import Instruction
from lanewise.ptx.text.locations import base_name, frames
from lanewise.sim.plan import positive
from lanewise.sim.program.steps import Program, Step
from lanewise.specs.errors import InputError, InputTypeError


@dataclass(frozen=True)
class Breakpoint:
    """Some steps of a program."""

    steps: frozenset[int]
    is_line: bool = False  # a warp visits a source line once, however many instructions it has

    def is_entered(self, pc: int, previous: int | None) -> bool:
        if pc not in self.steps:
            return False
        return not self.is_line or previous is None or previous not in self.steps or pc <= previous


def find_breakpoint(
    program: Program, line: int | str | None = None, ptx_line: int | None = None, opcode: str | None = None
) -> Breakpoint:
    """The steps that fit all that is given."""
    steps = [step for step in program.steps if step.written]
    if line is None and ptx_line is None and opcode is None:
        raise InputError("name a place: a source line, a ptx_line or an opcode")
    found = set(steps)
    if line is not None:
        found &= _on_source_line(steps, line)
    if ptx_line is not None:
        found &= _on_ptx_line(steps, positive("a PTX line", ptx_line))
    if opcode is not None:
        found &= _with_opcode(steps, opcode)
    if not found:
        given = {"source line": line, "PTX line": ptx_line, "opcode": opcode}
        parts = " and ".join(f"{name} {value}" for name, value in given.items() if value is not None)
        raise InputError(f"no one instruction has {parts}")
    return Breakpoint(frozenset(step.pc for step in found), is_line=ptx_line is None and opcode is None)


def no_source_lines() -> InputError:
    return InputError("the PTX has no source lines (.loc); compile with -lineinfo, or go by PTX lines")


def _on_source_line(steps: list[Step], line: int | str) -> set[Step]:
    """A line has the instructions of the functions that are inlined at it too."""
    chains = {step: frames(step.instruction.location) for step in steps}
    outermost = next((chain[-1].file for chain in chains.values() if chain), None)
    if outermost is None:
        raise no_source_lines()
    name, number = _split(line)
    every_file = sorted({frame.file for chain in chains.values() for frame in chain})
    files = [file for file in every_file if re.search(rf"(^|[/\\]){re.escape(name)}$", file)] if name else [outermost]
    if not files:
        raise InputError(f"no instruction comes from {name}; the files are {', '.join(map(base_name, every_file))}")
    lines = {step: {frame.line for frame in chain if frame.file in files} for step, chain in chains.items()}
    if found := {step for step in steps if number in lines[step]}:
        return found
    nearest = _nearest(set().union(*lines.values()), number)
    raise InputError(f"{base_name(files[0])}:{number} has no instruction; {nearest}")


def _split(line: int | str) -> tuple[str, int]:
    if not isinstance(line, str):
        return "", positive("a source line", line)
    if not (match := re.fullmatch(r"(?:(.+):)?([0-9]{1,9})", line.strip())):
        raise InputError(f"a source line is a number or FILE:NUMBER, not {line!r}; an instruction is an opcode")
    return match[1] or "", int(match[2])


def _on_ptx_line(steps: list[Step], number: int) -> set[Step]:
    if found := {step for step in steps if step.instruction.line == number}:
        return found
    nearest = _nearest({step.instruction.line for step in steps}, number)
    raise InputError(f"PTX line {number} has no instruction that this kernel can reach; {nearest}")


def _nearest(lines: Iterable[int], number: int) -> str:
    ordered = sorted(lines)
    beside = [line for line in ordered if line < number][-1:] + [line for line in ordered if line > number][:1]
    if len(beside) == 2:
        return f"the nearest lines with one are {beside[0]} and {beside[1]}"
    return f"the nearest line with one is {beside[0]}" if beside else "the kernel is empty"


def _with_opcode(steps: list[Step], text: str) -> set[Step]:
    if not isinstance(text, str):
        raise InputTypeError(f"an opcode is text such as 'mma' or 'ld.shared', not {text!r}")
    opcode, *modifiers = text.strip().split(".")
    if found := {step for step in steps if _fits(step.instruction, opcode, modifiers)}:
        return found
    spellings = sorted({step.instruction.spelling for step in steps})
    alike = [spelling for spelling in spellings if opcode in spelling.partition(".")[0]]
    nearest = difflib.get_close_matches(text[:200], alike or spellings, n=4, cutoff=0)
    raise InputError(f"the kernel has no {text}; the nearest that it has are {', '.join(nearest) or 'none'}")


def _fits(instruction: Instruction, opcode: str, modifiers: list[str]) -> bool:
    """`ld.shared` fits `ld.shared::cta.v4.f32`."""
    words = {part for word in instruction.modifiers for part in (word, word.partition("::")[0])}
    return instruction.opcode == opcode and words.issuperset(modifiers)
