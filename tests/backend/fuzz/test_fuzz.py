"""The fuzzer and the instruction suite, with a simulator standing in for the card."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.compilers.ptxas import assemble
from lanewise.backend.conform import suite
from lanewise.backend.conform.report import SuiteReport
from lanewise.backend.fuzz.builder import build
from lanewise.backend.fuzz.programs import Branch, CountedLoop, RandomProgram, SpecialStatement
from lanewise.backend.fuzz.search import search
from lanewise.backend.sides import Sides
from lanewise.cli import main
from lanewise.specs.architectures import architecture
from lanewise.specs.errors import RunError
from support import suite_digests

SAME = Sides.with_simulator("sm_90", "sm_90")


def rewriting(pattern, replacement):
    """A card that runs some instructions as if they were others."""

    def card(launch):
        kernel = lw.load_ptx(re.sub(pattern, replacement, launch.kernel.ptx))
        lw.simulate(lw.Launch(kernel, launch.grid, launch.block, launch.args, launch.shared_bytes), workers=1)

    return replace(SAME, reference=card)


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code, "".join(capsys.readouterr())


def report_of(sides, *patterns):
    report = SuiteReport()
    for part in suite.run(sides, suite.chosen_kernels(sides.common, list(patterns)), lanes=256, workers=1):
        report.merge(part)
    return report


def test_a_planted_rounding_fault_is_found_and_shrunk_to_its_instruction():
    fault = r"\b(add|sub|mul|fma|mad|div)\.rz(\S*\.f(32|64))"
    batches = search(rewriting(fault, r"\1.rn\2"), seed=1, count=200, seconds=300, workers=1, shrink_seconds=300)
    launch = next(batch.mismatch for batch in batches if batch.mismatch).launch
    arithmetic = re.findall(r"\b\w+\.\S*\bf(?:16|32|64)\S*", launch.kernel.ptx)
    assert len(arithmetic) == 1 and re.match(fault, arithmetic[0])
    assert lw.diff(launch, against="recorded")


def test_a_seed_gives_the_same_programs_and_each_is_well_defined():
    def texts(seed):
        launches = []
        sides = replace(SAME, reference=lambda launch: (launches.append(launch.copy()), lw.simulate(launch, workers=1)))
        assert [(batch.programs, batch.mismatch) for batch in search(sides, seed, 2, 100, workers=1)] == [(2, None)]
        return launches, [launch.kernel.ptx for launch in launches]

    launches, first = texts(7)
    assert len(set(first)) == 2 and first == texts(7)[1] and set(first).isdisjoint(texts(8)[1])
    for launch in launches:
        assert not lw.check(launch).findings


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_every_kind_of_statement_is_legal_and_clean_inside_divergent_code(arch):
    every = tuple(SpecialStatement(kind, kind) for kind in range(11))
    launch = build(
        RandomProgram((*every, CountedLoop(1, (Branch(2, (every[:2], every[2:4], (CountedLoop(3, every[:5]),))),))), 4),
        architecture(arch),
    )
    report = lw.check(launch, arch)
    assert report.complete and not report.findings
    if shutil.which("ptxas"):
        assert assemble(launch.kernel.ptx, launch.kernel.module.target)


def test_a_difference_that_only_the_optimiser_makes_is_set_apart(capsys, tmp_path, monkeypatch):
    faulty = rewriting(r"(st\.global\.b32 .*), %index;", r"\1, %thread;")
    for unoptimised, expected in [(SAME.reference, (0, "ptxas_0_1")), (faulty.reference, (1, "fuzz_0_1"))]:
        monkeypatch.setattr(Sides, "with_gpu", partial(replace, faulty, unoptimised=unoptimised))
        folder = tmp_path / expected[1]
        code, _ = command(capsys, "fuzz", "--programs", 1, "--seed", 0, "--shrink", 0, "--workers", 1, "-o", folder)
        assert (code, *(path.stem for path in folder.iterdir())) == expected


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
def test_the_second_opinion_is_assembled_without_the_optimiser():
    launch = build(RandomProgram((SpecialStatement(0, 0),), 0), SAME.arch)
    assert len(assemble(launch.kernel.ptx, "sm_90a", optimise=False)) > len(assemble(launch.kernel.ptx, "sm_90a"))


@pytest.mark.parametrize("name", suite_digests.PTXAS_FAULTS)
def test_the_known_faults_of_ptxas_account_for_every_difference_on_the_card(name):
    case, recording = suite_digests.fault_case(name), lw.Launch.load(suite_digests.fault_path(name))
    # Constant operands are in the PTX, and the others in the buffers.
    asked, answered = ((x.kernel.ptx, suite_digests.digest(case, x.buffers)) for x in (case.launch, recording))
    assert asked == answered, suite_digests.changed(name)
    report = suite.judge(replace(case, launch=recording), SAME)
    assert report.passed and len(report.totals()["explained"]) == 1


def test_an_error_on_one_side_is_a_mismatch():
    def card(launch):
        raise RunError("it caught fire")

    (batch,) = search(replace(SAME, reference=card), 0, 1, 100, workers=1, shrink_seconds=0)
    assert "it caught fire" in batch.mismatch.message


def test_fuzz_saves_where_two_architectures_part(capsys, tmp_path):
    code, said = command(
        capsys, "fuzz", "--against", "sm_80", "--seed", 1, "--workers", 1, "--shrink", 0, "-o", tmp_path / "found"
    )
    (path,) = (tmp_path / "found").iterdir()
    assert code == 1 and str(path) in said and "1 mismatch" in said
    launch = lw.Launch.load(path)
    assert "mma." in launch.kernel.ptx
    lw.simulate(launch, "sm_80")
    lw.assert_same_bits(launch.buffers, launch.recorded)


def test_fuzz_shares_its_programs_among_workers(capsys, tmp_path):
    code, said = command(
        capsys, "fuzz", "--against", "sm_90", "--programs", 2, "--workers", 2, "-o", tmp_path / "found"
    )
    assert code == 0 and re.search(r"^2 programs in \d+ s, no mismatch$", said, re.MULTILINE)
    assert not (tmp_path / "found").exists()


def test_the_suite_names_the_spelling_and_the_operands_that_differ():
    report = report_of(rewriting(r"add\.rz\.ftz\.f32", "add.rz.f32"), "add_f32_f32")
    assert list(report.differing) == ["add.rz.ftz.f32"] and len(report.spellings) == 20
    assert re.match(r"on 0x\w+, 0x\w+: 0x", report.differing["add.rz.ftz.f32"].example)


def test_another_nan_is_excused_only_where_ptxas_sees_a_constant():
    def card(launch):
        lw.simulate(launch)
        launch.buffers["out32"][np.isnan(launch.buffers["out32"].view(np.float32))] = 0x7FC00000

    sides = replace(SAME, reference=card)
    assert not report_of(sides, "neg_f32").passed
    excused = report_of(sides, "neg_f32_constants")
    assert excused.passed and excused.totals()["explained"]


def test_a_kernel_that_did_not_run_fails_the_suite():
    report = report_of(rewriting("ret;", "trap;"), "not_b32")
    assert not report.passed and "1 of 1 kernels did not run" in report.summary(SAME, 5)


def test_a_card_confirms_the_rules_that_were_not_measured(tmp_path):
    sides = Sides.with_simulator("sm_80", "sm_80")
    with_card = replace(sides, about={"gpu": "A100", "assembler": "ptxas"})
    saved = json.loads(report_of(sides, "div_u32_u32").save(tmp_path, with_card, {}).read_text())
    assert saved["newly_measured"] == ["div.u32"] and saved["spellings"]["div.u32"]["evidence"] == "inferred"


def test_conform_writes_a_report_and_keeps_the_kernels_that_differ(capsys, tmp_path):
    product = "mma_m16n8k16_row_col_f32_f16_f16_f32"
    code, said = command(capsys, "conform", product, "xor_*", "--against", "sm_80", "--lanes", 256, "-o", tmp_path)
    saved = json.loads((tmp_path / "report.json").read_text())
    assert code == 1 and "4 of 5 spellings agree" in said
    assert saved["totals"]["tensor_core_results"] == 1024 and saved["newly_measured"] == []
    assert [path.stem for path in tmp_path.glob("*.zip")] == [product]


@pytest.mark.parametrize("name", ["wgmma_sp_m64n24k32_f32_f16_f16_shared", "wmma_row_col_m16n16k16_f32_f32"])
def test_the_suites_matrix_kernels_are_clean(name):
    assert not lw.check(suite.make(name, SAME.arch, 0, 256).launch).findings


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["conform", "nothing*", "--against", "sm_80"], "no kernel of the suite"),
        (["conform", "--lanes", "100", "--against", "sm_80"], "multiple of 128"),
        (["conform", "--against", "sm_70"], "only the tensor cores"),
        (["fuzz", "--arch", "sm_80"], "--arch goes with --against"),
        (["fuzz", "--against", "sm_80", "-o", __file__], "not a writable folder"),
    ],
)
def test_bad_options_are_named(capsys, arguments, message):
    code, said = command(capsys, *arguments)
    assert code == 2 and message in said
