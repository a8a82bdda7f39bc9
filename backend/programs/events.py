"""What happens to a program's launches, as plain data that one process can tell another."""

from __future__ import annotations

import json
import os
import re
import sys
import sysconfig
from dataclasses import asdict, dataclass
from types import FrameType
from typing import Literal

from lanewise.ptx.names import demangled

What = Literal[
    "launched", "repeated", "checked", "compared", "saved", "finding", "difference", "incomplete", "inferred"
]
Places = tuple[tuple[str | None, int], ...]  # the file and line of each instruction; of the PTX without a file

_LIBRARIES = ("lanewise", "triton", "torch", "numba", "numba_cuda", "cuda", "tvm", "tvm_ffi")


@dataclass(frozen=True)
class LaunchEvent:
    what: What
    kind: str = ""  # of a finding
    message: str = ""
    kernel: str = ""
    constants: str = ""  # that it was compiled with
    places: Places = ()
    alike: tuple[Places, ...] = ()  # those of the other pairs of lines that the finding stands for
    host: tuple[str, int] | None = None  # where the launch was made
    test: str | None = None
    number: int = 0  # of the launch in its process, from 1; an autotuner's trial has none
    saved: str | None = None
    spans_launches: bool = False  # its places alone do not say what it is about

    def __str__(self) -> str:
        if not self.kernel:
            return "\n".join([f"{self.kind or self.what}: {self.message}", *self._whence("called")])
        launch = f"launch {self.number}," if self.number else "an autotuner's trial"
        kernel = ", with ".join(filter(None, (demangled(self.kernel), self.constants)))
        lines = [f"{self.kind or self.what}: {self.message}", f"  in {launch} of {kernel}"]
        lines += self._whence("launched")
        return "\n".join([*lines, f"  saved as {self.saved}"] if self.saved else lines)

    def _whence(self, verb: str) -> list[str]:
        lines = ["  {} at {}:{}".format(verb, *self.host)] if self.host else []
        return [*lines, f"  by the test {self.test}"] if self.test else lines

    def to_line(self) -> bytes:
        return (json.dumps(asdict(self) if self.message else {"what": self.what}) + "\n").encode()

    @staticmethod
    def from_line(line: bytes) -> LaunchEvent:
        fields = json.loads(line)
        fields["places"] = tuple(map(tuple, fields.get("places", ())))
        fields["alike"] = tuple(tuple(map(tuple, places)) for places in fields.get("alike", ()))
        return LaunchEvent(**fields | {"host": fields.get("host") and tuple(fields["host"])})


def current_test() -> str | None:
    return re.sub(r" \(\w+\)$", "", os.environ.get("PYTEST_CURRENT_TEST", "")) or None


def host_line() -> tuple[str, int] | None:
    """The innermost call that is not in one of those libraries, code that they generate, or the standard library."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module, file = frame.f_globals.get("__name__"), frame.f_code.co_filename
        is_standard = file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in file
        if module and module.partition(".")[0] not in _LIBRARIES and not is_standard:
            return file, frame.f_lineno
        frame = frame.f_back
    return None
