"""The tests' random loops of tile products, many more of them: python bench/random_products.py [COUNT [FIRST_SEED]]."""

import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.tile_products import check_random_products

if __name__ == "__main__":
    count, first = (*map(int, sys.argv[1:]), *(100, 0)[len(sys.argv) - 1 :])
    tally = Counter()
    for seed in range(first, first + count):
        try:
            ptx = check_random_products(seed, schedules=1)
        except Exception as error:
            tally["wrong"] += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
        else:
            tally.update(["same" if ptx else "large"])
            tally.update(word for word in ("mma_async", "bulk") if word in (ptx or ""))
    text = "{same} keep their bits and are clean, {mma_async} with wgmma and {bulk} with TMA; {large} do not fit; "
    print((text + "{wrong} are wrong").format_map(tally))
    sys.exit(int(tally["wrong"] > 0))
