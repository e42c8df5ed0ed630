"""From a module and its datamodule to the arguments of a Task."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from truefit.core import randomness
from truefit.core.arguments import optional_whole_number
from truefit.core.errors import ConfigError, warn
from truefit.core.protocols import is_map_style
from truefit.integrations.lightning.hooks import check_hooks, defines, takes
from truefit.integrations.lightning.optimizers import Optimization
from truefit.integrations.lightning.run_info import RunInfo
from truefit.integrations.lightning.stand_in import lent
from truefit.integrations.lightning.steps import Recipe

_PARITY = ("get_optimizer", "get_loss_function", "get_dataloader")
_LIGHTNING = ("training_step", "configure_optimizers", "train_dataloader")


def task_arguments(module: Any, datamodule: Any) -> dict[str, Any]:
    """It draws nothing from the generators, so a split made in `setup` is the same each time."""
    if not (datamodule is None or isinstance(datamodule, DataLoader) or defines(datamodule, "train_dataloader")):
        raise ConfigError(f"datamodule is a {type(datamodule).__name__}, which has no train_dataloader method.")
    methods = _methods(module, datamodule)
    with randomness.aside():
        if methods is _PARITY:
            _set_up(datamodule)
            train, val = _loaders(module, datamodule)
            return {
                "train_data": train,
                "val_data": val,
                "loss": module.get_loss_function(),
                "optimizer": lambda _: module.get_optimizer(),
                "default_steps": optional_whole_number("num_steps", getattr(module, "num_steps", None)),
            }
        check_hooks(module, datamodule)
        recipe = Recipe(module, datamodule)
        with _attached(recipe):
            _set_up(datamodule, module)
            if defines(module, "configure_model"):
                module.configure_model()
        recipe.take_stock()
        if not defines(module, "validation_step") and any(defines(o, "val_dataloader") for o in (module, datamodule)):
            warn(f"val_dataloader is not used, since {type(module).__name__} has no validation_step.")
        train, val = _own_loaders(recipe)
        recipe.trainer.run_info = RunInfo()
        own = {"train_data": train, "val_data": val, "step": recipe.step, "recipe": recipe}
        return own | Optimization(recipe).task_arguments()


def new_loaders(module: Any, recipe: Recipe | None, datamodule: Any) -> dict[str, Any]:
    """The loaders that a module makes now, as arguments of its Task. Nothing is set up again."""
    with randomness.aside():
        train, val = _own_loaders(recipe) if recipe else _loaders(module, datamodule)
    return {"train_data": train, "val_data": val}


def has_own_loader(module: Any) -> bool:
    return defines(module, "train_dataloader") or defines(module, "get_dataloader")


def _methods(module: Any, datamodule: Any) -> tuple[str, ...]:
    if isinstance(module, nn.Module):
        for methods in (_LIGHTNING, _PARITY):
            if any(defines(module, name) for name in methods[:2]):
                missing = [name for name in methods[: 3 if datamodule is None else 2] if not defines(module, name)]
                if missing:
                    other_way = ", or pass a datamodule" if missing == [methods[2]] else ""
                    raise ConfigError(f"{type(module).__name__} has no {' or '.join(missing)}. Define it{other_way}.")
                return methods
    raise ConfigError(
        f"Expected a truefit.Task, or a module with {', '.join(_LIGHTNING)} or with {', '.join(_PARITY)}, "
        f"not {type(module).__name__}. Build a Task: Task(model, data, loss=...)."
    )


def _set_up(*owners: Any) -> None:
    for owner in owners:
        if defines(owner, "prepare_data"):
            owner.prepare_data()
    for owner in owners:
        if defines(owner, "setup"):
            owner.setup(*(["fit"] if takes(owner.setup, "fit") else []))


@contextmanager
def _attached(recipe: Recipe) -> Iterator[None]:
    with recipe.attached(), ExitStack() as stack:
        if "trainer" in getattr(recipe.trainer.datamodule, "__dict__", ()):
            stack.enter_context(lent(recipe.trainer.datamodule, {"trainer": recipe.trainer}))
        yield


def _own_loaders(recipe: Recipe) -> tuple[Any, Any]:
    trainer = recipe.trainer
    with _attached(recipe):
        loaders = _loaders(recipe.module, trainer.datamodule, validation=defines(recipe.module, "validation_step"))
    trainer.train_dataloader, trainer.val_dataloaders = loaders
    return loaders


def _loaders(module: Any, datamodule: Any, *, validation: bool = True) -> tuple[Any, Any]:
    """The datamodule's win."""

    def first(*names: str) -> DataLoader[Any] | None:
        found = ((owner, name) for owner in (datamodule, module) for name in names if defines(owner, name))
        return next((_one_loader(name, getattr(owner, name)()) for owner, name in found), None)

    train = datamodule if isinstance(datamodule, DataLoader) else first("train_dataloader", "get_dataloader")
    if train is None:
        raise ConfigError("train_dataloader returned nothing. Return a DataLoader.")
    return train, first("val_dataloader") if validation else None


def _one_loader(name: str, found: Any) -> DataLoader[Any] | None:
    parts = list(found.values()) if isinstance(found, Mapping) else found if isinstance(found, list | tuple) else None
    if parts is not None and all(isinstance(part, DataLoader) for part in parts):
        # A training step gets a list or dict of batches from a list or dict of loaders, even of one.
        if len(parts) > 1 or (parts and name != "val_dataloader"):
            raise ConfigError(
                f"{name} returned a {type(found).__name__} of loaders, and truefit reads one. "
                "Join the data sets with ConcatDataset or StackDataset, and return one DataLoader."
            )
        found = parts[0] if parts else None
    if found is None or isinstance(found, DataLoader):
        return found
    if isinstance(found, IterableDataset) or (parts is None and is_map_style(found)):
        return DataLoader(found, batch_size=None, collate_fn=_as_is)  # its items are batches already
    raise ConfigError(f"{name} returned a {type(found).__name__}. Return one DataLoader.")


def _as_is(batch: Any) -> Any:
    return batch
