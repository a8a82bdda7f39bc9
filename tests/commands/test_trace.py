"""lanewise trace."""

import subprocess
import sys

import numpy as np
import pytest

import lanewise as lw
from lanewise.cli import main
from support.snippets import line_of, snippet

BODY = """.loc 1 7 0
cvt.rn.f32.u32 %r0, %g;
setp.lt.u32 %p0, %t, 3;
.loc 1 8 0
@%p0 st.global.b32 [%w0], %r0;
cvt.rn.f16x2.f32 %r1, %r0, 0f3F000000;
atom.shared.add.u32 %r2, [count], 2;
@%p0 mbarrier.init.shared.b64 [signal], 3;
mbarrier.test_wait.parity.shared.b64 %p1, [signal], 0;"""
MODULE = '.file 1 "k.py"\n.shared .u32 count;\n.shared .u64 signal;'


@pytest.fixture
def trace(tmp_path, capsys):
    def run(launch, *arguments):
        launch.save(tmp_path / "case.zip")
        with pytest.raises(SystemExit) as stop:
            main(["trace", str(tmp_path / "case.zip"), *map(str, arguments)])
        out, error = capsys.readouterr()
        return stop.value.code, out.splitlines(), error

    return run


def example():
    return snippet(BODY, np.zeros(128, np.float32), grid=2, block=64, module=MODULE)


def test_each_line_has_the_warp_the_place_and_what_was_written(trace):
    launch = example()
    code, lines, _ = trace(launch, "--cta", 1, "--warp", 0, "--line", "k.py:8")
    first = line_of(launch, "st.global")
    assert code == 0 and len(lines) == 6
    assert lines[0].startswith(f"cta=1,0,0 warp=0 lanes=0-2 ptx={first} k.py:8 @%p0 st.global.b32 [%w0], %r0; -> ")
    written = [line.partition(" -> ")[2] for line in lines]
    assert written[0] == "[arg0+256:12]=64.0,65.0,66.0"
    assert written[1].startswith("%r1=0.5|64.0,0.5|65.0,")
    assert written[2:] == ["%r2=0,2..62 [count+0:4]=128", "[signal+0]=mbarrier", "%p1=0", ""]


def test_filters_combine(trace):
    launch = example()
    everything = trace(launch)[1]
    assert len(everything) == 4 * 14 and {line.split()[0] for line in everything} == {"cta=0,0,0", "cta=1,0,0"}
    stores = trace(launch, "--ptx-line", line_of(launch, "st.global"))[1]
    assert stores == [line for line in everything if "st.global" in line] == trace(launch, "--opcode", "st")[1]
    assert [line.split()[2] for line in sorted(stores)] == ["lanes=0-2", "lanes=none"] * 2
    lines = trace(launch, "--cta", 0, "--lane", "2,5", "--opcode", "st", "--opcode", "cvt.f32.u32")[1]
    assert [line.partition(" -> ")[2] for line in lines] == ["%r0=2.0,5.0", "%r0=34.0,37.0", "[arg0+8:4]=2.0"]


def test_a_bulk_copy_shows_its_first_bytes_and_its_size(trace):
    body = """setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [signal], 1;
    @%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%a0], 1024, [signal];"""
    module = ".shared .align 16 .b8 tile[1024];\n.shared .u64 signal;"
    (line,) = trace(snippet(body, np.arange(256, dtype=np.uint32), module=module), "--opcode", "cp")[1]
    assert line.endswith("-> [tile+0:512]=0x0,0x1..0x7f (1024 bytes in all) [signal+0]=mbarrier")


def test_a_bare_ptx_file_is_traced_and_a_reused_register_has_each_instruction_s_type(tmp_path, capsys):
    (tmp_path / "k.ptx").write_text(snippet("neg.s32 %r0, %n0; cvt.rn.f32.s32 %r0, %r0;", 0).kernel.ptx)
    with pytest.raises(SystemExit) as stop:
        main(["trace", str(tmp_path / "k.ptx"), "--grid", "1", "--block", "32", "-a", "5"])
    written = [line.partition(" -> ")[2] for line in capsys.readouterr().out.splitlines()]
    assert stop.value.code == 0 and written[-3:-1] == ["%r0=-5", "%r0=-5.0"]


def test_what_the_kernel_prints_comes_in_its_place(trace):
    @lw.kernel(threads=1)
    def greet(n: lw.i32):
        lw.printf("n is %d\n", n)

    lines = trace(greet.launch(1, 4))[1]
    assert " call " in lines[lines.index("printf n is 4") - 1]


def test_a_fault_comes_after_the_lines_that_led_to_it(trace):
    code, lines, error = trace(snippet("st.global.u32 [%w0+4], %t;", np.zeros(32, np.uint32)))
    assert code == 1 and "mad.wide" in lines[-1] and "out-of-bounds" in error


@pytest.mark.parametrize("wrong", ["--cta=2", "--warp=2", "--lane=32", "--lane=x", "--line=9", "--opcode=mma"])
def test_a_filter_that_can_match_nothing_is_refused(trace, wrong):
    code, lines, error = trace(example(), wrong)
    assert (code, lines) == (2, []) and error.startswith("error: ")


def test_it_streams_and_ends_quietly_when_the_reader_leaves(tmp_path):
    snippet("mov.u32 %r0, 0; again: add.u32 %r0, %r0, 1; bra again;", grid=10**6).save(tmp_path / "endless.zip")
    command = [sys.executable, "-c", "from lanewise.cli import main; main()", "trace", tmp_path / "endless.zip"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"cta=0,0,0 warp=0")
        process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (0, b"")
