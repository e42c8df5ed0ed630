"""A trainer's forward pass as an Engine's step, which may run many times and must seem to have run once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truefit.attaching.libraries import refuse
from truefit.core import torch_private, tree
from truefit.core.outside import HostedStep

Forward = Callable[[Any], Any]  # from a batch to its loss, or to the results of an evaluation


class Skips(BaseException):
    """A probe, a check or a micro-batch has returned no loss. It is no failure, from which the Engine would recover."""


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]


# Split calls watch context variables, so a module that logs in its `forward` is seen to need the whole batch.
_CALLS: ContextVar[list[_Call] | None] = ContextVar("calls", default=None)


def deferred(function: Callable[..., Any]) -> Callable[..., None]:
    """Inside a step, it stands for the function. That is called once the step is done, as if by the whole batch."""

    def note(*args: Any, **kwargs: Any) -> None:
        if (calls := _CALLS.get()) is not None:  # a block that is recomputed has made its calls already
            # `loss += penalty` may follow.
            arguments = tree.map_tensors(lambda t: t if t.numel() > 1 else t.detach().clone(), (args, kwargs))
            calls.append(_Call(function, arguments))

    return note


class Step(HostedStep):
    """The numbers in its deferred calls are named terms, so they may be put together from micro-batches.

    A pass that hands on anything else notes that among its `effects`, which the Engine watches. It then runs the step
    once on the whole batch, and takes back what its probes, checks and failed attempts have noted.

    Attributes:
        runs_once: whether it is never to be accumulated.
        may_skip: whether it raises `Skips`.
        is_real: whether the pass under way is such a one, and no probe, check or micro-batch.
        real_passes: how many of those have begun.
        earlier: the gradients that the library holds, which a real pass may read.
    """

    def __init__(self, *, evaluates: bool) -> None:
        self.evaluates, self.is_real, self.real_passes = evaluates, False, 0
        self.runs_once = self.may_skip = False
        self.earlier: dict[Tensor, Tensor | None] = {}
        self.effects = SimpleNamespace(passes=[], others=0)
        self._forward: Forward | None = None
        self._scale = 1.0
        self._last: list[_Call] = []
        self._texts: list[Any] | None = None

    @contextmanager
    def running(self, forward: Forward, scale: float) -> Iterator[None]:
        """For one batch. The loss is multiplied by `scale`."""
        self._forward, self._scale = forward, scale
        try:
            yield
        finally:
            self._forward, self._last, self.earlier, self._texts = None, [], {}, None
            self.effects.passes.clear()

    def __call__(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        assert self._forward is not None
        self.real_passes += self.is_real
        token = _CALLS.set(calls := list[_Call]())
        try:
            with self._gradients_shown():
                result = self._forward(batch)
        finally:
            _CALLS.reset(token)
        calls = calls.copy()  # a split call puts the list back as it found it, when it is recomputed
        if result is None and self.may_skip and not (self.is_real or self.evaluates):
            raise Skips
        has_loss = not self.evaluates and result is not None
        if has_loss and not (isinstance(result, Tensor) and result.numel() == 1):
            return {"loss": result}  # which the Engine refuses, by its form
        with torch_private.function_modes_off():
            terms = _terms_of(calls) if has_loss and not self.runs_once else None
        if terms is not None and not self._has_the_same_texts(calls):
            terms = None
        self._last = [] if terms is None else calls
        if terms is None or self.is_real:
            self.effects.passes.append((calls, result.detach() if has_loss else result))
        if not has_loss:
            return {"loss": torch.zeros((), requires_grad=True)}
        if self._scale != 1:
            result = result.to(torch.promote_types(result.dtype, torch.float32)) * self._scale
        return {"loss": _Finite.apply(result) if self.is_real else result, **(terms or {})}

    def note_effect(self) -> None:
        """Rules micro-batches out for the step, and for the call of a module that is under way."""
        self.effects.others += 1
        deferred(bool)()

    def conclude(self, loss: Tensor, logs: dict[str, float]) -> tuple[list[Callable[[], Any]], Any]:
        """The deferred calls and the result, from the one real pass, or else from the Engine's numbers."""
        if self.effects.passes:
            calls, result = self.effects.passes[-1]
        else:
            names, result = iter(_terms_of(self._last) or ()), loss / self._scale

            def whole(leaf: Any) -> Any:
                return _like(leaf, logs.get(next(names))) if _is_number(leaf) else leaf

            calls = [_Call(call.function, tree.map_leaves(whole, call.arguments)) for call in self._last]
        return [partial(function, *args, **kwargs) for function, (args, kwargs) in calls], result

    def _has_the_same_texts(self, calls: list[_Call]) -> bool:
        """As the first pass on this batch. Text or a flag that follows the rows cannot be put together."""
        texts = [leaf for call in calls for leaf in tree.leaves(call.arguments) if isinstance(leaf, str | bool)]
        self._texts = texts if self._texts is None else self._texts
        return texts == self._texts

    @contextmanager
    def _gradients_shown(self) -> Iterator[None]:
        if not self.is_real or self.evaluates:
            yield
            return
        for leaf, gradient in self.earlier.items():
            leaf.grad = gradient
        before = [_stamp(leaf.grad) for leaf in self.earlier]
        try:
            yield
            if [_stamp(leaf.grad) for leaf in self.earlier] != before:
                refuse(
                    "a step that changes .grad itself, as by calling backward",
                    "Return one loss, and use torch.autograd.grad for any gradient that it needs.",
                )
        finally:
            for leaf in self.earlier:
                leaf.grad = None


class _Finite(torch.autograd.Function):
    """The Engine stops at a NaN, whose gradient may be finite, as when one of two tasks has no target."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor) -> Tensor:
        return loss.nan_to_num(0, 0, 0)

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> Tensor:
        return seed


def _stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), torch_private.version(gradient))


def _terms_of(calls: list[_Call]) -> dict[str, Any] | None:
    """Each number, by the text that comes before it. None if the calls take more than numbers, text and flags."""
    terms: dict[str, Any] = {}
    for call in calls:
        name = "value"
        for key, leaf in _named_leaves(call.arguments):
            if _is_number(leaf):
                stem = key if isinstance(key, str) else name
                terms[f"{stem} #{len(terms) + 1}" if stem in terms or stem == "loss" else stem] = leaf
            elif isinstance(leaf, str):
                name = leaf
            elif not (type(leaf) in tree.ATOMS or (callable(leaf) and not isinstance(leaf, nn.Module))):
                return None
    return terms


def _named_leaves(value: Any, key: Any = None) -> Iterator[tuple[Any, Any]]:
    if (pairs := tree.children(value)) is None:
        yield key, value
    for child_key, child in pairs or ():
        yield from _named_leaves(child, child_key)


def _is_number(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return leaf.ndim == 0 and leaf.dtype != torch.bool and not leaf.is_complex()
    return type(leaf) in (int, float)


def _like(part: Any, whole: float | None) -> Any:
    """The whole batch's number, in the form that a micro-batch's has. A batch with no target has none."""
    if part.is_floating_point() if isinstance(part, Tensor) else isinstance(part, float):
        whole = float("nan") if whole is None else whole
    else:
        whole = 0 if whole is None else round(whole)
    return torch.full_like(part, whole) if isinstance(part, Tensor) else whole
