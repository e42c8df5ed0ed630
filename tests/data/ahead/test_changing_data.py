"""A change to the data is in the very next batch, or else the data is not loaded ahead."""

import enum
import functools
import importlib.util
import itertools
import mmap
import os
import random
import sys
import types
from dataclasses import dataclass, make_dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Sampler, Subset

from tests.data.ahead.toys import Made, assert_same, read, read_plainly
from tests.support import mlp, points
from truefit.core.errors import TruefitWarning
from truefit.data import Mixup

SHIFT = 0


def in_an_attribute():
    data = Made(float)
    return data, lambda: setattr(data, "make", lambda index: -float(index))


def in_a_closure():
    def change():
        nonlocal shift
        shift += 1

    shift = 0
    return Made(lambda index: index + shift), change


def in_a_helpers_global():
    def helper(index):
        return sum(index + SHIFT for _ in range(1))

    globals()["SHIFT"] = 0
    return Made(lambda index: helper(index)), lambda: globals().update(SHIFT=5)


def in_a_class():
    class Base(Made):
        shift = 0

    class Shifted(Base):
        def __getitem__(self, index):
            return index + self.shift

    return Shifted(None), lambda: setattr(Base, "shift", 5)


def in_a_module():
    settings = types.ModuleType("settings")
    settings.shift = 0
    return Made(lambda index: index + settings.shift), lambda: setattr(settings, "shift", 5)


def in_a_module_imported_late():
    def sample(index):
        import truefit_test_settings

        return index + getattr(truefit_test_settings, "shift", 0)

    sys.modules["truefit_test_settings"].shift = 0
    return Made(sample), lambda: setattr(sys.modules["truefit_test_settings"], "shift", 5)


def in_one_entry_of_a_long_list():
    entries = [{"shift": 0} for _ in range(300)]
    return Made(lambda index: index + entries[1]["shift"]), lambda: entries[1].update(shift=5)


def in_an_array_of_objects():
    entries = np.array([{"shift": 0} for _ in range(300)])
    return Subset(Made(lambda index: entries[index]["shift"], 300), range(48)), lambda: entries[25].update(shift=5)


def behind_a_cache():
    shifts = {"now": 0}
    cached = functools.cache(lambda: shifts["now"])
    cached()
    return Made(lambda index: index + cached()), lambda: (shifts.update(now=5), cached.cache_clear(), cached())


def in_a_slot_far_down():
    @dataclass(slots=True)
    class Settings:
        shift: int

    def shifted(index, nested):
        return index + nested[0]["a"][0][0]["b"][0].shift

    nested = [{"a": ([{"b": [settings := Settings(0)]}],)}]
    return Made(functools.partial(shifted, nested=nested)), lambda: setattr(settings, "shift", 5)


def in_the_environment():
    os.environ.pop("TRUEFIT_TEST_SHIFT", None)
    data = Made(lambda index: index + int(os.environ.get("TRUEFIT_TEST_SHIFT", 0)))
    return data, lambda: os.environ.update(TRUEFIT_TEST_SHIFT="5")


def in_a_tensors_data():
    values = torch.zeros(48)
    return Made(lambda index: values[index]), lambda: values.data.add_(1)


def in_a_row_that_another_sample_reads():
    values = np.zeros((600, 1000))
    return Subset(Made(lambda index: values[index + 1, 1], 600), range(100, 148)), lambda: values.put(125_001, 7)


def in_a_subsets_indices():
    inner = Subset(Made(float, 40_000), list(range(30_000)))
    return Subset(inner, range(48)), inner.indices.reverse


def in_one_row_with_slots():
    @dataclass(slots=True)
    class Row:
        label: int

    rows = [Row(0) for _ in range(300)]
    return Subset(Made(lambda index: rows[index].label, 300), range(48)), lambda: setattr(rows[25], "label", 7)


def behind_one_rows_function():
    shift = [0]
    rows = [(lambda index: index + shift[0]) if row == 25 else int for row in range(300)]
    return Subset(Made(lambda index: rows[index](index), 300), range(48)), lambda: shift.insert(0, 5)


def in_a_constructor():
    class Sample:
        def __init__(self, index):
            self.value = index + shift[0]

    shift = [0]
    return Made(lambda index: Sample(index).value), lambda: shift.insert(0, 5)


def in_a_class_that_a_library_made():
    settings = make_dataclass("Settings", [], namespace={"shift": 0})
    return Made(lambda index: index + settings.shift), lambda: setattr(settings, "shift", 5)


def under_a_computed_name():
    settings, name = types.ModuleType("settings"), "shift"
    return Made(lambda index: index + getattr(settings, name, 0)), lambda: setattr(settings, name, 5)


def in_a_cached_value():
    settings = functools.cache(lambda: {"shift": 0})
    held = settings()
    return Made(lambda index: index + settings()["shift"]), lambda: held.update(shift=5)


def in_an_enum():
    level = enum.Enum("Level", {"ONE": [0]}).ONE
    return Made(lambda index: index + level.value[0]), lambda: level.value.insert(0, 5)


def in_a_mask():
    values = np.ma.array(np.ones(48), mask=np.zeros(48, bool))
    return Made(lambda index: values.filled(0)[index]), lambda: values.mask.put(25, True)


@pytest.mark.parametrize(
    "build",
    [
        in_an_attribute,
        in_a_closure,
        in_a_helpers_global,
        in_a_class,
        in_a_module,
        in_a_module_imported_late,
        in_one_entry_of_a_long_list,
        in_an_array_of_objects,
        behind_a_cache,
        in_a_slot_far_down,
        in_the_environment,
        in_a_tensors_data,
        in_a_row_that_another_sample_reads,
        in_a_subsets_indices,
        in_one_row_with_slots,
        behind_one_rows_function,
        in_a_constructor,
        in_a_class_that_a_library_made,
        under_a_computed_name,
        in_a_cached_value,
        in_an_enum,
        in_a_mask,
    ],
)
def test_a_change_is_in_the_very_next_batch_and_loading_ahead_goes_on(build, taken, monkeypatch):
    monkeypatch.setenv("TRUEFIT_TEST_SHIFT", "0")
    monkeypatch.setitem(sys.modules, "truefit_test_settings", types.ModuleType("truefit_test_settings"))
    assert_same(read(*build()), read_plainly(*build()))
    assert len(taken) >= 10


@pytest.mark.parametrize("name", ["datasets", "albumentations", "wave", "logging_tools"])
def test_a_package_of_the_users_is_followed_whatever_its_name(name, tmp_path, monkeypatch, taken):
    def build():
        spec.loader.exec_module(module)
        return Made(module.Shifted()), lambda: setattr(module, "SHIFT", 5)

    file = tmp_path / f"{name}.py"
    file.write_text("SHIFT = 0\nclass Shifted:\n    def __call__(self, index): return index + SHIFT")
    spec = importlib.util.spec_from_file_location(name, file)
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
    assert_same(read(*build()), read_plainly(*build()))
    assert len(taken) >= 10


def test_a_large_file_that_is_mapped_for_reading_is_loaded_ahead(tmp_path, taken):
    np.save(tmp_path / "tokens.npy", np.arange(1_100_000))
    tokens = np.load(tmp_path / "tokens.npy", mmap_mode="r")
    assert torch.cat(read(Made(lambda index: tokens[index]))).tolist() == list(range(48))
    assert len(taken) == 11


def in_a_large_array():
    tokens = np.zeros(1_100_000)
    view = np.broadcast_to(tokens, tokens.shape)  # read-only
    return Made(lambda index: view[index]), lambda: tokens.put(25, 7)


def in_a_very_long_list():
    tokens = [0] * 110_000
    return Made(lambda index: tokens[index]), lambda: tokens.__setitem__(25, 7)


def in_one_of_many_rows():
    samples = [{"label": index} for index in range(3_000)]
    return Subset(samples, range(48)), lambda: samples[25].update(label=7)


def behind_eval():
    globals()["SHIFT"] = 0
    return Made(lambda index: index + eval("SHIFT")), lambda: globals().update(SHIFT=5)


def inside_an_extension():
    memory = mmap.mmap(-1, 48, flags=mmap.MAP_PRIVATE)
    return Made(lambda index: memory[index]), lambda: memory.__setitem__(25, 7)


@pytest.mark.parametrize(
    "build", [in_a_large_array, in_a_very_long_list, in_one_of_many_rows, behind_eval, inside_an_extension]
)
def test_data_whose_state_cannot_be_followed_is_loaded_in_process(build, taken):
    assert_same(read(*build()), read_plainly(*build()))
    assert not taken


def test_a_data_set_that_keeps_its_augmented_samples_keeps_them(taken):
    found = read(Made(functools.cache(lambda index: torch.rand(()))), epochs=2)
    assert_same(found[12:], found[:12])
    assert len(taken) == 11  # once the cache is full


def test_a_change_to_truefits_own_collate_is_seen():
    mixup, rows = Mixup(0.5), points(48)
    found = read(rows, lambda: setattr(mixup, "alpha", 0), collate=mixup)
    assert_same([list(batch) for batch in found[6:]], read_plainly(rows)[6:])


def test_a_sampler_that_watches_the_training_is_not_drawn_early():
    class Following(Sampler):
        def __iter__(self):
            return (index + state["shift"] for index in range(40))

    state = {"shift": 0}
    found = read(DataLoader(Made(int), 4, sampler=Following()), lambda: state.update(shift=8), shuffle=None)
    assert torch.cat(found).tolist() == [*range(24), *range(32, 48)]


def counting():
    def sample(index):
        seen.append(index)
        return len(seen)

    seen = []
    return Made(sample)


def drawing(make, draw, start=0):
    def build():
        generator = make(0)
        return Made(lambda index: float(draw(generator)) if index >= start else 0.0)

    return build


def with_a_hidden_counter():
    @functools.cache
    def counter():
        return itertools.count()

    return Made(lambda index: next(counter()))


SELF_CHANGING = {
    "a list": counting,
    "an iterator": drawing(itertools.count, next, 26),
    "Python's generator": drawing(random.Random, lambda generator: generator.random()),
    "NumPy's generator, late": drawing(np.random.default_rng, lambda generator: generator.random(), 26),
    "torch's generator, late": drawing(
        lambda seed: torch.Generator().manual_seed(seed), lambda generator: torch.rand((), generator=generator), 26
    ),
    "a hidden counter": with_a_hidden_counter,
}


@pytest.mark.parametrize("name", SELF_CHANGING)
def test_data_that_changes_as_it_is_read_is_loaded_in_process(name, taken):
    assert_same(read(SELF_CHANGING[name](), epochs=2), read_plainly(SELF_CHANGING[name](), epochs=2))
    assert len(taken) == (5 if "late" in name else 0)


def test_an_open_file_is_not_shared_with_the_fork(tmp_path, taken):
    def sample(index):
        return os.read(number, 1)[0] if index >= 26 else 0

    (tmp_path / "bytes").write_bytes(bytes(range(48)))
    number = os.open(tmp_path / "bytes", os.O_RDONLY)
    try:
        assert torch.cat(read(Made(sample))).tolist() == [0] * 26 + list(range(22))
    finally:
        os.close(number)
    assert len(taken) == 5


def test_a_file_that_changes_is_seen_by_the_next_epoch_or_warned_about(tmp_path):
    file = tmp_path / "shift"
    data = Made(lambda index: index + int(file.read_text()))
    file.write_text("0")
    found = read(data, lambda: file.write_text("5"), at=(12,), epochs=2)
    assert torch.cat(found).tolist() == [*range(48), *range(5, 53)]

    # The fork is told the old value for good, so that the test does not depend on how far ahead it is.
    parent = os.getpid()
    data = Made(lambda index: index + (int(file.read_text()) if os.getpid() == parent else 5))
    with pytest.warns(TruefitWarning, match="up to 3 of the batches before batch 9"):
        found = read(data, lambda: file.write_text("0"))
    assert torch.cat(found[8:]).tolist() == list(range(32, 48))


def test_data_that_reaches_the_model_is_loaded_in_process(taken):
    model = mlp()
    read(Made(lambda index: model(torch.ones(4).double()).detach()))
    assert not taken
