"""Split calls: the step runs once, on the whole batch, and its calls of modules run in checkpointed micro-batches.

A call that mixes rows, or has an effect beside its result, runs whole, and the calls inside it are tried.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError, checkpoint

from truefit.core import rounding, tf32, torch_private
from truefit.core.errors import TruefitError
from truefit.core.failures import is_out_of_memory
from truefit.core.plan import Plan
from truefit.core.protocols import is_metric_object
from truefit.core.randomness import RandomState
from truefit.core.state import Snapshot
from truefit.core.structure import find_blocks, forward_replaced
from truefit.distributed.batch_norm import batch_norms
from truefit.distributed.mesh import Retry
from truefit.engine.head.layer import find_head
from truefit.engine.microbatch.call_parts import Arguments, Dims, joined, tensors_in
from truefit.engine.microbatch.call_study import CallStudy, Cut, has_effects, snapshot_of
from truefit.engine.microbatch.masks import Masks, Noise
from truefit.engine.microbatch.study import Room
from truefit.engine.tracing.sites import NumberChanges, Sites, first_new


class SplitCalls:
    """Outside `applied`, the model has no trace of it.

    Attributes:
        split: the modules of which a call has been split.
        masks: those of the last pass, if it drew any.
    """

    name = "split calls"

    def __init__(self, model: nn.Module, plan: Plan, room: Room, check_rows: int) -> None:
        self._model, self._room, self._check_rows = model, room, check_rows
        self._head = find_head(model) if plan.chunked_loss else None
        self._cuts: dict[Hashable, Cut | None] = {}
        self._fresh: set[Hashable] = set()
        self._compared_at: dict[Hashable, dict[Dims, int]] = {}
        self._decided: dict[Hashable, Cut | None] = {}
        self._parameters: set[int] = set()
        self._unrepeatable: set[nn.Module] = set()
        self._numbers = NumberChanges()
        self._replayed: nn.Module | None = None
        self._rows = self._size = self._depth = 0
        self._studying = self._audit = False
        self.split: set[nn.Module] = set()
        self.masks: Masks | None = None

    def begin(self, *, check: bool) -> None:
        self._fresh.clear()
        self._audit = check or self._room.device.type == "cpu"
        if check:
            self._cuts.clear()

    @contextmanager
    def applied(self, rows: int, size: int) -> Iterator[None]:
        """For the forward and the backward pass of a batch of so many rows."""
        self._rows, self._size, self.masks = rows, size, None
        self._parameters = set(map(id, self._model.parameters()))
        with ExitStack() as stack:
            stack.callback(self._decided.clear)
            stack.enter_context(torch_private.eager())
            for module in self._candidates():
                wrapper = functools.wraps(module.forward)(functools.partial(self._call, module, module.forward))
                stack.enter_context(forward_replaced(module, wrapper))
            yield

    @contextmanager
    def backwards(self) -> Iterator[None]:
        """For the backward pass. A call that does not do again what it did the first time runs whole from now on."""
        self._replayed = None
        try:
            with self._masked():  # a checkpoint inside a micro-batch draws its masks again
                yield
        except CheckpointError:
            if self._replayed is None or self._replayed in self._unrepeatable:
                raise
            self._unrepeatable.add(self._replayed)
            raise Retry from None

    def _masked(self) -> AbstractContextManager[None]:
        return nullcontext() if self.masks is None else self.masks.on()

    def batch_norm(self) -> str | None:
        """The name of one that takes its statistics from the rows."""
        training = {module for module in batch_norms(self._model) if module.training}
        return next((name for name, module in self._model.named_modules() if module in training), None)

    def saves_nothing(self) -> bool:
        """Whether every block has a BatchNorm, and no part with weights that is free of one."""
        norms = {module for module in batch_norms(self._model) if module.training}
        if not norms:
            return False
        parts = {part for part in self._candidates() if norms.isdisjoint(part.modules()) and [*part.parameters()]}
        blocks = [set(block.modules()) for block in find_blocks(self._model).values()]
        return all(block & norms and not block & parts for block in blocks)

    def _candidates(self) -> Iterator[nn.Module]:
        """A single layer keeps little for its backward pass, and nothing that a BatchNorm after it would not."""
        layers_count = self.batch_norm() is None
        for module in self._model.modules():
            is_layer = type(module).__module__.startswith("torch.nn.") and not any(True for _ in module.children())
            if is_layer and not isinstance(module, nn.RNNBase):
                if layers_count and module is not self._head and any(True for _ in module.parameters()):
                    yield module
            elif not (isinstance(module, torch.jit.ScriptModule) or is_metric_object(module)):
                yield module

    def _call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._studying or not torch_private.can_replay():
            return forward(*args, **kwargs)
        with torch_private.function_modes_off():
            arguments = Arguments(args, kwargs)
            kind = (module, arguments.form(), torch.is_grad_enabled())
            # Whatever recomputes this call must find it run in the same way.
            call = (kind, tuple(tensor.shape for tensor in arguments.tensors if not tensor.is_nested))
        if self._depth or torch_private.in_backward():
            self._decided.setdefault(call, None)
        cut = self._decided.get(call)
        if not torch_private.in_backward() and not self._depth and (cut or call not in self._decided):
            kind = (*kind, tuple(inner.training for inner in module.modules()))  # type: ignore[assignment]
            cut = self._decided[call] = self._cut_of(kind, module, forward, arguments)
        return forward(*args, **kwargs) if cut is None else self._in_parts(kind, module, forward, arguments, cut)

    def _cut_of(self, kind: Hashable, module: nn.Module, forward: Callable[..., Any], given: Arguments) -> Cut | None:
        # Weights that `functional_call` has lent are gone when the call is recomputed.
        if not self._parameters.issuperset(map(id, module.parameters())) or _has_hooks_inside(module):
            return None
        if module in self._unrepeatable:
            return None
        if kind not in self._cuts:
            ways = [way for way in given.ways_to_cut(self._rows) if given.rows(way) > self._size]
            if not ways:
                return None
            rows = given.rows(ways[0])
            study = CallStudy(module, forward, given, self._room, self._check_rows, self._sizes(rows)[0])
            self._studying = True
            try:
                self._cuts[kind] = study.find(ways, self._compared_at.setdefault(kind, {}))
            finally:
                self._studying = False
            self._fresh.add(kind)
        cut = self._cuts[kind]
        return cut if cut and given.rows(cut.dims) > self._size else None

    def _sizes(self, rows: int) -> list[int]:
        """A call may get more rows than the batch has, such as all its tokens."""
        count = math.ceil(rows / max(self._size, math.ceil(rows * self._size / self._rows)))
        return [rows // count + (number < rows % count) for number in range(count)]

    def _in_parts(self, kind: Hashable, module: nn.Module, forward: Any, arguments: Arguments, cut: Cut) -> Any:
        modules, device, sizes = list(module.modules()), self._room.device, self._sizes(arguments.rows(cut.dims))
        with torch_private.function_modes_off():
            start = snapshot_of(modules, device)
            given = snapshot_of([], device, (arguments.args, arguments.kwargs))
        noise = None
        if cut.draws:
            self.masks = self.masks or Masks(self._room.for_masks())
            noise = Noise(self.masks, cut.draws, sizes)
        call, outputs, sites = arguments.caller(forward), [], Sites(cut.sites)
        try:
            for number, tensors in enumerate(arguments.parts(cut.dims, sizes)):
                with noise.of(number) if noise else nullcontext():
                    part = _Part(functools.partial(self._inside, module, call), modules, start, sites, self._audit)
                    outputs.append(part.run(tensors))
                torch.clear_autocast_cache()  # or the weights' gradients would add up in 16 bits
                if any(start.attributes.changed()):  # a later part might change it back
                    break
            with torch_private.function_modes_off():
                is_known = not (first_new(sites.log.sites, cut.sites) or has_effects(start) or has_effects(given))
            if is_known and self._numbers.call_for_a_check(sites.log, just_checked=kind in self._fresh):
                is_known = self._still_holds(kind, module, forward, arguments, cut)
            if is_known:
                self.split.add(module)
                return joined(outputs, cut.output_dims, cut.output_ndims)
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, TruefitError | Retry) or torch_private.in_backward():
                raise
        # The call has done what its study did not. It is studied again, and if that has just been done, runs whole.
        start.restore()
        given.restore()
        if kind not in self._cuts or (kind in self._fresh and self._cuts[kind] is cut):
            self._cuts[kind] = None
        elif self._cuts[kind] is cut:
            del self._cuts[kind], self._compared_at[kind]
        raise Retry

    def _still_holds(self, kind: Hashable, module: nn.Module, forward: Any, arguments: Arguments, cut: Cut) -> bool:
        """Studies the call again in mid-step, which spares the step a second run if nothing has changed."""
        del self._cuts[kind], self._compared_at[kind]
        now = self._cut_of(kind, module, forward, arguments)
        return now is not None and (now.dims, now.output_dims, now.draws) == (cut.dims, cut.output_dims, cut.draws)

    def _inside(self, module: nn.Module, call: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> Any:
        self._depth, self._replayed = self._depth + 1, module
        try:
            with self._masked():
                return call(tensors)
        finally:
            self._depth -= 1


class _Part:
    """One micro-batch of a call: run now, and again from the same state in the backward pass."""

    def __init__(
        self,
        call: Callable[[list[Tensor]], Any],
        modules: list[nn.Module],
        start: Snapshot,
        sites: Sites,
        audit: bool,
    ) -> None:
        self._call, self._modules, self._start, self._audit = call, modules, start, audit
        self._sites: Sites | None = sites
        self._random = RandomState.capture(start.random.device)
        self._modes = [module.training for module in modules]
        self._failure: list[BaseException] = []
        self._norms: list[float] = []

    def run(self, tensors: list[Tensor]) -> Any:
        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False, "early_stop": not self._audit}
        output = checkpoint(self, *tensors, **options) if torch.is_grad_enabled() else self(*tensors)
        if self._failure:
            raise self._failure.pop()
        return output

    def __call__(self, *tensors: Tensor) -> Any:
        if (sites := self._sites) is None:
            return self._again(list(tensors))
        self._sites = None
        try:
            with sites:
                output = self._call(list(tensors))
        except BaseException as error:  # torch 2.11 would leave the checkpoint's hooks on
            self._failure.append(error)
            return None
        self._norms = self._norms_of(output) if torch.is_grad_enabled() else []
        return output

    def _again(self, tensors: list[Tensor]) -> None:
        device = self._random.device
        with torch_private.function_modes_off():
            now, modes = snapshot_of(self._modules, device), [module.training for module in self._modules]
            self._start.restore()
        self._random.restore()
        self._set_modes(self._modes)
        try:
            output = self._call(tensors)
        finally:
            self._set_modes(modes)
            with torch_private.function_modes_off():
                now.restore()
        dtypes = [tensor.dtype for tensor in tensors_in(output)]
        allowed = rounding.tolerance(rounding.coarsest_epsilon(dtypes, tf32=tf32.may_run(device, self._modules))) / 10
        for before, after in zip(self._norms, self._norms_of(output), strict=True):
            if not (math.isclose(before, after, rel_tol=allowed) or repr(before) == repr(after)):
                raise CheckpointError(f"A {type(self._modules[0]).__name__} gave another result when it was run again.")

    def _set_modes(self, modes: list[bool]) -> None:
        for module, mode in zip(self._modules, modes, strict=True):
            if module.training != mode:
                module.training = mode

    def _norms_of(self, output: Any) -> list[float]:
        if not self._audit:
            return []
        with torch_private.function_modes_off(), torch.no_grad():
            values = [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]
            return [rounding.norm(part) for tensor in values for part in (tensor, tensor.flatten()[::7])]


def _has_hooks_inside(module: nn.Module) -> bool:
    """A hook of the user's must fire once, on the whole batch. Those of transformers are followed."""
    hooks = (hook for inner in module.modules() if inner is not module for hook in torch_private.module_hooks(inner))
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)
