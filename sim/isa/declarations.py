"""Holds a form's effects to its operands. The checker and the prover trust them, so a slip would pass as clean."""

from __future__ import annotations

from collections.abc import Iterator
from typing import get_args

from .effects import Effects, Mode, Proxy, Queue
from .table import Form


def validate(form: Form, effects: Effects) -> None:
    if slip := next(_slips(form, effects), None):
        raise TypeError(f"the effects of {form.syntax} are wrong: {slip}")


def _slips(form: Form, effects: Effects) -> Iterator[str]:
    accesses, operands = effects.accesses, {role.name: role for role in form.sources}
    queues = [effects.commits, effects.waits, *(access.queue for access in accesses)]
    words: list[tuple[str, object]] = [(queue, Queue) for queue in queues if queue]
    words += [pair for access in accesses for pair in ((access.mode, Mode), (access.proxy, Proxy))]
    for word, kind in words:
        if word not in get_args(kind):
            yield f"{word!r} is none of {', '.join(get_args(kind))}"

    named = [*effects.pointer_from, effects.pointer_cancels, effects.selects, effects.accumulates]
    for name in (*named, *(name for access in accesses for name in (access.role, access.size))):
        if isinstance(name, str) and name not in operands:
            yield f"it has no source {name!r}"
    for name, role in operands.items():
        if accesses and role.mark == "[" and not role.when and all(access.role != name for access in accesses):
            yield f"no access is through [{name}]"
        if effects.waits and role.mark == "#" and name != "pending":
            yield f"a wait's count is called 'pending', not {name!r}"

    if effects.is_strong and {"read", "write"} <= effects.modes:
        yield "a read and a write are not atomic together; declare an update"
    if form.results and any(access.queue not in (None, "wgmma") for access in accesses):
        yield "only wgmma may write registers asynchronously"
