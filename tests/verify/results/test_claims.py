"""A claim means what numpy means, and a bad one gets a clear error."""

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw
from lanewise.verify.results.claims import claimed
from lanewise.verify.results.doubles import Valuation
from lanewise.verify.results.graph import Graph
from lanewise.verify.results.sides import GraphInputs
from support.results import named

EXPRESSIONS = """
a @ b + a[:, :1] * 2 - 1 / (1 + a[0, 0] ** 2)
t @ b[:, 0] + np.dot(t, b)[..., 1] + np.dot(a[0], a[1]) + (a[0] @ b).sum()
np.einsum('hmk,kn->hnm', t, b) + np.einsum('...mk,kn', t, b).mT + np.einsum('ii', a[:, :3]) + np.einsum('mk,kn,jn->', a, b, b)
np.tensordot(t, b, 1) + np.tensordot(t, a, ((1, 2), (0, 1)))[:, None, None] + np.outer(a[:, 0], b[0]) + np.trace(a)
np.cumsum(t, 1) + t.cumsum(-1) * np.cumprod(t, axis=2) + np.maximum.accumulate(t, 2) + t.cumsum()[-1]
t.max(1) - t.min((0, 1)) + t.mean(1) * t.var(-2, ddof=1) + t.std() + t.prod(1) + np.add.reduce(t, 1)
np.exp(a) + np.exp2(a - a.max()) + np.log(abs(a) + 1) + np.sqrt(a * a) + np.tanh(a) * np.sin(a) - np.cos(a) + 2**a
np.where((a > 0) & ~(a >= 1) | (a < -1), a, -a) + np.clip(a, -0.5, 0.25) + (a == a[0]) + (a != 0) * 1.5 + (a > 1).any()
np.tril(a, 1) + np.triu(a) + np.roll(a, 1, 1) + np.flip(a, 0) + np.pad(a, ((1, 0), (0, 2)), constant_values=3)[:3, 2:]
np.concatenate([a, np.ones((1, 4))])[1:] + np.stack(np.split(t, 2))[1, 0] + np.repeat(a, 2, 0)[::2] + np.tile(a[0], (3, 1))
np.exp(np.where(np.tri(3, 4, dtype=bool), a, -np.inf)) + (a * a + 1) ** -1.5 + a[[2, 0, 1]] + a.astype(np.float16)
(i >> 2 & 15) - (i | 3) * (i ^ u) + (i << 3) + ~i + (u >> np.arange(4)) + np.unpackbits(u, axis=1, bitorder='little')[:, 3:7]
np.lib.stride_tricks.sliding_window_view(a, 2, 1).sum(-1) + sum(row[:3] for row in a) + np.zeros_like(a[:, 1:])
1 * ((a > 0) + (a > -1)) + ((a > 0) @ (b > 0))[:, :4] + np.einsum('mk,kn', a > 0, b > 0)[:, 1:] + np.dot(a[0] > -2, a[1] > -2)
(a > 0).cumsum(1) + (a > -1).sum(0) + (np.square(a > 0) + (a > 0)) + (abs(a > 0) + (a > 0)) + np.add(a > 0, a > 0, dtype=int)
1 * (np.pad(a > 0, 1)[1:-1, 2:] + (a > 0)) + np.full_like(a > 0, 2) + (np.maximum.accumulate(a > 0) + (a > 0))
1 * u.astype(np.int8).astype(int) + i.astype(np.uint8) + ((i << 4).astype(np.int8) >> 4) + (i * i * i).astype(np.int16)
""".split("\n")[1:-1]  # fmt: skip  # noqa: E501, SIM905


def arrays():
    random = np.random.default_rng(0)
    found = {
        name: random.integers(-8, 9, shape) / 4 for name, shape in {"a": (3, 4), "b": (4, 5), "t": (2, 3, 4)}.items()
    }
    return found | {"i": random.integers(-128, 128, (3, 4), np.int8), "u": random.integers(0, 256, (3, 4), np.uint8)}


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_claim_has_numpys_value(expression):
    given = arrays()
    wanted = eval(expression, {"np": np, **given, "i": given["i"].astype(int), "u": given["u"]} | {})
    graph, launch = Graph(), named("", **given, out=np.zeros(wanted.shape))
    inputs = GraphInputs(graph, launch, ())
    nodes = claimed(graph, inputs, f"out = {expression}", ())["out"]
    valuation = Valuation(graph, nodes)
    for cells, numbers in inputs.numbered():
        valuation.values[numbers] = inputs.allocations[cells.allocation].data.view(cells.dtype)
    valuation.run()
    np.testing.assert_allclose(valuation.at(nodes)[0], wanted, rtol=1e-6, atol=1e-6)


def doubling(dtype=np.float32):
    body = "ld.global.f32 %r1, [%w0]; add.f32 %r1, %r1, %r1; st.global.f32 [%w1], %r1;"
    return named(body, x=np.zeros(32, np.float32), out=np.zeros(40, dtype))


def in_place(x, out):
    out[:32] = 2 * x


@pytest.mark.parametrize(
    "claim",
    [
        "out[:32] = 2 * x",
        "t = x + x\nout = np.concatenate([t, out[32:]])",
        "\n    for i in range(32):\n        out[i] = x[i] * 2\n",
        "np.einsum('i->i', out)[:32] = 2 * x",
        "s = x[0] * 2; t = s; t += 1; out[:32] = 2 * x; out[0] = s",
        "out[:32] *= 0; out[:32] += x * 2",
        in_place,
        lambda x, out: {"out": np.concatenate([2 * x, out[32:]])},
        lambda **buffers: in_place(**buffers),
    ],
)
def test_a_claim_is_text_or_a_function_that_assigns_or_changes_in_place(claim):
    assert (proof := lw.prove_result(doubling(), claim)), proof
    assert "all 40 elements of out" in proof.detail


@pytest.mark.parametrize(
    ("claim", "says"),
    [
        ("out = = x", "not Python: invalid syntax, in line 1"),
        ("", "assigns to no buffer; the buffers are x, out"),
        ("y = x", "assigns to no buffer"),
        ("out == x[0]", "assigns to no buffer"),
        ("t = 1\nout = z", "fails in line 2: NameError: name 'z' is not defined; the buffers are x, out"),
        ("out = x", r"gives out the shape \(32,\), but it has \(40,\)"),
        ("out = x + out", "ValueError.*shape"),
        ("out = x @ out", "no matrix product"),
        ("out = np.sort(out)", "cannot use np.sort"),
        ("out = np.arctan(out)", "cannot use np.arctan"),
        ("out = out // 2", "cannot use np.floor_divide"),
        ("out = out.argmax()", "has no .argmax"),
        ("out = out if x[0] > 0 else 0", "use np.where"),
        ("out = max(x)", "use np.where"),
        ("out = out[out > 0]", "to index by"),
        ("out = np.array([v for v in out])", "use np.stack"),
        ("t = np.zeros(40); t += out; out = t", r"write x = x \+ y"),
        ("t = np.zeros(40); t[0] = x[0]; out = t", "np.zeros_like"),
        ("import math; out = math.exp(x[0])", "to make a number of"),
        ("out = out.astype(int)", "cannot round"),
        ("out = out[None].sum(0, dtype=int)", "with reals in the dtype int64"),
        ("out = np.add(out, 1, dtype=bool)", "with reals in the dtype bool"),
        ("out = out.mean(dtype=int)", "cannot round a mean"),
        ("out = np.full_like(out > 0, 0.5, int)", "reals cannot be put"),
        ("out = out ** x[0]", "must be a constant"),
        ("out = out & 1", "for integers"),
        ("out = 'x'", "no array of numbers"),
        ("out = None", "no array of numbers"),
        ("out = 1j", "no array of numbers"),
        ("raise SystemExit(0)", "SystemExit"),
        (lambda x, z: {}, "its parameter z is no buffer"),
        (lambda x: x, "must return a dict"),
        (lambda x: {"y": x}, "'y', which is no buffer"),
        (lambda x: None, "assigns to no buffer"),
        (lambda x: 1 / 0, r"fails in line \d+: ZeroDivisionError"),
        (b"out = x", "a claim is text"),
    ],
)
def test_a_bad_claim_gets_a_clear_error(claim, says):
    with pytest.raises(lw.LanewiseError, match=says):
        lw.prove_result(doubling(), claim)


def test_other_bad_arguments_get_clear_errors():
    launch = doubling()
    other = named("", y=np.zeros(3))
    for call, says in [
        (lambda: lw.prove_result("case.zip", "out = x"), "a Launch is needed"),
        (lambda: lw.prove_result(launch, "out = 0", fixed="y"), "'y' cannot be fixed"),
        (lambda: lw.prove_result(launch, "out = 0", fixed=3), "a list of buffers' names"),
        (lambda: lw.prove_result(launch, "out = 0", arch="sm_1"), "sm_1"),
        (lambda: lw.prove_result(doubling(np.int32), "out = x[0]"), "gives reals to out"),
        (lambda: lw.prove_result(doubling(np.complex64), "out = 0"), "has the type complex64"),
        (lambda: lw.prove_result(doubling(np.complex64), "x = out"), "out has the type complex64"),
        (lambda: lw.prove_equivalent(launch, None), "a Launch is needed"),
        (lambda: lw.prove_equivalent(launch, other), "no buffer has the same name"),
        (lambda: lw.prove_equivalent(launch, doubling(np.int32)), "the two launches' out differ"),
        (lambda: lw.prove_equivalent(launch, named("", x=np.zeros(32, ml_dtypes.bfloat16))), "neither launch writes"),
    ]:
        with pytest.raises(lw.LanewiseError, match=says):
            call()


def test_a_claim_that_is_no_number_is_unknown():
    proof = lw.prove_result(doubling(), "out[:32] = 2 * x + np.inf - np.inf")
    assert proof.verdict == "unknown" and "in the claim" in proof.detail and "opposite infinities" in proof.detail


def test_bytes_of_another_type_are_unknown_with_the_store():
    proof = lw.prove_equivalent(doubling(np.int32), doubling(np.int32))
    assert proof.verdict == "unknown" and "type f32" in proof.detail and "stored at PTX line" in proof.detail


def test_empty_and_scalar_buffers():
    launch = named("st.global.f32 [%a1], 0f40000000;", none=np.zeros(0), one=np.zeros((), np.float32))
    assert lw.prove_result(launch, "one = 2 + none.sum(); none = none * 3")
    assert lw.prove_result(launch, "t = one; t *= 0; t += 2")
    assert "one[()] has" in lw.prove_result(launch, "one = 3").detail
