"""Finding the modules that use a layer's weight without calling the layer, which would pass its adapter by."""

import dis
import inspect
import re
from collections.abc import Hashable
from functools import lru_cache
from types import CodeType
from typing import Any, cast

from torch import nn

from truefit.adapters.low_rank import kind_of

# `Tensor` follows in `isinstance(layer.weight, torch.Tensor)`.
_NOT_VALUES = r"(?!(dtype|device|shape|size|ndim|is_cuda|requires_grad|Tensor)\.)"
_UNSEEN = frozenset(("BINARY_SUBSCR", "BINARY_OP", "EXTENDED_ARG", "LOAD_GLOBAL"))


def reader_of(model: nn.Module, path: str) -> nn.Module | None:
    """The outermost module whose forward pass needs the layer's adapted weight, if any does."""
    parts = path.split(".") if path else []
    for depth in range(len(parts)):
        ancestor = model.get_submodule(".".join(parts[:depth]))
        # This one reads weights only on its fused path, which it leaves when a module inside has a hook.
        if type(ancestor).forward is nn.TransformerEncoderLayer.forward:
            continue
        chain = re.escape(".".join(parts[depth:]))
        if re.search(rf"\.{chain}\.weight\.{_NOT_VALUES}", _attributes_read(cast(Hashable, type(ancestor)))):
            return ancestor
    layer = model.get_submodule(path)
    # What a forward of its own does with the input is unknown, but it does it with the weight.
    is_plain = type(layer).forward is getattr(kind_of(layer), "forward", None)
    return None if is_plain and not isinstance(layer, nn.MultiheadAttention) else layer


@lru_cache(maxsize=256)
def _attributes_read(cls: Any) -> str:
    """The attributes and indices that `forward` and the methods it names read, in order, as ".proj.weight..bias."."""
    words: list[str] = []
    names, seen = ["forward"], set()
    while names:
        if (name := names.pop()) in seen:
            continue
        seen.add(name)
        for owner in cls.__mro__:
            method = vars(owner).get(name)
            method = method.fget if isinstance(method, property) else method
            if inspect.isfunction(method) and owner is not nn.Module:
                found = _words(inspect.unwrap(method).__code__)
                words += found
                names += found
    return ".".join(["", *words, ""])


def _words(code: CodeType) -> list[str]:
    words = []
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            words += _words(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST", "LOAD_SMALL_INT"):
            words.append(str(step.argval))
        elif step.opname not in _UNSEEN:
            words.append("")
    return words
