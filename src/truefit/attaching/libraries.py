"""Recognising other libraries' objects and versions, without importing them."""

import re
import sys
from typing import Any, NoReturn

from truefit.core.errors import ConfigError
from truefit.core.outside import package_of

LIGHTNING = ("lightning", "pytorch_lightning")
# The first release that is supported, and the first that is not. TRL's output layer is reached by private names.
_VERSIONS = {
    "transformers": ((5, 27), (6, 0)),
    "trl": ((1, 20), (1, 21)),
    **dict.fromkeys(LIGHTNING, ((2, 6), (3, 0))),
}


def base_of(value: Any, name: str | None, *packages: str) -> Any:
    """Its nearest class from one of these packages that has this name, or any name."""
    bases = (kind for kind in type(value).__mro__ if package_of(kind) in packages)
    return next((kind for kind in bases if name in (None, kind.__name__)), None)


def derives_from(value: Any, name: str | None, *packages: str) -> bool:
    return base_of(value, name, *packages) is not None


def require_versions(trainer: Any) -> None:
    for package, (first, beyond) in _VERSIONS.items():
        if derives_from(trainer, None, package):
            version = sys.modules[package].__version__
            if not first <= tuple(map(int, re.findall(r"\d+", version)[:2])) < beyond:
                wanted = f"{package}>={first[0]}.{first[1]},<{beyond[0]}.{beyond[1]}"
                refuse(f"{package} {version}", f"Run pip install '{wanted}', or upgrade truefit.")


def refuse(what: str, way_out: str) -> NoReturn:
    raise ConfigError(f"attach does not support {what}. {way_out}")
