"""Proofs about tensor memory: a fault is refuted or left unknown, and its fixed twin is proved."""

import numpy as np
import pytest

import lanewise as lw
from support.tcgen05 import ARCH, allocate, descriptor, free, product, shape
from support.twins import SIGNAL, twins, wait

SYNC = "bar.sync 0;\n"
MEET = "barrier.cluster.arrive; barrier.cluster.wait;\n"
START = f"{descriptor('%d0', 0, 128, 256)} setp.lt.u32 %p8, %t, 32; setp.ne.u32 %p1, 0, 0; mov.u32 %r1, 0;\n"
ANYWHERE = "an allocation starts at lane 0, and any multiple of 32 columns"
SHUFFLE = "shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1;\n"
QUARTER = "and.b32 %r51, %t, 96; mad.lo.u32 %r51, %r51, 65536, %r50;\n"


def store(at="%r51", form="32x32b.x8"):
    return f"tcgen05.st.sync.aligned.{form}.b32 [{at}], {{{', '.join(['%r1'] * 8)}}}; tcgen05.wait::st.sync.aligned;\n"


def mma(d="%r50", a="%d0", b="%d0", what=None, group=1):
    return f"@%p9 tcgen05.mma.cta_group::{group}.kind::f16 [{d}], {a}, {b}, {what or shape(128, 8)}, %p1;\n"


def alloc(word, columns=32):
    return f"@%p8 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [{word}], {columns};\n"


def held(text, columns=32):
    return f"{allocate(columns)}{text}{free(columns)}"


def loop(text, trips=3):
    return f"mov.u32 %r9, 0; L:\n{text} add.u32 %r9, %r9, 1; setp.lt.u32 %p0, %r9, {trips}; @%p0 bra L;\n"


def prove(launch, *args, **options):
    return lw.prove_launch(launch, *args, arch="sm_100", **options)


def assumed(proof):
    return [text for text in proof.assumptions if "PTX line" in text]


RELINQUISH = "@%p8 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;\n"
SECOND = f"{alloc('s')}{SYNC} ld.shared.u32 %r40, [s]; sub.u32 %r41, %r51, %r50; add.u32 %r41, %r41, %r40;\n"
FREE_SECOND = free().replace("%r50", "%r40")
REFUTED = {
    "past the end": (held(store("%r51+«24¦25»")), "uses columns 25 to 32 of tensor memory, and the allocation at"),
    "past the end in a loop": (
        held(loop(f"mad.lo.u32 %r8, %r9, 8, %r51; {store('%r8')}", "«4¦5»")), "in iteration 4 of its loop, uses",
    ),
    "another warp's quarter": (held(store("«%r51¦%r50»")), "warp 1, lane 0 uses 32 lanes of tensor memory from lane 0"),
    "a lane where it cannot start": (held(store("%r51+«0x100000¦0x80000»", "16x64b.x8")), "starts at lane 8"),
    "an address for each lane": (
        held(f"and.b32 %r8, %t, «0¦1»; add.u32 %r8, %r8, %r51; {store('%r8')}"), "gives another address than warp 0",
    ),
    "nothing allocated": (f"«{held(store())}¦mov.u32 %r50, 0; {QUARTER}{store()}»", "nothing allocates any"),
    "used after it is freed": (f"{allocate()}«{store()}{free()}¦{free()}{SYNC}{store()}»", "after warp 0 has freed"),
    "used before it is allocated": (
        f"mov.u32 %r50, 0; {QUARTER}«¦{store()}{SYNC}»{held(store(), 512)}", "before it is made",
    ),
    "column 0 in place of the base": (
        held(f"and.b32 %r8, %r51, «-1¦0xffff0000»; {store('%r8')}"), "may have 32 to 63",
    ),
    "the wrong one of two is freed": (
        f"{allocate()}{SECOND}{FREE_SECOND}{SYNC}{store('«%r51¦%r41»')}{free()}", "after warp 0 has freed",
    ),
    "a bad count": (held("", "«32¦48»"), "gives 48 columns, which is not a power of two"),
    "freed in part": (allocate(64) + free("«64¦32»"), "frees 32 columns at 0x0"),
    "freed twice": (f"{held('')}«¦{free()}»", "frees the columns of the allocation at"),
    "freed by two warps": (f"{allocate()} setp.lt.u32 %p8, %t, «32¦64»;{free()}", "frees the columns of"),
    "never freed": (f"{allocate()}«{free()}»", "allocates columns that are never freed"),
    "larger than the last": (
        held(SECOND.replace("], 32", "], «32¦64»") + FREE_SECOND.replace(", 32", ", «32¦64»")), "more columns",
    ),
    "without the permit": (f"«{held(RELINQUISH)}¦{RELINQUISH}{held('')}»", "has given up the permit"),
    "D is too wide": (held(mma(what=f"«{shape(128, 32)}¦{shape(128, 40)}»")), "uses columns 0 to 39"),
    "D at a bad lane": (held(mma("%r50+0x100000", what=f"«{shape(64, 8)}¦{shape(128, 8)}»")), "has [d] at lane 16"),
    "A past the end": (held(mma(a="[%r50+«24¦28»]")), "uses columns 28 to 35"),
    "one of two descriptors is bad": (
        held(loop(f"mad.lo.u32 %r8, %r9, «0x20000¦0x1000000», {shape(128, 8)}; {mma(what='%r8')}", 2)), "has M = 144",
    ),
    "B leaves shared memory": (held(f"add.u64 %d1, %d0, «240¦256»;{mma(b='%d1')}"), "16 bytes"),
    "a wgmma descriptor": (held(f"and.b64 %d1, %d0, «-1¦0xffffffffff»;{mma(b='%d1')}"), "bits 46 to 48"),
    "a copy past the end": (held("@%p9 tcgen05.cp.cta_group::1.128x256b [%r50+«24¦26»], %d0;\n"), "columns 26 to 33"),
    "half a pair": (held(mma(what=shape(128, 16), group="«1¦2»")), "works in a pair of CTAs"),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUTED)
def test_a_fault_is_refuted_and_its_twin_is_proved(name):
    text, phrase = REFUTED[name]
    fixed, faulty = (prove(launch) for launch in twins(START + text, **ARCH))
    assert fixed and ANYWHERE in fixed.assumptions and not assumed(fixed), fixed
    assert faulty.verdict == "refuted" and phrase in str(faulty), faulty
    assert lw.check(faulty.launch, "sm_100").findings


def through(text):
    """The base goes through s[0], and `text` has the load."""
    return f"{alloc('s')}{text}{QUARTER}{store()}{free()}"


LOAD, ZERO = "ld.shared.u32 %r50, [s];\n", "st.shared.u32 [s], 0;\n"
UNKNOWN = {
    "no barrier before the load": (through(f"«{SYNC}»{LOAD}"), "no barrier is known to come between them"),
    "the load is first": (f"«¦{LOAD}{SYNC}»" + through(f"{SYNC}«{LOAD}»"), "it may come first"),
    "overwritten before the load": (through(f"{SYNC}«¦{ZERO}{SYNC}»{LOAD}"), "may write there too"),
    "no barrier after the load": (through(f"{SYNC}{LOAD}«{SYNC}»{ZERO}"), "may write there too"),
    "no barrier before the alloc": (f"{ZERO}«{SYNC}»" + through(SYNC + LOAD), "may write there too"),
    "overwritten in an earlier iteration": (through(SYNC + loop(f"{LOAD}{SYNC}«¦{ZERO}»{SYNC}")), "may write there"),
    "a byte is overwritten": (through(f"{SYNC} st.shared.u8 [s+«4¦3»], 0;\n{SYNC}{LOAD}"), "may write there too"),
    "a generic store": (
        through(f"{SYNC} cvta.shared.u64 %d1, s; st.u32 [%d1+«4¦0»], 0;\n{SYNC}{LOAD}"), "may write there too",
    ),
    "a copy may land late": (
        f"cp.async.ca.shared.global [s+«4¦0»], [%a0], 4;\n{SYNC}" + through(SYNC + LOAD), "may write there too",
    ),
    "the barrier is for other warps": (
        through(f"setp.lt.u32 %p2, %t, «128¦64»; @%p2 bar.sync 1, «128¦64»; @!%p2 bar.sync 2, 64;\n{LOAD}"),
        "no barrier",
    ),
    "any two warps make up the barrier": (through(f"bar.sync 1, «128¦64»;\n{LOAD}"), "no barrier"),
    "the barrier is not waited at": (
        through(f"@%p8 bar.sync 1, 128; @!%p8 bar.«sync¦arrive» 1, 128;\n{LOAD}"), "no barrier",
    ),
    "not every CTA allocates": (
        f"setp.lt.and.u32 %p8, %s0, «2¦1», %p8;{through(SYNC + LOAD)}", "that may not be executed",
    ),
    "freed with no barrier": (allocate() + store() + free(barrier=f"«{SYNC}»"), "after warp 0 has freed"),
    "one warp takes a loop's barrier less often": (
        f"{allocate()} selp.u32 %r7, «3¦2», 3, %p8;{loop(store() + SYNC + store(), '%r7')}{free()}", "has freed",
    ),
    "allocated in a loop": (f"«{held('')}¦{loop(held('') + SYNC)}»", "may be repeated"),
}  # fmt: skip


@pytest.mark.parametrize("name", UNKNOWN)
def test_a_base_or_an_order_in_doubt_is_not_proved(name):
    text, phrase = UNKNOWN[name]
    fixed, faulty = (prove(launch) for launch in twins(START + text, grid=2, **ARCH))
    assert fixed and not assumed(fixed), fixed
    assert not faulty and phrase in str(faulty), faulty


def test_a_size_that_the_launch_hides_is_found():
    text = held(loop(f"mad.lo.u32 %r8, %r9, 8, %r51; {store('%r8')}{SYNC}{SHUFFLE}", "%n1"), 64)
    launch, _ = twins(START + text, np.zeros(1, np.uint32), 2, **ARCH)
    proof = prove(launch, {"n": 1}, assume="n <= 8")
    assert proof and not assumed(proof), proof
    assert prove(launch, {"n": 1}).counterexample["n"] == 9


def test_a_base_is_followed_through_a_shuffle_and_another_word():
    handed = f"@%p9 st.shared.u32 [s+64], %r50; {SYNC} ld.shared.u32 %r8, [s+64];\n"
    text = held(f"{handed} shfl.sync.idx.b32 %r50, %r8, 0, 31, -1; {QUARTER}{store('%r51+«24¦25»')}")
    fixed, faulty = (prove(launch) for launch in twins(START + text, **ARCH))
    assert fixed and not assumed(fixed) and faulty.verdict == "refuted", (fixed, faulty)


def test_an_order_that_rests_on_an_mbarrier_is_stated_and_only_if_the_checker_agrees():
    done = f"mbarrier.arrive.shared.b64 _, [m+8];\n«{wait('m+8', 0)}»\n"
    text = f"@%p9 mbarrier.init.shared.b64 [m+8], 128; {allocate()}{store()}{done}{free(barrier='')}"
    fixed, faulty = (prove(launch) for launch in twins(START + text, **ARCH))
    (statement,) = assumed(fixed)
    assert fixed and "comes after each use of its columns" in statement and not faulty, (fixed, faulty)


@pytest.mark.parametrize("ctas", (1, 2))
def test_products_with_scales_are_proved_for_one_cta_and_for_a_pair(ctas):
    a, b, c = np.zeros((128 * ctas, 32), np.uint8), np.zeros((32, 32), np.uint8), np.zeros((128 * ctas, 32), np.uint32)
    scales = [np.zeros((len(side), 4), np.uint8) for side in (a, b)]
    launch, _ = product("mxf8f6f4.block_scale", a, b, c, (0, 0, 0), ctas, scales=scales, flags=1 << 23)
    proof = prove(launch)
    assert proof and not assumed(proof) and ("of a pair" in str(proof.assumptions)) == (ctas == 2), proof
    launch.kernel = lw.load_ptx(launch.kernel.ptx.replace("[%r50+48]", "[%r50+64]"))
    assert "uses columns 64 to 64" in str(prove(launch))


def test_a_pair_must_meet_before_either_frees_its_columns():
    group = "cta_group::2"
    issue = f"setp.eq.u32 %p9, %g, 0; {mma(what=shape(128, 16), group=2)}"
    text = f"{allocate(32, group, MEET)}{issue}{free(32, group, f'«{MEET}¦{SYNC}»')}"
    fixed, faulty = (prove(launch) for launch in twins(START + text, grid=2, cluster=2, **ARCH))
    assert fixed and not assumed(fixed), fixed
    assert not faulty and "after the other CTA has freed them" in str(faulty), faulty


def test_a_pair_must_ask_for_the_same_columns():
    count = "setp.eq.u32 %p2, %s0, 0; selp.u32 %r2, 32, «32¦64», %p2;"
    text = f"{count}{allocate('%r2', 'cta_group::2', MEET)}{free('%r2', 'cta_group::2', MEET)}"
    fixed, faulty = (prove(launch) for launch in twins(START + text, grid=2, cluster=2, **ARCH))
    assert fixed and not assumed(fixed), fixed
    assert faulty.verdict == "refuted" and "the other CTA of its pair does not" in str(faulty), faulty


def test_nothing_is_assumed_where_no_thread_polls():
    leave = "ld.global.u32 %r2, [%a0]; setp.eq.u32 %p2, %r2, 0; «¦@%p2 ret;»"
    fixed, faulty = (prove(launch) for launch in twins(START + held(leave), **ARCH))
    assert fixed and faulty.verdict == "unknown" and "never freed" in str(faulty), (fixed, faulty)


def test_a_copy_must_signal_the_cta_that_gets_its_data():
    text = f"""mapa.shared::cluster.u32 %r2, %r60, 1; mov.u32 %r3, m; mapa.shared::cluster.u32 %r3, %r3, «1¦0»;
@%p9 mbarrier.init.shared.b64 [m], 1; {MEET}
@%p9 cp.async.bulk.shared::cluster.global.{SIGNAL} [%r2], [%a0], 16, [%r3];"""
    fixed, faulty = (prove(launch) for launch in twins(text, grid=2, cluster=2, **ARCH))
    assert fixed and faulty.verdict == "refuted" and "mbarrier of another CTA" in str(faulty), (fixed, faulty)


def test_a_box_of_unknown_size_may_reach_any_word_above_its_start():
    copy = f"@%p9 cp.async.bulk.tensor.1d.shared::cta.global.{SIGNAL} [s+«256¦0»], [%a0, {{0}}], [m];\n"
    text = copy + through(SYNC + LOAD).replace("[s]", "[s+128]")
    below, above = (prove(launch) for launch in twins(START + text, **ARCH))
    assert [sum(not part for part in proof.parts) for proof in (below, above)] == [1, 4], (below, above)
