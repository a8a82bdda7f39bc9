"""Choosing CTAs, warps and lanes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lanewise.ptx.launches.launch import Launch
from lanewise.sim.plan import Plan
from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError

Cta = int | tuple[int, ...]


def plan_for(launch: Launch, arch: str, ctas: Sequence[Cta] | None, max_instructions: int) -> Plan:
    """Runs the chosen CTAs' clusters one at a time. If CTAs communicate, it runs them all as `simulate` does."""
    plan = Plan.of(launch, arch, ctas, max_instructions)
    if plan.program().communicates:
        return Plan.of(launch, arch, None, max_instructions)
    return replace(plan, batch_clusters=1)


def locate_cta(launch: Launch, cta: Cta) -> tuple[int, int]:
    """The number of a CTA's cluster, and its rank there."""
    try:
        if isinstance(cta, Iterable):
            place = np.array([*cta, 0, 0][: max(len(cta), 3)])
        else:
            place = np.array(np.unravel_index(cta, launch.grid, order="F"))
        cluster = np.array(launch.cluster)
        number = np.ravel_multi_index(tuple(place // cluster), tuple(launch.grid // cluster), order="F")
        return int(number), int(np.ravel_multi_index(tuple(place % cluster), launch.cluster, order="F"))
    except (TypeError, ValueError):
        raise InputError(f"CTA {cta!r} is not in the grid {launch.grid}") from None


def checked_warp(launch: Launch, warp: Any) -> int:
    return _below("warp", warp, -(-math.prod(launch.block) // WARP_SIZE), "a CTA of this launch")


def checked_lane(lane: Any) -> int:
    return _below("lane", lane, WARP_SIZE, "a warp")


def _below(name: str, value: Any, count: int, whole: str) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= value < count:
        raise InputError(f"there is no {name} {value!r}: {whole} has {name}s 0 to {count - 1}")
    return int(value)


def ranges(numbers: Iterable[int]) -> str:
    """ "0-3,8" for 0, 1, 2, 3 and 8."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
