"""What sm_100 and sm_120 add, outside tensor memory. No such card was run: the oracles are the ISA's text, ml_dtypes,
and the layouts of CuTe's traits, restated here as formulas."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.numerics.formats import decode
from lanewise.specs.types import TYPES
from support.snippets import line_of, snippet

RNG = np.random.default_rng
LANE = np.arange(32)
ROW, QUAD = LANE // 4, LANE % 4
SHARED = ".shared .align 1024 .b8 tile[2048]; .shared .align 8 .b64 bar;"


def launch_of(body, *args, arch="sm_120", **options):
    return snippet(body, *args, target=f"{arch}a", version="8.8", module=SHARED, **options)


def run(body, *args, arch="sm_120", **options):
    launch = launch_of(body, *args, arch=arch, **options)
    assert not (found := lw.check(launch, arch).findings), found
    lw.simulate(launch, arch)


def registers(count, first=0):
    return "{" + ", ".join(f"%r{first + i}" for i in range(count)) + "}"


def on_words(body, given, results=1, **options):
    """Row i of `given` is in %r(10 + i), and the results are %r0 on."""
    given = np.stack([np.asarray(row).view(np.uint32) for row in given])
    lanes = given.shape[1]
    out = np.zeros((results, lanes), np.uint32)
    loads = "".join(f"ld.global.b32 %r{10 + i}, [%w0+{4 * lanes * i}];" for i in range(len(given)))
    stores = "".join(f"st.global.b32 [%w1+{4 * lanes * i}], %r{i};" for i in range(results))
    run(f"{loads}\n{body}\n{stores}", given, out, block=lanes, **options)
    return out


def floats(seed, *shape):
    return RNG(seed).standard_normal(shape).astype(np.float32)


PAIRS = "mov.b64 %d1, {%r10, %r11}; mov.b64 %d2, {%r12, %r13}; mov.b64 %d3, {%r14, %r15};"


@pytest.mark.parametrize("spelling", ["add", "sub.rm", "mul.rz.ftz", "fma.rp"])
def test_packed_f32_arithmetic_is_that_of_each_half(spelling):
    count, given = 3 if "fma" in spelling else 2, floats(0, 6, 64) * np.float32(2.0) ** np.arange(-126, 2, 2)
    singles = (f"{spelling}.f32 %r{2 + i}, {registers(6, 10)[1:-1].split(', ')[i::2][:count]};" for i in (0, 1))
    body = f"{PAIRS} {spelling}.f32x2 %d0, {', '.join(['%d1', '%d2', '%d3'][:count])}; mov.b64 {{%r0, %r1}}, %d0;"
    out = on_words(body + "".join(singles).translate(dict.fromkeys(b"[]'")), given.astype(np.float32), 4)
    np.testing.assert_array_equal(out[:2], out[2:])


def test_a_packed_product_is_fused_even_with_rn_and_without_fmad():
    given = floats(1, 6, 32)
    body = f"{PAIRS} mul.rn.f32x2 %d4, %d1, %d2; sub.rn.f32x2 %d0, %d3, %d4; mov.b64 {{%r0, %r1}}, %d0;"
    found, (a, b, c) = on_words(body, given, 2).view(np.float32), given.reshape(3, 2, 32)
    np.testing.assert_array_equal(found, (c - a.astype(float) * b).astype(np.float32))
    assert (found != c - a * b).any()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_mixed_arithmetic_widens_all_but_the_last_operand(dtype):
    name, halves, c = "f16" if dtype is np.float16 else "bf16", floats(2, 32, 2).astype(dtype), floats(3, 32)
    body = f"mov.b32 {{%h0, %h1}}, %r10; sub.sat.f32.{name} %r0, %h0, %r11; fma.rn.f32.{name} %r1, %h0, %h1, %r11;"
    found, (a, b) = on_words(body, [halves.view(np.uint32).ravel(), c], 2).view(np.float32), halves.astype(float).T
    np.testing.assert_array_equal(found, np.float32([np.clip(a - c, 0, 1), a * b + c]))


def test_extremes_of_three_and_of_a_warp_pass_over_nans_unless_told():
    given = floats(4, 3, 32)
    given[0, :3], given[:, 3] = np.nan, np.nan
    body = """max.f32 %r0, %r10, %r11, %r12; min.NaN.abs.f32 %r1, %r10, %r11, %r12;
        setp.lt.u32 %p0, %t, 16; selp.b32 %r9, 0xffff, 0xffff0000, %p0;
        redux.sync.min.f32 %r2, %r10, %r9; redux.sync.max.abs.NaN.f32 %r3, %r10, %r9;"""
    halves = given[0].reshape(2, 16)
    across = [np.fmin.reduce(halves, 1).repeat(16), np.abs(halves).max(1).repeat(16)]
    found = on_words(body, given, 4, arch="sm_100").view(np.float32)
    np.testing.assert_array_equal(found, [np.fmax.reduce(given), np.abs(given).min(0), *across])


@pytest.mark.parametrize(
    ("name", "dtype"), [("e2m1", "float4_e2m1fn"), ("e2m3", "float6_e2m3fn"), ("e3m2", "float6_e3m2fn")]
)
def test_narrow_conversions_round_to_even_saturate_and_come_back(name, dtype):
    dtype, bits = getattr(ml_dtypes, dtype), TYPES[name].bits
    sizes = np.arange(1 << bits - 1, dtype=np.uint8).view(dtype).astype(np.float32)
    ties = (sizes[1:] + sizes[:-1]) / 2
    a = np.resize(np.float32([np.nan, np.inf, 0, *ties, *np.nextafter(ties, 0), *np.nextafter(ties, 99)]), 128)
    held, width = ("t", 8) if bits == 4 else ("%h0", 16)
    body = f"""{{ .reg .b8 t; cvt.rn.satfinite.{name}x2.f32 {held}, %r10, %r11; cvt.u32.u{width} %r0, {held};
        cvt.rn.f16x2.{name}x2 %r1, {held}; cvt.rn.relu.f16x2.{name}x2 %r2, {held}; }}"""
    codes, back, positive = on_words(body, [a, -a], 3)
    low, high = (np.where(np.isnan(x), sizes[-1], x).clip(-sizes[-1], sizes[-1]).astype(dtype) for x in (-a, a))
    np.testing.assert_array_equal(codes, high.view(np.uint8).astype(int) << width // 2 | low.view(np.uint8))
    expected = np.stack([low, high], 1).astype(np.float16)
    assert back.tobytes() == expected.tobytes()
    assert positive.tobytes() == np.where(expected > 0, expected, 0).tobytes()


def test_scales_round_toward_zero_or_up_and_drop_the_sign():
    x = np.resize(np.float32([0, 2**-127, 1.5 * 2**-127, 1, -1.5, 3e38, np.inf, np.nan]), 32)
    body = """cvt.rz.ue8m0x2.f32 %h0, %r10, %r10; cvt.rp.satfinite.ue8m0x2.f32 %h1, %r10, 0f00000000;
        cvt.rp.ue8m0x2.bf16x2 %h2, %r10; mov.b32 %r0, {%h0, %h1}; mov.b32 %r1, {%h2, %h2};
        cvt.rn.bf16x2.ue8m0x2 %r2, %h0;"""
    out = on_words(body, [x], 3)[:, :8]
    assert (out[0] & 255).tolist() == [0, 0, 0, 127, 127, 254, 255, 255]
    assert (out[0] >> 24).tolist() == [0, 0, 1, 127, 128, 254, 254, 255]
    assert (out[1] >> 24).tolist() == [0, 0, 1, 127, 128, 255, 255, 255]
    assert (out[2] >> 16).tolist() == [0x40, 0x40, 0x40, 0x3F80, 0x3F80, 0x7F00, 0x7FFF, 0x7FFF]


def test_stochastic_rounding_adds_the_random_bits_to_those_dropped():
    a, b = floats(5, 2, 64) + np.float32(8)
    random = RNG(6).integers(0, 1 << 32, 64, np.uint32) & 0x1FFF1FFF
    body = "cvt.rs.bf16x2.f32 %r0, %r10, %r11, %r12; cvt.rs.f16x2.f32 %r1, %r10, %r11, %r12;"
    launch = launch_of(body, arch="sm_100")
    brains, halves = on_words(body, [a, -b, random], 2, arch="sm_100")
    sums = np.stack([(-b).view(np.uint32) + (random & 0xFFFF), a.view(np.uint32) + (random >> 16)], 1)
    assert brains.tobytes() == (sums >> 16).astype(np.uint16).tobytes()
    assert halves.tobytes() == (sums >> 13 << 13).view(np.float32).astype(np.float16).tobytes()
    assert any("cvt.rs" in rule for rule in lw.simulate(launch, "sm_100").inferred)


def test_tf32_can_saturate():
    out = on_words("cvt.rn.satfinite.tf32.f32 %r0, %r10;", [np.resize(np.float32([-np.inf, 3.4028e38]), 32)])
    assert out[0, :2].tolist() == [0xFF7FE000, 0x7F7FE000]


def fragment_words(lines, per_word):
    """The registers of rows of A, or of columns of B, whose elements are integers."""
    words = (lines.reshape(len(lines), 2, 4, per_word) << np.arange(0, 32, 32 // per_word)).sum(-1).astype(np.uint32)
    return [words[ROW + down, half, QUAD] for half in (0, 1) for down in range(0, len(lines), 8)]


@pytest.mark.parametrize(
    ("kind", "a", "b", "scale", "blocks", "selectors"),
    [
        ("f8f6f4", "e2m1", "e3m2", None, 0, ()),
        ("mxf8f6f4.block_scale", "e2m3", "e2m1", "ue8m0", 1, (3, 1, 1, 2)),
        ("mxf4.block_scale", "e2m1", "e2m1", "ue8m0", 2, (2, 0, 0, 3)),
        ("mxf4nvf4.block_scale.scale_vec::4X", "e2m1", "e2m1", "ue4m3", 4, (0, 1, 0, 1)),
    ],
)
def test_narrow_mma_finds_its_elements_and_scales(kind, a, b, scale, blocks, selectors):
    rng, k = RNG(7), 64 if blocks > 1 else 32
    codes = [rng.integers(0, 1 << TYPES[name].bits, (rows, k)) for name, rows in ((a, 16), (b, 8))]
    x, y = (decode(bits, TYPES[name]) for bits, name in zip(codes, (a, b), strict=True))
    held = [bits << 2 * (name == "e2m1" and k == 32) for bits, name in zip(codes, (a, b), strict=True)]
    given, tail = [*fragment_words(held[0], k // 8), *fragment_words(held[1], k // 8)], ""
    if scale:
        scales = (rng.integers(0, 3, (2, 32, 4)) * (4 if blocks == 4 else 1) + (56 if blocks == 4 else 126)).astype(
            "u1"
        )
        byte_a, thread_a, byte_b, thread_b = selectors
        rows = np.arange(16)
        u = scales[0, rows % 8 * 4 + rows // 8 + 2 * thread_a, byte_a : byte_a + blocks]
        v = scales[1, 4 * np.arange(8) + thread_b, byte_b : byte_b + blocks]
        x, y = (z * decode(s, TYPES[scale]).repeat(k // blocks, 1) for z, s in ((x, u), (y, v)))
        given += list(scales.view(np.uint32)[..., 0])
        tail = f", %r16, {{{byte_a}, {thread_a}}}, %r17, {{{byte_b}, {thread_b}}}"
    spelling = f"mma.sync.aligned.m16n8k{k}.row.col.kind::{kind}.f32.{a}.{b}.f32" + f".{scale}" * bool(scale)
    operands = f"{registers(4)}, {registers(4, 10)}, {registers(2, 14)}, {{%r9, %r9, %r9, %r9}}{tail}"
    found = on_words(f"mov.f32 %r9, 1.0; {spelling} {operands};", given, 4).view(np.float32)
    expected = [(x @ y.T + 1)[ROW + down, 2 * QUAD + across] for down, across in itertools.product((0, 8), (0, 1))]
    np.testing.assert_array_equal(found, expected)


def test_a_scale_selector_out_of_range_is_a_fault():
    spelling = "mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0"
    operands = f"{registers(4)}, {registers(4)}, {registers(2)}, {registers(4)}, %t, {{1, 0}}, %t, {{0, 0}}"
    with pytest.raises(lw.LanewiseError, match="byte selector of A's scales must be 0 or 2"):
        lw.simulate(launch_of(f"{spelling} {operands};"), "sm_120")


ROW_ADDRESS = "mov.u32 %r9, tile; mad.lo.u32 %r9, %t, 16, %r9;"
FILL = f"{ROW_ADDRESS} st.shared.v4.b32 [%r9], {registers(4, 10)}; bar.sync 0;"
BYTES = RNG(8).integers(0, 256, (32, 16), np.uint8)
BYTE = np.arange(4)


@pytest.mark.parametrize(("format", "bits"), [("b8", 8), ("b8x16.b6x16_p32", 6), ("b8x16.b4x16_p64", 4)])
def test_ldmatrix_of_bytes_unpacks_and_deals_out_rows(format, bits):
    numbers = [int.from_bytes(row.tobytes(), "little") for row in BYTES]
    rows = np.array([[number >> bits * i & (1 << bits) - 1 for i in range(16)] for number in numbers], np.uint8)
    columns = 4 * QUAD[:, None] + BYTE
    wanted = {"m16n16.x2.trans": [rows[columns + 16 * (i // 2), ROW[:, None] + 8 * (i % 2)] for i in range(4)]}
    wanted |= {"m8n16.x4": [rows[ROW[:, None] + 8 * i, columns] for i in range(4)]} if bits < 8 else {}
    for shape, expected in wanted.items():
        body = f"{FILL} ldmatrix.sync.aligned.{shape}.shared.{format} {registers(4)}, [%r9];"
        assert on_words(body, BYTES.view(np.uint32).T, 4).tobytes() == np.array(expected).tobytes()


def test_stmatrix_of_bytes_transposes():
    body = f"""{ROW_ADDRESS} stmatrix.sync.aligned.m16n8.x4.trans.shared.b8 [%r9], {registers(4, 10)};
        bar.sync 0; ld.shared.v4.b32 {registers(4)}, [%r9];"""
    rows = on_words(body, BYTES.view(np.uint32).T, 4).T.copy().view(np.uint8)
    held = [rows[8 * i + 2 * QUAD[:, None] + BYTE % 2, ROW[:, None] + BYTE // 2 * 8] for i in range(4)]
    np.testing.assert_array_equal(np.concatenate(held, 1), BYTES)


def test_an_access_of_32_bytes_needs_that_alignment_and_global_memory():
    source, out = np.arange(256, dtype=np.uint32), np.zeros(256, np.uint32)
    body = f"""mad.wide.u32 %d0, %t, 32, %a0; ld.global.nc.L2::evict_last.v8.b32 {registers(8)}, [%d0];
        mov.b64 %d1, {{%r6, %r7}}; mov.b64 %d2, {{%r4, %r5}}; mov.b64 %d3, {{%r2, %r3}}; mov.b64 %d4, {{%r0, %r1}};
        mad.wide.u32 %d0, %t, 32, %a1; st.v4.b64 [%d0], {{%d1, %d2, %d3, %d4}};"""
    run(body, source, out)
    np.testing.assert_array_equal(out, source.reshape(32, 4, 2)[:, ::-1].ravel())
    for address, words in (("add.u64 %d0, %a0, 16;", "32"), ("cvta.shared.u64 %d0, tile;", "in global memory")):
        with pytest.raises(lw.LanewiseError, match=words):
            lw.simulate(launch_of(f"{address} ld.v8.b32 {registers(8)}, [%d0];", source), "sm_120")


@pytest.mark.parametrize("barrier", ["bar.sync 0;", ""])
def test_st_bulk_writes_zeros_that_others_must_wait_for(barrier):
    body = f"""{FILL} setp.eq.u32 %p0, %t, 0; @%p0 st.bulk.weak.shared::cta [tile+16], 40, 0; {barrier}
        ld.shared.v4.b32 {registers(4)}, [%r9];"""
    if barrier:
        found = on_words(body, np.ones((4, 32), np.uint32), 4).T.ravel()
        assert np.flatnonzero(found == 0).tolist() == list(range(4, 14))
    else:
        start = "".join(f"mov.u32 %r{i}, 1;" for i in range(10, 14))
        launch = launch_of(f"{start} {body} st.global.b32 [%w0], %r0;", np.zeros(32, np.uint32))
        assert [found.kind for found in lw.check(launch, "sm_120").findings] == ["race"]


def tensor_load(size, copy, edits="", place="%a0"):
    """Thread 0 copies, and each of 128 threads then stores 16 bytes of the tile."""
    return f"""setp.eq.u32 %p0, %t, 0; {ROW_ADDRESS} st.shared.v2.b64 [%r9], {{0, 0}};
        @%p0 mbarrier.init.shared.b64 [bar], 1; fence.proxy.async; {edits} bar.sync 0;
        @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [bar], {size};
        @%p0 cp.async.bulk.tensor.2d.shared::cta.global{copy[0]}.mbarrier::complete_tx::bytes
            [tile], [{place}, {copy[1]}], [bar];
        wait: mbarrier.try_wait.parity.shared.b64 %p1, [bar], 0; @!%p1 bra wait;
        ld.shared.v4.b32 {registers(4)}, [%r9]; mad.wide.u32 %d0, %t, 16, %a1; st.v4.b32 [%d0], {registers(4)};"""


TENSOR = RNG(9).integers(1, 256, (16, 256), np.uint8)


def test_gather4_and_scatter4_move_any_four_rows():
    out, scattered = np.zeros((64, 32), np.uint8), np.zeros((8, 32), np.uint8)
    body = tensor_load(128, (".tile::gather4", "{16, 9, 2, 99, 2}"))
    body += """@%p0 cp.async.bulk.tensor.2d.global.shared::cta.tile::scatter4.bulk_group [%a2, {0, 5, 0, 3, 8}], [tile];
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    run(body, lw.TensorMap(TENSOR, (1, 32)), out, lw.TensorMap(scattered, (1, 32)), block=128, arch="sm_100")
    np.testing.assert_array_equal(out[:5], TENSOR[[9, 2, 0, 2, 0], 16:48] * np.uint8([[1], [1], [0], [1], [0]]))
    np.testing.assert_array_equal(scattered[[5, 0]], out[:2])
    assert np.count_nonzero(scattered.any(1)) == 2


def edited_load(out, size, corner, **fields):
    """Through a copy of a map of 16 swizzled rows of 128 bytes, with other values in some fields."""
    edits = "setp.lt.u32 %p2, %t, 32; mad.wide.u32 %d1, %t, 4, %a0; @%p2 ld.b32 %r8, [%d1]; @%p2 st.b32 [%w2], %r8;"
    edits += "bar.sync 0;"
    for field, value in fields.items():
        edits += f"@%p0 tensormap.replace.tile.{field}.global.b1024.b32 [%a2], {'0, ' * ('dim' in field)}{value};"
    edits += (
        "fence.proxy.tensormap::generic.release.gpu; bar.sync 0; fence.proxy.tensormap::generic.acquire.gpu [%a2], 128;"
    )
    body = tensor_load(size, ("", corner), edits, "%a2")
    return launch_of(body, lw.TensorMap(TENSOR, (16, 128), 128), out, np.zeros(32, np.uint32), block=128)


@pytest.mark.parametrize(
    ("size", "corner", "fields", "atom", "expected"),
    [
        (2048, "{0, 0}", {"swizzle_atomicity": 1}, 32, TENSOR[:, :128]),
        (2048, "{0, 0}", {"swizzle_atomicity": 3}, 64, TENSOR[:, :128]),
        (2048, "{64, 0}", {"elemtype": 13, "global_dim": 512, "box_dim": 256}, 16, TENSOR[:, 32:160]),
        (1024, "{128, 0}", {"elemtype": 14}, 16, np.pad(TENSOR[:, 64:128].reshape(-1, 8), ((0, 0), (0, 8)))),
    ],
)
def test_a_tensor_map_can_have_wider_atoms_and_narrower_elements(size, corner, fields, atom, expected):
    out, rows, atoms = np.zeros((16, 128), np.uint8), np.arange(16)[:, None], 128 // atom
    launch = edited_load(out, size, corner, **fields)
    assert lw.check(launch, "sm_120").clean
    lw.simulate(launch, "sm_120")
    np.testing.assert_array_equal(
        out.reshape(16, atoms, -1)[rows, np.arange(atoms) ^ rows % atoms].ravel(), expected.ravel()
    )


@pytest.mark.parametrize(
    ("fields", "words"), [({"elemtype": 15}, "6-bit"), ({"swizzle_atomicity": 2}, "flips 8 bytes")]
)
def test_a_tensor_map_that_is_not_modelled_is_refused_by_line(fields, words):
    launch = edited_load(np.zeros((16, 128), np.uint8), 2048, "{0, 0}", **fields)
    with pytest.raises(lw.LanewiseError, match=f"(?s){words}.*not modelled.*line {line_of(launch, 'bulk.tensor')}"):
        lw.simulate(launch, "sm_120")


@pytest.mark.parametrize(
    ("line", "arch", "words"),
    [
        ("add.f32x2 %d0, %d1, %d2;", "sm_90", "requires sm_100"),
        ("redux.sync.max.f32 %r0, %t, -1;", "sm_120", "requires sm_100f"),
        ("cvt.rs.f16x2.f32 %r0, %t, %t, %t;", "sm_120", "requires sm_100a"),
        ("cvt.rn.f16x2.e2m3x2 %r0, %h0;", "sm_89", "requires sm_100f or sm_120f"),
        ("wgmma.fence.sync.aligned;", "sm_120", "requires sm_90a"),
        (f"cvt.rs.satfinite.e4m3x4.f32 %r0, {registers(4)}, %t;", "sm_100", "only a figure says"),
    ],
)
def test_what_a_card_lacks_or_no_source_settles_is_refused(line, arch, words):
    with pytest.raises(lw.LanewiseError, match=words):
        lw.simulate(snippet(line), arch)
