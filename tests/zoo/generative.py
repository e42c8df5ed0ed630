"""Diffusion, autoencoders and self-supervised models."""

import copy

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.zoo.case import BATCH, SHALLOW, case, classes, mlp, normal, task, without_zeros
from tests.zoo.vision import IMAGE, UNet


@case("diffusion")
def ddpm():
    model = nn.ModuleDict({"unet": UNet(1, 1), "time": nn.Embedding(10, 8)})
    signal = torch.linspace(0.99, 0.7, 10).cumprod(0)

    def step(model, batch):
        (images,) = batch
        times, noise = torch.randint(10, (len(images),)), torch.randn_like(images)
        kept = signal[times].view(-1, 1, 1, 1)
        noisy = kept.sqrt() * images + (1 - kept).sqrt() * noise
        return F.mse_loss(model["unet"](noisy, model["time"](times)[..., None, None]), noise)

    return task(model, (normal(1, 4, 4),), step=step)


@case("diffusion")
def flow_matching():
    """The times are stratified over the batch, and a label is sometimes dropped for guidance."""

    def step(model, batch):
        points, labels = batch
        times = ((torch.rand(()) + torch.arange(len(points)) / len(points)) % 1).to(points)[:, None]
        noise, condition = torch.randn_like(points), F.one_hot(labels, 3) * (torch.rand(len(points), 1) > 0.2)
        return F.mse_loss(model(torch.cat([torch.lerp(noise, points, times), times, condition], 1)), points - noise)

    return task(mlp(8, 4), (normal(4), classes(3)), step=step)


@case("autoencoder")
def vae():
    def step(model, batch):
        mean, log_variance = model["encoder"](batch[0]).chunk(2, 1)
        logits = model["decoder"](mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        return (F.binary_cross_entropy_with_logits(logits, batch[0], reduction="sum") + divergence) / len(logits)

    return task(nn.ModuleDict({"encoder": mlp(6, 4), "decoder": mlp(2, 6)}), (normal(6).sigmoid(),), step=step)


class Quantizer(nn.Module):
    """Its codes are moving averages of what they are chosen for."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", 0.3 * torch.randn(6, 4))

    def forward(self, latent):
        choice = (latent[:, None] - self.codes).square().sum(-1).argmin(1)
        chosen, hot = self.codes[choice], F.one_hot(choice, 6).to(latent)
        with torch.no_grad():
            self.codes.lerp_(hot.T @ latent / hot.sum(0).clamp(min=1)[:, None], 0.1)
        return latent + (chosen - latent).detach(), F.mse_loss(latent, chosen)


@case("autoencoder")
def vq_vae():
    def step(model, batch):
        latent, commitment = model["quantizer"](model["encoder"](batch[0]))
        return F.mse_loss(model["decoder"](latent), batch[0]) + commitment / 4

    model = nn.ModuleDict({"encoder": mlp(6, 4), "quantizer": Quantizer(), "decoder": mlp(4, 6)})
    return task(model, (normal(6),), step=step)


@case("self-supervised")
def masked_autoencoder():
    decoder = {f"decoder_{name}": size for name, size in SHALLOW.items() if name != "initializer_range"}
    config = hf.ViTMAEConfig(**SHALLOW, **decoder, **IMAGE, mask_ratio=0.5, hidden_dropout_prob=0.1)
    return task(without_zeros(hf.ViTMAEForPreTraining(config)), {"pixel_values": normal(3, 8, 8)})


def views():
    points = normal(6)
    return points + 0.3 * normal(6), points + 0.3 * normal(6)


@case("self-supervised")
def simclr():
    def step(model, batch):
        embeddings = F.normalize(model(torch.cat(batch)), dim=1)
        itself = torch.eye(len(embeddings), dtype=torch.bool)
        scores = (embeddings @ embeddings.T / 0.2).masked_fill(itself, -torch.inf)
        return F.cross_entropy(scores, torch.arange(len(scores)).roll(len(batch[0])))

    return task(mlp(6, 4), views(), step=step)


@case("self-supervised")
def vicreg():
    def spread(embeddings):
        covariance = embeddings.T.cov()
        variance = covariance.diagonal()
        return F.relu(1 - (variance + 1e-4).sqrt()).mean() + (covariance - variance.diag()).square().sum() / 4

    def step(model, batch):
        first, second = model(batch[0]), model(batch[1])
        return F.mse_loss(first, second) + spread(first) + spread(second)

    return task(mlp(6, 4), views(), step=step)


@case("self-supervised")
def dino():
    """The step itself moves the teacher and the centre, which are in its closure."""
    student, centre = mlp(6, 5), torch.zeros(5)
    teacher = copy.deepcopy(student).eval().requires_grad_(False)

    def step(model, batch):
        with torch.no_grad():
            for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
                average.lerp_(weight, 0.3)
            scores = teacher(batch[0])
            targets = ((scores - centre) / 0.1).softmax(1)
            centre.lerp_(scores.mean(0), 0.3)
        return F.cross_entropy(model(batch[1]) / 0.3, targets)

    return task(student, views(), step=step)


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = mlp(6, 4)
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(2 * BATCH, 4), dim=1))

    def forward(self, first, second):
        queries, keys = F.normalize(self.query(first), dim=1), F.normalize(self.key(second), dim=1)
        scores = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.T], 1)
        self.queue = torch.cat([keys, self.queue[: -len(keys)]])
        return F.cross_entropy(scores / 0.2, torch.zeros(len(scores), dtype=torch.long))


@case("self-supervised")
def moco():
    return task(MoCo(), views(), step=lambda model, batch: model(*batch))
