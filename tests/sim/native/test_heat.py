"""Which regions are compiled by default."""

import numpy as np
import pytest

from lanewise.sim.native import heat
from support.snippets import snippet
from support.tiers import outcome

PRODUCT = "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%r0, %r1, %r2, %r3}, {%t, %t}, {%t}, {%r0, %r1, %r2, %r3};"


@pytest.mark.parametrize(("step", "is_compiled"), [(PRODUCT, True), ("add.u32 %r0, %r0, %t;", False)])
def test_products_warm_a_loop_sooner_than_additions(step, is_compiled):
    body = f"lap: {step * 4} add.u32 %r9, %r9, 1; setp.lt.u32 %p0, %r9, 300; @%p0 bra lap; st.global.u32 [%w0], %r0;"
    launch = snippet(body, np.zeros(8192, np.uint32), grid=64, block=128)
    assert (outcome(launch, "hot")[2] < 7 * 300) == is_compiled


@pytest.mark.parametrize(("threads", "is_compiled"), [(heat.WIDE // 2, True), (heat.WIDE, False)])
def test_wide_code_without_branches_stays_with_numpy(monkeypatch, threads, is_compiled):
    monkeypatch.setattr(heat, "BASE_HEAT", -(10**6))
    body = f"st.global.u32 [%w0], {threads};"
    launch = snippet(body, np.zeros(threads, np.uint32), grid=threads // 128, block=128)
    assert (outcome(launch, "hot")[2] == 0) == is_compiled
