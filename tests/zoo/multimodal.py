"""Models of pictures and text together."""

import torch
import transformers as hf

from tests.zoo.case import ROWS, SHALLOW, VOCABULARY, case, labelled_text, normal, task, text
from tests.zoo.language import DECODER
from tests.zoo.vision import IMAGE

PICTURE = SHALLOW | IMAGE | {"attention_dropout": 0.1}
CAPTION = SHALLOW | {"vocab_size": VOCABULARY, "max_position_embeddings": 8, "attention_dropout": 0.1}
CAPTION |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def contrastive(model):
    data = text() | {"pixel_values": normal(3, 8, 8)}
    return task(model, data, step=lambda model, batch: model(**batch, return_loss=True).loss)


@case("image and text")
def clip():
    return contrastive(hf.CLIPModel(hf.CLIPConfig(text_config=CAPTION, vision_config=PICTURE, projection_dim=8)))


@case("image and text")
def siglip():
    return contrastive(hf.SiglipModel(hf.SiglipConfig(text_config=CAPTION, vision_config=PICTURE)))


@case("image and text", torch.float32)
def llava():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**PICTURE | {"num_hidden_layers": 2}),
        text_config=hf.LlamaConfig(**DECODER | {"num_hidden_layers": 1}),
        image_token_index=2,
        image_seq_length=4,
    )
    picture = {"input_ids": 2, "attention_mask": 1, "labels": -100}
    data = {name: torch.cat([torch.full((ROWS, 4), picture[name]), rest], 1) for name, rest in labelled_text().items()}
    return task(hf.LlavaForConditionalGeneration(config), data | {"pixel_values": normal(3, 8, 8)})


@case("image and text")
def blip_captioner():
    config = hf.BlipConfig(text_config=CAPTION | {"sep_token_id": 2, "hidden_dropout_prob": 0.1}, vision_config=PICTURE)
    return task(hf.BlipForConditionalGeneration(config), labelled_text() | {"pixel_values": normal(3, 8, 8)})
