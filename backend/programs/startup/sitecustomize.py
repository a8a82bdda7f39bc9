"""Python imports this as it starts, since `lanewise exec` puts its folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    spec = importlib.machinery.PathFinder.find_spec(__name__, [entry for entry in sys.path if entry != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_the_one_that_this_hides()
if importlib.util.find_spec("lanewise"):
    from lanewise.backend.programs.hooks import install_inherited

    install_inherited()
elif importlib.util.find_spec("triton") or importlib.util.find_spec("torch"):
    print(f"lanewise: {sys.executable} has no simulated card, as lanewise is not installed for it", file=sys.stderr)
