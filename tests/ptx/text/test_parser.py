from dataclasses import replace
from pathlib import Path

import pytest

import lanewise as lw
from lanewise.backend.compilers.ptxas import assemble
from lanewise.backend.errors import MissingToolError
from lanewise.ptx.ir import Address, Comment, Immediate, Instruction, Label, Location, Symbol
from lanewise.ptx.text.parser import parse
from lanewise.ptx.text.printer import print_instruction, print_module
from support.ptx_text import HEADER, kernel_of, module_text

EVERYTHING = (Path(__file__).parent / "everything.ptx").read_text()


def instructions(kernel):
    return [statement for statement in kernel.function.body if isinstance(statement, Instruction)]


def assembled(text):
    try:
        return assemble(text, "sm_90a")
    except MissingToolError as error:
        pytest.skip(str(error))


def test_printed_ptx_parses_back_equal():
    module = parse(EVERYTHING)
    assert parse(print_module(module)) == module


def test_ptxas_accepts_the_sample_and_its_printed_form():
    assert assembled(EVERYTHING) and assembled(print_module(parse(EVERYTHING)))


def test_operands_are_resolved():
    kernel = lw.load_ptx(EVERYTHING, "k")
    by_line = {EVERYTHING.split("\n")[i.line - 1].strip(): i for i in instructions(kernel)}
    assert by_line["st.local.b32 spill[2], %r2;"].operands[0] == Address(Symbol("spill"), 8)
    assert by_line["mov.u64 %rd2, rows + 8;"].operands[1] == Symbol("rows", 8)
    vector = by_line["ld.global.v4.f32 v, [%rd1 + 4 * 4];"].operands[0].items
    assert by_line["add.f32 v.x, v.y, v.a;"].operands == (vector[0], vector[1], vector[3])
    assert print_instruction(by_line["call (retval0),"]) == "call (retval0), %rd2, (param0), shape;"
    assert kernel.parameter_offsets == (0, 64, 192)


def test_initialisers_are_flat():
    variables = {variable.name: variable for variable in parse(EVERYTHING).variables}
    assert variables["rows"].shape == (2, 3)
    assert [item.value for item in variables["rows"].initialiser] == [1, -2, 16, 8, 3]
    assert variables["low_bytes"].initialiser[1] == Symbol("rows", 1, generic=True, byte=1)
    assert variables["pair"].alignment == 8


def test_names_in_nested_scopes_are_kept_apart():
    body = ".reg .b32 t; a: { bra a; .reg .b64 t; mov.b64 t, 1; a: } { .reg .b32 t$1; mov.b32 t$1, t; bra a; }"
    outer, forward, wide, inner, move, backward, _ = kernel_of(body).function.body
    assert (Label(forward.operands[0].name), Label(backward.operands[0].name)) == (inner, outer)
    assert len({wide.operands[0].name, *(operand.name for operand in move.operands)}) == 3
    assert (wide.operands[0].type.bits, move.operands[1].type.bits) == (64, 32)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1 + 2 * 3 << 1", Immediate(14)),
        ("-7 / 2", Immediate(-3)),
        ("-1 >> 63", Immediate(-1)),
        ("(.u64) -1 >> 63", Immediate(1)),
        ("-1 < 1U", Immediate(0)),
        ("!0 ? 0x10 : 5", Immediate(16)),
        ("-9223372036854775808 >> 62", Immediate(2)),
        ("(1 ? -1 : 1U) >> 60", Immediate(-1)),
        ("-0f3F800000", Immediate(0xBF800000, 32)),
        ("0d7FF0000000000001", Immediate(0x7FF0000000000001, 64)),
        ("1.0 / 4.", Immediate(0x3FD0000000000000, 64)),
    ],
)
def test_constant_expressions(text, value):
    assert instructions(kernel_of(f".reg .b64 r; mov.b64 r, {text};"))[0].operands[1] == value


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (".reg .b32 %r<2>; mov.b32 %r2, 0;", "register %r2 is not declared"),
        ("{ .reg .b32 t; } mov.b32 t, 0;", "t is not declared"),
        ("{ inner: } bra inner;", "label inner is not declared"),
        ("a: a:", "a is declared twice"),
        (".reg .b32 r; @r ret;", "the guard r is not a predicate"),
        (".reg .b32 r; mov.b32 r, 1", "expected ',' or ';', found 'ret'"),
        (".reg .b32 r; mov.b32 r,, 1;", "expected an operand"),
        (".reg .b32 r; mov.b32 r, 1 / 0;", "divides by zero"),
        (".reg .b32 r; mov.b32 r, 0x10000000000000000;", "does not fit in 64 bits"),
        (".reg .b33 r;", "expected a type, found '.b33'"),
        (".shared .b32 s = 1;", "cannot be initialised"),
        (".local .b8 s[2000000000];", "larger than the limit"),
        ("/* never closed", "never closed"),
        ("{" * 100, "nested more than 64 deep"),
        (".reg .b32 r; mov.b32 r, " + "(" * 5000 + ";", "nested more than 64 deep"),
    ],
    ids=lambda text: text[:30],
)
def test_errors_give_the_line_and_the_cause(body, cause):
    with pytest.raises(lw.LanewiseError, match=r"^PTX line [56]: ") as error:
        kernel_of(body)
    assert cause in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_from_other_systems_read_alike(tmp_path, encoding):
    path = tmp_path / "kernel.ptx"
    path.write_bytes(("// café\n" + EVERYTHING).replace("\n", "\r\n").encode(encoding))
    kernel = lw.load_ptx(path, "k")
    assert kernel.module == parse(EVERYTHING)
    assert instructions(kernel)[0].line == instructions(lw.load_ptx(EVERYTHING, "k"))[0].line + 1


def test_file_names_and_comments_stay_text():
    module = parse(module_text())
    place = Location('a"; trap; //\n\\é.py', 3, 1, Location("b.py", 4))
    body = (Comment("one\ntrap; é\\"), Instruction("ret", location=place))
    text = print_module(replace(module, functions=(replace(module.functions[0], body=body),)))
    assert parse(text).functions[0].body == body[1:]
    assert text.isascii() and assembled(text)


def test_choosing_an_entry():
    with pytest.raises(lw.LanewiseError, match="2 entries; choose one of first, k"):
        lw.load_ptx(EVERYTHING)
    with pytest.raises(lw.LanewiseError, match="no one entry named 'frist'; it has first"):
        lw.load_ptx(EVERYTHING, "frist")
    assert lw.load_ptx(HEADER + ".entry _Z4scanPf() { ret; }", "scan").name == "_Z4scanPf"
    with pytest.raises(lw.LanewiseError, match=r"cannot read missing\.ptx"):
        lw.load_ptx("missing.ptx")


def test_a_place_is_the_users_innermost_line(tmp_path):
    (tmp_path / "k.cu").write_text("void helper() { library(); }\nvoid k() { helper(); }\n")
    inlined = ", function_name name, inlined_at"
    body = f".loc 1 2 1\n.loc 1 1 5{inlined} 1 2 1\n.loc 2 70 1{inlined} 1 1 5\nexit;"
    kernel = kernel_of(body, before=f'.file 1 "{tmp_path}/k.cu" .file 2 "/cuda/include/x.h"')
    assert kernel.describe(instructions(kernel)[0]) == (
        "k.cu:1 `void helper() { library(); }` (PTX line 8: exit), called from k.cu:2 `void k() { helper(); }`"
    )
    assert kernel_of().describe(instructions(kernel_of())[0]) == "PTX line 6: ret"


def test_tritons_comments_name_the_caller():
    kernel = kernel_of(".loc 2 9 1 // standard.py:9:1 @[ k.py:3:4 ]", before='.file 1 "/a/k.py" .file 2 "standard.py"')
    assert instructions(kernel)[0].location == Location("standard.py", 9, 1, Location("/a/k.py", 3, 4))


def test_inline_assembly_is_on_the_line_of_its_statement():
    body = """.reg .b32 %r; .loc 1 4 2
    // begin inline asm
    .loc 1 5 2
    mov.u32 %r, 0;
    // end inline asm
    .loc 1 9 2
    mov.u32 %r, 1;"""
    first, second, _ = instructions(kernel_of(body, before='.file 1 "k.py"'))
    assert (first.location.line, second.location.line) == (4, 9)
