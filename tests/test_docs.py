"""The manual is true: its generated page is current, its links and paths lead somewhere, and its Python runs."""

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
from support.paths import RECORDINGS, ROOT

PAGES = [ROOT / "README.md", RECORDINGS / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(?:<!-- needs: ([\w, ]+) -->\n)?```python\n(.*?)```(?:\s*<!-- prints -->\n```\w*\n(.*?)```)?", re.S
)
FENCED, INLINE = re.compile(r"```.*?```", re.S), re.compile(r"`[^`\n]*`")
FOLDERS = {path.name for path in ROOT.iterdir() if path.is_dir()} - {"build", "dist", ".venv"}
MODULES = {"triton": "triton", "torch": "torch", "nvrtc": "cuda", "dask": "distributed"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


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


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", target.read_text(encoding="utf-8")), re.MULTILINE)
    return anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_to_files_and_headings(page):
    prose = INLINE.sub("", FENCED.sub("", page.read_text(encoding="utf-8")))
    assert [link for link in re.findall(r"\]\((?!https?:)([^)]+)", prose) if not leads_somewhere(page, link)] == []


def missing_paths(text, folder):
    """The paths in backticks that lead nowhere from the top of the repository, nor from the page's folder.

    A word is a path if it starts in one of the repository's folders, or is a source file in a folder. So is any folder
    in running text; in a block, that may be the reader's own. A path may have wildcards.
    """

    def words(spans):
        return [
            word.strip("`") for span in spans for word in span.split() if re.fullmatch(r"`*[\w.-]+/[\w./*-]*`*", word)
        ]

    inline, fenced = words(INLINE.findall(FENCED.sub("", text))), words(FENCED.findall(text))
    paths = [word for word in inline if word.endswith("/")]
    paths += [
        word for word in inline + fenced if word.split("/")[0] in FOLDERS or word.endswith((".py", ".toml", ".md"))
    ]
    return sorted({path for path in paths if not any(any(start.glob(path.rstrip("/"))) for start in (ROOT, folder))})


@each_page
def test_the_paths_that_a_page_names_exist(page):
    assert missing_paths(page.read_text(encoding="utf-8"), page.parent) == []


def test_a_path_that_has_moved_is_noticed():
    text = """`api/`, `pytest tests/gone`, `engine/gone.py`, `tests/*.gone`; but `sim/`, `tools/*.py`, `add.u16/u32`.
```sh
python bench/gone.py cases/
```"""
    assert missing_paths(text, ROOT) == ["api/", "bench/gone.py", "engine/gone.py", "tests/*.gone", "tests/gone"]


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
