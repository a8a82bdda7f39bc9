"""The compiled tensor-core step against its numpy reference, and both against known results."""

import ctypes
import itertools
import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from ml_dtypes import bfloat16, float8_e4m3fn

import lanewise as lw
from lanewise.sim.numerics.tensor.atoms import gather_atoms
from lanewise.sim.numerics.tensor.core import tensor_core
from lanewise.sim.numerics.tensor.kernel import multiply_warp_address, scratch_bytes
from lanewise.sim.numerics.tensor.products import float_product, sparse_float_product
from lanewise.sim.numerics.tensor.reference import dot
from lanewise.specs.architectures import ARCHITECTURES, architecture
from lanewise.specs.arithmetic import arithmetic
from lanewise.specs.types import TYPES
from support.tensor_launches import FLOATS, FP8
from support.tensor_values import KINDS, element_bits


def all_rules():
    rules = {}
    for arch, instruction, types in itertools.product(ARCHITECTURES.values(), ("mma", "wgmma"), FLOATS + FP8):
        try:
            rule = arithmetic(arch, instruction, *(TYPES[name] for name in types))
        except lw.LanewiseError:
            continue
        key = types, rule.length, rule.fraction_bits, rule.expanded_k
        rules.setdefault(key, pytest.param(rule, id=f"{arch}-{instruction}-{'-'.join(types)}"))
    return list(rules.values())


def assert_agree(a, b, c, rule):
    expected = dot(a[:, :, None], b.swapaxes(1, 2)[:, None], c, rule)
    np.testing.assert_array_equal(float_product(a, b, c, rule), expected)


def assert_agree_on_every_kind(rule, seed=0):
    rng, k = np.random.default_rng(seed), 2 * (rule.expanded_k or rule.length) + 3
    kinds = list(itertools.product(KINDS, repeat=2))
    a = np.stack([element_bits(rng, rule.a.name, kind, (9, k)) for kind, _ in kinds])
    b = np.stack([element_bits(rng, rule.b.name, kind, (k, 9)) for kind, _ in kinds])
    c = np.stack([element_bits(rng, rule.accumulator.name, kind, (9, 9), accumulator=True) for _, kind in kinds])
    assert_agree(a, b, c, rule)


@pytest.mark.parametrize("rule", all_rules())
def test_compiled_code_equals_the_reference_on_every_kind_of_value(rule):
    assert_agree_on_every_kind(rule)


@pytest.mark.parametrize("rule", [param for param in all_rules() if "sm_70" not in param.id])
def test_a_sparse_product_is_the_reference_on_the_kept_products(rule):
    rng, stored = np.random.default_rng(0), 256 // rule.a.bits
    a, b, c = (
        np.stack([element_bits(rng, element.name, kind, shape, element is rule.accumulator) for kind in KINDS])
        for element, shape in ((rule.a, (16, stored)), (rule.b, (2 * stored, 8)), (rule.accumulator, (16, 8)))
    )
    chunks = np.broadcast_to(np.arange(2 * stored).reshape(-1, 4), (len(a), 16, stored // 2, 4))
    kept = rng.permuted(chunks, axis=-1)[..., :2].reshape(a.shape)
    chosen = b[np.arange(len(b))[:, None, None], kept]
    expected = dot(a[:, :, None], chosen.swapaxes(2, 3), c, rule)
    np.testing.assert_array_equal(sparse_float_product(a, kept, b, c, rule), expected)


@pytest.mark.parametrize("rule", [p for p in all_rules() if "sm_70" not in p.id and p.values[0].a.bits > 8])
@pytest.mark.parametrize(("rows", "columns", "depth"), [(2, 1, 2), (2, 32, 2), (6, 3, 4)])
def test_the_entry_for_one_warp_equals_the_reference_and_keeps_to_its_memory(rule, rows, columns, depth):
    entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 9)(multiply_warp_address())
    rng, k = np.random.default_rng(0), depth * 128 // rule.a.bits

    def along_k(lines):
        return lines.view(np.uint32).reshape(-1, 8, depth, 4).transpose(2, 0, 1, 3).copy()

    def tiles(matrix):
        return matrix.view(np.uint32).reshape(rows, 8, columns, 4, -1).transpose(2, 0, 4, 1, 3).copy()

    for kind in KINDS:
        a, b = (element_bits(rng, t.name, kind, (8 * n, k)) for t, n in ((rule.a, rows), (rule.b, columns)))
        c = element_bits(rng, rule.accumulator.name, kind, (8 * rows, 8 * columns), accumulator=True)
        expected, margin = tiles(dot(a[:, None], b[None], c, rule)), rng.integers(1, 256)
        a, b, c = along_k(a), along_k(b), tiles(c)
        memory = np.full(scratch_bytes(rows, columns, depth) + 2 * margin, 0xFF, np.uint8)
        for d in (np.zeros_like(c), c):
            entry(
                *(x.ctypes.data for x in (tensor_core(rule).fields, a, b, c, d, memory[margin:])), rows, columns, depth
            )
            np.testing.assert_array_equal(d, expected)
        assert (memory[:margin] == 0xFF).all() and (memory[-margin:] == 0xFF).all()


@pytest.mark.parametrize("trans", [False, True])
def test_gathered_atoms_equal_numpy_indexing(trans):
    rng = np.random.default_rng(0)
    rows, places = rng.integers(0, 1 << 16, (50, 8), np.uint16), rng.integers(0, 50, (3, 5, 32))
    matrices = rows[places[..., :24]].reshape(3, 5, 3, 8, 8).transpose(2, 0, 1, 3 + trans, 4 - trans)
    atoms = gather_atoms(rows.view(np.uint8).ravel(), 16 * places, trans, 3)
    np.testing.assert_array_equal(atoms, matrices.copy().view(np.uint32).reshape(3, 3, 5, 32))


def bits_of(element):
    """Any bits, but often the edges of the fields."""
    fraction = element.bits - 1 - element.exponent_bits
    fields = (st.integers(0, (1 << width) - 1) for width in (1, element.exponent_bits, fraction))
    return st.tuples(*fields).map(lambda f: f[0] << element.bits - 1 | f[1] << fraction | f[2])


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([param.values[0] for param in all_rules()]), st.data())
def test_compiled_code_equals_the_reference_on_any_bits(rule, data):
    pairs = data.draw(st.lists(st.tuples(bits_of(rule.a), bits_of(rule.b)), min_size=1, max_size=6))
    a, b = np.array(pairs * data.draw(st.sampled_from([1, 16])), rule.a.raw).T
    c = np.full((1, 1, 1), data.draw(bits_of(rule.accumulator)), rule.accumulator.raw)
    assert_agree(a.reshape(1, 1, -1), b.reshape(1, -1, 1), c, rule)


def test_every_exponent_of_bf16_agrees_where_no_neighbour_forces_the_slow_route():
    rule = arithmetic(architecture("sm_90"), "mma", TYPES["bf16"], TYPES["bf16"], TYPES["f32"])
    rng = np.random.default_rng(1)
    exponents = rng.integers(0, 253, (2, 3000, 1, 1))
    fields = exponents + rng.integers(0, 3, (2, 3000, 1, 16))
    a, b = (fields << 7 | rng.integers(0, 1 << 16, fields.shape) & 0x807F).astype(np.uint16)
    a[rng.random(a.shape) < 0.2] = 0
    c_field = np.clip(exponents.sum(0) - 127 + rng.integers(-30, 30, (3000, 1, 1)), 0, 254)
    c = (c_field << 23 | rng.integers(0, 1 << 32, c_field.shape) & 0x807FFFFF).astype(np.uint32)
    assert_agree(a, b.swapaxes(1, 2), c, rule)


def test_a_sum_past_32_bits_is_exact():
    largest = np.full((1, 16), 2 - 2**-10, np.float16)
    d = lw.mma(largest, largest.T, np.float32([[1.9375]]), arch="sm_90")
    assert d[0, 0] == 16 * (2 - 2**-10) ** 2 + 1.9375


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_a_cpu_without_avx_or_half_conversion_gives_the_same_bits(tmp_path):
    script = (
        f"import runpy; tests = runpy.run_path({__file__!r})\n"
        "for rule in tests['all_rules']()[::3]: tests['assert_agree_on_every_kind'](rule.values[0])"
    )
    settings = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    environment = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_tiny_products_meet_the_floor():
    # An H100 result from issue 7 of github.com/north-numerical-computing/MATLAB-tensor-core.
    a, b = (
        np.frombuffer(bytes.fromhex(text), ">u2").astype(np.uint16).view(bfloat16)
        for text in (
            "9b94 19f3 9a2e 1a67 9a25 9b4e 9b29 9a33 99e0 1a14 9914 99d1 9ae9 1b1a 9a9c 1b3a",
            "9aaf 99f3 9acc 1b7c 19ed 1b25 9a1b 9a20 9af7 9a48 1ae1 1b32 1b12 1b0e 9a68 1735",
        )
    )
    assert lw.mma(a[None], b[:, None], np.float32([[0]]), arch="sm_90").view(np.uint32) == 11


@pytest.mark.parametrize(
    ("dtype", "a", "b", "c", "instruction", "expected"),
    [
        (float8_e4m3fn, [0], [0], 1 + 2**-14, "wgmma", 1),
        (float8_e4m3fn, [0], [0], 1 + 2**-14, "mma", 1 + 2**-14),
        (float8_e4m3fn, [128, 1], [128, 1], 0, "wgmma", 16384),
        (float8_e4m3fn, [128, 1], [128, 1], 0, "mma", 16385),
        (np.float32, [1 + 3 * 2**-12], [1], 0, "mma", 1),
        (np.float32, [1.5 * 2**-24], [1], 1, "mma", 1),
        (bfloat16, [2**127], [2], 0, "mma", np.inf),
        (np.float16, [-0.0], [1], -0.0, "mma", 0.0),
    ],
)
def test_known_surprises_on_hopper(dtype, a, b, c, instruction, expected):
    a, b = (np.array([values], np.float64).astype(dtype) for values in (a, b))
    d = lw.mma(a, b.T, np.float32([[c]]), arch="sm_90", instruction=instruction)
    assert d.tobytes() == np.float32(expected).tobytes()
