"""Tensors too large to hold, against the same operators on plain ones."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support import assert_trains_like_plain_loop, make_task, sequences, token_loss
from truefit import Plan, TruefitWarning
from truefit.core.absent import Offloaded
from truefit.offload.moving import offloaded
from truefit.offload.scratch import Scratch
from truefit.offload.storage import Storage, Tier
from truefit.optim import Lamb

KINDS = ("weights", "gradients", "optimizer", "activations")
pytestmark = pytest.mark.usefixtures("small_tiles")


@pytest.fixture
def reads(monkeypatch):
    sizes, read = [], Storage.read
    monkeypatch.setattr(Storage, "read", lambda self, a, b, *rest: (sizes.append(b - a), read(self, a, b, *rest))[-1])
    return sizes


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(len(shape) + shape[0]))


IN_TILES = {
    "linear": lambda w: F.linear(random(3, 5, 30), w, random(70)),
    "product": lambda w: random(5, 70) @ w,
    "product from the left": lambda w: (w @ random(30, 4), w.T @ random(70, 4)),
    "scaled product": lambda w: torch.addmm(random(30), random(5, 70), w, beta=0.5, alpha=2),
    "batched product": lambda w: random(5, 3, 30).transpose(0, 1) @ w.T,
    "product into it": lambda w: w.addmm_(random(70, 2), random(2, 30), beta=0.5, alpha=3),
    "embedding": lambda w: F.embedding(torch.tensor([[69, 0], [3, 3]]), w),
    "rows": lambda w: w.index_select(0, torch.tensor([5, 1, 5])),
    "column": lambda w: w[:, 3] * 2,
    "elementwise": lambda w: (w * random(30) + w.exp() - random(70, 1), w.T.tanh(), w > 0),
    "in place": lambda w: w.mul_(2).lerp_(random(70, 30), 0.3).T.add_(random(70)),
    "part in place": lambda w: (w[10:12].zero_(), w[:, 2].fill_(7), w[40:].copy_(random(30)), w)[-1],
    "list": lambda w: (torch._foreach_mul_([w, w.clone()], 3.0), torch._foreach_norm([w, w]), w)[1:],
    "reductions": lambda w: (
        w.sum(),
        w.sum(0),
        w.sum(1, keepdim=True),
        w.T.sum(0),
        w.norm(),
        w.amax(),
        w.isnan().any(),
    ),
    "casts": lambda w: (w.bfloat16().double(), w.float().half().float(), w.view(torch.int32) + 0),
    "copies keep their values": lambda w: (w.clone(), w.float(), w.add_(1), w.clone().mul_(2), w),
    "equal": lambda w: (torch.equal(w, w.clone()), torch.equal(w, w + 1)),
}
WHOLE = {
    "others": lambda w: (w.softmax(0), w.T @ w, torch.cat([w, w]), w.cumsum(0), w[torch.tensor([3, 1])]),
    "transposed": lambda w: (w.T.contiguous(), w[:30] + w[30:60].T),
    "overlapping": lambda w: w[:30].copy_(w[35:65] * 2),
    "python": lambda w: (w.tolist(), torch.tensor(w.numpy()), copy.deepcopy(w), w[2, 3].item()),
}


@pytest.mark.parametrize("name", [*IN_TILES, *WHOLE])
def test_an_operator(name, reads, tmp_path):
    function = (IN_TILES | WHOLE)[name]
    plain, stored = random(70, 30), offloaded(random(70, 30), Tier(torch.device("cpu"), tmp_path))
    found = function(stored)
    assert name in WHOLE or max(reads) <= 1000
    loaded = torch.utils._pytree.tree_map_only(Offloaded, lambda tensor: tensor.loaded(), (found, stored))
    torch.testing.assert_close(loaded, (function(plain), plain), rtol=1e-12, atol=1e-12)


def test_what_reads_memory_directly_gets_the_values(tmp_path):
    stored = nn.Parameter(offloaded(random(70, 30), Tier(torch.device("cpu"), tmp_path)))
    torch.save({"weight": stored}, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["weight"], random(70, 30))
    with pytest.raises(ValueError, match="read-only"):
        stored.detach().numpy()[0] = 1
    with pytest.warns(TruefitWarning, match="stays in memory"):
        (plain := torch.empty(0, dtype=torch.float64)).data = stored.data
    plain += 1
    assert torch.equal(plain, random(70, 30) + 1) and torch.equal(stored, plain)
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([70]), stored)


DIRECT = {
    "dlpack": lambda w, _: torch.from_dlpack(w).mul_(2),
    "apply_": lambda w, _: w.apply_(lambda value: value + 1),
    "shared": lambda w, _: w.share_memory_().add_(1),
    "shallow copy": lambda w, _: copy.copy(w).mul_(2),
    "set_ from it": lambda w, _: w.new_empty(0).set_(w).mul_(2),
    "set_ on it": lambda w, _: w.set_(random(2, 3)).mul_(2),
    "safetensors": lambda w, file: save_file({"w": w}, file) or load_file(file)["w"],
    "conjugate": lambda w, _: torch.view_as_complex(w).conj() * (1 + 2j),
    "float8": lambda w, _: w.to(torch.float8_e4m3fn).double(),
    "joined": lambda w, _: (torch.cat([torch.stack([w, w * 1]), torch.stack([w, w.clone().neg_()])], 1), w.add_(1)),
}


@pytest.mark.parametrize("name", DIRECT)
def test_other_ways_to_its_memory(name, tmp_path):
    plain, stored = random(7, 2), offloaded(random(7, 2), Tier(torch.device("cpu"), tmp_path))
    found, expected = ((DIRECT[name](each, tmp_path / "file"), each) for each in (stored, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(300, 8, padding_idx=2), nn.Linear(8, 300)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))
        self.head.weight = self.table.weight
        self.double()

    def forward(self, tokens):
        return self.head(self.blocks(self.table(tokens)))


def tied_task(optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.01), **options):
    data = sequences([1 + row % 6 for row in range(32)], vocabulary=300)
    options = options or {"loss": token_loss}
    return make_task(Tied(), data, batch_size=32, optimizer=optimizer, clip_norm=0.1, **options)


@pytest.mark.parametrize("others", [{}, {"micro_batch": 12, "recompute": True, "chunked_loss": True}], ids=str)
def test_a_tied_table_is_never_whole_in_memory(others, reads, monkeypatch):
    monkeypatch.setattr("truefit.engine.offloading.move_in", lambda tensor: None)
    task = tied_task()
    monkeypatch.setattr(Tied, "state_dict", lambda self: (largest.append(max(reads)), dict(self.named_parameters()))[1])
    largest = []
    assert_trains_like_plain_loop(task, Plan(offload=KINDS, **others))
    assert 0 < largest[0] <= 1000


@pytest.mark.parametrize("optimizer", [Lamb, torch.optim.Adafactor, lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)])
def test_an_optimizer_that_needs_whole_tensors_gets_them(optimizer):
    assert_trains_like_plain_loop(tied_task(optimizer), Plan(offload=KINDS))


def test_a_gradient_penalty_through_a_large_layer():
    def step(model, batch):
        loss = token_loss(model(batch[0]), batch[1])
        gradients = torch.autograd.grad(loss, [model.table.weight, model.blocks[0][0].bias], create_graph=True)
        return loss + 100 * sum(gradient.square().sum() for gradient in gradients)

    assert_trains_like_plain_loop(tied_task(step=step), Plan(offload=KINDS))


def test_the_scratch_file_uses_freed_space_again(tmp_path):
    scratch, generator, alive = Scratch(tmp_path), torch.Generator().manual_seed(0), {}
    for number in range(500):
        values = torch.rand(int(torch.randint(1, 9000, (), generator=generator)), generator=generator)
        (block := scratch.allocate(len(values), values.dtype)).write(0, values)
        alive[number * 7 % 10] = block, values
        for block, values in alive.values():
            block.read(0, found := torch.empty_like(values))
            assert torch.equal(found, values)
    assert scratch.size < 2 * 10 * 9000 * 4
