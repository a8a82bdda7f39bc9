"""Constants, initialisers and parameters, held to what ptxas assembles. LANEWISE_EXAMPLES draws more of them."""

import os
import random

import numpy as np
import pytest

import lanewise as lw
from lanewise.ptx.text.parser import parse
from lanewise.ptx.text.printer import print_module
from lanewise.sim.address_map import parameter_addresses
from lanewise.specs.architectures import architecture
from support.cubins import parameter_offsets, sections
from support.ptx_text import HEADER, kernel_of, module_text

EXAMPLES = int(os.environ.get("LANEWISE_EXAMPLES", 20))
INTEGERS = "0 1 2 3 7 31 63 64 65 1U 64U 017 0b101 0xFFFFFFFF 4294967296 WARP_SZ 0x7FFFFFFFFFFFFFFF 9223372036854775808"
SIGNS = "|| && | ^ & == != < > <= >= << >> >> >> + - *"
DOUBLES = "0.0 1.0 .1 3. 2.5e10 1e-40 7e-46 3.4028235677973366e38 0d3FF0000010000001 (0f3FC00000)"


def integer(draw, depth):
    def inner():
        return draw.choice(["{}", "({})"]).format(integer(draw, depth - 1))

    if depth == 0:
        return draw.choice(["", "", "-"]) + draw.choice(INTEGERS.split())
    sign = draw.choice(SIGNS.split())
    return draw.choice(
        [
            *[lambda: f"{inner()} {sign} {inner()}"] * 5,
            lambda: f"{draw.choice(['-', '+', '!', '~', '(.s64)', '(.u64)'])} {inner()}",
            lambda: f"{inner()} {draw.choice('/%')} {draw.choice(['3', '-3', '7U', '-7U', '0x100000001'])}",
            lambda: f"({inner()} ? {inner()} : {inner()})",
            lambda: f"({double(draw, 1)} {draw.choice(['<', '>=', '==', '!='])} {double(draw, 1)})",
        ]
    )()


def double(draw, depth):
    if depth == 0:
        return draw.choice(["", "-"]) + draw.choice(DOUBLES.split()[:-1])
    return f"({double(draw, depth - 1)} {draw.choice(['+', '-', '*', '/ 3.0 +'])} {double(draw, depth - 1)})"


def initial_bytes(declaration, size):
    """What a kernel reads in the variable v."""
    body = """.reg .b64 a, b; .reg .b32 t, r; ld.param.u64 a, [o]; mov.u32 t, %ctaid.x; mov.u64 b, v;
        mad.wide.u32 a, t, 1, a; mad.wide.u32 b, t, 1, b; ld.global.u8 r, [b]; st.global.u8 [a], r;"""
    out = np.zeros(size, np.uint8)
    lw.simulate(lw.Launch(kernel_of(body, ".param .u64 o", declaration), size, 1, [out]))
    return out.tobytes()


def assert_as_ptxas(declaration):
    expected = sections(HEADER + declaration)[".nv.global.init"]
    module = parse(HEADER + declaration)
    assert module.variables[0].size == len(expected) and parse(print_module(module)) == module
    assert initial_bytes(declaration, len(expected)) == expected


def test_integer_expressions():
    draw = random.Random(0)
    texts = [integer(draw, draw.randint(1, 3)) for _ in range(100 * EXAMPLES)]
    declaration = f".visible .global .b64 v[] = {{{', '.join(texts)}}};"
    expected = np.frombuffer(sections(HEADER + declaration)[".nv.global.init"], np.uint64).tolist()
    found = [item.value % 2**64 for item in parse(HEADER + declaration).variables[0].initialiser]
    assert [text for text, a, b in zip(texts, found, expected, strict=True) if a != b] == []


@pytest.mark.parametrize("kind", ["f32", "f64", "b8", "b16", "b32", "b64"])
def test_floats_in_every_type_that_takes_them(kind):
    draw = random.Random(1)
    texts = [*DOUBLES.split(), "0f7F800001", "0dFFF4000020000000", "-(0f3FC00000)", "(0f3FC00000) + 1.0"]
    texts += [double(draw, draw.randint(0, 2)) for _ in range(10 * EXAMPLES)]
    assert_as_ptxas(f".visible .global .{kind} v[] = {{{', '.join(texts)}}};")


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_ragged_initialisers(seed):
    draw = random.Random(seed)
    shape = [draw.randint(1, 3) for _ in range(draw.randint(1, 3))]
    kind = draw.choice([".u8", ".s16", ".b32", ".u64", ".b128", ".v2 .u32", ".v4 .s8"])

    def rows(extents, least):
        if not extents:
            values = [
                str(draw.choice([1, -1]) * draw.randint(1, 999)) for _ in range(int(kind[2]) if "v" in kind else 1)
            ]
            return f"{{{', '.join(values)}}}" if "v" in kind else values[0]
        count = draw.randint(least, extents[0])
        return f"{{{', '.join(rows(extents[1:], least if i == count - 1 else 0) for i in range(count))}}}"

    extents = [draw.choice([shape[0], ""]), *shape[1:]]
    assert_as_ptxas(f".visible .global {kind} v{''.join(f'[{n}]' for n in extents)} = {rows(shape, 1)};")


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_where_parameters_lie(arch, seed):
    draw = random.Random(seed)
    parameters = ", ".join(
        f".param {draw.choice(['', f'.align {1 << draw.randint(0, 8)}'])} .{draw.choice(['b8', 'u16', 'f32', 'u64'])}"
        f" p{i}{draw.choice(['', '', '[3]', '[40]', '[540]'])}"
        for i in range(draw.randint(1, 6))
    )
    text = module_text("", parameters)
    assert parameter_addresses(lw.load_ptx(text).function, architecture(arch)) == parameter_offsets(text, arch)
