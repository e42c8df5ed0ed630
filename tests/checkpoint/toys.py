"""Small runs in plain PyTorch, and ways to compare and to damage what they save."""

import copy
import math
from collections import deque
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from truefit.checkpoint.store import Contents, Store


def mlp(seed=0, width=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def frozen_base(seed=0):
    model = mlp(seed)
    model[0].requires_grad_(False)
    return model


def contents_of(model, optimizer=None, *, identity=None, **state):
    optimizer = optimizer or torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.1)
    return Contents({"model": model}, optimizer, dict(model.named_parameters()), identity or {}, state)


def train(contents, steps, inputs=None):
    """`steps` is a range. The batch depends on the step alone."""
    model = contents.modules["model"]
    for step in steps:

        def closure(step=step):
            contents.optimizer.zero_grad()
            generator = torch.Generator().manual_seed(step)
            batch = inputs(generator) if inputs else torch.randn(5, 3, generator=generator)
            loss = (model(batch) - 1).square().mean()
            loss.backward()
            return loss

        contents.optimizer.step(closure)
    return contents


def saved_run(run_dir, steps, scores=None, model=None, **options):
    """Saves after an update for each of the steps. Returns the store, the contents and each step's state_dict."""
    store, contents, weights = Store(run_dir, **options), contents_of(model or mlp(), noise=torch.ones(2)), {}
    for step in steps:
        store.save(step, train(contents, [step]), score=(scores or {}).get(step))
        weights[step] = copy.deepcopy(contents.modules["model"].state_dict())
    return store, contents, weights


def reloaded(run_dir, saved, fresh):
    Store(run_dir).save(1, saved)
    return Store(run_dir).latest().restore(fresh)


def steps_in(run_dir):
    return sorted(int(path.name.removeprefix("step-")) for path in (run_dir / "checkpoints").iterdir())


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_bit(path, position=-1, bit=0):
    with path.open("r+b") as file:
        position %= path.stat().st_size
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1 << bit]))


def assert_same(found, expected):
    """Equal in type and in value, all the way down."""
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape, found.layout) == (expected.dtype, expected.shape, expected.layout)
        assert _bytes(found) == _bytes(expected)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
    elif isinstance(expected, Mapping):
        assert len(found) == len(expected)
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple | deque):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float):
        assert (repr(found), math.copysign(1, found)) == (repr(expected), math.copysign(1, expected))
    else:
        assert found == expected


def _bytes(tensor):
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
