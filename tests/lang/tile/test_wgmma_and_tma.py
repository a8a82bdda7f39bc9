"""On sm_90 a tile kernel uses wgmma and TMA where they fit, and keeps its bits."""

import numpy as np
import pytest

import lanewise as lw
import lanewise.tile as lt
from support.kernels import run
from support.tile_products import check_random_products


def product(a, b, c, tile: lt.const, dtype: lt.const):
    m, n, k = tile
    acc = lt.zeros((m, n), c.dtype)
    for step in range(lt.num_tiles(a, 1, (m, k))):
        x, y = lt.load(a, (0, step), (m, k), padding=0), lt.load(b, (step, 0), (k, n), padding=0)
        acc = lt.mma(x.astype(dtype), y.astype(dtype), acc)
    lt.store(c, (0, 0), acc)


def data(shape, dtype, seed):
    numbers = np.random.default_rng(seed).standard_normal(shape) * (1 if dtype.is_float else 30)
    return (numbers.astype(np.float16) if dtype is lw.tf32 else numbers).astype(dtype)


def uses(launch):
    return {name for name, word in (("wgmma", "wgmma.mma_async"), ("tma", "bulk.tensor")) if word in launch.kernel.ptx}


BOTH = {"wgmma", "tma"}


@pytest.mark.parametrize(
    ("tile", "warps", "dtype", "accumulator", "orders", "expected"),
    [
        ((64, 16, 64), 4, lw.f16, lw.f16, "CF", BOTH),
        ((128, 64, 16), 8, lw.bf16, lw.f32, "FC", BOTH),
        ((64, 128, 128), 8, lw.f16, lw.f32, "CC", BOTH),
        ((64, 32, 64), 4, lw.i8, lw.i32, "CF", BOTH),
        ((64, 32, 64), 4, lw.i8, lw.i32, "CC", {"tma"}),
        ((64, 32, 64), 4, lw.e4m3, lw.f32, "CF", {"tma"}),
        ((32, 32, 32), 4, lw.f16, lw.f32, "CC", {"tma"}),
        ((64, 32, 32), 2, lw.f16, lw.f32, "CC", {"tma"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_a_product_equals_lw_mma_without_bank_conflicts(tile, warps, dtype, accumulator, orders, expected):
    m, n, k = tile
    a = np.asarray(data((m, 4 * k), dtype, 0), order=orders[0])[: m - 3, : 4 * k - 5]
    b = np.asarray(data((4 * k, n), dtype, 1), order=orders[1])[: 4 * k - 5]
    c = np.zeros((m - 3, n), accumulator)
    launch = run(lt.kernel(product, warps=warps), 1, a, b, c, tile, dtype, twin=False)
    report = lw.check(launch, schedules=0)
    assert uses(launch) == expected and report.clean
    assert "wgmma" not in expected or not [note for note in report.notes if note.kind == "bank-conflict"]
    lw.assert_same_bits(c, lw.mma(a, b, np.zeros_like(c), arch="sm_90"))


def test_tf32_uses_wgmma_once_it_is_staged_along_k():
    @lt.kernel
    def once(a, b, c):
        x, y = (lt.load(each, (0, 0), (64, 32)).astype(lw.tf32) for each in (a, b))
        lt.store(c, (0, 0), lt.mma(x, y.T, lt.zeros((64, 64))))

    a, b, c = data((64, 32), lw.tf32, 0), data((64, 32), lw.tf32, 1), np.zeros((64, 64), np.float32)
    assert uses(run(once, 1, a, b, c, clean=True, twin=False)) == {"wgmma"}
    lw.assert_same_bits(c, lw.mma(a, b.T, np.zeros_like(c), arch="sm_90"))


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[:, :68].copy()[:, :64],
        lambda a: a[:, 4:68],
        lambda a: a[::-1, :64],
        lambda a: np.broadcast_to(a[0, :64], (64, 64)),
    ],
    ids=["pitch", "start", "backwards", "broadcast"],
)
def test_an_array_that_has_no_tensor_map_comes_by_cp_async(view):
    a, b, c = view(data((64, 72), lw.f16, 0)), data((64, 32), lw.f16, 1), np.zeros((64, 32), np.float32)
    launch = run(lt.kernel(product), 1, a, b, c, (64, 32, 32), lw.f16, twin=False)
    assert lw.check(launch, schedules=0).clean
    assert uses(launch) == BOTH and sum(isinstance(argument, lw.TensorMap) for argument in launch.args) == 1
    lw.assert_same_bits(c, lw.mma(a, b, np.zeros_like(c), arch="sm_90"))


def test_an_array_that_the_kernel_stores_to_does_not_come_by_tma():
    @lt.kernel
    def squared(a, c):
        lt.store(a, (0, 0), -lt.load(a, (0, 0), (64, 64)))
        product(a, a, c, (64, 64, 32), lw.f16)

    a, c = data((64, 64), lw.f16, 0), np.zeros((64, 64), np.float32)
    assert uses(run(squared, 1, a, c, clean=True, twin=False)) == {"wgmma"}
    lw.assert_same_bits(c, lw.mma(a, a, np.zeros_like(c), arch="sm_90"))


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_other_cards_get_neither(arch):
    a = np.zeros((64, 64), np.float16)
    assert not uses(lt.kernel(product).launch(1, a, a, np.zeros((64, 64), "f"), (64, 64, 32), lw.f16, arch=arch))


@pytest.mark.parametrize("seed", [16, 20, 47, 53])
def test_loops_that_are_left_early_and_sums_of_their_results_keep_their_bits(seed):
    ptx = check_random_products(seed)
    assert "wgmma.mma_async" in ptx and "bulk.tensor" in ptx
