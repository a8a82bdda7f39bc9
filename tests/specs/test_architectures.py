import pytest

from lanewise.specs.architectures import architecture


# Each answer is that of cudaOccMaxActiveBlocksPerMultiprocessor in CUDA 13.0's cuda_occupancy.h.
@pytest.mark.parametrize(
    ("arch", "threads", "shared", "registers", "ctas"),
    [
        ("sm_90", 32, 0, 0, 32),
        ("sm_90", 1024, 0, 0, 2),
        ("sm_90", 65, 0, 0, 21),
        ("sm_90", 32, 200_000, 0, 1),
        ("sm_90", 32, 45_568, 0, 5),
        ("sm_90", 32, 45_569, 0, 4),
        ("sm_80", 32, 200_000, 0, 0),
        ("sm_90", 96, 0, 33, 16),
        ("sm_90", 1024, 0, 65, 0),
        ("sm_90", 1025, 0, 0, 0),
    ],
)
def test_an_sm_holds_as_many_ctas_as_its_scarcest_resource_allows(arch, threads, shared, registers, ctas):
    assert architecture(arch).occupancy(threads, shared, registers) == ctas
