import os
import subprocess
import sys

import pytest

BODY = """
import numpy as np
import lanewise as lw

PTX = ".version 8.0 .target sm_80 .entry k(.param .u64 p) { .reg .b64 a; ld.param.u64 a, [p]; st.u32 [a], 7; }"

def test_seven(run_launch):
    x = np.zeros(1, np.int32)
    run_launch(lw.Launch(lw.load_ptx(PTX), 1, 1, [x]))
    lw.assert_same_bits(x, np.int32([7]))
"""


@pytest.mark.parametrize(
    ("options", "summary"),
    [
        (["--lanewise-arch=sm_80", "--lanewise-arch=sm_90"], "2 passed, 1 skipped"),
        (["--lanewise-require-gpu", "-k", "gpu"], "1 error"),
    ],
)
def test_one_body_runs_on_each_architecture_and_needs_no_gpu(tmp_path, options, summary):
    (tmp_path / "test_user.py").write_text(BODY)
    command = [sys.executable, "-m", "pytest", "-p", "lanewise.pytest_plugin", "-q", *options]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert summary in result.stdout.splitlines()[-1]
