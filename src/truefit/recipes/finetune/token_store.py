"""Text as tokens, which wait on disk, and the samples and batches that are made of them."""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from truefit.core.arguments import counted
from truefit.core.errors import ConfigError, DataError
from truefit.recipes.finetune.read_context import BadSample, ReadContext, Spool
from truefit.recipes.finetune.rows import Kind
from truefit.recipes.finetune.samples import Indices, divide
from truefit.recipes.finetune.settings import TextSettings
from truefit.recipes.finetune.text_data import TextData
from truefit.recipes.finetune.tokens import IGNORED, Encoded, Encoder
from truefit.recipes.finetune.wording import say, shown

Sample = dict[str, Tensor]

SIDES = ("chosen", "rejected")

_LEAST_BLOCKS = 10
# Each row of a language model has many targets, and costs a pass over the vocabulary for each.
_MOST_HELD_OUT, _MOST_LABELLED_HELD_OUT = 64, 1000
_TOKEN_BYTES = 4
_PROGRESS_EVERY = 50_000_000  # bytes of tokens


@dataclass(frozen=True)
class Tokenized:
    """The sample of a pair has one of a language model under each of `SIDES`.

    Attributes:
        lengths: of each sample in tokens, and for a pair of the longer side.
        cut: how many were longer.
    """

    train: Indices
    validation: Indices
    load: Callable[[int], Any]
    lengths: Any
    cut: int = 0


def padded(padding: int, rows: list[Sample]) -> Sample:
    ids, labels = [row["input_ids"] for row in rows], [row["labels"] for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=padding),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED)
        if labels[0].ndim
        else torch.stack(labels),
    }


def padding_of(tokenizer: Any, vocabulary: int) -> int:
    return next((n for n in (tokenizer.pad_token_id, tokenizer.eos_token_id) if n in range(vocabulary)), 0)


class Tokens:
    def __init__(self, context: ReadContext, name: str, vocabulary: int) -> None:
        self.spool: Spool = context.spool()
        self.digest, self.vocabulary, self._name = xxhash.xxh3_128(), vocabulary, name

    @property
    def count(self) -> int:
        return self.spool.size // _TOKEN_BYTES

    def add(self, ids: list[int], rest: list[int]) -> None:
        self.require_known(ids)
        item = array("i", ids + rest).tobytes()
        if (self.spool.size + len(item)) // _PROGRESS_EVERY > self.spool.size // _PROGRESS_EVERY:
            say(f"Tokenizing: {self.spool.size // 10**6:,} MB so far.")
        self.spool.append(item)
        self.digest.update(item)

    def require_known(self, ids: list[int]) -> None:
        if (highest := max(ids, default=0)) >= self.vocabulary:
            raise ConfigError(
                f"The tokenizer of {self._name} gives token {highest:,}, and the model has {self.vocabulary:,}. "
                "Save the model with its own tokenizer, or call resize_token_embeddings first."
            )


def blocks(settings: TextSettings, data: TextData, encoder: Encoder, tokens: Tokens, length: int) -> Tokenized:
    """All files are one stream, cut into blocks. A short text gets shorter ones, so that some can be held out."""
    boundary, at_start = None, True
    for index, (_, chunk) in enumerate(data):
        boundary = tokens.count if index == data.samples.validation_from else boundary
        tokens.add(encoder.closing if chunk is None else (encoder.opened if at_start else encoder.plain)(chunk), [])
        at_start = chunk is None
    total = tokens.count
    training = total if boundary is None else boundary
    length = min(length, max(math.ceil(training / _LEAST_BLOCKS), 2))
    # A block needs two tokens to have one to predict.
    train, given = range(0, training - 1, length), range(training, total - 1, length)
    if not train or (boundary is not None and not given):
        raise DataError(f"{shown(settings.data)} has too little text to train and validate on. Add more.")
    say(f"{counted(total, 'token')}, in blocks of {length}.")

    def load(index: int) -> Sample:
        start, end = (train[index], training) if index < len(train) else (given[index - len(train)], total)
        ids = _as_tensor(tokens.spool.read(start * _TOKEN_BYTES, min(start + length, end) * _TOKEN_BYTES))
        return {"input_ids": ids, "labels": ids}

    lengths = array("i", (min(length, part.stop + 1 - start) for part in (train, given) for start in part))
    return Tokenized(*divide(len(lengths), len(train) if given else None, (), settings, _MOST_HELD_OUT), load, lengths)


def rows(
    settings: TextSettings,
    data: TextData,
    encoder: Encoder,
    tokens: Tokens,
    context: ReadContext,
    length: int,
    classes: list[str] | None,
) -> Tokenized:
    """A row is stored as its tokens and then its labels: one for each token, or one for a classifier.

    A pair is stored as if its sides were one row, and then the length of the first.
    """
    samples, position = data.samples, {name: number for number, name in enumerate(classes or ())}
    numbers, labels, lengths = [position[name] for name in samples.classes], array("i"), array("i")
    ways: dict[Kind, Callable[[Any], Encoded]] = {
        Kind.TEXTS: encoder.text,
        Kind.PROMPTS: encoder.completion,
        Kind.CHATS: lambda chat: encoder.chat(**chat),
        Kind.LABELLED: encoder.labelled,
    }
    pair_ways: dict[Kind, Callable[[Any], list[Encoded]]] = {
        Kind.PAIRS: encoder.completions,
        Kind.CHAT_PAIRS: encoder.chats,
    }
    pair_of = pair_ways.get(data.kind)
    boundary, cut, first_cut = None, 0, ""
    for index, (where, value) in enumerate(data):
        boundary = len(tokens.spool) if index == samples.validation_from else boundary
        try:
            first, *other = sides = pair_of(value) if pair_of else [ways[data.kind](value)]
        except BadSample as cause:
            context.bad_sample(where, cause)
            continue
        if classes:
            labels.append(numbers[samples.labels[index]])
        if other:
            tokens.add(first.ids + other[0].ids, [*first.labels, *other[0].labels, len(first.ids)])
        else:
            tokens.add(first.ids, [labels[-1]] if classes else first.labels)
        lengths.append(max(len(side.ids) for side in sides))
        if any(side.was_cut for side in sides):
            cut, first_cut = cut + 1, first_cut or where
    context.report_bad_samples()
    if (count := len(tokens.spool)) == 0 or boundary in (0, count):
        raise DataError("No row is left to train or to validate on. Correct those above.")
    if cut:
        say(f"Cut {cut:,} of {counted(count, 'row')} to the maximum length of {length} tokens, first {first_cut}.")

    def load(index: int) -> Any:
        row = _as_tensor(tokens.spool[index])
        if pair_of:
            halves = row[:-1].view(2, -1).tensor_split([int(row[-1])], 1)
            return {side: {"input_ids": own[0], "labels": own[1]} for side, own in zip(SIDES, halves, strict=True)}
        ids, targets = (row[:-1], row[-1]) if classes else row.chunk(2)
        return {"input_ids": ids, "labels": targets}

    most = _MOST_LABELLED_HELD_OUT if classes else _MOST_HELD_OUT
    return Tokenized(*divide(count, boundary, labels, settings, most), load, lengths, cut)


def _as_tensor(item: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(item, np.int32).astype(np.int64))
