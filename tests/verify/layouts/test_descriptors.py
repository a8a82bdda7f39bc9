import random

import numpy as np
import pytest

import lanewise as lw
from lanewise.specs.fragments import wgmma_accumulator
from lanewise.specs.types import TYPES
from support.snippets import snippet
from support.tcgen05 import descriptor as tcgen05_descriptor, run_on, shape

BOX, K_MAJOR = "tma(f16, box=(64,64), swizzle=128)", 0x4000004000010000


def test_a_descriptor_steps_along_k_inside_its_box():
    assert "tile[0:64, 16:32], with K along dimension 1" in lw.prove_descriptor(K_MAJOR + 2, BOX, 64).claim
    assert lw.prove_descriptor(K_MAJOR + 2, BOX, 64, origin=(0, 16), address=0)
    assert lw.prove_descriptor(K_MAJOR + 2, BOX, 64, origin=(0, 32)).counterexample["descriptor"] == K_MAJOR + 4
    assert lw.prove_descriptor(K_MAJOR, BOX, 64, sparse=True).claim.count("0:32")
    assert "only 64 × 64" in lw.prove_descriptor(K_MAJOR, BOX, 128).detail
    assert "no element starts" in lw.prove_descriptor(K_MAJOR, BOX, 64, address=1024).detail


def test_the_wrong_swizzle_is_refuted_with_an_element_and_a_cure():
    proof = lw.prove_descriptor(K_MAJOR, "tma(f16, box=(64,32), swizzle=64)", 64)
    assert proof.counterexample["element"] == (1, 0) and "which is tile[2, 0]" in proof.detail
    assert proof.counterexample["descriptor"] == 0x8000002000010000


def test_a_swizzle_of_offsets_agrees_with_the_hardwares_only_on_an_aligned_tile():
    moved = {"address": 128, "origin": (0, 0)}
    assert lw.prove_descriptor(K_MAJOR + 8, BOX, 64, **moved)
    assert not lw.prove_descriptor(K_MAJOR + 8, "Swizzle<3,3,3> o (64,64):(64,1)", 64, **moved)


def test_a_tile_whose_elements_overlap_is_not_proved():
    assert not lw.prove_descriptor(0x0000000000080000, "(8,16):(8,1)", 8)
    assert not lw.prove_descriptor(0, "(8,(8,2)):(8,(1,0))", 8)


def simulated_b(tensor_map, descriptor, n, trans, skew):
    """The B that a wgmma reads after a TMA copy, as K × N. Its A is the identity."""
    registers = ", ".join(f"%r{10 + i}" for i in range(n // 2))
    stores = "".join(f"st.global.b32 [%d1+{4 * i}], %r{10 + i};" for i in range(n // 2))
    body = f""".shared .align 1024 .b8 tile[32768]; .shared .align 8 .b64 full; setp.eq.u32 %p0, %t, 0;
    @%p0 mbarrier.init.shared.b64 [full], 1;
    @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [tile+{skew}], [%a0, {{0, 0}}], [full];
    bar.sync 0; mad.wide.u32 %d2, %t, 16, %a2; ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%d2];
    mov.u64 %d0, tile; shr.u64 %d0, %d0, 4; add.u64 %d0, %d0, {descriptor};
    wgmma.mma_async.sync.aligned.m64n{n}k16.f32.f16.f16 {{{registers}}},
        {{%r0, %r1, %r2, %r3}}, %d0, 0, 1, 1, {int(trans)};
    mad.wide.u32 %d1, %t, {2 * n}, %a1; {stores}"""
    identity = np.tile(
        np.eye(16, dtype=np.float16).ravel()[lw.Layout.parse("(2,8,2,4,2):(2,4L,4,1L,1)").table()], (4, 1)
    )
    out = np.zeros((128, n // 2), np.float32)
    lw.simulate(snippet(body, tensor_map, out, identity, block=128))
    product = np.zeros(16 * n)
    product[wgmma_accumulator(n, TYPES["f32"]).layout.table()] = out[:32]
    return product.reshape(16, n)


def test_verdicts_and_cures_are_those_of_a_simulated_copy_and_product():
    rng, verdicts = random.Random(0), []
    for _ in range(40):
        swizzle, trans, n = rng.choice((0, 32, 64, 128)), rng.random() < 0.5, rng.choice((8, 16))
        box = (32, (swizzle or rng.choice((16, 32))) // 2)
        values = np.arange(1, 1 + np.prod(box), dtype=np.float16).reshape(box)
        tensor_map, skew = lw.TensorMap(values, box, swizzle), rng.choice((0, 0, 128, 256))
        if box[1] < (n if trans else 16):
            continue
        descriptor = (
            rng.randrange(4) << 62 | rng.choice((8, 16, 32, 64)) << 32 | rng.choice((1, 8, 16)) << 16 | skew >> 4
        )
        for _ in range(2):
            proof = lw.prove_descriptor(descriptor, tensor_map, n, trans=trans, address=skew, origin=(0, 0))
            wanted = values[:16, :n] if trans else values[:n, :16].T
            assert bool(proof) == np.array_equal(simulated_b(tensor_map, descriptor, n, trans, skew), wanted), proof
            verdicts.append(proof.verdict)
            descriptor = proof.counterexample.get("descriptor", descriptor)
    assert min(verdicts.count("proved"), verdicts.count("refuted")) > 15


@pytest.mark.parametrize(
    ("kind", "dtype", "codes", "tile", "mode"),
    [("i8", "u8", (0, 0, 2), "Swizzle<1,4,3> o (32,32):(32,1)", 6),
     ("tf32", "f32", (2, 2, 1), "Swizzle<2,3,2> o (8,32):(32,1)", 1)],
)  # fmt: skip
def test_the_cure_for_a_transposed_operand_of_tcgen05_is_what_a_simulated_product_needs(kind, dtype, codes, tile, mode):
    wrong = lw.prove_descriptor(mode << 61 | 1 << 46 | 1 << 32, tile, 32, dtype=dtype, trans=True)
    cure = wrong.counterexample["descriptor"]
    assert wrong.verdict == "refuted" and lw.prove_descriptor(cure, tile, 32, dtype=dtype, trans=True)
    b = np.random.default_rng(0).integers(1, 200, (32 // TYPES[dtype].size, 32)).astype(TYPES[dtype].carrier)
    shared, cells = np.zeros((1, 1024 // b.itemsize), b.dtype), np.zeros((1, 128, 64), np.uint32)
    shared[0, lw.Layout.parse(tile).holders()[1].ravel()] = b.ravel()
    cells[0, : len(b), 32:40] = np.eye(len(b), dtype=b.dtype).view(np.uint32)
    text = f"""{tcgen05_descriptor("%d0", 0, 0, 0)} or.b64 %d0, %d0, {cure};
    tcgen05.mma.cta_group::1.kind::{kind} [%r50], [%r50+32], %d0, {shape(128, 32, *codes, 1 << 16)}, %p1;"""
    launch, after = run_on(text, shared.view(np.uint8), cells)
    lw.simulate(launch, "sm_100")
    assert (after[0, : len(b), :32].view(np.float32 if kind == "tf32" else np.int32) == b).all()


def test_a_descriptor_of_tcgen05_must_be_legal():
    assert "for tcgen05" in (proof := lw.prove_descriptor(K_MAJOR | 1 << 46, BOX, 64)).claim and proof
    assert "does not exist" in lw.prove_descriptor(K_MAJOR | 1 << 46 | 1 << 61, BOX, 64).detail
    assert lw.prove_descriptor(1 << 46 | 1 << 61, BOX, 64).verdict == "unknown"


@pytest.mark.parametrize(
    "options",
    [{"descriptor": "0"}, {"descriptor": 1 << 64}, {"extent": 12}, {"address": 16}, {"origin": 3}, {"dtype": "f32"},
     {"tile": "(8,32):(1,1L)"}, {"tile": "(8,16):(p,1)"}, {"tile": "tma(f32, box=(8,8))", "trans": True},
     {"address": (1 << 18) - 1024}],
)  # fmt: skip
def test_bad_input_is_refused(options):
    with pytest.raises(lw.LanewiseError):
        lw.prove_descriptor(**{"descriptor": K_MAJOR, "tile": BOX, "extent": 64} | options)
