"""The kernels that the instruction suite has for sm_100 and sm_120 alone, with a simulator standing in for the card."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.compilers.ptxas import assemble
from lanewise.backend.conform import suite
from lanewise.backend.sides import Sides

SAME = Sides.with_simulator("sm_120", "sm_120")
SCALED = "mma_m16n8k64_row_col_kind_mxf4nvf4_block_scale_scale_vec_4X_f32_e2m1_e2m1_f32_ue4m3"


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "blamed"),
    [
        (SCALED, r"\{0, 3\};", "{0, 2};", "mma"),
        ("mma_m16n8k32_row_col_kind_mxf8f6f4_block_scale_f32_e3m2_e2m1_f32_ue8m0", r"\{2, (\d)\}", r"{3, \1}", "mma"),
        ("cvt_e2m1x2_guarded", r"\.relu", "", r"cvt.*relu.*e2m1x2"),
        ("ldmatrix_bytes", "b6x16_p32", "b4x16_p64", r"ldmatrix.*b6x16_p32"),
        ("stmatrix_bytes", r"(x2.*)\{(\S+), (\S+)\}", r"\1{\3, \2}", r"stmatrix.*x2"),
        ("access_ld_wide_global_f32", r"(v8.*) (%\w+), (%\w+)\}", r"\1 \3, \2}", r"ld.*v8"),
        ("access_st_wide_global_u64", r"(v4.*) (%\w+), (%\w+)\}", r"\1 \3, \2}", r"st.*v4"),
    ],
)
def test_a_kernel_is_legal_and_clean_and_finds_a_planted_fault(name, pattern, replacement, blamed):
    def card(launch):
        report = lw.check(launch, "sm_120", schedules=0)
        assert report.complete and not report.findings
        assert not shutil.which("ptxas") or assemble(launch.kernel.ptx, "sm_120a")
        kernel = lw.load_ptx(re.sub(pattern, replacement, launch.kernel.ptx))
        lw.simulate(lw.Launch(kernel, launch.grid, launch.block, launch.args, launch.shared_bytes), "sm_120", workers=1)

    (report,) = suite.run(replace(SAME, reference=card), [name], lanes=256, workers=1)
    assert not report.errors and report.differing
    assert all(re.match(blamed, spelling) for spelling in report.differing)


def test_scales_leave_most_results_finite():
    launch = suite.make(SCALED, SAME.arch, 0, 256).launch
    lw.simulate(launch, "sm_120")
    assert np.isfinite(launch.buffers["out32"].view(np.float32)).mean() > 0.8
