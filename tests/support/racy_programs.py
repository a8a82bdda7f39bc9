"""Random programs whose results depend on the order of every access: races, atomics, loops, calls, waits and faults.

A card may give anything for them. The compiled tier must give what the numpy engine does.
"""

import itertools
import random

import numpy as np

from support.snippets import snippet

WORDS = 64
REGISTERS = [f"%r{i}" for i in range(6)]
FUNCTIONS = """
.shared .align 16 .b32 common[64];
.func (.reg .b32 %d) quiet(.reg .b32 %n, .reg .b64 %table, .reg .b32 %size) {
    .reg .b32 %x, %y, %m; .reg .b64 %at; .reg .pred %p; .local .b32 kept[2];
    rem.u32 %x, %n, %size; mad.wide.u32 %at, %x, 4, %table; ld.global.u32 %d, [%at];
    ld.local.u32 %y, [kept+4]; add.u32 %y, %y, %n; st.local.u32 [kept+4], %y;
    and.b32 %m, %n, 3; setp.eq.u32 %p, %m, 0; @%p ret;
    sub.u32 %m, %n, 1; call (%x), quiet, (%m, %table, %size);
    setp.gt.u32 %p, %x, %d; @%p call (%x), quiet, (%m, %table, %size);
    ld.local.u32 %y, [kept+4]; mad.lo.u32 %d, %d, %x, %y; ret;
}
.func (.reg .b32 %d) loud(.reg .b32 %n, .reg .b64 %at) {
    .reg .pred %p;
    AGAIN: ld.u32 %d, [%at]; mad.lo.u32 %d, %d, 3, %n; st.u32 [%at], %d;
    shr.u32 %n, %n, 11; setp.ne.u32 %p, %n, 0; @%p bra AGAIN; ret;
}
"""


class _Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.labels = (f"L{n}" for n in itertools.count())
        self.is_faulty = self.random.random() < 0.3
        # Each program has a few kinds, so that long runs of code that needs no other lane come up too.
        rare = [self.store, self.atomic, self.barrier, self.call, self.leave, self.exchange, self.clock, self.wait]
        self.kinds = [
            self.compute,
            self.compute,
            self.load,
            self.own,
            *self.random.sample(rare, self.random.randint(1, 4)),
        ]

    def register(self):
        return self.random.choice(REGISTERS)

    def test(self):
        source = self.random.choice([self.register(), self.register(), "%t", "%g", "%s0"])
        if self.random.random() < 0.3:
            return f"setp.lt.u32 %p0, %t, {self.random.choice([1, 2, 16, 32, 40])};"
        return f"and.b32 %r10, {source}, {self.random.choice([1, 6, 32, 0x1F0])}; setp.eq.u32 %p0, %r10, 0;"

    def guard(self):
        return self.random.choice(["", "", f"{self.test()} @%p0", f"{self.test()} @!%p0"])

    def address(self, spaces=("global", "shared", "generic"), words=WORDS, size=4):
        """The lines that put one in %d0, and the space to name."""
        space, index = self.random.choice(spaces), self.random.choice([self.register(), self.register(), "%t", "%s0"])
        lines = f"and.b32 %r11, {index}, {words - size // 4};"
        if self.is_faulty and self.random.random() < 0.3:
            lines += f"and.b32 %r12, {self.register()}, 0xff0; setp.eq.u32 %p1, %r12, 0; @%p1 add.u32 %r11, %r11, 4096;"
        base = {"global": "%a0", "table": "%a1", "shared": "%d4", "local": "%d5"}.get(space)
        if space == "generic":
            lines += f"{self.test()} selp.b64 %d1, {', '.join(self.random.choices(['%a0', '%d6', '%d7'], k=2))}, %p0;"
        named = {"generic": "", "table": ".global"}.get(space, f".{space}")
        return f"{lines} mad.wide.u32 %d0, %r11, 4, {base or '%d1'};", named

    def compute(self, depth):
        operation = self.random.choice(["add.u32", "xor.b32", "mul.lo.u32", "mul.hi.u32", "sub.u32"])
        d = self.register()
        line = f"{self.guard()} {operation} {d}, {self.register()}, {self.register()};"
        return f"{line} mad.lo.u32 {d}, {d}, 2654435761, %g;"

    def load(self, depth):
        lines, space = self.address(("global", "shared", "generic", "table"))
        return f"{lines} {self.guard()} ld{space}.u32 %r13, [%d0]; add.u32 {self.register()}, {self.register()}, %r13;"

    def own(self, depth):
        lines, _ = self.address(("local",), 4)
        store = f"{self.guard()} st.local.u32 [%d0], {self.register()};"
        return f"{lines} ld.local.u32 %r13, [%d0]; {store} mov.b32 {self.register()}, %r13;"

    def store(self, depth):
        count = self.random.choice([1, 1, 2, 4])
        lines, space = self.address(size=4 * count)
        values = "{" + ", ".join(self.register() for _ in range(count)) + "}"
        return f"{lines} {self.guard()} st{space}{f'.v{count}' * (count > 1)}.u32 [%d0], {values};"

    def atomic(self, depth):
        lines, space = self.address(("global", "shared"))
        operation = self.random.choice(["add.u32", "exch.b32", "max.s32", "inc.u32", "add.f32", "cas.b32"])
        d, rest = self.random.choice([self.register(), "%r14"]), ", %g" * operation.startswith("cas")
        return f"{lines} {self.guard()} atom{space}.{operation} {d}, [%d0], {self.register()}{rest};"

    def barrier(self, depth):
        return self.random.choice(["barrier.sync 0;", "barrier.sync 0;", "barrier.sync 1, 32;"])

    def call(self, depth):
        if self.random.random() < 0.3:
            return f"{self.address(('generic',))[0]} call ({self.register()}), loud, ({self.register()}, %d0);"
        size = WORDS + (self.is_faulty and self.random.random() < 0.3)
        table = self.random.choice(["%a0", "%a1"])
        return (
            f"mov.b32 %r15, {size}; {self.guard()} call ({self.register()}), quiet, ({self.register()}, {table}, %r15);"
        )

    def leave(self, depth):
        how = self.random.choice(["ret", "exit", "bra END", "trap" if self.is_faulty else "ret"])
        return f"and.b32 %r10, {self.register()}, 0x70; setp.eq.u32 %p0, %r10, 0; @%p0 {how};"

    def exchange(self, depth):
        members = "-1" if self.random.random() < 0.3 else "%r16"
        d, a = self.register(), self.register()
        how = [
            f"shfl.sync.bfly.b32 %r13, {a}, 5, 31, {members};",
            f"{self.test()} vote.sync.ballot.b32 %r13, %p0, {members};",
        ]
        return f"activemask.b32 %r16; {self.random.choice(how)} mad.lo.u32 {d}, {d}, %r16, %r13;"

    def clock(self, depth):
        return f"{self.guard()} mov.u32 %r13, %clock; add.u32 {self.register()}, {self.register()}, %r13;"

    def wait(self, depth):
        """For a word that other lanes may or may not come to set."""
        label, kind = next(self.labels), self.random.choice(["", ".volatile"])
        if self.random.random() < 0.5:
            return f"st{kind}.global.u32 [%a3], 1;"
        spin = f"{label}: ld{kind}.global.u32 %r13, [%a3]; setp.eq.u32 %p1, %r13, 0; @%p1 bra {label};"
        return f"{self.test()} @!%p0 bra {label}_END; {spin} {label}_END: st{kind}.global.u32 [%a3], 1;"

    def branch(self, depth):
        other, end = next(self.labels), next(self.labels)
        first = f"{self.test()} @%p0 bra {other};\n{self.block(depth + 1)}\nbra {end};"
        return f"{first} {other}:\n{self.block(depth + 1)}\n{end}:"

    def table(self, depth):
        name, end, *arms = (next(self.labels) for _ in range(5))
        index = f"rem.u32 %r17, {self.register()}, {3 + (self.is_faulty and self.random.random() < 0.3)};"
        bodies = "".join(f"{arm}: {self.block(depth + 1)} bra {end};\n" for arm in arms)
        return (
            f"{index} {name}: .branchtargets {', '.join(arms)}; {self.guard()} brx.idx %r17, {name};\n{bodies} {end}:"
        )

    def loop(self, depth):
        head, end, counter = next(self.labels), next(self.labels), f"%r{20 + depth}"
        trips = self.random.choice([f"mov.u32 {counter}, 3;", f"and.b32 {counter}, {self.register()}, 7;"])
        early = self.random.choice(["", "", f"{self.test()} @%p0 bra {end};", f"{self.test()} @%p0 bra {head};"])
        count = f"sub.u32 {counter}, {counter}, 1; setp.lt.s32 %p2, {counter}, 0; @%p2 bra {end};"
        return f"{trips} {head}: {count}\n{self.block(depth + 1)}\n{early}\n{self.block(3)}\nbra {head}; {end}:"

    def block(self, depth):
        kinds = self.kinds + [self.random.choice([self.branch, self.table]), self.loop, self.loop] * (depth < 3)
        count = self.random.randint(3, 6) if depth == 0 else self.random.randint(0, 3)
        return "\n".join(self.random.choice(kinds)(depth) for _ in range(count))


def racy_launch(seed):
    """A launch, and a limit of instructions that it may or may not reach."""
    writer, data = _Writer(seed), np.random.default_rng(seed)
    grid, block = writer.random.choice([(1, 1), (3, 1), (1, 32), (2, 33), (1, 96), (3, 64), (4, 64)])
    start = "".join(f"mad.lo.u32 {r}, %g, {data.integers(1 << 31)}, {data.integers(1 << 31)};" for r in REGISTERS)
    end = "".join(f"mad.lo.u32 %r30, %r30, 31, {r};" for r in REGISTERS)
    body = f""".local .align 16 .b32 own[64]; mov.u64 %d4, common; mov.u64 %d5, own;
    cvta.shared.u64 %d6, %d4; cvta.local.u64 %d7, %d5; {start}
    {writer.block(0)}
    {end} st.global.u32 [%w2], %r30;
    and.b32 %r11, %t, 63; mad.wide.u32 %d0, %r11, 4, %d4; ld.shared.u32 %r13, [%d0]; red.global.add.u32 [%w2], %r13;
    END:"""
    arrays = [
        *data.integers(1 << 32, size=(2, WORDS), dtype=np.uint32),
        np.zeros(grid * block, np.uint32),
        np.zeros(1, np.uint32),
    ]
    cluster = {"cluster": 2} if grid == 4 else {}
    launch = snippet(body, *(array.copy() for array in arrays), grid=grid, block=block, module=FUNCTIONS, **cluster)
    return launch, writer.random.choice([1500, 2500, 100_000, 100_000])
