"""A second start takes the first one's plan, unless that no longer holds."""

import json

import pytest
import torch
import torch.nn.functional as F

from tests.support import fit, make_task, mlp, plain_loop, points
from truefit import BudgetError, Engine, Plan, find_plan
from truefit.memory import gauge
from truefit.planner.plan_cache import cache_folder
from truefit.planner.planner import Planner
from truefit.planner.search import explain_plan

BUDGET = "100GB"


@pytest.fixture
def searches(monkeypatch):
    made = []

    def choose(self, *args, real=Planner.choose, **options):
        made.append(None)
        return real(self, *args, **options)

    monkeypatch.setattr(Planner, "choose", choose)
    return made


def task_of(model=None, **options):
    return make_task(model, points(64), **{"batch_size": 32} | options)


def plant(folder, plan, **changes):
    """As if the search had found it."""
    (file,) = folder.iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"plan": plan.to_json()} | changes))


def test_a_second_start_has_the_same_plan_and_bits_with_no_search(searches, plan_cache):
    fit(task_of(), memory=BUDGET)
    plant(plan_cache, plan := Plan(micro_batch=5, recompute=True))
    run = fit(task_of(), memory=BUDGET)
    assert (len(searches), run.plan, run.losses) == (1, plan, fit(task_of(), plan).losses)
    assert run.losses == pytest.approx(plain_loop(task_of())[1], rel=1e-12)
    assert run.expected_memory


def test_an_engine_and_find_plan_use_it_and_explain_plan_does_not(searches):
    for _ in range(2):
        Engine(mlp(), loss=F.cross_entropy, memory=BUDGET).backward(torch.utils.data.default_collate(points(32)))
        find_plan(task_of(), BUDGET)
    assert len(searches) == 2
    assert explain_plan(task_of(), BUDGET).considered


@pytest.mark.parametrize(
    "change",
    [
        {"model": mlp(outputs=4)},
        {"model": mlp(dropout=0.1)},
        {"batch_size": 16},
        {"optimizer": torch.optim.Adam},
        {"loss": lambda output, target: F.cross_entropy(2 * output, target)},
        {"memory": "99GB"},
        {"threads": 77},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_job_is_searched_for(change, searches, monkeypatch):
    change, loss = dict(change), lambda output, target: F.cross_entropy(1 * output, target)
    find_plan(task_of(loss=loss), BUDGET)
    if threads := change.pop("threads", None):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    memory = change.pop("memory", BUDGET)
    find_plan(task_of(**{"loss": loss} | change), memory)
    assert len(searches) == 2


@pytest.mark.parametrize(
    ("plan", "changes"),
    [
        (Plan(micro_batch=4), {}),  # which BatchNorm rules out
        (Plan(micro_batch=4, exact=False), {}),
        (Plan(precision="bf16"), {}),
        (Plan(replicas=2), {}),
        (Plan(recompute=True), {"need": 10**11}),  # of a process that held far more
        (Plan(recompute=True), {"need": "much"}),
    ],
)
def test_a_plan_that_does_not_hold_is_passed_over(plan, changes, plan_cache):
    find_plan(task_of(mlp(norm=True)), BUDGET)
    plant(plan_cache, plan, **changes)
    run = fit(task_of(mlp(norm=True)), memory=BUDGET)
    assert (run.plan, run.losses) == (Plan(), plain_loop(task_of(mlp(norm=True)))[1])


def test_a_plan_that_no_longer_fits_is_not_taken(monkeypatch):
    find_plan(task_of(), BUDGET)
    monkeypatch.setattr(gauge, "used", lambda device: 99_500_000_000)
    with pytest.raises(BudgetError, match="No plan fits"):
        find_plan(task_of(), BUDGET)


@pytest.mark.parametrize("content", [b"", b"[1]", b'{"plan": "{', b"\xff\x00"])
def test_a_corrupt_entry_is_written_anew(content, plan_cache, searches):
    find_plan(task_of(), BUDGET)
    next(plan_cache.iterdir()).write_bytes(content)
    assert find_plan(task_of(), BUDGET) == find_plan(task_of(), BUDGET) == Plan()
    assert len(searches) == 2


@pytest.mark.parametrize("setting", ["off", "0", "file/plans"])
def test_a_cache_that_is_off_or_cannot_be_written(setting, searches, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRUEFIT_PLAN_CACHE", setting)
    assert find_plan(task_of(), BUDGET) == find_plan(task_of(), BUDGET)
    assert (len(searches), [path.name for path in tmp_path.iterdir()]) == (2, ["file"])


def test_it_is_in_the_users_cache_folder(monkeypatch):
    import platformdirs

    monkeypatch.delenv("TRUEFIT_PLAN_CACHE")
    assert cache_folder().parent == platformdirs.user_cache_path("truefit")
