"""Random loops of products, compiled for sm_90 with wgmma and TMA and without. The two have to give the same bits."""

import random
from types import SimpleNamespace
from unittest import mock

import numpy as np

import lanewise as lw
import lanewise.tile as lt
from lanewise.lang.tile import staging

from .kernels import keep

TYPES = [(lw.f16, lw.f32)] * 4 + [
    (lw.f16, lw.f16),
    (lw.bf16, lw.f32),
    (lw.i8, lw.i32),
    (lw.tf32, lw.f32),
    (lw.e4m3, lw.f32),
]
PARTS = {
    "whole": lambda acc: acc,
    "extract": lambda acc: lt.extract(acc, (1, 0), (acc.shape[0] // 2, acc.shape[1])),
    "cat": lambda acc: lt.cat([acc, acc * 3], 1),
    "scan": lambda acc: lt.cumsum(acc, 1),
}


def operand(array, index, shape, how, dtype):
    if how == "transposed":
        return lt.load(array, index[::-1], shape[::-1], order="F").T.astype(dtype)
    tile = lt.load(array, index, shape, padding=1 if how == "padded" else 0).astype(dtype)
    return lt.where(lt.arange(shape[1]) != 3, tile, lt.zeros(shape, dtype)) if how == "computed" else tile


def products(a, b, c, sums, last, p: lt.const):
    m, n, k = p.mnk
    for i in range(lt.num_tiles(a, 0, (m, k))):
        acc, kept = lt.zeros((m, n), p.accumulator), operand(a, (i, 0), (m, k), p.left, p.dtype)
        for step in range(p.first, lt.num_tiles(a, 1, (m, k))):
            if p.leaves == "continue" and step == last:
                continue
            x = kept if p.is_chained else operand(a, (i, step), (m, k), p.left, p.dtype)
            acc = lt.mma(x, operand(b, (step, 0), (k, n), p.right, p.dtype), acc)
            if p.leaves == "break" and step + i == last:
                break
            if p.leaves == "return" and step == last and i == 1:
                return
        lt.store(c, (i, 0), acc)
        lt.store(sums, (i,), lt.sum(lt.sum(PARTS[p.part](acc), p.axis)))


def _array(generator, shape, dtype, seed):
    """Row-major or column-major, with an aligned pitch or not."""
    numbers = np.random.default_rng(seed)
    flipped, spare = generator.random() < 0.4, generator.choice([0, 0, 0, 0, 2, 1])
    rows, columns = shape[::-1] if flipped else shape
    whole = numbers.standard_normal((rows, -(-columns // 16) * 16 + spare)) * (1 if dtype.is_float else 30)
    array = whole.astype(dtype)[:, :columns]
    return array.T if flipped else array


def check_random_products(seed, schedules=0):
    """The PTX, or None if it needs more shared memory than there is, either way."""
    generator = random.Random(seed)
    choice = generator.choice
    (dtype, accumulator), warps = choice(TYPES), choice([4, 4, 4, 8, 8, 16, 2])
    m, n, k = mnk = choice([32, 64, 64, 128, 128, 256]), choice([16, 32, 64, 128]), choice([16, 32, 64, 128])
    ways = ["plain"] * 4 + ["transposed", "padded", "computed"]
    plan = SimpleNamespace(mnk=mnk, dtype=dtype, accumulator=accumulator, left=choice(ways), right=choice(ways))
    plan.first, plan.is_chained, plan.axis = choice([0, 0, 1]), generator.random() < 0.25, choice([0, 1])
    plan.leaves, plan.part = (
        choice([None, "break", "continue", "return"]),
        choice(["whole", *PARTS]),
    )
    rows, columns, depth = 2 * m - choice([0, 5]), n - choice([0, 3]), choice([1, 4, 5]) * k - choice([0, 7])
    a, b = _array(generator, (rows, depth), dtype, seed), _array(generator, (depth, columns), dtype, seed + 1)
    kernel, results = lt.kernel(products, warps=warps, stages=choice([1, 2, 3, 3, 4])), []
    for needs in ("sm_100a", "sm_90a"):
        c, sums = np.zeros((rows, columns), accumulator), np.zeros(2, accumulator)
        with mock.patch.object(staging, "INSTRUCTION_REQUIRES", {"wgmma": needs}):
            try:
                launch = kernel.launch(1, a, b, c, sums, 1, plan)
            except lt.TileUnsupportedFeatureError as error:
                assert "shared memory" in str(error) and not results, (plan, error)
                return None
        results.append({"c": c, "sums": sums})
        if len(results) == 2:
            keep(launch, tiles=True)
            report = lw.check(launch, schedules=schedules)
            notes = [note for note in report.notes if note.kind not in ("sectors", "bank-conflict")]
            assert report.clean and not notes, (plan, report)
        lw.simulate(launch, workers=1)
    lw.assert_same_bits(*results)
    return launch.kernel.ptx
