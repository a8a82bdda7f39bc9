"""Each example checks its own result; here each also has to be clean under the checker."""

import pytest

from support.kernels import ARCHITECTURES, example

PIPELINED = ("gemm", "tile_matmul", "tile_attention")
NAMES = ("mma_tile", "sparse_mma", "block_reduce", "tile_softmax", "tile_layer_norm", *PIPELINED)


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("name", NAMES)
def test_an_example_is_right_and_has_no_bank_conflicts(name, arch, monkeypatch):
    module = example(name, monkeypatch)
    module.main(arch)
    ((launch, report),) = module.launches
    assert not [note.message for note in report.notes if note.kind == "bank-conflict"]
    if name in PIPELINED and name.startswith("tile_") and arch == "sm_90":
        assert all(opcode in launch.kernel.ptx for opcode in ("wgmma.mma_async", "cp.async.bulk.tensor"))
    elif name in PIPELINED:
        assert all(opcode in launch.kernel.ptx for opcode in ("mma.sync", "ldmatrix", "cp.async"))


def test_the_hopper_gemm_is_right_at_ragged_sizes_and_has_no_bank_conflicts(monkeypatch):
    module = example("hopper_gemm", monkeypatch)
    module.main()
    ((launch, report),) = module.launches
    assert not [note.message for note in report.notes if note.kind == "bank-conflict"]
    assert all(word in launch.kernel.ptx for word in ("wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg.dec"))


def test_every_copy_of_the_gemm_is_proved_free_of_conflicts(monkeypatch):
    copies = [attempt for _, attempt in example("gemm", monkeypatch).gemm.build("sm_80").copies]
    assert [attempt.variant for attempt in copies].count("warp_ldmatrix") == 2
    assert all(attempt.proof and attempt.conflicts() for attempt in copies)
