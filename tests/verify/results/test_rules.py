"""Whatever the prover follows, it gives the simulator's value: in every spelling, and every tensor-core form."""

import itertools
import zlib

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.instructions.narrow_convert import half_pair_from_narrow, narrow_pair_from_f32
from lanewise.sim.isa.table import forms
from lanewise.sim.origins import routes
from lanewise.sim.origins.matrices import operand_type
from lanewise.sim.plan import Plan
from lanewise.specs.architectures import architecture
from lanewise.specs.types import TYPES
from lanewise.verify.results.rules import RULES
from support import tensor_launches
from support.ptx_text import is_on
from support.results import modelled, named

MOST_SPELLINGS = 24  # of one form
FOLLOWED = {*RULES, *routes._ROUTED, *routes._BITWISE}
FORMS = [
    form
    for known in forms().values()
    for form in known
    if not form.is_effect and (form.meaning in FOLLOWED or form.opcode == "selp") and not form.sync
    if form.meaning not in (narrow_pair_from_f32, half_pair_from_narrow)  # which no dtype holds: see test_narrow.py
]


def arch_of(form):
    return "sm_90" if is_on(architecture("sm_90"), form) else "sm_100"


def dtype_of(element):
    element = element.element
    return np.dtype(np.uint8) if element.kind == "pred" else element.dtype or element.raw


def values(random, element, count):
    """Floats that every format holds, and integers of every size that a double holds."""
    dtype, count = dtype_of(element), count * element.count
    if element.kind == "float":
        return random.choice([-448, -3, -1.5, -1, -0.25, 0, 0.25, 0.5, 1, 1.5, 2, 3, 5, 448], count).astype(dtype)
    if element.kind == "pred":
        return random.integers(0, 2, count).astype(dtype)
    sizes = random.integers(-(2**50), 2**50, count) >> random.integers(0, 51, count)
    return (np.abs(sizes) if dtype == np.uint64 else sizes).astype(dtype)


def vector(items):
    return f"{{{', '.join(items)}}}" if len(items) > 1 else items[0]


def one_instruction(form, op, random):
    """Each lane loads the operands, and stores the result."""
    lines, buffers, operands, registers = [], {}, [], itertools.count(1)

    def register(element):
        return (
            f"%{'p' if element.kind == 'pred' else {8: 'h', 16: 'h', 32: 'r', 64: 'd'}[element.bits]}{next(registers)}"
        )

    def at(name, array):
        buffers[name] = array
        lines.append(f"mad.wide.u32 %d20, %t, {array.nbytes // 32}, %a{len(buffers) - 1};")

    for role in (role for role in form.sources if role.is_in(op)):
        element, items = role.type_in(op), []
        for i in range(role.count_in(op) or 1) if role.mark != "#" else ():
            at(f"{role.name}{i}", values(random, element, 32))
            items.append(register(element))
            if element.kind == "pred":
                lines.append(f"ld.global.u8 %h20, [%d20]; setp.ne.u16 {items[-1]}, %h20, 0;")
                items[-1] = "!" * random.integers(2).item() + items[-1]
            else:
                lines.append(f"ld.global.b{element.bits} {items[-1]}, [%d20];")
        operands.append(vector(items) if items else str(random.integers(256)))
    role = form.results[0]
    element, count = role.type_in(op), role.count_in(op) or 1
    results = [register(element) for _ in range(count)]
    lines.append(f"{op.spelling} {', '.join([vector(results), *operands])};")
    at("out", np.zeros(32 * element.count * count, dtype_of(element)))
    for i, result in enumerate(results):
        if element.kind == "pred":
            lines.append(f"selp.u16 %h20, 1, 0, {result}; st.global.u8 [%d20], %h20;")
        else:
            lines.append(f"st.global.b{element.bits} [%d20+{i * element.size}], {result};")
    return named("\n".join(lines), arch=arch_of(form), **buffers)


def wrapped(model, dtype):
    return (
        model
        if dtype.kind not in "iu"
        else (model - np.iinfo(dtype).min) % 2.0 ** (8 * dtype.itemsize) + np.iinfo(dtype).min
    )


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.syntax)
def test_each_spelling_that_is_followed_has_the_simulators_value(form):
    random = np.random.default_rng(zlib.crc32(form.syntax.encode()))
    spellings = [
        op
        for op in form.spellings(architecture(arch_of(form)))
        if "b128" not in op.modifiers and not (op.oob or op.xorsign)
    ]
    compared = 0
    for op in (spellings[i] for i in random.permutation(len(spellings))[:MOST_SPELLINGS]):
        launch = one_instruction(form, op, random)
        controls = [name for name in launch.buffers if name[:-1] in ("count", "start", "length", "selector")]
        controls += ["c0"] * (form.opcode == "slct")
        for name in controls if form.opcode not in ("prmt", "slct") else ():
            launch.buffers[name][:] %= 40
        element = form.results[0].type_in(op).element
        rounding = 2.0 ** -min(element.fraction_bits, 10) if element.kind == "float" else 2.0**-52
        got, model, error = modelled(launch, ["out"], controls, rounding, arch_of(form))["out"]
        is_known = np.isfinite(model) & (np.abs(model) < (2**52 if element.kind != "float" else 65504))
        if got.dtype.kind in "iu":
            is_known &= error < 0.5
            is_wrong = np.where(is_known, model, 0).astype(np.int64).astype(got.dtype) != got
        else:
            with np.errstate(invalid="ignore"):
                is_wrong = ~(np.abs(got.astype(float) - model) <= 2 * error + rounding * np.abs(model) + 1e-4)
            is_known &= np.isfinite(error)
        assert not (is_wrong & is_known).any(), (op.spelling, got[is_wrong & is_known], model[is_wrong & is_known])
        compared += is_known.sum()
    assert compared > 8


def typed(program):
    """The program's launch, with its raw words made small numbers of the types that its instruction takes."""
    raw = program.launch()
    steps = Plan.of(raw, "sm_90").program().steps
    product = next((step for step in steps if step.effects.multiplies), None)
    moves = {step.op.operand or "d": step.op.type for step in steps if step.op.opcode == "wmma"}
    buffers = dict(program.buffers)
    for name, array in buffers.items():
        if name[-1] in "abcd" and not name.startswith("desc"):
            element = operand_type(product.op, name[-1]) if product else moves[name[-1]]
            if element.kind == "float" or element.bits >= 8:
                array = buffers[name] = array.view(element.dtype)
                array[:] = program.rng.integers(-2 * (element.kind != "unsigned"), 3, array.shape)
    return lw.Launch(raw.kernel, 2, raw.block, list(buffers.values()), buffers=buffers), product


def family(program):
    return program.name.split("_m")[0][:6], "".join(program.name.split("_")[-3:])


TENSOR = list({family(program): program for program in tensor_launches.programs()}.values())


@pytest.mark.parametrize("program", TENSOR[::4], ids=lambda program: program.name)
def test_each_tensor_core_form_has_the_simulators_value(program):
    launch, product = typed(program)
    fixed = [name for name in launch.buffers if name == "e" or name.startswith("desc")]
    if product and product.op.satfinite:
        fixed.append("c")
    for got, model, _ in modelled(launch, ["d"] if product else ["a", "b", "c", "md"], fixed).values():
        np.testing.assert_array_equal(wrapped(model, got.dtype), got.astype(float))


def test_a_sum_that_may_saturate_is_not_followed():
    spelling = "mma.sync.aligned.m16n8k16.row.col.satfinite.s32.s8.s8.s32"
    launch, _ = typed(tensor_launches.on_registers(spelling, "s8", "s8", "s32", "s32"))
    proof = lw.prove_equivalent(launch, launch)
    assert proof.verdict == "unknown" and "its sum may saturate" in proof.detail and spelling in proof.detail


@pytest.mark.parametrize("narrow", ["f16", "bf16", "e5m2"])
def test_the_bits_of_a_float_widen_only_as_their_format_does(narrow):
    wide, element = ("f16", "b16") if narrow == "e5m2" else ("f32", "b32"), TYPES[narrow]
    body = f"mad.wide.u32 %d0, %t, {element.size}, %a0; mad.wide.u32 %d1, %t, {2 * element.size}, %a1;"
    r = "%h0" if narrow == "e5m2" else "%r0"
    body += (
        f"ld.global.u{element.bits} {r}, [%d0]; shl.{wide[1]} {r}, {r}, {element.bits}; st.global.{wide[1]} [%d1], {r};"
    )
    launch = named(body, x=np.zeros(32, element.dtype), out=np.zeros(32, TYPES[wide[0]].dtype))
    assert bool(lw.prove_result(launch, "out = x")) == (narrow != "f16")
