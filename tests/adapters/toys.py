"""Tiny bases, and ways to see that one is unchanged."""

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D


class Tied(nn.Module):
    """An embedding that is also the head, with a norm that keeps statistics and a layer that starts frozen."""

    def __init__(self):
        super().__init__()
        self.embed, self.square, self.norm = nn.Embedding(7, 4), Conv1D(4, 4), nn.BatchNorm1d(4)
        self.block = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4).requires_grad_(False))
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.block(self.norm(self.square(self.embed(tokens)))))


TOKENS = torch.arange(7)


def tied(dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    return Tied().to(dtype).eval()


def transformer(name):
    """A model in eval mode with no dropout, and a batch with labels."""
    torch.manual_seed(0)
    tokens = torch.randint(1, 20, (5, 6))
    text, classes = {"input_ids": tokens, "labels": tokens}, torch.tensor([0, 1, 1, 0, 1])
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 12}
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    words = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 0}
    if name == "gpt2":
        config = transformers.GPT2Config(
            n_embd=8, n_layer=2, n_head=2, n_positions=8, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **words
        )
        return transformers.GPT2LMHeadModel(config).eval(), text
    if name == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **words)).eval(), text
    if name == "t5":
        config = transformers.T5Config(
            vocab_size=20, d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2, decoder_start_token_id=0
        )
        return transformers.T5ForConditionalGeneration(config).eval(), text
    if name == "bert":
        config = transformers.BertConfig(
            **sizes, **still, vocab_size=20, max_position_embeddings=8, initializer_range=0.2
        )
        return transformers.BertForSequenceClassification(config).eval(), text | {"labels": classes}
    config = transformers.ViTConfig(**sizes, **still, image_size=8, patch_size=4)
    images = {"pixel_values": torch.randn(5, 3, 8, 8), "labels": classes}
    return transformers.ViTForImageClassification(config).eval(), images


def shake(model, seed=1):
    """Gives whatever trains other values, as training would."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model


def portrait(model):
    """Keys, values, flags, ties, classes, attributes and hooks."""
    state = model.state_dict(keep_vars=True)
    first = {}
    tensors = [(k, t.dtype, t.tolist(), t.requires_grad, first.setdefault(id(t), k)) for k, t in state.items()]
    modules = [
        (path, type(m), m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
        for path, m in model.named_modules()
    ]
    return tensors, modules, repr(model)


def descend(model, loss, steps=5):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    return model.eval()
