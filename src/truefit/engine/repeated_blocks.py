"""Running a few of a model's repeated blocks in place of all, for a check or a probe."""

import re
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

from torch import Tensor, nn

from truefit.core import tree
from truefit.core.outside import package_of
from truefit.core.structure import find_blocks, forward_replaced
from truefit.core.torch_private import MODULE_INTERNALS, function_modes_off, module_hooks
from truefit.engine.tracing.sites import is_trusted

_NUMBER_OF_A_LAYER = re.compile(r"layer_(idx|id|index|num|number)")
_NUMBER_IN_A_PATH = re.compile(r"(?<=[a-z])\.\d+\.")  # a layer of PEFT keeps its own name
_WRAPPERS = ("trl", "accelerate")  # they put code around a model's, and compute nothing across its rows


@dataclass(eq=False)
class Series:
    """Calls of like blocks with the same arguments, of which each takes the result of the one before.

    Attributes:
        forms: of each call that has run: how many Nones follow the tensor in its result, or None if that is no tuple.
    """

    key: Hashable
    forms: list[int | None] = field(default_factory=list)
    result: Callable[[], Tensor | None] = lambda: None
    skipped: int = 0


class RepeatedBlocks:
    """Those of which more than `runs` have the same code and settings. Make it while none is wrapped."""

    def __init__(self, model: nn.Module, runs: int, admits: Callable[[nn.Module], bool]) -> None:
        blocks, self._runs = find_blocks(model).values(), runs
        kinds = {block: _kind_of(block) for block in blocks if len(blocks) > runs and admits(block)}
        numbers = {kind: number for number, (kind, count) in enumerate(Counter(kinds.values()).items()) if count > runs}
        self._kinds = {block: numbers[kind] for block, kind in kinds.items() if kind in numbers}

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(self._kinds)

    @contextmanager
    def skipped(self, on_run: Callable[[Series, Tensor], None] = lambda *_: None) -> Iterator[None]:
        """Inside, the later calls of a Series hand their input on. `on_run` is shown that of each other call."""
        series = Series(None)

        def call(kind: Hashable, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            nonlocal series
            if not (args and isinstance(hidden := args[0], Tensor)):
                return forward(*args, **kwargs)
            key = (kind, _outline(hidden), *kwargs, *map(_identity, tree.leaves((args[1:], kwargs))))
            if key != series.key or hidden is not series.result():  # code between two calls could move the rows
                series = Series(key)
            if len(forms := (own := series).forms) >= self._runs:
                own.skipped += 1
                return hidden if forms[0] is None else (hidden, *[None] * forms[0])
            on_run(own, hidden)
            result = forward(*args, **kwargs)
            first, *rest = result if type(result) is tuple and result else (result,)
            if isinstance(first, Tensor) and _outline(first) == _outline(hidden) and all(x is None for x in rest):
                forms.append(len(rest) if type(result) is tuple else None)
                own.result = weakref.ref(first)
            else:
                own.key = None
            return result

        with ExitStack() as stack:
            for block, number in self._kinds.items():
                kind = number, "forward" in vars(block)  # such as a checkpointed one
                forward = wraps(block.forward)(partial(call, kind, block.forward))
                stack.enter_context(forward_replaced(block, forward))
            yield


def is_stock(root: nn.Module) -> bool:
    """Whether all its code is that of libraries which the Engine trusts."""
    return all(
        _is_stock(getattr(code, "__func__", code))
        for module in root.modules()
        for code in (type(module), vars(module).get("forward", type(module)), *module_hooks(module))
    )


def has_stock_hooks(root: nn.Module) -> bool:
    return all(_is_stock(getattr(hook, "__func__", hook)) for part in root.modules() for hook in module_hooks(part))


def _is_stock(code: Any) -> bool:
    return is_trusted(package := package_of(code)) or package in _WRAPPERS


def _identity(value: Any) -> object:
    """It does not keep the value alive."""
    if type(value) in tree.ATOMS:
        return type(value), value
    try:
        return weakref.ref(value).__call__  # compared by identity, where the reference would ask the value
    except TypeError:
        return object()


def _outline(tensor: Tensor) -> Hashable:
    with function_modes_off():
        return None if tensor.is_nested else tensor.shape, tensor.dtype


def _kind_of(block: nn.Module) -> object:
    return tuple(
        (
            type(module),
            module.training,
            len(module_hooks(module)),
            *map(_setting, (*module.parameters(recurse=False), *module.buffers(recurse=False))),
            *(
                (name, _setting(value))
                for name, value in vars(module).items()
                if name not in MODULE_INTERNALS and not (_NUMBER_OF_A_LAYER.fullmatch(name) and _is_stock(type(module)))
            ),
        )
        for module in block.modules()
    )


def _setting(value: Any) -> object:
    """Objects of one trusted class are alike. Anything else that is of an unknown kind equals only itself."""
    if (kind := type(value)) in tree.ATOMS:
        return kind, _NUMBER_IN_A_PATH.sub(".", value) if kind is str else value
    if isinstance(value, Tensor):
        return _outline(value), value.requires_grad
    if kind in (list, tuple, set, dict):
        return tuple(map(_setting, value.items() if kind is dict else value))
    code = getattr(value, "__func__", value)
    return (
        getattr(code, "__code__", kind)
        if _is_stock(code) and kind.__name__ != "builtin_function_or_method"
        else id(code)
    )
