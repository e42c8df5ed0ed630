"""The forecast beside the real peak, on ten models of the zoo at real sizes. It takes about five minutes.

python benchmarks/forecast.py [MODEL ...]

No constant of the forecast was fitted to these. Each makes two updates with AdamW in a fresh process, whose peak is
the kernel's figure from its start to its end. Some budgets are ample, and some too small for a plain loop.
"""

import json
import statistics
import sys

from outside import run_fresh

BUDGETS = {
    "distilbert": "1.8GB",
    "electra": "1GB",
    "marian": "4GB",
    "opt": "3GB",
    "whisper": "1.4GB",
    "wav2vec2": "4GB",
    "swin": "4GB",
    "convnext": "1.2GB",
    "segformer": "4GB",
    "unet": "800MB",
}
OTHERS = {"resnet50": "4GB"}  # of a family that it was fitted to, and run only when named
STEPS = 2


def build(name: str) -> tuple:
    """The model with the sizes of its published checkpoint, and a batch."""
    import torch
    import transformers as hf

    def text(rows: int, length: int, vocabulary: int) -> dict:
        mask = torch.arange(length) < torch.linspace(length / 2, length, rows)[:, None]
        return {"input_ids": torch.randint(3, vocabulary, mask.shape) * mask, "attention_mask": mask.long()}

    def pictures(rows: int, side: int, *labels: int) -> dict:
        return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(10, (rows, *labels))}

    match name:
        case "distilbert":
            spans = {"start_positions": torch.randint(32, (12,)), "end_positions": torch.randint(32, (12,))}
            return hf.DistilBertForQuestionAnswering(hf.DistilBertConfig()), text(12, 64, 30522) | spans
        case "electra":
            return hf.ElectraForPreTraining(hf.ElectraConfig()), text(24, 128, 30522) | {
                "labels": torch.randint(2, (24, 128))
            }
        case "marian":
            sizes = {"layers": 6, "attention_heads": 8, "ffn_dim": 2048}
            sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
            model = hf.MarianMTModel(hf.MarianConfig(d_model=512, use_cache=False, **sides))
            return model, text(16, 32, 58000) | {"labels": torch.randint(58000, (16, 32))}
        case "opt":
            tokens = text(6, 48, 50272)
            return hf.OPTForCausalLM(hf.OPTConfig(use_cache=False)), tokens | {"labels": tokens["input_ids"]}
        case "whisper":
            model = hf.WhisperForConditionalGeneration(hf.WhisperConfig(use_cache=False))
            return model, {"input_features": torch.randn(2, 80, 3000), "labels": torch.randint(50000, (2, 32))}
        case "wav2vec2":
            batch = {"input_values": torch.randn(4, 16000), "labels": torch.randint(1, 32, (4, 10))}
            return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config()), batch
        case "swin":
            return hf.SwinForImageClassification(hf.SwinConfig(num_labels=10)), pictures(8, 224)
        case "convnext":
            return hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=10)), pictures(6, 224)
        case "segformer":
            return hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=19)), pictures(8, 256, 256, 256)
        case "unet":
            return unet(), pictures(16, 128, 128, 128)
        case "resnet50":
            return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=10)), pictures(4, 224)
    raise SystemExit(f"There is no model {name!r}. The models are {', '.join(BUDGETS | OTHERS)}.")


def unet():
    import types

    import torch
    import torch.nn.functional as F
    from torch import nn

    def block(inputs: int, outputs: int) -> nn.Module:
        pairs = ((inputs, outputs), (outputs, outputs))
        return nn.Sequential(
            *(layer for i, o in pairs for layer in (nn.Conv2d(i, o, 3, padding=1), nn.GroupNorm(8, o), nn.SiLU()))
        )

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down = nn.ModuleList([block(3, 32), block(32, 64), block(64, 128)])
            self.up, self.head = nn.ModuleList([block(192, 64), block(96, 32)]), nn.Conv2d(32, 10, 1)

        def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> types.SimpleNamespace:
            skips = [self.down[0](pixel_values)]
            for down in self.down[1:]:
                skips.append(down(F.max_pool2d(skips[-1], 2)))
            hidden = skips.pop()
            for up in self.up:
                hidden = up(torch.cat([skips.pop(), F.interpolate(hidden, scale_factor=2)], 1))
            return types.SimpleNamespace(loss=F.cross_entropy(self.head(hidden), labels))

    return UNet()


def child(name: str) -> dict:
    import time

    import torch

    import truefit
    from truefit.core.plan import describe

    torch.manual_seed(0)
    model, batch = build(name)
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    task, memory = truefit.Task(model, rows * STEPS, batch_size=len(rows)), (BUDGETS | OTHERS)[name]
    run = truefit.Trainer(memory=memory, device="cpu", progress=False).fit(task)
    budget = truefit.Trainer(memory=memory).memory
    return {"budget": budget, "expected": run.expected_memory, "plan": describe(run.plan), "cpu": time.process_time()}


def main(names: list[str]) -> None:
    errors, over = [], 0
    print("model        budget  forecast    peak   error  CPU s  plan")
    for name in names:
        result = run_fresh(__file__, "--", name)
        errors.append(result["expected"] / result["peak"] - 1)
        over += result["peak"] > result["budget"]
        sizes = "".join(
            f"{result[key] / 1e6:{width},.0f}" for key, width in (("budget", 8), ("expected", 10), ("peak", 8))
        )
        print(f"{name:<11}{sizes}{errors[-1]:+8.1%}{result['cpu']:7.0f}  {result['plan']}", flush=True)
    print(f"Sizes are in MB. Over budget: {over}. Median error: {statistics.median(map(abs, errors)):.1%}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--"]:
        print(json.dumps(child(sys.argv[2])))
    else:
        main(sys.argv[1:] or list(BUDGETS))
