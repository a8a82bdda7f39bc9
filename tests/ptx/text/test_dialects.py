"""What other compilers, old toolkits and cuobjdump write. The values are those of ptxas's machine code."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.cli import main
from lanewise.ptx.text.parser import parse
from lanewise.ptx.text.printer import print_module
from support.cubins import sections
from support.ptx_text import module_text

START = ".reg .b64 a, d; .reg .b32 r, s; .reg .f32 f; .reg .pred p; ld.param.u64 a, [o]; ld.global.u32 s, [a];"
TABLE = ".global .u32 g[4] = {1, 3, 5, 7}; .shared .u32 t[4];"
# Each has 2 in s, and leaves its result in r.
DIALECTS = {
    "register plus offset": ("", "add.u32 r, s+1, s+-3;", 2),
    "an offset in its register's width": ("", ".reg .b8 b; cvt.u8.u32 b, s; cvt.u32.u8 r, b+255;", 1),
    "special register plus offset": ("", "mov.u32 r, %laneid+7;", 7),
    "indexed array": (TABLE, "ld.global.u32 r, g[s+1];", 7),
    "indexed generically": (TABLE, "st.u32 t[s], 9; ld.shared.u32 r, [t+8];", 9),
    "indexed in 32 bits": (TABLE, "cvt.u64.u32 d, s; ld.global.u32 r, g[d+0x100000000];", 5),
    "address of an element": (TABLE, "mov.u32 r, t[s]; mov.u32 s, t; sub.u32 r, r, s;", 8),
    "a register's number with zeros before it": (
        "",
        ".reg .b32 t<11>; mov.u32 t0, 1; mov.u32 t10, 1; mov.u32 t00, 4; mov.u32 t010, 5; add.u32 r, t0, t10;",
        9,
    ),
    "unified address": ("", "ld.global.u32 r, [a].unified;", 2),
    "vector registers in a call": (
        ".func (.reg .v2 .b32 y) swap(.reg .v2 .b32 x) { mov.b32 y.x, x.y; mov.b32 y.y, x.x; ret; }",
        ".reg .v2 .b32 v, w; mov.v2.b32 v, {s, 7}; call (w), swap, (v); sub.u32 r, w.x, w.y;",
        5,
    ),
    "predicates in a call": (
        ".func (.reg .u32 z, .reg .pred y) flip(.reg .pred x) { mov.u32 z, 7; not.pred y, x; ret; }",
        "setp.ne.u32 p, s, 2; call (s, p), flip, (p); selp.u32 r, s, 0, p;",
        7,
    ),
    "a double passed as an f32": (
        ".func (.reg .f32 y) same(.reg .f32 x) { mov.f32 y, x; ret; }",
        "call (f), same, (1.1); mov.b32 r, f;",
        0x3F8CCCCD,
    ),
    "a 0f literal as an f64": ("", ".reg .f64 x; mov.f64 x, 0f3FC00000; mov.b64 {r, s}, x;", 0x3FC00000),
    "a double in a vector of bits": ("", "mov.b64 d, {s, 1.1}; mov.b64 {s, r}, d;", 0x9999999A),
    "no less than the type's alignment": (
        ".shared .u8 x; .shared .align 1 .u64 y;",
        "mov.u32 s, x; mov.u32 r, y; sub.u32 r, r, s;",
        8,
    ),
    "textures that nothing uses": (
        ".global .texref x; .global .surfref y = {width = 4}; .entry other(.param .texref z) { ret; }",
        "mov.u32 r, s;",
        2,
    ),
    "a declaration with no semicolon": (".func f1() .func f1() { ret; }", "call f1; mov.u32 r, s;", 2),
}


def text_of(before, body):
    return module_text(f"{START} {body} st.global.u32 [a], r;", ".param .u64 o", before).replace("sm_80", "sm_90")


def result(text, run=lw.simulate, **options):
    out = np.full(1, 2, np.uint32)
    run(lw.Launch(lw.load_ptx(text, "k", **options), 1, 1, [out]))
    return out[0]


@pytest.mark.parametrize("name", DIALECTS)
def test_a_dialect_runs_and_prints_back(name, run_launch):
    before, body, expected = DIALECTS[name]
    text = text_of(before, body).replace("sm_90", run_launch.arch if "unified" not in name else "sm_90")
    if "unified" in name and run_launch.arch != "sm_90":
        pytest.skip(".unified needs sm_90")
    assert result(text, run_launch) == expected
    assert parse(print_module(parse(text))) == parse(text)


@pytest.mark.parametrize("name", DIALECTS)
def test_ptxas_takes_each_dialect_and_its_printed_form(name):
    text = text_of(*DIALECTS[name][:2])
    assert sections(text) and sections(print_module(parse(text)))


@pytest.mark.parametrize("language", ["7", '"cuda c++", 7'])
def test_the_source_language_is_passed_over(language):
    assert lw.load_ptx(module_text(directives=f".language {language} .maxntid 32")).directive("maxntid") == (32,)


@pytest.mark.parametrize(("target", "expected"), [("sm_13", 0), ("sm_10, map_f64_to_f32", 0), ("sm_20", 4)])
def test_the_oldest_targets_flush_subnormals(target, expected, run_launch):
    text = text_of("", "mov.b32 f, s; add.f32 f, f, f; mov.b32 r, f;").replace("sm_90", target).replace("8.3", "2.3")
    assert result(text, run_launch) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("mov.u32 r+1, s;", "the result of mov must be a register"),
        ("add.f32 f, f+1, f;", "f is a .f32, and cannot take an offset"),
        ("mov.f32 f, 1.0 + 0f3F800000;", "cannot be part of an expression"),
        ("mov.b32 r, 1.5;", "constant of 64 bits cannot be a .b32"),
        (".reg .b16 h; add.f16 h, h, 1.0;", "cannot be a .f16"),
    ],
)
def test_what_ptxas_does_not_take_is_an_error(body, message):
    with pytest.raises(lw.LanewiseError, match=message):
        result(text_of("", body))


def test_a_texture_as_a_parameter_is_refused():
    with pytest.raises(lw.LanewiseError, match=r"the parameter z of k is a \.texref"):
        lw.load_ptx(module_text("", ".param .texref z"))


def dump(*modules):
    banner = "\nFatbin {} code:\n================\narch = sm_80\ncode version = [8,3]\nhost = linux\ncompressed\n\n"
    return "".join(f"\nmember lib.a:k.o:\n{banner.format('elf')}{banner.format('ptx')}{text}" for text in modules)


def test_cuobjdumps_output_gives_the_module_that_the_driver_would_choose():
    versions = [text_of("", f"mov.u32 r, {n};").replace("sm_90", f"sm_{n}") for n in (70, 90, 100, 80)]
    text = dump(*versions, module_text().replace("k(", "other(")).replace("\n", "\r\n")
    assert (result(text), result(text, arch="sm_80"), lw.load_ptx(text, "other").name) == (90, 80, "other")
    with pytest.raises(lw.LanewiseError, match="2 entries; choose one of k, other"):
        lw.load_ptx(text)
    kernel = lw.load_ptx(text, "k")
    assert "mov.u32 r, 90" in text.splitlines()[kernel.function.instructions[0].line - 1]
    assert parse(kernel.ptx) == parse(versions[1])


def test_kernels_of_one_name_in_a_dump_must_be_one_kernel():
    def module(label, value, unused=""):
        return text_of(f".global .u32 g = {value}; {unused}\n", f"bra {label}; {label}: ld.global.u32 r, [g];")

    assert result(dump(module("BB0", 5), module("BB7", 5, ".global .u32 other;"))) == 5
    with pytest.raises(lw.LanewiseError, match=r"modules at lines 19 and \d+ have different code for k"):
        result(dump(module("BB0", 5), module("BB0", 6)))


def test_diff_takes_the_module_of_a_dump_that_both_sides_can_run(tmp_path, capsys):
    old = text_of("", "mov.u32 r, 1;").replace("sm_90", "sm_80")
    (tmp_path / "d.ptx").write_text(dump(old, text_of("", "fence.proxy.async;")))
    with pytest.raises(SystemExit) as end:
        main(["diff", str(tmp_path / "d.ptx"), "--grid=1", "--block=1", "--arg=zeros:u32:1", "--against=sm_80"])
    assert end.value.code == 0, capsys.readouterr()


def test_a_dump_without_ptx_says_so():
    with pytest.raises(lw.LanewiseError, match="output of cuobjdump holds no PTX"):
        lw.load_ptx(dump(""))
