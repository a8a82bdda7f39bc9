"""The fuzzer's programs and the suite's memory kernels, compiled, against the numpy engine."""

import os
import random

import pytest

from lanewise.backend.conform import suite
from lanewise.backend.fuzz import builder, programs
from lanewise.specs.architectures import architecture
from support.tiers import assert_same

EXAMPLES = int(os.environ.get("LANEWISE_EXAMPLES", 8))
ARCH = architecture("sm_90")
MEMORY = sorted(suite.memory_kernels(ARCH))


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_a_fuzzer_program(seed):
    draw = random.Random(seed)
    size = min(14 + int(draw.expovariate(1 / 14)), 100)  # as hypothesis draws it
    program = programs._program([draw.randbytes(7) for _ in range(size)], draw.randbytes(7))
    assert_same(builder.build(program, ARCH))


@pytest.mark.parametrize("name", random.Random(0).sample(MEMORY, min(EXAMPLES // 2, len(MEMORY))))
def test_a_memory_kernel_of_the_suite(name):
    assert_same(suite.make(name, ARCH, 0, 512).launch)
