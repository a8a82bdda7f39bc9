"""The tests' random programs with objects, closures and aliases: python bench/random_programs.py [COUNT [FIRST]]."""

import sys
from collections import Counter
from pathlib import Path

import lanewise as lw

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.random_programs import check_random_program


def simulate(kernel, *args):
    lw.simulate(kernel.launch(*args))


if __name__ == "__main__":
    count, first = (*map(int, sys.argv[1:]), *(2000, 0)[len(sys.argv) - 1 :])
    outcomes = Counter()
    for seed in range(first, first + count):
        try:
            outcomes["equal" if check_random_program(seed, stateful=True, run=simulate) else "refused"] += 1
        except Exception as error:
            outcomes["wrong"] += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    print("{equal} programs equal Python, {refused} are refused with a line, {wrong} are wrong".format_map(outcomes))
    sys.exit(int(outcomes["wrong"] > 0))
