"""Which line of whose code has called a torch function."""

import sys
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from truefit.core.torch_private import dropped_arguments
from truefit.engine.tracing.rows import plain_name

# Their tests on a batch's values pick between equal computations, and their sorting routes rows. The checks test that.
_TRUSTED = ("transformers.", "peft.", "torchmetrics.", "timm.", "torchvision.", "torch_geometric.", "truefit.")
_TRUSTED_IN_TORCH = ("torch.distributions.", "torch.nn.modules.transformer", "torch.nn.modules.rnn")
_CHECKPOINT = "torch.utils.checkpoint."  # which looks at each tensor that is saved
_OWN = ("core", "integrations", "batches", "distributed", "engine", "planner")
_PASSED = ("torch.", "contextlib.", *(f"truefit.{layer}." for layer in _OWN))
_ENTRIES = ("truefit.engine.objective.", "truefit.engine.microbatch.call_parts.")


class Site(NamedTuple):
    function: str
    code: CodeType | None = None
    line: int = 0
    trusted: bool = False

    def __str__(self) -> str:
        where = f" at {Path(self.code.co_filename).name}:{self.line}" if self.code else ""
        return f"`{self.function}`{where}"


def is_trusted(module: str) -> bool:
    return f"{module}.".startswith((*_TRUSTED, "torch."))


def site_of(function: str) -> Site:
    """The innermost line that is neither torch's nor the Engine's."""
    frame: Any = sys._getframe(1)
    trusted = in_layer = False
    while frame is not None and (module := f"{frame.f_globals.get('__name__')}.") not in _ENTRIES:
        if not module.startswith(_PASSED):
            return Site(function, frame.f_code, frame.f_lineno, trusted or module.startswith(_TRUSTED))
        in_layer = in_layer or module.startswith("torch.nn.")
        trusted = trusted or module.startswith(_TRUSTED_IN_TORCH) or (module == _CHECKPOINT and not in_layer)
        frame = frame.f_back
    return Site(function, trusted=trusted)


class Sites(TorchFunctionMode):
    """Collects the calls that run inside it. One that no study has seen has not been shown to keep rows apart."""

    def __init__(self, *, with_numbers: bool = False) -> None:
        super().__init__()
        self.seen: set[Site] = set()
        self._numbers: set[tuple[Site, float, torch.Size]] = set()
        self._with_numbers = with_numbers

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.add(site := site_of(plain_name(function)[0]))
        result = function(*args, **(kwargs := {**(kwargs or {}), **dropped_arguments(function)}))
        if self._with_numbers and site.code is not None and not site.trusted and _has_real_values(result):
            numbers = [number for number in (*args, *kwargs.values()) if type(number) in (int, float)]
            self._numbers |= {(site, number, result.shape) for number in numbers if number == number}
        return result

    def first_other_number(self, on_more_rows: "Sites") -> Site | None:
        """A line that computes fewer rows with another Python number. That may change the gradient and not the loss."""
        numbers = {(site, number) for site, number, _ in on_more_rows._numbers}
        shapes = {(site, shape) for site, _, shape in on_more_rows._numbers}
        others = {
            site
            for site, number, shape in self._numbers
            if (site, number) not in numbers and (site, shape) not in shapes and not _is_a_size(number, shape)
        }
        return first_new(others, set())


def _has_real_values(result: Any) -> bool:
    return isinstance(result, Tensor) and result.is_floating_point() and not result.is_nested


def _is_a_size(number: float, shape: torch.Size) -> bool:
    return isinstance(number, int) and number in shape


def first_different(some: set[Site], others: set[Site]) -> Site | None:
    """Of the user's own lines."""
    return first_new({site for site in some ^ others if site.code is not None}, set())


def first_new(seen: set[Site], known: set[Site]) -> Site | None:
    new = (site for site in seen - known if not site.trusted)
    return min(new, key=lambda site: (site.line, site.function), default=None)
