"""--dry-run: what the model would be fed, and what the run would take."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby, islice
from typing import Any

import numpy as np
from torch import nn

from truefit.core.arguments import counted, format_bytes
from truefit.core.errors import BudgetError
from truefit.core.failures import is_about_shapes
from truefit.core.structure import find_blocks
from truefit.planner.search import explain_plan
from truefit.recipes.finetune.job import KEPT_CHECKPOINTS, Job, task_of, updates_of
from truefit.recipes.finetune.read_context import ReadContext
from truefit.recipes.finetune.settings import Settings
from truefit.recipes.finetune.tokens import IGNORED
from truefit.recipes.finetune.wording import shown
from truefit.task import Task

_SAMPLES = 2
_MOMENTS = 2  # of AdamW
_FEWEST_BLOCKS = 2
# A run also scores and answers before it plans, and has a graph of every block.
_BEYOND_THE_PLAN, _FOR_A_BLOCK = 30_000_000, 500_000


def dry_run(job: Job, settings: Settings, context: ReadContext) -> int | None:
    """Returns the smallest budget, if that can be told. The model's weights are zeros that take no memory."""
    task = task_of(job, settings)
    if job.tokenized:
        print(*_samples(job), "", _lengths(job), sep="\n")
    print(
        f"{counted(updates_of(task, settings), 'update')} of {counted(settings.batch_size or 1, 'sample')}.", flush=True
    )

    weights = sum(weight.nbytes for weight in job.model.parameters())
    trained = sum(weight.nbytes for weight in job.model.parameters() if weight.requires_grad)
    state = {"gradients": trained, "optimizer state": _MOMENTS * trained}
    smallest = _smallest_budget(task, settings, has_pairs=bool(job.preferences))
    print(_table("Memory, with nothing offloaded and before activations", {"weights": weights, **state}))
    if smallest is None:
        print("The smallest budget cannot be told: even one sample runs out of memory. Lower --max-length.")
    else:
        given = settings.memory or smallest
        short = f", and --memory is {format_bytes(given)}" if given < smallest else ""
        print(f"The smallest budget that works is {format_bytes(smallest)}{short}.")

    frozen_kept = 0 if settings.lora else weights - trained
    merged = weights // 2 if settings.export_dtype in ("bfloat16", "float16") else weights
    disk = {
        "tokens and rows": context.size,
        "checkpoints": (KEPT_CHECKPOINTS + 1) * (1 + _MOMENTS) * trained + frozen_kept,  # the oldest goes last
        "export": trained * bool(settings.lora) + merged * (not settings.adapter_only),
        "offloaded, at most": (1 + _MOMENTS + (not settings.lora)) * trained + _offloaded_activations(job, settings),
    }
    print(_table(f"Disk, of which {format_bytes(shutil.disk_usage(context.folder).free)} is free", disk))
    return smallest


def _smallest_budget(task: Task, settings: Settings, *, has_pairs: bool) -> int | None:
    """The planner's own, for the plan that offloads all. That holds one block at a time, so a few need be run."""
    try:
        with _few_blocks(task.model) as skipped:
            needed = _needed(task, settings)
    except Exception as error:
        if not is_about_shapes(error):
            raise
        needed, skipped = _needed(task, settings), []
    # Pairs take two passes, and autograd holds the gradients of one until the other has come.
    are_held = settings.lora or has_pairs
    gradients = sum(p.nbytes for block in skipped for p in block.parameters() if p.requires_grad and are_held)
    return needed and -(-(needed + gradients + _BEYOND_THE_PLAN + _FOR_A_BLOCK * len(skipped)) // 10**7) * 10**7


def _needed(task: Task, settings: Settings) -> int | None:
    try:
        explain_plan(task, 1, steps=1, precision=settings.precision, device=settings.device)
    except BudgetError as error:
        return error.needed
    raise AssertionError("a plan fits in one byte")


@contextmanager
def _few_blocks(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Inside, a loop over a list of blocks ends once it has met every kind of them. It yields those left out."""
    blocks, skipped = set(find_blocks(model).values()), list[nn.Module]()
    with ExitStack() as stack:
        for members in model.modules():
            if type(members) is nn.ModuleList and len(members) > _FEWEST_BLOCKS and blocks.issuperset(members):
                kinds = [(type(block), [p.shape for p in block.parameters()]) for block in members]
                count = max(_FEWEST_BLOCKS, *(kinds.index(kind) + 1 for kind in kinds))
                skipped += members[count:]
                stack.callback(setattr, members, "__class__", nn.ModuleList)
                members.__class__ = _ending_after(count)
        yield skipped


def _ending_after(count: int) -> type[nn.ModuleList]:
    class Shortened(nn.ModuleList):
        def __iter__(self) -> Iterator[nn.Module]:
            return islice(super().__iter__(), count)

    return Shortened


def _offloaded_activations(job: Job, settings: Settings) -> int:
    """The input of each block, for a whole batch of the longest samples."""
    if not job.tokenized:
        return 0
    tokens = (settings.batch_size or 1) * job.longest * (2 if job.preferences else 1)
    return tokens * job.model.get_input_embeddings().weight[0].nbytes * len(find_blocks(job.model))


def _table(title: str, sizes: dict[str, int]) -> str:
    rows = [*sizes.items(), ("in all", sum(sizes.values()))]
    return "\n".join(["", f"{title}:", *(f"  {format_bytes(size):>9}  {name}" for name, size in rows)])


def _samples(job: Job) -> list[str]:
    lines = ["Samples, as the model sees them." + " The tokens between ⟦ and ⟧ are scored." * (not job.classes)]
    for number in range(min(len(job.train), _SAMPLES)):
        sample = job.train[number]
        sides = {f" {name}": side for name, side in sample.items() if isinstance(side, dict)} or {"": sample}
        for name, side in sides.items():
            ids, labels = side["input_ids"].tolist(), side["labels"].tolist()
            if job.classes:
                about, text = f"class {shown(job.classes[labels])}", shown(job.preprocessor.decode(ids))
            else:
                scored = [False, *(label != IGNORED for label in labels[1:])]  # nothing predicts the first
                about, text = f"{sum(scored):,} scored", _marked(job.preprocessor, ids, scored)
            lines += ["", f"{number + 1}{name}: {counted(len(ids), 'token')}, {about}", f"  {text}"]
    return lines


def _marked(tokenizer: Any, ids: list[int], scored: list[bool]) -> str:
    """Each run of tokens is decoded after those before it, since a token's text may depend on them."""
    parts, count, done = [], 0, 0
    for is_scored, run in groupby(scored):
        count += len(list(run))
        text = tokenizer.decode(ids[:count], clean_up_tokenization_spaces=False)
        parts.append(f"⟦{shown(text[done:])}⟧" if is_scored else shown(text[done:]))
        done = len(text)
    return "".join(parts)


def _lengths(job: Job) -> str:
    assert job.tokenized is not None
    lengths = np.asarray(job.tokenized.lengths)
    least, median, most_have, most = (f"{n:,}" for n in np.percentile(lengths, (0, 50, 90, 100), method="higher"))
    return (
        f"Lengths in tokens: shortest {least}, median {median}, 90% up to {most_have}, longest {most}. "
        f"Cut: {job.tokenized.cut:,} of {len(lengths):,}."
    )
