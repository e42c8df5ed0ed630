"""Checks and conversions for the values that users pass in."""

import math
import re
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

from truefit.core.errors import ConfigError

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d+)?|\.\d+)\s*(?:([kmgt])(i)?)?b?")


def whole_number(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number of {least} or more, not {value!r}.")
    return int(value)


def optional_whole_number(name: str, value: Any, *, least: int = 1) -> int | None:
    return None if value is None else whole_number(name, value, least=least)


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise ConfigError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def number_from_zero(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ConfigError(f"{name} must be a finite number of 0 or more, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be True or False, not {value!r}.")
    return value


def folder_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | PathLike) or value == "":
        raise ConfigError(f"{name} must be the path of a folder, not {value!r}.")
    return Path(value).expanduser().absolute()


def parse_memory(memory: float | str | None) -> int | None:
    """Bytes, from a number of them or from text such as "2GB" (2·10⁹), "1.5 GiB" or "800mb"."""
    if memory is None:
        return None
    size = math.nan
    if isinstance(memory, str) and (match := _SIZE.fullmatch(memory.strip().lower())):
        number, prefix, binary = match.groups()
        size = float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0)
    elif isinstance(memory, Real) and not isinstance(memory, bool):
        size = float(memory)
    if not 1 <= size < math.inf:
        raise ConfigError(
            f'memory={memory!r} is not a size. Give a number of bytes, or text such as "2GB", "1.5 GiB" or "800MB".'
        )
    return round(size)


def format_bytes(size: float) -> str:
    """Text that `parse_memory` reads back."""
    if size >= 999.5e6:
        return f"{size / 1e9:.2f} GB"
    if size >= 999.5e3:
        return f"{size / 1e6:.0f} MB"
    return f"{size / 1e3:.0f} kB" if size >= 1e3 else f"{size:.0f} B"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
