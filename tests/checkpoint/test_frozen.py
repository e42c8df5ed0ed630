import pytest
from safetensors.torch import load_file

from tests.checkpoint.toys import assert_same, contents_of, flip_bit, frozen_base, saved_run
from truefit.checkpoint.store import Store
from truefit.core.errors import CheckpointError, TruefitWarning


def frozen_files(run_dir):
    return list(run_dir.glob("frozen/*"))


def restored(run_dir, model):
    Store(run_dir).latest().restore(contents_of(model))
    return model.state_dict()


def test_frozen_weights_are_written_once_and_loaded_if_they_differ(tmp_path):
    _, contents, weights = saved_run(tmp_path, [1], model=frozen_base())
    [file] = frozen_files(tmp_path)
    written = file.stat()
    path = Store(tmp_path).save(2, contents)
    assert frozen_files(tmp_path) == [file]
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)
    assert load_file(file).keys() == {"model.0.weight", "model.0.bias"}
    assert "model.0.weight" not in load_file(path / "weights.safetensors")
    assert_same(restored(tmp_path, frozen_base(1)), weights[1])


def test_changes_are_noticed_and_unused_files_dropped(tmp_path):
    store, contents, _ = saved_run(tmp_path, [1], model=(model := frozen_base()), keep_last=2)
    [first] = frozen_files(tmp_path)
    model[0].bias.data[0] += 1
    store.save(2, contents)
    assert_same(restored(tmp_path, frozen_base()), model.state_dict())
    model[0].weight.requires_grad_(True)
    store.save(3, contents)
    assert len(frozen_files(tmp_path)) == 2 and not first.exists()


@pytest.mark.parametrize("damage", [flip_bit, lambda path: path.unlink()], ids=["flipped", "missing"])
def test_a_damaged_file_matters_only_to_a_model_that_needs_it(tmp_path, damage):
    store, contents, weights = saved_run(tmp_path, [1], model=frozen_base())
    [file] = frozen_files(tmp_path)
    damage(file)
    other = frozen_base(1)
    with pytest.raises(CheckpointError, match=file.name):
        restored(tmp_path, other)
    assert_same(other.state_dict(), frozen_base(1).state_dict())
    with pytest.warns(TruefitWarning, match=file.name):
        assert_same(restored(tmp_path, frozen_base()), weights[1])
    store.save(2, contents)
    assert_same(restored(tmp_path, other), weights[1])


def test_damage_to_frozen_weights_that_changed_in_training_falls_back(tmp_path):
    store, contents, weights = saved_run(tmp_path, [1], model=(model := frozen_base()))
    [first] = frozen_files(tmp_path)
    model[0].bias.data += 1
    store.save(2, contents)
    [second] = set(frozen_files(tmp_path)) - {first}
    flip_bit(second)
    with pytest.warns(TruefitWarning, match="step-2 is damaged"):
        assert_same(restored(tmp_path, frozen_base()), weights[1])


def test_a_fingerprint_alone_needs_the_same_base(tmp_path):
    store, contents, weights = saved_run(tmp_path, [1], model=(model := frozen_base()), keep_frozen=False)
    assert not frozen_files(tmp_path)
    assert_same(restored(tmp_path, frozen_base()), weights[1])
    with pytest.raises(CheckpointError, match="another base"):
        store.latest().require(contents_of(frozen_base(1)))
    model[0].bias.data += 1
    with pytest.warns(TruefitWarning, match="frozen weights have changed"):
        store.save(2, contents)
