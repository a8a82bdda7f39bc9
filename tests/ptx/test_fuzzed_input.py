import random

import pytest

from support.fuzzing import TARGETS


@pytest.mark.parametrize(("name", "count"), [("ptx", 2000), ("layout", 1000), ("launch", 300)])
def test_only_a_lanewise_error_comes_out(name, count):
    target, generator = TARGETS[name], random.Random(0)
    seeds = list(target.seeds())
    accepted = [target.check(target.mutate(generator.choice(seeds), generator)) for _ in range(count)]
    assert 0 < sum(accepted) < count
