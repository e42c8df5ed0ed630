"""A vision transformer to train from scratch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truefit.core.arguments import number_from_zero, optional_whole_number, whole_number
from truefit.core.errors import ConfigError, DataError

__all__ = ["ViT"]

_EPSILON = 1e-6


class ViT(nn.Module):
    """The ViT of Dosovitskiy et al. (2021), from images to logits. The defaults are ViT-B/16.

    With `pretrain`, the head starts by predicting no class, and the positions start random instead of at zero.
    """

    def __init__(
        self,
        *,
        image_size: int = 224,
        patch_size: int = 16,
        num_channels: int = 3,
        num_classes: int = 1000,
        hidden_size: int = 768,
        num_layers: int = 12,
        num_heads: int = 12,
        mlp_size: int = 3072,
        dropout: float = 0.0,
        representation_size: int | None = None,
        pretrain: bool = False,
    ) -> None:
        super().__init__()
        counts = {"num_channels": num_channels, "num_classes": num_classes, "num_layers": num_layers}
        sizes = {"image_size": image_size, "patch_size": patch_size, "hidden_size": hidden_size, "mlp_size": mlp_size}
        for name, value in (counts | sizes | {"num_heads": num_heads}).items():
            whole_number(name, value)
        optional_whole_number("representation_size", representation_size)
        if number_from_zero("dropout", dropout) >= 1:
            raise ConfigError(f"dropout must be below 1, not {dropout!r}.")
        if image_size % patch_size:
            raise ConfigError(f"patch_size must divide image_size, and {patch_size} does not divide {image_size}.")
        if hidden_size % num_heads:
            raise ConfigError(f"num_heads must divide hidden_size, and {num_heads} does not divide {hidden_size}.")
        self.embeddings = _Embeddings(num_channels, hidden_size, image_size, patch_size, dropout)
        self.layers = nn.Sequential(*(_Layer(hidden_size, num_heads, mlp_size, dropout) for _ in range(num_layers)))
        self.norm = nn.LayerNorm(hidden_size, eps=_EPSILON)
        self.representation: nn.Module = nn.Identity()
        if representation_size:
            self.representation = nn.Sequential(nn.Linear(hidden_size, representation_size), nn.Tanh())
        self.head = nn.Linear(representation_size or hidden_size, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_normal_(module.weight)
                nn.init.zeros_(module.bias)
        if pretrain:
            nn.init.constant_(self.head.bias, -10)
            nn.init.normal_(self.embeddings.positions, std=0.02)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.layers(self.embeddings(images))
        return self.head(self.representation(self.norm(tokens[:, 0])))


class _Embeddings(nn.Module):
    def __init__(self, channels: int, width: int, image_size: int, patch_size: int, dropout: float) -> None:
        super().__init__()
        self.image_shape = (channels, image_size, image_size)
        self.patches = nn.Conv2d(channels, width, patch_size, stride=patch_size)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, (image_size // patch_size) ** 2 + 1, width))
        self.dropout = nn.Dropout(dropout)
        nn.init.kaiming_normal_(self.patches.weight, mode="fan_out")

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[1:] != self.image_shape:  # the convolution would crop a few pixels in silence
            raise DataError(
                f"This ViT takes batches of images of shape {self.image_shape}, and the batch has shape "
                f"{tuple(images.shape)}. Resize the images, or set num_channels and image_size to match them."
            )
        patches = self.patches(images).flatten(2).transpose(1, 2)
        return self.dropout(torch.cat([self.class_token.expand(len(images), -1, -1), patches], 1) + self.positions)


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, mlp_size: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, eps=_EPSILON)
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.mlp_norm = nn.LayerNorm(width, eps=_EPSILON)
        self.mlp = nn.Sequential(nn.Linear(width, mlp_size), nn.GELU(), nn.Dropout(dropout), nn.Linear(mlp_size, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.attention_norm(tokens)
        query, key, value = (
            project(normed).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = tokens + self.dropout(self.output(attended))
        return tokens + self.dropout(self.mlp(self.mlp_norm(tokens)))
