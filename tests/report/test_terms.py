"""A step's named terms, on the progress line, in metrics.jsonl, in TensorBoard and in the report."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import default_collate

from tests.report.runs import page_of
from tests.support import fit, make_task, mlp, points
from truefit import Plan, TensorBoard

MARKUP = '<script>"[/x]</script>'


def step(model, batch):
    output = model(batch[0])
    size = output.square().mean()
    named = {"size": size, "lr": size + 1, "step": size + 2, MARKUP: size + 3, "endless": size * math.inf}
    named["grad_norm"] = size + 4
    return {"loss": F.cross_entropy(output, batch[1])} | named


def task_with_terms(**options):
    return make_task(mlp(), points(32), step=step, batch_size=32, clip_norm=0.01, **options)


def first_update():
    terms = step(model := mlp(), default_collate(points(32)))
    terms["loss"].backward()
    return terms["size"].item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01).item()


def rows_in(run_dir):
    return [json.loads(line, parse_constant=pytest.fail) for line in (run_dir / "metrics.jsonl").open()]


@pytest.mark.parametrize("plan", [Plan(), Plan(micro_batch=12)], ids=str)
def test_terms_reach_every_log(plan, tmp_path, capsys):
    for steps in (2, 3):
        fit(task_with_terms(), plan, max_steps=steps, run_dir=tmp_path, callbacks=[TensorBoard()], progress=True)
    size, norm = first_update()

    line = next(line for line in capsys.readouterr().err.splitlines() if line.startswith("step 1/"))
    assert all(part in line for part in (f"size {size:.4g}", MARKUP, f"grad norm {norm:.3g}", "s/update"))

    first, *_ = rows = rows_in(tmp_path)
    assert [(row["step"], row["lr"], row["seconds"] > 0) for row in rows] == [(n, 0.1, True) for n in (1, 2, 3)]
    assert first["grad_norm"] == pytest.approx(norm)
    terms = {"size": size, "lr": size + 1, "step": size + 2, MARKUP: size + 3, "endless": None}
    assert first["terms"] == pytest.approx(terms | {"terms/grad_norm": size + 4})

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    found = [board.Scalars(f"train/{name}")[0].value for name in ("size", "lr", "terms/lr", "grad_norm")]
    assert found == pytest.approx([size, 0.1, size + 1, norm])
    assert len(board.Scalars("train/seconds")) == 3

    page = page_of(tmp_path)
    titles = ("Training size", "Training lr", "Training &lt;script&gt;", "Gradient norm", "Speed")
    assert all(f"<h2>{title}" in page for title in titles)
    assert page.count("<script>") == 1


def test_damaged_terms_are_left_out_of_the_report(tmp_path):
    run_dir = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "run")
    with (run_dir / "metrics.jsonl").open("a") as file:
        for number, terms in enumerate([[1], "text", {"a": "text", "b": 2.0, "c": None}], 1000):
            print(json.dumps({"step": number, "terms": terms, "grad_norm": "text"}), file=file)
    page = page_of(run_dir)
    assert ("<h2>Training b" in page, "<h2>Training a" in page, "Gradient norm" in page) == (True, False, False)


def test_the_first_sets_loss_is_shown_once_under_its_name(tmp_path):
    sets = {"<a>": points(32, seed=2), "b": points(32, seed=3)}
    fit(make_task(data=points(32), val_data=sets, batch_size=32), max_steps=2, run_dir=tmp_path)
    assert list(rows_in(tmp_path)[0]["validation"]) == ["loss", "<a>/loss", "b/loss"]
    page = page_of(tmp_path)
    assert all(part in page for part in ("validation &lt;a&gt;/loss", "<h2>Validation b/loss", "<td>&lt;a&gt;/loss"))
    assert "<td>loss" not in page and "<a>" not in page
