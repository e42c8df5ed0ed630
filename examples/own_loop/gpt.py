"""A character-level GPT in the manner of nanoGPT, with its own gradient accumulation, clipping and schedule.

Each line that differs from plain PyTorch ends in `# new` or `# was: ...`.
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import truefit  # new

BATCH, CONTEXT, WIDTH, HEADS, LAYERS, ACCUMULATION = 32, 32, 48, 4, 2, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1))

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = (t.view(B, T, HEADS, C // HEADS).transpose(1, 2) for t in self.qkv(self.ln_1(x)).split(C, dim=2))
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1 if self.training else 0, is_causal=True)
        x = x + self.proj(y.transpose(1, 2).contiguous().view(B, T, C))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.h, self.ln_f = nn.ModuleList(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, 256, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, idx, targets):
        x = self.wte(idx) + self.wpe(torch.arange(idx.size(1), device=idx.device))
        for block in self.h:
            x = block(x)
        logits = self.lm_head(self.ln_f(x))
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


def train(steps=200, **options):
    torch.manual_seed(0)
    data = torch.tensor(list(Path(F.__file__).read_bytes()))  # some text that is at hand

    def get_batch():
        starts = torch.randint(len(data) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT)
        return data[starts], data[starts + 1]

    model, losses = GPT(), []
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    engine = truefit.Engine(model, lambda m, xy: m(*xy)[1] / ACCUMULATION, optimizer=optimizer, **options)  # new
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = 3e-3 * (1 + math.cos(math.pi * step / steps)) / 2
        for _ in range(ACCUMULATION):
            loss = engine.backward(get_batch())  # was: loss = model(*get_batch())[1] / ACCUMULATION; loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        losses.append(loss.item() * ACCUMULATION)
    return model, losses


if __name__ == "__main__":
    print(f"last loss {train(memory='1GB')[1][-1]:.3f}")
