"""The plain PyTorch loop that defines the right answer. It shares no code with the Engine."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from truefit.batches.batch import Batch
from truefit.batches.batch_dim import as_given
from truefit.core import auxiliary
from truefit.core.devices import autocast
from truefit.core.state import Snapshot, modules_of
from truefit.integrations.pyg import structure as pyg
from truefit.integrations.pyg import targets as graph_targets
from truefit.task import Task

_FP16_SCALE = 2.0**16


class Reference:
    def __init__(
        self, task: Task, precision: str | None, device: torch.device, optimizer: Optimizer, scheduler: Any
    ) -> None:
        self._task, self._precision, self._device = task, precision, device
        self.optimizer, self._scheduler = optimizer, scheduler
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        self._parameters = list(dict.fromkeys([*task.model.parameters(), *held]))
        self._scale = _FP16_SCALE if precision == "fp16" else 1.0

    def backward(self, batch: Batch, factor: float = 1) -> float:
        """Leaves the whole batch's gradient in `.grad`, and returns its loss. `factor` changes only its rounding."""
        start = Snapshot(modules_of(self._task), self._device)
        while True:
            for parameter in self._parameters:
                parameter.grad = None
            with autocast(self._device, self._precision):
                with auxiliary.LossTerms(self._task.model) as terms:
                    loss = self._loss(as_given(batch.on(self._device), self._task.batch_dim))
                if terms:
                    loss = loss + sum(terms)
            if not math.isfinite(value := loss.item()):
                return value
            (loss * (self._scale * factor)).backward()
            gradients = [p.grad for p in self._parameters if p.grad is not None]
            if self._scale == 1 or all(gradient.to_dense().isfinite().all() for gradient in gradients):
                for gradient in gradients:
                    gradient /= self._scale * factor
                return value
            self._scale /= 2
            start.restore()

    def update(self) -> None:
        if self._task.clip_norm is not None:
            gradients = [p.grad.to_dense() for p in self._parameters if p.grad is not None]
            nn.utils.clip_grads_with_norm_(self._parameters, self._task.clip_norm, nn.utils.get_total_norm(gradients))
        self.optimizer.step()
        each_update = self._task.scheduler_interval == "update" and not isinstance(self._scheduler, ReduceLROnPlateau)
        if self._scheduler is not None and each_update:
            self._scheduler.step()

    def _loss(self, data: Any) -> Tensor:
        task = self._task
        if task.loss is not None:
            inputs, target = (data, graph_targets.target_of(data)) if pyg.is_graph(data) else data
            output = task.model(inputs)
            output = output if isinstance(output, Tensor) else getattr(output, "logits", output)
            return task.loss(graph_targets.scored(output, data), target)
        if task.step is not None:
            result = task.step(task.model, data)
            result = result["loss"] if isinstance(result, Mapping) else result
            return result[0] / result[1] if isinstance(result, tuple) else result
        output = task.model(**data)
        return output["loss"] if isinstance(output, Mapping) else output.loss
