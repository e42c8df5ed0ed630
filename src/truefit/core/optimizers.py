"""Several optimizers or schedulers as one, and the modes of a schedule-free optimizer."""

import copy
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from truefit.core.errors import ConfigError


def as_optimizer(value: Any) -> Optimizer:
    """An optimizer as it is, or a list or tuple of them as one."""
    given = list(value) if isinstance(value, list | tuple) else [value]
    wrong = [each for each in given if not isinstance(each, Optimizer)]
    if wrong or not given:
        found = f"an empty {type(value).__name__}" if not given else type(wrong[0]).__name__
        found = f"the class {wrong[0].__name__}" if wrong and isinstance(wrong[0], type) else found
        raise ConfigError(
            f"Expected a torch.optim.Optimizer, or a list of them, not {found}. "
            "For example: optimizer=torch.optim.AdamW(model.parameters(), lr=3e-4)"
        )
    return given[0] if len(given) == 1 else CombinedOptimizer([each for one in given for each in optimizers_in(one)])


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    return list(optimizer) if isinstance(optimizer, CombinedOptimizer) else [optimizer]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Each group's, without its parameters."""
    groups = optimizer.param_groups
    return [{key: value for key, value in group.items() if key not in ("params", "param_names")} for group in groups]


@contextmanager
def settings_kept(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Afterwards their groups and attributes have the entries that they had."""
    tables = [table for each in optimizers for table in (vars(each), *each.param_groups)]
    before = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)


def name_of(optimizer: Optimizer) -> str:
    return " and ".join(type(each).__name__ for each in optimizers_in(optimizer))


def with_modes(optimizer: Optimizer) -> list[Any]:
    """Those in it that have `train` and `eval`, which move the weights between where it steps and what is scored."""
    return [each for each in optimizers_in(optimizer) if hasattr(each, "train") and hasattr(each, "eval")]


def set_mode(optimizer: Optimizer, *, training: bool) -> None:
    for each in with_modes(optimizer):
        (each.train if training else each.eval)()


def copy_of(optimizer: Optimizer, shared: Iterable[Any] = ()) -> Optimizer:
    """One with the same parameters, its own state and settings, and no hooks. What is `shared` is not copied."""
    if isinstance(optimizer, CombinedOptimizer):
        shared = list(shared)
        return CombinedOptimizer([copy_of(each, shared) for each in optimizer])
    memo = {id(each): each for each in (*parameters_of(optimizer), *shared)}
    twin = copy.deepcopy(optimizer, memo)
    # torch copies none of a subclass's attributes. `step` is a scheduler's wrapper, which steps the original.
    for name in vars(optimizer).keys() - vars(twin).keys() - {"step"}:
        try:
            vars(twin)[name] = copy.deepcopy(vars(optimizer)[name], memo)
        except TypeError:  # such as a lock or an open file
            vars(twin)[name] = vars(optimizer)[name]
    return twin


class CombinedOptimizer(Optimizer):
    """Steps its members in order. Its groups and state are theirs, and it can be indexed or unpacked into them."""

    members: tuple[Optimizer, ...]

    def __init__(self, members: Sequence[Optimizer]) -> None:
        owners: dict[Tensor, int] = {}
        for number, member in enumerate(members):
            for parameter in parameters_of(member):
                if (first := owners.setdefault(parameter, number)) != number:
                    raise ConfigError(
                        f"A parameter of shape {list(parameter.shape)} is in optimizer {first} "
                        f"({name_of(members[first])}) and in optimizer {number} ({name_of(member)}), so it would be "
                        "updated twice. Give each parameter to one of them. A tied weight is one parameter."
                    )
        # A scheduler asks `defaults` which settings all groups have.
        defaults = {k: v for k, v in members[0].defaults.items() if all(k in each.defaults for each in members)}
        self.__setstate__({"members": tuple(members), "defaults": defaults})  # `__init__` would make its own groups

    def __getstate__(self) -> dict[str, Any]:
        return {"members": self.members, "defaults": self.defaults}

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self.members)

    def __getitem__(self, index: int) -> Optimizer:
        return self.members[index]

    # Looked up each time, since `load_state_dict` gives a member new ones.
    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self for group in member.param_groups]

    @property
    def state(self) -> MutableMapping[Tensor, Any]:  # type: ignore[override]
        return _CombinedState(self.members)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for member in self:
            member.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self:
            member.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ConfigError(f"Say which of {name_of(self)} gets the group: optimizer[0].add_param_group(...).")

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [member.state_dict() for member in self]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for member, state in zip(self, state_dict["optimizers"], strict=True):
            member.load_state_dict(state)


class _CombinedState(MutableMapping[Tensor, Any]):
    def __init__(self, members: Sequence[Optimizer]) -> None:
        self._members = members

    def __iter__(self) -> Iterator[Tensor]:
        return (key for member in self._members for key in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)

    def __contains__(self, key: object) -> bool:
        return any(key in member.state for member in self._members)

    def __getitem__(self, key: Tensor) -> Any:
        return self._home(key)[key]

    def __setitem__(self, key: Tensor, value: Any) -> None:
        self._home(key)[key] = value

    def __delitem__(self, key: Tensor) -> None:
        del self._home(key)[key]

    def get(self, key: Tensor, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (indexing would add an empty entry)

    def _home(self, key: Tensor) -> dict[Tensor, Any]:
        for member in self._members:
            if key in member.state:
                return member.state
        for member in self._members:
            if any(key is parameter for parameter in parameters_of(member)):
                return member.state
        raise KeyError(key)


def as_scheduler(schedulers: Sequence[Any]) -> Any:
    """Several as one, or None for none."""
    return CombinedScheduler(schedulers) if len(schedulers) > 1 else next(iter(schedulers), None)


def schedulers_in(scheduler: Any) -> list[Any]:
    if isinstance(scheduler, CombinedScheduler):
        return list(scheduler.members)
    return [] if scheduler is None else [scheduler]


class CombinedScheduler:
    """Several schedulers. `step` leaves out any ReduceLROnPlateau, which is stepped with a validation's result."""

    def __init__(self, members: Sequence[Any]) -> None:
        self.members = tuple(members)

    def step(self) -> None:
        for member in self.members:
            if not isinstance(member, ReduceLROnPlateau):
                member.step()

    def state_dict(self) -> dict[str, Any]:
        """Flat, as one scheduler's is, so that a changed setting can be told from the rest."""
        if not all(hasattr(member, "state_dict") for member in self.members):
            return {}  # a resume then replays their steps
        states = (member.state_dict() for member in self.members)
        return {f"{key}[{number}]": value for number, state in enumerate(states) for key, value in state.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for number, member in enumerate(self.members):
            end = f"[{number}]"
            if own := {key.removesuffix(end): value for key, value in state_dict.items() if key.endswith(end)}:
                member.load_state_dict(own)
