import random
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from support.snippets import snippet

PTX = Path(__file__).parent / "ptx"  # as Triton 3.6 compiled them, without the debug lines
EVERY_N = {"symbolic": {"n": 3}, "grid": "ceil(n / 1024)", "sizes": dict.fromkeys(("x", "y", "out"), "4 * n")}


def vector_add(masked=True):
    text = (PTX / "vector_add.ptx").read_text()
    buffers = {name: np.ones(1024, np.float32) for name in ("x", "y", "out")}
    kernel = lw.load_ptx(text if masked else text.replace("@%p1 ", "").replace("@%p2 ", ""))
    return lw.Launch(kernel, 1, 128, [*buffers.values(), 1024, None, None], buffers=buffers)


def matmul(shared_bytes=32768):
    buffers = {name: np.zeros((128, 128), np.float16) for name in "abc"}
    arguments = [*buffers.values(), 128, 128, 128, None, None]
    return lw.Launch(lw.load_ptx(PTX / "matmul_sm80.ptx"), 1, 128, arguments, shared_bytes, buffers=buffers)


def words(count):
    return np.zeros(count, np.uint32)


def verdicts(proof):
    return [part.verdict for part in proof.parts]


def test_vector_add_is_in_bounds_for_every_multiple_of_16():
    proof = lw.prove_launch(vector_add(), assume="n % 16 == 0", **EVERY_N)
    assert verdicts(proof) == ["proved"] * 6 and "n >= 0 and n < 2**31" in proof.assumptions


def test_without_its_mask_it_is_refuted_by_a_launch_that_faults():
    proof = lw.prove_launch(vector_add(masked=False), assume="n % 16 == 0", **EVERY_N)
    assert verdicts(proof) == ["refuted"] * 6
    assert proof.counterexample == {"n": 16, "cta": (0, 0, 0), "warp": 0, "lane": 4}
    with pytest.raises(lw.LanewiseError, match=r"(?s)out-of-bounds.*lane 4"):
        lw.simulate(proof.launch)


def test_its_vector_loads_need_the_multiple():
    assert lw.prove_launch(vector_add(), **EVERY_N).counterexample["n"] == 1


def test_every_access_of_a_pipelined_matmul_is_proved_for_every_k():
    proof = lw.prove_launch(
        matmul(), {"K": 5}, sizes={"a": "256 * K", "b": "256 * K"}, assume=["K % 16 == 0", "K < 2**20"]
    )
    matrices = [part for part in proof.parts if "ldmatrix" in part.claim]
    assert proof and len(matrices) == 16 and all("one-to-one" in part.detail for part in matrices)


def test_its_second_stage_needs_all_the_shared_memory():
    proof = lw.prove_launch(matmul(32768 - 16))
    assert any(
        "ldmatrix" in part.claim and "in iteration 1 of its loop" in part.detail
        for part in proof.parts
        if part.verdict == "refuted"
    )


def test_an_index_that_wraps_in_32_bits_is_found():
    body = "mul.lo.s32 %r0, %n1, 4; cvt.s64.s32 %d0, %r0; add.s64 %d0, %d0, %a0; st.global.u32 [%d0], %t;"
    launch, options = snippet(body, words(1), 0), {"symbolic": {"n": "arg1"}, "sizes": {"arg0": "4 * n + 4"}}
    assert lw.prove_launch(launch, assume="n < 2**29", **options)
    proof = lw.prove_launch(launch, **options)
    assert proof.counterexample["n"] == 2**29 and proof.launch is None and "too large to simulate" in str(proof)


def test_loaded_addresses_are_unknown_instruction_by_instruction_unless_masked():
    body = "ld.global.u32 %r0, [%w0];\nand.b32 %r0, %r0, {}; mad.wide.u32 %d0, %r0, 4, %a0; st.global.u32 [%d0], 0;"
    proof = lw.prove_launch(snippet(body.format(63), words(32)))
    assert verdicts(proof) == ["proved", "unknown"] and "depends on data loaded at PTX line" in str(proof)
    assert lw.prove_launch(snippet(body.format(31), words(32)))


def test_a_loop_that_cannot_be_summarised_is_unknown():
    body = """mov.u32 %r0, %t;
    L: mad.wide.u32 %d0, %r0, 4, %a0; st.global.u32 [%d0], 0; mul.lo.u32 %r0, %r0, %r0; add.u32 %r0, %r0, 1;
    setp.lt.u32 %p0, %r0, 32; @%p0 bra L;
    st.global.u32 [%w0], 1;"""
    proof = lw.prove_launch(snippet(body, words(32)))
    assert verdicts(proof) == ["unknown", "proved"] and "not summarised" in str(proof)


def test_a_grid_stride_loop_is_proved_for_every_n():
    body = """mov.u32 %r1, %nctaid.x; mul.lo.u32 %r1, %r1, 32; mov.u32 %r0, %g;
    setp.ge.s32 %p0, %r0, %n1; @%p0 bra END;
    L: mad.wide.s32 %d0, %r0, 4, %a0; st.global.u32 [%d0], 0; add.s32 %r0, %r0, %r1;
    setp.{}.s32 %p0, %r0, %n1; @%p0 bra L;
    END:"""

    def proof(test, **options):
        return lw.prove_launch(
            snippet(body.format(test), words(8), 8, grid=3), {"n": 1}, sizes={"arg0": "4 * n"}, **options
        )

    assert proof("lt", grid="g", assume=["n <= 2**30", "g <= 65535"])
    assert proof("le", assume="n <= 2**30").counterexample["n"] == 96
    # Near 2**31 the index wraps and passes the test again.
    assert not proof("lt")


def test_a_stage_that_carries_on_through_nested_loops_stays_in_its_ring():
    body = """mov.u32 %r0, 0; mov.u32 %r1, 0;
    TILE: mov.u32 %r2, 0;
    STEP: mad.wide.u32 %d0, %r1, 4, %a0; st.global.u32 [%d0], 0;
    add.s32 %r1, %r1, 1; setp.eq.s32 %p0, %r1, 5; selp.b32 %r1, 0, %r1, %p0;
    add.s32 %r2, %r2, 1; setp.lt.s32 %p0, %r2, %n1; @%p0 bra STEP;
    add.s32 %r0, %r0, 1; setp.lt.s32 %p0, %r0, 7; @%p0 bra TILE;"""
    assert lw.prove_launch(snippet(body, words(5), 3), {"steps": 1})
    assert not lw.prove_launch(snippet(body, words(4), 3), {"steps": 1})


def test_a_pointer_stays_in_the_variable_that_it_came_from():
    body = """.shared .align 4 .b32 first[32], second[32]; mov.u32 %r0, first; mad.lo.u32 %r0, %t, 4, %r0;
    st.shared.u32 [%r0+{}], 0; st.shared.u32 [second], 0;"""
    assert lw.prove_launch(snippet(body.format(0)))
    assert "lane 31 touches 4 bytes at byte 128 of first" in str(lw.prove_launch(snippet(body.format(4))))


def test_two_lanes_that_store_different_data_to_one_row_are_refuted():
    body = """.shared .align 16 .b8 tile[256]; mov.u32 %r0, tile; and.b32 %r1, %t, {}; mad.lo.u32 %r0, %r1, 16, %r0;
    stmatrix.sync.aligned.m8n8.x2.shared.b16 [%r0], {{%t, {}}};"""
    apart, alike, racing = (lw.prove_launch(snippet(body.format(*case))) for case in ((31, 0), (7, "%t"), (7, 0)))
    assert apart and "same row" not in str(apart)
    assert alike and "lane 0 gives the same row as lane 8" in alike.parts[0].notes[0]
    assert racing.verdict == "refuted" and lw.check(racing.launch).findings[0].kind == "race"


def test_calls_are_followed():
    module = """.func put(.param .b64 where, .param .b32 index) { .reg .b64 %p; .reg .b32 %i;
    ld.param.b64 %p, [where]; ld.param.b32 %i, [index]; mad.wide.u32 %p, %i, 4, %p; st.u32 [%p], %i; ret; }"""
    body = "{ .param .b64 a; .param .b32 b; st.param.b64 [a], %a0; st.param.b32 [b], %t; call.uni put, (a, b); }"
    assert verdicts(lw.prove_launch(snippet(body, words(32), module=module))) == ["proved"]
    assert lw.prove_launch(snippet(body, words(31), module=module)).counterexample["lane"] == 31


@pytest.mark.parametrize(
    ("body", "needed"),
    [
        (
            "wmma.load.a.sync.aligned.row.m16n16k16.shared.f16 "
            "{%r8, %r9, %r10, %r11, %r12, %r13, %r14, %r15}, [%r0], 24;",
            15 * 48 + 32,
        ),
        ("cp.async.ca.shared.global [%r0+8], [%a0+504], 8; cp.async.cg.shared.global [%r0+16], [%a0+512], 16, 0;", 32),
        (
            "shr.u32 %r1, %r0, 4; cvt.u64.u32 %d0, %r1; or.b64 %d0, %d0, 0x4000004000010000;"
            "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r8, %r9, %r10, %r11}, %d0, %d0, 0, 1, 1, 0, 0;",
            8192,
        ),
    ],
    ids=["wmma", "cp.async", "wgmma"],
)
def test_an_operand_needs_exactly_its_bytes(body, needed):
    def proof(size):
        options = {"module": ".extern .shared .align 1024 .b8 tile[];", "shared_bytes": size, "block": 128}
        return lw.prove_launch(snippet("mov.u32 %r0, tile;" + body, words(128), **options))

    assert proof(needed) and proof(needed - 1).verdict == "refuted"


def test_a_tensor_copy_needs_its_box_in_shared_memory_and_its_map_inside_the_buffer():
    body = """.shared .align 128 .b8 tile[{}]; .shared .align 8 .b64 full; shl.b32 %r0, %t, 2;
    cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%a0, {{%r0}}], [full];"""
    tensor_map = lw.TensorMap(words(64), (32,))
    assert lw.prove_launch(snippet(body.format(128), tensor_map))
    assert not lw.prove_launch(snippet(body.format(112), tensor_map))
    assert not lw.prove_launch(snippet(body.format(128), tensor_map), sizes={"arg0": 252})


UPDATES = [
    "add.s32 %r1, %r1, {small};",
    "add.s32 %r1, %r1, %t;",
    "xor.b32 %r1, %r1, {small};",
    "shl.b32 %r1, %r0, 1;",
    "add.s32 %r2, %r2, 1; setp.eq.s32 %p1, %r2, 3; selp.b32 %r2, 0, %r2, %p1;"
    "selp.b32 %r3, -4, {small}, %p1; add.s32 %r1, %r1, %r3;",
    "mov.u32 %r4, 0; INNER: add.s32 %r1, %r1, 1; add.s32 %r4, %r4, 1; setp.lt.s32 %p1, %r4, {small}; @%p1 bra INNER;",
    "setp.gt.s32 %p1, %t, {small}; @%p1 bra SKIP; add.s32 %r1, %r1, 2; SKIP:",
]
COUNTERS = [
    ("0", "add.s32 %r0, %r0, 1; setp.lt.s32 %p0, %r0, %n1;"),
    ("%t", "add.s32 %r0, %r0, 3; setp.le.u32 %p0, %r0, %n1;"),
    ("%n1", "add.s32 %r0, %r0, -1; setp.ne.s32 %p0, %r0, 0;"),
    ("%n1", "sub.s32 %r0, %r0, 2; setp.gt.s32 %p0, %r0, %t;"),
    ("16", "shr.u32 %r0, %r0, 1; setp.ne.u32 %p0, %r0, 0;"),
]


def test_random_loops_are_proved_exactly_up_to_the_last_word_that_they_touch():
    rng, proved = random.Random(0), 0
    for update, (start, count) in zip(UPDATES * 3, COUNTERS * 5, strict=False):
        body = f"""mov.u32 %r0, {start}; add.s32 %r1, %t, 40; mov.u32 %r2, {rng.randrange(3)};
        L: mad.wide.s32 %d0, %r1, 4, %a0; st.global.u32 [%d0], 1;
        {update.format(small=rng.randint(1, 7))} {count} @%p0 bra L;
        mad.wide.s32 %d0, %r1, 4, %a0; st.global.u32 [%d0], 1;"""
        trips, touched = rng.randint(1, 12), words(1024)
        lw.simulate(snippet(body, touched, trips, block=8))
        needed = np.flatnonzero(touched)[-1] + 1
        enough, short = (lw.prove_launch(snippet(body, words(size), trips, block=8)) for size in (needed, needed - 1))
        assert enough.verdict != "refuted" and not short, body
        assert not enough or short.verdict == "refuted", body
        proved += bool(enough)
    assert proved >= 15


@pytest.mark.parametrize(
    "options",
    [
        {"symbolic": {"n": 0}},
        {"symbolic": ["n"]},
        {"sizes": {"z": 4}},
        {"grid": 0},
        {"grid": "n / 2"},
        {"assume": "m > 0"},
        {"timeout": 0},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(lw.LanewiseError):
        lw.prove_launch(vector_add(), **options)
