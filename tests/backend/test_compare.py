import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.compare import compare


def test_bits_decide_rather_than_values():
    nan = np.float32([np.nan])
    assert not compare({"x": nan}, {"x": nan.copy()})
    assert compare({"x": nan}, {"x": -nan}).buffers[0].max_ulps is None
    assert str(compare({"x": np.float32([0])}, {"x": np.float32([-0.0])})).endswith("zeros of opposite sign")


def test_a_difference_is_one_line_with_the_first_element():
    expected = np.ones((4, 6), np.float16)
    actual = expected.copy()
    actual[1, 2], actual[2, 4] = 1.002, 2
    difference = compare({"c": actual}, {"c": expected}, "GPU")
    assert str(difference) == "2 of 24 elements differ; c[1, 2] is 1.002 (0x3c02), GPU 1.0 (0x3c00): 2 ulps apart"
    assert difference.details().startswith("c: 2 of 24 differ, within [1:3, 2:5], by at most 1024 ulps")


@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_ulps_are_counted_across_zero(dtype):
    tiny = np.array([ml_dtypes.finfo(dtype).smallest_subnormal], dtype)
    assert compare({"x": tiny}, {"x": -tiny}).buffers[0].max_ulps == 2


def test_assert_same_bits_explains_and_never_passes_vacuously():
    lw.assert_same_bits(np.float32([1]), np.uint32([0x3F800000]))
    with pytest.raises(AssertionError, match=r"array\[1\] is 1 \(0x01\), expected 3 \(0x03\)"):
        lw.assert_same_bits(np.int8([0, 1]), np.int8([0, 3]))
    for actual, expected in ((np.zeros(2), np.zeros(1)), (np.zeros(2), np.zeros(2, np.int64)), ({}, {})):
        with pytest.raises(lw.LanewiseError):
            lw.assert_same_bits(actual, expected)
