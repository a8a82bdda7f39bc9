"""verify."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lanewise.inputs import FORMS, Given
from lanewise.options import Arch, integers, option
from lanewise.specs.errors import InputError

if TYPE_CHECKING:
    from lanewise.verify.proof import Proof

EXIT_CODES = {"proved": 0, "refuted": 1, "unknown": 3}


def verify(
    file: Annotated[Path | None, typer.Argument(help="A launch file, or a .py, .ptx or .cu file.")] = None,
    layout: Annotated[str | None, option("A layout, such as (4,8,8):(32,1,8), in our notation or CuTe's.")] = None,
    shape: Annotated[str | None, option("The layout's logical shape.", "ROWS,COLUMNS")] = None,
    one_to_one: Annotated[bool, typer.Option("--one-to-one", help="Ask this beside the other questions.")] = False,
    within: Annotated[str | None, option("Are all its offsets below this size?", "SIZE")] = None,
    covers: Annotated[str | None, option("Does every offset below this size have an element?", "SIZE")] = None,
    equals: Annotated[str | None, option("Is it the same map as this one?", "LAYOUT")] = None,
    load: Annotated[
        str | None, option("Prove a copy from --layout in shared memory to these registers.", "LAYOUT")
    ] = None,
    store: Annotated[str | None, option("Prove a copy from these registers to --layout.", "LAYOUT")] = None,
    dtype: Annotated[str | None, option("The copy's element type. By default, f16.")] = None,
    variant: Annotated[str | None, option("Force this variant of the copy.")] = None,
    rows: Annotated[str | None, option("Prove your own ldmatrix or stmatrix offsets, in terms of `lane`.")] = None,
    trans: Annotated[bool, typer.Option("--trans", help="The matrix instruction has .trans.")] = False,
    banks: Annotated[bool, typer.Option("--banks", help="Also require copies to have no bank conflicts.")] = False,
    constant: Annotated[list[str] | None, option("A constant of the file's kernels. Repeatable.", "NAME=VALUE")] = None,
    run: Annotated[bool, typer.Option("--run", help="Run the file as a script, and prove what it launches.")] = False,
    symbolic: Annotated[
        list[str] | None,
        option("Leave the parameter with this position or name unknown. Repeatable.", "NAME=PARAMETER"),
    ] = None,
    grid: Annotated[str | None, option("The grid, as expressions in the unknowns.", "X[,Y[,Z]]")] = None,
    size: Annotated[list[str] | None, option("Buffers' size in bytes. Repeatable.", "NAME[,NAME...]=BYTES")] = None,
    shared_bytes: Annotated[str | None, option("Dynamic shared memory, as an expression.", "BYTES")] = None,
    block: Annotated[str | None, option("A bare kernel's threads. By default, .reqntid.", "X[,Y[,Z]]")] = None,
    arg: Annotated[list[str] | None, typer.Option("--arg", "-a", help=f"Its next argument: {FORMS}.")] = None,
    entry: Annotated[str | None, option("Its name, if the file has several.")] = None,
    cluster: Annotated[str | None, option("Its CTAs in a cluster.", "X[,Y[,Z]]")] = None,
    save: Annotated[Path | None, option("Save a launch that shows the fault, if there is one.", "FAULT.zip")] = None,
    assume: Annotated[list[str] | None, option("A fact about the unknowns, such as 'n % 16 == 0'. Repeatable.")] = None,
    arch: Arch = "sm_90",
    timeout: Annotated[float, typer.Option(help="Seconds that z3 may take on each question.")] = 10.0,
) -> None:
    """Prove a layout, a copy, the kernels of a Python file, or a launch's addresses.

    Exit code 0 is proved, 1 refuted, 2 bad input, 3 unknown.
    """
    options = {name: value for name, value in locals().items() if value not in (None, False, [], ())}
    for name in ("arch", "timeout", "file"):
        options.pop(name, None)
    if (file is None) == (layout is None):
        raise InputError("give either a file or --layout")
    extents = integers("--shape", shape) if shape is not None else None

    from lanewise import prove_copy, prove_launch, prove_layout

    if layout is not None and load is None and store is None:
        _only(options, "a layout", "layout shape one_to_one within covers equals assume")
        questions = {"within": within, "covers": covers, "equals": equals}
        proof = prove_layout(
            layout, shape=extents, one_to_one=one_to_one or None, assume=assume or (), timeout=timeout, **questions
        )
    elif layout is not None:
        direction = "store" if load is None else "load"
        _only(options, f"--{direction}", f"layout shape {direction} within dtype variant rows trans banks assume")
        proof = prove_copy(
            layout if load is None else load,
            layout if store is None else store,
            dtype or "f16",
            shape=extents,
            size=None if within is None else integers("--within", within)[0],
            assume=assume or (),
            variant=variant,
            rows=rows,
            trans=trans or None,
            banks=banks,
            arch=arch,
            timeout=timeout,
        )
    elif file is not None and file.suffix == ".py":
        from lanewise.lang.prove_file import prove_file

        _only(options, "a Python file", "constant banks assume run save")
        constants = dict(_pair("--constant", text) for text in constant or ())
        proof = prove_file(file, arch, constants, assume or (), banks, run, timeout)
    elif file is not None:
        from lanewise.specs.layouts.notation import split_outside_brackets

        _only(options, "a launch", "symbolic grid size shared_bytes save assume block arg entry cluster")
        # The grid that is proved may be symbolic, so a bare kernel is first given the smallest one.
        is_bare = file.suffix.lower() in (".ptx", ".cu")
        given = Given(
            cluster or "1" if is_bare and grid is not None else None, block, arg or None, entry, cluster=cluster
        )
        unknowns = dict(_pair("--symbolic", text if "=" in text else f"{text}={text}") for text in symbolic or ())
        sizes = [_pair("--size", text) for text in size or ()]
        proof = prove_launch(
            given.launch(file, arch),
            {name: int(which) if which.isdecimal() else which for name, which in unknowns.items()},
            grid=None if grid is None else split_outside_brackets(grid, ","),
            sizes={name.strip(): nbytes for names, nbytes in sizes for name in names.split(",")},
            shared_bytes=shared_bytes,
            assume=assume or (),
            arch=arch,
            timeout=timeout,
        )
    _report(proof, save)


def _only(options: dict[str, object], subject: str, allowed: str) -> None:
    """An option that is silently ignored would make a proof seem to say more than it does."""
    if strays := [name for name in options if name not in allowed.split()]:
        raise InputError(f"--{strays[0].replace('_', '-')} does not apply to {subject}")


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
        print(f"saved a launch that shows the first fault: lanewise check {save}")
    elif proof.launch is not None:
        print("--save FAULT.zip writes a launch that shows the first fault")
    raise typer.Exit(EXIT_CODES[proof.verdict])


COMMANDS = [verify]
