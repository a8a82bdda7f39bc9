"""C++ names as their authors wrote them."""

from __future__ import annotations

import re
import shutil
import subprocess
import textwrap
from functools import cache

_LONGEST_NAME = 200


@cache
def demangled(kernel: str) -> str:
    """As C++ wrote it, where c++filt is installed, as it is beside any compiler."""
    if not (kernel.startswith("_Z") and shutil.which("c++filt")):
        return kernel
    name = subprocess.run(["c++filt", "-p", kernel], capture_output=True, text=True).stdout.strip() or kernel
    return textwrap.shorten(re.sub(r"\[abi:\w+\]", "", name), _LONGEST_NAME, placeholder="...")
