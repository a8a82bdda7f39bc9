"""Every spelling of the scalar instructions, against a card's answers and against ptxas."""

import json
import random
import re
import shutil
import subprocess

import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.conform.spelling import instruction, register_type, scalar_spellings, sources
from lanewise.sim.isa.matching import matches
from lanewise.sim.isa.table import forms
from lanewise.specs.architectures import architecture
from lanewise.specs.types import TYPES
from support import suite_digests
from support.snippets import snippet, words

DIGESTS = json.loads(suite_digests.PATH.read_text())
assert DIGESTS, "pytest would skip a test that has no cases"


@pytest.mark.parametrize("opcode", sorted({name.split("_")[0] for name in DIGESTS}))
def test_every_spelling_gives_the_cards_bits(opcode):
    for name, (question, answer) in DIGESTS.items():
        if name.split("_")[0] == opcode:
            case = suite_digests.case_of(name)
            assert suite_digests.digest(case, case.launch.buffers) == question, suite_digests.changed(name)
            lw.simulate(case.launch, workers=1)
            assert suite_digests.digest(case, case.launch.buffers) == answer, name


def _line(form, op):
    def operand(role):
        return "1" if role.mark == "#" else f"%{register_type(role.type_in(op))}"

    results = {role.name: operand(role) for role in form.results}
    if (op.opcode == "setp" and op.type.count == 2) or (op.opcode == "lop3" and op.combine):
        results[form.results[0].name] += "|%pred"
    return instruction(form, op, results, {role.name: operand(role) for role in sources(form, op)})


def _near_misses(rng, op):
    """The spelling with one modifier fewer, and with one more. Those that change the operands stay.

    ptxas also takes a testp that names no test, which we refuse.
    """
    fixed = {*TYPES, "and", "or", "xor", "wide", "pack", "v2", "v4"}
    known = sorted({word for form in forms()[op.opcode] for word in form.words} - fixed - set(op.modifiers))
    if op.opcode != "testp" and (loose := [word for word in op.modifiers if word not in fixed]):
        dropped = rng.choice(loose)
        yield ".".join([op.opcode, *(word for word in op.modifiers if word != dropped)])
    if known and "wide" not in op.modifiers:
        named = op.modifiers[0] in ("lo", "hi")  # ptxas reads these as part of the opcode, and we take any order
        yield ".".join([op.opcode, *op.modifiers[:named], rng.choice(known), *op.modifiers[named:]])


def _we_accept(line, arch):
    opcode, *modifiers = line.split()[0].split(".")
    try:
        return bool(matches(opcode, tuple(modifiers), arch))
    except lw.LanewiseError:
        return False


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_we_accept_the_spellings_that_ptxas_accepts(arch, tmp_path):
    if "release 13.0" not in subprocess.run(["ptxas", "--version"], capture_output=True, text=True).stdout:
        pytest.skip("the spellings outside the ISA are those of ptxas 13.0")
    rng, lines = random.Random(0), ["add.pred %pred, %pred, %pred;"]  # an error, so that ptxas stops before it compiles
    for form, op in scalar_spellings(architecture("sm_90")):
        lines.append(line := _line(form, op))
        if not (op.combine and op.opcode.startswith("set")):
            lines += [line.replace(op.spelling, other, 1) for other in _near_misses(rng, op)]
    registers = " ".join(f".reg .{type} %{type};" for type in ("pred", "b16", "b32", "b64"))
    head = f".version 9.0 .target {arch} .address_size 64 .entry k() {{ {registers}"
    (tmp_path / "k.ptx").write_text("\n".join([head, *lines, "}"]))
    said = subprocess.run(["ptxas", f"-arch={arch}", "k.ptx"], cwd=tmp_path, capture_output=True, text=True).stderr
    refused = {lines[int(number) - 2] for number in re.findall(r"line (\d+); error", said)}
    assert len(refused) > 1000
    assert [line for line in lines if _we_accept(line, architecture(arch)) == (line in refused)] == []


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("add.bf16 %h0, %h1, %h2;", "requires sm_90"),
        ("max.xorsign.abs.f32 %r0, %r1, %r2;", "requires sm_86"),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, %r1, %r2;", "requires sm_89"),
        ("cvt.f16.f32 %h0, %r1;", "needs a rounding mode"),
        ("setp.lt.b32 %p0, %r1, %r2;", "no .lt comparison"),
    ],
)
def test_a_refusal_gives_the_reason(line, message):
    with pytest.raises(lw.LanewiseError, match=message):
        words(line, arch="sm_80", target="sm_80")


def test_an_a100_run_names_the_rules_that_only_an_h100_has_confirmed():
    launch = snippet(
        "div.u32 %r0, %t, 0; add.u32 %r0, %r0, 1; st.u32 [%w0], %r0;", np.ones(32, np.uint32), target="sm_80"
    )
    assert lw.simulate(launch, "sm_80").inferred == ("div.u32",)
    assert lw.simulate(launch, "sm_90").inferred == ()


def test_each_lane_keeps_its_own_carry_through_a_branch():
    body = """
        add.cc.u32 %r0, %t, -16; setp.lt.u32 %p0, %t, 8; @%p0 bra SKIP; xor.b32 %r0, %r0, 1;
        SKIP: addc.u32 %r1, 0, 0; st.u32 [%w0], %r1;
    """
    assert words(body).tolist() == [0] * 16 + [1] * 16
