"""Tiny models as `save_pretrained` leaves them, and tiny data."""

import json

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

WORDS = "<unk> <end> <user> <assistant> <system> good bad film the is very a b c d yes no café".split()  # noqa: SIM905
TEMPLATE = "{% for m in messages %}<{{ m.role }}> {{ m.content | trim }} <end> {% endfor %}"
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
COLOURS = {"blue": (20, 20, 220), "green é": (20, 220, 20), "red": (220, 20, 20)}


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def tokenizer(template=TEMPLATE):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", eos_token="<end>", chat_template=template
    )


def gpt():
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    shape = {"vocab_size": len(WORDS), "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**shape, **no_dropout, bos_token_id=1, eos_token_id=1)), tokenizer()


def roberta():
    config = hf.RobertaConfig(vocab_size=len(WORDS), max_position_embeddings=12, pad_token_id=1, **SMALL)
    return hf.RobertaForMaskedLM(config), tokenizer(None)


def vit():
    config = hf.ViTConfig(image_size=16, patch_size=8, num_labels=3, **SMALL)
    return hf.ViTForImageClassification(config), hf.ViTImageProcessorPil(size={"height": 16, "width": 16})


def dinov2():
    config = hf.Dinov2Config(image_size=16, patch_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    sizes = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
    return hf.Dinov2Model(config), hf.BitImageProcessorPil(**sizes)


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 8], depths=[1, 1, 1], layer_type="basic")
    return hf.ResNetModel(config), hf.ConvNextImageProcessorPil(size={"shortest_edge": 16})


def grey_mae():
    """It has no classification class, and no processor."""
    return (hf.ViTMAEModel(hf.ViTMAEConfig(image_size=16, patch_size=8, num_channels=1, **SMALL)),)


def saved(build, folder):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for part in build():
            part.save_pretrained(folder)
    return folder


def picture(colour, number):
    noise = np.random.default_rng(number).integers(-20, 20, (20, 24, 3))
    return Image.fromarray((noise + colour).astype(np.uint8))


def write_pictures(folder, count=6, start=0):
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(start, start + count):
            picture(colour, number).save(folder / name / f"{number}.png")
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def reviews(count=24):
    fill = ["the film is", "café is very", "a b c film", "d"]
    return [(f"{fill[n // 2 % 4]} {('good', 'bad')[n % 2]}", ("pos", "neg")[n % 2]) for n in range(count)]


CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% set turn %}{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endset %}"
    "{% if m.role == 'assistant' %}{% generation %}{{ turn }}{% endgeneration %}{% else %}{{ turn }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML):
    """That of a base model: it adds a start token, and its end token is not the one that ends a turn."""
    special = ["<|endoftext|>", "<s>", "<|im_start|>", "<|im_end|>"]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġa"]
    inner = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("Ġ", "a")]))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    inner.add_special_tokens(special)
    ends = {"bos_token": "<s>", "eos_token": special[0], "pad_token": special[0]}
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **ends)


def llama():
    shape = SMALL | {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 261, "max_position_embeddings": 512}
    config = hf.LlamaConfig(**shape, initializer_range=0.2, bos_token_id=1, eos_token_id=0)
    return hf.LlamaForCausalLM(config), byte_tokenizer()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}
