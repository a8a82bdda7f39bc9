import pickle
import random

import numpy as np
import pytest

from lanewise import LanewiseError, Layout, Swizzle
from lanewise.specs.banks import conflict_degree, phase_degrees
from lanewise.specs.layouts.expressions import parse_expression

A = Layout.parse("(2,8,2,4,2):(2,4L,4,1L,1)")


def places(layout, shape):
    """(thread, m) of each element's first holder, in the shape."""
    return np.stack(layout.holders(), -1)[:, 0].reshape(*shape, 2)


def test_digits_times_strides_go_to_their_axes():
    layout = Layout.parse("(8,4,2):(4L,1L,1) + R(2):(2W) + 6 + 1W")
    assert layout(8 * 3 + 5, copy=1) == {"m": 7, "laneid": 14, "wid_in_wg": 3}
    assert layout.holder(8 * 3 + 5) == (32 + 14, 7)
    assert layout.at((8, 8), (3, 5)) == layout(8 * 3 + 5)


def test_swizzle_mode_3_tiles_columns_and_then_xors():
    layout = Layout.swizzled((1, 8, 128), 3, 2)
    elements = [(0, 1, 0), (0, 1, 8), (0, 0, 64), (0, 3, 70)]
    assert [layout.at((1, 8, 128), element)["m"] for element in elements] == [72, 64, 512, 734]


@pytest.mark.parametrize("mode", range(4))
@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_swizzle_modes_act_on_bytes(mode, itemsize):
    width = 16 * 2**mode // itemsize
    matrix, row, column = np.indices((2, 12, 128))
    byte = (matrix * 12 * 128 + column // width * 12 * width + row * width + column % width) * itemsize
    offsets = places(Layout.swizzled((2, 12, 128), mode, itemsize), (2, 12, 128))[..., 1]
    assert (offsets * itemsize == byte ^ (byte >> 7 & 2**mode - 1) << 4).all()


def test_cute_modes_are_dimensions_whose_first_extent_is_fastest():
    layout = Layout.parse("Sw<1,0,-3> o _0 o (_3,(_2,_3)):(_3,(_12,_1))")
    assert [layout.at((3, 6), (1, column))["m"] for column in range(6)] == [3 ^ 8, 15 ^ 8, 4, 16, 5 ^ 8, 17 ^ 8]


@pytest.mark.parametrize(
    "text",
    [
        "(8,4,2):(4L,1L,1)",
        "Swizzle<3,3,3> o (8,64):(pitch,1) + (16 * k)",
        "(2,4):(-1@warpid,1T) + R(2):(1) + 3 + -2L",
        "():()",
    ],
)
def test_a_layout_is_a_value_that_prints_as_it_parses(text):
    layout = Layout.parse(text)
    assert str(layout) == text
    assert {layout, Layout.parse("\ufeff " + text.replace(",", " ,\r\n")), pickle.loads(pickle.dumps(layout))} == {
        layout
    }


@pytest.mark.parametrize(
    "text",
    ["", "(8,4)", "(8,4):(1)", "(8,4):(1,2", "(0):(1)", "(n):(1)", "(8):(1Q)", "(8):(1@x)", "(8):(1.5)", "(8):(1//0)",
     "Swizzle<3,3> o 8:1", "Swizzle<3,3,2> o 8:1", "(8):(1) +", "(8):(2**999)", "(" * 500 + "8" + ")" * 500 + ":1", 8],
)  # fmt: skip
def test_bad_notation_is_a_clear_error(text):
    with pytest.raises(LanewiseError):
        Layout.parse(text)


def test_the_same_code_runs_on_z3_terms():
    import z3

    index, pitch = z3.BitVecs("index pitch", 32)
    row, column = index >> 3, index & 7
    offset = Layout([(8, pitch), (8, 1)], swizzle=Swizzle(1, 2, 3)).at((8, 8), (row, column))["m"]
    at = z3.substitute(offset, (index, z3.BitVecVal(29, 32)), (pitch, z3.BitVecVal(12, 32)))
    assert z3.simplify(at).as_long() == (3 * 12 + 5) ^ 4


def test_binding_gives_names_their_values():
    assert Layout.parse("(4,8):(2*p,1) + k").bind(p=8, k=3) == Layout.parse("(4,8):(16,1) + 3")


def test_regrouping_merging_permuting_and_slicing_keep_the_map():
    rng, sliced = random.Random(0), 0
    for _ in range(300):
        groups = [
            [
                (rng.choice((1, 2, 3, 4)), rng.choice((1, 2, 4, 8, -3)), rng.choice(("m", "m", "laneid")))
                for _ in range(3)
            ]
            for _ in range(2)
        ]
        shape = tuple(int(np.prod([extent for extent, _, _ in group])) for group in groups)
        layout = Layout(groups[0] + groups[1], offset={"m": 100}, swizzle=Swizzle(1, 1, 2))
        expected = places(layout, shape)
        assert (places(layout.merged(), shape) == expected).all()
        assert (places(layout.merged().regrouped(shape), shape) == expected).all()
        assert (places(layout.permuted(shape, (1, 0)), shape[::-1]) == expected.transpose(1, 0, 2)).all()
        origin = [rng.randrange(extent) for extent in shape]
        extents = [rng.randint(1, extent - start) for extent, start in zip(shape, origin, strict=True)]
        try:
            part = layout.sliced(shape, origin, extents)
        except LanewiseError:
            continue
        sliced += 1
        assert (places(part, extents) == expected[origin[0] :, origin[1] :][: extents[0], : extents[1]]).all()
    assert sliced > 100


def test_a_slice_at_a_symbolic_origin_needs_it_to_be_aligned():
    whole, origin = Layout.swizzled((8, 128), 3, 2), (0, parse_expression("16 * k"))
    assert whole.sliced((8, 128), origin, (8, 16), aligned=True).bind(k=5) == whole.sliced((8, 128), (0, 80), (8, 16))
    with pytest.raises(LanewiseError, match="cuts across"):
        whole.sliced((8, 128), origin, (8, 16))


def test_tiles_follow_the_grids_layout():
    tiled = places(A.tiled((16, 16), Layout.parse("(2,3):(1W,1)"), (2, 3)), (32, 48))
    assert (tiled[16:, 32:] == places(A, (16, 16)) + np.array([32, 16])).all()


@pytest.mark.parametrize("text", [str(A), "(3,5):(-7,1) + 20 + R(2):(3L) + 1L", "Swizzle<2,1,2> o (4,2,8):(8,1W,1)"])
def test_element_inverts_holder(text):
    layout = Layout.parse(text)
    assert (layout.element(*layout.holders()) == np.arange(layout.size)[:, None]).all()


def test_a_layout_that_is_not_one_to_one_has_no_inverse():
    layout = Layout.parse("(4,8):(4,1)")
    for inverse in (layout.table, lambda: layout.element(0, 0)):
        with pytest.raises(LanewiseError):
            inverse()


def test_bank_degrees_equal_a_count_of_words():
    rng = np.random.default_rng(0)
    for size in (1, 2, 4, 8, 16):
        addresses, active = rng.integers(0, 200, (20, 32)) * size, rng.random((20, 32)) < 0.8
        lanes = min(32, 128 // size)
        for phase, taking_part, degree in zip(
            addresses.reshape(-1, lanes),
            active.reshape(-1, lanes),
            phase_degrees(addresses, size, active).ravel(),
            strict=True,
        ):
            words = {(address + byte) // 4 for address in phase[taking_part] for byte in range(size)}
            assert degree == max(sum(word % 32 == bank for word in words) for bank in range(32))
    assert conflict_degree(np.zeros(32, int), 4) == 1
