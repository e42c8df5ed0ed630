import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.checkpoint.toys import assert_same, contents_of, files_in, flip_bit, frozen_base, mlp, saved_run
from truefit.checkpoint.loading import load_weights
from truefit.checkpoint.store import Store
from truefit.core.errors import CheckpointError, ConfigError, TruefitWarning

SCORES = {1: 0.3, 2: 0.1, 3: 0.2}


@pytest.mark.parametrize(("which", "step"), [("last", 3), ("best", 2), (1, 1)])
@pytest.mark.parametrize("trains", [True, False])
def test_weights_load_into_a_plain_model_while_the_run_goes_on(tmp_path, which, step, trains):
    store, _, weights = saved_run(tmp_path, SCORES, SCORES, frozen_base())
    model = mlp(1).requires_grad_(trains)
    with store.locked():
        before = files_in(tmp_path)
        assert load_weights(model, str(tmp_path), which) == step
        assert files_in(tmp_path) == before
    assert_same(model.state_dict(), weights[step])
    assert all(parameter.requires_grad == trains for parameter in model.parameters())


def test_the_model_loads_without_its_loss(tmp_path):
    contents = contents_of(trained := frozen_base())
    contents.modules = {"loss": nn.Sequential(trained, nn.Linear(2, 2).requires_grad_(False)), "model": trained}
    trained[2].bias.data += 1
    Store(tmp_path, keep_frozen=False).save(1, contents)
    load_weights(model := mlp(), tmp_path)
    assert_same(model.state_dict(), trained.state_dict())


@pytest.mark.parametrize("name", ["weights.safetensors", "manifest.json"])
def test_a_damaged_best_gives_way_to_the_second_best(tmp_path, name):
    saved_run(tmp_path, SCORES, SCORES)
    flip_bit(tmp_path / "checkpoints/step-2" / name)
    with pytest.warns(TruefitWarning, match="step-2 is damaged"):
        assert load_weights(mlp(), tmp_path, "best") == 3
    with pytest.raises(CheckpointError, match="step-2 is damaged"):
        load_weights(mlp(), tmp_path, 2)


@pytest.mark.parametrize(
    ("width", "folder", "which", "error", "message"),
    [
        (5, ".", "last", CheckpointError, "model.0.weight has shape"),
        (4, ".", "last", CheckpointError, "another base"),
        (4, ".", "best", CheckpointError, "has a validation score"),
        (4, ".", 7, CheckpointError, "no checkpoint of step 7.*1, 2"),
        (4, "other", "last", CheckpointError, "There is no checkpoint in"),
        (4, ".", "newest", ConfigError, "which must be"),
        (4, ".", True, ConfigError, "which must be"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(tmp_path, width, folder, which, error, message):
    saved_run(tmp_path, [1, 2], model=frozen_base(), keep_frozen=False)
    model = mlp(1, width)
    with pytest.raises(error, match=message):
        load_weights(model, tmp_path / folder, which)
    assert_same(model.state_dict(), mlp(1, width).state_dict())


def test_extra_state_that_is_refused_leaves_the_model_as_it_was(tmp_path):
    class Versioned(nn.Linear):
        def get_extra_state(self):
            return self.version

        def set_extra_state(self, version):
            if version != self.version:
                raise ValueError("another version")

    saved, model = Versioned(2, 2), Versioned(2, 2)
    saved.version, model.version = 1, 2
    Store(tmp_path).save(1, contents_of(saved))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="another version"):
        load_weights(model, tmp_path)
    assert_same(model.state_dict(), before)


def test_a_model_without_values_is_refused(tmp_path):
    saved_run(tmp_path, [1])
    with pytest.raises(CheckpointError, match="model.0.weight is on the meta device"):
        load_weights(mlp().to("meta"), tmp_path)


def format_1_contents():
    """One update of SGD with momentum on a gradient of ones. Never write format-1/ again: old runs look like it."""
    model = nn.Linear(2, 1)
    model.weight.data, model.bias.data = torch.tensor([[1.0, 2.0]]), torch.tensor([3.0])
    model.bias.requires_grad_(False)
    model.register_buffer("count", torch.tensor(4))
    optimizer = torch.optim.SGD([model.weight], lr=0.5, momentum=0.9)
    model.weight.sum().backward()
    optimizer.step()
    state = {"losses": [0.5], "other": {1: (float("inf"), b"a", torch.ones(2, dtype=torch.bfloat16))}}
    return contents_of(model, optimizer, identity={"seed": 0}, **state)


def test_a_checkpoint_of_format_1_still_opens():
    run_dir, expected = Path(__file__).parent / "format-1", format_1_contents()
    model = nn.Linear(2, 1)
    model.bias.requires_grad_(False)
    model.register_buffer("count", torch.tensor(0))
    fresh = contents_of(model, torch.optim.SGD([model.weight], lr=1.0), identity={"seed": 0})
    assert_same(Store(run_dir).latest().restore(fresh), expected.state)
    assert_same(model.state_dict(), expected.modules["model"].state_dict())
    assert_same(fresh.optimizer.state_dict()["state"], expected.optimizer.state_dict()["state"])
    assert fresh.optimizer.param_groups[0]["momentum"] == 0.9
    assert load_weights(model, run_dir, "best") == 1
