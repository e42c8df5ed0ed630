"""Putting a Task's weights, gradients, optimizer state and activations where its plan says."""

import gc
import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from truefit.core import torch_private
from truefit.core.absent import Offloaded
from truefit.core.errors import PlanError
from truefit.core.plan import Plan
from truefit.core.protocols import roots_of
from truefit.engine.activation_checkpoint import ActivationCheckpointing
from truefit.memory import gauge, heap
from truefit.offload.activations import Activations
from truefit.offload.moving import can_move_out, is_worth_offloading, move_in, move_out, offloaded
from truefit.offload.optimizer import NewStateOffloaded, needs_all_at_once, state_of
from truefit.offload.storage import Tier
from truefit.offload.tensor import OffloadedTensor
from truefit.task import Task

_ADAPTERS_SHARE = 0.1  # of the weights. Trained ones that are fewer stay in memory, where any library can save them


class Offloading:
    """A Runner and its probes share one. `parameters` are all that the Engine gives gradients to.

    Attributes:
        only_frozen: whether another library steps and saves what is trained, which must then stay in memory.
        activations: those of the last pass that has offloaded any.
    """

    def __init__(self, task: Task, parameters: Iterable[Tensor], optimizer: Optimizer, tier: Tier) -> None:
        self._task, self._parameters, self._optimizer, self.tier = task, list(parameters), optimizer, tier
        self._kinds: tuple[str, ...] | None = None
        self.sources: dict[Tensor, OffloadedTensor] = {}  # of weights that have been loaded from their files
        self.only_frozen, self.activations = False, Activations(tier)

    def require_possible(self, plan: Plan) -> None:
        if plan.processes > 1 or plan.compile:
            other = "compile" if plan.compile else "stages or replicas"
            raise PlanError(f"offload cannot be combined with {other}. Leave one of them out.")
        if self.only_frozen and {"gradients", "optimizer"} & set(plan.offload):
            raise PlanError(
                'Another library steps the optimizer, so only "weights" and "activations" can be offloaded.'
            )
        if "optimizer" in plan.offload and (name := needs_all_at_once(self._optimizer)):
            raise PlanError(
                f"The state of {name} cannot be offloaded, since it cannot step a part of its parameters at a time. "
                'Leave "optimizer" out of offload, or use another optimizer.'
            )

    def weights(self) -> list[Tensor]:
        """Those that "weights" stands for."""
        return [w for w in weights_to_offload(self._task) if not (self.only_frozen and w.requires_grad)]

    def has_a_source(self, weight: Tensor) -> bool:
        """Whether it is read from a file of the user's, or has been loaded from one."""
        return weight in self.sources or (isinstance(weight, Offloaded) and bool(weight.backing.sources))

    def settle(self, kinds: tuple[str, ...], *, loads: bool = True) -> None:
        """What is to be offloaded leaves first, and so makes room. Unless it `loads`, nothing comes back."""
        if kinds != self._kinds:
            self._settle_state(kinds, loads=False)
            self.settle_weights(kinds, loads=loads)
            self._settle_state(kinds, loads=loads)
            self._kinds = kinds if loads else None

    def settle_weights(self, kinds: tuple[str, ...], *, loads: bool = True) -> None:
        leaving = self.weights() if "weights" in kinds else []
        self.move_out(leaving)
        staying = set(all_weights(self._task)).difference(leaving)
        for weight in (weight for weight in staying if isinstance(weight, OffloadedTensor)):
            weight.backing.tier = self.tier
            if loads:
                if weight.backing.sources:
                    self.sources[weight] = weight.detach().clone()  # type: ignore[assignment]
                move_in(weight)
        self.tier.release()

    def move_out(self, weights: Iterable[Tensor]) -> None:
        weights = list(weights)
        if not all(isinstance(weight, OffloadedTensor) or can_move_out(weight) for weight in weights):
            gc.collect()  # what is left of a probe may still refer to them
        for weight in weights:
            move_out(weight, self.tier, self.sources.pop(weight, None))

    def unsettle(self) -> None:
        self._kinds = None

    @contextmanager
    def training_pass(
        self, kinds: tuple[str, ...], checkpointing: ActivationCheckpointing | None = None
    ) -> Iterator[None]:
        with ExitStack() as stack:
            for parameter in self._parameters if "gradients" in kinds else ():
                if parameter.requires_grad and is_worth_offloading(parameter):
                    with torch_private.modes_off(), torch.enable_grad():
                        node = get_gradient_edge(parameter).node
                    # On the node, so it follows the user's hooks and is not silenced with them.
                    gradient = _Gradient(parameter, self.tier)
                    stack.callback(id, node)  # which keeps it alive, or autograd would make another
                    stack.enter_context(node.register_prehook(gradient.note_whether_new))
                    stack.enter_context(node.register_hook(gradient.offload))
            self.activations = Activations(self.tier)
            if "activations" in kinds:
                stack.enter_context(self.activations.offloaded())
                if checkpointing is not None:
                    stack.callback(setattr, checkpointing, "activations", None)
                    checkpointing.activations = self.activations
            yield

    @contextmanager
    def optimizer_step(self, kinds: tuple[str, ...]) -> Iterator[None]:
        with self.tier.caching(), NewStateOffloaded(self.tier) if "optimizer" in kinds else nullcontext():
            yield
        self._settle_state(kinds)

    def _settle_state(self, kinds: tuple[str, ...], *, loads: bool = True) -> None:
        for tensor in state_of(self._optimizer):
            if "optimizer" in kinds:
                move_out(tensor, self.tier)
            elif loads:
                move_in(tensor)


class _Gradient:
    """One that the user has a hold on stays in memory, where their changes to it count."""

    def __init__(self, parameter: Tensor, tier: Tier) -> None:
        self._parameter, self._tier, self._is_new = parameter, tier, False

    def note_whether_new(self, *_: Any) -> None:
        with torch_private.function_modes_off():
            self._is_new = self._parameter.grad is None

    def offload(self, *_: Any) -> None:
        with torch_private.function_modes_off():
            parameter, gradient = self._parameter, self._parameter.grad
            if self._is_new and type(gradient) is Tensor and is_worth_offloading(gradient) and gradient.is_leaf:
                parameter.grad = stored = offloaded(gradient, self._tier)
                stored.backing.is_gradient, plain = True, weakref.ref(gradient)
                del gradient
                if (kept := plain()) is not None:
                    parameter.grad = kept


def all_weights(task: Task) -> list[Tensor]:
    return list(dict.fromkeys(weight for root in roots_of(task).values() for weight in root.parameters()))


def weights_to_offload(task: Task) -> list[Tensor]:
    weights = [weight for weight in all_weights(task) if is_worth_offloading(weight)]
    trained = sum(weight.nbytes for weight in weights if weight.requires_grad)
    are_adapters = trained < _ADAPTERS_SHARE * sum(weight.nbytes for weight in weights)
    return [weight for weight in weights if not (weight.requires_grad and are_adapters)]


@contextmanager
def weights_lent(task: Task, tier: Tier, memory: int | None, plan: Plan | None) -> Iterator[None]:
    """Around moving a model to its device. Weights that may have no room there arrive offloaded.

    Afterwards each weight that was in memory is there again.
    """
    resident = [weight for weight in all_weights(task) if not isinstance(weight, Offloaded)]
    arriving = sum(weight.nbytes for weight in resident if weight.device not in (tier.device, torch.device("meta")))
    room = min(gauge.free(tier.device), memory or math.inf) if arriving else 0
    if arriving and ("weights" in plan.offload if plan else arriving > room / 2):
        for weight in weights_to_offload(task):
            move_out(weight, tier)
    try:
        yield
    finally:
        tier.release()
        bring_back(resident)


def bring_back(weights: Iterable[Tensor]) -> None:
    """When a run has ended, and nothing keeps the heap's holes from adding to them."""
    if away := [weight for weight in weights if isinstance(weight, Offloaded)]:
        with heap.set_to(away[0].device, "lean"):
            for weight in away:
                move_in(weight)
