"""Workers import each library afresh, and still compute what the launcher's plain loop does."""

import functools
import threading

import pytest
import torch
import transformers
from torch.nn.utils import parametrizations
from transformers import masking_utils, modeling_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.mixtral import modeling_mixtral

from tests.distributed.layouts import REPLICAS
from tests.engine.test_transformers import build, padded_task
from tests.support import assert_trains_like_plain_loop, fit, make_task
from truefit import Callback, ConfigError, TruefitWarning

pytestmark = [pytest.mark.slow, pytest.mark.posix]  # real processes


def task_of(model):
    task = padded_task(model)
    return make_task(model, task.train_data * 4, loss=None, batch_size=36)


def test_a_model_keeps_its_load_balancing_term():
    model = build("balanced mixtral")
    model.router_aux_loss_coef = 0.5
    assert_trains_like_plain_loop(task_of(model), REPLICAS, tolerance=1e-5)


def test_patches_of_each_kind(monkeypatch):
    norm = modeling_mixtral.MixtralRMSNorm
    original = norm.forward

    @functools.wraps(original)
    def forward(self, x):
        return original(self, x) * self.gain

    def attention(module, query, *args, **options):
        return modeling_mixtral.eager_attention_forward(module, 50 * query, *args, **options)

    monkeypatch.setattr(norm, "forward", forward)
    monkeypatch.setattr(norm, "gain", 1.5, raising=False)
    monkeypatch.setattr(modeling_mixtral, "rotate_half", lambda x: 5 * x.flip(-1))
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "eager", attention)
    monkeypatch.setattr(torch.nn.functional, "silu", torch.nn.functional.softsign)
    (model := build("mixtral")).set_attn_implementation("eager")
    assert_trains_like_plain_loop(task_of(model), REPLICAS, tolerance=1e-5)


def test_a_wrapper_of_the_original_and_a_registered_mask(monkeypatch):
    original = modeling_mixtral.MixtralModel.forward
    monkeypatch.setattr(modeling_mixtral.MixtralModel, "forward", lambda *args, **kw: original(*args, **kw))
    monkeypatch.setattr(
        torch.nn.functional, "silu", functools.partial(torch.nn.functional.leaky_relu, negative_slope=2)
    )
    monkeypatch.setitem(modeling_utils.ALL_ATTENTION_FUNCTIONS._local_mapping, "mine", sdpa_attention_forward)
    monkeypatch.setitem(masking_utils.AttentionMaskInterface._global_mapping, "mine", masking_utils.sdpa_mask)
    (model := build("mixtral")).set_attn_implementation("mine")
    task = task_of(model)
    task.train_data = [{name: tensor.flip(0) for name, tensor in row.items()} for row in task.train_data]
    assert_trains_like_plain_loop(task, REPLICAS, tolerance=1e-5)


def test_hooks_and_parametrizations():
    """The model comes with transformers' hooks and the user's, and a worker adds many more."""
    task = task_of(model := build("llama"))
    parametrizations.weight_norm(model.model.layers[0].mlp.up_proj)
    model(task.train_data[0]["input_ids"][None], output_hidden_states=True)
    own = model.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output).id

    class Watching(Callback):
        def on_start(self, run):
            for _ in range(own + 1):
                run.model.model.norm.register_forward_hook(lambda *_: None).remove()

    assert_trains_like_plain_loop(task, REPLICAS, tolerance=1e-5, callbacks=[Watching()])


def test_a_patch_that_cannot_be_sent(monkeypatch):
    lock, original = threading.Lock(), torch.nn.Linear.forward

    def locked(*args):
        with lock:
            return original(*args)

    monkeypatch.setattr(transformers.TextStreamer, "put", locked)
    with pytest.warns(TruefitWarning, match="without your changes to TextStreamer.put"):
        assert_trains_like_plain_loop(make_task(), REPLICAS)
    monkeypatch.setattr(torch.nn.Linear, "forward", locked)
    with pytest.raises(ConfigError, match="cannot be sent"):
        fit(make_task(), REPLICAS)
