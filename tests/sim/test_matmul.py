"""lw.mma's contract."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.numerics.tensor.reference import dot
from lanewise.specs.architectures import architecture
from lanewise.specs.arithmetic import arithmetic
from lanewise.specs.types import TYPES

RULE = arithmetic(architecture("sm_80"), "mma", TYPES["f16"], TYPES["f16"], TYPES["f32"])


def normal(shape, dtype, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def reference(a, b, c):
    x, y = a.view(np.uint16)[..., None, :], b.view(np.uint16).swapaxes(-1, -2)[..., None, :, :]
    return dot(x, y, c.view(np.uint32), RULE).view(np.float32)


@pytest.mark.parametrize(
    ("a", "b", "c"),
    [
        ((1, 1), (1, 1), (1, 1)),
        ((17, 150), (150, 265), (17, 265)),
        ((3, 5, 20), (20, 7), (5, 7)),
        ((5, 20), (3, 20, 7), (3, 5, 7)),
        ((2, 1, 20, 9), (3, 9, 10), (2, 3, 20, 10)),
        ((5, 20), (20, 7), (4, 5, 7)),
        ((5, 20), (20, 7), (7,)),
        ((2500, 1, 8), (2500, 8, 1), (2500, 1, 1)),
    ],
)
def test_any_sizes_and_batches_broadcast(a, b, c):
    a, b, c = normal(a, np.float16, 1), normal(b, np.float16, 2), normal(c, np.float32, 3)
    d, expected = lw.mma(a, b, c), reference(a, b, c)
    assert (d.shape, d.dtype, d.tobytes()) == (expected.shape, np.float32, expected.tobytes())


def test_views_and_read_only_arrays_are_taken_and_left_alone():
    a, b, c = normal((32, 32), np.float16).T, normal((64, 16), np.float16)[::-2], normal((32, 16), np.float32)
    before = c.copy()
    a.flags.writeable = False
    d = lw.mma(a, b, c)
    assert d.tobytes() == reference(a, b, before).tobytes()
    assert (c == before).all() and not np.shares_memory(c, d)


def test_empty_sizes_give_c():
    c = normal((2, 3), np.float32)
    assert (lw.mma(np.zeros((2, 0), np.float16), np.zeros((0, 3), np.float16), c) == c).all()
    assert lw.mma(np.zeros((0, 2, 4), np.float16), np.zeros((4, 3), np.float16), c).shape == (0, 2, 3)


@pytest.mark.parametrize(
    ("left", "right"), [(np.int8, np.uint8), (np.uint8, np.uint8), (ml_dtypes.int4, ml_dtypes.uint4)]
)
def test_integers_are_exact_and_wrap(left, right):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 256, (5, 3000)).astype(left), rng.integers(-128, 256, (3000, 4)).astype(right)
    c = rng.choice([-(2**31), 2**31 - 1], (5, 4)).astype(np.int32)
    expected = (a.astype(np.int64) @ b.astype(np.int64) + c).astype(np.int32)
    assert lw.mma(a, b, c).tobytes() == expected.tobytes()


def test_f64_is_a_chain_of_fused_multiply_adds():
    a, b, c = normal((3, 21), np.float64), normal((21, 2), np.float64), normal((3, 2), np.float64)
    expected = c.copy()
    for i, j, k in np.ndindex(3, 2, 21):
        expected[i, j] = Fraction(a[i, k]) * Fraction(b[k, j]) + Fraction(expected[i, j])
    assert lw.mma(a, b, c).tobytes() == expected.tobytes()


def test_fp8_types_may_be_mixed():
    a, b = np.array([[448, 1]], ml_dtypes.float8_e4m3fn), np.array([[2**-16], [57344]], ml_dtypes.float8_e5m2)
    assert lw.mma(a, b, np.zeros((1, 1), np.float32), arch="sm_90") == np.float32(57344 + 2**-8)


def test_torch_tensors_are_taken():
    torch = pytest.importorskip("torch")
    ones = torch.ones(2, 2, dtype=torch.bfloat16)
    assert (lw.mma(ones, ones, torch.ones(2, 2)) == 3).all()


HALF, SINGLE = np.zeros((2, 2), np.float16), np.zeros((2, 2), np.float32)
BRAIN, FP8 = HALF.astype(ml_dtypes.bfloat16), HALF.astype(ml_dtypes.float8_e5m2)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((HALF, BRAIN, SINGLE), TypeError, "float16 by bfloat16"),
        ((BRAIN, BRAIN, HALF), TypeError, "accumulate in float32"),
        ((HALF.astype(np.int16), HALF, SINGLE), TypeError, "a is int16"),
        ((HALF, [[1, 2], [3, 4]], SINGLE), TypeError, "b must be a numpy array"),
        ((HALF[0], HALF, SINGLE), ValueError, "two dimensions"),
        ((HALF, HALF[:1], SINGLE), ValueError, "2 columns"),
        ((HALF, HALF, np.zeros((2, 3), np.float32)), ValueError, "c has shape"),
        ((np.stack([HALF] * 2), np.stack([HALF] * 3), SINGLE), ValueError, "do not broadcast"),
        ((FP8, FP8, SINGLE, "sm_80"), ValueError, "requires sm_89"),
        ((HALF, HALF, SINGLE, "sm_80", "wgmma"), ValueError, "wgmma requires sm_90"),
        ((HALF, HALF, SINGLE, "sm_90", "tcgen05"), ValueError, "'mma' or 'wgmma'"),
        ((HALF, HALF, SINGLE, "hopper"), ValueError, "not an architecture"),
        ((*[np.zeros((2, 2))] * 3, "sm_90", "wgmma"), ValueError, "no form for float64"),
        ((*[np.zeros((2, 2))] * 3, "sm_75"), ValueError, "requires sm_80"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, kind, message):
    with pytest.raises(lw.LanewiseError, match=message) as caught:
        lw.mma(*arguments)
    assert isinstance(caught.value, kind)
