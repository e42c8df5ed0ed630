"""Real processes, really killed."""

import json
import os
import random
import signal

import pytest

from tests.training import killed_job

pytestmark = [pytest.mark.slow, pytest.mark.posix]  # real kills

EPOCHS = 6


@pytest.fixture(scope="module")
def never_stopped():
    return killed_job.train(None, EPOCHS, workers=0)


def test_a_run_killed_at_random_moments_ends_on_the_same_bits(tmp_path, never_stopped):
    draw = random.Random(0)
    unfinished = [killed_job.kill_once(tmp_path, draw, in_a_save=n != 1, epochs=EPOCHS) for n in range(4)]
    assert any(unfinished)
    assert killed_job.train(tmp_path, EPOCHS, workers=1) == never_stopped
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(row["step"], row["loss"]) for row in rows] == list(enumerate(never_stopped["losses"], 1))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, -signal.SIGINT), (signal.SIGTERM, 143)])
def test_a_signal_to_the_whole_group_saves_and_exits(number, code, tmp_path, never_stopped):
    with killed_job.start(tmp_path, EPOCHS) as job:
        assert job.stdout.readline() == "1\n"
        os.killpg(job.pid, number)
        later, errors = job.stdout.read().split(), job.stderr.read()
    step = 1 + len(later)
    assert (job.returncode, f"Saved step {step}." in errors) == (code, True), errors
    assert (tmp_path / "checkpoints" / f"step-{step}").is_dir()
    assert killed_job.train(tmp_path, EPOCHS, workers=0) == never_stopped
