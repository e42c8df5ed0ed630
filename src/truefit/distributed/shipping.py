"""Sending a job to workers on this machine. The model's weights go apart, so that each reads only its own."""

import io
import marshal
import pickle
import sys
import sysconfig
import types
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from truefit.core.absent import absent, set_values
from truefit.core.errors import ConfigError, warn
from truefit.core.outside import is_library, package_of
from truefit.core.torch_private import gradient_hooks
from truefit.core.weight_files import Stored, locate, map_in
from truefit.distributed.layout import is_divisible
from truefit.distributed.local_weights import Trained, load_other_state, require_plain_parameters
from truefit.distributed.patches import Patch, is_importable, is_users, patches_for
from truefit.task import Task

_JOB = "job.pickle"
_CANNOT_SEND = (TypeError, pickle.PicklingError, RuntimeError, AttributeError)


def write_job(folder: Path, task: Task, job: Any) -> None:
    """The folder is private to this user, and only the workers of this run read it."""
    require_plain_parameters(task.model)
    stored = locate(task.model, task.weights)
    map_in(task.model, stored, parameters=False)
    parameters = {name: p for name, p in task.model.named_parameters() if is_divisible(p) or p.is_meta}
    apart = set(parameters.values())

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, types.CodeType):  # cloudpickle would drop its file's name, which tracebacks need
                return marshal.loads, (marshal.dumps(value),)
            if type(value) is types.FunctionType:
                is_patch, is_named = is_users(value), is_importable(value)
                if is_library(package_of(value)) and (is_patch or not is_named) and (parts := _in_its_module(value)):
                    return parts
                if is_patch and is_named and is_library(value.__module__.partition(".")[0]):
                    return self._dynamic_function_reduce(value)  # by its borrowed name, a worker finds the original
            if isinstance(value, nn.Module) and parametrize.is_parametrized(value):  # its class refuses to be saved
                return _empty, (type(value),), vars(value)
            if isinstance(value, nn.Parameter) and value in apart:
                state = (vars(value), *gradient_hooks(value))
                return _parameter, (tuple(value.shape), value.dtype, value.requires_grad), state, None, None, _set_state
            return super().reducer_override(value)

    module = types.ModuleType(__name__)
    vars(module)["Pickler"] = Pickler

    def save(patches: list[Patch]) -> None:
        try:
            with _users_modules_by_value():
                torch.save((task, stored, job, patches), folder / _JOB, module, pickle.HIGHEST_PROTOCOL)
        except _CANNOT_SEND as error:
            torch.save((task, stored, job, patches), folder / _JOB, module, pickle.HIGHEST_PROTOCOL)
            warn(
                f"Your modules cannot be sent to the workers as they are ({error}), so each imports them afresh. It "
                "does not see what has been done to their globals since, and has its own copy of any model among them."
            )

    patches = patches_for(task)
    try:
        stored = {
            name: stored.get(name) or Stored.write(parameter, folder / f"start-{number}.safetensors")
            for number, (name, parameter) in enumerate(parameters.items())
        }
        try:
            save(patches)
        except _CANNOT_SEND as error:
            if not (others := sorted({str(patch) for patch in patches if not patch.is_of_the_model})):
                raise
            save([patch for patch in patches if patch.is_of_the_model])
            warn(f"The workers run without your changes to {', '.join(others)}, which cannot be sent ({error}).")
    except _CANNOT_SEND as error:
        raise ConfigError(
            f"The Task or a callback cannot be sent to the worker processes: {error}. Open files and connections on "
            f"first use, and leave room for the model in {folder.parent}. Or start with torchrun, which sends nothing."
        ) from error


def read_job(folder: Path, device: torch.device) -> tuple[Task, dict[str, Stored], Any]:
    """Tensors in it, such as a data set's, are mapped, so that the workers share their memory."""

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=device)

    task, stored, job, patches = torch.load(folder / _JOB, place, weights_only=False, mmap=True)
    for patch in patches:
        patch.apply()
    return task, stored, job


def load_trained(task: Task, parts: Sequence[Trained]) -> None:
    parameters = dict(task.model.named_parameters())
    for part in parts:
        for name, stored in part.parameters.items():
            if parameters[name].is_meta:
                set_values(parameters[name], stored.mapped())
            else:
                with torch.no_grad():
                    parameters[name].copy_(stored.mapped())
        load_other_state(task, part.other_state)


class Known:
    """For a worker's results. A part of the worker's Task in them comes back as the launcher's own."""

    def __init__(self, task: Task) -> None:
        self._objects = [task, task.train_data, task.val_data, *task.model.modules(), *task.model.parameters()]

    def dumps(self, value: Any) -> bytes:
        numbers = {id(each): number for number, each in enumerate(self._objects) if each is not None}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: Any) -> int | None:
                return numbers.get(id(value))

            def reducer_override(self, value: Any) -> Any:
                if type(value) is Tensor and (value.grad_fn is not None or value.device.type != "cpu"):
                    return _as_is, (value.detach().cpu(),)
                return super().reducer_override(value)

        Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        objects = self._objects

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: Any) -> Any:
                return objects[number]

        return Unpickler(io.BytesIO(data)).load()


def _users_modules() -> list[types.ModuleType]:
    """Those beside the script or under the working folder, and those that no import would find."""
    homes = tuple(f"{Path(folder).absolute()}/" for folder in (".", *sys.path[:1]))
    libraries = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    found = []
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is types.ModuleType and module.__name__ == name else None
        top = name.partition(".")[0]
        if isinstance(file, str) and file.endswith(".py") and top != "truefit" and name != "__main__":
            installed = file.startswith(libraries) or "-packages/" in file
            if not installed and (str(Path(file).absolute()).startswith(homes) or not _can_import(top)):
                found.append(module)
    return found


@contextmanager
def _users_modules_by_value() -> Iterator[None]:
    """They go to a worker as they are now. Imported there, they would have other globals."""
    with ExitStack() as stack:
        for module in _users_modules():
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _can_import(name: str) -> bool:
    return name != "__main__" and any(finder.find_spec(name, None) for finder in sys.meta_path)


def _in_its_module(function: types.FunctionType) -> tuple[Any, ...] | None:
    """A library's closure, or a function that a patch has displaced, whose globals cloudpickle would copy."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    if module is None or vars(module) is not function.__globals__:
        return None
    names = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")
    state = {name: getattr(function, name) for name in names}, function.__closure__ or ()
    return _function, (function.__code__, module), state, None, None, _set_function_state


def _function(code: types.CodeType, module: types.ModuleType) -> types.FunctionType:
    return types.FunctionType(code, vars(module), closure=tuple(types.CellType() for _ in code.co_freevars))


def _set_function_state(function: types.FunctionType, state: tuple[dict[str, Any], Sequence[types.CellType]]) -> None:
    attributes, cells = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for own, cell in zip(function.__closure__ or (), cells, strict=True):
        if cell != types.CellType():
            own.cell_contents = cell.cell_contents


def _empty(kind: type) -> Any:
    return object.__new__(kind)


def _as_is(value: Any) -> Any:
    return value


def _parameter(shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(absent(shape, dtype, "cpu"), requires_grad)


def _set_state(parameter: nn.Parameter, state: tuple[dict[str, Any], list[Any], list[Any]]) -> None:
    attributes, before, after = state
    vars(parameter).update(attributes)
    for hook in before:
        parameter.register_hook(hook)
    for hook in after:
        parameter.register_post_accumulate_grad_hook(hook)
