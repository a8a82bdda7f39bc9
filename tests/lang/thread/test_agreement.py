"""A value that a scope has to share is shown to be shared, refused, or compared at run time."""

import numpy as np
import pytest

import lanewise as lw

ROWS = np.arange(64 * 32, dtype=np.int32).reshape(64, 32)


def launch(origin, threads=32, scope="cta", only=None):
    @lw.kernel(threads=threads)
    def rows(a: lw.i32[64, 32], out: lw.i32[4, 8, 32], w: lw.i32[32]):
        r = origin(w)
        if only is None or only():
            lw.copy(out[lw.warpgroup_id() if scope == "warpgroup" else 0], a[r : r + 8], scope=scope)  # here

    out = np.zeros((4, 8, 32), np.int32)
    return rows.launch(1, ROWS, out, np.arange(32, dtype=np.int32)), out


def branch(w):
    r = 0
    if lw.lane_id() > 3:
        r = 8
    return r


def early_return(w):
    if lw.lane_id() > 3:
        return 8
    return 0


def register(w):
    r = lw.registers(1, lw.i32)
    r[0] = lw.lane_id()
    return r[0]


def count(w, index=lw.lane_id):
    r = 0
    for _ in range(w[index()]):
        r += 1
    return r


def until(w):
    for r in range(w[20]):
        if w[lw.lane_id()] == r:
            return r
    return 0


def item(w):
    items = [0]
    if lw.elect():
        items[0] = 8
    return items[0]


def copied(w):
    r = lw.registers(32, lw.i32, "(32):(1L)")
    lw.copy(r, w)
    return r.local[0]


def written_by_asm(w):
    r = lw.registers(1, lw.i32)
    r[0] = 0
    lw.asm("mov.u32 %0, %laneid;", r)
    return r[0]


def ticket(w):
    mine = 0
    if lw.elect():
        mine = lw.atomic("add", w, 5, 1)
    return lw.shuffle(mine, 0)


def after_divergence(w):
    r = 0
    for i in range(w[5]):
        if lw.thread_id() == i:
            lw.printf("")
        assert w[lw.lane_id()] >= 0
        r += 1
    return r


def butterfly(w):
    r = lw.shuffle_xor(w[lw.lane_id()], 1)
    for bits in (16, 8, 4, 2, 1):
        r = max(r, lw.shuffle_xor(r, bits))
    return r - 26


@pytest.mark.parametrize(
    "origin",
    [
        branch,
        early_return,
        register,
        lambda w: w[1] + (8 if lw.lane_id() else 0),
        lambda w: lw.shuffle(lw.warp_id(), 0),
    ],
)
def test_what_is_known_to_differ_is_refused(origin):
    with pytest.raises(lw.LanewiseError, match=r"differs between the threads of one cta.*\n.*# here"):
        launch(origin, 64)


@pytest.mark.parametrize("threads", [32, 64])
@pytest.mark.parametrize(
    "origin",
    [
        *(count, until, item, copied, written_by_asm),
        lambda w: lw.shuffle_xor(lw.lane_id(), 1),
        lambda w: lw.atomic("add", w, 0, 1) % 8,
        lambda w: (lw.lane_id() * 0.5).astype(lw.i32),
        lambda w: lw.ballot(True, mask=lw.where(lw.lane_id() < 4, lw.u32(15), lw.u32(0xFFFFFFF0))) & 15,
    ],
)
def test_what_differs_at_run_time_traps(origin, threads):
    with pytest.raises(lw.LanewiseError, match=r"trap\n.*lw.copy.*differs_within_cta"):
        lw.simulate(launch(origin, threads)[0])


def test_warps_that_each_agree_are_compared_with_each_other():
    with pytest.raises(lw.LanewiseError, match="differs_within_warpgroup"):
        lw.simulate(launch(ticket, 128, "warpgroup")[0])


@pytest.mark.parametrize(
    ("origin", "threads", "scope", "only", "is_compared"),
    [
        (ticket, 32, "cta", None, False),
        (after_divergence, 64, "cta", None, False),
        (lambda w: count(w, lambda: 5), 64, "cta", None, False),
        (lambda w: lw.cta_min(lw.lane_id()) + 5, 64, "cta", None, False),
        (lambda w: 5 + lw.shuffle(lw.warp_id(), 0) // 4, 256, "warpgroup", None, False),
        (lambda w: 5 if lw.warp_id() < 2 else 0, 128, "cta", lambda: lw.warp_id() < 2, False),
        (butterfly, 32, "cta", None, True),
        (butterfly, 96, "cta", None, True),
        (butterfly, 256, "warpgroup", None, True),
        (butterfly, 64, "cta", lambda: lw.thread_id() >= 48, True),
        (butterfly, 256, "cta", lambda: lw.warpgroup_id() == 1, True),
    ],
)
def test_what_is_shared_is_copied(origin, threads, scope, only, is_compared):
    made, out = launch(origin, threads, scope, only)
    assert ("differs_within" in made.kernel.ptx) == is_compared
    assert lw.check(made).clean
    lw.simulate(made)
    assert (out[0] == ROWS[5:13]).all()


def test_warps_without_a_barrier_cannot_compare():
    with pytest.raises(lw.LanewiseError, match=r"may differ.*through shared memory.*\n.*# here"):
        launch(butterfly, 128, only=lambda: lw.warp_id() < 2)


def test_threads_that_come_to_a_copy_in_different_iterations_trap():
    @lw.kernel
    def late(a: lw.i32[64, 32], out: lw.i32[32], n: lw.i32):
        for i in range(n):
            if i == lw.lane_id() % 2:
                lw.copy(out, a[i])

    with pytest.raises(lw.LanewiseError, match="differs_within_cta"):
        lw.simulate(late.launch(1, ROWS, np.zeros(32, np.int32), 2))


@pytest.mark.parametrize("which", ["origin", "accumulate"])
def test_a_warpgroup_has_one_descriptor_and_one_accumulate(which):
    @lw.kernel(threads=128)
    def product(w: lw.i32[32]):
        tile, total = lw.shared((2, 64, 16), lw.f16, swizzle=32), lw.fragment("c", (64, 64), lw.f32, scope="warpgroup")
        r = ticket(w) % 2
        lw.wgmma(total, tile[r if which == "origin" else 0], tile[0].T, accumulate=which == "accumulate" and r > 0)
        lw.wgmma_wait()

    with pytest.raises(lw.LanewiseError, match=r"lw.wgmma.*differs_within_warpgroup"):
        lw.simulate(product.launch(1, np.zeros(32, np.int32)))
