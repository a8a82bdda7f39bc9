import numpy as np
import pytest

import lanewise as lw
from lanewise.cli import main
from support.snippets import snippet

A = "(2,8,2,4,2):(2,4L,4,1L,1)"
BOX = "tma(f16, box=(64,64), swizzle=128)"
KERNELS = f'''
import lanewise as lw

@lw.kernel(threads=32)
def staged(x: lw.f16[16, 16], out: lw.f16[16, 16], stages: lw.i32, PITCH: lw.const = 24, VARIANT: lw.const = None):
    tiles = lw.shared((2, 16, PITCH), lw.f16)
    fragment = lw.registers(8, lw.f16).view((16, 16), "{A}")
    for stage in range(stages):
        lw.copy(tiles[stage, :, 0:16], x)
        lw.barrier()
        lw.copy(fragment, tiles[stage, :, 0:16], variant=VARIANT)
        lw.copy(out, fragment)

if __name__ == "__main__":
    raise SystemExit("this part does not run")
'''


@pytest.fixture
def verify(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["verify", *map(str, arguments)])
        printed = capsys.readouterr()
        return stop.value.code, printed.out + printed.err

    return run


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        (["--layout", "(4,8,8):(64,1,8)"], 0, "proved: one-to-one"),
        (["--layout", "(4,8,8):(32,1,8)"], 1, "(0, 0, 4) and (1, 0, 0) are both at offset 32"),
        (
            ["--layout", "Swizzle<3,3,3> o (8,(8,8)):(8,(1,64))", "--covers", "512", "--one-to-one"],
            0,
            "proved: covering",
        ),
        (["--layout", "(2,8):(1,4)", "--shape", "16", "--within", "16"], 1, "element 4 lands on offset 16"),
        (["--layout", "(8,32):(pitch,1)", "--assume", "pitch >= 32"], 0, "assuming pitch >= 32"),
        (["--layout", "(16,16):(17,1)", "--load", A, "--variant", "warp_ldmatrix"], 1, "byte 34"),
        (["--layout", "(16,16):(16,1)", "--store", A], 0, "1 × stmatrix"),
        (["--layout", "(16,16):(16,1)", "--load", A, "--banks"], 1, "2-way"),
        (
            [
                "--layout",
                "(2):(p*q - (2**61-1) * (2**60-93))",
                "--assume",
                "1 < p < 2**62 and 1 < q < 2**62",
                "--timeout",
                "0.1",
            ],
            3,
            "unknown",
        ),
        (["--layout", BOX, "--descriptor", "0x4000004000010002", "--extent", 64], 0, "tile[0:64, 16:32]"),
        (["--layout", BOX, "--descriptor", "0x8000004000010000", "--extent", 64], 1, "this one does: 0x4000004"),
        (["--layout", BOX, "--descriptor", "0x4000004000010000"], 2, "needs --extent"),
        (["--layout", BOX, "--extent", 64], 2, "--extent does not apply"),
        (["--layout", "tma(f32, box=(16,16))", "--load", A], 0, "ld.shared.v2.b32"),
        (["--layout", "(8,4):(1)"], 2, "do not pair up"),
        (["--layout", "(8):(1)", "--banks"], 2, "--banks does not apply"),
        (["--layout", "(8):(1)", "--shape", "3,3"], 2, "has 9"),
        ([], 2, "either a file or --layout"),
        (["missing.py"], 2, "missing.py"),
    ],
)
def test_the_exit_code_is_the_verdict(verify, arguments, code, says):
    found, printed = verify(*arguments)
    assert found == code and says in printed, printed


def test_the_kernels_of_a_python_file(verify, tmp_path):
    path = tmp_path / "kernels.py"
    path.write_bytes(("\ufeff" + KERNELS.replace("\n", "\r\n")).encode())
    code, printed = verify(path, "--assume", "stages <= 2")
    assert code == 0 and "kernels.py:11" in printed and "warp_ldmatrix: 1 × ldmatrix" in printed, printed

    code, printed = verify(path)
    assert code == 1 and "stages = 3" in printed, printed

    code, printed = verify(path, "--constant", "PITCH=17", "--constant", "VARIANT=warp_ldmatrix")
    assert code == 1 and "kernels.py:11" in printed and "byte 34" in printed, printed

    code, printed = verify(path, "--assume", "stages <= 2", "--constant", "PITCH=16", "--banks")
    assert code == 1 and "this swizzle removes every conflict" in printed, printed


@pytest.mark.parametrize(
    ("text", "code", "says"),
    [
        ("x = 1", 2, "no kernel"),
        ("def (", 2, "SyntaxError"),
        ("\n1 / 0", 2, "kernels.py:2"),
        (KERNELS.replace(" = 24", ""), 3, "--constant PITCH="),
    ],
)
def test_a_file_with_nothing_to_prove_is_never_proved(verify, tmp_path, text, code, says):
    (tmp_path / "kernels.py").write_text(text)
    found, printed = verify(tmp_path / "kernels.py")
    assert found == code and says in printed, printed


def test_bank_conflicts_outside_copies_are_unknown_and_not_proved(verify, tmp_path):
    body = "    tile = lw.shared((32, 32), lw.f32)\n    tile[lw.lane_id(), 0] = x[0]\n"
    (tmp_path / "k.py").write_text(f"import lanewise as lw\n@lw.kernel(threads=32)\ndef k(x: lw.f32[1]):\n{body}")
    assert verify(tmp_path / "k.py")[0] == 0
    code, printed = verify(tmp_path / "k.py", "--banks")
    assert code == 3 and "only copies are counted" in printed, printed


def test_run_proves_what_a_script_launches(verify, tmp_path):
    script = KERNELS.replace(" = 24", "").replace(
        'raise SystemExit("this part does not run")',
        "import numpy as np; x = np.zeros((16, 16), np.float16); staged.launch(1, x, x.copy(), STAGES, 24)",
    )
    for stages, code in ((2, 0), (3, 1)):
        (tmp_path / "script.py").write_text(script.replace("STAGES", str(stages)))
        found, printed = verify(tmp_path / "script.py", "--run")
        assert found == code and "a launch of staged" in printed and "warp_ldmatrix" in printed, printed


def test_run_sees_a_launch_that_the_script_makes_in_a_thread(verify, tmp_path):
    launching = "Thread(target=lambda: staged.launch(1, x, x.copy(), 2, 24))"
    script = KERNELS.replace(" = 24", "").replace(
        'raise SystemExit("this part does not run")',
        f"import numpy as np, threading; x = np.zeros((16, 16), np.float16); t = threading.{launching}\n"
        "    t.start(); t.join()",
    )
    (tmp_path / "script.py").write_text(script)
    code, printed = verify(tmp_path / "script.py", "--run")
    assert code == 0 and "a launch of staged" in printed, printed


def test_a_launch_file_is_proved_or_refuted_with_a_launch_that_faults(verify, tmp_path):
    case, fault = tmp_path / "case.zip", tmp_path / "fault.zip"
    snippet("setp.lt.s32 %p0, %g, %n1; @%p0 st.global.u32 [%w0], 0;", np.zeros(32, np.uint32), 32).save(case)
    options = ["--symbolic", "n=1", "--grid", "cdiv(n, 32)", "--save", fault]
    assert verify(case, *options, "--size", "arg0=4*n")[0] == 0 and not fault.exists()
    code, printed = verify(case, *options)
    assert code == 1 and "with n = 33: CTA (1, 0, 0), warp 0, lane 0" in printed
    with pytest.raises(lw.LanewiseError, match="out-of-bounds"):
        lw.simulate(lw.Launch.load(fault))


def test_a_bare_kernel_takes_its_arguments_from_the_command_line(verify, tmp_path):
    path = tmp_path / "kernel.ptx"
    path.write_text(snippet("st.global.u32 [%w0], 0;", np.zeros(1, np.uint32)).kernel.ptx)
    options = ["--block", 32, "-a", "out=zeros:u32:64"]
    assert [verify(path, *options, "--grid", grid)[0] for grid in (2, 3)] == [0, 1]
    assert verify(path, *options, "--grid", "g", "--size", "out=128*g", "--assume", "g < 2**20")[0] == 0
    assert verify(path, *options)[0] == 2


@pytest.mark.parametrize(("ours", "numpys"), [("f64", "float64"), ("f32", "float32"), ("bf16", "bfloat16")])
def test_a_copys_type_may_have_its_name_in_numpy(verify, ours, numpys):
    copy = ["--layout", "(16,16):(16,1)", "--load", A, "--dtype"]
    assert verify(*copy, ours)[0] == 0 and verify(*copy, numpys) == verify(*copy, ours)
