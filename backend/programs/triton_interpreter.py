"""Triton's interpreter goes round the driver, and would take the card's addresses for the host's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from triton.runtime.interpreter import GridExecutor

from lanewise.specs.errors import UnsupportedError

if TYPE_CHECKING:
    from .hooks import Installation


def install(installation: Installation) -> None:
    def refuse(executor: Any, *args: Any, **kwargs: Any) -> NoReturn:
        with installation.session.attempt(executor.fn.__name__):
            raise UnsupportedError("Triton's interpreter makes no PTX for lanewise's card; unset TRITON_INTERPRET")

    GridExecutor.__call__ = refuse
