"""The contents of arrays as short values, and whether two batches are equal."""

import ctypes
import enum
import re
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from truefit.core import tree
from truefit.core.state import identical
from truefit.integrations.pyg import structure as pyg

_FIXED = (type(None), int, float, complex, str, bytes, range, np.generic, PurePath, enum.Enum, re.Pattern, torch.dtype)


def digest(value: Any) -> Any:
    """Of a tensor, an array or a buffer."""
    if isinstance(value, Tensor):
        return (value.shape, value.dtype, _of_tensor(value)) if can_digest(value) else None
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, xxh3_64_intdigest(np.ndarray.tobytes(value))
    return xxh3_64_intdigest(bytes(value))


def can_digest(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def same_data(a: Any, b: Any) -> bool:
    """Whether two batches are known to be equal. Objects of other kinds may be more than their copies, so are not."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        return identical(a, b)
    if isinstance(a, np.ndarray):
        return digest(a) == digest(b) and not a.dtype.hasobject
    if pyg.is_graph(a):
        return same_data(a.to_dict(), b.to_dict())
    if (ours := tree.children(a)) is not None:
        theirs = tree.children(b) or []
        return len(ours) == len(theirs) and all(
            key == other and same_data(x, y) for (key, x), (other, y) in zip(ours, theirs, strict=True)
        )
    return isinstance(a, _FIXED) and repr(a) == repr(b)


def _of_tensor(tensor: Tensor) -> int:
    # `numpy()` would forbid resizing the user's tensor from then on.
    tensor = tensor.contiguous()
    if not tensor.data_ptr():
        return 0
    return xxh3_64_intdigest(memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())))
