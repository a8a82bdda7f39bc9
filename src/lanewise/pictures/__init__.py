"""Pictures of layouts, fragments, banks, copies, counterexamples and diffs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lanewise.specs.host import in_default_mode

from . import notebook
from .model import Picture

__all__ = ["Picture", "show"]


@in_default_mode
def show(
    thing: Any,
    *,
    shape: Sequence[int] | None = None,
    banks: bool = False,
    dtype: Any = None,
    vector: int | None = None,
    warp: int | None = None,
    against: Any = None,
    arch: str | None = None,
) -> Picture:
    """A picture of an instruction's spelling, a layout, a swizzle, a proof, a diff, a launch, an array or a debugger.

    A layout is drawn as `shape`. With `banks` or `dtype` (by default f16), a layout of memory is drawn with its bank
    conflicts when each lane reads `vector` bytes of its own row; a swizzle always is. Of a copy's proof, one `warp` is
    drawn. A launch, simulated as `arch`, is compared with its recording or with `against`, as in `diff`; with `banks`
    its conflicts are drawn instead. An array is compared with the array `against`. Of a debugger, the input
    elements in the operands of the product at its stop are drawn.
    """
    from .subjects import draw

    options = {"shape": shape, "dtype": dtype, "vector": vector, "warp": warp, "against": against, "arch": arch}
    options["banks"] = banks or None
    return draw(thing, {name: value for name, value in options.items() if value is not None})


notebook.register(show)
