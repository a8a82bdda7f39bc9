import numpy as np
import pytest

from lanewise.lang.dispatch import DispatchError
from lanewise.specs.fragments import mma_form
from lanewise.specs.layouts.layout import Layout
from lanewise.verify.copies.deliveries import byte_offsets
from support.copies import Copy, registers, run_time, shared

# Who holds the data, by name: the shape, the layout, and whether a row-major tile needs .trans.
DATA = {
    "H": ((8, 32), "(8,4,4,2):(4L,2,1L,1)", False),
    "HT": ((8, 32), "(4,2,4,8):(1L,1,2,4L)", True),
    "V": ((32, 8), "(4,8,4,2):(2,4L,1L,1)", False),
    "G": ((16, 16), "(2,8,2,4,2):(4,4L,2,1L,1)", False),
    "A": ((16, 16), "(2,8,2,4,2):(2,4L,4,1L,1)", False),
    "WG": ((8, 128), "(4,2,4,4,8):(1L,1,1W,2,4L)", True),
}
# Who supplies the addresses. Taken for data layouts, these would misplace nearly every element.
SUPPLIERS = [
    ((8, 32), "(8,4,8):(1L,8L,1)"),
    ((32, 8), "(32,8):(1L,1)"),
    ((16, 16), "(8,2,2,8):(1L,16L,8L,1)"),
    ((16, 16), "(2,8,2,8):(16L,1L,8L,1)"),
    ((8, 128), "(8,4,4,8):(1L,1W,8L,1)"),
]
H = registers(*DATA["H"][:2])
both_ways = pytest.mark.parametrize("instruction", ["ldmatrix", "stmatrix"])


def between(fragment, tile, instruction, **options):
    scope, threads = ("warpgroup", 128) if "wid_in_wg" in fragment.layout.axes else ("warp", 32)
    ends = (fragment, tile) if instruction == "ldmatrix" else (tile, fragment)
    return Copy(*ends, scope, (threads, 1, 1), options=options)


def spelling(instruction, count=4, trans=False):
    return f"{instruction}.sync.aligned.m8n8.x{count}{'.trans' * trans}.shared.b16"


def refusal(copy):
    with pytest.raises(DispatchError) as caught:
        copy.dispatch()
    return str(caught.value)


def reasons(copy, variant):
    """What the error says about one variant, and about the call as a whole."""
    with pytest.raises(DispatchError) as caught:
        copy.dispatch()
    explanation = caught.value.explanation
    return " ".join([*explanation.objections, *(str(a) for a in explanation.attempts if a.variant == variant)])


@both_ways
@pytest.mark.parametrize("name", DATA)
def test_a_data_layout_gets_one_instruction_with_trans_and_matrix_order_derived(name, instruction):
    shape, layout, trans = DATA[name]
    copy = between(registers(shape, layout), shared(shape), instruction)
    attempt = copy.run()
    assert (attempt.variant, attempt.instructions) == (
        f"{copy.scope}_{instruction}",
        {spelling(instruction, 4, trans): 1},
    )
    copy.arch = "sm_100a"
    assert copy.dispatch().instructions == attempt.instructions


@both_ways
@pytest.mark.parametrize(("shape", "layout"), SUPPLIERS)
def test_an_address_layout_is_refused_by_the_matrix_variants_and_copied_in_vectors(shape, layout, instruction):
    copy = between(registers(shape, layout), shared(shape), instruction)
    assert copy.run().variant == "vector"
    for trans in (None, False, True):
        copy.options = {"variant": f"{copy.scope}_{instruction}", "trans": trans}
        assert "would share one 16-byte row" in refusal(copy)


def test_an_explicit_trans_must_agree_with_the_layouts():
    assert between(H, shared((8, 32)), "ldmatrix", trans=False).run().variant == "warp_ldmatrix"
    assert "the layouts need trans=False" in refusal(between(H, shared((8, 32)), "ldmatrix", trans=True))


def test_the_address_comes_from_the_lanes_row_and_matrix():
    copy = between(H, shared((8, 32)), "ldmatrix")
    copy.dispatch()
    steps = {(i.opcode, getattr(i.operands[-1], "value", None)) for i in copy.target.prologue}
    assert {("and", 7), ("shr", 3)} <= steps
    assert len(copy.target.code) == 1


@pytest.mark.parametrize(("name", "instruction"), [("HT", "stmatrix"), ("H", "ldmatrix")])
def test_a_swizzled_tile_gets_an_xor_that_depends_on_the_thread(name, instruction):
    tile = shared((1, 8, 128), Layout.swizzled((1, 8, 128), 3, 2), extents=(8, 32))
    copy = between(registers(*DATA[name][:2]), tile, instruction)
    assert copy.run().variant == f"warp_{instruction}"
    assert any(i.opcode == "xor" for i in copy.target.prologue)
    assert copy.attempt.conflicts()


@pytest.mark.parametrize("name", ["HT", "V", "G"])
def test_transposing_both_views_changes_no_instruction(name):
    (rows, columns), layout, _ = DATA[name]
    plain = between(registers((rows, columns), layout), shared((2, rows, columns), extents=(rows, columns)), "stmatrix")
    turned = registers((columns, rows), Layout.parse(layout).permuted((rows, columns), (1, 0)))
    strides = Layout.strided((2, columns, rows), (256, 1, columns))
    other = between(turned, shared((2, columns, rows), strides, extents=(columns, rows)), "stmatrix")
    assert plain.run().instructions == other.run().instructions
    addresses = [row_offsets(copy) for copy in (plain, other)]
    assert np.array_equal(*addresses)


def row_offsets(copy):
    result = copy.attempt.result
    return byte_offsets(result.claim, [item.access for item in result.touched], {})


def test_transposing_only_the_buffer_is_an_error():
    assert "matching extents" in refusal(between(H, shared((32, 8), "(32,8):(1,32)"), "stmatrix"))


@both_ways
@pytest.mark.parametrize(
    ("matrices", "counts"), [(1, {1: 1}), (2, {2: 1}), (5, {4: 1, 1: 1}), (7, {4: 1, 2: 1, 1: 1}), (8, {4: 2})]
)
def test_a_tile_takes_the_widest_instructions_that_it_fills(matrices, counts, instruction):
    shape = (8, 8 * matrices)
    attempt = between(registers(shape, f"(8,{matrices},4,2):(4L,2,1L,1)"), shared(shape), instruction).run()
    assert attempt.instructions == {spelling(instruction, count): times for count, times in counts.items()}


@pytest.mark.parametrize(
    ("instruction", "arch", "message"), [("ldmatrix", "sm_70", "sm_75"), ("stmatrix", "sm_80", "sm_90")]
)
def test_the_architecture_gates(instruction, arch, message):
    copy = between(H, shared((8, 32)), instruction, variant=f"warp_{instruction}")
    copy.arch = arch
    assert f"{instruction} requires {message}" in refusal(copy)


def test_sm_80_stores_a_fragment_in_vectors():
    copy = between(H, shared((8, 32)), "stmatrix")
    copy.arch = "sm_80"
    assert copy.run().instructions == {"st.shared.b32": 4}


def test_stores_that_stmatrix_cannot_do_say_why():
    bare = registers((8,), None)
    assert "warp_stmatrix" in refusal(Copy(shared((8, 32)), bare))
    assert "warp_stmatrix" in refusal(Copy(shared((8, 32)), bare, "cta"))
    assert "b16" in reasons(Copy(shared((8, 32), dtype="f32"), registers((8,), None, "f32")), "warp_stmatrix")
    assert "no lane axis" in reasons(Copy(shared((8, 40)), registers((8, 40), "(8,40):(40,1)")), "warp_stmatrix")
    half = between(H, shared((8, 32)), "stmatrix", active={"laneid": (0, 16)})
    assert "all lanes active: the branches around the copy narrow laneid" in reasons(half, "warp_stmatrix")
    two = between(registers(*DATA["WG"][:2]), shared((8, 128)), "stmatrix", active={"wid_in_wg": (0, 2)})
    assert "all lanes active: the branches around the copy narrow wid_in_wg" in reasons(two, "warpgroup_stmatrix")


def test_a_branch_on_the_warp_does_not_narrow_a_warp():
    copy = between(H, shared((8, 32)), "ldmatrix", active={"warpid": (3, 4)})
    copy.block = (128, 1, 1)
    assert copy.run().variant == "warp_ldmatrix"


@both_ways
@pytest.mark.parametrize(
    ("tile", "why"),
    [
        (shared((8, 32), "(8,32):(64,2)"), "offsets [0, 2, 4"),
        (shared((8, 32), "(8,32):(36,1)"), "lane 1's row starts at byte 72"),
        (shared((8, 40), origin=(0, 4), extents=(8, 32)), "lane 0's row starts at byte 8"),
        (shared((8, 32), "Swizzle<2,2,3> o (8,32):(32,1)"), "would share one 16-byte row"),
        (shared((8, 32), "(8,8,4):(4,32,1)"), "would share one 16-byte row"),
    ],
)
def test_rows_that_are_split_or_misaligned_fall_back_and_are_still_right(tile, why, instruction):
    assert between(H, tile, instruction).run().variant in ("vector", "scalar")
    assert why in refusal(between(H, tile, instruction, variant=f"warp_{instruction}"))


def test_overlapping_rows_can_be_read_but_not_written():
    tile = shared((8, 32), "(8,32):(8,1)")
    assert between(H, tile, "ldmatrix").run().variant == "vector"
    assert "tile[0, 8] and tile[1, 0] are both at offset 8" in refusal(between(H, tile, "stmatrix"))


@both_ways
@pytest.mark.parametrize(
    ("fragment", "tile", "why"),
    [
        (H, shared((8, 48), origin=(0, 24), extents=(8, 32)), "index 55 is out of range"),
        (H, shared((8, 32), "(8,32):(40,1)", capacity=256), "out of bounds"),
        (registers(*DATA["H"][:2], slots=6), shared((8, 32)), "too few registers"),
        (H, shared((8, 32), dtype="f16"), "a copy does not convert"),
        (registers((8, 32), "(8,4,4,2):(4L,1,1L,1)"), shared((8, 32)), "are both in lane 0, slot 1"),
        (registers((8, 32), "(8,4,4,2):(8L,2,1L,1)"), shared((8, 32)), "laneid 59, outside 0..31"),
    ],
)
def test_a_copy_that_cannot_be_right_is_refused(fragment, tile, why, instruction):
    assert why in refusal(between(fragment, tile, instruction))


@both_ways
@pytest.mark.parametrize(
    "fragment",
    [
        registers((8, 64), "(8,8,4,2):(4L,2,1L,1)", origin=(0, 32), extents=(8, 32)),
        registers((8, 32), "(8,4,4,2):(4L,2,1L,1) + 3"),
        registers((8, 32), "(8,4,4,2):(4L,1,1L,4)"),
        registers((8, 32), "(8,4,4,2):(-4L,-2,1L,1) + 6 + 28L"),
        registers((8, 32), "(8,2,2,4,2):(4L,2W,2,1L,1)"),
        registers((8, 32), "(8,4,4,2):(4L,2,1L,1) + R(4):(1W)"),
    ],
    ids=["slice", "odd slots", "scattered slots", "reversed", "every other warp", "replicated over warps"],
)
def test_any_slots_and_warps_are_solved_for(fragment, instruction):
    assert between(fragment, shared((8, 32)), instruction).run().variant.endswith(instruction)


@both_ways
def test_replicas_within_a_warp_are_left_to_other_variants(instruction):
    fragment = registers((4, 8), "(4,4,2):(4L,1L,1) + R(2):(16L)")
    assert between(fragment, shared((4, 8)), instruction).run().variant == "vector"


@both_ways
@pytest.mark.parametrize(("name", "block"), [("H", (8, 8, 1)), ("WG", (16, 16, 1))])
def test_lanes_follow_the_linear_thread_id(name, block, instruction):
    shape, layout, _ = DATA[name]
    copy = between(registers(shape, layout), shared(shape), instruction)
    copy.block = block
    assert copy.run().variant.endswith(instruction)


def test_a_cta_loads_mma_operands_from_a_swizzled_stage_with_few_address_instructions():
    operand = mma_form("m16n8k16", "bf16").a.layout
    layout = operand.tiled((16, 16), Layout.parse("(2,4,4):(2@warpid,4,1) + R(2):(1@warpid)"), (8, 4))
    stage = (run_time(0, "stage"), 0, 0)
    tile = shared((2, 128, 64), Layout.swizzled((2, 128, 64), 3, 2), origin=stage, extents=(128, 64))
    copy = Copy(registers((128, 64), layout), tile, "cta", (128, 1, 1), values=(1, 0, 0))
    assert copy.run().instructions == {spelling("ldmatrix"): 16}
    assert len(copy.target.code) <= 16 + 4
    assert copy.attempt.conflicts()
