"""Direct preference optimization (DPO). A row of a batch is a whole pair, so no split can part one."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from truefit.adapters.low_rank import LowRank
from truefit.core import tree
from truefit.core.errors import TruefitWarning
from truefit.engine.head.layer import find_head, put_off
from truefit.recipes.finetune.record import write_whole
from truefit.recipes.finetune.samples import Indices
from truefit.recipes.finetune.token_store import SIDES, Sample, Tokenized, padded
from truefit.recipes.finetune.tokens import IGNORED
from truefit.recipes.finetune.wording import say
from truefit.training.progress import phase

REFERENCE = "reference.safetensors"

_TOKENS_AT_ONCE = 512
_PROGRESS_EVERY = 1000


class Preferences:
    """The reference is the model as it starts. Only its log-probabilities are kept, two for each pair."""

    def __init__(self, data: Tokenized, padding: int, beta: float) -> None:
        self._data, self._padding, self.beta = data, padding, beta
        self._reference = torch.zeros(len(data.lengths), 2)

    def load(self, index: int) -> dict[str, Any]:
        chosen, rejected = self._reference[index]
        return self._data.load(index) | {"reference": chosen - rejected}

    def collate(self, pairs: list[Any]) -> dict[str, Any]:
        sides = {side: padded(self._padding, [pair[side] for pair in pairs]) for side in SIDES}
        return sides | {"reference": torch.stack([pair["reference"] for pair in pairs])}

    def compute_reference(self, model: Any, device: torch.device) -> None:
        say("Computing the reference's log-probabilities.")
        for indices in (self._data.train, self._data.validation):
            self._reference[indices] = self._scores(model, indices, device)

    def accuracy(self, model: Any, device: torch.device) -> float:
        """The share of held-out pairs whose chosen answer has gained more on the reference than the other."""
        held = self._data.validation
        gains = self._scores(model, held, device) - self._reference[held]
        return (gains[:, 0] > gains[:, 1]).double().mean().item()

    def save_reference(self, out: Path, identity: str) -> None:
        write_whole(out / REFERENCE, [save({"log_probabilities": self._reference}, {"identity": identity})])

    def load_reference(self, out: Path, identity: str) -> bool:
        """False if `out` has none for this data and model."""
        with suppress(OSError, SafetensorError), safe_open(out / REFERENCE, "pt") as file:
            if file.metadata() == {"identity": identity}:
                self._reference.copy_(file.get_tensor("log_probabilities"))
                return True
        return False

    def _scores(self, model: Any, indices: Indices, device: torch.device) -> Tensor:
        """In groups of like length, and with the logits in chunks, so that it takes less memory than an update."""
        scores, lengths, head = torch.empty(len(indices), 2), self._data.lengths, find_head(model)
        order, done = sorted(range(len(indices)), key=lambda at: -lengths[indices[at]]), 0
        with phase("Scoring pairs", len(order)) as show:
            while done < len(order):
                group = order[done : done + max(_TOKENS_AT_ONCE // lengths[indices[order[done]]], 1)]
                batch = self.collate([self.load(indices[at]) for at in group])
                for column, side in enumerate(SIDES):
                    with (
                        warnings.catch_warnings(
                            action="ignore", category=TruefitWarning
                        ),  # of logits that must be whole
                        put_off(head, training=False, has_room=True) if head else nullcontext(),
                    ):
                        found = _log_probabilities(model, tree.map_tensors(_moving_to(device), batch[side]))
                    scores[group, column] = found.float().cpu()
                if (done := done + len(group)) % _PROGRESS_EVERY < len(group):
                    say(f"Scored {done:,} of {len(order):,} pairs.")
                show(done)
        return scores


def dpo_step(beta: float, model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
    chosen, rejected = (_log_probabilities(model, batch[side]) for side in SIDES)
    margins = beta * (chosen - rejected - batch["reference"])
    return {"loss": -F.logsigmoid(margins).mean(), "margin": margins.detach().mean()}


def without_dropout(model: nn.Module) -> None:
    """Noise would set the model apart from its reference. LoRA's own dropout is the user's choice, and stays."""
    model.eval()
    model.training = True  # the Trainer then leaves the modes below as they are
    for module in model.modules():
        if isinstance(module, LowRank):
            module.train()


def _log_probabilities(model: Any, side: Sample) -> Tensor:
    logits = model(input_ids=side["input_ids"], attention_mask=side["attention_mask"]).logits
    targets = F.pad(side["labels"][:, 1:], (0, 1), value=IGNORED)
    return -F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets).sum(1)


def _moving_to(device: torch.device) -> Callable[[Tensor], Tensor]:
    return lambda tensor: tensor.to(device)
