"""Having a language model answer: a few held-out prompts, or one that is typed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truefit.recipes.finetune.samples import Part
from truefit.recipes.finetune.tokens import IGNORED
from truefit.recipes.finetune.wording import shown

Answer = dict[str, str]  # "prompt", "expected", and what the model says "before" and "after"

LONGEST_ANSWER = 48

_LOOKED_AT = 64
_LONGEST_START = 32  # tokens of a text that has no prompt
_MOST_SECONDS = 20.0  # for an answer, where weights come from disk for each token
_LONGEST_SHOWN = 300


@dataclass(frozen=True)
class Speaker:
    """`positions` is the most tokens that the model takes, and `stop_text` an end of a turn that is no token."""

    model: Any
    tokenizer: Any
    positions: float
    stop_text: str | None = None

    def answer(self, prompt: list[int], device: torch.device, most: int, **options: Any) -> str:
        """It is greedy, whatever the model's own settings, unless `options` say otherwise. One cut short ends in …"""
        ids, stops = torch.tensor([prompt], device=device), stops_of(self.model)
        options = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True} | options
        if self.stop_text:
            options |= {"stop_strings": [self.stop_text], "tokenizer": self.tokenizer}
        new = self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=int(min(most, self.positions - len(prompt))),
            pad_token_id=stops[0] if stops else 0,
            **options,
        )[0, len(prompt) :].tolist()
        if new and new[-1] in stops:
            return self.tokenizer.decode(new[:-1])
        text = self.tokenizer.decode(new)
        return text.partition(self.stop_text)[0] if self.stop_text and self.stop_text in text else text + "…"

    def answers(self, prompts: Sequence[list[int]], device: torch.device) -> list[str]:
        return [self.answer(prompt, device, LONGEST_ANSWER, max_time=_MOST_SECONDS) for prompt in prompts]


def stops_of(model: Any) -> list[int]:
    stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [stops] if isinstance(stops, int) else list(stops or ())


def held_out_prompts(validation: Part, count: int) -> list[tuple[list[int], list[int]]]:
    """The shortest of the first prompts, which take least memory, each with the answer that the data has."""
    found: dict[tuple[int, ...], list[int]] = {}
    for index in range(min(len(validation), max(_LOOKED_AT, count))):
        sample = validation[index]
        ids, labels = (sample.get("chosen", sample)[key].tolist() for key in ("input_ids", "labels"))
        start = next((at for at, label in enumerate(labels) if at and label != IGNORED), len(ids))
        if start == 1:
            start = min(max(len(ids) // 2, 1), _LONGEST_START)
        stop = next((at for at in range(start, len(ids)) if labels[at] == IGNORED), len(ids))
        found.setdefault(tuple(ids[:start]), ids[start : min(stop, start + LONGEST_ANSWER)])
    return [(list(prompt), found[prompt]) for prompt in sorted(found, key=len)[:count]]


def describe(answers: Sequence[Answer]) -> str:
    """A line for each text, so that none can pass for the command's own output."""
    lines = []
    for answer in answers:
        prompt = answer["prompt"]
        texts = answer | {"prompt": "…" + prompt[-_LONGEST_SHOWN:] if len(prompt) > _LONGEST_SHOWN else prompt}
        lines += ["", *(f"{name:<8}  {shown(text.strip())}" for name, text in texts.items())]
    return "\n".join([*lines, ""])
