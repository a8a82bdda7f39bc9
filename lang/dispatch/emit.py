"""Writes a plan's steps as straight-line PTX. Nothing here is trusted: the prover reads the result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lanewise.ptx.ir import Address, Immediate, Instruction, Not, Operand, Register, Vector
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.layouts.layout import Swizzle
from lanewise.verify.copies.claim import ADDRESS_BITS, CopyEnd
from lanewise.verify.terms.lookup import lookup, member
from lanewise.verify.terms.terms import Value, bounds, ones, parts, total, unknowns

from .call import CopyCall, CopyStep
from .lowering import TermWriter, fits

Byte = tuple[Register, int]
Guard = Register | Not | None


def emit(call: CopyCall, steps: Sequence[CopyStep]) -> tuple[Instruction, ...]:
    emitter = _Emitter(call)
    for step in steps:
        if (step.elements >= 0).any():
            emitter.step(step)
    emitter.finish_registers()
    return tuple(emitter.out.code)


def swizzled(offset: Value, swizzle: Swizzle) -> Value:
    """swizzle(offset), arranged so that accesses a constant apart share the XOR or most of it."""
    constant, pairs = parts(offset)
    outside = total([(c, term) for c, term in pairs if c % swizzle.period == 0], constant - constant % swizzle.period)
    inside = total([(c, term) for c, term in pairs if c % swizzle.period])
    constant %= swizzle.period
    if ones(inside) & constant:
        return outside + swizzle(inside + constant)
    # With no carry the sum is an XOR, and the swizzle is linear in XOR.
    changed = ((1 << swizzle.bits) - 1) << swizzle.base + max(-swizzle.shift, 0)
    constant = swizzle(constant)
    return outside + (swizzle(inside) ^ (constant & changed)) + (constant & ~changed)


def _bytes(region: CopyEnd, slots: Sequence[int]) -> list[Byte]:
    size, width = region.element.size, region.registers[0].type.size
    return [(region.registers[b // width], b % width) for slot in slots for b in range(slot * size, (slot + 1) * size)]


def _whole(places: Sequence[Byte]) -> Register | None:
    """The register whose bytes these are, all and in order."""
    register = places[0][0]
    return register if list(places) == [(register, i) for i in range(register.type.size)] else None


class _Emitter:
    def __init__(self, call: CopyCall) -> None:
        self.call, self.claim = call, call.claim
        self.out = TermWriter(call.claim)
        self.addresses: dict[tuple[Operand | None, Value], tuple[Value, Operand]] = {}
        self.guard: Guard = None
        self.arrived: dict[Register, dict[int, Byte]] = {}  # bytes that wait to be packed into their register
        registers = call.destination.registers or call.source.registers
        self.word = registers[0].type.size if registers else 4

    def step(self, step: CopyStep) -> None:
        taking_part = step.elements >= 0
        if step.kind in ("ldmatrix", "stmatrix"):
            taking_part = np.repeat(taking_part.reshape(-1, WARP_SIZE).any(axis=1), WARP_SIZE)
        guard = self.out.guard(member(taking_part, self.claim.thread))
        if guard != self.guard:
            self.finish_registers()
            self.guard = guard
        if step.kind == "move":
            self._move(step)
        elif step.kind in ("transfer", "cp.async"):
            self._transfer(step)
        elif step.kind in ("load", "ldmatrix"):
            self._load(step)
        else:
            self._store(step)

    def _append(self, spelling: str, *operands: Operand) -> None:
        self.out.append(spelling, *operands, guard=self.guard)

    def _offset(self, region: CopyEnd, step: CopyStep) -> Value:
        """In bytes, from the start of the buffer."""
        size, swizzle = region.element.size, region.layout.swizzle
        if step.offset is not None:
            return step.offset * size
        coordinates = [lookup(c[step.elements], self.claim.thread, step.elements >= 0) for c in region.coordinates]
        plain = replace(region, layout=replace(region.layout, swizzle=None)) if swizzle else region
        offset = plain.place(coordinates)["m"] * size
        return swizzled(offset, replace(swizzle, base=swizzle.base + size.bit_length() - 1)) if swizzle else offset

    def _address(self, region: CopyEnd, step: CopyStep) -> Address:
        thread, offset = self.claim.thread, self._offset(region, step)
        immediate = parts(offset)[0]
        if region.space == "shared" and bounds(offset)[0] >= 0:
            immediate = min(immediate, bounds(offset)[0])  # so that the register alone never points below zero
        immediate = immediate if fits(immediate) else 0
        address = self.claim.base(region) + offset - immediate
        # Rows a run-time pitch apart share the part that depends on the thread.
        key = region.base, total(pair for pair in parts(address)[1] if thread in unknowns(pair[1]))
        bits = ADDRESS_BITS[region.space]
        if key not in self.addresses:
            self.addresses[key] = address, self.out.value(address, bits)
        first, register = self.addresses[key]
        result = self.out.add(register, address - first, bits)
        assert isinstance(result, Register)
        return Address(result, immediate)

    def _access(self, step: CopyStep, region: CopyEnd, opcode: str) -> tuple[str, int, int]:
        """The instruction's spelling, and how many operands of how many bytes carry its data."""
        if step.kind in ("ldmatrix", "stmatrix"):
            count = len(step.slots) * self.call.itemsize // 4
            return f"{step.kind}.sync.aligned.m8n8.x{count}{'.trans' * step.trans}.shared.b16", count, 4
        size = step.count * self.call.itemsize
        piece = min(size, self.word)
        count = size // piece
        return f"{opcode}.{region.space}{f'.v{count}' * (count > 1)}.b{8 * piece}", count, piece

    def _data(self, step: CopyStep, registers: Sequence[Register]) -> Operand:
        return Vector(tuple(registers)) if len(registers) > 1 or "matrix" in step.kind else registers[0]

    def _temporary(self) -> Register:
        return self.out.register(f"b{8 * self.word}")

    def _load(self, step: CopyStep) -> None:
        address = self._address(self.call.source, step)
        spelling, count, piece = self._access(step, self.call.source, "ld")
        places = _bytes(self.call.destination, step.slots)
        pieces = [places[i * piece : (i + 1) * piece] for i in range(count)]
        direct = [_whole(piece) for piece in pieces]
        registers = [register or self._temporary() for register in direct]
        self._append(spelling, self._data(step, registers), address)
        for register, is_direct, targets in zip(registers, direct, pieces, strict=True):
            if not is_direct:
                self._arrive(targets, [(register, i) for i in range(piece)])

    def _store(self, step: CopyStep) -> None:
        address = self._address(self.call.destination, step)
        spelling, count, piece = self._access(step, self.call.destination, "st")
        places = _bytes(self.call.source, step.slots)
        registers = [self._packed(places[i * piece : (i + 1) * piece]) for i in range(count)]
        self._append(spelling, address, self._data(step, registers))

    def _transfer(self, step: CopyStep) -> None:
        source, destination = self._address(self.call.source, step), self._address(self.call.destination, step)
        if step.kind == "cp.async":
            size = step.count * self.call.itemsize
            self._append(f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global", destination, source, Immediate(size))
            return
        load, count, _ = self._access(step, self.call.source, "ld")
        data = self._data(step, [self._temporary() for _ in range(count)])
        self._append(load, data, source)
        self._append(self._access(step, self.call.destination, "st")[0], destination, data)

    def _move(self, step: CopyStep) -> None:
        sources = _bytes(self.call.source, step.sources)
        # A register that the move also writes is read before it changes.
        written = set(self.call.destination.registers)
        saved = {register: self._temporary() for register, _ in sources if register in written}
        for register, copy in saved.items():
            self._append(f"mov.{copy.type}", copy, register)
        self._arrive(_bytes(self.call.destination, step.slots), [(saved.get(r, r), byte) for r, byte in sources])

    def _arrive(self, targets: Sequence[Byte], sources: Sequence[Byte]) -> None:
        for (register, byte), source in zip(targets, sources, strict=True):
            waiting = self.arrived.setdefault(register, {})
            waiting[byte] = source
            if len(waiting) == self.word:
                self._finish(register)

    def finish_registers(self) -> None:
        for register in list(self.arrived):
            self._finish(register)

    def _finish(self, register: Register) -> None:
        waiting = self.arrived.pop(register)
        self._packed([waiting.get(byte, (register, byte)) for byte in range(self.word)], register)

    def _packed(self, places: Sequence[Byte], result: Register | None = None) -> Register:
        """A register whose low bytes are these."""
        first, *others = dict.fromkeys(register for register, _ in places)
        if not others and [byte for _, byte in places] == list(range(len(places))):
            if result is not None:
                self._append(f"mov.b{8 * self.word}", result, first)
            return result or first
        packed, positions = first, [byte if register == first else 0 for register, byte in places]
        for other in others or [first]:
            selector = [4 + byte if r == other else kept for (r, byte), kept in zip(places, positions, strict=True)]
            target = result if result is not None and other == (others or [first])[-1] else self._temporary()
            self._append("prmt.b32", target, packed, other, Immediate(sum(s << 4 * i for i, s in enumerate(selector))))
            packed, positions = target, list(range(len(places)))
        return packed
