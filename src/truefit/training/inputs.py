"""What a Trainer was last given: a Task, or a module and its datamodule."""

from typing import Any

from torch.utils.data import DataLoader

from truefit.data.mixup import unmixed
from truefit.data.source import Source, validation_sources
from truefit.integrations.lightning.reading import has_own_loader
from truefit.task import Task, as_task, validation_sets


class Inputs:
    def __init__(self) -> None:
        self.task: Task | None = None
        self.datamodule: Any = None

    def take(self, given: Any, datamodule: Any) -> Task:
        """A module with no loader of its own goes on with the last datamodule."""
        if datamodule is None and not isinstance(given, Task) and not has_own_loader(given):
            datamodule = self.datamodule
        self.task = as_task(given, datamodule)
        self.datamodule = None if isinstance(datamodule, DataLoader) else datamodule
        return self.task

    def train_loader(self) -> DataLoader[Any] | None:
        return None if self.task is None else _loader(self.task, self.task.train_data, Source(self.task))

    def validation_loaders(self) -> list[DataLoader[Any]]:
        if (task := self.task) is None:
            return []
        return [_loader(task, validation_sets(task)[name], source) for name, source in validation_sources(task).items()]


def _loader(task: Task, data: Any, source: Source) -> DataLoader[Any]:
    """The user's own loader, or one like it where the Task has bare data or overrides the batch size."""
    collate = task.collate
    if isinstance(data, DataLoader):
        if source.batch_size in (None, data.batch_size):
            return data
        collate = collate or data.collate_fn
    if source.validation and collate is not None:
        collate = unmixed()(collate)
    shuffle = source.order_name() == "shuffled"
    return DataLoader(source.dataset, source.batch_size, shuffle, collate_fn=collate, drop_last=source.drop_last)
