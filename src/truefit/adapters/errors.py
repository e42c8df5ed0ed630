"""How adapters refuse."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

from truefit.core.errors import AdapterError, ConfigError

_MOST_NAMED = 12


class BadArgument(AdapterError, ConfigError):
    """Also a ValueError, which is what code written for NeMo or PEFT catches."""


class NoMatch(BadArgument):
    """A spec names a module that the model does not have."""


def listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    rest = f" and {len(unique) - _MOST_NAMED} more" if len(unique) > _MOST_NAMED else ""
    return ", ".join(map(repr, unique[:_MOST_NAMED])) + rest if unique else "none"


def check_size(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise BadArgument(f"{name} must be a whole number of 1 or more, not {value!r}.")


def check_number(name: str, value: Any, *, most: float = 1e30) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= most:
        raise BadArgument(f"{name} must be a number {'from 0 to 1' if most == 1 else 'of 0 or more'}, not {value!r}.")
