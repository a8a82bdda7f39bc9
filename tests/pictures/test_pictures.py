"""What the pictures say, held against the ISA's formulas, the simulator and the checker."""

import random

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.isa.table import forms
from lanewise.specs.architectures import architecture
from lanewise.specs.fragments import MMAS, WMMAS
from support.copies import random_copy
from support.snippets import line_of, snippet

A_16X8, A_16X16 = "(2,8,4,2):(2,4L,1L,1)", "(2,8,2,4,2):(2,4L,4,1L,1)"


def panel(picture, title):
    return next(panel for panel in picture._panels if panel.title.startswith(title))


def at(panel, row, column):
    cell = panel.cells[list(panel.rows).index(str(row))][list(panel.columns).index(str(column))]
    return f"{'*' * bool(cell.marked)}{cell.text} {cell.detail}".strip()


def marked(panel):
    return np.array([[cell.marked for cell in row] for row in panel.cells], bool)


def title(picture):
    return str(picture).splitlines()[0]


def test_mma_is_drawn_as_the_isa_states_it():
    picture = lw.show("mma.m16n8k16.f16")
    a, b, c = (panel(picture, name) for name in "ABC")
    for lane in range(32):
        group, pair = lane // 4, lane % 4 * 2
        for r in range(4):
            k = pair + 8 * (r // 2)
            assert at(a, group + 8 * (r % 2), f"{k}-{k + 1}") == f"L{lane} r{r}"
            assert at(b, f"{k}-{k + 1}", group) == f"L{lane} r{r // 2}"
            assert at(c, group + 8 * (r // 2), pair + r % 2) == f"L{lane} r{r}"


def test_wgmma_gives_each_warp_sixteen_rows():
    picture = lw.show("wgmma.m64n64k16.bf16")
    assert at(panel(picture, "D"), 25, "10-11") == "T37 r6-7"
    assert at(panel(picture, "A"), 63, "14-15") == "T127 r3"


def test_metadata_moves_to_other_lanes_with_each_selector():
    picture = lw.show("mma.sp.m16n8k16.f16")
    found = [at(panel(picture, f"metadata, selector {selector}"), 9, "4-7") for selector in range(4)]
    assert found == ["L4 b20", "L5 b20", "L6 b20", "L7 b20"]


def test_every_register_of_every_lane_is_drawn_once():
    names = [f"mma{'.sp' * form.sparse}.{form.shape}.{t}" for form in MMAS for t in form.types]
    names += [f"wmma.{shape}.{t}" for shape, t in WMMAS] + ["mma.m8n8k4.col.row.f16.f16", "wgmma.sp.m64n24k64.e4m3"]
    for name in names:
        for part in lw.show(name)._panels:
            if not part.title.startswith("metadata"):
                cells = [cell for row in part.cells for cell in row]
                held = [(c.text, int(r)) for c in cells for r in c.detail[1:].replace("-", ",").split(",")]
                registers, threads = int(part.title.split()[-2]), 128 if name.startswith("wgmma") else 32
                assert len(held) == len(set(held)) == threads * registers, (name, part.title)


@pytest.mark.parametrize("trans", ["", ".trans"])
def test_ldmatrix_is_drawn_as_it_runs(trans):
    body = f""".shared .align 16 .b16 tile[256]; mov.u32 %r0, tile; mad.lo.u32 %r0, %t, 16, %r0;
    mad.wide.u32 %d0, %t, 16, %a0; ld.global.v4.u32 {{%r1,%r2,%r3,%r4}}, [%d0];
    st.shared.v4.u32 [%r0], {{%r1,%r2,%r3,%r4}}; bar.sync 0;
    ldmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 {{%r1,%r2,%r3,%r4}}, [%r0];
    st.global.v4.u32 [%d0], {{%r1,%r2,%r3,%r4}};"""
    data = np.arange(256, dtype=np.uint16).reshape(32, 8)
    lw.simulate(snippet(body, data))
    memory, registers = lw.show(f"ldmatrix.x4{trans}")._panels
    for (lane, slot), value in np.ndenumerate(data):
        half = f"r{slot // 2}.{'hi' if slot % 2 else 'lo'}"
        assert at(registers, f"L{lane}", half) == f"p{value // 8}[{value % 8}]"
        assert at(memory, f"p{value // 8}", value % 8) == f"L{lane} {half}"


@pytest.mark.parametrize("form", ["ldmatrix.m16n16.x2", "ldmatrix.m8n16.x4.b6x16_p32", "stmatrix.m16n8.x4"])
def test_a_matrix_of_bytes_is_drawn_as_it_runs(form):
    picture, row, four = lw.show(form), np.arange(32, dtype=np.uint8), "{%r1,%r2,%r3,%r4}"
    moves = [f"st.shared.v4.u32 [%r0], {four};", f"{title(picture)} {four}, [%d1];"]
    if form.startswith("st"):
        moves = [f"{title(picture)} [%d1], {four};", f"ld.shared.v4.u32 {four}, [%r0];"]
    body = f""".shared .align 16 .b8 tile[512]; mov.u32 %r0, tile; mad.lo.u32 %r0, %t, 16, %r0; cvt.u64.u32 %d1, %r0;
    cvta.shared.u64 %d1, %d1; mad.wide.u32 %d0, %t, 16, %a0; ld.global.v4.u32 {four}, [%d0];
    {"bar.sync 0;".join(moves)} st.global.v4.u32 [%d0], {four};"""
    sources = np.broadcast_arrays(row[:, None], row[:16])
    if "b6" in form:
        runs = (np.unpackbits(x[..., None], -1, 6, "little").reshape(32, -1) for x in sources)
        sources = [np.packbits(np.pad(run, [(0, 0), (0, 32)]), -1, "little") for run in runs]
    rows, columns = (x.copy() for x in sources)
    for data in (rows, columns):
        lw.simulate(snippet(body, data, target="sm_120a"), "sm_120")
    memory, registers = picture._panels
    for place in np.ndindex(32, 16):
        (lane, slot), (p, column) = (place, (rows[place], columns[place]))[:: 1 if form.startswith("ld") else -1]
        assert at(registers, f"L{lane}", f"r{slot // 4}.b{slot % 4}") == f"p{p}[{column}]"
        assert at(memory, f"p{p}", column) == f"L{lane} r{slot // 4}.b{slot % 4}"


def test_a_scaled_mma_says_which_lanes_give_the_scales():
    picture = lw.show("mma.kind::mxf4nvf4.scale_vec::2X")
    of_a, of_b = panel(picture, "scales of A"), panel(picture, "scales of B")
    assert [at(of_a, thread, 9) for thread in (0, 1)] == ["L5", "L7"] and at(of_b, 3, 2) == "L11"
    assert at(panel(picture, "A"), 9, "40-47") == "L5 r3"
    assert "b is 0 or 2" in picture._notes[-1] and "byte b + 1 scales k = 32-63" in picture._notes[-1]
    assert "Each e2m1 has a byte, and is its bits 2 to 5" in str(lw.show("mma.m16n8k32.e2m1"))


def test_every_full_spelling_is_drawn_under_its_own_name():
    for opcode in ("mma", "wmma", "ldmatrix", "stmatrix", "movmatrix"):
        spellings = [op.spelling for form in forms()[opcode] for op in form.spellings(architecture("sm_120"))]
        for spelling in spellings[:: len(spellings) // 40 + 1]:
            assert title(lw.show(spelling)) == spelling


@pytest.mark.parametrize(
    ("short", "tail"),
    [
        ("mma.m16n8k16.f16", "row.col.f32.f16.f16.f32"),
        ("MMA.M16N8K16.F16.F16", "row.col.f16.f16.f16.f16"),
        ("mma.m16n8k32.u8.s8", "s32.u8.s8.s32"),
        ("mma.m16n8k64.e2m1", "kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0"),
        ("mma.m8n8k4.col.row.f16", "col.row.f32.f16.f16.f32"),
        ("wmma.m16n16k16.f16", "m16n16k16.f32.f32"),
        ("wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {%r0,%r1}, %rd0, %rd1, 1;", "m64n8k16.f16.f16.f16"),
    ],
)
def test_a_short_spelling_is_completed(short, tail):
    assert title(lw.show(short)).endswith(tail)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mma.m16n8k15.f16", "There are mma.m16n8k8.f16, mma.m16n8k16.f16"),
        ("mma.m16n8k16", "could be several instructions.*mma.m16n8k16.bf16"),
        ("mma.m16n8k16.col.row.f16", "matches no instruction"),
        ("mma.sync.aligned.m16n8k16.row.col.f32.bf16.f16.f32", "bf16 cannot be multiplied by f16"),
        ("wgmma.m64n40k32.s8", "wgmma.m64n8k32.s8 to m64n256k32"),
        ("mma.kind::mxf4nvf4", "mma.m16n8k64.kind::mxf4nvf4.scale_vec::4X.e2m1"),
        ("ldmatrix.m16n16.x4", "ldmatrix.m16n16.x2"),
        ("ldmatrix.x3", "ldmatrix.x4"),
        ("ldmatix.x4", "did you mean ldmatrix"),
        ("", "give an instruction"),
    ],
)
def test_a_near_miss_lists_what_exists(text, message):
    with pytest.raises(lw.LanewiseError, match=message):
        lw.show(text)


def test_a_layout_is_drawn_in_either_notation_and_with_its_replicas():
    assert at(lw.show("((_2,_4),_8):((_1,_16),_2)")._panels[0], 3, 2) == "21"
    replicated = lw.show(lw.Layout.parse("(8,4,2):(4L,1L,1) + R(4,2):(1W,4)"))
    assert at(replicated._panels[0], 1, 3) == "W0-3 L5 m1,5" and "8 holders" in str(replicated)


def test_neighbours_share_a_cell_only_in_a_wide_layout_without_collisions():
    assert at(lw.show(lw.Layout.swizzled((64, 64), 3, 2))._panels[0], 1, "8-15") == "64-71"
    assert at(lw.show("(4,2,8,8,4,2):(1W,2,4L,4,1L,1)", shape=(64, 64))._panels[0], 25, "10-11") == "T37 m6-7"
    assert marked(lw.show("(2,64):(63,1)")._panels[0]).nonzero()[1].tolist() == [63, 0]


def test_a_huge_layout_is_cut_down_and_says_so():
    assert "Only 4,096 of the 1,000,000,000,000 elements" in str(lw.show("(1000000,1000000):(1,1000000)"))


@pytest.mark.parametrize(
    ("thing", "options", "message"),
    [
        ("(8,8):(pitch,1)", {}, "no numbers for pitch"),
        ("(8,8):(2**60,1)", {}, "too large|cannot read"),
        ("(64,64):(64,1) + R(4096):(4096)", {}, "too many replicas"),
        ("(8,8):(8,1)", {"shape": (3, 3)}, "lays out 64"),
        ("(8,4):(4L,1L)", {"banks": True}, "only a layout of memory"),
        ("(4096,4096):(4096,1)", {"banks": True}, "at most 1,048,576"),
        ("(8,16):(17,1)", {"vector": 16}, "no aligned vectors"),
        ("Swizzle<3,3,3>", {"dtype": "s4"}, "narrower than a byte"),
        ("Swizzle<3,3,3>", {"shape": (8, 0)}, "extent|positive"),
        ("mma.m16n8k16.f16", {"shape": (8, 8)}, "shape does not apply"),
        (3.5, {}, "not a float"),
    ],
)
def test_bad_input_is_refused_by_its_cause(thing, options, message):
    with pytest.raises(lw.LanewiseError, match=message):
        lw.show(thing, **options)


@pytest.mark.parametrize(("swizzle", "degree"), [("Swizzle<0,3,3>", 8), ("Swizzle<3,3,3>", 2), ("Sw<3,3,4>", 1)])
def test_a_swizzle_is_drawn_with_its_conflicts(swizzle, degree):
    picture = lw.show(swizzle, shape=(8, 128))
    assert title(picture).endswith(f"{degree}-way conflicts" if degree > 1 else "no conflicts")
    assert len(panel(picture, "column").rows) == degree
    assert marked(panel(picture, "the banks")).sum(axis=0).tolist() == [8 - 8 // degree] * 16


def test_swizzles_on_their_own_tiles_and_padding_have_no_conflicts():
    pictures = [lw.show(lw.Swizzle.mode(mode, 2)) for mode in range(4)]
    pictures += [lw.show("Swizzle<5,0,5>", dtype=np.float32), lw.show("(32,32):(33,1)", dtype="f32")]
    assert all(title(picture).endswith("no conflicts") for picture in pictures)
    assert title(lw.show("(32,32):(32,1)", dtype="f32", vector=4)).endswith("32-way conflicts")


def test_a_launch_has_the_conflicts_that_check_counts():
    body = """.shared .align 16 .b32 tile[1024]; mov.u32 %r0, tile; mad.lo.u32 %r1, %t, 16, %r0;
    st.shared.u32 [%r1], %t;
    st.shared.v4.u32 [%r1], {%t,%t,%t,%t};"""
    launch = snippet(body, np.zeros(32, np.uint32), grid=2)
    picture = lw.show(launch, banks=True)
    counted = {str(t.place.ptx_line): f"{t.conflict_degree}-way" for t in lw.check(launch).traffic}
    table = picture._panels[0]
    assert {line: row[0].text for line, row in zip(table.rows, table.cells, strict=True)} == counted
    assert at(panel(picture, f"PTX line {line_of(launch, 'st.shared.u32')}: 4-way"), "pass 2", 4) == "*L9"


def test_a_copy_shows_each_address_and_what_arrives():
    addresses, data, banks = lw.show(lw.prove_copy(A_16X16, "(16,16):(16,1)"))._panels
    assert at(addresses, "L17", "#0 2-way") == "48 [1,8]"
    assert at(data, "L5", "r3.1") == "[9,11]" and not marked(data).any()
    assert at(banks, "pass 2", "0-3") == "*L4"


def test_wrong_rows_show_what_a_register_gets_beside_what_it_should():
    data = panel(lw.show(lw.prove_copy(A_16X8, "(16,8):(8,1)", rows="lane % 8 * 8")), "elements received")
    assert at(data, "L0", "r1.0") == "*[0,0] ≠[8,0]" and marked(data).sum(axis=0).tolist() == [0, 0, 32, 32]


def test_misaligned_rows_are_marked():
    addresses = lw.show(lw.prove_copy("(16,8):(17,1)", A_16X8, rows="lane * 17"))._panels[0]
    assert np.flatnonzero(~marked(addresses)[:16]).tolist() == [0, 8]


def test_a_refutation_of_no_conflicts_keeps_its_cure():
    picture = lw.show(lw.prove_copy(A_16X16, "(16,16):(64,1)", banks=True))
    assert len(panel(picture, "banks").rows) == 8 and "this swizzle removes every conflict" in str(picture)


def test_proved_copies_of_every_kind_are_drawn_with_nothing_wrong():
    rng = random.Random(0)
    for _ in range(12):
        picture = lw.show(random_copy(rng).dispatch())
        assert not any(marked(part).any() for part in picture._panels if not part.title.startswith("banks"))


def test_a_collision_marks_both_elements_and_their_offset():
    elements, offsets = lw.show(lw.prove_layout("(4,8,8):(32,1,8)"))._panels
    assert at(elements, "0,0", 4) == at(elements, "1,0", 0) == "*32"
    assert (at(offsets, "16+", 1), at(offsets, "32+", 0), at(offsets, "160+", 0)) == ("0,1,2", "*×2", "-")


def test_a_collision_far_apart_in_a_large_layout_is_drawn_at_both_ends():
    first, second, _ = lw.show(lw.prove_layout("(2,1024):(1000,1)"))._panels
    assert at(first, 0, 1000) == at(second, 1, 0) == "*1000"


def test_a_symbolic_layout_is_drawn_at_its_counterexample():
    picture = lw.show(lw.prove_layout("(4,8):(pitch,1)", within=40, assume="pitch >= 8"))
    assert "pitch = 11" in str(picture) and np.argwhere(marked(picture._panels[0])).tolist() == [[3, 7]]


def test_holes_and_differences_are_marked():
    holes = lw.show(lw.prove_layout("(2,4):(5,1)", covers=9))._panels[-1]
    assert np.flatnonzero(marked(holes)).tolist() == [4]
    for part in lw.show(lw.prove_layout("(4,4):(4,1)", equals="(4,4):(1,4)"))._panels:
        assert (marked(part) == ~np.eye(4, dtype=bool)).all()


def test_a_refuted_launch_marks_its_thread_and_a_proved_layout_has_no_picture():
    proof = lw.prove_launch(snippet("st.global.u32 [%w0], 0;", np.zeros(40, np.uint32), block=64))
    assert np.argwhere(marked(lw.show(proof)._panels[0])).tolist() == [[1, 8]]
    with pytest.raises(lw.LanewiseError, match="no counterexample"):
        lw.show(lw.prove_layout("(4,4):(4,1)"))


def test_a_diff_says_how_far_off_each_element_is():
    expected = np.zeros((4, 8), np.float32)
    actual = expected.copy()
    actual[1, 2], actual[2, 0], actual[3, 7] = np.nan, -0.0, np.uint32(3).view(np.float32)
    (grid,) = lw.show(actual, against=expected)._panels
    assert [at(grid, *place) for place in np.argwhere(marked(grid))] == ["*NaN", "*±0", "*3"]
    assert title(lw.show(expected, against=expected)) == "all 32 elements have the same bits"


@pytest.mark.parametrize("shape", [(), (37,), (100_001,), (1000, 300), (3, 50, 70), (5, 7, 600, 2)])
def test_the_map_of_any_diff_accounts_for_every_difference(shape):
    actual = np.zeros(shape, np.uint8)
    actual.flat[[0, actual.size // 3, -1]] = 1
    (grid,) = lw.show(actual, against=np.zeros_like(actual))._panels
    counts = [1 if cell.text == "≠" else int(cell.text) for row in grid.cells for cell in row if cell.marked]
    assert sum(counts) == actual.sum() and max(len(grid.rows), len(grid.columns)) <= 128
