"""What the calls for Hopper refuse, and that the checker finds the faults of ordering that they leave to the user."""

import numpy as np
import pytest

import lanewise as lw


def tile(shape=(64, 64), dtype=lw.f16, layout=None, swizzle=128):
    return lw.shared(shape, dtype, layout, 0 if layout else swizzle)


def load(destination, source, **options):
    lw.copy(destination, source, mbarrier=lw.mbarrier(), **options)


def multiply(a, b, total=lw.f32, scope="warpgroup", accumulate=True):
    lw.wgmma(lw.fragment("c", (a.shape[0], b.shape[1]), total, scope=scope), a, b, accumulate)


def in_half_a_warpgroup(x, n):
    if lw.warp_id() < 2:
        multiply(tile(), tile())


def made_in_a_loop(x, n):
    for _ in range(n):
        lw.mbarrier()


def greedy(x, n):
    if lw.warpgroup_id() == 0:
        lw.setmaxnreg(256)


def twice(x, n):
    lw.setmaxnreg(64)
    lw.setmaxnreg(128)


def swapped_buffers(x, n):
    first, second = tile(), tile()
    for _ in range(n):
        first, second = second, first
    multiply(first, second)


REFUSED = {
    "TMA does not transpose": lambda x, n: load(tile(), x[:64, :64].T),
    "starts in a row of x is 2, and has to be a multiple of 16": lambda x, n: load(tile(), x[:64, n : n + 64]),
    "strides are multiples of 16 bytes, and x has one of 200": lambda x, n: load(tile(), x.view((64, 100))[:, :64]),
    "TMA swizzles over 32, 64 or 128": lambda x, n: load(
        tile(layout="Swizzle<2,4,3> o (64,64):(64,1)"), x[:64, :64], variant="tma"
    ),
    "no multiple of 128": lambda x, n: load(tile(layout="(64,64):(72,1)"), x[:64, :64], variant="tma"),
    "the kernel's arguments alone": lambda x, n: load(tile(), x[lw.cta_id() :].view((64, 64))),
    "TMA writes whole pieces of 16 bytes": lambda x, n: lw.copy(
        x.view((100,))[:64], tile(64, swizzle=0), bulk=True, variant="tma"
    ),
    "stores overlap": lambda x, n: lw.copy(x.view((64, 64), "(64,64):(8,1)"), tile(), bulk=True),
    "a copy does not convert": lambda x, n: load(tile(dtype=lw.bf16), x[:64, :64]),
    "takes mbarrier= if it is to shared memory": lambda x, n: lw.copy(tile(), x[:64, :64], bulk=True),
    "takes no scope": lambda x, n: load(tile(), x[:64, :64], scope="cta"),
    "a bit for each CTA of the cluster": lambda x, n: load(tile(), x[:64, :64], multicast=3),
    "this needs one mbarrier": lambda x, n: lw.mbarrier(1, 2).wait(0),
    "make it before the loop": made_in_a_loop,
    "only wait on an mbarrier of its own CTA": lambda x, n: lw.mbarrier().remote(0).wait(0),
    "below the cluster's size": lambda x, n: tile().remote(1),
    "no descriptor reaches": lambda x, n: multiply(tile(swizzle=0), tile()),
    "have to be adjacent along K": lambda x, n: multiply(tile(dtype=lw.tf32), tile(dtype=lw.tf32)),
    "its descriptors are refuted: with": lambda x, n: multiply(tile((64, 128))[:, 8 * n : 8 * n + 16], tile()[:16]),
    "its descriptors are refuted: if second starts at": swapped_buffers,
    "differs between the threads of one warpgroup": lambda x, n: multiply(tile((8, 64, 64))[lw.warp_id() % 8], tile()),
    "accumulate differs": lambda x, n: multiply(tile(), tile(), accumulate=lw.lane_id() < 16),
    "is not that of operand d": lambda x, n: multiply(tile(), tile(), scope="warp"),
    "multiples of 64, 8 and 16": lambda x, n: multiply(tile()[:, :8], tile()[:8]),
    "accumulates in f32": lambda x, n: multiply(tile(dtype=lw.bf16), tile(dtype=lw.bf16), lw.f16),
    "wgmma needs every thread of the warpgroup": in_half_a_warpgroup,
    "the kernel would hang": greedy,
    "calls setmaxnreg once": twice,
    "names %2, and there are 2": lambda x, n: lw.asm("add.s32 %0, %1, %2;", n, returns=lw.i32),
    "never names its result %0": lambda x, n: lw.asm("nanosleep.u32 %1;", n, returns=lw.i32),
    "add.s64: ": lambda x, n: lw.asm("add.s64 %0, %1, 1;", n, returns=lw.i32),
    "in the inline PTX line 2: register %r5 is not declared": lambda x, n: lw.asm("// 100%9\r\nnanosleep.u32 %r5;"),
    "for memory, pass a buffer": lambda x, n: lw.asm("} .entry other() {"),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_gives_its_reason_and_its_line(reason):
    @lw.kernel(threads=384)
    def kernel(x: lw.f16[256, 128], n: lw.i32):
        REFUSED[reason](x, n)

    with pytest.raises(lw.LanewiseError) as caught:
        kernel.compile()
    assert reason in str(caught.value) and "\n  at test_hopper_errors.py:" in str(caught.value)


@pytest.mark.parametrize("call", [lw.mbarrier, lw.elect, lw.bulk_wait, lw.proxy_fence, lw.wgmma_wait])
def test_older_cards_are_refused(call):
    with pytest.raises(lw.LanewiseError, match="requires sm_90"):
        lw.kernel(threads=128)(lambda: call() and None).compile("sm_80")


def test_a_launch_refuses_a_shape_that_no_map_can_have():
    @lw.kernel
    def store(x: lw.f32["m", "n"], flat: lw.f32["m"], m: lw.i32, n: lw.i32):
        lw.copy(x[:8, :8], lw.shared((8, 8), lw.f32), bulk=True)
        lw.copy(flat[:8], lw.shared(8, lw.f32), bulk=True)

    for m, n, reason in ((8, 9, "cannot copy x, of shape .8, 9."), (9, 8, "the rows of flat have 36")):
        with pytest.raises(lw.LanewiseError, match=reason):
            store.launch(1, np.zeros((m, n), np.float32), np.zeros(m, np.float32), m, n)


@lw.kernel(threads=128)
def forgetful(a: lw.f16[64, 64], c: lw.f32[64, 64], without: lw.const):
    left, right, arrived = tile(), tile(), lw.mbarrier()
    if lw.thread_id() == 0:
        arrived.arrive(expect=left.nbytes * (2 if without == "the right count" else 1))
        lw.copy(left, a, mbarrier=arrived)
    lw.copy(right, a)
    if without != "the proxy fence":
        lw.proxy_fence()
    lw.barrier()
    if without != "the mbarrier's wait":
        arrived.wait(0)
    total = lw.fragment("c", (64, 64), lw.f32, scope="warpgroup")
    lw.wgmma(total, left, right, accumulate=without == "a start for the sum")
    if without != "wgmma's wait":
        lw.wgmma_wait()
    lw.copy(c, total)


@pytest.mark.parametrize(
    ("without", "kinds"),
    [
        ("nothing", []),
        ("the right count", ["deadlock"]),
        ("the proxy fence", ["async-hazard"]),
        ("the mbarrier's wait", ["async-hazard"]),
        ("wgmma's wait", ["async-hazard"]),
        ("a start for the sum", ["uninitialized"]),
    ],
)
def test_the_checker_finds_what_is_left_out(without, kinds):
    launch = forgetful.launch(1, np.ones((64, 64), np.float16), np.zeros((64, 64), np.float32), without)
    assert [finding.kind for finding in lw.check(launch).findings][:1] == kinds
