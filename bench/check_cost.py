"""The cost of lw.check beside lw.simulate, on one core: python bench/check_cost.py [NAME ...]."""

import resource
import sys
from functools import partial

from launches import COMPILED, launch, seconds

import lanewise as lw

for name in sys.argv[1:] or COMPILED:
    case = launch(name)
    assert lw.check(case).clean
    plain, checked = seconds(partial(lw.simulate, case, workers=1)), seconds(partial(lw.check, case))
    print(f"{name:15} simulate {plain:.3f} s, check {checked:.3f} s, {checked / plain:.1f} times", flush=True)
print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB")
