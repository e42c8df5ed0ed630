"""One stage's part of a forward pass through the model's own, unchanged code.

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


class _Blank:
    """The form of a tensor whose values no later stage reads."""

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device = tuple(tensor.shape), tensor.dtype, tensor.device


@dataclass
class StageOutput:
    """What one stage hands the next, for one micro-batch."""

    outputs: dict[Call, _Marked] = field(default_factory=dict)
    blanks: dict[Call, Any] = field(default_factory=dict)
    terms: list[tuple[Call, str, _Marked]] = field(default_factory=list)  # registered by a module inside the block


class Stage:
    """Attributes:
    marks: those of the pass in hand, if it is watched.
    sent: the StageOutput for the next stage, once StageDone has been raised.
    """

    def __init__(self, model: nn.Module, layout: Layout, stage: int, device: torch.device) -> None:
        self._model, self._layout, self._stage, self._device = model, layout, stage, device
        self._last = stage == layout.stages - 1
        self.marks: Marks | None = None
        self.begin(0, StageOutput())

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, block in self._layout.blocks.items() if self._layout.stages > 1 else ():
                stack.enter_context(forward_replaced(block, self._wrap(name, block.forward)))
            if not self._last:  # a model that drops layers may skip all the later ones
                stack.enter_context(self._model.register_forward_hook(lambda *_: self._finish()))
            yield

    def begin(self, seed: int, received: StageOutput) -> None:
        self._seed, self._handed, self._calls = seed, received, Counter[str]()
        self._latest: Call | None = next(reversed(received.outputs), None)
        self.sent: StageOutput | None = None

    def _wrap(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        stage = self._layout.stage_of[name]

        @functools.wraps(forward)
        def relayed(*args: Any, **kwargs: Any) -> Any:
            if torch_private.in_backward():  # the model's own checkpointing
                if stage != self._stage:
                    raise PlanError(
                        f"The model checkpoints {name!r} in a way that stages cannot follow. Turn that off, and use "
                        "recompute=True."
                    )
                return forward(*args, **kwargs)
            if stage > self._stage:
                self._finish()
            call = Call(name, self._calls[name])
            self._calls[name] += 1
            output = self._replay(call) if stage < self._stage else self._run(call, forward, args, kwargs)
            # What the code between blocks draws must be the same on every stage, whatever the blocks have drawn.
            with torch_private.function_modes_off():
                randomness.seed_all(randomness.derive_seed(self._seed, *call), self._device)
            return output

        return relayed

    def _run(self, call: Call, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self._last:
            return forward(*args, **kwargs)
        with auxiliary.noted(self._layout.blocks[call.block]) as terms:
            output = forward(*args, **kwargs)
        handed, ends = self._handed, call == self._layout.exits.get(self._stage)
        with torch_private.function_modes_off():
            handed.terms += [(call, path, self._marked(term)) for path, term in terms]
            handed.blanks[call] = tree.map_tensors(lambda t: _Blank(t) if t.is_floating_point() else t.clone(), output)
            # A copy, since the code that follows may change it in place, and will do so again on the next stage.
            handed.outputs[call] = (output if ends else _copied(output), self._marked(output)[1])
        self._forget(self._latest)
        self._latest = call
        if ends:
            self._finish()
        return output

    def _replay(self, call: Call) -> Any:
        handed = self._handed
        if call not in handed.blanks:
            raise PlanError(
                f"{call.block!r} is called in another order or more often than on the first rows, so the stages "
                "cannot follow the model. Use replicas with shard=True."
            )
        with torch_private.function_modes_off():
            for _, path, term in (entry for entry in handed.terms if entry[0] == call):
                module = self._layout.blocks[call.block].get_submodule(path)
                auxiliary.register(module, auxiliary.LOSS, self._revived(term))
            if call in handed.outputs:
                return self._revived(handed.outputs[call])
            return tree.map_leaves(_filled, handed.blanks[call])

    def _finish(self) -> NoReturn:
        for call in list(self._handed.outputs):
            if call != self._latest:
                self._forget(call)
        self.sent = self._handed
        raise StageDone

    def _forget(self, call: Call | None) -> None:
        if call is not None and call not in self._layout.crossing[self._stage]:
            self._handed.outputs.pop(call, None)

    def _marked(self, value: Any) -> _Marked:
        return value, [self.marks and self.marks.describe(tensor) for tensor in tree.tensors(value)]

    def _revived(self, marked: _Marked) -> Any:
        value = _copied(marked[0])
        for tensor, description in zip(tree.tensors(value), marked[1], strict=True):
            if self.marks is not None and description is not None:
                self.marks.adopt(tensor, description)
        return value


def _copied(value: Any) -> Any:
    with torch.enable_grad():  # the call may stand under no_grad, and return a tensor that has a gradient
        return tree.map_tensors(Tensor.clone, value)


def _filled(leaf: Any) -> Any:
    return torch.full(leaf.shape, math.nan, dtype=leaf.dtype, device=leaf.device) if isinstance(leaf, _Blank) else leaf
