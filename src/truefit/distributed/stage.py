"""One pipeline stage's part of a forward pass through the model's own, unchanged code.

Earlier blocks are not run. Each returns what an earlier stage has sent of its output, or else NaN of the same shape.
The code between them runs on every stage, which gives each its masks and positions without their being sent.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from truefit.core import auxiliary, randomness, torch_private, tree
from truefit.core.errors import PlanError
from truefit.core.structure import forward_replaced
from truefit.distributed.layout import Layout
from truefit.distributed.mesh import Marks, StageDone
from truefit.distributed.route import Call

_Marked = tuple[Any, list[Any]]  # a value, and what the Marks say of each tensor in it


class _Placeholder:
    """The form of a tensor whose values no later stage reads."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tuple(tensor.shape), tensor.dtype, tensor.device


@dataclass
class StageOutput:
    """The activations that one stage sends to the next, for one micro-batch."""

    outputs: dict[Call, _Marked] = field(default_factory=dict)
    placeholders: dict[Call, Any] = field(default_factory=dict)
    terms: list[tuple[Call, str, _Marked]] = field(default_factory=list)  # registered by a module inside the block


class Stage:
    """Raises StageDone where its part ends. `output` is then what goes to the next stage.

    Attributes:
        marks: those of the current pass, if its rows are tracked.
    """

    def __init__(self, model: nn.Module, layout: Layout, index: int, device: torch.device) -> None:
        self._model, self._layout, self.index, self._device = model, layout, index, device
        self.is_last = index == layout.stages - 1
        self.marks: Marks | None = None
        self.begin(0, StageOutput())

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, block in self._layout.blocks.items() if self._layout.stages > 1 else ():
                stack.enter_context(forward_replaced(block, self._wrap(name, block.forward)))
            if not self.is_last:  # a model that drops layers may skip all the later ones
                stack.enter_context(self._model.register_forward_hook(lambda *_: self._finish()))
            yield

    def begin(self, seed: int, received: StageOutput) -> None:
        self._seed, self.output, self._calls = seed, received, Counter[str]()
        self._latest: Call | None = next(reversed(received.outputs), None)

    def _wrap(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        stage = self._layout.stage_of[name]

        @functools.wraps(forward)
        def staged(*args: Any, **kwargs: Any) -> Any:
            if torch_private.in_backward():  # the model's own checkpointing
                if stage != self.index:
                    raise PlanError(
                        f"The model checkpoints {name!r} in a way that stages cannot follow. Turn that off, and use "
                        "recompute=True."
                    )
                return forward(*args, **kwargs)
            if stage > self.index:
                self._finish()
            call = Call(name, self._calls[name])
            self._calls[name] += 1
            output = self._replay(call) if stage < self.index else self._run(call, forward, args, kwargs)
            # What the code between blocks draws must be the same on every stage, whatever the blocks have drawn.
            with torch_private.function_modes_off():
                randomness.seed_all(randomness.derive_seed(self._seed, *call), self._device)
            return output

        return staged

    def _run(self, call: Call, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_last:
            return forward(*args, **kwargs)
        with auxiliary.noted(self._layout.blocks[call.block]) as terms:
            output = forward(*args, **kwargs)
        ends = call == self._layout.exits.get(self.index)
        with torch_private.function_modes_off():
            self.output.terms += [(call, path, self._marked(term)) for path, term in terms]
            self.output.placeholders[call] = tree.map_tensors(_placeholder, output)
            # A copy, since the code that follows may change it in place, and will do so again on the next stage.
            self.output.outputs[call] = (output if ends else _copied(output), self._marked(output)[1])
        self._drop_if_unread(self._latest)
        self._latest = call
        if ends:
            self._finish()
        return output

    def _replay(self, call: Call) -> Any:
        if call not in self.output.placeholders:
            raise PlanError(
                f"{call.block!r} is called in another order or more often than on the first rows, so the stages "
                "cannot follow the model. Use replicas with shard=True."
            )
        with torch_private.function_modes_off():
            for _, path, term in (entry for entry in self.output.terms if entry[0] == call):
                module = self._layout.blocks[call.block].get_submodule(path)
                auxiliary.register(module, auxiliary.LOSS, self._restored(term))
            if call in self.output.outputs:
                return self._restored(self.output.outputs[call])
            return tree.map_leaves(_filled, self.output.placeholders[call])

    def _finish(self) -> NoReturn:
        for call in list(self.output.outputs):
            if call != self._latest:
                self._drop_if_unread(call)
        raise StageDone

    def _drop_if_unread(self, call: Call | None) -> None:
        if call is not None and call not in self._layout.crossing[self.index]:
            self.output.outputs.pop(call, None)

    def _marked(self, value: Any) -> _Marked:
        return value, [self.marks and self.marks.describe(tensor) for tensor in tree.tensors(value)]

    def _restored(self, marked: _Marked) -> Any:
        value = _copied(marked[0])
        for tensor, description in zip(tree.tensors(value), marked[1], strict=True):
            if self.marks is not None and description is not None:
                self.marks.adopt(tensor, description)
        return value


def _copied(value: Any) -> Any:
    with torch.enable_grad():  # the call may stand under no_grad, and return a tensor that has a gradient
        return tree.map_tensors(Tensor.clone, value)


def _placeholder(tensor: Tensor) -> Any:
    """An integer has no NaN to stand in for it."""
    return _Placeholder(tensor) if tensor.is_floating_point() else tensor.clone()


def _filled(leaf: Any) -> Any:
    return (
        torch.full(leaf.shape, math.nan, dtype=leaf.dtype, device=leaf.device)
        if isinstance(leaf, _Placeholder)
        else leaf
    )
