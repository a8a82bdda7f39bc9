"""What is not modelled is refused by name and line, once a thread reaches it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim import plan
from lanewise.sim.engine.device_calls import LIBRARY
from lanewise.sim.isa.refused import DRIVER_FUNCTIONS
from lanewise.specs.errors import UnsupportedError
from support.snippets import line_of, snippet

MODULE = ".extern .func elsewhere(); .extern .global .u32 far; .global .texref picture;"
NOT_MODELLED = [
    ("frobnicate.b32 %r0;", "frobnicate is not an instruction"),
    ("add.wobble.s32 %r0, %r0, 1;", "modifier .wobble of add"),
    ("tex.1d.v4.s32.s32 {%r0, %r1, %r2, %r3}, [picture, {%r4}];", "no textures"),
    ("mov.u64 %d0, picture;", "picture is a .texref"),
    ("ld.global.u32 %r0, [far];", "far is declared .extern"),
    ("call elsewhere;", "elsewhere is defined outside this module"),
    ("call %d9, prototype;", "elsewhere is defined outside this module"),
]


def reaching(instruction, thread, **options):
    """Only that thread of the grid gets to the instruction, after all have stored 1. The rest then store 2."""
    body = f"""st.global.u32 [%w0], 1; setp.ne.u32 %p1, %g, {thread}; @%p1 bra past;
        prototype: .callprototype _ (); mov.u64 %d9, elsewhere;
        {instruction}
        past: mov.u32 %r9, %g; add.u32 %r9, %r9, 2; sub.u32 %r9, %r9, %g; st.global.u32 [%w0], %r9;"""
    return snippet(body, np.zeros(128, np.uint32), module=MODULE, grid=4, **options)


@pytest.mark.parametrize(("instruction", "message"), NOT_MODELLED)
@pytest.mark.parametrize("run", [lw.simulate, lw.check])
def test_what_a_thread_reaches_is_refused_by_name_and_line(instruction, message, run):
    launch = reaching(instruction, 70)
    with pytest.raises(UnsupportedError, match=rf"(?s){message}.*PTX line {line_of(launch, instruction)}"):
        run(launch)
    assert not launch.buffers["arg0"].any()


@pytest.mark.parametrize("instruction", [instruction for instruction, _ in NOT_MODELLED[:-1]])
@pytest.mark.parametrize("guard", ["", "@%p1 "])
def test_what_no_thread_executes_stops_no_run_and_no_check_but_a_proof(instruction, guard):
    launch = reaching(guard + instruction, 70 if guard else 999, fmad=True)
    line = line_of(launch, instruction)
    assert lw.check(launch).clean
    with pytest.raises(UnsupportedError, match=f"PTX line {line}"):
        lw.prove_launch(launch)
    run = lw.simulate(launch)
    assert (launch.buffers["arg0"] == 2).all() and run.unreached == (line,) and f"PTX line {line}" in str(run)


def test_a_worker_that_reaches_one_only_through_a_race_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr(plan, "BATCH_THREADS", 32)
    body = """ld.global.u32 %r0, [%a0]; setp.lt.u32 %p0, %r0, %s0; @%p0 frobnicate;
        add.u32 %r0, %r0, 1; st.global.u32 [%a0], %r0;"""
    count = np.zeros(1, np.uint32)
    with ThreadPoolExecutor(2) as executor:
        lw.simulate(snippet(body, count, grid=8), workers=2, executor=executor)
    assert count[0] == 8


def test_a_diff_traces_past_what_is_not_reached():
    body = """setp.eq.u32 %p1, %t, 99; @%p1 tex.1d.v4.s32.s32 {%r0, %r1, %r2, %r3}, [picture, {%r4}];
        mov.u32 %r1, %nsmid; st.global.u32 [%w0], %r1;"""
    found = lw.diff(snippet(body, np.zeros(32, np.uint32), module=MODULE, target="sm_80"), "sm_80", "sm_90")
    assert found and not any("failed" in note for note in found.notes)


def test_the_debugger_stops_at_a_refused_instruction():
    with lw.debug(reaching("frobnicate.b32 %r0;", 3)) as debugger, pytest.raises(UnsupportedError, match="lane 3"):
        for _ in range(99):
            assert str(debugger.step())


def test_the_drivers_functions_are_those_that_are_supplied():
    assert tuple(LIBRARY) == DRIVER_FUNCTIONS


@pytest.mark.parametrize(
    ("instruction", "arch", "message"),
    [
        ("stmatrix.sync.aligned.m8n8.x1.shared.b16 [%r0], {%r1};", "sm_80", "stmatrix requires sm_90"),
        ("elect.sync %r0|%p0, -1;", "sm_80", "elect requires sm_90"),
        ("atom.global.add.noftz.bf16 %h0, [%a0], %h1;", "sm_80", "atom.global.add.noftz.bf16 requires sm_90"),
        ("add.s32 %r0, %d0, 1;", "sm_90", "%d0 is a .b64, where a .s32 is needed"),
        ("add.s32 %r0, %r1;", "sm_90", "takes 3 operands, not 2"),
        ("ld.global.v4.b32 {%r0, %r1}, [%a0];", "sm_90", "has 2 elements, and needs 4"),
    ],
)
def test_what_the_card_would_not_load_is_refused_on_any_path(instruction, arch, message):
    out = np.zeros(32, np.uint32)
    body = f"st.global.u32 [%w0], 1; setp.eq.u32 %p1, %t, 99; @!%p1 ret;\n{instruction}"
    launch = snippet(body, out)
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
