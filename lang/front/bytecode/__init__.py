"""Turns bytecode back into a syntax tree, for functions whose source is gone: those typed at a prompt or piped in.

The tree means the same as the original but is far plainer. Each slot of CPython's stack is a variable, each instruction
is an assignment, loops are found by their backward jumps, and every other jump is a goto. `y = a + 1 if c else 0` is:

        $0 = c
        if not $0: goto 1
        $0 = a; $1 = 1; $0 = $0 + $1
        goto 2
    1:  $0 = 0
    2:  y = $0

In the order of the work:

- `versions` reads the instructions of any supported CPython as one set of operations.
- `straight_line` translates the operations that move and compute values.
- `translator` adds jumps, loops and functions.
- `nodes` has what Python's syntax lacks, such as goto. These nodes run themselves.
"""

from .nodes import ExtraNode
from .translator import translate
from .versions import fingerprint

__all__ = ["ExtraNode", "fingerprint", "translate"]
