import math
import os

import pytest

from tests.checkpoint.toys import contents_of, mlp, saved_run, steps_in
from truefit.checkpoint.store import Store
from truefit.core.errors import ConfigError


def test_the_last_three_are_kept_by_number_whatever_their_times(tmp_path):
    store, contents = Store(tmp_path), contents_of(mlp())
    for step in (2, 4, 6, 8, 10):
        assert store.save(step, contents) == tmp_path / f"checkpoints/step-{step}"
        for path in tmp_path.rglob("*"):
            os.utime(path, (0, 0))
    assert steps_in(tmp_path) == [6, 8, 10]
    assert store.latest().step == 10
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoints"]


@pytest.mark.parametrize(("keep_best", "kept"), [(0, [7]), (1, [4, 7]), (3, [2, 4, 5, 7])])
def test_the_best_are_kept_across_restarts(tmp_path, keep_best, kept):
    for step, score in enumerate([math.nan, 0.2, None, -0.1, -0.1, math.inf, 0.3], start=1):
        Store(tmp_path, keep_last=1, keep_best=keep_best).save(step, contents_of(mlp()), score=score)
    assert steps_in(tmp_path) == kept


def test_saving_a_step_again_replaces_it(tmp_path):
    store, contents, _ = saved_run(tmp_path, [1])
    contents.state["epoch"] = 2
    store.save(1, contents)
    assert store.latest().entry("epoch") == 2
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoints"]


def test_a_new_folder_has_no_latest_and_other_files_are_ignored(tmp_path):
    store = Store(tmp_path / "runs/a")
    assert store.latest() is None
    with store.locked():
        (tmp_path / "runs/a/checkpoints/notes.txt").touch()
        assert store.latest() is None


@pytest.mark.parametrize("options", [{"keep_last": 0}, {"keep_best": -1}, {"keep_frozen": "no"}])
def test_bad_settings_are_named(tmp_path, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Store(tmp_path, **options)
