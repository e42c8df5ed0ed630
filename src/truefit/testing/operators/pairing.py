"""Which tensor of a candidate stands for which of the operator's, where their names differ."""

from collections.abc import Callable, Mapping

from torch import Tensor

from truefit.core.state import identical

_Named = tuple[str, Tensor]


def paired(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Their tensors under our names. Those with no counterpart are left out."""
    pairs: dict[str, Tensor] = {}
    free = dict(theirs)
    for rule in _RULES:
        for name, tensor in ours.items():
            if name not in pairs:
                fitting = (o for o in free.items() if o[1].shape == tensor.shape and rule((name, tensor), o))
                if match := next(fitting, None):
                    pairs[name] = free.pop(match[0])
    return {name: pairs[name] for name in ours if name in pairs}


def _same_ending(ours: _Named, theirs: _Named) -> bool:
    return ours[0].rpartition(".")[2] == theirs[0].rpartition(".")[2]


def _same_values(ours: _Named, theirs: _Named) -> bool:
    return identical(ours[1].detach().cpu(), theirs[1].detach().cpu())


# From the surest sign to none but the shape and the order.
_RULES: tuple[Callable[[_Named, _Named], bool], ...] = (
    lambda ours, theirs: ours[0] == theirs[0],
    lambda ours, theirs: _same_ending(ours, theirs) and _same_values(ours, theirs),
    lambda ours, theirs: theirs[0].endswith(f".{ours[0]}") or ours[0].endswith(f".{theirs[0]}"),
    _same_values,
    _same_ending,
    lambda ours, theirs: True,
)
