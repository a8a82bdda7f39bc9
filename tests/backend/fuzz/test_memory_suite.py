"""The memory kernels of the instruction suite, with a simulator standing in for the card."""

import re
import shutil
from dataclasses import replace

import pytest

import lanewise as lw
from lanewise.backend.compilers.ptxas import assemble
from lanewise.backend.conform import accesses, barriers, suite, tensor_copies
from lanewise.backend.sides import Sides
from lanewise.sim.isa.table import forms
from lanewise.specs.architectures import architecture
from support.ptx_text import is_on

SAME = Sides.with_simulator("sm_90", "sm_90")


def report_of(name, card):
    (report,) = suite.run(replace(SAME, reference=card), [name], lanes=512, workers=1)
    assert not report.errors
    return report


def test_every_form_with_an_address_is_tried_unless_it_is_a_matrix_instruction():
    arch = SAME.arch
    tried = {trial.form for trials in accesses.groups(arch).values() for trial in trials}
    tried |= {form for trials in barriers.mbarrier_groups(arch).values() for form, _, _ in trials}
    tried |= {(trial.editor or trial).form for trials in tensor_copies.groups(arch).values() for trial in trials}
    left = {
        form.opcode
        for family in forms().values()
        for form in family
        if form.is_effect and form not in tried and any(role.mark == "[" for role in form.sources)
        if is_on(arch, form)
    }
    assert left == {"fence", "ldmatrix", "stmatrix", "wmma"}


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "blamed"),
    [
        ("access_ld_shared_s8", r"(ld\S*)\.s8", r"\1.u8", r"ld\..*s8"),
        ("access_atom_remote_s32", r"\.min(\S*)\.s32", r".min\1.u32", r"atom\..*min"),
        ("access_red_global_u32", r"\.inc\.", ".dec.", r"red\..*inc"),
        ("access_cp_reduce_async_bulk_global_u32", r"\.max\.", ".min.", r"cp\.reduce.*max"),
        ("access_cp_async_shared", r"(\], 16), %b32_\d+;", r"\1;", r"cp\.async"),
        ("barrier_red", r"\.red\.and", ".red.or", r"bar.*red\.and"),
        ("mbarrier_arrive_drop", "arrive_drop", "arrive", r"mbarrier\.arrive_drop"),
        ("tma_reduce_im2col_4d", r"\.xor\.", ".or.", r"cp\.reduce.*xor"),
        ("tma_replace_swizzle_mode", r"(swizzle_mode\S+ \S+) [12];", r"\1 3;", r"tensormap\.replace"),
    ],
)
def test_a_planted_fault_is_found_and_only_its_spellings_are_blamed(name, pattern, replacement, blamed):
    def card(launch):
        kernel = lw.load_ptx(re.sub(pattern, replacement, launch.kernel.ptx))
        lw.simulate(
            lw.Launch(kernel, launch.grid, launch.block, launch.args, launch.shared_bytes, launch.cluster), workers=1
        )

    differing = report_of(name, card).differing
    assert differing and all(re.match(blamed, spelling) for spelling in differing)


@pytest.mark.parametrize("name", ["access_st_async_remote_b32", "barrier_sync", "mbarrier_init", "tma_publish"])
def test_the_kernels_are_well_defined(name):
    report = lw.check(suite.make(name, SAME.arch, 0, 512).launch, schedules=0)
    assert report.complete and not report.findings


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_ptxas_takes_the_kernels(arch):
    for name in list(suite.memory_kernels(architecture(arch)))[::11]:
        kernel = suite.make(name, architecture(arch), 0, 512).launch.kernel
        assert assemble(kernel.ptx, kernel.module.target)
