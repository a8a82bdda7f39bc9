"""The tests' random tile programs, many more of them: python bench/random_tiles.py [COUNT [FIRST_SEED]]."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.tile_expressions import check_random_expression

if __name__ == "__main__":
    count, first = (*map(int, sys.argv[1:]), *(300, 0)[len(sys.argv) - 1 :])
    failures = 0
    for seed in range(first, first + count):
        try:
            check_random_expression(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    print(f"{count - failures} of {count} programs equal numpy, assemble, and are clean under the checker")
    sys.exit(int(failures > 0))
