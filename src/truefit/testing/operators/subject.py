"""A private copy of an operator, be it a module or a function that closes over some."""

import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from truefit.core import tree
from truefit.core.torch_private import gradient_hooks

Part = nn.Module | Tensor


class Subject(nn.Module):
    """A copy of an operator that shares no weight or buffer with it. Its tensors keep the names that the user knows."""

    def __init__(self, op: Callable[..., Any]) -> None:
        super().__init__()
        vars(self)["op"] = op = _copied(op)  # past nn.Module, which would list a module twice
        self._parts = dict(_parts(op, "", set()))
        self.held_modules = nn.ModuleList(part for part in self._parts.values() if isinstance(part, nn.Module))
        self.held_tensors = nn.ParameterList(part for part in self._parts.values() if isinstance(part, Tensor))

    def forward(self, *inputs: Any) -> Any:
        return vars(self)["op"](*inputs)

    def again(self) -> "Subject":
        return Subject(vars(self)["op"])

    def submodules(self) -> dict[str, nn.Module]:
        roots = {path: part for path, part in self._parts.items() if isinstance(part, nn.Module)}
        return _once((name, module) for path, root in roots.items() for name, module in root.named_modules(prefix=path))

    def weights(self) -> dict[str, Tensor]:
        loose = [(path, part) for path, part in self._parts.items() if isinstance(part, Tensor)]
        return _once([*loose, *self._of_modules(nn.Module.named_parameters)])

    def state(self) -> dict[str, Tensor]:
        return _once(self._of_modules(nn.Module.named_buffers))

    def _of_modules(self, named: Callable[..., Iterator[tuple[str, Tensor]]]) -> Iterator[tuple[str, Tensor]]:
        for path, module in self.submodules().items():
            yield from ((name, t) for name, t in named(module, path, recurse=False) if not nn.parameter.is_lazy(t))


def _once(pairs: Any) -> dict[str, Any]:
    first: dict[int, tuple[str, Any]] = {}
    for name, value in pairs:
        first.setdefault(id(value), (name, value))
    return dict(first.values())


def _parts(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Part]]:
    """The modules and trainable tensors that a callable can reach."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, nn.Module | nn.Parameter) or (isinstance(value, Tensor) and value.requires_grad):
        yield path, value
        return
    for name, child in _reachable(value):
        yield from _parts(child, f"{path}.{name}".strip("."), seen)


def _reachable(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, types.MethodType):
        return [("", value.__self__)]
    if isinstance(value, functools.partial):
        return [("", value.func), ("args", value.args), *value.keywords.items()]
    if isinstance(value, types.FunctionType):
        defaults = [("defaults", value.__defaults__), *(value.__kwdefaults__ or {}).items()]
        return [*_enclosed(value).items(), *defaults, *_globals(value).items()]
    if callable(value) and not isinstance(value, type):
        return [(name, held) for name, held in getattr(value, "__dict__", {}).items() if isinstance(held, Part)]
    return tree.children(value) or []


def _enclosed(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            found[name] = cell.cell_contents
    return found


def _globals(function: types.FunctionType) -> dict[str, Any]:
    """Those that it names. The functions among them are not followed, which would lead through all of torch."""
    codes, names = [function.__code__], list[str]()
    for code in codes:
        names += code.co_names
        codes += filter(inspect.iscode, code.co_consts)
    named = {name: function.__globals__[name] for name in names if name in function.__globals__}
    return {name: value for name, value in named.items() if not inspect.isfunction(value)}


def _copied(op: Any) -> Any:
    memo: dict[int, Any] = {}
    parts = [part for _, part in _parts(op, "", set())]
    for part in parts:
        if isinstance(part, Tensor):
            memo[id(part)] = nn.Parameter(part.detach().clone(), requires_grad=part.requires_grad)
            continue
        # deepcopy refuses a lazy buffer, and what an earlier call has left of its graph.
        for tensor in tree.tensors([[*vars(module).values()] for module in part.modules()]):
            if isinstance(tensor, nn.UninitializedBuffer):
                memo[id(tensor)] = nn.UninitializedBuffer(dtype=tensor.dtype)  # type: ignore[call-arg]
            elif not nn.parameter.is_lazy(tensor) and tensor.grad_fn:
                memo[id(tensor)] = tensor.detach().clone()
    result = _copy(op, memo)
    for part in parts:
        for old in [part] if isinstance(part, Tensor) else part.parameters():
            for hook in gradient_hooks(old)[0] if id(old) in memo and not nn.parameter.is_lazy(old) else ():
                memo[id(old)].register_hook(hook)
        if isinstance(part, nn.Module):
            _finish(memo[id(part)], memo)
    return result


def _finish(copied: nn.Module, memo: dict[int, Any]) -> None:
    """Cuts the ties that deepcopy leaves: functions that close over the original, and the graph of TorchScript."""
    for module in copied.modules():
        for table in (vars(module), *(value for value in vars(module).values() if isinstance(value, dict))):
            table.update({key: _copy(value, memo) for key, value in table.items() if inspect.isfunction(value)})
    for weight in copied.parameters():
        if not nn.parameter.is_lazy(weight) and weight.grad_fn:
            weight.detach_().requires_grad_()


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    """Whatever leads to no part stays shared."""
    if id(value) in memo or next(_parts(value, "", set()), None) is None:
        return memo.get(id(value), value)
    if isinstance(value, types.FunctionType):
        return _copy_function(value, memo)
    if not isinstance(value, Part):
        for _, child in _reachable(value):  # deepcopy would pass over the functions among them
            memo[id(child)] = _copy(child, memo)
    return copy.deepcopy(value, memo)


def _copy_function(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    own = {name: new for name, old in _globals(function).items() if (new := _copy(old, memo)) is not old}
    enclosed = _enclosed(function)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    fresh = {name: types.CellType() for name, old in enclosed.items() if next(_parts(old, "", set()), None)}
    namespace = function.__globals__ | own if own else function.__globals__
    result = types.FunctionType(function.__code__, namespace, function.__name__, None, tuple((cells | fresh).values()))
    memo[id(function)] = result  # first, since it may refer to itself
    for name, cell in fresh.items():
        cell.cell_contents = _copy(enclosed[name], memo)
    result.__defaults__ = _copy(function.__defaults__, memo)
    result.__kwdefaults__ = _copy(function.__kwdefaults__, memo)
    return result
