"""A kernel: one entry of a PTX module."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import cast

from lanewise.specs.architectures import runs_on, target_number
from lanewise.specs.errors import InputError, InputTypeError, UnsupportedError
from lanewise.specs.host import in_default_mode

from .calls import in_reach
from .ir import Function, Instruction, Label, Location, Module, Variable
from .limits import MAX_PARAMETER_BYTES, MAX_PTX_BYTES
from .text.dumps import modules_in
from .text.locations import base_name, frames
from .text.parser import normalised, parse
from .text.printer import print_instruction, print_module
from .text.scanner import NAME

_LIBRARY = re.compile(
    r"[/\\]((site|dist)-packages|cuda[^/\\]*[/\\].*include|cccl|cub|cute|cutlass|thrust|triton[/\\]language)[/\\]"
)
_ENTRY = re.compile(rf"^[ \t]*(?:\.(?:visible|weak)\s+)?\.entry\s+({NAME})", re.M | re.A)
_TARGET = re.compile(r"^[ \t]*\.target\s+(sm_[0-9]{2,3}[af]?)\b", re.M)
_SOURCE_PLACES = re.compile(r"^[ \t]*\.(loc|file)\b.*\n", re.M)
_LONGEST_QUOTE = 120


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    module: Module
    function: Function
    ptx: str  # the text that `Instruction.line` counts in
    source: str | None = None  # the text of the file that the entry was compiled from
    _file_lines: dict[str, list[str]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if opaque := next((parameter for parameter in self.parameters if parameter.opaque), None):
            raise UnsupportedError(
                f"the parameter {opaque.name} of {self.name} is a .{opaque.opaque}, which is not modelled"
            )
        if self.parameter_bytes > MAX_PARAMETER_BYTES:
            raise InputError(
                f"the parameters of {self.name} take {self.parameter_bytes} bytes; the limit is {MAX_PARAMETER_BYTES}"
            )

    @classmethod
    def from_text(cls, ptx: str, entry: str | None = None, source: str | None = None) -> Kernel:
        module = parse(ptx)
        return cls(module, find_entry(module, entry), normalised(ptx), source)

    @classmethod
    def from_module(cls, module: Module, entry: str | None = None, source: str | None = None) -> Kernel:
        """Prints the module and parses the text, so that line numbers are real."""
        return cls.from_text(print_module(module), entry, source)

    def __repr__(self) -> str:
        return f"<Kernel {_shortened(self.name)} for {self.module.target}>"

    def __reduce__(self) -> tuple[object, tuple[str, str, str | None]]:
        return Kernel.from_text, (self.ptx, self.name, self.source)

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def parameters(self) -> tuple[Variable, ...]:
        return cast(tuple[Variable, ...], self.function.parameters)

    @cached_property
    def parameter_offsets(self) -> tuple[int, ...]:
        """Where each parameter lies in the packed parameters. A card pads them in its own way: see `AddressMap`."""
        offsets, end = [], 0
        for parameter in self.parameters:
            offsets.append(end + -end % parameter.alignment)
            end = offsets[-1] + parameter.size
        return tuple(offsets)

    @property
    def parameter_bytes(self) -> int:
        return self.parameter_offsets[-1] + self.parameters[-1].size if self.parameters else 0

    def directive(self, name: str) -> tuple[int, ...] | None:
        """The numbers of a directive of the entry, such as "reqntid"."""
        return dict(self.function.directives).get(name)

    def describe(self, instruction: Instruction) -> str:
        """How messages name a place: "k.py:12 `x = y` (PTX line 80: add.f32 %f3, %f1, %f2)"."""
        ptx = f"PTX line {instruction.line}: {_shortened(print_instruction(instruction)[:-1])}"
        quoted = list(map(self._quoted, self._user_frames(instruction)))
        return ", called from ".join([f"{quoted[0]} ({ptx})", *quoted[1:]]) if quoted else ptx

    def _quoted(self, place: Location) -> str:
        text = "".join(self._lines(place.file)[place.line - 1 : place.line]).strip()
        return f"{_shortened(base_name(place.file))}:{place.line}" + (f" `{_shortened(text)}`" if text else "")

    def user_location(self, instruction: Instruction) -> Location | None:
        """The innermost place in the user's own code, past any library code that was inlined there."""
        return next(iter(self._user_frames(instruction)), None)

    def _user_frames(self, instruction: Instruction) -> list[Location]:
        """That place, and the user's lines that it was inlined at, innermost first."""
        chain = frames(instruction.location)
        own = (f for f in chain if f.file == self.main_file or (not _LIBRARY.search(f.file) and self._lines(f.file)))
        return list({(frame.file, frame.line): frame for frame in own}.values()) or chain[-1:]

    @cached_property
    def decorator(self) -> str:
        """The line above the entry's `def` that says how to compile it, if its source is Python."""
        lines = self._lines(self.main_file) if self.main_file else []
        start = next((frames(i.location)[-1].line for i in self.function.instructions if i.location), 0)
        return next((line for line in reversed(lines[:start]) if re.match(r"\s*@.*jit", line)), "")

    @cached_property
    def main_file(self) -> str | None:
        for statement in self.function.body or ():
            if isinstance(statement, Instruction) and statement.location:
                return frames(statement.location)[-1].file
        return None

    def _lines(self, file: str) -> list[str]:
        if file not in self._file_lines:
            text = self.source if file == self.main_file else None
            if text is None:
                try:
                    # Devices and the files of /proc have no size, and reading one may never end.
                    text = read_text(Path(file)) if Path(file).stat().st_size else ""
                except (ValueError, OSError):
                    text = ""
            self._file_lines[file] = normalised(text).split("\n") if text else []
        return self._file_lines[file]


@in_default_mode
def load_ptx(path_or_text: str | bytes | os.PathLike[str], entry: str | None = None, *, arch: str = "sm_90") -> Kernel:
    """The kernel in a PTX file or text. `entry` may be left out if there is only one.

    Where cuobjdump's output has the kernel for several targets, it is the one that the driver gives the card `arch`.
    """
    return Kernel.from_text(read_ptx(path_or_text, arch, entry), entry)


def read_ptx(path_or_text: str | bytes | os.PathLike[str], arch: str, entry: str | None = None) -> str:
    """The text of one module. Of those in cuobjdump's output, it is the best for `arch` that has the entry."""
    target_number(arch)
    texts = modules_in(normalised(_text(path_or_text)))
    if len(texts) == 1:
        return texts[0]
    modules = {module: _ENTRY.findall(module) for module in texts}
    entries = dict.fromkeys(name for names in modules.values() for name in names)
    fitting = [module for module, names in modules.items() if entries.keys() <= set(names)]
    if entry is not None or not fitting:
        entry = _entry_name(entries, entry)
        fitting = [module for module, names in modules.items() if entry in names]

    def fitness(module: str) -> tuple[bool, int, str]:
        found = _TARGET.search(module)
        return (runs_on(found[1], arch), target_number(found[1]), found[1]) if found else (False, 0, "")

    best = max(map(fitness, fitting))
    first, *others = (module for module in fitting if fitness(module) == best)
    if not others:
        return first
    names = list(entries) if entry is None else [entry]
    code = _code_of(first, names)
    for other in others:
        if _code_of(other, names) != code:
            lines = " and ".join(str(len(module) - len(module.lstrip("\n")) + 1) for module in (first, other))
            raise InputError(
                f"the modules at lines {lines} have different code for {_some(names)}, as static kernels of two files "
                "may; keep only the one that is meant"
            )
    return first


def _code_of(text: str, entries: list[str]) -> str:
    """All that these entries reach. Symbols are numbered, since a compiler names them by their place in the module."""
    module = parse(text)
    functions, used = [], set()
    for entry in (find_entry(module, name) for name in entries):
        callees, names = in_reach(module, entry, entry.instructions)
        functions += [entry, *callees]
        used |= names
    variables = tuple(variable for variable in module.variables if ("", variable.name) in used)
    symbols = {name for _, name in used} | {s.name for f in functions for s in f.body or () if isinstance(s, Label)}
    printed = _SOURCE_PLACES.sub("", print_module(replace(module, variables=variables, functions=tuple(functions))))
    numbers: dict[str, str] = {}
    return re.sub(
        NAME, lambda name: numbers.setdefault(name[0], f"#{len(numbers)}") if name[0] in symbols else name[0], printed
    )


def _text(path_or_text: str | bytes | os.PathLike[str]) -> str:
    if isinstance(path_or_text, bytes):
        return decode(path_or_text)
    if not isinstance(path_or_text, str | os.PathLike):
        raise InputTypeError(f"load_ptx takes a path or PTX text, not {type(path_or_text).__name__}")
    if isinstance(path_or_text, str) and re.search(r"[\r\n]|\.version\s|^\s*$", path_or_text):
        return path_or_text
    return read_text(Path(path_or_text))


def decode(data: bytes) -> str:
    """PTX itself is ASCII, so a stray byte can only spoil a comment. PowerShell's `>` writes UTF-16."""
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", errors="replace")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PTX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > MAX_PTX_BYTES:
        raise InputError(f"{path} is longer than the limit of {MAX_PTX_BYTES >> 20} MiB")
    return decode(data)


def _shortened(text: str) -> str:
    text = text if len(text) <= _LONGEST_QUOTE else text[: _LONGEST_QUOTE - 3] + "..."
    return "".join(character if character.isprintable() else " " for character in text)


def find_entry(module: Module, name: str | None) -> Function:
    entries = {f.name: f for f in module.functions if f.is_entry and f.body is not None}
    return entries[_entry_name(entries, name)]


def _entry_name(entries: Collection[str], name: str | None) -> str:
    if not entries:
        raise InputError("the PTX defines no .entry")
    if name is None:
        if len(entries) > 1:
            raise InputError(f"the PTX has {len(entries)} entries; choose one of {_some(list(entries))}")
        return next(iter(entries))
    if not isinstance(name, str):
        raise InputTypeError(f"an entry's name is a string, not {type(name).__name__}")
    if name in entries:
        return name
    mangled = [entry for entry in entries if re.match(rf"_ZL?{len(name)}{re.escape(name)}", entry)]
    if len(mangled) == 1:
        return mangled[0]
    nearest = mangled or difflib.get_close_matches(name[:200], entries, n=8, cutoff=0)
    raise InputError(f"the PTX has no one entry named {_shortened(name)!r}; it has {_some(nearest)}")


def _some(names: list[str]) -> str:
    return ", ".join(map(_shortened, names[:8])) + (", ..." if len(names) > 8 else "")
