"""A digest of what a plan is an answer to. It is the same in each process that runs the same job."""

import functools
import hashlib
import os
import platform
import sys
import types
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import torch
from torch import Tensor, nn

from truefit.core import tree
from truefit.core.absent import Offloaded
from truefit.core.optimizers import optimizers_in
from truefit.core.outside import HostedStep, is_library, package_of
from truefit.core.state import modules_of
from truefit.engine.runner import Runner


def plan_key(runner: Runner, request: list[Any]) -> str:
    """It misses the values in closures and globals, so a plan that is found by it has yet to be shown to fit."""
    task, modules = runner.task, modules_of(runner.task)
    code = [task.step, task.loss, *dict.fromkeys(map(type, modules))]
    parts = [
        request,
        _machine(runner.device),
        [_module(module) for module in modules],
        [part for each in code for part in _code(each)],
        [(_name(type(each)), [_group(g) for g in each.param_groups]) for each in optimizers_in(runner.optimizer)],
        (runner.offloading.only_frozen, task.batch_dim, sorted(task.metrics or ())),
    ]
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def _machine(device: torch.device) -> list[Any]:
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    versions = _release(), torch.__version__, sys.version
    return [platform.node(), os.cpu_count(), torch.get_num_threads(), device.type, processor, versions]


@functools.cache
def _release() -> list[str]:
    """None is found if it runs from a folder that has not been installed."""
    return [each.version for each in metadata.distributions(name="truefit")]


def _module(module: nn.Module) -> list[Any]:
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    attention = getattr(vars(module).get("config"), "_attn_implementation", None)  # transformers' choice of kernel
    return [
        _name(type(module)),
        _settings(vars(module) | {"attention": attention}),
        [_form(tensor) for tensor in tensors],
    ]


def _group(group: dict[str, Any]) -> list[Any]:
    """The rate changes nothing that a plan depends on, and is what people try many of."""
    return [len(group["params"]), _settings({k: v for k, v in group.items() if "lr" not in k.split("_")})]


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.dtype, tensor.requires_grad, isinstance(tensor, Offloaded)


def _settings(values: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in values.items() if not name.startswith("_") and _is_plain(value)]


def _is_plain(value: Any) -> bool:
    return type(value) in tree.ATOMS or (type(value) is tuple and all(map(_is_plain, value)))


def _code(value: Any) -> Iterator[Any]:
    """The instructions of the user's own code, and the version of a library's."""
    if isinstance(value, types.CodeType):
        yield value.co_code, value.co_names, [constant for constant in value.co_consts if _is_plain(constant)]
        for inner in value.co_consts:
            yield from _code(inner) if isinstance(inner, types.CodeType) else ()
    elif isinstance(value, types.FunctionType):
        yield from _code(value.__code__)
    elif isinstance(value, types.MethodType):
        yield from _code(value.__func__)
    elif isinstance(value, functools.partial):
        yield _settings(value.keywords)
        yield from _code(value.func)
    elif isinstance(value, HostedStep):
        yield value.evaluates
        for part in (*value.functions, *(type(holder) for holder, _ in value.holders)):
            yield from _code(part)
    elif isinstance(value, type):
        for kind in value.__mro__:
            package = package_of(kind)
            yield _name(kind), str(getattr(sys.modules.get(package), "__version__", ""))
            for method in () if is_library(package) else vars(kind).values():
                yield from _code(method) if isinstance(method, types.FunctionType) else ()
    elif value is not None:
        yield from _code(type(value))


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
