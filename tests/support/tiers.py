"""Holds the compiled tier to the numpy engine."""

import os
from unittest import mock

import lanewise as lw
from lanewise.sim.native.tier import VARIABLE, NativeTier
from lanewise.sim.simulate import run_quietly


def outcome(launch, setting, arch="sm_90", workers=1, **options):
    """All that a user sees of a run on a copy, and how many steps the numpy engine took for it."""
    launch, steps, note = launch.copy(), [], NativeTier.note

    def counting(tier, group, first, count):
        steps.append(count)
        note(tier, group, first, count)

    with mock.patch.dict(os.environ, {VARIABLE: setting}), mock.patch.object(NativeTier, "note", counting):
        try:
            run = run_quietly(launch, arch, workers, **options)
            said = f"{run}{run.printed}"
        except lw.LanewiseError as error:
            said = f"{type(error).__name__}: {error}"
    return said, {name: array.tobytes() for name, array in launch.buffers.items()}, sum(steps)


def assert_same(launch, left_to_numpy=None, **options):
    """Returns what the run said. `left_to_numpy` is the most steps that compiled code may leave."""
    (said, buffers, _), (compiled_said, compiled, left) = (outcome(launch, s, **options) for s in ("off", "always"))
    assert compiled_said == said
    assert [name for name in buffers if compiled[name] != buffers[name]] == []
    assert left_to_numpy is None or left <= left_to_numpy
    return said
