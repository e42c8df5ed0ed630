"""Mixup as a Task's collate, which sees the whole batch: so no Plan changes the pairs or their weight."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Beta
from torch.utils.data import default_collate

from truefit.core.arguments import number_from_zero, optional_whole_number
from truefit.core.errors import ConfigError, DataError

_MIXING = ContextVar("mixing", default=True)


@contextmanager
def unmixed() -> Iterator[None]:
    """Validation is collated inside this. Unlike a switch on the object, it reaches a Mixup inside a user's lambda."""
    token = _MIXING.set(False)
    try:
        yield
    finally:
        _MIXING.reset(token)


class MixedLabels(NamedTuple):
    """Each field has one value for each row, so that a micro-batch cut from the batch is complete."""

    labels: Tensor
    partners: Tensor
    lam: Tensor


class Mixup:
    """Mixup (Zhang et al., 2018) of samples `(input, class index)`. A Task's validation batches are left unmixed.

    Each batch draws one `lam ~ Beta(alpha, alpha)`, and row i becomes `lam * x[i] + (1 - lam) * x[i - 1]`, cyclically.

        mixup = Mixup(0.5)
        Task(model, train_data, val_data, collate=mixup, loss=mixup.loss, metrics={"accuracy": mixup.accuracy})

    Args:
        alpha: 0 turns mixing off.
        num_classes: with it, the target is class probabilities, which `F.cross_entropy` takes too. Without it, the
            target is the named tuple `(labels, partners, lam)`.
        collate: makes `(inputs, labels)` of the samples, before they are mixed.
    """

    def __init__(
        self,
        alpha: float = 0.5,
        num_classes: int | None = None,
        *,
        collate: Callable[[list[Any]], Any] = default_collate,
    ) -> None:
        if not callable(collate):
            raise ConfigError(f"collate must be a function from samples to (inputs, labels), not {collate!r}.")
        self.alpha = number_from_zero("alpha", alpha)
        self.num_classes = optional_whole_number("num_classes", num_classes)
        self.collate = collate

    def __call__(self, samples: list[Any]) -> tuple[Tensor, Tensor | MixedLabels]:
        inputs, labels = self._inputs_and_labels(self.collate(samples))
        if not self.alpha or not _MIXING.get():
            return inputs, labels
        alpha = torch.tensor(self.alpha, dtype=torch.float64)
        lam = Beta(alpha, alpha).sample().item()
        mixed, dtype = _blend(inputs, lam), torch.promote_types(inputs.dtype, torch.float32)
        if self.num_classes is not None:
            return mixed, _blend(F.one_hot(labels, self.num_classes).to(dtype), lam)
        return mixed, MixedLabels(labels, labels.roll(1), torch.full_like(labels, lam, dtype=dtype))

    @staticmethod
    def loss(logits: Tensor, target: Tensor | MixedLabels) -> Tensor:
        """`lam * CE(labels) + (1 - lam) * CE(partners)`, or the cross-entropy of plain labels."""
        if isinstance(target, Tensor):
            return F.cross_entropy(logits, target)
        labels, partners, lam = target
        own, other = (F.cross_entropy(logits, classes, reduction="none") for classes in (labels, partners))
        return (lam * own + (1 - lam) * other).mean()

    @staticmethod
    def accuracy(logits: Tensor, target: Tensor | MixedLabels) -> Tensor:
        """For each row, the share of its target that the top class has: 1 or 0 for plain labels."""
        top = logits.argmax(1)
        if not isinstance(target, Tensor):
            labels, partners, lam = target
            return lam * (top == labels) + (1 - lam) * (top == partners)
        return target.gather(1, top[:, None])[:, 0] if target.is_floating_point() else (top == target).float()

    def _inputs_and_labels(self, batch: Any) -> tuple[Tensor, Tensor]:
        if not isinstance(batch, tuple | list) or len(batch) != 2 or not all(map(torch.is_tensor, batch)):
            raise DataError(
                "Mixup needs samples of the form (input, label), which stack into two tensors. "
                "For any other form, give it collate=..., a function from samples to (inputs, labels)."
            )
        inputs, labels = batch
        if not inputs.is_floating_point():
            raise DataError(f"Mixup cannot blend inputs of {inputs.dtype}. Convert them to floating point first.")
        if labels.is_floating_point() or labels.shape != inputs.shape[:1]:
            raise DataError(
                f"Mixup needs one class index for each of {len(inputs)} inputs, and the labels are {labels.dtype} "
                f"of shape {tuple(labels.shape)}. Make each label one integer."
            )
        labels = labels.long()
        if (lowest := int(labels.min())) < 0:
            raise DataError(f"Mixup cannot blend a sample whose label is {lowest}. Leave unlabelled samples out.")
        if self.num_classes is not None and (highest := int(labels.max())) >= self.num_classes:
            raise DataError(f"A label is {highest}, and num_classes is {self.num_classes}. Number the classes from 0.")
        return inputs, labels


def _blend(rows: Tensor, lam: float) -> Tensor:
    return rows.roll(1, 0).lerp_(rows, lam)
