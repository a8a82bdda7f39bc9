"""Compares the approximate instructions on a GPU with the simulator's, on every input.

    python tools/check_approximate.py [SPELLING ...]

This is one part of `lanewise measure`. Exits 1 on any difference.
"""

import sys

from lanewise.backend.measure import approximate
from lanewise.backend.sides import Sides


def main(spellings: list[str]) -> int:
    sides, failed = Sides.with_gpu(), False
    for spelling in spellings or approximate.spellings(sides.arch):
        sweep = approximate.Sweep.of(spelling, sides.arch)
        runs = sweep.differing(sweep.checksums(sides), workers=None)
        verdict = f"differs in {len(runs)} runs, first from input {runs[0] * sweep.stride:#x}" if runs else "equal"
        print(f"{spelling:24} {sweep.runs * sweep.length:,} inputs: {verdict}", flush=True)
        failed |= bool(runs)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
