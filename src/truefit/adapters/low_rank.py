"""LoRA's change to one layer, as a change of its output and as a change of its weight."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truefit.adapters.specs import LoRA
from truefit.offload.moving import add_product
from truefit.offload.tensor import OffloadedTensor

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONVOLVE = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}


def kind_of(module: nn.Module) -> type | None:
    """The class by which LoRA knows the module. transformers' Conv1D is known by name, so as not to import it."""
    known = (nn.Linear, nn.Embedding, nn.MultiheadAttention, *CONVOLUTIONS)
    for cls in type(module).__mro__:
        if cls in known or (cls.__name__ == "Conv1D" and getattr(getattr(module, "weight", None), "ndim", 0) == 2):
            return cls
    return None


def is_linear(module: nn.Module) -> bool:
    return getattr(kind_of(module), "__name__", "") in ("Linear", "Conv1D")


def weight_name(module: nn.Module) -> str:
    return "in_proj_weight" if isinstance(module, nn.MultiheadAttention) else "weight"


class LowRank(nn.Module):
    """Its tensors have PEFT's names and shapes. They are float32 at least, since half precision loses small updates."""

    def __init__(self, host: Any, weight: Tensor, spec: LoRA, path: str) -> None:
        super().__init__()
        rank, self.scale = spec.rank_at(path), spec.scale_at(path)
        self.looks_up = isinstance(host, nn.Embedding)
        self.transposed = self.looks_up or (is_linear(host) and not isinstance(host, nn.Linear))
        self.dropout = nn.Dropout(spec.dropout) if spec.dropout and not self.looks_up else None
        outputs, inputs = self._outputs_first(weight).shape[:2]
        if self.looks_up:
            self.lora_embedding_A = nn.Parameter(torch.zeros(rank, inputs))
            self.lora_embedding_B = nn.Parameter(torch.randn(outputs, rank))
        else:
            self.lora_A, self.lora_B = _factors(host, inputs, rank, outputs)
            if spec.init == "gaussian":
                nn.init.normal_(self.lora_A.weight, std=1 / rank)
            else:
                nn.init.kaiming_uniform_(self.lora_A.weight, a=math.sqrt(5))
            nn.init.zeros_(self.lora_B.weight)
        self.to(weight.device, torch.promote_types(weight.dtype, torch.float32))
        self.lora_magnitude_vector = nn.Parameter(self._lengths(weight)) if spec.use_dora else None

    def adapt_output(self, host: Any, base: Tensor, x: Tensor, output: Tensor) -> Tensor:
        """`output` is what the host, whose own weight is `base`, and any earlier adapters made of `x`."""
        a, b = self._matrices()
        dropped = self.dropout is not None and self.dropout.training
        if self.looks_up:
            rows = F.embedding(x, a.T, host.padding_idx, scale_grad_by_freq=host.scale_grad_by_freq)
            change = F.linear(rows, b)
        else:
            x = x.to(a.dtype)
            x = x if self.dropout is None else self.dropout(x)
            change = self.lora_B(self.lora_A(x))
        if self.lora_magnitude_vector is None:
            return torch.add(output, change, alpha=self.scale).to(output.dtype)

        per_output = (-1, *[1] * (base.ndim - 2))
        stretch = (self.lora_magnitude_vector / self._lengths(base)).view(per_output)
        bias = getattr(host, "bias", None)
        if dropped:
            unbiased = self._without_bias(host, self._outputs_first(base).to(x.dtype), x)
        else:
            unbiased = output if bias is None else output - bias.view(per_output)
        # In this form a stretch of 1 changes no bit.
        return (output + ((stretch - 1) * unbiased + stretch * change * self.scale)).to(output.dtype)

    def adapt_weight(self, base: Tensor, weight: Tensor) -> Tensor:
        """`weight` is what any earlier adapters made of `base`. The result may have a wider dtype."""
        adapted = self._outputs_first(weight) + self._change(base)
        if self.lora_magnitude_vector is not None:
            stretch = self.lora_magnitude_vector / self._lengths(base)
            adapted = adapted * stretch.view(-1, *[1] * (base.ndim - 1))
        return self._outputs_first(adapted)

    def merge_into(self, weight: Tensor) -> None:
        is_matrix = weight.ndim == 2 and weight.is_contiguous() and self.lora_magnitude_vector is None
        if isinstance(weight, OffloadedTensor) and is_matrix and weight.backing.count == weight.numel():
            a, b = self._matrices()
            add_product(weight, *((a.T, b.T) if self.transposed else (b, a)), self.scale)
        else:
            weight.copy_(self.adapt_weight(weight, weight))

    def _matrices(self) -> tuple[Tensor, Tensor]:
        if self.looks_up:
            return self.lora_embedding_A, self.lora_embedding_B
        return self.lora_A.weight, self.lora_B.weight

    def _change(self, base: Tensor) -> Tensor:
        a, b = self._matrices()
        return (b.flatten(1) @ a.flatten(1) * self.scale).view(self._outputs_first(base).shape)

    @torch.no_grad()
    def _lengths(self, base: Tensor) -> Tensor:
        """DoRA takes them as constants in the backward pass."""
        lengths = torch.linalg.vector_norm((self._outputs_first(base) + self._change(base)).flatten(1), dim=1)
        # An output whose weights are all zero, as in a head that starts there, has no direction to divide out.
        lengths = lengths.masked_fill(lengths == 0, 1)
        return lengths if base.ndim == 2 else lengths.view(1, -1, *[1] * (base.ndim - 2))

    def _outputs_first(self, weight: Tensor) -> Tensor:
        return weight.T if self.transposed else weight

    @staticmethod
    def _without_bias(host: Any, weight: Tensor, x: Tensor) -> Tensor:
        if weight.ndim == 2:
            return F.linear(x, weight)
        return _CONVOLVE[weight.ndim](x, weight, None, host.stride, host.padding, host.dilation)


def _factors(host: Any, inputs: int, rank: int, outputs: int) -> tuple[Any, Any]:
    if not isinstance(host, CONVOLUTIONS):
        return nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
    convolution: Any = kind_of(host)
    window = {name: getattr(host, name) for name in ("kernel_size", "stride", "padding", "dilation", "padding_mode")}
    return (
        convolution(host.in_channels, rank, **window, bias=False),
        convolution(rank, outputs, 1, groups=host.groups, bias=False),
    )
