"""Dense and mixture-of-experts language models, and encoder-decoders.

transformers takes a causal model's loss, and most of its norms, in float32.
"""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from tests.support import token_loss
from tests.zoo.case import (
    BATCH,
    SEQ2SEQ,
    SMALL,
    VOCABULARY,
    case,
    classes,
    labelled_text,
    labels_of,
    normal,
    task,
    text,
)

DECODER = SMALL | {"vocab_size": VOCABULARY, "num_key_value_heads": 1, "attention_dropout": 0.1}
DECODER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}
T5 = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "decoder_start_token_id": 0}


def gpt2_model(width=16, heads=2, layers=2):
    sizes = {"n_embd": width, "n_head": heads, "n_layer": layers, "n_inner": 16, "n_positions": 32}
    config = hf.GPT2Config(vocab_size=VOCABULARY, **sizes, bos_token_id=1, eos_token_id=2, initializer_range=0.2)
    return hf.GPT2LMHeadModel(config)


def llama_model(**options):
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | options))


def translations():
    return text() | {"labels": labels_of(text(5))}


@case("language", torch.float32, parallel=True)
def gpt2():
    return task(gpt2_model(), labelled_text())


@case("language", torch.float32, parallel=True)
def llama():
    return task(llama_model(), labelled_text())


@case("language", torch.float32, parallel=True)
def qwen3():
    return task(hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER, head_dim=8)), labelled_text())


@case("language", torch.float32)
def gemma2():
    return task(hf.Gemma2ForCausalLM(hf.Gemma2Config(**DECODER, head_dim=8, sliding_window=3)), labelled_text())


@case("language", torch.float32, parallel=True)
def bloom():
    config = hf.BloomConfig(vocab_size=VOCABULARY, hidden_size=16, n_layer=2, n_head=2, hidden_dropout=0.1)
    return task(hf.BloomForCausalLM(config), labelled_text())


@case("language", torch.float32)
def opt_with_layer_drop():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "ffn_dim": 16}
    config = hf.OPTConfig(vocab_size=VOCABULARY, **sizes, max_position_embeddings=8, pad_token_id=0, layerdrop=0.5)
    return task(hf.OPTForCausalLM(config), labelled_text())


@case("language", torch.float32)
def mamba():
    config = hf.MambaConfig(vocab_size=VOCABULARY, hidden_size=8, state_size=4, num_hidden_layers=1, use_cache=False)
    return task(hf.MambaForCausalLM(config), labelled_text())


@case("language", torch.float32)
def llama_with_lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, init_lora_weights=False)
    return task(peft.get_peft_model(llama_model(), config), labelled_text())


@case("equal sizes", torch.float32)
def square_gpt2():
    return task(gpt2_model(width=BATCH, heads=BATCH, layers=1), labelled_text(BATCH))


@case("equal sizes")
def square_time_first_transformer():
    layer = nn.TransformerEncoderLayer(BATCH, BATCH, BATCH)
    model = nn.ModuleDict({"embedding": nn.Embedding(BATCH, BATCH), "layer": layer, "head": nn.Linear(BATCH, BATCH)})

    def step(model, batch):
        future = torch.ones(BATCH, BATCH, dtype=torch.bool).triu(1)
        hidden = model["layer"](model["embedding"](batch[0].T), future)
        return token_loss(model["head"](hidden), batch[1].T)

    return task(model, (classes(BATCH, BATCH), classes(BATCH, BATCH)), step=step)


class AxialMixer(nn.Module):
    """Mixes along each of the three axes, of which one is the batch."""

    def __init__(self):
        super().__init__()
        self.axes = nn.ModuleList(nn.Linear(BATCH, BATCH) for _ in range(3))

    def forward(self, x):
        for axis, layer in enumerate(self.axes):
            x = x + layer(x.transpose(axis, 2)).tanh().transpose(axis, 2)
        return x.mean(1)


@case("equal sizes")
def square_axial_mixer():
    return task(AxialMixer(), (normal(BATCH, BATCH), classes(BATCH)), loss=F.cross_entropy)


@case("mixture of experts", torch.float32)
def mixtral():
    return task(hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4)), labelled_text())


@case("mixture of experts", torch.float32)
def balanced_mixtral():
    return task(hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, **BALANCED, num_local_experts=4)), labelled_text())


@case("mixture of experts", torch.float32)
def balanced_qwen_moe():
    experts = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    return task(hf.Qwen2MoeForCausalLM(hf.Qwen2MoeConfig(**DECODER, **BALANCED, **experts)), labelled_text())


class Experts(nn.Module):
    """Each takes the first tokens of the batch that choose it, up to its capacity."""

    def __init__(self, admit):
        super().__init__()
        self.router, self.admit = nn.Linear(8, 3), admit
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.1)) for _ in range(3))

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        gate, choice = self.router(tokens).softmax(-1).max(-1)
        return hidden + (gate[:, None] * self.admit(self.experts, tokens, choice)).view_as(hidden)


def routed(admit):
    model = nn.Sequential(nn.Embedding(VOCABULARY, 8), Experts(admit), Experts(admit), nn.Linear(8, VOCABULARY))
    return task(model, (classes(VOCABULARY, 6), labels_of(text())), loss=token_loss)


@case("mixture of experts")
def capacity_by_cumsum():
    def admit(experts, tokens, choice):
        hot = F.one_hot(choice, len(experts))
        hot = hot * (hot.cumsum(0) <= 40)
        return sum(hot[:, [number]] * expert(tokens) for number, expert in enumerate(experts))

    return routed(admit)


@case("mixture of experts")
def capacity_by_nonzero():
    def admit(experts, tokens, choice):
        output = torch.zeros_like(tokens)
        for number, expert in enumerate(experts):
            taken = (choice == number).nonzero()[:40, 0]
            output = output.index_add(0, taken, expert(tokens[taken]))
        return output

    return routed(admit)


@case("encoder-decoder", torch.float32)
def t5():
    return task(hf.T5ForConditionalGeneration(hf.T5Config(**T5, num_layers=1)), translations())


@case("encoder-decoder")
def bart():
    config = hf.BartConfig(vocab_size=VOCABULARY, **SEQ2SEQ, max_position_embeddings=8, init_std=0.2)
    return task(hf.BartForConditionalGeneration(config), translations())


@case("encoder-decoder")
def marian_with_label_smoothing():
    tokens = {"pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = hf.MarianConfig(vocab_size=VOCABULARY, **SEQ2SEQ, **tokens, max_position_embeddings=8, init_std=0.2)

    def step(model, batch):
        return token_loss(model(**batch).logits, batch["labels"], label_smoothing=0.1)

    return task(hf.MarianMTModel(config), translations(), step=step)
