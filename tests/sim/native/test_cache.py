"""What is compiled, when, and where it is kept."""

import itertools

import numpy as np
import pytest

import lanewise as lw
from lanewise.sim.llvm import machine_code
from lanewise.sim.native.tier import VARIABLE
from support.snippets import snippet
from support.tiers import outcome

_distinct = itertools.count()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    total(summing(100), "always")  # which compiles the helpers that all regions share
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "lanewise" / "native"


@pytest.fixture
def compiled(folder, monkeypatch):
    texts, compile = [], machine_code._compile
    monkeypatch.setattr(machine_code, "_compile", lambda text: texts.append(text) or compile(text))
    return texts


def summing(laps, step=1):
    """Each is a new kernel to this process."""
    body = f"""L: add.u32 %r0, %r0, 1; mad.lo.u32 %r1, %r0, {step}, %r1; setp.lt.u32 %p0, %r0, %n1; @%p0 bra L;
    st.global.u32 [%w0], %r1; // {next(_distinct)}"""
    return snippet(body, np.zeros(1, np.uint32), laps, block=1)


def total(launch, setting):
    said, buffers, _ = outcome(launch, setting)
    return said or int.from_bytes(buffers["arg0"], "little")


def test_only_what_runs_long_is_compiled(compiled):
    assert total(summing(100), "hot") == 5050
    assert not compiled
    assert total(summing(50_000), "hot") == 25_000 * 50_001
    assert len(compiled) == 1


def test_the_switch_turns_it_off(compiled):
    assert total(summing(10_000), "off") == 5000 * 10_001
    assert not compiled


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv(VARIABLE, "maybe")
    with pytest.raises(lw.LanewiseError, match="LANEWISE_NATIVE is 'maybe'"):
        lw.simulate(summing(1))


def test_code_is_found_on_disk(compiled):
    assert [total(summing(100), "always") for _ in range(2)] == [5050, 5050]
    assert len(compiled) == 1


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "another's", "a folder"])
def test_a_damaged_file_is_compiled_again(folder, compiled, damage):
    total(summing(100), "always")
    (path,) = folder.iterdir()
    total(summing(100, 2), "always")
    data, other = path.read_bytes(), next(p for p in folder.iterdir() if p != path).read_bytes()
    if damage == "a folder":
        path.unlink()
        path.mkdir()
    else:
        flipped = data[:200] + bytes([data[200] ^ 1]) + data[201:]
        path.write_bytes({"empty": b"", "cut": data[:-9], "flipped": flipped, "another's": other}[damage])
    assert total(summing(100), "always") == 5050
    assert len(compiled) == 3


def test_a_cache_that_cannot_be_written_is_only_slower(folder):
    folder.parent.write_text("not a folder")
    assert total(summing(100), "always") == 5050


def test_the_cache_keeps_the_latest(folder, compiled, monkeypatch):
    monkeypatch.setattr(machine_code, "MOST_FILES", 2)
    for step in (1, 2, 3, 3):
        assert total(summing(100, step), "always") == 5050 * step
    assert (len(compiled), len(list(folder.iterdir()))) == (3, 2)
