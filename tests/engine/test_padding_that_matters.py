"""Padding that changes the update of only some rows, batches or updates is never trimmed."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from tests.engine.test_levers import Tagger, padded
from tests.support import assert_trains_like_plain_loop, fit, make_task, token_loss
from truefit import Engine, Plan, PlanError

TRIM = Plan(micro_batch=4, trim=True)


def assert_exact_until_refused(model, step, batches, *, updates, rates=(0.1,) * 5):
    twin, engine = copy.deepcopy(model), Engine(model, step, plan=TRIM)
    for batch, rate in zip(batches[:updates], rates, strict=False):
        engine.backward(batch)
        step(twin, batch).backward()
        for own in (model, twin):
            torch.optim.SGD(own.parameters(), rate).step()
            own.zero_grad()
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-6)
    with pytest.raises(PlanError, match="The padding cannot be trimmed: it changes the update"):
        engine.backward(batches[updates])


def batch_of(lengths, width):
    return torch.utils.data.default_collate(padded([lengths[row % len(lengths)] for row in range(32)], width))


def tagged(model, batch):
    return token_loss(model(batch[0]), batch[1])


@pytest.mark.parametrize(
    ("differs", "usual", "unusual"),
    [
        (lambda width: width < 4, (9, 12, 15), (3, 9, 12, 15)),
        (lambda width: 19 < width < 24, (5, 8, 11), (5, 8, 11, 20)),
    ],
    ids=["shorter", "longer"],
)
@pytest.mark.parametrize("updates", [0, 4])
def test_the_shortest_and_the_longest_rows_are_checked(differs, usual, unusual, updates):
    class Sensitive(Tagger):
        def forward(self, tokens):
            return super().forward(tokens) * (2.0 if differs(tokens.shape[1]) else 1.0)

    batches = [batch_of(usual, 24)] * updates + [batch_of(unusual, 24)]
    assert_exact_until_refused(Sensitive(), tagged, batches, updates=updates)


def test_short_rows_in_a_wide_batch_after_each_has_been_seen_apart():
    torch.manual_seed(0)
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0]}
    sizes = {"vocab_size": 7, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    lengths = {"max_position_embeddings": 256, "original_max_position_embeddings": 16}
    tokens = {"pad_token_id": 0, "eos_token_id": 2, "num_attention_heads": 2, "initializer_range": 0.1}
    config = transformers.Phi3Config(**sizes, **lengths, **tokens, rope_parameters=rope)
    pairs = [batch_of((20, 23), 24), *[batch_of((5, 8, 11), 12)] * 3, batch_of((8, 11, 13), 24)]
    batches = [{"input_ids": x, "attention_mask": (x > 0).long(), "labels": y} for x, y in pairs]
    assert_exact_until_refused(transformers.Phi3ForCausalLM(config).double(), own_loss, batches, updates=4)


def own_loss(model, batch):
    return model(**batch).loss


def test_padding_that_weights_of_zero_hide_until_a_warm_up_has_moved_them():
    class Gated(Tagger):
        def forward(self, tokens):
            pooled = self.embedding(tokens).sum(1, keepdim=True)
            return super().forward(tokens) + self.gates.sum(0) + self.gates[0] * self.gates[1] * pooled

    model = Gated(width=7)
    model.gates = nn.Parameter(torch.zeros(2, 7).double())
    assert_exact_until_refused(model, tagged, [batch_of((5, 8, 11), 24)] * 3, updates=2, rates=(0, 0.1))


def test_padding_that_reaches_a_label_only_through_all_blocks():
    torch.manual_seed(0)
    blocks = nn.Sequential(*[nn.Sequential(nn.Conv2d(4, 4, (3, 1), padding=(1, 0)), nn.Tanh()) for _ in range(6)])
    first = nn.Embedding(7, 4), nn.Unflatten(1, (1, -1)), nn.Conv2d(1, 4, (1, 4))
    model = nn.Sequential(*first, blocks, nn.Conv2d(4, 7, 1), nn.Flatten(2)).double()
    rows = [(x, y.where(x.roll(-2) > 0, -100)) for x, y in padded([8 + row % 9 for row in range(32)])]
    with pytest.raises(PlanError, match="The padding cannot be trimmed: it changes the update"):
        fit(make_task(model, rows, batch_size=32), TRIM)


@pytest.mark.parametrize(
    "pool",
    [lambda x: x.amax(1), lambda x: x.min(1).values, lambda x: F.adaptive_max_pool1d(x.transpose(1, 2), 1)[..., 0]],
    ids=["amax", "min", "max pooling"],
)
def test_padding_that_wins_a_maximum_in_one_row(pool):
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            signs = torch.tensor([0, 1, -1, 1, -1, 1, -1])[:, None]
            self.embedding = nn.Embedding.from_pretrained(signs * (1 + torch.rand(7, 4)), freeze=False, padding_idx=0)
            self.head = nn.Linear(4, 3)

        def forward(self, tokens):
            return self.head(pool(self.embedding(tokens)))

    rows = []
    for row in range(32):
        tokens = (torch.arange(24) % 6 + 1) * (torch.arange(24) < 5 + row // 8 * 4)
        rows.append((tokens.clamp(max=1) * (row % 2 + 1) if 8 <= row < 16 else tokens, row % 3))  # of one sign
    assert_trains_like_plain_loop(make_task(Pooled().double(), rows, batch_size=32), TRIM)
