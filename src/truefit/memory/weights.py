"""What a model's weights take, and which of them get no gradient of their own size."""

from collections import Counter

import torch
from torch import Tensor, nn

from truefit.core.torch_private import storages

_PAGE = 4096


def resident_weights(modules: list[nn.Module]) -> int:
    """Their bytes. Weights mapped from a file count against a budget only once read, so each page is read now."""
    found: dict[int, torch.UntypedStorage] = {}
    for module in modules:
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            found |= {storage.data_ptr(): storage for storage in storages(tensor)}
    for storage in found.values():
        if storage.device.type == "cpu":
            torch.empty(0, dtype=torch.uint8).set_(storage)[::_PAGE].sum()
    return sum(storage.nbytes() for storage in found.values())


def sparse_tables(model: nn.Module) -> set[Tensor]:
    """The weights whose gradients are sparse. One that another layer shares gets a dense one."""
    owned = [(module, weight) for module in model.modules() for weight in module.parameters(recurse=False)]
    uses = Counter(weight for _, weight in owned)
    return {w for m, w in owned if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse and uses[w] == 1}
