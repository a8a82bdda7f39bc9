"""Run NVIDIA PTX on a CPU with the GPU's own bits.

PYTEST_DONT_REWRITE, since `lanewise exec` imports this before pytest can.
"""

import sys as _sys

import lazy_loader as _lazy_loader

# The public names are those of __init__.pyi. Each loads its part when first used, so importing lanewise is quick.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

if "IPython" in _sys.modules:
    __getattr__("show")  # a notebook then draws layouts, proofs and diffs
