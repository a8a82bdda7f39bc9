"""Faults planted in the boxes, runs and descriptors that dispatch wrote. Each has to be refuted, for its own reason."""

from dataclasses import replace
from functools import cache

import pytest

import lanewise as lw
from lanewise.lang.dispatch.descriptors import describe_operand
from lanewise.ptx.ir import Address, Immediate, Instruction, Register, Vector
from lanewise.specs.types import TYPES
from lanewise.verify.copies.bulk import prove_runs, prove_tensor_copy
from lanewise.verify.copies.operands import prove_operand
from lanewise.verify.terms.solver import DEFAULT_TIMEOUT
from lanewise.verify.terms.terms import multiple

PLANTED = Register("%planted", TYPES["b32"])


@lw.kernel(threads=128)
def subject(x: lw.f16[256, 256], flat: lw.f16[:], stage: lw.i32, k: lw.i32):
    tiles, rows = lw.shared((4, 64, 128), lw.f16, swizzle=128), lw.shared((4, 2, 64), lw.f16, "(4,2,64):(160,80,1)")
    arrived, total = lw.mbarrier(), lw.fragment("c", (64, 128), lw.f32, scope="warpgroup")
    lw.copy(tiles[stage], x[k : k + 64, 64 * k : 64 * k + 128], mbarrier=arrived)
    lw.copy(rows[stage], flat[8 * k : 8 * k + 128].view((2, 64)), mbarrier=arrived)
    lw.wgmma(total, tiles[stage, :, :64], tiles[stage])


@cache
def attempts():
    return dict(zip(("tma", "bulk", "b", "a"), (attempt for _, attempt in subject.build().copies), strict=True))


def less_aligned(claim, alignment):
    tile = next(region for region in claim.regions if region.space == "shared")
    base = multiple("&tile", 0, 1 << 20, alignment)
    return replace(claim, inputs=tuple((o, base if o == tile.base else value) for o, value in claim.inputs))


def last_changed(code, position, change):
    """The last copy with another operand. `change` gives that, and the instructions that compute it."""
    operand, *extra = change(code[-1].operands[position])
    operands = (*code[-1].operands[:position], operand, *code[-1].operands[position + 1 :])
    return (*code[:-1], *extra, replace(code[-1], operands=operands))


def moved(distance):
    return lambda address: [replace(address, offset=address.offset + distance)]


def coordinate(axis, spelling, *others):
    def change(tensor):
        items = list(tensor.extra[0].items)
        made, items[axis] = Instruction.of(spelling, PLANTED, items[axis], *others), PLANTED
        return [Address(tensor.base, 0, (Vector(tuple(items)),)), made]

    return change


def swapped(tensor):
    return [Address(tensor.base, 0, (Vector(tensor.extra[0].items[::-1]),))]


BOX_FAULTS = {
    "a narrower swizzle": ({"tensor_map": {"swizzle": 64}}, "no wider than its swizzle"),
    "no swizzle": ({"tensor_map": {"swizzle": 0}}, "for tiles[0, 1, 0], at byte 144, TMA writes byte 128"),
    "a short box": ({"tensor_map": {"box": (32, 64)}}, "tiles[0, 32, 0] is never copied"),
    "a narrow box": ({"tensor_map": {"box": (64, 32)}}, "tiles[0, 0, 32] is never copied"),
    "a tall box": ({"tensor_map": {"box": (128, 64)}}, "leaves the region"),
    "a transposed map": ({"tensor_map": {"dims": (1, 0)}}, "not adjacent"),
    "a box left out": ({"code": lambda code: code[:-1]}, "tiles[0, 0, 64] is never copied"),
    "a box twice": ({"code": lambda code: (*code, code[-1])}, "is copied 2 times"),
    "the next row's address": ({"operand": (0, moved(128))}, "TMA writes byte 8336, which is tiles[0, 1, 64]"),
    "a misaligned address": ({"operand": (0, moved(16))}, "has to be a multiple of 128"),
    "swapped coordinates": ({"operand": (1, swapped)}, "has to be a multiple of 16"),
    "a row too far": ({"operand": (1, coordinate(1, "add.s32", Immediate(1)))}, "leaves the region"),
    "a row that is right only below 64": (
        {"operand": (1, coordinate(1, "min.s32", Immediate(63)))},
        "a box starts at 63 in dimension 0 of x, not at 64",
    ),
    "a buffer aligned to 128 bytes only": ({"alignment": 128}, "if tiles starts at address 128"),
}


def box_verdict(tensor_map=(), code=lambda code: code, operand=None, alignment=1024):
    attempt = attempts()["tma"]
    written = last_changed(attempt.code, *operand) if operand else code(attempt.code)
    boxes = replace(attempt.result.tensor_map, **dict(tensor_map))
    return prove_tensor_copy(less_aligned(attempt.result.claim, alignment), written, boxes, DEFAULT_TIMEOUT)


@pytest.mark.parametrize("name", BOX_FAULTS)
def test_a_fault_in_a_box_is_refuted(name):
    fault, reason = BOX_FAULTS[name]
    assert box_verdict()
    proof = box_verdict(**fault)
    assert proof.verdict == "refuted" and reason in proof.detail, proof


RUN_FAULTS = {
    "the source 16 bytes on": (1, moved(16), "the copy reads byte 144"),
    "the source 8 bytes on": (1, moved(8), "multiple of 16"),
    "the destination 16 bytes on": (0, moved(16), "rows[0, 1, 0] is not in the run"),
    "the destination in the padding": (0, moved(-16), "outside the region"),
    "too few bytes": (2, lambda size: [Immediate(size.value - 16)], "has 112 bytes"),
}


@pytest.mark.parametrize("name", RUN_FAULTS)
def test_a_fault_in_a_run_is_refuted(name):
    (position, change, reason), attempt = RUN_FAULTS[name], attempts()["bulk"]
    assert prove_runs(attempt.result.claim, attempt.code, (1, 64), DEFAULT_TIMEOUT)
    proof = prove_runs(attempt.result.claim, last_changed(attempt.code, position, change), (1, 64), DEFAULT_TIMEOUT)
    assert proof.verdict == "refuted" and reason in proof.detail, proof


DESCRIPTOR_FAULTS = {
    "the 64-byte swizzle": ("a", {"change": ("add.s64", 1 << 62)}, "for tiles[0, 1, 48]"),
    "no swizzle": ("a", {"change": ("add.s64", -1 << 62)}, "wgmma reads byte"),
    "half the stride offset": ("a", {"change": ("add.s64", -32 << 32)}, "for tiles[0, 8, 48]"),
    "half the leading offset": ("b", {"change": ("add.s64", -256 << 16)}, "for tiles[0, 48, 64]"),
    "the start 16 bytes on": ("a", {"change": ("add.s64", 1)}, "which is tiles[0, 0, 56]"),
    "the start in the stage before": ("b", {"change": ("add.s64", -1024)}, "more than the start changes"),
    "a start that loses its top bit": ("a", {"change": ("and.b64", ~0x2000)}, "if tiles starts at address"),
    "no transposition": ("b", {"trans": False}, "wgmma reads byte"),
    "a buffer aligned to 512 bytes only": ("a", {"alignment": 512}, "if tiles starts at address 512"),
}


def descriptor_verdict(role, change=("add.s64", 0), trans=None, alignment=1024):
    """With the change made to the last descriptor."""
    claim, extent = attempts()[role].result.claim, {"a": 64, "b": 128}[role]
    found = describe_operand(claim, extent)
    corner, planted = list(found.descriptors)[-1], Register("%planted", TYPES["b64"])
    code = (*found.attempt.code, Instruction.of(change[0], planted, found.descriptors[corner], Immediate(change[1])))
    descriptors, trans = found.descriptors | {corner: planted}, found.trans if trans is None else trans
    return prove_operand(less_aligned(claim, alignment), code, descriptors, extent, trans, DEFAULT_TIMEOUT)


@pytest.mark.parametrize("name", DESCRIPTOR_FAULTS)
def test_a_fault_in_a_descriptor_is_refuted(name):
    role, fault, reason = DESCRIPTOR_FAULTS[name]
    assert descriptor_verdict(role)
    proof = descriptor_verdict(role, **fault)
    assert proof.verdict == "refuted" and reason in proof.detail, proof


def test_a_descriptor_with_a_base_offset_is_not_proved():
    assert descriptor_verdict("a", ("add.s64", 1 << 49)).verdict == "unknown"
