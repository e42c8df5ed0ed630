"""Pre-trains a small ViT on Fashion-MNIST with LAMB, mixup, warm-up and a cosine, on two pipeline stages.

python examples/pretrain_vit.py [--one-device] [--steps UPDATES] [--run-dir FOLDER]

PUBLISHED holds Graphcore's four configurations of ViT-B/16, for `train` with data of your own. They need CIFAR-10 or
ImageNet and several accelerators, and have not been run with truefit.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from fashion_mnist import FashionMNIST
from torch import nn
from torch.optim import SGD, Adam, Optimizer
from torch.utils.data import Dataset, TensorDataset

import truefit
from truefit.data import Mixup
from truefit.models import ViT
from truefit.optim import Lamb, warmup_cosine


@dataclass(frozen=True, kw_only=True)
class Config:
    model: Callable[[], nn.Module]
    optimizer: Callable[..., Optimizer]
    warmup_steps: int
    steps: int | None = None
    epochs: int | None = None
    batch_size: int
    mixup_alpha: float = 0.0
    plan: truefit.Plan


def imagenet21k_vit(num_classes: int) -> nn.Module:
    from transformers import ViTForImageClassification  # only fine-tuning needs the `hf` extra

    return ViTForImageClassification.from_pretrained(
        "google/vit-base-patch16-224-in21k", num_labels=num_classes, hidden_dropout_prob=0.1
    )


SMALL = Config(
    model=partial(
        ViT,
        image_size=28,
        patch_size=7,
        num_channels=1,
        num_classes=10,
        hidden_size=64,
        num_layers=4,
        num_heads=4,
        mlp_size=128,
        representation_size=64,
        pretrain=True,
    ),
    optimizer=partial(Lamb, lr=0.01, eps=1e-6),
    warmup_steps=50,
    epochs=3,
    batch_size=256,
    mixup_alpha=0.5,
    plan=truefit.Plan(layers_per_stage=(2, 2), micro_batch=64),
)

# From vision/vit/pytorch/configs.yml in github.com/graphcore/examples. A batch is their micro-batch × accumulation ×
# 4 replicas. Add `replicas=4` to a plan for their 16 devices: the update is the same.
four_stages = partial(truefit.Plan, layers_per_stage=(3, 3, 3, 3), recompute=True)
fresh_vit_b = partial(ViT, representation_size=768, dropout=0.1, pretrain=True)
PUBLISHED = {
    "b16_cifar10": Config(
        model=partial(imagenet21k_vit, 10),
        optimizer=partial(SGD, lr=0.03, momentum=0.9),
        warmup_steps=500,
        steps=2000,
        batch_size=8704,
        plan=four_stages(micro_batch=17),
    ),
    "b16_imagenet1k": Config(
        model=partial(imagenet21k_vit, 1000),
        optimizer=partial(SGD, lr=0.08, momentum=0.9, weight_decay=1e-5),
        warmup_steps=100,
        steps=625,
        batch_size=2040,
        plan=four_stages(micro_batch=17),
    ),
    "b16_in1k_pretrain": Config(
        model=fresh_vit_b,
        optimizer=partial(Adam, lr=0.001, weight_decay=0.004),
        warmup_steps=10_000,
        epochs=300,
        batch_size=4096,
        mixup_alpha=0.5,
        plan=four_stages(micro_batch=8),
    ),
    "b16_in1k_pretrain_lamb": Config(
        model=fresh_vit_b,
        optimizer=partial(Lamb, lr=0.006, eps=1e-6),
        warmup_steps=1200,
        epochs=600,
        batch_size=65_536,
        mixup_alpha=0.5,
        plan=four_stages(micro_batch=8),
    ),
}


def task_of(config: Config, train_data: Dataset, val_data: Dataset) -> truefit.Task:
    torch.manual_seed(0)
    mixup = Mixup(config.mixup_alpha)
    return truefit.Task(
        config.model(),
        train_data,
        val_data,
        batch_size=config.batch_size,
        collate=mixup,
        loss=mixup.loss,
        metrics={"accuracy": mixup.accuracy},
        optimizer=config.optimizer,
        scheduler=partial(warmup_cosine, warmup_steps=config.warmup_steps),
    )


def train(config: Config, train_data: Dataset, val_data: Dataset, run_dir: str | None = None) -> truefit.Run:
    trainer = truefit.Trainer(max_epochs=config.epochs, max_steps=config.steps, run_dir=run_dir)
    return trainer.fit(task_of(config, train_data, val_data), config.plan)


def small_images(split: str) -> TensorDataset:
    """Fashion-MNIST at its own 28 px, from -1 to 1."""
    data = FashionMNIST(split)
    return TensorDataset(data.images[:, 0].div(127.5).sub_(1), data.labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--one-device", action="store_true", help="make the same updates with no pipeline")
    parser.add_argument("--steps", type=int, help=f"train for so many updates, instead of {SMALL.epochs} epochs")
    parser.add_argument("--run-dir", help="save checkpoints there, and resume from them")
    options = parser.parse_args()
    config = SMALL if options.steps is None else replace(SMALL, steps=options.steps, epochs=None)
    if options.one_device:
        config = replace(config, plan=replace(config.plan, layers_per_stage=None))
    start = time.perf_counter()
    run = train(config, small_images("train"), small_images("t10k"), options.run_dir)
    print(f"Test accuracy {run.metrics['accuracy']:.2%} after {run.steps} updates, {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
