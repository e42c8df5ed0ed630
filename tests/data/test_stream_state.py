"""Wherever in Python a stream keeps its place, reading ahead takes no rows from it."""

import array
import enum
import functools
import logging
import random
import sys
import types
from dataclasses import dataclass, make_dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from tests.support import make_task
from truefit.data.source import Source

PLACE = 0


class Numbers(IterableDataset):
    def __init__(self, advance):
        self.advance = advance

    def __iter__(self):
        return (self.advance() for _ in range(12))


def item_of(get, key=0):
    def advance():
        get()[key] += 1
        return int(get()[key])

    return advance


def attribute_of(holder):
    def advance():
        holder.place += 1
        return holder.place

    holder.place = 0
    return advance


def far_down(value):
    nested = [{"a": ([{"b": [[[[value]]]]}],)}]
    return lambda: nested[0]["a"][0][0]["b"][0][0][0][0]


def in_a_closure():
    def advance():
        nonlocal place
        place += 1
        return place

    place = 0
    return advance


def in_a_helpers_global():
    def helper():
        global PLACE
        PLACE += 1
        return PLACE

    globals()["PLACE"] = 0
    return lambda: sum(helper() for _ in range(1))


def in_a_module_imported_late():
    def advance():
        import truefit_test_settings

        truefit_test_settings.place += 1
        return truefit_test_settings.place

    sys.modules["truefit_test_settings"].place = 0
    return advance


def in_a_slot():
    @dataclass(slots=True)
    class Cursor:
        place: int = 0

    return attribute_of(Cursor())


def in_one_entry_of_a_long_list():
    entries = [[0] for _ in range(1000)]
    return item_of(lambda: entries[700])


def in_a_cached_value():
    (cached := functools.cache(lambda: [0]))()
    return item_of(cached)


def in_an_enum():
    level = enum.Enum("Level", {"ONE": [0]}).ONE
    return item_of(lambda: level.value)


def in_a_generator_far_down():
    generator = far_down(random.Random(0))
    return lambda: generator().randrange(1000)


PLACES = {
    **{build.__name__: build for build in (in_a_closure, in_a_helpers_global, in_a_module_imported_late, in_a_slot)},
    **{b.__name__: b for b in (in_one_entry_of_a_long_list, in_a_cached_value, in_an_enum, in_a_generator_far_down)},
    "in a class": lambda: attribute_of(type("Cursor", (), {})),
    "in a class that a library made": lambda: attribute_of(make_dataclass("Cursor", [])),
    "in a module": lambda: attribute_of(types.ModuleType("settings")),
    "in a list far down": lambda: item_of(far_down([0])),
    "in a long list": lambda: item_of(far_down([0] * 50_000), 40_000),
    "in a tensor": lambda: item_of(far_down(torch.zeros(3))),
    "in an array": lambda: item_of(far_down(np.zeros(500_000)), 400_000),
    "in a buffer": lambda: item_of(far_down(array.array("i", [0]))),
}


@pytest.mark.parametrize("name", PLACES)
def test_counting_takes_no_rows(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "truefit_test_settings", types.ModuleType("truefit_test_settings"))
    expected = list(Numbers(PLACES[name]()))
    source = Source(make_task(data=Numbers(PLACES[name]()), batch_size=4))
    assert source.count(0) == 3
    assert [row for batch in source.batches(0) for row in batch.data.tolist()] == expected


def test_a_stream_that_only_reads_what_it_reaches_is_read_again():
    class Reading(IterableDataset):
        def __init__(self):
            self.log, self.generator, self.seen = logging.getLogger("reading"), np.random.default_rng(0), {1, 9, 17}
            self.rows, self.scale = [(torch.ones(4), np.ones(2)) for _ in range(5000)], torch.nn.Linear(4, 4)

        def __iter__(self):
            for x, _ in self.rows:
                self.log.debug("a row")
                self.seen.add(self.generator.integers(100))
                yield self.scale(x).detach()

    assert Source(make_task(data=Reading())).stream.repeats()
