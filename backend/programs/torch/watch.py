"""Tells a check's history of torch's own operators: their streams, and what they make of memory that nothing wrote."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .memory import block_of, holds, is_on_card, mark_of, put_on_card, storage_of
from .streams import current_stream, ordering

if TYPE_CHECKING:
    from lanewise.backend.programs.hooks import Installation
    from lanewise.sim.engine.heap import HeapBlock
    from lanewise.sim.history.footprints import Contact
    from lanewise.sim.history.history import ProgramHistory
    from lanewise.sim.history.trials import Holes

Tensor = torch.Tensor

_EMPTY = {torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided}
_FROM_HOST = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
# Operators that write all of their first operand, and do not read it.
_OVERWRITE = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"}
_WAITING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}  # the host needs what these compute


def leaves_unwritten(func: Any, args: Any) -> bool:
    """Whether a call that is about to be made gives new memory."""
    if func is Tensor.new:
        return all(isinstance(size, int | torch.Size) for size in args[1:])
    return func in _EMPTY or (func is Tensor.resize_ and not storage_of(args[0]).nbytes())


class _Operators(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.watcher.operator(func, args, kwargs or {})


class Watcher:
    """Operators are followed one by one only if they get undefined memory, or once there is a second stream.

    Any other call may have made the host wait for the card, and is taken to have.
    """

    def __init__(self, installation: Installation) -> None:
        self.installation = installation

    @property
    def _history(self) -> ProgramHistory | None:
        return self.installation.session.history if self.installation.settings.check else None

    def _matters(self, storages: list[Any]) -> bool:
        marks = filter(None, map(mark_of, storages))
        history = self._history
        return bool(history and (len(ordering.timelines) > 1 or any(mark.block in history.shadows for mark in marks)))

    def over(self, func: Any, storages: list[Any]) -> AbstractContextManager[object]:
        if func in _EMPTY or func is Tensor.__deepcopy__ or not self.installation.settings.check:
            return nullcontext()
        if len(ordering.timelines) == 1:
            current_stream().synchronize()
        return _Operators(self) if self._matters(storages) else nullcontext()

    def placed(self, func: Any, result: Any, is_unwritten: bool) -> None:
        """After a call that makes a tensor from nothing of the card's."""
        if history := self._history:
            if func in _FROM_HOST:
                current_stream().synchronize()
            elif isinstance(result, Tensor) and is_on_card(result) and result.numel():
                if is_unwritten:
                    history.shadows.start(self._block(result), f"torch's {func.__name__}")
                elif len(ordering.timelines) > 1:
                    self._race(f"torch's {func.__name__}", [self._touch(result, False, True)])

    def to_host(self, tensor: Any, func: Any, waits: bool = True) -> None:
        if self._history:
            if is_on_card(tensor) and self._matters([storage_of(tensor)]) and tensor.numel():
                self._race(name := f"Tensor.{func.__name__}", [touch := self._touch(tensor, True, False)])
                use = f"what {name} gives the host"
                self.installation.session.follow(lambda history: history.to_host(self._block(tensor), touch.runs, use))
            if waits:
                current_stream().synchronize()

    def from_host(self, tensor: Any, waits: bool) -> None:
        """After the copy that made it."""
        if self._history and waits:
            current_stream().synchronize()
        elif self._history:
            self.placed(Tensor.cuda, tensor, False)

    def operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls one of aten's."""
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        history = self._history
        if not (history and _has_data(func) and self._matters(list(map(storage_of, tensors)))):
            return func(*args, **kwargs)
        name, uses = str(func.overloadpacket), list(_uses(func, args, kwargs))
        touches = [self._touch(*use) for use in uses if is_on_card(use[0]) and use[0].numel()]
        holes = history.holes(touches)
        endings = _trials(func, args, kwargs, holes) if holes else []
        result = func(*args, **kwargs)
        outputs = _outputs(result, uses)
        touches = [touch for touch in touches if not touch.writes]
        on_card = [each for each in outputs if isinstance(each, Tensor) and self._adopts(each, tensors)]
        touches += [self._touch(tensor, False, True) for tensor in on_card]
        self._race(name, touches)
        self.installation.session.follow(lambda history: self._spread(history, name, touches, holes, outputs, endings))
        is_queued = func is torch.ops.aten.copy_.default and (any(args[2:]) or kwargs.get("non_blocking"))
        if _WAITING & set(func.tags) or (not is_queued and any(t.dim() and not is_on_card(t) for t in tensors)):
            current_stream().synchronize()
        return result

    def _adopts(self, tensor: Any, operands: list[Any]) -> bool:
        """Whether a result is on the card, as any new one is."""
        if not any(storage_of(tensor) is storage_of(operand) for operand in operands):
            put_on_card(storage_of(tensor))
        return holds(storage_of(tensor)) and bool(tensor.numel())

    def _spread(
        self,
        history: ProgramHistory,
        name: str,
        touches: list[Contact],
        holes: Holes,
        outputs: list[Any],
        endings: list[Any],
    ) -> list[Any]:
        """What differed between the trials is undefined."""
        causes = [history.cause(block, int(at[0]), f"\n  read by {name}") for block, (at, _) in holes.items()]
        history.define(touches)
        for output, *values in zip(outputs, *endings, strict=False) if causes else ():
            cause = causes[0]
            if any(value is None or value.shape != values[0].shape for value in values):
                return [history.finding(cause, f"whether {name} succeeds, or the size of its result,")]
            bits = np.bitwise_or.reduce([value ^ values[0] for value in values])
            if bits.any() and not (isinstance(output, Tensor) and is_on_card(output)):
                return [history.finding(cause, f"what {name} gives the host")]
            if bits.any():
                block, offsets = self._block(output), _offsets(output)[bits != 0]
                history.shadows.spoil(block, offsets, bits[bits != 0], block.bytes()[offsets], cause, 1)
        return []

    def _race(self, name: str, touches: list[Contact]) -> None:
        from lanewise.sim.history.races import Operation

        moment = current_stream().timeline.advance(ordering.host.clock)
        if len(ordering.timelines) > 1:
            self.installation.session.follow(lambda history: history.races.add(Operation(name, moment, touches)))

    def _block(self, tensor: Any) -> HeapBlock:
        return block_of(self.installation.session.device, tensor)

    def _touch(self, tensor: Any, reads: bool, writes: bool) -> Contact:
        from lanewise.sim.engine.runs import runs_of_view
        from lanewise.sim.history.footprints import Contact

        return Contact(self._block(tensor).window, runs_of_view(*_in_bytes(tensor)), reads, writes)


def _in_bytes(tensor: Any) -> tuple[int, tuple[int, ...], tuple[int, ...], int]:
    size = tensor.element_size()
    return tensor.storage_offset() * size, tuple(tensor.shape), tuple(n * size for n in tensor.stride()), size


def _offsets(tensor: Any) -> np.ndarray:
    """Of each byte of each element, in its storage."""
    offset, shape, strides, size = _in_bytes(tensor)
    axes = np.ix_(*(np.arange(n) * stride for n, stride in zip((*shape, size), (*strides, 1), strict=True)))
    return np.reshape(sum(axes, offset), -1)


def _has_data(func: Any) -> bool:
    """Views and the makers of like tensors look only at sizes."""
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten":
        return False
    name = func.overloadpacket.__name__
    only_sizes = name.endswith("_like") or name.startswith(("new_", "sym_", "is_", "_unsafe_view", "resize"))
    return not (only_sizes or func.is_view or torch.Tag.inplace_view in func.tags)


def _uses(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Each tensor, whether it is read, and whether it is written."""
    for index, formal in enumerate(func._schema.arguments):
        writes = bool(formal.alias_info and formal.alias_info.is_write)
        reads = not (writes and (formal.is_out or func.overloadpacket.__name__ in _OVERWRITE))
        for value in tree_leaves(args[index] if index < len(args) else kwargs.get(formal.name)):
            if isinstance(value, Tensor) and reads:
                yield value, True, False
            if isinstance(value, Tensor) and writes:
                yield value, False, True


def _outputs(result: Any, uses: list[tuple[Any, bool, bool]]) -> list[Any]:
    written = [tensor for tensor, _, writes in uses if writes]
    return written + [each for each in tree_leaves(result) if each is not None and all(each is not w for w in written)]


def _trials(func: Any, args: Any, kwargs: dict[str, Any], holes: Holes) -> list[Any]:
    """For each kind of garbage, the bytes of each output, from copies of the operands that it writes."""
    from lanewise.sim.history.trials import PATTERNS, planted

    written, endings = [tensor for tensor, _, writes in _uses(func, args, kwargs) if writes], []

    def twin(value: Any) -> Any:
        if isinstance(value, torch._C.Generator):
            return value.clone_state()
        return value.clone() if any(value is each for each in written) else value

    for pattern in PATTERNS:
        with planted(holes, pattern), torch.random.fork_rng([]):
            given, named = tree_map_only((Tensor, torch._C.Generator), twin, (args, kwargs))
            try:
                outputs = _outputs(func(*given, **named), list(_uses(func, given, named)))
            except (RuntimeError, IndexError):
                outputs = [None]
            endings.append([None if each is None else _bytes_of(each) for each in outputs])
    return endings


def _bytes_of(value: Any) -> np.ndarray:
    if not isinstance(value, Tensor):
        return np.array([value]).view(np.uint8)
    dense = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
    return dense.reshape(-1).view(torch.uint8).numpy()
