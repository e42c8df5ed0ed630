"""The Engine's checks on an accelerator: as strict as on a CPU, and harmless to the device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.cuda.support import error_of_the_update, no_failed_kernel, plain_updates
from tests.support import fit, make_task, mlp, points
from truefit import Plan, verify


class FaintlyMixing(nn.Module):
    """By less than TF32 rounds, and in a way that only the comparison of gradients shows."""

    def __init__(self, convolution):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv1d(4, 64, 1) if convolution else nn.Sequential(nn.Flatten(), nn.Linear(4, 64))
        self.head = nn.Linear(64, 3)

    def forward(self, inputs):
        hidden = self.first(inputs[..., None]).flatten(1).tanh()
        return self.head(hidden * (1 + 0.002 * len(hidden)))


def tf32_settings():
    backends = torch.backends
    return [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn, backends.cudnn.conv)]


@pytest.mark.parametrize("products", ["highest", "high"])
@pytest.mark.parametrize("convolution", [False, True])
def test_tf32_hides_no_mixing_of_rows(cuda, convolution, products):
    def step(model, batch):
        assert torch.backends.cudnn.allow_tf32  # it raises if the settings have been changed under it
        return F.cross_entropy(model(batch[0]), batch[1])

    task = make_task(FaintlyMixing(convolution), points(32, dtype=torch.float32), step=step, batch_size=32)
    torch.set_float32_matmul_precision(products)
    try:
        before = tf32_settings()
        assert "differs by" in fit(task, Plan(micro_batch=4), device=cuda).way
        report = verify(task, Plan(recompute=True), device=cuda)
        assert report.ok, report
        assert {comparison.tolerance for comparison in report.comparisons} == {1e-4}
        assert tf32_settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")


class Scheduled(nn.Module):
    """It logs a number of each pass in an attribute, and another pass would look that up in a table."""

    def __init__(self, kind):
        super().__init__()
        self.linear, self.kind, self.seen, self.share = nn.Linear(8, 8).double(), kind, 0, 0.5

    def forward(self, inputs):
        if self.kind == "index":
            unused = inputs.new_ones(1000)[torch.tensor([self.seen], device=inputs.device)]
        else:
            unused = F.binary_cross_entropy(inputs.new_full((1,), self.share), inputs.new_ones(1))
        self.seen, self.share = len(inputs), 1 / (1 + len(inputs))
        return self.linear(inputs) + 0 * unused.nan_to_num()


def assert_exact(task, plan, device):
    start, (model, _) = copy.deepcopy(task.model), plain_updates(task, device, epochs=2)
    with no_failed_kernel(device):
        fit(task, plan, max_epochs=2, device=device)
    assert error_of_the_update(task.model, model, start) < 1e-9


def test_a_false_count_is_never_used_as_an_index(accelerator):
    def step(model, batch):
        count = (batch[1] > 0).sum()
        batch[0].new_ones(33)[count[None]]
        return F.cross_entropy(model(batch[0]), batch[1]) if count.item() >= 0 else None

    assert_exact(make_task(mlp(), points(64), step=step, batch_size=32), Plan(micro_batch=4), accelerator)


@pytest.mark.parametrize("plan", [Plan(micro_batch=4), Plan(recompute=True)], ids=str)
@pytest.mark.parametrize("kind", ["index", "probability"])
def test_nor_does_a_false_attribute_reach_a_kernel(accelerator, kind, plan):
    model = nn.Sequential(mlp(outputs=8), Scheduled(kind), Scheduled(kind))
    assert_exact(make_task(model, points(64), batch_size=32), plan, accelerator)


def test_a_count_that_python_caps_is_still_found(accelerator):
    def step(model, batch):
        chosen = batch[1] > 0
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return (losses * chosen).sum() / max(chosen.sum().item(), 6)

    assert_exact(make_task(mlp(), points(64), step=step, batch_size=32), Plan(micro_batch=4), accelerator)
