"""Finding where the user's code picks the largest or the middle value along a sequence."""

import re
from typing import Any

from torch import Tensor

from truefit.core import tree
from truefit.core.torch_private import TorchDispatchMode, operator_name
from truefit.engine.tracing.sites import site_of

_SELECTS = re.compile(r"(?!.*(softmax|imum|clamp|backward)).*(max|min|topk|kthvalue|median)")
_MAX_MODE = 2


class Selections(TorchDispatchMode):
    """Padding may win such a choice in one row of a thousand, so rows in which it loses show nothing.

    Attributes:
        sizes: of each such operator, from how many values it has picked each result.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sizes: set[tuple[str, float]] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if "embedding_bag" in (name := operator_name(op)) and "backward" not in name and args[4:5] == (_MAX_MODE,):
            self.sizes.add((name, len(args[1]) / max(len(args[2]), 1)))
        elif _SELECTS.match(name) and isinstance(args[0], Tensor) and args[0].is_floating_point():
            picked = next(iter(tree.tensors(result)), args[0])
            if picked.ndim and picked.numel() and not site_of(name).trusted:
                self.sizes.add((name, args[0].numel() / picked.numel()))
        return result
