import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_trains_like_plain_loop, fit, make_task, mlp, sequences, token_loss
from truefit import Plan, PlanError
from truefit.core.structure import find_blocks


@pytest.mark.parametrize("recompute", [False, 1, True])
def test_bit_identical_with_dropout_and_batch_norm(recompute):
    task = make_task(mlp(dropout=0.3, norm=True, dtype=torch.float32), batch_size=4, optimizer=torch.optim.AdamW)
    task.train_data = [(x.float(), y) for x, y in task.train_data]
    assert_trains_like_plain_loop(task, Plan(recompute=recompute), epochs=1, tolerance=0)
    assert task.model[1][1].num_batches_tracked == 3


def test_the_chosen_blocks_run_twice():
    model, calls = mlp(), []
    for number in (1, 2):
        model[number][0].register_forward_hook(lambda *_, number=number: calls.append(number))
    fit(make_task(model), Plan(recompute=1), max_steps=1)
    assert calls == [1, 2, 1]
    assert "forward" not in vars(model[1])


def test_blocks_behind_a_frozen_embedding_get_their_gradients():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(7, 5).requires_grad_(False), *blocks, nn.Linear(5, 7)).double()
    before = [p.clone() for p in model.parameters()]
    task = make_task(model, sequences([6, 3, 2]), loss=token_loss)
    assert_trains_like_plain_loop(task, Plan(recompute=True), epochs=1, tolerance=0)
    assert [torch.equal(a, b) for a, b in zip(before, model.parameters(), strict=True)] == [True] + [False] * 6


class Block(nn.Module):
    def __init__(self, twist):
        super().__init__()
        self.linear, self.twist, self.calls = nn.Linear(4, 4).double(), twist, 0

    def forward(self, inputs):
        return self.twist(self, inputs)


def two_blocks(twist):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4).double(), Block(twist), Block(twist))


def test_a_block_that_changes_its_input_in_place():
    model = two_blocks(lambda block, inputs: block.linear(inputs.mul_(2)).tanh() + 1)
    assert_trains_like_plain_loop(make_task(model), Plan(recompute=True), tolerance=0)


def test_an_auxiliary_loss_kept_in_a_block_counts_once():
    def twist(block, inputs):
        output = block.linear(inputs).tanh()
        block.penalty = output.square().mean()
        return output

    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + model[1].penalty + model[2].penalty

    assert_trains_like_plain_loop(make_task(two_blocks(twist), step=step), Plan(recompute=True, micro_batch=3))


def test_a_block_that_counts_its_calls():
    def twist(block, inputs):
        block.calls += 1
        return (block.linear(inputs) * block.calls).tanh()

    assert_trains_like_plain_loop(make_task(two_blocks(twist)), Plan(recompute=True), tolerance=0)


def test_more_blocks_than_there_are():
    with pytest.raises(PlanError, match="more blocks than the model's 2"):
        fit(make_task(), Plan(recompute=3))


def test_blocks_are_the_outermost_siblings_of_one_class():
    assert list(find_blocks(mlp())) == ["1", "2"]
    assert list(find_blocks(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2))) == [
        "layers.0",
        "layers.1",
    ]
    assert list(find_blocks(nn.Linear(2, 2))) == [""]


class TakesAGradient(nn.Linear):
    def forward(self, inputs):
        hidden = super().forward(inputs)
        return hidden - torch.autograd.grad(hidden.tanh().sum(), hidden, create_graph=True)[0]


def test_a_block_that_takes_a_gradient_inside():
    assert_trains_like_plain_loop(make_task(TakesAGradient(4, 3).double()), Plan(recompute=True))


class Normalises(nn.Linear):
    def forward(self, inputs, statistics):
        return nn.functional.batch_norm(super().forward(inputs), *statistics, training=True)


class LendsItsStatistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.norm = nn.ModuleList([Normalises(4, 3), Normalises(3, 3)]), nn.BatchNorm1d(3, affine=False)

    def forward(self, inputs):
        for block in self.blocks:
            inputs = block(inputs, (self.norm.running_mean, self.norm.running_var))
        return inputs


def test_statistics_that_a_block_is_given_are_updated_once():
    assert_trains_like_plain_loop(make_task(LendsItsStatistics().double()), Plan(recompute=True))


def test_a_block_that_fails_leaves_no_hook_on_later_passes():
    def fail(*_):
        raise KeyError("in the block")

    task = make_task()
    task.model[1][2].register_forward_hook(fail)
    with pytest.raises(KeyError, match="in the block") as kept:
        fit(task, Plan(recompute=True))
    inputs = torch.ones(3, requires_grad=True)
    inputs.square().sum().backward()
    assert inputs.grad.tolist() == [2, 2, 2]
    assert kept.traceback  # which has kept the failed pass alive until here
