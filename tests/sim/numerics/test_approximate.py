import hashlib
import math

import numpy as np
import pytest

from lanewise.sim.isa.matching import matches
from lanewise.sim.numerics import approx, approx_compiled
from lanewise.sim.ptxas import approx_exact
from lanewise.specs.architectures import architecture
from lanewise.specs.errors import UnsupportedError

# An H200's results for every n-th bit pattern, from zero: n, and the start of their SHA-256 as little-endian u32.
# For f64, both the patterns and the results are upper words.
RECORDED = {
    "tanh.approx.f16": (1, "04c101edee75044a"),
    "tanh.approx.bf16": (1, "481232edc8659883"),
    "ex2.approx.f16": (1, "a29ee2bdcd537add"),
    "ex2.approx.ftz.bf16": (1, "b82d0870e3aef132"),
    "ex2.approx.ftz.f32": (65521, "18f6d68c0dc1326e"),
    "lg2.approx.ftz.f32": (8191, "b718cbb0e3bc977e"),
    "rcp.approx.ftz.f32": (65521, "779eeb6acb8613b7"),
    "rsqrt.approx.ftz.f32": (65521, "1bcec59f28c1afc1"),
    "sqrt.approx.ftz.f32": (65521, "28d77b9c532da54c"),
    "sin.approx.ftz.f32": (8191, "0f8df87d7a523d67"),
    "cos.approx.ftz.f32": (8191, "a5fb29161df66938"),
    "tanh.approx.f32": (65521, "85844fd35a1a5a4a"),
    "rcp.approx.ftz.f64": (65521, "59e067da77a67d22"),
    "rsqrt.approx.ftz.f64": (65521, "8892d2e947cabd0b"),
}
UNARY = ["ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos", "tanh"]


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def execute(spelling, bits, arch="sm_90"):
    opcode, *modifiers = spelling.split(".")
    form, op, _ = matches(opcode, tuple(modifiers), architecture(arch))[0]
    return form.meaning(op, bits.astype(op.type.raw).view(op.type.carrier)).view(op.type.raw)


def singles(seed):
    """Random patterns, and the neighbours of every power of two and of the points where ex2 changes its ways."""
    random = np.random.default_rng(seed).integers(0, 1 << 32, 20_000)
    marks = np.concatenate(
        [np.arange(512) << 23, np.float32([-126, -127, -149, -150, -151, -252, -254]).view(np.uint32)]
    )
    return np.concatenate([random, (marks[:, None] + np.arange(-3, 4)).ravel()]).astype(np.uint32).view(np.float32)


@pytest.mark.parametrize("spelling", RECORDED)
def test_results_are_those_of_the_gpu(spelling):
    step, digest = RECORDED[spelling]
    bits = np.arange(0, 1 << 16 if step == 1 else 1 << 32, step, dtype=np.uint64)
    results = execute(spelling, bits << 32) >> 32 if spelling.endswith("f64") else execute(spelling, bits)
    assert hashlib.sha256(results.astype("<u4").tobytes()).hexdigest().startswith(digest)


@pytest.mark.parametrize("ftz", [False, True])
@pytest.mark.parametrize("name", UNARY)
def test_compiled_function_equals_its_twin(name, ftz):
    x = singles(1)
    fast, plain = (getattr(module, name)(x, ftz).view(np.uint32) for module in (approx_compiled, approx))
    np.testing.assert_array_equal(fast, plain)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("ftz", [False, True])
def test_compiled_division_equals_its_twin(ftz, full):
    b = singles(2)
    for a in (np.random.default_rng(3).permutation(b), b * approx.TINY, b[:3, None]):
        fast, plain = (module.divide(a, b, ftz, full).view(np.uint32) for module in (approx_compiled, approx))
        np.testing.assert_array_equal(fast, plain)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 1, 1), (1, 3, 1), (5, 3, 1), (1, 1, 32), (5, 1, 32)])
def test_compiled_division_by_shared_divisors(shape):
    values = singles(5)
    a, b = values[:480].reshape(5, 3, 32), values[480:].repeat(2)[: math.prod(shape)].reshape(shape)
    fast, plain = (module.divide(a, b, False, True).view(np.uint32) for module in (approx_compiled, approx))
    np.testing.assert_array_equal(fast, plain)


def test_pair_is_two_single_results():
    bits = np.random.default_rng(4).integers(0, 1 << 32, 1000)
    expected = execute("tanh.approx.bf16", bits >> 16).astype(np.uint32) << 16 | execute("tanh.approx.bf16", bits)
    np.testing.assert_array_equal(execute("tanh.approx.bf16x2", bits), expected)


def test_bf16_forms_need_hopper():
    with pytest.raises(UnsupportedError, match="requires sm_90"):
        execute("ex2.approx.ftz.bf16", np.zeros(1), "sm_80")


@pytest.mark.parametrize(
    ("name", "function"),
    [("ex2", math.exp2), ("lg2", math.log2), ("rsqrt", lambda x: x**-0.5), ("sin", math.sin), ("cos", math.cos)],
)
def test_constants_are_correctly_rounded(name, function):
    arguments = [0.001, 0.7, 1, 3.14159274, 100.3] + [1e30, 3e38] * (name != "ex2")
    for x in np.float32(arguments):
        assert approx_exact.fold(name, np.array([x]), False) == np.float32(function(float(x)))
