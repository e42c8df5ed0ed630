"""Ordinary networks under losses that are more than a mean over labels."""

import copy

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.data import default_collate

from tests.zoo.case import ROWS, SHALLOW, case, classes, mlp, normal, task, text
from tests.zoo.encoders import TEXT
from tests.zoo.language import gpt2_model, llama_model


def preferences(model, step):
    """A batch has the chosen rows and then the rejected ones."""

    def collate(pairs):
        return default_collate([pair[side] for side in (0, 1) for pair in pairs])

    sides = [[{name: rows[n] for name, rows in tokens.items()} for n in range(ROWS)] for tokens in (text(), text())]
    return task(model, tuple(sides), step=step, collate=collate)


def log_chances(model, batch):
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    logits = model(input_ids=tokens, attention_mask=mask).logits[:, :-1]
    return logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0] * mask[:, 1:]


@case("preference")
def reward_model():
    def step(model, batch):
        chosen, rejected = model(**batch).logits.chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()

    return preferences(hf.BertForSequenceClassification(hf.BertConfig(**SHALLOW, **TEXT, num_labels=1)), step)


@case("preference", torch.float32)
def dpo():
    policy = llama_model(num_hidden_layers=1)
    reference = copy.deepcopy(policy).eval()

    def step(model, batch):
        with torch.no_grad():
            before = log_chances(reference, batch)
        chosen, rejected = (log_chances(model, batch) - before).sum(1).chunk(2)
        return -F.logsigmoid(0.5 * (chosen - rejected)).mean()

    return preferences(policy, step)


@case("policy")
def grpo():
    def step(model, batch):
        groups = batch["reward"].view(-1, 8)
        advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        return -(log_chances(model, batch) * advantages).sum() / batch["attention_mask"][:, 1:].sum()

    return task(gpt2_model(layers=1), text() | {"reward": normal()}, step=step)


@case("policy")
def ppo():
    def step(model, batch):
        states, actions, before, advantages, returns = batch
        policy = torch.distributions.Categorical(logits=model["actor"](states))
        ratio, advantages = (
            (policy.log_prob(actions) - before).exp(),
            (advantages - advantages.mean()) / advantages.std(),
        )
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        return F.mse_loss(model["critic"](states)[:, 0], returns) / 2 - gain - 0.01 * policy.entropy().mean()

    data = (normal(4), classes(3), -1.1 + 0.2 * normal(), normal(), normal())
    return task(nn.ModuleDict({"actor": mlp(4, 3), "critic": mlp(4, 1)}), data, step=step)


@case("policy")
def double_dqn():
    target = mlp(4, 3).eval()

    def step(model, batch):
        states, actions, rewards, following, done = batch
        with torch.no_grad():
            future = target(following)[torch.arange(len(states)), model(following).argmax(1)]
        return F.huber_loss(model(states).gather(1, actions[:, None])[:, 0], rewards + 0.9 * future * ~done)

    return task(mlp(4, 3), (normal(4), classes(3), normal(), normal(4), classes(4) == 0), step=step)


def slope(outputs, inputs):
    return torch.autograd.grad(outputs.sum(), inputs, create_graph=True)[0]


@case("derivatives")
def pinn():
    """u'' = -sin(x), with u = 0 on a boundary that is the same for every batch."""
    boundary = torch.tensor([[0.0], [torch.pi]])

    def step(model, batch):
        points = batch[0].clone().requires_grad_()
        residual = slope(slope(model(points), points), points) + points.sin()
        return residual.square().mean() + model(boundary).square().mean()

    return task(mlp(1, 1, dropout=0.0), (torch.pi * torch.rand(ROWS, 1),), step=step)


@case("derivatives")
def gradient_penalty():
    generator = mlp(2, 4).eval().requires_grad_(False)

    def step(critic, batch):
        (real,) = batch
        fake = generator(torch.randn(len(real), 2, dtype=real.dtype))
        between = torch.lerp(real, fake, torch.rand(len(real), 1, dtype=real.dtype)).requires_grad_()
        penalty = (slope(critic(between), between).norm(dim=1) - 1).square().mean()
        return critic(fake).mean() - critic(real).mean() + 10 * penalty

    return task(mlp(4, 1), (normal(4),), step=step)


@case("distillation")
def teacher_in_a_closure():
    teacher = mlp(4, 3, width=16).eval()

    def step(model, batch):
        with torch.no_grad():
            targets = (teacher(batch[0]) / 2).softmax(1)
        logits = model(batch[0])
        return 4 * F.kl_div((logits / 2).log_softmax(1), targets, reduction="batchmean") + F.cross_entropy(
            logits, batch[1]
        )

    return task(mlp(4, 3), (normal(4), classes(3)), step=step)


@case("distillation")
def features_from_hooks():
    student, teacher, features = mlp(4, 3), mlp(4, 3).eval().requires_grad_(False), {}
    student[1].register_forward_hook(lambda module, inputs, output: features.update(student=output))
    teacher[2].register_forward_hook(lambda module, inputs, output: features.update(teacher=output))

    def step(model, batch):
        teacher(batch[0])
        return F.cross_entropy(model(batch[0]), batch[1]) + F.mse_loss(features["student"], features["teacher"])

    return task(student, (normal(4), classes(3)), step=step)


@case("tabular", parallel=True)
def classifier():
    return task(mlp(4, 3), (normal(4), classes(3)), loss=F.cross_entropy)


@case("tabular", parallel=True)
def root_mean_square():
    return task(mlp(4, 2), (normal(4), normal(2)), loss=lambda output, target: F.mse_loss(output, target).sqrt())


@case("tabular")
def cox_survival():
    def loss(risks, target):
        order = target[:, 0].argsort(descending=True)
        risks, events = risks[order, 0], target[order, 1]
        return ((risks.logcumsumexp(0) - risks) * events).sum() / events.sum()

    return task(mlp(4, 1), (normal(4), torch.stack([torch.rand(ROWS), classes(2)], 1)), loss=loss)


@case("tabular")
def partly_labelled():
    def step(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits[:8], batch[1][:8]) - 0.3 * (logits.softmax(1) * logits.log_softmax(1)).mean()

    return task(mlp(4, 3), (normal(4), classes(3)), step=step)


@case("tabular")
def rare_pairs():
    def step(model, batch):
        embeddings, labels = model(batch[0]), batch[1]
        pairs = (labels[:, None] == labels) & ~torch.eye(len(labels), dtype=torch.bool)
        distances = (embeddings[:, None] - embeddings).square().sum(-1)
        return F.cross_entropy(embeddings, labels % 4) + (distances * pairs).sum() / pairs.sum().clamp(min=1)

    return task(mlp(4, 4), (normal(4), classes(150)), step=step)
