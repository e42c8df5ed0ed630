"""Fine-tunes all of ViT-B/16 on Fashion-MNIST at batch 32, inside 3 GB.

python examples/finetune_vit.py [UPDATES]
"""

import sys

import torch
import torch.nn.functional as F
from fashion_mnist import FashionMNIST
from transformers import ViTForImageClassification

import truefit


def task() -> truefit.Task:
    torch.manual_seed(0)
    model = ViTForImageClassification.from_pretrained(
        "google/vit-base-patch16-224", num_labels=10, ignore_mismatched_sizes=True
    )
    return truefit.Task(
        model,
        FashionMNIST("train"),
        FashionMNIST("t10k", limit=256),
        loss=F.cross_entropy,
        batch_size=32,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.003, momentum=0.9),
        metrics={"accuracy": lambda logits, labels: logits.argmax(1) == labels},
    )


if __name__ == "__main__":
    updates = int(sys.argv[1]) if sys.argv[1:] else 20
    print(truefit.Trainer(max_steps=updates, memory="3GB").fit(task()))
