"""Explaining the failure of a Task whose list of samples is really a list of batches.

Shapes cannot tell beforehand: a sequence with a label for each token looks like a batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import default_collate

from truefit.batches.batch import Batch
from truefit.core.copy_on_write import weights_guarded
from truefit.core.errors import DataError
from truefit.core.failures import is_out_of_memory
from truefit.core.state import untouched
from truefit.data.reading import AS_READY_BATCHES, may_be_a_batch
from truefit.engine.objective import Objective
from truefit.task import Task, validation_sets


@contextmanager
def ready_batches_explained(task: Task, device: torch.device) -> Iterator[None]:
    """An error passes unchanged, unless the loss runs on one item of the data and fails on a stack of them."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        sets = [("train_data", task.train_data), *(("val_data", data) for data in validation_sets(task).values())]
        for name, data in sets if task.collate is None and not is_out_of_memory(error) else ():
            if not isinstance(data, list | tuple) or not may_be_a_batch(data[0]):
                continue
            stacked = _failure(task, device, data[0], stacked=True)
            if type(stacked) is type(error) and _failure(task, device, data[0], stacked=False) is None:
                raise DataError(
                    f"{name} seems to be a list of ready batches. Its items were taken for samples and stacked, which "
                    f"fails ({str(error).strip()}), while one item works as a batch. {AS_READY_BATCHES.format(name)} "
                    "If they are samples, such as sequences, the model and the loss must take one more dimension."
                ) from error
        raise


def _failure(task: Task, device: torch.device, item: Any, *, stacked: bool) -> Exception | None:
    try:
        with untouched(task, device), weights_guarded(task.model), torch.no_grad():
            Objective(task, device, None).run(Batch(default_collate([item, item]) if stacked else item))
    except Exception as error:
        return error
    return None
