"""mbarriers, bulk copies, wgmma, clusters and inline PTX. Every launch is checked, and free of bank conflicts."""

# ruff: noqa: F821 (it takes the quoted extents for names of types)

import numpy as np
import pytest

import lanewise as lw
from support.kernels import keep


def run(kernel, grid, *args, conflicts=False, schedules=0, **keywords):
    """Other schedules are slow, so they are for the kernels whose threads hand data over more than once."""
    launch = kernel.launch(grid, *args, **keywords)
    keep(launch)
    report = lw.check(launch, schedules=schedules)
    assert report.complete and not report.findings, report
    assert conflicts or not [note.message for note in report.notes if note.kind == "bank-conflict"]
    lw.simulate(launch)
    return launch


def noise(shape, dtype, seed=0):
    random = np.random.default_rng(seed)
    if dtype.is_float:
        return random.standard_normal(shape).astype(dtype.dtype)
    return random.integers(*dtype.limits, shape, dtype.dtype, endpoint=True)


def fetch(tile, source, **options):
    """The whole CTA gets a copy by the copy engine."""
    arrived = lw.mbarrier()
    if lw.thread_id() == 0:
        arrived.arrive(expect=tile.nbytes)
        lw.copy(tile, source, mbarrier=arrived, **options)
    arrived.wait(0)


def send(destination, tile, **options):
    lw.proxy_fence()
    lw.barrier()
    if lw.warp_id() == 0 and lw.elect():
        lw.copy(destination, tile, bulk=True, **options)
        lw.bulk_wait()


BOXES = [
    (lw.f16, (64, 64), 128, "1 × cp.async.bulk.tensor.2d", "box (64, 64), 128-byte"),
    (lw.bf16, (16, 96), 64, "3 × cp.async.bulk.tensor.2d", "box (16, 32), 64-byte"),
    (lw.i8, (8, 64), 32, "2 × cp.async.bulk.tensor.2d", "box (8, 32), 32-byte"),
    (lw.f32, (264, 8), 0, "2 × cp.async.bulk.tensor.2d", "box (132, 8), no"),
    (lw.f64, (2, 8, 16), 128, "1 × cp.async.bulk.tensor.3d", "box (2, 8, 16), 128-byte"),
    (lw.u32, (1024,), 0, "4 × cp.async.bulk.tensor.1d", "box (256,), no"),
]


@pytest.mark.parametrize(("dtype", "shape", "swizzle", "count", "box"), BOXES, ids=[str(case[0]) for case in BOXES])
def test_boxes_follow_from_the_layout_and_agree_with_ordinary_copies(dtype, shape, swizzle, count, box):
    """A round trip would hide a wrong swizzle, so each direction is paired with a copy by the threads."""
    array = dtype[shape]

    @lw.kernel(threads=64)
    def both_ways(x: array, loaded: array, stored: array):
        first, second = lw.shared(shape, dtype, swizzle=swizzle), lw.shared(shape, dtype, swizzle=swizzle)
        fetch(first, x)
        lw.copy(loaded, first)
        lw.copy(second, x)
        send(stored, second)

    x = noise(shape, dtype)
    loaded, stored = np.zeros_like(x), np.zeros_like(x)
    run(both_ways, 1, x, loaded, stored, conflicts=bool(swizzle) and shape[-1] * dtype.size > swizzle)
    lw.assert_same_bits(loaded, x)
    lw.assert_same_bits(stored, x)
    summaries = [attempt.summary for _, attempt in both_ways.build().copies if attempt.variant == "tma"]
    assert len(summaries) == 2 and all(count in text and box in text for text in summaries), summaries


def test_a_box_over_the_edge_reads_zeros_and_drops_its_excess():
    @lw.kernel
    def shifted(x: lw.f32["m", "n"], padded: lw.f32[16, 32], cut: lw.f32["m", "n"], m: lw.i32, n: lw.i32, top: lw.i32):
        tile = lw.shared((16, 32), lw.f32, swizzle=128)
        fetch(tile, x[top : top + 16, 4:36])
        lw.copy(padded, tile)
        send(cut[1:17, 0:32], tile)

    x, padded, cut = noise((10, 20), lw.f32), np.ones((16, 32), np.float32), np.ones((10, 20), np.float32)
    run(shifted, 1, x, padded, cut, 10, 20, -2)
    lw.assert_same_bits(padded, np.pad(x[:, 4:], ((2, 4), (0, 16))))
    lw.assert_same_bits(cut, np.vstack([np.ones((1, 20), np.float32), padded[:9, :20]]))


def test_maps_follow_views_transposes_batches_and_steps():
    @lw.kernel
    def views(x: lw.f16[:], out: lw.f16[2, 3, 8, 64], skip: lw.i32, rows: lw.i32):
        batches = x[8 * skip :].view((2, 2 * rows, 64))
        by_column = x.view((64, 8), "(64,8):(1,72)")
        tiles, mine = lw.shared((3, 8, 64), lw.f16), lw.cta_id()
        fetch(tiles[0], batches[mine, 1:9])
        fetch(tiles[1], batches[mine, 0:16:2])
        fetch(tiles[2].T, by_column)
        lw.copy(out[mine], tiles)

    x, out = noise(24 + 2 * 16 * 64, lw.f16), np.zeros((2, 3, 8, 64), np.float16)
    launch = run(views, 2, x, out, 3, 8)
    batches = x[24:].reshape(2, 16, 64)
    lw.assert_same_bits(out[:, 0], batches[:, 1:9])
    lw.assert_same_bits(out[:, 1], batches[:, ::2])
    lw.assert_same_bits(out[1, 2], x[: 8 * 72].reshape(8, 72)[:, :64])
    assert sum(isinstance(argument, lw.TensorMap) for argument in launch.args) == 3


def test_an_array_without_a_map_is_copied_in_runs():
    @lw.kernel
    def runs(x: lw.f32[:], out: lw.f32[:]):
        start = lw.cta_id() * 96
        padded = lw.shared((4, 24), lw.f32, "(4,24):(28,1)")
        fetch(padded, x[start : start + 96].view((4, 24)))
        send(out[start : start + 24], padded[2])

    x, out = noise(192, lw.f32), np.zeros(192, np.float32)
    run(runs, 2, x, out)
    lw.assert_same_bits(out.reshape(2, 96)[:, :24], x.reshape(2, 4, 24)[:, 2])
    assert [attempt.summary[:9] for _, attempt in runs.build().copies] == ["bulk: 4 ×", "bulk: 1 ×"]


def test_a_ring_of_mbarriers_hands_every_buffer_over_and_back():
    @lw.kernel(threads=64)
    def ring(x: lw.i32["n", 32], out: lw.i32[32], n: lw.i32):
        rows = lw.shared((3, 32), lw.i32)
        full, empty = lw.mbarrier(1, 3), lw.mbarrier(32, 3)
        if lw.warp_id() == 0:
            if lw.elect():
                for i in range(n):
                    empty[i % 3].wait(i // 3 - 1)
                    full[i % 3].arrive(expect=128)
                    lw.copy(rows[i % 3], x[i], mbarrier=full[i % 3])
            return
        total = lw.i32(0)
        for i in range(n):
            full[i % 3].wait(i // 3)
            total = 3 * total + rows[i % 3, lw.lane_id()]
            lw.proxy_fence()
            empty[i % 3].arrive()
        out[lw.lane_id()] = total

    x, out = noise((11, 32), lw.i32), np.zeros(32, np.int32)
    run(ring, 1, x, out, 11, schedules=None)
    assert (out == (x.T * 3 ** np.arange(10, -1, -1, dtype=np.int32)).sum(axis=1, dtype=np.int32)).all()


# A's and B's types, D's, (M, N, K), and for A and for B: the swizzle, and whether K is the slow dimension.
PRODUCTS = [
    (lw.f16, lw.f16, lw.f32, (64, 128, 64), (128, False), (128, True)),
    (lw.f16, lw.f16, lw.f16, (128, 24, 32), (64, True), (64, False)),
    (lw.bf16, lw.bf16, lw.f32, (64, 48, 32), (32, True), (32, True)),
    (lw.bf16, lw.bf16, lw.f32, (64, 264, 16), (32, False), (32, False)),
    (lw.f16, lw.f16, lw.f32, (64, 16, 32), (0, False), (0, True)),
    (lw.f16, lw.f16, lw.f32, (64, 16, 32), (0, True), (0, False)),
    (lw.f16, lw.f16, lw.f32, (128, 32, 32), None, (64, True)),
    (lw.tf32, lw.tf32, lw.f32, (64, 16, 64), (128, False), (128, False)),
    (lw.tf32, lw.tf32, lw.f32, (64, 8, 16), None, (64, False)),
    (lw.e4m3, lw.e5m2, lw.f32, (64, 16, 128), (128, False), (64, False)),
    (lw.e4m3, lw.e4m3, lw.f16, (64, 8, 64), None, (32, False)),
    (lw.i8, lw.u8, lw.i32, (64, 40, 64), (64, False), (0, False)),
]


def staged(source, swizzle, by_k):
    """An operand with K second, in shared memory. Without a swizzle, it is in panels of 16 bytes."""
    source = source.T if by_k else source
    tile = lw.shared(
        source.shape, source.dtype, lw.Layout.swizzled(source.shape, (swizzle // 32).bit_length(), source.dtype.size)
    )
    fetch(tile, source)
    return tile.T if by_k else tile


@pytest.mark.parametrize(("left", "right", "total", "sizes", "of_a", "of_b"), PRODUCTS)
def test_wgmma_equals_mma_in_every_type_swizzle_and_order(left, right, total, sizes, of_a, of_b):
    m, n, k = sizes
    a_by_k, b_by_k = bool(of_a and of_a[1]), of_b[1]
    a_type, b_type = left[(k, m) if a_by_k else (m, k)], right[(k, n) if b_by_k else (n, k)]

    @lw.kernel(threads=128)
    def product(a: a_type, b: b_type, c: total[m, n]):
        d = lw.fragment("c", (m, n), total, scope="warpgroup")
        lw.copy(d, c)
        if of_a:
            x = staged(a.T if a_by_k else a, *of_a)
        else:
            x = lw.fragment("a", (m, k), left, scope="warpgroup")
            lw.copy(x, a)
        lw.wgmma(d, x, staged(b.T if b_by_k else b, *of_b).T)
        lw.wgmma_wait()
        lw.copy(c, d)

    a, b, c = noise((m, k), left, 1), noise((k, n), right, 2), noise((m, n), total, 3)
    expected = lw.mma(a, b, c, arch="sm_90", instruction="wgmma")
    run(product, 1, np.ascontiguousarray(a.T if a_by_k else a), np.ascontiguousarray(b if b_by_k else b.T), c)
    lw.assert_same_bits(c, expected)


def test_descriptors_follow_origins_that_are_known_only_at_run_time():
    @lw.kernel(threads=256)
    def parts(a: lw.f16[136, 128], b: lw.f16[128, 64], c: lw.f32[2, 64, 32], steps: lw.i32, skew: lw.i32):
        left, right = lw.shared((136, 128), lw.f16, swizzle=128), lw.shared((128, 64), lw.f16, swizzle=128)
        fetch(left, a)
        fetch(right, b)
        d, mine = lw.fragment("c", (64, 32), lw.f32, scope="warpgroup"), lw.warpgroup_id()
        top = 64 * mine + skew
        for k in range(0, 16 * steps, 16):
            lw.wgmma(d, left[top : top + 64, k : k + 16], right[k : k + 16, 32 * mine : 32 * mine + 32], k > 0)
        lw.wgmma_wait()
        lw.copy(c[mine], d)

    a, b, c = noise((136, 128), lw.f16), noise((128, 64), lw.f16, 1), np.zeros((2, 64, 32), np.float32)
    run(parts, 1, a, b, c, 7, 3)
    for i in range(2):
        x, y = a[64 * i + 3 :][:64, :112], b[:112, 32 * i :][:, :32]
        lw.assert_same_bits(c[i], lw.mma(x, y, np.zeros_like(c[i]), arch="sm_90", instruction="wgmma"))


def test_the_ctas_of_a_cluster_share_a_multicast_and_each_others_memory():
    @lw.kernel(threads=32, cluster=2)
    def pairs(x: lw.f32[2, 16, 32], out: lw.f32[4, 3, 16, 32], counts: lw.i32[4]):
        rank, pair = lw.cluster_rank(), lw.cta_id() // 2
        both, given = lw.shared((16, 32), lw.f32, swizzle=128), lw.shared((16, 32), lw.f32, swizzle=128)
        count, arrived, done = lw.shared(2, lw.i32), lw.mbarrier(1, 2), lw.mbarrier(32)
        if lw.elect():
            count[0], count[1] = 100, 7 * lw.cta_id()
            for each in arrived:
                each.arrive(expect=both.nbytes)
            half = slice(8 * rank, 8 * rank + 8)
            lw.copy(both[half], x[pair, half], mbarrier=arrived[0], multicast=0b11)
        arrived[0].wait(0)
        lw.copy(out[lw.cta_id(), 0], both)
        lw.barrier("cluster")
        both[lw.lane_id() % 16, lw.lane_id()] = lw.cta_id()
        lw.proxy_fence()
        lw.barrier("cluster")
        if lw.elect():
            lw.copy(given.remote(1 - rank), both, mbarrier=arrived[1].remote(1 - rank))
        arrived[1].wait(0)
        lw.copy(out[lw.cta_id(), 1], given)
        lw.copy(out[lw.cta_id(), 2], both.remote(1 - rank))
        lw.atomic("add", count.remote(1 - rank), 0, count.remote(rank)[1])
        done.remote(1 - rank).arrive()
        done.wait(0)
        counts[lw.cta_id()] = count[0]
        lw.barrier("cluster")

    x, out, counts = noise((2, 16, 32), lw.f32), np.zeros((4, 3, 16, 32), np.float32), np.zeros(4, np.int32)
    assert run(pairs, 4, x, out, counts, conflicts=True, schedules=None).cluster == (2, 1, 1)
    for cta in range(4):
        marked = x[cta // 2].copy()
        marked[np.arange(32) % 16, np.arange(32)] = cta ^ 1
        lw.assert_same_bits(out[cta], np.stack([x[cta // 2], marked, marked]))
    assert counts.tolist() == [100 + 32 * 7 * (cta ^ 1) for cta in range(4)]


@pytest.mark.parametrize("dtype", [lw.i8, lw.e4m3, lw.tf32])
def test_ldmatrix_loads_8_and_32_bit_fragments(dtype):
    k, total = 128 // dtype.size, lw.i32 if dtype is lw.i8 else lw.f32

    @lw.kernel
    def product(a: dtype[16, k], b: dtype[16, k], c: total[16, 16]):
        left, right = lw.fragment("a", (16, k), dtype), lw.fragment("b", (k, 16), dtype)
        d = lw.fragment("c", (16, 16), total)
        lw.copy(left, staged(a, 128, False))
        lw.copy(right, staged(b, 128, False).T)
        lw.mma_sync(d, left, right)
        lw.copy(c, d)

    a, b, c = noise((16, k), dtype), noise((16, k), dtype, 1), np.zeros((16, 16), total.dtype)
    launch = run(product, 1, a, b, c)
    assert launch.kernel.ptx.count("ldmatrix.sync.aligned.m8n8.x4.shared.b16") == 8
    lw.assert_same_bits(c, lw.mma(a, b.T, np.zeros_like(c), arch="sm_90"))


def test_inline_ptx_takes_numbers_addresses_and_registers():
    count_down = """{
        .reg .pred more;
        mov.u32 %0, 0;
        again: add.u32 %0, %0, %1;
        sub.u32 %1, %1, 1;  // an operand is the PTX's own copy
        setp.gt.s32 more, %1, 0;
        @more bra again;
    }"""

    @lw.kernel
    def inline(x: lw.u32[32, 4], out: lw.i32[7, 32]):
        lane, held = lw.lane_id(), lw.registers(4, lw.u32)
        out[0, lane] = lw.asm(count_down, lane, returns=lw.i32) + lw.asm(count_down, 3, returns=lw.i32)
        out[1, lane] = lane + lw.asm("mov.u32 %0, %%laneid;", returns=lw.i32)
        lw.asm("ld.global.nc.v4.u32 %0, [%1];", held, x[lane])
        before = held[3]
        lw.asm("brev.b32 %0, %0;", held[3:4])
        out[2, lane], out[3, lane] = lw.asm("popc.b32 %0, %1;", before, returns=lw.i32), held[3].bitcast(lw.i32)
        low, odd = lw.asm(
            "neg.s16 %0, %2; xor.pred %1, %3, %4;", lw.i16(lane), lane % 2 == 1, False, returns=(lw.i16, lw.bool_)
        )
        out[4, lane], out[5, lane] = low, odd.astype(lw.i32)
        lw.asm("atom.global.add.u32 %0, [%1], 5;", out[6, lane:], returns=lw.u32)  # unused, and still there

    x, out, lanes = noise((32, 4), lw.u32), np.zeros((7, 32), np.int32), np.arange(32)
    run(inline, 1, x, out)
    mirrored = np.array([int(f"{word:032b}"[::-1], 2) for word in x[:, 3]], np.uint32).view(np.int32)
    expected = [
        lanes * (lanes + 1) // 2 + 6,
        2 * lanes,
        np.bitwise_count(x[:, 3]),
        mirrored,
        -lanes,
        lanes % 2,
        [5] * 32,
    ]
    assert out.tolist() == np.array(expected).tolist()


def test_a_fragment_that_was_filled_from_another_is_its_own_while_wgmma_runs():
    @lw.kernel(threads=128)
    def reused(a: lw.tf32[2, 64, 8], b: lw.tf32[8, 8], c: lw.f32[64, 8]):
        loaded, left = (lw.fragment("a", (64, 8), lw.tf32, scope="warpgroup") for _ in range(2))
        right, d = staged(b, 32, False).T, lw.fragment("c", (64, 8), lw.f32, scope="warpgroup")
        lw.copy(loaded, a[0])
        lw.copy(left, loaded)
        lw.wgmma(d, left, right, accumulate=False)
        lw.copy(loaded, a[1])
        lw.wgmma(d, loaded, right)
        lw.wgmma_wait()
        lw.copy(c, d)

    a, b, c = noise((2, 64, 8), lw.tf32), noise((8, 8), lw.tf32, 1), np.zeros((64, 8), np.float32)
    code = run(reused, 1, a, b, c).kernel.function.instructions
    first, second = (instruction.operands[1] for instruction in code if "mma_async" in instruction.modifiers)
    assert not set(first.items) & set(second.items)
    expected = lw.mma(np.hstack(a), np.vstack([b.T, b.T]), np.zeros_like(c), arch="sm_90", instruction="wgmma")
    lw.assert_same_bits(c, expected)


def test_a_smaller_box_is_taken_where_the_largest_would_be_misaligned():
    @lw.kernel
    def through(a: lw.u8[264, 16], out: lw.u8[264, 16]):
        staged, arrived = lw.shared((264, 16), lw.u8), lw.mbarrier()
        if lw.elect():
            arrived.arrive(expect=staged.nbytes)
            lw.copy(staged, a, mbarrier=arrived, variant="tma")  # 3 boxes of 88 rows, not 2 of 132
        arrived.wait(0)
        lw.copy(out, staged)

    a, out = np.random.default_rng(0).integers(0, 256, (264, 16), np.uint8), np.zeros((264, 16), np.uint8)
    launch = through.launch(1, a, out)
    lw.simulate(launch)
    assert launch.kernel.ptx.count("cp.async.bulk.tensor") == 3 and (out == a).all()
