"""What is not modelled is refused by name and line, before anything runs."""

import numpy as np
import pytest

import lanewise as lw
from support.snippets import line_of, snippet


@pytest.mark.parametrize(
    ("instruction", "arch", "message"),
    [
        ("stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r0], {%r1};", "sm_80", "stmatrix requires sm_90"),
        ("elect.sync %r0|%p0, -1;", "sm_80", "elect requires sm_90"),
        ("atom.global.add.noftz.bf16 %h0, [%a0], %h1;", "sm_80", "atom.global.add.noftz.bf16 requires sm_90"),
        ("frobnicate.b32 %r0;", "sm_90", "frobnicate is not an instruction"),
        ("add.wobble.s32 %r0, %r0, 1;", "sm_90", "modifier .wobble of add"),
        ("tex.1d.v4.s32.s32 {%r0, %r1, %r2, %r3}, [%d0, {%r4}];", "sm_90", "no textures"),
        ("add.s32 %r0, %d0, 1;", "sm_90", "%d0 is a .b64, where a .s32 is needed"),
        ("add.s32 %r0, %r1;", "sm_90", "takes 3 operands, not 2"),
        ("ld.global.v4.b32 {%r0, %r1}, [%a0];", "sm_90", "has 2 elements, and needs 4"),
        ("call elsewhere;", "sm_90", "elsewhere is defined outside this module"),
    ],
)
def test_refusal_names_the_instruction_and_its_line(instruction, arch, message):
    out = np.zeros(32, np.uint32)
    body = f"st.global.u32 [%w0], 1; setp.eq.u32 %p1, %t, 99; @!%p1 ret;\n{instruction}"
    launch = snippet(body, out, module=".extern .func elsewhere();")
    with pytest.raises(lw.LanewiseError) as error:
        lw.simulate(launch, arch)
    assert message in str(error.value)
    assert f"PTX line {line_of(launch, instruction)}" in str(error.value)
    assert not out.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "sm_70"}, "only lanewise.mma"),
        ({"arch": "hopper"}, "not an architecture"),
        ({"workers": 0}, "workers must be at least 1"),
        ({"ctas": [4]}, r"CTA 4 is not in the grid \(4, 1, 1\)"),
        ({"ctas": 3}, "list of CTA numbers"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(lw.LanewiseError, match=message):
        lw.simulate(snippet("", grid=4), **options)


def test_more_shared_memory_than_the_card_has_is_refused():
    with pytest.raises(lw.LanewiseError, match="200000 bytes of shared memory; sm_80 has 166912"):
        lw.simulate(snippet("", shared_bytes=200_000), "sm_80")
