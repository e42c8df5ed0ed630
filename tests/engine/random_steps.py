"""Models and steps composed at random from operators that keep rows apart and operators that mix them.

`python -m tests.engine.random_steps START STOP` compares each seed of the range with a plain loop.

A row is a sequence of tokens. Its first token is a rare id, and its second gives its length. An operator is
`f(h, tokens, own)`, and returns a tensor of the shape of `h`: rows, length, width. A term is `f(h, labels, own)`.
`own` has the threshold `k`, and the state of that one use: it is a module, or an object in a closure.
"""

import itertools
import random
import sys
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import fit, make_task
from tests.zoo.comparison import PlainLoop
from truefit import Plan, PlanError

BATCH, UPDATES, IDS, TOLERANCE = 32, 3, 150, 1e-9


def per_row(values):
    return values[:, None, None]


def mixed(h):
    return 0.7 * h + 0.3 * h.roll(1, 0)


def within_length(h, tokens):
    return (torch.arange(h.shape[1]) <= tokens[:, 1:2] % h.shape[1])[..., None]


def equal_pairs(ids):
    return (ids[:, None] == ids) & ~torch.eye(len(ids), dtype=torch.bool)


def group_means(h, groups, count):
    totals = h.new_zeros(count, *h.shape[1:]).index_add(0, groups, h)
    return (totals / per_row(groups.bincount(minlength=count).clamp(min=1)))[groups]


class Backward(torch.autograd.Function):
    """The identity, with a gradient of one's choice."""

    @staticmethod
    def forward(ctx, h, change):
        ctx.change = change
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


def hooked(h, change):
    h = h.clone()
    if h.requires_grad:
        h.register_hook(change)
    return h


def unit(gradient):
    return gradient / (gradient.norm() + 1e-3)


def clip_largest_rows(gradient, k):
    norms = gradient.flatten(1).norm(dim=1)
    return gradient * per_row(1 - 0.5 * (norms.argsort(descending=True, stable=True).argsort() >= k)).to(gradient)


def time_first(h, tokens, own):
    return h.transpose(0, 1).cumsum(0).transpose(0, 1) / 2


def as_tokens(h, tokens, own):
    return h.flatten(0, 1).softmax(1).view(len(h), -1, h.shape[2]) + h


def routed(h, tokens, own):
    flat, chosen = h.flatten(0, 1), (tokens.flatten() % 2).nonzero()[:, 0]
    return flat.index_add(0, chosen, flat[chosen].sin()).view(h.shape)


ROW_WISE = {
    "gate": lambda h, tokens, own: h * h.sigmoid(),
    "attention": lambda h, tokens, own: h + (h @ h.mT).softmax(-1) @ h,
    "einsum": lambda h, tokens, own: h + torch.einsum("btd,bsd,bse->bte", h, h, h).tanh(),
    "centred in time": lambda h, tokens, own: h - h.mean(1, keepdim=True) / 2,
    "rolled in time": lambda h, tokens, own: h + h.roll(own.k, 1) / 2,
    "sorted features": lambda h, tokens, own: h.sort(dim=-1, stable=True).values,
    "capacity in a row": lambda h, tokens, own: h * ((tokens % 2).cumsum(1) <= 1 + own.k % 3)[..., None] + h / 2,
    "padding": lambda h, tokens, own: h.masked_fill(~within_length(h, tokens), 0.1),
    "last token": lambda h, tokens, own: h + h[torch.arange(len(h)), tokens[:, 1] % h.shape[1]][:, None],
    "constant row": lambda h, tokens, own: torch.cat([h.new_ones(len(h), 1, h.shape[2]), h[:, 1:] + h[:, :1]], 1),
    "time first": time_first,
    "as tokens": as_tokens,
    "routed": routed,
    "dropout": lambda h, tokens, own: F.dropout(h, 0.2),
    "noise": lambda h, tokens, own: h + 0.1 * torch.randn_like(h),
    "drop path": lambda h, tokens, own: h + h.sin() * (torch.rand(len(h), 1, 1) < 0.7),
    "time first dropout": lambda h, tokens, own: F.dropout(h.transpose(0, 1).contiguous(), 0.2).transpose(0, 1),
    "reversed gradient": lambda h, tokens, own: Backward.apply(h, lambda gradient: -0.5 * gradient),
    "straight through": lambda h, tokens, own: h + ((4 * h).round() / 4 - h).detach() / 2,
}


def capacity_by_cumsum(h, tokens, own):
    hot = F.one_hot(h.sum(1)[:, :2].argmax(1), 2)
    return h + h.sin() * per_row((hot * (hot.cumsum(0) <= (own.k + 1) // 2)).sum(1))


def capacity_by_nonzero(h, tokens, own):
    flat, taken = h.flatten(0, 1), (tokens.flatten() % 2).nonzero()[: own.k * h.shape[1] // 2, 0]
    return flat.index_add(0, taken, flat[taken].sin()).view(h.shape)


def assigned_slice(h, tokens, own):
    h = h.clone()
    h[own.k :] *= 0.5
    return h


def loop_over_rows(h, tokens, own):
    return torch.stack([row if number < own.k else row.sin() for number, row in enumerate(h)])


def repeated_ids_in_python(h, tokens, own):
    ids = tokens[:, 0].tolist()
    return h / per_row(h.new_tensor([ids.count(each) for each in ids]))


def counter(h, tokens, own):
    own.calls += 1
    return mixed(h) if own.calls > 1 + own.k % 2 else h


def warm_up(h, tokens, own):
    own.calls += 1
    return h * min(1.0, 0.4 + own.calls / 10)


def rows_seen(h, tokens, own):
    own.calls += len(h)
    return mixed(h) if own.calls > BATCH + own.k else h


def history(h, tokens, own):
    own.history.append(h.detach().mean().item())
    return h - own.history[-2] if len(own.history) > 1 else h


def carried(h, tokens, own):
    if own.carried is not None and own.carried.shape == h.shape:
        h = h + own.carried / 2
    own.carried = h.detach()
    return h


def running_mean(h, tokens, own):
    centred = h - own.average
    own.average.lerp_(h.detach().mean((0, 1)), 0.5)
    return centred


def first_batch(h, tokens, own):
    if own.carried is None:
        own.carried = h.detach().std() + 0.5
    return h / own.carried


MIXING = {
    "capacity by cumsum": capacity_by_cumsum,
    "capacity by nonzero": capacity_by_nonzero,
    "first rows": lambda h, tokens, own: torch.cat([h[: own.k], h[own.k :].sin()]),
    "last rows": lambda h, tokens, own: torch.cat([h[: -own.k].sin(), h[-own.k :]]),
    "every kth row": lambda h, tokens, own: h + h[:: own.k].mean(0) / 2,
    "assigned slice": assigned_slice,
    "loop over rows": loop_over_rows,
    "blocks of rows": lambda h, tokens, own: torch.cat([part - part.mean(0) / 2 for part in h.split(own.k)]),
    "group number": lambda h, tokens, own: h + per_row(torch.arange(len(h)) // own.k).to(h) / BATCH,
    "clamped position": lambda h, tokens, own: h * per_row(1 - 0.5 * (torch.arange(h.shape[0]) >= own.k)),
    "capped count": lambda h, tokens, own: h * (min(len(h), own.k) / own.k),
    "floored count": lambda h, tokens, own: h * (own.k / max(h.size(0), own.k)),
    "count of elements": lambda h, tokens, own: h + h.numel() // (own.k * h.shape[1] * h.shape[2]) / BATCH,
    "branch on count": lambda h, tokens, own: h.sin() if len(h) > own.k else h,
    "mixing on count": lambda h, tokens, own: mixed(h) if h.shape[0] > own.k else h,
    "branch on a sum": lambda h, tokens, own: h.sin() if (tokens[:, 0] % 2).sum() > own.k // 2 else h,
    "branch on a rare id": lambda h, tokens, own: h.sin() if (tokens[:, 0] < 3).any() else h,
    "rare pairs": lambda h, tokens, own: h + (equal_pairs(tokens[:, 0]).to(h) @ h.flatten(1)).view(h.shape),
    "mean by id": lambda h, tokens, own: group_means(h, tokens[:, 0], IDS),
    "mean by unique id": lambda h, tokens, own: group_means(h, tokens[:, 0].unique(return_inverse=True)[1], len(h)),
    "repeated ids in Python": repeated_ids_in_python,
    "longest row": lambda h, tokens, own: h + h[:, int(tokens[:, 1].max()) % h.shape[1], None],
    "largest through item": lambda h, tokens, own: h / max(1.0, h.abs().max().item()),
    "median through NumPy": lambda h, tokens, own: h - float(np.median(h.detach().numpy())),
    "ranks through NumPy": lambda h, tokens, own: (
        h * per_row(torch.from_numpy(tokens[:, 0].numpy().argsort().argsort() < own.k) + 0.5)
    ),
    "centred": lambda h, tokens, own: h - h.mean(0),
    "centred without gradient": lambda h, tokens, own: h - h.detach().mean(0),
    "batch statistics": lambda h, tokens, own: F.batch_norm(h, None, None, training=True, eps=0.1),
    "softmax over rows": lambda h, tokens, own: h + h.softmax(0),
    "rolled": lambda h, tokens, own: h + h.roll(own.k, 0) / 2,
    "flipped": lambda h, tokens, own: h + h.flip(0) / 2,
    "sorted by id": lambda h, tokens, own: h[tokens[:, 0].argsort(stable=True)],
    "far rows": lambda h, tokens, own: h + (h.new_ones(len(h), len(h)).tril(-own.k) @ h.flatten(1)).view(h.shape) / 8,
    "attention over rows": lambda h, tokens, own: (
        h + F.scaled_dot_product_attention(*[h.transpose(0, 1)] * 3).transpose(0, 1)
    ),
    "reshape for transpose": lambda h, tokens, own: h.transpose(0, 1).reshape(h.shape),
    "transpose after reshape": lambda h, tokens, own: h.reshape(h.shape[1], -1, h.shape[2]).transpose(0, 1),
    "rolled tokens": lambda h, tokens, own: h.flatten(0, 1).roll(1, 0).view(h.shape),
    "torch coin": lambda h, tokens, own: mixed(h) if torch.rand(()) < 0.4 else h,
    "NumPy coin": lambda h, tokens, own: mixed(h) if np.random.rand() < 0.4 else h,
    "Python coin": lambda h, tokens, own: mixed(h) if random.random() < 0.4 else h,
    "layer drop": lambda h, tokens, own: h if torch.rand(1).item() < 0.5 else h + h.sin(),
    "shared noise": lambda h, tokens, own: h + 0.1 * torch.randn(h.shape[1:], dtype=h.dtype),
    "NumPy scale": lambda h, tokens, own: h * np.random.uniform(0.5, 1.5),
    "NumPy noise": lambda h, tokens, own: h + torch.from_numpy(np.random.normal(0, 0.1, h.shape)),
    "own generator": lambda h, tokens, own: h * (0.5 + torch.rand((), generator=own.generator)),
    "own NumPy generator": lambda h, tokens, own: h * own.numpy.uniform(0.5, 1.5),
    "permutation": lambda h, tokens, own: 0.7 * h + 0.3 * h[torch.randperm(len(h))],
    "counter": counter,
    "iterator": lambda h, tokens, own: mixed(h) if next(own.ticks) > own.k % 2 else h,
    "warm-up": warm_up,
    "rows seen": rows_seen,
    "history": history,
    "carried": carried,
    "running mean": running_mean,
    "first batch": first_batch,
    "normalising backward": lambda h, tokens, own: Backward.apply(h, unit),
    "centring backward": lambda h, tokens, own: Backward.apply(h, lambda gradient: gradient - gradient.mean(0) / 2),
    "ranking backward": lambda h, tokens, own: Backward.apply(h, lambda gradient: clip_largest_rows(gradient, own.k)),
    "normalising hook": lambda h, tokens, own: hooked(h, unit),
    "clamping hook": lambda h, tokens, own: hooked(h, lambda gradient: gradient.clamp(-1e-3, 1e-3)),
    "slicing hook": lambda h, tokens, own: hooked(
        h, lambda gradient: torch.cat([gradient[: own.k], gradient[own.k :] / 2])
    ),
}


def cross_entropy(h, labels, **options):
    return F.cross_entropy(h.mean(1), labels % 3, **options)


def each_loss(h, labels):
    return cross_entropy(h, labels, reduction="none")


def masked_mean(values, mask):
    return (values * mask).sum() / mask.sum().clamp(min=1)


ROW_WISE_TERMS = {
    "cross-entropy": lambda h, labels, own: cross_entropy(h, labels),
    "class weights": lambda h, labels, own: cross_entropy(h, labels, weight=torch.arange(1, h.shape[2] + 1).to(h)),
    "ignored class": lambda h, labels, own: cross_entropy(h, labels, ignore_index=0),
    "summed": lambda h, labels, own: cross_entropy(h, labels, reduction="sum") / 20,
    "over the count": lambda h, labels, own: each_loss(h, labels).sum() / len(labels),
    "masked mean": lambda h, labels, own: masked_mean(each_loss(h, labels), labels % 4 > 0),
    "picked": lambda h, labels, own: (h[labels % 3 > 0] - 1).square().mean(),
    "every element": lambda h, labels, own: F.smooth_l1_loss(h, per_row(labels % 3).to(h).expand_as(h)),
}


def dice(h, labels, own):
    chances, hot = h.mean(1).softmax(1), F.one_hot(labels % 3, h.shape[2])
    return 1 - ((2 * (chances * hot).sum(0) + 1) / ((chances + hot).sum(0) + 1)).mean()


def load_balance(h, labels, own):
    chances = h.flatten(0, 1).softmax(1)
    return h.shape[2] * (chances.mean(0) * F.one_hot(chances.argmax(1), h.shape[2]).to(h).mean(0)).sum()


def pair_distances(h, labels, own):
    points = h.mean(1)
    return masked_mean((points[:, None] - points).square().sum(-1), equal_pairs(labels))


def smallest_in_numpy(h, labels, own):
    losses = each_loss(h, labels)
    return losses[np.argsort(losses.detach().numpy(), kind="stable")[: own.k]].mean()


def scaled_by_itself(h, labels, own):
    loss = cross_entropy(h, labels)
    return loss / (1 + loss.item())


def later_root(h, labels, own):
    own.calls += 1
    return cross_entropy(h, labels).sqrt() if own.calls > 1 + own.k % 2 else cross_entropy(h, labels)


MIXING_TERMS = {
    "root of a mean": lambda h, labels, own: (h - 1).square().mean().sqrt(),
    "log of a sum": lambda h, labels, own: each_loss(h, labels).sum().log1p(),
    "product of means": lambda h, labels, own: cross_entropy(h, labels) * h.sigmoid().mean(),
    "hinge on a sum": lambda h, labels, own: (h.sigmoid().mean((1, 2)).sum() - own.k / 3).relu() / BATCH,
    "variance": lambda h, labels, own: h.var(0).mean(),
    "maximum": lambda h, labels, own: each_loss(h, labels).max(),
    "Dice": dice,
    "load balance": load_balance,
    "labelled part": lambda h, labels, own: cross_entropy(h[: own.k], labels[: own.k]),
    "rest of the rows": lambda h, labels, own: each_loss(h, labels)[own.k :].sum() / BATCH,
    "capped denominator": lambda h, labels, own: each_loss(h, labels).sum() / min(len(labels), own.k) / 8,
    "clamped denominator": lambda h, labels, own: each_loss(h, labels).sum() / (labels % 2).sum().clamp(1, own.k) / 8,
    "only large batches": lambda h, labels, own: cross_entropy(h, labels) * (1 if len(labels) > own.k else 0.5),
    "hardest": lambda h, labels, own: each_loss(h, labels).topk(min(own.k, len(h))).values.mean(),
    "smallest in NumPy": smallest_in_numpy,
    "pair distances": pair_distances,
    "weight by label count": lambda h, labels, own: (each_loss(h, labels) / labels.bincount()[labels]).mean(),
    "halves": lambda h, labels, own: F.softplus(torch.sub(*h.mean((1, 2)).chunk(2))).mean(),
    "neighbours": lambda h, labels, own: F.softplus(h[0::2] - h[1::2]).mean(),
    "contrastive": lambda h, labels, own: F.cross_entropy(h[:, 0] @ h[:, 1].T, torch.arange(len(h))),
    "scaled by itself": scaled_by_itself,
    "later root": later_root,
}
LAYERS = {
    "linear": lambda length, width: nn.Sequential(nn.Linear(width, width), nn.Tanh()),
    "norm": lambda length, width: nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width, eps=0.1)),
    "dropout layer": lambda length, width: nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.2)),
    "convolution": lambda length, width: nn.Sequential(nn.Conv1d(length, length, 3, padding=1), nn.SiLU(inplace=True)),
}


def equip(own, k, width):
    own.k, own.calls, own.carried, own.history, own.ticks = k, 0, None, [], itertools.count()
    own.generator, own.numpy = torch.Generator().manual_seed(k), np.random.default_rng(k)
    average = torch.zeros(width, dtype=torch.float64)
    own.average = nn.Buffer(average) if isinstance(own, nn.Module) else average
    return own


class Block(nn.Module):
    """A layer and then an operator, whose state is this module's unless the operator brings its own."""

    def __init__(self, layer, operator):
        super().__init__()
        self.layer, self.operator = layer, operator

    def forward(self, h, tokens):
        return self.operator(self.layer(h), tokens, self)


class Chain(nn.ModuleList):
    def forward(self, h, tokens):
        for block in self:
            h = block(h, tokens)
        return h


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, h, tokens):
        return h + self.inner(tokens=tokens, h=h) / 2


class Model(nn.Module):
    def __init__(self, body, width):
        super().__init__()
        self.embedding, self.body, self.head = nn.Embedding(IDS, width), body, nn.Linear(width, width)

    def forward(self, tokens):
        return self.head(self.body(self.embedding(tokens), tokens))


def two_calls(model, tokens, between):
    return between(model(tokens), tokens) + model(tokens.flip(1)) / 2


def by_parts(model, tokens, between):
    return model.head(between(model.body(model.embedding(tokens), tokens), tokens))


def own_teacher(model, tokens, between):
    with torch.no_grad():
        target = model(tokens.flip(1))
    return between(model(tokens) - target / 2, tokens)


def stacked(model, tokens, between):
    first, second = model(torch.cat([tokens, tokens.flip(1)])).chunk(2)
    return between(first + second / 2, tokens)


CALLS = {
    "one call": lambda model, tokens, between: between(model(tokens), tokens),
    "two calls": two_calls,
    "by parts": by_parts,
    "own teacher": own_teacher,
    "stacked": stacked,
}


class Composition:
    """The Task and the Plan of a seed. Two of one seed are equal, and share nothing.

    Attributes:
        row_wise: whether every part keeps rows apart. If not, one or two parts do not, so that each is tried alone.
        recipe: its parts, in one line.
    """

    def __init__(self, seed):
        self._draw = draw = random.Random(seed)
        torch.manual_seed(seed)
        self.row_wise = draw.random() < 1 / 3
        # Some sizes equal the batch's or a micro-batch's, so that a size cannot tell which dimension holds the rows.
        self._length, self._width = draw.choices([(3, 5), (4, 4), (2, 8), (BATCH, 3), (2, BATCH)], [6, 4, 2, 1, 1])[0]
        places = draw.choices(["model", "between", "term", "hook"], [8, 4, 5, 1], k=draw.choice([1, 1, 2]))
        self._mixing, self._parts = Counter(() if self.row_wise else places), []

        model = Model(self._body(), self._width).double()
        form = self._form(model)
        tokens, labels = torch.randint(IDS, (UPDATES * BATCH, self._length)), torch.randint(IDS, (UPDATES * BATCH,))
        self.task = make_task(model, list(zip(tokens, labels, strict=True)), batch_size=BATCH, seed=seed, **form)
        self.plan = Plan(
            micro_batch=draw.choice([1, 2, 3, 4, 4, 4, 5, 8, 8, 11, 16, 31]), recompute=draw.random() < 0.25
        )
        self.recipe = f"{self._length}×{self._width}; {'; '.join(self._parts)}; {self.plan}"

    def _pick(self, place, row_wise, mixing, count):
        """Names, functions and thresholds of at least `count` parts, with those that mix rows at this place."""
        tables = [mixing] * self._mixing[place] + [row_wise] * (count - self._mixing[place])
        self._draw.shuffle(tables)
        return [(*self._draw.choice(list(table.items())), self._draw.randint(1, BATCH)) for table in tables]

    def _closed(self, function, k):
        own = equip(SimpleNamespace(), k, self._width)
        return lambda h, other, module=None: function(h, other, own)

    def _body(self):
        draw, blocks, names = self._draw, [], []
        for name, operator, k in self._pick("model", ROW_WISE, MIXING, draw.randint(1, 3)):
            kind, in_closure = draw.choice(list(LAYERS)), draw.random() < 0.3
            block = Block(
                LAYERS[kind](self._length, self._width), self._closed(operator, k) if in_closure else operator
            )
            block = block if in_closure else equip(block, k, self._width)
            name = f"{kind} + {name}({k}{', in a closure' * in_closure})"
            for _ in range(draw.randint(0, 2)):
                block, name = draw.choice([(Residual(block), f"residual[{name}]"), (Chain([block]), f"[{name}]")])
            blocks.append(block)
            names.append(name)
        self._parts.append(f"model: {', '.join(names)}")
        return Chain(blocks)

    def _closures(self, place, *choices):
        picked = self._pick(place, *choices)
        if picked:
            self._parts.append(f"{place}: {', '.join(f'{name}({k})' for name, _, k in picked)}")
        return [self._closed(function, k) for _, function, k in picked]

    def _form(self, model):
        draw, features = self._draw, {}
        operators = self._closures("between", ROW_WISE, MIXING, draw.randint(0, 1))
        terms = self._closures("term", ROW_WISE_TERMS, MIXING_TERMS, draw.randint(1, 2))
        feature_terms = self._closures("hook", {}, ROW_WISE_TERMS | MIXING_TERMS, 0)
        if feature_terms:
            layer = draw.choice([module.layer for module in model.modules() if isinstance(module, Block)])
            layer.register_forward_hook(lambda module, inputs, output: features.update(kept=output))

        def between(h, tokens):
            for operator in operators:
                h = operator(h, tokens)
            return h

        def loss(h, labels):
            # Some terms are flat for some batches, and the weights must move.
            total = 0.1 * h.square().mean() + sum(term(h, labels) for term in terms)
            return sum(
                (
                    term(features["kept"][: len(labels)] if call == "stacked" else features["kept"], labels)
                    for term in feature_terms
                ),
                total,
            )

        call = draw.choice(["loss", "loss", "one call", *CALLS])
        self._parts.append(call)
        if call != "loss":
            return {"step": lambda model, batch: loss(CALLS[call](model, batch[0], between), batch[1])}
        if operators:
            # A loss is not given the tokens, so its operators get ids that are made from the labels.
            steps = torch.arange(1, self._length + 1)
            return {"loss": lambda h, labels: loss(between(h, labels[:, None] * steps % IDS), labels)}
        return {"loss": loss}


class Result(NamedTuple):
    outcome: str
    way: str
    detail: str
    composition: Composition

    def __str__(self):
        return f"{self.outcome} ({self.detail}): {self.composition.recipe}"


def judge(seed):
    expected, composition = PlainLoop(Composition(seed).task), Composition(seed)
    try:
        run = fit(composition.task, composition.plan)
    except Exception as error:
        detail = f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
        return Result("refused" if isinstance(error, PlanError) else "crashed", "", detail, composition)
    errors, way = expected.errors_of(run), run.way
    detail = ", ".join([*(f"{name} {error:.0e}" for name, error in errors._asdict().items()), way])
    return Result("exact" if errors.within(TOLERANCE) else "wrong", way.split(",")[0], detail, composition)


def main(start, stop):
    outcomes, ways = Counter(dict.fromkeys(("exact", "wrong", "crashed", "refused"), 0)), {}
    for seed in range(start, stop):
        result = judge(seed)
        outcomes[result.outcome] += 1
        if result.way:
            ways.setdefault("Row-wise" if result.composition.row_wise else "Mixing", Counter())[result.way] += 1
        if result.outcome != "exact":
            print(f"{seed}: {result}", flush=True)
    for title, counts in {"Outcomes": outcomes, **ways}.items():
        print(f"{title}: {', '.join(f'{count} {name}' for name, count in counts.most_common())}")
    return int(outcomes["exact"] < stop - start)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("Usage: python -m tests.engine.random_steps START STOP")
    sys.exit(main(*map(int, sys.argv[1:])))
