"""Compiles LLVM's text for this CPU, and keeps the machine code on disk. Importing this loads LLVM."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path

from llvmlite import binding
from numba.core import config
from numba.core.compiler_lock import global_compiler_lock

from lanewise.specs.folders import cache_folder

from .code import Unit

MOST_FILES = 2000  # beyond which those used longest ago go
_DIGEST_BYTES = 32


class MachineCode:
    """One function, which can be called at `address` for as long as this lives."""

    def __init__(self, unit: Unit) -> None:
        text = str(unit)
        key = hashlib.sha256(f"{binding.llvm_version_info} {cpu()} {text}".encode())
        path = cache_folder() / "native" / key.hexdigest()
        with global_compiler_lock:  # LLVM's state is shared with numba's
            if (data := _read(path)) is None:
                data = _compile(text)
                _write(path, data)
            for symbol, address in unit.symbols.items():
                binding.add_symbol(symbol, address if isinstance(address, int) else _helper(address).address)
            self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target())
            self._engine.add_object_file(binding.ObjectFileRef.from_data(data))
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address(unit.name)


_helper = cache(MachineCode)


@cache
def cpu() -> tuple[str, str, str]:
    """numba's settings hold here too, so that one pair of variables gives all of lanewise's code for another CPU."""
    features = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return binding.get_process_triple(), config.CPU_NAME or binding.get_host_cpu_name(), features


def _target() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, name, features = cpu()
    return binding.Target.from_triple(triple).create_target_machine(name, features, opt=1, jit=True)


def _compile(text: str) -> bytes:
    """A few passes suffice: the PTX has been optimised already."""
    target, module = _target(), binding.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_simplify_cfg_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, binding.create_pass_builder(target, binding.create_pipeline_tuning_options(speed_level=1)))
    return target.emit_object(module)


def _sealed(path: Path, data: bytes) -> bytes:
    """A changed byte, or another function's file, would crash the process or change its results."""
    return hashlib.sha256(path.name.encode() + data).digest() + data


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return stored[_DIGEST_BYTES:] if stored == _sealed(path, stored[_DIGEST_BYTES:]) else None


def _write(path: Path, data: bytes) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent.parent) as folder:
            Path(folder, "new").write_bytes(_sealed(path, data))
            Path(folder, "new").replace(path)
        for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MOST_FILES]:
            old.unlink()
