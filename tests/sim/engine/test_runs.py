import numpy as np
import pytest

from lanewise.sim.engine.runs import common, merged, runs_at, runs_of_view, spread


@pytest.mark.parametrize("seed", range(20))
def test_runs_behave_as_sets_of_bytes(seed):
    random = np.random.default_rng(seed)
    offsets, size = random.integers(-1, 300, 30), int(random.integers(1, 9))
    touched = {offset + byte for offset in offsets.tolist() if offset >= 0 for byte in range(size)}
    shape, strides = tuple(random.integers(1, 5, 3).tolist()), tuple((4 * random.integers(0, 9, 3)).tolist())
    viewed = {7 + int(np.dot(index, strides)) + byte for index in np.ndindex(shape) for byte in range(4)}
    one, other = merged([runs_at(offsets, size)]), runs_of_view(7, shape, strides, 4)
    assert (spread(one).tolist(), spread(other).tolist()) == (sorted(touched), sorted(viewed))
    assert spread(common(one, other)).tolist() == sorted(touched & viewed)
    assert spread(one, np.arange(0, len(touched), 3)).tolist() == sorted(touched)[::3]
