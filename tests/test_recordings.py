"""The simulator against every launch recorded on a GPU, and the upkeep of those recordings."""

import re
import runpy
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lanewise as lw
from lanewise.backend.errors import GpuError
from lanewise.backend.gpu import record
from support.paths import RECORDINGS, ROOT
from support.ptx_text import over_array

REPLAYED = sorted(path for path in RECORDINGS.rglob("*.zip") if path.parent.name != "faulty")
TOOL = runpy.run_path(str(ROOT / "tools" / "record_language.py"))


@pytest.mark.parametrize("path", REPLAYED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_the_simulator_gives_the_recorded_bits(path):
    launch = lw.Launch.load(path)
    lw.simulate(launch, launch.notes["recorded"]["arch"])
    lw.assert_same_bits(launch.buffers, launch.recorded)


def test_the_readme_counts_each_folders_recordings_by_card():
    """So a folder cannot go missing unnoticed, nor hold answers that no card gave."""
    text = (RECORDINGS / "README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\S+)/` \| (\d+) \| (\d+) \|", text, re.MULTILINE)
    stated = Counter()
    for folder, h100, h200 in rows:
        stated.update({(folder, "NVIDIA H100 80GB HBM3"): int(h100), (folder, "NVIDIA H200"): int(h200)})
    found = Counter(
        (path.parent.relative_to(RECORDINGS).as_posix(), lw.Launch.load(path).notes["recorded"]["gpu"])
        for path in REPLAYED
    )
    assert dict(found) == dict(+stated), "bring the table in tests/recordings/README.md up to date"


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folders(tmp_path):
    """Collected launches, and the recordings that they are to replace."""
    new, old = tmp_path / "new", tmp_path / "old"
    for level in ("language", "tiles"):
        (new / level).mkdir(parents=True)
        lw.Launch(over_array("st.global.u32 [%at], 7;"), 1, 1, [np.zeros(1, np.uint32)]).save(new / level / "k.zip")
    for level in ("language", "tiles", "other"):
        (old / level).mkdir(parents=True)
        (old / level / "old.zip").write_text("old")
    return new, old


def in_order(work, items):
    with ThreadPoolExecutor(1) as pool:
        return [(item, pool.submit(work, item)) for item in items]


def stand_in(monkeypatch, answers):
    """A card that leaves each of `answers` in a launch's array in turn: three for each launch."""
    answers = iter(answers)

    def run(launch, cubin, timeout):
        if (answer := next(answers)) is None:
            raise GpuError("it caught fire")
        launch.buffers["x"][0] = answer

    monkeypatch.setattr(record, "ahead", in_order)
    monkeypatch.setattr(record, "card", lambda: type("Card", (), {"name": "stand-in", "arch": "sm_90"}))
    monkeypatch.setattr(record, "cubin_for", lambda launch, card: b"")
    monkeypatch.setattr(record, "provenance", lambda launch, card: {"gpu": card.name, "arch": card.arch})
    monkeypatch.setattr(record, "run_cubin", run)


def test_new_recordings_take_the_place_of_the_old(folders, monkeypatch):
    new, old = folders
    stand_in(monkeypatch, [7] * 6)
    TOOL["record"](new, old)
    assert files_in(old).keys() == {"language/k.zip", "tiles/k.zip", "other/old.zip"}
    assert lw.Launch.load(old / "tiles" / "k.zip").recorded["x"] == 7


@pytest.mark.parametrize(
    ("last", "reason"), [([8, 8, 8], "differ"), ([7, 7, 8], "from run to run"), ([None], "it caught fire")]
)
def test_one_failure_keeps_every_old_recording(folders, monkeypatch, capsys, last, reason):
    new, old = folders
    before = files_in(old)
    stand_in(monkeypatch, [7, 7, 7, *last])
    with pytest.raises(SystemExit, match="1 of 2 launches failed"):
        TOOL["record"](new, old)
    assert re.search(f"tiles.k.zip: .*{reason}", capsys.readouterr().out)
    assert files_in(old) == before


def test_only_a_whole_collection_is_recorded(folders):
    new, old = folders
    (new / "tiles" / "k.zip").unlink()
    with pytest.raises(SystemExit, match="does not have launches in both"):
        TOOL["record"](new, old)
    with pytest.raises(SystemExit, match="holds the old recordings"):
        TOOL["record"](old, old)


def test_launches_are_collected_by_level_with_no_path_of_this_machine(tmp_path):
    test = "tests/lang/test_examples.py::test_an_example_is_right_and_has_no_bank_conflicts"
    TOOL["collect"](tmp_path / "new", (f"{test}[mma_tile-sm_80]", f"{test}[tile_softmax-sm_90]"))
    paths = sorted((tmp_path / "new").glob("*/*"))
    assert [f"{path.parent.name}/{path.stem[:-9]}" for path in paths] == [
        "language/mma_tile_sm_80",
        "tiles/softmax_sm_90",
    ]
    for launch in map(lw.Launch.load, paths):
        assert launch.recorded is None and not launch.kernel.source and str(ROOT) not in launch.kernel.ptx
    with pytest.raises(SystemExit, match="exists"):
        TOOL["collect"](tmp_path / "new")


def test_nothing_is_collected_unless_the_tests_pass(tmp_path):
    with pytest.raises(SystemExit, match="nothing was collected"):
        TOOL["collect"](tmp_path / "new", ("tests/lang/no_such_test.py",))
    assert not list(tmp_path.iterdir())
