"""What correct code leans on is clean, and the same code one step beyond its idiom is not."""

import numpy as np
import pytest

import lanewise as lw
from support.twins import only_finding, used

DOUBLE = "ld.global.u32 %r0, [%a1]; {} @%p9 st.global.u32 [%a1], %r0;"
SWAP = """ld.global.u32 %r0, [{seed}]; mov.u32 %r1, %r0;
L: add.u32 %r2, %r1, 1; atom.global.cas.b32 %r3, [%a1], %r1, %r2; setp.ne.u32 %p0, %r3, %r1; @!%p0 bra DONE;
mov.u32 %r1, %r3; bra L; DONE:"""
FLAG = """@!%p9 ret; setp.ne.u32 %p0, %s0, 0; @%p0 bra L; st.global.u32 [%a1], 5; membar.gl;
atom.global.exch.b32 %r0, [%a1+4], 1; ret;
L: atom.global.or.b32 %r0, [%a1+4], 0; setp.eq.u32 %p0, %r0, 0; @%p0 bra L;"""
IDENTITY = """.func (.param .b32 out) same(.param .b32 in)
{ .reg .b32 x; ld.param.b32 x, [in]; st.param.b32 [out], x; ret; }"""
THROUGH_A_CALL = "{ .param .b32 a, r; st.param.b32 [a], %r0; call (r), same, (a); ld.param.b32 %r0, [r]; }"
TWO_WARPS, FEW = {"block": 64}, {"block": 4}

CASES = {
    "a load by lanes that drop it": (DOUBLE.format(f"add.u32 %r0, %r0, %r0; «¦{used('%r0')}»"), TWO_WARPS, "read"),
    "a load that a selection drops": (
        DOUBLE.format(f"setp.eq.u32 %p0, %t, «0¦40»; selp.b32 %r1, %r0, 0, %p0; {used('%r1')}"),
        TWO_WARPS,
        "warp 1, lane 8",
    ),
    "a load that is overwritten": (DOUBLE.format(f"«@!%p9 mov.u32 %r0, 0;» {used('%r0')}"), TWO_WARPS, "read"),
    "a load that steers only arithmetic": (
        DOUBLE.format(
            "setp.eq.u32 %p0, %r0, 0; @%p0 bra ON; mul.lo.u32 %r0, %r0, 3; «¦red.global.add.u32 [%a0], 1;» ON:"
        ),
        TWO_WARPS,
        "read",
    ),
    "a load that picks a stored constant": (
        DOUBLE.format(
            f"mov.u32 %r1, 1; setp.eq.u32 %p0, %r0, 0; @%p0 bra ON; mov.u32 %r1, 2; ON: «@%p9» {used('%r1')}"
        ),
        TWO_WARPS,
        "read",
    ),
    "a load that guards a move": (
        DOUBLE.format(f"mov.u32 %r1, 1; setp.eq.u32 %p0, %r0, 9; @%p0 mov.u32 %r1, 2; «@%p9» {used('%r1')}"),
        TWO_WARPS,
        "read",
    ),
    "a load that becomes an address": (
        DOUBLE.format("mad.wide.u32 %d0, %r0, 4, %a0; «@%p9» ld.global.u32 %r1, [%d0];"),
        TWO_WARPS,
        "read",
    ),
    "a load that a shuffle hands over": (
        DOUBLE.format(f"shfl.sync.idx.b32 %r1, %r0, 7, 31, -1; setp.eq.u32 %p0, %t, «3¦35»; @%p0 {used('%r1')}"),
        TWO_WARPS,
        "warp 1, lane 7",
    ),
    "a load that passes through a call": (
        DOUBLE.format(f"{THROUGH_A_CALL} «¦{used('%r0')}»"),
        TWO_WARPS | {"module": IDENTITY},
        "read",
    ),
    "one word of a vector": (
        f"ld.global.v2.u32 {{%r0, %r1}}, [%a1]; @%p9 st.global.u32 [%a1+4], 1; {used('«%r0¦%r1»')}",
        TWO_WARPS,
        "arg1+4",
    ),
    "a swap loop's first load, kept": (SWAP.format(seed="%a1") + used("«%r1¦%r0»"), FEW, "the read and the atomic"),
    "a swap loop that starts from another word": (
        "red.global.add.u32 [%a1+4], 0;" + SWAP.format(seed="%a1«¦+4»"),
        FEW,
        "arg1+4",
    ),
    "a swap loop through a call": (
        SWAP.format(seed="%a1").replace("mov.u32 %r1, %r0;", f"{THROUGH_A_CALL} mov.u32 %r1, %r0;") + used("«%r1¦%r0»"),
        FEW | {"module": IDENTITY},
        "the read and the atomic",
    ),
    "an atomic on one byte beside a store to another": (
        "@%p9 st.global.u8 [%a1+«1¦0»], 0; @%p9 ret;" + SWAP.format(seed="%a1"),
        FEW,
        "the write and the",
    ),
    "an atomic load of one byte beside a store to another": (
        f"""@%p9 st.global.u8 [%a1+«1¦3»], 0; @%p9 ret; add.u64 %d0, %a1, 3; and.b64 %d0, %d0, -4;
        ld.relaxed.gpu.global.u32 %r0, [%d0]; shr.u32 %r0, %r0, 24; {used("%r0")}""",
        FEW,
        "arg1+3",
    ),
    "equal stores of a sum": (
        "ld.global.u32 %r0, [«%a0¦%a1»]; bar.sync 0; add.u32 %r0, %r0, 1; st.global.u32 [%a1], %r0;",
        TWO_WARPS,
        "an update is lost",
    ),
    "volatile stores that differ": ("st.volatile.global.u32 [%a1], «1¦%t»;", TWO_WARPS, "two writes"),
    "a volatile store over a flag that was not seen": (
        """setp.eq.u32 %p1, %t, 32; @%p9 st.volatile.global.u32 [%a1], 1; @!%p1 ret;
        «L: ld.volatile.global.u32 %r0, [%a1]; setp.eq.u32 %p0, %r0, 0; @%p0 bra L;»
        st.volatile.global.u32 [%a1], 2;""",
        TWO_WARPS,
        "two writes",
    ),
    "a volatile test whose value is kept": (
        f"""ld.volatile.global.u32 %r0, [%a1]; setp.le.u32 %p0, %t, %r0; @%p0 ret; red.global.max.u32 [%a1], %t;
        {used("«%t¦%r0»")}""",
        TWO_WARPS,
        "the read and the atomic",
    ),
    "a volatile test of a sum by a thread that adds nothing after": (
        """«¦red.global.add.u32 [%a1], 1;» ld.volatile.global.u32 %r0, [%a1]; setp.gt.u32 %p0, %r0, 99; @%p0 ret;
        «red.global.add.u32 [%a1], 1;» st.global.u32 [%w1+2048], 1;""",
        TWO_WARPS,
        "the atomic and the read",
    ),
    "a plain read after a flag, with a volatile one elsewhere": (
        f"ld.volatile.global.u32 %r1, [%w0]; {used('%r1')} {FLAG} ld«.volatile».global.u32 %r1, [%a1]; {used('%r1')}",
        {"grid": 2},
        "acquires nothing",
    ),
    "a flag that one lane tells the others of": (
        f"""setp.eq.u32 %p1, %t, 32; @%p1 st.shared.u32 [s], 5; @%p1 st.release.cta.global.u32 [%a1], 1;
        setp.ge.u32 %p0, %t, 32; @%p0 ret; mov.u32 %r0, 0; @!%p9 bra TELL;
        L: ld.acquire.cta.global.u32 %r0, [%a1]; setp.eq.u32 %p0, %r0, 0; @%p0 bra L;
        TELL: shfl.sync.idx.b32 %r0, «%r0¦%t», 0, 31, -1; ld.shared.u32 %r1, [s]; add.u32 %r1, %r1, %r0;
        {used("%r1")}""",
        TWO_WARPS,
        "after the read of the signal",
    ),
    "a non-coherent load after a store": (
        f"st.global.u32 [%w1], %t; ld.global«¦.nc».u32 %r0, [%w1]; {used('%r0')}",
        {},
        "non-coherent",
    ),
    "a non-coherent load of a sum of atomics": (
        f"red.global.add.u32 [%a1], 1; bar.sync 0; ld.global«¦.nc».u32 %r0, [%a1]; {used('%r0')}",
        {},
        "non-coherent",
    ),
    "a volatile read of a rising sum, beside a flag that is waited on": (
        f"""red.global.add.u32 [%a1], 1; «bar.sync 0;» ld.volatile.global.u32 %r0, [%a1]; setp.eq.u32 %p0, %r0, 0;
        @%p0 ret; {used("%r0")} L: ld.volatile.global.u32 %r1, [%a1+4]; setp.ne.u32 %p0, %r1, 0; @%p0 bra L;""",
        TWO_WARPS,
        "the atomic and the read",
    ),
    "a non-coherent load after, and not before, a store in place": (
        "«¦st.global.u32 [%w1], 2;» ld.global.nc.u32 %r0, [%w1]; not.b32 %r0, %r0; st.global.u32 [%w1], %r0;",
        {},
        "non-coherent",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_idiom_is_clean_and_its_misuse_is_one_race(name):
    text, options, words = CASES[name]
    finding = only_finding(text, **options)
    assert (finding.kind, words in finding.message) == ("race", True), finding.message


@pytest.mark.parametrize("options", [[], ["-G"]])
def test_swap_loops_and_flags_are_clean_in_any_build(options):
    pytest.importorskip("cuda.bindings.nvrtc")
    source = """__device__ int peek(int* at) { return *(volatile int*)at; }
    __global__ void k(int* x) {
        int seen = x[0], tried;
        do { tried = seen; seen = atomicCAS(x, tried, tried + 1); } while (seen != tried);
        atomicAdd(x + 1, 1);
        while (peek(x + 1) < blockDim.x);
    }"""
    report = lw.check(lw.Launch(lw.compile_cuda(source, options=options), 1, 8, [np.zeros(2, np.int32)]), schedules=1)
    assert report.clean, str(report)
