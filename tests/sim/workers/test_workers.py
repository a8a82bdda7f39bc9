"""The same bits on any number of workers, on any executor, and for chosen CTAs."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import lanewise as lw
from lanewise.sim import plan, simulate as run
from lanewise.sim.engine.memory import ABSENT
from lanewise.sim.engine.staging import StagedRegion
from lanewise.sim.workers import parallel
from support.snippets import snippet

GRID, BLOCK = 24, 64
KERNELS = {
    "in place": "ld.global.u32 %r0, [%w0]; mad.lo.u32 %r0, %r0, 3, %g; st.global.u32 [%w0], %r0;",
    "interleaved bytes": "mad.lo.u32 %r0, %t, 24, %s0; mad.wide.u32 %d0, %r0, 1, %a0; st.global.u8 [%d0], %s0;",
    "one place written by all": "st.global.u32 [%a0], %s0;",
    "a race with the CTAs before": "ld.global.u32 %r0, [%a0]; add.u32 %r0, %r0, 1; st.global.u32 [%a0], %r0;",
    "float atomics": "cvt.rn.f32.u32 %r0, %g; sqrt.rn.f32 %r0, %r0; red.global.add.f32 [%a0], %r0;",
}


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(plan, "BATCH_THREADS", 2 * BLOCK)
    monkeypatch.setattr(run, "TRIAL_SECONDS", 0)
    monkeypatch.setattr(run, "WORTHWHILE_SECONDS", 0)


def result(body, **options):
    data = np.arange(GRID * BLOCK, dtype=np.uint32)
    lw.simulate(snippet(body, data, grid=GRID, block=BLOCK), **options)
    return data


@pytest.mark.parametrize("name", KERNELS)
def test_the_bits_do_not_depend_on_the_workers(name, monkeypatch):
    alone = result(KERNELS[name], workers=1)
    assert not np.array_equal(alone, np.arange(alone.size))
    assert np.array_equal(result(KERNELS[name], workers=3), alone)
    with ThreadPoolExecutor(2) as executor:
        assert np.array_equal(result(KERNELS[name], executor=executor), alone)
    monkeypatch.setattr(parallel, "FORKS", False)
    assert np.array_equal(result(KERNELS[name], workers=2), alone)


@pytest.mark.parametrize(("name", "apart"), [("in place", True), ("a race with the CTAs before", False)])
def test_only_a_race_falls_back_to_one_worker(name, apart):
    launch = snippet(KERNELS[name], np.zeros(GRID * BLOCK, np.uint32), grid=GRID, block=BLOCK)
    batches = plan.Plan.of(launch, "sm_90")
    assert parallel.run_apart(batches, batches.machine(), 2, None, lambda finished: None) is apart


@pytest.mark.parametrize("workers", [1, 2])
def test_the_first_fault_is_reported_and_nothing_is_written(workers):
    data = np.zeros(10 * BLOCK, np.uint32)
    with pytest.raises(lw.LanewiseError, match=r"CTA \(10, 0, 0\), warp 0, lane 0"):
        lw.simulate(snippet("st.global.u32 [%w0], 1;", data, grid=GRID, block=BLOCK), workers=workers)
    assert not data.any()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
@pytest.mark.parametrize("workers", [1, 2])
def test_an_interrupt_leaves_the_arrays_alone(workers):
    data = np.zeros(GRID * BLOCK, np.uint32)
    body = "st.global.u32 [%w0], 1; mov.u32 %r0, 1; L: add.u32 %r0, %r0, 2; setp.ne.u32 %p0, %r0, 0; @%p0 bra L;"
    result("st.global.u32 [%w0], 1;")  # compiles first
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.4)
    try:
        with pytest.raises(KeyboardInterrupt):
            lw.simulate(snippet(body, data, grid=GRID, block=BLOCK), workers=workers, max_instructions=10**9)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert not data.any()


def test_chosen_ctas_of_a_huge_grid_run_alone():
    out = np.zeros(4, np.uint32)
    body = "mov.u32 %r0, %ctaid.y; mad.wide.u32 %d0, %r0, 4, %a0; st.global.u32 [%d0], %s0;"
    launch = snippet(body, out, grid=(2**31 - 1, 60_000))
    lw.simulate(launch, ctas=[(2_000_000_000, 3), 17])
    assert out.tolist() == [17, 0, 0, 2_000_000_000]
    with pytest.raises(lw.LanewiseError, match="choose some of its CTAs"):
        lw.simulate(launch)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 9000), st.sampled_from([1, 4, 16, 128])), max_size=40))
def test_a_staged_region_reports_and_commits_exactly_the_bytes_written(writes):
    original = np.random.default_rng(0).integers(0, 256, 9200, np.uint8)
    before, expected = original.copy(), np.zeros(9200, bool)
    region = StagedRegion("x", original, 0, writable=True)
    for offset, size in [*writes, (4090, 16)]:
        region.touch(np.array([ABSENT, offset]), size, writes=True)
        region.for_writing()[offset : offset + size] = ~before[offset : offset + size]
        expected[offset : offset + size] = True
    runs, data = region.changes()
    assert np.array_equal(np.concatenate([np.arange(*run) for run in runs]), np.flatnonzero(expected))
    assert np.array_equal(data, ~before[expected]) and np.array_equal(original, before)
    assert np.array_equal(region.current(), np.where(expected, ~before, before))
    original += 1  # as another thread might
    region.commit()
    assert np.array_equal(original, np.where(expected, ~before, before + 1))


class KillsAWorker:
    """An executor whose third task kills its worker, the first time that it runs."""

    def __init__(self, executor, marker):
        self.executor, self.marker, self.count = executor, str(marker), 0

    def submit(self, function, *arguments):
        self.count += 1
        marker, fatal = self.marker, self.count == 3

        def task():
            if fatal and not os.path.exists(marker):
                open(marker, "x").close()
                os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(60)
            return function(*arguments)

        return self.executor.submit(task)


def test_a_dask_cluster_that_loses_a_worker_gives_the_same_bits(tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        executor = KillsAWorker(client.get_executor(pure=False), tmp_path / "killed")
        assert np.array_equal(result(KERNELS["in place"], executor=executor), result(KERNELS["in place"], workers=1))
    assert (tmp_path / "killed").exists()
