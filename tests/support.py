"""Tiny models and data, and the hand-written loop from which the tests take their right answers."""

import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from truefit import Task, Trainer


def slow(value):
    """One more case of a test whose other cases are quick ones."""
    return pytest.param(value, marks=pytest.mark.slow)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def mlp(*, dropout=0.0, norm=False, outputs=3, dtype=torch.float64, seed=0):
    torch.manual_seed(seed)

    def block():
        return nn.Sequential(
            nn.Linear(8, 8), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Tanh(), nn.Dropout(dropout)
        )

    return nn.Sequential(nn.Linear(4, 8), block(), block(), nn.Linear(8, outputs)).to(dtype)


def points(count=10, *, dtype=torch.float64, seed=1):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator, dtype=dtype)
    return list(zip(inputs, torch.randint(3, (count,), generator=generator), strict=True))


def sequences(targets, length=6, vocabulary=7):
    """Rows of tokens, each with so many labels that are not ignored."""
    generator = torch.Generator().manual_seed(2)
    rows = []
    for count in targets:
        tokens, labels = torch.randint(vocabulary, (2, length), generator=generator)
        labels[count:] = -100
        rows.append((tokens, labels))
    return rows


def tagger(vocabulary=7):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(vocabulary, 5), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, vocabulary)).double()


def token_loss(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def make_task(model=None, data=None, val_data=None, **options):
    defaults = {"optimizer": sgd, "batch_size": 7, "shuffle": False}
    if "step" not in options:
        defaults["loss"] = F.cross_entropy
    return Task(mlp() if model is None else model, points() if data is None else data, val_data, **defaults | options)


def plain_loop(task, epochs=1, *, autocast=None):
    """Trains a copy of the model on the data in order. Returns it, and the losses."""
    model = copy.deepcopy(task.model)
    if not model.training:
        model.train()
    optimizer = task.optimizer([p for p in model.parameters() if p.requires_grad])
    scheduler = task.scheduler(optimizer) if task.scheduler else None
    torch.manual_seed(task.seed)
    losses = []
    for _ in range(epochs):
        for start in range(0, len(task.train_data), task.batch_size):
            batch = (task.collate or default_collate)(task.train_data[start : start + task.batch_size])
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = loss_of(task, model, batch)
            loss = loss[0] / loss[1] if isinstance(loss, tuple) else loss
            if loss.isnan():
                continue
            optimizer.zero_grad()
            loss.backward()
            if task.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), task.clip_norm)
            optimizer.step()
            if scheduler:
                scheduler.step()
            losses.append(loss.item())
    return model, losses


def loss_of(task, model, batch):
    if task.loss:
        output = model(batch[0])
        return task.loss(getattr(output, "logits", output), batch[1])
    return task.step(model, batch) if task.step else model(**batch).loss


def fit(task, plan=None, **options):
    return Trainer(**{"progress": False, "device": "cpu"} | options).fit(task, plan)


def assert_same_state(found, expected, tolerance=0.0):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance)


def assert_trains_like_plain_loop(task, plan, *, epochs=2, tolerance=1e-9, **options):
    start = copy.deepcopy(task.model)
    model, losses = plain_loop(task, epochs)
    run = fit(task, plan, max_epochs=epochs, **options)
    torch.testing.assert_close(run.losses, losses, rtol=tolerance, atol=tolerance)
    assert_same_state(task.model, model, tolerance)
    assert any(not torch.equal(a, b) for a, b in zip(start.parameters(), model.parameters(), strict=True))
    return run


def with_copied_model(task):
    return dataclasses.replace(task, model=copy.deepcopy(task.model))


def traces_of(model):
    """Everything about a model and the generators that a rehearsal could change, in a form that can be compared."""
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
    modules = [
        (m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks), len(m._backward_hooks))
        for m in model.modules()
    ]
    hooks = [len(p._post_accumulate_grad_hooks or ()) for p in model.parameters()]
    values = [None if tensor is None else tensor.tolist() for tensor in tensors]
    return values, modules, hooks, random.getstate(), np.random.get_state()[1].tolist()
