"""From JSON and a tensor file back to Python values. Only the types listed here can come out, and none is imported."""

import base64
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truefit.checkpoint.encoding import COLLECTIONS, MAPPINGS, Node, torch_name
from truefit.checkpoint.tensor_file import TensorReader
from truefit.core.errors import CheckpointError
from truefit.core.randomness import CPU
from truefit.offload.moving import is_worth_offloading, zeros
from truefit.offload.storage import Tier

# A table, because `getattr(torch, name)` imports some submodules on demand.
_TORCH_NAMES: dict[str, Any] = {
    torch_name(value): value for value in vars(torch).values() if type(value) in (torch.dtype, torch.layout)
}
_COLLECTIONS = {tag: kind for kind, tag in COLLECTIONS.items()}
_MAPPINGS = {tag: kind for kind, tag in MAPPINGS.items()}
# Each is given what stands under its tag, decoded.
_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "$int": lambda text: int(text, 16),
    "$float": float,
    "$complex": lambda parts: complex(*parts),
    "$bytes": base64.b64decode,
    "$bytearray": lambda text: bytearray(base64.b64decode(text)),
    "$range": lambda bounds: range(*bounds),
    "$deque": lambda fields: deque(fields["items"], fields["maxlen"]),
    "$path": Path,
    "$dtype": lambda name: _from_torch(name),
    "$device": torch.device,
}


class Decoder:
    """Decodes the values that share one tensor file. A tensor that was met twice comes back as one."""

    def __init__(self, reader: TensorReader, tier: Tier | None = None) -> None:
        """With a `tier`, tensors come back offloaded to it."""
        self.reader, self.tier = reader, tier
        self._made: dict[str, Tensor] = {}

    def decode(self, node: Node, device: torch.device = CPU) -> Any:
        """Tensors that were on the CPU come back there, and the others on `device`."""
        if isinstance(node, list):
            return [self.decode(item, device) for item in node]
        if not isinstance(node, dict):
            return node
        tag = next(iter(node), "")
        if not tag.startswith("$"):
            return {key: self.decode(item, device) for key, item in node.items()}
        if tag == "$tensor":
            fields = node[tag]
            if fields["name"] not in self._made:
                self._made[fields["name"]] = self.tensor(fields, CPU if fields["device"] == "cpu" else device)
            return self._made[fields["name"]]
        inner = self.decode(node[tag], device)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](inner)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(inner))
        if tag in ("$array", "$scalar"):
            array = self._array(inner["name"], np.lib.format.descr_to_dtype(inner["dtype"]), inner["shape"])
            return array if tag == "$array" else array[()]
        if tag == "$floats":
            return self._array(inner, np.dtype("<f8"), [self.reader.size(inner) // 8]).tolist()
        if tag not in _BUILDERS:
            raise CheckpointError(f"The checkpoint holds a value of the unknown kind {tag}. Use another checkpoint.")
        return _BUILDERS[tag](inner)

    def tensor(self, fields: dict[str, Any], device: torch.device) -> Tensor:
        """A new tensor, which the decoder does not hold on to."""
        shape, layout = fields["shape"], _from_torch(fields["layout"])
        if layout == torch.strided:
            tensor = torch.empty_strided(shape, fields["stride"], dtype=_from_torch(fields["dtype"]), device="meta")
            if self.tier is not None and is_worth_offloading(tensor):
                tensor = zeros(tensor, device, self.tier)
            else:
                tensor = torch.empty_strided(shape, fields["stride"], dtype=tensor.dtype, device=device)
            self.reader.fill(fields["name"], tensor)
            return tensor
        *indices, values = (Decoder(self.reader).tensor(part["$tensor"], device) for part in fields["parts"])
        with torch.sparse.check_sparse_tensor_invariants():
            if layout == torch.sparse_coo:
                return torch.sparse_coo_tensor(indices[0], values, shape, is_coalesced=fields["coalesced"])
            return torch.sparse_compressed_tensor(indices[0], indices[1], values, shape, layout=layout, device=device)

    def _array(self, name: str, dtype: np.dtype[Any], shape: list[int]) -> np.ndarray:
        if dtype.hasobject:
            raise CheckpointError(f"{name} claims to hold Python objects, which is never so. Use another checkpoint.")
        array = np.zeros(shape, dtype)
        if self.reader.size(name):
            self.reader.fill(name, torch.from_numpy(array.reshape(-1).view(np.uint8)))
        return array


def _from_torch(name: str) -> Any:
    if name not in _TORCH_NAMES:
        raise CheckpointError(f"The checkpoint uses torch.{name}, which torch {torch.__version__} lacks. Upgrade it.")
    return _TORCH_NAMES[name]
