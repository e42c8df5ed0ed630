"""Chats as the data and collate of a Task of the user's own."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from truefit.core.arguments import counted, whole_number
from truefit.core.errors import ConfigError, DataError, warn
from truefit.recipes.finetune.data_sets import as_row
from truefit.recipes.finetune.read_context import BadSample
from truefit.recipes.finetune.rows import Kind, RowReader
from truefit.recipes.finetune.token_store import padded, padding_of
from truefit.recipes.finetune.tokens import Encoder
from truefit.recipes.finetune.wording import listed, say


def chat_data(
    chats: Iterable[Any], tokenizer: Any, max_length: int = 1024
) -> tuple[list[dict[str, Tensor]], Callable[[list[dict[str, Tensor]]], dict[str, Tensor]]]:
    """The samples and the collate that `truefit finetune text` would make, with a loss on the assistant's answers.

        data, collate = truefit.chat_data(chats, tokenizer)
        task = truefit.Task(model, data, collate=collate)

    A chat is a list of messages, or a row in any of that command's layouts for chats. The tokens are kept in memory.
    """
    if not getattr(tokenizer, "chat_template", None) or not getattr(tokenizer, "is_fast", False):
        raise ConfigError("chat_data needs a fast tokenizer with a chat template, as its second argument.")
    if isinstance(chats, str | Mapping) or not isinstance(chats, Iterable):
        raise DataError(f"chats must be a list of chats or a Dataset, not {type(chats).__name__}.")
    reader, encoder = RowReader(), Encoder(tokenizer, whole_number("max_length", max_length, least=4))
    samples, cut, unused = [], 0, dict[str, None]()
    for index, chat in enumerate(chats):
        try:
            reading = reader.read(
                as_row(
                    {"messages": chat} if isinstance(chat, list | tuple) else chat, is_arrow=hasattr(chats, "features")
                )
            )
            if reading.kind is not Kind.CHATS:
                raise BadSample(f"it holds {reading.kind.value}, and no messages")
            ids, labels, was_cut = encoder.chat(**reading.value)
        except BadSample as cause:
            raise DataError(f"chats[{index}]: {cause}.") from None
        samples.append({"input_ids": torch.tensor(ids), "labels": torch.tensor(labels)})
        cut += was_cut
        unused |= dict.fromkeys(reading.unused)
    if unused:
        say(f"Not used: {listed(unused)}.")
    if cut:
        warn(f"Cut {cut:,} of {counted(len(samples), 'chat')} to max_length={max_length}.")
    return samples, partial(padded, padding_of(tokenizer, len(tokenizer)))
