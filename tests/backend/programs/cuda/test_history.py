import json
from pathlib import Path

from support.commands import built, lanewise_exec, needs_nvcc

CASES = {
    "tail": ("uninitialized", "what cudaMemcpy gives the host (4 bytes, from param_0+124 of fill)"),
    "chain": ("uninitialized", "read by add"),
    "index": ("uninitialized", "an address depends on"),
    "branch": ("uninitialized", "a branch depends on"),
    "mask": ("uninitialized", "read by masked"),
    "padding": ("uninitialized", "(16 bytes, from param_0+496 of tag)"),
    "pinned": ("uninitialized", "writes into memory that the host reads"),
    "repeat": ("uninitialized", "warp 0, lane 31"),
    "cancel": ("uninitialized", "read by differ"),
    "constant": ("race", "of table+0"),
    "counter": ("race", "read by counted"),
    "overlap": ("race", "overlap at"),
    "kernels": ("race", "read by copy, in stream"),
    "overwrite": ("race", "write by cudaMemsetAsync"),
    "download": ("race", "read by cudaMemcpyAsync"),
    "halves": ("race", "the write and the write of param_0+124"),
    "memset": ("race", "write by cudaMemset, in the default stream"),
    "atomics": ("race", "write by tally"),
    "free": ("race", "write by cudaFreeAsync"),
    "graph": ("race", "in a graph"),
    "dependent": ("race", "across a dependent launch"),
    "overrun": ("out-of-bounds", "cudaMemset touches 513 bytes"),
    "stale": ("out-of-bounds", "cudaMemcpy is given"),
    "freed": ("out-of-bounds", "which has been freed"),
}


@needs_nvcc
def test_faults_across_launches_are_found_and_their_twins_are_clean(tmp_path):
    program = built(tmp_path, Path(__file__).with_name("programs") / "history.cu")
    run = lanewise_exec("--check", program, "mended", *CASES)
    assert run.returncode == 0, run.stderr
    run = lanewise_exec("--check", "--json", tmp_path / "json", program, "faulty", *CASES)
    findings = json.loads((tmp_path / "json").read_text())["findings"]
    assert run.returncode == 1 and len(findings) == len(CASES), run.stderr
    for finding, (kind, words) in zip(findings, CASES.values(), strict=True):
        assert finding["kind"] == kind and words in finding["message"]
