"""A GAN that learns a ring of points. It has an Engine for each of its two losses.

Each line that differs from plain PyTorch ends in `# new` or `# was: ...`.
"""

import torch
import torch.nn.functional as F
from torch import nn

import truefit  # new

BATCH, NOISE = 64, 8


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, outputs)
    )


def train(steps=500, **options):
    torch.manual_seed(0)
    generator, critic, losses = mlp(NOISE, 2), mlp(2, 1), []
    g_optimizer, c_optimizer = (torch.optim.Adam(net.parameters(), 1e-3, (0.5, 0.99)) for net in (generator, critic))

    def critic_loss(critic, real):
        fake = generator(torch.randn(len(real), NOISE)).detach()
        scores = critic(real.requires_grad_())
        (slopes,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        return F.softplus(-scores).mean() + F.softplus(critic(fake)).mean() + 0.1 * slopes.square().sum(1).mean()

    def generator_loss(generator, noise):
        return F.softplus(-critic(generator(noise))).mean()

    c_engine = truefit.Engine(critic, critic_loss, optimizer=c_optimizer, **options)  # new
    g_engine = truefit.Engine(generator, generator_loss, optimizer=g_optimizer, **options)  # new
    for _ in range(steps):
        real = F.normalize(torch.randn(BATCH, 2)) + 0.05 * torch.randn(BATCH, 2)
        c_optimizer.zero_grad()
        c_loss = c_engine.backward(real)  # was: c_loss = critic_loss(critic, real); c_loss.backward()
        c_optimizer.step()

        noise = torch.randn(BATCH, NOISE)
        g_optimizer.zero_grad()
        g_loss = g_engine.backward(noise)  # was: g_loss = generator_loss(generator, noise); g_loss.backward()
        g_optimizer.step()
        losses += [c_loss.item(), g_loss.item()]
    return nn.ModuleList([generator, critic]), losses


if __name__ == "__main__":
    radii = train(memory="1GB")[0][0](torch.randn(1000, NOISE)).norm(dim=1)
    print(f"radius {radii.mean():.2f}, spread {radii.std():.2f}")
