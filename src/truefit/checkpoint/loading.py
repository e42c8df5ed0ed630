"""Trained weights for a plain model."""

from numbers import Integral
from os import PathLike
from pathlib import Path

from torch import nn

from truefit.checkpoint.catalog import Catalog
from truefit.checkpoint.checkpoint import Checkpoint
from truefit.checkpoint.files import Files
from truefit.checkpoint.folder import RunFolder
from truefit.core.errors import CheckpointError, ConfigError


def load_weights(model: nn.Module, run_dir: str | PathLike[str], which: str | int = "last") -> int:
    """Loads a run's parameters, buffers and extra state into the model, in place, and returns their step.

    `which` is "last", "best" or a step. The run may still be going on. After an error the model is as it was.

        step = truefit.load_weights(model, "runs/a", "best")
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model must be an nn.Module, not a {type(model).__name__}.")
    checkpoint = find_checkpoint(run_dir, which)
    checkpoint.restore_model(model)
    return checkpoint.step


def find_checkpoint(run_dir: str | PathLike[str], which: str | int) -> Checkpoint:
    if not isinstance(run_dir, str | PathLike):
        raise ConfigError(f"run_dir must be a path, not {run_dir!r}.")
    if which not in ("last", "best") and (isinstance(which, bool) or not isinstance(which, Integral)):
        raise ConfigError(f'which must be "last", "best" or the number of a step, not {which!r}.')
    folder = RunFolder(Path(run_dir))
    catalog = Catalog(folder, Files())
    if not catalog.paths:
        raise CheckpointError(f"There is no checkpoint in {folder.checkpoints}. Give the run_dir that the Trainer had.")
    return catalog.newest() if which == "last" else catalog.best() if which == "best" else catalog.at(int(which))
