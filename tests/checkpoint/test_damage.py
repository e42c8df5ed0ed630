import errno
import json
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import xxhash
from torch import nn

from tests.checkpoint.toys import assert_same, contents_of, files_in, flip_bit, frozen_base, mlp, saved_run, steps_in
from truefit.checkpoint.store import Store
from truefit.core.errors import CheckpointError, TruefitWarning

FILES = ["contents.json", "manifest.json", "optimizer.safetensors", "state.safetensors", "weights.safetensors"]


def link_to_a_copy(path):
    path.symlink_to(path.rename(path.parents[2] / "copy"))


DAMAGES = {
    "first bit": lambda path: flip_bit(path, 0),
    "middle bit": lambda path: flip_bit(path, path.stat().st_size // 2),
    "last bit": flip_bit,
    "cut": lambda path: os.truncate(path, path.stat().st_size - 1),
    "empty": lambda path: os.truncate(path, 0),
    "missing": Path.unlink,
    "link": link_to_a_copy,
}


def reseal(folder, **changes):
    """Writes a manifest by the rule in docs/formats.md."""
    fields = json.loads((folder / "manifest.json").read_text()) | changes
    del fields["checksum"]
    rest = json.dumps(fields)[1:]
    text = f'{{ "checksum": "{xxhash.xxh3_128_hexdigest(rest.encode())}",\n{rest}'
    (folder / "manifest.json").write_bytes(text.encode())


@pytest.mark.parametrize("damage", [*list(DAMAGES)[:-1], pytest.param("link", marks=pytest.mark.posix)])
def test_damage_to_any_file_sends_the_run_to_the_checkpoint_before(tmp_path, damage):
    _, _, weights = saved_run(tmp_path / "whole", [4, 8])
    assert sorted(os.listdir(tmp_path / "whole/checkpoints/step-8")) == FILES  # noqa: PTH208
    for name in FILES:
        run_dir, model = shutil.copytree(tmp_path / "whole", tmp_path / name), mlp(1)
        DAMAGES[damage](run_dir / "checkpoints/step-8" / name)
        with pytest.warns(TruefitWarning, match=f"step-8 is damaged.*{name}"):
            Store(run_dir).latest().restore(contents_of(model))
        assert_same(model.state_dict(), weights[4])


def test_every_single_bit_of_the_manifest_is_guarded(tmp_path):
    store, _, _ = saved_run(tmp_path, [1], {1: 0.5})
    manifest = tmp_path / "checkpoints/step-1/manifest.json"
    for position in range(manifest.stat().st_size):
        for bit in range(8):
            flip_bit(manifest, position, bit)
            with pytest.raises(CheckpointError, match="is damaged"):
                store.latest()
            flip_bit(manifest, position, bit)
    assert store.latest().step == 1


def test_if_all_are_damaged_nothing_is_deleted(tmp_path):
    store, _, _ = saved_run(tmp_path, [1, 2], model=frozen_base())
    for step in (1, 2):
        flip_bit(tmp_path / f"checkpoints/step-{step}/manifest.json")
    before = files_in(tmp_path)
    with store.locked(), pytest.raises(CheckpointError, match=r"(?s)step-2.*step-1.*Nothing was deleted"):
        store.latest()
    assert before.items() <= files_in(tmp_path).items()


def test_damage_after_the_checkpoint_was_found_changes_nothing(tmp_path):
    checkpoint, model = saved_run(tmp_path, [1])[0].latest(), mlp(1)
    flip_bit(checkpoint.path / "optimizer.safetensors")
    with pytest.raises(CheckpointError, match="optimizer.safetensors"):
        checkpoint.restore(contents_of(model))
    assert_same(model.state_dict(), mlp(1).state_dict())


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    store, contents, _ = saved_run(tmp_path, [1, 2])
    reseal(tmp_path / "checkpoints/step-2", format=2, files="of another form")
    before = files_in(tmp_path)
    for call in (store.latest, lambda: store.save(2, contents)):
        with pytest.raises(CheckpointError, match="format 2.*Upgrade truefit"):
            call()
    assert files_in(tmp_path) == before


def test_a_manifest_cannot_name_other_paths(tmp_path):
    store, _, _ = saved_run(tmp_path, [1])
    reseal(tmp_path / "checkpoints/step-1")
    assert store.latest().step == 1
    reseal(tmp_path / "checkpoints/step-1", frozen={"model": {"size": 0, "checksum": "../../other"}})
    with pytest.raises(CheckpointError, match="not a manifest"):
        store.latest()


def test_a_damaged_checkpoint_at_the_saved_step_is_moved_aside(tmp_path):
    store, contents, _ = saved_run(tmp_path, [1])
    for name in ("step-1", "step-1.2"):
        flip_bit(tmp_path / "checkpoints/step-1/weights.safetensors")
        damaged = files_in(tmp_path / "checkpoints/step-1")
        store.save(1, contents)
        assert files_in(tmp_path / "damaged" / name) == damaged
    assert store.latest().step == 1


@pytest.mark.parametrize("width", [4, 60_000], ids=["small files", "large files"])
def test_damaged_checkpoints_stay_and_count_as_neither_last_nor_best(tmp_path, width):
    store, contents, _ = saved_run(tmp_path, [1, 2, 3], {1: 0.2, 2: 0.1}, mlp(width=width), keep_last=2)
    for step in (2, 3):
        flip_bit(tmp_path / f"checkpoints/step-{step}/weights.safetensors")
    for step, score in {4: 0.3, 5: None, 6: None, 7: None}.items():
        store.save(step, contents, score=score)
    assert steps_in(tmp_path) == [2, 3, 4, 6, 7]


@contextmanager
def file_size_limit(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.posix
@pytest.mark.parametrize("step", [2, 3], ids=["same step", "next step"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_full_disk_leaves_everything_as_it_was(tmp_path, step, frozen):
    store, contents, _ = saved_run(tmp_path, [1, 2], keep_last=2)
    before = files_in(tmp_path)
    contents.modules["model"].large = nn.Parameter(torch.ones(500_000), requires_grad=not frozen)
    with pytest.raises(CheckpointError, match="disk is full") as caught, file_size_limit(1_000_000):
        store.save(step, contents)
    assert caught.value.__cause__.errno == errno.EFBIG
    assert files_in(tmp_path) == before


@contextmanager
def as_ordinary_user():
    """Permissions do not bind root."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.posix
@pytest.mark.parametrize("closed", [".", "checkpoints"])
def test_a_read_only_folder_is_found_when_it_is_locked(closed):
    with tempfile.TemporaryDirectory() as name:  # only its owner can enter tmp_path
        run_dir = Path(name)
        store, contents, _ = saved_run(run_dir, [1])
        run_dir.chmod(0o777)
        (run_dir / closed).chmod(0o555)
        with as_ordinary_user():
            with pytest.raises(CheckpointError, match="read-only"), store.locked():
                pass
            with pytest.raises(CheckpointError, match="read-only"):
                store.save(2, contents)
        assert steps_in(run_dir) == [1] and store.latest().step == 1
