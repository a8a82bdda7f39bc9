import numpy as np
import pytest

from lanewise import LanewiseError, Layout, prove_layout
from lanewise.specs.data import read_table
from lanewise.specs.fragments import (
    MMAS,
    WMMAS,
    Fragment,
    byte_matrix_fragment,
    matrix_fragment,
    matrix_suppliers,
    mma_form,
    scale_suppliers,
    wgmma_accumulator,
    wmma_fragment,
)
from lanewise.specs.types import TYPES

G, Q = np.divmod(np.arange(32)[:, None], 4)


def rows_and_columns(fragment):
    return np.divmod(fragment.table, fragment.shape[-1])


def same(found, *expected):
    return all((a == b).all() for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize(("shape", "registers"), [("m16n8k16", (4, 2, 4)), ("m16n8k8", (2, 1, 4))])
def test_half_precision_fragments_follow_the_isa(shape, registers):
    form = mma_form(shape, "f16")
    c = form.c(TYPES["f32"])
    assert (form.a.registers, form.b.registers, c.registers) == registers
    i = np.arange(form.a.slots)
    assert same(rows_and_columns(form.a), G + 8 * (i // 2 % 2), 2 * Q + i % 2 + 8 * (i // 4))
    i = np.arange(form.b.slots)
    assert same(rows_and_columns(form.b), 2 * Q + i % 2 + 8 * (i // 2), G)
    i = np.arange(4)
    assert same(rows_and_columns(c), G + 8 * (i // 2), 2 * Q + i % 2)


def test_every_slot_holds_one_element_and_every_element_has_one_slot():
    for form in MMAS:
        for fragment in (form.a, form.b, *map(form.c, form.accumulators)):
            assert len(fragment.table) == 32
            assert sorted(fragment.table.flat) == list(range(np.prod(fragment.shape)))


def test_wmma_fragments_cover_their_matrices():
    for (shape, element), form in WMMAS.items():
        for operand, kind in (("a", element), ("b", element), ("c", form.accumulators[-1])):
            fragment = wmma_fragment(operand, shape, kind)
            assert len(fragment.table) == 32
            assert set(fragment.table.flat) == set(range(np.prod(fragment.shape)))


def test_selectors_share_out_the_lanes():
    for form in MMAS:
        if form.sparse:
            lanes = [np.unique(form.metadata(selector).layout.holders()[0]) for selector in range(form.selectors)]
            assert sorted(np.concatenate(lanes)) == list(range(32))
            with pytest.raises(LanewiseError, match="selector"):
                form.metadata(form.selectors)


def test_matrix_moves_hold_rows_or_columns():
    i = np.arange(8)
    assert (matrix_fragment(4).table == 64 * (i // 2) + 8 * G + 2 * Q + i % 2).all()
    assert (matrix_fragment(4, trans=True).table == 64 * (i // 2) + 8 * (2 * Q + i % 2) + G).all()
    assert matrix_suppliers(2).holders()[0].ravel().tolist() == list(range(16))


def test_the_layouts_of_blackwell_s_instructions_are_proved_one_to_one():
    table, forms = read_table("fragments"), (mma_form("m16n8k32", "u8"), mma_form("m16n8k64", "u4"))
    fragments = [byte_matrix_fragment(shape, count) for shape in table["byte_matrix"] for count in (1, 2, 4)]
    fragments += [part for form in forms for part in (form.a, form.b, form.c(TYPES["f16"]), form.c(TYPES["f32"]))]
    for fragment in fragments:
        assert prove_layout(fragment.layout, one_to_one=True)
        assert len(fragment.table) == 32 and (fragment.table >= 0).all()
    for operand, layout in table["scales"].items():
        assert prove_layout(layout, one_to_one=True)
        assert sorted(scale_suppliers(operand).flat) == list(range(32))


def test_a_wgmma_accumulator_is_mma_tiles_side_by_side():
    i = np.arange(12)
    found = rows_and_columns(wgmma_accumulator(24, TYPES["f32"]))
    assert same(found, G + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * Q + i % 2)


def test_an_unknown_shape_is_refused_with_the_known_ones():
    with pytest.raises(LanewiseError, match="m16n8k4, m16n8k8"):
        mma_form("m16n8k16", "tf32")


def test_a_layout_of_the_wrong_size_is_no_fragment():
    with pytest.raises(LanewiseError):
        Fragment((16, 8), 16, Layout.parse("(8,4,2):(4L,1L,1)"))
