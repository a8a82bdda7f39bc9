from dataclasses import replace

import pytest

from lanewise import LanewiseError
from lanewise.specs.architectures import architecture
from lanewise.specs.arithmetic import arithmetic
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


def test_a_step_too_wide_for_32_bits_is_refused():
    with pytest.raises(LanewiseError, match="32 products"):
        replace(rule("sm_90"), length=32)
