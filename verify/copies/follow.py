"""Follows a copy's instructions: each address as a term, and each byte of data to where it came from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lanewise.ptx.ir import Address, Immediate, Instruction, Not, Operand, Register, Special, Vector
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.banks import ROW_BYTES
from lanewise.specs.fragments import matrix_fragment, matrix_suppliers
from lanewise.specs.types import TYPES
from lanewise.verify import semantics
from lanewise.verify.errors import Unfollowable
from lanewise.verify.terms.evaluation import Point, evaluate
from lanewise.verify.terms.terms import Value, choose, negate, unknowns

from .claim import ADDRESS_BITS, CopyClaim

JUNK = -1
REGISTERS = 0  # the origin of the bytes that the registers held at the start; access i is origin i + 1


def token(origin: int | np.ndarray, thread: np.ndarray, byte: np.ndarray) -> np.ndarray:
    """Names one byte: of a thread's registers at the start, or of what a thread's address pointed to in a load."""
    return origin << 40 | thread << 24 | byte


def untoken(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return tokens >> 40, tokens >> 24 & 0xFFFF, tokens & 0xFFFFFF


@dataclass
class CopyAccess:
    """One side of a memory instruction. Each `active` thread's address points to `size` bytes."""

    instruction: Instruction
    space: str
    address: Value
    size: int
    active: np.ndarray
    stored: np.ndarray | None = None  # tokens, (threads, size); None for a load

    @property
    def is_matrix(self) -> bool:
        return self.instruction.opcode in ("ldmatrix", "stmatrix")


@dataclass
class Flow:
    accesses: list[CopyAccess] = field(default_factory=list)
    before: dict[Register, np.ndarray] = field(default_factory=dict)  # tokens, (threads, bytes)
    after: dict[Register, np.ndarray] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)


class CopyCase(NamedTuple):
    """What a copy's code does, and the values of the unknowns at which to look at it."""

    claim: CopyClaim
    flow: Flow
    point: Point


def follow(claim: CopyClaim, code: Sequence[Instruction]) -> Flow:
    follower = _Follower(claim)
    for instruction in code:
        follower.run(instruction)
    return follower.flow


def follow_arithmetic(claim: CopyClaim, code: Sequence[Instruction]) -> Iterator[tuple[Instruction, semantics.Read]]:
    """Each `cp` of code that otherwise only computes, with the values that the registers have until the next."""
    follower = _Follower(claim)
    for instruction in code:
        if instruction.opcode == "cp":
            yield instruction, follower.read
        else:
            follower.arithmetic(instruction)


def values_after(claim: CopyClaim, code: Sequence[Instruction]) -> semantics.Read:
    """What code that only computes leaves in its registers."""
    follower = _Follower(claim)
    for instruction in code:
        follower.arithmetic(instruction)
    return follower.read


def _items(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, Vector) else (operand,)


class _Follower:
    def __init__(self, claim: CopyClaim) -> None:
        self.claim = claim
        self.threads = np.arange(claim.threads)[:, None]
        self.numbers: dict[Operand, Value] = dict(claim.inputs) | _ids(claim)
        self.flow = Flow()
        self.data = self.flow.after
        self.masks: dict[Value, np.ndarray] = {}
        start = 0
        for register in dict.fromkeys(claim.source.registers + claim.destination.registers):
            self.data[register] = token(REGISTERS, self.threads, start + np.arange(register.type.size))
            start += register.type.size
        self.flow.before = dict(self.data)

    def run(self, instruction: Instruction) -> None:
        opcode, operands = instruction.opcode, instruction.operands
        if opcode in ("ld", "st"):
            self._plain(instruction)
        elif opcode in ("ldmatrix", "stmatrix"):
            self._matrix(instruction)
        elif instruction.spelling in ("cp.async.ca.shared.global", "cp.async.cg.shared.global") and len(operands) == 3:
            self._asynchronous(instruction)
        elif any(item in self.data for operand in operands[1:] for item in _items(operand)):
            self._shuffle(instruction)
        else:
            self.arithmetic(instruction)

    def read(self, operand: Operand) -> Value:
        if operand not in self.numbers:
            raise Unfollowable(f"the code reads {getattr(operand, 'name', operand)}, whose value is not known")
        return self.numbers[operand]

    def _guard(self, instruction: Instruction) -> Value:
        guard = instruction.guard
        return (
            1 if guard is None else negate(self.read(guard.predicate)) if isinstance(guard, Not) else self.read(guard)
        )

    def _active(self, instruction: Instruction) -> np.ndarray:
        """Which threads execute it. That must depend on the thread's place in its scope alone."""
        guard, claim = self._guard(instruction), self.claim
        if guard not in self.masks:
            groups = np.arange(claim.group.high + 1)
            mask = evaluate(guard, {claim.thread: self.threads, claim.group: groups})
            mask = np.broadcast_to(mask, (claim.threads, len(groups)))
            if set(unknowns(guard)) - {claim.thread, claim.group} or (mask != mask[:, :1]).any():
                raise Unfollowable(f"the guard of {instruction.spelling} depends on more than the thread")
            if (mask[:, 0] > claim.active).any():
                raise Unfollowable(f"{instruction.spelling} relies on threads that may have branched elsewhere")
            self.masks[guard] = mask[:, 0] != 0
        return self.masks[guard]

    def arithmetic(self, instruction: Instruction) -> None:
        def inexact(low: int, high: int) -> Value:
            raise Unfollowable(f"{instruction.spelling} is not modelled exactly")

        results = semantics.results(instruction, self.read, inexact)
        if results is None:
            raise Unfollowable(f"{instruction.spelling} is not modelled in a copy")
        guard = self._guard(instruction)
        for register, value in results.items():
            if register in self.flow.before:
                self._write(register, np.full_like(self.data[register], JUNK), self._active(instruction))
                continue
            self._check_writable(register)
            self.data.pop(register, None)
            self.numbers[register] = choose(guard, value, self.read(register)) if instruction.guard else value

    def _check_writable(self, register: Operand) -> None:
        if not isinstance(register, Register) or any(register == operand for operand, _ in self.claim.inputs):
            raise Unfollowable(f"the code overwrites {getattr(register, 'name', register)}, which is not its own")

    def _bytes(self, operand: Operand, size: int) -> np.ndarray:
        """The low bytes of an operand."""
        known = self.data.get(operand) if isinstance(operand, Register) else None
        return np.full((self.claim.threads, size), JUNK) if known is None or known.shape[1] < size else known[:, :size]

    def _write(self, register: Operand, tokens: np.ndarray, active: np.ndarray) -> None:
        self._check_writable(register)
        assert isinstance(register, Register)
        size = register.type.size
        if tokens.shape[1] != size:
            tokens = np.pad(tokens[:, :size], ((0, 0), (0, max(size - tokens.shape[1], 0))), constant_values=JUNK)
        self.data[register] = tokens if active.all() else np.where(active[:, None], tokens, self._bytes(register, size))
        self.numbers.pop(register, None)

    def _scatter(self, operand: Operand, tokens: np.ndarray, active: np.ndarray) -> None:
        size = tokens.shape[1] // len(_items(operand))
        for i, register in enumerate(_items(operand)):
            self._write(register, tokens[:, i * size : (i + 1) * size], active)

    def _gather(self, operand: Operand, size: int) -> np.ndarray:
        return np.hstack([self._bytes(item, size // len(_items(operand))) for item in _items(operand)])

    def _shuffle(self, instruction: Instruction) -> None:
        """mov and prmt of data."""
        result, *sources = instruction.operands
        if instruction.opcode == "mov" and instruction.modifiers[0] in TYPES:
            tokens = self._gather(sources[0], TYPES[instruction.modifiers[0]].size)
        elif instruction.spelling == "prmt.b32" and isinstance(sources[2], Immediate) and not sources[2].value & 0x8888:
            both = np.hstack([self._bytes(sources[0], 4), self._bytes(sources[1], 4)])
            tokens = both[:, [sources[2].value >> 4 * i & 7 for i in range(4)]]
        else:
            raise Unfollowable(f"{instruction.spelling} computes with the data")
        self._scatter(result, tokens, self._active(instruction))

    def _access(
        self, instruction: Instruction, space: str, operand: Operand, size: int, active: np.ndarray
    ) -> CopyAccess:
        if not isinstance(operand, Address) or operand.base is None:
            raise Unfollowable(f"{instruction.spelling} has no address")
        access = CopyAccess(instruction, space, self.read(operand.base) + operand.offset, size, active)
        self.flow.accesses.append(access)
        return access

    def _loaded(self, size: int) -> np.ndarray:
        """The bytes behind the latest access."""
        return token(len(self.flow.accesses), self.threads, np.arange(size))

    def _plain(self, instruction: Instruction) -> None:
        space, *vector, name = instruction.modifiers if len(instruction.modifiers) > 1 else ("", "")
        if space not in ADDRESS_BITS or vector not in ([], ["v2"], ["v4"]) or name not in TYPES:
            raise Unfollowable(f"{instruction.spelling} is not modelled in a copy")
        size = TYPES[name].size * (int(vector[0][1]) if vector else 1)
        active = self._active(instruction)
        if instruction.opcode == "ld":
            self._access(instruction, space, instruction.operands[1], size, active)
            self._scatter(instruction.operands[0], self._loaded(size), active)
        else:
            access = self._access(instruction, space, instruction.operands[0], size, active)
            access.stored = self._gather(instruction.operands[1], size)

    def _asynchronous(self, instruction: Instruction) -> None:
        destination, source, size = instruction.operands
        if not isinstance(size, Immediate) or size.value not in (
            (16,) if "cg" in instruction.modifiers else (4, 8, 16)
        ):
            raise Unfollowable(f"{instruction.spelling} cannot copy that many bytes")
        active = self._active(instruction)
        self._access(instruction, "global", source, size.value, active)
        loaded = self._loaded(size.value)
        self._access(instruction, "shared", destination, size.value, active).stored = loaded

    def _matrix(self, instruction: Instruction) -> None:
        loads = instruction.opcode == "ldmatrix"
        registers, address = instruction.operands if loads else instruction.operands[::-1]
        count = len(_items(registers))
        needed = {"sync", "aligned", "m8n8", f"x{count}", "shared", "b16"}
        if set(instruction.modifiers) - {"trans"} != needed or self.claim.threads % WARP_SIZE:
            raise Unfollowable(f"{instruction.spelling} is not modelled in this copy")
        active = self._active(instruction)
        warps = active.reshape(-1, WARP_SIZE)
        if (warps != warps[:, :1]).any():
            self.flow.faults.append(f"{instruction.spelling} needs all 32 lanes of a warp, and only some execute it")
        supplier, byte = _routes(count, "trans" in instruction.modifiers)
        lanes = self.threads[:, 0] % WARP_SIZE
        supplier, byte = supplier[lanes] + (self.threads - lanes[:, None]), byte[lanes]
        access = self._access(instruction, "shared", address, ROW_BYTES, active & np.isin(self.threads[:, 0], supplier))
        if loads:
            self._scatter(registers, self._loaded(ROW_BYTES)[supplier, byte], active)
        else:
            access.stored = np.full((self.claim.threads, ROW_BYTES), JUNK)
            access.stored[supplier, byte] = self._gather(registers, 4 * count)


def _routes(count: int, trans: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each byte of each lane's registers: the lane that supplies its row, and its place in that row."""
    row, column = np.divmod(np.repeat(matrix_fragment(count, trans).table, 2, axis=1), 8)
    return matrix_suppliers(count).holder(row)[0], 2 * column + np.arange(4 * count) % 2


def _ids(claim: CopyClaim) -> dict[Operand, Value]:
    linear = claim.group * claim.threads + claim.thread
    x, y, _ = claim.block
    ids = {"%laneid": linear % WARP_SIZE, "%tid.x": linear % x, "%tid.y": linear // x % y, "%tid.z": linear // (x * y)}
    return {Special(name): value for name, value in ids.items()}
