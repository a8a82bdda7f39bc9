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

from ..ptx.ir import Instruction
from ..ptx.launch import Launch
from ..specs.errors import InputError, LanewiseError
from ..specs.symbolic import names_in, parse_condition
from ..verify.launches import prove_launch, prove_world
from ..verify.proof import Proof, conjunction
from ..verify.solver import check_timeout
from ..verify.world import World
from . import dtypes
from .dispatch import DispatchError
from .dispatch.standalone import proofs_of
from .dtypes import DType
from .kernel import KernelFunction
from .program import Decorated, Program, const, make_launch, scalar_argument

_MODULE = "lanewise_verified_file"
_ANY_GRID = ("ctas_x", "ctas_y", "ctas_z")


def prove_file(
    path: Path, arch: str, constants: Mapping[str, str], assume: Sequence[str], banks: bool, timeout: float
) -> Proof:
    """Imports the file, so its `if __name__ == "__main__"` part does not run. Launches that it holds are proved too."""
    check_timeout(timeout)
    try:
        with _imported(path) as names:
            found = {id(value): (name, value) for name, value in names.items()}.values()
            kernels = [value for _, value in found if isinstance(value, Decorated)]
            launches = [(name, value) for name, value in found if isinstance(value, Launch)]
            if not kernels and not launches:
                raise InputError(f"{path} defines no kernel and no launch at its top level")
            _check_used(kernels, constants, assume)
            values = {name: _constant(text) for name, text in constants.items()}
            launched = {launch.kernel.name for _, launch in launches}
            proofs = [_kernel(kernel, arch, values, assume, banks, timeout) for kernel in kernels]
            # A kernel that cannot be compiled by itself is still covered by a launch of it.
            parts = [p for k, p in zip(kernels, proofs, strict=True) if p.parts or p or k.name not in launched]
            for name, launch in launches:
                parts.append(
                    replace(_brief(prove_launch(launch, arch=arch, timeout=timeout)), claim=f"the launch {name}")
                )
    except LanewiseError as error:
        parts = [_failed_copy(error)]
    return conjunction(f"the kernels of {path.name}, for {arch}", parts)


@contextmanager
def _imported(path: Path) -> Iterator[dict[str, Any]]:
    source = path.read_bytes()
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = str(path.resolve())
    sys.path.insert(0, str(path.resolve().parent))
    try:
        try:
            exec(compile(source, module.__file__, "exec", dont_inherit=True), module.__dict__)
        except LanewiseError:
            raise
        except (Exception, SystemExit) as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == module.__file__
            ]
            where = f"{path}:{lines[-1]}" if lines else str(path)
            raise InputError(f"{where}: importing it raised {type(error).__name__}: {error}") from None
        yield module.__dict__
    finally:
        sys.path.remove(str(path.resolve().parent))
        del sys.modules[_MODULE]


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
    claim = f"kernel {kernel.name}"
    if not isinstance(kernel, KernelFunction):
        return Proof(claim, "unknown", "it is compiled for its arguments; keep a launch of it at the file's top level")
    parameters = kernel.signature.parameters
    defaults = [name for name, parameter in parameters.items() if parameter.default is not parameter.empty]
    if missing := [name for name in _constants(kernel) if name not in values and name not in defaults]:
        return Proof(claim, "unknown", f"it needs {' '.join(f'--constant {name}=VALUE' for name in missing)}")
    try:
        program = kernel.build(arch, **{name: values[name] for name in _constants(kernel) if name in values})
    except LanewiseError as error:
        return conjunction(claim, [_failed_copy(error)])
    own = [text for text in assume if _applies(text, kernel)]
    return conjunction(claim, [*_copies(program, banks), _shared_accesses(kernel, program, own, arch, timeout)])


def _copies(program: Program, banks: bool) -> Iterator[Proof]:
    """One proof for each line and way of copying, however often the line is unrolled."""
    lines: dict[tuple[str, str], list[Any]] = {}
    for place, attempt in program.copies:
        where = program.kernel.describe(Instruction("ret", location=place)).rpartition(" (PTX line")[0]
        lines.setdefault((where, attempt.summary), []).append(attempt)
    for (where, summary), attempts in lines.items():
        assumptions = dict.fromkeys(assumption for attempt in attempts for assumption in attempt.proof.assumptions)
        yield Proof(where, "proved", summary, assumptions=tuple(assumptions))
        if banks:
            worst = min((attempt.conflicts() for attempt in attempts), key=bool)
            yield replace(worst, claim=f"{worst.claim} at {where}")


def _shared_accesses(
    kernel: KernelFunction, program: Program, assume: Sequence[str], arch: str, timeout: float
) -> Proof:
    """For any grid and any integer arguments. This also checks the run-time origins that the copies assume."""
    passed = {name: kind for name, kind in kernel.types.items() if kind is not const}
    arguments = [
        scalar_argument(0, k, name) if isinstance(k, DType) else np.zeros(16, np.uint8) for name, k in passed.items()
    ]
    symbolic = {name: list(passed).index(name) for name in _integers(kernel)}
    world = World(make_launch(program, 1, arguments), symbolic, _ANY_GRID, {}, None, assume, timeout)
    proof = _brief(prove_world(world, arch, timeout, only="shared"))
    assumptions = tuple(text for text in world.assumptions.statements if not text.startswith(_ANY_GRID))
    return replace(
        proof, claim="every access to shared memory is aligned and in bounds", assumptions=assumptions, launch=None
    )


def _brief(proof: Proof) -> Proof:
    """Without a line for each instruction that is proved."""
    doubtful = tuple(part for part in proof.parts if not part)
    return replace(
        proof, detail=f"{len(proof.parts) - len(doubtful)} of {len(proof.parts)} instructions", parts=doubtful
    )
