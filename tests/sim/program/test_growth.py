"""Decoding costs in proportion to a kernel's length, and its sparse analyses give what the plain rules do."""

import random
import sys
import tracemalloc

import numpy as np
import pytest

import lanewise as lw
from lanewise.ptx import flow
from lanewise.sim.program.decode import decode_kernel
from lanewise.sim.program.liveness import Liveness
from lanewise.sim.ptxas.definitions import ReachingDefinitions
from lanewise.specs.architectures import architecture
from support.long_kernels import SHAPES, long_kernel
from support.ptx_text import over_array
from support.snippets import snippet

ARCH = architecture("sm_90")


def calls_made(function, *arguments):
    """Counted, as a time would vary."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("shape", SHAPES)
def test_the_work_is_linear(shape):
    _, short, long = (calls_made(decode_kernel, long_kernel(shape, length), ARCH, True) for length in (20, 300, 1200))
    assert long < 4.4 * short


@pytest.mark.parametrize(
    "piece",
    [
        "call (%r0), f{i}, (%r0);",
        "mov.u64 %d0, f{i}; P{i}: .callprototype (.reg .b32 _) _ (.reg .b32 _); call (%r0), %d0, (%r0), P{i};",
        "L{i}: ld.volatile.global.u32 %r0, [%w0]; setp.eq.u32 %p0, %r0, 99; @%p0 bra L{i};",
        "ld.global.u32 %r1, [%w0]; add.u32 %r0, %r0, %r1; atom.global.cas.b32 %r0, [%w0], %t, %r0;",
    ],
)
def test_checking_many_functions_or_atomics_is_linear(piece):
    def launch(count):
        functions = "".join(f".func (.reg .b32 y) f{i}(.reg .b32 x) {{ mov.b32 y, x; ret; }}" for i in range(count))
        body = "mov.u32 %r0, 0;" + "".join(piece.format(i=i) for i in range(count))
        return snippet(body, np.zeros(32, np.uint32), module=functions)

    _, short, long = (calls_made(lw.check, launch(count)) for count in (40, 40, 160))
    assert long < 4.2 * short


def test_liveness_takes_linear_memory():
    def peak(length):
        steps = decode_kernel(long_kernel("early exits", length), ARCH, False).steps
        tracemalloc.start()
        try:
            Liveness(steps)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(16_000) < 4.6 * peak(4000)


def test_a_long_chain_of_signs_needs_no_deep_recursion():
    body = ".reg .f32 v<3001>;" + "".join(f"neg.f32 v{i + 1}, v{i};" for i in range(3000))
    steps = decode_kernel(over_array(f"{body} selp.f32 %f0, v3000, %f1, %p0;"), ARCH, False).steps
    assert sum(step.instruction.opcode == "xor" for step in steps) == 3000


def tangle(seed):
    """Guarded and plain writes among branches that go anywhere."""
    draw = random.Random(seed)
    code = [
        f"{draw.choice(['', '', '@%p0'])} add.f32 %f{draw.randrange(4)}, %f{draw.randrange(4)}, %f{draw.randrange(4)};"
        for _ in range(draw.randint(1, 90))
    ]
    for label in range(draw.randint(0, 9)):
        for statement in (f"L{label}:", f"@%p0 bra L{label};", draw.choice([f"bra L{label};", "@%p1 ret;", ""])):
            code.insert(draw.randint(0, len(code)), statement)
    return over_array("\n".join(code))


@pytest.mark.parametrize("seed", range(60))
def test_a_slot_is_live_where_a_path_leads_to_its_use(seed):
    program = decode_kernel(tangle(seed), ARCH, False)
    steps = program.steps

    def is_live(pc, slot):
        def onward(at):
            return [] if slot in steps[at].writes and steps[at].guard is None else steps[at].successors

        return any(slot in steps[at].used for at in flow.reachable([pc], onward))

    expected = [[slot for slot in range(len(step.routine.registers)) if is_live(step.pc, slot)] for step in steps]
    assert [program.live(step.pc) for step in steps] == expected
    assert program.peak_registers == max(map(len, expected))
    for step in (step for step in steps if not step.form.is_effect):
        assert set(step.dead) == {*step.used, *step.writes} - set(expected[step.next])


@pytest.mark.parametrize("seed", range(60))
def test_a_value_is_made_of_the_writes_that_reach_it(seed):
    values = ReachingDefinitions(tangle(seed).function)
    every_source = values.fold(lambda pc: pc, keep=set)

    def before(pc):
        def ends(block):
            span = values.spans[block]
            return [span[-1]] if span else [end for earlier in values.predecessors[block] for end in ends(earlier)]

        block = values.block_of[pc]
        return [pc - 1] if pc > values.spans[block].start else [e for b in values.predecessors[block] for e in ends(b)]

    for pc in values.pcs:
        for register in flow.reads(values.code[pc]):
            writers = values.writers.get(register.name, [])
            settling = {writer for writer in writers if values.code[writer].guard is None}
            passed = flow.reachable(before(pc), lambda at, settling=settling: [] if at in settling else before(at))
            expected = set(writers) if len(writers) < 2 else set(writers).intersection(passed)
            assert every_source(values.value(pc, register)) == expected
