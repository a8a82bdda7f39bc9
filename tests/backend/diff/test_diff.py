from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.diff import locate
from lanewise.backend.diff.run import diff_sides
from lanewise.backend.gpu.run import has_gpu
from lanewise.backend.sides import Sides
from lanewise.cli import main
from lanewise.sim.instructions import floating
from lanewise.sim.numerics import floats
from support.ptx_text import kernel_of, over_array

# Exact for every value but one, so that only the thread that holds it can notice the planted fault.
SUSPECT = "mul.rp.f32 %f1, %f1, 0f3F800001;"
LOAD, STORE = "ld.global.f32 %f1, [%at];\n", "\nst.global.f32 [%at], %f1;"


SAME = Sides.with_simulator("sm_90", "sm_90")


class Faulty(Sides):
    def simulator(self, launch):
        """With one rounding changed: mul.rp rounds to nearest."""

        def mul(a, b, type, rounding, ftz):
            return floats.mul(a, b, type, "rn" if rounding == "rp" else rounding, ftz)

        with mock.patch.dict(floating._ARITHMETIC, mul=mul):
            return super().simulator(launch)


@pytest.fixture
def planted(run_launch):
    """Compares the faulty simulator with the sound one, and again with the GPU."""
    return partial(
        diff_sides, sides=Faulty(SAME.arch, run_launch, {"gpu": "sound"}, SAME.arch, labels=("faulty", "sound"))
    )


def with_one_inexact(kernel, grid, block, thread, fmad=False):
    x = np.ones(grid * block, np.float32)
    x[thread] = 1.1
    return lw.Launch(kernel, grid, block, [x], fmad=fmad)


def line_of(kernel, text):
    return next(number for number, line in enumerate(kernel.ptx.splitlines(), 1) if text in line)


def test_a_planted_fault_is_found_among_a_thousand_instructions(planted):
    filler = [
        "mul.rn.f32 %f1, %f1, 0f40000000;",
        "add.u64 %rd1, %at, 8;",
        "mul.rz.f32 %f1, %f1, 0f3F000000;",
        "xor.b32 %r2, %i, 5;",
    ]
    kernel = over_array(LOAD + "\n".join([*filler * 150, SUSPECT, *filler * 100]) + STORE)
    launch = with_one_inexact(kernel, 4, 96, 2 * 96 + 45)
    report = planted(launch)
    first = report.first
    assert (first.line, first.cta, first.warp, first.lane) == (line_of(kernel, "mul.rp"), (2, 0, 0), 1, 13)
    assert first.operands == {"%f1": 0x3F8CCCCD} and first.values == (0x3F8CCCCE, 0x3F8CCCCF)
    assert report.count == 1 and "1 ulp apart" in str(report) and not report.notes
    assert launch.buffers["x"][0] == 1


def test_the_search_follows_loops_guards_and_calls(planted):
    function = f""".func (.reg .f32 %f1) step(.reg .f32 a, .reg .b32 n) {{
        .reg .pred p; setp.lt.u32 p, n, 2; mov.f32 %f1, a;
        @!p {SUSPECT}
        ret; }}"""
    loop = """mov.u32 %r3, 0;
        again: call (%f1), step, (%f1, %r3); add.u32 %r3, %r3, 1; setp.lt.u32 %p1, %r3, 3; @%p1 bra again;"""
    kernel = over_array(LOAD + loop + STORE, function)
    first = planted(with_one_inexact(kernel, 2, 40, 79)).first
    assert (first.line, first.cta, first.warp, first.lane) == (line_of(kernel, "mul.rp"), (1, 0, 0), 1, 7)


def test_addresses_clocks_atomics_and_waiting_do_not_mislead_it(planted):
    noise = """.local .b64 kept; .shared .b32 flag;
        st.local.b64 [kept], %at; ld.local.b64 %rd1, [kept]; cvt.u32.u64 %r2, %rd1;
        shfl.sync.bfly.b32 %r2, %r2, 1, 31, -1;
        add.cc.u32 %r3, %r2, 0x80000000; addc.u32 %r3, 0, 0;
        mov.u32 %r4, %clock; mov.u32 %r5, %smid; add.u32 %r4, %r4, %r5;
        atom.global.add.u32 %r6, [tickets], 1; shl.b32 %r6, %r6, 1;
        st.shared.u32 [flag], 0; bar.sync 0; setp.eq.u32 %p1, %i, 63; @%p1 st.volatile.shared.u32 [flag], 1;
        wait: ld.volatile.shared.u32 %r7, [flag]; setp.eq.u32 %p2, %r7, 0; @%p2 bra wait;\n"""
    kernel = over_array(LOAD + noise + SUSPECT + STORE, ".global .u32 tickets;")
    first = planted(with_one_inexact(kernel, 1, 64, 3)).first
    assert (first.line, first.lane, first.is_origin) == (line_of(kernel, "mul.rp"), 3, True)


def test_fused_multiplies_stay_fused_while_traced(planted):
    fusable = "mul.f32 %f2, %f1, %f1; sub.f32 %f2, %f2, 0f3F9AE148;\n"
    kernel = over_array(LOAD + fusable + SUSPECT + "\nst.global.f32 [%at+128], %f2;" + STORE)
    x = np.ones(64, np.float32)
    x[9] = 1.1
    report = planted(lw.Launch(kernel, 1, 32, [x], fmad=True))
    assert report.first.lane == 9 and not any("tracing changed" in note for note in report.notes)


def test_a_large_grid_is_traced_where_the_output_differs(planted, monkeypatch):
    monkeypatch.setattr(locate, "_USUAL_TRACE_BYTES", 1)
    first = planted(with_one_inexact(over_array(LOAD + SUSPECT + STORE), 50, 32, 41 * 32 + 6)).first
    assert (first.cta, first.lane) == ((41, 0, 0), 6)


def test_a_trace_that_is_cut_short_says_so(planted, monkeypatch):
    monkeypatch.setattr(locate, "MAX_TRACE_BYTES", 32 * 8 * 20)
    report = planted(with_one_inexact(over_array(LOAD + SUSPECT + STORE), 1, 32, 6))
    assert report and report.first is None and "only the start of each thread's work" in str(report)


def test_a_difference_from_memory_blames_no_instruction():
    def with_other_input(launch):
        launch.buffers["x"][4] = 3
        lw.simulate(launch)

    kernel = over_array("\n" + LOAD + SUSPECT + STORE)
    report = diff_sides(with_one_inexact(kernel, 1, 32, 0), replace(SAME, reference=with_other_input))
    assert (report.first.line, report.first.lane, report.first.is_origin) == (line_of(kernel, "ld.global"), 4, False)


def test_a_fusion_that_was_not_predicted_is_not_pinned_on_an_instruction():
    def never_fusing(launch):
        launch.fmad = False
        lw.simulate(launch)

    kernel = over_array(LOAD + "mul.f32 %f2, %f1, %f1; sub.f32 %f1, %f2, 0f3F9AE148;" + STORE)
    report = diff_sides(with_one_inexact(kernel, 1, 32, 0, fmad=True), replace(SAME, reference=never_fusing))
    assert report and report.first is None and "otherwise than predicted" in report.notes[0]


MMA = """.reg .b64 a, d; .reg .b32 t, r<4>; .reg .f32 c<4>;
    ld.param.u64 a, [x]; ld.param.u64 d, [out]; mov.u32 t, %tid.x;
    mad.wide.u32 a, t, 16, a; mad.wide.u32 d, t, 16, d;
    ld.global.v4.b32 {r0, r1, r2, r3}, [a];
    mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {c0, c1, c2, c3},
        {r0, r1, r2, r3}, {r3, r0}, {0.0, 0.0, 0.0, 0.0};
    st.global.v4.f32 [d], {c0, c1, c2, c3};"""


@pytest.fixture
def mma_launch():
    x = np.random.default_rng(0).standard_normal((32, 8)).astype(np.float16)
    return lw.Launch(kernel_of(MMA, ".param .u64 x, .param .u64 out"), 1, 32, [x, np.zeros((32, 4), np.float32)])


def test_two_architectures_part_at_the_mma(mma_launch):
    report = lw.diff(mma_launch, "sm_80", against="sm_90")
    assert report.first.line == line_of(mma_launch.kernel, "mma.sync")
    assert report.first.lane == report.buffers[0].first[0]
    assert not lw.diff(mma_launch, "sm_90", against="sm_90")


def test_the_command_compares_with_a_recording(mma_launch, tmp_path, capsys):
    answers = mma_launch.copy()
    lw.simulate(answers)
    mma_launch.recorded = dict(answers.buffers)
    for code, words in ((0, "agree: all 384 elements"), (1, "out[5, 2] is")):
        mma_launch.save(tmp_path / "case.zip")
        with pytest.raises(SystemExit) as exit:
            main(["diff", str(tmp_path / "case.zip"), "--against", "recorded"])
        output = capsys.readouterr().out
        assert exit.value.code == code and words in output
        mma_launch.recorded["out"][5, 2] += 1
    assert "st.global.v4.f32" in output and "warp 0, lane 5" in output


def test_the_command_takes_a_bare_kernel(mma_launch, tmp_path, capsys):
    (tmp_path / "k.ptx").write_text(mma_launch.kernel.ptx)
    launch = ["--grid", "1", "--block", "32", "-a", "random:f16:32x8", "-a", "out=zeros:f32:32x4"]
    with pytest.raises(SystemExit) as exit:
        main(["diff", str(tmp_path / "k.ptx"), "--against", "sm_80", *launch])
    assert exit.value.code == 1 and "mma.sync" in capsys.readouterr().out


def test_with_nothing_to_compare_with_it_says_so(mma_launch):
    with pytest.raises(lw.LanewiseError, match="no recorded outputs"):
        lw.diff(mma_launch, against="recorded" if has_gpu() else None)
    with pytest.raises(lw.LanewiseError, match="against is"):
        lw.diff(mma_launch, against="a100")
