"""tcgen05 on a simulated sm_100. Layouts are restated as index formulas, and products are of small integers."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.numerics.formats import decode
from lanewise.specs import tensor_memory as spec
from lanewise.specs.errors import RunError, UnsupportedError
from lanewise.specs.types import TYPES
from support.snippets import line_of, snippet
from support.tcgen05 import ARCH, allocate, descriptor, free, in_rows, product, registers, run_on, shape
from support.twins import SHARED, SIGNAL, wait

RNG = np.random.default_rng(0)
T, R = np.ogrid[:32, :4]
# For .shape.number with four registers: the lane and the column that each register of each thread has.
MOVES = {
    "32x32b.x4": (T + 0 * R, R + 0 * T),
    "16x64b.x4": (T % 2 * 8 + T // 4 + 0 * R, T // 2 % 2 + 2 * R),
    "16x128b.x2": (T // 4 + R % 2 * 8, T % 4 + R // 2 * 4),
    "16x256b.x1": (T // 4 + R // 2 * 8, T % 4 * 2 + R % 2),
    "16x32bx2.x4": (T % 16 + 0 * R, R + 0 * T),
}
CODES = {"f16": 0, "bf16": 1, "tf32": 2, "u8": 0, "s8": 1, "e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}


def words(*shape):
    return RNG.integers(0, 1 << 32, shape, np.uint32)


def small(name, rows, k=None):
    """Values that are small multiples of a half, and their bits."""
    element = TYPES[name]
    k = k or 256 // max(element.bits, 8)
    if element.kind != "float":
        values = RNG.integers(-128, 128, (rows, k)).astype(np.int8).view(element.dtype)
        return values.astype(float), values.view(np.uint8)
    if element.bits > 8:
        values = RNG.integers(-4, 5, (rows, k)).astype(element.dtype)
        return values.astype(float), values.view(element.raw)
    table = decode(np.arange(1 << element.bits, dtype=np.uint8), element)
    with np.errstate(invalid="ignore"):
        bits = RNG.choice(np.flatnonzero((abs(table) <= 6) & (table % 0.5 == 0)), (rows, k)).astype(np.uint8)
    return table[bits], bits


def packed(bits, width, padded):
    """Elements end to end, and with `padded` 16 of them in every 16 bytes."""
    if width >= 8:
        return bits
    runs = np.unpackbits(bits[..., None], -1, width, "little").reshape(len(bits), -1, 16 * width)
    runs = np.packbits(runs, -1, "little")
    return np.pad(runs, [(0, 0), (0, 0), (0, (16 - 2 * width) * padded)], constant_values=255).reshape(len(bits), -1)


def sums(m, n, name="f32"):
    values = RNG.integers(-9, 10, (m, n)).astype(TYPES[name].dtype)
    return values.astype(float), values.view(TYPES[name].raw)


def result(launch, d, name="f32"):
    lw.simulate(launch, "sm_100")
    return d().astype(TYPES[name].raw).view(TYPES[name].dtype)


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize("form", MOVES)
def test_loads_and_stores_put_each_register_in_its_cell(form, halves):
    first, split = 16 * form.startswith("16"), ", 9" * ("bx2" in form)
    given, loaded, cells = words(128, 4), np.zeros((128, 4), np.uint32), np.zeros((128, 32), np.uint32)
    at, four = f"[%r51+{(first << 16) + 3}]{split}", registers(4)
    body = f"""{SHARED}{allocate()} mad.wide.u32 %d0, %t, 16, %a0; ld.global.v4.u32 {four}, [%d0];
tcgen05.st.sync.aligned.{form}{".unpack::16b" * halves}.b32 {at}, {four}; tcgen05.wait::st.sync.aligned;
tcgen05.ld.sync.aligned.{form}{".pack::16b" * halves}.b32 {registers(4, 4)}, {at};
mad.wide.u32 %d0, %t, 16, %a1; st.global.v4.u32 [%d0], {registers(4, 4)};
tcgen05.ld.sync.aligned.32x32b.x32.b32 {registers(32)}, [%r51]; mad.wide.u32 %d0, %t, 128, %a2;
{"".join(f"st.global.v4.u32 [%d0+{4 * i}], {registers(4, i)};" for i in range(0, 32, 4))}{free()}"""
    lw.simulate(snippet(body, given, loaded, cells, **ARCH), "sm_100")
    expected, (lanes, columns) = np.zeros((4, 32, 32), np.uint32), MOVES[form]
    columns = 3 + columns * (1 + halves) + T // 16 * 9 * bool(split)
    for half, part in enumerate((given & 0xFFFF, given >> 16) if halves else (given,)):
        expected[:, first + lanes, columns + half] = part.reshape(4, 32, 4)
    assert np.array_equal(cells, expected.reshape(128, 32)) and np.array_equal(loaded, given)


@pytest.mark.parametrize(
    ("form", "source"),
    [
        ("128x256b", np.arange(128)),
        ("128x128b", np.arange(128)),
        ("64x128b.warpx2::02_13", np.arange(128) % 64),
        ("64x128b.warpx2::01_23", np.arange(128) // 64 * 32 + np.arange(128) % 32),
        ("32x128b.warpx4", np.arange(128) % 32),
        ("4x256b", np.where(np.arange(128) % 32, -1, np.arange(128) // 32)),
    ],
)
def test_a_copy_gives_each_lane_its_row(form, source):
    rows, width = words(2, 128, 8), 8 if "256b" in form else 4
    text = descriptor("%d0", 0, 128, 256) + f"tcgen05.cp.cta_group::2.{form} [%r50+4], %d0;"
    launch, after = run_on(text, in_rows(rows).reshape(2, -1), np.zeros((2, 128, 32), np.uint32), ctas=2)
    lw.simulate(launch, "sm_100")
    expected = np.zeros_like(after)
    expected[:, source >= 0, 4 : 4 + width] = rows[:, source[source >= 0], :width]
    assert np.array_equal(after, expected)


def test_a_copy_unpacks_six_bits_to_a_byte():
    bits = RNG.integers(0, 64, (128, 32), np.uint8)
    text = descriptor("%d0", 0, 128, 256) + "tcgen05.cp.cta_group::1.128x256b.b8x16.b6x16_p32 [%r50], %d0;"
    launch, after = run_on(text, in_rows(packed(bits, 6, True))[None], np.zeros((1, 128, 32), np.uint32))
    assert any("tcgen05.cp" in name for name in lw.simulate(launch, "sm_100").inferred)
    assert np.array_equal(after[0].view(np.uint8)[:, :32], bits)


@pytest.mark.parametrize("a_in_cells", [False, True])
@pytest.mark.parametrize(("ctas", "m"), spec.PATHS)
def test_each_data_path(ctas, m, a_in_cells):
    (x, a), (y, b), (z, c) = small("f16", m), small("f16", 48), sums(m, 48)
    assert np.array_equal(result(*product("f16", a, b, c, (0, 0, 1), ctas, a_in_cells)), x @ y.T + z)


@pytest.mark.parametrize(
    "types",
    ["f16 f16 f16 f16", "f16 bf16 bf16 f32", "tf32 tf32 tf32 f32", "i8 u8 s8 s32", "f8f6f4 e4m3 e5m2 f32",
     "f8f6f4 e2m3 e2m1 f32", "f8f6f4 e2m1 e3m2 f16"],
)  # fmt: skip
def test_each_kind(types):
    kind, left, right, d = types.split()
    (x, a), (y, b), (z, c) = small(left, 64), small(right, 16), sums(64, 16, d)
    a, b = packed(a, TYPES[left].bits, True), packed(b, TYPES[right].bits, True)
    codes, negates = (CODES[left], CODES[right], ["f16", "f32", "s32"].index(d)), kind != "i8"
    found = result(*product(kind, a, b, c, codes, flags=negates << 14), d)
    assert np.array_equal(found, z + (-1) ** negates * x @ y.T)


@pytest.mark.parametrize(
    ("kind", "scale", "count", "ctas", "m", "a_in_cells"),
    [
        ("mxf8f6f4.block_scale", "ue8m0", 1, 1, 128, False),
        ("mxf8f6f4.block_scale.scale_vec::1X", "ue8m0", 1, 2, 128, False),
        ("mxf4.block_scale", "ue8m0", 2, 2, 256, False),
        ("mxf4nvf4.block_scale.scale_vec::4X", "ue4m3", 4, 1, 128, True),
    ],
)
def test_block_scales(kind, scale, count, ctas, m, a_in_cells):
    name, k, n, first = "e4m3" if count == 1 else "e2m1", 32 if count == 1 else 64, 80, 4 - count
    (x, a), (y, b), (z, c) = small(name, m, k), small(name, n, k), sums(m, n)
    scales = [
        RNG.choice([126, 127, 128] if scale == "ue8m0" else [48, 56, 60], (r, 4)).astype(np.uint8) for r in (m, n)
    ]
    x = x * decode(scales[0][:, first:], TYPES[scale]).repeat(k // count, 1)
    y = y * decode(scales[1][:, :count], TYPES[scale]).repeat(k // count, 1)
    a, b = (packed(bits, TYPES[name].bits, False) for bits in (a, b))
    codes, flags = (count > 1, count > 1, 0), first << 29 | (scale == "ue8m0") << 23
    assert np.array_equal(result(*product(kind, a, b, c, codes, ctas, a_in_cells, scales, flags)), x @ y.T + z)


def test_the_accumulator_can_be_dropped_halved_or_kept_in_some_lanes():
    (x, a), (y, b), (z, c) = small("f16", 128), small("f16", 8), sums(128, 8)
    assert np.array_equal(result(*product("f16", a, b, c, (0, 0, 1), operands="%p1")), x @ y.T)
    expected = x @ y.T + z / 4
    expected[[0, 2, 97]] = z[[0, 2, 97]]
    assert np.array_equal(result(*product("f16", a, b, c, (0, 0, 1), operands="{5, 0, 0, 2}, %p2, 2")), expected)


@pytest.mark.parametrize(("name", "mode"), [("f16", 2), ("e4m3", 2), ("tf32", 1)])
def test_a_transposed_and_swizzled_operand(name, mode):
    (x, a), (y, b) = small(name, 128), small(name, 8)
    k, byte = np.indices((a.shape[1], 128 * a.itemsize))
    plain = byte // 128 * len(k) * 128 + k * 128 + byte % 128
    swizzled = plain ^ (k % 4 << 5 if mode == 1 else k % 8 << 4)
    shared = np.zeros((1, 4608), np.uint8)
    shared[0, swizzled], shared[0, 4096:4352] = a.T.copy().view(np.uint8), in_rows(b)
    text = descriptor("%d0", 0, len(k) * 128, 512 * mode, mode) + descriptor("%d1", 4096, 128, 256)
    kind, fields = {"e4m3": "f8f6f4"}.get(name, name), shape(128, 8, CODES[name], CODES[name], flags=1 << 15)
    text += f"tcgen05.mma.cta_group::1.kind::{kind} [%r50], %d0, %d1, {fields}, %p1;"
    launch, after = run_on(text, shared, np.zeros((1, 128, 32), np.uint32))
    assert np.array_equal(result(launch, lambda: after[0, :, :8]), x @ y.T)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_pair_gives_the_same_when_all_is_late(seed):
    (x, a), (y, b), (z, c) = small("f16", 256), small("f16", 16), sums(256, 16)
    launch, d = product("f16", a, b, c, (0, 0, 1), ctas=2)
    lw.simulate(launch, "sm_100", schedule=seed)
    assert np.array_equal(d().view(np.float32), x @ y.T + z)


MMA = "tcgen05.mma.cta_group::1.kind::f16 [%r50], %d0, %d0, {}, %p1;"


@pytest.mark.parametrize(
    ("text", "error", "cause"),
    [
        (MMA.format(shape(256, 8)), RunError, "has M = 256, which must be 64 or 128 here"),
        (MMA.format(shape(128, 8, a=2)), RunError, "gives A the type 2, which .kind::f16 does not have"),
        (MMA.format(shape(128, 64)), RunError, "uses column 32 of tensor memory, which is not allocated"),
        ("mov.u64 %d0, 64;" + MMA.format(shape(128, 8)), RunError, "bits 46 to 48 of a matrix descriptor"),
        ("tcgen05.cp.cta_group::2.128x256b [%r50], %d0;", RunError, "needs a cluster of an even number"),
        ("tcgen05.shift.cta_group::1.down [%r50];", UnsupportedError, "which way the rows move"),
        (
            "tcgen05.mma.sp.cta_group::1.kind::f16 [%r50], %d0, %d0, [%r50], %r1, %p1;",
            UnsupportedError,
            "tcgen05.mma.sp.cta_group::1.kind::f16 is not modelled",
        ),
    ],
)
def test_what_is_wrong_or_unsettled_is_refused_by_line(text, error, cause):
    shared, cells = np.zeros((1, 4096), np.uint8), np.zeros((1, 128, 32), np.uint32)
    launch, _ = run_on(descriptor("%d0", 0, 128, 256) + text, shared, cells)
    with pytest.raises(error, match=cause) as caught:
        lw.simulate(launch, "sm_100")
    assert f"line {line_of(launch, text)}" in str(caught.value)


@pytest.mark.parametrize("arch", ["sm_90", "sm_120"])
def test_other_cards_have_no_tensor_memory(arch):
    with pytest.raises(UnsupportedError, match="requires sm_100f"):
        lw.simulate(snippet("tcgen05.wait::ld.sync.aligned;", target="sm_90"), arch)


def test_an_allocation_waits_for_another_warp_to_free_its_columns():
    alloc, out = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32", np.ones(128, np.uint32)
    body = f"""{SHARED}{allocate(512)} shr.u32 %r1, %t, 5; setp.eq.u32 %p1, %r1, 1; @!%p1 bra FREE;
{alloc} [s], 256; {alloc} [s+4], 64; ld.shared.u32 %r2, [s+4]; st.global.u32 [%w0], %r2; ret;
FREE: """
    lw.simulate(snippet(body + free(512, barrier=""), out, **ARCH), "sm_100")
    assert (out[32:64] == 256).all()
    with pytest.raises(RunError, match="waits for columns of tensor memory"):
        lw.simulate(snippet(body, out, **ARCH), "sm_100")


def test_a_tensor_copy_can_signal_the_other_cta_of_its_pair():
    source, out = words(2, 32), np.zeros((2, 32), np.uint32)
    meet = "barrier.cluster.arrive; barrier.cluster.wait;"
    body = f"""{SHARED} @%p9 mbarrier.init.shared.b64 [m], 1; {meet} setp.eq.u32 %p1, %g, 0; setp.lt.u32 %p2, %g, 32;
@%p1 mbarrier.arrive.expect_tx.shared.b64 _, [m], 256; mov.u32 %r1, m; and.b32 %r1, %r1, 0xFEFFFFFF;
@%p9 cp.async.bulk.tensor.2d.cta_group::2.shared::cluster.global.{SIGNAL} [%r60], [%a0, {{0, %s0}}], [%r1];
@!%p2 bra ON; {wait("m", 0)} ON: {meet} ld.shared.u32 %r2, [%r61]; st.global.u32 [%w1], %r2;"""
    launch = snippet(body, lw.TensorMap(source, (1, 32)), out, grid=2, cluster=2, target="sm_100a")
    assert (report := lw.check(launch, "sm_100", schedules=1)), str(report)
    lw.simulate(launch, "sm_100")
    assert np.array_equal(out, source)


def test_cancelled_clusters_are_done_once_by_those_that_took_them():
    out = np.zeros((300, 2), np.uint32)
    body = f""".extern .shared .align 16 .b8 s[]; .shared .align 8 .b64 m;
mbarrier.init.shared.b64 [m], 1; mov.u32 %r1, %s0; mov.u32 %r2, 0;
AGAIN: mad.wide.u32 %d0, %r1, 8, %a0; red.global.add.u32 [%d0], 1; st.global.u32 [%d0+4], %s0;
mbarrier.arrive.expect_tx.shared.b64 _, [m], 16;
clusterlaunchcontrol.try_cancel.async.shared::cta.{SIGNAL}.b128 [s], [m];
{wait("m", "%r2")} xor.b32 %r2, %r2, 1; ld.shared.b128 %q0, [s];
clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 %p0, %q0;
@%p0 clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 %r1, %q0; @%p0 bra AGAIN;"""
    module, _, body = body.partition(";")
    launch = snippet(body, out, grid=300, block=1, module=module + ";", shared_bytes=200_000, target="sm_100a")
    lw.simulate(launch, "sm_100")
    assert (out[:, 0] == 1).all() and len(set(out[:, 1])) <= 148
