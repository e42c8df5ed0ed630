"""Reaching the tensors that modules register during a forward pass."""

import gc
from typing import Any, cast

from torch import Tensor, nn

from truefit.core import auxiliary


class AccessMixin:
    """Lets a module register tensors. The Engine adds those named "adapter_loss" to the training loss.

    The methods whose first argument is `module` may be called on the class with any module, or on an instance.
    """

    def register_accessible_tensor(self, name: str, tensor: Tensor) -> None:
        auxiliary.register(cast(nn.Module, self), name, tensor)

    @staticmethod
    def get_module_registry(module: nn.Module) -> dict[str, dict[str, list[Tensor]]]:
        """Each registry that holds something, by its path in `module.named_modules()`."""
        return auxiliary.registries(module)

    def reset_registry(module: Any) -> None:
        """Empties the registries of the module and all below it, and turns access off."""
        auxiliary.clear(module)
        AccessMixin.set_access_enabled(module, False)

    def set_access_enabled(module: Any, access_enabled: bool) -> None:
        if access_enabled:
            auxiliary.access_enabled.add(module)
        else:
            auxiliary.access_enabled.difference_update(module.modules())

    def is_access_enabled(module: Any = None) -> bool:
        """Whether access is on in this model or, with none, in any live model."""
        if module is not None:
            return any(part in auxiliary.access_enabled for part in module.modules())
        if auxiliary.access_enabled:
            gc.collect()  # a model that only a reference cycle holds is not live
        return bool(auxiliary.access_enabled)
