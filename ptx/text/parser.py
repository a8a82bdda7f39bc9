"""PTX text to IR."""

from __future__ import annotations

import re
from dataclasses import replace

from lanewise.ptx.ir import Function, Module, Statement, Symbol, Variable
from lanewise.ptx.limits import MAX_PTX_BYTES
from lanewise.specs.errors import InputError, InputTypeError
from lanewise.specs.host import in_default_mode

from .body import BodyReader, read_pragma
from .constants import count
from .declarations import LINKAGES, SPACES, DeclarationReader
from .locations import LocationReader
from .scanner import Scanner, without_comments
from .scopes import Scope

# The most numbers that each takes.
_FUNCTION_DIRECTIVES = {
    ".maxntid": 3,
    ".reqntid": 3,
    ".reqnctapercluster": 3,
    ".minnctapersm": 1,
    ".maxnctapersm": 1,
    ".maxnreg": 1,
    ".maxclusterrank": 1,
    ".abi_preserve": 1,
    ".abi_preserve_control": 1,
    ".explicitcluster": 0,
    ".blocksareclusters": 0,
    ".noreturn": 0,
}
_TARGET_OPTIONS = ("debug", "texmode_unified", "texmode_independent", "map_f64_to_f32")  # ptxas ignores the last


def normalised(text: str) -> str:
    """Without a byte order mark or the NUL that ends NVRTC's output, and with plain line ends."""
    return text.removeprefix("\ufeff").rstrip("\0").replace("\r\n", "\n").replace("\r", "\n")


@in_default_mode
def parse(text: str) -> Module:
    if not isinstance(text, str):
        raise InputTypeError(f"PTX is text, not {type(text).__name__}")
    if len(text) > MAX_PTX_BYTES:
        raise InputError(f"the PTX is longer than the limit of {MAX_PTX_BYTES >> 20} MiB")
    return _ModuleReader(normalised(text)).read()


class _ModuleReader:
    def __init__(self, text: str) -> None:
        self.scanner = Scanner(without_comments(text))
        self.declarations = DeclarationReader(self.scanner)
        self.locations = LocationReader(self.scanner, text)
        self.scope = Scope()
        self.variables: dict[str, Variable] = {}
        self.functions: dict[str, Function] = {}
        self.aliases: list[tuple[str, str]] = []

    def read(self) -> Module:
        version, target = self._version(), self._target()
        while self.scanner.token:
            self._statement()
        for alias, original in self.aliases:
            linkage = self.functions[alias].linkage
            self.functions[alias] = replace(self.functions[original], name=alias, linkage=linkage)
        functions = sorted(self.functions.values(), key=lambda function: function.body is not None)
        return Module(version, target, tuple(self.variables.values()), tuple(functions))

    def _version(self) -> tuple[int, int]:
        scanner = self.scanner
        if not scanner.accept(".version"):
            raise scanner.expected("'.version', with which PTX starts")
        match = re.fullmatch(r"([0-9]{1,2})\.([0-9]{1,2})", scanner.token)
        if not match:
            raise scanner.expected("a version such as 8.0")
        scanner.take()
        return int(match[1]), int(match[2])

    def _target(self) -> str:
        scanner = self.scanner
        scanner.expect(".target")
        if not re.fullmatch(r"(sm|compute)_[0-9]{2,3}[af]?", scanner.token):
            raise scanner.expected("a target such as sm_90")
        target = scanner.take().replace("compute", "sm")
        while scanner.accept(","):
            if scanner.token not in _TARGET_OPTIONS:
                raise scanner.expected(f"one of {', '.join(_TARGET_OPTIONS)}")
            scanner.take()
        if scanner.accept(".address_size"):
            if scanner.token == "32":
                raise scanner.unsupported("32-bit addressing is")
            scanner.expect("64")
        return target

    def _statement(self) -> None:
        scanner = self.scanner
        if scanner.token == ".file":
            self.locations.skip_file()
        elif scanner.token == ".loc":
            self.locations.read()
        elif scanner.token == ".pragma":
            read_pragma(scanner)
        elif scanner.token == ".section":
            self._skip_section()
        elif scanner.accept(".alias"):
            alias = self._function_name()
            scanner.expect(",")
            self.aliases.append((alias, self._function_name()))
            scanner.expect(";")
        else:
            linkage = scanner.take()[1:] if scanner.token in LINKAGES else ""
            if scanner.token in (".entry", ".func"):
                self._function(linkage)
            elif scanner.token in (*SPACES, ".tex"):
                position = scanner.start
                for variable in self.declarations.variables(self.scope, linkage):
                    self.variables[variable.name] = replace(variable, position=position)
            else:
                raise scanner.expected("a function, a variable or a directive")

    def _skip_section(self) -> None:
        """Debug sections hold nothing that runs."""
        scanner = self.scanner
        scanner.take()
        scanner.take()
        if scanner.token != "{":
            raise scanner.expected("'{'")
        end = scanner.text.find("}", scanner.start)
        if end < 0:
            raise scanner.error("this '{' is never closed")
        scanner.seek(end + 1)

    def _function_name(self) -> str:
        if self.scanner.token not in self.functions:
            raise self.scanner.expected("a declared function")
        return self.scanner.take()

    def _function(self, linkage: str) -> None:
        scanner, scope = self.scanner, Scope(self.scope)
        is_entry = scanner.take() == ".entry"
        if scanner.token == ".attribute":
            self.declarations.attribute()
        results = () if is_entry else self.declarations.parameters(scope)
        name = scanner.name("a function's name")
        if name in self.variables:
            raise scanner.error(f"{name} is declared twice")
        self.scope.meanings[name] = Symbol(name)
        parameters = self.declarations.parameters(scope)
        if is_entry and not all(isinstance(parameter, Variable) for parameter in parameters):
            raise scanner.error(f"the parameters of the entry {name} must be in .param space")
        directives, pragmas = self._directives()
        function = Function(name, is_entry, parameters, results, directives=directives, linkage=linkage)
        if scanner.token != "{":
            # Only the next statement ends some of the declarations that nvcc writes.
            if not scanner.accept(";") and not scanner.token.startswith("."):
                raise scanner.expected("'{' or ';'")
            self.functions.setdefault(name, function)
            return
        earlier = self.functions.get(name)  # it keeps its place, which decides where its shared variables lie
        if earlier and earlier.body is not None:
            raise scanner.error(f"{name} is defined twice")
        reader = BodyReader(scanner, self.declarations, self.locations)
        body = (*pragmas, *reader.read(scope))
        self.functions[name] = replace(function, variables=tuple(reader.variables), body=body)

    def _directives(self) -> tuple[tuple[tuple[str, tuple[int, ...]], ...], list[Statement]]:
        scanner = self.scanner
        directives, pragmas = [], list[Statement]()
        while True:
            if scanner.token == ".pragma":
                pragmas.append(read_pragma(scanner))
            elif scanner.token in _FUNCTION_DIRECTIVES:
                directive = scanner.take()
                most = _FUNCTION_DIRECTIVES[directive]
                numbers = scanner.separated(lambda: count(scanner)) if most else ()
                if len(numbers) > most:
                    raise scanner.error(f"{directive} takes at most {most} numbers")
                directives.append((directive[1:], numbers))
            elif scanner.accept(".language"):  # says what the PTX was compiled from, by number or by name
                scanner.separated(lambda: scanner.string() if scanner.token.startswith('"') else count(scanner))
            else:
                return tuple(directives), pragmas
