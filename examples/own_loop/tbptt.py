"""Truncated backpropagation through time: an LSTM reads time-first batches, and carries a state for each row.

The step keeps that state, so it must run once, on the whole batch. Only its calls of modules are split.
Each line that differs from plain PyTorch ends in `# new` or `# was: ...`.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import truefit  # new

BATCH, LENGTH, WIDTH, LAYERS = 32, 35, 48, 2


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        self.lstm = nn.LSTM(WIDTH, WIDTH, LAYERS, dropout=0.2)

    def forward(self, tokens, hidden):
        output, hidden = self.lstm(self.encoder(tokens), hidden)
        return self.decoder(output), hidden


def train(steps=200, **options):
    torch.manual_seed(0)
    text = torch.tensor(list(Path(F.__file__).read_bytes()))  # some text that is at hand
    data = text[: len(text) // BATCH * BATCH].view(BATCH, -1).t().contiguous()
    model, losses = Reader(), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    hidden = (torch.zeros(LAYERS, BATCH, WIDTH), torch.zeros(LAYERS, BATCH, WIDTH))

    def step(model, batch):
        nonlocal hidden
        logits, state = model(batch[0], hidden)
        hidden = tuple(part.detach() for part in state)
        return F.cross_entropy(logits.view(-1, 256), batch[1].view(-1))

    engine = truefit.Engine(model, step, optimizer=optimizer, batch_dim=1, **options)  # new
    for start in range(0, len(data) - LENGTH - 1, LENGTH)[:steps]:
        batch = data[start : start + LENGTH], data[start + 1 : start + LENGTH + 1]
        optimizer.zero_grad()
        loss = engine.backward(batch)  # was: loss = step(model, batch); loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        losses.append(loss.item())
    return model, losses


if __name__ == "__main__":
    print(f"last loss {train(memory='1GB')[1][-1]:.3f}")
