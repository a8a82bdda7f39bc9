"""What each name means where it is used, and the flat spelling that it gets in the IR."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from lanewise.ptx.ir import Register, Special, Symbol, Variable, Vector
from lanewise.ptx.limits import MAX_REGISTERS
from lanewise.specs.types import ElementType

from .scanner import Scanner

_XYZ = "tid ntid ctaid nctaid clusterid nclusterid cluster_ctaid cluster_nctaid"
_VECTOR_SPECIALS = {f"%{name}" for name in _XYZ.split()}
_SPECIAL = re.compile(
    r"""%( laneid | n?warpid | n?smid | gridid | is_explicit_cluster | cluster_n?ctarank | lanemask_(eq|le|lt|ge|gt)
         | clock(_hi|64)? | pm[0-7](_64)? | envreg([12]?[0-9]|3[01]) | globaltimer(_lo|_hi)? | current_graph_exec
         | (total|aggr|dynamic)_smem_size | reserved_smem_offset_(begin|end|cap|[01]) )""",
    re.X,
)
_PADDING = re.compile(r"(?<![0-9])0+(?=[0-9]+$)")  # ptxas reads the number, so %r01 is %r1

Meaning = Register | Special | Vector | Variable | Symbol  # a Symbol is a function


@dataclass(frozen=True)
class RegisterType:
    element: ElementType
    width: int = 1  # 4 for .v4


class Names:
    """The spellings given out in one function."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self.renamed = 0
        self.registers = 0


class Scope:
    """The module, a function's body, or a block in one."""

    def __init__(self, parent: Scope | None = None) -> None:
        self.parent = parent
        self.names: Names = parent.names if parent and parent.parent else Names()
        self.meanings: dict[str, Meaning] = {}
        self.labels: dict[str, str] = {}
        self._ranges: dict[str, tuple[int, RegisterType]] = {}  # `%r<9>`, whose registers are made when first used

    def find(self, name: str, scanner: Scanner) -> Meaning | None:
        scope: Scope | None = self
        while scope:
            if found := scope.meanings.get(name):
                return found
            if kind := scope._in_range(name):
                numbered = _PADDING.sub("", name)
                return scope.meanings.get(numbered) or scope._add_register(numbered, kind, scanner)
            scope = scope.parent
        if name in _VECTOR_SPECIALS:
            return Vector(tuple(Special(f"{name}.{axis}") for axis in "xyzw"))
        return Special(name) if _SPECIAL.fullmatch(name) else None

    def find_label(self, name: str) -> str | None:
        return self.labels.get(name) or (self.parent.find_label(name) if self.parent else None)

    def declare_register(self, name: str, kind: RegisterType, scanner: Scanner) -> Register | Vector:
        self._require_new(name, scanner)
        return self._add_register(name, kind, scanner)

    def temporary(self, element: ElementType, scanner: Scanner) -> Register:
        """A register that the text does not declare."""
        register = self._add_register(f"%t${self.names.registers}", RegisterType(element), scanner)
        assert isinstance(register, Register)
        return register

    def declare_range(self, prefix: str, count: int, kind: RegisterType, scanner: Scanner) -> None:
        if prefix in self._ranges:
            raise scanner.error(f"{prefix}<> is declared twice")
        self._ranges[prefix] = count, kind

    def declare_variable(self, variable: Variable, scanner: Scanner) -> Variable:
        self._require_new(variable.name, scanner)
        flat = self.meanings[variable.name] = replace(variable, name=self._spell(variable.name))
        return flat

    def declare_label(self, name: str, scanner: Scanner) -> str:
        self._require_new(name, scanner)
        self.labels[name] = self._spell(name)
        return self.labels[name]

    def _add_register(self, name: str, kind: RegisterType, scanner: Scanner) -> Register | Vector:
        self.names.registers += kind.width
        if self.names.registers > MAX_REGISTERS:
            raise scanner.error(f"the function has more than {MAX_REGISTERS} registers")
        made: Register | Vector
        if kind.width == 1:
            made = Register(self._spell(name), kind.element)
        else:
            made = Vector(tuple(Register(self._spell(f"{name}${i}"), kind.element) for i in range(kind.width)))
        self.meanings[name] = made
        return made

    def _in_range(self, name: str) -> RegisterType | None:
        if not self._ranges:
            return None
        prefix = name.rstrip("0123456789")
        digits = name[len(prefix) :]
        count, kind = self._ranges.get(prefix, (0, None))
        return kind if 0 < len(digits) < 12 and int(digits) < count else None

    def _declares(self, name: str) -> bool:
        return name in self.meanings or name in self.labels or self._in_range(name) is not None

    def _require_new(self, name: str, scanner: Scanner) -> None:
        if self._declares(name):
            raise scanner.error(f"{name} is declared twice")

    def _is_visible(self, name: str) -> bool:
        return self._declares(name) or (self.parent is not None and self.parent._is_visible(name))

    def _spell(self, name: str) -> str:
        """`name`, or `name$1` if that would mean two things in the function."""
        spelling = name
        while spelling in self.names.taken or (self.parent and self.parent._is_visible(spelling)):
            self.names.renamed += 1
            spelling = f"{name}${self.names.renamed}"
        self.names.taken.add(spelling)
        return spelling
