"""Reads `.file` and `.loc`."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property

from lanewise.ptx.ir import Location
from lanewise.ptx.limits import MAX_NESTING

from .constants import count
from .scanner import STRING, Scanner, unquote

_FILE = re.compile(rf"\.file\s+([0-9]{{1,9}})\s+({STRING})(?:[ \t]*({STRING}))?")
_PLAIN = re.compile(r"\.loc[ \t]+([0-9]{1,9})[ \t]+([0-9]{1,9})[ \t]+([0-9]{1,9})[ \t]*(?=\n)")
_CALLER = re.compile(r"@\[ ([^\[\]]{1,255}?):([0-9]{1,9})(?::([0-9]{1,9}))? ")
_LONGEST_COMMENT = 2000


def frames(location: Location | None) -> list[Location]:
    """A location and the calls that it was inlined at, innermost first."""
    chain = []
    while location:
        chain.append(location)
        location = location.inlined_at
    return chain


def base_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


class LocationReader:
    def __init__(self, scanner: Scanner, original: str) -> None:
        self.scanner = scanner
        # Compilers write `.file` after its uses.
        self._files = {
            int(number): "/".join(unquote(part) for part in parts if part)
            for number, *parts in _FILE.findall(scanner.text)
        }
        self._by_base_name = {base_name(path): path for path in reversed(self._files.values())}
        self._lines = original.split("\n") if ".loc" in scanner.text else []
        self._current: Location | None = None
        self._latest: dict[tuple[int, ...], Location] = {}

    def skip_file(self) -> None:
        scanner = self.scanner
        match = _FILE.match(scanner.text, scanner.start)
        if not match:
            raise scanner.error(".file takes a number and a quoted name")
        scanner.seek(match.end())
        while scanner.accept(","):
            count(scanner)

    def read(self) -> Location | None:
        """None for line 0, which stands for no place."""
        # In inline assembly, LLVM adds one to the source line for each line of it, and leaves out the callers.
        is_counted = self.scanner.line in self._inline_assembly
        location = self._read()
        if not (is_counted and self._current):
            self._current = location
        return self._current

    @cached_property
    def _inline_assembly(self) -> set[int]:
        found, is_inside = set(), False
        for number, line in enumerate(self._lines, 1):
            if line.endswith(" inline asm"):
                is_inside = line.endswith("// begin inline asm")
            elif is_inside:
                found.add(number)
        return found

    def _read(self) -> Location | None:
        scanner = self.scanner
        caller = self._caller_in_comment()
        if plain := _PLAIN.match(scanner.text, scanner.start):
            place: tuple[int, ...] = int(plain[1]), int(plain[2]), int(plain[3])
            scanner.seek(plain.end())
        else:
            scanner.expect(".loc")
            place = self._place()
            if scanner.accept(","):
                caller = self._inlined_at()
        if not place[1]:
            return caller
        self._latest[place] = self._location(place, caller)
        return self._latest[place]

    def _place(self) -> tuple[int, ...]:
        return tuple(count(self.scanner) for _ in range(3))

    def _location(self, place: tuple[int, ...], caller: Location | None) -> Location:
        if caller and len(chain := frames(caller)) >= MAX_NESTING:
            caller = replace(caller, inlined_at=chain[-1])
        return Location(self._files.get(place[0], f"file {place[0]}"), place[1], place[2], caller)

    def _inlined_at(self) -> Location | None:
        scanner = self.scanner
        scanner.expect("function_name")
        if not scanner.accept(".debug_str"):
            scanner.name("a label")
        if scanner.accept("+"):
            count(scanner)
        scanner.expect(",")
        scanner.expect("inlined_at")
        place = self._place()
        # The caller's own callers are those of the last `.loc` at its place.
        return self._latest.get(place) or (self._location(place, None) if place[1] else None)

    def _caller_in_comment(self) -> Location | None:
        """Triton names callers only in a comment: `// standard.py:291:36 @[ kernel.py:20:30 ]`."""
        caller = None
        text = self._lines[self.scanner.line - 1][:_LONGEST_COMMENT]
        for name, line, column in reversed(_CALLER.findall(text)[: MAX_NESTING - 1]):
            if int(line):
                caller = Location(self._by_base_name.get(name, name), int(line), int(column or 0), caller)
        return caller
