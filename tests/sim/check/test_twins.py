"""Twenty faulty CUDA kernels and their fixed twins: the verdict, the lines named, and the way to the fix."""

import re

import pytest

import lanewise as lw
from support.paths import RECORDINGS

TWINS = RECORDINGS / "twins"
FAULTS = {
    "cp_async_unwaited": ("async-hazard", {9, 13}, "cp.async.wait_group"),
    "cta_overlap": ("race", {7}, "give each CTA its own elements"),
    "expect_tx_bytes": ("deadlock", {14, 16, 19}, "1024 bytes expected and 512 delivered"),
    "guarded_barrier": ("divergence", {10, 13}, "move the barrier out of the condition"),
    "guarded_mma": ("divergence", {8, 9}, "needs all 32 lanes"),
    "ldmatrix_row": ("misaligned", {10}, "tile+24"),
    "read_past_end": ("out-of-bounds", {6}, "x+1000"),
    "scratch_reuse": ("race", {7, 9, 13, 15}, "__syncthreads"),
    "shared_halo": ("out-of-bounds", {7}, "tile+260"),
    "shared_raw": ("race", {8, 10}, "__syncthreads"),
    "shared_war": ("race", {9, 11}, "__syncthreads"),
    "shared_waw": ("race", {7, 9}, "__syncthreads"),
    "shuffle_exited": ("divergence", {8, 9}, "lane 20, which has exited"),
    "sparse_metadata": ("invalid-operand", {11}, "the nibble 0x5"),
    "unset_tail": ("uninitialized", {10, 12}, "part+400"),
    "vector_load": ("misaligned", {7}, "x+24"),
    "warp_synchronous": ("race", {11}, "__syncwarp"),
    "wgmma_early_read": ("async-hazard", {19, 23}, "wgmma.wait_group"),
    "wgmma_proxy_fence": ("async-hazard", {12, 19}, "fence.proxy.async"),
    "write_past_end": ("out-of-bounds", {6}, "y+1000"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_first_finding_names_the_lines_and_the_fix(name):
    kind, lines, advice = FAULTS[name]
    launch = lw.Launch.load(TWINS / "faulty" / f"{name}_bad.zip")
    before = launch.copy()
    finding = lw.check(launch).findings[0]
    assert finding.kind == kind
    assert {int(line) for line in re.findall(r"\.cu:(\d+)", finding.message)} == lines
    assert {place.line for place in finding.places} <= lines
    assert advice in finding.message
    lw.assert_same_bits(launch.buffers, before.buffers)


@pytest.mark.parametrize("name", FAULTS)
def test_the_fixed_twin_is_clean(name):
    assert lw.check(lw.Launch.load(TWINS / "fixed" / f"{name}_good.zip")).clean
