"""A language model or text classifier, with its tokenizer and its data."""

import math
from functools import partial
from typing import Any

import transformers
from torch import nn

from truefit.core.errors import ConfigError
from truefit.recipes.finetune import token_store
from truefit.recipes.finetune.answers import Speaker, stops_of
from truefit.recipes.finetune.job import USUAL_BETA, Job
from truefit.recipes.finetune.preferences import Preferences, dpo_step
from truefit.recipes.finetune.pretrained import Pretrained
from truefit.recipes.finetune.read_context import ReadContext
from truefit.recipes.finetune.record import began_at
from truefit.recipes.finetune.rows import PAIRED, TEMPLATED, Kind
from truefit.recipes.finetune.samples import Part
from truefit.recipes.finetune.settings import TextSettings
from truefit.recipes.finetune.text_data import TextData
from truefit.recipes.finetune.tokens import Encoder
from truefit.recipes.finetune.wording import quoted, say, shown

_PROSE_LENGTH, _ROW_LENGTH = 256, 1024


def text_job(settings: TextSettings, data: TextData, context: ReadContext) -> Job:
    source, is_classifier = Pretrained(settings.model, settings, zeros=settings.dry_run), data.kind is Kind.LABELLED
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
    tokens = token_store.Tokens(context, source.name, model.get_input_embeddings().weight.shape[0])
    encoder = Encoder(tokenizer, length, data.revision, began := began_at(settings.out))
    if data.kind is Kind.PROSE:
        stored = token_store.blocks(settings, data, encoder, tokens, length)
    else:
        stored = token_store.rows(settings, data, encoder, tokens, context, length, classes)
    if is_classifier:
        tokens.require_known([tokenizer.pad_token_id])
    padding, is_chat = token_store.padding_of(tokenizer, tokens.vocabulary), data.kind in TEMPLATED
    pairs = Preferences(stored, padding, settings.beta or USUAL_BETA) if data.kind in PAIRED else None
    return Job(
        model,
        tokenizer,
        Part(stored.train, pairs.load if pairs else stored.load),
        Part(stored.validation, pairs.load if pairs else stored.load),
        pairs.collate if pairs else partial(token_store.padded, padding),
        tokens.digest.hexdigest(),
        head,
        classes,
        step=partial(dpo_step, pairs.beta) if pairs else None,
        source=source.source,
        stored_dtype=source.stored_dtype,
        revision=data.revision,
        began=began.isoformat() if "strftime_now" in str(tokenizer.chat_template) else None,
        tokenized=stored,
        speaker=None if is_classifier else _speaker(model, tokenizer, encoder, is_chat),
        is_chat=is_chat,
        preferences=pairs,
    )


def positions_of(model: Any) -> float:
    """The most tokens that it takes."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or -1
    limit = positions if positions > 0 else math.inf
    for path, table in model.named_modules():
        if isinstance(table, nn.Embedding) and "position" in path and table.padding_idx is not None:
            limit = min(limit, table.num_embeddings - table.padding_idx - 1)  # RoBERTa counts from past the padding
    return limit


def _speaker(model: Any, tokenizer: Any, encoder: Encoder, is_chat: bool) -> Speaker | None:
    """The model's settings for generating get the tokens that it is taught to end with."""
    if not model.can_generate():
        return None
    known = stops_of(model)
    if new := [token for token in encoder.stops if token not in known]:
        model.generation_config.eos_token_id = [*new, *known]
        model.generation_config._from_model_config = False  # or loading may take the model's config instead
    if is_chat and encoder.turn_stop is None:
        ending = f"ends a turn with {quoted(encoder.stop_text)}, which is no token" if encoder.stop_text else "has none"
        say(
            f"A model stops at a token that ends its turn, and the chat template {ending}. Other programs may let "
            "it run on. To avoid that, set a chat_template that puts {{ eos_token }} after each answer."
        )
    return Speaker(model, tokenizer, positions_of(model), encoder.stop_text if is_chat else None)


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
    if kind in TEMPLATED and not tokenizer.chat_template:
        raise ConfigError(
            f"The data has messages, and {source.name} has no chat template. Choose a chat model, set chat_template in "
            "the file of --config, or give rows with prompt and completion."
        )
    if kind in TEMPLATED and not getattr(tokenizer, "is_fast", False):
        raise ConfigError(
            f"The tokenizer of {source.name} cannot tell where its tokens stand, so the answers cannot be found. "
            "Give rows with prompt and completion."
        )
    if kind is Kind.LABELLED and tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def _length(settings: TextSettings, model: Any, tokenizer: Any, kind: Kind) -> int:
    limit = positions_of(model)
    if settings.max_length is None:
        return int(min(limit, tokenizer.model_max_length, _PROSE_LENGTH if kind is Kind.PROSE else _ROW_LENGTH))
    if settings.max_length > limit:
        raise ConfigError(f"--max-length is {settings.max_length:,}, and the model takes {limit:,} tokens at most.")
    return settings.max_length
