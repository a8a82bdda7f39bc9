"""Sizes and strides that are unknown together, and the indices that overflow among them."""

import importlib.util

import numpy as np
import pytest

import lanewise as lw
from support.snippets import line_of, snippet, words

ROWS = {"symbolic": {"rows": 1}, "grid": "rows", "sizes": {"arg0": "4 * 4096 * rows"}}


def row_kernel(index, kind):
    body = f"mov.u32 %r1, %ctaid.x;\n{index}\nmad.wide.{kind} %d0, %r0, 4, %a0;\nst.global.u32 [%d0], 0;"
    return snippet(body, np.zeros(4096, np.uint32), 1, 4096)


@pytest.mark.parametrize(("kind", "word", "rows"), [("s32", "signed", 2**19 + 1), ("u32", "unsigned", 2**20 + 1)])
@pytest.mark.parametrize("product", ["mul.lo.s32 %r2, %r1, %n2;", "shl.b32 %r2, %r1, 12;"])
def test_an_overflow_is_named_with_its_least_size_and_its_multiplication(kind, word, rows, product):
    launch = row_kernel(f"{product}\nadd.s32 %r0, %r2, %t;", kind)
    assert lw.prove_launch(launch, assume=f"rows < {rows}", **ROWS)
    proof = lw.prove_launch(launch, **ROWS)
    assert proof.counterexample["rows"] == rows and f"\n{word} overflow" in proof.parts[0].detail
    assert f"widen this multiplication to 64 bits: PTX line {line_of(launch, product)}:" in str(proof)
    assert f"the least size at which it fails is rows = {rows}" in str(proof)
    assert ("no index overflows" in proof.claim) == (kind == "u32")  # which stays in bounds


def test_the_cure_is_proved():
    body = "mov.u32 %r1, %ctaid.x; mul.wide.s32 %d0, %r1, %n2; mad.lo.s64 %d0, %d0, 4, %a0; st.global.u32 [%d0], 0;"
    proof = lw.prove_launch(snippet(body, np.zeros(1, np.uint32), 1, 4096), **ROWS)
    assert proof and "overflow" not in str(proof)


def test_a_sum_that_overflows_names_the_multiplication_too():
    launch = row_kernel("mul.lo.s32 %r2, %r1, %n2;\nadd.s32 %r0, %r2, 4096;", "s32")
    said = str(lw.prove_launch(launch, **ROWS | {"sizes": {"arg0": "4 * 4096 * (rows + 2)"}}))
    assert f"widen this sum to 64 bits: PTX line {line_of(launch, 'add.s32')}" in said
    assert f"feeds it: PTX line {line_of(launch, 'mul.lo.s32')}" in said


def test_a_counter_that_overflows_late_in_its_loop_is_refuted():
    body = """mov.u32 %r0, %t; setp.ge.s32 %p0, %r0, %n1; @%p0 ret;
    L: mad.wide.s32 %d0, %r0, 4, %a0; st.global.u32 [%d0], 0;
    add.s32 %r0, %r0, 1024; setp.lt.s32 %p0, %r0, %n1; @%p0 bra L;"""
    proof = lw.prove_launch(snippet(body, np.zeros(1, np.uint32), 1), {"n": 1}, sizes={"arg0": "4 * n"})
    assert proof.counterexample["n"] == 2**31 - 1023 and "signed overflow" in str(proof)


def test_a_product_that_is_small_is_not_blamed():
    launch = row_kernel("mul.lo.s32 %r2, %r1, 32;\nadd.s32 %r0, %r2, %n1; add.s32 %r0, %r0, %t;", "s32")
    said = str(lw.prove_launch(launch, {"n": 1}, grid=2, sizes={"arg0": "4 * n + 256"}))
    assert "widen this sum" in said and "multiplication" not in said


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"grid": (1, "n")}, "the grid is at most"),
        ({"sizes": {"arg0": "4 * (n - 9) + 4"}, "assume": "n != 8"}, "no size is negative"),
        ({"shared_bytes": "n"}, "at most 232448 bytes"),
        ({"grid": "ceil(99 / n)"}, "n != 0"),
    ],
)
def test_values_for_which_there_is_no_launch_are_stated(options, says):
    launch = snippet("st.global.u32 [%a0], 0;", np.zeros(1, np.uint32), 1)
    proof = lw.prove_launch(launch, {"n": 1}, **options)
    assert proof and says in str(proof)
    assert says not in str(lw.prove_launch(launch, {"n": 1}, **options | {"assume": "9 <= n <= 99"}))


@pytest.mark.parametrize("name", ["eq", "lt", "le", "gt", "ge"])
def test_lane_masks_are_the_simulators(name):
    masks = words(f"mov.u32 %r0, %lanemask_{name}; st.global.u32 [%w0], %r0;")
    for lane in (0, 5, 31):
        body = f"mov.u32 %r0, %lanemask_{name}; setp.eq.u32 %p0, %r0, {masks[lane]}; @%p0 st.global.u32 [%a0+4], 0;"
        assert lw.prove_launch(snippet(body, np.zeros(1, np.uint32))).counterexample["lane"] == lane


def test_a_hash_may_wrap_and_a_plain_overrun_is_no_overflow():
    hashed = "mul.lo.u32 %r2, %r1, 2654435761; rem.u32 %r0, %r2, %n1;"
    proof = lw.prove_launch(row_kernel(hashed, "u32"), **ROWS)
    overrun = lw.prove_launch(row_kernel("mad.lo.s32 %r0, %r1, %n2, 4096;", "s32"), **ROWS)
    assert proof and overrun.verdict == "refuted" and "overflow" not in f"{proof}{overrun}"


def test_a_flat_index_is_split_by_an_unknown_width():
    body = """mul.lo.s32 %r1, %n1, %n2; setp.ge.s32 %p0, %g, %r1; @%p0 ret;
    div.s32 %r2, %g, %n2; rem.s32 %r3, %g, %n2; mad.lo.s32 %r0, %r3, %n{}, %r2;
    mad.wide.s32 %d0, %r0, 4, %a0; st.global.u32 [%d0], 0;"""

    def proof(pitch):
        launch = snippet(body.format(pitch), np.zeros(1, np.uint32), 1, 1)
        options = {"grid": "ceil(m * n / 32)", "sizes": {"arg0": "4 * m * n"}, "assume": "m <= 9999 and n <= 9999"}
        return lw.prove_launch(launch, {"m": 1, "n": 2}, **options)

    assert proof(1) and (proof(2).counterexample["m"], proof(2).counterexample["n"]) == (1, 2)


def test_a_parameter_has_the_name_that_the_launch_notes(tmp_path):
    launch = snippet("setp.lt.s32 %p0, %t, %n1; @%p0 st.global.u32 [%w0], 0;", np.zeros(1, np.uint32), 1, 0, 0)
    launch.notes["parameters"] = ["out", "n", "pair", "pair"]
    launch.save(tmp_path / "case.zip")
    assert lw.prove_launch(lw.Launch.load(tmp_path / "case.zip"), ["n"], sizes={"arg0": "4 * n"})
    with pytest.raises(lw.LanewiseError, match=r"several.*1 \(n = 1\)"):
        lw.prove_launch(launch, ["pair"])


if importlib.util.find_spec("triton"):
    import triton
    import triton.language as tl

    @triton.jit
    def matmul(a, b, c, M, N, K, sa, sb, sc, MASKED: tl.constexpr):
        """In groups of rows, which wrap round at the edge."""
        rows, columns, k = tl.cdiv(M, 32), tl.cdiv(N, 32), tl.arange(0, 32)
        first, rank = tl.program_id(0) // (8 * columns) * 8, tl.program_id(0) % (8 * columns)
        height = min(rows - first, 8)
        i, j = (first + rank % height) * 32 + k, rank // height * 32 + k
        left, right = a + (i % M)[:, None] * sa + k[None, :], b + k[:, None] * sb + (j % N)[None, :]
        total = tl.zeros((32, 32), tl.float32)
        for step in range(tl.cdiv(K, 32)):
            x = tl.load(left, k[None, :] < K - step * 32, 0.0)
            total = tl.dot(x, tl.load(right, k[:, None] < K - step * 32 * MASKED, 0.0), total)
            left, right = left + 32, right + 32 * sb
        tl.store(c + i[:, None] * sc + j[None, :], total.to(tl.float16), (i[:, None] < M) & (j[None, :] < N))

    @triton.jit
    def fill(x, n):
        at = tl.program_id(0) * 512 + tl.arange(0, 512)
        tl.store(x + at, 1.0, at < n)

    @triton.jit
    def centre(out, x, rows, n, pitch, MASKED: tl.constexpr):
        start, total = tl.program_id(0) * pitch, tl.zeros([256], tl.float32)
        for first in range(0, n, 256):
            columns = first + tl.arange(0, 256)
            total += tl.load(x + start + columns, columns < n, 0.0)
        for first in range(0, n, 256):
            columns = first + tl.arange(0, 256)
            tl.store(out + start + columns, tl.sum(total, 0) / n, columns < n + 1 - MASKED)


@pytest.mark.parametrize(("masked", "verdict"), [(1, "proved"), (0, "refuted")])
def test_a_strided_matmul_is_decided(masked, verdict):
    pytest.importorskip("triton")
    names, arrays = ["M", "N", "K", "sa", "sb", "sc"], [np.zeros((64, 64), np.float16) for _ in "abc"]
    launch = lw.triton_launch(matmul, 4, *arrays, *[64] * 6, MASKED=masked, arch="sm_80", num_stages=2)
    assume = [f"16 <= {name} <= 4096 and {name} % 16 == 0" for name in names] + ["sa >= K", "sb >= N", "sc >= N"]
    sizes = {"a": "2 * M * sa", "b": "2 * K * sb", "c": "2 * ((M - 1) * sc + N)"}
    proof = lw.prove_launch(launch, names, grid="cdiv(M, 32) * cdiv(N, 32)", sizes=sizes, assume=assume, arch="sm_80")
    assert proof.verdict == verdict, proof


@pytest.mark.parametrize(
    ("masked", "limit", "says"),
    [
        (1, "rows * pitch <= 2**30", "proved: addresses"),
        (0, "rows * pitch <= 2**30", "n = 1"),
        (1, "n < 9", "overflow"),
    ],
)
def test_a_row_kernel_is_decided(masked, limit, says):
    pytest.importorskip("triton")
    launch = lw.triton_launch(centre, 2, *(np.zeros((2, 9), np.float32) for _ in "ox"), 2, 9, 9, MASKED=masked)
    sizes = dict.fromkeys(("out", "x"), "4 * ((rows - 1) * pitch + n)")
    proof = lw.prove_launch(launch, ["rows", "n", "pitch"], grid="rows", sizes=sizes, assume=["n <= pitch", limit])
    assert says in str(proof) and all(part.verdict != "unknown" for part in proof.parts), proof


def test_a_refutation_recalls_what_triton_compiled_for():
    pytest.importorskip("triton")
    launch = lw.triton_launch(fill, 1, np.zeros(512, np.float32), 512)
    options = {"grid": "ceil(n / 512)", "sizes": {"x": "4 * n"}}
    assert "assume n % 16 == 0" in lw.prove_launch(launch, ["n"], **options).notes[0]
    assert lw.prove_launch(launch, ["n"], assume="n % 16 == 0", **options)
