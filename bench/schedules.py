"""What other schedules do to launch files: python bench/schedules.py [--seeds N] PATH...

A launch whose name ends in _bad is faulty: it counts as shown if some seed gives other bits than the default schedule,
a hang or a fault. Any other must give its recorded bits under every seed, or the default schedule's if it has no
recording, unless its bits may rest on the order of atomics. Exits with 1 if one does not.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import lanewise as lw
from lanewise.options import launch_files
from lanewise.sim.check.schedules import order_may_show
from lanewise.sim.plan import Plan


def ending(launch: lw.Launch, seed: int | None) -> dict[str, bytes] | str:
    launch = launch.copy()
    try:
        lw.simulate(launch, workers=1, schedule=seed)
    except lw.LanewiseError as error:
        return str(error).splitlines()[0]
    return {name: array.tobytes() for name, array in launch.buffers.items()}


def faulty(launch: lw.Launch, seeds: range) -> str:
    usual = ending(launch, None)
    if isinstance(usual, str):
        return "faulty, stops under the default schedule"
    for seed in (sign * seed for seed in seeds for sign in (1, -1)):
        if (other := ending(launch, seed)) != usual:
            if isinstance(other, str):
                return "faulty, hangs or stops under a seed"
            unsure = order_may_show(Plan.of(launch, "sm_90"))
            return "faulty, other bits under a seed" + " (has atomics whose order may show)" * unsure
    return "faulty, the same bits under every seed"


def correct(launch: lw.Launch, seeds: range) -> str:
    wanted = {name: array.tobytes() for name, array in launch.recorded.items()} if launch.recorded else None
    wanted = wanted or ending(launch, None)
    endings = [ending(launch, seed) for seed in seeds]
    if stopped := next((end for end in endings if isinstance(end, str)), None):
        return f"WRONG: {stopped}"
    if all(end == wanted for end in endings):
        return f"correct, {'its recorded' if launch.recorded else 'the same'} bits under every seed"
    return "correct, but its bits rest on the order of atomics" if order_may_show(Plan.of(launch, "sm_90")) else "WRONG"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("paths", nargs="+", type=Path)
parser.add_argument("--seeds", type=int, default=20)
options = parser.parse_args()
counts: Counter[str] = Counter()
for path in launch_files(options.paths):
    judge = faulty if path.stem.endswith("_bad") else correct
    counts[verdict := judge(lw.Launch.load(path), range(1, options.seeds + 1))] += 1
    print(f"{path.parent.name}/{path.stem}: {verdict}", flush=True)
print(*(f"{count:4} {verdict}" for verdict, count in sorted(counts.items())), sep="\n")
sys.exit(any(verdict.startswith("WRONG") for verdict in counts))
