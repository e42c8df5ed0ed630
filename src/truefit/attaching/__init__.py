"""`attach`: an Engine inside the training loop of transformers, TRL or Lightning, none of which is imported here."""

from os import PathLike
from typing import Any

from truefit.attaching.attachment import Attachment
from truefit.attaching.libraries import LIGHTNING, derives_from
from truefit.attaching.lightning import LightningAttachment
from truefit.attaching.transformers import TransformersAttachment
from truefit.attaching.trl import TrlAttachment
from truefit.core.errors import ConfigError
from truefit.core.plan import Plan

__all__ = ["Attachment", "attach"]


def attach(
    trainer: Any,
    *,
    memory: float | str | None = None,
    plan: Plan | None = None,
    offload_dir: str | PathLike[str] | None = None,
) -> Attachment:
    """Makes another library's trainer keep to a memory budget, and learn what it would if its batches fitted whole.

        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        truefit.attach(trainer, memory="8GB")
        trainer.train()

    The library keeps its data order, precision, optimizer, schedule, logs, callbacks and checkpoints.

    Args:
        trainer: a `transformers.Trainer` or a subclass, such as TRL's, or a Lightning `Trainer`.
        memory: for each process, in bytes or as text such as "8GB". The default is what is free.
        plan: how to run. The default is the fastest plan that fits, which is found at the first batch.
        offload_dir: where activations and frozen weights wait, if a plan offloads them.
    """
    if derives_from(trainer, "Trainer", "transformers"):
        from_trl = derives_from(trainer, None, "trl")
        return (TrlAttachment if from_trl else TransformersAttachment)(trainer, memory, plan, offload_dir)
    if derives_from(trainer, "Trainer", *LIGHTNING):
        return LightningAttachment(trainer, memory, plan, offload_dir)
    kind = trainer if isinstance(trainer, type) else type(trainer)
    raise ConfigError(
        f"attach takes a Trainer of transformers, TRL or Lightning, not {'the class' if kind is trainer else 'a'} "
        f"{kind.__module__}.{kind.__qualname__}. For a loop of your own, use truefit.Engine."
    )
