"""The manual is true: its generated page is current, its links lead somewhere, and its Python runs."""

import importlib.util
import re
import runpy
import subprocess
import sys

import pytest

import lanewise as lw
from lanewise.sim.isa.refused import reason_refused
from lanewise.sim.isa.table import forms
from lanewise.specs.data import read_table
from support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(?:<!-- needs: ([\w, ]+) -->\n)?```python\n(.*?)```(?:\s*<!-- prints -->\n```\w*\n(.*?)```)?", re.S
)
MODULES = {"triton": "triton", "torch": "torch", "nvrtc": "cuda", "dask": "distributed"}


def is_here(need):
    if need == "gpu":
        from lanewise.backend.gpu.run import has_gpu

        return has_gpu()
    return importlib.util.find_spec(MODULES[need]) is not None


def test_every_opcode_is_modelled_or_refused_with_a_reason():
    opcodes = {opcode for listed in read_table("opcodes").values() for opcode in listed.split()}
    assert {opcode for opcode in opcodes if not reason_refused(opcode, ())} == forms().keys()


def test_the_instruction_table_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "instruction_table.py"))
    assert tool["PAGE"].read_text(encoding="utf-8") == tool["page"](), "run tools/instruction_table.py"


def test_the_reference_has_every_public_name_and_command():
    from lanewise.cli import build

    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    commands = [f"lanewise {command.callback.__name__}" for command in build().registered_commands]
    assert [name for name in (*lw.__all__, *commands) if not re.search(rf"`(lw\.)?{name}\b", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text(encoding="utf-8")], ids=lambda p: p.stem
)
def test_the_python_on_a_page_runs_and_prints_what_it_says(page, tmp_path):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    blocks = [block for block in blocks if all(map(is_here, block[0].replace(",", " ").split()))]
    (tmp_path / "page.py").write_text("\n".join(code for _, code, _ in blocks), encoding="utf-8")
    run = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stderr
    for _, _, printed in blocks:
        assert re.sub(r"\.py:\d+", "", printed) in re.sub(r"\.py:\d+", "", run.stdout)
