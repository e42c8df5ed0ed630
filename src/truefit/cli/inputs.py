"""Reading what a command is given: a Task in a Python file, and a Plan as JSON."""

import importlib.util
import inspect
import json
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from truefit.core.errors import ConfigError
from truefit.core.plan import Plan

if TYPE_CHECKING:
    from truefit.task import Task


def load_task(target: str) -> "Task":
    """NAME is a Task, what `Task.of` takes, a pair of a module and a datamodule, or a function that returns one."""
    file, colon, name = target.rpartition(":")
    if not colon or not name.isidentifier():
        raise ConfigError(f"{target!r} does not name a Task. Write FILE.py:NAME, such as train.py:task.")
    if not Path(file).is_file():
        raise ConfigError(f"There is no file {file}.")
    module = _run(Path(file))
    from truefit.task import Task, as_task

    if not hasattr(module, name):
        offered = [
            key
            for key, value in vars(module).items()
            if isinstance(value, Task) or (callable(value) and getattr(value, "__module__", None) == module.__name__)
        ]
        raise ConfigError(f"{file} has no {name!r}. " + (f"It has {', '.join(offered)}." if offered else "Define it."))
    found = getattr(module, name)
    if inspect.isclass(found) or (callable(found) and not hasattr(found, "forward")):
        try:
            inspect.signature(found).bind()
        except TypeError as error:
            raise ConfigError(f"{target} must take no arguments, and is {error}. Give them defaults.") from None
        found = found()
    try:
        return as_task(*found) if isinstance(found, tuple) and len(found) == 2 else as_task(found)
    except ConfigError as error:
        raise ConfigError(f"{target}: {error}") from None


def read_plan(given: str | None) -> Plan | None:
    """From JSON, or from a file of it. The whole output of `truefit plan --json` will do."""
    if given is None:
        return None
    try:
        text = given if given.lstrip().startswith("{") else Path(given).read_bytes()
    except OSError as error:
        raise ConfigError(f"--plan takes JSON or a file of it, and {given} cannot be read: {error.strerror}.") from None
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        whole = None
    if isinstance(whole, dict) and "considered" in whole and "plan" in whole:
        text = json.dumps(whole["plan"])
    return Plan.from_json(text)


def _run(path: Path) -> ModuleType:
    """As Python would import it: its neighbours can be imported, and its `__main__` block does not run."""
    # Under its own name if it can be, by which a loader's worker that is not forked imports it again.
    name = path.stem if path.stem not in sys.modules and "." not in path.stem else "truefit_target"
    loader = SourceFileLoader(name, str(path.resolve()))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    loader.exec_module(module)
    return module
