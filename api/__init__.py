"""Run NVIDIA PTX on a CPU with the GPU's own bits."""

from importlib import import_module
from typing import Any

# Each name loads its part when first used, so that importing lanewise is quick.
_HOMES = {
    "LanewiseError": "specs.errors",
    "Layout": "specs.layout",
    "Swizzle": "specs.layout",
    "Kernel": "ptx.kernel",
    "load_ptx": "ptx.kernel",
    "Launch": "ptx.launch",
    "Struct": "ptx.values",
    "Scratch": "ptx.values",
    "record": "backend.record",
    "TensorMap": "ptx.tensor_map",
    "simulate": "sim.run",
    "mma": "sim.matmul",
    "debug": "sim.debug",
    "explain_mma": "sim.debug",
    "show": "pictures",
    "check": "sim.check",
    "run_on_gpu": "backend.gpu",
    "diff": "backend.diff",
    "assert_same_bits": "backend.compare",
    "compile_cuda": "backend.nvrtc",
    "triton_launch": "backend.triton",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f".{_HOMES[name]}", __name__), name)
    from importlib.util import find_spec

    if not name.startswith("_") and not find_spec(f"{__name__}.{name}"):
        for home in ("proofs", "language"):
            if find_spec(f"{__name__}.{home}") and name in (module := import_module(f".{home}", __name__)).__all__:
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
