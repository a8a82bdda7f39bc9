"""Inductor is told that its graph is on cuda:0, so it writes the Triton that it would write for the card."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch._inductor import compile_fx, config
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.utils import BoxedBool
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map

from .patching import wraps_attribute
from .placement import CARD, TRACED_CARD

if TYPE_CHECKING:
    from lanewise.backend.programs.hooks import Installation


def install(installation: Installation) -> None:
    # Nothing that was chosen for this card may be left in a cache for a real one to find.
    config.fx_graph_cache = config.autotune_local_cache = torch._functorch.config.enable_autograd_cache = False
    config.compile_threads = 1
    for name in ("use_static_cuda_launcher", "use_static_triton_launcher"):  # these go round Triton's driver
        if hasattr(config, name):
            setattr(config, name, False)
    torch._C._dynamo.guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(
        size, stride, dtype=dtype, device=CARD
    )

    def try_once(call: Any, *args: Any, **kwargs: Any) -> float:
        """As in Triton's own autotuning, every choice takes the same time."""
        with installation.session.tuning():
            call()
        return 1.0

    benchmarker.benchmark_gpu = benchmarker.benchmark_gpu_with_cuda_graph = try_once

    @wraps_attribute(PythonWrapperCodegen, "define_user_defined_triton_kernel")
    def copy_kernel(original: Any, writer: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        installation.session.copies.add(kernel)
        return original(writer, kernel, *args, **kwargs)

    @wraps_attribute(compile_fx, "_compile_fx_inner")
    def compile_for_card(original: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        options["cudagraphs"] = BoxedBool(False)  # they only save time
        fakes = _fakes_on_card(graph, inputs)
        for fake in fakes:
            fake.fake_device = CARD
        try:
            with _no_device_guard(), installation.mode.resumed():
                return original(graph, inputs, **options)
        finally:
            for fake in fakes:
                fake.fake_device = TRACED_CARD


@contextmanager
def _no_device_guard() -> Iterator[None]:
    """Indexing even a fake tensor on cuda:0 selects that device first. The guard of the CPU does nothing."""
    symbol, library = "_ZN3c104impl26device_guard_impl_registryE", ctypes.CDLL(torch._C.__file__)
    guards = (ctypes.c_void_p * 2).in_dll(library, symbol)  # the CPU's and CUDA's
    before, guards[1] = guards[1], guards[0]
    try:
        yield
    finally:
        guards[1] = before


def _fakes_on_card(graph: Any, inputs: Any) -> list[Any]:
    """Also renames the card in the graph's own calls."""
    values = list(inputs)
    for module in (module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)):
        for node in module.graph.nodes:
            node.args, node.kwargs = tree_map(_renamed, (node.args, dict(node.kwargs)))
            values += tree_leaves(node.meta.get("val"))
        module.recompile()
    return [value for value in values if isinstance(value, FakeTensor) and value.fake_device == TRACED_CARD]


def _renamed(value: Any) -> Any:
    return CARD if isinstance(value, torch.device) and value == TRACED_CARD else value
