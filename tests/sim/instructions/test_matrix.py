"""Tensor-core instructions, run as PTX. tests/recordings/matrix holds the hardware's word on their bits."""

import re

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.engine.faults import Fault
from lanewise.specs.fragments import mma_form
from lanewise.specs.types import TYPES
from support.tensor_launches import Program, on_registers, wgmma, wmma_moves


def spread(matrix, fragment):
    """A matrix as one warp's registers."""
    return np.ascontiguousarray(matrix).reshape(-1)[fragment.table].view(np.uint32).reshape(1, -1)


def multiply(a, b, c, arch, nibbles=None, selector=0, variant="sp"):
    """One f16 mma on matrices."""
    accumulator = TYPES[f"f{8 * c.itemsize}"]
    form = mma_form(f"m16n8k{len(b)}", "f16", sparse=nibbles is not None)
    tile, program = form.c(accumulator), Program("mma", target="sm_80")
    parts = zip("abc", (a, b, c), (form.a, form.b, tile), strict=True)
    operands = [program.load(name, spread(matrix, fragment)) for name, matrix, fragment in parts]
    if form.sparse:
        table = form.metadata(selector % form.selectors).table
        held = np.zeros((32, 8), np.uint32)  # invalid nibbles in the lanes that must not be read
        held[: len(table)] = np.where(table >= 0, nibbles.reshape(-1)[table], 0)
        program.load("e", (held << np.arange(0, 32, 4, dtype=np.uint32)).sum(1, dtype=np.uint32)[None])
        operands += ["%e0", str(selector)]
    spelling = f"mma{f'.{variant}' * form.sparse}.sync.aligned.{form.shape}.row.col.{accumulator}.f16.f16.{accumulator}"
    program.emit(f"{spelling} {program.declare('d', tile.registers)}, {', '.join(operands)};")
    program.store("d", tile.registers, ctas=1)
    lw.simulate(program.launch(1), arch=arch)
    d = np.empty(128, c.dtype)
    d[tile.table] = program.buffers["d"].view(c.dtype)
    return d.reshape(16, 8)


SEPARATING = {
    "fraction bits": ({0: (1, 1), 1: (2**-12, 2**-13)}, np.float32(-1), 0, 2**-25),
    "step length": ({0: (2**-12, 2**-12), 8: (2**-12, 2**-12)}, np.float32(1), 1, 1 + 2**-23),
    "overflow between steps": ({0: (256, 256), 8: (256, -256)}, np.float16(0), np.inf, 0),
    "f16 floor": ({0: (2**-12, 2**-13), 1: (2**-22, 2**-23)}, np.float16(0), 0, 2**-24),
    "unnormalised": ({0: (1.5, 1.5), 1: (-1.5, 1.5), 2: (2**-12, 2**-12)}, np.float32(0), 2**-24, 2**-24),
    "other factors": ({0: (2.25, 1), 1: (-2.25, 1), 2: (2**-12, 2**-12)}, np.float32(0), 0, 2**-24),
}


@pytest.mark.parametrize(("products", "start", "ampere", "hopper"), SEPARATING.values(), ids=SEPARATING)
def test_inputs_that_separate_ampere_from_hopper(products, start, ampere, hopper):
    a, b, c = np.zeros((16, 16), np.float16), np.zeros((16, 8), np.float16), np.zeros((16, 8), start.dtype)
    for k, factors in products.items():
        a[9, k], b[k, 5] = factors
    c[9, 5] = start
    for arch, value in (("sm_80", ampere), ("sm_90", hopper)):
        expected = np.zeros_like(c)
        expected[9, 5] = value
        assert multiply(a, b, c, arch).tobytes() == expected.tobytes()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_instruction_and_lw_mma_agree(arch):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((16, 16), (16, 8)))
    c = rng.standard_normal((16, 8), np.float32)
    assert multiply(a, b, c, arch).tobytes() == lw.mma(a, b, c, arch=arch).tobytes()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_sparse_f16_sums_are_rounded_by_the_step_and_not_by_the_addition(arch):
    i, j = np.ogrid[:16, :16]
    k, n = np.ogrid[:32, :8]
    a, b = (i + j + 1).astype(np.float16), (n - k).astype(np.float16)
    d = multiply(a, b, np.zeros((16, 8), np.float16), arch, np.full((16, 8), 8))
    assert (d == -2720 - 240 * i + 136 * n + 16 * i * n).all()


@pytest.mark.parametrize("selector", [0, 1])
def test_sparse_metadata_picks_rows_of_b_and_skipped_nans_do_not_count(selector):
    rng = np.random.default_rng(selector)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((16, 16), (32, 8)))
    c, nibbles = rng.standard_normal((16, 8), np.float32), rng.choice([1, 2, 4, 6, 8, 9], (16, 8))
    b[3::4] = np.nan
    kept = (np.stack([nibbles & 3, nibbles >> 2], -1) + 4 * np.arange(8)[:, None]).reshape(16, 16)
    expected = lw.mma(a[:, None], b[kept], c[:, None], arch="sm_90")
    assert multiply(a, b, c, "sm_90", nibbles, selector).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("nibble", "selector", "variant", "message"),
    [
        *((nibble, 0, "sp", f"nibble {nibble:#x} at bit 20(.|\n)*lane 9") for nibble in (0, 5, 10, 15)),
        (6, 1, "sp::ordered_metadata", "nibble 0x6(.|\n)*lane 11"),
        (4, 2, "sp", "selector is 2"),
    ],
)
def test_invalid_metadata_and_selectors_are_faults(nibble, selector, variant, message):
    nibbles, zeros = np.full((16, 8), 4), np.zeros((32, 16), np.float16)
    nibbles[10, 5] = nibble
    with pytest.raises(Fault, match=message) as caught:
        multiply(zeros[:16], zeros[:, :8], np.zeros((16, 8), np.float32), "sm_90", nibbles, selector, variant)
    assert caught.value.kind == "invalid-operand"


def one_warp(*lines):
    program = Program("warp")
    program.emit(".shared .align 16 .b8 tile[512];", ".reg .b32 %r<4>;", ".reg .b64 %far;", *lines)
    program.store("r", 4, ctas=1)
    return program


def test_constant_and_uniform_operands_are_spread_over_the_warp():
    ones = "0x3c003c00"
    program = one_warp(
        f"mov.b32 %x, {ones};",
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%r0, %r1, %r2, %r3}, {%x, %x}, {%x}, "
        "{0f00000000, 0f3F800000, 0f00000000, 0f00000000};",
    )
    lw.simulate(program.launch(1))
    assert (program.buffers["r"].view(np.float32) == [8, 9, 8, 8]).all()


def test_only_the_supplying_lanes_need_good_addresses():
    program = one_warp(
        ".reg .pred %p;",
        "setp.lt.u32 %p, %t, 8;",
        "mov.u32 %y, tile;",
        "mad.lo.u32 %y, %t, 16, %y;",
        "selp.b32 %y, %y, 999999, %p;",
        "stmatrix.sync.aligned.m8n8.x1.shared.b16 [%y], {%t};",
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%y];",
        "ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%r1}, [%y];",
        "movmatrix.sync.aligned.m8n8.trans.b16 %r2, %r1;",
    )
    lw.simulate(program.launch(1))
    assert (program.buffers["r"][:, [0, 2]] == np.arange(32)[:, None]).all()


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        (["ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile+8];"], "misaligned"),
        (["ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile+512];"], "out-of-bounds"),
        (["ld.param.u64 %far, [p_r];", "ldmatrix.sync.aligned.m8n8.x1.b16 {%r0}, [%far];"], "invalid-operand"),
        (["wmma.load.c.sync.aligned.row.m8n8k32.shared.s32 {%r0, %r1}, [tile], %t;"], "invalid-operand"),
        (["wmma.load.c.sync.aligned.row.m8n8k32.shared.s32 {%r0, %r1}, [tile], 9;"], "misaligned"),
        (["wmma.load.a.sync.aligned.row.m8n32k16.shared.bf16 {%r0, %r1}, [tile], 20;"], "misaligned"),
        (["wmma.store.d.sync.aligned.m8n8k32.shared.col.s32 [tile], {%r0, %r1}, 32;"], "out-of-bounds"),
    ],
)
def test_bad_matrix_addresses_are_faults(lines, kind):
    with pytest.raises(Fault) as caught:
        lw.simulate(one_warp(*lines).launch(1))
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (one_warp("stmatrix.sync.aligned.m8n8.x1.shared.b16 [tile], {%t};"), "stmatrix requires sm_90"),
        (wgmma(8, "f16", "f16", "f32", registers=True), "requires sm_90"),
        (on_registers("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64", *["f64"] * 4), "requires sm_90"),
        (on_registers("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32", "e4m3", "e4m3", "f32", "f32"), "sm_89"),
    ],
)
def test_ampere_refuses_what_it_lacks(program, message):
    with pytest.raises(lw.LanewiseError, match=message):
        lw.simulate(program.launch(), arch="sm_80")


@pytest.mark.parametrize(
    ("program", "old", "new", "message"),
    [
        (wgmma(48, "s8", "s8", "s32"), "n48", "n40", "m64n40k32"),
        (wgmma(8, "bf16", "bf16", "f32"), "f32.bf16", "f16.bf16", "D must be f32"),
        (wgmma(8, "f16", "f16", "f32", scales=(2, 1)), "", "", "1 or -1"),
        (wmma_moves("m8n8k32", "s4", "s32", "row", 0), "aligned.col", "aligned.row", "B .col"),
        (
            on_registers("mma.sync.aligned.m16n8k16.row.col.f32.f16.bf16.f32", "f16", "bf16", "f32", "f32"),
            "",
            "",
            "f16 cannot be multiplied by bf16",
        ),
    ],
)
def test_forms_that_do_not_exist_are_refused(program, old, new, message):
    program.lines = [line.replace(old, new) for line in program.lines]
    with pytest.raises(lw.LanewiseError, match=re.escape(message)):
        lw.simulate(program.launch())


def test_wgmma_needs_a_whole_warpgroup():
    launch = wgmma(8, "f16", "f16", "f32").launch()
    with pytest.raises(Fault, match="warpgroup of 4 warps, but this one has 2"):
        lw.simulate(lw.Launch(launch.kernel, 1, 64, launch.args))


@pytest.mark.parametrize("differing", ["%laneid", "%warpid"])
def test_a_descriptor_must_be_the_same_throughout_a_warpgroup(differing):
    program = wgmma(8, "f16", "f16", "f32")
    at = program.lines.index("bar.sync 0;")
    program.lines[at:at] = [f"mov.u32 %x, {differing};", "mad.wide.u32 %desc_b, %x, 8, %desc_b;"]
    with pytest.raises(Fault, match="descriptor must be the same"):
        lw.simulate(program.launch())


@pytest.mark.parametrize("selector", [None, 1])
def test_warpgroups_of_one_cta_use_their_own_descriptors(selector):
    def run(threads, moved):
        program = wgmma(16, "f16", "f16", "f32", selector=selector)
        at = program.lines.index("bar.sync 0;")
        shift = "shr.u32 %x, %t, 7;" if moved is None else f"mov.u32 %x, {moved};"
        program.lines[at:at] = [shift, "mad.wide.u32 %desc_b, %x, 64, %desc_b;"]
        program.lines = [
            line.replace("add.u32 %x, %t,", "and.b32 %x, %t, 127; add.u32 %x, %x,") for line in program.lines
        ]
        if selector:
            program.buffers["e"][:] = 0x49E849E8
        launch = program.launch(1)
        lw.simulate(lw.Launch(launch.kernel, 1, threads, launch.args))
        return program.buffers["d"][:threads]

    first, second = run(128, 0), run(128, 1)
    assert (first != second).any()
    assert (run(256, None) == np.concatenate([first, second])).all()
