"""Exchanges within a warp, compiled."""

import numpy as np
import pytest

import lanewise as lw
from support.snippets import snippet
from support.tiers import assert_same

THREADS, CTAS = 80, 2  # the last warp is half there
LANE = np.arange(32)

# %r0 has few values, %r1 and %r2 have any, and %r3 is the members. Results are in %r9 and %p9.
EXCHANGES = [
    *(
        f"shfl.sync.{mode}.b32 %r9|%p9, {operands}, %r3;"
        for mode in ("up", "down", "bfly", "idx")
        for operands in ("%r1, 3, 0x101f", "%r1, %r0, %r2", "%s1, 5, 31")
    ),
    *(f"vote.sync.{mode}.pred %p9, %p1, %r3;" for mode in ("all", "any", "uni")),
    "vote.sync.ballot.b32 %r9, !%p1, %r3;",
    "activemask.b32 %r9;",
    "elect.sync %r9|%p9, %r3;",
    "match.any.sync.b32 %r9, %r0, %r3;",
    "match.any.sync.b64 %r9, %d0, %r3;",
    "match.all.sync.b32 %r9|%p9, %r5, %r3;",
    *(f"redux.sync.{how} %r9, %r1, %r3;" for how in ("add.u32", "min.s32", "max.u32", "and.b32", "or.b32", "xor.b32")),
    "bar.warp.sync %r3;",
]


def test_every_exchange_with_whole_halved_and_scattered_members():
    """In three laps: all lanes, two halves with masks of their own, and those that a branch has left."""
    data = np.random.default_rng(0).integers(0, 1 << 32, (3, CTAS * THREADS), np.uint32)
    out, pitch = np.zeros((3, len(EXCHANGES), CTAS * THREADS, 2), np.uint32), 8 * CTAS * THREADS
    steps = "\n".join(
        f"{line} selp.u32 %r8, 1, 0, %p9; st.global.v2.u32 [%d1+{i * pitch}], {{%r9, %r8}};"
        for i, line in enumerate(EXCHANGES)
    )
    body = f"""
        ld.global.u32 %r1, [%w0]; ld.global.u32 %r2, [%w0+{data.strides[0]}]; shr.u32 %r0, %r1, 30;
        cvt.u64.u32 %d0, %r0; shl.b64 %d0, %d0, 40; setp.ne.u32 %p1, %r0, 0; and.b32 %r5, %t, 16;
        mad.wide.u32 %d1, %g, 8, %a1; mov.u32 %r6, 0; mov.u32 %r9, 0; setp.ne.u32 %p9, %r9, 0;
    lap:
        setp.eq.u32 %p2, %r6, 2; setp.lt.and.s32 %p2, %r2, 0, %p2; @%p2 bra skip;
        activemask.b32 %r3; shl.b32 %r4, 0xffff, %r5; setp.eq.u32 %p3, %r6, 1; @%p3 mov.u32 %r3, %r4;
        {steps}
    skip:
        add.u64 %d1, %d1, {out.strides[0]}; add.u32 %r6, %r6, 1; setp.lt.u32 %p2, %r6, 3; @%p2 bra lap;
    """
    assert assert_same(snippet(body, data, out, grid=CTAS, block=THREADS), left_to_numpy=0) == ""


@pytest.mark.parametrize(
    ("before", "guard", "members", "block", "absent"),
    [
        ("@%p0 exit;", "", "0xffffffff", 32, True),
        ("", "", "0xffffffff", 16, True),
        ("@%p0 bra end;", "", "0xffff", 32, True),
        ("", "@!%p0", "0xffff", 32, True),
        ("selp.b32 %r3, 0xffff0000, 0xffff, %p0;", "", "%r3", 32, False),
    ],
    ids=["exited", "past the block", "on another path", "guarded off", "under another mask"],
)
def test_a_shuffle_gets_zero_from_a_lane_that_is_not_executing_it(before, guard, members, block, absent):
    body = f"""
        add.u32 %r0, %t, 100; mov.u32 %r1, 7; setp.ge.u32 %p0, %t, 16; {before}
        {guard} shfl.sync.bfly.b32 %r1, %r0, 16, 31, {members}; st.global.u32 [%w0], %r1;
    end:
    """
    launch = snippet(body, out := np.ones(32, np.uint32), block=block)
    assert_same(launch, left_to_numpy=0)
    lw.simulate(launch)
    assert (out[:16] == (0 if absent else LANE[16:] + 100)).all()


def test_members_on_two_paths_meet_and_one_that_never_comes_is_reported():
    body = """
        setp.lt.u32 %p0, %t, 9; @%p0 bra other;
        shfl.sync.bfly.b32 %r1, %t, 8, 31, -1; bra end;
    other:
        {}
    end:
        st.global.u32 [%w0], %r1;
    """
    out = np.zeros(32, np.uint32)
    assert assert_same(snippet(body.format("shfl.sync.bfly.b32 %r1, %g, 8, 31, -1;"), out)) == ""
    assert "deadlock" in assert_same(snippet(body.format("bar.sync 0;"), out))


def test_the_forms_without_sync():
    body = """
        setp.lt.u32 %p0, %t, 20; @!%p0 bra end; setp.gt.u32 %p1, %t, 4;
        shfl.down.b32 %r1, %t, 3, 31; vote.ballot.b32 %r2, %p1; add.u32 %r1, %r1, %r2; st.global.u32 [%w0], %r1;
    end:
    """
    launch = snippet(body, np.zeros(32, np.uint32), target="sm_60")
    old = lw.load_ptx(launch.kernel.ptx.replace(".version 8.7", ".version 6.0"))
    assert assert_same(lw.Launch(old, 1, 32, launch.args), left_to_numpy=0) == ""


def test_a_shuffle_of_many_warps():
    data = np.random.default_rng(1).integers(0, 1 << 32, (160, 32), np.uint32)
    body = "ld.global.u32 %r0, [%w0]; shfl.sync.down.b32 %r0, %r0, 13, 31, -1; st.global.u32 [%w0], %r0;"
    launch, expected = snippet(body, data, grid=160), data[:, np.where(LANE < 19, LANE + 13, LANE)]
    assert_same(launch, left_to_numpy=0)
    lw.simulate(launch)
    assert (data == expected).all()


def test_a_restored_stack_gives_its_room_again():
    body = """
        stacksave.u64 %d0; alloca.u64 %d1, 24; stacksave.u64 %d2; stackrestore.u64 %d0; alloca.u64 %d3, 8;
        sub.u64 %d2, %d2, %d0; sub.u64 %d3, %d3, %d1; st.global.v2.u64 [%a0], {%d2, %d3};
    """
    launch = snippet(body, out := np.ones(2, np.uint64), block=1)
    assert_same(launch)
    lw.simulate(launch)
    assert out.tolist() == [24, 0]
