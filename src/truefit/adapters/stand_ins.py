"""Training a module in full, as PEFT's `modules_to_save` does: a copy takes the place of its own tensors."""

from collections.abc import Mapping

from torch import Tensor, nn


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    }


def exchange(module: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Puts the tensors in the module and returns those that were there. No value is written to, so tied ones are safe.

    A tensor that was set aside has missed any `model.to(...)`, and catches up here.
    """
    present = own_tensors(module)
    for name, tensor in tensors.items():
        if (tensor.device, tensor.dtype) != (present[name].device, present[name].dtype):
            tensor.data = tensor.data.to(present[name])
        setattr(module, name, tensor)
    return {name: present[name] for name in tensors}


class FullCopy(nn.Module):
    """An adapter's own values for a module that it trains in full. It is empty while they stand in that module."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.hold(tensors)

    def hold(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)

    def release(self) -> dict[str, Tensor]:
        tensors = own_tensors(self)
        for name in tensors:
            delattr(self, name)
        return tensors
