"""How a Python function stands in for calls of the runtime and the driver.

A function gets a `Call` and then the C arguments, of which it may leave out the last. Handles and untyped pointers are
integers, and other pointers are cffi's. Annotations do the rest: a handle becomes the object of the class that is
named, and a null pointer is an invalid value unless None is allowed.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

Pointer = Any  # cffi's
Body = TypeVar("Body", bound=Callable[..., Any])


class Needs(IntEnum):
    """What must hold for a call to begin. The runtime sees to it itself; the driver leaves that to the program."""

    NOTHING = 0
    DRIVER = 1  # cuInit has been called
    CONTEXT = 2  # the thread has one, and no kernel has failed in it


@dataclass(frozen=True)
class Served:
    body: Callable[..., Any]
    needs: Needs
    is_code: bool  # the call returns an error code, and not what the body does


SERVED: dict[str, Served] = {}


def plain_call(name: str) -> str:
    """One function serves all versions of a call, and those for the per-thread default stream."""
    return re.sub(r"^PFN_|(_v\d+)?(_pt[sd][zs])?$", "", name)


def serves(names: str, needs: Needs = Needs.CONTEXT, is_code: bool = True) -> Callable[[Body], Body]:
    def register(body: Body) -> Body:
        SERVED.update(dict.fromkeys(names.split(), Served(body, needs, is_code)))
        return body

    return register


class ApiError(Exception):
    """A call fails. `code` ends a name in cudaError, whose number the driver shares unless `driver` is given."""

    def __init__(self, code: str, driver: str | None = None) -> None:
        self.code, self.driver = code, driver or code


class Misuse(ApiError):
    """A call that is given memory which the program does not have. A check reports it, even if the program goes on."""

    def __init__(self, what: str) -> None:
        super().__init__("InvalidValue")
        self.what = what


class NotServed(Exception):
    """The call is made in a way that is not modelled, which the argument names."""


def require(condition: object, code: str = "InvalidValue", driver: str | None = None) -> None:
    if not condition:
        raise ApiError(code, driver)


def write_wanted(*answers: tuple[Pointer | None, object]) -> None:
    """Results whose places may be null."""
    for place, value in answers:
        if place:
            place[0] = value
