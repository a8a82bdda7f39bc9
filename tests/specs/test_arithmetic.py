import pytest

from lanewise import LanewiseError
from lanewise.specs.architectures import architecture
from lanewise.specs.arithmetic import arithmetic, index_steps
from lanewise.specs.types import TYPES


def rule(arch, operand="f16", instruction="mma", sparse=False):
    return arithmetic(architecture(arch), instruction, TYPES[operand], TYPES[operand], TYPES["f32"], sparse)


def test_evidence_is_per_architecture():
    assert [rule(arch).evidence for arch in ("sm_80", "sm_90", "sm_100")] == ["published", "measured", "published"]
    assert [rule(arch, sparse=True).evidence for arch in ("sm_80", "sm_90")] == ["inferred", "measured"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sm_80", "e4m3"), "requires sm_89"),
        (("sm_75", "bf16"), "requires sm_80"),
        (("sm_80", "f16", "wgmma"), "wgmma requires sm_90a"),
        (("sm_100", "f16", "wgmma"), "wgmma requires sm_90a"),
    ],
)
def test_what_an_architecture_lacks_is_refused(arguments, message):
    with pytest.raises(LanewiseError, match=message):
        rule(*arguments)


def test_a_table_with_a_repeated_or_too_wide_step_is_refused():
    row = {"evidence": {"sm_90": "measured"}, "instructions": ["mma"], "length": {"f16": 16}, "fraction_bits": 25}
    with pytest.raises(LanewiseError, match="two steps"):
        index_steps([row, row])
    with pytest.raises(LanewiseError, match="16 products of 26"):
        index_steps([row | {"fraction_bits": 26}])
