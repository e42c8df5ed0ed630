"""What the checks train: a small transformer that tags random tokens, and the plain loop that they are held against."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import default_collate

from truefit.task import Task

ROWS = 32
_VOCABULARY, _WIDTH, _HEADS, _MLP_WIDTH = 50, 32, 2, 256
_BATCHES = 2


class Trained(NamedTuple):
    losses: list[float]
    weights: Tensor

    @classmethod
    def of(cls, model: nn.Module, losses: list[float]) -> "Trained":
        return cls(losses, parameters_to_vector(model.parameters()).detach().cpu().double())


@dataclass(frozen=True)
class Job:
    """Rows have unequal numbers of targets and the optimizer is SGD, so that a wrongly weighted micro-batch shows.

    Attributes:
        in_batch: adds a term in which each row is compared with the others.
        most_rows: on more at once, the model asks its device for more memory than any has.
    """

    steps: int = 4
    blocks: int = 2
    length: int = 12
    dropout: float = 0.0
    in_batch: bool = False
    most_rows: int = ROWS

    def task(self, seed: int = 0) -> Task:
        """`seed` is that of the first weights."""
        torch.manual_seed(0)
        tokens, labels = torch.randint(_VOCABULARY, (2, _BATCHES * ROWS, self.length))
        labels[torch.arange(self.length) >= torch.randint(1, self.length + 1, (len(labels), 1))] = -100
        torch.manual_seed(seed)
        blocks = nn.Sequential(*(_Block(self.dropout) for _ in range(self.blocks)))
        model = nn.Sequential(nn.Embedding(_VOCABULARY, _WIDTH), blocks, _Head(self.most_rows))
        data = list(zip(tokens, labels, strict=True))
        return Task(model, data, step=self._step, optimizer=_sgd, batch_size=ROWS, shuffle=False)

    def plain(self, device: torch.device) -> Trained:
        task, losses = self.task(), []
        model = task.model.to(device)
        optimizer = _sgd(list(model.parameters()))
        batches = [default_collate(task.train_data[start : start + ROWS]) for start in range(0, _BATCHES * ROWS, ROWS)]
        torch.manual_seed(task.seed)
        for step in range(self.steps):
            loss = self._step(model, [tensor.to(device) for tensor in batches[step % _BATCHES]])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return Trained.of(model, losses)

    def error(self, found: Trained, plain: Trained) -> float:
        """The larger of the losses' relative error, and the weights' as a share of how far they have moved."""
        if len(found.losses) != len(plain.losses):
            return float("inf")
        start = Trained.of(self.task().model, []).weights
        errors = [abs(ours / theirs - 1) for ours, theirs in zip(found.losses, plain.losses, strict=True)]
        errors.append(float((found.weights - plain.weights).norm() / (plain.weights - start).norm()))
        return float(torch.tensor(errors).max())  # which keeps a NaN

    def _step(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        logits = model(batch[0]).float()
        loss = F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())
        if self.in_batch:
            similarities = logits[:, 0] @ logits[:, 1].T / _VOCABULARY
            loss = loss + F.cross_entropy(similarities, torch.arange(len(logits), device=logits.device))
        return loss


def _sgd(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


class _Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.mlp = nn.Sequential(
            nn.LayerNorm(_WIDTH),
            nn.Linear(_WIDTH, _MLP_WIDTH),
            nn.GELU(),
            nn.Linear(_MLP_WIDTH, _WIDTH),
            nn.Dropout(dropout),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.attend(hidden).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        hidden = hidden + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        return hidden + self.mlp(hidden)


class _Head(nn.Sequential):
    def __init__(self, most_rows: int) -> None:
        super().__init__(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY))
        self._most_rows = most_rows

    def forward(self, hidden: Tensor) -> Tensor:
        if self._most_rows < ROWS and len(hidden) > self._most_rows:
            # The device's own error, without filling it.
            torch.empty(2**58, dtype=torch.uint8, device=hidden.device)
        return super().forward(hidden)
