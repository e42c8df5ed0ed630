"""Finding the module in which a difference starts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truefit.core import tree
from truefit.core.torch_private import in_backward
from truefit.testing.operators.judging import Judge
from truefit.testing.operators.subject import Subject
from truefit.testing.operators.trial import GRADIENT, OUTPUT, Key
from truefit.testing.operators.values import snapshot

Tensors = dict[Key, Tensor]


@dataclass
class _Call:
    """What went into one call of a module and what came out, on the way forwards and on the way back."""

    forward: tuple[Tensors, Tensors] = field(default_factory=lambda: ({}, {}))
    backward: tuple[Tensors, Tensors] = field(default_factory=lambda: ({}, {}))


class Recorder:
    """Keeps the calls by module and number, in the order in which they ended, so inner ones come first."""

    def __init__(self) -> None:
        self.calls: dict[tuple[str, int], _Call] = {}
        self.classes: dict[str, str] = {}
        self._open: list[_Call] = []

    @contextmanager
    def observing(self, subject: Subject) -> Iterator[None]:
        self.calls.clear()
        with ExitStack() as hooks:
            for name, module in subject.submodules().items():
                self.classes[name] = type(module).__name__
                if not isinstance(module, torch.jit.ScriptModule):
                    enter, leave = map(torch.compiler.disable, (self._enter, partial(self._leave, name)))
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(leave))
            yield

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        # The gradient of a view is this module's share alone.
        views = {id(t): t.view_as(t) for t in tree.tensors((args, kwargs)) if _has_gradient(t)}
        arguments = tree.map_tensors(lambda tensor: views.get(id(tensor), tensor), (args, kwargs))
        if not in_backward():
            self._open.append(call := _Call())
            _note(arguments, call.forward[0], call.backward[1])
        return arguments

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if not in_backward():
            call = self.calls[name, sum(other == name for other, _ in self.calls)] = self._open.pop()
            _note(output, call.forward[1], call.backward[0])


def origin(expected: Recorder, found: Recorder, key: Key, tolerance: float) -> str | None:
    """The innermost module that was given the same on both sides, and made something else of it."""

    def differ(right: Tensors, got: Tensors) -> bool:
        judge = Judge(right, tolerance)
        return any(judge.difference(k, right.get(k), got.get(k)) for k in right.keys() | got.keys())

    if not found.classes:
        return None
    # A candidate may hold the operator's modules further down.
    prefix = max(found.classes, key=lambda p: sum(_under(p, name) in found.classes for name in expected.classes))
    direction = "backward" if key.kind == GRADIENT else "forward"
    owner = _under(prefix, key.name.strip("'").rpartition(".")[0]) if key.name.startswith("'") else None
    for (name, number), right in expected.calls.items():
        if (got := found.calls.get((_under(prefix, name), number))) is not None:
            given, made = zip(getattr(right, direction), getattr(got, direction), strict=True)
            if not differ(*given) and (differ(*made) or _under(prefix, name) == owner):
                return _named(_under(prefix, name), found)
    return _named("", found) if "" in found.classes else None


def _named(name: str, recorder: Recorder) -> str:
    return f"the module {name!r} ({recorder.classes[name]})" if name else f"{recorder.classes[name]} itself"


def _under(prefix: str, name: str) -> str:
    return f"{prefix}.{name}".strip(".")


def _has_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.layout == torch.strided and not tensor.is_nested


def _note(value: Any, values: Tensors, gradients: Tensors) -> None:
    for number, tensor in enumerate(tree.tensors(value)):
        values[Key(OUTPUT, str(number))] = snapshot(tensor)
        if _has_gradient(tensor):
            tensor.register_hook(partial(_keep, gradients, Key(GRADIENT, str(number))))


def _keep(gradients: Tensors, key: Key, gradient: Tensor | None) -> None:
    if gradient is not None:
        gradients[key] = snapshot(gradient)
