"""Calling an operator under a Plan, with the Engine's own activation checkpointing and compilation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from truefit.batches.batch import Batch
from truefit.core import torch_private
from truefit.core.devices import autocast
from truefit.core.errors import PlanError
from truefit.core.plan import Plan
from truefit.core.structure import find_blocks
from truefit.engine.activation_checkpoint import ActivationCheckpointing
from truefit.engine.levers.compile import Compiler
from truefit.testing.operators.subject import Subject
from truefit.testing.operators.values import named_tensors, with_tensors

_MOST_VERSIONS = 256  # a test suite meets one class in many forms, and past torch's limit of 8 it would run eagerly


class Execution:
    def __init__(self, subject: Subject, plan: Plan, device: torch.device) -> None:
        if plan.layers_per_stage or plan.replicas > 1 or plan.shard:
            raise PlanError(f"op_harness runs in one process, and {plan} needs more. Put op in a Task and verify that.")
        self._subject, self._plan, self._device = subject.to(device), plan, device
        self.recomputer = ActivationCheckpointing(subject, device, keeps_state=False)
        self.recomputer.choose(plan.recompute, whole=plan.recompute is True)
        in_blocks = plan.recompute and plan.recompute is not True
        compiled = list(find_blocks(subject).values()) if in_blocks else [subject]
        self._compiler = Compiler(compiled if plan.compile else [], device)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The backward pass belongs inside too."""
        with torch_private.compiled_versions(_MOST_VERSIONS if self._plan.compile else None), self._compiler.applied():
            try:
                with self.recomputer.applied(audit=True):
                    yield
            except (PlanError, CheckpointError) as error:
                if not self._plan.recompute or not (isinstance(error, CheckpointError) or "recomputed" in str(error)):
                    raise
                cause = str(error).partition("\n")[0].replace("The model", "op")
                raise AssertionError(f"MISMATCH: op does something else when it is recomputed. {cause}") from error

    def __call__(self, inputs: tuple[Any, ...]) -> Any:
        with autocast(self._device, self._plan.precision):
            if self._plan.micro_batch is None:
                return self._subject(*inputs)
            micro_batches = Batch({"inputs": dict(enumerate(inputs))}).split(self._plan.micro_batch)
            outputs = [self._subject(*micro_batch.data["inputs"].values()) for micro_batch in micro_batches]
        return outputs[0] if len(outputs) == 1 else _joined(outputs)


def _joined(outputs: list[Any]) -> Any:
    columns = [named_tensors(output, "output") for output in outputs]

    def join(name: str, _: Tensor) -> Tensor:
        parts = [column.get(name) for column in columns]
        if any(part is None or part.ndim == 0 or part.shape[1:] != columns[0][name].shape[1:] for part in parts):
            raise PlanError(
                f"micro_batch needs one result for each row, along the first dimension, and {name} is not that. "
                "Leave micro_batch out, or put op in a Task and verify that."
            )
        return torch.cat([column[name] for column in columns])

    return with_tensors(outputs[0], join, "output")
