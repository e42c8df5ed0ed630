"""One Task under plain PyTorch and under each peer. Each makes `steps` updates, from micro-batches of `size` rows."""

import itertools
import logging
import tempfile
import time
import warnings

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import truefit


def loss_of(task: truefit.Task, model: torch.nn.Module, batch) -> torch.Tensor:
    if task.loss is None:
        return model(**batch).loss
    output = model(batch[0])
    return task.loss(getattr(output, "logits", output), batch[1])


def _optimizer(task: truefit.Task) -> torch.optim.Optimizer:
    return task.optimizer([parameter for parameter in task.model.parameters() if parameter.requires_grad])


def plain(task: truefit.Task, steps: int, size: int, *, bf16: bool = False) -> list[float]:
    model, optimizer, micro_batches = task.model.train(), _optimizer(task), task.batch_size // size
    forward, losses = torch.autocast("cpu", torch.bfloat16)(loss_of) if bf16 else loss_of, []
    for number, batch in zip(range(1, steps * micro_batches + 1), DataLoader(task.train_data, size), strict=False):
        loss = forward(task, model, batch)
        (loss if micro_batches == 1 else loss / micro_batches).backward()
        losses.append(loss.item())
        if number % micro_batches == 0:
            optimizer.step()
            optimizer.zero_grad()
    return [
        sum(losses[start : start + micro_batches]) / micro_batches for start in range(0, len(losses), micro_batches)
    ]


def tuned_by_hand(task: truefit.Task, steps: int, size: int) -> None:
    """For the ConvNet, with no check of any kind: slices, a fused step, and the fastest kind of convolution."""
    model, (inputs, labels) = task.model.train(), task.train_data.tensors

    def passes(count: int, onednn: bool, layout: torch.memory_format, optimizer=None) -> float:
        started = time.perf_counter()
        model.to(memory_format=layout)
        with torch.backends.mkldnn.flags(onednn, allow_tf32=None), torch.backends.nnpack.flags(False):
            for start in range(0, count * size, size):
                images = inputs[start : start + size].contiguous(memory_format=layout)
                F.cross_entropy(model(images), labels[start : start + size]).backward()
                if optimizer:
                    optimizer.step()
                for parameter in parameters:
                    parameter.grad = None
        return time.perf_counter() - started

    parameters = list(model.parameters())
    ways = itertools.product((True, False), (torch.contiguous_format, torch.channels_last))
    best = min(ways, key=lambda way: min(passes(30, *way) for _ in range(5)))
    passes(steps, *best, torch.optim.SGD(parameters, _optimizer(task).defaults["lr"], fused=True))


def fabric(task: truefit.Task, steps: int, size: int) -> None:
    import lightning

    peer, micro_batches = lightning.Fabric(accelerator="cpu"), task.batch_size // size
    model, optimizer = peer.setup(task.model.train(), _optimizer(task))
    loader = peer.setup_dataloaders(DataLoader(task.train_data, size))
    for number, batch in zip(range(1, steps * micro_batches + 1), loader, strict=False):
        loss = loss_of(task, model, batch)
        peer.backward(loss if micro_batches == 1 else loss / micro_batches)
        if number % micro_batches == 0:
            optimizer.step()
            optimizer.zero_grad()


def accelerate(task: truefit.Task, steps: int, size: int) -> None:
    from accelerate import Accelerator

    micro_batches = task.batch_size // size
    peer = Accelerator(cpu=True, gradient_accumulation_steps=micro_batches)
    model, optimizer, loader = peer.prepare(task.model.train(), _optimizer(task), DataLoader(task.train_data, size))
    for _, batch in zip(range(steps * micro_batches), loader, strict=False):
        with peer.accumulate(model):
            peer.backward(loss_of(task, model, batch))
            optimizer.step()
            optimizer.zero_grad()


def lightning(task: truefit.Task, steps: int, size: int) -> None:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = task.model.train()

        def training_step(self, batch) -> torch.Tensor:
            return loss_of(task, self.model, batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _optimizer(task)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        micro_batches = task.batch_size // size
        peer = lightning.Trainer(
            accelerator="cpu", max_steps=steps, accumulate_grad_batches=micro_batches, barebones=True
        )
        peer.fit(Module(), DataLoader(task.train_data, size))


def transformers(task: truefit.Task, steps: int, size: int) -> None:
    import transformers

    def as_mapping(rows: list) -> dict:
        batch = torch.utils.data.default_collate(rows)
        return batch if task.loss is None else {"pixel_values": batch[0], "labels": batch[1]}

    assert task.loss in (None, F.cross_entropy)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=task.batch_size // size,
            max_steps=steps,
            max_grad_norm=0,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        optimizers = (_optimizer(task), None)
        transformers.Trainer(task.model, arguments, as_mapping, task.train_data, optimizers=optimizers).train()
