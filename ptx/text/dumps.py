"""The output of cuobjdump, in which a binary's PTX modules stand between banners."""

from __future__ import annotations

import re

from lanewise.specs.errors import InputError

_BANNER = re.compile(r"^(?:Fatbin (\w+) code:[ \t]*\n=+|(?:member|Extracting) .*)[ \t]*$", re.M)
_VERSION = re.compile(r"^[ \t]*\.version\b", re.M)


def modules_in(text: str) -> list[str]:
    """The text itself, unless it is a dump. Each module of a dump comes after blank lines, to keep its line numbers."""
    banners = list(_BANNER.finditer(text)) if "Fatbin " in text else []
    if not any(banner[1] for banner in banners) or _VERSION.search(text, 0, banners[0].start()):
        return [text]
    ends = [banner.start() for banner in banners[1:]] + [len(text)]
    versions = (
        (_VERSION.search(text, banner.end(), end), end)
        for banner, end in zip(banners, ends, strict=True)
        if banner[1] == "ptx"
    )
    modules = [
        "\n" * text.count("\n", 0, found.start()) + text[found.start() : end] for found, end in versions if found
    ]
    if not modules:
        raise InputError("this output of cuobjdump holds no PTX; run it with -ptx, on a binary that was built with PTX")
    return modules
