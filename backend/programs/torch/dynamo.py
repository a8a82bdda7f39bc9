"""torch.compile's tracing. It sees the card's tensors on `TRACED_CARD`, and so follows which results are there."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables import ConstantVariable, TensorVariable
from torch._subclasses import fake_tensor
from torch._subclasses.meta_utils import MetaTensorDescriber

from .memory import is_on_card
from .patching import wraps_attribute
from .placement import CARD, TRACED_CARD

if TYPE_CHECKING:
    from lanewise.backend.programs.hooks import Installation


def install(installation: Installation) -> None:
    fake_tensor.init_gpu_context = lambda device: None
    CudaInterface.get_raw_stream = staticmethod(torch._C._cuda_getCurrentRawStream)
    torch._dynamo.config.caching_precompile = False

    @wraps_attribute(MetaTensorDescriber, "describe_tensor")
    def describe(original: Any, describer: Any, tensor: Any, **options: Any) -> Any:
        description = original(describer, tensor, **options)
        is_real = not isinstance(tensor, fake_tensor.FakeTensor) and not description.is_functional
        return dataclasses.replace(description, device=TRACED_CARD) if is_real and is_on_card(tensor) else description

    @wraps_attribute(TensorVariable, "method_attr_device")
    def device(original: Any, variable: Any, translator: Any) -> Any:
        return ConstantVariable.create(CARD) if variable.device == TRACED_CARD else original(variable, translator)

    @wraps_attribute(TensorVariable, "method_attr_is_cuda")
    def is_cuda(original: Any, variable: Any, translator: Any) -> Any:
        return ConstantVariable.create(True) if variable.device == TRACED_CARD else original(variable, translator)

    @wraps_attribute(GuardBuilder, "TENSOR_MATCH")
    def guard_side(original: Any, builder: Any, guard: Any, value: Any = None) -> None:
        """Or code that was compiled for CPU tensors would serve the card's too."""
        original(builder, guard, value)
        if isinstance(tensor := builder.get(guard), torch.Tensor):
            side = is_on_card(tensor)
            manager, text = builder.get_guard_manager(guard), [f"{guard.name} is {'' if side else 'not '}on cuda:0"]
            manager.add_lambda_guard(lambda x: isinstance(x, torch.Tensor) and is_on_card(x) == side, text, None)

    @wraps_attribute(OutputGraph, "_call_user_compiler")
    def compile_graph(original: Any, graph: Any, *args: Any) -> Any:
        with installation.mode.resumed():  # it folds constants, on the card
            compiled = original(graph, *args)

        def run(*inputs: Any) -> Any:
            with installation.mode.resumed():
                return compiled(*inputs)

        return run
