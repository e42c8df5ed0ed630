"""L-BFGS on the whole data set. Its line search calls the closure, and so the Engine, many times in one step.

Each line that differs from plain PyTorch ends in `# new` or `# was: ...`.
"""

import torch
import torch.nn.functional as F
from torch import nn

import truefit  # new


def train(steps=20, **options):
    torch.manual_seed(0)
    x = 4 * torch.rand(256, 2) - 2
    y = torch.sin(2 * x[:, :1]) * x[:, 1:]
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")
    engine = truefit.Engine(model, loss=F.mse_loss, **options)  # new

    def closure():
        optimizer.zero_grad()
        return engine.backward((x, y))  # was: loss = F.mse_loss(model(x), y); loss.backward(); return loss

    return model, [optimizer.step(closure).item() for _ in range(steps)]


if __name__ == "__main__":
    print(f"last loss {train(memory='1GB')[1][-1]:.2e}")
