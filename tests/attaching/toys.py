"""Tiny models and data for the real trainers, and comparing a run with the same one unattached."""

import collections
from typing import NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from truefit import attach

WORDS = 40
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TIMES = ("runtime", "per_second", "_time")


def tokenizer():
    words = {"<pad>": 0, "<end>": 1} | {f"w{number}": number for number in range(2, WORDS)}
    inner = Tokenizer(models.WordLevel(words, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<end>")


def llama(kind=transformers.LlamaForCausalLM, seed=0, **options):
    torch.manual_seed(seed)
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return kind(kind.config_class(**SIZES | special | {"vocab_size": WORDS, "initializer_range": 0.2} | options))


def bert(dropout=0.0):
    torch.manual_seed(0)
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(**SIZES, **rates, vocab_size=WORDS, num_labels=3, initializer_range=0.2)
    return transformers.BertForSequenceClassification(config)


def tokens(count, seed=0, longest=12):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, longest, (count,), generator=generator).tolist()
    return [torch.randint(2, WORDS, (length,), generator=generator).tolist() for length in lengths]


def texts(count, seed=0, longest=12):
    return ["".join(f"w{token} " for token in row) for row in tokens(count, seed, longest)]


def labelled(count, seed=0):
    return [{"input_ids": row, "label": row[0] % 3} for row in tokens(count, seed)]


def continued(count, seed=0):
    """The first tokens of each row have no label."""
    return [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in tokens(count, seed)]


def arguments(folder, kind=transformers.TrainingArguments, **options):
    """SGD, since Adam turns the rounding in a zero gradient into a step."""
    defaults = {
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 32,
        "num_train_epochs": 1,
        "optim": "sgd",
        "learning_rate": 0.2,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "use_cpu": True,
        "bf16": False,
    }
    return kind(str(folder), **defaults | options)


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.counts = collections.Counter()

    def __getattribute__(self, name):
        if name.startswith("on_"):
            return lambda *_, **__: self.counts.update([name])
        return super().__getattribute__(name)


class Run(NamedTuple):
    weights: dict
    logs: list
    events: dict
    trainer: object
    handle: object


def run(trainer, attached=None, **options):
    trainer.add_callback(events := Events())
    trainer.remove_callback(transformers.PrinterCallback)
    start = {name: value.clone() for name, value in trainer.model.state_dict().items()}
    handle = None if attached is None else attach(trainer, **attached)
    trainer.train(**options)
    weights = trainer.model.state_dict()
    assert any(not torch.allclose(start[name], weights[name], atol=1e-4) for name in start)
    logs = [without_times(entry) for entry in trainer.state.log_history]
    return Run(weights, logs, dict(events.counts), trainer, handle)


def without_times(entry):
    return {name: value for name, value in entry.items() if not name.endswith(_TIMES)}


def assert_same_run(make, tolerance=2e-5, **attached):
    """`make` builds a fresh trainer."""
    expected, found = run(make()), run(make(), attached)
    assert_same(found, expected, tolerance)
    return found


def assert_same(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found.weights, expected.weights, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(found.logs, expected.logs, rtol=5 * tolerance, atol=tolerance, equal_nan=True)
    assert found.events == expected.events
