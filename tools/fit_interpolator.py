"""Fits specs/interpolator.toml to a GPU's results.

    python tools/fit_interpolator.py record tables.npz    # on a machine with a GPU
    python tools/fit_interpolator.py fit tables.npz specs/interpolator.toml

The unit truncates its sum, so each result bounds the sum from both sides. Least squares finds a row's slope and
curve nearly; the nearby integers are then tried until one base lies within the bounds at every offset.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lanewise.specs.interpolator import OFFSET_BITS, SCALE, TANH_FIRST_EXPONENT, TANH_INDEX_BITS, squares

HEADER = """\
# Written by tools/fit_interpolator.py from the results of Hopper cards. Do not edit.
# A row is [base, slope, curve]: its sum at an offset is base + slope * offset + curve * square(offset).
"""
REVOLUTIONS_PER_RADIAN = float(np.uint32(0x3E22F983).view(np.float32))

Bounds = tuple[np.ndarray, np.ndarray]


def binades(first: int, count: int = 1) -> np.ndarray:
    """Every f32 from 2^first up to 2^(first + count), as bits."""
    return np.arange(first + 127 << 23, first + count + 127 << 23, dtype=np.uint32)


def inputs() -> dict[str, np.ndarray]:
    angles = np.arange(1 << 23) / 2**25 / REVOLUTIONS_PER_RADIAN
    nearest = angles.astype(np.float32)
    tanh = [binades(TANH_FIRST_EXPONENT + i)[:: 1 << 6 - bits] for i, bits in enumerate(TANH_INDEX_BITS)]
    return {
        "ex2": binades(0),
        "lg2": binades(-1, 2),
        "rcp": binades(0),
        "rsqrt": binades(0, 2),
        "sqrt": binades(0, 2),
        "sin": nearest.view(np.uint32) + (nearest < angles),  # the first angle at each position in a quadrant
        "tanh": np.concatenate(tanh),
    }


def record(path: str) -> None:
    from check_approximate import results_on_gpu

    np.savez_compressed(path, **{name: results_on_gpu(f"{name}.approx.f32", x) for name, x in inputs().items()})


def bounds(results: np.ndarray, scale: int = SCALE) -> Bounds:
    """The least and the greatest sum that truncates to each result's magnitude."""
    magnitude = results & 0x7FFFFFFF
    low, beyond = (np.ceil(bits.view(np.float32) * np.float64(2**scale)) for bits in (magnitude, magnitude + 1))
    return low.astype(np.int64), beyond.astype(np.int64) - 1


def segments(name: str, results: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each row, the offsets and the bounds on their sums."""
    if name == "lg2":
        # Results on [1, 2) show the low bits of the first rows, and results on [1/2, 1) those of the last.
        below, above = np.split(results, 2)
        low, high = bounds(above)
        least, most = bounds(below)
        low, high = np.maximum(low, 2**SCALE - 1 - (most | 15)), np.minimum(high | 15, 2**SCALE - 1 - least)
    else:
        low, high = bounds(results, SCALE - 1 if name == "ex2" else SCALE)  # ex2 was recorded on [1, 2)
    offsets = np.arange(0, 1 << OFFSET_BITS, 2 if name == "rcp" else 1)  # rcp has 16 bits left for its offset
    for start in range(0, len(low), len(offsets)):
        skip = int(start == 0 and name in ("lg2", "rsqrt"))  # the result for 1 does not come from the rows
        part = slice(start + skip, start + len(offsets))
        yield offsets[skip:], low[part], high[part]


def fit_row(offsets: np.ndarray, low: np.ndarray, high: np.ndarray) -> list[int]:
    square = squares()[offsets].astype(np.int64)
    terms = np.stack([np.ones_like(offsets), offsets, square], axis=1)
    _, *estimate = np.linalg.lstsq(terms, (low + high) / 2 - low[0], rcond=None)[0]
    for step in (32, 16, 8, 4, 2, 1):  # the hardware's coefficients are short, so the coarsest that fit are its own
        nearby = [[(round(value / step) + change) * step for change in (0, -1, 1)] for value in estimate]
        for slope, curve in itertools.product(*nearby):
            rest = slope * offsets + curve * square
            base = (low - rest).max()
            if base <= (high - rest).min():
                return [int(base), slope, curve]
    raise SystemExit(f"no row fits near slope {estimate[0]:.1f} and curve {estimate[1]:.1f}")


def fit(tables: str, output: str) -> None:
    text = HEADER
    for name, results in np.load(tables).items():
        rows = [fit_row(*segment) for segment in segments(name, results)]
        text += f"\n{name} = [\n" + "".join(f"    {row},\n" for row in rows) + "]\n"
        print(f"{name}: {len(rows)} rows fit all {len(results):,} results")
    Path(output).write_text(text)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["record", tables]:
            record(tables)
        case ["fit", tables, output]:
            fit(tables, output)
        case _:
            raise SystemExit(__doc__)
