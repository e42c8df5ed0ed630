"""Real transformers models, unmodified, on several ranks."""

import dataclasses

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

from tests.distributed.layouts import GRID, REPLICAS, SHARDS, STAGES, Block, TiedModel
from tests.engine.test_transformers import SMALL, build, padded_task
from tests.support import assert_trains_like_plain_loop, fit, make_task, sequences, token_loss
from truefit import Plan, PlanError, allocation, verify


def vit(layers=2):
    torch.manual_seed(0)
    sizes = SMALL | {"num_hidden_layers": layers}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=8, patch_size=4))


def task_for(name):
    if name == "vit":
        generator = torch.Generator().manual_seed(0)
        images = torch.randn(9, 3, 8, 8, generator=generator)
        return make_task(vit(), [{"pixel_values": x, "labels": n % 2} for n, x in enumerate(images)], loss=None)
    if name == "bloom":
        torch.manual_seed(0)
        config = transformers.BloomConfig(vocab_size=30, hidden_size=16, n_layer=2, n_head=2)
        return padded_task(transformers.BloomForCausalLM(config))
    return padded_task(build(name))


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        *((name, plan) for name in ("vit", "gpt2", "llama", "bert") for plan in (STAGES, REPLICAS, SHARDS)),
        ("gpt2", GRID),
        ("bloom", STAGES),
        ("mixtral", SHARDS),
        ("t5", dataclasses.replace(STAGES, layers_per_stage=(1, 3))),
        ("t5", dataclasses.replace(STAGES, layers_per_stage=(3, 1))),
    ],
    ids=str,
)
def test_it_equals_a_plain_loop(on_ranks, name, plan):
    def train():
        task = task_for(name)
        run = assert_trains_like_plain_loop(task, plan, epochs=1, tolerance=2e-6)
        if task.val_data:
            whole = task.model.eval()(**torch.utils.data.default_collate(task.val_data)).loss
            assert run.metrics["loss"] == pytest.approx(whole.item(), rel=1e-5)

    on_ranks(plan, train)


@pytest.mark.parametrize("plan", [STAGES, SHARDS], ids=str)
def test_a_model_that_peft_has_wrapped(on_ranks, plan):
    def check():
        import peft

        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        return verify(padded_task(peft.get_peft_model(build("llama", 0.1), config)), plan, steps=2)

    assert (report := on_ranks(plan, check)[0]), report


@pytest.mark.parametrize("reentrant", [False, True])
def test_shards_with_a_checkpoint_inside_a_block(on_ranks, reentrant):
    class Checkpointed(Block):
        def forward(self, x):
            return x + checkpoint(self.linear, self.norm(x).tanh(), use_reentrant=reentrant).tanh()

    def train():
        model = TiedModel()
        model.blocks = torch.nn.ModuleList(Checkpointed().double() for _ in range(2))
        assert_trains_like_plain_loop(make_task(model, sequences([4] * 32), loss=token_loss, batch_size=32), SHARDS)

    on_ranks(SHARDS, train)


def test_replicas_add_up_a_load_balancing_term(on_ranks):
    def train():
        assert_trains_like_plain_loop(padded_task(build("balanced mixtral")), REPLICAS, tolerance=1e-5)

    on_ranks(REPLICAS, train)


def test_stages_refuse_it(on_ranks):
    plan = Plan(layers_per_stage=(1, 1))

    def train():
        with pytest.raises(PlanError, match="router's logits"):
            fit(padded_task(build("balanced mixtral")), plan)

    on_ranks(plan, train)


def test_allocation_of_a_vit():
    model = vit(3)
    rows = list(table := allocation(model, Plan(layers_per_stage=(1, 2))))
    assert [row.stage for row in rows] == [0, 0, 1, 1, 1, 1]
    assert "embeddings" in rows[0].module
    assert rows[-1].module == "classifier"
    assert rows[-1].memory == 4 * (16 * 2 + 2)
    assert sum(row.memory for row in rows) == sum(table.totals) == 4 * sum(p.numel() for p in model.parameters())
    assert all(row.module in str(table) for row in rows)
    with pytest.raises(PlanError, match="adds up to 4, and the model has 3 blocks"):
        allocation(model, Plan(layers_per_stage=(2, 2)))
