"""Tensor-core instructions and their copies, compiled."""

import numpy as np
import pytest

import lanewise as lw
from support.snippets import snippet
from support.tensor_launches import Program, on_registers, wgmma
from support.tensor_values import words
from support.tiers import assert_same

TILE = ".shared .align 16 .b8 tile[1024];"
HALVES = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"


def runs_compiled(launch, **options):
    assert assert_same(launch, left_to_numpy=0, **options) == ""


@pytest.mark.parametrize(
    "program",
    [
        on_registers("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16", *["f16"] * 4),
        on_registers("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", "tf32", "tf32", "f32", "f32"),
        wgmma(8, "bf16", "bf16", "f32", keep=0, scales=(-1, 1)),
        wgmma(24, "f16", "f16", "f16", trans=(1, 1), odd=True),
        wgmma(16, "tf32", "tf32", "f32", registers=True, odd=True),
    ],
    ids=lambda program: program.name,
)
def test_products(program):
    runs_compiled(program.launch())


def test_products_that_share_operands_or_feed_one_another():
    program = Program("grid", target="sm_80")
    a = [program.load(f"a{i}_", words(program.rng, "f16", 128)) for i in range(2)]
    b = [program.load(f"b{i}_", words(program.rng, "f16", 64)) for i in range(2)]
    c = program.load("c", words(program.rng, "f32", 128, True))
    d = [program.declare(f"d{i}_", 4) for i in range(5)]
    program.emit(
        ".reg .pred %p;",
        "setp.lt.u32 %p, %cta, 3;",
        *(f"{HALVES} {d[i]}, {a[i // 2]}, {b[i % 2]}, {c};" for i in range(4)),
        "mov.b32 %a0_1, %b1_0;",
        f"{HALVES} {d[4]}, {a[0]}, {b[0]}, {c};",
        *(f"{HALVES} {d[i]}, {a[i % 2]}, {b[i // 2]}, {d[i]};" for i in range(4)),
        f"@%p {HALVES} {d[0]}, {a[1]}, {b[1]}, {d[4]};",
        f"{HALVES} {d[1]}, {a[1]}, {b[1]}, {d[1]};",
        "mov.b32 %d1_2, 5;",
    )
    for i in range(5):
        program.store(f"d{i}_", 4)
    runs_compiled(program.launch(), arch="sm_80")


def test_a_product_with_no_lowering_is_left_to_numpy():
    program = on_registers("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32", "s8", "s8", "s32", "s32")
    assert_same(program.launch(), left_to_numpy=1)


def test_matrix_moves():
    data, lines = np.random.default_rng(0).integers(0, 1 << 32, (64, 4), np.uint32), []
    for count, first, second in ((1, ".trans.shared", ".shared"), (2, "", ".trans"), (4, ".trans.shared", ".shared")):
        registers = "{" + ", ".join(f"%r{i}" for i in range(count)) + "}"
        lines += [
            f"setp.lt.u32 %p0, %r9, {8 * count}; selp.u32 %r7, %r8, 999999, %p0; cvt.u64.u32 %d1, %r7;",
            "cvta.shared.u64 %d1, %d1;" * (count == 2),
            f"stmatrix.sync.aligned.m8n8.x{count}{first}.b16 [%d1], {registers};",
            f"ldmatrix.sync.aligned.m8n8.x{count}{second}.b16 {registers}, [%d1];",
        ]
    body = f"""
        mad.wide.u32 %d0, %t, 16, %a0; ld.global.v4.u32 {{%r0, %r1, %r2, %r3}}, [%d0];
        xor.b32 %r8, %t, 5; mov.u32 %r7, tile; mad.lo.u32 %r8, %r8, 16, %r7; mov.u32 %r9, %laneid;
        {" ".join(lines)}
        setp.lt.u32 %p1, %t, 32; @%p1 ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {{%r3}}, [%r8];
        movmatrix.sync.aligned.m8n8.trans.b16 %r2, %r2; st.global.v4.u32 [%d0], {{%r0, %r1, %r2, %r3}};
    """
    runs_compiled(snippet(body, data, block=64, module=TILE))


def test_a_constant_that_a_whole_warp_leaves_for_a_later_block():
    body = """movmatrix.sync.aligned.m8n8.trans.b16 %r0, %t; mov.pred %p0, -1; mov.b32 %r1, 7; bar.sync 0;
        selp.b32 %r0, %r1, %r0, %p0; st.global.u32 [%w0], %r0;"""
    runs_compiled(snippet(body, np.zeros(32, np.uint32)))


def copying(copies, block=48):
    body = f"""
        mad.wide.u32 %d0, %t, 16, %a0; mov.u32 %r7, tile; mad.lo.u32 %r8, %t, 16, %r7; ld.global.u32 %r0, [%d0];
        st.shared.v4.u32 [%r8], {{1, 2, 3, 4}}; setp.lt.s32 %p0, %r0, 0; selp.u32 %r1, 16, 0, %p0;
        add.u64 %d1, %d0, 1000000; selp.u64 %d1, %d0, %d1, %p0;
        {copies}
        cp.async.commit_group; cp.async.wait_group 0; cp.async.wait_all;
        ld.shared.v4.u32 {{%r0, %r1, %r2, %r3}}, [%r8]; st.global.v4.u32 [%d0], {{%r0, %r1, %r2, %r3}};
    """
    return snippet(body, np.random.default_rng(1).integers(0, 1 << 32, (48, 4), np.uint32), block=block, module=TILE)


@pytest.mark.parametrize("block", [1, 48])
def test_copies_whole_or_of_zeros(block):
    copies = """cp.async.cg.shared.global [%r8], [%d1], 16, %r1; @%p0 cp.async.ca.shared.global [%r8], [%d1+12], 4;
        cp.async.ca.shared.global [%r8+8], [%d0], 8, %p0;"""
    runs_compiled(copying(copies, block))


def test_partial_copies_are_left_to_numpy():
    assert assert_same(copying("and.b32 %r1, %t, 15; cp.async.cg.shared.global [%r8], [%d0], 16, %r1;")) == ""


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ("cp.async.cg.shared.global [%r8], [%d0], 16, %t;", "larger than the copy's"),
        ("cp.async.cg.shared.global [%r8], [%d1], 16;", "out-of-bounds"),
        ("cp.async.cg.shared.global [%r8+512], [%d0], 16;", "out-of-bounds"),
    ],
)
def test_bad_copies(step, said):
    assert said in assert_same(copying(step))


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r0, %r1}, [%r8+784];", "out-of-bounds"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r8+8];", "misaligned"),
        ("stmatrix.sync.aligned.m8n8.x1.b16 [%d0], {%r0};", "needs an address in shared memory"),
        ("@%p0 exit; movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r0;", "needs all 32 lanes"),
    ],
)
def test_bad_matrix_moves(step, said):
    assert said in assert_same(copying(step, 32))


@pytest.fixture(scope="module")
def shifted():
    """Launches of one kernel, in which B's descriptor moves by some chunks from a given thread on."""
    program = wgmma(8, "f16", "f16", "f32", registers=True)
    at = program.lines.index("bar.sync 0;")
    program.point("shift", np.zeros((1, 2), np.uint32), 0)
    moves = [
        "ld.global.v2.u32 {%x, %y}, [%at_shift];",
        "setp.ge.u32 %p, %t, %x;",
        "@%p mad.wide.u32 %desc_b, %y, 1, %desc_b;",
    ]
    program.lines[at:] = [*program.lines[-3:], *moves, *program.lines[at:-3]]
    launch = program.launch(1)

    def make(threads, first, chunks):
        program.buffers["shift"][:] = first, chunks
        return lw.Launch(launch.kernel, 1, threads, launch.args)

    return make


def test_each_warpgroup_has_its_own_descriptor(shifted):
    runs_compiled(shifted(256, 128, 8))


@pytest.mark.parametrize(
    ("threads", "first", "chunks", "said"),
    [
        *((256, first, 8, "descriptor must be the same") for first in (5, 32, 96, 192)),
        (256, 128, 0x2000, "out-of-bounds"),
        (192, 0, 0, "warpgroup of 4 warps, but this one has 2"),
    ],
)
def test_bad_warpgroups(shifted, threads, first, chunks, said):
    assert said in assert_same(shifted(threads, first, chunks))
