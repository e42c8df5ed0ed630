"""Tasks with random weights and data, of a size that takes one or two gigabytes in a plain loop."""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate

import truefit

os.environ.setdefault("TRUEFIT_PLAN_CACHE", "off")  # each job plans for itself


def classifier(model: nn.Module, shape: tuple[int, ...], batch_size: int) -> truefit.Task:
    data = TensorDataset(torch.randn(2 * batch_size, *shape), torch.randint(10, (2 * batch_size,)))
    return truefit.Task(model, data, loss=F.cross_entropy, batch_size=batch_size, shuffle=False, optimizer=adamw)


def text(model: nn.Module, batch_size: int, length: int) -> truefit.Task:
    rows = []
    for _ in range(2 * batch_size):
        mask = torch.arange(length) < torch.randint(length // 4, length + 1, ())
        tokens = torch.randint(1, model.config.vocab_size, (length,)) * mask
        rows.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)})
    return truefit.Task(model, rows, batch_size=batch_size, shuffle=False, optimizer=adamw)


def adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-4)


def mlp() -> truefit.Task:
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(12)]
    return classifier(nn.Sequential(nn.Linear(32, 256), *blocks, nn.Linear(256, 10)), (32,), 16384)


def convnet() -> truefit.Task:
    blocks = [nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.ReLU()) for _ in range(8)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    return classifier(nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), *blocks, *head), (3, 64, 64), 128)


def resnet() -> truefit.Task:
    import transformers

    config = transformers.ResNetConfig(
        embedding_size=32, hidden_sizes=[64, 128, 256, 512], depths=[4, 4, 4, 4], num_labels=10
    )
    return classifier(transformers.ResNetForImageClassification(config), (3, 128, 128), 96)


def vit(layers: int = 6, image_size: int = 112) -> truefit.Task:
    import transformers

    sizes = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768, "num_hidden_layers": layers}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(**sizes, image_size=image_size, num_labels=10)
    )
    return classifier(model, (3, image_size, image_size), 64 if image_size == 224 else 128)


def gpt2() -> truefit.Task:
    import transformers

    config = transformers.GPT2Config(vocab_size=8000, n_embd=128, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)
    return text(transformers.GPT2LMHeadModel(config), 24, 128)


def bert() -> truefit.Task:
    import transformers

    sizes = {"hidden_size": 128, "num_hidden_layers": 6, "num_attention_heads": 4, "intermediate_size": 512}
    return text(transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=4000, **sizes)), 32, 128)


def t5() -> truefit.Task:
    import transformers

    sizes = {"d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 3, "num_heads": 4}
    config = transformers.T5Config(vocab_size=4000, decoder_start_token_id=0, **sizes)
    return text(transformers.T5ForConditionalGeneration(config), 24, 96)


def graph() -> truefit.Task:
    from torch_geometric.data import Data
    from torch_geometric.loader import DataLoader
    from torch_geometric.nn import GATConv

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = nn.ModuleList(GATConv(64, 16, heads=4) for _ in range(10))
            self.head = nn.Linear(64, 10)

        def forward(self, graphs: Data) -> torch.Tensor:
            nodes = graphs.x
            for layer in self.layers:
                nodes = nodes + layer(nodes, graphs.edge_index).tanh()
            return self.head(nodes)

    graphs = [
        Data(torch.randn(300, 64), torch.randint(300, (2, 3000)), y=torch.randint(10, (300,))) for _ in range(2 * 48)
    ]
    loader = DataLoader(graphs, 48)
    return truefit.Task(Network(), loader, step=lambda model, b: F.cross_entropy(model(b), b.y), optimizer=adamw)


def late_long_batch() -> truefit.Task:
    """Sequences of 8 tokens, and a last batch of 1,024."""

    def pad(rows: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return tokens, tokens.roll(-1, 1)

    layers = [nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(2000, 128), *layers, nn.Linear(128, 2000))
    rows = [torch.randint(2000, (8 if row < 5 * 32 else 1024,)) for row in range(6 * 32)]
    return truefit.Task(
        model,
        rows,
        loss=lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
        collate=pad,
        batch_size=32,
        shuffle=False,
        optimizer=adamw,
    )


def batch_norm() -> truefit.Task:
    def layer() -> list[nn.Module]:
        return [nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()]

    blocks = [nn.Sequential(*layer(), *layer()) for _ in range(10)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    return classifier(nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), *blocks, *head), (3, 32, 32), 200)


WORKLOADS: dict[str, Callable[[], truefit.Task]] = {
    build.__name__: build for build in (mlp, convnet, resnet, vit, gpt2, bert, t5, graph, late_long_batch, batch_norm)
} | {"vit224": lambda: vit(image_size=224)}


def build(name: str) -> truefit.Task:
    torch.manual_seed(0)
    return WORKLOADS[name]()


def plain_loop(task: Any, steps: int, memory: str | None = None) -> tuple[list[float], list[float]]:
    """The losses and the seconds of a hand-written loop's updates, on the data in order. A budget brings an Engine."""
    model, data = task.model.train(), task.train_data
    if not isinstance(data, torch.utils.data.DataLoader):
        data = torch.utils.data.DataLoader(data, task.batch_size, collate_fn=task.collate or default_collate)
    optimizer = task.optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    losses, seconds = [], []

    def step(model: nn.Module, batch: Any) -> torch.Tensor:
        if task.loss:
            output = model(batch[0])
            return task.loss(getattr(output, "logits", output), batch[1])
        return task.step(model, batch) if task.step else model(**batch).loss

    engine = memory and truefit.Engine(model, step, optimizer=optimizer, memory=memory)
    while len(losses) < steps:
        for batch in data:
            start = time.perf_counter()
            optimizer.zero_grad()
            if engine:
                loss = engine.backward(batch)
            else:
                (loss := step(model, batch)).backward()
            optimizer.step()
            losses.append(loss.item())
            seconds.append(time.perf_counter() - start)
            if len(losses) == steps:
                break
    return losses, seconds


class Stopwatch(truefit.Callback):
    """The seconds of each update, and those before the first."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._last = time.perf_counter()

    def on_start(self, run: truefit.Run) -> None:
        self.planning, self._last = time.perf_counter() - self._last, time.perf_counter()

    def on_update(self, run: truefit.Run) -> None:
        self.seconds.append(time.perf_counter() - self._last)
        self._last = time.perf_counter()
