import enum
import math
import random
import re
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.toys import assert_same, contents_of, files_in, mlp, reloaded
from truefit.checkpoint.store import Store
from truefit.core.errors import CheckpointError

GRID = torch.arange(24.0).view(2, 3, 4)
DTYPES = "bool uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float64 complex64 complex128 float8_e4m3fn"
VALUES = {
    "scalars": [None, True, 0, -(2**63), 7**6000, "", "é\n\ud800", b"\x00\xff", bytearray(b"a"), 1 - 2j],
    "floats": [0.1, 1.0, -0.0, 5e-324, math.inf, -math.inf, math.nan, -math.nan],
    "many floats": [[0.1 * n for n in range(2000)] + [math.nan, -0.0], [0.5] * 2000 + [1]],
    "collections": [(), [], {}, (1, [2, (3,)]), {1, "a", (2,)}, frozenset({1}), range(9, 1, -2), deque([1.0], 3)],
    "mappings": [{1: "a", "1": "b", None: 0, (1, 2): 3, 0.5: 4}, OrderedDict(b=1, a=2), Counter([3, 3, 8])],
    "tags as keys": [{"$tuple": [1]}, {"a": 1, "$float": "inf"}, {"$tensor": {"name": "x"}}, {"": 1}, "$int"],
    "names that collide": {"a.b": GRID, "a": {"b": GRID + 1}, 1: GRID + 2, "1": GRID + 3, "\ud800": GRID + 4},
    "names": [Path("a/b"), torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3])],
    "dtypes": [GRID.to(getattr(torch, name)) for name in DTYPES.split()],
    "shapes": [torch.tensor(1.5), torch.tensor(1j), torch.empty(0, 3), GRID[:1, 0, 1], GRID[1], GRID[..., ::2]],
    "views": [GRID.permute(2, 0, 1), torch.ones(1).expand(3, 2), (GRID * 1j).conj(), (GRID * 1j).conj().imag],
    "arrays": [np.arange(6).reshape(2, 3).T, np.array(2.5), np.empty((0, 2)), np.array(["ab", "c"]), np.ones(2, ">f4")],
    "odd arrays": [np.ones(2, [("a", "i4"), ("b", "f8", 2)]), np.broadcast_to(1, 3), np.array(["2020"], "M8[Y]")],
    "numpy scalars": [np.float64(0.1), np.float32("nan"), np.uint64(2**64 - 1), np.True_, np.str_("a"), np.str_("")],
    "generators": [random.getstate(), np.random.get_state(), np.random.default_rng(0).bit_generator.state],
}


def round_trip(run_dir, value):
    return reloaded(run_dir, contents_of(mlp(), value=value), contents_of(mlp()))["value"]


@pytest.mark.parametrize("kind", VALUES)
def test_values_come_back_exactly_from_files_that_safetensors_opens(tmp_path, kind):
    assert_same(round_trip(tmp_path, VALUES[kind]), VALUES[kind])
    assert_same(Store(tmp_path).latest().entry("value"), VALUES[kind])
    for file in tmp_path.rglob("*.safetensors"):
        load_file(file)


def test_a_defaultdict_becomes_a_dict_and_a_deque_keeps_its_limit(tmp_path):
    table, recent = round_trip(tmp_path, [defaultdict(list, {1: [2]}), deque([1], maxlen=2)])
    assert_same(table, {1: [2]})
    assert recent.maxlen == 2


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_keep_their_layout_and_their_repeated_entries(tmp_path):
    repeated = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 2.0, 3.0], (4,))
    values = [repeated, repeated.coalesce(), GRID[0].to_sparse_csr(), GRID[0].to_sparse_csc(), GRID.to_sparse(2)]
    found = round_trip(tmp_path, values)
    assert_same(found, values)
    assert found[0]._values().tolist() == [1.0, 2.0, 3.0]
    assert [tensor.is_coalesced() for tensor in found[:2]] == [False, True]


def test_tensors_larger_than_a_piece_keep_values_and_strides(tmp_path):
    base = torch.arange(2_400_000, dtype=torch.int32)
    values = [base, base.view(-1, 2).T, base.view(-1, 1000).T]
    found = round_trip(tmp_path, values)
    stored = load_file(tmp_path / "checkpoints/step-1/state.safetensors")
    for number, value in enumerate(values):
        assert torch.equal(found[number], value) and found[number].stride() == value.stride()
        assert torch.equal(stored[f"state.value.{number}"], value)


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "value",
    [
        lambda: 0,
        enum.IntEnum("Mode", "A").A,
        namedtuple("Pair", "a b")(1, 2),
        np.array([None]),
        torch.empty(1, device="meta"),
        looped(),
    ],
    ids=["function", "enum", "named tuple", "object array", "meta tensor", "loop"],
)
def test_any_other_value_is_refused_by_its_path(tmp_path, value):
    with pytest.raises(CheckpointError, match=re.escape("state['callbacks'][1]['best']") + ".*Convert the value"):
        Store(tmp_path).save(1, contents_of(mlp(), callbacks=[{}, {"best": value}]))
    assert not files_in(tmp_path)


def test_an_unknown_entry_is_named(tmp_path):
    round_trip(tmp_path, 1)
    with pytest.raises(CheckpointError, match="no entry 'plan'. It has 'value'"):
        Store(tmp_path).latest().entry("plan")
