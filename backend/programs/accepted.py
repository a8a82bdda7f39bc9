"""The file of accepted findings: on each line a kind and a source line, such as `race kernels/scan.py:41`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from lanewise.sim.engine.faults import Kind
from lanewise.specs.errors import InputError

from .events import Places

_LINE = re.compile(r"(?P<kind>[\w-]+):?\s+(?P<file>.+?)\s*:\s*(?P<line>[0-9]{1,9})")


@dataclass(frozen=True)
class Accepted:
    kind: str
    file: tuple[str, ...]  # the last parts of its path
    line: int

    def __str__(self) -> str:
        return f"the accepted {self.kind} at {PurePosixPath(*self.file)}:{self.line}"

    def covers(self, kind: str, places: Places) -> bool:
        return kind == self.kind and any(
            file and line == self.line and _parts(file)[-len(self.file) :] == self.file for file, line in places
        )


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(path.replace("\\", "/")).parts


def read_accepted(path: Path) -> list[Accepted]:
    from lanewise.ptx.kernel import read_text

    found = []
    for number, line in enumerate(read_text(path).removeprefix("\ufeff").splitlines(), 1):
        if not (text := re.sub(r"(^|\s)#.*", "", line).strip()):
            continue
        if not (match := _LINE.fullmatch(text)) or not _parts(match["file"]):
            raise InputError(f"{path}:{number}: write a kind and a source line, such as `race kernel.py:12`")
        if (kind := match["kind"].lower()) not in set(Kind):
            raise InputError(f"{path}:{number}: {match['kind']} is no kind of finding; they are {', '.join(Kind)}")
        found.append(Accepted(kind, _parts(match["file"]), int(match["line"])))
    return found
