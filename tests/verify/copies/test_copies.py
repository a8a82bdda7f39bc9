"""Faults planted in emitted code, and copies under stated assumptions."""

import re
from dataclasses import replace

import pytest

import lanewise as lw
from lanewise.ptx.ir import Address, Immediate, Instruction, Register, Vector
from lanewise.specs.layouts.layout import Layout
from lanewise.specs.types import TYPES
from lanewise.verify.copies.prove import prove_copy
from support.copies import Copy, array, registers, run_time, shared

A = "(2,8,2,4,2):(2,4L,4,1L,1)"
FRAGMENT = registers((16, 32), "(2,8,4,4,2):(2,4L,4,1L,1)")
STAGED = shared(
    (3, 16, 64),
    Layout.swizzled((3, 16, 64), 3, 2),
    origin=(run_time(0, "stage"), 0, run_time(1, "k", 32)),
    extents=(16, 32),
)
PITCHED = replace(array((16, 32), Layout.strided((16, 32), (run_time(2, "pitch", 8), 1))), bounded=False)
COPIES = {
    "load": Copy(FRAGMENT, STAGED),
    "store": Copy(STAGED, FRAGMENT),
    "global": Copy(PITCHED, FRAGMENT),
    "fetch": Copy(shared((16, 32)), PITCHED, options={"asynchronous": True}),
    "ragged": Copy(shared((5, 8)), array((8, 8), extents=(5, 8))),
    "packed": Copy(registers((32, 3), "(32,3):(1L,1)"), shared((32, 3))),
}


def first(code, opcode, constant=None):
    def fits(instruction):
        return instruction.opcode == opcode and (constant is None or Immediate(constant) in instruction.operands)

    return next(i for i, instruction in enumerate(code) if fits(instruction))


def edit(opcode, change, constant=None):
    def plant(code):
        i = first(code, opcode, constant)
        changed = change(code[i])
        return [*code[:i], *(changed if isinstance(changed, list) else [changed]), *code[i + 1 :]]

    return plant


def operands(change):
    return lambda instruction: replace(instruction, operands=tuple(map(change, instruction.operands)))


def constant(opcode, old, new):
    return edit(opcode, operands(lambda o: Immediate(new) if o == Immediate(old) else o), old)


def moved(distance):
    return operands(lambda o: replace(o, offset=o.offset + distance) if isinstance(o, Address) else o)


def reordered(*order):
    return operands(lambda o: Vector(tuple(o.items[i] for i in order)) if isinstance(o, Vector) else o)


def transposed(instruction):
    return replace(instruction, modifiers=(*instruction.modifiers, "trans"))


def without_xor(instruction):
    return Instruction("mov", ("b32",), instruction.operands[:2])


def in_32_bits(instruction):
    """The product of mad.wide, taken in 32 bits and then widened."""
    result, a, b, c = instruction.operands
    low = Register("%low", TYPES["b32"])
    return [
        Instruction("mul", ("lo", "s32"), (low, a, b)),
        replace(instruction, operands=(result, low, Immediate(1), c)),
    ]


PLANTED = {
    "trans flipped": (
        "load",
        edit("ldmatrix", transposed),
        r"lane 0, slot 1 .* should get tile\[0, 0, 1\] .* gets tile\[0, 1, 0\]",
    ),
    "matrices swapped": (
        "load",
        edit("ldmatrix", reordered(0, 2, 1, 3)),
        r"should get tile\[0, 8, 0\] .* gets tile\[0, 0, 8\]",
    ),
    "a register named twice": ("load", edit("ldmatrix", reordered(0, 2, 2, 3)), "slot 2 never gets"),
    "a wrong lane stride": ("load", constant("mad", 128, 256), "should get"),
    "a wrong lane mask": ("load", constant("and", 15, 7), r"should get tile\[0, 8, 0\] .* gets tile\[0, 0, 0\]"),
    "a missing XOR": ("load", edit("xor", without_xor), "should get"),
    "a misaligned row": ("load", edit("ldmatrix", moved(8)), "lane 0's row starts at byte 8"),
    "a wrong stage stride": ("load", constant("mad", 2048, 1024), "with stage = 1, k = 0: lane 0, slot 0"),
    "a wrong column scale": ("load", constant("mad", 2, 1), "with stage = 0, k = 32: "),
    "a dropped load": ("load", edit("ldmatrix", lambda i: []), "never gets"),
    "quadrants swapped in a store": ("store", edit("stmatrix", reordered(1, 0, 2, 3)), "should write"),
    "a store done twice": ("store", edit("stmatrix", lambda i: [i, i]), "is stored 2 times"),
    "a dropped store": ("store", edit("stmatrix", lambda i: []), "is never stored"),
    "a store past the end": ("store", edit("stmatrix", moved(6144)), "outside the region"),
    "an index that wraps in 32 bits": ("global", edit("mad", in_32_bits, 16), "with pitch = 134217728: "),
    "both addresses moved": ("fetch", edit("cp", moved(16)), r"tile\[0, 0\] is never stored"),
    "a missing guard": ("ragged", lambda code: [replace(i, guard=None) for i in code], "outside the region"),
    "halves swapped": ("packed", constant("prmt", 0x5410, 0x1054), r"should get tile\[0, 0\] .* gets tile\[0, 1\]"),
    "a neighbouring slot clobbered": (
        "packed",
        lambda code: [*code[:-1], without_xor(code[-1])],
        "slot 3 of fragment is overwritten",
    ),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_refuted(fault):
    name, plant, message = PLANTED[fault]
    attempt = COPIES[name].dispatch()
    assert attempt.proof
    proof = prove_copy(attempt.result.claim, plant(list(attempt.code))).proof
    assert proof.verdict == "refuted" and re.search(message, proof.detail), proof


def test_code_that_cannot_be_followed_is_unknown():
    attempt = COPIES["load"].dispatch()
    code = edit("xor", lambda i: Instruction("brev", ("b32",), i.operands[:2]))(list(attempt.code))
    assert prove_copy(attempt.result.claim, code).proof.verdict == "unknown"


def test_a_copy_is_proved_for_every_k_and_every_pitch_that_is_a_multiple_of_8():
    tile = "(16,16):(pitch,1) + 16*k"
    assert lw.prove_copy(A, tile, assume=["pitch % 8 == 0", "pitch >= 16"], variant="warp_ldmatrix")
    proof = lw.prove_copy(A, tile, assume=["pitch % 4 == 0", "pitch >= 16"], variant="warp_ldmatrix")
    assert proof.counterexample == {"pitch": 20, "k": 0, "thread": 1, "byte": 40}


def test_a_stage_past_the_buffer_is_the_counterexample():
    tile = "Swizzle<3,3,3> o (16,16):(64,1) + 16*k + 1024*stage"
    assert lw.prove_copy(tile, A, size=2048, assume=["k < 4", "stage < 2"])
    assert lw.prove_copy(tile, A, size=2048, assume=["k < 4", "stage < 3"]).counterexample == {"k": 0, "stage": 2}


def test_rows_that_step_by_columns_do_not_give_operand_a():
    fragment, tile = "(2,8,4,2):(2,4L,1L,1)", "(16,8):(8,1)"
    proof = lw.prove_copy(fragment, tile, rows="lane % 8 * 8 + lane // 8 * 8")
    assert "lane 0, slot 2 (register 1) should get tile[8, 0] at offset 64, but gets tile[1, 0]" in str(proof)
    assert lw.prove_copy(fragment, tile, rows="lane * 8")


def test_a_pitch_of_17_misaligns_ldmatrix():
    proof = lw.prove_copy(A, "(16,16):(17,1)", variant="warp_ldmatrix")
    assert "lane 1's row starts at byte 34" in str(proof) and "multiple of 16" in str(proof)
    assert lw.prove_copy(A, "(16,16):(24,1)", variant="warp_ldmatrix")


@pytest.mark.parametrize(("swizzle", "degree"), [("", 8), ("Swizzle<3,3,3> o ", 2), ("Swizzle<3,3,4> o ", None)])
def test_the_degree_of_a_conflict_is_exact_and_its_cures_work(swizzle, degree):
    fragment = "(4,2,4,8):(1L,1,2,4L)"
    proof = lw.prove_copy(fragment, swizzle + "(8,32):(128,1)", banks=True)
    assert proof.counterexample.get("degree") == degree
    assert bool(proof) == (degree is None)
    for cure in ("swizzle", "padding") if degree else ():
        cured = lw.prove_copy(fragment, proof.counterexample[cure], shape=(8, 32), banks=True)
        assert cured and "x4.trans" in str(cured)


@pytest.mark.parametrize(
    ("elements", "pitch", "degree"), [(1, 1, 1), (1, 32, 32), (2, 2, 1), (2, 4, 2), (4, 4, 1), (4, 12, 1), (4, 8, 2)]
)
def test_wide_accesses_are_counted_in_their_own_phases(elements, pitch, degree):
    proof = lw.prove_copy(f"(32,{elements}):(1L,1)", f"(32,{elements}):({pitch},1)", "f32", banks=True)
    assert proof.counterexample.get("degree", 1) == degree


def test_conflicts_are_counted_for_every_pitch():
    assert lw.prove_copy(A, "(16,16):(16*p+8,1)", assume="p >= 1", banks=True)
    assert lw.prove_copy(A, "(16,16):(8*p,1)", assume="p >= 3", banks=True).counterexample == {"p": 8, "degree": 8}
