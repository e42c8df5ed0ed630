"""Giving each micro-batch its part of the dropout masks and other noise that the whole batch would draw, on a CPU.

Inside a micro-batch, the seed of torch's generator names the micro-batch and its next draw. So whatever puts the
generator back to run code again, as activation checkpointing does, gets the same noise again.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truefit.core import torch_private
from truefit.core.randomness import derive_seed
from truefit.core.torch_private import TorchDispatchMode, modes_off
from truefit.engine.quiet import is_silenced

_FILLS = {"rand": "uniform", "randn": "normal", "randint": "random"}
_IN_PLACE = ("bernoulli", "uniform", "normal", "exponential", "random")

Fill = Callable[[Tensor, torch.Generator], Tensor]


class Draw(NamedTuple):
    """`dim` has the rows, unless all share the draw. `order` has the dimensions as they lie in memory."""

    name: str
    dim: int | None
    order: tuple[int, ...]


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    strides = tensor.stride()
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))


def is_draw(op: Any, given: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    return all(given.get(name, True) for name in ("dropout_p", "dropout", "train", "training"))


def can_give(name: str, given: dict[str, Any]) -> bool:
    """Whether what the operator draws is the same whatever the tensors that it is given hold."""
    if name == "normal":
        return not any(torch.is_tensor(given.get(key)) for key in ("mean", "std"))
    return name in _IN_PLACE or name.removesuffix("_like") in _FILLS


class Masks(TorchDispatchMode):
    """The noise of one update. It must be entered wherever a micro-batch runs, or is recomputed.

    Attributes:
        faithful: False once a draw has come that no study had seen. That one is other noise of the same distribution.
    """

    def __init__(self, room: float) -> None:
        """`room` is the bytes in which noise may wait, a bit for each element of a mask. The rest is drawn twice."""
        super().__init__()
        self.room, self.faithful, self.is_on = room, True, False
        self.places: dict[int, tuple[Noise, int, int]] = {}

    @contextmanager
    def on(self) -> Iterator[None]:
        if self.is_on:
            yield
            return
        self.is_on = True
        try:
            with self:
                yield
        finally:
            self.is_on = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        given = torch_private.arguments_by_name(op, args, kwargs)
        if (place := self.places.get(torch.initial_seed())) is None or not is_draw(op, given):
            return op(*args, **kwargs)
        if is_silenced():
            return op(*args, **kwargs)
        noise, number, position = place
        name = torch_private.operator_name(op)
        result = args[0] if name.endswith("_") else op(*args, **kwargs)
        if not noise.give(number, position, name.rstrip("_"), given, result):
            self.faithful = False
            result = op(*args, **kwargs)
        noise.point_to(number, position + 1)
        return result


class Noise:
    """The draws of code that runs in micro-batches of these sizes, from the generator's state as it is now."""

    def __init__(self, masks: Masks, draws: Sequence[Draw], sizes: Sequence[int]) -> None:
        self._masks, self._draws, self._sizes = masks, draws, sizes
        self._generator = torch.Generator().set_state(state := torch.get_rng_state())
        self._seed = derive_seed(state.numpy().tobytes().hex(), len(masks.places)) >> 1
        self._parts: list[tuple[tuple[int, ...], list[Callable[[], Tensor]]]] = []

    @contextmanager
    def of(self, number: int) -> Iterator[None]:
        """For the forward pass of a micro-batch. Afterwards the generator is where the whole batch would leave it."""
        self.point_to(number, 0)
        try:
            yield
        finally:
            if len(self._parts) < len(self._draws):  # or the next update might start from the same state
                self._masks.faithful = False
                torch.empty(()).uniform_(generator=self._generator)
            torch.set_rng_state(self._generator.get_state())

    def point_to(self, number: int, position: int) -> None:
        seed = self._seed + position * len(self._sizes) + number
        self._masks.places[seed] = self, number, position
        torch.default_generator.manual_seed(seed)

    def give(self, number: int, position: int, name: str, given: dict[str, Any], result: Tensor) -> bool:
        """Fills the result with its part. False says that this is not the draw that was expected."""
        if position >= len(self._draws) or position > len(self._parts) or not result.is_cpu:
            return False
        draw, shape = self._draws[position], list(result.shape)
        if draw.name != name or len(draw.order) != result.ndim or not can_give(name, given):
            return False
        if draw.dim is not None:
            shape[draw.dim], rest = divmod(shape[draw.dim], self._sizes[number])
            if rest:
                return False
        fill, dtype, chances = _fill(name, given, result)
        with modes_off(), torch.no_grad():
            if position == len(self._parts):
                self._parts.append((tuple(shape), self._draw_all(draw, shape, fill, dtype)))
            if self._parts[position][0] != tuple(shape):
                return False
            part = self._parts[position][1][number]()
            result.data.copy_(part if chances is None else part < chances)
        return True

    def _draw_all(self, draw: Draw, shape: list[int], fill: Fill, dtype: torch.dtype) -> list[Callable[[], Tensor]]:
        def drawn(rows: int, generator: torch.Generator) -> Tensor:
            sizes = [size * rows if dim == draw.dim else size for dim, size in enumerate(shape)]
            return fill(torch.empty_permuted(sizes, draw.order, dtype=dtype, device="cpu"), generator)

        def again(state: Tensor, rows: int, start: int, count: int) -> Tensor:
            return part(drawn(rows, torch.Generator().set_state(state)), start, count)

        def part(whole: Tensor, start: int, count: int) -> Tensor:
            return (
                whole if draw.dim is None else whole.narrow(draw.dim, start * shape[draw.dim], count * shape[draw.dim])
            )

        size = math.prod(shape) * sum(self._sizes) * (1 / 8 if dtype == torch.bool else dtype.itemsize)
        if keeps := size <= self._masks.room:
            self._masks.room -= size
        in_order = draw.order[:1] == (draw.dim,) and _goes_on(draw.name if dtype != torch.bool else "mask")
        parts: list[Callable[[], Tensor]] = []
        for run in [[size] for size in self._sizes] if in_order else [self._sizes]:
            state, start = self._generator.get_state(), 0
            whole = drawn(sum(run), self._generator)
            for count in run:
                parts.append(
                    _kept(part(whole, start, count))
                    if keeps
                    else functools.partial(again, state, sum(run), start, count)
                )
                start += count
        return parts


def _kept(part: Tensor) -> Callable[[], Tensor]:
    if part.dtype != torch.bool:
        return lambda: part
    bits, shape = np.packbits(part.numpy(), axis=None), part.shape
    return lambda: torch.from_numpy(np.unpackbits(bits, count=shape.numel())).view(shape)


def _fill(name: str, given: dict[str, Any], result: Tensor) -> tuple[Fill, torch.dtype, Tensor | None]:
    """How to draw the same in place, in which dtype, and for a Bernoulli draw the chances to compare that with."""
    name, dtype, chances = _FILLS.get(name.removesuffix("_like"), name), result.dtype, None
    options: list[Any] = []
    if name == "bernoulli":
        if torch.is_tensor(p := given.get("p", given["self"])):
            name, dtype, chances = "uniform", torch.promote_types(p.dtype, torch.float32), p
        else:
            dtype, options = torch.bool, [p]
    elif name == "random" and "high" in given:
        options = [given.get("low", 0), given["high"]]
    else:
        options = [given[key] for key in ("from", "to", "mean", "std", "lambd") if key in given]
    return lambda tensor, generator: getattr(tensor, f"{name}_")(*options, generator=generator), dtype, chances


@functools.cache
def _goes_on(name: str) -> bool:
    """Whether two draws make the numbers of one. Normal ones do not, nor do masks on some processors."""
    name = _FILLS.get(name.removesuffix("_like"), name)
    method = {"mask": "bernoulli_", "bernoulli": "uniform_"}.get(name, f"{name}_")

    def drawn(*counts: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.cat([getattr(torch.empty(count, device="cpu"), method)(generator=generator) for count in counts])

    return torch.equal(drawn(4099), drawn(7, 4001, 91))
