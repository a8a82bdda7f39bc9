"""PTX that ptxas or the card would refuse is a finding, and still runs."""

import runpy

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.ptxas.refusals import rules
from support.paths import RECORDINGS, ROOT
from support.snippets import line_of, snippet

TOOL = runpy.run_path(str(ROOT / "tools" / "assembler_rules.py"))
BIG = {"module": ".shared .align 4 .b8 big[49156];", "block": 1}
CASES = [
    ("wgmma.fence.sync.aligned;", {"target": "sm_90", "block": 128}, "sm_90", "needs .target sm_90a"),
    ("redux.sync.add.u32 %r0, %t, -1; elect.sync %r0|%p0, -1;", {"target": "sm_75"}, "sm_90", "needs .target sm_90"),
    ("mov.u32 %r0, %cluster_ctarank;", {"target": "sm_80"}, "sm_80", "%cluster_ctarank under .target sm_80"),
    ("shfl.idx.b32 %r0, %t, 0, 31;", {"target": "sm_80"}, "sm_80", "use its .sync form"),
    ("ld.volatile.global.cg.u32 %r0, [%a0];", {}, "sm_90", "it takes no ld with .volatile and .cg"),
    ("bar.arrive 1;", {}, "sm_90", "no bar with .arrive and no threads operand"),
    ("", {"module": ".func other() { fence.proxy.async; }", "target": "sm_80"}, "sm_80", "needs .target sm_90"),
    ("", {}, "sm_80", "sm_90a, which an A100 cannot run"),
    ("", {"target": "sm_120a"}, "sm_90", "sm_120a, which an H100 cannot run"),
    ("st.shared.u32 [big], 1;", {**BIG, "target": "sm_90"}, "sm_90", "49,156 bytes of static shared memory"),
]


@pytest.mark.parametrize(("body", "options", "arch", "words"), CASES)
def test_check_reports_it_once_and_simulate_runs_it(body, options, arch, words):
    launch = snippet(body, np.zeros(1, np.uint32), **options)
    (finding,) = lw.check(launch, arch).findings
    assert finding.kind == "invalid-operand" and words in finding.message
    lw.simulate(launch, arch)


def test_the_finding_names_the_line_that_needs_the_latest_version():
    text = snippet("elect.sync %r0|%p0, -1;\nfence.proxy.tensormap::generic.release.gpu;").kernel.ptx
    old, new = (lw.Launch(lw.load_ptx(text.replace("8.7", version)), 1, 32, []) for version in ("7.8", "8.3"))
    (finding,) = lw.check(old).findings
    assert "needs .version 8.3" in finding.message and finding.places[0].ptx_line == line_of(old, "fence.proxy")
    assert lw.check(new).clean


def test_a_modifier_that_needs_two_others_is_taken_with_them():
    body = "ld.mmio.relaxed.sys.global.u32 %r0, [%a0]; st.mmio.relaxed.sys.global.u32 [%a0], %r0;"
    assert lw.check(snippet(body, np.zeros(1, np.uint32), block=1)).clean


def test_an_arch_specific_target_may_have_more_static_shared_memory():
    assert lw.check(snippet("st.shared.u32 [big], 1;", **BIG)).clean


def test_the_rules_give_the_recorded_answers_of_ptxas():
    rows = [line.split("\t") for line in (RECORDINGS / "assembler.tsv").read_text(encoding="utf-8").splitlines()]
    assert min(sum(row[2] == answer for row in rows) for answer in ("taken", "refused")) > 300
    wrong = [row for row in rows if TOOL["is_wrong"](row[0], row[1], row[3], row[2] == "refused")]
    assert wrong == []


def test_each_rule_is_about_a_form_and_its_fields():
    """A form whose syntax has changed would lose its rules: run tools/assembler_rules.py fit."""
    fields = {form.syntax: {field.name for field in form.fields} for form in TOOL["every_form"]()}
    for subject, own in rules().items():
        if subject[0] not in "%." and subject not in TOOL["DIRECTIVES"]:
            named = {name for rule in own for name, _, _ in rule.conditions if name[0] not in "?#"}
            assert named <= fields[subject]
