"""A finding names the user's lines, speaks the user's language, and asks only for what is missing."""

import numpy as np
import pytest

import lanewise as lw
from support.snippets import snippet
from support.twins import SHARED, twins, used

COPY, READ = "cp.async.ca.shared.global [%r61], [%w0], 4;", f"ld.shared.u32 %r0, [s]; {used('%r0')}"
STORE = "st.shared.u32 [%r61], %t;"
BULK = "@%p9 cp.async.bulk.global.shared::cta.bulk_group [%a1], [s], 128; cp.async.bulk.commit_group;"
LOCK = """@!%p9 bra IN; L: atom.{}.global.cas.b32 %r0, [%a1], 0, 1; setp.ne.u32 %p0, %r0, 0; @%p0 bra L; IN: {}
mad.wide.u32 %d0, %t, 4, %a1; ld.global.u32 %r1, [%d0+4]; add.u32 %r1, %r1, 1; st.global.u32 [%d0+4], %r1;
{} @%p9 atom.{}.global.exch.b32 %r2, [%a1], 0;"""
BAR = "bar.sync 0;"


@pytest.mark.parametrize(
    ("text", "asked", "present"),
    [
        (f"{COPY} {BAR} {READ}", "cp.async.commit_group", "barrier ("),
        (f"{COPY} cp.async.commit_group; {BAR} {READ}", "cp.async.wait_group", "commit"),
        (f"{COPY} cp.async.commit_group; cp.async.wait_group 1; {BAR} {READ}", "fewer groups pending", "commit"),
        (f"{COPY} cp.async.wait_all; {READ}", "put a barrier", "wait_group"),
        (f"{STORE} bar.warp.sync -1; {READ}", "joins only one warp", "put a"),
        (f"{STORE} shr.u32 %r0, %t, 5; bar.sync %r0, 32; {READ}", "leaves one of the two threads out", "put a"),
        (f"fence.proxy.async; {STORE} {BAR} {BULK} cp.async.bulk.wait_group 0;", "move or repeat", "put fence"),
        (LOCK.format("acquire.gpu", BAR, BAR, "relaxed.gpu"), "releases nothing", "acquire"),
        (LOCK.format("relaxed.gpu", BAR, BAR, "release.gpu"), "acquires nothing", "release"),
        (LOCK.format("acquire.cta", BAR, BAR, "release.cta"), "widen the scope", "fence"),
        (LOCK.format("acquire.gpu", BAR, "", "release.gpu"), "before the signal", "fence"),
        (LOCK.format("acquire.gpu", "", BAR, "release.gpu"), "after the read of the signal", "fence"),
    ],
)
def test_one_fault_is_one_finding_that_asks_for_what_is_missing(text, asked, present):
    _, launch = twins(text, grid=2 if "cas" in text else 1, block=64)
    (finding,) = lw.check(launch, schedules=0).findings
    fix = finding.message.partition("fix: ")[2]
    assert asked in fix and present not in fix, fix


def located(body, source):
    launch = snippet(SHARED + body, *np.zeros((2, 1024), np.uint32), block=64, module='.file 1 "k.cu"')
    return launch.altered(kernel=type(launch.kernel).from_text(launch.kernel.ptx, source=source))


def test_a_place_in_a_helper_gives_its_caller_and_other_lines_are_listed():
    body = f"""\n.loc 1 2 0\n.loc 1 1 0, function_name put, inlined_at 1 2 0\n{STORE}
    \n.loc 1 3 0\n{READ}\n.loc 1 4 0\n{READ}"""
    (finding,) = lw.check(located(body, "s[t] = t;\nput(t);\na = s[0];\nb = s[0];"), schedules=0).findings
    assert "k.cu:1 `s[t] = t;`" in finding.message and "called from k.cu:2 `put(t);`" in finding.message
    assert [[place.line for place in places] for places in (finding.places, *finding.alike)] == [[1, 3], [1, 4]]
    assert "likewise k.cu:1 and k.cu:4" in str(finding)


def test_the_kernel_language_gets_its_own_words():
    @lw.kernel(threads=64)
    def spread(y: lw.i32[:]):
        t = lw.thread_id()
        y[t] = t
        y[t + 64] = y[63 - t]

    assert "lw.barrier" in lw.check(spread.launch(1, np.zeros(128, np.int32)), schedules=0).findings[0].message


def test_triton_gets_advice_that_it_can_follow():
    triton = pytest.importorskip("triton")
    tl = triton.language

    @triton.jit
    def read_back(a, d, n):
        for j in tl.range(0, n, 128, num_stages=3):
            i = j + tl.arange(0, 128)
            tl.store(a + i, i + 1)
            tl.store(d + i, tl.load(a + i))

    (finding,) = lw.check(lw.triton_launch(read_back, 1, *np.zeros((2, 512), np.int32), 512), schedules=0).findings
    assert "num_stages=1" in finding.message and "commit" not in finding.message.partition("fix: ")[2]
