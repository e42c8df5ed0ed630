"""A rank's share of the weights: loading it before a run, and putting the model together afterwards."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from truefit.core.absent import absent, is_absent, set_values
from truefit.core.errors import ConfigError, PlanError
from truefit.core.protocols import roots_of
from truefit.core.state import lazy_parameter
from truefit.core.torch_private import own_buffers
from truefit.core.weight_files import Stored, map_in
from truefit.distributed.layout import Layout, is_divisible
from truefit.distributed.world import World
from truefit.task import Task


class Originals:
    """The parameters' values from before the run, in memory or in files. Meanwhile the model has none."""

    def __init__(self, model: nn.Module, stored: dict[str, Stored], device: torch.device) -> None:
        require_plain_parameters(model)
        map_in(model, stored, parameters=False)
        self.parameters = {name: p for name, p in model.named_parameters() if is_divisible(p) or name in stored}
        self.stored, self._device = stored, device
        self.devices = {name: parameter.device for name, parameter in self.parameters.items()}
        self._kept = {name: parameter.data for name, parameter in self.parameters.items()}
        self.strides: dict[Tensor, tuple[int, ...]] = {
            parameter: stored[name].stride if name in stored else torch.empty_like(parameter, device="meta").stride()
            for name, parameter in self.parameters.items()
        }
        for parameter in self.parameters.values():
            set_values(parameter, absent(parameter.shape, parameter.dtype, device))

    @property
    def resident(self) -> int:
        """The bytes that they take on the device."""
        return sum(v.nbytes for name, v in self._kept.items() if name not in self.stored and v.device == self._device)

    def read(self, name: str) -> Tensor:
        """A copy on the device."""
        if name in self.stored:
            return self.stored[name].read(self._device)
        return torch.empty_like(self._kept[name], device=self._device).copy_(self._kept[name])

    def forget(self, name: str) -> None:
        self._kept.pop(name, None)

    def put_back(self) -> None:
        for name, values in self._kept.items():
            set_values(self.parameters[name], values)


@dataclass
class Trained:
    """What a launcher needs to make its model the trained one. Each rank has a part of it."""

    parameters: dict[str, Stored] = field(default_factory=dict)
    other_state: dict[str, Any] = field(default_factory=dict)


class LocalWeights:
    def __init__(self, world: World, task: Task, layout: Layout, originals: Originals) -> None:
        self.world, self.layout, self.task, self._originals = world, layout, task, originals
        self.parameters: dict[str, Tensor] = dict(task.model.named_parameters())
        self.holders = {parameter: layout.holders(name) for name, parameter in self.parameters.items()}

    def load(self, *, from_first: bool) -> None:
        """With `from_first`, each rank has built a model of its own, and all start from rank 0's."""
        world, originals = self.world, self._originals
        for name, parameter in originals.parameters.items():
            held, sent = world.rank in self.holders[parameter], from_first and name not in originals.stored
            if held or sent:
                values = originals.read(name)
                if sent:
                    world.broadcast(flat_bytes(values), 0)
                if held:
                    parameter.data = values
            originals.forget(name)

    def buffer_for(self, parameter: Tensor, *, sending: bool) -> Tensor:
        """The parameter's values, or room for them, with the same strides on every rank."""
        values, strides = parameter.data, self._originals.strides[parameter]
        if sending and (values.stride(), values.storage_offset()) == (strides, 0):
            return values
        buffer = torch.empty_strided(values.shape, strides, dtype=values.dtype, device=values.device)
        return buffer.copy_(values) if sending else buffer

    def counts(self, parameter: Tensor) -> bool:
        return self.holders.get(parameter, (0,))[0] == self.world.rank

    def align(self) -> None:
        """Gives every rank the true buffers and extra state. A stage keeps only those up to date that it uses."""
        if self.layout.stages > 1:
            for state in self.world.gather(self._own_other_state()):
                load_other_state(self.task, state)

    def write(self, folder: Path) -> Trained:
        stored = {
            name: Stored.write(parameter, folder / f"trained-{number}.safetensors")
            for number, (name, parameter) in enumerate(self._originals.parameters.items())
            if self.counts(parameter)
        }
        return Trained(stored, self._own_other_state())

    def gather_all(self) -> None:
        """Every rank's model gets all the weights. Those that were on the meta device are mapped from a file."""
        self.align()
        # Windows removes no file that is mapped.
        with tempfile.TemporaryDirectory(prefix="truefit-", ignore_cleanup_errors=True) as folder:
            for number, (name, parameter) in enumerate(self._originals.parameters.items()):
                source, home = self.holders[parameter][0], self._originals.devices[name]
                values = self.buffer_for(parameter, sending=self.world.rank in self.holders[parameter])
                if len(self.holders[parameter]) < self.world.size:
                    self.world.broadcast(flat_bytes(values), source)
                file = Path(folder, str(number))
                parameter.data = Stored.write(values, file).mapped() if home.type == "meta" else values.to(home)

    def _own_other_state(self) -> dict[str, Any]:
        def is_here(owner: str, path: str) -> bool:
            return self.world.rank == (self.layout.stage_with(path) if owner == "model" else self.layout.stages - 1)

        return other_state(self.task, is_here)


@contextmanager
def buffers_on(task: Task, device: torch.device) -> Iterator[None]:
    """Inside, all of the model but its divisible parameters is on the device, and so is the loss."""

    def move(target: torch.device) -> None:
        for module in task.model.modules():
            table = own_buffers(module)
            table.update({name: buffer.to(target) for name, buffer in table.items() if buffer is not None})
        for parameter in task.model.parameters():
            if not is_divisible(parameter):
                parameter.data = parameter.data.to(target)
        if isinstance(task.loss, nn.Module):
            task.loss.to(target)

    home = next((buffer.device for buffer in task.model.buffers()), torch.device("cpu"))
    move(device)
    try:
        yield
    finally:
        move(home)


def require_plain_parameters(model: nn.Module) -> None:
    if name := lazy_parameter(model):
        raise ConfigError(f"{name} is lazy and has no shape yet. Run one batch through the model first.")
    seen: dict[tuple[torch.device, int], str] = {}
    for name, parameter in model.named_parameters():
        if type(parameter.data) is not Tensor or parameter.layout != torch.strided or parameter.is_quantized:
            raise PlanError(f"{name} is no plain dense tensor, so it cannot go to other processes. Use one device.")
        has_memory = parameter.numel() and not parameter.is_meta and not is_absent(parameter)
        if has_memory and (first := seen.setdefault((parameter.device, parameter.data_ptr()), name)) != name:
            raise PlanError(
                f"{first} and {name} are two parameters in one memory, which other processes would train apart. "
                "Tie them by assigning the parameter itself, not its .data."
            )


def flat_bytes(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def load_other_state(task: Task, state: dict[str, Any]) -> None:
    """Takes in what `other_state` gave on another rank."""
    for owner, root in roots_of(task).items():
        for (kind, path), value in state.get(owner, {}).items():
            if kind == "parameter":
                root.get_parameter(path).data.copy_(value.detach())
            elif kind == "extra":
                root.get_submodule(path).set_extra_state(value)
            else:
                set_buffer(root, path, value)


def set_buffer(root: nn.Module, path: str, value: Tensor) -> None:
    parent, _, name = path.rpartition(".")
    module = root.get_submodule(parent)
    if name not in own_buffers(module):
        vars(module).pop(name, None)
        module.register_buffer(name, value, persistent=False)
    elif (live := own_buffers(module)[name]) is None or live.is_meta:
        own_buffers(module)[name] = value
    elif (live.shape, live.dtype, live.layout) != (value.shape, value.dtype, torch.strided) or 0 in live.stride():
        own_buffers(module)[name] = value.to(live.device)
    else:
        live.data.copy_(value)


def other_state(task: Task, wanted: Callable[[str, str], bool]) -> dict[str, Any]:
    """The state of the model and the loss, but for the model's divisible parameters."""
    state = {}
    for owner, root in roots_of(task).items():
        entries: dict[tuple[str, str], Any] = {("buffer", path): buffer for path, buffer in root.named_buffers()}
        shared = {parameter for parameter in task.model.parameters() if is_divisible(parameter)}
        entries |= {("parameter", path): p for path, p in root.named_parameters() if p not in shared}
        for path, module in root.named_modules():
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                entries["extra", path] = module.get_extra_state()
        state[owner] = {key: value for key, value in entries.items() if wanted(owner, key[1])}
    return state
