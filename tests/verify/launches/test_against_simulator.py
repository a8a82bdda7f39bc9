"""The prover against the simulator: on every form that declares an access, and on random control flow.

Set LANEWISE_EXAMPLES=300 for the long run.
"""

import os
import random
from collections import Counter
from functools import cache

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.isa.table import Illegal, forms
from lanewise.specs.architectures import architecture
from support.ptx_text import is_on
from support.snippets import snippet

EXAMPLES = int(os.environ.get("LANEWISE_EXAMPLES", "16"))  # for each form
HOPPER, BLACKWELL = architecture("sm_90"), architecture("sm_100")
BYTES = {"global": 4096, "shared": 20480, "local": 256, "const": 256, "param": 8}
MODULE = f".const .align 256 .b8 table[{BYTES['const']}];"
# What a proof names as not covered, by the simulator's words for it.
NOT_COVERED = {
    "mbarrier.init": "is initialized",
    "more arrivals": "each arrival",
    "bytes outstanding": "bytes outstanding",
    "sparse": "sparse",
    "sparsity": "sparse",
}


def arch_of(form):
    return HOPPER if is_on(HOPPER, form) else BLACKWELL


def random_op(form, rng, arch):
    for _ in range(2000):
        words = [rng.choice(field.words) for field in form.fields if not field.optional or rng.random() < 0.35]
        try:
            op = form.match(tuple(words), arch)
        except Illegal:
            continue
        if op and not form.missing_target(op):
            return op
    raise AssertionError(f"found no spelling of {form.syntax}")


@cache
def forms_with_addresses():
    """Those that use tensor memory need an allocation, and are in test_random_tensor_memory.py."""
    everything = [form for listed in forms().values() for form in listed if is_on(arch_of(form), form)]
    effects = {form: form.effects_of(random_op(form, random.Random(0), arch_of(form))) for form in everything}
    return [form for form, its in effects.items() if any(a.role for a in its.accesses) and not its.uses_tensor_memory]


class Case:
    """One instruction. Each operand is legal, but for the one that is chosen to be `odd`, which may be anything."""

    def __init__(self, form, rng):
        self.arch = BLACKWELL if is_on(BLACKWELL, form) and rng.random() < 0.25 else arch_of(form)
        self.rng, self.form, self.op = rng, form, random_op(form, rng, self.arch)
        self.accesses = {access.role: access for access in form.effects_of(self.op).accesses if access.role}
        self.lines, self.used = [], Counter()
        roles = {role.name: role for role in (*form.results, *form.sources) if role.is_in(self.op) and role.mark != "%"}
        roles = [role for role in roles.values() if role.when != "" or rng.random() < 0.7 or role.name == "count"]
        steering = [role.name for role in roles if role not in form.results and role.name not in ("policy", "b")]
        self.odd = rng.choice([None, *steering, *self.accesses])
        self.tensor_map = self._tensor_map()
        operands = ", ".join(self._operand(role) for role in roles)
        alone = not form.sync and (rng.random() < 0.5 or any(a.proxy == "async" for a in self.accesses.values()))
        self.lines.append(f"setp.eq.u32 %p9, %t, {rng.randrange(32)}; {'@%p9 ' * alone}")
        self.text = f"{self.op.spelling} {operands};"

    def launch(self):
        start = f""".shared .align 1024 .b8 tile[{BYTES["shared"]}]; .local .align 16 .b8 stack[{BYTES["local"]}];
        .reg .b32 %x<160>, %lane; and.b32 %lane, %t, 31;
        mov.u32 %r0, tile; mad.lo.u32 %r0, %lane, 8, %r0; mbarrier.init.shared.b64 [%r0], 4096;"""
        body, block = "\n".join([start, *self.lines]) + self.text, 128 if self.op.opcode == "wgmma" else 32
        options = {"block": block, "module": MODULE, "target": f"{self.arch.name}a", "version": "8.8"}
        if self.op.cta_group == "cta_group::2" and self.rng.random() < 0.8:
            options |= {"grid": 2, "cluster": 2}
        return snippet(body, np.zeros(BYTES["global"], np.uint8), self.tensor_map, **options)

    def _register(self, bits, value=None):
        kind = {1: "p", 8: "h", 16: "h", 32: "x", 64: "d", 128: "q"}[bits]
        self.used[kind] += 1
        name = f"%{kind}{self.used[kind] % {'q': 4, 'p': 9}.get(kind, 999)}"
        if value is not None and bits < 128:
            self.lines.append(f"mov.{'pred' if bits == 1 else f'b{max(bits, 16)}'} {name}, {value};")
        return name

    def _pick(self, name, legal, odd):
        return self.rng.choice(odd if name == self.odd else legal)

    def _tensor_map(self):
        rng, rank = self.rng, int((self.op.dimensions or "1")[0])
        rank = rng.randint(1, 5) if self.odd == "tensor" and rng.random() < 0.2 else rank
        array = np.zeros((*[3] * (rank - 1), 64), rng.choice((np.uint32, np.uint32, np.float32, np.float16)))
        swizzle = rng.choice((0, 32, 64, 128))
        width = rng.choice([n for n in (16, 32, 48, 64, 128) if n <= (swizzle or 128)]) // array.itemsize
        steps = [*(rng.choice((1, 1, 2)) for _ in range(rank - 1)), 1]
        if rank > 2 and bool(self.op.is_im2col) != (self.odd == "tensor" and rng.random() < 0.2):
            corners = [[self._pick("tensor", (0,), (0, 0, -1, 1)) * sign for _ in range(rank - 2)] for sign in (1, -1)]
            return lw.TensorMap(array, (rng.randint(1, 9), width), swizzle, element_strides=steps, im2col=corners)
        rows = [self._pick("tensor", (1,), (1, 2)) if self.op.gathers else rng.randint(1, 3) for _ in range(rank - 1)]
        return lw.TensorMap(array, (*rows, width), swizzle, element_strides=steps)

    def _operand(self, role):
        name, op = role.name, self.op
        if name == "tensor":
            corner = [
                self._pick(name, (0,) if op.is_im2col else (0, 8), (0, 0, 0, 8, 1, 2, -8, 64))
                for _ in range(op.coordinate_count)
            ]
            return f"[%a1, {{{', '.join(self._register(32, coordinate) for coordinate in corner)}}}]"
        if name in self.accesses:
            return self._address(self.accesses[name]) if role.mark == "[" else self._descriptor(name)
        if role.mark == "#":
            legal = {"size": 128 if op.opcode == "tensormap" else 16, "scale_a": 1, "scale_b": -1}.get(name, 0)
            return str(self._pick(name, (legal,), (0, 1, 2, 4, 5, 8, 12, 16)))
        bits = role.type_in(op).bits
        if role in self.form.results:
            items = [self._register(bits) for _ in range(role.count_in(op) or 1)]
        else:
            legal = {"size": (16, 48), "stride": (128, 256), "wanted": (0, 3, 16), "metadata": (0x44444444,)}
            odd = (0, 1) if bits == 1 else (0, 1, 2, 3, 4, 8, 17, 20, 129, 4096, 20496, 1 << 20, -16)
            odd += (1 << 32,) * (bits == 64)
            items = [
                self._register(bits, self._pick(name, legal.get(name, (1,)), odd))
                for _ in range(role.count_in(op) or 1)
            ]
            if name == self.odd and bits == 32 and self.rng.random() < 0.3:
                self.lines.append(f"mad.lo.u32 {items[0]}, %lane, 16, {items[0]};")
        return f"{{{', '.join(items)}}}" if role.count_in(op) else items[0]

    def _address(self, access):
        rng, name, space = self.rng, access.role, (access.space or "").partition("::")[0]
        home = space or self._pick(name, ("global" if access.confined == "global" else "shared",), tuple(BYTES))
        size = access.size if isinstance(access.size, int) else 16
        unit = access.alignment or size
        end = 256 if access.mode == "sync" and rng.random() < 0.5 else BYTES[home]
        step = 0 if self.op.fragment or home in ("local", "const", "param") or unit > 32 else unit
        step = self._pick(name, (step,), (0, 0, step, step, unit // 2, -unit))
        last = end - size - 31 * max(step, 0)
        edges = (0, -unit, last, last + unit, last - unit, unit // 2, 1, end - 128, end - 256, end - 512, end - 1024)
        offset = self._pick(name, (0,), edges)
        source = {"global": "%a0", "shared": "tile", "local": "stack", "const": "table", "param": "arg0"}[home]
        base = self._register(64, source)
        if not space:
            self.lines.append(f"cvta.{home}.u64 {base}, {base};")
        self.lines.append(f"mad.wide.s32 {base}, %lane, {step}, {base};")
        if space == "shared" and rng.random() < 0.5:
            self.lines.append(f"cvt.u32.u64 {(short := self._register(32))}, {base};")
            base = short
        return f"[{base}+{offset}]"

    def _descriptor(self, name):
        rng = self.rng
        fields = rng.randrange(4) << 62 | self._pick(name, (8, 16), (8, 16, 64, 128)) << 32 | rng.choice((1, 8)) << 16
        start = self._pick(name, (0,), (-1, 1, 64, 640, 1024, 1152, 1216))
        base = self._register(64, "tile")
        self.lines.append(f"shr.u64 {base}, {base}, 4; add.s64 {base}, {base}, {fields + start};")
        if name == self.odd and rng.random() < 0.3:
            self.lines.append(f"shr.u32 %r0, %t, {rng.choice((4, 5, 7))}; mad.wide.u32 {base}, %r0, 1, {base};")
        return base


def fault_of(launch, arch):
    try:
        lw.simulate(launch.copy(), arch)
    except lw.LanewiseError as error:
        assert hasattr(error, "kind"), error
        return error
    return None


@pytest.mark.parametrize("form", forms_with_addresses(), ids=lambda form: form.syntax.partition("{")[0][:40])
def test_what_is_proved_runs_and_what_is_refuted_faults(form):
    rng, outcomes = random.Random(form.syntax + form.operands), Counter()
    for _ in range(EXAMPLES):
        case = Case(form, rng)
        launch = case.launch()
        proof, fault = lw.prove_launch(launch, arch=case.arch.name), fault_of(launch, case.arch.name)
        context = f"{launch.kernel.ptx}\n{case.tensor_map}\n{proof}\n{fault}"
        if proof and fault:
            assert any(said in str(fault) and named in proof.notes[0] for said, named in NOT_COVERED.items()), context
        if proof.verdict == "refuted" and not fault:
            assert "neighbouring variable" in str(proof) or "the same row" in str(proof), context
        outcomes[proof.verdict, fault is not None] += 1
    print(form.syntax, dict(outcomes))
    if form.opcode != "discard":  # which declares no size
        assert outcomes["proved", False] and outcomes["refuted", True], outcomes


class Program:
    """Random branches, loops, guards, calls and shuffles, on three indices and two pointers into shared memory."""

    MODULE = """.func (.param .b32 y) f(.param .b32 x) { .reg .b32 %v; .reg .pred %q; ld.param.b32 %v, [x];
    setp.gt.u32 %q, %v, 40; @%q exit; add.u32 %v, %v, 3; st.param.b32 [y], %v; ret; }"""

    def __init__(self, rng):
        self.rng, self.labels = rng, 0
        self.text = f"""mov.u32 %r0, %t; mov.u32 %r1, {rng.randrange(9)}; shr.u32 %r2, %t, {rng.randint(2, 5)};
        mov.u32 %r3, first; mov.u32 %r4, second; setp.lt.u32 %p0, %t, {rng.randrange(64)}; setp.eq.u32 %p1, %r2, 1;
        {self.block(2)}
        mad.lo.u32 %r5, {self.index()}, 4, %r{rng.randint(3, 4)};
        st.shared.u32 [%r5], 1;"""

    def launch(self, first, second):
        variables = f".shared .align 4 .b32 first[{first}], second[{second}];"
        return snippet(variables + self.text, block=64, module=self.MODULE)

    def index(self):
        return f"%r{self.rng.randrange(3)}"

    def block(self, depth):
        return "\n".join(self.statement(depth) for _ in range(self.rng.randint(1, 4)))

    def statement(self, depth):
        rng, (a, b), small = self.rng, (self.index(), self.index()), self.rng.randint(1, 9)
        guard, p = rng.choice(("", "", "@%p0 ", "@!%p1 ")), f"%p{rng.randrange(2)}"
        if depth and rng.random() < 0.4:
            self.labels += 1
            label, counter = f"L{self.labels}", f"%r{10 + self.labels}"
            if rng.random() < 0.5:
                return f"@{p} bra {label}; {self.block(depth - 1)} {label}:"
            return f"""mov.u32 {counter}, {rng.choice(("0", "0", "%t"))}; and.b32 {counter}, {counter}, 1;
            {label}: {self.block(depth - 1)}
            add.u32 {counter}, {counter}, 1; setp.lt.u32 %p2, {counter}, {rng.randint(2, 4)}; @%p2 bra {label};"""
        return rng.choice(
            (
                f"{guard}add.s32 {a}, {b}, {small};",
                f"{guard}{rng.choice(('div.s32', 'rem.s32', 'min.s32', 'xor.b32'))} {a}, {b}, {small};",
                f"add.s32 %r6, {b}, 1; {guard}rem.s32 {a}, {a}, %r6;",
                f"{guard}setp.lt.u32 %p0|%p1, {a}, {small * 4};",
                f"shfl.sync.idx.b32 {a}, {b}, {rng.choice((0, 0, 31))}, 31, -1;",
                f"{guard}selp.b32 %r3, %r3, %r4, {p};",
                f"{guard}mov.u32 %r4, %r3;",
                "mov.u32 %r7, %r3; mov.u32 %r3, %r4; mov.u32 %r4, %r7;",
                f"{{ .param .b32 x, y; st.param.b32 [x], {b}; call (y), f, (x); ld.param.b32 {a}, [y]; }}",
                f"@{p} ret;",
            )
        )


def words_touched(program):
    """How far into each variable the store goes, in words. They are far apart here, so an address tells which."""
    touched = np.zeros(2 * 1024, np.uint32)
    report = "sub.u32 %r5, %r5, %r8; cvt.u64.u32 %d0, %r5; add.u64 %d0, %d0, %a0; st.global.u32 [%d0], 1;"
    start = ".shared .align 4 .b32 first[1024], second[1024]; mov.u32 %r8, first;"
    lw.simulate(snippet(start + program.text + report, touched, block=64, module=program.MODULE))
    return [int(np.flatnonzero(half).max(initial=0)) + 1 for half in touched.reshape(2, -1)]


def test_random_control_flow_is_proved_only_where_each_variable_is_large_enough():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(3 * EXAMPLES):
        program = Program(rng)
        try:
            first, second = words_touched(program)
        except lw.LanewiseError:  # lanes wait at a shuffle for ever
            continue
        enough = lw.prove_launch(program.launch(first, second))
        assert enough.verdict != "refuted", program.text
        for sizes in ((first - 1, second), (first, second - 1)):
            short = lw.prove_launch(program.launch(*sizes)) if min(sizes) else None
            assert not short, program.text
        outcomes[enough.verdict] += 1
    print(dict(outcomes))
    assert outcomes["proved"] > EXAMPLES
