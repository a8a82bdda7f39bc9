"""Remakes tests/recordings/language and tests/recordings/tiles from today's compiler.

    python tools/record_language.py                 # both steps, in a temporary folder
    python tools/record_language.py collect FOLDER  # needs the dev extra, and no GPU
    python tools/record_language.py record FOLDER   # needs an sm_90 card and ptxas, and neither pytest nor z3

`collect` runs the language's tests, which save their launches in the new FOLDER. `record` adds the card's answers to
those files. It replaces the old recordings only if every launch gave the same bits in each run, and the simulator gives
them too. Otherwise it exits with 1, and the answers stay in FOLDER for `lanewise diff`.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import lanewise as lw
from lanewise.backend.gpu.record import record_files

ROOT = Path(__file__).resolve().parents[1]
RECORDINGS = ROOT / "tests" / "recordings"
LEVELS = ("language", "tiles")


def launches_in(folder: Path) -> list[Path]:
    levels = [sorted((folder / level).glob("*.zip")) for level in LEVELS]
    if not all(levels):
        sys.exit(f"{folder} does not have launches in both {' and '.join(LEVELS)}; `collect` makes such a folder")
    return [path for level in levels for path in level]


def collect(folder: Path, tests: tuple[str, ...] = ("tests/lang",)) -> None:
    """The folder appears only once every test has passed, so that a part of the launches never replaces the whole."""
    if folder.exists():
        sys.exit(f"{folder} exists; name a new folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        saved = Path(scratch, "launches").resolve()
        environment = os.environ | {"LANEWISE_SAVE_LAUNCHES": str(saved)}
        if subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], cwd=ROOT, env=environment).returncode:
            sys.exit("the language's tests did not pass, so nothing was collected")
        saved.rename(folder)
    paths = launches_in(folder)
    new = sum(not (RECORDINGS / path.relative_to(folder)).exists() for path in paths)
    print(f"{len(paths)} launches are in {folder}; {new} of them have no recording yet")


def objection(path: Path) -> str | None:
    """Why a recorded file is no evidence for the simulator. It is read back, as the tests will read it."""
    try:
        launch = lw.Launch.load(path)
        if not launch.notes["recorded"]["repeatable"]:
            return "the card gave different bits from run to run"
        difference = lw.diff(launch, against="recorded", search=False)
    except lw.LanewiseError as error:
        return str(error)
    return str(difference) if difference else None


def record(folder: Path, recordings: Path = RECORDINGS) -> None:
    if folder.resolve() == recordings.resolve():
        sys.exit(f"{folder} holds the old recordings; name a folder that `collect` made")
    paths, failures, cards = launches_in(folder), 0, Counter[str]()
    # The card finishes first: the simulator may fork, which is not safe beside the threads that assemble.
    for path, result in list(record_files({path: path for path in paths}, replace=True)):
        reason = objection(path) if isinstance(result, lw.Launch) else str(result)
        if reason:
            failures += 1
            print(f"{path}: {reason}", flush=True)
        else:
            cards[f"{path.parent.name}, on the {result.notes['recorded']['gpu']}"] += 1
    if failures:
        sys.exit(f"{failures} of {len(paths)} launches failed, so the old recordings stay; see {folder}")
    with tempfile.TemporaryDirectory(dir=recordings.parent) as scratch:
        for level in LEVELS:
            shutil.copytree(folder / level, Path(scratch, level))
        for level in LEVELS:  # only renames from here on
            if (recordings / level).exists():
                (recordings / level).rename(Path(scratch, f"old {level}"))
            Path(scratch, level).rename(recordings / level)
    for where, count in cards.items():
        print(f"{count} recordings in {where}")
    print(f"The simulator agrees with all. Bring the table in {recordings / 'README.md'} up to date.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers()
    for step in (collect, record):
        command = steps.add_parser(step.__name__)
        command.add_argument("folder", type=Path)
        command.set_defaults(step=step)
    arguments = parser.parse_args()
    if "step" in arguments:
        arguments.step(arguments.folder)
    else:
        folder = Path(tempfile.mkdtemp(), "launches")  # outlives a failure, to be looked into
        collect(folder)
        record(folder)
        shutil.rmtree(folder.parent)


if __name__ == "__main__":
    try:
        main()
    except (lw.LanewiseError, OSError) as error:
        sys.exit(str(error))
