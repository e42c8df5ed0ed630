"""`truefit generate`: the answer of a run's model to one prompt, as it comes."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from truefit import adapters
from truefit.adapters.operations import merge_in_place
from truefit.core.errors import ConfigError
from truefit.recipes.finetune.answers import Speaker, stops_of
from truefit.recipes.finetune.chat_template import Template
from truefit.recipes.finetune.export import ADAPTER, MODEL
from truefit.recipes.finetune.inference import inferring, require_room
from truefit.recipes.finetune.pretrained import Pretrained, quietly
from truefit.recipes.finetune.read_context import BadSample
from truefit.recipes.finetune.settings import GenerateSettings
from truefit.recipes.finetune.text_job import positions_of
from truefit.recipes.finetune.tokens import Encoder
from truefit.recipes.finetune.wording import printable, say, shown


def generate(folder: Path, record: dict[str, Any], prompt: str, settings: GenerateSettings) -> None:
    with quietly():
        model, tokenizer = _load(folder, record, settings)
        chat = record.get("chat", bool(tokenizer.chat_template)) if settings.chat is None else settings.chat
        encoder, positions = Encoder(tokenizer, sys.maxsize), positions_of(model)
        ids = _chat(tokenizer, prompt, settings.system) if chat else encoder.opened(prompt)
        if settings.system is not None and not chat:
            raise ConfigError("--system needs a chat template, and this run's data was no chat. Pass --chat too.")
        if not 0 < len(ids) < positions:
            raise ConfigError(f"The prompt has {len(ids):,} tokens. It needs one, and the model takes {positions:,}.")
        if chat and encoder.turn_stop is not None:  # an earlier release did not list it
            model.generation_config.eos_token_id = [*stops_of(model), encoder.turn_stop]
        speaker = Speaker(model, tokenizer, positions, encoder.stop_text if chat else None)
        sampling = {"do_sample": True, "temperature": settings.temperature} if settings.temperature else {}
        require_room(model, settings, tokens := int(min(len(ids) + settings.max_tokens, positions)))
        with inferring(model, settings, tokens) as device:
            torch.seed()
            stream = _Stream(speaker)
            text = speaker.answer(ids, device, settings.max_tokens, streamer=stream, **sampling)
    print()
    if text.endswith("…") and not stream.written.endswith("…"):
        say("The answer was cut short, by --max-tokens or by the model's length.")


def _load(folder: Path, record: dict[str, Any], settings: GenerateSettings) -> tuple[Any, Any]:
    """The merged model, or else the base with the adapter."""
    auto = transformers.AutoModelForCausalLM
    if not record.get("adapter_only"):
        source = Pretrained(str(folder / MODEL), settings)
        return source.weights(auto)[0], source.part(transformers.AutoTokenizer, "the tokenizer of")
    # The base's folder as it was named may be the one that is left, if both have moved.
    name = next((name for name in (record["source"], record["model"]) if Path(name).is_dir()), record["source"])
    model = Pretrained(name, settings).weights(auto)[0]
    adapters.load(model, folder / ADAPTER)
    merge_in_place(model)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder / ADAPTER)
    trusted = settings.trust_remote_code
    return model, transformers.AutoTokenizer.from_pretrained(folder / ADAPTER, trust_remote_code=trusted)


def _chat(tokenizer: Any, prompt: str, system: str | None) -> list[int]:
    if not tokenizer.chat_template:
        raise ConfigError("This model has no chat template. Leave --chat out.")
    messages = [{"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text]
    try:
        return tokenizer(Template(tokenizer, {}).asked(messages), add_special_tokens=False)["input_ids"]
    except BadSample as cause:
        raise ConfigError(f"Cannot ask that: {shown(cause)}.") from None


class _Stream:
    """Prints each token's text once it is sure: a character may take several, and so may the end of a turn."""

    def __init__(self, speaker: Speaker) -> None:
        self._speaker, self._stops = speaker, stops_of(speaker.model)
        self._ids: list[int] | None = None
        self.written = ""

    def put(self, tokens: torch.Tensor) -> None:
        # It is given the prompt first.
        self._ids = [] if self._ids is None else self._ids + [n for n in tokens.tolist() if n not in self._stops]
        self._write(self._text().rstrip("\ufffd")[: -len(self._speaker.stop_text or "") or None])

    def end(self) -> None:
        self._write(self._text())

    def _text(self) -> str:
        text = self._speaker.tokenizer.decode(self._ids, clean_up_tokenization_spaces=False)
        return text.partition(self._speaker.stop_text)[0] if self._speaker.stop_text else text

    def _write(self, text: str) -> None:
        print(printable(text[len(self.written) :]), end="", flush=True)
        self.written = max(self.written, text, key=len)
