"""The commands that follow data: trace --origins, show --operands, and verify --claim and --equivalent."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.cli import main
from support.results import named, small_matmul, with_trans

BODY = """ld.global.b32 %r0, [%w0];
mov.b32 {%h0, %h1}, %r0; cvt.f32.f16 %r4, %h1; add.f32 %r5, %r4, %r4; setp.lt.u32 %p0, %t, 2;
shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1; prmt.b32 %r2, %r0, %r1, 0x5410;
st.global.b32 [%w1], %r2;"""


def example():
    return named(BODY, A=np.zeros((8, 8), np.float16), out=np.zeros(64, np.float16))


@pytest.fixture
def command(tmp_path, capsys):
    def run(name, launch, *arguments):
        launch.save(tmp_path / "case.zip")
        with pytest.raises(SystemExit) as stop:
            main([name, str(tmp_path / "case.zip"), *map(str, arguments)])
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_trace_names_elements_in_place_of_values(command):
    code, text = command("trace", example(), "--origins", "--lane", "4,5")
    written = [line.partition(" -> ")[2] for line in text.splitlines()]
    assert code == 0 and {"%r4=A[1, 1],A[1, 3]", "%r5=computed", "%p0=0"} <= set(written)
    assert "[out+16:8]=A[1, 0],A[1, 2],A[1, 2],A[1, 0]" in written


def test_show_finds_the_first_product_with_an_element_out_of_place(command, tmp_path):
    assert "224 elements are out of place" in command("show", with_trans(small_matmul()), "--operands")[1]
    assert "No element is seen" in command("show", small_matmul(), "--operands", "--warp", 1)[1]
    assert command("show", small_matmul(), "--operands", "--out", tmp_path / "a.svg")[0] == 0
    assert "what it holds" in (tmp_path / "a.svg").read_text()
    for launch, arguments, says in [
        (example(), ["--operands"], "the kernel has no mma"),
        (small_matmul(), ["--operands", "--ptx-line", 1], "the nearest is at line"),
        (small_matmul(), ["--operands", "--banks"], "goes only with"),
        (small_matmul(), ["--cta", 0], "for --operands"),
    ]:
        code, text = command("show", launch, *arguments)
        assert code == 2 and says in text


def test_verify_proves_results_and_equivalence(command, tmp_path):
    small_matmul().save(other := tmp_path / "other.zip")
    assert command("verify", small_matmul(), "--claim", "c = a @ b")[0] == 0
    assert command("verify", small_matmul(), "--equivalent", other, "--fixed", "a,b")[0] == 0
    code, text = command("verify", with_trans(small_matmul()), "--equivalent", other, "--save", tmp_path / "fault.zip")
    assert code == 1 and "has a[1, 0] where a[0, 1] should be" in text and "lanewise run" in text
    assert np.count_nonzero(lw.Launch.load(tmp_path / "fault.zip").buffers["a"]) == 1
    assert command("verify", small_matmul(), "--claim", "c = a @ b * (1 + 2**-30)")[0] == 3
    code, text = command("verify", small_matmul(), "--claim", "c = 0", "--claim", "a = a")
    assert code == 1 and "refuted: matmul computes c = 0" in text and "proved: matmul computes a = a" in text
    for arguments, says in [
        (["--claim", "c = a @"], "not Python"),
        (["--claim", "c = 0", "--equivalent", other], "--equivalent does not apply to --claim"),
        (["--claim", "c = 0", "--symbolic", "n=1"], "--symbolic does not apply"),
        (["--claim", "c = 0", "--assume", "n > 1"], "--assume does not apply"),
        (["--fixed", "a"], "--fixed does not apply"),
    ]:
        code, text = command("verify", small_matmul(), *arguments)
        assert code == 2 and says in text
