"""Telling a library's code from the user's. A name does not settle it: a project may have its own `transformers`."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

_OURS = ("truefit", "torch", "numpy")  # this package runs on them, wherever they lie
_INSTALLED = (
    *("torchvision", "torchaudio", "torch_geometric", "scipy", "pandas", "pyarrow", "PIL", "cv2", "albumentations"),
    *("transformers", "tokenizers", "lightning", "pytorch_lightning"),
)
_IMMUTABLE_TYPE = 1 << 8


def is_library(module: Any) -> bool:
    """Whether the module of that name is Python's, or a well-known package that lies where packages are installed."""
    top = str(module).partition(".")[0]
    if top in _OURS or top in sys.builtin_module_names:
        return True
    if top not in _INSTALLED and top not in sys.stdlib_module_names:
        return False
    if (file := getattr(sys.modules.get(top), "__file__", None)) is None:
        return False
    folder = Path(file).parents[Path(file).stem == "__init__"]
    if top in _INSTALLED:
        return folder.name in ("site-packages", "dist-packages")
    return folder == Path(os.__file__).parent or folder.name == "lib-dynload"


def is_library_class(kind: type) -> bool:
    """A class that a library makes for the user, as `make_dataclass` does, names that library but is not in it."""
    if kind.__flags__ & _IMMUTABLE_TYPE:
        return True
    if not is_library(kind.__module__):
        return False
    module: Any = sys.modules.get(kind.__module__)
    return functools.reduce(lambda held, name: getattr(held, name, None), kind.__qualname__.split("."), module) is kind
