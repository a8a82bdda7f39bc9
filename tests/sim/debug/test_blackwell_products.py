"""tcgen05.mma and the mma with a .kind, as matrices and explained. Operands are laid out here, apart from specs/."""

from fractions import Fraction

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.numerics.formats import decode
from lanewise.specs.types import TYPES
from support.snippets import snippet
from support.tcgen05 import descriptor, in_rows, product, registers, run_on, shape

CODES = {"f16": 0, "bf16": 1, "tf32": 2, "u8": 0, "s8": 1, "e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}


def elements(rng, name, *extents):
    """Random bits: finite but for a few in the last row, and of sizes near enough for every term to matter."""
    element = TYPES[name]
    if element.kind == "float" and element.bits > 8:
        values = rng.standard_normal(extents) * 2.0 ** rng.integers(-6, 3, extents)
        return values.astype(element.dtype).view(element.raw)
    bits = rng.integers(0, 1 << element.bits, extents).astype(element.raw)
    if name == "ue8m0":
        bits[:-1] = 115 + bits[:-1] % 24
    elif element.kind == "float":
        bits[:-1][~np.isfinite(decode(bits[:-1], element))] = 1
    return bits


def numbers(bits, name):
    return decode(bits, TYPES[name]) if TYPES[name].kind == "float" else bits.view(TYPES[name].dtype)


def in_bytes(bits, name, is_padded):
    if (width := TYPES[name].bits) >= 8:
        return bits
    runs = np.packbits(np.unpackbits(bits[..., None], -1, width, "little").reshape(-1, 16 * width), -1, "little")
    return np.pad(runs, [(0, 0), (0, (16 - 2 * width) * is_padded)], constant_values=255).reshape(len(bits), -1)


def check_matrices(debugger, **expected):
    for operand, (bits, name) in expected.items():
        found = debugger.matrix(operand)
        assert type(found) is np.ndarray and debugger.origins.lanes(operand).shape == found.shape
        np.testing.assert_array_equal(found.astype(float), numbers(bits, name))


def check_explained(debugger, rng, d):
    """`d` is what the simulator gave."""
    assert debugger.matrix("d").tobytes() == d.tobytes()
    k = len(debugger.matrix("b"))
    for row, column in [(-1, 0), (0, 1), *rng.integers(0, d.shape, (2, 2))]:
        found = debugger.explain(row, column)
        assert found.result.tobytes() == d[row, column].tobytes()
        np.testing.assert_equal(found.steps[-1].result, found.result.item())
        assert str(found).count("\nstep ") == len(found.steps)
        if found.exact is None:
            continue
        terms = [term for step in found.steps for term in step.terms]
        products = [term for term in terms if term.a is not None]
        assert [term.k for term in products] == list(range(k))
        assert all(term.value == term.a * term.b * (1 if term.scale is None else term.scale) for term in products)
        if (last := found.steps[-1]).unit is not None:
            unit = Fraction(2) ** last.unit
            assert all(term.kept == int(Fraction(term.value) / unit) * unit for term in last.terms)
            assert abs(Fraction(last.total) - found.exact) <= len(terms) * unit or found.notes[0].startswith("tf32")


def at_mma(launch, arch="sm_100", **options):
    debugger = lw.debug(launch, arch, **options)
    debugger.run_to(opcode="tcgen05.mma" if arch == "sm_100" else "mma")
    return debugger


@pytest.mark.parametrize(
    ("types", "ctas", "m", "a_in_cells", "flags", "operands"),
    [
        ("f16 f16 f16 f32", 1, 128, False, 1 << 13, "{3, 0, 0, 0x80000000}, %p2, 3"),
        ("f16 f16 f16 f16", 2, 128, True, 0, "{1, 0, 0, 0, 0, 0xffff0000, 0, 0}, %p2, 15"),
        ("f16 bf16 bf16 f32", 2, 256, False, 3 << 13, "%p1"),
        ("tf32 tf32 tf32 f32", 1, 64, True, 0, "%p2"),
        ("i8 u8 s8 s32", 2, 128, False, 1 << 3, "%p2"),
        ("f8f6f4 e2m3 e2m1 f32", 1, 64, False, 1 << 14, "%p2"),
        ("f8f6f4 e4m3 e5m2 f16", 2, 256, True, 0, "%p2"),
        ("mxf8f6f4.block_scale e3m2 e4m3 f32 ue8m0 1", 2, 128, False, 1 << 13, "%p2"),
        ("mxf4.block_scale e2m1 e2m1 f32 ue8m0 2", 2, 256, False, 0, "%p2"),
        ("mxf4nvf4.block_scale.scale_vec::4X e2m1 e2m1 f32 ue4m3 4", 1, 128, True, 0, "%p2"),
    ],
)
def test_every_kind_of_tcgen05_mma(types, ctas, m, a_in_cells, flags, operands):
    kind, left, right, total, *scaled = types.split()
    rng, n, is_packed, scales, expected = (
        np.random.default_rng(0),
        80 if scaled else 32,
        kind.startswith("mxf4"),
        None,
        {},
    )
    k = 64 if is_packed else 256 // max(TYPES[left].bits, 8)
    a, b, c = elements(rng, left, m, k), elements(rng, right, n, k), elements(rng, total, m, n)
    codes = [1, 1] if is_packed else [CODES[left], CODES[right]]
    codes.append(0 if scaled else ["f16", "f32", "s32"].index(total))
    if scaled:
        scale, first = scaled[0], 4 - int(scaled[1])
        scales, flags = (
            [elements(rng, scale, rows, 4) for rows in (m, n)],
            flags | first << 29 | (scale == "ue8m0") << 23,
        )
        expected = {"scale_a": (scales[0][:, first:], scale), "scale_b": (scales[1][:, : 4 - first].T, scale)}
    given = in_bytes(a, left, not is_packed), in_bytes(b, right, not is_packed)
    launch, d = product(kind, *given, c, codes, ctas, a_in_cells, scales, flags, operands)
    with at_mma(launch) as debugger:
        lw.simulate(launch, "sm_100")
        check_matrices(debugger, a=(a, left), b=(b.T, right), c=(c * (operands != "%p1"), total), **expected)
        check_explained(debugger, rng, d().astype(TYPES[total].raw))


def test_a_pair_s_operands_have_origins_and_only_its_issuer_sees_them():
    ones = np.ones((128, 16), np.float16)
    launch, _ = product("f16", ones, ones[:16], np.zeros((128, 16), np.uint32), (0, 0, 1), ctas=2)
    with at_mma(launch) as debugger:
        origins = debugger.origins
        assert origins.matrix("a")[65, 8] == "arg0[1, 144]|arg0[1, 145]"
        assert origins.matrix("b")[0, 9] == "arg0[1, 4112]|arg0[1, 4113]"
        assert origins.matrix("c")[65, 9] == "arg1[1, 65, 1]" and (origins.lanes("a") == -1).all()
        assert "arg0[1, 144]" in str(lw.show(debugger))
        assert debugger.explain(0, 0).elsewhere["sm_90", "wgmma"] == 16
        with pytest.raises(lw.LanewiseError, match=r"only an instruction with \.block_scale has scales"):
            debugger.matrix("scale_a")
        debugger.follow(0, cta=1)
        with pytest.raises(lw.LanewiseError, match="not at a tensor-core instruction"):
            debugger.matrix("a")


def test_a_transposed_operand_and_cells_that_were_never_written():
    a, b = (np.random.default_rng(1).standard_normal((rows, 16)).astype(np.float16) for rows in (128, 8))
    shared = np.zeros((1, 4608), np.uint8)
    shared[0, :4096] = a.reshape(16, 8, 2, 8).transpose(0, 2, 3, 1).ravel().view(np.uint8)
    shared[0, 4096:4352] = in_rows(b)
    text = descriptor("%d0", 0, 128, 256) + descriptor("%d1", 4096, 128, 256)
    text += f"tcgen05.mma.cta_group::1.kind::f16 [%r50], %d0, %d1, {shape(128, 8, flags=1 << 15)}, %p2;"
    launch, _ = run_on(text, shared, np.zeros((1, 128, 32), np.uint32))
    ptx = launch.kernel.ptx.replace("tcgen05.st.", "@%p8 tcgen05.st.")
    with at_mma(lw.Launch(lw.load_ptx(ptx), 1, 128, launch.args)) as debugger:
        assert (debugger.matrix("a") == a).all()
        assert debugger.matrix("d").mask.all(1).tolist() == [False] * 32 + [True] * 96
        assert "some of C here was never written" in str(debugger.explain(32, 0))


def test_scales_that_are_not_in_every_quarter_are_masked_and_explained():
    one, scales = np.full((128, 32), 0x38, np.uint8), [np.full((rows, 4), 127, np.uint8) for rows in (128, 8)]
    c = np.zeros((128, 8), np.uint32)
    launch, _ = product("mxf8f6f4.block_scale", one, one[:8], c, (0, 0, 0), scales=scales, flags=1 << 23)
    launch.buffers["arg1"][0, 64 + 5, 24] = 128  # column 5's, in the third quarter
    with at_mma(launch) as debugger:
        assert np.flatnonzero(debugger.matrix("scale_b").mask).tolist() == [5]
        assert [debugger.explain(row, 5).result for row in (63, 64, 96)] == [32, 64, 32]
        assert "B's scales in tensor memory differ; this element uses copy 2" in str(debugger.explain(64, 5))
        assert list(debugger.explain(0, 0).elsewhere) == [("sm_120", "mma")]


@pytest.mark.parametrize(
    ("types", "selectors"),
    [
        ("f8f6f4 e2m1 e3m2 f32", ()),
        ("f8f6f4 e4m3 e5m2 f16", ()),
        ("mxf8f6f4.block_scale e2m3 e2m1 f32 ue8m0 1", (3, 1, 1, 2)),
        ("mxf4.block_scale e2m1 e2m1 f32 ue8m0 2", (2, 0, 0, 3)),
        ("mxf4nvf4.block_scale.scale_vec::4X e2m1 e2m1 f32 ue4m3 4", (0, 1, 0, 1)),
    ],
)
def test_every_kind_of_mma(types, selectors):
    kind, left, right, total, *scaled = types.split()
    rng, k, count = np.random.default_rng(2), 64 if kind.startswith("mxf4") else 32, TYPES[total].size
    a, b, c = elements(rng, left, 16, k), elements(rng, right, 8, k), elements(rng, total, 16, 8)
    row, quad, words = *np.divmod(np.arange(32), 4), []
    for bits, name in ((a, left), (b, right)):
        held = in_bytes(bits, name, False) if k == 64 else bits << 2 * (name == "e2m1")
        words += [held.view(np.uint32)[row + down, half + quad] for half in (0, 4) for down in range(0, len(bits), 8)]
    words += list(c.reshape(2, 32, 2).swapaxes(0, 1).reshape(32, 4).view(np.uint32).T)
    spelling = f"mma.sync.aligned.m16n8k{k}.row.col.kind::{kind}.{total}.{left}.{right}.{total}"
    operands, expected = f"{registers(count, 20)}, {registers(4)}, {registers(2, 4)}, {registers(count, 6)}", {}
    if scaled:
        scale, blocks, (byte_a, thread_a, byte_b, thread_b) = scaled[0], int(scaled[1]), selectors
        u, v, lanes = elements(rng, scale, 32, 4), elements(rng, scale, 32, 4), np.arange(16) % 8 * 4
        of_a, of_b = lanes + np.arange(16) // 8 + 2 * thread_a, lanes[:8] + thread_b
        expected = {
            "scale_a": (u[of_a, byte_a:][:, :blocks], scale),
            "scale_b": (v[of_b, byte_b:][:, :blocks].T, scale),
        }
        words += [u.view(np.uint32)[:, 0], v.view(np.uint32)[:, 0]]
        spelling += f".{scale}"
        operands += f", %r10, {{{byte_a}, {thread_a}}}, %r11, {{{byte_b}, {thread_b}}}"
    body = "".join(f"ld.global.b32 %r{i}, [%w0+{128 * i}];" for i in range(len(words))) + f"{spelling} {operands};"
    body += "".join(f"st.global.b32 [%w1+{128 * i}], %r{20 + i};" for i in range(count))
    out = np.zeros((count, 32), np.uint32)
    launch = snippet(body, np.stack(words), out, target="sm_120a")
    with at_mma(launch, "sm_120") as debugger:
        lw.simulate(launch, "sm_120")
        check_matrices(debugger, a=(a, left), b=(b.T, right), c=(c, total), **expected)
        check_explained(debugger, rng, out.T.copy().view(c.dtype).reshape(32, 2, 2).swapaxes(0, 1).reshape(16, 8))
        explanation = debugger.explain(0, 0)
        assert explanation.elsewhere["sm_100", "tcgen05.mma"].tobytes() == explanation.result.tobytes()
        assert debugger.origins.matrix("a")[9, 0] == "arg0[1, 4].b0"
        if scaled:
            assert debugger.origins.matrix("scale_b")[0, 1] == f"arg0[11, {of_b[1]}].b{byte_b}"
            assert debugger.origins.lanes("scale_a")[:, 0].tolist() == of_a.tolist()
