"""The jobs of `peers.py`. No lever was tuned on those whose names begin with "further"."""

from pathlib import Path

import torch
import torch.nn.functional as F
import workloads
from torch import nn
from torch.utils.data import Subset, TensorDataset

import truefit


def build(name: str, rows: int, text: str) -> truefit.Task:
    """With so many rows of data, and no dropout, so that every side can make the same update."""
    torch.manual_seed(0)
    task = lora(text, rows) if name == "lora" else globals()[name]()
    if len(task.train_data) < rows:
        task.train_data = Subset(task.train_data, [row % len(task.train_data) for row in range(rows)])
    return task


def convnet() -> truefit.Task:
    model = truefit.testing.ConvNet()
    data, optimizer = model.get_dataloader().dataset, lambda _: model.get_optimizer()
    return truefit.Task(model, data, loss=F.cross_entropy, batch_size=4, shuffle=False, optimizer=optimizer)


def tiny() -> truefit.Task:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    data = TensorDataset(torch.randn(64_000, 32), torch.randint(10, (64_000,)))
    return truefit.Task(model, data, loss=F.cross_entropy, batch_size=32, shuffle=False, optimizer=workloads.adamw)


def vit() -> truefit.Task:
    return workloads.vit(12, 224)


def lora(text: str, count: int) -> truefit.Task:
    import transformers

    name, rates = "distilbert/distilgpt2", dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **rates)
    truefit.adapters.add(model, "lora", truefit.adapters.LoRA(targets=["c_attn"]))
    parts = Path(text).read_text(encoding="utf-8").split("\n\n")
    options = {"padding": "max_length", "truncation": True, "max_length": 128, "return_tensors": "pt"}
    found = tokenizer(parts[:: len(parts) // count][:count], **options)
    rows = [
        {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}
        for tokens, mask in zip(found["input_ids"], found["attention_mask"], strict=True)
    ]
    return truefit.Task(model, rows, batch_size=32, shuffle=False, optimizer=workloads.adamw)


def further_conv() -> truefit.Task:
    layers = [nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(400, 10))
    data = TensorDataset(torch.rand(8000, 1, 28, 28), torch.randint(10, (8000,)))
    return truefit.Task(model, data, loss=F.cross_entropy, batch_size=8, shuffle=False, optimizer=workloads.adamw)


def further_vision() -> truefit.Task:
    import transformers

    sizes = {"embed_dim": 48, "depths": [2, 2, 4, 2], "num_heads": [2, 4, 8, 16]}
    config = transformers.SwinConfig(**sizes, drop_path_rate=0.0, num_labels=10)
    return workloads.classifier(transformers.SwinForImageClassification(config), (3, 224, 224), 48)


def further_text() -> truefit.Task:
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4, "num_attention_heads": 4}
    return workloads.text(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), 32, 128)
