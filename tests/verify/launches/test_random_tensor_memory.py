"""The prover against the simulator, on random uses of tensor memory and random ways to hand its address round.

Set LANEWISE_EXAMPLES=300 for the long run.
"""

import os
import random
from collections import Counter

import lanewise as lw
from lanewise.specs.tensor_memory import COPY_SHAPES, MOVE_SHAPES, SPLIT_SHAPE, move_fragment
from support.snippets import snippet
from support.tcgen05 import ARCH, allocate, descriptor, free, registers, shape
from support.twins import wait

EXAMPLES = int(os.environ.get("LANEWISE_EXAMPLES", "16"))
SHARED = """.shared .align 1024 .b8 s[16384]; .shared .align 8 .b64 m; mov.u32 %r60, s;
setp.eq.u32 %p9, %t, 0; setp.ne.u32 %p1, 0, 0; setp.lt.u32 %p8, %t, 32;
"""
MEET = "barrier.cluster.arrive; barrier.cluster.wait;"
CODES = {"f16": (0, 0, 1), "tf32": (2, 2, 1), "i8": (1, 0, 2), "f8f6f4": (0, 4, 1)}
SCALED = {"mxf8f6f4.block_scale": (0, 1, 0), "mxf4.block_scale": (1, 1, 0)}


class Use:
    """One instruction in an allocation of 64 columns. Each choice is the usual one, or now and then any other."""

    def __init__(self, rng):
        self.rng, self.ctas, self.setup = rng, rng.choice((1, 1, 2)), ""
        self.group = f"cta_group::{self.ctas}"
        self.text = rng.choice((self.move, self.copy, self.product, self.product))()

    def launch(self):
        done = f"@%p9 tcgen05.commit.{self.group}.mbarrier::arrive::one.shared::cluster.b64 [m];{wait('m', 0)}"
        body = f"{SHARED}{allocate(64, self.group, MEET)}{self.setup}{self.text}\n{done}{free(64, self.group, MEET)}"
        return snippet(body, grid=2, cluster=2, **ARCH)

    def pick(self, usual, *others):
        return self.rng.choice(others) if self.rng.random() < 0.12 else usual

    def cells(self, base="%r50"):
        lane, column = self.pick(0, 1, 8, 16, 16, 31, 32, 128), self.pick(0, -1, 32, 48, 56, 57, 60, 62, 63, 64)
        return f"[{base}+{(lane << 16) + column}]"

    def matrix(self, register):
        start, stride = self.pick(0, 16, 8192, 12288, 12304, 16256), self.pick(256, 0, 512, 1024, 2048)
        self.setup += descriptor(register, start, self.pick(128, 16, 4096), stride, self.pick(0, 1, 2, 3, 4, 6))
        self.setup += f"xor.b64 {register}, {register}, {self.pick(0, 0, 1 << 46, 1 << 52, 1 << 14)};\n"
        return register

    def move(self):
        rng = self.rng
        form, repeats, halves = rng.choice(MOVE_SHAPES), rng.choice((1, 2, 8)), rng.random() < 0.3
        data, at = registers(move_fragment(form, repeats).registers, 10), self.cells(self.pick("%r51", "%r50"))
        at += f", {self.pick(16, 0, 48, 56, 63, 64)}" * (form == SPLIT_SHAPE)
        self.setup += f"and.b32 %r8, %t, {self.pick(0, 1, 32)}; add.u32 %r51, %r51, %r8;\n"
        if rng.random() < 0.5:
            return f"tcgen05.ld.sync.aligned.{form}.x{repeats}{'.pack::16b' * halves}.b32 {data}, {at};"
        return f"tcgen05.st.sync.aligned.{form}.x{repeats}{'.unpack::16b' * halves}.b32 {at}, {data};"

    def copy(self):
        return f"@%p9 tcgen05.cp.{self.group}.{self.rng.choice(COPY_SHAPES)} {self.cells()}, {self.matrix('%d0')};"

    def product(self):
        rng, (kind, codes) = self.rng, self.rng.choice([*CODES.items(), *SCALED.items()])
        m, n = self.pick(128 * self.ctas, 64, 64 * self.ctas, 256), self.pick(32, 8, 16, 64, 80, 128)
        flags = self.pick(0, 1 << 15, 1 << 16, 1 << rng.randrange(32)) ^ (kind in SCALED) << 23
        a = self.cells() if rng.random() < 0.4 else self.matrix("%d0")
        scales = f"{self.cells()}, {self.cells()}, " * (kind in SCALED)
        operands = f"{self.cells()}, {a}, {self.matrix('%d1')}, {shape(m, n, *codes) ^ flags}, {scales}%p1"
        return f"@%p9 tcgen05.mma.{self.group}.kind::{kind} {operands};"


class Protocol:
    """A right way to allocate, share, use and free columns, with a few steps dropped, moved, guarded or added."""

    SYNC, LOAD = "bar.sync 0;", "ld.shared.u32 %r50, [s];"
    ALLOC = "@%p8 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [s], 32;"
    USE = (
        "and.b32 %r51, %t, 96; mad.lo.u32 %r51, %r51, 65536, %r50; tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r2}, [%r51];"
    )
    SPOIL = "st.shared.u32 [s], 600;"

    def __init__(self, rng):
        steps = [self.SPOIL, self.SYNC, self.ALLOC, self.SYNC, self.LOAD, self.SYNC, self.USE, self.SPOIL, self.SYNC]
        steps.append(free(barrier=""))
        for label in range(rng.randint(1, 3)):
            at, to = (rng.randrange(len(steps)) for _ in range(2))
            test = f"setp.{rng.choice(('lt', 'ge'))}.u32 %p2, %t, {rng.choice((32, 64, 128))};"
            trips = f"{test} selp.u32 %r{20 + label}, 2, {rng.choice((1, 2, 2))}, %p2;"
            again = f"sub.u32 %r{20 + label}, %r{20 + label}, 1; setp.ne.u32 %p2, %r{20 + label}, 0; @%p2 bra L{label};"
            match rng.randrange(6):
                case 0:
                    del steps[at]
                case 1:
                    steps.insert(to, steps.pop(at))
                case 2:
                    steps[at] = f"{test} @!%p2 bra L{label};\n{steps[at]}\nL{label}:"
                case 3:
                    steps[at : at + 2] = ["\n".join([f"{trips} L{label}:", *steps[at : at + 2], again])]
                case 4:
                    steps.insert(to, f"{test} @%p2 bar.{rng.choice(('sync', 'arrive'))} {rng.randrange(2)}, 64;")
                case 5:
                    steps.insert(to, rng.choice((self.SYNC, self.LOAD, self.USE, self.SPOIL, MEET)))
        self.text = "mov.u32 %r50, 600;\n" + "\n".join(steps)

    def launch(self):
        return snippet(SHARED + self.text, **ARCH)


def faults(launch, schedules):
    """The kinds. Under schedule 2, allocations do not start at column 0."""
    found = set()
    for schedule in schedules:
        try:
            lw.simulate(launch.copy(), "sm_100", schedule=schedule)
        except lw.LanewiseError as error:
            found.add(getattr(error, "kind", "refused"))
    return found


def test_a_use_that_is_proved_runs_and_one_that_is_refuted_faults():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(2 * EXAMPLES):
        launch = Use(rng).launch()
        proof, found = lw.prove_launch(launch, arch="sm_100"), faults(launch, (None, 2))
        if proof.verdict != "unknown":
            assert bool(proof) != bool(found), f"{launch.kernel.ptx}\n{proof}\n{found}"
        outcomes[proof.verdict] += 1
    print(dict(outcomes))
    assert min(outcomes["proved"], outcomes["refuted"]) > EXAMPLES // 2 > outcomes["unknown"]


def test_a_protocol_that_is_proved_runs_under_every_schedule():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(EXAMPLES):
        launch = Protocol(rng).launch()
        proof = lw.prove_launch(launch, arch="sm_100")
        context = f"{launch.kernel.ptx}\n{proof}"
        if proof:
            assert faults(launch, (None, 1, 2, 4, 5)) <= {"deadlock"}, context
            assert "never freed" not in str(lw.check(launch, "sm_100", schedules=0)), context
        elif proof.verdict == "refuted":
            assert lw.check(proof.launch, "sm_100").findings, context
        outcomes[proof.verdict, any("PTX line" in text for text in proof.assumptions)] += 1
    print(dict(outcomes))
    assert outcomes["proved", False] >= EXAMPLES // 8 and outcomes["unknown", False]
