"""From Python values to JSON and a table of tensors, with nothing lost. `decoding` is the way back.

What JSON cannot say is an object with one key that starts with "$", such as {"$tuple": [1, 2]}.
"""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truefit.core.absent import Offloaded
from truefit.core.errors import CheckpointError
from truefit.core.torch_private import sparse_parts

Node = Any  # what `json.dumps` takes
Place = tuple[Any, ...]  # a name for the whole, then the keys that lead to a value

COLLECTIONS: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset", torch.Size: "$size"}
MAPPINGS: dict[type, str] = {dict: "$dict", OrderedDict: "$ordered_dict", Counter: "$counter"}
# From this length on, a list of floats (the losses of a long run) goes to the tensor file.
_MANY_FLOATS = 1000


class Encoder:
    """Encodes the values that share one tensor file.

    Attributes:
        tensors: what that file must hold. They are the caller's own, not copies; one met twice is there once.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._met: dict[int, tuple[Tensor, Node]] = {}
        self._open: set[int] = set()

    def encode(self, value: Any, place: Place) -> Node:
        # Types are matched exactly: a subclass, such as an Enum or a named tuple, would come back as something else.
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) < 2**63 else {"$int": hex(value)}
        if kind is float:
            return encode_float(value)
        if isinstance(value, Tensor):
            if id(value) not in self._met:
                self._met[id(value)] = value, self._tensor(value, place)
            return self._met[id(value)][1]
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, place)
        if kind in (list, deque, defaultdict) or kind in COLLECTIONS or kind in MAPPINGS:
            if id(value) in self._open:
                raise _refusal(place, "contains itself")
            self._open.add(id(value))
            node = self._container(value, place)
            self._open.remove(id(value))
            return node
        return _leaf(value, place)

    def _container(self, value: Any, place: Place) -> Node:
        kind = dict if type(value) is defaultdict else type(value)
        if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
            return {key: self.encode(item, (*place, key)) for key, item in value.items()}
        if kind in MAPPINGS:
            pairs = [[self.encode(part, (*place, key)) for part in (key, item)] for key, item in value.items()]
            return {MAPPINGS[kind]: pairs}
        if kind is list and len(value) >= _MANY_FLOATS and all(type(item) is float for item in value):
            return {"$floats": self._store(torch.tensor(value, dtype=torch.float64, device="cpu"), place)}
        items = [self.encode(item, (*place, index)) for index, item in enumerate(value)]
        if kind is deque:
            return {"$deque": {"items": items, "maxlen": value.maxlen}}
        return items if kind is list else {COLLECTIONS[kind]: items}

    def _tensor(self, tensor: Tensor, place: Place) -> Node:
        if obstacle := tensor_obstacle(tensor):
            raise _refusal(place, obstacle)
        fields = form_of(tensor)
        if tensor.layout == torch.strided:
            return {"$tensor": {"name": self._store(tensor, place), **fields}}
        parts = [self.encode(part, (*place, index)) for index, part in enumerate(_sparse_parts(tensor.detach()))]
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        return {"$tensor": {"name": parts[0]["$tensor"]["name"], **fields, "parts": parts, "coalesced": coalesced}}

    def _array(self, value: np.ndarray | np.generic, place: Place) -> Node:
        if value.dtype.hasobject:
            raise _refusal(place, "is a NumPy array of Python objects")
        flat = np.require(value, requirements=["C", "W"]).reshape(-1)
        raw = torch.from_numpy(flat.view(np.uint8)) if value.nbytes else torch.empty(0, dtype=torch.uint8)
        fields = {
            "name": self._store(raw, place),
            "dtype": self.encode(np.lib.format.dtype_to_descr(flat.dtype), place),
            "shape": list(value.shape),
        }
        return {"$array" if isinstance(value, np.ndarray) else "$scalar": fields}

    def _store(self, tensor: Tensor, place: Place) -> str:
        name = ".".join(map(str, place)).encode(errors="backslashreplace").decode()
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        return name


def can_encode(value: Any) -> bool:
    try:
        Encoder().encode(value, ("",))
    except CheckpointError:
        return False
    return True


def encode_float(value: float) -> Node:
    if math.isfinite(value):
        return value
    return {"$float": ("-" if math.copysign(1, value) < 0 else "") + str(abs(value))}


def form_of(tensor: Tensor) -> dict[str, Any]:
    """All about a tensor but its values."""
    form: dict[str, Any] = {
        "dtype": torch_name(tensor.dtype),
        "shape": list(tensor.shape),
        "layout": torch_name(tensor.layout),
        "device": tensor.device.type,
    }
    if tensor.layout == torch.strided:
        # The tensor's own strides if it is dense, and otherwise those of its clone.
        form["stride"] = list(torch.empty_like(tensor, device="meta").stride())
    return form


def tensor_obstacle(tensor: Tensor) -> str | None:
    """Why the tensor's values can be neither written nor overwritten, if that is so."""
    if nn.parameter.is_lazy(tensor):
        return "is lazy and has no shape until a batch has run through the model"
    if tensor.is_meta:
        return "is on the meta device and has no values"
    if tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn:
        return "is a quantized, nested or MKL-DNN tensor"
    if type(tensor.data) is not Tensor and not isinstance(tensor, Offloaded):
        return f"is a {type(tensor).__qualname__}, not a plain tensor"
    return None


def torch_name(value: torch.dtype | torch.layout) -> str:
    return str(value).removeprefix("torch.")


def _leaf(value: Any, place: Place) -> Node:
    kind = type(value)
    if kind in (bytes, bytearray):
        return {f"${kind.__name__}": base64.b64encode(value).decode()}
    if kind is complex:
        return {"$complex": [encode_float(value.real), encode_float(value.imag)]}
    if kind is range:
        return {"$range": [value.start, value.stop, value.step]}
    if kind is torch.dtype:
        return {"$dtype": torch_name(value)}
    if kind is torch.device:
        return {"$device": str(value)}
    if isinstance(value, Path):
        return {"$path": str(value)}
    raise _refusal(place, f"is a {kind.__qualname__}")


def _sparse_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.is_sparse:
        # Not coalesced first: adding up repeated entries now would round the next updates differently.
        return sparse_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def _refusal(place: Place, reason: str) -> CheckpointError:
    path = str(place[0]) + "".join(f"[{key!r}]" for key in place[1:])
    return CheckpointError(
        f"Cannot save {path}: it {reason}. A checkpoint uses no pickle, so it holds only numbers, text, bytes, plain "
        "tensors, NumPy arrays, and lists, tuples, sets and dicts of these. Convert the value in the state_dict or "
        "get_extra_state that returns it, or leave it out."
    )
