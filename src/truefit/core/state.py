"""Snapshots of what running a model can change, so that it can be put back."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor, nn

from truefit.core import randomness, tree
from truefit.core.absent import is_absent, is_dense, is_strided, memory_behind
from truefit.core.devices import on_host
from truefit.core.errors import ConfigError
from truefit.core.modes import modes_tried, set_modes
from truefit.core.outside import Outside, acts
from truefit.core.placement import Follow, placed
from truefit.core.places import binding
from truefit.core.protocols import TaskLike, roots_of
from truefit.core.torch_private import (
    MODULE_INTERNALS,
    modes_off,
    module_hooks,
    own_buffers,
    own_tables,
)

_MOST_ITEMS = 1024
_NOTHING: Mapping[Any, Any] = MappingProxyType({})
_FEW_ELEMENTS = 2**14  # buffers up to this size are joined to be compared


class Buffers:
    """The buffers of some modules, as they are now."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved = [
            (module, name, buffer, None if buffer is None else buffer.detach().clone())
            for module in modules
            for name, buffer in own_buffers(module).items()
        ]
        self._attributes = {module: Attributes([module]) for module in {saved[0] for saved in self._saved}}

    def restore(self) -> None:
        for module in self._rebuilt():
            self._attributes[module].restore()
        for module, name, buffer, _ in self._saved:
            own_buffers(module)[name] = buffer
        for _, _, buffer, value in self._suspects():
            if buffer is not None and value is not None and not identical(buffer, value):
                if buffer.shape == value.shape:
                    buffer.data.copy_(value)
                else:
                    buffer.data = value.clone()

    def changes(self) -> Iterator[tuple[nn.Module, str]]:
        for module, name, _, value in self._suspects():
            if not identical(own_buffers(module).get(name), value):
                yield module, name

    def first_change(self) -> tuple[nn.Module, str] | None:
        return next(self.changes(), None)

    def flags(self) -> list[Tensor]:
        """A few truths, of which one holds if any buffer has changed. The host does not wait for them."""
        flags, runs = [], dict[Hashable, list[tuple[Tensor, Tensor]]]()
        for module, name, _, value in self._saved:
            now = own_buffers(module).get(name)
            if now is None or value is None or not (is_dense(now) and _form(now) == _form(value)):
                flags += [] if identical(now, value) else [torch.tensor(True, device="cpu")]
            elif now.numel() > _FEW_ELEMENTS:
                flags.append(_differs(now, value))
            else:
                runs.setdefault((now.device, now.dtype), []).append((now.flatten(), value.flatten()))
        return flags + [_differs(*map(torch.cat, zip(*pairs, strict=True))) for pairs in runs.values()]

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Inside, the modules work on throw-away copies of the saved values."""
        current = [own_buffers(module).get(name) for module, name, _, _ in self._saved]
        attributes = Attributes(rebuilt := self._rebuilt())
        for module in rebuilt:
            self._attributes[module].restore()
        for module, name, _, value in self._saved:
            own_buffers(module)[name] = None if value is None else value.clone()
        try:
            yield
        finally:
            for (module, name, _, _), buffer in zip(self._saved, current, strict=True):
                own_buffers(module)[name] = buffer
            attributes.restore()

    def _suspects(self) -> list[tuple[nn.Module, str, Tensor | None, Tensor | None]]:
        """On an accelerator each comparison is a wait, so one for all comes first."""
        away = any(value is not None and not value.is_cpu for *_, value in self._saved)
        if not away:
            return self._saved
        with modes_off():
            return self._saved if any(on_host(self.flags())) else []

    def _rebuilt(self) -> set[nn.Module]:
        """Those with another buffer. Their attributes go with it, like the length of a cached table."""
        return {
            module
            for module, name, buffer, value in self._saved
            if own_buffers(module).get(name) is not buffer
            or getattr(buffer, "shape", None) != getattr(value, "shape", None)
        }


class Attributes:
    """The plain Python attributes of some modules, such as counters, caches and lists of auxiliary losses."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._saved = {module: _attributes(module) for module in modules}
        self._contents: dict[int, Any] = {
            id(value): _contents(value)
            for saved in self._saved.values()
            for value in saved.values()
            if type(value) not in tree.ATOMS
        }

    def changed(self) -> Iterator[tuple[nn.Module, str, Any]]:
        for module, saved in self._saved.items():
            for name, now in _attributes(module).items():
                contents: Any = self._contents.get(id(value := saved.get(name)))
                if now is not value or (isinstance(now, list | dict) and _identities(now) != _identities(contents)):
                    yield module, name, now

    def restore(self, *, replayed_only: bool = False) -> None:
        """With `replayed_only`, just those that a recomputation must not disturb: tensors and generators."""
        for module, saved in self._saved.items():
            current = _attributes(module)
            for name in current.keys() | saved.keys():
                contents: Any = self._contents.get(id(value := saved.get(name)))
                if contents is None and name in saved and name in current and current[name] is value:  # the usual case
                    continue
                if replayed_only and not any(map(_holds_state, (value, contents, current.get(name)))):
                    continue
                if name not in saved:
                    del vars(module)[name]
                    continue
                vars(module)[name] = value
                if isinstance(value, list):
                    value[:] = contents
                elif isinstance(value, dict):
                    value.clear()
                    value.update(contents)
                elif isinstance(value, torch.Generator):
                    value.set_state(contents)


class Snapshot:
    """What a forward pass may change: buffers and random state, and attributes and the state `outside` if asked.

    Hooks and children go with the attributes, since a flag often says that they have been added.
    """

    def __init__(
        self,
        modules: list[nn.Module],
        device: torch.device,
        *,
        attributes: bool = False,
        outside: Sequence[Outside] = (),
        weights: bool = False,
        logs: int | None = None,
        recorder: randomness.Recorder | None = None,
    ) -> None:
        """`weights` keeps what each is bound to. Logs are put back in the first `logs` of `outside`, or in all."""
        own = [pair for module in modules for pair in module.named_parameters(recurse=False)] if weights else []
        self._weights = [binding(name, weight) for name, weight in own if is_strided(weight) and not is_absent(weight)]
        self.buffers, self.outside, self._logs = Buffers(modules), outside, len(outside) if logs is None else logs
        self.random = (recorder or randomness.RandomState).capture(device)
        self.attributes = Attributes(modules if attributes else ())
        self._tables = [table for module in (modules if attributes else ()) for table in own_tables(module)]
        self._entries = [dict(table) if table else _NOTHING for table in self._tables]

    @classmethod
    def of(cls, task: TaskLike, device: torch.device, *, logs: bool = True, weights: bool = True) -> Self:
        """All that the Task's code can be seen to change. A log of the model's own goes on showing every pass."""
        modules = modules_of(task)
        own = [] if weights else [weight for module in modules for weight in module.parameters(recurse=False)]
        outside = outside_of(task, modules, skipped=own)
        return cls(modules, device, attributes=True, weights=weights, outside=outside, logs=int(logs))

    def leaves(self) -> list[Tensor]:
        """The tensors outside to whose `.grad` a backward pass would add."""
        tensors = (tensor for outside in self.outside for _, tensor in outside.tensors)
        return [tensor for tensor in tensors if tensor.requires_grad and (tensor.is_leaf or tensor.retains_grad)]

    def outside_name_of(self, tensors: Iterable[Tensor]) -> str | None:
        """The name of one of them, or of a tensor with the same memory, if the state outside has any."""
        storages = {id(memory_behind(tensor)) for tensor in tensors}
        own = (pair for outside in self.outside for pair in outside.tensors if storages and is_strided(pair[1]))
        return next((name for name, tensor in own if id(memory_behind(tensor)) in storages), None)

    def rebound_weight(self) -> str | None:
        changes = (place.change() for place in self._weights)
        return next((change.name for change in changes if change and not change.is_cache), None)

    def has_other_tables(self) -> bool:
        """Whether a hook, a child or a tensor has been added to a module, taken from it, or replaced."""
        return any(map(_has_other_entries, self._tables, self._entries))

    def restore(self) -> None:
        for table, saved in zip(self._tables, self._entries, strict=True):
            if _has_other_entries(table, saved):
                table.clear()
                table.update(saved)
        for place in self._weights:
            if place.change():
                place.restore()
        self.buffers.restore()
        self.attributes.restore()
        for number, outside in enumerate(self.outside):
            outside.restore(logs=number < self._logs)
        self.random.restore()


def outside_of(
    task: TaskLike, modules: list[nn.Module], *, thorough: bool = True, skipped: Sequence[Any] = ()
) -> tuple[Outside, Outside]:
    """What the step or the loss reaches beside the modules, and what the modules' own code does."""
    by_step = Outside([("step", task.step), ("loss", task.loss)], [*modules, *skipped], thorough=thorough)
    return by_step, reached_by(modules, thorough=thorough)


def reached_by(
    modules: list[nn.Module], data: Any = None, others: Iterable[Any] = (), *, thorough: bool = False
) -> Outside:
    """Beyond what `Attributes` keeps, which is each attribute and, of a list or a dict, its items."""
    roots: list[tuple[str, Any]] = [(kind.__name__, kind) for kind in dict.fromkeys(map(type, modules))]
    for module in modules:
        roots += [("a hook", hook) for hook in module_hooks(module) if acts(hook)]
        for name, value in _attributes(module).items():
            if isinstance(value, list | tuple | dict):
                items = islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
                roots += [(name, item) for item in items if type(item) not in tree.ATOMS and not torch.is_tensor(item)]
            elif type(value) not in tree.ATOMS and not isinstance(value, Tensor | torch.Generator):
                roots.append((name, value))
    return Outside(
        [*roots, *(("a context variable", other) for other in others)], modules, data=data, thorough=thorough
    )


def modules_of(task: TaskLike) -> list[nn.Module]:
    """The model's modules, and the loss's if it is one."""
    return [module for root in roots_of(task).values() for module in root.modules()]


def lazy_parameter(model: nn.Module) -> str | None:
    tensors = (*model.named_parameters(), *model.named_buffers())
    return next((name for name, tensor in tensors if nn.parameter.is_lazy(tensor)), None)


def identical(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.layout != torch.strided:
        return all(map(torch.equal, _coordinates(a), _coordinates(b)))
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


@contextmanager
def modes_kept(modules: list[nn.Module]) -> Iterator[None]:
    """Afterwards each module is taken back by its own `train`, as in a plain loop. A probe uses `modes_tried`."""
    modes = [module.training for module in modules]
    try:
        yield
    finally:
        set_modes(modules, modes)


@contextmanager
def gradients_aside(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside, the parameters start with no gradient; afterwards they have their old ones."""
    saved = [(parameter, parameter.grad) for parameter in parameters]
    for parameter, _ in saved:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in saved:
            parameter.grad = gradient


@contextmanager
def untouched(task: TaskLike, device: torch.device, *, train: bool = True) -> Iterator[Follow]:
    """A rehearsal: inside, the model is ready to train as `fit` would make it, and afterwards no trace is left.

    Weights are not copied. Whoever runs the model inside does so under `weights_guarded`, or copies them.
    It yields what `placed` does. Without `train`, a model in eval mode stays so.
    """
    if name := lazy_parameter(task.model):
        raise ConfigError(f"{name} is lazy and has no shape yet. Run one batch through the model first.")
    modules = modules_of(task)
    parameters = {parameter for root in roots_of(task).values() for parameter in root.parameters()}
    with gradients_aside(parameters), placed(task, device) as follow, torch.enable_grad():
        snapshot = Snapshot.of(task, device, logs=False, weights=False)  # which would keep them from being offloaded
        try:
            with modes_tried(modules, [task.model] if train and not task.model.training else [], training=True):
                randomness.seed_all(task.seed, device)
                yield follow
        finally:
            snapshot.restore()


def _form(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.dtype, tensor.device, tensor.layout


def _differs(a: Tensor, b: Tensor) -> Tensor:
    return ((a != b) & ((a == a) | (b == b))).any()  # NaN counts as equal to NaN


def _has_other_entries(table: Mapping[Any, Any], saved: Mapping[Any, Any]) -> bool:
    return table.keys() != saved.keys() or any(table[key] is not value for key, value in saved.items())


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in MODULE_INTERNALS}


def _contents(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    return list(value) if isinstance(value, list) else dict(value) if isinstance(value, dict) else None


def _identities(container: list[Any] | dict[Any, Any]) -> list[int]:
    return list(map(id, container.values() if isinstance(container, dict) else container))


def _holds_state(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else (value,)
    return any(isinstance(item, Tensor | torch.Generator) for item in items)


def _coordinates(sparse: Tensor) -> tuple[Tensor, Tensor]:
    coalesced = sparse.to_sparse_coo().coalesce()
    return coalesced.indices(), coalesced.values()
