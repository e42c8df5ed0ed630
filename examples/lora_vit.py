"""Trains LoRA and a new head on ViT-B/16 with Fashion-MNIST at batch 32, inside 1.5 GB.

python examples/lora_vit.py [UPDATES]
"""

import sys

import torch
import torch.nn.functional as F
from fashion_mnist import FashionMNIST
from transformers import ViTForImageClassification

import truefit
from truefit import adapters

torch.manual_seed(0)
model = ViTForImageClassification.from_pretrained(
    "google/vit-base-patch16-224", num_labels=10, ignore_mismatched_sizes=True
)
adapters.add(model, "fashion", adapters.LoRA(targets=["q_proj", "v_proj"], train=["classifier"]))
print(adapters.summary(model))

train, test = FashionMNIST("train"), FashionMNIST("t10k", limit=256)
metrics = {"accuracy": lambda logits, labels: logits.argmax(1) == labels}
task = truefit.Task(model, train, test, loss=F.cross_entropy, batch_size=32, metrics=metrics)
print(truefit.Trainer(max_steps=int(sys.argv[1]) if sys.argv[1:] else 20, memory="1.5GB").fit(task))
adapters.save(model, "runs/lora-vit")
