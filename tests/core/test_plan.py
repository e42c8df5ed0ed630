import dataclasses

import pytest

from tests.support import fit, make_task
from truefit import ConfigError, Plan, PlanError, Trainer
from truefit.core.arguments import parse_memory

FULL = Plan(
    micro_batch=3, recompute=2, layers_per_stage=[1, 2], precision="bf16", exact=False, heap="lean", heap_limit=10**9
)


@pytest.mark.parametrize("plan", [Plan(), Plan(recompute=True), Plan(recompute=1), FULL])
def test_json_round_trip(plan):
    again = Plan.from_json(plan.to_json())
    assert (again, hash(again), type(again.recompute)) == (plan, hash(plan), type(plan.recompute))


def test_a_plan_of_format_1_opens():
    text = (
        '{"format": 1, "micro_batch": 3, "recompute": 2, "layers_per_stage": [1, 2], "replicas": 1, "shard": false, '
        '"precision": "bf16", "compile": false, "exact": false, "heap": "lean", "heap_limit": 1000000000, '
        '"check_rows": null}'
    )
    assert Plan.from_json(text) == FULL


def test_a_plan_is_frozen_and_tells_one_block_from_all():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Plan().micro_batch = 2
    assert Plan(recompute=1) != Plan(recompute=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "one JSON object"),
        ('{"microbatch": 2}', "no field 'microbatch'"),
        ('{"micro_batch": 0}', "micro_batch"),
        ('{"micro_batch": 2.5}', "micro_batch"),
        ('{"micro_batch": 1, "micro_batch": 2}', "2 times"),
        ('{"recompute": "yes"}', "recompute"),
        ('{"precision": "fp8"}', "precision"),
        ('{"format": 2}', "Upgrade"),
    ],
)
def test_a_bad_plan_names_its_fault(text, cause):
    with pytest.raises(ConfigError, match=cause):
        Plan.from_json(text)


def test_a_setting_that_cannot_be_run_is_not_ignored():
    with pytest.raises(PlanError, match="adds up to 3"):
        fit(make_task(), Plan(layers_per_stage=(3,)))
    with pytest.raises(PlanError, match="needs 2 processes"):
        Trainer().tuner.lr_find(make_task(), plan=Plan(replicas=2))


@pytest.mark.parametrize(
    ("memory", "size"),
    [("2GB", 2 * 10**9), ("1.5 GiB", 3 * 2**29), ("800mb", 8 * 10**8), (3e9, 3 * 10**9), ("512", 512)],
)
def test_memory_sizes(memory, size):
    assert parse_memory(memory) == size


@pytest.mark.parametrize("memory", ["lots", "", "-1GB", "0GB", 0, True, float("nan"), "2 GB please"])
def test_a_budget_that_is_no_size(memory):
    with pytest.raises(ConfigError, match='such as "2GB"'):
        parse_memory(memory)
