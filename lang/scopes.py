"""The groups of threads that do something together."""

from lanewise.specs.architectures import WARP_SIZE
from lanewise.specs.errors import InputError
from lanewise.specs.fragments import WARPGROUP_WARPS


def scope_threads(scope: str, cta_threads: int) -> int:
    sizes = {"thread": 1, "warp": WARP_SIZE, "warpgroup": WARPGROUP_WARPS * WARP_SIZE, "cta": cta_threads}
    if scope not in sizes:
        raise InputError(f"a scope is one of {', '.join(sizes)}, not {scope!r}")
    return sizes[scope]
