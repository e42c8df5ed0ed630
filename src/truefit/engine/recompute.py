"""Recomputing blocks in the backward pass, from exactly the state that their first run saw."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from truefit.core import pyg, randomness, rounding, torch_private, tree
from truefit.core.absent import is_absent
from truefit.core.errors import PlanError
from truefit.core.state import Attributes, Buffers
from truefit.core.structure import find_blocks, forward_replaced
from truefit.engine.split.leftovers import spoiled

_OBJECT_DEPTH = 3


class InputChanged(Exception):
    """A block's input was changed in place before it could be recomputed. The update is made again with copies."""


class Recomputer:
    """Recomputes the first blocks of a model while it is `applied`. Outside that, the model has no trace of it."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._blocks: dict[str, nn.Module] = {}
        self.copy_inputs = False

    def choose(self, recompute: bool | int, *, whole: bool = False) -> None:
        """With `whole`, the model is one block whatever it is made of."""
        blocks = {"": self._model} if whole else find_blocks(self._model) if recompute else {}
        if recompute is not True and recompute > len(blocks):
            raise PlanError(f"recompute={recompute} asks for more blocks than the model's {len(blocks)}. Use True.")
        self._blocks = dict(list(blocks.items())[: None if recompute is True else recompute])

    def applied(self, *, audit: bool) -> AbstractContextManager[None]:
        """With `audit`, each block is recomputed to its end, and must give the output that it gave before."""
        return self._applied(audit) if self._blocks else nullcontext()

    @contextmanager
    def _applied(self, audit: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for name, block in self._blocks.items():
                forward = self._wrap(f"The block {name!r}" if name else "The model", block, block.forward, audit)
                stack.enter_context(forward_replaced(block, forward))
            yield

    def _wrap(self, name: str, block: nn.Module, forward: Callable[..., Any], audit: bool) -> Callable[..., Any]:
        @functools.wraps(forward)
        def recomputed(*args: Any, **kwargs: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*args, **kwargs)
            with torch_private.function_modes_off():
                call = _Call(name, block, forward, (args, kwargs), self._device, audit, self.copy_inputs)
                # It tells torch whose autocast state to restore. The real arguments are kept by the call.
                marker = torch.empty(0, device=self._device)
            # The reentrant kind would give no gradient to a block whose inputs are frozen.
            return checkpoint(call, marker, use_reentrant=False, preserve_rng_state=False, early_stop=not audit)

        return recomputed


class _Call:
    """One call of a block: run for real the first time, and from a record of that moment afterwards."""

    def __init__(
        self,
        name: str,
        block: nn.Module,
        forward: Callable[..., Any],
        arguments: Any,
        device: torch.device,
        audit: bool,
        copy_inputs: bool,
    ) -> None:
        self._name, self._forward, self._audit, self._copy_inputs = name, forward, audit, copy_inputs
        self._modules = list(block.modules())
        self._buffers = Buffers(self._modules)
        self._attributes = Attributes(self._modules)
        self._random = randomness.RandomState.capture(device)
        self._versions: list[tuple[Tensor, int]] = []
        self._first = arguments
        self._kept = _replica(arguments, self._keep, {})
        self._fingerprint: list[float] | None = None
        self._counters: list[tuple[nn.Module, str, Any]] = []
        self._recomputing = False

    def __call__(self, marker: Tensor) -> Any:
        if self._first is None:
            return self._again()
        (args, kwargs), self._first = self._first, None
        output = self._forward(*args, **kwargs)
        if self._audit:
            with torch_private.function_modes_off():
                self._fingerprint = _fingerprint(output)
            self._counters = [change for change in self._attributes.changed() if type(change[2]) in (int, float)]
        return output

    def _again(self) -> Any:
        if any(torch_private.version(tensor) != version for tensor, version in self._versions):
            raise InputChanged
        if self._fingerprint is None:  # no audit, or the block takes a gradient inside its first run
            return self._replay()
        held = ((*module.parameters(recurse=False), *vars(module).values()) for module in self._modules)
        state = [value for values in held for value in values if isinstance(value, Tensor) and not is_absent(value)]
        inputs = [tensor for tensor, _ in self._versions if not is_absent(tensor)]
        before, inputs_before = repr(_fingerprint(state)), repr(_fingerprint(inputs))
        if self._counters:
            self._try_later_counters()
        output = self._replay()
        if repr(_fingerprint(inputs)) != inputs_before:  # BatchNorm's kernels write with no new version
            raise InputChanged
        if repr(_fingerprint(state)) != before:
            raise self._refusal("it changes a weight or a tensor attribute in place, which would be done twice")
        self._compare(output)
        return output

    def _try_later_counters(self) -> None:
        """Recomputing advances a counter twice, which may change nothing until a warm-up ends."""
        attributes = Attributes(self._modules)
        try:
            for module, name, value in self._counters:
                vars(module)[name] = spoiled(value)
            with saved_tensors_hooks(Tensor.detach, Tensor.detach):  # hides this run from the checkpoint
                output = self._replay()
        except Exception:  # no real run has such values
            return
        finally:
            attributes.restore()
        self._compare(output)

    def _compare(self, output: Any) -> None:
        if not _agree(self._fingerprint or [], output):
            raise self._refusal("its output depends on state that truefit cannot put back, such as a Python counter")

    def _refusal(self, cause: str) -> PlanError:
        return PlanError(
            f"{self._name} cannot be recomputed: {cause}. Keep that state in a buffer, or leave recompute out."
        )

    def _replay(self) -> Any:
        args, kwargs = _replica(self._kept, self._lend, {})
        attributes = Attributes(self._modules)
        self._attributes.restore(replayed_only=True)
        self._recomputing = True
        try:
            with randomness.aside(self._random.device), self._buffers.lent():
                self._random.restore()
                return self._forward(*args, **kwargs)
        finally:
            self._recomputing = False
            attributes.restore(replayed_only=True)

    def _keep(self, tensor: Tensor) -> Tensor:
        kept = tensor.detach().clone() if self._copy_inputs else tensor.detach()
        self._versions.append((kept, torch_private.version(kept)))
        return kept.requires_grad_(tensor.requires_grad)

    def _lend(self, kept: Tensor) -> Tensor:
        tensor = kept.detach().requires_grad_(kept.requires_grad)
        if tensor.requires_grad:
            tensor.register_hook(self._trip)
        return tensor.clone() if self._copy_inputs else tensor

    def _trip(self, gradient: Tensor) -> None:
        """Nothing goes backwards through a recomputation, unless the block has leaked one of its tensors."""
        if not self._recomputing:
            raise PlanError(
                f"{self._name} cannot be recomputed: it stores a tensor outside itself, such as an auxiliary loss in "
                "a global list, which would be counted twice. Return it, or keep it in an attribute of the block."
            )


def _replica(value: Any, convert: Callable[[Tensor], Tensor], seen: dict[int, Any], depth: int = 0) -> Any:
    """A copy of the containers and objects among a block's arguments, since it may add to them, as to a KV cache."""
    if id(value) in seen:
        return seen[id(value)]
    if isinstance(value, Tensor):
        result = value if isinstance(value, nn.Parameter) else convert(value)
    elif (pairs := tree.children(value)) is not None:
        result = tree.rebuild(value, [(key, _replica(child, convert, seen, depth)) for key, child in pairs])
    elif pyg.is_graph(value):
        result = pyg.mapped(lambda part: _replica(part, convert, seen, depth), value)
    elif depth < _OBJECT_DEPTH and _is_plain_object(value):
        result = seen[id(value)] = copy.copy(value)
        if result is not value:
            vars(result).update({k: _replica(v, convert, seen, depth + 1) for k, v in vars(value).items()})
    else:
        return value
    seen[id(value)] = result
    return result


def _is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, type(torch))


def _fingerprint(output: Any) -> list[float]:
    values = [t.detach() for t in tree.tensors(output) if t.is_floating_point() and t.layout == torch.strided]
    return [rounding.norm(part) for t in values for part in (t, t.flatten()[::7])]


def _agree(before: list[float], output: Any) -> bool:
    tensors = tree.tensors(output)
    device = tensors[0].device if tensors else randomness.CPU
    # Some kernels of a GPU add in another order each time.
    allowed = rounding.tolerance(rounding.coarsest_epsilon((t.dtype for t in tensors), device)) / 100
    after = _fingerprint(output)
    if len(before) != len(after):
        return False
    return all(abs(a - b) <= allowed * a or repr(a) == repr(b) for a, b in zip(before, after, strict=True))
