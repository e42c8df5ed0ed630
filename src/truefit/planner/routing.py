"""Finding a model's Route: a pass of a few rows that follows where each value comes from.

It reads one weight at a time and keeps nothing for a backward pass, so it needs no room for the whole model.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from truefit.batches.batch import Batch
from truefit.core import auxiliary, torch_private, tree
from truefit.core.absent import is_absent
from truefit.core.copy_on_write import weights_guarded
from truefit.core.errors import PlanError
from truefit.core.failures import is_about_shapes
from truefit.core.modes import switch_computes
from truefit.core.randomness import RandomState
from truefit.core.state import Attributes, Buffers, Snapshot, modes_kept, modules_of
from truefit.core.structure import find_blocks, forward_replaced
from truefit.core.torch_private import TorchDispatchMode, operator_name, storages, written_arguments
from truefit.distributed.local_weights import Originals
from truefit.distributed.route import Call, Origin, Route, Segment
from truefit.engine.device_asserts import checked_on_host
from truefit.engine.microbatch.leftovers import spoiled
from truefit.engine.objective import Objective
from truefit.engine.quiet import Quiet
from truefit.memory.costs import flops_of
from truefit.planner.batch_shape import BatchShape

_ROWS = 2
_FLOPS_FOR_A_BYTE = 10
_STEERING = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def find_route(objective: Objective, originals: Originals, batch_shape: BatchShape) -> tuple[Route, Batch]:
    """The Route, and the rows that it was found on."""
    sample = batch_shape.stand_in(min(_ROWS, batch_shape.rows))
    try:
        return _follow(objective, originals, sample, batch_shape.validation), sample
    except Exception as error:
        if sample.rows == batch_shape.rows or not is_about_shapes(error):
            raise
    sample = batch_shape.stand_in(batch_shape.rows)
    return _follow(objective, originals, sample, batch_shape.validation), sample


@contextmanager
def quiet_trial(objective: Objective, *, validation: bool) -> Iterator[Quiet]:
    """A pass with randomness off, that leaves no trace."""
    modules = modules_of(objective.task)
    start = Snapshot.of(objective.task, objective.device)
    try:
        with modes_kept(modules), torch.set_grad_enabled(not validation), weights_guarded(objective.task.model):
            if validation and switch_computes(objective.task.model):
                raise PlanError(
                    "A module's train() or eval() computes with weights, and with stages or shard no process has "
                    "them all. Give a plan with replicas and no shard, or leave val_data out."
                )
            with Quiet() as quiet:
                yield quiet
    finally:
        start.restore()


def _follow(objective: Objective, originals: Originals, sample: Batch, validation: bool) -> Route:
    model, start = objective.task.model, RandomState.capture()
    origins = _Origins(model, originals)
    with quiet_trial(objective, validation=validation), ExitStack() as stack:
        for name, block in find_blocks(model).items():
            stack.enter_context(forward_replaced(block, origins.wrap(name, block, block.forward)))
        with origins, saved_tensors_hooks(origins.note_kept, origins.unpack):
            loss = objective.run(sample).loss().item()
        origins.note_writes()
        late = origins.late_attributes()
        random = origins.permuted or RandomState.capture().host_draws_since(start)
    nbytes = max(sum(sample.sizes), sample.rows)
    known = None if random or not math.isfinite(loss) else loss
    read = next(
        (name for name, spoil in late if _is_read(objective, originals, sample, validation, spoil, known)), None
    )
    return Route(origins.segments, sample.rows, nbytes, origins.read_outside, known, validation, read)


def _is_read(
    objective: Objective,
    originals: Originals,
    sample: Batch,
    validation: bool,
    spoil: Callable[[], Any],
    loss: float | None,
) -> bool:
    with quiet_trial(objective, validation=validation), Streamed(originals), torch.no_grad():
        spoil()
        try:
            with checked_on_host(objective.device):
                return loss is not None and not math.isclose(objective.run(sample).loss().item(), loss, rel_tol=1e-3)
        except Exception:  # no real run has such values
            return False


class Streamed(TorchDispatchMode):
    """Gives each operator the values of the absent weights that it reads, for just that long."""

    def __init__(self, originals: Originals) -> None:
        super().__init__()
        self._originals = originals
        self._absent = {p.untyped_storage(): name for name, p in originals.parameters.items()}
        self._weights: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary(self._absent)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree.map_tensors(self._with_values, (args, kwargs or {}))
        return op(*args, **kwargs)

    def _with_values(self, tensor: Tensor) -> Tensor:
        if not is_absent(tensor) or (name := self._absent.get(tensor.untyped_storage())) is None:
            return tensor
        values = self._originals.read(name)
        self._weights[values.untyped_storage()] = name
        return values


class _Origins(Streamed):
    def __init__(self, model: nn.Module, originals: Originals) -> None:
        super().__init__(originals)
        self.segments, self.read_outside, self.permuted = [Segment()], set[str](), False
        self._call: Call | None = None
        self._calls: Counter[str] = Counter()
        self._own: set[str] = set()
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._buffers = {s: name for name, buffer in model.named_buffers() for s in storages(buffer)}
        self._origins: WeakKeyDictionary[torch.UntypedStorage, frozenset[Origin]] = WeakKeyDictionary()
        self._kept: WeakSet[torch.UntypedStorage] = WeakSet()
        inside = {module for block in find_blocks(model).values() for module in block.modules()}
        self._outside = {module: path for path, module in model.named_modules() if module not in inside}
        self._buffers_before, self._attributes = Buffers(self._outside), Attributes(())

    def note_writes(self) -> None:
        with torch_private.modes_off():
            self.segments[-1].writes = {self._path(module, name) for module, name in self._buffers_before.changes()}
            self._buffers_before = Buffers(self._outside)
        if len(self.segments) == 1:
            self._attributes = Attributes(self._outside)

    def late_attributes(self) -> list[tuple[str, Callable[[], Any]]]:
        """The numbers that have changed since the first block, each with a way to falsify it."""
        return [
            (self._path(module, name), partial(vars(module).__setitem__, name, spoiled(value)))
            for module, name, value in self._attributes.changed()
            if type(value) in (int, float)
        ]

    def _path(self, module: nn.Module, name: str) -> str:
        return f"{self._outside[module]}.{name}".lstrip(".")

    def wrap(self, name: str, block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def followed(*args: Any, **kwargs: Any) -> Any:
            self.note_writes()
            segment = self.segments[-1]
            segment.call = self._call = Call(name, self._calls[name])
            self._calls[name] += 1
            self._own = {self._names[parameter] for parameter in block.parameters()}
            segment.inputs = sum(tensor.nbytes for tensor in _dense((args, kwargs)) if tensor.is_floating_point())
            with auxiliary.noted(block) as terms:
                # A copy has memory of its own, which tells it from what the block passes on by other ways.
                output = tree.map_tensors(Tensor.clone, forward(*args, **kwargs))
            segment.outputs = sum(tensor.nbytes for tensor in _dense(output))
            self._set(tree.tensors(output), frozenset([Origin("output", segment.call)]))
            self._set([term for _, term in terms], frozenset())  # they are always sent on
            self._call, self._own = None, set()
            self.segments.append(Segment())
            return output

        return followed

    def note_kept(self, tensor: Tensor) -> Tensor | None:
        for storage in storages(tensor):
            if storage not in self._weights and storage not in self._kept:
                self._kept.add(storage)
                self.segments[-1].kept[self._call is not None] += storage.nbytes()
        return None

    @staticmethod
    def unpack(_: None) -> Tensor:
        raise PlanError(
            "The step takes a gradient of its own, as for a gradient penalty, which cannot go through stages or "
            "shards. Use replicas alone."
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, segment = operator_name(op), self.segments[-1]
        shape_only = name.startswith("new_") or name.endswith("_like")
        args, kwargs = tree.map_tensors(self._with_values, (args, kwargs or {}))
        read = (
            [] if shape_only else [storage for tensor in tree.tensors((args, kwargs)) for storage in storages(tensor)]
        )
        weights = {self._weights[storage] for storage in read if storage in self._weights}
        origins = frozenset(Origin("weight", weight) for weight in weights)
        origins = origins.union(*(self._origins.get(storage, ()) for storage in read))
        result = op(*args, **kwargs)

        self.read_outside |= weights - self._own
        self.permuted |= name == "randperm"
        segment.reads |= origins
        segment.buffers |= {self._buffers[storage] for storage in read if storage in self._buffers}
        if self._call is None and any(tag in op.tags for tag in _STEERING) and not _is_plain_indexing(name, args):
            segment.read_in_python |= origins
        written = tree.tensors(list(written_arguments(op, args, kwargs)))
        made = [tensor for tensor in tree.tensors(result) if not set(storages(tensor)) & set(read)]
        self._set([*made, *written], origins if self._call is None else frozenset([Origin("inside", self._call)]))
        if sizes := [tensor.nbytes for tensor in _dense([*made, *written])]:
            segment.largest, segment.operators = max(segment.largest, *sizes), segment.operators + 1
            segment.work += flops_of(name, args, tree.tensors(result)) + _FLOPS_FOR_A_BYTE * sum(sizes)
        return result

    def _set(self, tensors: list[Tensor], origins: frozenset[Origin]) -> None:
        for tensor in tensors:
            for storage in storages(tensor):
                self._origins[storage] = origins


def _dense(value: Any) -> list[Tensor]:
    return [tensor for tensor in tree.tensors(value) if tensor.layout == torch.strided and not tensor.is_nested]


def _is_plain_indexing(name: str, args: Any) -> bool:
    """The shape of its result depends on values only if a mask is among the indices."""
    return name == "index" and all(index is None or index.dtype != torch.bool for index in args[1])
