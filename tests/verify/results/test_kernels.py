"""Whole kernels, and mutants of them against the simulator."""

import math
import random
import re
import runpy

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
import lanewise.tile as lt
from support.paths import RECORDINGS, ROOT
from support.results import assert_shown, edited, with_trans
from support.snippets import line_of

ATTENTION = "e = {}(np.exp2(q @ k.mT * {})); out = e / e.sum(-1, keepdims=True) @ v"


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"tile_{name}.py"))[name]


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


def from_triton(name, grid, shared_bytes, *scalars, **buffers):
    kernel = lw.load_ptx(ROOT / "bench" / "kernels" / f"{name}.ptx")
    return lw.Launch(kernel, grid, 128, [*buffers.values(), *scalars, None, None], shared_bytes, buffers=buffers)


def matmul_buffers():
    return {"a": zeros(48, 80), "b": zeros(80, 32), "c": zeros(48, 32)}


def triton_matmul(arch="sm80"):
    return from_triton(f"matmul_{arch}", 1, 98304, 48, 32, 80, **matmul_buffers())


def tile_matmul(arch="sm_80"):
    return example("matmul").launch((2, 1), *matmul_buffers().values(), 32, 32, 32, arch=arch)


def flash(causal=True):
    q, k, v, out = (zeros(1, 40, 16) for _ in range(4))
    return example("attention").launch((2, 1), q, k, v, out, 0.25, 16, causal, 32, 16)


@lt.kernel
def plain_attention(q, k, v, out, scale, N: lt.const, D: lt.const, CAUSAL: lt.const):
    query, keys, values = (lt.load(x, (0, 0, 0), (1, N, D), padding=0).reshape((N, D)) for x in (q, k, v))
    columns = lt.arange(N)
    visible = (columns < k.shape[1]) & (columns <= lt.arange(N)[:, None]) if CAUSAL else columns < k.shape[1]
    weights = lt.where(visible, lt.exp(lt.mma(query, keys.T, lt.zeros((N, N))) * scale), 0)
    weights = (weights / lt.sum(weights, 1, keepdims=True)).astype(v.dtype)
    lt.store(out, (0, 0, 0), lt.mma(weights, values, lt.zeros((N, D))).astype(out.dtype)[None])


def softmax():
    return example("softmax").launch(2, zeros(7, 50, dtype=np.float32), zeros(7, 50, dtype=np.float32), 4, 64)


SOFTMAX = "out = np.exp(x) / np.exp(x).sum(1, keepdims=True)"
FLASH = ATTENTION.format("np.tril", 0.25 * float(np.float32(math.log2(math.e))))


def test_gemms_of_two_compilers_and_two_instructions_are_equivalent():
    assert lw.prove_result(tile_matmul("sm_90"), "c = a @ b")
    for arch in ("sm80", "sm90"):
        assert (proof := lw.prove_equivalent(triton_matmul(arch), tile_matmul())), proof


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_is_plain_attention(causal):
    def plain(causal):
        return plain_attention.launch(1, *(zeros(1, 40, 16) for _ in range(4)), 0.25, 64, 16, causal)

    assert (proof := lw.prove_equivalent(flash(causal), plain(causal))), proof
    proof = lw.prove_equivalent(flash(causal), plain(not causal))
    assert proof.verdict == "refuted"
    facts, launches = proof.counterexample, (proof.launch, proof.counterexample["other"])
    for launch in launches:
        lw.simulate(launch)
    assert [launch.buffers["out"][facts["index"]] for launch in launches] == [facts["got"], facts["wanted"]]
    assert facts["got"] != facts["wanted"]


@pytest.mark.parametrize("arch", ["sm80", "sm90"])
def test_tritons_attention_with_a_scale_that_it_rounds(arch):
    buffers = {name: zeros(1, 128, 64) for name in ("q", "k", "v", "out")}
    launch = from_triton(f"attention_{arch}", (1, 1), 65536, 128, 0.3, **buffers)
    assert lw.prove_result(launch, "e = np.exp(q @ k.mT * np.float32(0.3)); out = e / e.sum(-1, keepdims=True) @ v")


def test_layer_norm():
    x, weight, bias, out = zeros(2, 100), zeros(100), zeros(100), zeros(2, 100)
    launch = example("layer_norm").launch(2, x, weight, bias, out, 2.0**-10, 128)
    claim = "out = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True{}) + 2**-10) * weight + bias"
    assert (proof := lw.prove_result(launch, claim.format(""))) and "divisor" not in str(proof)
    assert_shown(lw.prove_result(launch, claim.format(", ddof=1")), claim.format(", ddof=1"))


@pytest.mark.parametrize(
    ("name", "claim"),
    [
        ("triton_tma_e5m2_reduce_f16", "D += A @ B.T"),
        ("triton_batched_dot", "D = (A.reshape(4, 16, 32) @ B.reshape(4, 32, 16)).ravel()"),
    ],
)
def test_recorded_kernels(name, claim):
    assert (proof := lw.prove_result(lw.Launch.load(RECORDINGS / "kernels" / f"{name}.zip"), claim)), proof


def test_a_stray_trans_is_traced_to_its_instruction_and_lane():
    launch = tile_matmul()
    line = line_of(launch, "x4.shared")
    assert_shown(proof := lw.prove_result(with_trans(launch), "c = a @ b"), "c = a @ b")
    facts = proof.counterexample
    assert facts["index"] == (0, 0) and (facts["ptx_line"], facts["warp"], facts["lane"]) == (line, 0, 0)
    assert (facts["missing"][0], facts["foreign"][0]) == ("a[0, 1] * b[1, 0]", "a[1, 0] * b[1, 0]")
    assert "has a[1, 0] where a[0, 1] should be" in proof.detail and "cp.async" in proof.detail
    assert sum(np.count_nonzero(array) for array in proof.launch.buffers.values()) == 2


def mutants(launch, choose):
    """One constant, one `.trans` or one pair of registers changed, in random order."""
    found = []
    for number, text in enumerate(launch.kernel.ptx.split("\n"), 1):
        if re.match(r"\s*(and|or|xor|shl|shr|add)\.[bsu]32.*, \d+;", text):
            found.append((number, re.sub(r"\d+;", lambda m: f"{int(m[0][:-1]) ^ 1 << choose.randrange(6)};", text)))
        elif re.match(r"\s*(ld|st)matrix", text):
            found.append(
                (number, text.replace(".trans", "") if ".trans" in text else text.replace(".m8n8", ".m8n8.trans"))
            )
        elif re.match(r"\s*(add|sub|mul|max|min)\S*\.f32", text):
            found.append(
                (
                    number,
                    re.sub(r"add|sub|mul|max|min", choose.choice(["add", "sub", "mul"]), text, count=1).replace(
                        ".NaN", ""
                    ),
                )
            )
        elif "shfl" in text:
            found.append((number, text.replace("bfly", "down")))
        elif re.search(r"\{ ?%\w+, ?%\w+[,} ]", text):
            found.append((number, re.sub(r"\{ ?(%\w+), ?(%\w+)", r"{\2, \1", text, count=1)))
    choose.shuffle(found)
    return found


def agrees(launch, claim):
    """With numpy, on inputs small enough that a GEMM is exact. Outputs start as garbage."""
    launch, generator = launch.copy(), np.random.default_rng(1)
    for array in launch.buffers.values():
        array[...] = generator.integers(-4, 5, array.shape) / 2
    wanted = {name: array.astype(np.float64) for name, array in launch.buffers.items()}
    exec(claim, {"np": np}, wanted)
    lw.simulate(launch)
    return all(
        np.allclose(x.astype(np.float64), wanted[name], rtol=4e-3, atol=4e-3) for name, x in launch.buffers.items()
    )


def verdicts_of_mutants(launch, claim, count, seed=0):
    assert lw.prove_result(launch, claim) and agrees(launch, claim)
    verdicts = []
    for line, text in mutants(launch, random.Random(seed)):
        mutant = edited(launch, line, text)
        if len(verdicts) < count and lw.check(mutant, max_instructions=100_000):
            proof = lw.prove_result(mutant, claim)
            verdicts.append(proof.verdict)
            if proof.verdict == "refuted":
                assert_shown(proof, claim)
            else:
                assert agrees(mutant, claim), (line, text, proof)
        if len(verdicts) == count:
            break
    return verdicts


@pytest.mark.parametrize(("make", "claim"), [(tile_matmul, "c = a @ b"), (softmax, SOFTMAX), (flash, FLASH)])
def test_a_mutant_is_refuted_if_it_is_wrong_in_the_simulator(make, claim):
    assert verdicts_of_mutants(make(), claim, 10).count("refuted") >= 4


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int8, np.float32, np.float64])
def test_the_tile_gemm_in_other_types(dtype):
    @lt.kernel
    def product(a, b, c):
        x, y = lt.load(a, (0, 0), (16, 32)), lt.load(b, (0, 0), (32, 8))
        lt.store(c, (0, 0), lt.mma(x, y, lt.zeros((16, 8), c.dtype)))

    wide = {np.int8: np.int32, np.float64: np.float64}.get(dtype, np.float32)
    launch = product.launch(1, zeros(16, 32, dtype=dtype), zeros(32, 8, dtype=dtype), zeros(16, 8, dtype=wide))
    assert (proof := lw.prove_result(launch, "c = a @ b")), proof
    assert lw.prove_result(launch, "c = a[:, 1:] @ b[1:]").counterexample["foreign"] == ("a[0, 0] * b[0, 0]",)
