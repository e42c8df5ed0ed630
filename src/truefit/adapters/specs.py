"""What to add to a model."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from truefit.adapters.errors import BadArgument, check_number, check_size
from truefit.adapters.strategies import as_strategy

Names = str | Sequence[str]


@dataclass(frozen=True)
class LoRA:
    """`y = base(x) + alpha / rank · B(A(dropout(x)))` on each target.

    Attributes:
        targets: a list, whose entries match a path equal to them or ending in `.entry`; a regular expression over the
            whole path; or "all-linear", the default.
        train: modules that are trained in full, matched like a list of targets. The adapter owns their new values.
        use_rslora: divide by the root of the rank.
        use_dora: also learn the length of each output's weights.
        init: how A starts: "kaiming" or "gaussian".
        exclude: modules that are no targets, given like targets.
        rank_pattern: regular expression for the end of a path → the rank there. Likewise `alpha_pattern`.
        layers_to_transform: the numbers of the only layers in which a list of targets matches.
        layers_pattern: the name of the list that holds those layers, where it is not the first in the path.
    """

    rank: int = 8
    alpha: float = 16
    targets: Names | None = None
    dropout: float = 0.0
    train: Names = ()
    _: KW_ONLY
    use_rslora: bool = False
    use_dora: bool = False
    init: str = "kaiming"
    exclude: Names = ()
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    layers_to_transform: int | Sequence[int] = ()
    layers_pattern: Names = ()

    def __post_init__(self) -> None:
        check_size("rank (r)", self.rank)
        check_number("alpha (lora_alpha)", self.alpha)
        check_number("dropout (lora_dropout)", self.dropout, most=1)
        for name in ("use_rslora", "use_dora"):
            if not isinstance(value := getattr(self, name), bool):
                raise BadArgument(f"{name} must be true or false, not {value!r}.")
        if self.init not in ("kaiming", "gaussian"):
            raise BadArgument(f'init must be "kaiming" or "gaussian", not {self.init!r}.')
        tidy = {
            "targets": _names("targets (target_modules)", "all-linear" if self.targets is None else self.targets),
            "exclude": _names("exclude (exclude_modules)", self.exclude),
            "train": _names("train (modules_to_save)", _several(self.train)),
            "layers_pattern": _names("layers_pattern", _several(self.layers_pattern)),
            "layers_to_transform": _layers(self.layers_to_transform),
            "rank_pattern": _patterns("rank_pattern", self.rank_pattern, check_size),
            "alpha_pattern": _patterns("alpha_pattern", self.alpha_pattern, check_number),
        }
        vars(self).update(tidy)
        for pattern in self.layers_pattern:
            _check_expression("layers_pattern", pattern)
        if self.layers_to_transform and isinstance(self.targets, str):
            raise BadArgument('layers_to_transform needs a list of targets, such as ["q_proj", "v_proj"].')

    def rank_at(self, path: str) -> int:
        return _at(path, self.rank_pattern, self.rank)

    def scale_at(self, path: str) -> float:
        rank = self.rank_at(path)
        return _at(path, self.alpha_pattern, self.alpha) / (math.sqrt(rank) if self.use_rslora else rank)


@dataclass(frozen=True)
class Bottleneck:
    """A `LinearAdapter` of inner size `dim` on the output of each module that `after` matches, as LoRA's targets do.

    Attributes:
        width: the features of that output. Default: those of the module's last layer.
        strategy: a strategy or its config. Default: residual.
    """

    dim: int
    after: Names
    width: int | None = None
    strategy: Any = None

    def __post_init__(self) -> None:
        check_size("dim", self.dim)
        if self.width is not None:
            check_size("width", self.width)
        as_strategy(self.strategy)
        vars(self).update(after=_names("after", self.after))


def _several(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


def _names(setting: str, value: Any) -> str | tuple[str, ...]:
    if isinstance(value, str):
        _check_expression(setting, value)
        return value
    if not isinstance(value, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in value):
        raise BadArgument(f"{setting} must be a list of module names, not {value!r}.")
    return tuple(sorted(value) if isinstance(value, set | frozenset) else value)


def _layers(value: Any) -> tuple[int, ...]:
    numbers = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(type(number) is int for number in numbers):
        raise BadArgument(f"layers_to_transform must be a layer's number or a list of them, not {value!r}.")
    return numbers


def _patterns(setting: str, value: Any, check: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise BadArgument(f"{setting} must map module names to numbers, not {value!r}.")
    for pattern, number in value.items():
        _check_expression(setting, pattern)
        check(f"{setting}[{pattern!r}]", number)
    return dict(value)


def _check_expression(setting: str, pattern: Any) -> None:
    try:
        re.compile(pattern)
    except (re.error, TypeError) as error:
        raise BadArgument(f"{setting} has {pattern!r}, which is no regular expression: {error}.") from None


def _at(path: str, patterns: Mapping[str, Any], default: Any) -> Any:
    return next((value for end, value in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", path)), default)
