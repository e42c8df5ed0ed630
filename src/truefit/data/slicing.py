"""Batches cut straight from the tensors of a TensorDataset, as `default_collate` would stack its samples."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from truefit.batches.batch import Batch
from truefit.core.absent import is_dense

Indices = Sequence[Any] | Tensor


def unwrapped(dataset: Any, indices: Indices = ()) -> tuple[Any, Indices]:
    """The data set inside any Subsets, and the indices as it counts them."""
    while type(dataset) is Subset:
        dataset, chosen = dataset.dataset, dataset.indices
        if type(indices) is range and indices.step == 1 and 0 <= indices.start <= indices.stop <= len(chosen):
            if type(chosen) in (range, list, Tensor):
                indices = chosen[indices.start : indices.stop]
                continue
        elif isinstance(indices, Tensor):
            if type(chosen) is Tensor and indices.dtype is torch.int64:
                indices = chosen[indices]
                continue
            indices = indices.tolist()
        indices = [chosen[index] for index in indices]
    return dataset, indices


def can_slice(dataset: Any) -> bool:
    dataset = unwrapped(dataset)[0]
    return type(dataset) is TensorDataset and all(map(_is_plain, dataset.tensors))


class Slicer:
    """It looks the tensors and the Subsets' indices up for each batch, since a callback may replace them."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._tensors: tuple[Any, ...] | None = None
        self._rows, self._stacked = 0, False

    def batch(self, indices: Indices, *, view: bool = False) -> Batch | None:
        """None if these samples must be read one by one.

        With `view`, a run of rows is not copied. Such a batch is not to be written to, kept or sent anywhere.
        """
        dataset = self._dataset
        if type(dataset) is not TensorDataset:
            dataset, indices = unwrapped(dataset, indices)
            if type(dataset) is not TensorDataset:
                return None
        if (tensors := dataset.tensors) is not self._tensors:
            self._look_at(tensors)
        if not self._rows:
            return None
        if type(indices) is range and view and self._stacked:
            start, stop = indices.start, indices.stop
            if indices.step == 1 and 0 <= start < stop <= self._rows:
                return Batch([tensor[start:stop] for tensor in tensors], stop - start)
        try:
            index = indices if isinstance(indices, Tensor) else torch.from_numpy(np.array(indices))
            if index.dtype is not torch.int64 or index.ndim != 1:
                return None
            rows = [t.index_select(0, index) if t.is_cpu else t.index_select(0, index.to(t.device)) for t in tensors]
            return Batch(rows, index.numel())
        except (IndexError, RuntimeError, TypeError, ValueError):  # negative or odd indices are the data set's to judge
            return None

    def _look_at(self, tensors: Any) -> None:
        self._tensors = tensors if type(tensors) is tuple else None
        self._rows = min(map(len, tensors), default=0) if all(map(_is_plain, tensors)) else 0
        self._stacked = self._rows > 0 and all(map(_lies_as_stacked, tensors))


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is Tensor and is_dense(tensor) and tensor.ndim > 0 and not tensor.is_quantized


def _lies_as_stacked(tensor: Tensor) -> bool:
    """`is_contiguous` ignores the stride of a dimension of 1, by which a convolution still chooses its kernel."""
    return all(stride == math.prod(tensor.shape[dim + 1 :]) for dim, stride in enumerate(tensor.stride()))
