"""Compiled code ends with the numpy engine's error, and touches no memory but the launch's."""

import signal

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.native.tier import VARIABLE
from support.snippets import snippet
from support.tiers import assert_same, outcome

SPACES = ".shared .align 16 .b8 s[64]; .const .align 16 .b8 c[64];"
COUNT = "mov.u64 %d0, 1; L: add.u64 %d0, %d0, 2; setp.ne.u64 %p0, %d0, 0; @%p0 bra L;"
DEEP = """.func (.reg .b32 %d) down(.reg .b32 %n) {{ .reg .pred %p; .local .b32 pad[{}];
mov.b32 %d, 0; st.local.u32 [pad], %n; setp.eq.u32 %p, %n, 0; @%p ret;
sub.u32 %n, %n, 1; call (%d), down, (%n); ld.local.u32 %n, [pad]; add.u32 %d, %d, %n; ret; }}"""


def test_the_first_fault_in_lockstep_is_reported_and_not_the_first_lanes():
    """Lane 0 would run off the end on its 900th lap, and thread 70 does on its 30th."""
    body = """setp.eq.u32 %p0, %g, 70; selp.b32 %r1, 30, 1, %p0; mov.u32 %r0, 0;
    L: mad.wide.u32 %d0, %r0, 4, %a0; ld.global.u32 %r2, [%d0]; add.u32 %r0, %r0, %r1; add.u32 %r0, %r0, %r2; bra L;"""
    said = assert_same(snippet(body, np.zeros(900, np.uint32), grid=2, block=64), left_to_numpy=100)
    assert "out-of-bounds" in said
    assert "CTA (1, 0, 0), warp 0, lane 6" in said


@pytest.mark.parametrize("block", [1, 32])
@pytest.mark.parametrize(
    ("access", "base"),
    [
        ("ld.global.v2.u32 {%r1, %r2}, [%d0]", "mov.u64 %d1, %a0"),
        ("st.global.v4.u32 [%d0], {%g, %g, %g, %g}", "mov.u64 %d1, %a0"),
        ("atom.global.add.u32 %r1, [%d0], 1", "mov.u64 %d1, %a0"),
        ("ld.shared.u16 %r1, [%d0]", "mov.u64 %d1, s"),
        ("st.shared.u64 [%d0], %d1", "mov.u64 %d1, s"),
        ("st.local.u32 [%d0], %g", "mov.u64 %d1, own"),
        ("ld.const.u32 %r1, [%d0]", "mov.u64 %d1, c"),
        ("ld.param.u8 %r1, [%d0]", "mov.u64 %d1, arg0"),
        ("st.u32 [%d0], %g", "cvta.shared.u64 %d1, s"),
        ("st.u32 [%d0], %g", "cvta.const.u64 %d1, c"),
        ("ld.u32 %r1, [%d0]", "cvta.local.u64 %d1, own"),
        ("ld.global.u32 %r1, [%d0]", "cvta.shared.u64 %d1, s"),
    ],
)
def test_every_space_is_guarded_at_its_edges(access, base, block):
    body = f""".local .align 16 .b8 own[64]; {base}; ld.global.u64 %d2, [%a1]; setp.eq.u32 %p0, %t, {block // 2};
    selp.b64 %d2, %d2, 0, %p0; add.u64 %d0, %d1, %d2; {access}; add.u32 %r1, %r1, %r2; st.global.u32 [%w2], %r1;"""
    offset = np.zeros(1, np.int64)
    launch = snippet(body, np.arange(64, dtype=np.uint8), offset, np.zeros(32, np.uint32), block=block, module=SPACES)
    said = set()
    for offset[0] in (
        0,
        -16,
        -1,
        1,
        2,
        23,
        24,
        48,
        56,
        60,
        62,
        63,
        64,
        1 << 24,
        1 << 32,
        1 << 40,
        -(1 << 63),
        2**63 - 16,
    ):
        said.add(assert_same(launch))
    assert any("out-of-bounds" in text for text in said)


@pytest.mark.parametrize("skew", [0, 1, 4])
def test_an_array_that_starts_and_ends_anywhere_is_written_to_the_byte(skew):
    memory = np.zeros(9000, np.uint8)
    body = """mul.lo.u32 %r1, %g, 68; mad.wide.u32 %d0, %r1, 1, %a0; add.u64 %d0, %d0, 3; and.b64 %d0, %d0, -4;
    ld.global.u32 %r2, [%d0]; add.u32 %r2, %r2, -2; st.global.u32 [%d0], %r2;"""
    assert assert_same(snippet(body, memory[skew:][: 68 * 127 + 7], block=128), left_to_numpy=0) == ""


@pytest.mark.parametrize("body", [COUNT, COUNT.replace("L:", "L: st.global.u64 [%a0], %d0;")])
def test_the_limit_stops_it_at_the_same_line(body):
    launch = snippet(body, np.zeros(1, np.uint64), block=64)
    assert "still running after 5,000" in assert_same(launch, left_to_numpy=300, max_instructions=5000)
    assert "still running after 10,000,000" in outcome(launch, "always")[0]


def test_the_limit_counts_each_threads_own_steps():
    """Each half of the warp takes 600 steps, one half after the other."""
    loop = "mov.u32 %r0, 0; {0}: add.u32 %r0, %r0, 1; setp.lt.u32 %p1, %r0, 150; @%p1 bra {0};"
    launch = snippet(
        f"setp.lt.u32 %p0, %t, 16; @%p0 bra B; {loop.format('L')} bra E; B: {loop.format('M')} E: mov.u32 %r0, 0;"
    )
    ended = [assert_same(launch, max_instructions=limit) == "" for limit in range(600, 615)]
    assert ended == sorted(ended)
    assert set(ended) == {False, True}


@pytest.mark.parametrize("body", ["L: bra L;", "L: ld.global.u32 %r1, [%a0]; setp.eq.u32 %p0, %r1, 0; @%p0 bra L;"])
def test_a_loop_that_changes_nothing_is_a_deadlock_under_any_limit(body):
    assert "deadlock" in assert_same(snippet(body, np.zeros(1, np.uint32), block=96), max_instructions=10**18)


def test_a_report_says_where_lanes_parted():
    body = """setp.lt.u32 %p0, %t, 8; @%p0 bra A;
    add.u32 %r1, %t, 1; bar.sync 0; bra E;
    A: shfl.sync.idx.b32 %r1, %t, 0, 31, -1;
    E: st.global.u32 [%w0], %r1;"""
    assert "parted at PTX line" in assert_same(snippet(body, np.zeros(32, np.uint32)))


@pytest.mark.parametrize(("depth", "words", "said"), [(1023, 1, ""), (1024, 1, "nested"), (200, 1024, "local memory")])
def test_calls_go_as_deep_as_they_do_with_numpy(depth, words, said):
    body = "call (%r1), down, (%n1); st.global.u32 [%w0], %r1;"
    launch = snippet(body, np.zeros(2, np.uint32), depth, block=2, module=DEEP.format(words))
    assert said in assert_same(launch, left_to_numpy=None if said else 0)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_ctrl_c_ends_compiled_code_and_changes_no_array(monkeypatch):
    monkeypatch.setenv(VARIABLE, "always")
    out = np.zeros(1, np.uint64)
    launch = snippet(COUNT.replace("L:", "L: st.global.u64 [%a0], %d0;"), out, block=1)
    with pytest.raises(lw.LanewiseError):
        lw.simulate(launch, max_instructions=1000)  # which compiles it
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            lw.simulate(launch, max_instructions=10**11)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert not out.any()
