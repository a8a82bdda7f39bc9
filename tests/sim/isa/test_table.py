"""What forms declare, and the lists below the table that have to agree with it."""

import itertools

import pytest

import lanewise as lw
from lanewise.lang.codegen.finish import KEPT
from lanewise.ptx import flow, ir
from lanewise.sim.isa.effects import Control, Effects
from lanewise.sim.isa.matching import matches
from lanewise.sim.isa.table import forms
from lanewise.specs.architectures import architecture
from lanewise.specs.types import TYPES
from support.paths import RECORDINGS

ARCH = architecture("sm_90")
SAMPLES = [
    (form, op) for family in forms().values() for form in family for op in itertools.islice(form.spellings(ARCH), 3)
]


def written_out(form, op):
    """An instruction with a register named after each role."""
    roles = {role.name: role for role in (*form.results, *form.sources) if role.mark != "%" and role.is_in(op)}
    registers = [ir.Register(name, TYPES["b32"]) for name in roles]
    operands = [{"[": ir.Address(r), "#": ir.Immediate(0)}.get(roles[r.name].mark, r) for r in registers]
    return ir.Instruction.of(op.spelling, *operands)


def test_control_flow_knows_what_every_form_reads_and_writes():
    for form, op in SAMPLES:
        instruction, control = written_out(form, op), form.effects_of(op).control
        assert [r.name for r in flow.writes(instruction)] == [r.name for r in form.results if r.mark != "%"], (
            op.spelling
        )
        assert {r.name for r in flow.reads(instruction)} >= {
            r.name for r in form.sources if r.mark in ("", "[") and r.is_in(op)
        }, op.spelling
        assert flow.ends_block(instruction) == (control not in (Control.NONE, Control.CALL) or op.opcode == "trap")


def test_every_form_is_declared_without_a_slip():
    for _, op in SAMPLES:
        assert matches(op.opcode, op.modifiers, ARCH)


def test_an_effect_with_an_address_says_what_it_does_there():
    for form, op in SAMPLES:
        effects = form.effects_of(op)
        if form.is_effect and not effects.fence:
            addresses = {role.name for role in form.sources if role.mark == "["}
            assert addresses <= {access.role for access in effects.accesses}, op.spelling


def test_an_access_that_is_not_declared_cannot_be_made():
    with pytest.raises(LookupError, match="declares no write access"):
        Effects().access("write")


def test_the_language_drops_no_instruction_that_has_an_effect():
    kernels = (lw.Launch.load(path).kernel for path in (RECORDINGS / "language").glob("*.zip"))
    emitted = {(i.opcode, i.modifiers) for kernel in kernels for i in kernel.function.instructions if flow.writes(i)}
    with_forms = ((opcode, matches(opcode, modifiers, ARCH)[0][0]) for opcode, modifiers in emitted)
    with_effects = {opcode for opcode, form in with_forms if form.is_effect or form.sync}
    assert {"ld", "atom", "mma"} <= with_effects <= KEPT


def test_an_attribute_that_no_form_declares_is_an_error():
    _, op, _ = matches("add", ("u32",), ARCH)[0]
    assert op.ftz is None
    with pytest.raises(AttributeError, match="ftzz"):
        _ = op.ftzz
    with pytest.raises(AttributeError, match="derives"):
        op.ftzz = True
