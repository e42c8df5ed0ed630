"""A language model or text classifier, and its data as tokens, which wait on disk."""

import math
from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
import xxhash
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from truefit.core.arguments import counted
from truefit.core.errors import ConfigError, DataError
from truefit.recipes.finetune.job import Job
from truefit.recipes.finetune.pretrained import Pretrained
from truefit.recipes.finetune.read_context import BadSample, ReadContext, Spool
from truefit.recipes.finetune.samples import Indices, Part, divide
from truefit.recipes.finetune.settings import TextSettings
from truefit.recipes.finetune.text_data import Kind, TextData
from truefit.recipes.finetune.tokens import IGNORED, Encoded, Encoder
from truefit.recipes.finetune.wording import say, shown

_Row = dict[str, Tensor]

_PROSE_LENGTH, _ROW_LENGTH = 256, 1024
_LEAST_BLOCKS = 10
# Each row of a language model has many targets, and costs a pass over the vocabulary for each.
_MOST_HELD_OUT, _MOST_LABELLED_HELD_OUT = 64, 1000
_TOKEN_BYTES = 4
_PROGRESS_EVERY = 50_000_000  # bytes of tokens


def text_job(settings: TextSettings, data: TextData, context: ReadContext) -> Job:
    source, is_classifier = Pretrained(settings), data.kind is Kind.LABELLED
    _require_suitable(source, is_classifier)
    tokenizer = _tokenizer(source, settings, data.kind)
    classes = None
    if is_classifier:
        source.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # a decoder finds a row's end by it
        auto = transformers.AutoModelForSequenceClassification
        model, head, classes = source.classifier(auto, data.samples.class_names())
    else:
        model, head = source.weights(transformers.AutoModelForCausalLM)

    length = _length(settings, model, tokenizer, data.kind)
    tokens = _Tokens(context, source.name, model.get_input_embeddings().weight.shape[0])
    encoder = Encoder(tokenizer, length)
    if data.kind is Kind.PROSE:
        indices, load = _blocks(settings, data, encoder, tokens, length)
    else:
        indices, load = _rows(settings, data, encoder, tokens, context, length, classes)
    padding = next((n for n in (tokenizer.pad_token_id, tokenizer.eos_token_id) if n in range(tokens.vocabulary)), 0)
    if is_classifier:
        tokens.require_known([tokenizer.pad_token_id])
    train, validation = Part(indices[0], load), Part(indices[1], load)
    return Job(model, tokenizer, train, validation, partial(_padded, padding), tokens.digest.hexdigest(), head, classes)


def _padded(padding: int, rows: list[_Row]) -> _Row:
    ids, labels = [row["input_ids"] for row in rows], [row["labels"] for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=padding),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED)
        if labels[0].ndim
        else torch.stack(labels),
    }


class _Tokens:
    def __init__(self, context: ReadContext, name: str, vocabulary: int) -> None:
        self.spool: Spool = context.spool()
        self.digest, self.vocabulary, self._name = xxhash.xxh3_128(), vocabulary, name

    @property
    def count(self) -> int:
        return self.spool.size // _TOKEN_BYTES

    def add(self, ids: list[int], labels: list[int]) -> None:
        self.require_known(ids)
        item = array("i", ids + labels).tobytes()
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


def _as_tensor(item: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(item, np.int32).astype(np.int64))


def _blocks(
    settings: TextSettings, data: TextData, encoder: Encoder, tokens: _Tokens, length: int
) -> tuple[tuple[Indices, Indices], Callable[[int], _Row]]:
    """All files are one stream, cut into blocks. A short text gets shorter ones, so that some can be held out."""
    boundary, at_start = None, True
    for index, (_, chunk) in enumerate(data):
        boundary = tokens.count if index == data.samples.validation_from else boundary
        tokens.add(encoder.closing if chunk is None else encoder.opening * at_start + encoder.plain(chunk), [])
        at_start = chunk is None
    total = tokens.count
    training = total if boundary is None else boundary
    length = min(length, max(math.ceil(training / _LEAST_BLOCKS), 2))
    # A block needs two tokens to have one to predict.
    train, given = range(0, training - 1, length), range(training, total - 1, length)
    if not train or (boundary is not None and not given):
        raise DataError(f"{shown(settings.data)} has too little text to train and validate on. Add more.")
    say(f"{counted(total, 'token')}, in blocks of {length}.")

    def load(index: int) -> _Row:
        start, end = (train[index], training) if index < len(train) else (given[index - len(train)], total)
        ids = _as_tensor(tokens.spool.read(start * _TOKEN_BYTES, min(start + length, end) * _TOKEN_BYTES))
        return {"input_ids": ids, "labels": ids}

    return divide(len(train) + len(given), len(train) if given else None, (), settings, _MOST_HELD_OUT), load


def _rows(
    settings: TextSettings,
    data: TextData,
    encoder: Encoder,
    tokens: _Tokens,
    context: ReadContext,
    length: int,
    classes: list[str] | None,
) -> tuple[tuple[Indices, Indices], Callable[[int], _Row]]:
    """A row is stored as its tokens and then its labels: one for each token, or one for a classifier."""
    samples, position = data.samples, {name: number for number, name in enumerate(classes or ())}
    numbers, labels = [position[name] for name in samples.classes], array("i")
    ways: dict[Kind, Callable[[Any], Encoded]] = {
        Kind.TEXTS: encoder.text,
        Kind.PROMPTS: encoder.completion,
        Kind.CHATS: encoder.chat,
        Kind.LABELLED: encoder.labelled,
    }
    boundary, cut, first_cut = None, 0, ""
    for index, (where, value) in enumerate(data):
        boundary = len(tokens.spool) if index == samples.validation_from else boundary
        try:
            row = ways[data.kind](value)
        except BadSample as cause:
            context.bad_sample(where, cause)
            continue
        if classes:
            labels.append(numbers[samples.labels[index]])
        tokens.add(row.ids, [labels[-1]] if classes else row.labels)
        if row.was_cut:
            cut, first_cut = cut + 1, first_cut or where
    context.report_bad_samples()
    if (count := len(tokens.spool)) == 0 or boundary in (0, count):
        raise DataError("No row is left to train or to validate on. Correct those above.")
    if cut:
        say(f"Cut {cut:,} of {counted(count, 'row')} to the maximum length of {length} tokens, first {first_cut}.")

    def load(index: int) -> _Row:
        row = _as_tensor(tokens.spool[index])
        ids, targets = (row[:-1], row[-1]) if classes else row.chunk(2)
        return {"input_ids": ids, "labels": targets}

    return divide(count, boundary, labels, settings, _MOST_LABELLED_HELD_OUT if classes else _MOST_HELD_OUT), load


def _require_suitable(source: Pretrained, is_classifier: bool) -> None:
    config, kind = source.config, f"{source.name} is a {shown(source.config.model_type)} model"
    if is_classifier:
        mapping = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if not source.offers(transformers.AutoModelForSequenceClassification, mapping):
            raise ConfigError(
                f"{kind}, which cannot classify text. Choose one like distilbert/distilbert-base-uncased."
            )
        return
    # transformers would load an encoder too, which sees the tokens that it is to predict.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    is_offered = source.offers(transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    if is_encoder or getattr(config, "is_encoder_decoder", False) or not is_offered:
        raise ConfigError(
            f"{kind}, and data with no labels needs a causal language model. Choose one such as distilbert/distilgpt2, "
            "or give rows with text and label to train a classifier."
        )


def _tokenizer(source: Pretrained, settings: TextSettings, kind: Kind) -> Any:
    tokenizer = source.part(transformers.AutoTokenizer, "the tokenizer of")
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:  # transformers makes up an empty one
        raise ConfigError(f"{source.name} has no tokenizer. Save it there with tokenizer.save_pretrained.")
    if settings.chat_template:
        tokenizer.chat_template = settings.chat_template
    if kind is Kind.CHATS and not tokenizer.chat_template:
        raise ConfigError(
            f"The data has messages, and {source.name} has no chat template. Choose a chat model, set chat_template in "
            "the file of --config, or give rows with prompt and completion."
        )
    if kind is Kind.CHATS and not getattr(tokenizer, "is_fast", False):
        raise ConfigError(
            f"The tokenizer of {source.name} cannot tell where its tokens stand, so the answers cannot be found. "
            "Give rows with prompt and completion."
        )
    if kind is Kind.LABELLED and tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def _length(settings: TextSettings, model: Any, tokenizer: Any, kind: Kind) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
    limit = positions if positions > 0 else math.inf
    for path, table in model.named_modules():
        if isinstance(table, nn.Embedding) and "position" in path and table.padding_idx is not None:
            limit = min(limit, table.num_embeddings - table.padding_idx - 1)  # RoBERTa counts from past the padding
    if settings.max_length is None:
        return int(min(limit, tokenizer.model_max_length, _PROSE_LENGTH if kind is Kind.PROSE else _ROW_LENGTH))
    if settings.max_length > limit:
        raise ConfigError(f"--max-length is {settings.max_length:,}, and the model takes {limit:,} tokens at most.")
    return settings.max_length
