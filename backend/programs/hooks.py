"""Gives torch and Triton the simulated card as each is imported. A process that imports neither pays nothing."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING

from lanewise.sim.device.order import HostOrder
from lanewise.specs.errors import InputError

from .settings import VARIABLE, Settings

if TYPE_CHECKING:
    from .session import Session
    from .summary import Summary
    from .torch.tensors import OnCard

# After each of these is imported, the `install` of one of our modules is called.
_ADAPTERS = {
    "torch": "lanewise.backend.programs.torch.card",
    "torch._dynamo": "lanewise.backend.programs.torch.dynamo",
    "torch._inductor.compile_fx": "lanewise.backend.programs.torch.inductor",
    "triton": "lanewise.backend.programs.triton_driver",
    "triton.runtime.interpreter": "lanewise.backend.programs.triton_interpreter",
}


class Installation(importlib.abc.MetaPathFinder):
    """A process has at most one, which stays on sys.meta_path."""

    mode: OnCard  # once torch is imported

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.order = HostOrder()
        self.inherited = settings if settings.journal else None
        self._waiting = {name: partial(self._adapt, adapter) for name, adapter in _ADAPTERS.items()}
        sys.meta_path.insert(0, self)
        for name in [name for name in _ADAPTERS if name in sys.modules]:
            self._waiting.pop(name)()

    @cached_property
    def session(self) -> Session:
        from .session import Session

        return Session(self)

    def _adapt(self, adapter: str) -> None:
        importlib.import_module(adapter).install(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Then(spec.loader, lambda: self._waiting.pop(name, lambda: None)())
        return spec


class _Then(importlib.abc.Loader):
    """Loads as another loader does, and then calls a function."""

    def __init__(self, loader: importlib.abc.Loader, function: Callable[[], None]) -> None:
        self._loader, self._function = loader, function

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._function()


def _installed() -> Installation | None:
    return next((finder for finder in sys.meta_path if isinstance(finder, Installation)), None)


def install_inherited() -> None:
    if (settings := Settings.inherited()) and not _installed():
        Installation(settings)


def inherited_installation() -> Installation:
    install_inherited()
    if not (installation := _installed()):
        raise InputError(f"the variable {VARIABLE} has been dropped from the environment")
    return installation


def emulate(
    arch: str | None = None, *, check: bool = False, diff: bool = False, save: str | os.PathLike[str] | None = None
) -> Summary:
    """`lanewise exec` for this process: from now on, torch and Triton have a simulated card as cuda:0.

    Findings and differences are printed as they come, and counted in what this returns. Calling it again changes the
    options and starts a new count.
    """
    from .command import checked_settings

    installation = _installed()
    settings = checked_settings(arch or (installation.settings.arch if installation else None), check, diff, save)
    if installation and installation.settings.arch != settings.arch:
        raise InputError(f"this process already has a simulated {installation.settings.arch}; restart it for another")
    if installation and (asked := installation.inherited):  # what `lanewise exec` asked for still holds
        settings = replace(
            asked,
            check=asked.check or settings.check,
            diff=asked.diff or settings.diff,
            save=settings.save or asked.save,
        )
    installation = installation or Installation(settings)
    installation.settings = settings
    return installation.session.start_afresh()
