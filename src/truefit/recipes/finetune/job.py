"""A model and data that are ready for training, and the Task that the settings make of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import DataLoader

from truefit.optim import warmup_cosine
from truefit.recipes.finetune.answers import Speaker
from truefit.recipes.finetune.preferences import Preferences
from truefit.recipes.finetune.record import REVISION
from truefit.recipes.finetune.samples import Part
from truefit.recipes.finetune.settings import Settings
from truefit.recipes.finetune.token_store import Tokenized
from truefit.task import Task

KEPT_CHECKPOINTS = 2
USUAL_BETA = 0.1

_FULL_RATE, _LORA_RATE, _HEAD_RATE = 5e-5, 5e-4, 1e-3
_FULL_DPO_RATE, _LORA_DPO_RATE = 5e-6, 5e-5
_ENOUGH_UPDATES = 100
_MOST_WARM_UP = 500


@dataclass
class Job:
    """What either command makes of its model and data.

    Attributes:
        preprocessor: the tokenizer or image processor.
        digest: of the data's contents.
        head: the paths of the modules that train in full, also under LoRA.
        classes: None for a language model.
        source: the model's name, or the full path of its folder.
        speaker: that of a language model.
    """

    model: Any
    preprocessor: Any
    train: Part
    validation: Part
    collate: Callable[[list[Any]], Any]
    digest: str
    head: list[str] = field(default_factory=list)
    classes: list[str] | None = None
    step: Callable[[Any, Any], Any] | None = None
    source: str = ""
    stored_dtype: torch.dtype | None = None
    revision: int = REVISION
    began: str | None = None  # the time that chat templates are told
    tokenized: Tokenized | None = None
    speaker: Speaker | None = None
    is_chat: bool = False
    preferences: Preferences | None = None

    @property
    def longest(self) -> int:
        return max(self.tokenized.lengths) if self.tokenized else 0


def with_defaults(settings: Settings, job: Job) -> Settings:
    """Small data gets more epochs. A language model gets fewer, since it soon learns such data by heart."""
    batch_size = settings.batch_size or (16 if job.classes else 8)
    epochs = min(math.ceil(_ENOUGH_UPDATES / math.ceil(len(job.train) / batch_size)), 10 if job.classes else 3)
    rates = (_FULL_DPO_RATE, _LORA_DPO_RATE) if job.preferences else (_FULL_RATE, _LORA_RATE)
    return settings.model_copy(
        update={
            **({"beta": job.preferences.beta} if job.preferences else {}),
            "batch_size": batch_size,
            "epochs": settings.epochs or (None if settings.steps else epochs),
            "lr": settings.lr or rates[bool(settings.lora)],
            "head_lr": settings.head_lr or settings.lr or _HEAD_RATE,
            "lora_alpha": settings.lora_alpha or (settings.lora and 2.0 * settings.lora),
        }
    )


def task_of(job: Job, settings: Settings) -> Task:
    """`settings` have been through `with_defaults`."""
    model, size = job.model, settings.batch_size or 1
    head = {parameter for path in job.head for parameter in model.get_submodule(path).parameters()}

    def optimizer(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        groups = [
            {"params": members, "lr": rate, "weight_decay": settings.weight_decay if decays else 0.0}
            for in_head, rate in ((False, settings.lr), (True, settings.head_lr))
            for decays in (True, False)
            if (members := [p for p in parameters if (p in head) == in_head and (p.ndim > 1) == decays])
        ]
        return torch.optim.AdamW(groups)

    # BatchNorm cannot take the statistics of one row.
    batch_norm = not settings.lora and any("BatchNorm" in type(module).__name__ for module in model.modules())
    lone_row = batch_norm and len(job.train) > size and len(job.train) % size == 1
    data: Any = job.train
    return Task(
        model,
        DataLoader(data, size, shuffle=True, drop_last=lone_row),
        job.validation,
        step=job.step,
        optimizer=optimizer,
        scheduler=lambda optimizer, total_steps: _scheduler(optimizer, total_steps, settings),
        batch_size=size,
        collate=job.collate,
        clip_norm=1.0,
        metrics={"accuracy": lambda logits, labels: logits.argmax(-1) == labels} if job.classes else None,
        seed=settings.seed,
    )


def updates_of(task: Task, settings: Settings) -> int:
    return int(min(settings.steps or math.inf, (settings.epochs or math.inf) * len(task.train_data)))


def _scheduler(optimizer: torch.optim.Optimizer, total: int, settings: Settings) -> LRScheduler:
    if settings.warmup is None:
        warmup = min(total // 10, _MOST_WARM_UP)
    else:
        warmup = math.ceil(round(settings.warmup * total, 6) if settings.warmup < 1 else settings.warmup)
    if settings.schedule == "cosine":
        return warmup_cosine(optimizer, warmup, total)

    def factor(step: int) -> float:
        if step < warmup:
            return step / warmup
        return max(total - step, 0) / max(total - warmup, 1) if settings.schedule == "linear" else 1.0

    return LambdaLR(optimizer, factor)
