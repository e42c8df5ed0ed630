"""TRL's trainers as they are, against the same scripts with `attach`, on SmolLM2-135M-Instruct with LoRA.

    python benchmarks/attach.py [sft] [dpo]

SFT learns from batches of 32 chats of uneven length. TRL's side tries micro-batches of each size on eight
chats, and the fastest that stays in the budget then makes the whole run. DPO gets a third of the memory that its batch
takes whole. Times are those of `trainer.train()`, planning included. Each run is a fresh process, whose peak is read
from outside. Both sides compute in float32, since most CPUs emulate bf16. The text is made from a list of words.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import tempfile
import time

from outside import run_fresh

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 32
WORDS = "the a small river town people often say that water light moves slowly through old stone and then returns home"
# Rows at once, and whether blocks are checkpointed, as is TRL's default.
HAND_PICKED, TRIAL_ROWS = [(1, False), (2, False), (4, False), (8, True)], 8


def text(generator: random.Random, typical: int) -> str:
    """Lengths are log-normal, as those of real chats are."""
    count = min(max(round(generator.lognormvariate(0, 0.7) * typical), 2), 4 * typical)
    return " ".join(generator.choices(WORDS.split(), k=count)).capitalize() + "."


def chat(generator: random.Random) -> dict:
    question, answer = text(generator, 12), text(generator, 28)
    return {"prompt": [{"role": "user", "content": question}], "completion": [{"role": "assistant", "content": answer}]}


def pair(generator: random.Random) -> dict:
    return {"prompt": text(generator, 5) + "\n", "chosen": text(generator, 9), "rejected": text(generator, 9)}


def train(job: dict) -> dict:
    import torch
    import transformers
    import trl
    from datasets import Dataset
    from peft import LoraConfig

    import truefit

    is_sft, batch = job["kind"] == "sft", job["batch"]
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (trl.SFTConfig if is_sft else trl.DPOConfig)(
            folder,
            per_device_train_batch_size=job["rows"],
            gradient_accumulation_steps=batch // job["rows"],
            activation_checkpointing=job["checkpointing"],
            max_steps=job["updates"],
            learning_rate=2e-4,
            logging_steps=1,
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        generator = random.Random(0)
        data = [(chat if is_sft else pair)(generator) for _ in range(job["samples"])]
        trainer = (trl.SFTTrainer if is_sft else trl.DPOTrainer)(
            transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
            args=arguments,
            train_dataset=Dataset.from_list(data),
            processing_class=transformers.AutoTokenizer.from_pretrained(MODEL),
            peft_config=LoraConfig(r=8, target_modules="all-linear"),
        )
        handle = truefit.attach(trainer, memory=job["memory"]) if job["memory"] else None
        clock, times = transformers.TrainerCallback(), [time.perf_counter()]
        clock.on_step_end = lambda *_, **__: times.append(time.perf_counter())
        trainer.add_callback(clock)
        trainer.train()
        seconds = time.perf_counter() - times[0]
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    updates = [end - start for start, end in itertools.pairwise(times)]
    return {
        "seconds": seconds,
        "updates": updates,
        "losses": losses,
        "plan": handle and f"{handle.plan}, by {handle.way}",
    }


def measure(label: str, **job: object) -> dict:
    result = run_fresh(__file__, "--job", json.dumps({"checkpointing": False, "memory": None} | job))
    print(f"{label:44} {result['seconds']:6.1f} s {result['peak'] / 1e6:7.0f} MB  {result['plan'] or ''}", flush=True)
    return result


def compare(plain: dict, attached: dict, budget: int) -> None:
    gap = max(abs(a - b) for a, b in zip(plain["losses"], attached["losses"], strict=True))
    print(
        f"attach: {plain['seconds'] / attached['seconds']:.2f}× the speed, {attached['peak'] / budget:.0%} of "
        f"{budget / 1e6:.0f} MB, and logged losses within {gap:.1e}"
    )


def sft(updates: int, budget: int) -> None:
    common, fitting = {"kind": "sft", "batch": BATCH, "samples": BATCH * updates, "updates": updates}, {}
    for size, checkpointing in HAND_PICKED:
        label, picked = (
            f"{size} at a time{', checkpointed' * checkpointing}",
            {"rows": size, "checkpointing": checkpointing},
        )
        trial = measure(f"SFT, {TRIAL_ROWS} chats, {label}", **common | picked | {"batch": TRIAL_ROWS, "updates": 1})
        if trial["peak"] <= budget:
            fitting[trial["seconds"]] = label, picked
    label, picked = fitting[min(fitting)]
    plain = measure(f"SFT, {updates} updates, {label}", **common, **picked)
    attached = measure(f"SFT, {updates} updates, attached", **common, rows=BATCH, memory=budget)
    compare(plain, attached, budget)
    later = [statistics.median(run["updates"][1:]) for run in (plain, attached)]
    print(f"The median later update takes {later[0]:.1f} s and {later[1]:.1f} s: {later[0] / later[1]:.2f}×\n")


def dpo(pairs: int) -> None:
    common = {"kind": "dpo", "batch": pairs, "rows": pairs, "samples": 2 * pairs, "updates": 2}
    whole = measure(f"DPO, 2 updates of {pairs} pairs whole", **common)
    budget = whole["peak"] // 3
    compare(whole, measure("DPO, attached in a third of that", **common, memory=budget), budget)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["sft", "dpo"])
    parser.add_argument("--updates", type=int, default=10, help="of SFT")
    parser.add_argument("--budget", type=float, default=3e9, help="of SFT, in bytes")
    parser.add_argument("--pairs", type=int, default=20, help="in a batch of DPO")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if options.job:
        print(json.dumps(train(options.job)))
    else:
        if "sft" in options.parts:
            sft(options.updates, round(options.budget))
        if "dpo" in options.parts:
            dpo(options.pairs)
