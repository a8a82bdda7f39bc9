"""What both levels share: a decorated function, its arguments, and its compilation."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from lanewise.ptx import ir
from lanewise.ptx.kernel import Kernel
from lanewise.ptx.launches.arrays import address, root_address
from lanewise.ptx.launches.launch import Launch
from lanewise.ptx.limits import MAX_BLOCK, MAX_CLUSTER_CTAS
from lanewise.specs.architectures import MAX_CTA_THREADS, Architecture, architecture
from lanewise.specs.errors import InputError, InputTypeError, LanewiseError
from lanewise.specs.types import TYPES

from .codegen.builder import Builder, current
from .codegen.finish import assemble, identifier
from .front.interpreter import Interpreter
from .front.source import source_of
from .storage import VECTOR_BYTES, load
from .values.dtypes import DType, bool_, is_integer, is_number, u64
from .values.facts import Facts
from .values.scalar import Scalar

if TYPE_CHECKING:
    from .codegen.builder import Record
    from .dispatch import Attempt
    from .tensor_maps import MapParameter

LAUNCH_OPTIONS = ("arch", "grid")


class const:
    """The annotation of a parameter whose value is fixed when the kernel compiles. It can be any Python value."""

    def __class_getitem__(cls, item: Any) -> type:
        return cls


@dataclass(frozen=True)
class CompiledKernel:
    """A compiled kernel, and what the compiler decided on the way."""

    kernel: Kernel
    block: tuple[int, int, int]
    shared_bytes: int  # dynamic shared memory, which a launch has to ask for
    records: tuple[tuple[ir.Location | None, Record], ...]
    tensor_maps: tuple[MapParameter, ...] = ()  # parameters after the kernel's own

    @property
    def copies(self) -> list[tuple[ir.Location | None, Attempt]]:
        """Each dispatched copy: its place, and its variant, instructions and proof."""
        from .dispatch import Attempt

        return [(place, record) for place, record in self.records if isinstance(record, Attempt)]

    def explain(self) -> str:
        """Line by line, the layout that each tile got and the instructions that each copy became."""
        lines: dict[str, list[str]] = {}
        for place, record in sorted(self.records, key=lambda pair: pair[0].line if pair[0] else 0):
            where = self.kernel.describe(ir.Instruction("ret", location=place)).rpartition(" (PTX line")[0]
            entries = lines.setdefault(where, [])
            if (entry := f"    {str(record).splitlines()[0]}") not in entries:
                entries.append(entry)
        return "\n".join(line for where, entries in lines.items() for line in (where, *entries))


class Parameters:
    """The PTX parameters of the kernel being compiled."""

    def __init__(self, entry: str) -> None:
        self.taken = {entry}
        self.variables: list[ir.Variable] = []

    def _read(self, name: str, dtype: DType) -> Scalar:
        element = TYPES["u8"] if dtype is bool_ else dtype.element
        if dtype.is_float and dtype.element.name not in ("f32", "f64"):
            element = TYPES[f"b{dtype.bits}"]
        variable = ir.Variable(identifier(name, self.taken), "param", element)
        self.variables.append(variable)
        with current().at(current().prologue):
            (value,) = load("param", ir.Symbol(variable.name), dtype)
        if dtype.is_integer:
            current().arguments[value.terms[0][0].register] = len(self.variables) - 1, False
        current().names[value.terms[0][0].register.name] = value.name = name
        return value

    def scalar(self, name: str, dtype: DType, facts: Facts | None = None) -> Scalar:
        value = self._read(name, dtype)
        if facts:
            value = Scalar.of(value.register, dtype, facts)
            value.name = name
        return value

    def pointer(self, name: str, alignment: int) -> Scalar:
        builder, generic = current(), self._read(name, u64)
        with builder.at(builder.prologue):
            register = builder.pure("cvta.to.global.u64", u64.holder, generic.register)
        builder.names[register.name], builder.arguments[register] = name, (len(self.variables) - 1, True)
        return Scalar.of(register, u64, Facts.of(0, 1 << 62, alignment))


def alignment_of(array: np.ndarray, name: str) -> int:
    """Of its first element on a GPU, which would align the array that it is a view of."""
    alignment = math.gcd(address(array) - root_address(array), VECTOR_BYTES) if array.size else VECTOR_BYTES
    if alignment % array.itemsize:
        raise InputError(f"{name} does not start at a multiple of its element's size; pass a copy")
    return alignment


def scalar_argument(value: Any, dtype: DType, name: str) -> Any:
    """A number for a parameter of this type, as the launch carries it."""
    whole = is_integer(value) or isinstance(value, bool | np.bool_)
    if not is_number(value) or not (whole or dtype.is_float):
        raise InputTypeError(f"{name} is {dtype}, and cannot take {value!r}")
    if not dtype.is_float and not dtype.limits[0] <= int(value) <= dtype.limits[1]:
        raise InputError(f"{name} is {dtype}, and {value} does not fit in it")
    with np.errstate(over="ignore"):
        converted = np.array(value).astype(dtype.dtype)
    plain = dtype.is_integer or dtype.element.name in ("f32", "f64")
    return (converted if plain else converted.view(f"u{dtype.size}"))[()]


def block_shape(threads: Any) -> tuple[int, int, int]:
    extents = tuple(threads) if isinstance(threads, tuple | list) else (threads,)
    if not 1 <= len(extents) <= 3 or not all(is_integer(extent) for extent in extents):
        raise InputTypeError(f"threads is an integer, or up to three of them, not {threads!r}")
    x, y, z = (*map(int, extents), 1, 1)[:3]
    if min(x, y, z) < 1 or x * y * z > MAX_CTA_THREADS or z > MAX_BLOCK[2]:
        raise InputError(f"a CTA has 1 to {MAX_CTA_THREADS} threads, at most {MAX_BLOCK[2]} along z; not {threads!r}")
    return x, y, z


def cluster_shape(ctas: Any) -> tuple[int, int, int]:
    extents = tuple(ctas) if isinstance(ctas, tuple | list) else (ctas,)
    if not 1 <= len(extents) <= 3 or not all(is_integer(extent) and extent > 0 for extent in extents):
        raise InputTypeError(f"cluster is a positive integer, or up to three of them, not {ctas!r}")
    x, y, z = (*map(int, extents), 1, 1)[:3]
    if x * y * z > MAX_CLUSTER_CTAS:
        raise InputError(f"a cluster has at most {MAX_CLUSTER_CTAS} CTAs, not {ctas!r}")
    return x, y, z


class Decorated:
    """A Python function that has been marked as a kernel."""

    def __init__(self, function: Callable[..., None]) -> None:
        if not isinstance(function, FunctionType):
            raise InputTypeError(f"a kernel is a plain Python function, not {function!r}; give options by keyword")
        functools.update_wrapper(self, function)
        self.function = function
        self.name = identifier(function.__name__, set())
        self.signature = inspect.signature(function, follow_wrapped=False)
        self.annotations = _annotations(function)
        self.source = source_of(function)  # now, before the file can change
        for name, parameter in self.signature.parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or name in LAUNCH_OPTIONS:
                self.refuse(f"a kernel cannot have the parameter {parameter}; give each a name, but not arch or grid")

    def __repr__(self) -> str:
        return f"<kernel {self.function.__name__}>"

    def __call__(self, *args: Any, **keywords: Any) -> NoReturn:
        name = self.function.__name__
        raise InputTypeError(
            f"{name} is a kernel: run it with lw.simulate({name}.launch(grid, ...)). "
            "A helper that kernels call needs no decorator"
        )

    def __getitem__(self, grid: Any) -> NoReturn:
        self()

    def refuse(self, message: str) -> NoReturn:
        code = self.function.__code__
        raise InputTypeError(f"{message}\n  in {code.co_name}, at {code.co_filename}:{code.co_firstlineno}")

    def bind(self, args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        try:
            bound = self.signature.bind(*args, **keywords)
        except TypeError as error:
            names = ", ".join(self.signature.parameters)
            raise InputTypeError(f"{self.function.__name__} takes the grid and then ({names}): {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def translate(
        self,
        arch: str | Architecture,
        block: tuple[int, int, int],
        declare: Callable[[Parameters], dict[str, Any]],
        cluster: tuple[int, int, int] = (1, 1, 1),
    ) -> CompiledKernel:
        """Compile the function. `declare` gives its arguments, as the kernel sees them."""
        builder, parameters = Builder(architecture(arch), block, cluster), Parameters(self.name)
        with builder.activated():
            interpreter = Interpreter(builder)
            builder.location = ir.Location(self.source.file, self.source.tree.lineno)
            interpreter.run_kernel(interpreter.function(self.function), declare(parameters))
            try:
                builder.location = ir.Location(self.source.file, self.source.tree.lineno)
                module, shared_bytes, maps = assemble(builder, self.name, parameters.variables)
            except LanewiseError as error:
                raise interpreter.located(error) from error
        records = tuple((place, record) for home, place, record in builder.records if home.placed)
        return CompiledKernel(Kernel.from_module(module, source=self.source.text), block, shared_bytes, records, maps)

    def make_launch(self, program: CompiledKernel, grid: Any, arguments: Sequence[Any]) -> Launch:
        """Every launch of either level is made here, which is where `prove_file` listens."""
        maps = [wanted.made_for(arguments) for wanted in program.tensor_maps]
        return Launch(program.kernel, grid, program.block, [*arguments, *maps], program.shared_bytes)


def _annotations(function: FunctionType) -> dict[str, Any]:
    """With those that `from __future__ import annotations` left as text evaluated where the function was defined."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("lanewise."):
        frame = frame.f_back
    found = dict(function.__annotations__)
    for name, annotation in found.items():
        if isinstance(annotation, str):
            try:
                found[name] = eval(annotation, function.__globals__, dict(frame.f_locals))
            except Exception as error:
                raise InputTypeError(f"the annotation {name}: {annotation} cannot be evaluated: {error}") from error
    return found
