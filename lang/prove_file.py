"""Proves the kernels of a Python file: every copy, and every access to shared memory."""

from __future__ import annotations

import ast
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from lanewise.ptx.ir import Instruction
from lanewise.ptx.launches.launch import Launch
from lanewise.specs.errors import InputError, LanewiseError
from lanewise.specs.layouts.expressions import names_in, parse_condition
from lanewise.verify.launches.prove import prove_launch, prove_world
from lanewise.verify.launches.symbolic_launch import SymbolicLaunch
from lanewise.verify.proof import Proof, conjunction
from lanewise.verify.terms.solver import check_timeout

from .dispatch import Attempt, DispatchError
from .dispatch.prove import proofs_of
from .program import CompiledKernel, Decorated, const, scalar_argument
from .thread.kernel import KernelFunction
from .values import dtypes
from .values.dtypes import DType

_ANY_GRID = ("ctas_x", "ctas_y", "ctas_z")


def prove_file(
    path: Path, arch: str, constants: Mapping[str, str], assume: Sequence[str], banks: bool, run: bool, timeout: float
) -> Proof:
    """Imports the file, or with `run` runs it as a script. The launches that this makes are proved too."""
    check_timeout(timeout)
    try:
        with _executed(path, "__main__" if run else "lanewise_verified_file") as (names, launches):
            kernels = list(dict.fromkeys(value for value in names.values() if isinstance(value, Decorated)))
            launches |= {value: None for value in names.values() if isinstance(value, Launch) and value not in launches}
            if not kernels and not launches:
                raise InputError(f"{path} defines no kernel at its top level, and makes no launch")
            _check_used(kernels, constants, assume)
            values = {name: _constant(text) for name, text in constants.items()}
            launched = {launch.kernel.name for launch in launches}
            proofs = [_kernel(kernel, arch, values, assume, banks, timeout) for kernel in kernels]
            # A kernel that cannot be compiled by itself is covered by a launch of it.
            parts = [proof for k, proof in zip(kernels, proofs, strict=True) if proof.parts or k.name not in launched]
            different = {_outline(launch): launch for launch in launches}.values()
            parts += [_launch(launch, launches[launch], arch, banks, timeout) for launch in different]
    except LanewiseError as error:
        parts = [_failed_copy(error)]
    return conjunction(f"the copies and addresses of the kernels of {path.name}", parts)


@contextmanager
def _executed(path: Path, name: str) -> Iterator[tuple[dict[str, Any], dict[Launch, CompiledKernel | None]]]:
    """The file's names, and each launch that it made with its program."""
    source, module = path.read_bytes(), ModuleType(name)
    file = module.__file__ = str(path.resolve())
    before = sys.modules.get(name), sys.argv, sys.path
    sys.modules[name], sys.argv, sys.path = module, [file], [str(Path(file).parent), *sys.path]
    try:
        with _recorded_launches() as launches:
            _execute(source, module, path)
        yield module.__dict__, launches
    finally:
        del sys.modules[name]
        sys.modules.update({name: before[0]} if before[0] else {})
        sys.argv, sys.path = before[1:]


def _execute(source: bytes, module: ModuleType, path: Path) -> None:
    file = str(module.__file__)
    try:
        exec(compile(source, file, "exec", dont_inherit=True), module.__dict__)
    except LanewiseError:
        raise
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
            where = f"{path}:{lines[-1]}" if lines else str(path)
            raise InputError(f"{where}: running it raised {type(error).__name__}: {error}") from None


@contextmanager
def _recorded_launches() -> Iterator[dict[Launch, CompiledKernel | None]]:
    """The method is replaced for the while, as sys.argv is. A context variable would miss the script's own threads."""
    launches: dict[Launch, CompiledKernel | None] = {}
    original = Decorated.make_launch

    def make_launch(self: Decorated, program: CompiledKernel, grid: Any, arguments: Sequence[Any]) -> Launch:
        launch = original(self, program, grid, arguments)
        launches[launch] = program
        return launch

    Decorated.make_launch = make_launch  # type: ignore[method-assign]
    try:
        yield launches
    finally:
        Decorated.make_launch = original  # type: ignore[method-assign]


def _outline(launch: Launch) -> tuple[Any, ...]:
    """Launches that differ only in their data have one proof."""
    arguments = [(a.shape, a.strides) if isinstance(a, np.ndarray) else repr(a) for a in launch.args]
    return launch.kernel.ptx, launch.grid, launch.block, launch.shared_bytes, *arguments


def _launch(launch: Launch, program: CompiledKernel | None, arch: str, banks: bool, timeout: float) -> Proof:
    addresses = _brief(prove_launch(launch, arch=arch, timeout=timeout))
    copies = _copies(program, banks) if program else ()
    return conjunction(f"a launch of {launch.kernel.name} for {launch.kernel.module.target}", [*copies, addresses])


def _constant(text: str) -> Any:
    """A Python literal, the name of an element type, or else the text itself."""
    if isinstance(dtype := getattr(dtypes, text, None), DType):
        return dtype
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _constants(kernel: KernelFunction) -> list[str]:
    return [name for name in {**kernel.types, **kernel.extents} if kernel.types.get(name, const) is const]


def _integers(kernel: KernelFunction) -> list[str]:
    return [name for name, kind in kernel.types.items() if isinstance(kind, DType) and kind.is_integer]


def _check_used(kernels: Sequence[Decorated], constants: Mapping[str, str], assume: Sequence[str]) -> None:
    threaded = [kernel for kernel in kernels if isinstance(kernel, KernelFunction)]
    for name in constants:
        if not any(name in _constants(kernel) for kernel in threaded):
            raise InputError(f"no kernel of the file has a constant {name}")
    for text in assume:
        if not any(_applies(text, kernel) for kernel in threaded):
            raise InputError(f"the assumption {text!r} is not about the integer parameters of any one kernel")


def _applies(assumption: str, kernel: KernelFunction) -> bool:
    return set(names_in(parse_condition(assumption))) <= set(_integers(kernel))


def _failed_copy(error: LanewiseError) -> Proof:
    """A copy that dispatch refused, as a verdict. Any other error is bad input."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, DispatchError):
        cause = cause.__cause__
    if cause is None:
        raise error
    return replace(proofs_of(cause.explanation)[0], detail=str(error))


def _kernel(
    kernel: Decorated, arch: str, values: Mapping[str, Any], assume: Sequence[str], banks: bool, timeout: float
) -> Proof:
    claim = f"kernel {kernel.name} for {arch}"
    if not isinstance(kernel, KernelFunction):
        return Proof(
            claim, "unknown", "it is compiled for its arguments, so it needs --run, and a script that launches it"
        )
    parameters = kernel.signature.parameters
    defaults = [name for name, parameter in parameters.items() if parameter.default is not parameter.empty]
    if missing := [name for name in _constants(kernel) if name not in values and name not in defaults]:
        return Proof(claim, "unknown", f"it needs {' '.join(f'--constant {name}=VALUE' for name in missing)}, or --run")
    try:
        program = kernel.build(arch, **{name: values[name] for name in _constants(kernel) if name in values})
    except LanewiseError as error:
        return conjunction(claim, [_failed_copy(error)])
    own = [text for text in assume if _applies(text, kernel)]
    return conjunction(claim, [*_copies(program, banks), _shared_accesses(kernel, program, own, arch, timeout)])


def _copies(program: CompiledKernel, banks: bool) -> Iterator[Proof]:
    """One proof for each line and way of copying, however often the line is unrolled."""
    lines: dict[tuple[str, str], list[Attempt]] = {}
    for place, attempt in program.copies:
        where = program.kernel.describe(Instruction("ret", location=place)).rpartition(" (PTX line")[0]
        lines.setdefault((where, attempt.summary), []).append(attempt)
    for (where, summary), attempts in lines.items():
        assumptions = dict.fromkeys(assumption for attempt in attempts for assumption in attempt.proof.assumptions)
        yield Proof(where, "proved", summary, assumptions=tuple(assumptions))
        if banks:
            worst = min((attempt.conflicts() for attempt in attempts), key=bool)
            yield replace(worst, claim=f"{worst.claim} at {where}")
    copied = {place.line for place, _ in program.copies if place}
    for statement in (program.kernel.function.body or ()) if banks else ():
        if not isinstance(statement, Instruction) or (statement.location and statement.location.line in copied):
            continue
        if "shared" in statement.modifiers:
            why = "only copies are counted here; `lanewise check --traffic` counts every access of a launch"
            yield Proof(f"no bank conflicts at {program.kernel.describe(statement)}", "unknown", why)
            break


def _shared_accesses(
    kernel: KernelFunction, program: CompiledKernel, assume: Sequence[str], arch: str, timeout: float
) -> Proof:
    """For any grid and any integer arguments. This also checks the run-time origins that the copies assume."""
    passed = {name: kind for name, kind in kernel.types.items() if kind is not const}
    arguments: list[Any] = [
        scalar_argument(0, k, name) if isinstance(k, DType) else np.zeros(16, np.uint8) for name, k in passed.items()
    ]
    symbolic = {name: list(passed).index(name) for name in _integers(kernel)}
    arguments += [wanted.stand_in() for wanted in program.tensor_maps]
    cluster = program.kernel.directive("reqnctapercluster") or 1
    launch = Launch(program.kernel, cluster, program.block, arguments, program.shared_bytes)
    world = SymbolicLaunch(launch, symbolic, _ANY_GRID, {}, None, assume, timeout, arch)
    proof = _brief(prove_world(world, timeout, only="shared"))
    assumptions = tuple(text for text in world.assumptions.statements if not text.startswith(_ANY_GRID))
    return replace(proof, assumptions=assumptions, launch=None)


def _brief(proof: Proof) -> Proof:
    """Without a line for each instruction that is proved."""
    doubtful = tuple(part for part in proof.parts if not part)
    return replace(
        proof, detail=f"{len(proof.parts) - len(doubtful)} of {len(proof.parts)} instructions", parts=doubtful
    )
