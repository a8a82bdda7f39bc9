"""The command that proves: a layout, a copy, the kernels of a Python file, a launch's addresses, or its results.

Each of the five has a group of options and a function. The provers load only when one is called.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import lanewise as lw
from lanewise.inputs import FORMS, Given, refuse_overwriting
from lanewise.options import Arch, integers, option, option_groups
from lanewise.specs.errors import InputError

if TYPE_CHECKING:
    from lanewise.verify.proof import Proof

EXIT_CODES = {"proved": 0, "refuted": 1, "unknown": 3}

Shape = tuple[int, ...] | None


@dataclass(frozen=True)
class LayoutOptions:
    layout: Annotated[
        str | None, option("A layout, such as (4,8,8):(32,1,8), or as CuTe, Triton or TVM prints it.")
    ] = None
    shape: Annotated[str | None, option("The layout's logical shape.", "ROWS,COLUMNS")] = None
    one_to_one: Annotated[bool, typer.Option("--one-to-one", help="Ask this beside the other questions.")] = False
    within: Annotated[str | None, option("Are all its offsets below this size?", "SIZE")] = None
    covers: Annotated[str | None, option("Does every offset below this size have an element?", "SIZE")] = None
    equals: Annotated[str | None, option("Is it the same map as this one?", "LAYOUT")] = None


@dataclass(frozen=True)
class CopyOptions:
    load: Annotated[str | None, option("Prove a copy from --layout in shared memory to these registers.", "LAYOUT")] = (
        None
    )
    store: Annotated[str | None, option("Prove a copy from these registers to --layout.", "LAYOUT")] = None
    dtype: Annotated[str | None, option("The copy's element type. By default, f16.")] = None
    variant: Annotated[str | None, option("Force this variant of the copy.")] = None
    rows: Annotated[str | None, option("Prove your own ldmatrix or stmatrix offsets, in terms of `lane`.")] = None
    trans: Annotated[bool, typer.Option("--trans", help="The matrix instruction has .trans.")] = False
    banks: Annotated[bool, typer.Option("--banks", help="Also require copies to have no bank conflicts.")] = False


@dataclass(frozen=True)
class DescriptorOptions:
    descriptor: Annotated[str | None, option("Does this matrix descriptor read a box of --layout?", "0x...")] = None
    extent: Annotated[int | None, option("Its operand's M or N.")] = None
    address: Annotated[int | None, option("The layout's address in shared memory. By default, 0.")] = None
    origin: Annotated[str | None, option("Where that box must start.", "ROW,COLUMN")] = None
    sparse: Annotated[bool, typer.Option("--sparse", help="The operand is the B of wgmma.sp.")] = False


@dataclass(frozen=True)
class PythonOptions:
    constant: Annotated[list[str] | None, option("A constant of the file's kernels. Repeatable.", "NAME=VALUE")] = None
    run: Annotated[bool, typer.Option("--run", help="Run the file as a script, and prove what it launches.")] = False


@dataclass(frozen=True)
class LaunchOptions:
    symbolic: Annotated[
        list[str] | None,
        option("Leave the parameter with this position or name unknown. Repeatable.", "NAME=PARAMETER"),
    ] = None
    grid: Annotated[str | None, option("The grid, as expressions in the unknowns.", "X[,Y[,Z]]")] = None
    size: Annotated[list[str] | None, option("Buffers' size in bytes. Repeatable.", "NAME[,NAME...]=BYTES")] = None
    shared_bytes: Annotated[str | None, option("Dynamic shared memory, as an expression.", "BYTES")] = None
    block: Annotated[str | None, option("A bare kernel's threads. By default, .reqntid.", "X[,Y[,Z]]")] = None
    arg: Annotated[list[str] | None, typer.Option("--arg", "-a", help=f"Its next argument: {FORMS}.")] = None
    entry: Annotated[str | None, option("Its name, if the file has several.")] = None
    cluster: Annotated[str | None, option("Its CTAs in a cluster.", "X[,Y[,Z]]")] = None
    save: Annotated[Path | None, option("Save a launch that shows the fault, if there is one.", "FAULT.zip")] = None


@dataclass(frozen=True)
class ResultOptions:
    claim: Annotated[list[str] | None, option("What the launch computes: 'c = a @ b.T'. Repeatable.", "PYTHON")] = None
    equivalent: Annotated[Path | None, option("Prove that it computes what this launch does.", "OTHER.zip")] = None
    fixed: Annotated[list[str] | None, option("Take these buffers' values as given. Repeatable.", "NAME[,NAME...]")] = (
        None
    )


@dataclass(frozen=True)
class CommonOptions:
    assume: Annotated[list[str] | None, option("A fact about the unknowns, such as 'n % 16 == 0'. Repeatable.")] = None
    arch: Arch = "sm_90"
    timeout: Annotated[float, typer.Option(help="z3's effort on each question, in nominal seconds.")] = 10.0


@option_groups
def verify(
    file: Annotated[Path | None, typer.Argument(help="A launch file, or a .py, .ptx or .cu file.")] = None,
    *,
    memory: LayoutOptions,
    copy: CopyOptions,
    wgmma: DescriptorOptions,
    python: PythonOptions,
    launch: LaunchOptions,
    result: ResultOptions,
    common: CommonOptions,
) -> None:
    """Prove a layout, a copy, the kernels of a Python file, or a launch's addresses or results.

    Exit code 0 is proved, 1 refuted, 2 bad input, 3 unknown.
    """
    if (file is None) == (memory.layout is None):
        raise InputError("give either a file or --layout")
    if file is not None and launch.save is not None:
        arrays = Given(arg=launch.arg).files.values()
        refuse_overwriting(launch.save, [file, *arrays, *filter(None, [result.equivalent])])
    shape = None if memory.shape is None else integers("--shape", memory.shape)
    options = asdict(memory) | asdict(copy) | asdict(wgmma) | asdict(python) | asdict(launch) | asdict(result)

    def only(subject: str, allowed: Container[str]) -> None:
        """An option that is silently ignored would make a proof seem to say more than it does."""
        for name, value in options.items():
            if value not in (None, False, []) and name not in allowed:
                raise InputError(f"--{name.replace('_', '-')} does not apply to {subject}")

    if memory.layout is not None and wgmma.descriptor is not None:
        only("--descriptor", {"layout", "shape", "dtype", "trans", *asdict(wgmma)})
        proof = _prove_descriptor(memory.layout, shape, wgmma, copy)
    elif memory.layout is not None and copy.load is None and copy.store is None:
        only("a layout", asdict(memory))
        proof = _prove_layout(memory.layout, shape, memory, common)
    elif memory.layout is not None:
        direction, opposite = ("store", "load") if copy.load is None else ("load", "store")
        only(f"--{direction}", {"layout", "shape", "within", *asdict(copy)} - {opposite})
        proof = _prove_copy(memory.layout, shape, memory.within, copy, common)
    elif file is not None and file.suffix == ".py":
        only("a Python file", {*asdict(python), "banks", "save"})
        proof = _prove_python(file, python, copy.banks, common)
    elif file is not None and (result.claim or result.equivalent is not None):
        question = "claim" if result.claim else "equivalent"
        options["assume"] = common.assume
        only(f"--{question}", {question, "fixed", *asdict(launch)} - {"symbolic", "size"})
        proof = _prove_result(file, launch, result, common)
    elif file is not None:
        only("a launch", asdict(launch))
        proof = _prove_launch(file, launch, common)
    _report(proof, launch.save)


def _prove_layout(layout: str, shape: Shape, options: LayoutOptions, common: CommonOptions) -> Proof:
    return lw.prove_layout(
        layout,
        shape=shape,
        one_to_one=options.one_to_one or None,
        within=options.within,
        covers=options.covers,
        equals=options.equals,
        assume=common.assume or (),
        timeout=common.timeout,
    )


def _prove_copy(layout: str, shape: Shape, within: str | None, options: CopyOptions, common: CommonOptions) -> Proof:
    return lw.prove_copy(
        layout if options.load is None else options.load,
        layout if options.store is None else options.store,
        options.dtype,
        shape=shape,
        size=None if within is None else integers("--within", within)[0],
        assume=common.assume or (),
        variant=options.variant,
        rows=options.rows,
        trans=options.trans or None,
        banks=options.banks,
        arch=common.arch,
        timeout=common.timeout,
    )


def _prove_descriptor(layout: str, shape: Shape, options: DescriptorOptions, copy: CopyOptions) -> Proof:
    from lanewise.specs.layouts.expressions import parse_expression

    descriptor = parse_expression(options.descriptor or "")
    if not isinstance(descriptor, int) or options.extent is None:
        raise InputError("--descriptor takes a number, and needs --extent: 64 for A, or N for B")
    return lw.prove_descriptor(
        descriptor,
        layout,
        options.extent,
        dtype=copy.dtype,
        trans=copy.trans,
        sparse=options.sparse,
        address=options.address or 0,
        origin=None if options.origin is None else integers("--origin", options.origin),
        shape=shape,
    )


def _prove_python(path: Path, options: PythonOptions, banks: bool, common: CommonOptions) -> Proof:
    from lanewise.lang.prove_file import prove_file

    constants = dict(_pair("--constant", text) for text in options.constant or ())
    return prove_file(path, common.arch, constants, common.assume or (), banks, options.run, common.timeout)


def _prove_launch(path: Path, options: LaunchOptions, common: CommonOptions) -> Proof:
    from lanewise.specs.layouts.notation import split_outside_brackets

    # The grid that is proved may be symbolic, so a bare kernel is first given the smallest one.
    is_bare = path.suffix.lower() in (".ptx", ".cu")
    smallest = (options.cluster or "1") if is_bare and options.grid is not None else None
    given = Given(smallest, options.block, options.arg or None, options.entry, cluster=options.cluster)
    unknowns = dict(_pair("--symbolic", text if "=" in text else f"{text}={text}") for text in options.symbolic or ())
    sizes = [_pair("--size", text) for text in options.size or ()]
    return lw.prove_launch(
        given.launch(path, common.arch),
        {name: int(which) if which.isdecimal() else which for name, which in unknowns.items()},
        grid=None if options.grid is None else split_outside_brackets(options.grid, ","),
        sizes={name.strip(): nbytes for names, nbytes in sizes for name in names.split(",")},
        shared_bytes=options.shared_bytes,
        assume=common.assume or (),
        arch=common.arch,
        timeout=common.timeout,
    )


def _prove_result(path: Path, options: LaunchOptions, result: ResultOptions, common: CommonOptions) -> Proof:
    from lanewise.verify.proof import conjunction

    shared_bytes = integers("--shared-bytes", options.shared_bytes or "0")[0]
    given = Given(options.grid, options.block, options.arg or None, options.entry, shared_bytes, options.cluster)
    launch, fixed = given.launch(path, common.arch), [x.strip() for text in result.fixed or () for x in text.split(",")]
    if result.equivalent is not None:
        return lw.prove_equivalent(launch, lw.Launch.load(result.equivalent), fixed=fixed, arch=common.arch)
    proofs = [lw.prove_result(launch, claim, fixed=fixed, arch=common.arch) for claim in result.claim or ()]
    return proofs[0] if len(proofs) == 1 else conjunction(f"{len(proofs)} claims about {path.name}", proofs)


def _pair(flag: str, text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not sign:
        raise InputError(f"{flag} takes NAME=VALUE, not {text!r}")
    return name.strip(), value.strip()


def _report(proof: Proof, save: Path | None) -> None:
    print(proof)
    if len(proof.parts) > 2:
        verdicts: list[str] = [part.verdict for part in proof.parts]
        print(", ".join(f"{verdicts.count(verdict)} {verdict}" for verdict in EXIT_CODES))
    if proof.launch is not None and save is not None:
        proof.launch.save(save)
        command = "run" if "wanted" in proof.counterexample else "check"
        print(f"saved a launch that shows the first fault: lanewise {command} {save}")
    elif proof.launch is not None:
        print("--save FAULT.zip writes a launch that shows the first fault")
    raise typer.Exit(EXIT_CODES[proof.verdict])


COMMANDS = [verify]
