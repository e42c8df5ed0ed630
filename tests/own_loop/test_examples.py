"""Each example against itself as it was before truefit, which its comments say."""

import re
from pathlib import Path

import pytest
import torch

from truefit import Engine, Plan

EXAMPLES = Path(__file__).parents[2] / "examples" / "own_loop"


def train_of(source):
    names = {"__name__": "example"}
    exec(compile(source, "example.py", "exec"), names)
    return names["train"]


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(
    ("name", "lines", "ways"),
    [
        ("gpt", 3, {"gradient accumulation"}),
        ("gan", 5, {"gradient accumulation", "split calls"}),
        ("lbfgs", 3, {"gradient accumulation"}),
        ("tbptt", 3, {"split calls"}),
    ],
)
def test_an_example_matches_its_plain_loop(name, lines, ways, monkeypatch):
    source = (EXAMPLES / f"{name}.py").read_text()
    plain, added = re.subn(r"(?m)^.*  # new\n", "", source)
    plain, changed = re.subn(r"(?m)^( *).*  # was: ", r"\1", plain)
    assert added + changed == lines and "truefit" not in plain
    expected_model, expected_losses = train_of(plain)(steps=3)
    expected_draw = torch.rand(1)

    taken, backward = set(), Engine.backward

    def noting_the_way(engine, batch):
        loss = backward(engine, batch)
        taken.add(engine.way.partition(",")[0])
        return loss

    monkeypatch.setattr(Engine, "backward", noting_the_way)
    model, losses = train_of(source)(steps=3, plan=Plan(micro_batch=12))
    assert taken == ways
    assert losses == pytest.approx(expected_losses, rel=1e-9)
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), rtol=1e-7, atol=1e-9)
    assert torch.rand(1) == expected_draw
