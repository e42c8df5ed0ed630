"""Recording every tensor that a pass allocates and frees."""

import math
import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truefit.core import tree
from truefit.core.torch_private import (
    PURE_VIEWS,
    TorchDispatchMode,
    argument_names,
    function_modes_off,
    in_backward,
    is_faking,
    next_node_number,
    operator_name,
    running_node_number,
    storages,
    written_arguments,
)
from truefit.memory.costs import bytes_of, flops_of, scratch_of, traffic_of, workspace_of
from truefit.memory.trace import Trace
from truefit.offload.tiles import is_large

_DRAWS = ("bernoulli", "rand", "uniform", "normal", "exponential")
_NEAR = 8  # times the largest allocation so far


class OverLimit(BaseException):
    """Ends a pass that has outgrown its room. It is no Exception, so that the user's code does not catch it."""


class Ledger(TorchDispatchMode):
    """Writes the Trace of what runs inside it, on real or fake tensors. It raises OverLimit beyond `limit` bytes."""

    def __init__(self, limit: float = math.inf) -> None:
        super().__init__()
        self._limit, self._live, self._largest = limit, 0, 0
        self._born: list[int] = []
        self._freed: list[int | None] = []
        self._sizes: list[int] = []
        self._open: dict[int, tuple[int, weakref.ref[Any]]] = {}
        self._flops: list[float] = []
        self._traffic: list[float] = []
        self._gradients: dict[Tensor, tuple[int, int]] = {}
        self._output, self._loss_span = 0, (0, 0)
        self._drawn, self._hidden, self._hiding = [0.0, 0.0], set[int](), 0
        self._hidden_nodes: list[range] = []
        self._costs: dict[Hashable, int | None] = {}

    @contextmanager
    def following(self, model: nn.Module, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Records a pass through the model. Each gradient is noted and dropped, so that they never exist together."""
        with ExitStack() as hooks:
            for parameter in parameters:
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._drop_gradient))
            if not isinstance(model, torch.jit.ScriptModule):
                hooks.enter_context(model.register_forward_hook(self._note_output))
            with self:
                yield

    @contextmanager
    def hiding(self) -> Iterator[None]:
        """What is allocated inside, and in the backward pass of that, has no size in the Trace."""
        first, self._hiding = next_node_number(), self._hiding + 1
        try:
            yield
        finally:
            self._hiding -= 1
            self._hidden_nodes.append(range(first, next_node_number()))

    def now(self) -> tuple[int, float]:
        """The operators so far, and the bytes of their noise."""
        return len(self._flops), self._drawn[0]

    def trace(self) -> Trace:
        end = len(self._flops)
        complete = np.zeros(end + 1)
        for position, size in self._gradients.values():
            complete[position] += size
        return Trace(
            born=np.array(self._born, dtype=np.int64),
            freed=np.array([end + 1 if freed is None else freed for freed in self._freed], dtype=np.int64),
            size=np.array([0 if n in self._hidden else size for n, size in enumerate(self._sizes)], dtype=np.float64),
            flops=np.array(self._flops, dtype=np.float64),
            traffic=np.array(self._traffic, dtype=np.float64),
            gradients=complete.cumsum(),
            output=np.array([self._output], dtype=np.float64),
            drawn=np.array(self._drawn),
            offloaded=np.zeros(1),
            loss_span=self._loss_span,
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Near the limit, an operator is stopped before it allocates. Asking what it will costs too much to do always.
        near = self._live + _NEAR * self._largest > self._limit
        if near and self._live + self._foreseen(op, args, kwargs or {}) > self._limit:
            raise OverLimit
        result = op(*args, **(kwargs or {}))
        if op in PURE_VIEWS and type(result) is Tensor and result.layout == torch.strided:
            self._flops.append(0.0)
            self._traffic.append(0)
            return result
        if not (outputs := tree.tensors(result)):
            return result
        name, inputs = operator_name(op), tree.tensors((args, kwargs) if kwargs else args)
        known = {id(storage) for tensor in inputs for storage in storages(tensor)}
        # Autograd adds two gradients in place, except under a dispatch mode such as this one.
        in_place = name == "add" and in_backward() and not torch.is_grad_enabled()
        position = len(self._flops)
        is_fake_view = getattr(op, "is_view", False) and is_faking()  # that of a real weight has a storage of its own
        for storage in (storage for tensor in outputs for storage in storages(tensor)):
            if id(storage) in self._open:
                self._resize(self._open[id(storage)][0], storage.nbytes())
            elif id(storage) not in known and not is_fake_view:
                self._allocate(storage, position + in_place)
        if workspace := workspace_of(name, inputs, outputs):
            self._resize(self._open[id(outputs[-1].untyped_storage())][0], workspace)
        if name.startswith(_DRAWS) and not in_backward():
            self._note_draw(name, outputs[0])
        if scratch := scratch_of(name, inputs, outputs):
            self._hide_next()
            self._born.append(position)
            self._freed.append(position + 1)
            self._sizes.append(scratch)
        self._flops.append(flops_of(name, args, outputs))
        self._traffic.append(0 if getattr(op, "is_view", False) else traffic_of(inputs, outputs))
        if self._live + scratch > self._limit:
            raise OverLimit
        return result

    def _foreseen(self, op: Any, args: Any, kwargs: dict[str, Any]) -> int:
        """The bytes that an operator will allocate. Layers repeat, so each kind of call is worked out once."""
        if getattr(op, "is_view", False) or any(True for _ in written_arguments(op, args, kwargs)):
            return 0
        if any(map(is_large, tree.tensors(args))):  # its result may be offloaded too
            return 0
        if (call := (op, _form(args), _form(tuple(kwargs.items())))) not in self._costs:
            self._costs[call] = _cost(op, args, kwargs)
        cost = self._costs[call]
        return min(self._largest, 2 * sum(map(bytes_of, tree.tensors(args)))) if cost is None else cost

    def _allocate(self, storage: Any, position: int) -> None:
        number, key = len(self._sizes), id(storage)

        def free(_: Any) -> None:
            self._freed[number] = len(self._flops)
            self._live -= self._sizes[number]
            del self._open[key]

        self._hide_next()
        self._born.append(position)
        self._freed.append(None)
        self._sizes.append(0)
        self._open[key] = (number, weakref.ref(storage, free))
        self._resize(number, storage.nbytes())

    def _hide_next(self) -> None:
        node = running_node_number() if self._hidden_nodes else None
        if self._hiding or (node is not None and any(node in nodes for nodes in self._hidden_nodes)):
            self._hidden.add(len(self._sizes))

    def _note_draw(self, name: str, result: Tensor) -> None:
        is_mask = name == "bernoulli_"
        size = result.numel() if is_mask else bytes_of(result)
        self._drawn[0] += size / 8 if is_mask else size
        if not (is_mask and result.is_contiguous()):
            self._drawn[1] = max(self._drawn[1], size)

    def _resize(self, number: int, size: int) -> None:
        if size > self._sizes[number]:
            self._live += size - self._sizes[number]
            self._sizes[number], self._largest = size, max(self._largest, size)

    def _drop_gradient(self, parameter: Tensor) -> None:
        if parameter.grad is not None:
            size = sum(storage.nbytes() for storage in storages(parameter.grad))
            self._gradients[parameter] = (len(self._flops), size if parameter.grad.is_sparse else parameter.nbytes)
            parameter.grad = None

    def _note_output(self, model: nn.Module, inputs: Any, output: Any) -> None:
        with function_modes_off():  # or logits that have been put off would be computed for this
            outputs = [t for t in tree.tensors(getattr(output, "logits", output)) if t.layout == torch.strided]
            self._output, start = sum(map(bytes_of, outputs)), len(self._flops)
            self._loss_span = (start, start)
            for tensor in outputs:
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: setattr(self, "_loss_span", (start, len(self._flops))))


def _cost(op: Any, args: Any, kwargs: dict[str, Any]) -> int | None:
    """From running the operator on tensors that have a shape and no memory. None if its result depends on values."""
    try:
        args, kwargs = tree.map_tensors(lambda tensor: tensor.to("meta"), (args, kwargs))
        kwargs |= {"device": "meta"} if "device" in argument_names(op) else {}
        outputs = tree.tensors(op(*args, **kwargs))
        return sum(map(bytes_of, outputs)) + workspace_of(operator_name(op), tree.tensors(args), outputs)
    except Exception:
        return None


def _form(value: Any) -> Hashable:
    """All of an argument that the size of a result depends on. What is of an unknown kind equals nothing else."""
    if isinstance(value, Tensor):
        return (value.shape, value.dtype) if value.layout == torch.strided and not value.is_nested else object()
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    known = type(value) in tree.ATOMS or isinstance(value, torch.layout | torch.memory_format)
    return (type(value), value) if known else object()
