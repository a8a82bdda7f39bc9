"""The prover's reading of each integer instruction, against the simulator's."""

import itertools
import re
from collections import defaultdict

import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.conform.spelling import instruction, register_type, scalar_spellings, sources
from lanewise.ptx.ir import Instruction
from lanewise.specs.architectures import architecture
from lanewise.verify.semantics import _RULES, results
from lanewise.verify.terms.evaluation import evaluate
from lanewise.verify.terms.terms import unknown, unsigned
from support.snippets import line_of, snippet

EDGES = [0, 1, 5, 31, 32, 0x80, 0x1234_8765, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFF9, 0xFFFF_FFFF]
A, B, C = np.array([(a, b, a * 77 + b * 3 & 0xFFFF_FFFF) for a, b in itertools.product(EDGES, repeat=2)], np.uint32).T

# Constants, vectors, and chains whose terms are not cut between steps. Each reads %r0 to %r2, and writes %r3.
PROGRAMS = [
    *(
        f"setp.gt.s32 %p0, %r0, 3; setp.lt.{logic}.u32 %p1|%p2, %r1, %r2, !%p0;"
        "xor.pred %p3, %p0, %p2; selp.b32 %r3, 1, 2, %p3"
        for logic in ("and", "or", "xor")
    ),
    "set.lt.u32.s32 %r3, %r0, %r1",
    "and.b32 %r3, %r0, 0xfffffc70",
    "bfe.s32 %r3, %r0, 4, 12",
    "bfi.b32 %r3, %r0, %r1, 5, 9",
    "prmt.b32 %r3, %r0, %r1, 0x9d40",
    "lop3.b32 %r3, %r0, %r1, %r2, 0xca",
    "mul.wide.s32 %d0, %r0, %r1; mad.wide.u32 %d1, %r1, %r2, %d0; shr.s64 %d1, %d1, 21; cvt.u32.u64 %r3, %d1",
    "add.s32 %r4, %r0, %r1; cvt.s64.s32 %d0, %r4; mov.b64 {%r5, %r3}, %d0",
    "mov.b32 {%h0, %h1}, %r0; add.s16 %h2, %h0, %h1; mov.b32 %r3, {%h2, %h0}",
]


def test_constants_and_chains_give_the_simulators_bits():
    inputs, out = np.stack([A, B, C, C], 1), np.zeros((len(A), len(PROGRAMS)), np.uint32)
    start = f"mad.wide.u32 %d8, %g, 16, %a0; mad.wide.u32 %d9, %g, {4 * len(PROGRAMS)}, %a1;\n"
    body = [
        f"ld.global.v4.u32 {{%r0, %r1, %r2, %r9}}, [%d8]; {p}; st.global.u32 [%d9+{4 * i}], %r3;"
        for i, p in enumerate(PROGRAMS)
    ]
    launch = snippet(start + "\n".join(body), inputs, out, block=len(A))
    lw.simulate(launch)

    terms = {f"%r{i}": unknown(f"r{i}", 0, 2**32 - 1) for i in range(3)}
    point = dict(zip(terms.values(), (column.astype(np.int64) for column in (A, B, C)), strict=True))
    statements = [s for s in launch.kernel.function.body if isinstance(s, Instruction)]
    lines = [list(group) for _, group in itertools.groupby(statements, lambda s: s.line)][-len(PROGRAMS) - 1 : -1]
    for text, (_, *instructions, _), expected in zip(PROGRAMS, lines, out.T, strict=True):
        values = dict(terms)
        for written in instructions:
            found = results(written, lambda register, values=values: values[register.name], lambda low, high: low)
            values |= {register.name: value for register, value in found.items()}
        assert (evaluate(unsigned(values["%r3"], 32), point) == expected).all(), text


def integer_spellings():
    """By opcode, those with no operand but integers and predicates in registers."""
    found = defaultdict(list)
    for form, op in scalar_spellings(architecture("sm_90")):
        roles = (*form.results, *sources(form, op))
        if not any(role.mark or role.type_in(op).kind == "float" or role.type_in(op).bits in (2, 4) for role in roles):
            found[op.opcode].append((form, op))
    return found


SPELLINGS = {opcode: found for opcode, found in integer_spellings().items() if opcode in _RULES}
WIDE_EDGES = [*EDGES, 0x7FFF, 0x8000, 2**32, 0x0123_4567_89AB_CDEF, 2**63 - 1, 2**63, 2**64 - 7, 2**64 - 1]
OPERANDS = [
    (a, b, WIDE_EDGES[i % 17], WIDE_EDGES[i % 5]) for i, (a, b) in enumerate(itertools.product(WIDE_EDGES, repeat=2))
]
PREFIXES = {1: "%p", 16: "%h", 32: "%r", 64: "%d"}


def simulated(form, op):
    """The instruction, and its first result for each row of OPERANDS. Source i is in the registers numbered i."""
    names = {
        role.name: f"{PREFIXES[register_type(role.type_in(op)).bits]}{i}" for i, role in enumerate(sources(form, op))
    }
    bits = register_type(form.results[0].type_in(op)).bits
    loads = (
        f"ld.global.u64 %d{i}, [%d8+{8 * i}]; cvt.u32.u64 %r{i}, %d{i}; cvt.u16.u64 %h{i}, %d{i};"
        f"and.b32 %r9, %r{i}, 1; setp.ne.u32 %p{i}, %r9, 0;"
        for i in range(4)
    )
    text = instruction(form, op, {form.results[0].name: f"{PREFIXES[bits]}5"}, names)
    widen = "selp.u64 %d5, 1, 0, %p5;" if bits == 1 else f"cvt.u64.u{bits} %d5, {PREFIXES[bits]}5;"
    body = f"mad.wide.u32 %d8, %g, 32, %a0; {''.join(loads)}\n{text}\n{widen}"
    out = np.zeros(len(OPERANDS), np.uint64)
    store = "mad.wide.u32 %d8, %g, 8, %a1; st.global.u64 [%d8], %d5;"
    launch = snippet(body + store, np.array(OPERANDS, np.uint64), out, block=len(out))
    lw.simulate(launch)
    return next(i for i in launch.kernel.function.instructions if i.line == line_of(launch, text)), out.tolist()


@pytest.mark.parametrize("opcode", SPELLINGS)
def test_every_spelling_with_a_rule_gives_the_simulators_bits(opcode):
    compared = 0
    for form, op in SPELLINGS[opcode]:
        written, expected = simulated(form, op)
        result, *given = written.operands
        for row, bits in list(zip(OPERANDS, expected, strict=True))[:: 1 if len(SPELLINGS[opcode]) < 50 else 5]:
            values = {register: value % 2**register.type.bits for register, value in zip(given, row, strict=False)}
            found = results(written, values.get, lambda low, high: unknown("free", low, high))
            if found and isinstance(found[result], int):
                compared += 1
                assert found[result] % 2**result.type.bits == bits, (op.spelling, values)
    assert compared


@pytest.mark.parametrize(
    "text",
    [
        "add.f32 %r3, %r0, %r1",
        "add.u16x2 %r3, %r0, %r1",
        "prmt.b32.f4e %r3, %r0, %r1, 1",
        "mad.hi.sat.s32 %r3, %r0, %r1, %r2",
    ],
)
def test_other_forms_are_left_unknown(text):
    written = snippet(f"{text};").kernel.function.body[-2]
    assert re.match(written.spelling, text)
    assert results(written, lambda register: 1, None) is None
