"""Models that are larger than their budget: the peak of the whole process, from its start to its export.

    python benchmarks/offloading.py [llama-8b llama-1b smollm-1.7b smollm-360m resnet-50] [--folder DIR] [--steps 2]

The Llamas have random bf16 weights, which are written to the folder first and deleted afterwards. The SmolLMs are the
real ones, and their losses are compared with those of a plain loop, as are ResNet-50's.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from outside import run_fresh

LLAMAS = {  # width, inner width, layers, heads of keys and values, tied
    "llama-8b": (4096, 14336, 32, 8, False),
    "llama-1b": (2048, 8192, 16, 8, True),
}
# The model, its budget, whether it takes LoRA, rows, tokens in each, and the disk that the job needs.
JOBS = {
    "llama-8b": ("llama-8b", "1.5GB", True, 2, 256, 35e9),
    "llama-1b": ("llama-1b", "2GB", False, 2, 256, 58e9),
    "smollm-1.7b": ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "1GB", True, 2, 256, 5e9),
    "smollm-360m": ("HuggingFaceTB/SmolLM2-360M-Instruct", "1.2GB", False, 2, 256, 20e9),
    "resnet-50": ("microsoft/resnet-50", "3GB", False, 128, 0, 15e9),
}


def write_llama(folder, width, inner, layers, kv_heads, tied, words=128_256):
    """A file for each tensor's layer, so that no more than that is ever in memory."""
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": words}
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=kv_heads, tie_word_embeddings=tied)
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in LlamaForCausalLM(config).named_parameters()}
    files = {name: f"{'-'.join(name.split('.')[:3])}.safetensors" for name in shapes}
    noise = (0.02 * torch.randn(2**24 + 43)).bfloat16()  # drawing all of them would take minutes

    def values(shape):
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        return (
            noise.roll(int(torch.randint(len(noise), ())))
            .repeat(shape.numel() // len(noise) + 1)[: shape.numel()]
            .view(shape)
        )

    for file in set(files.values()):
        save_file({name: values(shapes[name]) for name in shapes if files[name] == file}, Path(folder) / file)
    (Path(folder) / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def task_of(source, is_lazy, lora, rows, length, steps):
    import torch
    import transformers

    import truefit

    cls = transformers.AutoModelForCausalLM if length else transformers.AutoModelForImageClassification
    model = (
        truefit.from_pretrained(cls, source, dtype=torch.float32)
        if is_lazy
        else cls.from_pretrained(source, dtype=torch.float32)
    )
    torch.manual_seed(0)
    if lora:
        truefit.adapters.add(model, "lora", truefit.adapters.LoRA(rank=8))
    if not length:
        data = Pictures(rows * steps)
    elif source.startswith("HuggingFaceTB"):
        text = (Path(__file__).parents[1] / "LICENSE").read_text() * rows * steps * (length // 100 + 1)
        tokens = transformers.AutoTokenizer.from_pretrained(source)(text)["input_ids"][: rows * steps * length]
        data = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).view(-1, length)]
    else:
        data = [
            {"input_ids": row, "labels": row} for row in torch.randint(model.config.vocab_size, (rows * steps, length))
        ]
    optimizer = lambda parameters: torch.optim.AdamW(parameters, 2e-4 if lora else 1e-5)  # noqa: E731
    return truefit.Task(model, data, batch_size=rows, shuffle=False, optimizer=optimizer, clip_norm=1.0)


class Pictures:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        import torch

        pixels = torch.randn(3, 224, 224, generator=torch.Generator().manual_seed(index))
        return {"pixel_values": pixels, "labels": index % 1000}


def plain_losses(task):
    import torch

    model, losses = task.model.train(), []
    optimizer = task.optimizer([p for p in model.parameters() if p.requires_grad])
    for batch in torch.utils.data.DataLoader(task.train_data, task.batch_size):
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), task.clip_norm)
        optimizer.step()
        losses.append(loss.item())
    return losses


def child(role, name, source, folder, steps):
    import truefit
    from truefit.adapters.operations import merge_in_place

    _, budget, lora, rows, length, _ = JOBS[name]
    if role == "write":
        return write_llama(source, *LLAMAS[name]) or {}
    task = task_of(source, role == "truefit", lora, rows, length, int(steps))
    if role == "plain":
        return {"losses": plain_losses(task)}
    run = truefit.Trainer(memory=budget, run_dir=Path(folder) / "run", keep_last=1).fit(task)
    if lora:
        merge_in_place(task.model)
    (task.model.bfloat16() if length else task.model).save_pretrained(Path(folder) / "export")
    return {"losses": run.losses, "plan": repr(run.plan), "update": run.logs["seconds"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--folder", default=".")
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    for name in options.jobs:
        source, budget, *_, disk = JOBS[name]
        if shutil.disk_usage(options.folder).free < disk:
            print(f"{name}: left out, since it needs {disk / 1e9:.0f} GB of free disk.")
            continue
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            arguments = (name, f"{folder}/model" if name in LLAMAS else source, folder, options.steps)
            if name in LLAMAS:
                run_fresh(__file__, "--child", "write", *arguments)
            started = time.monotonic()
            ours = run_fresh(__file__, "--child", "truefit", *arguments)
            print(f"{name}: {ours['peak'] / 1e6:,.0f} MB of {budget}, {ours['plan']}")
            print(
                f"  {time.monotonic() - started:.0f} s in all, {ours['update']:.0f} s for the last update",
                ours["losses"],
                flush=True,
            )
            if name not in LLAMAS:
                plain = run_fresh(__file__, "--child", "plain", *arguments)
                error = max(abs(a - b) / abs(b) for a, b in zip(ours["losses"], plain["losses"], strict=True))
                print(f"  a plain loop: {plain['peak'] / 1e6:,.0f} MB, losses within {error:.1e}", flush=True)


if __name__ == "__main__":
    print(json.dumps(child(*sys.argv[2:]))) if sys.argv[1:2] == ["--child"] else main()
