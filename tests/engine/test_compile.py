import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_trains_like_plain_loop, fit, make_task, mlp, points, traces_of
from truefit import Callback, Plan, PlanError, verify

pytestmark = pytest.mark.slow  # a compiler


@pytest.fixture(autouse=True)
def traced_only(request):
    """Generating C++ takes seconds for each graph, so only the first test does."""
    generates = request.node.name in ("test_compiled_training_is_that_of_a_plain_loop", "test_a_compiler_failure")
    with torch.compiler.set_stance("default", force_backend=None if generates else "aot_eager"):
        yield


class Witness(nn.Module):
    """Counts the passes that were compiled, and may be wrong in them."""

    def __init__(self, factor=1.0):
        super().__init__()
        self.factor, self.compiled = factor, torch.zeros(())

    def forward(self, inputs):
        if not torch.compiler.is_compiling():
            return inputs
        self.compiled += 1
        return inputs * self.factor


def test_compiled_training_is_that_of_a_plain_loop():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.3), Witness()).double()
    before = traces_of(model)[1]
    assert_trains_like_plain_loop(make_task(model, batch_size=5), Plan(compile=True))
    assert model[2].compiled == 4
    assert traces_of(model)[1] == before


def test_compiled_blocks_are_recomputed():
    task = make_task(mlp(dropout=0.3, norm=True), batch_size=5)
    assert_trains_like_plain_loop(task, Plan(compile=True, recompute=True))
    assert not any("forward" in vars(module) for module in task.model.modules())


def test_a_step_that_calls_only_parts_is_compiled():
    model = nn.ModuleDict({"layer": nn.Linear(4, 3), "witness": Witness()}).double()
    task = make_task(model, step=lambda m, batch: F.cross_entropy(m.witness(m.layer(batch[0])), batch[1]), batch_size=5)
    assert_trains_like_plain_loop(task, Plan(compile=True))
    assert model.witness.compiled == 4


@pytest.mark.parametrize("factor", [1.0, 1.001])
def test_verify_compares_the_compiled_code(factor):
    class Fault(nn.Module):
        def forward(self, inputs):
            return inputs * factor if torch.compiler.is_compiling() else inputs

    task = make_task(nn.Sequential(nn.Linear(4, 3), Fault()).double(), batch_size=5)
    before = traces_of(task.model)
    assert verify(task, Plan(compile=True)).ok == (factor == 1)
    assert traces_of(task.model) == before


def test_verify_undoes_what_compiled_code_writes():
    task = make_task(nn.Sequential(nn.Linear(4, 3), Witness()).double(), batch_size=5)
    task.model[0].bias.requires_grad_(False)
    task.model[0].register_forward_pre_hook(lambda layer, _: (layer.bias.mul_(0.5), None)[1])
    before = traces_of(task.model)
    assert verify(task, Plan(compile=True)).ok
    assert traces_of(task.model) == before


def test_pieces_run_eagerly_and_verify_says_so():
    task = make_task(nn.Sequential(nn.Linear(4, 3), Witness(2.0)).double(), batch_size=5)
    assert "run eagerly" in str(verify(task, Plan(compile=True, micro_batch=2)))
    assert_trains_like_plain_loop(task, Plan(compile=True, micro_batch=2))


def test_a_hook_added_in_mid_run_takes_effect():
    class Silence(Callback):
        def on_update(self, run):
            if run.steps == 1:
                run.model[0].register_forward_hook(lambda *call: call[2] * 0)

    task = make_task(nn.Sequential(nn.Linear(4, 3)).double(), points(10), batch_size=5)
    run = fit(task, Plan(compile=True), callbacks=[Silence()])
    assert run.losses[1] == pytest.approx(torch.tensor(3.0).log().item())


def test_no_cpp_compiler():
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}), pytest.raises(PlanError, match="Install g"):
        fit(make_task(), Plan(compile=True))


def test_a_compiler_failure(monkeypatch):
    def broken(*args, **kwargs):
        raise RuntimeError("no lowering for this")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", broken)
    task = make_task()
    with pytest.raises(PlanError, match=r"torch.compile failed.*Leave compile out"):
        fit(task, Plan(compile=True))
    assert "forward" not in vars(task.model)


def test_a_short_last_batch_runs_eagerly():
    task = make_task(nn.Sequential(nn.Linear(4, 3), Witness()).double(), batch_size=4)
    assert_trains_like_plain_loop(task, Plan(compile=True))
    assert task.model[1].compiled == 4


def test_a_step_is_compiled_once_for_all_its_updates():
    class Count(Callback):
        def on_update(self, run):
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])

    graphs = []
    task = make_task(mlp(), points(21), step=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]))
    fit(task, Plan(compile=True), callbacks=[Count()])
    assert graphs == graphs[:1] * 3
