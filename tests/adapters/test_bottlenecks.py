import copy

import pytest
import torch
from torch import nn

from tests.adapters.toys import descend, portrait, shake, transformer
from truefit import AdapterError, adapters
from truefit.adapters import (
    AccessMixin,
    AdapterModuleMixin,
    Bottleneck,
    LinearAdapter,
    LinearAdapterConfig,
    ResidualAddAdapterStrategy,
    ResidualAddAdapterStrategyConfig,
    ReturnResultAdapterStrategy,
)

CONFIG = {"_target_": "nemo.collections.common.parts.adapter_modules.LinearAdapter", "in_features": 4, "dim": 2}
X = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))


class Host(nn.Module, AdapterModuleMixin):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(3)

    def forward(self, x):
        return self.forward_enabled_adapters(self.norm(self.fc(x)))


@pytest.mark.parametrize(
    ("position", "layers"),
    [("pre", [nn.LayerNorm, nn.Linear, nn.SiLU, nn.Linear]), ("post", [nn.Linear, nn.SiLU, nn.Linear, nn.LayerNorm])],
)
def test_a_linear_adapter_starts_as_zero(position, layers):
    adapter = LinearAdapter(4, 2, norm_position=position)
    assert [type(layer) for layer in adapter.module] == layers and isinstance(adapter, AccessMixin)
    assert all(layer.bias is None for layer in adapter.module if isinstance(layer, nn.Linear))
    assert not any(p.any() for p in adapter.module[-1].parameters()) and not adapter(X).any()
    assert isinstance(adapter.adapter_strategy, ResidualAddAdapterStrategy)


def test_activations_and_dropout():
    for name in ("identity", "hardtanh", "relu", "selu", "silu", "gelu"):
        assert type(LinearAdapter(4, 2, name).module[2]).__name__.lower() == name
    adapter = shake(LinearAdapter(4, 2, dropout=1.0))
    assert not adapter(X).any() and adapter.eval()(X).all()
    for wrong in ({"activation": "tanh"}, {"norm_position": "mid"}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            LinearAdapter(4, 2, **wrong)


def test_stochastic_depth_keeps_or_drops_the_whole_branch():
    torch.manual_seed(0)
    adapter, host, strategy = shake(LinearAdapter(4, 2)).eval(), Host(), ResidualAddAdapterStrategy(0.25)
    results = [strategy(X, adapter, module=host) for _ in range(200)]
    kept = [result for result in results if not torch.equal(result, X)]
    assert 130 < len(kept) < 170 and all(torch.allclose(result, X + adapter(X) / 0.75) for result in kept)
    always = ResidualAddAdapterStrategy(stochastic_depth=1.0)
    assert torch.equal(always.forward(X, adapter, module=host), X)
    assert torch.equal(always(X, adapter.train(), module=host.eval()), X + adapter(X))
    for depth in (-0.1, 1.1):
        with pytest.raises(ValueError, match="stochastic_depth"):
            ResidualAddAdapterStrategy(depth)


def test_the_l2_term_is_registered_in_training_on_a_trainable_adapter():
    host, other = Host(), Host()
    host.add_adapter("temp", CONFIG | {"adapter_strategy": ResidualAddAdapterStrategyConfig(l2_lambda=0.5)})
    adapter = host.adapter_layer["temp"]
    assert not AccessMixin.is_access_enabled(host)
    with torch.no_grad():
        host(X)
    assert AccessMixin.get_module_registry(host) == {"adapter_layer.temp": {"adapter_loss": [torch.tensor(0.0)]}}
    assert AccessMixin.is_access_enabled(host) and AccessMixin.is_access_enabled() and adapter.is_access_enabled()
    assert not AccessMixin.is_access_enabled(other)

    shake(host).forward_enabled_adapters(X)
    terms = AccessMixin.get_module_registry(host)["adapter_layer.temp"]["adapter_loss"]
    torch.testing.assert_close(terms[1], 0.5 * adapter(X).square().sum() / len(X))
    copy.deepcopy(host)

    AccessMixin.reset_registry(host)
    host.eval()(X)
    host.train().requires_grad_(False)(X)
    assert AccessMixin.get_module_registry(host) == {} and not AccessMixin.is_access_enabled(host)


def test_access_ends_with_its_model():
    host = Host()
    host.add_adapter("a", CONFIG | {"adapter_strategy": ResidualAddAdapterStrategy(l2_lambda=1)})
    host(X)
    del host
    assert not AccessMixin.is_access_enabled()


def test_return_result_unpacks_its_input():
    strategy = ReturnResultAdapterStrategy()
    for given in ((5, 3), [5, 3], {"b": 3, "a": 5}, 2):
        assert strategy(given, lambda a, b=0: a - b, module=Host()) == 2


def test_the_mixin_chains_its_enabled_adapters_in_order():
    host, config = Host().eval(), CONFIG | {"enabled": False}
    plain = host(X)
    assert not host.is_adapter_available() and host.get_enabled_adapters() == []
    with pytest.raises(ValueError, match="No adapter"):
        host.set_enabled_adapters()
    host.add_adapter("z", config)
    assert host.is_adapter_available() and host.get_enabled_adapters() == [] and "enabled" in config
    host.add_adapter("a", LinearAdapterConfig(4, 3))
    assert isinstance(host.adapter_layer, nn.ModuleDict) and torch.equal(host(X), plain)
    host.set_enabled_adapters("z")
    z, a = shake(host.adapter_layer).values()
    a.adapter_strategy = ReturnResultAdapterStrategy()
    assert host.get_enabled_adapters() == ["z", "a"] and torch.equal(host(X), a(plain + z(plain)))
    host.set_enabled_adapters(enabled=False)
    assert torch.equal(host(X), plain)
    adapters.enable(host, "z")
    assert host.get_enabled_adapters() == ["z"]


@pytest.mark.parametrize(
    ("name", "config", "text"),
    [
        ("a", CONFIG, "already"),
        ("global_cfg", CONFIG, "global_cfg"),
        ("b", CONFIG | {"_target_": "some.Unknown"}, "some.Unknown"),
        ("b", CONFIG | {"dims": 3}, "dims"),
        ("b", "LinearAdapter", "dict or a dataclass"),
    ],
)
def test_the_mixin_refuses_with_a_value_error(name, config, text):
    host = Host()
    host.add_adapter("a", CONFIG)
    before = portrait(host)
    with pytest.raises(ValueError, match=text):
        host.add_adapter(name, config)
    assert portrait(host) == before


@pytest.mark.parametrize("freeze", [True, False])
def test_unfreezing_reaches_enabled_adapters_and_stills_batch_norm(freeze):
    host = Host()
    host.add_adapter("on", CONFIG)
    host.add_adapter("off", CONFIG | {"enabled": False})
    host.adapter_layer.requires_grad_(False)
    host.unfreeze_enabled_adapters(freeze_batchnorm=freeze)
    trained = {
        name.removeprefix("adapter_layer.").split(".")[0] for name, p in host.named_parameters() if p.requires_grad
    }
    assert trained == ({"fc", "on"} if freeze else {"fc", "on", "norm"})
    host.train()(X)
    assert host.norm.running_mean.any() != freeze


def test_the_registry_of_classes():
    class Base: ...

    class Adapted(Base, AdapterModuleMixin): ...

    with pytest.raises(ValueError, match="not a subclass"):
        adapters.register_adapter(Base, Host)
    assert adapters.get_registered_adapter(Base) is None
    adapters.register_adapter(Base, Adapted)
    record = adapters.get_registered_adapter(Base)
    assert (record.base_class, record.adapter_class) == (Base, Adapted)
    assert (record.base_class_path, record.adapter_class_path) == (f"{__name__}.Base", f"{__name__}.Adapted")
    assert adapters.get_registered_adapter(Adapted) is record
    with pytest.raises(ValueError, match="already"):
        adapters.register_adapter(Base, Adapted)


def test_adapters_of_both_kinds_share_a_host_and_can_be_saved(tmp_path):
    host = Host().eval()
    fresh, plain = copy.deepcopy(host), host(X)
    adapters.add(host, "hooked", Bottleneck(2, after=[""], strategy=ResidualAddAdapterStrategyConfig(0.25)))
    host.add_adapter("called", CONFIG)
    hooked, called = shake(host).adapter_layer.values()
    inner = plain + called(plain)
    for name in ("hooked", "called"):
        adapters.save(host, tmp_path / name, name)
        adapters.load(fresh, tmp_path / name, name)
    assert torch.equal(host(X), inner + hooked(inner)) and torch.equal(fresh(X), host(X))
    assert fresh.adapter_layer["hooked"].adapter_strategy.stochastic_depth == 0.25


@pytest.mark.parametrize(
    ("name", "after"),
    [("gpt2", r"transformer\.h\.\d"), ("llama", ["self_attn", "mlp"]), ("vit", ["projection", "layers.0"])],
)
def test_a_bottleneck_finds_its_width_in_a_transformer(name, after):
    model, batch = transformer(name)
    plain, before = model(**batch), portrait(model)
    adapters.add(model, "a", Bottleneck(2, after))
    assert torch.equal(model(**batch).logits, plain.logits)
    assert descend(model, lambda model: model(**batch).loss)(**batch).loss < plain.loss
    adapters.remove(model, "a")
    assert portrait(model)[0] == before[0]


def test_a_wrong_width_is_named():
    adapters.add(host := Host(), "a", Bottleneck(2, after=["fc"], width=5))
    with pytest.raises(AdapterError, match=r"'a' has width 5.*\(5, 3, 4\)"):
        host(X)
