"""The command that draws layouts, fragments, banks and differences: show."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from lanewise.options import integers, option
from lanewise.specs.errors import InputError


def show(
    thing: Annotated[
        str,
        typer.Argument(help="An instruction such as mma.m16n8k16.f16, a layout, a Swizzle<B,M,S> or a launch file."),
    ],
    out: Annotated[Path | None, option("Write an image, in place of the table.", "FILE.svg|png")] = None,
    shape: Annotated[str | None, option("The shape of a layout, or of a swizzle's tile.", "ROWS,COLUMNS")] = None,
    banks: Annotated[bool, typer.Option("--banks", help="Draw the bank conflicts of a layout or a launch.")] = False,
    dtype: Annotated[str | None, option("The element type, for banks or a copy. By default, f16.", "TYPE")] = None,
    vector: Annotated[int | None, option("What a lane reads of its row. By default, the most.", "BYTES")] = None,
    load: Annotated[str | None, option("Draw a copy from the layout to these registers.", "LAYOUT")] = None,
    store: Annotated[str | None, option("Draw a copy from these registers to the layout.", "LAYOUT")] = None,
    rows: Annotated[str | None, option("Your own ldmatrix or stmatrix offsets, in terms of `lane`.", "TEXT")] = None,
    trans: Annotated[bool, typer.Option("--trans", help="The copy's matrix instruction has .trans.")] = False,
    warp: Annotated[int | None, option("Which warp of a copy, or of a launch's operands, to draw.", "N")] = None,
    operands: Annotated[bool, typer.Option("--operands", help="Draw the input elements in a launch's mma.")] = False,
    cta: Annotated[str | None, option("The CTA of those operands.", "X[,Y[,Z]]")] = None,
    ptx_line: Annotated[int | None, option("Their instruction. By default, the first that is wrong.", "N")] = None,
    against: Annotated[str | None, option("Compare a launch with this, not its recording.", "gpu|ARCH")] = None,
    arch: Annotated[str | None, option("The card to model, for a launch or a copy.", "CARD")] = None,
) -> None:
    """Draw fragments, a layout, banks, a copy, a launch's operands, or how it differs from its recording."""
    from rich.console import Console

    from lanewise import pictures

    options: dict[str, Any] = {"vector": vector, "warp": warp, "against": against}
    extents = None if shape is None else integers("--shape", shape)
    if operands:
        from lanewise.pictures.operands import first_misplaced
        from lanewise.ptx.launches.launch import Launch

        if banks or trans or any(x is not None for x in (shape, dtype, vector, load, store, rows, against)):
            raise InputError("--operands goes only with --cta, --warp, --ptx-line, --arch and --out")
        picture = first_misplaced(
            Launch.load(thing), arch or "sm_90", integers("--cta", cta or "0"), warp or 0, ptx_line
        )
    elif cta is not None or ptx_line is not None:
        raise InputError("--cta and --ptx-line choose an instruction for --operands")
    elif load is None and store is None:
        if rows is not None or trans:
            raise InputError("--rows and --trans describe a copy; give --load or --store")
        picture = pictures.show(thing, shape=extents, banks=banks, dtype=dtype, arch=arch, **options)
    elif load is None or store is None:
        from lanewise.lang.dispatch.prove import prove_copy

        ends = thing if load is None else load, thing if store is None else store
        proof = prove_copy(*ends, dtype, shape=extents, rows=rows, trans=trans or None, arch=arch or "sm_90")
        picture = pictures.show(proof, **options)  # a copy's picture always has its banks
    else:
        raise InputError("give --load or --store, not both")
    console = Console()
    if out is not None:
        picture.save(out)
    elif console.is_terminal:
        console.print(picture)
    else:
        print(picture)


COMMANDS = [show]
