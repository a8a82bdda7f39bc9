"""The memory instruction that docs/extending.md adds in one file is all that the other parts need."""

import importlib
import re
import sys

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim import instructions
from lanewise.sim.debug.trace import trace
from lanewise.sim.isa import matching, table
from support.paths import ROOT
from support.snippets import line_of, snippet

TILES = ".shared .align 4 .b8 tile[128], other[128];"
OWN_WORD = "st.shared.u32 [other], 0; mov.u32 %r0, tile; mad.lo.u32 %r0, %t, 4, %r0;"
OWN_WORD += "st.shared.u32 [%r0], %t; bar.sync 0;\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts the manual's file among the instructions, after any changes to its text."""
    manual = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    source = re.search(r"`swap.py`.*?```py\n(.*?)```", manual, re.S)[1]

    def forget():
        table.forms.cache_clear()
        matching.matches.cache_clear()

    def put(old="", new=""):
        (tmp_path / "swap.py").write_text(source.replace(old, new), encoding="utf-8")
        importlib.invalidate_caches()
        forget()

    table.forms()
    monkeypatch.setattr(table, "_FORMS", list(table._FORMS))
    monkeypatch.setattr(instructions, "__path__", [*instructions.__path__, str(tmp_path)])
    yield put
    del sys.modules[f"{instructions.__name__}.swap"]
    forget()


def swapping(address="%r0", **options):
    body = f"{OWN_WORD}add.u32 %r1, %t, 100;\nswap.shared.b32 %r2, [{address}], %r1;\n"
    return snippet(body + "st.global.u32 [%w0], %r2;", np.zeros(32, np.uint32), module=TILES, **options)


def test_it_is_simulated_and_traced(install):
    install()
    x, lines = np.arange(32, dtype=np.uint32), []
    launch = snippet("add.u32 %r1, %t, 7; swap.global.b32 %r2, [%w0], %r1; st.global.u32 [%w1], %r2;", x, x * 0)
    trace(launch, lines.append, opcodes=["swap"])
    assert len(lines) == 1 and lines[0].endswith("-> %r2=0,1..31 [arg0+0:128]=7,8..38")
    lw.simulate(launch)
    assert [array.tolist() for array in launch.buffers.values()] == [[*range(7, 39)], [*range(32)]]


@pytest.mark.parametrize(("address", "kind"), [("%r0", None), ("tile", "race"), ("%r0+4", "out-of-bounds")])
def test_it_is_checked(install, address, kind):
    install()
    launch = swapping(address)
    report = lw.check(launch)
    assert report.complete and bool(report.findings) == bool(kind)
    if kind:
        finding = next(finding for finding in report.findings if finding.kind == kind)
        assert finding.places[-1].ptx_line == line_of(launch, "swap")


def test_undefined_data_is_followed_through_it(install):
    install()
    body = "mov.u32 %r0, tile; mad.lo.u32 %r0, %t, 4, %r0; swap.shared.b32 %r2, [%r0], %t; st.global.u32 [%w0], %r2;"
    (finding,) = lw.check(snippet(body, np.zeros(32, np.uint32), module=TILES)).findings
    assert finding.kind == "uninitialized"


def test_its_addresses_are_proved(install):
    install()
    assert lw.prove_launch(swapping())
    assert lw.prove_launch(swapping("%r0+4")).verdict == "refuted"


def test_an_undefined_operand_is_followed_though_what_it_replaces_is_undefined_too(install):
    install()
    body = """mov.u32 %r0, tile; mad.lo.u32 %r0, %t, 4, %r0; setp.eq.u32 %p0, %t, 0;
    @%p0 mov.u32 %r1, 5; @!%p0 st.shared.u32 [%r0], 0; swap.shared.b32 %r2, [%r0], %r1;
    ld.shared.u32 %r3, [%r0]; @!%p0 st.global.u32 [%w0], %r3;"""
    (finding,) = lw.check(snippet(body, np.zeros(32, np.uint32), module=TILES)).findings
    assert "%r1" in str(finding)


def test_a_pointer_that_it_keeps_stays_in_its_variable(install):
    install("op.type.size)))", 'op.type.size)), pointer_from=("b",))')
    body = f"""{OWN_WORD} swap.shared.b32 %r2, [%r0], %r0;
    and.b32 %r2, %r2, 0x7c; or.b32 %r2, %r2, 0x480; st.shared.u32 [%r2], 0;"""
    launch = snippet(body, np.zeros(32, np.uint32), module=TILES)
    assert lw.prove_launch(launch).verdict == "refuted"


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"a", "read"', '"at", "read"', "no source 'at'"),
        ('Access("a"', "Access(None", r"no access is through \[a\]"),
        ("size)))", 'size, queue="cp_async")))', "'cp_async' is none of cp.async"),
        ("size)))", 'size, queue="bulk")))', "may write registers asynchronously"),
        ("size)))", 'size)), strength="atomic")', "declare an update"),
        ("op.type.size", "2", "a read of 2 bytes, not of 4"),
        ("size)))", 'size), Access("b", "write", "global", 4)))', "say which with role="),
    ],
)
def test_a_slip_in_its_declaration_is_named(install, old, new, complaint):
    install(old, new)
    with pytest.raises((TypeError, LookupError), match=complaint):
        lw.check(swapping())


def test_diff_names_it(install):
    install("return old", 'return old ^ (op.arch.name == "sm_80")')
    launch = swapping(target="sm_80")
    first = lw.diff(launch, "sm_90", "sm_80").first
    assert (first.line, first.register, first.values) == (line_of(launch, "swap"), "%r2", (0, 1))
