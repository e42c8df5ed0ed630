"""Keeping the values that a check makes up from failing inside an accelerator's kernel.

An index that is out of range raises on a CPU. On a GPU it is a device-side assert, after which the process cannot use
the device again.
"""

from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from truefit.core import randomness, tree
from truefit.core.torch_private import TorchDispatchMode, modes_off, operator_name

_WITH_A_DOMAIN = frozenset(("binary_cross_entropy", "bernoulli", "binomial", "multinomial", "poisson", "_assert_async"))


def checked_on_host(device: torch.device) -> AbstractContextManager[Any]:
    """Inside, an operator that could assert runs on the host first, where it raises instead."""
    return nullcontext() if device.type == "cpu" else _HostFirst()


class _HostFirst(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors, has_domain = tree.tensors((args, kwargs)), operator_name(op).rstrip("_") in _WITH_A_DOMAIN
        may_index = not (getattr(op, "is_view", False) or torch.Tag.pointwise in getattr(op, "tags", ()))
        may_index = may_index and not all(map(_is_inexact, tensors))
        if (has_domain or may_index) and not all(tensor.is_cpu for tensor in tensors):

            def on_host(tensor: Tensor) -> Tensor:
                # Of a table that is indexed, the shape is enough.
                blank = _is_inexact(tensor) and not has_domain and tensor.layout == torch.strided
                return torch.empty_like(tensor, device="cpu") if blank else tensor.to("cpu", copy=True)

            options = {name: value for name, value in kwargs.items() if name not in ("generator", "device")}
            with modes_off(), randomness.aside(), suppress(NotImplementedError):
                op(*tree.map_tensors(on_host, args), **tree.map_tensors(on_host, options))
        return op(*args, **kwargs)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
