"""A few tokens of each row, on which a check takes a small part of the time."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from truefit.batches.batch import Batch
from truefit.core import tree

_FEW_TOKENS = 8
_WORTH_SHORTENING = 4 * _FEW_TOKENS
_SEQUENCES = ("input_ids", "labels", "attention_mask", "token_type_ids")


def shortened(batch: Batch) -> Batch:
    """Of a batch for a transformers model, the end of each row, where its labels are. Any other stays as it is."""
    data = batch.data
    if not isinstance(data, Mapping) or not isinstance(ids := data.get("input_ids"), Tensor) or ids.ndim != 2:
        return batch
    sequences = {name: data[name] for name in _SEQUENCES if getattr(data.get(name), "shape", None) == ids.shape}
    others = tree.tensors([value for name, value in data.items() if name not in sequences])
    if ids.shape[1] < _WORTH_SHORTENING or any(tensor.ndim > 1 for tensor in others):
        return batch
    mask = sequences.get("attention_mask", torch.ones_like(ids))
    lengths, places = mask.ne(0).sum(1), torch.arange(_FEW_TOKENS, device=ids.device)
    if lengths.min() == ids.shape[1] or not mask[:, 0].all():
        cut = {name: tensor[:, -_FEW_TOKENS:] for name, tensor in sequences.items()}
    else:  # the rows still differ in length, and are padded as the batch's are
        kept = lengths.minimum(_FEW_TOKENS - torch.arange(len(ids), device=ids.device) % 4)
        index = ((lengths - kept)[:, None] + places).clamp(max=ids.shape[1] - 1)
        is_kept, padded = places < kept[:, None], lengths.argmin()
        cut = {name: tensor.gather(1, index).where(is_kept, tensor[padded, -1]) for name, tensor in sequences.items()}
    return replace(batch, data=tree.rebuild(data, [(name, cut.get(name, value)) for name, value in data.items()]))
