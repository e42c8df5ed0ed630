"""The command, on folders as they come: old, damaged, huge, or no run at all."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.report.runs import page_of
from truefit import ConfigError
from truefit.training.run_report.history import read_history

TESTS = Path(__file__).parents[1]


@pytest.fixture
def run_dir(tmp_path):
    return shutil.copytree(TESTS / "report/format-1", tmp_path / "run")


def write_rows(run_dir, rows):
    (run_dir / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def report(folder):
    command = [sys.executable, "-X", "importtime", "-m", "truefit", "report", folder]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_command_adds_one_file_and_needs_no_torch(run_dir):
    before = set(run_dir.iterdir())
    done = report(run_dir)
    assert (done.returncode, done.stdout) == (0, f"{run_dir / 'report.html'}\n")
    assert set(run_dir.iterdir()) - before == {run_dir / "report.html"}
    assert " torch\n" not in done.stderr


def test_what_is_no_run_is_refused(run_dir):
    done = report(run_dir.parent)
    assert (done.returncode, f"Did you mean {run_dir}?" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    for path in (run_dir / "missing", run_dir / "metrics.jsonl"):
        with pytest.raises(ConfigError, match="not a folder"):
            page_of(path)
    (run_dir / "report.html").mkdir()
    with pytest.raises(ConfigError, match="Cannot write"):
        page_of(run_dir)
    assert len(list(run_dir.iterdir())) == 3


def test_a_folder_without_a_journal(tmp_path):
    page = page_of(shutil.copytree(TESTS / "training/format-1", tmp_path / "run"))
    assert all(part in page for part in ("<h2>Loss</h2>", "<h2>Memory</h2>", "No start is on record", "step-2"))


def test_a_run_killed_while_it_plans(run_dir):
    journal = run_dir / "journal.jsonl"
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    (run_dir / "metrics.jsonl").unlink()
    assert all(part in page_of(run_dir) for part in ("Killed", "No update has been logged"))


def test_a_newer_journal_is_left_out_aloud(run_dir):
    with (run_dir / "journal.jsonl").open("a") as file:
        file.write('{"format": 2}\n')
    assert all(part in page_of(run_dir) for part in ("Upgrade truefit", "<h2>Loss</h2>"))


def test_damaged_lines_are_named_and_the_rest_is_used(run_dir):
    lines = (run_dir / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    lines[4:7] = [b"\x00\xff\n", b"[" * 100_000 + b"\n", b'{"step": "7"}\n']
    (run_dir / "metrics.jsonl").write_bytes(b"".join(lines))
    assert len(read_history(run_dir).figures["loss"]) == 63
    assert "line 5 and 2 more of metrics.jsonl" in page_of(run_dir)


@pytest.mark.parametrize("name", ["journal.jsonl", "metrics.jsonl"])
def test_no_wrong_value_breaks_the_page(run_dir, name):
    write_rows(run_dir, map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines()[2:6]))
    lines = list(map(json.loads, (run_dir / name).read_text().splitlines()))
    for number in (0, 1, 2, -1) if name == "journal.jsonl" else (0,):
        for key in lines[number]:
            for wrong in (None, "text", -1, 1e300, [{}], {"a": [1]}):
                changed = list(lines)
                changed[number] = lines[number] | {key: wrong}
                (run_dir / name).write_text("".join(json.dumps(line) + "\n" for line in changed))
                assert "<h2>Loss</h2>" in page_of(run_dir)


@pytest.mark.parametrize("losses", [[0.0], [2.5, 2.5], [-3.0, -1.0], [1e-320, 0.0], [1e30, 1e-30], [1.0, 1 + 1e-15]])
def test_any_range_of_values_is_drawn_inside_the_frame(tmp_path, losses):
    write_rows(tmp_path, [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)])
    places = re.search('<polyline class="first" points="([^"]*)"', page_of(tmp_path))[1].replace(",", " ").split()
    assert len(places) == 2 * len(losses)
    assert all(0 <= float(place) <= 100 for place in places)


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(tmp_path):
    write_rows(tmp_path, [{"step": step, "loss": 9 if step == 12_345 else 1} for step in range(1, 50_001)])
    page = page_of(tmp_path)
    assert len(page) < 100_000
    assert "Loss by step, between 1 and 9" in page


def test_a_peak_beyond_the_budget_is_said(run_dir):
    assert "of 460 MB" in page_of(run_dir)
    journal = run_dir / "journal.jsonl"
    journal.write_text(journal.read_text().replace('"budget": 460000000', '"budget": 400000000', 1))
    assert "over 400 MB" in page_of(run_dir)
