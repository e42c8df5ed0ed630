"""Running a model in training mode with its randomness off."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from truefit.core import tf32, tree
from truefit.core.torch_private import PURE_VIEWS, TorchDispatchMode, argument_names, modes_off, operator_name

_UNIFORM = 0.6  # keeps a unit or a branch, whether the test is `u > p` or `floor(u + 1 - p)`, for any usual p
_LOW_UNIFORM = 0.01  # picks every target, where the test is `u < p`
_NORMAL = 0.5  # not zero, which would hide the gradient of a learned scale
_MOST_INTEGER_DRAWS = 500  # code that draws until it likes the result would never end on a fixed one


class Quiet(TorchDispatchMode):
    """Gives every random draw one fixed value, so that a row has the same result in any batch.

    `model.eval()` would not do: it also switches off BatchNorm's statistics and whatever else mixes rows in training
    alone. Permutations are left random, since they do mix rows. With `full_precision` no kernel uses TF32, whose
    rounding would hide an error a hundred times that of float32.

    Attributes:
        low: whether uniform draws are low, for a step that finds no target otherwise.
        silenced: whether any draw was replaced.
        dtypes: those of all results, from which a comparison takes its tolerance.
    """

    def __init__(self, *, silence: bool = True, full_precision: bool = True) -> None:
        super().__init__()
        self.low = self.silenced = False
        self.dtypes: set[torch.dtype] = set()
        self.silence, self._full_precision, self._integer_draws = silence, full_precision, 0

    def __enter__(self) -> Any:
        self._integer_draws = 0
        return super().__enter__()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(op)
        kwargs = kwargs or {}
        random = self.silence and torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        random &= name != "_cudnn_init_dropout_state"  # it refuses a rate of 0, and the recurrent kernel takes one
        if random or (self.silence and ("attention" in name or "rnn" in name or name == "native_dropout_backward")):
            args, kwargs = self._without_dropout(op, name, list(args), dict(kwargs))
        with tf32.off() if self._full_precision and _may_use_tf32(op, args) else nullcontext():
            result = op(*args, **kwargs)
        if random:
            self._fix(op, name.rstrip("_").removesuffix("_like"), args, kwargs, result)
        if isinstance(result, Tensor) and result.numel():
            self.dtypes.add(result.dtype)
        return result

    def _without_dropout(self, op: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Fused kernels draw inside, and take the rate as an argument."""
        off = {"dropout_p": 0.0, "dropout": 0.0} | ({"p": 0.0, "scale": 1.0} if "native_dropout" in name else {})
        for position, argument in enumerate(argument_names(op)):
            place, key = (args, position) if position < len(args) else (kwargs, argument)
            if argument in off and (place is args or key in kwargs) and place[key] != off[argument]:  # type: ignore[index]
                place[key] = off[argument]  # type: ignore[index]
                self.silenced = True
        return args, kwargs

    def _fix(self, op: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given = dict(zip(argument_names(op), args, strict=False)) | kwargs
        value: Any
        if name == "bernoulli":
            value = 1
        elif name in ("rand", "uniform"):
            low, high = given.get("from", 0), given.get("to", 1)
            value = low + (_LOW_UNIFORM if self.low else _UNIFORM) * (high - low)
        elif name in ("randn", "normal"):
            value = given.get("mean", 0) + _NORMAL * given.get("std", 1)
        elif name in ("randint", "random"):
            self._integer_draws += 1
            if self._integer_draws > _MOST_INTEGER_DRAWS:
                return
            low, high = given.get("low", given.get("from", 0)), given.get("high", given.get("to"))
            value = low if high is None else (low + high) // 2
        elif name == "multinomial":
            value = args[0].topk(args[1]).indices if args[1] <= args[0].shape[-1] else 0
        elif name in ("exponential", "geometric", "log_normal", "cauchy", "poisson", "binomial", "_standard_gamma"):
            value = 1
        elif op is torch.ops.aten.rrelu_with_noise.default and given.get("training"):
            value = args[0] * args[1].copy_(torch.where(args[0] > 0, 1.0, given.get("upper", 1 / 3)))
        else:
            return
        if isinstance(value, Tensor):
            result.copy_(value)
        else:
            result.fill_(value)
        self.silenced = True


def is_silenced() -> bool:
    with modes_off() as modes:
        return any(isinstance(mode, Quiet) and mode.silence for mode in modes)


def _may_use_tf32(op: Any, args: Any) -> bool:
    return op not in PURE_VIEWS and any(tensor.is_cuda for tensor in tree.tensors(args))
