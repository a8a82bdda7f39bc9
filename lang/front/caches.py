"""functools.cache. It runs its function once, on whichever path asks first, and then answers on every path."""

from __future__ import annotations

import pickle
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lanewise.lang.codegen.builder import Block
from lanewise.specs.errors import InputTypeError

from .heap import Snapshot, is_same, snapshot

if TYPE_CHECKING:
    from .calls import Calls


@dataclass
class _FirstCall:
    block: Block
    line: str
    state: Snapshot  # of all that the function could read
    is_quiet: bool


class Caches:
    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.first: dict[Hashable, _FirstCall] = {}

    def call(self, cached: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A thread that did not make the first call would run the function now, so that has to make no difference."""
        calls, paths = self.calls, self.calls.paths
        key = cached, args, tuple(keywords.items())
        saved, misses, state = paths.save(), cached.cache_info().misses, snapshot(key)
        result = calls.watch.call(cached, *args, **keywords)
        if not cached.cache_info().currsize:
            return result  # it keeps nothing
        if cached.cache_info().misses > misses:
            self.first[key] = first = _FirstCall(calls.builder.block, paths.line, state, calls.is_quiet(saved))
            if not first.is_quiet and paths.loops and paths.is_older(cached, paths.entries[paths.loops[-1]]):
                raise InputTypeError("a cached function has its effects once, so its first call cannot be in a loop")
        elif (seen := self.first.get(key)) and not (seen.block.placed and seen.block.dominates(calls.builder.block)):
            is_right = seen.is_quiet and (
                _is_unchanged(seen.state, state)
                or (_is_equal(result, calls.call(cached.__wrapped__, *args, **keywords)) and calls.is_quiet(saved))
            )
            if not is_right:
                raise InputTypeError(
                    f"this cached function was first called at {seen.line} under a run-time condition, and it has "
                    "effects, or what it reads has changed since; call it before the branch or the loop"
                )
        paths.adopt(result)
        return result


def _is_unchanged(before: Snapshot, now: Snapshot) -> bool:
    return before.keys() == now.keys() and all(is_same(before[key].contents, now[key].contents) for key in before)


def _is_equal(one: Any, other: Any) -> bool:
    try:
        return one is other or pickle.dumps(one) == pickle.dumps(other)
    except Exception:  # whatever an object that cannot be pickled raises
        return False
