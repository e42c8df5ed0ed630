"""What makes a run the same run: its data, the weights that it starts from, and the settings of what is learned."""

from typing import Any

import torch
import xxhash

from truefit.recipes.finetune.job import Job
from truefit.recipes.finetune.settings import Settings

_LEARNED = ("batch_size", "lr", "head_lr", "weight_decay", "warmup", "schedule", "seed", "beta")
_ADAPTED = ("lora", "lora_alpha", "lora_targets", "lora_dropout")
_PREPARED = ("val_share", "max_length", "image_size", "augment", "flip")
_HASHED_AT_ONCE = 2**20


def identity_of(job: Job, settings: Settings) -> dict[str, Any]:
    """By contents, so that the files may move. A new head is left out: its draws may differ between machines."""
    data, weights = xxhash.xxh3_128(job.digest.encode()), xxhash.xxh3_128()
    data.update(ascii(job.classes).encode() + job.validation.indices.tobytes())
    buffer = torch.empty(_HASHED_AT_ONCE, dtype=torch.float64)  # with room for any dtype
    for name, weight in job.model.named_parameters():
        if name.rpartition(".")[0] not in job.head:
            for part in weight.detach().contiguous().view(-1).split(_HASHED_AT_ONCE):
                weights.update(buffer.view(part.dtype)[: len(part)].copy_(part).view(torch.uint8).numpy().data)
    chosen = {key: getattr(settings, key) for key in (*_LEARNED, *_ADAPTED, *_PREPARED) if hasattr(settings, key)}
    return {"data": data.hexdigest(), "weights": weights.hexdigest(), **chosen}
