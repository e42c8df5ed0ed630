"""What one operator costs: its arithmetic, its traffic, and the memory that it takes for itself."""

import math
from typing import Any

import torch
from torch import Tensor

_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}  # where the left matrix is among the arguments


def bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size() if tensor.layout == torch.strided else 0


def traffic_of(inputs: list[Tensor], outputs: list[Tensor]) -> int:
    return sum(map(bytes_of, (*inputs, *outputs)))


def scratch_of(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """What a kernel allocates for itself. Convolutions work on copies in a layout of their own."""
    if not name.startswith("convolution"):
        return 0
    if outputs[0].device.type != "cpu":  # cuDNN's workspace
        return traffic_of(inputs, outputs if name == "convolution" else [])
    if name in ("convolution", "convolution_backward") and not torch.backends.mkldnn.enabled:
        result, weight = (outputs[0], inputs[1]) if name == "convolution" else (inputs[0], inputs[2])
        # Each position of the result gets a copy of the part of the input that it is made from.
        return bytes_of(result) // max(result.shape[1], 1) * math.prod(weight.shape[1:]) + bytes_of(result)
    if name == "convolution":
        return max(bytes_of(inputs[0]), bytes_of(outputs[0])) + bytes_of(inputs[1])
    if name == "convolution_backward":
        return bytes_of(inputs[0]) + bytes_of(inputs[1]) + bytes_of(inputs[2])
    return 0


def workspace_of(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """What an LSTM keeps for its backward pass on a CPU, if that last result is empty, as it is on fake tensors."""
    if name != "mkldnn_rnn_layer" or outputs[-1].numel() or len(outputs) < 4:
        return 0
    steps, rows, width = outputs[0].shape
    return (steps + 1) * rows * 8 * (width + max(width, inputs[0].shape[-1])) * outputs[0].element_size()


def flops_of(name: str, args: Any, outputs: list[Tensor]) -> float:
    if name in _PRODUCTS:
        return 2.0 * outputs[0].numel() * args[_PRODUCTS[name]].shape[-1]
    if name == "convolution":
        return 2.0 * outputs[0].numel() * math.prod(args[1].shape[1:])
    if name == "convolution_backward":
        return 4.0 * args[0].numel() * math.prod(args[2].shape[1:])
    if name == "chunked_cross_entropy":
        return 2.0 * int((args[4] != args[5]).sum()) * args[1].numel() * (1 + sum(args[7][:2]))
    if "scaled_dot_product" in name:
        return (10.0 if "backward" in name else 4.0) * args[0].numel() * args[2].shape[-2]
    return 0.0
