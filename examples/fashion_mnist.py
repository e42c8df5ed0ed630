"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence), as the 224 px colour images that a ViT expects."""

import gzip
import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import Dataset

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


class FashionMNIST(Dataset):
    def __init__(self, split: str, limit: int | None = None) -> None:
        """`split` is "train" or "t10k"."""
        self.images = _read(f"{split}-images-idx3-ubyte.gz", 16).view(-1, 1, 1, 28, 28)[:limit]
        self.labels = _read(f"{split}-labels-idx1-ubyte.gz", 8).long()[:limit]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = F.interpolate(self.images[index] / 127.5 - 1, 224, mode="bilinear")
        return image[0].expand(3, -1, -1), self.labels[index]


def _read(name: str, header: int) -> torch.Tensor:
    if not (FOLDER / name).is_file():
        raise SystemExit(
            f"{FOLDER / name} is missing. Run `apt-get install dataset-fashion-mnist`, or download the four files "
            "from https://github.com/zalandoresearch/fashion-mnist and set FASHION_MNIST to their folder."
        )
    return torch.from_numpy(
        np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8, offset=header).copy()
    )
