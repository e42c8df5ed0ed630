"""What a module finds as `self.trainer`."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from truefit.core.errors import ConfigError
from truefit.integrations.lightning.run_info import RunInfo


class TrainerStandIn:
    """The part of Lightning's Trainer that has a true answer here. Any other attribute is refused.

    Attributes:
        run_info: None while the module is being set up, when no run is known.
        length_was_read: whether the module has asked how long the run is.
    """

    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    global_rank = local_rank = node_rank = 0
    is_global_zero = True
    sanity_checking = testing = predicting = fast_dev_run = False
    logger = progress_bar_callback = None
    loggers = ()

    def __init__(self, datamodule: Any) -> None:
        self.datamodule = datamodule
        self.train_dataloader: Any = None
        self.val_dataloaders: Any = None
        self.run_info: RunInfo | None = None
        self.length_was_read = False
        self._optimizers: list[weakref.ref[Any]] = []
        self._schedulers: list[weakref.ref[Any]] = []

    def note(self, optimizer: Any, schedulers: list[Any]) -> None:
        """Those in use, which a step may read its rate from. They are not kept alive."""
        self._optimizers, self._schedulers = [weakref.ref(optimizer)], [weakref.ref(each) for each in schedulers]

    @property
    def optimizers(self) -> list[Any]:
        return _alive(self._optimizers)

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        return [SimpleNamespace(scheduler=scheduler) for scheduler in _alive(self._schedulers)]

    @property
    def current_epoch(self) -> int:
        return self.run_info.position().epoch if self.run_info else 0

    @property
    def global_step(self) -> int:
        return self.run_info.position().steps if self.run_info else 0

    @property
    def estimated_stepping_batches(self) -> int:
        return self._length("estimated_stepping_batches").total_steps()

    @property
    def num_training_batches(self) -> int:
        return self._length("num_training_batches").epoch_batches()

    @property
    def max_epochs(self) -> int:
        epochs = self._length("max_epochs").max_epochs
        return -1 if epochs is None else epochs

    @property
    def max_steps(self) -> int:
        steps = self._length("max_steps").max_steps
        return -1 if steps is None else steps

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ConfigError(
            f"The module reads self.trainer.{name}, which truefit does not have. It has current_epoch, global_step, "
            "estimated_stepping_batches, max_epochs, max_steps, optimizers and datamodule. Use a Callback for more."
        )

    def _length(self, name: str) -> RunInfo:
        if self.run_info is None:
            raise ConfigError(
                f"self.trainer.{name} is read during setup, before the length of the run is known. "
                "Read it in configure_optimizers."
            )
        self.length_was_read = True
        return self.run_info


@contextmanager
def lent(owner: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Inside, the object has these attributes. Afterwards it has its own again."""
    table = vars(owner)
    own = {name: table[name] for name in attributes if name in table}
    table.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            table.pop(name, None)
        table.update(own)


def _alive(references: list[weakref.ref[Any]]) -> list[Any]:
    return [found for reference in references if (found := reference()) is not None]
