"""TRL's trainers, which keep metrics in `compute_loss`, and so take split calls. Plain SFT is accumulated."""

import sys
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from truefit.attaching.attachment import Job
from truefit.attaching.libraries import base_of, derives_from
from truefit.attaching.step import Forward, deferred
from truefit.attaching.token_head import token_statistics
from truefit.attaching.transformers import TransformersAttachment, ddp_in, through
from truefit.core import torch_private
from truefit.core.plan import Plan
from truefit.engine.microbatch.tracker import Tracker
from truefit.engine.repeated_blocks import is_stock
from truefit.integrations.lightning.stand_in import lent

_PAIRED = ("DPOTrainer", "RewardTrainer")

_COLUMNS = ("input_ids", "labels", "attention_mask")


class TrlAttachment(TransformersAttachment):
    _has_chunked = False

    @property
    def plan(self) -> Plan | None:
        plan = super().plan
        return replace(plan, chunked_loss=True) if plan and self._given is None and self._has_chunked else plan

    def _job(self, forward: Forward, inputs: Any, kind: Hashable) -> Job:
        if any(derives_from(self._trainer, name, "trl") for name in _PAIRED) and isinstance(inputs, Mapping):
            job = super()._job(lambda pairs: forward(_stacked(pairs)), _as_pairs(inputs), kind)
        else:
            job = super()._job(forward, inputs, kind)
        if self._given is None or self._given.micro_batch or self._given.chunked_loss:
            # TRL's own chunks take 0.5 GB each, and on a CPU they cover padding and prompts too.
            utilities = sys.modules["trl.trainer.utils"]
            head = SimpleNamespace(apply=partial(self._head, utilities._ChunkedLogProbFunction))
            job.contexts.append(lent(utilities, {"_ChunkedLogProbFunction": head, "_use_triton": lambda _: True}))
        return job

    def _head(
        self,
        own: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        temperature: float,
        chunk: int,
        cap: float | None,
        scale: float,
        wanted: tuple[str, ...],
        *ids: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        if cap is not None or any(each is not None for each in ids):
            return own.apply(hidden, weight, bias, labels, temperature, chunk, cap, scale, wanted, *ids)
        self._has_chunked = True
        return *token_statistics(hidden, weight, bias, labels, scale / temperature, wanted), None

    def _training_loss(self, method: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs.get("return_outputs") or not self._sums_over_tokens(method):
            return super()._training_loss(method, model, inputs, *args, **kwargs)
        return method(partial(self._summed, model, kwargs.get("num_items_in_batch")), inputs, **kwargs)

    def _sums_over_tokens(self, method: Callable[..., Any]) -> bool:
        """Whether `compute_loss` is the one of SFTTrainer, and will use nothing of the model's output but its sums."""
        trainer, sft = self._trainer, base_of(self._trainer, "SFTTrainer", "trl")
        if sft is None or getattr(method, "__func__", None) is not sft.compute_loss:
            return False
        others = (trainer.compute_loss_func, trainer.label_smoother, trainer.aux_loss_enabled)
        return trainer.args.loss_type == "nll" and not any(others)

    def _summed(self, model: Any, items: Tensor | None, **inputs: Any) -> SimpleNamespace:
        """Stands for the model in that `compute_loss`, which runs once, and gets each output as its sum."""
        trainer, ddp, sums = self._trainer, ddp_in(model), SimpleNamespace()

        is_plain = {name for name, value in inputs.items() if isinstance(value, Tensor)} == set(_COLUMNS)
        is_plain = is_plain and is_stock(trainer.model)

        def forward(batch: Any) -> Tensor:
            # Watching each torch call takes a tenth of the time, and stock code has no line that a check has not seen.
            with torch_private.function_modes_off() if is_plain and not _is_tracked() else nullcontext():
                output = trainer.model(**batch)
            rows = 0 * batch["input_ids"][:, :1] + 1  # ties the outputs to the batch's rows again
            names = ("entropy", "is_top1", "label_mask")
            deferred(vars(sums).update)(**{name: (rows * getattr(output, name).detach()).sum() for name in names})
            return (rows * output.log_probs).sum()

        job = self._training_job(forward, inputs, ddp)
        if job.scale != 1:
            tokens = inputs["labels"].ne(-100).sum() if items is None else items / trainer.accelerator.num_processes
            job.scale /= max(float(tokens), 1)
        sums.log_probs = through(ddp, lambda: self._run(job))
        return sums


def _is_tracked() -> bool:
    with torch_private.modes_off() as modes:
        return any(isinstance(mode, Tracker) for mode in modes)


def _as_pairs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The chosen rows come first, and then the rejected ones. To the Engine, a row is one of each."""
    rows = len(inputs["input_ids"])
    stacked = {name for name, value in inputs.items() if isinstance(value, Tensor) and value.shape[:1] == (rows,)}
    return {
        name: dict(zip(("chosen", "rejected"), value.chunk(2), strict=True)) if name in stacked else {"both": value}
        for name, value in inputs.items()
    }


def _stacked(pairs: dict[str, Any]) -> dict[str, Any]:
    return {name: parts["both"] if "both" in parts else torch.cat([*parts.values()]) for name, parts in pairs.items()}
