"""One compiled function calls another."""

import sys

import numpy as np
import pytest
from numba.core.errors import TypingError

from lanewise.sim.numerics.compiled import compiled


@compiled
def first(values, count):
    if count > len(values):
        raise IndexError("too few")
    return values[:count]


@compiled
def sum_of_firsts(values, count):
    return first(values, 1)[0] + first(values, 2)[1] + first(values, count)[-1]


def test_a_callee_serves_every_type_and_keeps_no_reference():
    for values in (np.arange(1, 9), np.arange(1, 9) / 4):
        references = sys.getrefcount(values)
        assert sum_of_firsts(values, 5) == sum_of_firsts.py_func(values, 5) == values[[0, 1, 4]].sum()
        assert sys.getrefcount(values) == references


def test_an_error_in_a_callee_reaches_python():
    with pytest.raises(IndexError, match="too few"):
        sum_of_firsts(np.arange(3), 4)
    with pytest.raises(TypingError):
        sum_of_firsts(np.arange(3), None)
