"""The names that a page's code takes for granted. A page that needs others has a function in `OF_PAGES`."""

import runpy
from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import truefit
from tests.support import make_task, mlp, points


def tiny_task():
    return make_task(data=points(20), val_data=points(), batch_size=10)


def names_for(page):
    if page.stem == "tutorial":  # it must run as it is pasted
        return {}
    task = tiny_task()
    common = {"torch": torch, "nn": nn, "F": F, "truefit": truefit, "Plan": truefit.Plan, "trainer": truefit.Trainer()}
    data = {"data": task.train_data, "train_data": task.train_data, "val_data": task.val_data}
    own = OF_PAGES.get(page.stem, dict)()
    return common | data | {"task": task, "model": task.model, "plan": truefit.Plan(micro_batch=3)} | own


def _adapters():
    layers = OrderedDict(q_proj=nn.Linear(4, 8), v_proj=nn.Linear(8, 8), classifier=nn.Linear(8, 3))
    return {"model": nn.Sequential(layers).double()}


def _own_loop():
    model = mlp()
    return {
        "model": model,
        "step": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        "optimizer": torch.optim.AdamW(model.parameters()),
        "loader": torch.utils.data.DataLoader(points(20), batch_size=10),
    }


def _resuming():
    truefit.Trainer(run_dir="runs/b", callbacks=[truefit.WeightAverage()]).fit(tiny_task())
    return {}


def _devices():
    return {"task": make_task(data=points(8), batch_size=8), "MyModel": mlp, "loss": F.cross_entropy}


def _files_and_models():
    """A folder with a model's name is taken before the hub is asked."""
    from tests.recipes.finetune import toys

    toys.saved(toys.gpt, "distilbert/distilgpt2")
    toys.saved(toys.roberta, "distilbert/distilbert-base-uncased")
    toys.saved(toys.dinov2, "facebook/dinov2-small")
    toys.write_pictures(Path("photos"), 5)
    Path("plays.txt").write_text("the film is very good\n" * 40)
    Path("reviews.csv").write_text("\n".join(map(",".join, [("text", "label"), *toys.reviews(16)])), "utf-8")
    toys.saved(toys.llama, "HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [{"messages": [toys.user(text), toys.assistant(label)]} for text, label in toys.reviews(8)]
    return {"chats": chats} | dict(zip(("language_model", "tokenizer"), toys.llama(), strict=True))


def _facts():
    from tests.recipes.finetune import toys

    toys.saved(toys.llama, "HuggingFaceTB/SmolLM2-135M-Instruct")
    runpy.run_path(str(Path(__file__).parents[2] / "examples/facts.py"))["write"](Path("facts"))
    return {}


def _offloading():
    from tests.offload.test_from_pretrained import saved

    saved("HuggingFaceTB/SmolLM2-135M-Instruct")
    return {"rows": [{"input_ids": row, "labels": row} for row in torch.randint(96, (8, 6))]}


def _graphs():
    from torch_geometric.data import Data
    from torch_geometric.nn import global_mean_pool

    class Pooled(nn.Linear):
        def forward(self, batch):
            return global_mean_pool(super().forward(batch.x), batch.batch, size=batch.num_graphs)

    edges = torch.tensor([[0, 1], [1, 2]])
    graphs = [Data(torch.randn(3 + n, 4), edges, y=torch.tensor([n % 3])) for n in range(6)]
    return {
        "model": Pooled(4, 3),
        "graphs": graphs,
        "val_graphs": graphs,
        "RandomSampler": torch.utils.data.RandomSampler,
    }


def _lightning():
    from tests.tuner.toys import Data, Sized

    module = Sized(batch_size=None)
    module.lr = 0.1
    return {"module": module, "data": Data(samples=12)}


def _pretraining():
    torch.manual_seed(0)
    images = list(zip(torch.randn(8, 3, 8, 8), range(8), strict=True))
    return {"train_data": images, "val_data": images}


def _testing():
    class MyLayer(nn.Linear):
        def __init__(self, width):
            super().__init__(width, width)

        def forward(self, x, edge_index):
            return x.index_add(0, edge_index[1], super().forward(x)[edge_index[0]])

    inputs = {"x": torch.randn(4, 16), "edge_index": torch.tensor([[0, 1, 2], [1, 2, 3]])}
    return inputs | {"MyLayer": MyLayer, "MyFusedNorm": nn.LayerNorm}


def _transformers():
    from tokenizers import Tokenizer, models
    from transformers import BertConfig, BertForSequenceClassification, PreTrainedTokenizerFast

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 9,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0, initializer_range=0.5)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"_": 0}, "_")), pad_token="_")
    # One batch, so that the order of the data makes no difference.
    rows = [{"input_ids": torch.randint(1, 9, (2 + n % 5,)).tolist(), "label": n % 2} for n in range(32)]
    model = BertForSequenceClassification(config).double()
    return {"model": model, "tokenizer": tokenizer, "train_data": rows, "val_data": rows}


OF_PAGES = {
    "offloading": _offloading,
    "README": _own_loop,
    "adapters": _adapters,
    "devices": _devices,
    "finders": _lightning,
    "finetuning": _files_and_models,
    "graphs": _graphs,
    "lightning": _lightning,
    "own-loop": _own_loop,
    "pretraining": _pretraining,
    "resuming": _resuming,
    "teaching-facts": _facts,
    "testing": _testing,
    "transformers": _transformers,
}
