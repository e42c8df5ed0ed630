import math

import pytest
import torch
from torch import nn

from tests.support import assert_trains_like_plain_loop, make_task
from truefit import ConfigError, DataError, Plan
from truefit.core.structure import find_blocks
from truefit.models import ViT

TINY = {"image_size": 4, "patch_size": 2, "num_classes": 3, "hidden_size": 8, "num_layers": 2, "num_heads": 2}


def tiny(**options):
    torch.manual_seed(0)
    return ViT(**TINY | {"mlp_size": 12} | options).double()


def images(count):
    return torch.randn(count, 3, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def our_name(name):
    for theirs, ours in {
        "cls_token": "class_token",
        "position_embeddings": "positions",
        "patch_embeddings.projection": "patches",
        "attention.q_proj": "query",
        "attention.k_proj": "key",
        "attention.v_proj": "value",
        "attention.o_proj": "output",
        "layernorm_before": "attention_norm",
        "layernorm_after": "mlp_norm",
        "layernorm": "norm",
        "fc1": "0",
        "fc2": "3",
        "pooler.dense": "representation.0",
    }.items():
        name = name.replace(theirs, ours)
    return name


@pytest.mark.parametrize("representation_size", [None, 5])
def test_it_computes_what_the_vit_of_transformers_does(representation_size):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(
        image_size=4,
        patch_size=2,
        hidden_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=12,
        layer_norm_eps=1e-6,
        pooler_output_size=representation_size,
    )
    peer = transformers.ViTModel(config, add_pooling_layer=bool(representation_size)).double()
    model = tiny(representation_size=representation_size)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    weights = model.state_dict()
    peer.load_state_dict({name: weights[our_name(name)] for name in peer.state_dict()})
    output = peer(images(3))
    features = output.pooler_output if representation_size else output.last_hidden_state[:, 0]
    torch.testing.assert_close(model(images(3)), model.head(features), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("pretrain", [False, True])
def test_how_it_starts(pretrain):
    model = tiny(
        image_size=32,
        patch_size=4,
        hidden_size=64,
        mlp_size=256,
        representation_size=48,
        num_classes=99,
        pretrain=pretrain,
    )
    for linear in (module for module in model.modules() if isinstance(module, nn.Linear)):
        deviation = math.sqrt(2 / (linear.in_features + linear.out_features))
        assert linear.weight.std().item() == pytest.approx(deviation, rel=0.05)
        assert linear.weight.abs().max() > 2 * deviation  # a uniform draw ends at √3 of it
        assert linear.bias.eq(-10 if pretrain and linear is model.head else 0).all()
    embeddings = model.embeddings
    assert embeddings.patches.weight.std().item() == pytest.approx(math.sqrt(2 / (64 * 4 * 4)), rel=0.05)
    assert embeddings.positions.square().mean().sqrt().item() == pytest.approx(0.02 if pretrain else 0, rel=0.05)
    assert not embeddings.class_token.any()


def test_the_default_has_the_size_of_vit_b():
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in ViT().parameters()) == 86_567_656


def test_its_blocks_are_its_layers():
    assert list(find_blocks(tiny(representation_size=5))) == ["layers.0", "layers.1"]


def test_dropout_acts_in_training_alone():
    model, expected = tiny(dropout=0.5), tiny()(images(2))
    assert not torch.allclose(model(images(2)), expected)
    assert torch.equal(model.eval()(images(2)), expected)


def test_split_and_recomputed_it_trains_like_a_plain_loop():
    task = make_task(tiny(representation_size=5, pretrain=True), [(x, i % 3) for i, x in enumerate(images(10))])
    assert_trains_like_plain_loop(task, Plan(micro_batch=3, recompute=True))


@pytest.mark.parametrize(
    ("name", "value"),
    [("patch_size", 3), ("patch_size", 0), ("num_heads", 3), ("dropout", 1), ("representation_size", True)],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ConfigError, match=name):
        tiny(**{name: value})


@pytest.mark.parametrize("shape", [(2, 3, 5, 5), (2, 1, 4, 4), (3, 4, 4)])
def test_images_of_another_shape_are_refused(shape):
    with pytest.raises(DataError, match=r"shape \(3, 4, 4\)"):
        tiny()(torch.zeros(shape, dtype=torch.float64))
