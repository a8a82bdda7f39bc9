"""The prover's reading of each integer instruction, against the simulator's."""

import itertools
import re

import numpy as np
import pytest

import lanewise as lw
from lanewise.ptx.ir import Instruction
from lanewise.verify.semantics import results
from lanewise.verify.terms.evaluation import evaluate
from lanewise.verify.terms.terms import unknown, unsigned
from support.snippets import snippet

EDGES = [0, 1, 5, 31, 32, 0x80, 0x1234_8765, 0x7FFF_FFFF, 0x8000_0000, 0xFFFF_FFF9, 0xFFFF_FFFF]
A, B, C = np.array([(a, b, a * 77 + b * 3 & 0xFFFF_FFFF) for a, b in itertools.product(EDGES, repeat=2)], np.uint32).T

# Each reads %r0, %r1 and %r2, and leaves its result in %r3.
PROGRAMS = [
    *(
        f"{op} %r3, %r0, %r1"
        for op in ("add.s32", "add.sat.s32", "sub.u32", "sub.sat.s32", "mul.lo.s32", "mul.hi.s32", "mul.hi.u32")
    ),
    *(f"{op}.{sign}32 %r3, %r0, %r1" for op in ("min", "max", "shr") for sign in "su"),
    *(f"or.b32 %r1, %r1, 2; {op}.{sign}32 %r3, %r0, %r1" for op in ("div", "rem") for sign in "su"),
    *(
        f"{op} %r3, %r0, %r1"
        for op in ("and.b32", "or.b32", "xor.b32", "shl.b32", "max.relu.s32", "bmsk.clamp.b32", "bmsk.wrap.b32")
    ),
    *(
        f"{op} %r3, %r0"
        for op in (
            "neg.s32",
            "abs.s32",
            "not.b32",
            "cnot.b32",
            "cvt.s32.s8",
            "cvt.u16.s32",
            "cvt.sat.s8.s32",
            "cvt.sat.u32.s32",
        )
    ),
    *(f"{op} %r3, %r0, %r1, %r2" for op in ("mad.lo.s32", "mad.hi.u32", "dp4a.u32.s32", "bfe.u32", "shf.l.wrap.b32")),
    *(f"{op} %r3, %r2, %r0, %r1" for op in ("shf.l.clamp.b32", "shf.r.clamp.b32", "shf.r.wrap.b32")),
    *(
        f"setp.{test} %p0, %r0, %r1; selp.b32 %r3, %r2, -7, %p0"
        for test in ("lt.s32", "le.u32", "hi.u32", "ge.s32", "ne.b32")
    ),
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


def test_every_rule_gives_the_simulators_bits():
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
        for instruction in instructions:
            found = results(instruction, lambda register, values=values: values[register.name], lambda low, high: low)
            values |= {register.name: value for register, value in found.items()}
        assert (evaluate(unsigned(values["%r3"], 32), point) == expected).all(), text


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
    instruction = snippet(f"{text};").kernel.function.body[-2]
    assert re.match(instruction.spelling, text)
    assert results(instruction, lambda register: 1, None) is None
