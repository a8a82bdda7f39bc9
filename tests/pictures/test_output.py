"""Pictures as text, SVG and PNG, in a notebook and on the command line."""

import io
import shlex
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from rich.console import Console

import lanewise as lw
from lanewise.cli import main
from lanewise.pictures import notebook
from lanewise.pictures.model import FAINT, INK, MARK, PAPER, SHADES, Picture
from support.paths import ROOT
from support.snippets import snippet

DOCS = ROOT / "docs"
NAME = "<script>&[bold]$\\frac{x$\x1b[2J\x00漢"


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter() if element.tag.endswith("text")]


def coloured(picture, width=80):
    console = Console(file=io.StringIO(), force_terminal=True, color_system="truecolor", width=width, no_color=False)
    console.print(picture)
    return console.file.getvalue()


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["show", *map(str, arguments)])
    return stop.value.code


def test_every_output_has_the_cells_and_the_marks():
    picture = lw.show("(2,3):(702,351)")
    cells = ["0", "351", "702", "702", "1053", "1404"]
    assert all(cell in str(picture) and cell in texts(picture._repr_svg_()) for cell in cells)
    assert str(picture).count("*702") == coloured(picture).count("*702") == 2
    assert "\x1b[" in coloured(picture) and "\x1b" not in str(picture)
    colours = {f"#{bytes(colour).hex()}" for colour in pixels(picture._repr_png_()).reshape(-1, 3)}
    assert {MARK, SHADES[0], INK} <= colours


def test_a_narrow_terminal_gets_every_column_in_bands():
    console = Console(file=io.StringIO(), width=40)
    console.print(lw.show("(2,24):(1000,1001)"))
    lines = console.file.getvalue().splitlines()
    assert max(map(len, lines)) <= 40
    assert {str(1000 + 1001 * j) for j in range(24)} <= {word for line in lines for word in line.split()}


def test_text_contrasts_with_its_cell_in_brightness_alone():
    def luminance(colour):
        return ((np.frombuffer(bytes.fromhex(colour[1:]), np.uint8) / 255) ** 2.2) @ [0.2126, 0.7152, 0.0722] + 0.05

    for light in (PAPER, *SHADES):
        assert luminance(light) / max(map(luminance, (INK, FAINT, MARK))) > 4


def test_a_users_text_stays_text():
    picture = lw.show({NAME: np.ones(2)}, against={NAME: np.zeros(2)})
    written = "<script>&[bold]$\\frac{x$\\x1b[2J\\x00漢"
    assert any(text.startswith(written) for text in texts(picture._repr_svg_()))
    assert written in str(picture) and written in coloured(picture) and "\x1b[2J" not in coloured(picture)
    assert pixels(picture._repr_png_()).size


def test_a_png_has_a_glyph_for_each_sign_that_pictures_use():
    signs, missing = "…±×≠·²∘", "漢"
    for drawn in (lambda sign: Picture(sign, []), lambda sign: Picture("", [], [sign])):  # bold, and regular
        assert len({drawn(sign)._repr_png_() for sign in signs + missing}) == len(signs + missing)


def test_saving_goes_by_suffix_and_a_failure_leaves_the_old_file(tmp_path, monkeypatch):
    picture, path = lw.show("(2,2):(2,1)"), tmp_path / "a.PNG"
    picture.save(path)
    before = path.read_bytes()
    assert before.startswith(b"\x89PNG")
    monkeypatch.setattr("lanewise.pictures.images.MAX_PIXELS", 10)
    for target, message in (
        (path, "too large"),
        (tmp_path / "a.jpg", "neither"),
        (tmp_path / "no/a.svg", "cannot write"),
    ):
        with pytest.raises(lw.LanewiseError, match=message):
            picture.save(target)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_tables_and_svg_need_no_pillow():
    code = "import sys, lanewise; p = lanewise.show('ldmatrix.x1'); str(p); p._repr_svg_(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "lanewise.pictures" in loaded and not {"PIL", "z3"} & set(loaded)


def test_a_notebook_draws_layouts_and_refutations_and_prints_the_rest(monkeypatch):
    known = {}
    formatter = SimpleNamespace(for_type_by_name=lambda module, name, draw: known.update({(module, name): draw}))
    shell = SimpleNamespace(display_formatter=SimpleNamespace(formatters={"image/svg+xml": formatter}))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    notebook.register(lw.show)

    def displayed(thing):
        return known[type(thing).__module__, type(thing).__name__](thing)

    for thing in (lw.Layout.parse("(2,2):(2,1)"), lw.Swizzle(3, 3, 3), lw.prove_layout("(2,2):(1,1)")):
        assert displayed(thing).startswith("<svg")
    assert displayed(lw.Layout.parse("(2,2):(n,1)")) is displayed(lw.prove_layout("(2,2):(2,1)")) is None


def test_the_command_prints_plain_text_into_a_pipe(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    assert run("mma.m16n8k16.f16") == 0
    assert capsys.readouterr().out == f"{lw.show('mma.m16n8k16.f16')}\n"


def test_the_command_maps_a_launch_against_its_recording(tmp_path, capsys):
    launch = snippet("st.global.u32 [%w0], %t;", np.zeros(32, np.uint32))
    launch.recorded = {name: np.arange(32, dtype=np.uint32) % 31 for name in launch.buffers}
    launch.save(tmp_path / "case.zip")
    assert run(tmp_path / "case.zip") == 0
    out = capsys.readouterr().out
    assert out.count("*≠") == 1 and "[31] is 31" in out


@pytest.mark.parametrize(
    "arguments",
    [
        "mma.m16n8k15.f16",
        "missing.zip",
        "(8,8):(8,1) --rows lane",
        "(8,8):(8,1) --shape 8,x",
        "ldmatrix.x1 --out a.gif",
    ],
)
def test_the_command_refuses_bad_input(arguments, capsys):
    assert run(*arguments.split()) == 2 and capsys.readouterr().err.startswith("error: ")


def test_the_manuals_images_are_what_their_commands_make(tmp_path):
    lines = (DOCS / "pictures.md").read_text(encoding="utf-8").splitlines()
    commands = [shlex.split(line)[2:] for line in lines if line.startswith("lanewise show") and "--out" in line]
    assert commands
    for *arguments, name in commands:
        assert run(*arguments, tmp_path / name) == 0
        assert (tmp_path / name).read_text(encoding="utf-8") == (DOCS / "images" / name).read_text(encoding="utf-8")
