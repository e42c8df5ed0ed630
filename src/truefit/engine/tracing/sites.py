"""Which line of whose code has called a torch function, and with which Python numbers."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from truefit.core.torch_private import dropped_arguments, function_of
from truefit.engine.tracing.rows import plain_name

# Their tests on a batch's values pick between equal computations, and their sorting routes rows. The checks test that.
_TRUSTED: tuple[str, ...]
_TRUSTED = ("transformers.", "peft.", "torchmetrics.", "timm.", "torchvision.", "torch_geometric.", "truefit.")
_TRUSTED += ("trl.trainer.utils.",)  # its output layer picks the labelled positions, and puts them back
_TRUSTED_IN_TORCH = ("torch.distributions.", "torch.nn.modules.transformer", "torch.nn.modules.rnn")
_CHECKPOINT = "torch.utils.checkpoint."  # which looks at each tensor that is saved
_OWN = ("core", "integrations", "batches", "distributed", "engine", "planner")
_PASSED = ("torch.", "contextlib.", *(f"truefit.{layer}." for layer in _OWN))
_ENTRIES = ("truefit.engine.objective.", "truefit.engine.microbatch.call_parts.")
_NUMBERS = (int, float, bool, np.float64, np.float32)
_MOST_NUMBERS = 64  # that are remembered of a line


class Site(NamedTuple):
    function: str
    file: str | None = None
    line: int = 0
    trusted: bool = False

    def __str__(self) -> str:
        where = f" at {Path(self.file).name}:{self.line}" if self.file and self.line else ""
        return f"`{self.function}`{where}"


Number = tuple[Site, Any]


def is_trusted(module: str) -> bool:
    return f"{module}.".startswith((*_TRUSTED, "torch."))


def site_of(function: str) -> Site:
    """The innermost line that is neither torch's nor the Engine's."""
    frame: Any = sys._getframe(1)
    trusted = in_layer = False
    while frame is not None:
        is_entry, is_passed, is_layer, is_checkpoint, is_trusted = _kind_of(frame.f_globals.get("__name__"))
        if is_entry:
            break
        if not is_passed:
            return Site(function, frame.f_code.co_filename, frame.f_lineno, trusted or is_trusted)
        in_layer = in_layer or is_layer
        trusted = trusted or is_trusted or (is_checkpoint and not in_layer)
        frame = frame.f_back
    return Site(function, None, 0, trusted)


@cache
def _kind_of(name: str | None) -> tuple[bool, ...]:
    """It is asked of every frame of every torch call."""
    module = f"{name}."
    is_passed = module.startswith(_PASSED)
    is_trusted = module.startswith(_TRUSTED_IN_TORCH if is_passed else _TRUSTED)
    return module in _ENTRIES, is_passed, module.startswith("torch.nn."), module == _CHECKPOINT, is_trusted


class NewWrite(Exception):
    """A line that no study has seen is about to change a tensor in place, which could not be undone."""


class CallLog:
    """The torch calls of some passes. What a study has shown holds for the same lines, with the same numbers.

    Attributes:
        numbers: the Python numbers with which the user's lines compute, each with the shape of a result.
        touches_gradients: whether one of the user's lines makes a backward pass, or reads a `.grad`.
        known: if it is set, a write from any other line is stopped.
    """

    def __init__(self, known: set[Site] | None = None) -> None:
        self.sites, self.known, self.touches_gradients = set[Site](), known, False
        self.numbers: dict[Number, torch.Size | None] = {}

    def run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        name, in_place = plain_name(function)
        self.sites.add(site := site_of(name))
        if site.trusted or site.file is None:
            return call()
        self.touches_gradients |= name == "backward" or (name == "grad" and function is not torch.autograd.grad)
        if in_place and self.known is not None and site not in self.known:
            raise NewWrite
        result = call()
        if name == "register_hook":
            for cell in getattr(args[1], "__closure__", None) or ():
                with suppress(ValueError):  # a variable that is set later
                    self._note(site, [cell.cell_contents], None)
        elif type(result) is Tensor and result.is_floating_point() and not result.is_nested:
            self.numbers[site, "with a gradient" if result.requires_grad else "without"] = shape = result.shape
            self._note(site, (*args, *kwargs.values()), shape)
        return result

    def note_custom_nodes(self, nodes: Iterable[Any]) -> None:
        """The numbers that the user's autograd.Functions have kept for their backward pass."""
        for node in nodes:
            if isinstance(node, BackwardCFunction) and not is_trusted(function_of(node).__module__):
                kind = function_of(node)
                site = Site(kind.__name__, getattr(sys.modules.get(kind.__module__), "__file__", kind.__module__))
                self._note(site, vars(node).values(), None)

    def first_other_number(self, on_more_rows: "CallLog") -> Site | None:
        """A line that computes fewer rows with another number. That may change the gradient and not the loss."""
        shapes = {(site, shape) for (site, _), shape in on_more_rows.numbers.items() if shape is not None}
        others = {
            key for key, shape in self.numbers.items() if (key[0], shape) not in shapes and not _is_size(key, shape)
        }
        return first_new({site for site, _ in others - on_more_rows.numbers.keys()}, set())

    def _note(self, site: Site, values: Iterable[Any], shape: torch.Size | None) -> None:
        for value in values:
            if type(value) in _NUMBERS and value == value:
                self.numbers[site, value] = shape


class Sites(TorchFunctionMode):
    """Keeps a CallLog of what runs inside it."""

    def __init__(self, known: set[Site] | None = None) -> None:
        super().__init__()
        self.log = CallLog(known)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {**(kwargs or {}), **dropped_arguments(function)}
        return self.log.run(function, args, kwargs, partial(function, *args, **kwargs))


class NumberChanges:
    """A coefficient that leaves 0, or a rate of dropout, may uncover what no check could see until then."""

    def __init__(self) -> None:
        self._known: dict[Site, set[Any]] = {}
        self._changes: Counter[Any] = Counter()
        self._with_a_zero: set[Site] = set()

    def call_for_a_check(self, log: CallLog, *, just_checked: bool) -> bool:
        """At a line's first new number, and its second, fourth and so on, since a schedule brings one each time."""
        new = [
            key
            for key, shape in log.numbers.items()
            if key[1] not in self._known.get(key[0], ()) and not _is_size(key, shape)
        ]
        for site in (sites := {site for site, _ in new}):
            if len(self._known.setdefault(site, set())) > _MOST_NUMBERS:
                self._known[site] = {number for own, number in log.numbers if own == site}
        for site, number in new:
            self._known[site].add(number)
        # Counted apart, since another schedule on the same line may have changed many times.
        before, self._with_a_zero = self._with_a_zero, {site for site, number in log.numbers if number == 0}
        changes = [] if just_checked else [*sites, *((site, 0) for site in sites & before - self._with_a_zero)]
        self._changes.update(changes)
        return any(self._changes[change].bit_count() == 1 for change in changes)


def _is_size(key: Number, shape: torch.Size | None) -> bool:
    return type(key[1]) is int and key[1] in (shape or ())


def first_different(some: set[Site], others: set[Site]) -> Site | None:
    """Of the user's own lines."""
    return first_new({site for site in some ^ others if site.file is not None}, set())


def first_new(seen: set[Site], known: set[Site]) -> Site | None:
    new = (site for site in seen - known if not site.trusted)
    return min(new, key=lambda site: (site.line, site.function), default=None)
