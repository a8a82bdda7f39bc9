"""The simulator against every launch recorded on a GPU."""

from pathlib import Path

import pytest

import lanewise as lw

RECORDINGS = Path(__file__).parent / "recordings"


@pytest.mark.parametrize("path", sorted(RECORDINGS.rglob("*.zip")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_simulator_gives_the_recorded_bits(path):
    launch = lw.Launch.load(path)
    lw.simulate(launch, launch.notes["recorded"]["arch"])
    lw.assert_same_bits(launch.buffers, launch.recorded)
