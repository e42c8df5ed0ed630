import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset

from tests.planner.hungry import hungry, room_for
from tests.support import assert_trains_like_plain_loop, fit, make_task, mlp, plain_loop, points, traces_of
from truefit import BudgetError, Callback, Plan, TruefitWarning, find_plan
from truefit.memory import gauge

pytestmark = pytest.mark.slow  # they fill real memory


def hungry_task(rows=100, val_data=None, **options):
    """A plain update holds 3.2 MB for each row."""
    return make_task(hungry(**options), points(rows), val_data, batch_size=rows)


def rows_seen_by(model):
    """In training passes. A check takes more rows, with no gradient."""
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0]) * torch.is_grad_enabled()))
    return seen


def test_a_small_task_gets_the_plain_plan():
    assert find_plan(make_task()) == find_plan(make_task(), "100GB") == Plan()
    assert (
        find_plan(make_task(mlp(dtype=torch.float32), points(dtype=torch.float32)), precision="bf16").precision
        == "bf16"
    )


def test_a_tight_budget_is_kept_with_the_same_update():
    task = hungry_task()
    _, losses = plain_loop(task, 2)
    seen, budget = rows_seen_by(task.model), room_for(150e6)
    run = fit(task, memory=budget, max_epochs=2)
    assert run.losses == pytest.approx(losses, rel=1e-12)
    assert max(seen) == max(run.plan.micro_batch, 3) < 150 / 3.2
    assert run.peak_memory <= budget


def test_a_plan_keeps_its_budget_under_a_trainer_that_has_none():
    task = make_task(hungry(blocks=8, width=5_000), points(200), batch_size=200)
    budget = room_for(120e6)
    plan = Plan.from_json(find_plan(task, budget).to_json())
    assert fit(task, plan, max_epochs=4).peak_memory <= budget


def test_a_model_that_mixes_rows_is_fitted_by_recomputation():
    task = hungry_task(40, blocks=12, norm=True)
    _, losses = plain_loop(task, 2)
    budget = room_for(300e6)
    run = fit(task, memory=budget, max_epochs=2)
    assert (run.losses, run.plan.micro_batch) == (losses, None)
    assert run.plan.recompute
    assert run.peak_memory <= budget


def test_exact_false_is_a_last_resort():
    assert find_plan(hungry_task(40, blocks=12, norm=True), room_for(300e6), exact=False).exact
    with pytest.raises(BudgetError, match="BatchNorm"):
        find_plan(hungry_task(400, norm=True), room_for(150e6))
    plan = find_plan(hungry_task(400, norm=True), room_for(150e6), exact=False)
    assert (plan.exact, plan.micro_batch < 150 / 3.2) == (False, True)


@pytest.mark.parametrize("norm", [False, True])
def test_validation_is_sized_for_too(norm):
    task = hungry_task(8, torch.utils.data.DataLoader(points(400), 400), norm=norm)
    budget = room_for(150e6)
    assert fit(task, memory=budget).peak_memory <= budget


def test_the_smallest_budget_that_is_named_works():
    task = hungry_task(8, width=250_000)
    seen = rows_seen_by(task.model)
    with pytest.raises(BudgetError, match=r"(?s)smallest budget that works.*activations.*What would help") as error:
        find_plan(task, room_for(1e6))
    assert error.value.needed < room_for(150e6)
    with pytest.warns(TruefitWarning, match="unchecked"):
        assert fit(task, memory=error.value.needed).peak_memory <= error.value.needed
    assert seen


def test_the_smallest_budget_does_not_count_on_a_refused_split():
    with pytest.raises(BudgetError, match="(?s)whole batches.*BatchNorm") as error:
        find_plan(hungry_task(100, norm=True), "1MB")
    assert find_plan(hungry_task(100, norm=True), error.value.needed).recompute


def test_a_given_plan_that_would_exceed_the_budget():
    task = hungry_task(1000)
    seen = rows_seen_by(task.model)
    with pytest.raises(BudgetError, match=r"Plan\(micro_batch=500\) needs") as error:
        fit(task, Plan(micro_batch=500), memory=room_for(200e6))
    assert error.value.needed > room_for(500 * 3.2e6)
    assert max(seen) <= 4


def test_with_no_budget_the_free_memory_is_the_budget(monkeypatch):
    class Wide(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).sin().view(len(inputs), 4, -1).mean(2)

    monkeypatch.setattr(gauge, "free", lambda device: 150_000_000)
    task = make_task(Wide(4, 100_000).double(), points(200), batch_size=200)
    with pytest.warns(TruefitWarning, match="A plain loop does not fit"):
        assert assert_trains_like_plain_loop(task, None, epochs=1).plan.micro_batch < 200


def test_what_a_callback_holds_counts():
    class Hoard(Callback):
        def on_start(self, run):
            self.hoard = torch.ones(150_000_000, dtype=torch.uint8)

    budget = room_for(260e6)
    assert fit(hungry_task(40, norm=False), memory=budget, callbacks=[Hoard()]).peak_memory <= budget


def ragged():
    return [(torch.full((128 if row >= 80 else 1, 4), row / 50, dtype=torch.float64), row % 4) for row in range(88)]


def ragged_task(data):
    def collate(samples):
        return pad_sequence([x for x, _ in samples], batch_first=True), torch.tensor([y for _, y in samples])

    loss = lambda output, target: F.cross_entropy(output.mean(1), target)  # noqa: E731
    return make_task(
        hungry(width=2500),
        data,
        collate=collate,
        loss=loss,
        batch_size=8,
        shuffle=None if isinstance(data, IterableDataset) else False,
    )


def test_a_late_long_batch_is_foreseen():
    _, losses = plain_loop(ragged_task(ragged()))
    budget = room_for(220e6)
    run = fit(ragged_task(ragged()), memory=budget)
    assert run.losses == pytest.approx(losses, rel=1e-12)
    assert run.peak_memory <= budget


def test_a_long_batch_beyond_the_survey_is_planned_for_when_it_comes(monkeypatch):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(ragged())

    monkeypatch.setattr("truefit.planner.survey._MOST_SAMPLES", 24)
    _, losses = plain_loop(ragged_task(ragged()))
    budget = room_for(220e6)
    with pytest.warns(TruefitWarning, match="larger than any foreseen at step 11"):
        run = fit(ragged_task(Stream()), memory=budget)
    assert run.losses == pytest.approx(losses, rel=1e-12)
    assert run.peak_memory <= budget


def test_an_endless_stream_is_not_read_to_its_end():
    class Endless(IterableDataset):
        read = 0

        def __iter__(self):
            while True:
                self.read += 1
                yield points(1)[0]

    assert find_plan(make_task(data=(stream := Endless())), "100GB") == Plan()
    assert stream.read < 5000


def test_a_stream_that_keeps_its_place_outside_python_is_warned_about(tmp_path):
    class Inbox(IterableDataset):
        def __iter__(self):
            for path in sorted(tmp_path.iterdir()):
                path.unlink()
                yield points(100)[int(path.name)]

    for number in range(100):
        (tmp_path / str(number)).touch()
    with pytest.warns(TruefitWarning, match="Start afresh"):
        find_plan(make_task(data=Inbox()))


@pytest.mark.parametrize("fail_at", [None, 1])
def test_planning_leaves_no_trace(fail_at):
    def loss(output, target):
        torch.rand(())
        if fail_at and len(target) >= fail_at:
            raise KeyError("in a probe")
        return F.cross_entropy(output, target)

    task = hungry_task(40, points(), blocks=12, norm=True)
    task.loss, budget = loss, room_for(300e6)
    task.model.eval()[0].linear.weight.grad = torch.ones(4, 4, dtype=torch.float64)
    before = traces_of(task.model)
    if fail_at:
        with pytest.raises(KeyError, match="in a probe"):
            find_plan(task, budget)
    else:
        find_plan(task, budget)
    assert traces_of(task.model) == before


def test_a_step_that_mixes_rows_keeps_a_tight_budget_by_split_calls():
    def step(model, batch):
        first, second = model(batch[0]).chunk(2)
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))

    task = make_task(hungry(), points(200), step=step, batch_size=100)  # a plain update holds 320 MB
    _, losses = plain_loop(task)
    run = fit(task, memory=(budget := room_for(150e6)))
    assert run.way.startswith("split calls")
    assert run.losses == pytest.approx(losses, rel=1e-9)
    assert run.peak_memory <= budget


def test_a_step_that_starts_to_mix_rows_is_planned_for_again():
    class Switch(Callback):
        def on_update(self, run):
            mixing.append(True)

    def step(model, batch):
        output = model(batch[0])
        return F.cross_entropy(output - output.mean(0) if mixing else output, batch[1])

    mixing, task = [], make_task(hungry(), points(100), step=step, batch_size=100)
    model, _ = plain_loop(task)
    mixing.append(True)
    _, (expected,) = plain_loop(make_task(model, points(100), step=step, batch_size=100))
    mixing.clear()
    with pytest.warns(TruefitWarning, match="take split calls"):
        run = fit(task, memory=(budget := room_for(150e6)), max_epochs=2, callbacks=[Switch()])
    assert run.losses[1] == pytest.approx(expected, rel=1e-9)
    assert run.peak_memory <= budget
