"""LoRA on SmolLM2-135M-Instruct from the command to the last update, beside TRL's SFTTrainer.

    python benchmarks/whole_run.py [finetune] [smallest] [trainer] [--threads 1]

Each run is a fresh process with no cache of plans. Its clock starts with the process, so imports, loading,
planning and checks all count. What `finetune` spends on scoring is left out, since TRL does not score. TRL gets each
of a few hand-picked settings for two updates, and the fastest that stays in the budget makes the whole run. Both sides
compute in float32, with the same adapters. The chats are made from a list of words.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from attach import MODEL, WORDS
from outside import run_fresh

BATCH, CHATS, RANK = 8, 100, 8
SMALL_BUDGETS = (1.2e9, 6.6e8)  # about the least with the weights in memory, and the least of all
HAND_PICKED = [(2, False), (4, False), (8, True)]  # rows at once, and whether blocks are checkpointed
# Words in an answer, from and to. A chat has 44 more tokens, so 65 on average, or up to 96.
LENGTHS = {"alike": (16, 26), "uneven": (4, 52)}


def chats(lengths: str) -> list[dict]:
    generator = random.Random(0)

    def words(count: int) -> str:
        return " ".join(generator.choices(WORDS.split(), k=count))

    return [
        {
            "prompt": [{"role": "user", "content": words(12)}],
            "completion": [{"role": "assistant", "content": words(generator.randint(*LENGTHS[lengths]))}],
        }
        for _ in range(CHATS)
    ]


def by_trl(job: dict, folder: str) -> None:
    import torch
    import transformers
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    arguments = trl.SFTConfig(
        folder,
        per_device_train_batch_size=job["rows"],
        gradient_accumulation_steps=BATCH // job["rows"],
        activation_checkpointing=job["checkpointing"],
        max_steps=job["updates"],
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        args=arguments,
        train_dataset=Dataset.from_list(chats(job["lengths"])),
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL),
        peft_config=LoraConfig(r=RANK, target_modules="all-linear"),
    ).train()


def by_finetune(job: dict, folder: str) -> dict:
    import truefit
    from truefit.recipes.finetune import running

    scoring, score = [], running._score

    def timed(*args: object) -> dict:
        start = time.time()
        scores = score(*args)
        scoring.append(time.time() - start)
        return scores

    running._score = timed
    data = Path(folder, "chats.jsonl")
    data.write_text("".join(json.dumps(chat) + "\n" for chat in chats(job["lengths"])))
    settings = {"lora": RANK, "batch_size": BATCH, "steps": job["updates"], "answers": 0, "adapter_only": True}
    truefit.finetune(MODEL, data, Path(folder, "run"), memory=int(job["memory"]), **settings)
    return {"scoring": sum(scoring)}


def by_trainer(job: dict, folder: str) -> dict:
    import torch
    import transformers

    import truefit

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
    truefit.adapters.add(model, "default", truefit.adapters.LoRA(RANK))
    rows = []
    for chat in chats(job["lengths"]):
        ids = tokenizer.apply_chat_template(chat["prompt"] + chat["completion"])["input_ids"]
        asked = len(tokenizer.apply_chat_template(chat["prompt"], add_generation_prompt=True)["input_ids"])
        rows.append({"input_ids": ids, "labels": [-100] * asked + ids[asked:]})
    collate = transformers.DataCollatorForSeq2Seq(tokenizer)
    task = truefit.Task(model, rows, batch_size=BATCH, collate=collate, clip_norm=1.0)
    return {"plan": str(truefit.Trainer(max_steps=job["updates"], memory=job["memory"]).fit(task).plan)}


def child(job: dict) -> dict:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    torch.set_num_threads(job["threads"])
    ends = []

    def note(optimizer: torch.optim.Optimizer, *_: object) -> None:
        is_real = sum(len(group["params"]) for group in optimizer.param_groups) > 100  # not the planner's stand-in
        if is_real and not hasattr(optimizer, "optimizer"):
            ends.append(time.time())

    register_optimizer_step_post_hook(note)
    with tempfile.TemporaryDirectory() as folder:
        result = globals()[f"by_{job['side']}"](job, folder) or {}
    scoring = result.pop("scoring", 0)
    return result | {"ends": [end - job["start"] - scoring for end in ends]}


def measure(label: str, **job: object) -> dict:
    result = run_fresh(__file__, "--job", json.dumps(job | {"start": time.time()}))
    ends = result["ends"]
    result["update"] = statistics.median(end - start for start, end in pairwise(ends))
    print(
        f"{label:34} first update at {ends[0]:5.1f} s, then {result['update']:5.2f} s each, update {len(ends)} at "
        f"{ends[-1]:5.1f} s, {result['peak'] / 1e6:5.0f} MB  {result.get('plan', '')}",
        flush=True,
    )
    return result


def best_of_trl(budget: float, updates: int, **common: object) -> dict:
    fitting = {}
    for rows, checkpointing in HAND_PICKED:
        label, picked = (
            f"TRL, {rows} at a time{', checkpointed' * checkpointing}",
            {"rows": rows, "checkpointing": checkpointing},
        )
        trial = measure(label, side="trl", updates=2, **common, **picked)
        if trial["peak"] <= budget:
            fitting[trial["ends"][-1]] = label, picked
    label, picked = fitting[min(fitting)]
    return measure(label, side="trl", updates=updates, **common, **picked)


def compare(ours: dict, peer: dict) -> None:
    last = len(ours["ends"]) - 1
    first, whole = (ours["ends"][number] / peer["ends"][number] for number in (0, last))
    print(f"Against TRL's time: {first:.2f}× to the first update, {whole:.2f}× to update {last + 1}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["finetune", "smallest", "trainer"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if options.job:
        print(json.dumps(child(options.job)))
        raise SystemExit
    alike, uneven = ({"lengths": lengths, "threads": options.threads} for lengths in LENGTHS)
    if {"finetune", "smallest"} & set(options.parts):
        peer = best_of_trl(2e9, 40 if "finetune" in options.parts else 2, **alike)
        for part, memory, updates in [("finetune", 2e9, 40), *(("smallest", memory, 2) for memory in SMALL_BUDGETS)]:
            if part in options.parts:
                label = f"finetune in {memory / 1e6:.0f} MB"
                compare(measure(label, side="finetune", memory=memory, updates=updates, **alike), peer)
    if "trainer" in options.parts:
        peer = best_of_trl(2e9, 12, **uneven)
        compare(measure("Trainer in 2000 MB", side="trainer", memory=2e9, updates=12, **uneven), peer)
