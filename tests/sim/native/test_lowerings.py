"""Each form that works on one lane's operands gives the numpy engine's bits when it is compiled, at both widths.

With LANEWISE_EXAMPLES set, every spelling is tried, on more operands.
"""

import os
import random
import zlib
from unittest import mock

import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.conform import scalars, suite
from lanewise.backend.conform.kernel_builder import Bench
from lanewise.backend.conform.spelling import scalar_spellings
from lanewise.backend.conform.values import operand_values
from lanewise.sim.isa.table import forms
from lanewise.sim.native import passage
from lanewise.sim.native.tier import NativeTier
from lanewise.specs.architectures import architecture
from lanewise.specs.types import TYPES
from support.snippets import snippet
from support.tiers import assert_same, outcome

ARCH = architecture("sm_90")
EVERYTHING = "LANEWISE_EXAMPLES" in os.environ
LANES = 8192 if EVERYTHING else 2048
WIDTHS = (1, 32)

_COMMON = """
add.f32 sub.ftz.f32 mul.ftz.sat.f32 fma.rn.f32 fma.rn.ftz.f32 fma.rm.f32 div.rn.f32 div.rn.ftz.f32 sqrt.rn.f32
rcp.rn.f32 min.f32 max.NaN.f32 abs.f32 neg.f64 add.f64 add.rz.f64 mul.rp.f64 fma.rn.f64 div.rm.f64 sqrt.rn.f64 max.f64
add.f16x2 mul.bf16x2 fma.rn.f16x2 fma.rn.relu.bf16x2 max.f16x2 setp.lt.f16x2 set.geu.xor.u32.f16x2 setp.neu.ftz.f32
ex2.approx.f32 ex2.approx.ftz.f32 lg2.approx.f32 rcp.approx.f32 rsqrt.approx.f32 sin.approx.f32 tanh.approx.f32
div.full.f32 div.approx.ftz.f32 rsqrt.approx.f64 ex2.approx.f16x2 cvt.rzi.s32.f32 cvt.rni.u64.f64 cvt.rn.f32.u64
cvt.rz.f32.s32 cvt.rn.f32.f64 cvt.f64.f32 cvt.f32.f16 cvt.rn.f16x2.f32 cvt.rn.bf16x2.f32 cvt.rn.satfinite.e4m3x2.f32
mul.hi.s64 div.s32 rem.u32 div.u64 clz.b64 brev.b32 prmt.b32 dp2a.hi.s32.u32
"""
COMMON = set(_COMMON.split())


def is_left_out(op):
    return op.opcode in ("fma", "mad") and op.type.name == "f64" and op.rnd != "rn"


def chosen(name, group):
    """The common spellings, and one more from every few groups."""
    draw, lowered = random.Random(zlib.crc32(name.encode())), [one for one in group if not is_left_out(one[1])]
    extra = draw.choice(lowered) if draw.random() < 0.04 else None
    return [one for one in lowered if EVERYTHING or one is extra or one[1].spelling in COMMON]


GROUPS = {name: some for name, group in scalars.groups(ARCH).items() if (some := chosen(name, group))}
BATCHES = [[name] for name in GROUPS] if EVERYTHING else [list(GROUPS)[start::6] for start in range(6)]


def compiled_at(width, launch):
    """The buffers after a run in which code of this width executed every step."""
    left = set()

    def note(tier, group, first, count):
        left.update(step.instruction.spelling for step in tier.machine.program.steps[first : first + count])

    with (
        mock.patch.object(passage, "unit_of", wraps=passage.unit_of) as unit_of,
        mock.patch.object(NativeTier, "note", note),
    ):
        buffers = outcome(launch, "always")[1]
    assert left <= {"ret"}  # which may be a region of its own
    assert {call.args[1] for call in unit_of.call_args_list} == {width}
    return buffers


def one_lane_a_warp(launch):
    """A kernel of the suite, with CTAs of one thread."""
    kernel = lw.load_ptx(launch.kernel.ptx.replace(f"%cta, {launch.block[0]},", "%cta, 1,"))
    return lw.Launch(kernel, launch.grid[0] * launch.block[0], 1, list(launch.buffers.values()))


def first_difference(case, expected, found):
    for name, probes in case.rows.items():
        array = case.launch.buffers[name]
        ours, theirs = (np.frombuffer(side[name], array.dtype).reshape(array.shape) for side in (found, expected))
        for row, lane in np.argwhere(ours != theirs):
            operands = [hex(x if isinstance(x, int) else x[lane]) for _, x in probes[row].operands]
            return f"{probes[row].op.spelling} on {operands} gives {ours[row, lane]:#x}, not {theirs[row, lane]:#x}"
    return None


def test_the_common_spellings_are_all_tried():
    assert not COMMON - {op.spelling for group in GROUPS.values() for _, op in group}


def case_of(names):
    """The suite's probes for several groups in one kernel, since much of the cost of compiling is per kernel."""
    bench = Bench(ARCH, LANES)
    with mock.patch.object(scalars, "Bench", return_value=bench), mock.patch.object(bench, "case"):
        for name in names:
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            given = GROUPS[name], ARCH, rng, LANES
            scalars.on_registers(*given)
            if EVERYTHING or rng.random() < 0.4:
                scalars.under_guard(*given)
            if EVERYTHING or rng.random() < 0.2:
                scalars.on_constants(*given, tries=2)
    return bench.case()


@pytest.mark.parametrize("names", BATCHES, ids=lambda names: names[0])
def test_scalar_forms_give_the_same_bits(names):
    case = case_of(names)
    expected = outcome(case.launch, "off")[1]
    for width, launch in ((32, case.launch), (1, one_lane_a_warp(case.launch))):
        assert first_difference(case, expected, compiled_at(width, launch)) is None, f"at width {width}"


def assert_same_at(width, body, *arrays, lanes=256, **options):
    launch = snippet(body, *arrays, grid=lanes // width, block=width, **options)
    said, expected, _ = outcome(launch, "off")
    assert "Error" not in said and "Fault" not in said
    assert compiled_at(width, launch) == expected


def values(type, count, lanes=256):
    return operand_values(np.random.default_rng(count), [TYPES[type]] * count, lanes)


def storing(lines):
    """Each line leaves a result in %r0, which gets a row of the first array."""
    return "".join(f"{line}; st.global.b32 [%w0+{1024 * i}], %r0;\n" for i, line in enumerate(lines))


LOADS = "ld.global.b32 %r1, [%w1]; ld.global.b32 %r2, [%w2]; ld.global.b32 %r3, [%w3];\n"


@pytest.mark.parametrize("width", WIDTHS)
def test_a_nan_that_passes_through_several_instructions_has_the_cards_bits(width):
    lines = [
        "add.f32 %r4, %r1, %r2; mov.b32 %r0, %r4",
        "and.b32 %r0, %r4, 0xF00000FF",
        "copysign.f32 %r0, %r4, %r3",
        "neg.f32 %r5, %r4; mul.ftz.f32 %r0, %r5, %r3",
        "cvt.f64.f32 %d0, %r4; cvt.f64.f32 %d1, %r3; mul.f64 %d2, %d0, %d1; mov.b64 {_, %r0}, %d2",
        "neg.f64 %d3, %d2; fma.rn.f64 %d4, %d1, %d3, %d0; cvt.rn.f32.f64 %r0, %d4",
        "sqrt.rn.f64 %d5, %d4; abs.f64 %d5, %d5; min.f64 %d5, %d5, %d3; mov.b64 {_, %r0}, %d5",
        "div.full.f32 %r0, %r1, %r4",
        "div.full.f32 %r0, %r3, %r4",
        "mov.b32 {%h0, %h1}, %r4; cvt.f32.bf16 %r0, %h1",
    ]
    assert_same_at(width, LOADS + storing(lines), np.zeros(256 * len(lines), np.uint32), *values("f32", 3))


def test_the_middle_of_a_wide_product_of_short_factors_has_its_sign():
    product = "cvt.s64.s16 %d0, %r1; cvt.s64.s16 %d1, %r2; mul.lo.s64 %d2, %d0, %d1;"
    shifts = ["shr.u64 %d3, %d2, 20", "shr.s64 %d3, %d2, 32", "div.u64 %d3, %d2, 0x1000000"]
    lines = [f"{shift}; cvt.u16.u64 %h0, %d3; add.u16 %h0, %h0, %h1; mov.b32 %r0, {{%h0, %h0}}" for shift in shifts]
    body = f"{LOADS} ld.global.b16 %h1, [%w3]; {product} {storing(lines)}"
    assert_same_at(32, body, np.zeros(256 * len(lines), np.uint32), *values("s32", 3))


def video_lines(draw):
    for opcode, family in sorted(forms().items()):
        for form in (form for form in family if form.meaning.__module__.endswith(".video")):
            spellings = list(form.spellings(ARCH))
            for op in spellings if EVERYTHING else draw.sample(spellings, 2):
                if opcode[-1] in "24":
                    kept, a = (".h0", ".h21") if opcode[-1] == "2" else (".b310", ".b7142")
                    yield f"{op.spelling} %r0{draw.choice(['', kept])}, %r1{draw.choice(['', a])}, %r2, %r3"
                    continue
                d, a, b = (draw.choice(["", ".b0", ".b3", ".h0", ".h1"]) for _ in range(3))
                d = "" if op.second or opcode == "vmad" else d
                yield f"{op.spelling} %r0{d}, %r1{a}, %r2{b}{', %r3' * bool(d or op.second or opcode == 'vmad')}"


@pytest.mark.parametrize("width", WIDTHS)
def test_video_instructions_give_the_same_bits(width):
    lines = list(video_lines(random.Random(0)))
    assert len(lines) > 40
    assert_same_at(width, LOADS + storing(lines), np.zeros(256 * len(lines), np.uint32), *values("s32", 3))


def test_a_bad_selector_is_an_error_only_for_a_lane_that_gets_there():
    line = "setp.eq.u32 %p0, %t, {}; @!%p0 bra END; vadd2.u32.u32.u32 %r0, %r1.b3210, %r2, %r3; END:"
    assert "Error" not in assert_same(snippet(line.format(99)))
    assert "Error" in assert_same(snippet(line.format(9)))


@pytest.mark.parametrize("width", WIDTHS)
def test_addresses_are_found_in_the_same_spaces(width):
    setup = """.local .b32 own; cvta.shared.u64 %d0, common; cvta.local.u64 %d1, own; mov.u64 %d2, %a0;
    mapa.u64 %d3, %d0, 1; createpolicy.fractional.L2::evict_last.b64 %d4, 0.5;"""
    spaces = ["global", "shared", "shared::cluster", "local", "const", "param"]
    lines = [f"isspacep.{space} %p0, %d{i}; selp.b32 %r0, 1, 2, %p0" for space in spaces for i in range(5)]
    out = np.zeros(256 * len(lines), np.uint32)
    assert_same_at(width, setup + storing(lines), out, module=".shared .b32 common;", cluster=2)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("spelling", "type", "count"),
    [
        ("add.f32", "f32", 1),
        ("add.f64", "f64", 1),
        ("add.noftz.bf16x2", "bf16x2", 1),
        ("add.v4.f32", "f32", 4),
        ("max.noftz.v8.f16", "f16", 8),
    ],
)
def test_lanes_that_update_the_same_floats_take_the_same_turns(width, spelling, type, count):
    start, given = values(type, 2, 256 * count)
    bits, size = TYPES[type].bits, TYPES[type].size * count
    places = {f"%{'_hr_d'[bits // 16]}{8 + i}": f"[%d0+{i * bits // 8}]" for i in range(count)}
    data = f"{{{', '.join(places)}}}"
    body = f"""mad.wide.u32 %d0, %g, {size}, %a1; div.u32 %r0, %g, 3; mad.wide.u32 %d1, %r0, {size}, %a0;
    {"".join(f"ld.global.b{bits} {register}, {place};" for register, place in places.items())}
    atom.global.{spelling} {data}, [%d1], {data};
    {"".join(f"st.global.b{bits} {place}, {register};" for register, place in places.items())}"""
    assert_same_at(width, body, start, given)


ATOMICS = [name for name in suite.memory_kernels(ARCH) if name.startswith(("access_atom", "access_red_"))]


@pytest.mark.parametrize("name", ATOMICS if EVERYTHING else ["access_atom_shared_f16x2", "access_red_shared_f64"])
def test_atomics_give_the_same_bits(name):
    assert_same(suite.make(name, ARCH, 0, 256).launch)


def test_blackwells_scalar_forms_give_the_same_bits():
    card, rng = architecture("sm_120"), np.random.default_rng(0)
    wanted = "sub.f32x2 fma.rz.ftz.f32x2 add.rm.f32.bf16 fma.rn.sat.f32.f16 min.NaN.abs.f32 cvt.rz.satfinite.tf32.f32"
    bench = Bench(card, LANES)
    with mock.patch.object(scalars, "Bench", return_value=bench), mock.patch.object(bench, "case"):
        for found in scalar_spellings(card):
            if found[1].spelling in wanted.split():
                scalars.on_registers([found], card, rng, LANES)
    case = bench.case()
    assert sum(map(len, case.rows.values())) == len(wanted.split())
    assert_same(case.launch, left_to_numpy=1, arch="sm_120")
