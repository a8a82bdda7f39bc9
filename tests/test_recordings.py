"""The simulator against every launch recorded on a GPU."""

import pytest

import lanewise as lw
from support.paths import RECORDINGS

REPLAYED = sorted(path for path in RECORDINGS.rglob("*.zip") if path.parent.name != "faulty")


@pytest.mark.parametrize("path", REPLAYED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_simulator_gives_the_recorded_bits(path):
    launch = lw.Launch.load(path)
    lw.simulate(launch, launch.notes["recorded"]["arch"])
    lw.assert_same_bits(launch.buffers, launch.recorded)
